"""A product of two repeated operands, as Mamba-2's B and C are for the heads of a group, makes each result once."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import at, long_axes, volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.invert import invert, split_digits
from lightsched.analysis.index.vectors import varies
from lightsched.analysis.match.contraction import is_contraction
from lightsched.analysis.normalise import normalise_stage
from lightsched.ir.expr import ZERO, Buffer, load
from lightsched.ir.function import Stage


def with_distinct_products(work: Group, least_saved: float) -> Group:
    """Each such product becomes a smaller one and a view, if that saves so many operations."""
    repeating: dict[Buffer, Stage] = {}  # values that may hold each element of their source several times
    stages = []
    for stage in work.stages:
        reads_repeats = bool(stage.reads) and all(each in repeating for each in stage.reads)
        if stage.reduction is None and (reads_repeats or _spreads(stage)):
            repeating[stage.outputs[0]] = stage
        is_candidate = reads_repeats and stage.reduction and is_contraction(stage, stage.values[0])
        parts = _distinct(stage, list(repeating.values()), least_saved) if is_candidate else None
        stages += parts if parts and not _may_be_scores(work, stage) else [stage]
    return work if len(stages) == len(work.stages) else attrs.evolve(work, stages=tuple(stages))


def _spreads(stage: Stage) -> bool:
    return len(stage.reads) == 1 and estimate(stage.outputs[0].size) >= 2 * estimate(stage.reads[0].size)


def _may_be_scores(work: Group, product: Stage) -> bool:
    """An attention never stores its scores, which is worth more than making fewer."""
    reached = set(product.outputs)
    for stage in work.stages:
        if not reached.isdisjoint(stage.reads):
            if stage.reduction and not is_contraction(stage, stage.values[0]):
                return True
            reached.update(() if stage.reduction else stage.outputs)
    return False


def _distinct(stage: Stage, repeating: Sequence[Stage], least_saved: float) -> list[Stage] | None:
    reduction, (whole,) = stage.reduction, stage.outputs
    assert reduction is not None
    producers = Group.computing(stage.reads, repeating)
    expressions = [producers.inline(each) for each in stage.expressions]
    point, digits = split_digits(long_axes(stage.axes), expressions)
    kept = [digit for digit in digits if any(varies(at(each, point), digit) for each in expressions)]
    saved = 2 * (estimate(whole.size) - estimate(volume(kept))) * estimate(volume(reduction.axes))
    if saved < least_saved or any(digit.extent.op != "const" for digit in digits if digit not in kept):
        return None
    inverse = invert(digits, list(point.values()), [each.extent for each in point], list(point))
    if inverse is None:
        return None
    first = {axis: at(index, {digit: ZERO for digit in digits if digit not in kept}) for axis, index in point.items()}
    fewer = Buffer(f"{whole.name} (distinct)", tuple(digit.extent for digit in kept), whole.dtype)
    reduction = attrs.evolve(reduction, initial=tuple(at(each, first) for each in reduction.initial))
    product = Stage(stage.name, (fewer,), tuple(kept), (at(stage.values[0], first),), reduction, stage.location)
    element = load(fewer, [inverse.point[digit] for digit in kept])
    view = Stage(f"{stage.name}_repeated", (whole,), stage.axes, (element,), location=stage.location)
    return [normalise_stage(product), normalise_stage(view)]
