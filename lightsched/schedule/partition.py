"""Sorts a function's stages into groups, in the order in which they can run.

Each reduction opens a group, or joins one over the same rows. A stage with no reduction joins the
latest group that it depends on, as part of its epilogue. One that depends on no group's own work
floats: every reader computes it again. So does a view, wherever another group reads it.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.analysis.group import Definition, Group, define, inline
from lightsched.analysis.rows import shares_rows
from lightsched.ir import dtypes
from lightsched.ir.expr import Buffer, Expr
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
    reductions: list[Stage] = attrs.Factory(list)
    terms: list[Expr] = attrs.Factory(list)  # what the reductions fold, inlined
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
        self.floating: dict[Buffer, Definition] = {}
        self.sealed: set[Buffer] = set()  # too large to inline: always read from memory

    def add(self, stage: Stage) -> None:
        level = max((self.level.get(buffer, -1) for buffer in stage.reads), default=-1)
        home = self._home_for_reduction(stage, level) if stage.reduction else self._home_for_map(stage, level)
        for buffer in stage.outputs:
            self.level[buffer] = level if home is None else home.position
            if home is not None:
                self.home_of[buffer] = home
                if buffer in self.outputs:
                    home.outputs.append(buffer)

    def _open(self) -> _Home:
        self.homes.append(_Home(len(self.homes)))
        return self.homes[-1]

    def _visible(self, stage: Stage, home: _Home | None) -> dict[Buffer, Definition]:
        """The definitions that `stage` would inline as a member of `home`."""
        members = home.definitions if home else {}
        return {buffer: found for buffer in stage.reads if (found := members.get(buffer) or self.floating.get(buffer))}

    def _can_join(self, stage: Stage, home: _Home) -> bool:
        """A group cannot read from memory what it has yet to store."""
        if not self.sealed:
            return True
        visible = self._visible(stage, home)
        read = {*stage.reads, *(load.value for load in loads_in(value for _, value in visible.values()))}
        return not any(self.home_of[buffer] is home for buffer in read & self.sealed)

    def _home_for_reduction(self, stage: Stage, level: int) -> _Home:
        for home in dict.fromkeys(self.homes[level : level + 1] + self.homes[-1:]):
            if home.reductions and self._can_join(stage, home):
                visible = self._visible(stage, home)
                expressions = [inline(expr, visible) for expr in stage.expressions]
                is_small = len(postorder([*home.terms, *expressions])) <= 2 * _MOST_INLINED_NODES
                if is_small and shares_rows(home.reductions, home.terms, stage, expressions):
                    break
        else:
            home = self._open()
            visible = self._visible(stage, None)
            expressions = [inline(expr, visible) for expr in stage.expressions]
        home.reductions.append(stage)
        home.terms += expressions[: len(stage.values)]
        return home

    def _home_for_map(self, stage: Stage, level: int) -> _Home | None:
        buffer = stage.outputs[0]
        home = self.homes[level] if level >= 0 else None
        if home and not (any(self.home_of.get(read) is home for read in stage.reads) and self._can_join(stage, home)):
            home = None
        definition = define(stage, self._visible(stage, home))
        nodes = postorder([definition[1]])
        is_large = len(nodes) > _MOST_INLINED_NODES or sum(node.op == "load" for node in nodes) > _MOST_INLINED_LOADS
        if home is None and not is_large and buffer not in self.outputs:
            self.floating[buffer] = definition
            return None
        if home is None:
            last = self.homes[-1] if self.homes else None
            has_room = last and not last.reductions and len(last.outputs) < _MOST_OUTPUTS
            home = last if last and has_room and level < last.position and not is_large else self._open()
        if is_large or len(home.outputs) >= _MOST_OUTPUTS:
            self.sealed.add(buffer)
        else:
            home.definitions[buffer] = definition
        return home

    def groups(self) -> list[Group]:
        # Last first: a group knows its outputs once all its readers have been seen.
        groups = [self._close(home) for home in reversed(self.homes)]
        return [group for group in reversed(groups) if group.outputs]

    def _close(self, home: _Home) -> Group:
        members: set[Stage] = set()
        pending = list(home.outputs)
        while pending:
            buffer = pending.pop()
            stage, owner = self.stage_of.get(buffer), self.home_of.get(buffer)
            if stage is None or stage in members:
                continue
            if owner is None or owner is home or self._is_read_through(stage):
                members.add(stage)
                pending += stage.reads
            elif buffer not in owner.outputs:
                owner.outputs.append(buffer)
        outputs = sorted(home.outputs, key=lambda buffer: self.order[self.stage_of[buffer]])
        return Group(tuple(sorted(members, key=self.order.__getitem__)), tuple(outputs))

    def _is_read_through(self, stage: Stage) -> bool:
        buffer = stage.outputs[0]
        stored_anyway = buffer in self.outputs or buffer in self.sealed
        return stage.reduction is None and not stored_anyway and _is_view(stage.values[0])


def _is_view(value: Expr) -> bool:
    """Whether a value only moves, pads or widens data, so that storing it would gain nothing."""
    for expr in postorder([value], lambda expr: expr.op != "load" and expr.has_load):
        widens = expr.op == "cast" and dtypes.size_of(expr.dtype) >= dtypes.size_of(expr.args[0].dtype)
        if expr.has_load and expr.op not in ("load", "if") and not widens:
            return False
    return True


def partition(stages: Sequence[Stage], outputs: Sequence[Buffer]) -> list[Group]:
    partitioner = _Partitioner(stages, outputs)
    for stage in stages:
        partitioner.add(stage)
    return partitioner.groups()
