"""The tile of gemm/wgmma.cuh."""

from __future__ import annotations

import attrs

from lightsched.kernels.gemm.persistent import PersistentTile


@attrs.frozen
class WgmmaTile(PersistentTile):
    """A block's share of the result, how its two consumers divide the work, and the blocks of its cluster."""

    ping_pong: bool = False  # each consumer has every other tile, not half of each
    cluster_m: int = 1
    cluster_n: int = 1

    header = "gemm/wgmma.cuh"
    entry = "warp_specialised<WgmmaMatmul>"
    shares_launches = True

    @property
    def cluster_shape(self) -> tuple[int, int]:
        return self.cluster_m, self.cluster_n

    @property
    def accumulator_registers(self) -> int:
        return self.block_m * self.block_n // (128 if self.ping_pong else 256)

    @property
    def can_promote(self) -> bool:
        return not self.ping_pong

    def constants(self) -> dict[str, int]:
        return {"PING_PONG": self.ping_pong}

    def words(self) -> list[str]:
        return ["ping-pong consumers" if self.ping_pong else "cooperative consumers"]
