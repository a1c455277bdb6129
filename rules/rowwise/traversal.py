"""Which way threads traverse rows, and how many rows and columns each takes at a step."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from lightsched.analysis.fusion.rows import Rows
from lightsched.analysis.index.addresses import at, unflatten, volume
from lightsched.analysis.index.estimates import NOMINAL_SIZE, estimate
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import (
    VECTOR_BYTES,
    lane_axis,
    varies,
    varies_with_any,
    vector_access,
    widths_dividing,
)
from lightsched.ir import dtypes
from lightsched.ir.expr import TRUE, ZERO, Expr, axis, binary, ceil_div, const, less, symbols_of
from lightsched.ir.traverse import loads_in
from lightsched.kernels.reduce.rows import RowTile
from lightsched.rules.rowwise.registers import chunk_loads

WIDEST = 32  # one vector of 4-bit weights
_SHORTEST_INTERLEAVED = 128  # columns; shorter rows are windows
_PROBE = 32  # elements over which a stride is averaged: packed ones share addresses


@attrs.frozen
class Traversal:
    """Rows with both kinds of axes in the order of memory."""

    rows: Rows
    source: Expr | None  # the fetch that moves the most bytes
    across: bool  # whether it is contiguous from row to row, not along a row
    run: int = 1  # if so, for about how many rows
    is_interleaved: bool = False  # across, but with a few columns of each row together, as a group norm's channels are

    @property
    def has_row_vectors(self) -> bool:
        return self.across and not self.is_interleaved


def buffer_bytes(fetch: Expr) -> int:
    return estimate(fetch.value.size) * dtypes.size_of(fetch.dtype)


def choose_traversal(rows: Rows, operands: Sequence[Expr]) -> Traversal:
    """Follow the largest buffer that `operands` stream."""
    streamed = [fetch for fetch in loads_in(operands) if varies_with_any(fetch, rows.columns)]
    if not streamed:
        return Traversal(rows, None, across=False)
    source = max(streamed, key=lambda fetch: (varies_with_any(fetch, rows.axes), buffer_bytes(fetch)))
    stride = {each: mean_stride(source.args[0], each) for each in rows.axes + rows.columns}
    columns = sorted(rows.columns, key=lambda each: -stride[each])
    near = sorted((each for each in rows.axes if stride[each] < stride[columns[-1]]), key=lambda each: -stride[each])
    if not near or stride[near[-1]] > 2:
        near = []
    width = estimate(columns[-1].extent)
    is_narrow = stride[columns[-1]] == 1 and width * dtypes.size_of(source.dtype) <= VECTOR_BYTES
    is_interleaved = not near and is_narrow and estimate(volume(columns)) >= _SHORTEST_INTERLEAVED
    if is_interleaved:
        near = [each for each in rows.axes if stride[each] == width][:1]
    # Rows that read the same part of the source go last, so that they meet in the cache.
    axes = sorted((each for each in rows.axes if each not in near), key=lambda each: not varies(source, each))
    ordered = attrs.evolve(rows, axes=(*axes, *near), columns=tuple(columns))
    return Traversal(ordered, source, bool(near), estimate(volume(near)), is_interleaved and bool(near))


def mean_stride(offset: Expr, along: Expr) -> float:
    """Elements between neighbours along an axis; infinite if that depends on data, or if the axis is not used."""
    if any(varies(index, along) for index in loads_in([offset])):
        return math.inf
    origin = {s: const(NOMINAL_SIZE if s.op == "dim" else 0, s.dtype) for s in symbols_of(offset)}
    steps = max(min(estimate(along.extent) - 1, _PROBE), 1)
    distance = simplify(at(offset, origin | {along: const(steps)}) - at(offset, origin))
    if distance.op != "const" or not varies(offset, along):
        return math.inf
    return abs(distance.value) / steps


def vector_width(traversal: Traversal, beside: Sequence[str] = ()) -> int:
    """The most rows or columns for which the source is one access, as is a vector of each type `beside`."""
    axes = traversal.rows.axes if traversal.has_row_vectors else traversal.rows.columns
    if traversal.source is None:
        return 1
    total, size = volume(axes), dtypes.size_of(traversal.source.dtype)
    for width in widths_dividing(total, WIDEST):
        if any(width * dtypes.size_of(dtype) > VECTOR_BYTES for dtype in beside):
            continue
        lane = lane_axis(width)
        point = unflatten(axis("vector", simplify(total // width)) * width + lane, axes)
        access = vector_access(traversal.source.value, *(at(part, point) for part in traversal.source.args), lane)  # type: ignore[call-arg]
        if access is not None and access.count * size <= VECTOR_BYTES:
            return width
    return 1


def make_tile(traversal: Traversal, rows_at_once: int, columns_at_once: int) -> RowTile:
    """`columns_at_once` must divide the columns, and across, `rows_at_once` the rows."""
    rows = traversal.rows
    row_lane, column_lane = axis("row_lane", rows_at_once), axis("column_lane", columns_at_once)
    step = axis("step", simplify(volume(rows.columns) // columns_at_once))
    point = unflatten(step * columns_at_once + column_lane, rows.columns)
    if traversal.across or rows_at_once == 1:
        row, exists = axis("row", simplify(volume(rows.axes) // rows_at_once)), TRUE
        point |= unflatten(row * rows_at_once + row_lane, rows.axes)
    else:
        row, digits, exists = _sharing_last_axis(rows.axes, row_lane)
        point |= digits
    tile = RowTile(rows, traversal.across, row, row_lane, step, column_lane, point, exists)
    work = attrs.evolve(rows.at(point), row_stores=tuple(map(tile.place, rows.row_stores)))
    return attrs.evolve(tile, work=work, loads=tuple(chunk_loads(work.terms, tile.columns, tile.lanes)))


def _sharing_last_axis(axes: Sequence[Expr], row_lane: Expr) -> tuple[Expr, dict[Expr, Expr], Expr]:
    """Rows in bundles that differ in the last axis alone: the bundle, each axis, and whether a lane has a row."""
    *outer, last = axes
    count = row_lane.extent.value
    bundle = axis("bundle", simplify(ceil_div(last.extent, count)))
    row = axis("row", volume([*outer, bundle]))
    digits = unflatten(row, [*outer, bundle])
    wanted = digits.pop(bundle) * count + row_lane
    if simplify(last.extent % count) is ZERO:
        return row, digits | {last: wanted}, TRUE
    clamped = binary("min", wanted, binary("max", last.extent - 1, ZERO))
    return row, digits | {last: clamped}, less(wanted, last.extent)
