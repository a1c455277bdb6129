"""A sum of `a * b + c * d`, as in a complex product or a recurrent cell, as one contraction for each addend."""

from __future__ import annotations

import attrs

from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.match.contraction import Contraction, is_contraction, match_contraction
from lightsched.ir import dtypes
from lightsched.ir.expr import Buffer, Expr, cast, const, load
from lightsched.ir.function import Combiner, Stage

_MOST_ADDENDS = 8


def separate_addends(stage: Stage) -> list[Stage]:
    """The products, each summed without rounding, and a stage that adds them. Any other stage stays whole."""
    reduction = stage.reduction
    if reduction is None or reduction.combiner.simple_ops != ("add",):
        return [stage]
    output, term = stage.outputs[0], stage.values[0]
    addends = _addends(term)
    if not 1 < len(addends) <= _MOST_ADDENDS or is_contraction(stage, term):
        return [stage]
    matches = [match_contraction(stage, addend) for addend, _ in addends]
    if not all(isinstance(match, Contraction) and match.rows and match.columns for match in matches):
        return [stage]

    dtype = dtypes.compute_type(output.dtype)
    from_zero = attrs.evolve(reduction, combiner=Combiner.simple(["add"], [dtype]), initial=(const(0, dtype),))
    parts, total = [], cast(reduction.initial[0], dtype)
    for number, (addend, is_negated) in enumerate(addends):
        buffer = Buffer(f"{output.name} (addend {number})", output.shape, dtype)
        parts.append(
            attrs.evolve(stage, outputs=(buffer,), values=(simplify(cast(addend, dtype)),), reduction=from_zero)
        )
        total = total - load(buffer, stage.axes) if is_negated else total + load(buffer, stage.axes)
    return [*parts, attrs.evolve(stage, values=(simplify(cast(total, output.dtype)),), reduction=None)]


def _addends(term: Expr) -> list[tuple[Expr, bool]]:
    """The terms of a sum, and whether each is subtracted. It stops once there are too many."""
    found: list[tuple[Expr, bool]] = []
    pending = [(term, False)]
    while pending and len(found) <= _MOST_ADDENDS:
        part, is_negated = pending.pop()
        if part.op in ("add", "sub"):
            pending += [(part.args[1], is_negated != (part.op == "sub")), (part.args[0], is_negated)]
        elif part.op == "neg":
            pending.append((part.args[0], not is_negated))
        else:
            found.append((part, is_negated))
    return found
