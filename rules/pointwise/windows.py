"""Short windows that overlap: a thread takes a few neighbouring ones and reads what they share once."""

from __future__ import annotations

import itertools

from lightsched.analysis.index.addresses import Region, at, long_axes, volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.vectors import VECTOR_BYTES
from lightsched.analysis.match.operands import stride_along
from lightsched.ir import dtypes
from lightsched.ir.expr import TRUE, Expr, axis, const
from lightsched.ir.traverse import loads_in, postorder, substitute
from lightsched.kernels.pointwise.elementwise import SerialReduction
from lightsched.rules.pointwise.transposes import streams
from lightsched.target import Target

_MOST_TAPS = 9  # every tap of every window is written out, and may hold a vector in registers
_MOST_NODES = 128  # in one tap and the epilogue
_FEWEST_THREADS_PER_SM = 512


def overlap_windows(region: Region, serial: SerialReduction, target: Target) -> tuple[Region, int] | None:
    """The reduction written out for several windows at each point, and how many, if that saves loads."""
    axes, taps = long_axes(region.axes), volume(serial.reduction.axes)
    if len(axes) < 2 or serial.reduction.where is not TRUE or taps.op != "const" or not 1 < taps.value <= _MOST_TAPS:
        return None
    if "mul" in (serial.reduction.combiner.simple_ops or ()):  # the loop keeps a product's exponent apart
        return None
    sliding = axes[-2]  # the last axis is the vector's
    if (
        sliding.extent.op != "const"
        or len(postorder([*serial.values, *(s.value for s in region.stores)])) > _MOST_NODES
    ):
        return None
    streamed = [fetch for fetch in loads_in(serial.values) if streams(fetch, volume(axes))]
    if not any(
        _overlaps(fetch.args[0], sliding, tap) for fetch in streamed for tap in long_axes(serial.reduction.axes)
    ):
        return None
    vectors = estimate(volume(axes)) * dtypes.size_of(region.stores[0].buffer.dtype) // VECTOR_BYTES
    for count in (4, 3, 2):
        if sliding.extent.value % count == 0 and vectors // count >= _FEWEST_THREADS_PER_SM * target.sms:
            run = axis(f"{sliding.value}_run", sliding.extent.value // count)
            results = dict(zip(serial.results, _written_out(serial), strict=True))
            whole = [store.at(results) for store in region.stores]
            stores = tuple(store.at({sliding: run * count + i}) for i in range(count) for store in whole)
            return Region(tuple(run if each is sliding else each for each in axes), stores), count
    return None


def _overlaps(offset: Expr, sliding: Expr, tap: Expr) -> bool:
    """Whether the next window along `sliding` starts at one of this window's taps."""
    step, spacing = stride_along(offset, [sliding]), stride_along(offset, [tap])
    return step.op == spacing.op == "const" and any(
        step.value == i * spacing.value != 0 for i in range(1, tap.extent.value)
    )


def _written_out(serial: SerialReduction) -> list[Expr]:
    reduction, combiner = serial.reduction, serial.reduction.combiner
    running = list(reduction.initial)
    for position in itertools.product(*(range(tap.extent.value) for tap in reduction.axes)):
        point = dict(zip(reduction.axes, map(const, position), strict=True))
        values = [*running, *(at(value, point) for value in serial.values)]
        slots = dict(zip(combiner.running + combiner.incoming, values, strict=True))
        running = [substitute(result, slots) for result in combiner.results]
    return running
