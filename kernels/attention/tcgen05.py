"""The tile of attention/tcgen05.cuh."""

from __future__ import annotations

import attrs

from lightsched.kernels.attention.hooks import SUBTILE_BYTES
from lightsched.kernels.attention.producer import BOX, TmaAttentionTile
from lightsched.kernels.gemm.tcgen05 import LANES
from lightsched.kernels.gemm.warp_specialised import CONSUMER_WARPS, CORRECTION_WARPS

_HAND_OVER_BYTES = 32 * CONSUMER_WARPS * 48  # each softmax thread's decays, maxima and totals


@attrs.frozen
class Tcgen05AttentionTile(TmaAttentionTile):
    """Two tiles of queries, each of which fills the lanes of tensor memory."""

    @property
    def registers(self) -> tuple[int, int]:
        return (48, 80) if self.block_n > BOX else (56, 88)

    @property
    def block_m(self) -> int:
        return 2 * LANES

    @property
    def own_bytes(self) -> int:
        return CORRECTION_WARPS * SUBTILE_BYTES + _HAND_OVER_BYTES

    @property
    def skeleton(self) -> tuple[str, str]:
        return "attention/tcgen05.cuh", "with_tensor_memory<Tcgen05Attention>"

    def constants(self) -> dict[str, int]:
        return {"USES_FLOAT2": True}
