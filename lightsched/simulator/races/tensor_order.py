"""Finds races in tensor memory, with the vector clocks of `clock_order`.

tcgen05 instructions are asynchronous, so each belongs to a *queue*: a warp's loads, a warp's stores, or one thread's
products and copies. A queue has two entries in a clock. The first says how many of its instructions have finished.
The next says how many of those a `fence::before_thread_sync` has published.
"""

from __future__ import annotations

import attrs
import numpy as np

from lightsched.simulator.faults import Fault
from lightsched.simulator.races.clock_order import NOBODY, Agents

COLUMNS, LANES = 512, 128
BAND = 16  # no instruction touches fewer lanes of a column, so records are kept by bands of lanes
BANDS = LANES // BAND


@attrs.define
class Queue:
    agent: int
    is_pipeline: bool  # of products and copies, most of which run in order with no wait
    issued: int = 0


@attrs.frozen
class Operation:
    """One instruction, and what its warp knows. `fenced` is None where no fences are demanded."""

    verb: str
    clock: np.ndarray
    fenced: np.ndarray | None = None
    queue: Queue | None = None


class TensorClocks:
    """The queues of one warpgroup, and what each warp knew at its last `fence::after_thread_sync`."""

    def __init__(self, agents: Agents, clocks: np.ndarray, warp_names: list[str], demands_fences: bool) -> None:
        self._agents, self._clocks, self._warp_names = agents, clocks, warp_names
        self._fenced = np.zeros_like(clocks)
        self._demands_fences = demands_fences
        self._queues: dict[tuple[int, str | int], Queue] = {}

    def queue(self, warp: int, key: str | int) -> Queue:
        """`key` is "ld", "st", or the lane within the warp that issues products and copies."""
        if (warp, key) not in self._queues:
            what = f"tcgen05.{key}" if isinstance(key, str) else f"tcgen05.mma or cp of lane {key}"
            name = f"a {what} of {self._warp_names[warp]}"
            self._queues[warp, key] = Queue(self._agents.add(name), isinstance(key, int))
            self._agents.add(name)
        return self._queues[warp, key]

    def issue(self, verb: str, warp: int, key: str | int) -> Operation:
        queue = self.queue(warp, key)
        queue.issued += 1
        return Operation(verb, self._clocks[warp], self._fenced[warp] if self._demands_fences else None, queue)

    def wait(self, warp: int, key: str) -> None:
        if queue := self._queues.get((warp, key)):
            self._clocks[warp, queue.agent] = self._fenced[warp, queue.agent + 1] = queue.issued

    def fence_before(self, warp: int) -> None:
        for key in ("ld", "st"):
            if queue := self._queues.get((warp, key)):
                self._clocks[warp, queue.agent + 1] = self._clocks[warp, queue.agent]

    def fence_after(self, warp: int) -> None:
        np.maximum(self._fenced[warp], self._clocks[warp], out=self._fenced[warp])

    def cover(self, clock: np.ndarray, warp: int, lane: int) -> None:
        """Adds to `clock` what a commit by this lane stands for."""
        if queue := self._queues.get((warp, lane)):
            clock[queue.agent : queue.agent + 2] = queue.issued


class TensorRecords:
    """The last write, and the last read by each queue, for every band of every column of one block."""

    def __init__(self, agents: Agents, block_name: str) -> None:
        self._agents, self._block_name = agents, block_name
        self._writers = np.zeros((COLUMNS, BANDS), np.intp)
        self._written_at = np.zeros((COLUMNS, BANDS), np.int32)
        self._sums = np.zeros((COLUMNS, BANDS), np.int64)  # which sums a product wrote there; 0 for other writes
        self._reads: dict[int, np.ndarray] = {}
        # The queue, the sums and the columns of the last product, until something else touches those columns.
        self._chain: tuple[int, int, slice] | None = None

    def read(self, operation: Operation, columns: slice, bands: slice) -> None:
        assert operation.queue is not None
        self._check_writes(operation, columns, bands, must_exist=True)
        if operation.queue.agent not in self._reads:
            self._reads[operation.queue.agent] = np.zeros((COLUMNS, BANDS), np.int32)
        self._reads[operation.queue.agent][columns, bands] = operation.queue.issued

    def write(self, operation: Operation, columns: slice, bands: slice, sums: int = 0, adds: bool = False) -> None:
        """A product gives `sums`, a number that stands for its address and shape."""
        queue = operation.queue
        assert queue is not None
        if self._chain != (queue.agent, sums, columns):
            self.check_idle(operation, columns, bands, sums, must_exist=adds)
            self._writers[columns, bands], self._sums[columns, bands] = queue.agent, sums
            if sums:
                self._chain = queue.agent, sums, columns
        self._written_at[columns, bands] = queue.issued

    def forget(self, columns: slice) -> None:
        tables: list[np.ndarray] = [self._writers, self._written_at, self._sums, *self._reads.values()]
        for records in tables:
            records[columns] = 0

    def check_idle(
        self, operation: Operation, columns: slice, bands: slice = slice(None), sums: int = 0, must_exist: bool = False
    ) -> None:
        """Every earlier access must be ordered before `operation`."""
        self._check_writes(operation, columns, bands, must_exist, sums)
        queue = operation.queue
        for agent, times in self._reads.items():
            if not (queue and queue.is_pipeline and queue.agent == agent):
                self._check(operation, columns, bands, agent, times[columns, bands], "reads")
            elif (clash := times[columns, bands] == queue.issued).any():
                raise Fault("tensor-race", f"{self._place(operation, columns, bands, clash)}, which is its own operand")

    def _check_writes(
        self, operation: Operation, columns: slice, bands: slice, must_exist: bool, sums: int = 0
    ) -> None:
        if self._chain and self._chain[2].start < columns.stop and columns.start < self._chain[2].stop:
            self._chain = None
        writers, times, queue = self._writers[columns, bands], self._written_at[columns, bands], operation.queue
        if must_exist and not writers.all():
            place = self._place(operation, columns, bands, writers == NOBODY)
            raise Fault("uninitialised", f"{place}, which nothing has written")
        if queue and queue.is_pipeline:
            earlier = self._sums[columns, bands]
            times = times * ((writers != queue.agent) | ((earlier != 0) & (earlier != sums)))
        self._check(operation, columns, bands, writers, times, "writes")

    def _check(
        self, operation: Operation, columns: slice, bands: slice, agents: np.ndarray | int, times: np.ndarray, did: str
    ) -> None:
        clock, fenced = operation.clock, operation.fenced
        known = clock[agents] if fenced is None else fenced[agents + 1]
        if not (times > known).any():
            return
        for covered, kind, why in (
            (clock[agents], "tensor-race", "nothing has waited for that"),
            (clock[agents + 1], "missing-fence", "no tcgen05.fence::before_thread_sync followed that"),
            (known, "missing-fence", "this warp has had no tcgen05.fence::after_thread_sync since it waited"),
        ):
            if (clash := times > covered).any():
                other = self._agents.names[np.broadcast_to(agents, clash.shape)[clash][0]]
                raise Fault(kind, f"{self._place(operation, columns, bands, clash)}, which {other} {did}; {why}")

    def _place(self, operation: Operation, columns: slice, bands: slice, cells: np.ndarray) -> str:
        column, band = np.argwhere(cells)[0]
        cell = f"lane {BAND * range(BANDS)[bands][band]}, column {columns.start + column}"
        return f"{operation.verb} at {cell} of the tensor memory of {self._block_name}"
