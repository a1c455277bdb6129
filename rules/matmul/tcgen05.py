"""The main loop for sm_100a and sm_103a: its tiles, and what a k-tile costs."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.kernels.gemm.promotion import BlockScales
from lightsched.kernels.gemm.tcgen05 import LANES, Tcgen05Tile
from lightsched.kernels.gemm.tma import LINE_BYTES
from lightsched.rules.common.cost import GemmShape, Timer
from lightsched.rules.matmul.persistent import PersistentLoop
from lightsched.rules.matmul.persistent_cost import Multiplying, PersistentConfig, math_cycles, persistent_timer
from lightsched.target import Target

TCGEN05_TILES = (
    *(Tcgen05Tile(LANES, columns, paired) for paired in (False, True) for columns in (256, 192, 128, 64)),
    *(Tcgen05Tile(rows, LANES) for rows in (64, 32, 16)),
)
# Each takes whole strips of 128 rows' scales, or half of one.
SCALED_TCGEN05_TILES = tuple(tile for tile in TCGEN05_TILES if tile.block_m % 64 == 0 and tile.block_n != 192)


class Tcgen05(PersistentLoop):
    name = "tcgen05"
    tile_type: type = Tcgen05Tile

    def tiles_for(self, shape: GemmShape) -> Sequence[Tcgen05Tile]:
        """Pairs need rows for both blocks. Swapping is for the rows that would not fill one, in a matrix or a group."""
        rows = shape.m / max(shape.row_groups, 1)
        tiles = SCALED_TCGEN05_TILES if shape.atom.scale_block else TCGEN05_TILES
        return [tile for tile in tiles if (rows > LANES if tile.paired else rows <= LANES or not tile.is_swapped)]

    def applied(self, scales: BlockScales | None) -> BlockScales | None:
        """Its sums of fp8 are precise enough with no promotion."""
        return None if scales is None or scales.are_ones else scales

    def timer(self, shape: GemmShape, config: PersistentConfig, target: Target) -> Timer:
        costs, shape = target.costs, attrs.evolve(shape, scales=self.applied(shape.scales))
        lines = sum(outer for outer, _ in config.tile.operand_tiles)  # each is read once
        scales = config.tile.scale_bytes(shape.atom.k_block_scales)
        has_one_set = scales > 0 and config.tile.block_n > LANES  # the scales leave no room for another
        multiplying = Multiplying(
            math=math_cycles(shape, config, target) / costs.tcgen05_share,
            shared=(lines * LINE_BYTES + scales) / costs.shared_bytes_per_cycle,
            handover=costs.tcgen05_drain * has_one_set,
            start=costs.tcgen05_start,
            held_stages=1,
            feed=costs.tcgen05_feed,
            hides_epilogue=shape.scales is None,  # consumers that promote are busy all through the main loop
        )
        return persistent_timer(shape, config, target, multiplying)
