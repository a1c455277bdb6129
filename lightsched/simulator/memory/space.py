"""Global memory, and the map of the simulated address space.

The top 24 bits of an address name its region: one buffer, or one window of the generic address space. A buffer
starts in the middle of its region, so an access far to either side of it still names the right buffer.
"""

from __future__ import annotations

import mmap
import sys

import numpy as np

from lightsched.simulator.faults import SimulatorError

REGION_SHIFT = 40
SHARED_REGION, LOCAL_REGION, PARAMETER_REGION, FIRST_VARIABLE_REGION = 1, 2, 3, 4
_FIRST_BUFFER_REGION = 4096
_START_IN_REGION = (1 << 39) + 256  # aligned as cudaMalloc promises, and no better

# Hardware keeps the first kilobyte of a block's shared memory for itself.
SHARED_BASE = 1024

POISON = 0xFF  # a NaN in every float type
_MAP_NORESERVE = 0x4000
_LAZY_BYTES = 1 << 25
_PIECE_BYTES = 1 << 20


def lazy_zeros(count: int, dtype: np.dtype | type) -> np.ndarray:
    """Zeros that cost memory only where they are touched. NumPy's own would be touched 2 MB at a time."""
    nbytes = count * np.dtype(dtype).itemsize
    if nbytes < _LAZY_BYTES or sys.platform != "linux":
        return np.zeros(count, dtype)
    return np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE), dtype)


class Buffer:
    def __init__(self, name: str, region: int, size: int, data: np.ndarray | None, writable: bool) -> None:
        self.name = name
        self.address = (region << REGION_SHIFT) + _START_IN_REGION
        self.size = size
        self.writable = writable
        # Padded so that it can be viewed as items of any access size.
        self.data = lazy_zeros(size // 32 * 32 + 32, np.uint8)
        # A flag for each byte that holds a value, or None if all do.
        self.written: np.ndarray | None = None
        if data is None:
            self.poison(0, size)
        else:
            self.data[:size] = data

    def poison(self, start: int, stop: int) -> None:
        if stop - start == self.size:
            self.written = lazy_zeros(self.data.size, np.bool_)
            return
        if self.written is None:
            self.written = np.ones(self.data.size, np.bool_)
        self.written[start:stop] = False

    def notice_if_complete(self) -> None:
        """Drops the flags once every byte is written, which spares each load its check."""
        if self.written is not None and self.written[: self.size].all():
            self.written = None


class Memory:
    """The global memory of one simulated device. It outlives launches."""

    def __init__(self) -> None:
        self.buffers: dict[int, Buffer] = {}
        self._next_region = _FIRST_BUFFER_REGION

    def copy_from(self, other: Memory, address: int) -> int:
        """Returns the address of a read-only copy of another memory's buffer, with the same bytes uninitialised."""
        source, _, _ = other._locate(address, 0)
        address = self.allocate(source.name, source.size, source.data[: source.size], writable=False)
        self._locate(address, 0)[0].written = None if source.written is None else source.written.copy()
        return address

    def allocate(self, name: str, nbytes: int, data: np.ndarray | None = None, writable: bool = True) -> int:
        """Returns the address of a new buffer that holds a copy of `data`, or is uninitialised.

        `writable` is about kernels: the host can always write.
        """
        if not 0 <= nbytes < _START_IN_REGION // 2:
            raise SimulatorError("launch", f"cannot allocate {nbytes} bytes for {name}")
        if data is not None:
            data = _as_bytes(data)
            if data.size != nbytes:
                raise SimulatorError("launch", f"{name} has {nbytes} bytes, but its data has {data.size}")
        buffer = self.buffers[self._next_region] = Buffer(name, self._next_region, nbytes, data, writable)
        self._next_region += 1
        return buffer.address

    def free(self, address: int) -> None:
        buffer, start, _ = self._locate(address, 0)
        if start:
            raise SimulatorError("launch", f"{address:#x} is not the start of {buffer.name}")
        del self.buffers[int(address) >> REGION_SHIFT]

    def read(self, address: int, nbytes: int) -> np.ndarray:
        """A copy of the bytes. Uninitialised ones read as 0xFF."""
        buffer, start, stop = self._locate(address, nbytes)
        if buffer.written is None or buffer.written[start:stop].all():
            return buffer.data[start:stop].copy()
        return np.where(buffer.written[start:stop], buffer.data[start:stop], np.uint8(POISON))

    def write(self, address: int, data: np.ndarray) -> None:
        data = _as_bytes(data)
        buffer, start, stop = self._locate(address, data.size)
        buffer.data[start:stop] = data
        if data.size == buffer.size:
            buffer.written = None
        elif buffer.written is not None:
            buffer.written[start:stop] = True

    def written(self, address: int, nbytes: int) -> np.ndarray:
        """For each byte, whether the host or a kernel has given it a value."""
        buffer, start, stop = self._locate(address, nbytes)
        if buffer.written is None:
            return np.ones(nbytes, np.bool_)
        # Piece by piece, so that the untouched parts of a huge buffer cost no memory in the copy either.
        flags, copy = buffer.written[start:stop], lazy_zeros(nbytes, np.bool_)
        for at in range(0, nbytes, _PIECE_BYTES):
            if flags[at : at + _PIECE_BYTES].any():
                copy[at : at + _PIECE_BYTES] = flags[at : at + _PIECE_BYTES]
        return copy

    def poison(self, address: int, nbytes: int) -> None:
        """Makes the bytes uninitialised again."""
        buffer, start, stop = self._locate(address, nbytes)
        buffer.poison(start, stop)

    def _locate(self, address: int, nbytes: int) -> tuple[Buffer, int, int]:
        buffer = self.buffers.get(int(address) >> REGION_SHIFT)
        if buffer is None:
            raise SimulatorError("out-of-bounds", f"{address:#x} is in no buffer")
        start = int(address) - buffer.address
        if start < 0 or nbytes < 0 or start + nbytes > buffer.size:
            raise SimulatorError(
                "out-of-bounds", f"bytes {start} to {start + nbytes} are outside {buffer.name} ({buffer.size} bytes)"
            )
        return buffer, start, start + nbytes


def _as_bytes(data: np.ndarray | bytes) -> np.ndarray:
    if isinstance(data, bytes):
        return np.frombuffer(data, np.uint8)
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)
