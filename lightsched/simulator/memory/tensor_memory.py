"""One block's tensor memory: its cells, and which columns are allocated."""

from __future__ import annotations

import numpy as np

from lightsched.simulator.faults import Fault
from lightsched.simulator.races.tensor_order import COLUMNS, LANES, TensorRecords
from lightsched.simulator.values import U32

_COUNTS = (32, 64, 128, 256, 512)


def split_address(address: int) -> tuple[int, int]:
    """The lane and the column."""
    return address >> 16, address & 0xFFFF


class TensorMemory:
    def __init__(self, records: TensorRecords) -> None:
        self.cells = np.zeros((COLUMNS, LANES), U32)  # columns first: a register of a load is then one row
        self.records = records
        self.allocations: dict[int, int] = {}  # the number of columns, by the first
        self.may_allocate = True
        self._most = COLUMNS

    def allocate(self, count: int) -> int:
        """Takes the highest columns that are free, so that a kernel which assumes address 0 faults."""
        if count not in _COUNTS:
            raise Fault("tensor-memory", f"an allocation of {count} columns: it must be a power of two, 32 to 512")
        if not self.may_allocate:
            raise Fault("tensor-memory", "an allocation after tcgen05.relinquish_alloc_permit")
        if count > self._most:
            raise Fault("tensor-memory", f"an allocation of {count} columns after a smaller one, of {self._most}")
        for start in range(COLUMNS - count, -1, -count):
            if all(start + count <= first or first + size <= start for first, size in self.allocations.items()):
                self.allocations[start] = self._most = count
                return start
        held = sum(self.allocations.values())
        raise Fault("deadlock", f"an allocation waits for {count} columns, while the block holds {held} of {COLUMNS}")

    def allocation(self, address: int, count: int) -> slice:
        if self.allocations.get(address) != count:
            raise Fault("tensor-memory", f"{count} columns at {address:#x} are not an allocation: {self._describe()}")
        return slice(address, address + count)

    def free(self, columns: slice) -> None:
        del self.allocations[columns.start]
        self.records.forget(columns)

    def columns(self, first: int, count: int, what: str) -> slice:
        if not any(start <= first and first + count <= start + size for start, size in self.allocations.items()):
            place = f"columns {first} to {first + count - 1} of tensor memory"
            raise Fault("out-of-bounds", f"{what} at {place}, outside an allocation: {self._describe()}")
        return slice(first, first + count)

    def _describe(self) -> str:
        held = [f"columns {start} to {start + size - 1}" for start, size in self.allocations.items()]
        return f"the block holds {' and '.join(held) or 'none'}"
