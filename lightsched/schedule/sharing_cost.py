"""The shape of a shared launch, and its time by the cost model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import islice

import attrs

from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.stripes import WHOLE, narrowest_stripe
from lightsched.ir.expr import Buffer, symbols_of
from lightsched.ir.traverse import postorder
from lightsched.kernels.codegen.sharing import Branch, Guest, aligned_shared_bytes, blocks_of, held_bytes
from lightsched.plan import Footprint, Launch
from lightsched.schedule.scheduled import bytes_moved, modelled_seconds
from lightsched.target import Target
from lightsched.target.target import LANES_PER_SM, REGISTERS_PER_SM

_MOST_SHARED_BYTES = 48 * 1024  # more would take from the L1 cache, on which these kernels rely
_BARRIERS = 16  # of a block; one that picks its barrier at run time is given all of them
_BARRIERS_PER_SM = 64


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

    def blocks_in(self, stripe: Fraction) -> int:
        territory = self.footprint.territory
        return territory.blocks_in(stripe) if territory and stripe < 1 else self.blocks

    def seconds_in_chain(self, guest: Guest, copies: int = 1) -> float:
        """On an SM that runs so many stripes, or so many copies of the only one."""
        costs, target, rounds = self.target.costs, self.target, -(-guest.length // guest.at_once)
        share = copies * guest.length / self.blocks
        issuing = share * self.instructions / LANES_PER_SM
        waiting = self.instructions / (self.blocks * self.launch.threads) * costs.instruction_latency
        lost = max(rounds * waiting, issuing) - max(waiting, issuing / share / min(self.blocks, target.sms))
        moving = costs.memory_latency + share * sum(self.moved) / costs.sm_bytes_per_cycle
        lost += (rounds - 1) * costs.memory_latency + costs.barrier
        return max(self.seconds, moving / target.clock_hz) + lost / target.clock_hz


@attrs.frozen(slots=False, eq=False)
class Sharing:
    """Branches of work, in blocks of so many threads."""

    works: tuple[tuple[Work, ...], ...]
    stripes: tuple[Fraction, ...]  # of each branch: the part of its chain that one block runs
    threads: int
    target: Target

    @cached_property
    def branches(self) -> list[Branch]:
        return [
            tuple(self._guest(work, work.blocks_in(stripe) if self._is_chain(row) else 0) for work in row)
            for row, stripe in zip(self.works, self.stripes, strict=True)
        ]

    @cached_property
    def shared_bytes(self) -> int:
        return max(guest.shared_bytes for branch in self.branches for guest in branch)

    def _is_chain(self, works: Sequence[Work]) -> bool:
        return len(works) > 1

    @cached_property
    def resident(self) -> int:
        """Blocks on an SM at once; 0 if not even one fits."""
        guests = [guest for branch in self.branches for guest in branch]
        registers = max(work.footprint.registers for branch in self.works for work in branch)
        blocks, _ = self.target.resident_blocks(self.threads, registers, self.shared_bytes)
        picks_barrier = any(guest.at_once > 1 and _needs_barrier(guest.launch) for guest in guests)
        return min(blocks, _BARRIERS_PER_SM // _BARRIERS) if picks_barrier else blocks

    @cached_property
    def own_seconds(self) -> float:
        """Chains run beside the rest, which shares the memory's bandwidth and waits for it together."""
        if not self.resident:
            return math.inf
        latency = self.target.costs.memory_latency / self.target.clock_hz
        chains, spread = [0.0], latency
        for works, guests, stripe in zip(self.works, self.branches, self.stripes, strict=True):
            if len(works) > 1:
                copies = math.ceil(blocks_of(guests).value / self.target.sms)
                times = (self._seconds_in_chain(w, g, copies) for w, g in zip(works, guests, strict=True))
                chains.append(sum(times))
            if len(works) == 1 or stripe < 1:
                for work, guest in (pair for pair in zip(works, guests, strict=True) if pair[0].blocks):
                    spread += max(work.seconds - latency, 1e-12) * self._slowdown(work, guest.at_once)
        return self.target.costs.launch_seconds + max(*chains, spread)

    def seconds(self, dims: Mapping[str, int]) -> float:
        """With the same blocks, at these sizes."""
        works = tuple(tuple(each if each.is_fixed else attrs.evolve(each, dims=dims) for each in b) for b in self.works)
        return attrs.evolve(self, works=works).own_seconds

    def _seconds_in_chain(self, work: Work, guest: Guest, copies: int) -> float:
        return work.seconds_in_chain(guest, copies) + work.seconds * (self._slowdown(work, guest.at_once) - 1)

    def _guest(self, work: Work, length: int) -> Guest:
        launch = work.launch
        most = min(self.threads // launch.threads, _MOST_SHARED_BYTES // max(aligned_shared_bytes(launch), 1))
        if _needs_barrier(launch):
            most = min(most, _BARRIERS - 1)
        if launch.blocks.op == "const":  # a branch of its own first takes all the SMs
            most = min(most, length or -(-work.blocks // self.target.sms))
        return Guest(launch, max(most, 1), length)

    def _slowdown(self, work: Work, at_once: int) -> float:
        """With fewer of its blocks on an SM, fewer of its loads are in flight."""
        launch = work.launch
        alone, _ = self.target.resident_blocks(launch.threads, work.footprint.registers, launch.shared_bytes)
        if not work.is_fixed and work.dims is None:
            return 1 if alone <= self.resident * at_once else math.inf
        return max(min(alone, work.blocks / self.target.sms) / (self.resident * at_once), 1)


@attrs.frozen(slots=False, eq=False)
class Repeating(Sharing):
    """A prologue, which every block repeats, and one main launch. The blocks stay until all of that is done."""

    @cached_property
    def shared_bytes(self) -> int:
        held = sum(held_bytes(buffer) for work in self.works[0] for buffer in work.launch.writes)
        return held + max(guest.shared_bytes for branch in self.branches for guest in branch)

    def _is_chain(self, works: Sequence[Work]) -> bool:
        return works is self.works[0]

    @property
    def blocks(self) -> int:
        return min(-(-self.works[1][0].blocks // self.branches[1][0].at_once), self.resident * self.target.sms)

    @cached_property
    def own_seconds(self) -> float:
        target, (prologue, (main,)), (guests, (host,)) = self.target, self.works, self.branches
        if not self.resident or self.shared_bytes > min(target.shared_per_block, _MOST_SHARED_BYTES):
            return math.inf
        neighbours = -(-self.blocks // target.sms)  # blocks that repeat it on one SM
        first = sum(w.seconds_in_chain(g, neighbours) for w, g in zip(prologue, guests, strict=True))
        first = max(first, self.blocks * sum(work.moved[0] for work in prologue) / target.l2_bandwidth)
        return target.costs.launch_seconds + first + main.seconds * self._slowdown(main, host.at_once)


def _needs_barrier(launch: Launch) -> bool:
    return launch.threads > 32 and launch.shared_bytes > 0


def best_sharing(works: Sequence[Sequence[Work]], target: Target) -> Sharing:
    """Chains come first, so that they start first."""
    ordered = tuple(sorted(map(tuple, works), key=lambda branch: len(branch) == 1))
    sizes = islice(_block_sizes(ordered, target), 1 if ordered[0][0].footprint.takes_block else None)
    stripes = tuple(map(_stripe, ordered))
    return min((Sharing(ordered, stripes, threads, target) for threads in sizes), key=lambda each: each.own_seconds)


def _stripe(branch: Sequence[Work]) -> Fraction:
    territories = [each for work in branch if (each := work.footprint.territory)]
    if len(branch) == 1 or len(territories) < len(branch):
        return WHOLE
    places = ({a: n for n, a in enumerate(work.launch.arguments) if isinstance(a, Buffer)} for work in branch)
    written = {buffer for work in branch for buffer in work.launch.writes}
    return narrowest_stripe(list(zip(territories, places, strict=True)), written)


def best_repeating(prologue: Sequence[Work], main: Work, target: Target) -> Repeating:
    works = tuple(prologue), (main,)
    options = (Repeating(works, (WHOLE, WHOLE), threads, target) for threads in _block_sizes(works, target))
    return min(options, key=lambda each: each.own_seconds)


def _block_sizes(works: Sequence[Sequence[Work]], target: Target) -> Iterator[int]:
    yield (threads := max(work.launch.threads for branch in works for work in branch))
    registers = max(work.footprint.registers for branch in works for work in branch)
    while (threads := 2 * threads) <= min(target.threads_per_block, REGISTERS_PER_SM // registers):
        yield threads
