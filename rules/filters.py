"""The filters of a serial fold, copied first so that neighbouring threads read neighbouring values.

A channels-last depthwise convolution keeps each channel's taps together, so every lane's weight is in another line.
"""

from __future__ import annotations

import attrs

from lightsched.analysis.addresses import Region, Store, fetch, flatten, long_axes, volume
from lightsched.analysis.estimates import estimate
from lightsched.analysis.operands import stride_along
from lightsched.analysis.vectors import varies, varies_with_any
from lightsched.ir.expr import ONE, TRUE, ZERO, Buffer, Expr
from lightsched.ir.traverse import loads_in, replace
from lightsched.kernels.elementwise import Fold
from lightsched.rules.regions import plan_regions
from lightsched.schedule.plan import Launch
from lightsched.schedule.target import Target

_FEWEST_TERMS_PER_SM = 2**14  # a scattered load takes about a clock for each lane, so these outlast a launch
_LEAST_REUSE = 32


def pack_filters(region: Region, fold: Fold, target: Target) -> tuple[Fold, list[Launch]]:
    """The fold, reading copies with the region's last axis innermost where that pays, and the launches that copy."""
    axes, taps = long_axes(region.axes), long_axes(fold.reduction.axes)
    is_large = region.stores and estimate(volume(axes + taps)) >= _FEWEST_TERMS_PER_SM * target.sms
    if not is_large or fold.reduction.where is not TRUE or estimate(volume(axes[:-1])) < _LEAST_REUSE:
        return fold, []
    *pixels, channel = axes
    copies: dict[Expr, Expr] = {}
    launches: list[Launch] = []
    for read in loads_in(fold.values):
        offset = read.args[0]
        is_filter = varies(offset, channel) and varies_with_any(offset, taps) and not varies_with_any(read, pixels)
        if is_filter and stride_along(offset, [channel]) not in (ZERO, ONE):
            box = (*(tap for tap in taps if varies(read, tap)), channel)
            name = f"packed filter {len(copies)} of {region.stores[0].buffer.name}"
            buffer = Buffer(name, tuple(each.extent for each in box), read.dtype)
            place = flatten(box, buffer.shape)
            copies[read] = fetch(buffer, place)
            note = f"packs {read.value.name} with its channels last"
            copy = Region(box, (Store(buffer, place, read),))
            launches += plan_regions([copy], target, label="pack", stages=(), notes=(note,))
    return attrs.evolve(fold, values=tuple(replace(value, copies) for value in fold.values)), launches
