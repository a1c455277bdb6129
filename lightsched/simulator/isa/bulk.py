"""TMA: tiled, im2col and linear bulk copies between global and shared memory, and bulk groups.

A copy moves its bytes at once, in 16-byte chunks. Its stamp is what makes it asynchronous: a load is covered only
by a wait on its mbarrier's phase, and a store's read only by a wait on its bulk group.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import attrs
import numpy as np

from lightsched.simulator.cluster import Block, Warpgroup
from lightsched.simulator.counters import SECTOR_BYTES
from lightsched.simulator.faults import Fault
from lightsched.simulator.isa.accesses import load
from lightsched.simulator.isa.decode import Op, Reader, Step, decodes, no_effect
from lightsched.simulator.memory.space import LOCAL_REGION, REGION_SHIFT, SHARED_BASE
from lightsched.simulator.memory.tensor_map import CORNER_BITS, MAP_BYTES, DecodedTensorMap, decode_tensor_map
from lightsched.simulator.ptx.syntax import Address
from lightsched.simulator.races.clock_order import ASYNCHRONOUS, Access
from lightsched.simulator.threads import Team, ThreadGroup
from lightsched.simulator.values import ITEM, S32, U8, U16, U32, U64, WARP, spread

CHUNK = 16
_DIMENSIONS = ("1d", "2d", "3d", "4d", "5d")


def swizzle(address: np.ndarray, width: int) -> np.ndarray:
    """The permutation of shared addresses that TMA and wgmma have in common."""
    return address ^ (address >> 3 & width - CHUNK)


@attrs.frozen
class _Region:
    """The global side of a copy, chunk by chunk in the order of shared memory before the swizzle."""

    addresses: np.ndarray
    inside: np.ndarray  # how many leading bytes of each chunk are within the tensor
    swizzle_bytes: int = CHUNK
    alignment: int = CHUNK  # that the shared address needs

    def chunks_at(self, block: Block, offset: int, what: str) -> np.ndarray:
        block.check_range(offset, CHUNK * len(self.addresses), self.alignment, what)
        return _chunks(offset, len(self.addresses), self.swizzle_bytes)


@functools.lru_cache(maxsize=256)
def _chunks(offset: int, count: int, swizzle_bytes: int) -> np.ndarray:
    return (swizzle(SHARED_BASE + offset + CHUNK * np.arange(count), swizzle_bytes) - SHARED_BASE) // CHUNK


def _read_map(team: Team, address: int) -> DecodedTensorMap:
    if address % 64:
        raise Fault("misaligned", "a tensor map must be aligned to 64 bytes")
    if address >> REGION_SHIFT == LOCAL_REGION:
        raise Fault("tensor-map", "the tensor map is in local memory; is its parameter __grid_constant__?")
    pieces = np.uint64(address) + np.arange(team.width, dtype=U64) % (MAP_BYTES // CHUNK) * CHUNK
    return decode_tensor_map(load(team, "generic", pieces, None, CHUNK).tobytes()[:MAP_BYTES])


def _box(tensor: DecodedTensorMap, coords: list[int], tap: list[int], is_store: bool) -> _Region:
    """`tap` has the offsets of an im2col load."""
    row_bytes = tensor.box[0] * tensor.item_size
    if bool(tap) != bool(tensor.im2col):
        raise Fault("tensor-map", "the instruction's mode, tiled or im2col, is not that of the map")
    if len(coords) != len(tensor.dims):
        raise Fault("tensor-map", f"{len(coords)} coordinates for a map of rank {len(tensor.dims)}")
    if coords[0] * tensor.item_size % CHUNK:
        raise Fault("misaligned", f"the box at {tuple(coords)} does not start on a 16-byte boundary")
    if is_store and min(coords) < 0:
        raise Fault("out-of-bounds", f"a TMA store may not start at negative coordinates: {tuple(coords)}")
    if tensor.swizzle_bytes not in (CHUNK, row_bytes):
        raise Fault("unsupported", "the simulator does not model a box narrower than its swizzle")
    offsets = coords[0] * tensor.item_size + np.arange(0, row_bytes, CHUNK)
    inside = np.minimum(np.maximum(tensor.dims[0] * tensor.item_size - offsets, 0), CHUNK) * (offsets >= 0)
    if tap:
        rows = _pixels(tensor, coords, tap)
    else:
        rows = np.indices(tensor.box[:0:-1]).reshape(len(coords) - 1, math.prod(tensor.box[1:])).T[:, ::-1]
        rows = rows + np.array(coords[1:], np.int64)
    offsets = ((rows @ np.array(tensor.strides[1:], np.int64))[:, None] + offsets).reshape(-1)
    inside = np.outer(((rows >= 0) & (rows < tensor.dims[1:])).all(axis=1), inside).reshape(-1)
    addresses = offsets.view(U64) + np.uint64(tensor.address)
    return _Region(addresses, inside, tensor.swizzle_bytes, 8 * tensor.swizzle_bytes)


def _pixels(tensor: DecodedTensorMap, coords: list[int], tap: list[int]) -> np.ndarray:
    """The coordinates, but for the channel, of each pixel. Windows go along W, then H and D, then the images."""
    if max(tap) >> CORNER_BITS[len(coords)]:
        raise Fault("out-of-bounds", f"the im2col offsets {tuple(tap)} do not fit {CORNER_BITS[len(coords)]} bits")
    carried, coordinates = np.arange(tensor.box[1]), []
    for start, offset, size, lower, upper, step in zip(coords[1:], tap, tensor.dims[1:], *tensor.im2col, strict=False):
        starts = range(lower, size + upper, step)
        if start not in starts:
            raise Fault("out-of-bounds", f"no window of the im2col map starts at {tuple(coords)}")
        carried, position = np.divmod(carried + starts.index(start), len(starts))
        coordinates.append(lower + position * step + offset)
    return np.stack([*coordinates, coords[-1] + carried], axis=1)


_RegionMaker = Callable[[Team, list[int]], _Region]


def _global_side(op: Op, operand: Address, is_store: bool) -> tuple[list[Reader], _RegionMaker]:
    """Readers of the operands that say what to copy, and a function from their values to the region."""
    if op.name.endswith("tensor"):
        op.ignore("tile")
        if _DIMENSIONS.index(op.require(*_DIMENSIONS)) + 1 != len(operand.coordinates):
            op.refuse()

        rank, tap = len(operand.coordinates), []
        if not is_store and op.take("im2col"):
            tap = [op.reader(item, U16) for item in op.operands[3]]
            op.operands = [*op.operands[:3], *op.operands[4:]]
            if len(tap) != rank - 2:
                op.refuse()

        def box(team: Team, values: list[int]) -> _Region:
            (address, *coords), maps = values, team.launch.tensor_maps
            if address not in maps:
                maps[address] = _read_map(team, address)
            return _box(maps[address], coords[:rank], coords[rank:], is_store)

        return [op.address(operand, U64), *(op.reader(item, S32) for item in operand.coordinates), *tap], box

    def line(team: Team, values: list[int]) -> _Region:
        address, nbytes = values
        if nbytes % CHUNK or not 0 < nbytes <= team.shared.size:
            raise Fault("misaligned", f"a bulk copy of {nbytes} bytes: it must be a multiple of 16 that fits")
        return _Region(np.uint64(address) + np.arange(0, nbytes, CHUNK, dtype=U64), np.full(nbytes // CHUNK, CHUNK))

    read_size = op.reader(op.operands[2], U32)
    op.operands = [*op.operands[:2], *op.operands[3:]]
    return [op.address(operand, U64), read_size], line


def _count(team: Team, region: _Region, is_store: bool) -> None:
    if team.tally:
        sectors = np.unique(region.addresses[region.inside > 0] // SECTOR_BYTES).size
        team.tally.transfer(sectors, int(region.inside.sum()), is_store)


def _fetch(team: Team, lane: int, region: _Region) -> np.ndarray:
    """The chunks of a region, with zeros outside the tensor."""
    _count(team, region, is_store=False)
    thread, inside = spread(team.numbers[lane], region.addresses.shape), region.inside
    if inside.min() == CHUNK:
        return team.launch.globals.load(region.addresses, None, CHUNK, thread)
    if not inside.any():
        return np.zeros(len(inside), ITEM[CHUNK])
    chunks = team.launch.globals.load(region.addresses, inside > 0, CHUNK, thread, valid=inside)
    return (chunks[:, None].view(U8) * (np.arange(CHUNK) < inside[:, None])).view(ITEM[CHUNK])[:, 0]


def _deliver(team: Team, lane: int, region: _Region, chunks: np.ndarray) -> None:
    """Stores the chunks that are inside the tensor."""
    _count(team, region, is_store=True)
    whole = region.inside == CHUNK
    if ((region.inside > 0) & ~whole).any():
        raise Fault("out-of-bounds", "a TMA store writes whole 16-byte chunks, and the tensor's rows end inside one")
    if len(addresses := region.addresses[whole]):
        team.launch.globals.store(addresses, None, CHUNK, spread(team.numbers[lane], addresses.shape), chunks[whole])


def _for_each_thread(readers: list[Reader], copy: Callable[[Warpgroup, int, list[int]], None]) -> Step:
    def step(group: ThreadGroup) -> None:
        warpgroup: Warpgroup = group.team.order
        warpgroup.block.cluster.events += 1
        for _, lanes, values in warpgroup.alike(group.mask, *[read(group) for read in readers]):
            for lane in lanes.tolist():
                try:
                    copy(warpgroup, lane, values)
                except Fault as fault:
                    raise Fault(fault.kind, fault.message, lane) from None

    return step


@decodes("cp.async.bulk", "cp.async.bulk.tensor")
def _bulk_copy(op: Op) -> Step:
    op.ignore("L2::cache_hint")
    op.require("global")
    op.require("shared::cta", "shared::cluster")
    return _bulk_store(op) if op.take("bulk_group") else _bulk_load(op)


def _bulk_load(op: Op) -> Step:
    op.require("mbarrier::complete_tx::bytes")
    source_readers, make_region = _global_side(op, op.operands[1], is_store=False)
    multicast, paired = op.take("multicast::cluster"), op.take("cta_group::1", "cta_group::2") == "cta_group::2"
    read_ranks: Reader = op.reader(op.operands[3], U16) if multicast else lambda group: np.uint16(0)

    def copy(warpgroup: Warpgroup, lane: int, values: list[int]) -> None:
        target, barrier_address, ranks, *source = values
        region, clock = make_region(warpgroup.team, source), warpgroup.clocks[lane // WARP]
        (block, offset), (barrier_block, barrier_offset) = map(warpgroup.block.locate, (target, barrier_address))
        receivers = block.cluster.multicast(ranks) if multicast else [block]
        if barrier_block not in (block.pair if paired else [block]):
            raise Fault("mbarrier", "the mbarrier is not in the block that receives the data")
        chunks = _fetch(warpgroup.team, lane, region)
        for receiver in receivers:
            index = region.chunks_at(receiver, offset, "a TMA load")
            # In each pair that receives, the address of the mbarrier picks the even or the odd block.
            signalled = receiver.pair[barrier_block.rank % 2] if paired else receiver
            barrier = signalled.mbarrier(barrier_offset, clock)
            verb = "TMA load" if receiver is warpgroup.block else f"TMA load into {receiver.name}"
            receiver.check_write(Access(verb, index, CHUNK, clock[None]))
            receiver.records.note_write(index, CHUNK, barrier.agent, barrier.phase + 1, ASYNCHRONOUS, needs_fence=False)
            receiver.shared.data.view(ITEM[CHUNK])[0, index] = chunks
            for party in (receiver, signalled):
                party.obligations[barrier.agent] = barrier.phase + 1, f"a TMA load on {barrier.name}"
            barrier.expect(-CHUNK * len(index))

    readers = [op.address(op.operands[0], U32), op.address(op.operands[2], U32), read_ranks, *source_readers]
    return _for_each_thread(readers, copy)


def _bulk_store(op: Op) -> Step:
    target_readers, make_region = _global_side(op, op.operands[0], is_store=True)

    def copy(warpgroup: Warpgroup, lane: int, values: list[int]) -> None:
        region, warp, block = make_region(warpgroup.team, values[1:]), lane // WARP, warpgroup.block
        index = region.chunks_at(block, block.own_offset(values[0]), "a TMA store")
        # What lies outside the tensor goes nowhere, so it need not have been written.
        used = index[region.inside > 0]
        block.records.check_read(Access("TMA store's read", used, CHUNK, warpgroup.clocks[warp][None]), True)
        warpgroup.stores_issued[warp] += 1
        agent, time = warpgroup.store_agents[warp], warpgroup.stores_issued[warp]
        warpgroup.stores.append((lane, int(warpgroup.store_commits[lane]), time))
        block.records.note_read(used, CHUNK, agent, time)
        block.obligations[agent] = time, f"{block.cluster.agents.names[agent]} to finish reading shared memory"
        _deliver(warpgroup.team, lane, region, block.shared.data.view(ITEM[CHUNK])[0, index])

    return _for_each_thread([op.address(op.operands[1], U32), *target_readers], copy)


@decodes("cp.async.bulk.prefetch")
def _prefetch(op: Op) -> Step:
    op.ignore("tensor", "L2", "global", "tile", "L2::cache_hint", *_DIMENSIONS)
    return no_effect


@decodes("cp.async.bulk.commit_group")
def _commit_group(op: Op) -> Step:
    def step(group: ThreadGroup) -> None:
        warpgroup: Warpgroup = group.team.order
        warpgroup.store_commits[warpgroup.lanes(group.mask)] += 1

    return step


@decodes("cp.async.bulk.wait_group")
def _wait_group(op: Op) -> Step:
    op.ignore("read")
    allowed = op.constant(op.operands[0])

    def step(group: ThreadGroup) -> None:
        warpgroup: Warpgroup = group.team.order
        waiting = set(warpgroup.lanes(group.mask).tolist())
        warpgroup.stores = [
            (lane, commits, time)
            for lane, commits, time in warpgroup.stores
            if lane not in waiting or commits >= warpgroup.store_commits[lane] - allowed
        ]
        for warp in warpgroup.warps(group.mask):
            unfinished = [time for lane, _, time in warpgroup.stores if lane // WARP == warp]
            done = min(unfinished, default=warpgroup.stores_issued[warp] + 1) - 1
            warpgroup.clocks[warp, warpgroup.store_agents[warp]] = done

    return step
