"""The shape of a shared launch, and its time by the cost model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import attrs

from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.linear import bounds
from lightsched.ir.expr import symbols_of
from lightsched.ir.traverse import postorder
from lightsched.kernels.codegen.sharing import Branch, Guest, aligned_shared_bytes
from lightsched.plan import Footprint, Launch
from lightsched.schedule.scheduled import bytes_moved, modelled_seconds
from lightsched.target import Target
from lightsched.target.target import REGISTERS_PER_SM

_MOST_SHARED_BYTES = 48 * 1024  # more would take from the L1 cache, on which these kernels rely
_BARRIERS = 16  # of a block; one that picks its barrier at run time is given all of them
_BARRIERS_PER_SM = 64
_LANES_PER_SM = 128


@attrs.frozen(slots=False, eq=False)
class Work:
    """What the model knows of one launch."""

    launch: Launch
    target: Target
    dims: Mapping[str, int] | None = None  # None for any sizes

    @property
    def footprint(self) -> Footprint:
        assert self.launch.footprint is not None
        return self.launch.footprint

    @cached_property
    def is_fixed(self) -> bool:
        sizes = [self.launch.blocks, *(extent for buffer in self.launch.buffers for extent in buffer.shape)]
        return all(size.op == "const" for size in sizes)

    @cached_property
    def blocks(self) -> int:
        return estimate(self.launch.blocks, self.dims)

    @cached_property
    def moved(self) -> tuple[int, int]:
        return bytes_moved(self.launch, self.dims or {})

    @cached_property
    def seconds(self) -> float:
        """Alone, and without the launch itself."""
        return modelled_seconds(self.launch, self.target, self.dims or {}) - self.target.costs.launch_seconds

    @cached_property
    def instructions(self) -> float:
        """Of all threads together, at one for each operation of each value."""
        total: float = self.footprint.instructions
        for value in self.footprint.values:
            points = math.prod(bounds(each.extent)[1] for each in symbols_of(value) if each.op == "axis")
            total += points * sum(bool(part.args) for part in postorder([value]))
        return total

    def seconds_in_one_block(self, at_once: int) -> float:
        costs, target, rounds = self.target.costs, self.target, -(-self.blocks // at_once)
        issuing = self.instructions / _LANES_PER_SM
        waiting = self.instructions / (self.blocks * self.launch.threads) * costs.instruction_latency
        lost = max(rounds * waiting, issuing) - max(waiting, issuing / min(self.blocks, target.sms))
        moving = costs.memory_latency + sum(self.moved) / costs.sm_bytes_per_cycle
        lost += (rounds - 1) * costs.memory_latency + costs.barrier
        return max(self.seconds, moving / target.clock_hz) + lost / target.clock_hz


@attrs.frozen(slots=False, eq=False)
class Sharing:
    """Branches of work, in blocks of so many threads."""

    works: tuple[tuple[Work, ...], ...]
    threads: int
    target: Target

    @cached_property
    def branches(self) -> list[Branch]:
        return [tuple(Guest(each.launch, self._at_once(each, len(row) > 1)) for each in row) for row in self.works]

    @cached_property
    def resident(self) -> int:
        """Blocks on an SM at once; 0 if not even one fits."""
        guests = [guest for branch in self.branches for guest in branch]
        registers = max(work.footprint.registers for branch in self.works for work in branch)
        blocks, _ = self.target.resident_blocks(self.threads, registers, max(guest.shared_bytes for guest in guests))
        picks_barrier = any(guest.at_once > 1 and _needs_barrier(guest.launch) for guest in guests)
        return min(blocks, _BARRIERS_PER_SM // _BARRIERS) if picks_barrier else blocks

    @cached_property
    def own_seconds(self) -> float:
        """Chains run beside the rest, which shares the memory's bandwidth and waits for it together."""
        if not self.resident:
            return math.inf
        latency = self.target.costs.memory_latency / self.target.clock_hz
        chains, spread = [0.0], latency
        for works, guests in zip(self.works, self.branches, strict=True):
            if len(works) > 1:
                chains.append(sum(w.seconds_in_one_block(g.at_once) for w, g in zip(works, guests, strict=True)))
            elif works[0].blocks:
                spread += max(works[0].seconds - latency, 1e-12) * self._slowdown(works[0], guests[0].at_once)
        return self.target.costs.launch_seconds + max(*chains, spread)

    def seconds(self, dims: Mapping[str, int]) -> float:
        """With the same blocks, at these sizes."""
        works = tuple(tuple(each if each.is_fixed else attrs.evolve(each, dims=dims) for each in b) for b in self.works)
        return attrs.evolve(self, works=works).own_seconds

    def _at_once(self, work: Work, is_chained: bool) -> int:
        launch = work.launch
        most = min(self.threads // launch.threads, _MOST_SHARED_BYTES // max(aligned_shared_bytes(launch), 1))
        if _needs_barrier(launch):
            most = min(most, _BARRIERS - 1)
        if launch.blocks.op == "const":  # a branch of its own first takes all the SMs
            most = min(most, work.blocks if is_chained else -(-work.blocks // self.target.sms))
        return max(most, 1)

    def _slowdown(self, work: Work, at_once: int) -> float:
        """With fewer of its blocks on an SM, fewer of its loads are in flight."""
        launch = work.launch
        alone, _ = self.target.resident_blocks(launch.threads, work.footprint.registers, launch.shared_bytes)
        if not work.is_fixed and work.dims is None:
            return 1 if alone <= self.resident * at_once else math.inf
        return max(min(alone, work.blocks / self.target.sms) / (self.resident * at_once), 1)


def _needs_barrier(launch: Launch) -> bool:
    return launch.threads > 32 and launch.shared_bytes > 0


def best_sharing(works: Sequence[Sequence[Work]], target: Target) -> Sharing:
    """Chains come first, so that they start first."""
    ordered = tuple(sorted(map(tuple, works), key=lambda branch: len(branch) == 1))
    return min((Sharing(ordered, n, target) for n in _block_sizes(ordered, target)), key=lambda each: each.own_seconds)


def _block_sizes(works: Sequence[Sequence[Work]], target: Target) -> Iterator[int]:
    yield (threads := max(work.launch.threads for branch in works for work in branch))
    registers = max(work.footprint.registers for branch in works for work in branch)
    while len(works[0]) > 1 and (threads := 2 * threads) <= min(
        target.threads_per_block, REGISTERS_PER_SM // registers
    ):
        yield threads
