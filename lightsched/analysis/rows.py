"""Reductions over the same rows, which one kernel can run in turn: softmax and the norms."""

from __future__ import annotations

from collections.abc import Sequence

from lightsched.analysis.addresses import long_axes
from lightsched.analysis.contraction import is_contraction
from lightsched.analysis.simplify import simplify
from lightsched.ir.expr import Expr
from lightsched.ir.function import Stage
from lightsched.ir.traverse import loads_in


def shares_rows(earlier: Sequence[Stage], terms: Sequence[Expr], stage: Stage, expressions: Sequence[Expr]) -> bool:
    """Whether `stage` can run in the kernel of the `earlier` reductions, and gains by it.

    `terms` are their values and `expressions` are the stage's, all inlined.
    """
    first = earlier[0]
    assert first.reduction and stage.reduction
    if not (first.reduction.combiner.associative and stage.reduction.combiner.associative):
        return False
    if long_axes(first.axes) != long_axes(stage.axes) or first.reduction.axes != stage.reduction.axes:
        return False
    if is_contraction(first, terms[0]) or is_contraction(stage, expressions[0]):
        return False
    own_row = {buffer: tuple(map(simplify, member.axes)) for member in earlier for buffer in member.outputs}
    loads = loads_in(expressions)
    results = [load for load in loads if load.value in own_row]
    if any(load.args != own_row[load.value] for load in results):
        return False
    return bool(results) or not set(loads).isdisjoint(loads_in(terms))
