"""Finds shared-memory races in kernels that synchronise only by __syncthreads() and __syncwarp().

Time advances at each of the two. Every granule records its last write and its recent reads. An access is ordered
after another if one thread made both, if a block barrier came between them, or if they are in one warp and a warp
barrier came between. While all blocks of a batch access alike, one set of records stands for them all.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lightsched.simulator.faults import Fault
from lightsched.simulator.values import WARP, Mask, Value, collapse, spread, varies_by_block

# Write times that no barrier ever passes.
_NEVER, _IN_FLIGHT = 2**31 - 1, 2**31 - 2

# Who accessed a granule: a lane number, possibly with one of these flags, or several warps.
_SOME_LANES = 1 << 28  # several lanes of that lane's warp
_WHOLE_WARP = 1 << 29  # that warp in one ldmatrix, which is over before any of its lanes goes on
_SEVERAL_WARPS = (1 << 28) - 1
LANE_BITS = (1 << 28) - 1

_LONGEST_LOG = 256


class BarrierOrder:
    """`index` arguments count items of `size` bytes, as `SharedMemory.index` returns them."""

    def __init__(self, blocks: int, threads: int, nbytes: int, reader_sets: int = 1) -> None:
        self._blocks, self._threads, self._nbytes = blocks, threads, nbytes
        self._lanes = np.arange(threads, dtype=np.int32)
        self._granule = 16
        self._written_at: Value = np.full(nbytes // 16, _NEVER, np.int32)
        self._writer: Value = np.zeros(nbytes // 16, np.int32)
        self._read_at = np.zeros(nbytes // 16, np.int32)
        # Who read is worked out only when a write lands on a recent read. Until then reads wait in the log.
        self._log: list[tuple[Any, ...]] = []
        self._reader = np.zeros((reader_sets, nbytes // 16), np.int32)
        self._reader_at = np.zeros((reader_sets, nbytes // 16), np.int32)
        self._now = 1
        self._horizon = 1  # the time of the last block barrier
        self._warp_time = np.ones(threads, np.int32)  # for each lane, that of its last warp barrier

    def sync_block(self) -> None:
        """Every block of the batch that has not exited passes a barrier."""
        self._now += 1
        self._horizon = self._now
        self._log.clear()

    def sync_warp(self, mask: Mask) -> None:
        mask = np.True_ if mask is None else self._fit_blocks(mask)
        self._now += 1
        self._warp_time = np.where(mask, np.int32(self._now), self._warp_time.reshape(self._lanes.shape)).reshape(-1)

    def read(self, index: Value, mask: Mask, size: int, whole_warp: bool = False) -> None:
        index, lanes, width = self._flatten(index, mask, size)
        written_at = self._written_at.reshape(-1, width).take(index, axis=0)
        if written_at.max() >= self._horizon:
            self._check_writes(written_at, index, lanes, size, "load", whole_warp)
        self._read_at.reshape(-1, width)[index] = self._now
        self._log.append((index, lanes, size, whole_warp, self._now, self._warp_time))
        if len(self._log) > _LONGEST_LOG:
            self._fold_log()

    def write(self, index: Value, mask: Mask, size: int, whole_warp: bool = False, in_flight: bool = False) -> None:
        index, lanes, width = self._flatten(index, mask, size)
        written_at = self._written_at.reshape(-1, width).take(index, axis=0)
        if written_at.max() >= self._horizon:
            written_at[written_at == _NEVER] = 0
            if written_at.max() >= self._horizon:
                self._check_writes(written_at, index, lanes, size, "store", whole_warp)
        if self._read_at.reshape(-1, width).take(index, axis=0).max() >= self._horizon:
            self._check_reads(index, lanes, size)
        writers = self._writer.reshape(-1, width)
        writers[index] = (lanes | _SOME_LANES if whole_warp else lanes)[:, None]
        self._written_at.reshape(-1, width)[index] = _IN_FLIGHT if in_flight else self._now
        winners = writers[:, 0].take(index) & LANE_BITS
        if (winners != lanes).any():
            self._refuse((winners != lanes)[:, None], winners[:, None], index, lanes, size, "store", "also writes")

    def land(self, index: Value, mask: Mask, size: int) -> None:
        """Completes asynchronous writes, as if their threads stored them now."""
        index, _, width = self._flatten(index, mask, size)
        self._written_at.reshape(-1, width)[index] = self._now

    def _flatten(self, index: Value, mask: Mask, size: int) -> tuple[np.ndarray, np.ndarray, int]:
        """The active lanes' item indices in the records, their lane numbers, and the granules per item."""
        if size < self._granule:
            self._reshape_records(lambda records: records.repeat(self._granule // size, axis=-1))
            self._granule = size
        index, mask = self._fit_blocks(index), self._fit_blocks(mask)
        lanes = self._lanes
        if lanes.ndim == 2:
            index = index + np.arange(self._blocks)[:, None] * (self._nbytes // size)
        index = spread(index, lanes.shape)
        if mask is None:
            return index.reshape(-1), lanes.reshape(-1), size // self._granule
        mask = spread(mask, lanes.shape)
        return index[mask], lanes[mask], size // self._granule

    def _fit_blocks(self, value: Value) -> Value:
        """Gives each block records of its own the first time that `value` differs between blocks."""
        if value is None or value.ndim < 2 or self._lanes.ndim == 2:
            return value
        value = collapse(value)
        if varies_by_block(value):
            self._separate_blocks()
        return value

    def _separate_blocks(self) -> None:
        if self._lanes.ndim == 2:
            return
        self._fold_log()
        self._reshape_records(lambda records: np.tile(records, self._blocks))
        first_lanes = np.arange(self._blocks, dtype=np.int32)[:, None] * np.int32(self._threads)
        self._writer = (self._writer.reshape(self._blocks, -1) + first_lanes).reshape(-1)
        readers = self._reader.reshape(len(self._reader), self._blocks, -1)
        np.add(readers, first_lanes, out=readers, where=readers != _SEVERAL_WARPS)
        self._warp_time = np.tile(self._warp_time, self._blocks)
        self._lanes = self._lanes + first_lanes

    def _reshape_records(self, change: Any) -> None:
        for name in ("_written_at", "_writer", "_read_at", "_reader", "_reader_at"):
            setattr(self, name, change(getattr(self, name)))

    def _horizon_for(self, who: np.ndarray, lanes: np.ndarray) -> Value:
        """The time before which barriers have put the accesses of `who` ahead of `lanes`."""
        return self._horizon

    def _in_reader_set(self, index: np.ndarray, lanes: np.ndarray, size: int) -> np.ndarray:
        """Where the reader records of these items are, in the set of each lane's warp."""
        sets, granules = self._reader.shape
        return index if sets == 1 else index + (lanes // WARP % sets) * (granules * self._granule // size)

    def _unordered(self, times: np.ndarray, who: np.ndarray, lanes: np.ndarray, warp_time: np.ndarray) -> np.ndarray:
        """Which of the earlier accesses (`times`, `who`) may still overlap one that `lanes` make now."""
        mine = lanes[:, None]
        same_warp = (who & LANE_BITS) // WARP == mine // WARP
        in_order = same_warp & ((times < warp_time[mine]) | (who >= _WHOLE_WARP))
        return (times >= self._horizon_for(who, lanes)) & (who != mine) & ~in_order

    def _check_writes(
        self, times: np.ndarray, index: np.ndarray, lanes: np.ndarray, size: int, verb: str, whole_warp: bool
    ) -> None:
        latest = times.max()
        if latest >= _IN_FLIGHT:
            lane = int((times == latest).any(axis=1).argmax())
            place = f"{verb} of {size} bytes at offset {index[lane] * size % self._nbytes} of shared memory"
            if latest == _NEVER:
                raise Fault("uninitialised", f"{place}, which nothing has written", int(lanes[lane]))
            raise Fault("shared-race", f"{place}, where a cp.async has not been waited for", int(lanes[lane]))
        writers = self._writer.reshape(-1, times.shape[1]).take(index, axis=0)
        if whole_warp:
            writers |= _SOME_LANES  # the data goes to other lanes than the one that gave the address
        self._refuse(
            self._unordered(times, writers, lanes, self._warp_time), writers, index, lanes, size, verb, "wrote"
        )

    def _check_reads(self, index: np.ndarray, lanes: np.ndarray, size: int) -> None:
        self._fold_log()
        width, records = size // self._granule, self._in_reader_set(index, lanes, size)
        times = self._reader_at.reshape(-1, width).take(records, axis=0)
        readers = self._reader.reshape(-1, width).take(records, axis=0)
        self._refuse(
            self._unordered(times, readers, lanes, self._warp_time), readers, index, lanes, size, "store", "read"
        )

    def _fold_log(self) -> None:
        for items, lanes, size, whole_warp, time, warp_time in self._log:
            width, index = size // self._granule, self._in_reader_set(items, lanes, size)
            readers, times = self._reader.reshape(-1, width), self._reader_at.reshape(-1, width)
            before = readers.take(index, axis=0)
            unordered = self._unordered(times.take(index, axis=0), before, lanes, warp_time)
            mine = (lanes | _WHOLE_WARP if whole_warp else lanes)[:, None]
            readers[index], times[index] = mine, time
            winners = readers.take(index, axis=0)
            rivals = [(before, unordered), (winners, winners != mine)]
            warp = lanes[:, None] // WARP
            several = np.zeros(before.shape, np.bool_)
            for other, present in rivals:
                if present.any():
                    several |= present & ((other & LANE_BITS) // WARP != warp)
                    if not whole_warp or other is before:
                        lane, part = np.nonzero(present)
                        readers[index[lane], part] = lanes[lane] | _SOME_LANES
            lane, part = np.nonzero(several)
            readers[index[lane], part] = _SEVERAL_WARPS
        self._log.clear()

    def _refuse(
        self, clash: np.ndarray, who: np.ndarray, index: np.ndarray, lanes: np.ndarray, size: int, verb: str, did: str
    ) -> None:
        if not clash.any():
            return
        lane, part = np.argwhere(clash)[0]
        code = int(who[lane, part])
        thread = (code & LANE_BITS) % self._threads
        other = f"thread {thread}" if code < _SOME_LANES else f"warp {thread // WARP}"
        if code == _SEVERAL_WARPS:
            other = "other warps"
        place = f"{verb} of {size} bytes at offset {index[lane] * size % self._nbytes} of shared memory"
        raise Fault("shared-race", f"{place}, which {other} {did} with no barrier between", int(lanes[lane]))
