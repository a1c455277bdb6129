"""Attention's main loop for sm_90a: its tiles, and what a KV tile costs."""

from __future__ import annotations

from collections.abc import Sequence

from lightsched.kernels.attention.producer import in_boxes
from lightsched.kernels.attention.wgmma import BLOCK_M, WgmmaAttentionTile
from lightsched.kernels.gemm.warp_specialised import consumer_registers
from lightsched.rules.attention.problem import AttentionProblem
from lightsched.rules.attention.scores import is_heavy
from lightsched.rules.attention.tma_loop import TmaLoop
from lightsched.rules.common.cost import GemmShape, KTileCost
from lightsched.target.arch import Feature
from lightsched.target.atoms import MmaAtom

TILES = (WgmmaAttentionTile(128, 2), WgmmaAttentionTile(64, 3), WgmmaAttentionTile(64, 2))
WIDE_TILES = (WgmmaAttentionTile(64, 2, head_slices=2), WgmmaAttentionTile(64, 1, head_slices=2))

_SPARE_REGISTERS = 40


class Wgmma(TmaLoop):
    name = "wgmma"
    feature: Feature = "wgmma"
    tile_type: type = WgmmaAttentionTile

    def tiles_for(
        self, problem: AttentionProblem, shape: GemmShape, given: Sequence[WgmmaAttentionTile]
    ) -> Sequence[WgmmaAttentionTile] | str:
        if given:
            return given
        if problem.head.is_wide:
            return WIDE_TILES if shape.m > BLOCK_M // 4 else f"so few rows would leave half of its {BLOCK_M // 2} idle"
        if shape.m <= BLOCK_M // 2:
            return f"so few rows would leave one of its two warpgroups of {BLOCK_M // 2} idle"
        return TILES

    def has_spare_registers(self, problem: AttentionProblem, tile: WgmmaAttentionTile) -> bool:
        """For a KV tile's scores, the last one's weights, and what a mask's loads or a long function hold meanwhile."""
        scores = tile.block_n // 2 * (1.5 + is_heavy(problem.form.scores, problem.form.key))
        acc = in_boxes(problem.head.columns) // tile.head_slices // 2
        return acc + scores + _SPARE_REGISTERS <= consumer_registers()

    def kv_tile_cost(self, problem: AttentionProblem, tile: WgmmaAttentionTile, atom: MmaAtom) -> KTileCost:
        columns = in_boxes(problem.head.columns)
        head, target, costs = problem.head, problem.target, problem.target.costs
        size = 2 * tile.block_n * (head.head_dim + columns)  # bytes, which are read for every 64 rows
        arriving = 2 * tile.block_n * (head.loaded_key + columns)
        math = tile.block_m * size * target.sms * target.clock_hz / atom.flops(target)
        read = tile.block_m // 64 * size + costs.fill_share * arriving + 2 * tile.block_m * head.head_dim
        return KTileCost(math, read / costs.shared_bytes_per_cycle, 0, arriving / costs.tma_l2_reuse, 8, tile.stages)
