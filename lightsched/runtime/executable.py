"""Built functions: naming a call's arguments, and sending it to a device."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lightsched import forking
from lightsched.errors import Error, warn
from lightsched.runtime import host, loading, overlap, saving
from lightsched.runtime.call import CallPlan
from lightsched.runtime.compiler import compile_kernels
from lightsched.runtime.constants import Constants
from lightsched.runtime.gpu import GpuRunner, common_place
from lightsched.runtime.program import Program
from lightsched.runtime.replay import ReplayingRunner
from lightsched.runtime.signature import Parameter, Signature
from lightsched.target import cuda_driver as driver
from lightsched.target.arch import Arch

if TYPE_CHECKING:
    from lightsched.runtime.sim import SimRunner

DEVICES = ("auto", "gpu", "sim")


def check_device(device: Any) -> None:
    if not isinstance(device, str) or device not in DEVICES:
        raise Error(f"unknown device {device!r}; choose 'gpu', 'sim' or 'auto'")


def choose_device(device: str) -> str:
    """Return "gpu" or "sim", with a warning if "auto" has to settle for the simulator."""
    check_device(device)
    if device == "sim" or not (reason := loading.why_unusable()):
        return "sim" if device == "sim" else "gpu"
    if device == "gpu":
        raise Error(f"cannot use a GPU: {reason}. device='sim' runs the same kernels on the simulator")
    message = f"{reason}, so kernels run on the PTX simulator, which is slow; device='sim' asks for that silently"
    warn(message)
    return "sim"


class Executable:
    """What `build` returns. Call it like the function; for a module of several, call `exe["name"]`."""

    def __init__(self, program: Program, device: str, constants: Constants | None = None) -> None:
        check_device(device)
        self._program, self._requested_device = program, device
        self._constants = constants or Constants({})
        self._functions: dict[str, Executable] = {}
        self._host_plans = functools.lru_cache(256)(lambda dims: CallPlan(program.functions[0], dict(dims)))

    @functools.cached_property
    def device(self) -> str:
        """Where calls run: "gpu" or "sim"."""
        return choose_device(self._requested_device)

    def __call__(self, /, *args: Any, out: Any = None, stream: Any = None, **kwargs: Any) -> Any:
        """Take the inputs in order or by name. Return the one output, or a tuple of them in order."""
        signature = self._signature
        if kwargs or len(args) != len(signature.arguments) or len(args) != len(signature.arrays):
            results = self._run_named(self._name_arguments(args, kwargs), out, stream)
        else:
            results = self._run(list(args), (), {}, out, stream)
        return results[0] if len(results) == 1 else tuple(map(results.__getitem__, self._order))

    def run(self, inputs: Mapping[str, Any], *, out: Any = None, stream: Any = None) -> dict[str, Any]:
        """The same as a call, with the inputs and the outputs as dicts by parameter name."""
        results = self._run_named(inputs, out, stream)
        return {self._signature.outputs[position].name: results[position] for position in self._order}

    def __getitem__(self, name: str) -> Executable:
        if not isinstance(name, str):
            raise Error(f"a function of a built module is chosen by its name, not by {name!r}")
        if name not in self._functions:
            function = Executable(self._program.select(name), self._requested_device, self._constants)
            function.device = self.device
            self._functions[name] = function
        return self._functions[name]

    def __repr__(self) -> str:
        signatures = "; ".join(str(routine.signature()) for routine in self._program.functions)
        return f"<lightsched.Executable for {self._program.arch}: {signatures}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (json.dumps(self._program.to_json()), self._requested_device, self._own_constants())

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the description, the CUDA and the constants to a folder. A model that was there is replaced whole."""
        saving.save(folder, self._program, self._own_constants())

    @staticmethod
    def load(folder: str | os.PathLike[str], device: str = "auto") -> Executable:
        """Open what `save` wrote. Nothing is scheduled, and neither PyTorch nor TVM is needed."""
        check_device(device)
        program, constants = saving.load(folder)
        executable = Executable(program, device, Constants(constants))
        executable._compile_ahead()
        return executable

    def _own_constants(self) -> dict[str, host.HostArray]:
        names = {p.name for routine in self._program.functions for p in routine.signature().constants}
        return {name: array for name, array in self._constants.arrays.items() if name in names}

    def _replace_constants(self, values: Mapping[str, Any]) -> None:
        """Prepare new values for some constants of this one function. No call may be in flight."""
        self._constants.replace(self._signature, values)
        vars(self).pop("_sim", None)
        if "_gpu" in vars(self):
            self._gpu.set_up_again()

    def _replaying_graphs(self) -> Executable:
        """Have calls on a GPU that pass all their outputs replay CUDA graphs."""
        if self.device == "gpu":
            self._gpu = ReplayingRunner(self._program, self._constants)
        return self

    def _compile_ahead(self) -> None:
        """Choose the device and, if the GPU at hand is one that the schedule is meant for, compile for it."""
        gpu = driver.current_gpu() if self.device == "gpu" else None
        arch = self._program.arch
        if gpu and Arch.named(arch).runs_on(gpu.capability):
            compile_kernels(self._program.kernels, loading.arch_for(gpu, arch))

    @functools.cached_property
    def _signature(self) -> Signature:
        if len(self._program.functions) != 1 or self._program.refused:
            names = ", ".join([*(routine.name for routine in self._program.functions), *self._program.refused])
            raise Error(f"the module has several functions ({names}); call exe[name], or build one with function=")
        return self._program.functions[0].signature(self._constants.arrays)

    @functools.cached_property
    def _order(self) -> list[int]:
        """For each result of a call, its position among the signature's outputs."""
        names = [parameter.name for parameter in self._signature.outputs]
        return [*map(names.index, self._program.functions[0].returns or names)]

    @functools.cached_property
    def _gpu(self) -> GpuRunner:
        return GpuRunner(self._program, self._constants)

    @functools.cached_property
    def _sim(self) -> SimRunner:
        with forking.held_off():
            from lightsched.runtime.sim import SimRunner

        return SimRunner(self._program, self._constants.arrays)

    def _name_arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        signature = self._signature
        if not kwargs and (names := signature.positional_names.get(len(args))):
            return dict(zip(names, args, strict=True))
        parameters = list(signature.arguments)
        if len(args) > len(parameters):
            raise Error(f"{len(args)} arguments are too many for {signature}; an output goes in out=")
        inputs = dict(kwargs)
        while parameters and args:
            parameter = parameters.pop(0)
            # A size may be left out, as long as what remains can only be meant for the later parameters.
            if parameter.role == "size" and len(args) <= sum(
                p.role != "size" and p.name not in kwargs for p in parameters
            ):
                continue
            if parameter.role == "size" and parameters and getattr(args[0], "shape", ()) != ():
                continue
            if parameter.name in inputs:
                raise Error(f"{parameter.name!r} is given twice to {signature}")
            inputs[parameter.name], args = args[0], args[1:]
        if args:
            raise Error(f"the arguments do not match {signature}; an output goes in out=")
        return inputs

    def _run_named(self, inputs: Mapping[str, Any], out: Any, stream: Any) -> list[Any]:
        signature = self._signature
        signature.check_names(inputs)
        dims = signature.given_dims(inputs)
        scalars = [signature.scalar(parameter, inputs[parameter.name]) for parameter in signature.scalars]
        arrays = [inputs[parameter.name] for parameter in signature.arrays]
        return self._run(arrays, scalars, dims, out, stream)

    def _run(self, arrays: list[Any], scalars: Sequence[Any], dims: dict[str, int], out: Any, stream: Any) -> list[Any]:
        signature = self._signature
        for position, array in enumerate(arrays):
            if array is None:
                raise Error(f"{signature.arrays[position].name!r} must be an array, not None")
        arrays += [None] * len(signature.outputs) if out is None else self._outputs_in_order(out)
        if self.device == "gpu" and self._gpu.takes(arrays):
            return self._gpu.run(arrays, scalars, dims, stream)
        return self._run_on_host_arrays(arrays, scalars, dims, stream)

    def _outputs_in_order(self, out: Any) -> Sequence[Any]:
        signature = self._signature
        if isinstance(out, dict):
            names = [parameter.name for parameter in signature.outputs]
            if unknown := [name for name in out if name not in names]:
                raise Error(f"{unknown[0]!r} is not an output of {signature}")
            return [out.get(name) for name in names]
        arrays = out if isinstance(out, (tuple, list)) else (out,)
        if len(arrays) != len(signature.outputs):
            raise Error(f"out= has {len(arrays)} arrays for the {len(signature.outputs)} outputs of {signature}")
        if self._program.functions[0].returns:
            return [arrays[self._order.index(position)] for position in range(len(arrays))]
        return arrays

    def _run_on_host_arrays(
        self, arrays: list[Any], scalars: Sequence[Any], dims: dict[str, int], stream: Any
    ) -> list[Any]:
        signature, count = self._signature, len(self._signature.arrays)
        common_place([parameter.name for parameter in signature.arrays + signature.outputs], arrays)
        inputs = {p: signature.host_array(p, array) for p, array in zip(signature.arrays, arrays, strict=False)}
        given = dict(zip(signature.outputs, arrays[count:], strict=True))
        outputs = {p: _writable_view(signature, p, array) for p, array in given.items() if array is not None}
        dims = signature.solve([(p, view.shape) for p, view in (*inputs.items(), *outputs.items())], dims)
        overlap.check_outputs(*({p.name: view for p, view in views.items()} for views in (inputs, outputs)))

        plan = self._host_plans(tuple(dims.items()))
        if self.device == "gpu":
            results = self._gpu.run_host(plan, list(inputs.values()), scalars, stream)
        elif stream is not None:
            raise Error("stream= needs a GPU, and this function runs on the simulator")
        else:
            same = (p.name for p, view in outputs.items() if p in inputs and overlap.is_same(view, inputs[p]))
            results = self._sim.run(plan, list(inputs.values()), scalars, set(same) & set(plan.routine.in_place))

        example = next((array for array in arrays if hasattr(array, "__dlpack__")), None)
        for parameter, result in zip(signature.outputs, results, strict=True):
            if parameter in outputs:
                outputs[parameter][...] = result
            else:
                given[parameter] = host.like(example, result)
        return list(given.values())


def _writable_view(signature: Signature, parameter: Parameter, array: Any) -> host.HostArray:
    is_number = isinstance(array, np.generic | int | float)
    if host.is_torch(array):
        host.refuse_negated(parameter.name, array)  # its NumPy array would be a copy
    view = signature.host_array(parameter, array)
    if is_number or not view.flags.writeable or (view.size and view.flags.owndata and view is not array):
        raise Error(f"the output {parameter.name!r} must be an array that can be written in place")
    overlap.check_distinct_elements(parameter.name, view.shape, view.strides, view.itemsize)
    return view


def restore(description: str, device: str, constants: Mapping[str, host.HostArray] | None = None) -> Executable:
    """Unpickle. Stored pickles name this function, so it keeps its place and its arguments for good."""
    return Executable(Program.from_json(json.loads(description)), device, Constants(constants or {}))
