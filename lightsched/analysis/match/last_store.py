"""A fold that only ever overwrites, as a search for the last point that does, which any number of threads can share."""

from __future__ import annotations

import attrs

from lightsched.analysis.index.addresses import at, flatten, unflatten, volume
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.simplify import simplify
from lightsched.ir.dtypes import INDEX
from lightsched.ir.expr import FALSE, TRUE, Buffer, Expr, at_most, binary, cast, const, if_then_else, load
from lightsched.ir.function import Combiner, Stage
from lightsched.ir.scatters import as_scatter, mentions
from lightsched.ir.traverse import postorder, substitute

_FEW_POINTS = 32  # one thread walks so few as fast as a warp would


def separate_last_stores(stage: Stage) -> list[Stage]:
    """For each output, a search and a stage that takes the value from there. Any other stage stays whole."""
    reduction = stage.reduction
    if reduction is None or reduction.combiner.associative or not reduction.is_fold or as_scatter(stage):
        return [stage]
    combiner, points = reduction.combiner, bounds(volume(reduction.axes))[1]
    if not _FEW_POINTS < points < 2**63:
        return [stage]
    dtype = "int32" if points < 2**31 else "int64"
    position = simplify(cast(flatten(reduction.axes, [axis.extent for axis in reduction.axes]), dtype))
    incoming = dict(zip(combiner.incoming, stage.values, strict=True))
    parts = []
    for output, own, step, old in zip(
        stage.outputs, combiner.running, combiner.results, reduction.initial, strict=True
    ):
        if (found := _overwrite(step, own, combiner.running)) is None:
            return [stage]
        condition, value = (substitute(part, incoming) for part in found)
        last = Buffer(f"{output.name} (last store)", output.shape, dtype)
        search = attrs.evolve(
            reduction,
            combiner=Combiner.simple(["max"], [dtype]),
            initial=(const(-1, dtype),),
            where=simplify(binary("and", reduction.where, condition)),
        )
        index = cast(load(last, stage.axes), INDEX)
        new = if_then_else(at_most(0, index), at(value, unflatten(index, reduction.axes)), old)
        parts.append(attrs.evolve(stage, outputs=(last,), values=(position,), reduction=search))
        parts.append(attrs.evolve(stage, outputs=(output,), values=(simplify(new),), reduction=None))
    return parts


def _overwrite(step: Expr, own: Expr, running: tuple[Expr, ...]) -> tuple[Expr, Expr] | None:
    """The step as `value if condition else own`, where neither mentions an accumulator."""
    found = {own: (FALSE, const(0, own.dtype))}
    for part in postorder([step], lambda part: mentions([part], running)):
        if not mentions([part], running):
            found[part] = TRUE, part
        elif part.op in ("if", "select") and not mentions(part.args[:1], running):
            test, (then_holds, then), (else_holds, otherwise) = part.args[0], found[part.args[1]], found[part.args[2]]
            value = if_then_else(test, then, otherwise)
            value = otherwise if then_holds is FALSE else then if else_holds is FALSE else value
            found[part] = if_then_else(test, then_holds, else_holds), value
        elif part is not own:
            return None
    return found[step]
