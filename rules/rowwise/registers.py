"""What a thread of reduce/rows.cuh holds in registers: the loads of one step, and values worth computing only once."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import attrs

from lightsched.analysis.index.addresses import Store
from lightsched.analysis.index.vectors import varies, varies_with_any, vector_access
from lightsched.analysis.quant.unpacking import find_unpackings
from lightsched.ir.dtypes import HALVES, INDEX
from lightsched.ir.expr import MATH, SYMBOLS, Expr, node, with_args
from lightsched.ir.traverse import postorder, rewrite
from lightsched.kernels.reduce.rows import ChunkLoad, PassPlan, RowTile


def plan_registers(tile: RowTile, holds_steps: bool) -> RowTile:
    """The tile with its remaining choices made: which values outlive a step or a pass, and the order of its loops."""
    stores = tuple(_sharing_divisors(store, tile.columns) for store in tile.work.column_stores)
    tile = attrs.evolve(tile, work=attrs.evolve(tile.work, column_stores=stores))
    kept = _kept_values(tile.traversals, tile.columns) if holds_steps else [[] for _ in tile.traversals]
    known: set[Expr] = set()
    traversals = []
    for roots, reused in zip(tile.traversals, kept, strict=True):
        per_row = tuple(value for value in _row_values(roots, tile.columns) if value not in known)
        known.update(per_row)
        inner, outer = tile.lanes
        is_packed_across = not find_unpackings(roots, inner) and bool(find_unpackings(roots, outer))
        traversals.append(PassPlan(per_row, tuple(reused), is_packed_across))
    return attrs.evolve(tile, pass_plans=tuple(traversals))


def chunk_loads(terms: Iterable[Expr], columns: Collection[Expr], lanes: Sequence[Expr]) -> list[ChunkLoad]:
    """The fetches that change along the row, as vectors along the first of `lanes` that allows it.

    One whose address depends on an earlier total cannot be made ahead of its use, and is left out.
    """

    def is_streamed(expr: Expr) -> bool:
        return expr.op == "fetch" and varies_with_any(expr, columns) and all(s.op != "slot" for s in expr.symbols)

    loads = []
    for fetch in filter(is_streamed, postorder(terms, lambda expr: expr.has_load and not is_streamed(expr))):
        repeats = [lane for lane in lanes if varies(fetch, lane)]
        vector = None
        for lane in repeats:
            if vector := vector_access(fetch.value, fetch.args[0], fetch.args[1], lane):
                repeats.remove(lane)
                break
        loads.append(ChunkLoad(fetch, vector, tuple(repeats)))
    return loads


def _row_values(roots: Iterable[Expr], columns: Collection[Expr]) -> list[Expr]:
    """The largest parts of `roots` that read memory or totals, and are the same all along the row."""

    def is_whole(expr: Expr) -> bool:
        return expr.dtype != INDEX and not varies_with_any(expr, columns)

    found = filter(is_whole, postorder(roots, lambda expr: not is_whole(expr)))
    return [e for e in found if e.op not in SYMBOLS and (e.has_load or any(s.op == "slot" for s in e.symbols))]


def _sharing_divisors(store: Store, columns: Collection[Expr]) -> Store:
    """Halve the cost of each division by a row's own value whose result is rounded to 16 bits."""

    def shared(expr: Expr) -> Expr:
        if expr.op != "div" or expr.dtype == "float64":
            return expr
        a, b = expr.args
        if not varies_with_any(a, columns) or varies_with_any(b, columns):
            return expr
        scale = node("divisor_scale", b.dtype, (b,))
        return node("corrected_quotient", b.dtype, (a * scale, b * scale, node("reciprocal", b.dtype, (b * scale,))))

    def change(expr: Expr) -> Expr:
        return with_args(expr, [shared(expr.args[0])]) if expr.op == "cast" and expr.dtype in HALVES else expr

    value = rewrite(store.value, change)
    return attrs.evolve(store, value=shared(value) if store.buffer.dtype in HALVES else value)


def _kept_values(traversals: Sequence[Sequence[Expr]], columns: Collection[Expr]) -> list[list[Expr]]:
    """For each pass, its costly values that a later pass needs again, such as a softmax's exponentials."""
    first_use: dict[Expr, int] = {}
    kept: list[dict[Expr, None]] = [{} for _ in traversals]

    def changes(expr: Expr) -> bool:
        return expr.op != "fetch" and expr.dtype != INDEX and varies_with_any(expr, columns)

    for number, roots in enumerate(traversals):
        for expr in filter(changes, postorder(roots, lambda expr: changes(expr) and expr not in first_use)):
            is_reused = first_use.setdefault(expr, number) < number
            if is_reused and any(changes(e) and (e.op in MATH or e.op == "div") for e in postorder([expr], changes)):
                kept[first_use[expr]][expr] = None
    return [list(values) for values in kept]
