"""Fills gemm/wgmma.cuh."""

from __future__ import annotations

import attrs

from lightsched.analysis.index.linear import bounds
from lightsched.analysis.tma.boxes import Boxes
from lightsched.analysis.tma.im2col import Windows
from lightsched.ir.expr import Expr, binary, ceil_div
from lightsched.kernels.gemm.epilogue import GemmEpilogue, add_epilogue, add_residuals, add_result
from lightsched.kernels.gemm.loaders import Loader, add_loader
from lightsched.kernels.gemm.promotion import BlockScales, add_promotion
from lightsched.kernels.gemm.tma import LINE_BYTES, add_mapped_operand, add_output_coordinates
from lightsched.kernels.gemm.warp_specialised import CONSUMER_WARPS, SHARED_OVERHEAD, THREADS, add_roles
from lightsched.kernels.gemm.work_tiles import WorkTiles, start_product
from lightsched.kernels.pointwise.elementwise import add_parts
from lightsched.plan import Launch


@attrs.frozen
class WgmmaTile:
    """A block's share of the result, how its two consumers divide the work, and the blocks of its cluster."""

    block_m: int
    block_n: int
    ping_pong: bool = False  # each consumer has every other tile, not half of each
    cluster_m: int = 1
    cluster_n: int = 1

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def accumulator_registers(self) -> int:
        return self.block_m * self.block_n // (128 if self.ping_pong else 256)

    def shared_bytes(self, stages: int, epilogue_bytes: int) -> int:
        return SHARED_OVERHEAD + stages * (self.block_m + self.block_n) * LINE_BYTES + CONSUMER_WARPS * epilogue_bytes


@attrs.frozen
class WgmmaLoad:
    """How one operand reaches the pipeline: by TMA if it has `boxes`, and else by its loader's cp.async."""

    loader: Loader
    boxes: Boxes | Windows | None = None
    box: int = 0  # rows or columns in one


@attrs.frozen
class WgmmaMatmul:
    a: WgmmaLoad
    b: WgmmaLoad
    work_tiles: WorkTiles
    epilogue: GemmEpilogue
    output: Boxes | None  # of the only store, if TMA makes it
    tile: WgmmaTile
    stages: int
    epilogue_bytes: int  # through which one warp's results leave
    producer_registers: int
    column_inputs: tuple[Expr, ...]  # the epilogue's fetches that a consumer holds through the main loop
    most_clusters: int
    streams_output: bool  # it is too large to be worth keeping in L2
    has_heavy_epilogue: bool
    scales: BlockScales | None
    last_k_blocks: int  # of the last k-tile's four, those that are multiplied


def emit_wgmma(plan: WgmmaMatmul) -> Launch:
    tile, epilogue, work_tiles = plan.tile, plan.epilogue, plan.work_tiles
    problem = start_product(work_tiles, epilogue)
    problem.constants(
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        PING_PONG=tile.ping_pong,
        CLUSTER_M=tile.cluster_m,
        CLUSTER_N=tile.cluster_n,
        STAGES=plan.stages,
        A_BOX=plan.a.box,
        B_BOX=plan.b.box,
        EPILOGUE_BYTES=plan.epilogue_bytes,
        STORES_BY_TMA=plan.output is not None,
        MAY_HAVE_NO_K_TILES=bounds(work_tiles.k_tiles)[0] < 1 or work_tiles.row_groups is not None,
        LAST_K_BLOCKS=plan.last_k_blocks,
        HAS_BORDER=bool(epilogue.borders),
    )

    maps = []
    for name, load, is_ragged in zip("AB", (plan.a, plan.b), work_tiles.is_ragged, strict=True):
        if load.boxes is None:
            add_loader(problem, name, load.loader, work_tiles.work_shape[2], is_ragged)
        else:
            maps.append(add_mapped_operand(problem, name, load.loader, load.boxes, load.box, is_ragged))
    add_promotion(problem, plan.scales, work_tiles.work_shape[2], tile.block_n)
    add_residuals(problem, epilogue, plan.a.loader, plan.b.loader)
    if plan.output is not None:
        problem.constants(STREAMS_OUTPUT=plan.streams_output, HEAVY_EPILOGUE=plan.has_heavy_epilogue)
        add_result(problem, epilogue, plan.a.loader, plan.b.loader, plan.column_inputs)
        maps.append(add_output_coordinates(problem, plan.output, work_tiles.a, work_tiles.b))
    elif work_tiles.has_whole_tiles:
        add_epilogue(problem, epilogue, plan.a.loader, plan.b.loader)
    is_static = work_tiles.tiles.op == work_tiles.k_tiles.op == "const"
    add_roles(problem, maps, "" if is_static else "tiles() == 0 || k_tiles() == 0", plan.producer_registers)

    clusters = work_tiles.count
    if epilogue.borders:
        border_blocks = add_parts(problem, epilogue.borders, 32 * CONSUMER_WARPS, "border")
        problem.sizes(border_blocks=border_blocks)
        clusters = binary("max", clusters, ceil_div(border_blocks, tile.cluster))
    return problem.launch(
        ["warp_specialised<WgmmaMatmul>(problem);"],
        threads=THREADS,
        resident=1,
        blocks=binary("min", clusters, plan.most_clusters) * tile.cluster,
        cluster=tile.cluster,
        shared_bytes=tile.shared_bytes(plan.stages, plan.epilogue_bytes),
        headers=("gemm/wgmma.cuh",),
    )
