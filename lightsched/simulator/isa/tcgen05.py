"""Tensor memory: allocation, loads, stores, copies, and the instructions that order them. Products are next door."""

from __future__ import annotations

import functools
from collections.abc import Callable

import attrs
import numpy as np

from lightsched.simulator.cluster import Block, Warpgroup
from lightsched.simulator.faults import Fault
from lightsched.simulator.isa.accesses import shared_address
from lightsched.simulator.isa.bulk import CHUNK
from lightsched.simulator.isa.decode import Op, Reader, Step, decodes
from lightsched.simulator.isa.descriptors import Chunks, read_chunks, tcgen05_chunks
from lightsched.simulator.isa.warp import require_whole_warps
from lightsched.simulator.memory.tensor_memory import split_address
from lightsched.simulator.ptx.syntax import Operand
from lightsched.simulator.races.barriers import Wait
from lightsched.simulator.races.tensor_order import BAND, LANES, Operation
from lightsched.simulator.threads import ThreadGroup
from lightsched.simulator.values import U16, U32, U64, WARP

# By shape: the lane and the column of register i of thread t.
_SHAPES: dict[str, Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]] = {
    "32x32b": lambda t, i: (t, i),
    "16x256b": lambda t, i: (t // 4 + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * (t % 4) + i % 2),
    "16x128b": lambda t, i: (t // 4 + 8 * (i % 2), 4 * (i // 2) + t % 4),
    "16x64b": lambda t, i: (t // 4 + 8 * (t % 2), 2 * i + t // 2 % 2),
    "16x32bx2": lambda t, i: (t % 16, i),
}
_REGISTERS_PER_REPEAT = {"16x256b": 4, "16x128b": 2}
_COPY_SHAPES = {"128x256b": (128, 32), "128x128b": (128, 16), "32x128b": (32, 16)}  # rows, and bytes of each


def takes_pairs(op: Op) -> bool:
    return op.require("cta_group::1", "cta_group::2") == "cta_group::2"


def blocks_served(warpgroup: Warpgroup, paired: bool, what: str) -> list[Block]:
    blocks = warpgroup.block.pair if paired else [warpgroup.block]
    for block in blocks:
        if not block.live_warps:
            raise Fault("early-exit", f"{what} for a pair with {block.name}, which has exited")
    return blocks


def by_one_thread(readers: list[Reader], issue: Callable[[Warpgroup, Operation, list[int]], None], verb: str) -> Step:
    """The step of an instruction that goes into its thread's pipeline."""

    def step(group: ThreadGroup) -> None:
        warpgroup: Warpgroup = group.team.order
        for warp, lanes, values in warpgroup.alike(group.mask, *[read(group) for read in readers]):
            if len(lanes) > 1:
                raise Fault("tcgen05", f"{len(lanes)} lanes of the warp each issue the same {verb}", int(lanes[0]))
            issue(warpgroup, warpgroup.tensor_clocks.issue(verb, warp, int(lanes[0]) % WARP), values)

    return step


def read_shared(block: Block, chunks: Chunks, operation: Operation, size: int = CHUNK) -> np.ndarray:
    assert operation.queue is not None
    agent, time = operation.queue.agent, operation.queue.issued
    block.obligations[agent] = time, block.cluster.agents.names[agent]
    return read_chunks(block, chunks, operation.verb, operation.clock, agent, time, size)


def _by_warp(group: ThreadGroup, *readers: Reader) -> list[tuple[int, list[int]]]:
    """Each warp that runs a warp-wide instruction, with its operands."""
    require_whole_warps(group)
    found = list(group.team.order.alike(group.mask, *[read(group) for read in readers]))
    for _, lanes, _ in found:
        if len(lanes) != WARP:
            raise Fault("divergence", "the lanes of the warp disagree on an address or a count", int(lanes[0]))
    return [(warp, values) for warp, _, values in found]


@attrs.define
class _Request:
    """One block's half of an allocation or a release."""

    what: str
    block: Block
    clock: np.ndarray
    is_met: bool = False


def _meet_peer(group: ThreadGroup, warp: int, paired: bool, what: str) -> list[_Request]:
    """The requests of all blocks served, or none if the group is parked until the peer makes its own."""
    warpgroup: Warpgroup = group.team.order
    own = _Request(what, warpgroup.block, warpgroup.clocks[warp].copy())
    if not paired:
        return [own]
    waiting = blocks_served(warpgroup, paired, what)[0].pair_requests
    warpgroup.block.cluster.events += 1
    if not waiting:
        waiting.append(own)
        group.wait = Wait(lambda: own.is_met, lambda: f"the other block of the pair to join its {what}")
        return []
    other = waiting.pop()
    if other.block is own.block or other.what != what:
        raise Fault("tensor-memory", f"{what} meets {other.what} of {other.block.name}, not its like in the peer")
    other.is_met = True
    return [own, other]


@decodes("tcgen05.alloc")
def _allocate(op: Op) -> Step:
    op.ignore("sync", "aligned")
    paired, read_count = takes_pairs(op), op.reader(op.operands[1], U32)
    read_target = shared_address(op, op.operands[0], bool(op.take("shared::cta")))

    def step(group: ThreadGroup) -> None:
        team = group.team
        for warp, (target, count) in _by_warp(group, read_target, read_count):
            address = team.order.block.tensor_memory.allocate(count)
            lane = np.arange(team.width) == warp * WARP
            index = team.shared.index(np.uint32(target), lane, 4, "tcgen05.alloc's store")
            team.order.write(index, lane, 4, whole_warp=True)
            team.shared.store(index, lane, 4, np.uint32(address), team.shape)
            team.order.sync_warp(lane)
            _meet_peer(group, warp, paired, f"tcgen05.alloc of {count} columns")

    return step


@decodes("tcgen05.dealloc")
def _deallocate(op: Op) -> Step:
    op.ignore("sync", "aligned")
    paired, readers = takes_pairs(op), [op.reader(operand, U32) for operand in op.operands]

    def step(group: ThreadGroup) -> None:
        for warp, (address, count) in _by_warp(group, *readers):
            columns = group.team.order.block.tensor_memory.allocation(address, count)
            # A GPU need not hold the first block back, so each must itself know that both are done.
            requests = _meet_peer(group, warp, paired, f"tcgen05.dealloc of {count} columns at {address}")
            for memory in (request.block.tensor_memory for request in requests):
                for request in requests:
                    operation = Operation(f"tcgen05.dealloc by {request.block.name}", request.clock)
                    memory.records.check_idle(operation, columns)
                memory.free(columns)

    return step


@decodes("tcgen05.relinquish_alloc_permit")
def _relinquish(op: Op) -> Step:
    op.ignore("sync", "aligned")
    takes_pairs(op)

    def step(group: ThreadGroup) -> None:
        require_whole_warps(group)
        group.team.order.block.tensor_memory.may_allocate = False

    return step


@attrs.frozen
class _Footprint:
    """The cells of a warp's load or store, counted from its address."""

    verb: str
    cells: np.ndarray  # flat indices by register and thread
    lanes: int
    runs: tuple[tuple[int, int], ...]  # of columns: the first and the count
    packed: bool  # a register has the low halves of a cell and of the next column's

    def locate(self, warpgroup: Warpgroup, warp: int, address: int) -> tuple[np.ndarray, list[slice], slice]:
        """The flat indices, the runs of columns and the bands."""
        lane, column = split_address(address)
        if lane // WARP != warp or lane % self.lanes:
            own = f"lanes {WARP * warp} to {WARP * warp + WARP - 1}"
            why = f"{self.verb} of {self.lanes} lanes from lane {lane}, by a warp that reaches only {own}"
            raise Fault("out-of-bounds", why, warp * WARP)
        runs = [warpgroup.block.tensor_memory.columns(column + at, count, self.verb) for at, count in self.runs]
        return self.cells + (column * LANES + lane), runs, slice(lane // BAND, (lane + self.lanes) // BAND)


@functools.cache
def _footprint(verb: str, shape: str, registers: int, second_half: int, packed: bool) -> _Footprint:
    thread = np.arange(WARP)
    lane, column = _SHAPES[shape](thread, np.arange(registers)[:, None])
    width = (int(column.max()) + 1) << packed
    cells = ((column << packed) + second_half * (thread >= 16)) * LANES + lane
    return _Footprint(verb, cells, int(shape[:2]), tuple((at, width) for at in sorted({0, second_half})), packed)


def _transfer(op: Op, registers: Operand, immediate: Operand, packing: str) -> tuple[_Footprint, tuple[Operand, ...]]:
    op.ignore("sync", "aligned")
    shape, parts = op.require(*_SHAPES), registers if isinstance(registers, tuple) else (registers,)
    op.require(f"x{len(parts) // _REGISTERS_PER_REPEAT.get(shape, 1)}")
    second_half = op.constant(immediate) if shape == "16x32bx2" else 0
    return _footprint(op.name, shape, len(parts), second_half, bool(op.take(packing))), parts


@decodes("tcgen05.ld")
def _load(op: Op) -> Step:
    footprint, parts = _transfer(op, op.operands[0], op.operands[-1], "pack::16b")
    slots, read_address = [op.slot(part) for part in parts], op.address(op.operands[1], U32)

    def step(group: ThreadGroup) -> None:
        warpgroup: Warpgroup = group.team.order
        memory, values = warpgroup.block.tensor_memory, np.zeros((len(slots), group.team.width), U32)
        for warp, (address,) in _by_warp(group, read_address):
            cells, runs, bands = footprint.locate(warpgroup, warp, address)
            operation = warpgroup.tensor_clocks.issue(footprint.verb, warp, "ld")
            for columns in runs:
                memory.records.read(operation, columns, bands)
            words = memory.cells.take(cells)
            if footprint.packed:
                words = words & 0xFFFF | memory.cells.take(cells + LANES) << 16
            values[:, warp * WARP : (warp + 1) * WARP] = words
        for slot, value in zip(slots, values, strict=True):
            group.registers[slot] = value

    return step


@decodes("tcgen05.st")
def _store(op: Op) -> Step:
    footprint, parts = _transfer(op, op.operands[-1], op.operands[1], "unpack::16b")
    readers, read_address = [op.reader(part, U32) for part in parts], op.address(op.operands[0], U32)

    def step(group: ThreadGroup) -> None:
        warpgroup: Warpgroup = group.team.order
        memory, values = warpgroup.block.tensor_memory, np.empty((len(readers), group.team.width), U32)
        for number, read in enumerate(readers):
            values[number] = read(group)
        for warp, (address,) in _by_warp(group, read_address):
            cells, runs, bands = footprint.locate(warpgroup, warp, address)
            operation = warpgroup.tensor_clocks.issue(footprint.verb, warp, "st")
            for columns in runs:
                memory.records.write(operation, columns, bands)
            words = values[:, warp * WARP : (warp + 1) * WARP]
            if footprint.packed:
                memory.cells.put(cells + LANES, words >> 16)
            memory.cells.put(cells, words & 0xFFFF if footprint.packed else words)

    return step


@decodes("tcgen05.cp")
def _copy(op: Op) -> Step:
    """In a pair, each block copies from its own shared memory."""
    paired, (rows, row_bytes) = takes_pairs(op), _COPY_SHAPES[op.require(*_COPY_SHAPES)]
    if rows < LANES:
        op.require("warpx4")

    def issue(warpgroup: Warpgroup, operation: Operation, values: list[int]) -> None:
        lane, column = split_address(values[0])
        if lane:
            raise Fault("out-of-bounds", f"tcgen05.cp writes all lanes, but starts at lane {lane}")
        chunks = tcgen05_chunks(values[1], rows, True, 1, row_bytes)
        for block in blocks_served(warpgroup, paired, op.name):
            memory = block.tensor_memory
            columns = memory.columns(column, row_bytes // 4, op.name)
            words = read_shared(block, chunks, operation).view(U32).reshape(rows, -1)
            memory.records.write(operation, columns, slice(None))
            memory.cells[columns].reshape(-1, LANES // rows, rows)[...] = words.T[:, None]

    return by_one_thread([op.address(op.operands[0], U32), op.reader(op.operands[1], U64)], issue, op.name)


@decodes("tcgen05.commit")
def _commit(op: Op) -> Step:
    """It arrives at once. Only those who wait for that phase learn that the products are done."""
    op.require("mbarrier::arrive::one")
    paired, multicast = takes_pairs(op), op.take("multicast::cluster")
    readers = [shared_address(op, op.operands[0], bool(op.take("shared::cluster")))]
    readers += [op.reader(op.operands[1], U16)] if multicast else []

    def step(group: ThreadGroup) -> None:
        warpgroup: Warpgroup = group.team.order
        blocks_served(warpgroup, paired, op.name)
        for warp, lanes, (address, *ranks) in warpgroup.alike(group.mask, *[read(group) for read in readers]):
            owner, offset = warpgroup.block.locate(address)
            warpgroup.tensor_clocks.fence_before(warp)
            for lane in lanes.tolist():
                clock = warpgroup.release(warp)
                warpgroup.tensor_clocks.cover(clock, warp, lane % WARP)
                for block in owner.cluster.multicast(ranks[0]) if multicast else [owner]:
                    barrier = block.mbarrier(offset, clock)
                    warpgroup.note_arrival(block, warp, clock)
                    barrier.arrive(1, clock)

    return step


@decodes("tcgen05.wait::ld", "tcgen05.wait::st")
def _wait(op: Op) -> Step:
    op.ignore("sync", "aligned")
    key = op.name[-2:]

    def step(group: ThreadGroup) -> None:
        require_whole_warps(group)
        for warp in group.team.order.warps(group.mask):
            group.team.order.tensor_clocks.wait(warp, key)

    return step


@decodes("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync")
def _fence(op: Op) -> Step:
    is_before = "before" in op.name

    def step(group: ThreadGroup) -> None:
        clocks = group.team.order.tensor_clocks
        for warp in group.team.order.warps(group.mask):
            (clocks.fence_before if is_before else clocks.fence_after)(warp)

    return step
