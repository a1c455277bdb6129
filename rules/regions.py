"""How to spread plain stores over threads: vector widths, and tiles for transposed inputs.

Fallback schedules whole groups with these; the other rules use them for borders, packs and second passes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from lightsched.analysis.addresses import Region, at, long_axes, unflatten, volume
from lightsched.analysis.invert import split_digits
from lightsched.analysis.simplify import linear, simplify
from lightsched.analysis.vectors import VECTOR_BYTES, contiguous_start, lane_axis, scattered_fetches, varies
from lightsched.ir import dtypes
from lightsched.ir.expr import ONE, TRUE, ZERO, Expr, axis, symbols_of
from lightsched.ir.traverse import loads_in
from lightsched.kernels.elementwise import Fold, Part, emit_elementwise
from lightsched.kernels.transpose import Transposition, emit_transpose
from lightsched.schedule.plan import Launch
from lightsched.schedule.sizes import estimate
from lightsched.schedule.target import Target

_SCATTERED_WIDTH = 4  # in a fold, wider lanes would spread a warp's many scalar loads over too many sectors
_SHORTEST_TILED_RUN = 16  # below this a thread's own lanes, or the cache, do a transposition as well


def plan_regions(regions: Sequence[Region], target: Target, **fields: Any) -> list[Launch]:
    """One launch for all the regions, but for those that need a tiled one of their own."""
    launches: list[Launch] = []
    parts: list[Part] = []
    for region in regions:
        if (tiled := _find_transposition(region)) is not None:
            note = f"transposes through shared memory; loads {tiled.load_width} and stores {tiled.store_width} wide"
            launches.append(emit_transpose(tiled, **{"label": "transpose", "notes": (note,), **fields}))
        else:
            parts += spread(region, target)
    return [*launches, plan_parts(parts, target, **fields)] if parts else launches


def plan_parts(parts: Sequence[Part], target: Target, **fields: Any) -> Launch:
    items = sum(estimate(part.item.extent) for part in parts)
    threads = min(256 if items >= 256 * target.sms else 64, target.threads_per_block)
    width = parts[0].lane.extent.value
    note = f"each thread {'folds' if parts[0].fold else 'computes'} {width} element{'s' * (width > 1)}"
    return emit_elementwise(parts, threads, **{"label": "elementwise", "notes": (note,), **fields})


def spread(region: Region, target: Target, fold: Fold | None = None) -> list[Part]:
    """The region as vectors of consecutive points, and the few points left over."""
    total = volume(region.axes)
    width = _widest(region, fold, target)
    while True:
        part = _part(region, fold, ZERO, simplify(total // width), width)
        if width == 1:
            return [part] if total is not ZERO else []
        values = part.fold.values if part.fold else ()
        scattered = any(_streams(fetch, total) for fetch in scattered_fetches(values, part.lane))
        whole = any(contiguous_start(s.buffer, s.offset, s.guard, part.lane) is not None for s in part.stores)
        if whole and not (scattered and width > _SCATTERED_WIDTH):
            break
        width = min(width // 2, _SCATTERED_WIDTH) if scattered else width // 2
    left = simplify(total % width)
    return [part] if left is ZERO else [part, _part(region, fold, part.item.extent * width, left, 1)]


def _part(region: Region, fold: Fold | None, first: Expr, count: Expr, width: int) -> Part:
    item, lane = axis("item", count), lane_axis(width)
    point = unflatten(first + item * width + lane, long_axes(region.axes))
    return Part(item, lane, tuple(store.at(point) for store in region.stores), fold and fold.at(point))


def _streams(fetch: Expr, total: Expr) -> bool:
    """Whether the fetch reads about as much as the region writes, unlike a bias or a scale."""
    return 4 * estimate(fetch.value.size) >= estimate(total)


def _widest(region: Region, fold: Fold | None, target: Target) -> int:
    """One 16-byte access of the largest streamed type: more lanes would leave gaps between threads."""
    total, axes = volume(region.axes), long_axes(region.axes)
    if not axes or not region.stores or (fold and fold.reduction.where is not TRUE):
        return 1
    values = [*(store.value for store in region.stores), *(fold.values if fold else ())]
    streamed = [fetch.dtype for fetch in loads_in(values) if _streams(fetch, total) and varies(fetch, axes[-1])]
    width = VECTOR_BYTES // max(map(dtypes.size_of, [*streamed, *(store.buffer.dtype for store in region.stores)]))
    # A long fold over few outputs needs threads more than it needs vectors.
    is_long = fold is not None and estimate(volume(fold.reduction.axes)) > 64
    while width > 1 and estimate(total) < width * (128 * target.sms if is_long else 1):
        width //= 2
    return width


def _find_transposition(region: Region) -> Transposition | None:
    axes, total = long_axes(region.axes), volume(region.axes)
    if len(axes) < 2:
        return None
    for fetch in loads_in(store.value for store in region.stores):
        offset = fetch.args[0]
        if offset.has_load or not _streams(fetch, total) or linear(offset).terms.get(axes[-1]) in (1, -1):
            continue
        values, digits = split_digits(axes, [offset])
        source = at(fetch, values)
        if source.op == "fetch" and (runs := _contiguous_runs(source.args[0], digits)) is not None:
            outer = tuple(digit for digit in digits if digit not in runs[0] + runs[1])
            split = Region(tuple(digits), tuple(store.at(values) for store in region.stores))
            return _with_widths(Transposition(split, source, outer, *runs))
    return None


def _contiguous_runs(offset: Expr, digits: list[Expr]) -> tuple[tuple[Expr, ...], tuple[Expr, ...]] | None:
    """The digits along which the source is near-contiguous, and the output's last ones, if those differ."""
    strides = {}
    for digit in digits:
        stride = simplify(at(offset, {digit: ONE}) - at(offset, {digit: ZERO}))
        if any(symbol.op != "dim" for symbol in symbols_of(stride)):
            return None
        strides[digit] = abs(estimate(stride))
    if strides[digits[-1]] < _SHORTEST_TILED_RUN or 1 not in strides.values():
        return None
    u = sorted((digit for digit in digits if 0 < strides[digit] < strides[digits[-1]]), key=lambda d: -strides[d])
    v = digits[max(map(digits.index, u)) + 1 :]
    return (tuple(u), tuple(v)) if min(estimate(volume(u)), estimate(volume(v))) >= _SHORTEST_TILED_RUN else None


def widths_dividing(extent: Expr, widest: int) -> Iterator[int]:
    """The powers of two from `widest` down to 1 that are known to divide `extent`."""
    alignment = linear(extent).alignment
    return (width for width in (32, 16, 8, 4, 2, 1) if width <= widest and alignment % width == 0)


def _with_widths(plan: Transposition) -> Transposition:
    widest = VECTOR_BYTES // dtypes.size_of(plan.source.dtype)

    def loads(width: int) -> bool:
        return not scattered_fetches([at(plan.source, plan.point(width, 1)[1])], lane_axis(width))

    def stores(width: int) -> bool:
        store = plan.region.stores[0].at(plan.point(1, width)[1])
        return contiguous_start(store.buffer, store.offset, store.guard, lane_axis(width)) is not None

    load_width = next(filter(loads, widths_dividing(volume(plan.u), widest)))
    store_width = next(filter(stores, widths_dividing(volume(plan.v), widest)))
    return attrs.evolve(plan, load_width=load_width, store_width=store_width)
