"""How to spread plain stores over threads: vector widths, and tiles for transposed inputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import attrs

from lightsched.analysis.index.addresses import Region, long_axes, unflatten, volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import VECTOR_BYTES, contiguous_start, lane_axis, scattered_fetches, varies
from lightsched.ir import dtypes
from lightsched.ir.expr import TRUE, ZERO, Expr, axis
from lightsched.ir.traverse import loads_in
from lightsched.kernels.pointwise.elementwise import Part, SerialReduction, emit_elementwise
from lightsched.kernels.pointwise.transpose import emit_transpose
from lightsched.plan import Launch
from lightsched.rules.common.delegation import preparing
from lightsched.rules.common.loads import Layout
from lightsched.rules.pointwise.transposes import find_transposition, streams
from lightsched.target import Target

_SCATTERED_WIDTH = 4  # in a reduction, wider lanes would spread a warp's many scalar loads over too many sectors


@attrs.frozen
class PerThread:
    """What each thread of an elementwise kernel does."""

    width: int  # consecutive outputs
    reduces: bool
    windows: int = 1  # that overlap, and share their loads

    def notes(self) -> list[str]:
        if self.windows > 1:
            return [f"each thread reduces {self.windows} neighbouring windows, sharing their loads"]
        return [f"each thread {'reduces' if self.reduces else 'computes'} {self.width} element{'s' * (self.width > 1)}"]


@attrs.frozen
class Transposed:
    is_interleaved: bool
    load_width: int
    store_width: int

    def notes(self) -> list[str]:
        return [f"transposes through shared memory; loads {self.load_width} and stores {self.store_width} wide"]


def plan_repacks(operands: Layout, target: Target) -> list[Launch]:
    sources = ", ".join(dict.fromkeys(read.value.name for read in loads_in(x.source for x in operands if x.repack)))
    launches = plan_regions([each.repack for each in operands if each.repack], target)
    return preparing(launches, f"repacks {sources} into aligned lines", "repack")


def plan_regions(regions: Sequence[Region], target: Target) -> list[Launch]:
    """One launch for all the regions, but for those that need a tiled one of their own."""
    launches: list[Launch] = []
    parts: list[Part] = []
    for region in regions:
        tiled = find_transposition(region)
        if tiled is not None and tiled.threads <= target.threads_per_block:
            choice = Transposed(tiled.is_interleaved, tiled.load_width, tiled.store_width)
            launches.append(emit_transpose(tiled).described("transpose", choice))
        else:
            parts += spread(region, target)
    return [*launches, plan_parts(parts, target, "elementwise")] if parts else launches


def plan_parts(parts: Sequence[Part], target: Target, label: str, windows: int = 1) -> Launch:
    items = sum(estimate(part.item.extent) for part in parts)
    threads = min(256 if items >= 256 * target.sms else 64, target.threads_per_block)
    choice = PerThread(parts[0].lane.extent.value, parts[0].serial is not None, windows)
    return emit_elementwise(parts, threads).described(label, choice)


def spread_all(regions: Iterable[Region], target: Target) -> list[Part]:
    return [part for region in regions for part in spread(region, target)]


def spread(region: Region, target: Target, serial: SerialReduction | None = None) -> list[Part]:
    """The region as vectors of consecutive points, and the few points left over."""
    total = volume(region.axes)
    width = _widest(region, serial, target)
    while True:
        part = _part(region, serial, ZERO, simplify(total // width), width)
        if width == 1:
            return [part] if total is not ZERO else []
        values = part.serial.values if part.serial else ()
        scattered = any(streams(fetch, total) for fetch in scattered_fetches(values, part.lane))
        whole = any(contiguous_start(s.buffer, s.offset, s.guard, part.lane) is not None for s in part.stores)
        if whole and not (scattered and width > _SCATTERED_WIDTH):
            break
        width = min(width // 2, _SCATTERED_WIDTH) if scattered else width // 2
    left = simplify(total % width)
    return [part] if left is ZERO else [part, _part(region, serial, part.item.extent * width, left, 1)]


def _part(region: Region, serial: SerialReduction | None, first: Expr, count: Expr, width: int) -> Part:
    item, lane = axis("item", count), lane_axis(width)
    point = unflatten(first + item * width + lane, long_axes(region.axes))
    return Part(item, lane, tuple(store.at(point) for store in region.stores), serial and serial.at(point))


def _widest(region: Region, serial: SerialReduction | None, target: Target) -> int:
    """One 16-byte access of the largest streamed type: more lanes would leave gaps between threads."""
    total, axes = volume(region.axes), long_axes(region.axes)
    if not axes or not region.stores or (serial and serial.reduction.where is not TRUE):
        return 1
    values = [*(store.value for store in region.stores), *(serial.values if serial else ())]
    streamed = [fetch.dtype for fetch in loads_in(values) if streams(fetch, total) and varies(fetch, axes[-1])]
    width = VECTOR_BYTES // max(map(dtypes.size_of, [*streamed, *(store.buffer.dtype for store in region.stores)]))
    # A long reduction over few outputs needs threads more than it needs vectors.
    is_long = serial is not None and estimate(volume(serial.reduction.axes)) > 64
    while width > 1 and estimate(total) < width * (128 * target.sms if is_long else 1):
        width //= 2
    return width
