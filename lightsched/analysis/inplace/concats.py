"""A concat that a product reads, as one patch for each part: the launch that computes a part stores it in its place.

A product cannot copy its tiles straight from two buffers, so it would first repack them into one.
"""

from __future__ import annotations

import attrs

from lightsched.analysis.fusion.hoisting import Anchors
from lightsched.analysis.fusion.partition import is_view
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import at, volume
from lightsched.analysis.index.estimates import can_estimate, estimate
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.match.contraction import is_contraction
from lightsched.analysis.normalise import normalise_stage
from lightsched.ir import dtypes
from lightsched.ir.expr import TRUE, ZERO, Buffer, Expr, at_most, axis
from lightsched.ir.function import Destination, Stage

_MOST_PARTS = 16

Part = tuple[tuple[Expr, ...], tuple[Expr, ...], Expr]  # its axes, its indices in the concat, and its load


def with_concats_in_place(work: Group, least_bytes: float) -> Group:
    """Smaller concats than `least_bytes` stay as they are, since their readers take the parts through registers."""
    large = (s for s in work.stages if estimate(s.outputs[0].size) * dtypes.size_of(s.outputs[0].dtype) >= least_bytes)
    found = {stage: parts for stage in large if (parts := _parts(stage))}
    if not found:
        return work
    wanted, anchors = _operands(work) - {*work.outputs}, Anchors()
    stages: list[Stage] = []
    stored = list(work.outputs)
    for stage in work.stages:
        anchors.add(stage)
        parts = found.get(stage, []) if stage.outputs[0] in wanted else []
        makers = {anchors.of.get(read.value): (axes, indices, read) for axes, indices, read in parts}
        ordered = [makers[each] for each in sorted(filter(None, makers), key=anchors.place.__getitem__)]
        if not parts or len(ordered) < len(parts) or not all(_fits(anchors.of[p[2].value], p) for p in parts):
            stages.append(stage)
            continue
        for patch in _patches(stage, ordered):
            assert patch.destination is not None
            stages.append(patch)
            stored += (*patch.outputs, *patch.destination.waits_for)
    return Group(tuple(stages), tuple(stored))


def _parts(stage: Stage) -> list[Part]:
    """The parts, if the stage is a concat along one axis."""
    value = stage.values[0]
    if stage.reduction or stage.destination or value.op != "if" or value.args[0].op != "lt":
        return []
    along, seams, reads = value.args[0].args[0], [ZERO], []

    def gather(value: Expr) -> bool:
        if value.op == "load":
            reads.append(value)
            return True
        test = value.args[0] if value.op == "if" else TRUE
        if test.op != "lt" or test.args[0] is not along or not can_estimate(test.args[1]) or not gather(value.args[1]):
            return False
        seams.append(test.args[1])
        return len(seams) <= _MOST_PARTS and gather(value.args[2])

    if along not in stage.axes or not gather(value):
        return []
    parts = []
    for read, start, stop in zip(reads, seams, [*seams[1:], along.extent], strict=True):
        if not NO_FACTS.proves(at_most(start, stop)) or any(index.has_load for index in read.args):
            return []
        own = axis("part", simplify(stop - start))
        axes = tuple(own if each is along else each for each in stage.axes)
        parts.append(
            (axes, tuple(own + start if each is own else each for each in axes), at(read, {along: own + start}))
        )
    return parts


def _operands(work: Group) -> set[Buffer]:
    """What products read, and what lies behind its views."""
    found: set[Buffer] = set()
    for stage in reversed(work.stages):
        value = stage.values[0]
        if is_contraction(stage, value) if stage.reduction else stage.outputs[0] in found and is_view(value):
            found.update(stage.reads)
    return found


def _fits(anchor: Stage, part: Part) -> bool:
    """Whether a part has an element for each result of a reduction, or for each of its terms, as a norm has."""
    if anchor.reduction is None:
        return False
    return volume(part[0]) in (volume(anchor.axes), volume(anchor.axes + anchor.reduction.axes))


def _patches(concat: Stage, parts: list[Part]) -> list[Stage]:
    (whole,), patches = concat.outputs, []
    before: Buffer | None = None
    for number, (axes, indices, read) in enumerate(parts, 1):
        after = whole if number == len(parts) else attrs.evolve(whole, name=f"{whole.name} (to part {number})")
        values = Buffer(f"{whole.name} (part {number})", tuple(each.extent for each in axes), whole.dtype)
        place = Destination(before, after, indices, TRUE, (before,) if before else ())
        patches.append(normalise_stage(Stage(concat.name, (values,), axes, (read,), None, concat.location, place)))
        before = after
    return patches
