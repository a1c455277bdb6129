"""Finds regions whose input is contiguous along other axes than their output."""

from __future__ import annotations

import attrs

from lightsched.analysis.index.addresses import Region, at, long_axes, volume
from lightsched.analysis.index.estimates import can_estimate, estimate
from lightsched.analysis.index.invert import split_digits
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.index.vectors import (
    VECTOR_BYTES,
    contiguous_start,
    lane_axis,
    scattered_fetches,
    widths_dividing,
)
from lightsched.ir import dtypes
from lightsched.ir.expr import ONE, ZERO, Expr
from lightsched.ir.traverse import loads_in
from lightsched.kernels.pointwise.transpose import Transposition

_TILED_THREADS, _INTERLEAVED_THREADS = 128, 64
_SHORTEST_RUN = 16  # along v: below this a thread's own lanes do the transposition as well
_LONGEST_INTERLEAVED = 16  # along u: a thread holds this many vectors


def streams(fetch: Expr, total: Expr) -> bool:
    """Whether the fetch reads about as much as a region of `total` points writes, unlike a bias or a scale."""
    return 4 * estimate(fetch.value.size) >= estimate(total)


def find_transposition(region: Region) -> Transposition | None:
    axes, total = long_axes(region.axes), volume(region.axes)
    if len(axes) < 2:
        return None
    for fetch in loads_in(store.value for store in region.stores):
        offset = fetch.args[0]
        if offset.has_load or not streams(fetch, total) or linear(offset).terms.get(axes[-1]) in (1, -1):
            continue
        values, digits = split_digits(axes, [offset])
        source = at(fetch, values)
        if source.op != "fetch" or (runs := _contiguous_runs(source.args[0], digits)) is None:
            continue
        u, v = runs
        outer = tuple(digit for digit in digits if digit not in u + v)
        split = Region(tuple(digits), tuple(store.at(values) for store in region.stores))
        if volume(u).op == "const" and volume(u).value <= _LONGEST_INTERLEAVED:
            plan = _with_widths(
                Transposition(split, source, outer, u, v, is_interleaved=True, threads=_INTERLEAVED_THREADS)
            )
            if plan.load_width == plan.store_width == VECTOR_BYTES // dtypes.size_of(source.dtype):
                return plan
        if estimate(volume(u)) >= _SHORTEST_RUN:
            return _with_widths(Transposition(split, source, outer, u, v, is_interleaved=False, threads=_TILED_THREADS))
    return None


def _contiguous_runs(offset: Expr, digits: list[Expr]) -> tuple[tuple[Expr, ...], tuple[Expr, ...]] | None:
    """The digits along which the source is near-contiguous, and the output's last ones, if those differ."""
    strides = {}
    for digit in digits:
        stride = simplify(at(offset, {digit: ONE}) - at(offset, {digit: ZERO}))
        if not can_estimate(stride):
            return None
        strides[digit] = abs(estimate(stride))
    if strides[digits[-1]] <= 1 or 1 not in strides.values():
        return None
    u = sorted((digit for digit in digits if 0 < strides[digit] < strides[digits[-1]]), key=lambda d: -strides[d])
    v = digits[max(map(digits.index, u)) + 1 :]
    return (tuple(u), tuple(v)) if estimate(volume(v)) >= _SHORTEST_RUN else None


def _with_widths(plan: Transposition) -> Transposition:
    widest = VECTOR_BYTES // dtypes.size_of(plan.source.dtype)

    def loads(width: int) -> bool:
        return not scattered_fetches([at(plan.source, plan.load_point(width)[1])], lane_axis(width))

    def stores(width: int) -> bool:
        store = plan.region.stores[0].at(plan.store_point(width)[1])
        return contiguous_start(store.buffer, store.offset, store.guard, lane_axis(width)) is not None

    store_width = next(filter(stores, widths_dividing(volume(plan.v), widest)))
    load_width = next(filter(loads, widths_dividing(volume(plan.v if plan.is_interleaved else plan.u), widest)))
    return attrs.evolve(plan, load_width=load_width, store_width=store_width)
