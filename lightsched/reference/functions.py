"""The NumPy interpreter that defines what a function computes. It shares no code with the rules."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightsched.errors import Error
from lightsched.ir import dtypes
from lightsched.ir.evaluate import Array, working_type
from lightsched.ir.expr import Buffer, Expr, dim
from lightsched.ir.function import Function, Stage
from lightsched.ir.traverse import evaluate_size
from lightsched.reference.shortcuts import fill_quickly, is_quick
from lightsched.reference.stages import StageRunner
from lightsched.runtime.signature import bind_inputs

_MAX_LAZY_STAGES = 40  # computing on demand recurses from stage to stage


def reference_of(function: Function, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """All of a function's outputs, by parameter name."""
    try:
        with np.errstate(all="ignore"):
            memory = _Memory(function, inputs)
            memory.compute_all()
    except MemoryError:
        raise Error(f"the buffers of {function.name} do not fit in this machine's memory") from None
    return {p.name: memory.arrays[p.output] for p in function.parameters if p.output}


def reference_at(function: Function, inputs: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Array]:
    """Some elements of the outputs, given by flat index, computing little more than they depend on."""
    outputs = {p.name: p.output for p in function.parameters if p.output}
    with np.errstate(all="ignore"):
        memory = _Memory(function, inputs)
        if len(function.stages) > _MAX_LAZY_STAGES:
            memory.compute_all()
        return {name: memory.take(outputs[name], np.asarray(flat, np.int64)) for name, flat in wanted.items()}


class _Memory:
    """The buffers of one run. Elements that are read before their stage has run are computed then."""

    def __init__(self, function: Function, inputs: Mapping[str, Any]) -> None:
        self._function = function
        self._dims, checked = bind_inputs(function, inputs)
        self._symbols = {dim(name): np.asarray(size, np.int64) for name, size in self._dims.items()}
        self.arrays: dict[Buffer, Array] = {}
        for parameter in function.parameters:
            if parameter.input:
                self.arrays[parameter.input] = checked[parameter.name]
            elif parameter.scalar and parameter.scalar.op == "scalar":
                value = np.asarray(checked[parameter.name])
                self._symbols[parameter.scalar] = value.astype(working_type(parameter.scalar.dtype))
        self._pending = {buffer: stage for stage in function.stages for buffer in stage.outputs}
        self._computed: dict[Stage, Array] = {}  # which elements are done, for stages computed in part

    def compute_all(self) -> None:
        keep = set(self._function.outputs)
        last_reader = {buffer: stage for stage in self._function.stages for buffer in stage.reads}
        for stage in self._function.stages:
            self._compute_whole(stage)
            for buffer in stage.reads:
                if last_reader[buffer] is stage and buffer not in keep:
                    del self.arrays[buffer]

    def take(self, buffer: Buffer, flat: Array) -> Array:
        if buffer in self._pending:
            self._compute_elements(self._pending[buffer], flat)
        return np.asarray(self.arrays[buffer].reshape(-1).take(flat))

    def _shape(self, buffer: Buffer) -> tuple[int, ...]:
        return tuple(max(evaluate_size(extent, self._dims), 0) for extent in buffer.shape)

    def _load(self, load: Expr, indices: list[Array]) -> Array:
        shape = self._shape(load.value)
        if 0 in shape:
            return np.zeros(())
        offset, inside = np.zeros((), np.int64), None
        # Small index arrays go first, so that only the last sums are of full size.
        for d in sorted(range(len(shape)), key=lambda d: indices[d].size):
            index = indices[d]
            if index.min() < 0 or index.max() >= shape[d]:
                valid = (index >= 0) & (index < shape[d])
                inside = valid if inside is None else inside & valid
                index = np.clip(index, 0, shape[d] - 1)
            offset = offset + index * math.prod(shape[d + 1 :])
        values = self.take(load.value, offset).astype(working_type(load.dtype), copy=False)
        return values if inside is None else np.where(inside, values, np.zeros((), values.dtype))

    def _allocate(self, stage: Stage) -> list[Array]:
        for buffer in stage.outputs:
            if buffer not in self.arrays:
                shape = self._shape(buffer)
                if math.prod(extent or 1 for extent in shape) >= 2**56:
                    raise MemoryError
                self.arrays[buffer] = np.empty(shape, dtypes.to_numpy(buffer.dtype))
        return [self.arrays[buffer] for buffer in stage.outputs]

    def _compute_whole(self, stage: Stage) -> None:
        arrays = self._allocate(stage)
        if arrays[0].size and not fill_quickly(stage, arrays, self._symbols, self._load):
            grid = [np.arange(extent) for extent in arrays[0].shape]
            StageRunner(stage, self._symbols, self._load).fill(arrays, grid, product=True)
        for buffer in stage.outputs:
            del self._pending[buffer]

    def _compute_elements(self, stage: Stage, flat: Array) -> None:
        arrays = self._allocate(stage)
        shape, size = arrays[0].shape, arrays[0].size
        runner = StageRunner(stage, self._symbols, self._load)
        # Reading many elements, or coming back for more again and again, costs more than computing them all.
        cheap = stage.reduction is None and self._pending.keys().isdisjoint(stage.reads)
        if size <= 1 or is_quick(stage) or (cheap and size <= 256 * flat.size):
            return self._compute_whole(stage)
        if stage not in self._computed:
            self._computed[stage] = np.zeros(size, bool)
        computed = self._computed[stage]
        missing = np.unique(flat[~computed[flat]])
        if not missing.size:
            return None
        points = list(np.unravel_index(missing, shape))
        grid = [np.unique(coordinate) for coordinate in points]
        grid_size = math.prod(map(len, grid))
        # A matrix product does a whole grid far faster, per element, than scattered points.
        if grid_size > missing.size * (200 if runner.is_contraction else 2):
            computed[missing] = True
            runner.fill([array.reshape(-1) for array in arrays], points, product=False, places=missing)
        elif 2 * grid_size > size:
            self._compute_whole(stage)
        else:
            computed.reshape(shape)[np.ix_(*grid)] = True
            runner.fill(arrays, grid, product=True)
        return None
