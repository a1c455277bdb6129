"""The state of one cluster of a warp-specialised kernel: its blocks and their warpgroups."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from lightsched.simulator.faults import Fault
from lightsched.simulator.memory.shared_memory import RANK_SHIFT, SharedMemory
from lightsched.simulator.memory.space import SHARED_BASE
from lightsched.simulator.memory.tensor_memory import TensorMemory
from lightsched.simulator.races.barriers import BAD_BARRIER, NAMED_BARRIERS, Mbarrier, Meeting, Wait
from lightsched.simulator.races.clock_order import (
    ASYNCHRONOUS,
    IN_FLIGHT,
    WHOLE_WARP,
    Access,
    Agents,
    Records,
    byte_span,
)
from lightsched.simulator.races.tensor_order import TensorClocks, TensorRecords
from lightsched.simulator.threads import LaunchState, Team, ThreadGroup, coordinates, order_global_memory
from lightsched.simulator.values import WARP, Mask, Value, spread

WARPGROUP = 128
_MBARRIERS_PER_BLOCK = 96
_REGISTER_FILE = 65536


class Cluster:
    def __init__(self, launch: LaunchState, indices: list[int]) -> None:
        warps = launch.padded_threads // WARP
        per_warp = 3 + 6 * launch.kernel.uses_tensor_memory  # three queues, of two entries each
        self.agents = Agents(len(indices) * (per_warp * warps + _MBARRIERS_PER_BLOCK))
        self.events = 0  # counts everything that another thread could notice, to tell deadlock from progress
        self.meeting = self._new_meeting()
        self.blocks = [Block(self, launch, index, rank) for rank, index in enumerate(indices)]

    def multicast(self, ranks: int) -> list[Block]:
        if not 0 < ranks < 1 << len(self.blocks):
            raise Fault("out-of-bounds", f"the multicast mask {ranks:#b} in a cluster of {len(self.blocks)} blocks")
        return [block for block in self.blocks if ranks >> block.rank & 1]

    def _new_meeting(self) -> Meeting:
        return Meeting("the cluster barrier", self.agents.new_clocks(), None)

    def update_meeting(self) -> None:
        self.meeting.update(set().union(*(block.live_warps for block in self.blocks)))
        if self.meeting.is_over:
            self.meeting = self._new_meeting()


class Block:
    def __init__(self, cluster: Cluster, launch: LaunchState, index: int, rank: int) -> None:
        self.cluster, self.rank = cluster, rank
        self.name = f"block {coordinates(index, launch.grid)}"
        self.shared = SharedMemory(1, launch.shared_bytes, rank)
        self.records = Records(self.shared.data.shape[1], cluster.agents)
        self.mbarriers: dict[int, Mbarrier] = {}
        self.meetings: dict[int, Meeting] = {}
        self.live_warps: set[int] = set()
        # By agent, the latest operation on this block's shared memory that must be over before the block exits.
        self.obligations: dict[int, tuple[int, str]] = {}
        self.pair_requests: list[Any] = []  # in a pair's even block: an alloc or dealloc that waits for the other's

        # setmaxnreg shares out what the block got at launch, which is all that its launch bounds allow.
        most = _REGISTER_FILE // (launch.padded_threads * launch.kernel.resident_blocks)
        self.registers_per_thread = min(256, most // 8 * 8)
        self.free_registers = 0

        numbers = launch.start([index])[0]
        self.warpgroups = [
            Warpgroup(self, launch, index, range(first, min(first + WARPGROUP, launch.padded_threads)), numbers)
            for first in range(0, launch.padded_threads, WARPGROUP)
        ]

    @functools.cached_property
    def tensor_memory(self) -> TensorMemory:
        return TensorMemory(TensorRecords(self.cluster.agents, self.name))

    @property
    def pair(self) -> list[Block]:
        """The even and the odd block that `.cta_group::2` joins."""
        if len(self.cluster.blocks) % 2:
            raise Fault("tcgen05", f".cta_group::2 in a cluster of {len(self.cluster.blocks)}, which has no pairs")
        return self.cluster.blocks[self.rank & ~1 :][:2]

    def locate(self, address: int) -> tuple[Block, int]:
        """The block and the byte offset that a shared::cluster address names."""
        rank = address >> RANK_SHIFT
        if rank >= len(self.cluster.blocks):
            raise Fault("out-of-bounds", f"{address:#x} is in no block of the cluster")
        return self.cluster.blocks[rank], address % (1 << RANK_SHIFT) - SHARED_BASE

    def own_offset(self, address: int) -> int:
        """Of a shared::cta address. One in another block is out of range."""
        return address - self.shared.rank_bits - SHARED_BASE

    def check_range(self, offset: int, nbytes: int, alignment: int, what: str) -> None:
        if not self.live_warps:
            raise Fault("early-exit", f"{what} in {self.name}, which has exited")
        if not 0 <= offset <= self.shared.size - nbytes:
            place = f"offset {offset} of shared memory, which has {self.shared.size} bytes"
            raise Fault("out-of-bounds", f"{what} of {nbytes} bytes at {place}")
        if (offset + SHARED_BASE) % alignment:
            raise Fault("misaligned", f"{what} at offset {offset} of shared memory, not a multiple of {alignment}")

    def mbarrier(self, offset: int, clock: np.ndarray) -> Mbarrier:
        self.check_range(offset, 8, 8, "mbarrier")
        barrier = self.mbarriers.get(offset)
        if barrier is None:
            raise Fault("mbarrier", f"no mbarrier is initialised at offset {offset} of {self.name}")
        agent, time = barrier.initialiser
        if clock[agent] < time:
            raise Fault("mbarrier", f"no barrier orders this use of {barrier.name} after its initialisation")
        return barrier

    def check_write(self, access: Access) -> np.ndarray:
        first, end = span = byte_span(access.index, access.size)
        if covered := [offset for offset in self.mbarriers if first - 8 < offset < end]:
            starts, offsets = access.index[:, None] * access.size, np.array(covered)
            hit = ((starts < offsets + 8) & (starts + access.size > offsets)).any(axis=1)
            if hit.any():
                raise access.fault(int(hit.argmax()), "mbarrier", "which holds an mbarrier")
        return self.records.check_write(access, span)

    def update_meeting(self, number: int) -> None:
        self.meetings[number].update(self.live_warps)
        if self.meetings[number].is_over and self.meetings.pop(number).expected_warps is None:
            order_global_memory([warpgroup.team for warpgroup in self.warpgroups])

    def unmet_obligation(self) -> str | None:
        known = np.max([warpgroup.clocks.max(axis=0) for warpgroup in self.warpgroups], axis=0)
        return next((what for agent, (time, what) in self.obligations.items() if known[agent] < time), None)


class Warpgroup:
    """The clocks of up to four warps. It is its team's `order`: instructions report their shared accesses here."""

    def __init__(self, block: Block, launch: LaunchState, index: int, threads: range, numbers: np.ndarray) -> None:
        self.block = block
        agents = block.cluster.agents
        warps = range(threads.start // WARP, threads.stop // WARP)
        self.agents = np.array([agents.add(f"warp {warp} of {block.name}") for warp in warps])
        self.clocks = agents.new_clocks(len(warps))
        self.clocks[np.arange(len(warps)), self.agents] = 1
        self.fenced_clocks = self.clocks * 0  # as of each warp's last fence, which is all a relaxed arrival carries
        block.live_warps.update(self.agents.tolist())
        self.registers_per_thread = block.registers_per_thread
        self.cluster_meetings: dict[int, Meeting] = {}  # by warp, arrived at and not yet waited for

        self.wgmma_agent = agents.add(f"a wgmma of warpgroup {threads.start // WARPGROUP}")
        self.wgmma_commits = 0
        self.wgmma_fenced = False
        self.last_accumulators: tuple[Any, ...] = ()  # register contents known to be one wgmma's whole result

        self.store_agents = [agents.add(f"a bulk store of warp {warp}") for warp in warps]
        self.stores_issued = [0] * len(warps)
        self.stores: list[tuple[int, int, int]] = []  # in flight: lane, its commits so far, the time as an agent
        self.store_commits = np.zeros(len(threads), np.int32)

        self._lanes = np.arange(len(threads))
        self.team = Team(launch, [index], threads, numbers[threads.start : threads.stop], block.shared, self)

    @functools.cached_property
    def tensor_clocks(self) -> TensorClocks:
        agents = self.block.cluster.agents
        names = [agents.names[agent] for agent in self.agents]
        return TensorClocks(agents, self.clocks, names, self.team.launch.demands_tcgen05_fences)

    def lanes(self, mask: Mask) -> np.ndarray:
        return self._lanes if mask is None else spread(mask.reshape(-1), self._lanes.shape).nonzero()[0]

    def warps(self, mask: Mask) -> list[int]:
        return list(range(len(self.agents))) if mask is None else sorted(set((self.lanes(mask) // WARP).tolist()))

    def alike(self, mask: Mask, *values: Value) -> Iterator[tuple[int, Any, list[int]]]:
        """Sorts the active lanes by warp and by operands. Yields the warp, the lanes and the operands' values."""
        lanes = self.lanes(mask)
        if mask is None and not any(value.ndim for value in values):
            uniform = [int(value) for value in values]
            yield from ((warp, part, uniform) for warp, part in enumerate(lanes.reshape(-1, WARP)))
            return
        columns = [lanes // WARP, *(spread(value, self._lanes.shape)[lanes] for value in values if value.ndim)]
        ends = [len(lanes)]
        if len(lanes) > 1:
            changes = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
            ends = [*(changes.nonzero()[0] + 1).tolist(), len(lanes)]
        for start, end in zip([0, *ends], ends, strict=False):
            lane = int(lanes[start])
            yield lane // WARP, lanes[start:end], [int(value.flat[lane % value.size]) for value in values]

    def release(self, warp: int) -> np.ndarray:
        """The warp's clock, to hand to others. What the warp does from now on is not covered by it."""
        clock = self.clocks[warp].copy()
        self.clocks[warp, self.agents[warp]] += 1
        self.block.cluster.events += 1
        return clock

    def note_arrival(self, block: Block, warp: int, clock: np.ndarray) -> None:
        """Another block must not exit before an arrival on its mbarrier, made with the released `clock`."""
        if block is not self.block:
            agent = int(self.agents[warp])
            block.obligations[agent] = int(clock[agent]), f"an arrival from {block.cluster.agents.names[agent]}"

    def acquire(self, warp: int, clock: np.ndarray) -> None:
        np.maximum(self.clocks[warp], clock, out=self.clocks[warp])

    def sync_warp(self, mask: Mask) -> None:
        for warp in self.warps(mask):
            self.clocks[warp, self.agents[warp]] += 1

    def fence(self, mask: Mask, proxy: bool) -> None:
        half = self.clocks.shape[1] // 2
        for warp in self.warps(mask):
            if proxy:
                self.clocks[warp, half:] = self.clocks[warp, :half]
            else:
                self.fenced_clocks[warp] = self.clocks[warp]
        self.sync_warp(mask)

    def _access(self, verb: str, index: Value, mask: Mask, size: int) -> Access:
        lanes = self.lanes(mask)
        return Access(verb, spread(index, self._lanes.shape)[lanes], size, self.clocks, lanes)

    def _stamps(self, access: Access) -> tuple[np.ndarray, np.ndarray]:
        warps = access.lanes // WARP
        return self.agents[warps], self.clocks[warps, self.agents[warps]]

    def _check_own_warp(self, access: Access, writes: np.ndarray, whole_warp: bool) -> None:
        """Clocks are per warp, so writes that the warp made since it last synchronised are told apart by lane."""
        if (writes[..., 2] == ASYNCHRONOUS).all():
            return
        agents, times = self._stamps(access)
        clash = (writes[..., 0] == agents[:, None]) & (writes[..., 1] == times[:, None])
        if not whole_warp:
            clash &= writes[..., 2] != access.lanes[:, None]
        if clash.any():
            why = "which another lane of the warp wrote with no barrier between"
            raise access.fault(int(clash.any(axis=1).argmax()), "shared-race", why)

    def _by_warp(self, access: Access) -> Iterator[tuple[slice, int, int]]:
        """For each warp with items in the access: those items, and the warp's stamp."""
        edges = access.lanes.searchsorted(range(0, WARPGROUP + 1, WARP)).tolist()
        for warp, agent in enumerate(self.agents.tolist()):
            if edges[warp] < edges[warp + 1]:
                yield slice(edges[warp], edges[warp + 1]), agent, int(self.clocks[warp, agent])

    def read(self, index: Value, mask: Mask, size: int, whole_warp: bool = False) -> None:
        access, records = self._access("load", index, mask, size), self.block.records
        self._check_own_warp(access, records.check_read(access), whole_warp)
        for items, agent, time in self._by_warp(access):
            records.note_read(access.index[items], size, agent, time)
            if not whole_warp:  # an ldmatrix is over before any of its lanes goes on
                records.note_lanes_read(access.index[items], size, agent, time, access.lanes[items])

    def write(self, index: Value, mask: Mask, size: int, whole_warp: bool = False, in_flight: bool = False) -> None:
        access, records = self._access("store", index, mask, size), self.block.records
        self._check_own_warp(access, self.block.check_write(access), whole_warp)
        for items, agent, time in self._by_warp(access):
            clash = records.read_by_other_lanes(access.index[items], size, agent, time, access.lanes[items])
            if clash.any():
                why = "which another lane of the warp read with no barrier between"
                raise access.fault(items.start + int(clash.argmax()), "shared-race", why)
        ordered = np.sort(access.index)
        if (repeated := ordered[1:] == ordered[:-1]).any():
            item = int((access.index == ordered[repeated.argmax()]).argmax())
            raise access.fault(item, "shared-race", "which another thread also writes")
        if in_flight:
            records.note_write(access.index, size, IN_FLIGHT, 0, ASYNCHRONOUS, needs_fence=False)
        else:
            threads = WHOLE_WARP if whole_warp else access.lanes
            records.note_write(access.index, size, *self._stamps(access), threads, needs_fence=True)

    def land(self, index: Value, mask: Mask, size: int, barrier: Mbarrier | None = None) -> None:
        """Completes cp.async writes: as if their threads stored them now, or with the current phase of `barrier`."""
        access, records = self._access("cp.async", index, mask, size), self.block.records
        if barrier is None:
            records.note_write(access.index, size, *self._stamps(access), access.lanes, needs_fence=True)
        else:
            records.note_write(access.index, size, barrier.agent, barrier.phase + 1, ASYNCHRONOUS, needs_fence=True)

    def barrier(self, group: ThreadGroup, waits: bool, number: Value, threads: Value = None) -> None:
        """bar.sync and bar.arrive."""
        block, met = self.block, {}
        for warp, _, (which, *count) in self.alike(group.mask, number, *([] if threads is None else [threads])):
            if which >= NAMED_BARRIERS or (count and (count[0] % WARP or not count[0])) or warp in met:
                raise Fault("barrier", BAD_BARRIER)
            expected = count[0] // WARP if count else None
            if which not in block.meetings:
                block.meetings[which] = Meeting(f"barrier {which}", block.cluster.agents.new_clocks(), expected)
            meeting = met[warp] = block.meetings[which]
            if len({len(block.live_warps) if n is None else n for n in (expected, meeting.expected_warps)}) > 1:
                raise Fault("barrier", f"the thread count differs from that of {meeting.describe()}")
            meeting.arrive(int(self.agents[warp]), self.release(warp))
            block.update_meeting(which)
        if waits:
            self.attend(group, met)

    def attend(self, group: ThreadGroup, meetings: dict[int, Meeting]) -> None:
        """Parks the group until each warp's meeting is over."""

        def finish() -> None:
            for warp, meeting in meetings.items():
                self.acquire(warp, meeting.clock)

        group.wait = Wait(
            lambda: all(meeting.is_over for meeting in meetings.values()),
            lambda: next(meeting.describe() for meeting in meetings.values() if not meeting.is_over),
            finish,
        )
