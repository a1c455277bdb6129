"""Fills transpose.cuh."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.analysis.index.addresses import Region, at, unflatten, volume
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import lane_axis
from lightsched.ir import dtypes
from lightsched.ir.expr import Expr, axis, ceil_div
from lightsched.kernels.codegen.problem import Problem, parameter
from lightsched.kernels.codegen.syntax import STORED_TYPES, index_type
from lightsched.plan import Footprint, Launch

_LINE_BYTES = 128


@attrs.frozen
class Transposition:
    """A region whose axes are sorted by what is contiguous along them."""

    region: Region
    source: Expr  # the fetch that goes through shared memory
    outer: tuple[Expr, ...]
    u: tuple[Expr, ...]  # the source is contiguous along these
    v: tuple[Expr, ...]  # the stores are contiguous along these
    is_interleaved: bool  # u is too short for a square tile
    threads: int
    load_width: int = 1
    store_width: int = 1

    def point(self, *boxes: tuple[str, Sequence[Expr], int]) -> tuple[list[Expr], dict[Expr, Expr]]:
        """A counter for each (name, axes, width), and the region's axes in terms of them. One counts vectors."""
        counters: list[Expr] = []
        point: dict[Expr, Expr] = {}
        for name, axes, width in boxes:
            counters.append(axis(name, simplify(volume(axes) // width)))
            point |= unflatten(counters[-1] * width + lane_axis(width), axes)
        return counters, point

    def load_point(self, width: int) -> tuple[list[Expr], dict[Expr, Expr]]:
        if self.is_interleaved:
            return self.point(("piece", self.outer + self.v + self.u, width))
        return self.point(("outer", self.outer, 1), ("u", self.u, width), ("v", self.v, 1))

    def store_point(self, width: int) -> tuple[list[Expr], dict[Expr, Expr]]:
        if self.is_interleaved:
            return self.point(("v", self.outer + self.v, width), ("u", self.u, 1))
        return self.point(("outer", self.outer, 1), ("u", self.u, 1), ("v", self.v, width))


def emit_transpose(plan: Transposition) -> Launch:
    problem = Problem(plan.region.stores, ())
    threads = plan.threads
    side = _LINE_BYTES // dtypes.size_of(plan.source.dtype)
    u_size, v_size = volume(plan.u), volume(plan.v)
    largest = bounds(volume(plan.region.axes))[1] if plan.is_interleaved else max(bounds(u_size)[1], bounds(v_size)[1])
    problem.members(
        f"using Element = {STORED_TYPES[plan.source.dtype]};", f"using Index = {index_type(largest + side)};"
    )
    problem.constants(THREADS=threads, LOAD_WIDTH=plan.load_width, STORE_WIDTH=plan.store_width)
    if plan.is_interleaved:
        vectors = simplify(volume(plan.outer + plan.v) // plan.store_width)
        problem.constants(U_SIZE=u_size.value)
        problem.sizes(vectors=vectors)
        skeleton, blocks = "deinterleave", ceil_div(vectors, threads)
        staged = threads * (u_size.value | 1) * plan.store_width
    else:
        problem.sizes(u_size=u_size, v_size=v_size)
        skeleton, blocks = "transpose", volume(plan.outer) * ceil_div(u_size, side) * ceil_div(v_size, side)
        staged = side * side

    counters, point = plan.load_point(plan.load_width)
    source, lane = at(plan.source, point), lane_axis(plan.load_width)
    with problem.method(f"Vec<Element, LOAD_WIDTH> load({_parameters(counters)})", _names(counters)) as body:
        body.line("Vec<Element, LOAD_WIDTH> line;")
        with body.lanes(lane, [source]):
            body.line(f"line[{body.value(simplify(lane))}] = {body.stored(source)};")
        body.line("return line;")

    counters, point = plan.store_point(plan.store_width)
    source, lane = at(plan.source, point), lane_axis(plan.store_width)
    signature = f"void store({_parameters(counters)}, const Vec<Element, STORE_WIDTH>& turned)"
    turned = {source: "turned[lane]" if plan.store_width > 1 else "turned[0]"} if source.op == "fetch" else {}
    with problem.method(signature, _names(counters) | turned) as body:
        body.store_lanes(lane, [store.at(point) for store in plan.region.stores])

    shared_bytes = staged * dtypes.size_of(plan.source.dtype)
    return problem.launch(
        [f"{skeleton}(problem);"],
        threads=threads,
        blocks=simplify(blocks),
        shared_bytes=shared_bytes,
        headers=("transpose.cuh",),
        footprint=Footprint(min(24 + shared_bytes // threads // 4, 255), problem.values),
    )


def _names(counters: Sequence[Expr]) -> dict[Expr, str]:
    return {counter: counter.value for counter in counters}


def _parameters(counters: Sequence[Expr]) -> str:
    return ", ".join(parameter(counter, counter.value) for counter in counters)
