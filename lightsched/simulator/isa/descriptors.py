"""Matrices in shared memory, as the descriptors of wgmma and tcgen05 lay them out."""

from __future__ import annotations

import functools

import numpy as np

from lightsched.simulator.cluster import Block
from lightsched.simulator.faults import Fault
from lightsched.simulator.isa.bulk import CHUNK, swizzle
from lightsched.simulator.memory.space import SHARED_BASE
from lightsched.simulator.races.clock_order import Access
from lightsched.simulator.values import ITEM

K_BYTES = 32  # of one instruction
_SWIZZLE_BYTES = (CHUNK, 128, 64, 32)  # by the top two bits of a descriptor
_BASE_OFFSET = 7 << 49
_TCGEN05_VERSION = 1 << 46
_TCGEN05_FIXED_BITS = 3 << 14 | 3 << 30 | 7 << 46 | 0x1FF << 52

Chunks = tuple[np.ndarray, int, int]  # indices of 16-byte chunks in row-major order, the least and the greatest


@functools.lru_cache(maxsize=1024)
def matrix_chunks(descriptor: int, rows: int, k_major: bool, item_size: int, k_bytes: int = K_BYTES) -> Chunks:
    """A K-major matrix has `rows` rows of `k_bytes`. An MN-major one has a row for each k, of `rows` elements."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = _SWIZZLE_BYTES[descriptor >> 62]
    if descriptor & _BASE_OFFSET:
        raise Fault("unsupported", "the simulator does not model a descriptor's base offset")
    if k_major:
        row, half = np.arange(rows)[:, None], np.arange(k_bytes // CHUNK)
        address = row // 8 * stride + row % 8 * width + half * (leading if width == CHUNK else CHUNK)
    else:
        k, across = np.arange(k_bytes // item_size)[:, None], np.arange(0, item_size * rows, CHUNK)
        along_k, along_rows = (leading, stride) if width == CHUNK else (stride, leading)
        address = k // 8 * along_k + k % 8 * width + across // width * along_rows + across % width
    index = (swizzle(start + address, width).reshape(-1) - SHARED_BASE) // CHUNK
    return index, int(index.min()), int(index.max())


def tcgen05_chunks(descriptor: int, rows: int, k_major: bool, item_size: int, k_bytes: int = K_BYTES) -> Chunks:
    what, mode = f"the shared-memory descriptor {descriptor:#018x}", descriptor >> 61
    if not descriptor & _TCGEN05_VERSION:
        raise Fault("tcgen05", f"{what} has bit 46 clear")
    if descriptor & _TCGEN05_FIXED_BITS != _TCGEN05_VERSION:
        raise Fault("tcgen05", f"{what} has reserved bits set")
    if mode in (3, 5, 7) or (mode == 1) != (item_size == 4 and not k_major):
        raise Fault("tcgen05", f"{what} has the swizzle {mode}, which is illegal for this operand")
    if mode == 1:
        raise Fault("unsupported", "the simulator does not model MN-major tf32")
    # The base offset is a phase of the swizzle, so it means nothing without one.
    return matrix_chunks(descriptor if mode else descriptor & ~_BASE_OFFSET, rows, k_major, item_size, k_bytes)


def read_chunks(
    block: Block, chunks: Chunks, reader: str, clock: np.ndarray, agent: int, time: int, size: int = CHUNK
) -> np.ndarray:
    """The first `size` bytes of each chunk. The read is ordered after `clock`, and stamped with `agent` and `time`."""
    index, least, greatest = chunks
    block.check_range(least * CHUNK, (greatest + 1 - least) * CHUNK, CHUNK, f"a {reader} operand")
    index = index * (CHUNK // size)
    block.records.check_read(Access(f"{reader}'s read", index, size, clock[None]), asynchronous=True)
    block.records.note_read(index, size, agent, time)
    return block.shared.data.view(ITEM[size])[0].take(index)
