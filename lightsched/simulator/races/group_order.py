"""Adds to `BarrierOrder` the barriers at which only some warps of a block meet: `bar.sync number, threads`.

Each warp has a clock. It says, for every warp of its block, before what time that warp's accesses are over, and for
every barrier, which of its meetings the warp comes after. A warp that uses a barrier must come after its last meeting.
So who meets whom never depends on timing, and running the warps in one order shows the races of all.
"""

from __future__ import annotations

import numpy as np

from lightsched.simulator.faults import Fault
from lightsched.simulator.races.barrier_order import LANE_BITS, BarrierOrder
from lightsched.simulator.races.barriers import BAD_BARRIER, NAMED_BARRIERS, TORN_WARP
from lightsched.simulator.values import S64, WARP, Mask, Value, by_warp, collapse, from_warps

_RUNNING = -1


def _lanes_of(warps: np.ndarray) -> Mask:
    return collapse(from_warps(warps[..., None].repeat(WARP, axis=2)))


class GroupOrder(BarrierOrder):
    """Arrays about warps have the shape (blocks, warps), with one row for as long as all blocks do alike."""

    def __init__(self, blocks: int, threads: int, nbytes: int) -> None:
        self._warps = threads // WARP
        super().__init__(blocks, threads, nbytes, reader_sets=self._warps)
        self._clocks = np.ones((1, self._warps, self._warps + NAMED_BARRIERS), np.int32)
        # What each warp waits at: the barrier's number, plus 16 for each thread of its count if it has one.
        self._waits = np.full((1, self._warps), _RUNNING, S64)

    def sync_block(self) -> None:
        super().sync_block()
        self._clocks = np.full_like(self._clocks[:1], self._now)

    def arrive(self, mask: Mask, number: Value, threads: Value = None) -> None:
        """A lane arrives for its whole warp."""
        active = by_warp(np.True_ if mask is None else mask, self._threads)
        wait, is_bad = number.astype(S64), number >= NAMED_BARRIERS
        if threads is not None:
            wait, is_bad = wait + threads.astype(S64) * NAMED_BARRIERS, is_bad | (threads % WARP != 0) | (threads == 0)
        lane_waits = by_warp(collapse(wait), self._threads)
        waits = np.where(active, lane_waits, _RUNNING).max(axis=2)
        bad = active & (by_warp(is_bad, self._threads) | (lane_waits != waits[..., None]))
        if bad.any():
            raise Fault("barrier", BAD_BARRIER, from_warps(bad))
        torn = (waits != _RUNNING) & (self._waits != _RUNNING) & (waits != self._waits)
        if torn.any():
            raise Fault("deadlock", TORN_WARP, _lanes_of(torn))
        self._waits = np.maximum(self._waits, waits)

    @property
    def waiting(self) -> Mask:
        return _lanes_of(self._waits != _RUNNING)

    def meet(self, alive: Mask) -> bool:
        """Lets some warps go on, when all that have not exited wait. Returns whether they passed a __syncthreads()."""
        live = by_warp(np.True_ if alive is None else collapse(alive), self._threads).any(axis=2)
        waits, live = np.broadcast_arrays(self._waits, live)
        numbers, has_count = waits % NAMED_BARRIERS, waits >= NAMED_BARRIERS
        expected = np.where(has_count, waits // (NAMED_BARRIERS * WARP), live.sum(axis=1, keepdims=True))
        partners = (numbers[:, :, None] == numbers[:, None]) & live[:, :, None] & live[:, None]
        # A count of one warp is met as each arrives, so any number of warps may use that barrier at once.
        is_alone = has_count & (expected == 1)
        partners &= ~(is_alone[:, :, None] & is_alone[:, None]) | np.eye(self._warps, dtype=bool)
        arrived = partners.sum(axis=2)

        def refuse(warps: np.ndarray, kind: str, why: str) -> None:
            if warps.any():
                at = tuple(np.argwhere(warps)[0])
                state = (
                    f"barrier {numbers[at]}, where {WARP * arrived[at]} of {WARP * expected[at]} threads have arrived"
                )
                raise Fault(kind, f"{why} {state}", _lanes_of(warps))

        differs = (partners & (expected[:, :, None] != expected[:, None])).any(axis=2)
        refuse(differs, "barrier", "the thread counts differ at")
        is_used = live[..., None] & (numbers[..., None] == np.arange(NAMED_BARRIERS))
        last_met = self._clocks[..., self._warps :]
        is_early = (is_used & (last_met < last_met.max(axis=1, keepdims=True))).any(axis=2)
        refuse(is_early | (arrived > expected), "barrier", "timing decides which warps meet at")

        # The blocks of a batch pass a __syncthreads() together, so those that are there wait for the others.
        passing = live & (arrived == expected) & (partners & has_count[:, None]).any(axis=2)
        is_plain = not passing.any()
        if is_plain:
            refuse(live & (arrived != expected), "deadlock", "no thread can go on from")
            passing = live
        self._waits = np.where(passing, _RUNNING, waits)
        if not (self._waits != self._waits[0]).any():
            self._waits = self._waits[:1]
        self._join_clocks(partners & passing[..., None], is_used & (passing & ~is_alone)[..., None], live)
        return is_plain

    def _join_clocks(self, partners: np.ndarray, barriers: np.ndarray, live: np.ndarray) -> None:
        if partners[live.any(axis=1)].all():
            self.sync_block()
            return
        met = np.concatenate([partners, barriers], axis=2)
        if (met == met[0]).all():
            met, partners = met[:1], partners[:1]
        else:
            self._separate_blocks()
        self._now += 1
        learnt = (partners[..., None] * self._clocks[:, None]).max(axis=2)
        self._clocks = np.where(met, np.int32(self._now), np.maximum(self._clocks, learnt))

    def _clock_rows(self, lanes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        clocks = self._clocks.reshape(-1, self._clocks.shape[2])
        return clocks, lanes // WARP % len(clocks)

    def _horizon_for(self, who: np.ndarray, lanes: np.ndarray) -> Value:
        clocks, rows = self._clock_rows(lanes)
        return clocks.take((rows * clocks.shape[1])[:, None] + (who & LANE_BITS) // WARP % self._warps)

    def _check_reads(self, index: np.ndarray, lanes: np.ndarray, size: int) -> None:
        """Each warp has a set of reader records. The base class looks at that of the writer's own."""
        super()._check_reads(index, lanes, size)
        shape = self._warps, -1, size // self._granule
        clocks, rows = self._clock_rows(lanes)
        clash = (
            self._reader_at.reshape(shape).take(index, axis=1) >= clocks.T[: self._warps].take(rows, axis=1)[..., None]
        )
        clash[rows % self._warps, np.arange(len(lanes))] = False
        if clash.any():
            warp = int(clash.any(axis=(1, 2)).argmax())
            self._refuse(clash[warp], self._reader.reshape(shape)[warp, index], index, lanes, size, "store", "read")
