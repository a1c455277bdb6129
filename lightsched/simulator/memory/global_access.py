"""A launch's loads from and stores to global memory, with their checks."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from lightsched.simulator.faults import Fault
from lightsched.simulator.memory.space import REGION_SHIFT, Buffer, lazy_zeros
from lightsched.simulator.values import ITEM, S64, U32, Mask, Value, both, first_where, spread

_SEVERAL = np.uint32(0xFFFFFFFF)  # readers in several blocks
_AND_OTHERS = np.uint32(1 << 31)  # a flag on a reader: others of its block read too, between the same barriers
_ALL_WRITTEN = {size: np.ones(size, np.uint8).view(dtype)[0] for size, dtype in ITEM.items()}


class _Owners:
    """Which thread of the launch wrote, and which read, each granule of one buffer. Threads count from 1.

    A granule is as large as the smallest access so far, so vector accesses keep one record each.
    """

    def __init__(self, buffer: Buffer, granule: int) -> None:
        self.granule = granule
        self.writers = lazy_zeros(buffer.data.size // granule, U32)
        self.readers: np.ndarray | None = None
        self.cached_readers: np.ndarray | None = None  # whom no barrier orders, by their first numbers

    def fit(self, size: int) -> int:
        """Makes granules no larger than `size`, and returns how many an access covers."""
        if size < self.granule:
            self.writers = _subdivide(self.writers, self.granule // size)
            if self.readers is not None:
                self.readers = _subdivide(self.readers, self.granule // size)
            if self.cached_readers is not None:
                self.cached_readers = _subdivide(self.cached_readers, self.granule // size)
            self.granule = size
        return size // self.granule


def _subdivide(records: np.ndarray, parts: int) -> np.ndarray:
    finer = lazy_zeros(records.size * parts, U32)
    used = np.flatnonzero(records)
    finer.reshape(-1, parts)[used] = records[used, None]
    return finer


class GlobalAccess:
    """`threads` arguments give each lane's number within the launch, and have the full lane shape.

    A barrier gives a block's threads new numbers. They come in rounds of `stride`, whose blocks are in `rounds`.
    """

    def __init__(
        self,
        buffers: dict[int, Buffer],
        stored_regions: set[int] | None,
        name_thread: Callable[[int], str],
        rounds: list[int],
        stride: int,
    ) -> None:
        self.recorded = 0  # accesses that a later one could race with
        self._rounds, self._stride = rounds, stride
        self._numbers_gained = np.zeros(0, U32)  # by a thread in each round, since its first
        self._buffers = buffers
        self._stored_regions = stored_regions
        self._name_thread = name_thread
        self._owners: dict[Buffer, _Owners] = {}
        self._seen: set[Buffer] = set()

    def load(
        self, address: Value, mask: Mask, size: int, threads: np.ndarray, valid: Value = None, is_coherent: bool = False
    ) -> Value:
        """One item of `size` bytes per lane. With `valid`, only so many leading bytes of each are accessed.

        A barrier orders only a coherent load. One through the read-only cache may be stale, or be moved past it.
        """
        result = None
        for buffer, index, lanes in self._resolve(address, mask, size, "load", valid):
            if buffer not in self._seen:
                self._seen.add(buffer)
                buffer.notice_if_complete()
            if buffer.written is not None:
                self._check_initialised(buffer, index, lanes, size, valid)
            if buffer.writable and self._may_be_stored(buffer):
                self._record_read(buffer, index, lanes, size, threads, is_coherent)
            items = buffer.data.view(ITEM[size]).take(index)
            result = items if result is None else np.where(lanes, items, result)
        return result

    def store(self, address: Value, mask: Mask, size: int, threads: np.ndarray, items: Value) -> None:
        for buffer, index, lanes in self._resolve(address, mask, size, "store", None):
            if not buffer.writable:
                raise Fault("read-only", f"store to {buffer.name}, which is read-only", lanes)
            index, who = _active(index, lanes, threads.shape), _active(threads, lanes, threads.shape)
            self._record_write(buffer, index, size, who, threads)
            buffer.data.view(ITEM[size])[index] = _active(items, lanes, threads.shape)
            if buffer.written is not None:
                buffer.written.view(ITEM[size])[index] = _ALL_WRITTEN[size]

    def _may_be_stored(self, buffer: Buffer) -> bool:
        stored = self._stored_regions
        return stored is None or buffer.address >> REGION_SHIFT in stored or buffer in self._owners

    def _resolve(
        self, address: Value, mask: Mask, size: int, verb: str, valid: Value
    ) -> Iterator[tuple[Buffer, Value, Mask]]:
        """Each buffer accessed, the item index of every lane (0 if inactive), and the lanes that access it."""
        while True:
            first = int(address.flat[0]) if mask is None else first_where(mask, address)
            region = first >> REGION_SHIFT
            buffer = self._buffers.get(region)
            if buffer is None:
                raise Fault("out-of-bounds", f"{verb} of {size} bytes at {first:#x}, which is in no buffer", mask)
            offset = address - np.uint64(buffer.address)
            if mask is not None:
                offset = offset * mask
            lanes, others = mask, None
            # No offset exceeds the union of their bits, which shows the alignment and often settles the bounds.
            union = int(np.bitwise_or.reduce(offset, axis=None))
            if union + size > buffer.size and int(np.maximum.reduce(offset, axis=None)) + size > buffer.size:
                here = address >> np.uint64(REGION_SHIFT) == region
                lanes, others = both(mask, here), both(mask, ~here)
                offset = offset * here
                signed, union = offset.view(S64), int(np.bitwise_or.reduce(offset, axis=None))
                outside = lanes & ((signed < 0) | (signed > buffer.size - (size if valid is None else valid)))
                if outside.any():
                    place = f"offset {first_where(outside, signed)} of {buffer.name}, which has {buffer.size} bytes"
                    raise Fault("out-of-bounds", f"{verb} of {size} bytes at {place}", outside)
            if union & (size - 1):
                odd = offset % size != 0
                place = f"offset {first_where(odd, offset)} of {buffer.name}"
                raise Fault("misaligned", f"{verb} of {size} bytes at {place}", odd)
            yield buffer, (offset >> (size.bit_length() - 1)).view(S64), lanes
            if others is None or not others.any():
                return
            mask = others

    def _check_initialised(self, buffer: Buffer, index: Value, lanes: Mask, size: int, valid: Value) -> None:
        assert buffer.written is not None
        flags = buffer.written.reshape(-1, size).take(index, axis=0)
        if flags.all():
            return
        if valid is not None:
            flags = flags | (np.arange(size) >= valid[..., None])
        missing = both(lanes, ~flags.all(axis=-1))
        if missing.any():
            place = f"offset {first_where(missing, index) * size} of {buffer.name}"
            raise Fault("uninitialised", f"load of {size} bytes at {place}, which nothing has written", missing)

    def _owners_of(self, buffer: Buffer, size: int) -> _Owners:
        self.recorded += 1
        if buffer not in self._owners:
            self._owners[buffer] = _Owners(buffer, size)
        return self._owners[buffer]

    def _round_of(self, records: np.ndarray) -> np.ndarray:
        return ((records & ~_AND_OTHERS).astype(S64) - 1) // self._stride

    def _before_a_barrier(self, records: np.ndarray, who: np.ndarray) -> np.ndarray:
        """Which of the records are of the block of `who`, in an earlier round."""
        blocks, theirs, ours = np.array(self._rounds), self._round_of(records), self._round_of(who)
        return (theirs >= 0) & (theirs < ours) & (blocks.take(theirs, mode="clip") == blocks[ours])

    def _first_numbers(self, who: np.ndarray) -> np.ndarray:
        """What these threads were called before any barrier."""
        if len(self._numbers_gained) != len(self._rounds):
            _, first, block = np.unique(self._rounds, return_index=True, return_inverse=True)
            self._numbers_gained = ((np.arange(len(block)) - first[block]) * self._stride).astype(U32)
        return who - self._numbers_gained[(who - 1) // self._stride]

    def _record_cached_read(self, owners: _Owners, width: int, index: np.ndarray, who: np.ndarray) -> None:
        if owners.cached_readers is None:
            owners.cached_readers = lazy_zeros(owners.writers.size, U32)
        readers, mine = owners.cached_readers.reshape(-1, width), self._first_numbers(who)[:, None]
        before = readers.take(index, axis=0)
        readers[index] = mine
        lane, part = np.nonzero((readers.take(index, axis=0) != mine) | ((before != 0) & (before != mine)))
        readers[index[lane], part] = _SEVERAL

    def _record_read(
        self, buffer: Buffer, index: Value, lanes: Mask, size: int, threads: np.ndarray, is_coherent: bool
    ) -> None:
        index, who = _active(index, lanes, threads.shape), _active(threads, lanes, threads.shape)
        owners = self._owners_of(buffer, size)
        width = owners.fit(size)
        self._refuse_others(owners.writers, width, index, who, threads, buffer, size, "load", "writes", is_coherent)
        if not is_coherent:
            self._record_cached_read(owners, width, index, who)
            return
        if owners.readers is None:
            owners.readers = lazy_zeros(owners.writers.size, U32)
        readers, mine = owners.readers.reshape(-1, width), who[:, None]
        before = readers.take(index, axis=0)
        readers[index] = mine
        winners, earlier = readers.take(index, axis=0), (before != 0) & (before != mine)
        if (winners != mine).any() or earlier.any():
            earlier &= ~self._before_a_barrier(before, mine)
            lane, part = np.nonzero((winners != mine) | earlier)
            readers[index[lane], part] |= _AND_OTHERS
            ours = self._round_of(mine)
            lane, part = np.nonzero((self._round_of(winners) != ours) | (earlier & (self._round_of(before) != ours)))
            readers[index[lane], part] = _SEVERAL

    def _record_write(self, buffer: Buffer, index: np.ndarray, size: int, who: np.ndarray, threads: Value) -> None:
        owners = self._owners_of(buffer, size)
        width = owners.fit(size)
        self._refuse_others(owners.writers, width, index, who, threads, buffer, size, "store", "also writes")
        if owners.readers is not None:
            self._refuse_others(owners.readers, width, index, who, threads, buffer, size, "store", "reads")
        if (cached := owners.cached_readers) is not None:
            first, all_first = self._first_numbers(who), self._first_numbers(threads)
            self._refuse_others(cached, width, index, first, all_first, buffer, size, "store", "reads", False)
        if width == 1:
            owners.writers[index] = who
        else:
            owners.writers.reshape(-1, width)[index] = who[:, None]
        # Of two lanes with one address, only one finds its own number.
        if (owners.writers[index * width] != who).any():
            self._refuse_others(owners.writers, width, index, who, threads, buffer, size, "store", "also writes")

    def _refuse_others(
        self,
        records: np.ndarray,
        width: int,
        index: np.ndarray,
        who: np.ndarray,
        threads: np.ndarray,
        buffer: Buffer,
        size: int,
        verb: str,
        their_verb: str,
        is_coherent: bool = True,
    ) -> None:
        found = records.reshape(-1, width).take(index, axis=0)
        if not found.any():
            return
        clash = (found != 0) & (found != who[:, None])
        if is_coherent and clash.any():
            clash &= ~self._before_a_barrier(found, who[:, None])
        if clash.any():
            lane, part = np.argwhere(clash)[0]
            other = "another thread" if found[lane, part] >= _AND_OTHERS else self._name_thread(int(found[lane, part]))
            place = f"offset {index[lane] * size} of {buffer.name}"
            raise Fault("global-race", f"{verb} at {place}, which {other} {their_verb}", threads == who[lane])


def _active(value: Value, mask: Mask, shape: tuple[int, ...]) -> np.ndarray:
    value = spread(value, shape)
    return value.reshape(-1) if mask is None else value[spread(mask, shape)]
