"""A call at known sizes: its launches, their arguments and its workspace. Both devices run from this."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from lightsched import workspace
from lightsched.errors import Error
from lightsched.ir import dtypes
from lightsched.plan import MAX_BLOCKS, Im2col
from lightsched.runtime.program import (
    Argument,
    Im2colMapArgument,
    LaunchRecord,
    PointerArgument,
    Routine,
    ScalarArgument,
    SizeArgument,
    TensorMapArgument,
)
from lightsched.runtime.signature import Shape
from lightsched.runtime.sizes import evaluate
from lightsched.runtime.tensor_maps import MAP_BYTES, TensorMap

# Makes the kernel argument for a tensor map of the buffer at an address.
Encoder = Callable[[TensorMap, int], np.void]


@attrs.frozen
class Step:
    """A launch that runs at these sizes."""

    position: int  # in Routine.launches
    launch: LaunchRecord
    blocks: int
    slots: tuple[int, ...]  # where each argument lies in the list that `CallPlan.values` returns


def tensor_map_at(routine: Routine, argument: TensorMapArgument, dims: Mapping[str, int]) -> TensorMap:
    extents, strides = (tuple(evaluate(size, dims) for size in part) for part in (argument.sizes, argument.strides))
    walk = Im2col(argument.lower, argument.upper, argument.steps) if isinstance(argument, Im2colMapArgument) else None
    dtype, offset = routine.buffers[argument.buffer].dtype, evaluate(argument.offset, dims)
    return TensorMap(dtype, offset, extents, strides, argument.box, argument.swizzle, walk)


class CallPlan:
    def __init__(self, routine: Routine, dims: Mapping[str, int]) -> None:
        self.routine, self.dims = routine, dict(dims)
        signature = routine.signature()
        running = [
            (position, launch, blocks)
            for position, launch in enumerate(routine.launches)
            if evaluate(launch.when, dims) and (blocks := evaluate(launch.blocks, dims))
        ]
        uses = [launch.buffers for _, launch, _ in running]
        used = {buffer for buffers in uses for buffer in buffers}

        # A temporary of a variant that does not run takes no room, and its shape may be nonsense.
        self.shapes: list[Shape] = [
            signature.shape_at(array.name, array.shape, dims) if array.role != "temporary" or i in used else (0,)
            for i, array in enumerate(routine.buffers)
        ]
        self.nbytes = [
            math.prod(shape) * dtypes.size_of(array.dtype)
            for array, shape in zip(routine.buffers, self.shapes, strict=True)
        ]
        temporaries = {i: self.nbytes[i] for i, array in enumerate(routine.buffers) if array.role == "temporary"}
        offsets, self.workspace_bytes = workspace.place(uses, temporaries)
        self.offsets = [offsets.get(i, 0) for i in temporaries]

        first_scalar = len(routine.buffers)
        self._scalar_slots = {p.name: first_scalar + i for i, p in enumerate(signature.scalars)}
        self._first_size = first_scalar + len(signature.scalars)
        self._sizes: list[Any] = []
        self._maps: list[tuple[int, int, TensorMap]] = []  # slot, buffer, map
        self.steps = [self._step(*each) for each in running]

    @staticmethod
    def of_setup(routine: Routine) -> CallPlan:
        """The launches that run once. They use no dim, and none of a call's arrays or scalars."""
        used = {buffer for launch in routine.setup for buffer in launch.buffers}
        buffers = tuple(a if i in used else attrs.evolve(a, shape=(0,)) for i, a in enumerate(routine.buffers))
        return CallPlan(attrs.evolve(routine, parameters=(), buffers=buffers, launches=routine.setup), {})

    def values(self, addresses: Sequence[int], scalars: Sequence[Any], encode: Encoder) -> list[Any]:
        """Every kernel argument of the call, each a NumPy scalar of exactly its parameter's size."""
        values = [*map(np.uint64, addresses), *scalars, *self._sizes]
        for slot, buffer, tensor_map in self._maps:
            values[slot] = encode(tensor_map, addresses[buffer])
        return values

    def _step(self, position: int, launch: LaunchRecord, blocks: int) -> Step:
        if not 0 < blocks <= MAX_BLOCKS:
            raise self._refusal(launch, f"it would need {blocks} blocks, and the limit is {MAX_BLOCKS}")
        if blocks % launch.cluster:
            raise self._refusal(launch, f"{blocks} blocks do not make whole clusters of {launch.cluster}")
        return Step(position, launch, blocks, tuple(self._slot(launch, argument) for argument in launch.arguments))

    def _slot(self, launch: LaunchRecord, argument: Argument) -> int:
        if isinstance(argument, PointerArgument):
            return argument.buffer
        if isinstance(argument, ScalarArgument):
            return self._scalar_slots[argument.parameter]
        slot = self._first_size + len(self._sizes)
        if isinstance(argument, SizeArgument):
            value, (low, high) = evaluate(argument.value, self.dims), dtypes.integer_range(argument.dtype)
            if not low <= value <= high:
                raise self._refusal(launch, f"the size {value} does not fit {argument.dtype}")
            self._sizes.append(dtypes.to_numpy(argument.dtype).type(value))
        else:
            self._sizes.append(np.void(bytes(MAP_BYTES)))
            if tensor_map := self._tensor_map(launch, argument):
                self._maps.append((slot, argument.buffer, tensor_map))
        return slot

    def _tensor_map(self, launch: LaunchRecord, argument: TensorMapArgument) -> TensorMap | None:
        """None for an empty tensor, which has no map and from which a kernel has nothing to load."""
        array = self.routine.buffers[argument.buffer]
        tensor_map = tensor_map_at(self.routine, argument, self.dims)
        if tensor_map.is_empty:
            return None
        if rule := tensor_map.broken_rule(self.nbytes[argument.buffer]):
            raise self._refusal(launch, f"{array.name!r} cannot have {tensor_map}: {rule}")
        return tensor_map

    def _refusal(self, launch: LaunchRecord, reason: str) -> Error:
        at = "".join(f", {dim} = {value}" for dim, value in self.dims.items())
        return Error(f"cannot launch {launch.kernel} of {self.routine.name}{at}: {reason}")
