"""Fills transpose.cuh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from lightsched.analysis.addresses import Region, at, unflatten, volume
from lightsched.analysis.linear import bounds
from lightsched.analysis.simplify import simplify
from lightsched.analysis.vectors import lane_axis
from lightsched.ir import dtypes
from lightsched.ir.expr import Expr, axis, ceil_div
from lightsched.kernels.problem import Problem, parameter
from lightsched.kernels.syntax import STORED_TYPES, index_type
from lightsched.schedule.plan import Launch

LINE_BYTES = 128
THREADS = 128


@attrs.frozen
class Transposition:
    """A region whose axes are sorted by what is contiguous along them."""

    region: Region
    source: Expr  # the fetch that goes through shared memory
    outer: tuple[Expr, ...]
    u: tuple[Expr, ...]  # the source is contiguous along these
    v: tuple[Expr, ...]  # the stores are contiguous along these
    load_width: int = 1
    store_width: int = 1

    def point(self, u_width: int, v_width: int) -> tuple[list[Expr], dict[Expr, Expr]]:
        """The axes (outer, u, v), one of which counts vectors, and the region's axes in terms of them."""
        counters: list[Expr] = []
        point: dict[Expr, Expr] = {}
        for name, axes, width in (("outer", self.outer, 1), ("u", self.u, u_width), ("v", self.v, v_width)):
            counters.append(axis(name, simplify(volume(axes) // width)))
            point |= unflatten(counters[-1] * width + lane_axis(width), axes)
        return counters, point


def emit_transpose(plan: Transposition, **fields: Any) -> Launch:
    problem = Problem([store.buffer for store in plan.region.stores])
    side = LINE_BYTES // dtypes.size_of(plan.source.dtype)
    u_size, v_size = volume(plan.u), volume(plan.v)
    index = index_type(max(bounds(u_size)[1], bounds(v_size)[1]) + side)
    problem.members(f"using Element = {STORED_TYPES[plan.source.dtype]};", f"using Index = {index};")
    problem.constants(THREADS=THREADS, LOAD_WIDTH=plan.load_width, STORE_WIDTH=plan.store_width)
    problem.sizes(u_size=u_size, v_size=v_size)

    counters, point = plan.point(plan.load_width, 1)
    source, lane = at(plan.source, point), lane_axis(plan.load_width)
    with problem.method(f"Vec<Element, LOAD_WIDTH> load({_parameters(counters)})", _names(counters)) as body:
        body.line("Vec<Element, LOAD_WIDTH> line;")
        with body.lanes(lane, [source]):
            body.line(f"line[{body.value(simplify(lane))}] = {body.stored(source)};")
        body.line("return line;")

    counters, point = plan.point(1, plan.store_width)
    source, lane = at(plan.source, point), lane_axis(plan.store_width)
    signature = f"void store({_parameters(counters)}, const Vec<Element, STORE_WIDTH>& turned)"
    turned = {source: "turned[lane]" if plan.store_width > 1 else "turned[0]"} if source.op == "fetch" else {}
    with problem.method(signature, _names(counters) | turned) as body:
        body.store_lanes(lane, [store.at(point) for store in plan.region.stores])

    blocks = simplify(volume(plan.outer) * ceil_div(u_size, side) * ceil_div(v_size, side))
    return problem.launch(["transpose(problem);"], threads=THREADS, blocks=blocks, headers=("transpose.cuh",), **fields)


def _names(counters: Sequence[Expr]) -> dict[Expr, str]:
    return {counter: counter.value for counter in counters}


def _parameters(counters: Sequence[Expr]) -> str:
    return ", ".join(parameter(counter, counter.value) for counter in counters)
