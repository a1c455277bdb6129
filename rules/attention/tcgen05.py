"""Attention's main loop for sm_100a and sm_103a: its tiles, and what a KV tile costs."""

from __future__ import annotations

from collections.abc import Sequence

from lightsched.kernels.attention.tcgen05 import Tcgen05AttentionTile
from lightsched.kernels.gemm.tcgen05 import LANES
from lightsched.rules.attention.problem import AttentionProblem
from lightsched.rules.attention.scores import is_heavy
from lightsched.rules.attention.tma_loop import TmaLoop
from lightsched.rules.common.cost import GemmShape, KTileCost
from lightsched.target.arch import Feature
from lightsched.target.atoms import MmaAtom

TILES = (Tcgen05AttentionTile(128, 3), Tcgen05AttentionTile(128, 2), Tcgen05AttentionTile(64, 3))
_HEADS = {64, 128}


class Tcgen05(TmaLoop):
    name = "tcgen05"
    feature: Feature = "tcgen05"
    tile_type: type = Tcgen05AttentionTile

    def tiles_for(
        self, problem: AttentionProblem, shape: GemmShape, given: Sequence[Tcgen05AttentionTile]
    ) -> Sequence[Tcgen05AttentionTile] | str:
        if not {problem.head.head_dim, problem.head.columns} <= _HEADS:
            return "it takes heads of 64 and 128"
        if not given and shape.m <= LANES // 2:
            return f"so few rows would leave most of its {2 * LANES} idle"
        return given or TILES

    def has_spare_registers(self, problem: AttentionProblem, tile: Tcgen05AttentionTile) -> bool:
        """A thread has a score for each key of a KV tile, and a mask's loads or a long function take as many again."""
        return tile.block_n * (1 + is_heavy(problem.form.scores, problem.form.key)) <= 128

    def kv_tile_cost(self, problem: AttentionProblem, tile: Tcgen05AttentionTile, atom: MmaAtom) -> KTileCost:
        """One tile's exponentials run beside the other's products, so the slower of the two sets the pace."""
        head, target, costs = problem.head, problem.target, problem.target.costs
        size = 2 * tile.block_n * (head.head_dim + head.columns)  # bytes, which are read for each tile of queries
        products = tile.block_m * size * target.sms * target.clock_hz / atom.flops(target) / costs.tcgen05_share
        math = max(products, tile.block_m * tile.block_n / costs.exponentials_per_cycle)
        read = (2 + costs.fill_share) * size + 2 * tile.block_m * head.head_dim
        arriving = size / costs.tma_l2_reuse / costs.tcgen05_feed
        return KTileCost(
            math, read / costs.shared_bytes_per_cycle, 0, arriving, 8, tile.stages, costs.tcgen05_hand_over
        )
