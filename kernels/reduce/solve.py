"""The hooks of reduce/solve.cuh."""

from __future__ import annotations

import attrs

from lightsched.analysis.index.addresses import Store, fetch
from lightsched.ir.expr import Buffer, Expr, axis
from lightsched.kernels.codegen.problem import Problem, parameter
from lightsched.kernels.codegen.syntax import value_type
from lightsched.plan import Launch


@attrs.frozen
class Systems:
    """Lower triangular systems, lowered."""

    system: Expr
    row: Expr
    inner: Expr  # the matrix's column
    column: Expr
    matrix: Expr
    right_side: Expr
    unknown: Expr  # the slot through which the stores read the solution
    stores: tuple[Store, ...]
    is_unit: bool


def emit_solve(systems: Systems, panel: int, scratch: Buffer | None, threads: int, blocks: Expr) -> Launch:
    """`scratch` holds the unknowns of systems that may have more rows than one panel."""
    place, name, one_lane = axis("at", 2**62), systems.unknown.value, axis("lane", 1)
    kept = [Store(scratch, place, systems.unknown)] if scratch else []
    problem = Problem([*systems.stores, *kept], [systems.matrix, systems.right_side])
    problem.members(f"using Value = {value_type(systems.unknown)};")
    problem.constants(PANEL=panel, THREADS=threads, IS_UNIT=systems.is_unit, HAS_PANELS=scratch is not None)
    problem.sizes(rows=systems.row.extent, columns=systems.column.extent)
    in_matrix = {systems.system: "system", systems.row: "i", systems.inner: "k"}
    in_sides = {systems.system: "system", systems.row: "i", systems.column: "column"}

    def parameters(names: dict[Expr, str]) -> str:
        return ", ".join(parameter(*item) for item in names.items())

    for hook, names, value in ("matrix", in_matrix, systems.matrix), ("right_side", in_sides, systems.right_side):
        with problem.method(f"Value {hook}({parameters(names)})", names) as body:
            body.line(f"return {body.value(value)};")
    with problem.method(f"void store({parameters(in_sides)}, Value {name})", in_sides) as body:
        body.store_lanes(one_lane, systems.stores)
    if scratch:
        with problem.method(f"void keep(i64 at, Value {name})", {place: "at"}) as body:
            body.store_lanes(one_lane, kept)
        with problem.method("Value kept(i64 at)", {place: "at"}) as body:
            body.line(f"return {body.value(fetch(scratch, place))};")
    return problem.launch(["solve_triangular(problem);"], blocks=blocks, threads=threads, headers=["reduce/solve.cuh"])
