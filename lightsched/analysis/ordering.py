"""Changing the order of stages, within what their dependencies allow."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from lightsched.ir.expr import Buffer
from lightsched.ir.function import Stage


def needs(stage: Stage) -> tuple[Buffer, ...]:
    return stage.reads + (stage.destination.waits_for if stage.destination else ())


def gives(stage: Stage) -> tuple[Buffer, ...]:
    return stage.outputs + ((stage.destination.after,) if stage.destination else ())


def descendants(stages: Sequence[Stage], source: Stage) -> set[Stage]:
    """`source`, and every stage that must follow it."""
    found, reached = {source}, set(gives(source))
    for stage in stages[stages.index(source) + 1 :]:
        if not reached.isdisjoint(needs(stage)):
            found.add(stage)
            reached.update(gives(stage))
    return found


def ancestors(stages: Sequence[Stage], wanted: Iterable[Buffer]) -> list[Stage]:
    """The stages that must run for `wanted`, in order."""
    found, needed = [], set(wanted)
    for stage in reversed(stages):
        if not needed.isdisjoint(gives(stage)):
            found.append(stage)
            needed.update(needs(stage))
    return found[::-1]


def moved_before(stages: Sequence[Stage], wanted: Iterable[Buffer], anchor: Stage) -> list[Stage]:
    """The stages, with whatever `wanted` need ahead of `anchor`, unless it must follow it."""
    position = stages.index(anchor)
    later = stages[position:]
    early = ancestors(later, wanted)
    moved = set(early) - descendants(later, anchor) if early else set()
    return [*stages[:position], *(s for s in later if s in moved), *(s for s in later if s not in moved)]


class Order:
    """Stages whose order changes many times. Each question or move costs only the stretch that it concerns."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = list(stages)
        self._places: dict[Buffer, int] = {}
        self._number(0, len(stages))

    def place(self, stage: Stage) -> int:
        return self._places[stage.outputs[0]]

    def replace(self, stage: Stage) -> None:
        """Put it in the place of the one with the same outputs."""
        self.stages[self.place(stage)] = stage

    def ancestors(self, wanted: Iterable[Buffer], among: Callable[[Stage], bool]) -> list[Stage]:
        """The stages that must run for `wanted`, in order, if only those `among` them count."""
        found, pending = set(), list(wanted)
        while pending:
            place = self._places.get(pending.pop())
            if place is not None and place not in found and among(self.stages[place]):
                found.add(place)
                pending += needs(self.stages[place])
        return [self.stages[place] for place in sorted(found)]

    def descendants(self, source: Stage) -> Callable[[Stage], bool]:
        """Whether a stage is `source` or must follow it. It holds until the next move."""
        reached, end = set(gives(source)), self.place(source) + 1

        def follows(stage: Stage) -> bool:
            nonlocal end
            for each in self.stages[end : self.place(stage) + 1]:
                if not reached.isdisjoint(needs(each)):
                    reached.update(gives(each))
                end += 1
            return stage.outputs[0] in reached

        return follows

    def move_before(self, wanted: Sequence[Buffer], anchor: Stage) -> None:
        start, end = self.place(anchor), 1 + max((self._places.get(each, -1) for each in wanted), default=-1)
        if start + 1 < end:
            self.stages[start:end] = moved_before(self.stages[start:end], wanted, anchor)
            self._number(start, end)

    def _number(self, start: int, end: int) -> None:
        self._places |= {buffer: place for place in range(start, end) for buffer in gives(self.stages[place])}
