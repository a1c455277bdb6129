"""Stores the temporaries around convolutions with their channels last, so that no launch has to repack them.

Buffers that are joined element by element, by pads and by pools move together. The change only renames indices, so a
poor choice costs time and never a value.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import attrs

from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import VECTOR_BYTES, varies, varies_with_any
from lightsched.analysis.match.contraction import is_contraction
from lightsched.ir import dtypes
from lightsched.ir.expr import ONE, Buffer, Expr, axis, load
from lightsched.ir.function import Function, Stage
from lightsched.ir.traverse import loads_in, rewrite

Channels = tuple[Buffer, int]  # a buffer, and the dimension to move


def with_channels_last(function: Function) -> Function:
    """The same function, with the dimensions of some temporaries in another order."""
    wanted = [found for stage in function.stages for found in _convolved(stage)]
    if not wanted:
        return function
    outputs = set(function.roots)
    movable: dict[Buffer, Stage] = {}
    for stage in function.stages:
        if outputs.isdisjoint(stage.outputs) and (stage.reduction is None or stage.reduction.combiner.associative):
            movable |= dict.fromkeys(stage.outputs, stage)
    neighbours: dict[Channels, list[Channels]] = {}
    for stage in dict.fromkeys(movable.values()):
        for dimension in {dimension for _, dimension in wanted}:
            for other in _joined(stage, dimension):
                if other in movable:
                    neighbours.setdefault((other, dimension), []).append((stage.outputs[0], dimension))
                    neighbours.setdefault((stage.outputs[0], dimension), []).append((other, dimension))

    normalised, seen = _normalised(function.stages), set()
    moved: dict[Buffer, int] = {}
    for first in wanted:
        if first[0] in movable and first not in seen:
            family = _reachable(first, neighbours)
            seen |= family
            changing = {buffer: dimension for buffer, dimension in family if _changes_memory(buffer, dimension)}
            if normalised.isdisjoint(changing) and moved.keys().isdisjoint(changing):
                moved |= changing
    if not moved:
        return function
    return attrs.evolve(function, stages=tuple(_with_moved(stage, moved) for stage in function.stages))


def _convolved(stage: Stage) -> Iterator[Channels]:
    """The input of a convolution whose channels are not last, if they would make whole copies there."""
    if stage.reduction is None or stage.reduction.combiner.simple_ops != ("add",):
        return
    loads, summed, rank = loads_in(stage.values), stage.reduction.axes, len(stage.axes)
    for weight in loads:
        own = [dimension for dimension, each in enumerate(stage.axes) if varies(weight, each)]
        if len(own) != 1 or own[0] == rank - 1 or not varies_with_any(weight, summed):
            continue
        (dimension,) = own
        for image in loads:
            if len(image.args) != rank or not varies(image.args[-1], stage.axes[-1]):
                continue
            slides = any(varies_with_any(index, summed) for index in image.args[dimension + 1 :])
            channels = simplify(image.value.shape[dimension])
            is_whole = (
                channels.op == "const" and channels.value * dtypes.size_of(image.dtype) % (VECTOR_BYTES // 2) == 0
            )
            if is_whole and (slides or dimension < rank - 2):
                yield image.value, dimension


def _joined(stage: Stage, dimension: int) -> Iterator[Buffer]:
    """The buffers that a stage reads or writes with its own channels in this dimension."""
    if dimension >= len(stage.axes) - 1:
        return
    yield from stage.outputs[1:]
    channel, others = stage.axes[dimension], stage.axes[:dimension] + stage.axes[dimension + 1 :]
    for read in loads_in(stage.expressions):
        if len(read.args) != len(stage.axes) or varies_with_any(read.args[-1], stage.axes[:-1]):
            continue
        if varies(read.args[dimension], channel) and not varies_with_any(read.args[dimension], others):
            yield read.value


def _reachable(first: Channels, neighbours: Mapping[Channels, Sequence[Channels]]) -> set[Channels]:
    found, pending = {first}, [first]
    while pending:
        fresh = [other for other in neighbours.get(pending.pop(), ()) if other not in found]
        found.update(fresh)
        pending += fresh
    return found


def _changes_memory(buffer: Buffer, dimension: int) -> bool:
    first, *later = (simplify(extent) is not ONE for extent in buffer.shape[dimension:])
    return first and any(later)


def _normalised(stages: Sequence[Stage]) -> set[Buffer]:
    """What a norm over whole lines computes. With its rows in one launch, it is faster as it is, repack included."""
    found: set[Buffer] = set()
    for stage in stages:
        if stage.reduction is None:
            is_normalised = not found.isdisjoint(stage.reads)
        else:
            lasts = [read.args[-1] for read in loads_in(stage.values) if read.args]
            is_normalised = any(
                varies_with_any(index, stage.reduction.axes) and not varies_with_any(index, stage.axes)
                for index in lasts
            ) and not is_contraction(stage, stage.values[0])
        found.update(stage.outputs if is_normalised else ())
    return found


def _to_end(items: Sequence[Expr], dimension: int) -> tuple[Expr, ...]:
    return *items[:dimension], *items[dimension + 1 :], items[dimension]


def _with_moved(stage: Stage, moved: Mapping[Buffer, int]) -> Stage:
    if not any(buffer in moved for buffer in stage.outputs + stage.reads):
        return stage

    def stored(buffer: Buffer) -> Buffer:
        return attrs.evolve(buffer, shape=_to_end(buffer.shape, moved[buffer])) if buffer in moved else buffer

    def change(expr: Expr) -> Expr:
        if expr.op == "axis" and expr.extent.has_load:
            return axis(expr.value, converted(expr.extent))
        if expr.op == "load" and expr.value in moved:
            return load(stored(expr.value), _to_end(expr.args, moved[expr.value]))
        return expr

    def converted(expr: Expr) -> Expr:
        return rewrite(expr, change)

    if (reduction := stage.reduction) is not None:
        summed, initial = (tuple(map(converted, part)) for part in (reduction.axes, reduction.initial))
        reduction = attrs.evolve(reduction, axes=summed, initial=initial, where=converted(reduction.where))
    return attrs.evolve(
        stage,
        outputs=tuple(map(stored, stage.outputs)),
        axes=_to_end(stage.axes, moved[stage.outputs[0]]) if stage.outputs[0] in moved else stage.axes,
        values=tuple(map(converted, stage.values)),
        reduction=reduction,
    )
