"""Kernels in which each thread owns a few consecutive elements, and runs any reduction by itself."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

import attrs

from lightsched.analysis.index.addresses import Store, at
from lightsched.analysis.index.simplify import conjuncts, margin, simplify
from lightsched.analysis.index.vectors import varies_with_any
from lightsched.analysis.match.monoid import Monoid
from lightsched.ir import dtypes
from lightsched.ir.expr import ONE, ZERO, Expr, binary, ceil_div, select
from lightsched.ir.function import Combiner, Reduction
from lightsched.ir.traverse import substitute
from lightsched.kernels.codegen.body import Body, variable
from lightsched.kernels.codegen.problem import Problem, parameter
from lightsched.kernels.codegen.syntax import STORED_TYPES, value_type
from lightsched.plan import Footprint, Launch


@attrs.frozen
class SerialReduction:
    """A reduction that one thread runs serially, all lowered."""

    reduction: Reduction
    values: tuple[Expr, ...]
    results: tuple[Expr, ...]  # the slots through which the stores read what it accumulated
    unroll: tuple[int, ...]  # for each axis: a factor, or 0 for all of it

    def at(self, point: dict[Expr, Expr]) -> SerialReduction:
        initial = tuple(at(value, point) for value in self.reduction.initial)
        reduction = attrs.evolve(self.reduction, initial=initial, where=at(self.reduction.where, point))
        return attrs.evolve(self, reduction=reduction, values=tuple(at(value, point) for value in self.values))


@attrs.frozen
class Part:
    """The work of one thread per value of `item`, which it does for every `lane`."""

    item: Expr
    lane: Expr
    stores: tuple[Store, ...]
    serial: SerialReduction | None = None

    @property
    def reads(self) -> tuple[Expr, ...]:
        serial = self.serial
        return (*serial.values, *serial.reduction.initial, serial.reduction.where) if serial else ()


def emit_elementwise(parts: Sequence[Part], threads: int) -> Launch:
    problem = Problem(
        [store for part in parts for store in part.stores], [read for part in parts for read in part.reads]
    )
    blocks = add_parts(problem, parts, threads, "compute", "thread_index()")
    territory = problem.territory(parts[0].item, threads) if len(parts) == 1 else None
    footprint = Footprint(64 if any(part.serial for part in parts) else 32, problem.values, territory=territory)
    call = "problem.compute(problem.block_index());"
    return problem.launch([call], threads=threads, blocks=blocks, footprint=footprint)


def add_parts(problem: Problem, parts: Sequence[Part], threads: int, name: str, thread: str = "threadIdx.x") -> Expr:
    """Add the method `name(block)`, which gives each part a range of blocks. Returns how many there are."""
    for number, part in enumerate(parts):
        with problem.method(f"void {name}{number}({parameter(part.item, 'item')})", {part.item: "item"}) as body:
            results = emit_reduction(body, part.lane, part.serial) if part.serial else {}
            body.store_lanes(part.lane, [store.at(results) for store in part.stores] if results else part.stores)
    total = ZERO
    with problem.method(f"void {name}(u32 block)", {}) as body:
        for number, part in enumerate(parts):
            count = part.item.extent
            blocks = simplify(ceil_div(count, threads))
            total = simplify(total + blocks)
            ctype = value_type(count + threads)
            run = [
                f"const {ctype} item = {ctype}(block) * {threads} + {thread};",
                f"if (item < {body.let(count)}) {name}{number}(item);",
            ]
            if part is parts[-1]:
                body.line(*run)
                continue
            with body.scope(f"if (block < {body.let(blocks)})"):
                body.line(*run, "return;")
            body.line(f"block -= {body.let(blocks)};")
    return total


def emit_reduction(body: Body, lane: Expr, serial: SerialReduction) -> dict[Expr, Expr]:
    """Accumulate in every lane. Returns each result in terms of the variables."""
    monoid = Monoid.of(serial.reduction.combiner) if "mul" in (serial.reduction.combiner.simple_ops or ()) else None
    if monoid is None or not monoid.products:
        return dict(zip(serial.results, _accumulate(body, lane, serial), strict=True))
    combiner = Combiner(monoid.running, monoid.incoming, monoid.results, associative=True)
    reduction = attrs.evolve(serial.reduction, combiner=combiner, initial=monoid.identity)
    totals = _accumulate(body, lane, attrs.evolve(serial, reduction=reduction, values=monoid.element(serial.values)))
    return dict(zip(serial.results, monoid.finish(serial.reduction.initial, totals), strict=True))


def _accumulate(body: Body, lane: Expr, serial: SerialReduction) -> list[Expr]:
    reduction, combiner = serial.reduction, serial.reduction.combiner
    accumulators = [variable(f"acc{i}", running.dtype, lane) for i, running in enumerate(combiner.running)]
    for accumulator in accumulators:
        ctype = STORED_TYPES[dtypes.compute_type(accumulator.dtype)]
        body.line(f"Vec<{ctype}, {lane.extent.value}> {accumulator.value};")
    body.assign_lanes(lane, accumulators, reduction.initial)
    slots = dict(zip(combiner.running + combiner.incoming, [*accumulators, *serial.values], strict=True))
    steps = zip(combiner.results, accumulators, strict=True)
    updated = [select(reduction.where, substitute(result, slots), old) for result, old in steps]
    with ExitStack() as loops:
        for position, (axis, unroll) in enumerate(zip(reduction.axes, serial.unroll, strict=True)):
            if axis.extent is not ONE:
                stop = _loop_stop(axis, reduction.where, [lane, *reduction.axes[position:]])
                loops.enter_context(body.loop(axis, f"r{position}", unroll if stop is axis.extent else 1, stop))
        body.assign_lanes(lane, accumulators, updated)
    return accumulators


def _loop_stop(axis: Expr, where: Expr, inner: Sequence[Expr]) -> Expr:
    """End the loop where `where` says that nothing follows: the extent may be a very loose bound."""
    for form in map(margin, conjuncts(where)):
        if form is not None and form.terms.get(axis) == -1:
            stop = (form.without(axis) + 1).to_expr()
            if not varies_with_any(stop, inner):
                return simplify(binary("min", stop, axis.extent))
    return axis.extent
