"""What a measured function is: plain data, from which every peer makes its own version."""

from __future__ import annotations

import attrs

import lightsched as ls
from lightsched import te
from lightsched.ir.expr import Buffer

Shape = tuple[int, ...]
_MEMORY_BOUND_ROWS = 32  # with so few rows, reading the weights takes longer than multiplying them


@attrs.frozen
class Workload:
    """A function of some arrays with one result, `out`."""

    name: str

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        raise NotImplementedError

    @property
    def operations(self) -> int:
        """Multiplications and additions, or 0 where the traffic is what counts."""
        return 0

    def fixed_inputs(self) -> dict[str, list[int]]:
        """Those that must not be random."""
        return {}

    def module(self) -> ls.Module:
        inputs, out = self.tensors()
        return te.function({tensor.name: tensor for tensor in inputs} | {"out": out}, self.name)


def shape_of(buffer: Buffer) -> Shape:
    return tuple(extent.value for extent in buffer.shape)


def product_operations(batch: int, m: int, n: int, k: int) -> int:
    return 2 * batch * m * n * k if m > _MEMORY_BOUND_ROWS else 0
