"""The rule for contractions with rows and columns: matrix products, and convolutions as implicit GEMM."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import attrs

from lightsched.analysis.fusion.epilogue import Epilogue, Obstacle, find_epilogue
from lightsched.analysis.fusion.graph import GroupGraph
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.ranges import SizeRange, dims_of
from lightsched.analysis.match.contraction import Contraction
from lightsched.errors import Error
from lightsched.ir.expr import ZERO, all_of
from lightsched.plan import Decline, Fusion, Launch, Plan
from lightsched.rules.common.alignment import plan_by_alignment
from lightsched.rules.common.delegation import delegate
from lightsched.rules.common.ranking import Candidate, MainLoop, choose
from lightsched.rules.gemv import plan_gemv
from lightsched.rules.matmul.combined import plan_product, propose_products
from lightsched.rules.matmul.launches import plan_candidate
from lightsched.rules.matmul.mma_sync import MmaSync
from lightsched.rules.matmul.packed import PACKED_MMA_SYNC, PACKED_WGMMA
from lightsched.rules.matmul.problem import GemmProblem, prepare_problem
from lightsched.rules.matmul.ranges import size_ranges
from lightsched.rules.matmul.rewrites.conditions import match_conditioned, with_initial_values
from lightsched.rules.matmul.rewrites.groups import merge_groups
from lightsched.rules.matmul.rewrites.rewrite import Rewrite
from lightsched.rules.matmul.tcgen05 import Tcgen05
from lightsched.rules.matmul.wgmma import Wgmma
from lightsched.target import Target

MAIN_LOOPS: tuple[MainLoop, ...] = (PACKED_WGMMA, PACKED_MMA_SYNC, Tcgen05(), Wgmma(), MmaSync())  # the newest first

_MANY_MATRICES = 8  # so many small products, or a convolution's groups, may leave every tile nearly empty


def _check_choice(_rule: object, _field: object, choice: object) -> None:
    if not isinstance(choice, int) or choice < 0:
        raise Error(f"Matmul's choice must be an integer from 0, not {choice!r}")


def _check_flag(_rule: object, field: attrs.Attribute[bool], flag: object) -> None:
    if not isinstance(flag, bool):
        raise Error(f"Matmul's {field.name} must be True or False, not {flag!r}")


@attrs.frozen
class Matmul:
    """Any sum of `f(A) * g(B)`, with its producers in the loaders and its consumers in the epilogue.

    `choice` takes the cost model's n-th best tile instead of its best, so that a benchmark can judge it. With
    `split_k=False` each tile makes its whole sum, however many SMs that leaves idle. With `combine=False` each
    product has launches of its own, and no gated epilogue.
    """

    choice: int = attrs.field(default=0, kw_only=True, validator=_check_choice)
    split_k: bool = attrs.field(default=True, kw_only=True, validator=_check_flag)
    combine: bool = attrs.field(default=True, kw_only=True, validator=_check_flag)
    _tiles: tuple[Any, ...] | None = attrs.field(default=None, kw_only=True, alias="_tiles")

    def __call__(self, group: Group, target: Target) -> Plan | Decline:
        return plan_by_alignment(self._plan_group, group, target)

    def _plan_group(self, group: Group, target: Target) -> Plan | Decline:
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

        epilogue = with_initial_values(group, found, epilogue)
        written = Rewrite(found.product, may_add_nans=found.may_add_nans)
        forms = [prepare_problem(group, form, epilogue, target) for form in (written, *merge_groups(written.product))]
        problem, launches = forms[0] if len(forms) == 1 else min(forms, key=lambda form: self._seconds(form[0]))
        if self._is_slower_than_threads(problem):
            batch, (m, n, k) = problem.batch, problem.extents()
            return Decline(f"'{anchor.name}' is {batch} products of {m} x {n} x {k}, which plain threads make sooner")
        return self._plan(problem, launches, None)

    def propose_fusions(self, graph: GroupGraph) -> Iterator[Fusion]:
        fused = partial(plan_product, self._plan, self.combine)
        return propose_products(graph, partial(plan_by_alignment, fused), self.combine)

    def _plan(self, problem: GemmProblem, launches: list[Launch], epilogue: Epilogue | None) -> Plan | Decline:
        """`launches`, and then a kernel for each range of sizes."""
        group, target, anchor = problem.group, problem.target, problem.product.stage
        variants: list[tuple[SizeRange, Plan | Candidate]] = []
        product = attrs.evolve(problem.product, batch=()) if problem.row_groups else problem.product
        free = {*dims_of(volume(product.batch + product.rows + product.columns))}  # ranges of K are never joined
        is_streamed = all(operand.load.is_ideal for operand in problem.layouts[0])  # else no tile is fast
        for served in size_ranges(product, target, by_columns=is_streamed):
            sizes, is_single_row = served.typical, served.when.op == "eq" and not problem.row_groups
            if is_single_row and (gemv := delegate("Matmul", "GEMV", plan_gemv(group, target, sizes, epilogue))):
                variants.append((served, Plan(gemv)))
                continue
            sized = attrs.evolve(problem, sizes=sizes, can_split=self.split_k)
            if (chosen := choose(sized, MAIN_LOOPS, self.choice, self._tiles or (), served.samples)) is None:
                return Decline(f"no tile for '{anchor.name}' fits the registers and shared memory of {target.name}")
            is_next = variants and variants[-1][0].beside is served.beside
            if is_next and variants[-1][1] == chosen and sizes.keys() == variants[-1][0].typical.keys() <= free:
                served = variants.pop()[0].joined(served)
            variants.append((served, chosen))
        for served, variant in variants:
            planned = variant.launches if isinstance(variant, Plan) else plan_candidate(variant, served)
            launches += [attrs.evolve(launch, when=all_of([served.when, launch.when])) for launch in planned]
        return Plan(launches)

    def _is_slower_than_threads(self, problem: GemmProblem) -> bool:
        if self._tiles or estimate(problem.batch) < _MANY_MATRICES:
            return False
        return _untiled_seconds(problem) < self._seconds(problem) < math.inf

    def _seconds(self, problem: GemmProblem) -> float:
        best = choose(attrs.evolve(problem, can_split=self.split_k), MAIN_LOOPS, 0, self._tiles or ())
        return best.seconds if best else math.inf


def _untiled_seconds(problem: GemmProblem) -> float:
    """With no tiles, as a later rule would run it. It is given a split product's start, so only the work decides."""
    shape, target = problem.shape(problem.layouts[0]), problem.target
    stage = problem.product.stage  # as written, without the zeros that a rewrite adds
    assert stage.reduction is not None
    terms = estimate(volume(stage.axes + stage.reduction.axes))
    rate = min(target.costs.untiled_terms_per_cycle * target.sms * target.clock_hz, shape.atom.flops(target) / 2)
    start = 2 * target.costs.launch_seconds + 6 * target.costs.memory_latency / target.clock_hz
    return start + target.costs.overlapped(terms / rate, shape.memory_seconds(target))


def _unsuitable(product: Contraction) -> str | None:
    name = product.stage.name
    if not product.rows or not product.columns:
        return f"'{name}' has a single row or column"
    return f"'{name}' is empty" if volume(product.batch + product.rows + product.columns + product.k) is ZERO else None
