"""The tile of attention/wgmma.cuh and attention/wgmma_wide.cuh."""

from __future__ import annotations

import attrs

from lightsched.kernels.attention.hooks import SUBTILE_BYTES
from lightsched.kernels.attention.producer import TmaAttentionTile
from lightsched.kernels.gemm.warp_specialised import CONSUMER_WARPS

BLOCK_M = 128
_HAND_OVER_BYTES = 128 * 72  # in which a wide head's weights pass from one consumer to the other


@attrs.frozen
class WgmmaAttentionTile(TmaAttentionTile):
    """With two `head_slices`, the consumers divide the columns of a wide head and not the rows."""

    head_slices: int = 1

    @property
    def block_m(self) -> int:
        return BLOCK_M // self.head_slices

    @property
    def own_bytes(self) -> int:
        return _HAND_OVER_BYTES if self.head_slices > 1 else CONSUMER_WARPS * SUBTILE_BYTES

    @property
    def skeleton(self) -> tuple[str, str]:
        if self.head_slices > 1:
            return "attention/wgmma_wide.cuh", "warp_specialised<WideWgmmaAttention>"
        return "attention/wgmma.cuh", "warp_specialised<WgmmaAttention>"

    def constants(self) -> dict[str, int]:
        return {"HEAD_SLICES": self.head_slices}
