"""The sizes at which the cost model prefers a fusion to its parts."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from itertools import groupby

import attrs

from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.ranges import SizeRange
from lightsched.analysis.index.simplify import conjuncts, simplify
from lightsched.ir.expr import FALSE, TRUE, Buffer, Expr, all_of, binary, unary
from lightsched.plan import Plan
from lightsched.schedule.scheduled import modelled_seconds
from lightsched.target import Target

_ROW_BANDS = (*((rows, (rows,)) for rows in (1, 16, 64, 128, 512, 2048)), (None, (8192,)))  # that are judged apart


def sizes_to_combine(
    rows: Expr, combined: Sequence[Plan], apart: Sequence[Plan], constants: Collection[Buffer], target: Target
) -> tuple[Expr, Expr]:
    """The sizes at which the combined plans are no slower, and the other sizes."""

    def seconds(plans: Sequence[Plan], dims: Mapping[str, int]) -> float:
        launches = (each for plan in plans for each in plan.launches if estimate(each.when, dims))
        each_call = (each for each in launches if not {*each.buffers} <= {*constants, *each.writes})
        return sum(modelled_seconds(each, target, dims) for each in each_call if estimate(each.blocks, dims))

    sizes, ranges = {True: FALSE, False: FALSE}, SizeRange().divided(rows, _ROW_BANDS)
    for verdict, alike in groupby(ranges, lambda band: seconds(combined, band.typical) <= seconds(apart, band.typical)):
        sizes[verdict] = binary("or", sizes[verdict], reduce(SizeRange.joined, alike).when)
    return simplify(sizes[True]), simplify(sizes[False])


def only_at(sizes: Expr, plan: Plan) -> Plan:
    """The plan for just these sizes, without the kernels that none of them would run."""
    if sizes is TRUE:
        return plan
    launches = (each for each in plan.launches if not _exclude_each_other(each.when, sizes))
    return Plan(attrs.evolve(each, when=all_of([sizes, each.when])) for each in launches)


def _exclude_each_other(first: Expr, second: Expr) -> bool:
    for one, other in (first, second), (second, first):
        if one.op == "or":
            return all(_exclude_each_other(part, other) for part in one.args)
    return any(NO_FACTS.assuming(first).proves(unary("not", part)) for part in conjuncts(second))
