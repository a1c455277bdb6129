"""The shared memory of a batch of blocks, and the local memory of its threads: data, bounds and alignment."""

from __future__ import annotations

import numpy as np

from lightsched.integers import round_up
from lightsched.simulator.faults import Fault
from lightsched.simulator.memory.space import SHARED_BASE
from lightsched.simulator.values import ITEM, Mask, Value, collapse, first_where, spread, varies_by_block

# As on a GPU, a shared address holds its block's rank in the cluster from this bit up.
RANK_SHIFT = 24


def item_index(offset: Value, mask: Mask, size: int, limit: int, verb: str, space: str) -> Value:
    """Checks unsigned byte offsets into a space of `limit` bytes, and divides them by `size`. Inactive lanes get 0."""
    if mask is not None:
        offset = offset * mask
    # No offset exceeds the union of their bits, which often settles the bounds too.
    union = int(np.bitwise_or.reduce(offset, axis=None))
    if union + size > limit and int(offset.max()) + size > limit:
        outside = offset > limit - size if limit >= size else mask
        signed = offset.view(f"i{offset.dtype.itemsize}")
        place = f"offset {first_where(np.True_ if outside is None else outside, signed)} of {space} memory"
        raise Fault("out-of-bounds", f"{verb} of {size} bytes at {place}, which has {limit} bytes", outside)
    if union & (size - 1):
        odd = offset % size != 0
        raise Fault("misaligned", f"{verb} of {size} bytes at offset {first_where(odd, offset)} of {space} memory", odd)
    return (offset >> (size.bit_length() - 1)).astype(np.intp)


class SharedMemory:
    def __init__(self, blocks: int, size: int, rank: int = 0) -> None:
        self.size = size
        self.rank_bits = rank << RANK_SHIFT
        self.data = np.zeros((blocks, size // 128 * 128 + 128), np.uint8)
        self._items = {item_size: self.data.view(dtype) for item_size, dtype in ITEM.items()}
        self._blocks = np.arange(blocks)[:, None]

    def index(self, address: Value, mask: Mask, size: int, verb: str) -> Value:
        return item_index(collapse(address) - (self.rank_bits + SHARED_BASE), mask, size, self.size, verb, "shared")

    def load(self, index: Value, size: int) -> Value:
        items = self._items[size]
        if len(items) == 1:
            return items[0].take(index)
        if varies_by_block(index):
            return items.take(index + self._blocks * items.shape[1])
        return items.take(index.reshape(-1), axis=1)

    def store(self, index: Value, mask: Mask, size: int, values: Value, shape: tuple[int, ...]) -> None:
        items = self._items[size]
        values = spread(values, shape).reshape(len(items), -1)
        if varies_by_block(index) or varies_by_block(mask):
            index = spread(index + self._blocks * items.shape[1], shape)
            lanes = ... if mask is None else spread(mask, shape)
            items.reshape(-1)[index[lanes]] = values[lanes]
            return
        index = spread(index, shape[-1:])
        if mask is not None:
            mask = spread(mask, shape[-1:])
            index, values = index[mask], values[:, mask]
        if len(items) == 1:
            items[0][index] = values[0]
        else:
            items[:, index] = values


class LocalMemory:
    """Not checked for initialisation: compilers copy whole structs, padding included."""

    def __init__(self, shape: tuple[int, ...], size: int) -> None:
        self._size = size
        self._stride = round_up(size, 32)
        self._lanes = np.arange(np.prod(shape)).reshape(shape)
        self._data = np.zeros(self._lanes.size * self._stride, np.uint8)

    def _index(self, address: Value, mask: Mask, size: int, verb: str) -> np.ndarray:
        return item_index(address, mask, size, self._size, verb, "local") + self._lanes * (self._stride // size)

    def load(self, address: Value, mask: Mask, size: int) -> Value:
        index = self._index(address, mask, size, "load")
        return self._data.view(ITEM[size]).take(index)

    def store(self, address: Value, mask: Mask, size: int, values: Value) -> None:
        index = self._index(address, mask, size, "store")
        lanes = ... if mask is None else spread(mask, index.shape)
        self._data.view(ITEM[size])[index[lanes]] = spread(values, index.shape)[lanes]
