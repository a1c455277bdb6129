"""Gives the versions of a patched buffer one memory, wherever the order of the launches lets no reader tell.

Elsewhere the old version is copied first, so the result never rests on how the stages were grouped.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import attrs

from lightsched.analysis.group import Group
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.normalise import box_axes
from lightsched.ir.expr import Buffer, load
from lightsched.ir.function import Function, Stage
from lightsched.ir.traverse import loads_in
from lightsched.schedule.scheduled import ScheduledLaunch

Planner = Callable[[Group], list[ScheduledLaunch]]
Place = tuple[float, ...]
_END: Place = (math.inf,)


class _Launches:
    """Launches in order, and those that use each buffer. A place is a key that leaves room before it for more."""

    def __init__(self, launches: Iterable[ScheduledLaunch]) -> None:
        self.at: dict[Place, ScheduledLaunch] = {}
        self._uses: dict[Buffer, list[Place]] = defaultdict(list)
        self.insert(_END, launches)

    def insert(self, before: Place, launches: Iterable[ScheduledLaunch]) -> None:
        for each in launches:
            self.at[place := (*before[:-1], len(self.at), math.inf)] = each
            for buffer in {*each.launch.buffers, *each.launch.writes}:
                self._uses[buffer].append(place)

    def using(self, *buffers: Buffer) -> list[Place]:
        return sorted({place for buffer in buffers for place in self._uses[buffer]})

    def in_order(self) -> list[ScheduledLaunch]:
        return [self.at[place] for place in sorted(self.at)]


def share_versions(
    function: Function, groups: Sequence[Group], planned: Sequence[ScheduledLaunch], plan: Planner, rule: str
) -> tuple[list[ScheduledLaunch], tuple[str, ...]]:
    """The launches, and the parameters for which they are right even if input and output are one memory."""
    successors: dict[Buffer, Buffer] = {}  # of versions whose memory a later one takes over
    homes = {patch: group for group in groups for patch in group.patches}  # other sizes may have it in another group
    patches = [(patch, patch.destination) for patch in homes if patch.destination]
    versions, outputs = _Launches(_with_patches_stored(planned, homes, plan)), set(function.outputs)
    branches = Counter(destination.before for _, destination in patches)
    # Last first, so that even a patch that has no launch comes before whatever needs its version.
    for patch, destination in reversed(patches):
        if (before := destination.before) is None:
            continue
        after = destination.after
        first = next((p for p in versions.using(after) if after in versions.at[p].launch.buffers), _END)
        uses = [(place, versions.at[place].launch) for place in versions.using(before)]
        is_temporary = before not in outputs and any(place < first and before in e.writes for place, e in uses)
        is_read_later = any(place >= first and before in each.buffers for place, each in uses)
        is_patched = first != _END and after in versions.at[first].launch.writes
        if is_temporary and is_patched and not is_read_later and branches[before] == 1:
            successors[before] = successors.get(after, after)
        else:
            versions.insert(first, [attrs.evolve(each, copies=before) for each in plan(_copy(patch, before, after))])
    launches = [_in_last_version(each, successors) for each in versions.in_order()]

    final, writers = _Launches(launches), {output: group for group in reversed(groups) for output in group.outputs}
    in_place = [
        p
        for p in function.parameters
        if (old := p.input) and (new := p.output)
        if _allows_one_memory(old, new, [final.at[place] for place in final.using(old, new)], writers.get(new), rule)
    ]
    skipped = {(p.input, p.output): p.name for p in in_place}
    for position, each in enumerate(launches):
        if each.copies and (name := skipped.get((each.copies, each.launch.writes[0]))):
            launches[position] = attrs.evolve(each, unless_in_place=name)
    return launches, tuple(parameter.name for parameter in in_place)


def without_repeats(launches: Sequence[ScheduledLaunch]) -> list[ScheduledLaunch]:
    """What several plans derive alike, as each layer does the summary of one mask, is derived once."""
    first: dict[Hashable, ScheduledLaunch] = {}
    earlier: dict[Buffer, Buffer] = {}
    kept = []
    for each in launches:
        launch = each.launch
        if launch.derives is None or first.setdefault(key := (launch.derives, launch.code, launch.when), each) is each:
            kept.append(_in_last_version(each, earlier))
        else:
            pairs = zip(launch.writes, first[key].launch.writes, strict=True)
            earlier |= {own: other for own, other in pairs if own != other}
    return kept


def _copy(patch: Stage, source: Buffer, target: Buffer) -> Group:
    axes = box_axes(source.shape)
    stage = Stage(f"{patch.name}_copy", (target,), axes, (simplify(load(source, axes)),), None, patch.location)
    return Group((stage,), (target,))


def _with_patches_stored(
    launches: Sequence[ScheduledLaunch], homes: Mapping[Stage, Group], plan: Planner
) -> list[ScheduledLaunch]:
    """A rule that knows nothing of patches stores one as it would any stage. One more launch puts it in its place."""
    last_writers = {buffer: position for position, each in enumerate(launches) for buffer in each.launch.writes}
    runs = [[each] for each in launches]
    for patch, group in homes.items():
        if (values := patch.outputs[0]) in last_writers:
            moved = attrs.evolve(values, name=f"{values.name} (in place)")
            moving = attrs.evolve(patch, outputs=(moved,), values=(simplify(load(values, patch.axes)),))
            others = [stage for stage in group.stages if stage is not patch]
            runs[last_writers[values]][1:1] = plan(Group.computing([moved], [*others, moving]))
    return [each for run in runs for each in run]


def _in_last_version(scheduled: ScheduledLaunch, successors: Mapping[Buffer, Buffer]) -> ScheduledLaunch:
    if not successors:
        return scheduled

    def last(buffer: Buffer) -> Buffer:
        while buffer in successors:
            buffer = successors[buffer]
        return buffer

    return attrs.evolve(scheduled, launch=scheduled.launch.on_buffers(last))


def _allows_one_memory(
    source: Buffer, target: Buffer, launches: Sequence[ScheduledLaunch], group: Group | None, rule: str
) -> bool:
    """Whether `source` is read only before `target` changes, or by the very thread that overwrites the element."""
    others = [each for each in launches if each.copies != source or target not in each.launch.writes]
    first = next((i for i, each in enumerate(others) if target in each.launch.writes), len(others))
    late = [each for each in others[first:] if source in each.launch.buffers]
    if late != others[first : first + 1] or not late:
        return not late
    if (source, target) in late[0].launch.overwrites:
        return True
    if group is None or group.reductions or late[0].rule != rule:  # only of `plan`'s rule are the threads known
        return False
    own = simplify(load(source, group.definitions[target][0]))
    places = [e for s in group.patches if s.destination for e in (*s.destination.indices, s.destination.where)]
    values = [*map(group.inline, places), *(group.definitions[each][1] for each in group.outputs if each != target)]
    reads = (read for read in loads_in([group.definitions[target][1]]) if read is not own)
    return all(read.value != source for read in (*reads, *loads_in(values)))
