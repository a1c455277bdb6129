"""The hooks of reduce/sort.cuh."""

from __future__ import annotations

import attrs

from lightsched.analysis.index.addresses import Store, fetch
from lightsched.analysis.index.estimates import estimate
from lightsched.ir import dtypes
from lightsched.ir.expr import Buffer, Expr, axis, dim, slot
from lightsched.kernels.codegen.problem import Problem, parameter
from lightsched.kernels.codegen.syntax import STORED_TYPES
from lightsched.plan import Footprint, Launch

SOURCE = slot("source", "int32")  # through which the stores read whose key has their position
_STEP_INSTRUCTIONS = 16  # of an exchange, or of a probe in a search


@attrs.frozen
class Sorting:
    """What all launches of one sort share, lowered."""

    row: Expr
    element: Expr
    position: Expr
    key: Expr  # over `row` and `element`
    stores: tuple[Store, ...]  # over `row`, `position` and SOURCE
    fan_in: int


@attrs.frozen
class SortPass:
    """One launch. It reads `runs` if there are any, and leaves `merged` unless it surely finishes the rows."""

    span_bits: Expr
    runs: tuple[Buffer, Buffer] | None  # keys and sources
    merged: tuple[Buffer, Buffer] | None
    may_finish: bool
    tile: int
    threads: int
    blocks: Expr


def emit_sort(sorting: Sorting, step: SortPass) -> Launch:
    key, at = slot("key", sorting.key.dtype), axis("at", 2**62)
    stores = sorting.stores if step.may_finish else ()
    kept = [Store(buffer, at, value) for buffer, value in zip(step.merged or (), (key, SOURCE), strict=False)]
    is_fixed = step.span_bits.op == "const" and sorting.element.extent.op == "const"
    span_bits = step.span_bits if is_fixed else dim("(span bits)")
    problem = Problem(
        [*stores, *kept], [] if step.runs else [sorting.key], {} if is_fixed else {span_bits: step.span_bits}
    )
    problem.members(f"using Key = {STORED_TYPES[key.dtype]};")
    problem.constants(TILE=step.tile, THREADS=step.threads, FAN_IN=sorting.fan_in)
    row, element, position = sorting.row, sorting.element, sorting.position
    problem.sizes(rows=row.extent, length=element.extent, kept=position.extent, span_bits=span_bits)
    if step.runs is None:
        signature = f"Key key({parameter(row, 'row')}, {parameter(element, 'i')})"
        with problem.method(signature, {row: "row", element: "i"}) as body:
            body.line(f"return {body.value(sorting.key)};")
    for name, buffer in zip(("Key run_key", "int run_source"), step.runs or (), strict=False):
        with problem.method(f"{name}(i64 at)", {at: "at"}) as body:
            body.line(f"return {body.value(fetch(buffer, at))};")
    with problem.method("void store_run(i64 at, Key key, int source)", {at: "at"}) as body:
        body.store_lanes(axis("lane", 1), kept)
    signature = f"void store({parameter(row, 'row')}, int position, int source)"
    with problem.method(signature, {row: "row", position: "position"}) as body:
        body.store_lanes(axis("lane", 1), stores)
    call = "merge_runs(problem);" if step.runs else "sort_chunks(problem);"
    bits = estimate(step.span_bits)
    steps = step.threads * bits * sorting.fan_in if step.runs else step.tile // 2 * bits * (bits + 1) // 2
    values = tuple(value for value in problem.values if at not in value.symbols)
    has_own_rows = is_fixed and not step.runs and not step.merged
    territory = problem.territory(row, step.tile >> bits) if has_own_rows else None
    instructions = estimate(step.blocks) * steps * _STEP_INSTRUCTIONS
    return problem.launch(
        [call],
        blocks=step.blocks,
        threads=step.threads,
        shared_bytes=0 if step.runs else step.tile * (dtypes.size_of(key.dtype) + 4),
        headers=["reduce/sort.cuh"],
        footprint=Footprint(64 if step.runs else 32, values, instructions, territory=territory),
    )
