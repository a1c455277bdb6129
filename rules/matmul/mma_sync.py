"""The main loop for every target: mma.sync, or FMA where tensor cores would change the numerics.

Its cost model lists the legal tiles and stages, and estimates each from the target's limits and rates.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from lightsched.integers import ceil_div
from lightsched.ir import dtypes
from lightsched.kernels.gemm.epilogue import GemmEpilogue
from lightsched.kernels.gemm.mma_sync import MmaSyncMatmul, MmaTile, emit_mma_sync
from lightsched.kernels.gemm.work_tiles import WorkTiles
from lightsched.plan import Launch
from lightsched.rules.common.cost import MOST_REGISTERS, Config, GemmShape, KTileCost, Timer
from lightsched.rules.common.loads import OperandLoad
from lightsched.rules.common.ranking import Candidate
from lightsched.rules.matmul.choices import Transfer, Transfers
from lightsched.rules.matmul.problem import GemmProblem
from lightsched.target import Target

# block_m, block_n, bytes of K, warp_m and warp_n.
TENSOR_CORE_TILES = (
    MmaTile(128, 256, 128, 64, 64),
    MmaTile(256, 128, 128, 64, 64),
    MmaTile(128, 256, 64, 64, 64),
    MmaTile(128, 128, 128, 64, 64),
    MmaTile(128, 128, 64, 64, 64),
    MmaTile(128, 128, 64, 32, 64),
    MmaTile(64, 256, 64, 64, 64),
    MmaTile(256, 64, 64, 64, 64),
    MmaTile(64, 128, 128, 32, 64),
    MmaTile(128, 64, 64, 32, 64),
    MmaTile(64, 64, 128, 32, 32),
    MmaTile(32, 128, 128, 32, 32),
    MmaTile(128, 32, 64, 32, 32),
    MmaTile(32, 128, 64, 32, 32),
    MmaTile(256, 16, 64, 64, 16),
    MmaTile(128, 16, 64, 32, 16),
    MmaTile(16, 128, 128, 16, 32),
    MmaTile(16, 128, 64, 16, 32),
    MmaTile(16, 64, 128, 16, 16),
    MmaTile(32, 32, 256, 16, 16),
    MmaTile(32, 32, 64, 16, 16),
)
PROMOTING_TILES = (MmaTile(128, 128, 128, 32, 64), *TENSOR_CORE_TILES)  # beside scales, a warp holds half
FMA_TILES = (
    MmaTile(128, 128, 64, 32, 64),
    MmaTile(64, 128, 64, 32, 64),
    MmaTile(64, 64, 64, 32, 32),
    MmaTile(16, 128, 64, 16, 32),
    MmaTile(32, 64, 64, 16, 32),
    MmaTile(16, 32, 32, 16, 32),
)

_SPARE_REGISTERS = 40  # beyond the estimate, before ptxas is held to an occupancy


@attrs.frozen(kw_only=True)
class MmaSyncConfig(Config):
    def raster_group(self, target: Target) -> int:
        in_flight = target.sms * self.resident
        return 1 << round(max(in_flight * self.tile.block_n // self.tile.block_m, 1).bit_length() / 2 - 0.3)

    def words(self) -> list[str]:
        warp = f"warp tile {self.tile.warp_m} x {self.tile.warp_n}"
        return [f"tile {' x '.join(map(str, self.block))}", warp, f"{self.stages} stages"]


class MmaSync:
    name = "mma.sync"
    tile_type: type = MmaTile
    strength = "smaller tiles and shorter start"
    ties = 0

    def runs_on(self, target: Target) -> bool:
        return True

    def candidates(self, problem: GemmProblem, tiles: Sequence[MmaTile]) -> Iterator[Candidate]:
        if problem.atom.instruction == "tcgen05":  # nothing else on that target applies scales
            return
        best = float("inf")
        shapes = [(problem.shape(layout), layout) for layout in problem.layouts]
        for shape, layout in sorted(shapes, key=lambda each: each[0].repack_seconds):
            if shape.repack_seconds + _least_seconds(shape, problem.target) < best:
                for config in _configs(shape, problem.target, tiles):
                    candidate = Candidate.rated(self, layout, config, problem, shape)
                    best = min(best, candidate.seconds)
                    yield candidate

    def timer(self, shape: GemmShape, config: MmaSyncConfig, target: Target) -> Timer:
        return _k_tile_cost(shape, config, target).timer(shape, config, target)

    def plan(self, candidate: Candidate, work_tiles: WorkTiles, epilogue: GemmEpilogue) -> tuple[Launch, Transfers]:
        config, problem = candidate.config, candidate.problem
        assert isinstance(config, MmaSyncConfig)
        a, b = (operand.load.loader for operand in candidate.layout)
        arithmetic = problem.atom.uses_tensor_cores, problem.block_scales, problem.scale_operands
        plan = MmaSyncMatmul(a, b, work_tiles, epilogue, config.tile, config.stages, config.resident, *arithmetic)
        return emit_mma_sync(plan), Transfers(Transfer.by(a), Transfer.by(b), epilogue.width)


def _configs(shape: GemmShape, target: Target, tiles: Sequence[MmaTile]) -> Iterator[Config]:
    """Every legal choice."""
    accumulator_bytes = dtypes.size_of(shape.atom.accumulator_type)
    own_tiles = PROMOTING_TILES if shape.scales or shape.atom.scale_block else TENSOR_CORE_TILES
    for tile in tiles or (own_tiles if shape.atom.uses_tensor_cores else FMA_TILES):
        registers = _registers(shape, tile)
        if registers > MOST_REGISTERS or tile.threads > target.threads_per_block:
            continue
        if shape.atom.k_block_scales * tile.k_bytes % 128:  # a k-tile takes whole tiles of scales
            continue
        if not tiles and (tile.block_m >= 4 * max(shape.m, 32) or tile.block_n >= 4 * max(shape.n, 32)):
            continue
        block_k = tile.k_bytes // shape.atom.element_bytes
        for stages in _stage_counts(shape, tile, max(ceil_div(shape.k, block_k), 1), target):
            shared = tile.shared_bytes(stages, accumulator_bytes, shape.atom.k_block_scales)
            with_spare = min(int(registers) + _SPARE_REGISTERS, MOST_REGISTERS)
            resident = max(target.resident_blocks(tile.threads, with_spare, shared)[0], 1)
            yield MmaSyncConfig(tile=tile, block_k=block_k, stages=stages, resident=resident)


def _least_seconds(shape: GemmShape, target: Target) -> float:
    """A floor under every choice's estimate."""
    multiplying = 2 * shape.results * shape.k / shape.atom.flops(target)
    waiting = target.costs.memory_latency * 3 / target.clock_hz
    return target.costs.launch_seconds + max(multiplying, shape.memory_seconds(target), waiting)


def _copies(load: OperandLoad, outer: int, tile: MmaTile, element_bytes: int) -> float:
    """Per thread and k-tile."""
    return outer * tile.k_bytes / (element_bytes * load.loader.width * tile.threads)


def _registers(shape: GemmShape, tile: MmaTile) -> float:
    accumulators = tile.warp_m * tile.warp_n * dtypes.size_of(shape.atom.accumulator_type) // 128
    if shape.scales:  # the totals, and the scales; ptxas keeps more of both alive when a k-tile has several blocks
        overlap = 8 * (shape.scales.promotions(tile.k_bytes // shape.atom.element_bytes) - 1)
        accumulators += accumulators + shape.scales.registers(tile.warp_m, tile.warp_n) + overlap
    fragments = (tile.warp_m + tile.warp_n) // 2 if shape.atom.uses_tensor_cores else 2 * tile.warp_m + tile.warp_n
    if shape.atom.scale_block:  # two sets of scales, where they lie, and their cursors
        fragments += (tile.warp_m + tile.warp_n) // 16 + 8
    sides = ((shape.a, tile.block_m), (shape.b, tile.block_n))
    cursors = sum(
        load.registers * max(_copies(load, outer, tile, shape.atom.element_bytes), 1) for load, outer in sides
    )
    return accumulators + fragments + cursors + 24


def _stage_counts(shape: GemmShape, tile: MmaTile, k_tiles: int, target: Target) -> list[int]:
    """Three stages or more, where asynchronous copies can use them and shared memory has room."""
    is_async = shape.a.loader.is_async or shape.b.loader.is_async
    wanted = (3, 4, 6) if is_async else (2,)
    counts = sorted({min(count, k_tiles + 1) if shape.k_is_known else count for count in wanted})
    sizes = dtypes.size_of(shape.atom.accumulator_type), shape.atom.k_block_scales
    return [count for count in counts if tile.shared_bytes(count, *sizes) <= target.shared_per_block]


def _k_tile_cost(shape: GemmShape, config: Config, target: Target) -> KTileCost:
    tile, k, size = config.tile, config.block_k, shape.atom.element_bytes
    multiplies = tile.block_m * tile.block_n * k
    math = 2 * multiplies * target.sms * target.clock_hz / shape.atom.flops(target)
    fragment_bytes = tile.warps * (tile.warp_m + tile.warp_n) * tile.k_bytes
    if shape.atom.uses_tensor_cores:
        instructions = multiplies * size / (16 * 8 * 32) + fragment_bytes / 512 * (13 if size == 4 else 1)
        shared = fragment_bytes / target.costs.shared_bytes_per_cycle
    else:
        loads = tile.warps * (tile.warp_m / 4 + tile.warp_n / 8) * tile.k_bytes / 16
        instructions, shared = multiplies / 32 + loads, 2 * loads
    promotions = shape.scales.promotions(k) if shape.scales else 0
    instructions += 20 * tile.warps + promotions * tile.block_m * tile.block_n / 32
    global_bytes = exposed = 0.0
    filled = shape.k / (ceil_div(shape.k, k) * k)
    for load, outer, extent in ((shape.a, tile.block_m, shape.m), (shape.b, tile.block_n, shape.n)):
        warp_copies = tile.warps * _copies(load, outer, tile, size)
        instructions += warp_copies * load.instructions
        shared += warp_copies * load.cache_cycles
        global_bytes += min(outer, extent) * k * filled * load.global_bytes
        if not load.loader.is_async:
            exposed += (
                warp_copies / tile.warps * load.instructions + load.is_scattered * target.costs.memory_latency / 2
            )
    in_flight = config.stages - 1 if shape.a.loader.is_async and shape.b.loader.is_async else 1
    return KTileCost(math, shared, instructions, global_bytes, tile.warps, in_flight, exposed)
