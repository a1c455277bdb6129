"""The tile of gemm/tcgen05.cuh."""

from __future__ import annotations

import attrs

from lightsched.kernels.gemm.persistent import PersistentTile

LANES = 128  # of tensor memory


@attrs.frozen
class Tcgen05Tile(PersistentTile):
    """A block's share of the result: 128 rows, or fewer rows of 128 columns."""

    paired: bool = False  # it multiplies as one with the block below it, and each holds half of B

    header = "gemm/tcgen05.cuh"
    entry = "with_tensor_memory<Tcgen05Matmul>"
    most_stages = 11  # whose barriers fit

    @property
    def is_swapped(self) -> bool:
        """Whether B is the instruction's first operand, so that the result's columns fill the lanes."""
        return self.block_m < LANES

    @property
    def cluster_shape(self) -> tuple[int, int]:
        return 1 + self.paired, 1

    @property
    def operand_tiles(self) -> tuple[tuple[int, int], tuple[int, int]]:
        return (self.block_m, 1), (self.block_n // self.cluster, 1)

    @property
    def can_copy(self) -> bool:
        return not self.paired

    @property
    def can_promote(self) -> bool:
        return not self.is_swapped

    @property
    def can_store_by_tma(self) -> bool:
        return not self.is_swapped

    def producer_warps(self, copies: bool) -> int:
        """Where a whole warpgroup copies, the issuer needs another."""
        return 8 if copies else 4

    def constants(self) -> dict[str, int]:
        return {"PAIRED": self.paired}

    def words(self) -> list[str]:
        return ["operands swapped"] * self.is_swapped + ["blocks multiply in pairs"] * self.paired
