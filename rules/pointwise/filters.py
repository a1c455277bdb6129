"""The filters of a serial reduction, copied first so that neighbouring threads read neighbouring values.

A channels-last depthwise convolution keeps each channel's taps together, so every lane's weight is in another line.
"""

from __future__ import annotations

import attrs

from lightsched.analysis.index.addresses import Region, Store, fetch, flatten, long_axes, volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.vectors import varies, varies_with_any
from lightsched.analysis.match.operands import stride_along
from lightsched.ir.expr import ONE, TRUE, ZERO, Buffer, Expr
from lightsched.ir.traverse import loads_in, replace
from lightsched.kernels.pointwise.elementwise import SerialReduction
from lightsched.plan import Launch
from lightsched.rules.common.delegation import preparing
from lightsched.rules.pointwise.regions import plan_regions
from lightsched.target import Target

_FEWEST_TERMS_PER_SM = 2**14  # a scattered load takes about a clock for each lane, so these outlast a launch
_LEAST_REUSE = 32


def repack_filters(region: Region, serial: SerialReduction, target: Target) -> tuple[SerialReduction, list[Launch]]:
    """The reduction, reading copies with the region's last axis innermost where that pays, and their launches."""
    axes, taps = long_axes(region.axes), long_axes(serial.reduction.axes)
    is_large = region.stores and estimate(volume(axes + taps)) >= _FEWEST_TERMS_PER_SM * target.sms
    if not is_large or serial.reduction.where is not TRUE or estimate(volume(axes[:-1])) < _LEAST_REUSE:
        return serial, []
    *pixels, channel = axes
    copies: dict[Expr, Expr] = {}
    launches: list[Launch] = []
    for read in loads_in(serial.values):
        offset = read.args[0]
        is_filter = varies(offset, channel) and varies_with_any(offset, taps) and not varies_with_any(read, pixels)
        if is_filter and stride_along(offset, [channel]) not in (ZERO, ONE):
            box = (*(tap for tap in taps if varies(read, tap)), channel)
            name = f"repacked filter {len(copies)} of {region.stores[0].buffer.name}"
            buffer = Buffer(name, tuple(each.extent for each in box), read.dtype)
            place = flatten(box, buffer.shape)
            copies[read] = fetch(buffer, place)
            copy = plan_regions([Region(box, (Store(buffer, place, read),))], target)
            launches += preparing(copy, f"repacks {read.value.name} with its channels last", "repack")
    return attrs.evolve(serial, values=tuple(replace(value, copies) for value in serial.values)), launches
