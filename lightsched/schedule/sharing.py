"""Lets small launches share one: side by side if they are independent, and in turn if they are tiny or go row by row.

Each launch joins the earliest that it may follow or run beside, if the cost model then finds the whole faster. A tiny
launch before a matrix-vector product, as a token's norm, may instead be repeated by each of that product's blocks.
Tiled products run beside each other only, and only if their blocks are alike.
No launch's arithmetic changes, so neither does any bit of a result.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import attrs

from lightsched.ir.expr import FALSE, ZERO, Buffer
from lightsched.ir.function import Function
from lightsched.kernels.codegen.sharing import blocks_of, can_be_guest, can_read_fresh, emit_shared, emit_with_prologue
from lightsched.plan import Launch, SymbolicTensorMap
from lightsched.schedule.naming import KernelTable
from lightsched.schedule.scheduled import ScheduledLaunch
from lightsched.schedule.sharing_cost import Repeating, Sharing, Work, best_repeating, best_sharing
from lightsched.target import Target

_MOST_GUESTS = 24  # of one kernel, which must compile quickly
_MOST_ARGUMENTS = 400  # that fit the 4 KB which any driver passes
_MAP_ARGUMENTS = 23  # whose room a tensor map may take besides its own, with its padding
_HOSTS_TRIED = 6  # for each launch, so that planning stays linear and the layers of a model stay alike


@attrs.frozen
class Shared:
    """The launches that one stands for. Branches run side by side, and the launches of one branch in turn."""

    branches: tuple[tuple[Launch, ...], ...]
    stripes: tuple[int, ...]  # of each branch: the blocks among which its chain is divided, or 0 if it is no chain
    has_prologue: bool = False  # instead, every block repeats the first branch before its share of the second

    def notes(self) -> list[str]:
        words = (", then ".join(each.label for each in branch) for branch in self.branches)
        if self.has_prologue:
            return [f"every block repeats {next(words)} in shared memory, before its share of {next(words)}"]
        wheres = ({0: "", 1: " in one block"}.get(count, f" in each of {count} blocks") for count in self.stripes)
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
    placer = _Placer(launches, function, target)
    # A parameter's copy waits for nothing, and in the midst of a chain it would part it.
    for position, each in enumerate(sorted(launches, key=lambda each: each.unless_in_place is None)):
        placer.add(position, each)
    return tuple(placer.finished(host, kernels) for host in placer.hosts if host.branches)


class _Placer:
    def __init__(self, launches: Sequence[ScheduledLaunch], function: Function, target: Target) -> None:
        self.hosts: list[_Host] = []
        self._function, self._target = function, target
        self._twins = {p.output: p.input for p in function.parameters if p.input and p.output}
        self._users = Counter(buffer for each in launches for buffer in each.launch.buffers)
        self._writers = Counter(buffer for each in launches for buffer in each.launch.writes)
        self._open: list[int] = []  # the places of hosts that take guests
        self._tiled: list[int] = []  # of those that take only tiled products
        self._last_closed = -1  # and of the last that takes no small guests, as a product
        self._last_use: dict[Buffer, int] = {}
        self._last_write: dict[Buffer, int] = {}

    def add(self, position: int, each: ScheduledLaunch) -> None:
        launch, hosts = each.launch, self.hosts
        uses, writes = (frozenset(self._twins.get(b, b) for b in some) for some in (launch.buffers, launch.writes))
        item = _Item(position, each, Work(launch, self._target), uses, writes)
        runs = each.unless_in_place is None and launch.blocks is not ZERO and launch.when is not FALSE
        is_portable = runs and can_be_guest(launch)
        takes_block = is_portable and item.work.footprint.takes_block
        is_tiled, is_portable = takes_block and item.work.is_fixed, is_portable and not takes_block
        is_guest = is_portable and launch.operations is None
        earliest = max([-1, *(self._last_write.get(b, -1) for b in uses), *(self._last_use.get(b, -1) for b in writes)])
        tried = [place for place in self._open[-_HOSTS_TRIED:] if is_guest and place >= earliest]
        if is_tiled or (is_portable and not is_guest and item.work.is_fixed):  # a product only runs beside others
            tried = [place for place in (self._tiled if is_tiled else self._open)[-_HOSTS_TRIED:] if place > earliest]
        place = next((place for place in tried if self._join(place, item)), len(hosts))
        moved = [item]
        if place == len(hosts):
            hosts.append((self._with_prologue(item) if is_portable and not is_guest else None) or _Host([[item]]))
            self._open += [place] * is_guest
            self._tiled += [place] * is_tiled
            self._last_closed = self._last_closed if is_guest or each.unless_in_place else place
            moved = hosts[-1].items
        for one in moved:
            self._last_use |= {buffer: max(self._last_use.get(buffer, -1), place) for buffer in one.uses}
            self._last_write |= dict.fromkeys(one.writes, place)

    def _join(self, place: int, item: _Item) -> bool:
        """Add the item to a host, after all that it clashes with, if that is allowed and faster."""
        host, is_early = self.hosts[place], place < self._last_closed
        if not _has_room(host, item):
            return False
        early_bytes = host.early_bytes + (item.work.moved[1] if is_early else 0)
        if is_early and (not item.work.is_fixed or 2 * early_bytes > self._target.l2_bytes):
            return False
        beside = [branch for branch in host.branches if not any(map(item.clashes_with, branch))]
        chain = [*(each for branch in host.branches if branch not in beside for each in branch), item]
        if len(chain) > 1 and not self._can_chain(chain):
            return False
        branches = [*beside, chain]
        sharing = best_sharing([[each.work for each in branch] for branch in branches], self._target)
        if not self._is_faster(sharing, host, item):
            return False
        host.branches, host.sharing, host.early_bytes = branches, sharing, early_bytes
        return True

    def _with_prologue(self, main: _Item) -> _Host | None:
        """Take the last open host's work away from it, if every block of this launch may as well repeat that."""
        if not self._open or len(self.hosts) - self._open[-1] > _HOSTS_TRIED or not main.work.footprint.is_promised:
            return None
        host, passed = self.hosts[self._open[-1]], self.hosts[self._open[-1] + 1 :]
        prologue = host.items
        if not _has_room(host, main) or not any(map(main.clashes_with, prologue)):
            return None
        if any(each.clashes_with(other) for each in prologue for later in passed for other in later.items):
            return None
        # A block's own copy must be all of a buffer, and no block may change what another has yet to read.
        held = [buffer for each in prologue for buffer in each.work.launch.writes]
        if any(self._writers[buffer] > 1 or buffer in self._twins for buffer in held):
            return None
        if any(each.uses & main.writes for each in prologue) or not self._can_chain([*prologue, main], may_alias=True):
            return None
        sharing = best_repeating([each.work for each in prologue], main.work, self._target)
        if not self._is_faster(sharing, host, main):
            return None
        host.branches = []
        self._open.pop()
        return _Host([prologue, [main]], sharing)

    def _is_faster(self, sharing: Sharing, host: _Host, item: _Item) -> bool:
        floor = self._target.costs.launch_seconds
        before = host.sharing.own_seconds if host.sharing else floor + host.items[0].work.seconds
        return sharing.own_seconds < before + floor + item.work.seconds

    def _can_chain(self, chain: Sequence[_Item], may_alias: bool = False) -> bool:
        """A parameter's input and output may be one memory, which the compiler cannot know of two pointers."""
        users = Counter(buffer for each in chain for buffer in each.uses)
        buffers = {buffer for each in chain for buffer in each.work.launch.buffers}
        if not may_alias and any(self._twins.get(b) in buffers and users[self._twins[b]] > 1 for b in buffers):
            return False
        written = {buffer for each in chain for buffer in each.work.launch.writes}
        return all(each.work.is_fixed and can_read_fresh(each.work.launch, written) for each in chain)

    def finished(self, host: _Host, kernels: KernelTable) -> ScheduledLaunch:
        items, sharing = host.items, host.sharing
        if sharing is None:
            return items[0].scheduled
        resident = sharing.resident if any(item.work.footprint.is_promised for item in items) else 0
        if isinstance(sharing, Repeating):
            inside = Counter(buffer for item in items for buffer in item.work.launch.buffers)
            published = {b for b in inside if inside[b] < self._users[b] or b in self._function.outputs}
            prologue, (main,) = sharing.branches
            launch = emit_with_prologue(prologue, main, published, sharing.threads, resident, sharing.blocks)
        else:
            launch = emit_shared(sharing.branches, sharing.threads, resident)
        branches = tuple(tuple(work.launch for work in branch) for branch in sharing.works)
        guests = [each for branch in branches for each in branch]
        stripes = tuple(blocks_of(branch).value if len(branch) > 1 else 0 for branch in sharing.branches)
        shared = Shared(branches, stripes, isinstance(sharing, Repeating))
        launch = attrs.evolve(
            launch.described("shared", shared, *(choice for each in guests for choice in each.choices)),
            notes=tuple(dict.fromkeys(note for each in guests for note in each.notes)),
            model=sharing,
        )
        planned = tuple(item.scheduled for item in items)
        stages = tuple(dict.fromkeys(stage for each in planned for stage in each.stages))
        declined = tuple(dict.fromkeys(decline for each in planned for decline in each.declined))
        rule = max(items, key=lambda item: (item.work.launch.operations is not None, item.work.seconds)).scheduled.rule
        kernel = kernels.kernel_for(launch, self._function, stages)
        return ScheduledLaunch(kernel, launch, rule, stages, declined, guests=planned)


def _has_room(host: _Host, item: _Item) -> bool:
    launches = [each.work.launch for each in (*host.items, item)]
    if item.work.footprint.takes_block and len({(each.threads, each.cluster, each.math) for each in launches}) > 1:
        return False
    arguments = sum(len(each.arguments) + 2 for each in launches)
    arguments += _MAP_ARGUMENTS * sum(isinstance(a, SymbolicTensorMap) for each in launches for a in each.arguments)
    return launches[0].when is launches[-1].when and len(launches) <= _MOST_GUESTS and arguments <= _MOST_ARGUMENTS
