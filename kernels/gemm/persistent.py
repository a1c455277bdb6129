"""Fills gemm/producer.cuh, and the main loops that derive from it."""

from __future__ import annotations

import math
from typing import ClassVar

import attrs

from lightsched.analysis.index.linear import bounds
from lightsched.analysis.tma.boxes import Boxes
from lightsched.analysis.tma.im2col import Windows
from lightsched.analysis.tma.pieces import Pieces
from lightsched.ir.expr import Expr, binary, ceil_div
from lightsched.kernels.gemm.epilogue import GemmEpilogue, add_epilogue, add_residuals, add_result
from lightsched.kernels.gemm.loaders import Loader, add_loader
from lightsched.kernels.gemm.promotion import BlockScales, add_promotion
from lightsched.kernels.gemm.scale_tiles import ScaleOperands, add_scale_maps, scale_bytes
from lightsched.kernels.gemm.tma import LINE_BYTES, add_mapped_operand, add_output_coordinates
from lightsched.kernels.gemm.warp_specialised import CONSUMER_WARPS, SHARED_OVERHEAD, add_roles, block_threads
from lightsched.kernels.gemm.work_tiles import WorkTiles, start_product, tiled_footprint
from lightsched.kernels.pointwise.elementwise import add_parts
from lightsched.plan import Launch


@attrs.frozen
class PersistentTile:
    """A block's share of the result. Each main loop's own kind says what it does otherwise."""

    block_m: int
    block_n: int

    header: ClassVar[str]
    entry: ClassVar[str]
    most_stages: ClassVar[int] = 8
    shares_launches: ClassVar[bool] = False

    @property
    def cluster_shape(self) -> tuple[int, int]:
        """The blocks of a cluster, down and across."""
        raise NotImplementedError

    @property
    def cluster(self) -> int:
        return math.prod(self.cluster_shape)

    @property
    def operand_tiles(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """For A and B: the rows or columns in a stage, and the blocks that load those together."""
        return (self.block_m, self.cluster_shape[1]), (self.block_n, self.cluster_shape[0])

    @property
    def accumulator_registers(self) -> int:
        return self.block_m * self.block_n // (32 * CONSUMER_WARPS)

    @property
    def can_copy(self) -> bool:
        """Whether an operand may come by cp.async."""
        return True

    @property
    def can_promote(self) -> bool:
        return True

    @property
    def can_store_by_tma(self) -> bool:
        return True

    def producer_warps(self, copies: bool) -> int:
        return 4

    def scale_bytes(self, k_block_scales: int) -> int:
        return scale_bytes(self.block_m, self.block_n, k_block_scales, LINE_BYTES)

    def shared_bytes(self, stages: int, epilogue_bytes: int, k_block_scales: int = 0) -> int:
        lines = sum(outer for outer, _ in self.operand_tiles)
        return (
            SHARED_OVERHEAD
            + stages * (lines * LINE_BYTES + self.scale_bytes(k_block_scales))
            + CONSUMER_WARPS * epilogue_bytes
        )

    def constants(self) -> dict[str, int]:
        """Those that only its own skeleton has."""
        raise NotImplementedError

    def words(self) -> list[str]:
        raise NotImplementedError


@attrs.frozen
class ProducerLoad:
    """How one operand reaches the pipeline: by TMA if it has `boxes`, and else by its loader's cp.async."""

    loader: Loader
    boxes: Boxes | Windows | Pieces | None = None
    box: int = 0  # rows or columns in one


@attrs.frozen
class PersistentMatmul:
    a: ProducerLoad
    b: ProducerLoad
    work_tiles: WorkTiles
    epilogue: GemmEpilogue
    output: Boxes | None  # of the only store, if TMA makes it
    tile: PersistentTile
    stages: int
    epilogue_bytes: int  # through which one warp's results leave
    producer_registers: int
    column_inputs: tuple[Expr, ...]  # the epilogue's fetches that a consumer holds through the main loop
    most_clusters: int
    streams_output: bool  # it is too large to be worth keeping in L2
    has_heavy_epilogue: bool
    scales: BlockScales | None
    scale_operands: ScaleOperands | None
    last_k_blocks: int  # of the last k-tile's four, those that are multiplied


def emit_persistent(plan: PersistentMatmul) -> Launch:
    tile, epilogue, work_tiles = plan.tile, plan.epilogue, plan.work_tiles
    tiled = plan.scale_operands
    problem = start_product(
        work_tiles, epilogue, [work_tiles.a.value, work_tiles.b.value, *tiled.reads] if tiled else ()
    )
    problem.constants(
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        **tile.constants(),
        CLUSTER_M=tile.cluster_shape[0],
        CLUSTER_N=tile.cluster_shape[1],
        STAGES=plan.stages,
        A_BOX=plan.a.box,
        B_BOX=plan.b.box,
        EPILOGUE_BYTES=plan.epilogue_bytes,
        STORES_BY_TMA=plan.output is not None,
        INTERLEAVES=isinstance(plan.b.boxes, Pieces) and plan.b.boxes.is_gated,
        MAY_HAVE_NO_K_TILES=bounds(work_tiles.k_tiles)[0] < 1 or work_tiles.row_groups is not None,
        LAST_K_BLOCKS=plan.last_k_blocks,
        HAS_BORDER=bool(epilogue.borders),
    )

    maps = []
    for name, load, is_ragged in zip("AB", (plan.a, plan.b), work_tiles.is_ragged, strict=True):
        if load.boxes is None:
            add_loader(problem, name, load.loader, work_tiles.work_shape[2], is_ragged)
        else:
            maps += add_mapped_operand(problem, name, load.loader, load.boxes, load.box, is_ragged)
    if tiled:
        maps += add_scale_maps(problem, tiled, (tile.block_m, tile.block_n), LINE_BYTES)
    add_promotion(problem, plan.scales, work_tiles.work_shape[2], tile.block_n)
    add_residuals(problem, epilogue, plan.a.loader, plan.b.loader)
    if plan.output is not None:
        problem.constants(STREAMS_OUTPUT=plan.streams_output, HEAVY_EPILOGUE=plan.has_heavy_epilogue)
        add_result(problem, epilogue, plan.a.loader, plan.b.loader, plan.column_inputs)
        maps.append(add_output_coordinates(problem, plan.output, work_tiles.a, work_tiles.b))
    elif work_tiles.has_whole_tiles:
        add_epilogue(problem, epilogue, plan.a.loader, plan.b.loader)
    is_static = work_tiles.tiles.op == work_tiles.k_tiles.op == "const"
    if_empty = "" if is_static else "tiles() == 0 || k_tiles() == 0"
    producer_warps = tile.producer_warps(plan.a.boxes is None or plan.b.boxes is None)
    add_roles(problem, maps, if_empty, plan.producer_registers, producer_warps)

    clusters = work_tiles.count
    if epilogue.borders:
        border_blocks = add_parts(problem, epilogue.borders, 32 * CONSUMER_WARPS, "border")
        problem.sizes(border_blocks=border_blocks)
        clusters = binary("max", clusters, ceil_div(border_blocks, tile.cluster))
    launch = problem.launch(
        [f"{tile.entry}(problem);"],
        threads=block_threads(producer_warps),
        resident=1,
        blocks=binary("min", clusters, plan.most_clusters) * tile.cluster,
        cluster=tile.cluster,
        shared_bytes=tile.shared_bytes(plan.stages, plan.epilogue_bytes, tiled.per_k_block if tiled else 0),
        headers=(tile.header,),
        footprint=tiled_footprint(block_threads(producer_warps), 1),
    )
    return launch if tile.shares_launches else attrs.evolve(launch, footprint=None)
