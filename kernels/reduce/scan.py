"""The hooks of reduce/scan.cuh."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import attrs

from lightsched.analysis.index.addresses import Store, fetch
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.match.monoid import Monoid
from lightsched.ir import dtypes
from lightsched.ir.expr import Buffer, Expr, axis, dim
from lightsched.kernels.codegen.body import variable
from lightsched.kernels.codegen.problem import Problem, parameter
from lightsched.kernels.codegen.syntax import STORED_TYPES
from lightsched.plan import Footprint, Launch


@attrs.frozen
class Scanning:
    """What both launches of a scan share, lowered. The stores read `members("total", monoid)`."""

    row: Expr
    position: Expr
    monoid: Monoid
    terms: tuple[Expr, ...]
    stores: tuple[Store, ...]
    threads: int
    lanes: int
    items: int
    across: bool
    splits: Expr
    span: Expr
    partials: tuple[Buffer, ...]  # one for each term, if there may be several splits
    blocks: Expr


def members(name: str, monoid: Monoid) -> list[Expr]:
    return [variable(f"{name}.part{i}", part.dtype) for i, part in enumerate(monoid.identity)]


def _fields(monoid: Monoid) -> Iterator[str]:
    """Padding is spelled out, so that a copy of a Total reads no byte that was never written."""
    widest = max(dtypes.size_of(part.dtype) for part in monoid.identity)
    for i, part in enumerate(monoid.identity):
        yield f"{STORED_TYPES[part.dtype]} part{i};"
        if spare := widest - dtypes.size_of(part.dtype):
            yield f"u8 padding{i}[{spare}];"


def emit_scan(scan: Scanning, totals_only: bool) -> Launch:
    row, position, monoid = scan.row, scan.position, scan.monoid
    sizes = {"splits": scan.splits, "span": scan.span}
    stand_ins = {name: size if size.op == "const" else dim(f"({name})") for name, size in sizes.items()}
    split = axis("split", stand_ins["splits"])
    offset = row * split.extent + split
    partials = [Store(b, offset, part) for b, part in zip(scan.partials, members("total", monoid), strict=False)]
    stores = partials if totals_only else scan.stores
    problem = Problem(stores, scan.terms, {stand_ins[n]: size for n, size in sizes.items() if size.op != "const"})
    problem.members(f"struct Total {{ {' '.join(_fields(monoid))} }};")
    problem.constants(THREADS=scan.threads, LANES=scan.lanes, ITEMS=scan.items, ACROSS=scan.across)
    problem.sizes(rows=row.extent, length=position.extent, **stand_ins)

    def returning(signature: str, names: Mapping[Expr, str], values: Sequence[Expr]) -> None:
        with problem.method(f"Total {signature}", names) as body:
            body.declare(values)
            parts = (f"result.part{i} = {body.value(value)};" for i, value in enumerate(values))
            body.line("Total result = {};", *parts, "return result;")

    place, part = f"{parameter(row, 'row')}, {parameter(position, 'i')}", f"{parameter(row, 'row')}, int split"
    at_place, at_part = {row: "row", position: "i"}, {row: "row", split: "split"}
    returning("identity()", {}, monoid.identity)
    returning("combine(Total a, Total b)", {}, monoid.combine(members("a", monoid), members("b", monoid)))
    returning(f"element({place})", at_place, scan.terms)
    if not totals_only:
        returning(f"partial({part})", at_part, [fetch(each, offset) for each in scan.partials] or monoid.identity)
    hook, names = (f"store_partial({part}", at_part) if totals_only else (f"store({place}", at_place)
    with problem.method(f"void {hook}, Total total)", names) as body:
        body.store_lanes(axis("lane", 1), stores)
    call = "scan_totals(problem);" if totals_only else "scan(problem);"
    total_bytes = len(monoid.identity) * max(dtypes.size_of(part.dtype) for part in monoid.identity)
    instructions = estimate(scan.blocks) * scan.threads * 12 * scan.lanes.bit_length()
    territory = None if scan.partials else problem.territory(row, scan.threads // scan.lanes)
    return problem.launch(
        [call],
        blocks=scan.blocks,
        threads=scan.threads,
        shared_bytes=2 * scan.threads * total_bytes if scan.lanes > 1 else 0,
        headers=["reduce/scan.cuh"],
        footprint=Footprint(64, problem.values, instructions, territory=territory),
    )
