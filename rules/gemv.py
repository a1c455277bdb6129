"""The rule for matrix-vector products: contractions in which one operand has no axes of its own."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import attrs

from lightsched.analysis.fusion.epilogue import Epilogue, Obstacle
from lightsched.analysis.fusion.rows import Rows, find_rows, rows_ending_in
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import at, volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import VECTOR_BYTES, varies, varies_with_any, widths_dividing
from lightsched.analysis.match.contraction import match_contraction
from lightsched.analysis.quant.microscaled import with_halves
from lightsched.ir.expr import ONE, TRUE, const, dim
from lightsched.ir.traverse import loads_in
from lightsched.kernels.reduce.rows import ChunkLoad, RowTile
from lightsched.plan import Decline, Plan
from lightsched.rules.common.alignment import plan_by_alignment
from lightsched.rules.rowwise.launches import decline_unless_parallel, plan_variants
from lightsched.rules.rowwise.threads import BUSY_THREADS
from lightsched.rules.rowwise.traversal import Traversal, choose_traversal, make_tile, vector_width
from lightsched.target import Target

_MOST_CHUNK_BYTES = 160
_MOST_STAGED_BYTES = 32 * 1024


@attrs.frozen
class GEMV:
    """Streams the matrix once in 16-byte loads, and uses each piece of the vector for several outputs."""

    def __call__(self, group: Group, target: Target) -> Plan | Decline:
        return plan_by_alignment(partial(plan_gemv, sizes={}), group, target)


def plan_gemv(
    group: Group, target: Target, sizes: Mapping[str, int], epilogue: Epilogue | None = None
) -> Plan | Decline:
    """Launches that are right whenever the dims in `sizes` have those values. The `epilogue` may be known already."""
    if not group.reductions:
        return Decline("there is no reduction")
    anchor = group.reductions[0]
    contraction = match_contraction(anchor, group.inline(anchor.values[0]))
    if isinstance(contraction, str):
        return Decline(contraction)
    known = {dim(name): const(size) for name, size in sizes.items()}
    if all(at(volume(side), known) is not ONE for side in (contraction.rows, contraction.columns)):
        return Decline(f"neither operand of '{anchor.name}' is a vector")
    if declined := decline_unless_parallel(group, anchor, target, known):
        return declined
    rows = rows_ending_in(group, epilogue) if epilogue else find_rows(group)
    if isinstance(rows, Obstacle):
        return Decline(rows.reason, rows.stage)
    if len(rows.passes) > 1 or rows.column_stores:
        return Decline(f"'{anchor.name}' is followed by further work along its rows")
    rows = rows.resized(known) if known else rows
    if len(rows.columns) == 1 and target.has("bfloat16"):
        terms = tuple(with_halves(term, *rows.columns) for term in rows.terms)
        rows = attrs.evolve(rows, passes=(attrs.evolve(rows.passes[0], terms=terms),))
    operations = simplify(2 * len(rows.terms) * volume(rows.axes + rows.columns))
    launches = []
    for product, *merge in plan_variants(rows, _traversal, partial(_tile, target=target), target, "gemv"):
        launches += [attrs.evolve(product, operations=operations, math="fma"), *merge]
    return Plan(launches)


def _traversal(rows: Rows) -> Traversal:
    return choose_traversal(rows, rows.terms)


def _tile(traversal: Traversal, target: Target) -> RowTile:
    width = vector_width(traversal)
    if traversal.across:
        # Several steps of K at once: the vector is then read 16 bytes at a time, and so is a word packed along K.
        for columns in widths_dividing(traversal.rows.columns[-1].extent, 8):
            tile = make_tile(traversal, width, columns)
            if sum(load.register_bytes for load in tile.loads) <= _MOST_CHUNK_BYTES:
                break
        return tile
    tile = make_tile(traversal, _rows_at_once(traversal, width, target), width)
    staged = [load for load in tile.loads if _is_worth_staging(load, tile, target)][:1]
    return attrs.evolve(tile, loads=tuple(load for load in tile.loads if load not in staged), staged=tuple(staged))


def _rows_at_once(traversal: Traversal, width: int, target: Target) -> int:
    """As many as leave work for every SM, if they read the same piece of the vector."""
    rows = traversal.rows
    streamed = [fetch for fetch in loads_in(rows.terms) if varies_with_any(fetch, rows.columns)]
    if not rows.axes or all(varies(fetch, rows.axes[-1]) for fetch in streamed):
        return 1
    threads = estimate(volume(rows.axes)) * min(estimate(volume(rows.columns)) // width, 128)
    last = estimate(rows.axes[-1].extent)
    for count in (4, 2):
        if threads >= count * BUSY_THREADS * target.sms and (last % count == 0 or last > 4 * count):
            return count
    return 1


def _is_worth_staging(load: ChunkLoad, tile: RowTile, target: Target) -> bool:
    """Whether this is a plain vector, the same for all rows, of which a step takes more than one access."""
    if load.vector is None or load.access_bytes <= VECTOR_BYTES or load.fetch.args[1] is not TRUE:
        return False
    base = simplify(load.vector.start - tile.step * load.vector.count)
    if varies_with_any(base, (tile.step, tile.row, tile.row_lane)) or tile.step.extent.op != "const":
        return False
    fits = load.access_bytes * tile.step.extent.value <= min(_MOST_STAGED_BYTES, target.shared_per_block // 2)
    # A block that shares its rows with others would copy all of the vector to use a part.
    return fits and estimate(tile.row.extent) >= target.sms
