"""Fills gemm/mma_sync.cuh."""

from __future__ import annotations

import attrs

from lightsched.ir import dtypes
from lightsched.kernels.gemm.epilogue import GemmEpilogue, add_epilogue, add_residuals
from lightsched.kernels.gemm.loaders import Loader, add_loader
from lightsched.kernels.gemm.promotion import BlockScales, add_promotion
from lightsched.kernels.gemm.scale_tiles import ScaleOperands, add_scale_loaders, scale_bytes
from lightsched.kernels.gemm.work_tiles import WorkTiles, one_block_each, start_product, tiled_footprint
from lightsched.plan import Launch

_SUBTILE_ROWS = 16


@attrs.frozen
class MmaTile:
    """A block's share of the result, and a warp's."""

    block_m: int
    block_n: int
    k_bytes: int  # of one k-tile
    warp_m: int
    warp_n: int

    @property
    def warps(self) -> int:
        return self.block_m * self.block_n // (self.warp_m * self.warp_n)

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def shared_bytes(self, stages: int, accumulator_bytes: int, k_block_scales: int = 0) -> int:
        """The pipeline, or the result subtiles that reuse its memory if they are larger."""
        subtiles = self.warps * _SUBTILE_ROWS * self.warp_n * accumulator_bytes
        scales = scale_bytes(self.block_m, self.block_n, k_block_scales, self.k_bytes)
        return max(stages * ((self.block_m + self.block_n) * self.k_bytes + scales), subtiles)


@attrs.frozen
class MmaSyncMatmul:
    a: Loader
    b: Loader
    work_tiles: WorkTiles
    epilogue: GemmEpilogue
    tile: MmaTile
    stages: int
    resident: int  # blocks that must fit an SM's registers
    uses_tensor_cores: bool
    scales: BlockScales | None
    scale_operands: ScaleOperands | None


def emit_mma_sync(plan: MmaSyncMatmul) -> Launch:
    tile, epilogue, work_tiles = plan.tile, plan.epilogue, plan.work_tiles
    tiled, block_k = plan.scale_operands, work_tiles.work_shape[2]
    problem = start_product(
        work_tiles, epilogue, [work_tiles.a.value, work_tiles.b.value, *tiled.reads] if tiled else ()
    )
    problem.constants(
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=block_k,
        WARP_M=tile.warp_m,
        WARP_N=tile.warp_n,
        STAGES=plan.stages,
    )
    for name, loader, is_ragged in zip("AB", (plan.a, plan.b), work_tiles.is_ragged, strict=True):
        add_loader(problem, name, loader, block_k, is_ragged)
    warp, header = ("TensorCoreWarp", "arch/mma.cuh") if plan.uses_tensor_cores else ("FmaWarp", "arch/fma.cuh")
    if tiled:
        warp, header = "ScaledWarp", "gemm/scaled_warp.cuh"
        add_scale_loaders(problem, tiled, tile.k_bytes, work_tiles.is_ragged)
    add_promotion(problem, plan.scales, block_k, tile.warp_n)
    add_residuals(problem, epilogue, plan.a, plan.b)
    if work_tiles.has_whole_tiles:
        add_epilogue(problem, epilogue, plan.a, plan.b)

    call = f"matmul<{warp}>(problem, problem.block_index());"
    statements, blocks = one_block_each(problem, work_tiles, epilogue, tile.threads, call)
    return problem.launch(
        statements,
        threads=tile.threads,
        resident=plan.resident,
        blocks=blocks,
        shared_bytes=tile.shared_bytes(
            plan.stages, dtypes.size_of(epilogue.total.dtype), tiled.per_k_block if tiled else 0
        ),
        headers=("gemm/mma_sync.cuh", header),
        footprint=tiled_footprint(tile.threads, plan.resident),
    )
