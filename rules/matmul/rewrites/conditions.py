"""Sums of `a * b` under a condition on indices: a bounds test around a convolution's product, or a causal range.

Each part of the condition becomes a zero in the operand whose axes it uses. That differs from skipping the term only
where the other operand is not finite, and then the sum is NaN. So the epilogue sums each NaN again, as written.
"""

from __future__ import annotations

import attrs

from lightsched.analysis.fusion.epilogue import Epilogue, finish
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import at, lower
from lightsched.analysis.index.simplify import conjuncts, simplify
from lightsched.analysis.index.vectors import varies_with_any
from lightsched.analysis.match.contraction import Contraction, match_contraction
from lightsched.analysis.match.operands import peel_zero_fill
from lightsched.ir import dtypes
from lightsched.ir.expr import TRUE, Expr, all_of, const, if_then_else, select
from lightsched.ir.function import Stage


@attrs.frozen
class Conditioned:
    product: Contraction  # with zeros in its operands for the skipped terms
    is_summed: Expr = TRUE  # over the stage's axes: false for results that keep their initial value
    may_add_nans: bool = False


def match_conditioned(stage: Stage, term: Expr) -> Conditioned | str:
    """As `match_contraction`, but a condition may surround the product or limit the sum."""
    reduction = stage.reduction
    assert reduction is not None
    condition, inner = peel_zero_fill(term)
    conditions = [part for part in conjuncts(simplify(all_of([reduction.where, condition]))) if part is not TRUE]
    if not conditions or reduction.where.has_load:
        found = match_contraction(stage, term)
        return found if isinstance(found, str) else Conditioned(found)
    product = match_contraction(attrs.evolve(stage, reduction=attrs.evolve(reduction, where=TRUE)), inner)
    if isinstance(product, str):
        return product

    along = [part for part in conditions if varies_with_any(part, product.k)]
    moved = [at(part, product.point) for part in along]
    on_a, on_b = ([c for c in moved if not varies_with_any(c, other)] for other in (product.columns, product.rows))
    if {*on_a, *on_b} != {*moved}:
        return f"which terms '{stage.name}' sums depends on both the row and the column"
    a, b = (
        simplify(if_then_else(all_of(parts), side, const(0, side.dtype)))
        for parts, side in ((on_a, product.a), (on_b, product.b))
    )
    is_summed = all_of(part for part in conditions if part not in along)
    # Even zeros on both sides could meet an infinite factor that is applied to the whole sum.
    may_add_nans = bool(along) and term.dtype in dtypes.FLOATS
    return Conditioned(attrs.evolve(product, stage=stage, a=a, b=b), is_summed, may_add_nans)


def with_initial_values(group: Group, found: Conditioned, epilogue: Epilogue) -> Epilogue:
    """The epilogue, in which a result that has no terms keeps its initial value."""
    reduction = found.product.stage.reduction
    assert reduction is not None
    if found.is_summed is TRUE:
        return epilogue
    result = select(found.is_summed, epilogue.results[0], lower(group.inline(reduction.initial[0])))
    return attrs.evolve(epilogue, stores=finish(epilogue, [result]))
