"""The main loop for sm_90a: its tiles, and what a k-tile costs."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.kernels.gemm.tma import LINE_BYTES
from lightsched.kernels.gemm.wgmma import WgmmaTile
from lightsched.rules.common.cost import GemmShape, Timer
from lightsched.rules.matmul.persistent import PersistentLoop
from lightsched.rules.matmul.persistent_cost import Multiplying, PersistentConfig, math_cycles, persistent_timer
from lightsched.target import Target

_SHAPES = (
    WgmmaTile(128, 256),
    WgmmaTile(256, 128),
    WgmmaTile(128, 192),
    WgmmaTile(128, 128),
    WgmmaTile(128, 64),
    WgmmaTile(128, 128, ping_pong=True),
    WgmmaTile(64, 256, ping_pong=True),
    WgmmaTile(128, 64, ping_pong=True),
    WgmmaTile(64, 128, ping_pong=True),
    WgmmaTile(64, 64, ping_pong=True),
)
WGMMA_TILES = tuple(
    attrs.evolve(shape, cluster_m=rows, cluster_n=columns)
    for shape in _SHAPES
    for rows, columns in ((1, 1), (2, 1), (1, 2))
)
_FEWEST_ROWS = 17  # mma.sync has tiles of 16


class Wgmma(PersistentLoop):
    name = "wgmma"
    tile_type: type = WgmmaTile

    def tiles_for(self, shape: GemmShape) -> Sequence[WgmmaTile]:
        return WGMMA_TILES

    def why_too_small(self, m: int, n: int, k: int) -> str | None:
        if min(m, n) < _FEWEST_ROWS:
            return f"a side of {min(m, n)} would leave most of a 64-wide tile empty"
        return super().why_too_small(m, n, k)

    def timer(self, shape: GemmShape, config: PersistentConfig, target: Target) -> Timer:
        tile, costs = config.tile, target.costs
        # Each wgmma reads its 64 rows of A and the whole of B.
        lines = tile.block_m // 64 * (64 + tile.block_n) + costs.fill_share * (tile.block_m + tile.block_n)
        multiplying = Multiplying(
            math=math_cycles(shape, config, target) + costs.wgmma_gap,
            shared=lines * LINE_BYTES / costs.shared_bytes_per_cycle,
            start=costs.wgmma_start,
            held_stages=2,
            # In ping-pong a consumer has half the warps for its epilogue, but the other's main loop hides it.
            hides_epilogue=tile.ping_pong,
            epilogue_slowdown=1.5 if tile.ping_pong else 1,
        )
        return persistent_timer(shape, config, target, multiplying)
