"""A concat that a product reads, as one patch for each part: the launch that computes a part stores it in its place.

A product cannot copy its tiles straight from two buffers, so it would first repack them into one. Elementwise work
between the two, as the rotation of text and picture joined, is done on each part.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping

import attrs

from lightsched.analysis.fusion.hoisting import Anchors, is_product
from lightsched.analysis.fusion.partition import is_too_large_to_inline, is_view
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
from lightsched.ir.traverse import loads_in

_MOST_PARTS = 16
_MOST_BETWEEN = 24  # stages from a concat to the operand that is made of it

Part = tuple[tuple[Expr, ...], tuple[Expr, ...], Expr]  # its axes, its indices in the concat, and its value


def with_concats_in_place(work: Group, least_bytes: float) -> Group:
    """Smaller concats than `least_bytes` stay as they are, since their readers take the parts through registers."""
    large = (s for s in work.stages if estimate(s.outputs[0].size) * dtypes.size_of(s.outputs[0].dtype) >= least_bytes)
    found = {stage: parts for stage in large if (parts := _parts(stage))}
    if not found:
        return work
    wanted, anchors = _operands(work) - {*work.outputs}, Anchors()
    readers: dict[Buffer, list[Stage]] = defaultdict(list)
    for stage in work.stages:
        for buffer in stage.reads:
            readers[buffer].append(stage)
    ends = wanted | {*work.outputs}
    ways: dict[Buffer, list[list[Stage]]] = defaultdict(list)
    for concat in reversed(found):
        if (way := _way_to_operand(concat, readers, ends)) and way[-1].outputs[0] in wanted:
            ways[way[-1].outputs[0]].append(way)
    stages: list[Stage] = []
    stored = list(work.outputs)
    for stage in work.stages:
        anchors.add(stage)
        options = (_divided(way, found[way[0]], anchors) for way in ways.get(stage.outputs[0], ()))
        if (ordered := next(filter(None, options), None)) is None:
            stages.append(stage)
            continue
        for patch in _patches(stage, ordered):
            assert patch.destination is not None
            stages.append(patch)
            stored += (*patch.outputs, *patch.destination.waits_for)
    return Group(tuple(stages), tuple(stored))


def _way_to_operand(concat: Stage, readers: Mapping[Buffer, list[Stage]], ends: Collection[Buffer]) -> list[Stage]:
    """All that is made of a concat up to one end with its axes, which comes last. Nothing, if there is no such end."""
    way, last = [concat], []
    for stage in way:
        if stage.reduction or stage.destination or len(way) > _MOST_BETWEEN:
            return []
        if stage.outputs[0] in ends:
            last.append(stage)
        else:
            way += [each for each in readers[stage.outputs[0]] if each not in way]
    return sorted(way, key=last.__contains__) if len(last) == 1 and last[0].axes == concat.axes else []


def _divided(way: list[Stage], parts: list[Part], anchors: Anchors) -> list[Part]:
    """The parts of the way's last stage in the order of their launches, if each of the concat's parts has its own."""
    makers = {anchors.of.get(part[2].value): part for part in parts}
    ordered = [makers[each] for each in sorted(filter(None, makers), key=anchors.place.__getitem__)]
    if len(ordered) < len(parts) or not all(_fits(anchors.of[part[2].value], part) for part in parts):
        return []
    if len(way) == 1:
        return ordered
    between = Group(tuple(sorted(way, key=anchors.place.__getitem__)), way[-1].outputs)
    axes, value = between.definitions[way[-1].outputs[0]]
    carried = []
    for own_axes, indices, read in ordered:
        own, maker = at(value, dict(zip(axes, indices, strict=True))), anchors.of[read.value]
        reads = loads_in([own])
        is_in_reach = not is_product(maker) or [each for each in reads if each.value == read.value] == [read]
        others = {each.value for each in reads} & {*way[0].reads} - {read.value}
        if others or not is_in_reach or anchors.latest([each.value for each in reads]) is not maker:
            return []
        carried.append((own_axes, indices, own))
    return [] if is_too_large_to_inline(value) else carried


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
