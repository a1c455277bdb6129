"""A workload on a device: its inputs, its expected result, and each contender's ways to compute it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor

import lightsched as ls
from bench.gpu.ahead import candidate_rules
from bench.gpu.device import Device
from bench.gpu.timing import Entry, poison
from bench.peers import torch_peer, triton_peer
from bench.report.results import BARE, COMPILED, EAGER, LIBRARIES, OURS
from bench.static.machine_code import main_launch
from bench.workloads.workload import Workload, shape_of
from lightsched.ir.expr import Buffer

# By the coarsest float among the buffers. PyTorch rounds after every operator of a chain, and must pass too.
_TOLERANCES = {"float16": 3e-3, "bfloat16": 2e-2, "float32": 1e-4}
_MEAN = 1 / 64  # so that a long sum does not cancel, which would leave nothing to measure its error against


def random_tensor(buffer: Buffer, device: str) -> Tensor:
    shape, dtype = shape_of(buffer), getattr(torch, buffer.dtype)
    if dtype.is_floating_point:
        return (torch.randn(shape, device=device) + _MEAN).to(dtype)
    if dtype == torch.uint32:
        return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32, device=device).view(dtype)
    return torch.randint(-128, 128, shape, device=device).to(dtype)


def random_inputs(workload: Workload, device: str) -> list[Tensor]:
    inputs = {buffer.name: random_tensor(buffer, device) for buffer in workload.module().function().inputs}
    for name, values in workload.fixed_inputs().items():
        inputs[name].copy_(torch.tensor(values))
    return list(inputs.values())


def _widened(tensor: Tensor) -> Tensor:
    """In a type with digits to spare. Sums of int8 products are exact in float64."""
    if tensor.dtype == torch.uint32:
        return tensor
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.double()


class OperatorCase:
    def __init__(self, workload: Workload, device: Device, target: str) -> None:
        self._workload, self._device, self._target = workload, device, target
        self._module, self._torch = workload.module(), torch_peer.versions(workload)
        self._schedules: dict[int, ls.Schedule] = {}
        function = self._module.function()
        (self._output,), self.inputs = function.outputs, random_inputs(workload, device.torch_device)
        self._tolerance = max(_TOLERANCES.get(buffer.dtype, 0.0) for buffer in (*function.inputs, self._output))
        self._expected = self._torch.chain(*map(_widened, self.inputs))

    def entries(self, contender: str, choice: int) -> list[Entry]:
        chain, bare = self._torch.chain, self._torch.bare
        if contender == OURS:
            return self._ours(choice)
        if contender == BARE:
            return [self._in_torch(bare, bare(*map(_widened, self.inputs)))] if bare else []
        if contender in LIBRARIES:
            version = self._torch.libraries.get(contender)
            return [self._in_torch(version, self._expected)] if version else []
        if contender == EAGER:
            return [self._in_torch(chain, self._expected)]
        if contender == COMPILED:
            compiled = torch.compile(chain.run, backend=self._device.compile_backend, dynamic=False, fullgraph=True)
            return [self._in_torch(attrs.evolve(chain, run=compiled), self._expected)]
        return [self._into_buffer(each.launch, str(each)) for each in triton_peer.configurations(self._workload)]

    def _ours(self, choice: int) -> list[Entry]:
        schedule = self._schedule(choice)
        if choice and schedule.source() == self._schedule(choice - 1).source():
            return []  # past the last candidate
        function, launch = ls.build(schedule, device=self._device.lightsched_device), schedule.report()
        note = "; ".join(launch[main_launch(schedule)]["notes"])
        entry = self._into_buffer(lambda *tensors: function(*tensors[:-1], out=tensors[-1]), note)
        return [attrs.evolve(entry, modelled_microseconds=sum(each["modelled_us"] for each in launch))]

    def _schedule(self, choice: int) -> ls.Schedule:
        if choice not in self._schedules:
            rules = candidate_rules(choice)
            self._schedules[choice] = ls.apply_default_schedule(self._module, self._target, rules=rules)
        return self._schedules[choice]

    def _in_torch(self, version: torch_peer.Version, expected: Tensor) -> Entry:
        def bind(inputs: Sequence[Tensor]) -> Callable[[], Tensor]:
            return functools.partial(version.run, *version.arrange(*inputs))

        return Entry(bind, expected, self._tolerance)

    def _into_buffer(self, launch: Callable[..., object], note: str) -> Entry:
        """`launch` takes the inputs and then the output, which is poisoned so that a missed element shows."""

        def bind(inputs: Sequence[Tensor]) -> Callable[[], Tensor]:
            dtype = getattr(torch, self._output.dtype)
            out = poison(torch.empty(shape_of(self._output), dtype=dtype, device=self._device.torch_device))

            def call() -> Tensor:
                launch(*inputs, out)
                return out

            return call

        return Entry(bind, self._expected, self._tolerance, note)


class CopyCase:
    _L2_MULTIPLE = 4

    def __init__(self, device: Device) -> None:
        self.inputs = [torch.randn(self._L2_MULTIPLE * device.l2_bytes // 4, device=device.torch_device)]

    def entries(self, contender: str, choice: int) -> list[Entry]:
        """Either may be the faster in a graph: the driver's own copy, or a kernel that reads and writes as much."""
        (x,) = self.inputs
        return [
            Entry(lambda inputs: inputs[0].clone, x, 0.0, "memcpy"),
            Entry(lambda inputs: inputs[0].neg, -x, 0.0, "an elementwise kernel"),
        ]
