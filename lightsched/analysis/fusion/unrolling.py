"""Sums of a few terms, written out, so that a reader can inline them as it does any elementwise stage."""

from __future__ import annotations

import attrs

from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import at, long_axes, unflatten, volume
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import varies
from lightsched.ir.expr import TRUE, const
from lightsched.ir.function import Stage
from lightsched.ir.traverse import loads_in

_MOST_TERMS = 10


def unrolled_sums(group: Group) -> dict[Stage, Stage] | None:
    """An equal stage with no reduction for each of the group's reductions, if all are such sums."""
    found = {}
    for stage in group.reductions:
        reduction = stage.reduction
        assert reduction is not None
        count = volume(reduction.axes)
        if reduction.combiner.simple_ops != ("add",) or reduction.where is not TRUE:
            return None
        if count.op != "const" or count.value > _MOST_TERMS:
            return None
        axes = long_axes(stage.axes + reduction.axes)
        if not any(all(varies(read, each) for each in axes) for read in loads_in([group.inline(stage.values[0])])):
            return None  # a product, whose outputs share their operands
        (total,) = reduction.initial
        for number in range(count.value):  # in order and unrounded, as one thread would add them
            total = total + at(stage.values[0], unflatten(const(number), reduction.axes))
        found[stage] = attrs.evolve(stage, values=(simplify(total),), reduction=None)
    return found
