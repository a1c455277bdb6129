"""Lets small launches share one: side by side if they are independent, and in turn in one block if they are tiny.

Each launch joins the earliest that it may follow or run beside, if the cost model then finds the whole faster. No
launch's arithmetic changes, so neither does any bit of a result.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from lightsched.ir.expr import FALSE, ZERO, Buffer
from lightsched.ir.function import Function
from lightsched.kernels.codegen.sharing import can_be_guest, can_read_fresh, emit_shared
from lightsched.plan import Launch
from lightsched.schedule.naming import KernelTable
from lightsched.schedule.scheduled import ScheduledLaunch
from lightsched.schedule.sharing_cost import Sharing, Work, best_sharing
from lightsched.target import Target

_MOST_GUESTS = 24  # of one kernel, which must compile quickly
_MOST_ARGUMENTS = 400  # that fit the 4 KB which any driver passes
_HOSTS_TRIED = 6  # for each launch, so that planning stays linear and the layers of a model stay alike


@attrs.frozen
class Shared:
    """The launches that one stands for. Branches run side by side, and the launches of one branch in turn."""

    branches: tuple[tuple[Launch, ...], ...]

    def notes(self) -> list[str]:
        words = (", then ".join(each.label for each in branch) for branch in self.branches)
        wheres = (" in one block" * (len(branch) > 1) for branch in self.branches)
        return [f"shared by {'; '.join(word + where for word, where in zip(words, wheres, strict=True))}"]


@attrs.frozen(eq=False)
class _Item:
    position: int
    scheduled: ScheduledLaunch
    work: Work
    uses: frozenset[Buffer]  # the output of a parameter that is updated counts as its input
    writes: frozenset[Buffer]

    def clashes_with(self, other: _Item) -> bool:
        return not (self.writes.isdisjoint(other.uses) and other.writes.isdisjoint(self.uses))


@attrs.define
class _Host:
    """One launch of the result."""

    branches: list[list[_Item]]
    sharing: Sharing | None = None
    early_bytes: int = 0  # that are written here, and so held in the workspace, long before they are needed

    @property
    def items(self) -> list[_Item]:
        return sorted((item for branch in self.branches for item in branch), key=lambda item: item.position)


def share_launches(
    launches: Sequence[ScheduledLaunch], function: Function, target: Target, kernels: KernelTable
) -> tuple[ScheduledLaunch, ...]:
    if not target.shares_launches or len(launches) < 2:
        return tuple(launches)
    twins = {p.output: p.input for p in function.parameters if p.input and p.output}
    hosts: list[_Host] = []
    open_places: list[int] = []
    last_closed = -1  # the last product, or other launch that takes no guests
    last_use: dict[Buffer, int] = {}
    last_write: dict[Buffer, int] = {}
    for position, each in enumerate(launches):
        launch = each.launch
        uses, writes = (frozenset(twins.get(b, b) for b in buffers) for buffers in (launch.buffers, launch.writes))
        item, is_guest = _Item(position, each, Work(launch, target), uses, writes), _is_guest(each)
        earliest = max([-1, *(last_write.get(b, -1) for b in uses), *(last_use.get(b, -1) for b in writes)])
        tried = (p for p in open_places[-_HOSTS_TRIED:] if is_guest and p >= earliest)
        place = next((p for p in tried if _join(hosts[p], item, p < last_closed, twins, target)), len(hosts))
        if place == len(hosts):
            hosts.append(_Host([[item]]))
            open_places += [place] * is_guest
            last_closed = last_closed if is_guest or each.unless_in_place else place
        last_use |= {buffer: max(last_use.get(buffer, -1), place) for buffer in uses}
        last_write |= dict.fromkeys(writes, place)
    return tuple(_finished(host, function, kernels) for host in hosts)


def _is_guest(each: ScheduledLaunch) -> bool:
    launch = each.launch
    runs = each.unless_in_place is None and launch.blocks is not ZERO and launch.when is not FALSE
    return runs and launch.operations is None and can_be_guest(launch)


def _join(host: _Host, item: _Item, is_early: bool, twins: Mapping[Buffer, Buffer], target: Target) -> bool:
    """Add the item to the host, after all that it clashes with, if that is allowed and faster."""
    items, launch = host.items, item.work.launch
    arguments = sum(len(each.work.launch.arguments) + 2 for each in [*items, item])
    if launch.when is not items[0].work.launch.when or len(items) == _MOST_GUESTS or arguments > _MOST_ARGUMENTS:
        return False
    early_bytes = host.early_bytes + (item.work.moved[1] if is_early else 0)
    if is_early and (not item.work.is_fixed or 2 * early_bytes > target.l2_bytes):
        return False
    beside = [branch for branch in host.branches if not any(map(item.clashes_with, branch))]
    chain = [*(each for branch in host.branches if branch not in beside for each in branch), item]
    if len(chain) > 1 and not _can_chain(chain, twins):
        return False
    branches = [*beside, chain]
    sharing = best_sharing([[each.work for each in branch] for branch in branches], target)
    floor = target.costs.launch_seconds
    before = host.sharing.own_seconds if host.sharing else floor + items[0].work.seconds
    if not sharing.own_seconds < before + floor + item.work.seconds:
        return False
    host.branches, host.sharing, host.early_bytes = branches, sharing, early_bytes
    return True


def _can_chain(chain: Sequence[_Item], twins: Mapping[Buffer, Buffer]) -> bool:
    """A parameter's input and output may be one memory, which the compiler cannot know of two pointers."""
    buffers = {buffer for each in chain for buffer in each.work.launch.buffers}
    if any(twins.get(buffer) in buffers for buffer in buffers):
        return False
    return all(each.work.is_fixed and can_read_fresh(each.work.launch) for each in chain)


def _finished(host: _Host, function: Function, kernels: KernelTable) -> ScheduledLaunch:
    items, sharing = host.items, host.sharing
    if sharing is None:
        return items[0].scheduled
    is_promised = any(item.work.footprint.is_promised for item in items)
    launch = emit_shared(sharing.branches, sharing.threads, sharing.resident if is_promised else 0)
    branches = tuple(tuple(work.launch for work in branch) for branch in sharing.works)
    guests = [each for branch in branches for each in branch]
    launch = attrs.evolve(
        launch.described("shared", Shared(branches), *(choice for each in guests for choice in each.choices)),
        notes=tuple(dict.fromkeys(note for each in guests for note in each.notes)),
        model=sharing,
    )
    stages = tuple(dict.fromkeys(stage for item in items for stage in item.scheduled.stages))
    longest = max(items, key=lambda item: item.work.seconds).scheduled
    kernel, planned = kernels.kernel_for(launch, function, stages), tuple(item.scheduled for item in items)
    declined = tuple(dict.fromkeys(decline for each in planned for decline in each.declined))
    return ScheduledLaunch(kernel, launch, longest.rule, stages, declined, guests=planned)
