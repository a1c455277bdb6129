"""Sums of a few terms, written out, so that a reader can inline them as it does any elementwise stage."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from lightsched.analysis.fusion.hoisting import Anchors, is_product
from lightsched.analysis.fusion.partition import is_view
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import at, long_axes, unflatten, volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import varies
from lightsched.ir.expr import TRUE, Buffer, const
from lightsched.ir.function import Stage
from lightsched.ir.traverse import loads_in

_MOST_TERMS = 10
_MOST_BETWEEN = 12  # stages, from a concat to its sum; it keeps the pass linear


def unrolled_sums(group: Group) -> dict[Stage, Stage] | None:
    """An equal stage with no reduction for each of the group's reductions, if all are such sums."""
    found = {}
    for stage in group.reductions:
        reduction = stage.reduction
        if reduction is None or not _is_short_sum(stage):
            return None
        axes = long_axes(stage.axes + reduction.axes)
        if not any(all(varies(read, each) for each in axes) for read in loads_in([group.inline(stage.values[0])])):
            return None  # a product, whose outputs share their operands
        (total,) = reduction.initial
        for number in range(volume(reduction.axes).value):  # in order and unrounded, as one thread would add them
            total = total + at(stage.values[0], unflatten(const(number), reduction.axes))
        found[stage] = attrs.evolve(stage, values=(simplify(total),), reduction=None)
    return found


def with_steps_unrolled(work: Group) -> Group:
    """Writes out each short sum of which one term is new, so that it joins the epilogue of the product that makes it.

    A token's step of a causal convolution is one: its other terms come from a state.
    """
    if not any(map(_is_short_sum, work.reductions)):
        return work
    anchors, stages = Anchors(), []
    maps: dict[Buffer, Stage] = {}
    for stage in work.stages:
        if _is_short_sum(stage):
            stage = _as_step(stage, maps, anchors) or stage
        anchors.add(stage)
        stages.append(stage)
        if stage.reduction is None:
            maps[stage.outputs[0]] = stage
    return attrs.evolve(work, stages=tuple(stages))


def _is_short_sum(stage: Stage) -> bool:
    reduction = stage.reduction
    if reduction is None or reduction.combiner.simple_ops != ("add",) or reduction.where is not TRUE:
        return False
    count = volume(reduction.axes)
    return count.op == "const" and count.value <= _MOST_TERMS


def _as_step(stage: Stage, maps: Mapping[Buffer, Stage], anchors: Anchors) -> Stage | None:
    product = anchors.latest(stage.reads)
    if product is None or not is_product(product):
        return None
    between: set[Stage] = set()
    pending = list(stage.reads)
    while pending and len(between) <= _MOST_BETWEEN:
        if (each := maps.get(read := pending.pop())) and each not in between and anchors.of.get(read) is product:
            between.add(each)
            pending += () if _is_concat(each) else each.reads
    group = Group((*sorted(between, key=anchors.place.__getitem__), stage), stage.outputs)
    if not any(map(_is_concat, between)) or (found := unrolled_sums(group)) is None:
        return None
    value = group.inline(found[stage].values[0])
    new = [read for read in loads_in([value]) if anchors.of.get(read.value) is product]
    is_step = len(new) == 1 and estimate(stage.outputs[0].size) <= 2 * estimate(new[0].value.size)
    return attrs.evolve(found[stage], values=(value,)) if is_step else None


def _is_concat(stage: Stage) -> bool:
    return stage.values[0].op == "if" and len(stage.reads) > 1 and is_view(stage.values[0])
