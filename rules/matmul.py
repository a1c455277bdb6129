"""The rule for contractions with rows and columns: matrix products, and convolutions as implicit GEMM."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from lightsched.analysis.addresses import volume
from lightsched.analysis.contraction import Contraction
from lightsched.analysis.epilogue import Obstacle, find_epilogue
from lightsched.analysis.estimates import estimate
from lightsched.analysis.group import Group
from lightsched.analysis.vectors import varies_with_any
from lightsched.errors import Error
from lightsched.ir.expr import ZERO
from lightsched.ir.traverse import loads_in
from lightsched.kernels.hopper import WgmmaTile
from lightsched.kernels.matmul import Tile
from lightsched.rules.conditions import apply_conditions, match_conditioned
from lightsched.rules.gemv import plan_gemv
from lightsched.rules.hopper import WgmmaCandidate, add_wgmma, plan_wgmma, rank_wgmma
from lightsched.rules.matmul_cost import choices, least_seconds
from lightsched.rules.matmul_job import Job, packing_seconds, prepare_job, workload
from lightsched.rules.matmul_launches import Candidate, plan_candidate
from lightsched.rules.matmul_ranges import add_range, size_ranges
from lightsched.schedule.plan import Decline, Launch, Plan
from lightsched.schedule.target import Target

_TINY_MATRIX, _MANY_MATRICES = 64, 64  # so many products so small would leave every tile nearly empty
_NARROW_SIDE, _TINY_FILTER, _MANY_GROUPS = 4, 64, 8  # as would a depthwise convolution with a channel multiplier


def _check_choice(_rule: object, _field: object, choice: object) -> None:
    if not isinstance(choice, int) or choice < 0:
        raise Error(f"Matmul's choice must be an integer from 0, not {choice!r}")


@attrs.frozen
class Matmul:
    """Any sum of `f(A) * g(B)`, with its producers in the loaders and its consumers in the epilogue.

    `choice` takes the cost model's n-th best tile instead of its best, so that a benchmark can judge it.
    """

    choice: int = attrs.field(default=0, kw_only=True, validator=_check_choice)
    _tiles: tuple[Tile | WgmmaTile, ...] | None = attrs.field(default=None, kw_only=True, alias="_tiles")

    def __call__(self, group: Group, target: Target) -> Plan | Decline:
        if not group.reductions:
            return Decline("there is no reduction")
        anchor = group.reductions[0]
        found = match_conditioned(anchor, group.inline(anchor.values[0]))
        if isinstance(found, str):
            return Decline(found)
        if (reason := _unsuitable(found.product)) is not None:
            return Decline(reason)
        epilogue = find_epilogue(group, anchor)
        if isinstance(epilogue, Obstacle):
            return Decline(epilogue.reason, epilogue.stage)

        epilogue, mending = apply_conditions(group, anchor, found, epilogue, target)
        job, preparations = prepare_job(group, found.product, epilogue, target)
        launches = list(preparations)
        for when, sizes, is_bounded in size_ranges(job.product, target):
            vector_plan = plan_gemv(group, target, sizes=sizes) if when.op == "eq" else None
            if isinstance(vector_plan, Plan):
                planned = list(vector_plan.launches)
            elif not (planned := self._plan(job, target, sizes, is_bounded)):
                return Decline(f"no tile for '{anchor.name}' fits the registers and shared memory of {target.name}")
            launches = add_range(launches, planned, when)
        return Plan(launches + mending)

    def _plan(self, job: Job, target: Target, sizes: Mapping[str, int], can_split: bool) -> list[Launch]:
        """The launches of the chosen candidate, among those of both main loops."""
        forced = [tile for tile in self._tiles or () if isinstance(tile, WgmmaTile)]
        ranked: list[Candidate | WgmmaCandidate] = [] if forced else [*self._rank(job, target, sizes, can_split)]
        remarks = []
        if target.has_wgmma and (forced or not self._tiles):
            ranked, reason = add_wgmma(ranked, rank_wgmma(job, target, sizes, can_split, forced))
            remarks.append(f"not wgmma: {reason}")
        if not ranked:
            return []
        chosen = ranked[min(self.choice, len(ranked) - 1)]
        if isinstance(chosen, WgmmaCandidate):
            return plan_wgmma(job, chosen, target, sizes)
        return plan_candidate(job, chosen, target, sizes, remarks)

    def _rank(self, job: Job, target: Target, sizes: Mapping[str, int], can_split: bool) -> list[Candidate]:
        """The best candidate for each tile, best first."""
        best: dict[Tile, Candidate] = {}
        tiles = tuple(tile for tile in self._tiles or () if isinstance(tile, Tile))
        layouts = [(a, b, packing_seconds((a, b), target, sizes)) for a, b in job.layouts]
        for a, b, packing in sorted(layouts, key=lambda layout: layout[2]):
            work = workload(job, a, b, sizes, can_split)
            if best and packing + least_seconds(work, target) >= min(found.seconds for found in best.values()):
                continue
            for choice in choices(work, target, tiles):
                if choice.tile not in best or packing + choice.seconds < best[choice.tile].seconds:
                    best[choice.tile] = Candidate(a, b, choice, packing + choice.seconds)
        return sorted(best.values(), key=lambda candidate: candidate.seconds)


def _unsuitable(product: Contraction) -> str | None:
    name = product.stage.name
    if not product.rows or not product.columns:
        return f"'{name}' has a single row or column"
    batch, rows, columns, depth = map(volume, (product.batch, product.rows, product.columns, product.depth))
    if ZERO in (batch, rows, columns, depth):
        return f"'{name}' is empty"
    if estimate(rows * columns) <= _TINY_MATRIX and estimate(batch) >= _MANY_MATRICES:
        return f"'{name}' is many products of {rows} x {columns}, too small to fill a tile"
    side = min(estimate(rows), estimate(columns))
    is_narrow = side <= _NARROW_SIDE and side * estimate(depth) <= _TINY_FILTER and estimate(batch) >= _MANY_GROUPS
    if is_narrow and _slides(product):
        return f"'{name}' is many convolutions of {rows} x {columns} x {depth}, too narrow and short to fill a tile"
    return None


def _slides(product: Contraction) -> bool:
    """Whether an operand is a window, which a tile would load once for each tap."""
    indices = (index for read in loads_in([product.a, product.b]) for index in read.args)
    return any(
        varies_with_any(i, product.depth) and varies_with_any(i, product.rows + product.columns) for i in indices
    )
