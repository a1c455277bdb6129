"""The rule for reductions that many threads can share, with softmax and the norms among them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise

import attrs

from lightsched.analysis.fusion.epilogue import Obstacle, find_epilogue
from lightsched.analysis.fusion.graph import GroupGraph
from lightsched.analysis.fusion.partition import is_too_large_to_inline
from lightsched.analysis.fusion.recurrent import find_state_updates
from lightsched.analysis.fusion.rows import Rows, find_rows
from lightsched.analysis.fusion.unrolling import unrolled_sums
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.vectors import SECTOR_BYTES, VECTOR_BYTES, varies_with_any, widths_dividing
from lightsched.analysis.match.contraction import is_contraction
from lightsched.ir import dtypes
from lightsched.ir.expr import ONE, TRUE, Buffer
from lightsched.ir.function import Stage
from lightsched.ir.traverse import loads_in
from lightsched.kernels.reduce.rows import RowTile
from lightsched.plan import Decline, Fusion, Plan
from lightsched.rules.rowwise.launches import decline_unless_parallel, plain_tile, plan_variants
from lightsched.rules.rowwise.scans import find_prefix, plan_scan
from lightsched.rules.rowwise.solves import plan_solve
from lightsched.rules.rowwise.sorts import plan_sort
from lightsched.rules.rowwise.traversal import Traversal, choose_traversal, make_tile, mean_stride, vector_width
from lightsched.target import Target

_LONGEST_SERIAL_ROW = 32
_LOOSE_BOUND = 2**15  # an extent this long, and longer than any buffer that it indexes, only bounds a `where`
_MOST_HELD_BYTES = 2**16  # of a row's operands; more would be read again for each pass
_MOST_TURNED = 8  # rows, and columns, that a thread transposes in its registers
_LARGE_OUTPUT = 2**17  # elements; below this a launch costs more than scattered stores


@attrs.frozen
class Reduction:
    """Threads reduce rows together, hold them in registers between passes, and split long ones over blocks."""

    def propose_fusions(self, graph: GroupGraph) -> Iterator[Fusion]:
        """A stored value and the norm over its rows, as a residual sum and the RMS norm after it.

        The value may hold a sum of a few terms, as that over a token's experts.
        Also a recurrent state's update and its products with vectors.
        """
        yield from (Fusion(step, rows=ONE) for step in find_state_updates(graph.whole, graph.claimed))
        for before, norm in pairwise(graph.groups()):
            if not norm.reductions or before not in graph.position:
                continue
            unrolled = unrolled_sums(before)
            if unrolled is not None and (joined := _with_prologue(graph, before, norm, unrolled)):
                yield Fusion(joined, (before, norm), rows=volume(norm.reductions[0].axes) if unrolled else None)

    def __call__(self, group: Group, target: Target) -> Plan | Decline:
        if not group.reductions:
            return Decline("there is no reduction")
        anchor = group.reductions[0]
        if (prefix := find_prefix(anchor)) is not None:
            return plan_scan(group, prefix, target)
        if anchor.reduction and not anchor.reduction.is_fold:
            found = find_epilogue(group, anchor)
            if isinstance(found, Obstacle):
                return Decline(found.reason, found.stage)
            return Plan((plan_sort if anchor.reduction.sorts else plan_solve)(group, found, target))
        if declined := _decline_serial(group, anchor) or decline_unless_parallel(group, anchor, target):
            return declined
        rows = find_rows(group)
        if isinstance(rows, Obstacle):
            return Decline(rows.reason, rows.stage)
        traversal = _traversal(rows)
        if len(rows.passes) > 1 or rows.column_stores:
            if _scatters(traversal) and (turn := _first_scattering(group)) is not None:
                return Decline(f"'{turn.name}' transposes the rows, which a launch of its own does better", turn)
        elif bounds(volume(rows.columns))[1] <= _LONGEST_SERIAL_ROW and not _reads_whole_vectors(traversal):
            return Decline(f"'{anchor.name}' reduces so few values that one thread does it best")
        variants = plan_variants(rows, _traversal, _tile, target, "rows" if rows.column_stores else "reduce")
        return Plan(launch for launches in variants for launch in launches)


def _with_prologue(graph: GroupGraph, before: Group, norm: Group, unrolled: Mapping[Stage, Stage]) -> Group | None:
    def flat(group: Group) -> Group:
        return (
            attrs.evolve(group, stages=tuple(unrolled.get(each, each) for each in group.stages)) if unrolled else group
        )

    if before.patches or any(patch.destination.waits_for for patch in norm.patches if patch.destination):
        return None
    term = norm.inline((anchor := norm.reductions[0]).values[0])
    is_read = {load.value for load in loads_in([term])}.issuperset(before.outputs)
    if not (is_read and anchor.reduction and anchor.reduction.combiner.associative) or is_contraction(anchor, term):
        return None
    definitions = flat(before).definitions
    is_large = any(is_too_large_to_inline(definitions[each][1]) for each in before.outputs)
    if is_large or not isinstance(alone := find_rows(norm), Rows) or not alone.column_stores:
        return None
    rows = find_rows(joined := flat(graph.merged([before, norm])))
    if not isinstance(rows, Rows) or rows.borders:
        return None
    step_bytes = sum(dtypes.size_of(each.dtype) for each in loads_in(rows.terms) if varies_with_any(each, rows.columns))
    return None if unrolled and step_bytes * bounds(volume(rows.columns))[1] > _MOST_HELD_BYTES else joined


def _decline_serial(group: Group, stage: Stage) -> Decline | None:
    reduction = stage.reduction
    assert reduction is not None
    if not reduction.combiner.associative:
        return Decline(f"the combiner of '{stage.name}' is not known to be associative")
    if reduction.where is not TRUE:
        longest = max((estimate(load.value.size) for load in loads_in(map(group.inline, stage.values))), default=0)
        if any(estimate(each.extent) >= max(_LOOSE_BOUND, 2 * longest) for each in reduction.axes):
            return Decline(f"the length of '{stage.name}' has no useful bound")
    return None


def _traversal(rows: Rows) -> Traversal:
    return choose_traversal(rows, rows.terms)


def _tile(traversal: Traversal) -> RowTile:
    """Wider lanes than the widest streamed type fills would leave gaps between the threads' accesses."""
    rows = traversal.rows
    values = [*rows.terms, *(store.value for store in rows.column_stores)]
    streamed = [f for f in loads_in(values) if varies_with_any(f, rows.columns) and varies_with_any(f, rows.axes)]
    others = [fetch.dtype for fetch in streamed if fetch is not traversal.source]
    turned = _turned_stores(traversal)
    beside = [*others, *(store.buffer.dtype for store in rows.column_stores if store.buffer not in turned)]
    if traversal.is_interleaved:
        stores = rows.column_stores
        tile = plain_tile(traversal, [*others, *(store.buffer.dtype for store in stores)])
        return attrs.evolve(tile, turned=tuple(store.buffer for store in stores))
    if not turned:
        return plain_tile(traversal, beside)
    tile = make_tile(traversal, min(vector_width(traversal, beside), _MOST_TURNED), min(turned.values()))
    return attrs.evolve(tile, turned=tuple(turned))


def _turned_stores(traversal: Traversal) -> dict[Buffer, int]:
    """Outputs that are contiguous along rows which are read across, as after a permute, and their vectors' widths."""
    if not traversal.across:
        return {}
    column, widths = traversal.rows.columns[-1], {}
    for store in traversal.rows.column_stores:
        widest = min(VECTOR_BYTES // dtypes.size_of(store.buffer.dtype), _MOST_TURNED)
        if mean_stride(store.offset, column) == 1 and (width := next(widths_dividing(column.extent, widest))) > 1:
            widths[store.buffer] = width
    return widths


def _reads_whole_vectors(traversal: Traversal) -> bool:
    """Whether short rows are read better here than by Fallback, whose vectors run across outputs only."""
    if traversal.source is None or traversal.across:
        return False
    return 2 * vector_width(traversal) * dtypes.size_of(traversal.source.dtype) >= VECTOR_BYTES


def _scatters(traversal: Traversal) -> bool:
    """Whether neighbouring threads would store each element of a large output to a sector of its own."""
    along = (traversal.rows.axes if traversal.across else traversal.rows.columns)[-1:]
    plain = [store for store in traversal.rows.column_stores if store.buffer not in _turned_stores(traversal)]
    large = [store for store in plain if estimate(store.buffer.size) >= _LARGE_OUTPUT]
    return any(SECTOR_BYTES <= mean_stride(store.offset, each) < math.inf for store in large for each in along)


def _first_scattering(group: Group) -> Stage | None:
    for stage in group.downstream(group.reductions):
        rows = find_rows(attrs.evolve(group, outputs=stage.outputs))
        if isinstance(rows, Rows) and _scatters(_traversal(rows)):
            return stage
    return None
