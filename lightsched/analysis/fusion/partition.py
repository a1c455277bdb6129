"""Sorts a function's stages into groups, in the order in which they can run.

Each reduction opens a group, or joins one over the same rows. A stage with no reduction joins the
latest group that it depends on, as part of its epilogue. One that depends on no group's own work
floats: every reader computes it again. So does a view or a scaling of 8-bit codes wherever another
group reads it, and whatever else costs more memory traffic to store than its inputs do. Stages that a
rule has claimed open one group together, which only their consumers join. A patch comes after the
groups that it waits for, and whatever reads its version comes after it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import attrs

from lightsched.analysis.fusion.rows import shares_rows
from lightsched.analysis.group import Definition, Group, cheapest_to_store, define, inline
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.simplify import conjuncts, margin
from lightsched.analysis.index.vectors import varies_with_any
from lightsched.analysis.match.contraction import is_contraction
from lightsched.analysis.ordering import gives, needs
from lightsched.errors import Error
from lightsched.ir import dtypes
from lightsched.ir.expr import Buffer, Expr, Table
from lightsched.ir.function import Stage
from lightsched.ir.traverse import loads_in, postorder

# Past these a value is stored, not inlined. They keep scheduling linear and kernels quick to compile.
_MOST_INLINED_NODES = 320
_MOST_INLINED_LOADS = 32
_MOST_OUTPUTS = 32  # of one group with no reduction


@attrs.define(eq=False)
class _Home:
    """A group while it grows."""

    position: int
    is_claimed: bool
    stages: list[Stage] = attrs.Factory(list)
    reductions: list[Stage] = attrs.Factory(list)
    terms: list[Expr] = attrs.Factory(list)  # what the reductions reduce, inlined
    outputs: list[Buffer] = attrs.Factory(list)
    definitions: dict[Buffer, Definition] = attrs.Factory(dict)  # of the members that can be inlined


class _Partitioner:
    def __init__(self, stages: Sequence[Stage], outputs: Sequence[Buffer]) -> None:
        self.stage_of = {buffer: stage for stage in stages for buffer in stage.outputs}
        self.order = {stage: position for position, stage in enumerate(stages)}
        self.outputs = set(outputs)
        self.homes: list[_Home] = []
        self.home_of: dict[Buffer, _Home] = {}
        self.level: dict[Buffer, int] = {}  # the latest group that a buffer depends on
        self.earliest: dict[Buffer, int] = {}  # the first group that may read a buffer, if it depends on a patch
        self.floating: dict[Buffer, Definition] = {}
        self.sealed: set[Buffer] = set()  # too large or too costly to inline: always read from memory
        self.slices: set[Buffer] = set()  # views that are stored in place of their sources

    def add(self, stage: Stage, claim: _Home | None) -> None:
        level = max((self.level.get(buffer, -1) for buffer in stage.reads), default=-1)
        home = claim or (self._home_for_reduction if stage.reduction else self._home_for_map)(stage, level)
        if home is not None:
            home.stages.append(stage)
            home.reductions += [stage] if stage.reduction else []
            if stage.destination:
                self.level[stage.destination.after] = home.position
                self.earliest[stage.destination.after] = home.position + 1
        elif self.earliest:
            self.earliest[stage.outputs[0]] = self._earliest(stage)
        for buffer in stage.outputs:
            self.level[buffer] = level if home is None else home.position
            if home is not None:
                self.home_of[buffer] = home
                if buffer in self.outputs:
                    home.outputs.append(buffer)

    def open(self, is_claimed: bool = False) -> _Home:
        self.homes.append(_Home(len(self.homes), is_claimed))
        return self.homes[-1]

    def _visible(self, stage: Stage, home: _Home | None) -> dict[Buffer, Definition]:
        """The definitions that `stage` would inline as a member of `home`."""
        members = home.definitions if home else {}
        return {buffer: found for buffer in stage.reads if (found := members.get(buffer) or self.floating.get(buffer))}

    def _earliest(self, stage: Stage) -> int:
        first = max((self.earliest.get(buffer, 0) for buffer in stage.reads), default=0)
        if (place := stage.destination) is None:
            return first
        waited_for = (*place.waits_for, *(read.value for read in loads_in([*place.indices, place.where])))
        return max([first, *(self.level.get(buffer, -1) + 1 for buffer in waited_for)])

    def _can_join(self, stage: Stage, home: _Home) -> bool:
        """A group cannot read from memory what it has yet to store."""
        if home.position < self._earliest(stage):
            return False
        if not self.sealed:
            return True
        visible = self._visible(stage, home)
        read = {*stage.reads, *(load.value for load in loads_in(value for _, value in visible.values()))}
        return not any(self.home_of[buffer] is home for buffer in read & self.sealed)

    def _home_for_reduction(self, stage: Stage, level: int) -> _Home:
        for home in dict.fromkeys(self.homes[level : level + 1] + self.homes[-1:]):
            if home.reductions and not home.is_claimed and self._can_join(stage, home):
                visible = self._visible(stage, home)
                expressions = [inline(expr, visible) for expr in stage.expressions]
                is_small = len(postorder([*home.terms, *expressions])) <= 2 * _MOST_INLINED_NODES
                if is_small and shares_rows(home.reductions, home.terms, stage, expressions):
                    break
        else:
            home = self.open()
            visible = self._visible(stage, None)
            expressions = [inline(expr, visible) for expr in stage.expressions]
        home.terms += expressions[: len(stage.values)]
        return home

    def _home_for_map(self, stage: Stage, level: int) -> _Home | None:
        buffer = stage.outputs[0]
        home = self.homes[level] if level >= 0 else None
        if home and not (any(self.home_of.get(read) is home for read in stage.reads) and self._can_join(stage, home)):
            home = None
        if (place := stage.destination) and not stage.reads and not place.before and place.after in self.level:
            home = self.homes[self.level[place.after]]  # it fills what an earlier patch leaves out
        definition = define(stage, self._visible(stage, home))
        is_large = is_too_large_to_inline(definition[1])
        is_stored = is_large or isinstance(buffer, Table)
        if home is None and not is_stored and buffer not in self.outputs:
            self.floating[buffer] = definition
            return None
        if home is None:
            last = self.homes[-1] if self.homes else None
            has_room = last and not last.reductions and len(last.outputs) < _MOST_OUTPUTS
            has_room = has_room and last and last.position >= self._earliest(stage)
            home = last if last and has_room and level < last.position and not is_large else self.open()
        if is_stored or len(home.outputs) >= _MOST_OUTPUTS:
            self.sealed.add(buffer)
        else:
            home.definitions[buffer] = definition
        return home

    def groups(self) -> list[Group]:
        # A group knows what is wanted of it once all its readers have been seen, so the last goes first.
        wanted = {home: list(home.outputs) for home in self.homes}
        kept, self.slices = self.outputs | self.sealed, self._slices()
        operands: list[Buffer] = []
        for home in reversed(self.homes):
            _, read = self._members(home, wanted[home], stored=None)
            for buffer in read:
                wanted[self.home_of[buffer]].append(buffer)
            if home.is_claimed:
                kept.update(self._operands(home))
            elif home.reductions and is_contraction(home.reductions[0], home.terms[0]):
                operands += self._operands(home)
        # A plain operand is worth more than the bytes that computing it again would save. But one that would take a
        # launch of its own is left to its only reader, which may still repack it.
        kept.update(e for e in operands if wanted[self.home_of[e]].count(e) > 1 or not self._outgrows_home(e))
        stored = {
            buffer
            for home in self.homes
            for buffer in cheapest_to_store(wanted[home], home.stages, kept.intersection(wanted[home]) | self.sealed)
        }

        groups = []
        for home in reversed(self.homes):
            members, read = self._members(home, home.outputs, stored)
            for buffer in read:
                self.home_of[buffer].outputs.append(buffer)
            outputs = sorted(dict.fromkeys(home.outputs), key=lambda buffer: self.order[self.stage_of[buffer]])
            groups.append(Group(tuple(sorted(members, key=self.order.__getitem__)), tuple(outputs)))
        return [group for group in reversed(groups) if group.outputs]

    def _slices(self) -> set[Buffer]:
        """Views that are all that other groups want of a result, as V is once Q and K are rotated in the epilogue."""
        owned = self.home_of.get
        crossing = {
            read for s in self.order for read in s.reads if owned(read) is not owned(s.outputs[0])
        } | self.outputs
        found: set[Buffer] = set()
        for home in self.homes:
            sources: dict[Buffer, set[Buffer]] = {}
            views: dict[Buffer, list[Buffer]] = {}
            for stage in home.stages:
                buffer, behind = (
                    stage.outputs[0],
                    stage.reads if not stage.reduction and is_view(stage.values[0]) else (),
                )
                sources[buffer] = {each for read in behind for each in sources.get(read, ())} or {buffer}
                for whole in sources[buffer] if buffer in crossing else ():
                    views.setdefault(whole, []).append(buffer)
            for whole, parts in views.items() if len(views) > 1 else ():
                if sum(estimate(part.size) for part in parts) < estimate(whole.size):
                    found.update(parts)
        return found

    def _outgrows_home(self, buffer: Buffer) -> bool:
        """Whether many elements read each result of a product or a scan, as a picture does its channels' gates."""
        home = self.home_of[buffer]
        if not home.reductions or estimate(buffer.size) <= 2 * estimate(home.reductions[-1].outputs[0].size):
            return False
        first = home.reductions[0]
        is_scan = first.reduction is not None and varies_with_any(first.reduction.where, first.axes)
        return is_scan or is_contraction(first, home.terms[0])

    def _operands(self, home: _Home) -> list[Buffer]:
        """What a group's reductions read from other groups. A mask between them may be far larger than its inputs."""
        outside = [read for stage in home.reductions for read in stage.reads if self.home_of.get(read) is not home]
        return self._members(home, outside, stored=None)[1]

    def _members(
        self, home: _Home, outputs: Sequence[Buffer], stored: set[Buffer] | None
    ) -> tuple[set[Stage], list[Buffer]]:
        """The stages that `home` runs for `outputs`, and the buffers that it reads from other groups.

        Other groups provide those that are `stored`, or with None, all but those that a reader sees through.
        """
        members: set[Stage] = set()
        read: list[Buffer] = []
        pending = list(outputs)
        while pending:
            buffer = pending.pop()
            stage, owner = self.stage_of.get(buffer), self.home_of.get(buffer)
            if stage is None or stage in members:
                continue
            is_fixed = stage.reduction is not None or buffer in self.outputs or buffer in self.sealed
            is_provided = is_fixed or (not self._is_seen_through(stage) if stored is None else buffer in stored)
            if owner is None or owner is home or not is_provided:
                members.add(stage)
                pending += stage.reads
            else:
                read.append(buffer)
        return members, read

    def _is_seen_through(self, stage: Stage) -> bool:
        """A view, or 8-bit codes times their scales: a product takes the codes to its tensor cores as they are."""
        value = stage.values[0]
        if is_view(value):
            return stage.outputs[0] not in self.slices
        if value.op != "mul" or value.dtype != "float32":
            return False
        for codes, scale in value.args, value.args[::-1]:
            sources = self._sources(codes) if is_view(codes) else []
            if len(sources) == 1 and sources[0].dtype != "bool" and dtypes.size_of(sources[0].dtype) == 1:
                return all(estimate(each.size) < estimate(sources[0].size) for each in self._sources(scale))
        return False

    def _sources(self, value: Expr) -> list[Buffer]:
        """The buffers that `value` reads, behind any views."""
        seen: set[Buffer] = set()
        found, pending = [], [value]
        while pending:
            for buffer in {load.value for load in loads_in([pending.pop()])} - seen:
                seen.add(buffer)
                stage = self.stage_of.get(buffer)
                if stage and stage.reduction is None and is_view(stage.values[0]):
                    pending.append(stage.values[0])
                else:
                    found.append(buffer)
        return found


def is_view(value: Expr) -> bool:
    """Whether a value only moves, gathers, pads or widens data, so that storing it would gain nothing."""

    def is_data(expr: Expr) -> bool:
        """A test of indices, such as of a gather's bounds, is not."""
        return expr.has_load and (expr.dtype != "bool" or None in map(margin, conjuncts(expr)))

    for expr in filter(is_data, postorder([value], lambda expr: expr.op != "load" and is_data(expr))):
        widens = expr.op == "cast" and dtypes.size_of(expr.dtype) >= dtypes.size_of(expr.args[0].dtype)
        if expr.op not in ("load", "if") and not widens:
            return False
    return True


def is_too_large_to_inline(value: Expr) -> bool:
    nodes = postorder([value])
    return len(nodes) > _MOST_INLINED_NODES or sum(node.op == "load" for node in nodes) > _MOST_INLINED_LOADS


def partition(stages: Sequence[Stage], outputs: Sequence[Buffer], claims: Iterable[Sequence[Stage]]) -> list[Group]:
    partitioner = _Partitioner(stages, outputs)
    claim_of = {stage: claim for claim in claims for stage in claim}
    missing, claimed = ({buffer for stage in some for buffer in gives(stage)} for some in (stages, claim_of))
    waiting: dict[Sequence[Stage], set[Buffer]] = {}  # what reads a claimed stage waits for the whole claim
    for unit in [claim_of.get(each, (each,)) for each in stages if claim_of.get(each, (each,))[-1] is each]:
        needed = {buffer for each in unit for buffer in needs(each) if buffer in each.reads or buffer not in claimed}
        waiting[unit] = needed.difference(*map(gives, unit))
        while ready := next((each for each in waiting if missing.isdisjoint(waiting[each])), None):
            del waiting[ready]
            home = partitioner.open(is_claimed=True) if ready[0] in claim_of else None
            for stage in ready:
                partitioner.add(stage, home)
                missing.difference_update(gives(stage))
    if waiting:
        raise Error(f"a fusion leaves out a stage between its own, so '{next(iter(waiting))[0].name}' cannot run")
    return partitioner.groups()
