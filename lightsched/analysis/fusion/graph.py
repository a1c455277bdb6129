"""A function's groups and what passes between them: what a rule reads to propose a fusion."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property

from lightsched.analysis.fusion.partition import partition
from lightsched.analysis.group import Group
from lightsched.analysis.ordering import gives, needs
from lightsched.ir.expr import Buffer
from lightsched.ir.function import Stage


class GroupGraph:
    """`whole` is partitioned only when its groups are asked for. Each fusion shows as soon as it is proposed."""

    def __init__(self, whole: Group, kept_together: Collection[Sequence[Stage]]) -> None:
        self.whole, self._kept_together = whole, kept_together
        self._order = {stage: number for number, stage in enumerate(whole.stages)}
        self.outputs = frozenset(whole.outputs)
        self.claimed = frozenset(stage for claim in kept_together for stage in claim)  # no later claim can have these
        self.position: dict[Group, int] = {}
        self.inputs: dict[Group, set[Buffer]] = {}  # what must be in memory
        self.writer: dict[Buffer, Group] = {}
        self.readers: dict[Buffer, set[Group]] = {}

    @cached_property
    def partitioned(self) -> list[Group]:
        groups = partition(self.whole.stages, self.whole.outputs, self._kept_together)
        for position, group in enumerate(groups):
            self._add(group, position, _inputs(group))
        return groups

    def groups(self) -> list[Group]:
        """In the order in which they run."""
        return sorted(self.position, key=self.position.__getitem__) if self.partitioned else []

    def merged(self, parts: Sequence[Group], repeated: Sequence[Stage] = ()) -> Group:
        """The work of `parts` and the `repeated` stages of other groups, storing only what is read elsewhere."""
        stages = dict.fromkeys([*repeated, *(stage for part in parts for stage in part.stages)])
        outputs = (output for part in parts for output in part.outputs)
        wanted = (each for each in outputs if each in self.outputs or self.readers.get(each, set()) - {*parts})
        return Group(tuple(sorted(stages, key=self._order.__getitem__)), tuple(wanted))

    def replace(self, parts: Sequence[Group], fused: Group) -> bool:
        """Puts `fused` in the first place of `parts` that is after its writers and before its readers, if any is."""
        given = {buffer for part in parts for buffer in _outputs(part)}
        inputs = _inputs(fused).union(*(self.inputs[part] for part in parts)) - given
        earlier = [self.position[self.writer[each]] for each in inputs if each in self.writer]
        later = [self.position[group] for each in given for group in self.readers.get(each, set()) - {*parts}]
        for place in sorted(self.position[part] for part in parts):
            if max(earlier, default=-1) < place < min(later, default=place + 1):
                for part in parts:
                    del self.position[part]
                    for buffer in self.inputs.pop(part):
                        self.readers[buffer].remove(part)
                self._add(fused, place, inputs)
                return True
        return False

    def _add(self, group: Group, position: int, inputs: set[Buffer]) -> None:
        self.position[group], self.inputs[group], number = position, inputs, 0
        self.writer |= dict.fromkeys(_outputs(group), group)
        for buffer in inputs:
            self.readers.setdefault(buffer, set()).add(group)
        for stage in group.stages:  # one that a rule made follows the one before it
            number = self._order.setdefault(stage, number)


def _inputs(group: Group) -> set[Buffer]:
    """A patch waits even for what its own group computes again."""
    own = {buffer for stage in group.stages for buffer in stage.outputs}
    read = {buffer for stage in group.stages for buffer in stage.reads} - own
    return read.union(*(set(needs(patch)) - set(patch.reads) for patch in group.patches))


def _outputs(group: Group) -> list[Buffer]:
    return [*group.outputs, *(buffer for patch in group.patches for buffer in gives(patch))]
