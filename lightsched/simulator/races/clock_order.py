"""Finds shared-memory races in warp-specialised kernels, with vector clocks.

An *agent* is anything that accesses shared memory in an order of its own: a warp, a warpgroup's wgmmas, a warp's
bulk stores, or the copies that complete on one mbarrier. Each access is stamped with its agent and that agent's
time. Each warp holds a *clock*: for every agent, the latest time that the warp has really waited for. Two accesses
are ordered if the second one's clock covers the first one's stamp, whichever order the simulator ran them in.

A clock has a second half, which covers only what a `fence.proxy.async` has since published to wgmma and TMA.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lightsched.simulator.faults import Fault

# Agents whose writes no clock ever covers.
NOBODY, IN_FLIGHT = 0, 1
_FOREVER = 2**31 - 1

# In place of a thread number, for writes that are no one lane's.
WHOLE_WARP, ASYNCHRONOUS = -1, -2
_SEVERAL_LANES = 32


def byte_span(index: np.ndarray, size: int) -> tuple[int, int]:
    return (int(index[index.argmin()]) * size, (int(index[index.argmax()]) + 1) * size) if len(index) else (0, 0)


class Agents:
    """Numbers the agents of one cluster."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.names = ["nothing", "a cp.async"]

    def add(self, name: str) -> int:
        if len(self.names) == self.capacity:
            raise Fault("unsupported", "the kernel uses more mbarriers than the simulator has room for")
        self.names.append(name)
        return len(self.names) - 1

    def new_clocks(self, *shape: int) -> np.ndarray:
        return np.zeros((*shape, 2 * self.capacity), np.int32)


class Records:
    """The last write and the last read by each agent, for every granule of one block's shared memory."""

    def __init__(self, nbytes: int, agents: Agents) -> None:
        self._agents = agents
        self._granule = 16
        # By granule: the agent, its time, its thread, and the entry of a clock that wgmma and TMA must look at.
        self._writes = np.zeros((nbytes // 16, 4), np.int32)
        self._writes[:, 1] = _FOREVER
        self._reads: dict[int, np.ndarray] = {}
        self._read_spans: dict[int, tuple[int, int]] = {}  # bounds on the bytes that each agent has ever read
        # For each warp's plain loads: the time, shifted left by 6, and the lane within the warp or _SEVERAL_LANES.
        self._lane_reads: dict[int, np.ndarray] = {}

    def _width(self, size: int) -> int:
        if size < self._granule:
            parts = self._granule // size
            self._writes = self._writes.repeat(parts, axis=0)
            self._reads = {agent: times.repeat(parts) for agent, times in self._reads.items()}
            self._lane_reads = {agent: codes.repeat(parts) for agent, codes in self._lane_reads.items()}
            self._granule = size
        return size // self._granule

    def last_writes(self, index: np.ndarray, size: int) -> np.ndarray:
        """Shape (items, granules per item, 4)."""
        width = self._width(size)
        return self._writes.reshape(-1, width, 4).take(index, axis=0)

    def check_read(self, access: Access, asynchronous: bool = False) -> np.ndarray:
        writes = self.last_writes(access.index, access.size)
        agents, times = writes[..., 0], writes[..., 1]
        unordered = times > access.known(writes[..., 3] if asynchronous else agents)
        if unordered.any():
            self._refuse_write(access, agents, times > access.known(agents))
            self._refuse(access, unordered, agents, "missing-fence", "wrote with no fence.proxy.async since")
        return writes

    def check_write(self, access: Access, span: tuple[int, int]) -> np.ndarray:
        writes = self.last_writes(access.index, access.size)
        agents = writes[..., 0]
        self._refuse_write(access, agents, (writes[..., 1] > access.known(agents)) & (agents != NOBODY))
        known_to_all = access.clocks.min(axis=0)
        for agent, times in self._reads.items():
            first, end = self._read_spans[agent]
            if end <= span[0] or span[1] <= first:
                continue
            read_at = times.reshape(-1, writes.shape[1]).take(access.index, axis=0)
            if read_at.max() > known_to_all[agent]:
                readers = np.full(read_at.shape, agent)
                self._refuse(access, read_at > access.known(readers), readers, "shared-race", "may still be reading")
        return writes

    def note_read(self, index: np.ndarray, size: int, agent: int, time: int) -> None:
        width = self._width(size)
        if agent not in self._reads:
            self._reads[agent] = np.zeros(len(self._writes), np.int32)
        self._reads[agent].reshape(-1, width)[index] = time
        first, end = byte_span(index, size)
        before = self._read_spans.get(agent, (first, end))
        self._read_spans[agent] = min(first, before[0]), max(end, before[1])

    def note_lanes_read(self, index: np.ndarray, size: int, agent: int, time: int, lanes: np.ndarray) -> None:
        if agent not in self._lane_reads:
            self._lane_reads[agent] = np.zeros(len(self._writes), np.int32)
        codes = self._lane_reads[agent].reshape(-1, self._width(size))
        before, mine = codes[index], (time << 6 | lanes % 32)[:, None]
        codes[index] = mine
        item, part = np.nonzero((codes[index] != mine) | ((before >> 6 == time) & (before != mine)))
        codes[index[item], part] = time << 6 | _SEVERAL_LANES

    def read_by_other_lanes(self, index: np.ndarray, size: int, agent: int, time: int, lanes: np.ndarray) -> Any:
        """For each item, whether another lane of the warp `agent` has loaded it since the warp last synchronised."""
        if agent not in self._lane_reads:
            return np.False_
        codes = self._lane_reads[agent].reshape(-1, self._width(size))[index]
        return ((codes >> 6 == time) & (codes & 63 != lanes[:, None] % 32)).any(axis=1)

    def note_write(self, index: np.ndarray, size: int, agent: Any, time: Any, thread: Any, needs_fence: bool) -> None:
        width = self._width(size)
        record = np.empty((len(index), 1, 4), np.int32)
        record[:, 0, 0] = agent
        record[:, 0, 1] = _FOREVER if isinstance(agent, int) and agent == IN_FLIGHT else time
        record[:, 0, 2] = thread
        record[:, 0, 3] = agent + self._agents.capacity * needs_fence
        self._writes.view(np.complex128).reshape(-1, width)[index] = record.view(np.complex128)[..., 0]

    def _refuse_write(self, access: Access, agents: np.ndarray, unordered: np.ndarray) -> None:
        if unordered.any():
            self._refuse(access, unordered & (agents == NOBODY), agents, "uninitialised", "has written")
            self._refuse(access, unordered, agents, "shared-race", "writes; nothing has waited for that write")

    def _refuse(self, access: Access, clash: np.ndarray, agents: np.ndarray, kind: str, did: str) -> None:
        if clash.any():
            item, part = np.argwhere(clash)[0]
            raise access.fault(item, kind, f"which {self._agents.names[agents[item, part]]} {did}")


class Access:
    """One instruction's access: `index` is a flat array of items of `size` bytes.

    With `lanes`, each item has the clock of its lane's warp. Without, `clocks` holds the one clock for all.
    """

    def __init__(self, verb: str, index: np.ndarray, size: int, clocks: np.ndarray, lanes: Any = None) -> None:
        self.verb, self.index, self.size, self.clocks, self.lanes = verb, index, size, clocks, lanes

    def known(self, entries: np.ndarray) -> np.ndarray:
        """The given entries of each item's clock."""
        if self.lanes is None:
            return self.clocks[0].take(entries)
        return self.clocks.take(entries + (self.lanes[:, None] >> 5) * self.clocks.shape[1])

    def fault(self, item: int, kind: str, why: str) -> Fault:
        lane = None if self.lanes is None else int(self.lanes[item])
        return Fault(kind, f"{self.verb} at offset {self.index[item] * self.size} of shared memory, {why}", lane)
