"""Stores the temporaries around convolutions with their channels last, so that no launch has to repack them.

Buffers that are joined channel by channel, as by pads, pools, reshapes and norms, move together. The change only
renames indices, so a poor choice costs time and never a value.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import attrs

from lightsched.analysis.index.addresses import long_axes
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import VECTOR_BYTES, varies, varies_with_any
from lightsched.analysis.match.contraction import is_contraction
from lightsched.analysis.redundancy import with_loads_changed
from lightsched.ir import dtypes
from lightsched.ir.expr import ONE, Buffer, Expr, load
from lightsched.ir.function import Function, Stage
from lightsched.ir.traverse import loads_in

Channels = tuple[Buffer, range]  # a buffer, and the dimensions to move: a group norm splits the channels in two


def with_channels_last(function: Function) -> Function:
    """The same function, with the dimensions of some temporaries in another order."""
    wanted = [found for stage in function.stages for found in _convolved(stage)]
    filtered = [found for stage in function.stages for found in _filtered(stage)]
    if not wanted and not filtered:
        return function
    outputs = set(function.roots)
    movable: dict[Buffer, Stage] = {}
    for stage in function.stages:
        if outputs.isdisjoint(stage.outputs) and (stage.reduction is None or stage.reduction.combiner.associative):
            movable |= dict.fromkeys(stage.outputs, stage)
    readers: dict[Buffer, list[Stage]] = {}
    for stage in dict.fromkeys(movable.values()):
        for buffer in stage.reads:
            readers.setdefault(buffer, []).append(stage)

    moved: dict[Buffer, range] = {}
    for pending, is_spreading in (wanted[::-1], True), (filtered, False):
        while pending:
            buffer, channels = pending.pop()
            if buffer not in movable or buffer in moved or not _changes_memory(buffer, channels):
                continue
            moved |= dict.fromkeys(movable[buffer].outputs, channels)
            pending += _sources(movable[buffer], channels) if is_spreading else ()
            for output in movable[buffer].outputs:
                later = (
                    each for each in readers.get(output, ()) if is_spreading or len(each.axes) == len(output.shape)
                )
                pending += (each for reader in later for each in _results(reader, output, channels))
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
                yield image.value, range(dimension, dimension + 1)


def _filtered(stage: Stage) -> Iterator[Channels]:
    """The result of a depthwise convolution whose input has its channels last, since its threads follow the result.

    Only the elementwise stages after it move with it.
    """
    if stage.reduction is None or stage.reduction.combiner.simple_ops != ("add",) or stage.values[0].op != "mul":
        return
    for image in (each for each in loads_in(stage.values) if len(each.args) == len(stage.axes) > 1):
        *places, channel = image.args
        own = _varying(stage.axes, [each for each in stage.axes if varies(channel, each)])
        slides = (
            varies_with_any(i, stage.axes) and varies_with_any(i, long_axes(stage.reduction.axes)) for i in places
        )
        if len(own) == 1 and any(slides) and not varies_with_any(channel, long_axes(stage.reduction.axes)):
            yield stage.outputs[0], own


def _varying(items: Sequence[Expr], axes: Sequence[Expr]) -> range:
    """From the first to the last of `items` that vary with `axes`."""
    found = [place for place, item in enumerate(items) if varies_with_any(item, axes)]
    return range(found[0], found[-1] + 1) if found else range(0)


def _sources(stage: Stage, channels: range) -> Iterator[Channels]:
    """The pictures that a stage reads channel by channel, given which of its own dimensions are the channels."""
    before, plane = stage.axes[: channels.start], stage.axes[channels.stop :]
    for read in loads_in(stage.expressions):
        own = _varying(read.args, stage.axes[channels.start : channels.stop])
        if own and varies_with_any(read, plane) and not any(varies_with_any(read.args[d], before + plane) for d in own):
            yield read.value, own


def _results(reader: Stage, buffer: Buffer, channels: range) -> Iterator[Channels]:
    """The reader's result, if the buffer is among its sources."""
    indices = [read.args[d] for read in loads_in(reader.expressions) if read.value == buffer for d in channels]
    own = _varying(reader.axes, [each for each in reader.axes if any(varies(index, each) for index in indices)])
    if own and (buffer, channels) in _sources(reader, own):
        yield reader.outputs[0], own


def _changes_memory(buffer: Buffer, channels: range) -> bool:
    are_long = [simplify(extent) is not ONE for extent in buffer.shape]
    return any(are_long[channels.start : channels.stop]) and any(are_long[channels.stop :])


def _to_end(items: Sequence[Expr], channels: range) -> tuple[Expr, ...]:
    return *items[: channels.start], *items[channels.stop :], *items[channels.start : channels.stop]


def _with_moved(stage: Stage, moved: Mapping[Buffer, range]) -> Stage:
    if not any(buffer in moved for buffer in stage.outputs + stage.reads):
        return stage

    def stored(buffer: Buffer) -> Buffer:
        return attrs.evolve(buffer, shape=_to_end(buffer.shape, moved[buffer])) if buffer in moved else buffer

    def change(read: Expr) -> Expr:
        return load(stored(read.value), _to_end(read.args, moved[read.value])) if read.value in moved else read

    if (reduction := stage.reduction) and reduction.combiner.associative and not is_contraction(stage, stage.values[0]):
        # A norm's results are stored in the order of its terms.
        last = [read.args[d] for read in loads_in(stage.values) for d in moved.get(read.value, ())]
        order = sorted(reduction.axes, key=lambda each: any(varies(index, each) for index in last))
        stage = attrs.evolve(stage, reduction=attrs.evolve(reduction, axes=tuple(order)))
    return attrs.evolve(
        with_loads_changed(stage, change),
        outputs=tuple(map(stored, stage.outputs)),
        axes=_to_end(stage.axes, moved[stage.outputs[0]]) if stage.outputs[0] in moved else stage.axes,
    )
