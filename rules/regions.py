"""How to spread plain stores over threads: vector widths, and tiles for transposed inputs.

Fallback schedules whole groups with these; the other rules use them for borders, packs and second passes.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from lightsched.analysis.addresses import Region, long_axes, unflatten, volume
from lightsched.analysis.estimates import estimate
from lightsched.analysis.simplify import simplify
from lightsched.analysis.vectors import VECTOR_BYTES, contiguous_start, lane_axis, scattered_fetches, varies
from lightsched.ir import dtypes
from lightsched.ir.expr import TRUE, ZERO, Expr, axis
from lightsched.ir.traverse import loads_in
from lightsched.kernels.elementwise import Fold, Part, emit_elementwise
from lightsched.kernels.transpose import emit_transpose
from lightsched.rules.transposes import find_transposition, streams
from lightsched.schedule.plan import Launch
from lightsched.schedule.target import Target

_SCATTERED_WIDTH = 4  # in a fold, wider lanes would spread a warp's many scalar loads over too many sectors


def plan_regions(regions: Sequence[Region], target: Target, **fields: Any) -> list[Launch]:
    """One launch for all the regions, but for those that need a tiled one of their own."""
    launches: list[Launch] = []
    parts: list[Part] = []
    for region in regions:
        if (launch := _plan_transpose(region, target, fields)) is not None:
            launches.append(launch)
        else:
            parts += spread(region, target)
    return [*launches, plan_parts(parts, target, **fields)] if parts else launches


def _plan_transpose(region: Region, target: Target, fields: dict[str, Any]) -> Launch | None:
    """A tiled launch, if the region needs one and the target's blocks have the threads for it."""
    if (tiled := find_transposition(region)) is None:
        return None
    note = f"transposes through shared memory; loads {tiled.load_width} and stores {tiled.store_width} wide"
    launch = emit_transpose(tiled, **{"label": "transpose", "notes": (note,), **fields})
    return launch if launch.threads <= target.threads_per_block else None


def plan_parts(parts: Sequence[Part], target: Target, **fields: Any) -> Launch:
    items = sum(estimate(part.item.extent) for part in parts)
    threads = min(256 if items >= 256 * target.sms else 64, target.threads_per_block)
    width = parts[0].lane.extent.value
    note = f"each thread {'folds' if parts[0].fold else 'computes'} {width} element{'s' * (width > 1)}"
    return emit_elementwise(parts, threads, **{"label": "elementwise", "notes": (note,), **fields})


def spread_all(regions: Iterable[Region], target: Target) -> list[Part]:
    return [part for region in regions for part in spread(region, target)]


def spread(region: Region, target: Target, fold: Fold | None = None) -> list[Part]:
    """The region as vectors of consecutive points, and the few points left over."""
    total = volume(region.axes)
    width = _widest(region, fold, target)
    while True:
        part = _part(region, fold, ZERO, simplify(total // width), width)
        if width == 1:
            return [part] if total is not ZERO else []
        values = part.fold.values if part.fold else ()
        scattered = any(streams(fetch, total) for fetch in scattered_fetches(values, part.lane))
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


def _widest(region: Region, fold: Fold | None, target: Target) -> int:
    """One 16-byte access of the largest streamed type: more lanes would leave gaps between threads."""
    total, axes = volume(region.axes), long_axes(region.axes)
    if not axes or not region.stores or (fold and fold.reduction.where is not TRUE):
        return 1
    values = [*(store.value for store in region.stores), *(fold.values if fold else ())]
    streamed = [fetch.dtype for fetch in loads_in(values) if streams(fetch, total) and varies(fetch, axes[-1])]
    width = VECTOR_BYTES // max(map(dtypes.size_of, [*streamed, *(store.buffer.dtype for store in region.stores)]))
    # A long fold over few outputs needs threads more than it needs vectors.
    is_long = fold is not None and estimate(volume(fold.reduction.axes)) > 64
    while width > 1 and estimate(total) < width * (128 * target.sms if is_long else 1):
        width //= 2
    return width
