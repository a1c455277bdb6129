"""Calling a region's function with PyTorch's tensors."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch

from lightsched.ir.function import Function, Module
from lightsched.pytorch.dynamo.freezing import Frozen
from lightsched.pytorch.dynamo.program_cache import cached_build
from lightsched.pytorch.lowering.minifloats import e2m1_tables, with_tables_built_in
from lightsched.pytorch.options import Options
from lightsched.rules import DEFAULT_RULES
from lightsched.runtime.executable import Executable
from lightsched.runtime.sizes import Size, evaluate, names_in
from lightsched.schedule.driver import schedule_module
from lightsched.schedule.naming import KernelTable
from lightsched.schedule.result import Schedule

# Of all functions and graphs: launches with equal code get one name, and so one source, which is compiled once.
KERNELS = KernelTable()


@attrs.frozen
class Result:
    """An output: the row-major buffer that our kernels write, and the view of it that PyTorch expects."""

    dtype: torch.dtype
    device: torch.device
    stored_shape: tuple[Size, ...]
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]

    def allocate(self, dims: Mapping[str, int]) -> tuple[torch.Tensor, torch.Tensor]:
        stored, shape, strides = ([evaluate(n, dims) for n in part] for part in self.sizes)
        buffer = torch.empty(stored, dtype=self.dtype, device=self.device)
        is_same = stored == shape and list(buffer.stride()) == strides
        # Autograd would forbid the caller to change a view in place.
        return buffer, buffer if is_same else buffer.as_strided(shape, strides).detach()

    @property
    def sizes(self) -> tuple[tuple[Size, ...], ...]:
        return self.stored_shape, self.shape, self.strides


class CompiledRegion(torch.nn.Module):
    """`orders` has each input's name and the order of its dimensions in memory, or None for a scalar.

    `results` has each output's name, with None for an input that is updated in place.
    """

    def __init__(
        self,
        module: Module,
        orders: Mapping[str, tuple[int, ...] | None],
        results: Mapping[str, Result | None],
        options: Options,
    ) -> None:
        super().__init__()
        self.module, self._options, self._results = module, options, results
        self._names = list(orders)
        self._scalars = [name for name, order in orders.items() if order is None]
        self._permutations = {name: order for name, order in orders.items() if order and list(order) != sorted(order)}
        self._function_dims = module.function().dims
        in_results = (names_in(size) for result in results.values() if result for part in result.sizes for size in part)
        self._weights: dict[str, int] = {}
        self._frozen = Frozen(self._build, self._refill)
        self.dims = sorted(set(self._function_dims).union(*in_results))

    def freeze(self, places: Sequence[int | None]) -> None:
        """Make constants of the inputs that have a place here, which is among the graph's arguments."""
        chosen = zip(self._names, places, strict=True)
        self._weights = {name: place for name, place in chosen if place is not None and name not in self._scalars}

    @functools.cached_property
    def schedule(self) -> Schedule:
        return self._schedule_of(self.module, self._weights)

    def schedule_for(self, arguments: Sequence[Any]) -> Schedule:
        """The one that these arguments of the graph get."""
        return self._schedule_with(*self._with_tables({name: arguments[i] for name, i in self._weights.items()}))

    def _with_tables(self, weights: Mapping[str, torch.Tensor]) -> tuple[Function, list[str]]:
        """The function with any tables of fp4's values built in, and the weights that remain."""
        tables = e2m1_tables(weights)
        return with_tables_built_in(self.module.function(), tables), [name for name in weights if name not in tables]

    def _schedule_with(self, function: Function, constants: list[str]) -> Schedule:
        return self.schedule if constants == list(self._weights) else self._schedule_of(Module((function,)), constants)

    def _schedule_of(self, module: Module, constants: Iterable[str]) -> Schedule:
        options = self._options
        with KERNELS.shared():
            return schedule_module(module, options.target, DEFAULT_RULES, tf32=options.tf32, constants=constants)

    def _build(self, weights: Mapping[str, torch.Tensor]) -> Executable:
        function, names = self._with_tables(weights)
        schedule = functools.partial(self._schedule_with, function, names)
        constants = {name: self._as_stored(name, weights[name]) for name in names}
        # The backend sends only a GPU's tensors here under "auto", and the simulator cannot take those.
        device = "sim" if self._options.device == "sim" else "gpu"
        executable = cached_build(function, self._options, schedule, device, constants)
        return executable._replaying_graphs() if self._options.cudagraphs else executable

    def _refill(self, executable: Executable, weights: Mapping[str, torch.Tensor]) -> None:
        executable._replace_constants({name: self._as_stored(name, weight) for name, weight in weights.items()})

    def _as_stored(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.permute(self._permutations[name]) if name in self._permutations else tensor

    def forward(self, values: Sequence[Any], dims: Mapping[str, int]) -> list[torch.Tensor]:
        given = dict(zip(self._names, values, strict=True))
        inputs = dict(given)
        executable, constants = self._frozen.executable_for({name: inputs[name] for name in self._weights})
        for name in constants:
            del inputs[name]
        for name in self._permutations.keys() & inputs.keys():
            inputs[name] = self._as_stored(name, inputs[name])
        for name in self._scalars:
            if isinstance(inputs[name], torch.Tensor):
                inputs[name] = inputs[name].item()
        for name in self._function_dims:
            inputs[name] = dims[name]
        outputs = {n: result.allocate(dims) if result else (inputs[n], given[n]) for n, result in self._results.items()}
        executable.run(inputs, out={name: buffer for name, (buffer, _) in outputs.items()})
        return [view for _, view in outputs.values()]
