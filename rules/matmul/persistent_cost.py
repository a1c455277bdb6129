"""The cost model that picks a persistent product's tile, cluster and stages, whatever multiplies."""

from __future__ import annotations

import math

import attrs

from lightsched.integers import ceil_div
from lightsched.kernels.gemm.persistent import PersistentTile
from lightsched.kernels.gemm.tma import LINE_BYTES
from lightsched.kernels.gemm.warp_specialised import (
    LEAST_PRODUCER_REGISTERS,
    block_threads,
    consumer_registers,
    launch_registers,
)
from lightsched.rules.common.cost import Config, GemmShape, Timer
from lightsched.target import Target

_FEWEST_STAGES = 3
_EPILOGUE_BYTES = (8192, 4096)  # for each consumer warp: four or two boxes of a TMA store
_PARTIAL_OPERATIONS = 3  # to pass a partial sum through the subtile
_LOOP_REGISTERS = 32  # of a producer that copies, besides its cursors, and of a consumer's main loop
_COPY_MARGIN = 16  # that the same producer may need more on Blackwell, and gets if there is room
_EPILOGUE_REGISTERS = 64  # of a consumer, besides its accumulators


@attrs.frozen(kw_only=True)
class PersistentConfig(Config):
    instruction: str
    epilogue_bytes: int
    producer_registers: int
    input_registers: int  # what a consumer has left to hold the epilogue's inputs
    streams_output: bool  # it is too large to be worth keeping in L2
    copying: float  # the producer's cycles for one k-tile's cp.async
    epilogue_operations: int  # for each result

    @property
    def work_shape(self) -> tuple[int, int, int]:
        down, across = self.tile.cluster_shape
        return self.tile.block_m * down, self.tile.block_n * across, self.block_k

    def wave_size(self, target: Target) -> int:
        return target.sms // self.tile.cluster

    def raster_group(self, target: Target) -> int:
        side = (target.sms * self.tile.block_m * self.tile.block_n) ** 0.5
        return 1 << max(round(side * 1.4 / self.work_shape[0]).bit_length() - 1, 0)

    def words(self) -> list[str]:
        tile = self.tile
        return [
            f"{self.instruction} tile {' x '.join(map(str, self.block))}",
            *tile.words(),
            f"{self.stages} stages",
            *([f"clusters of {' x '.join(map(str, tile.cluster_shape))}"] if tile.cluster > 1 else []),
        ]


def persistent_config(
    instruction: str,
    shape: GemmShape,
    tile: PersistentTile,
    copied: tuple[bool, bool],
    epilogue_operations: int,
    stored_bytes: int,
    target: Target,
) -> PersistentConfig | None:
    """The choices for a tile, if it fits. `copied` says whether cp.async, rather than TMA, loads A and B."""
    sides = zip((shape.a, shape.b), (tile.block_m, tile.block_n), copied, strict=True)
    block_k = LINE_BYTES // shape.atom.element_bytes
    copies = [(load, outer * block_k // (128 * load.loader.width)) for load, outer, is_copied in sides if is_copied]
    cursors = sum(load.registers * count for load, count in copies)
    registers = max(ceil_div(int(cursors) + _LOOP_REGISTERS, 16) * 16 + 8 if copies else 0, LEAST_PRODUCER_REGISTERS)
    memory, held = _divide_memory(shape, tile, target), tile.accumulator_registers + _EPILOGUE_REGISTERS
    if shape.scales:  # one block's sums and the scales, which are gone by the epilogue
        promoting = tile.block_n // 2 + shape.scales.registers(tile.block_m // 8, tile.block_n) + _LOOP_REGISTERS
        held = max(held, tile.accumulator_registers + promoting)
    producer_warps = tile.producer_warps(any(copied))
    if copies and target.has("tcgen05") and consumer_registers(registers + _COPY_MARGIN, producer_warps) >= held:
        registers += _COPY_MARGIN * (registers + _COPY_MARGIN < launch_registers(producer_warps))
    spare = consumer_registers(registers, producer_warps) - held
    if (
        memory is None
        or target.sms < tile.cluster
        or target.threads_per_block < block_threads(producer_warps)
        or registers >= launch_registers(producer_warps)
        or spare < 0
        or (shape.scales and not tile.can_promote)
        or (any(copied) and not tile.can_copy)
    ):
        return None
    return PersistentConfig(
        instruction=instruction,
        tile=tile,
        block_k=block_k,
        stages=memory[0],
        epilogue_bytes=memory[1],
        producer_registers=registers,
        input_registers=spare,
        streams_output=stored_bytes > target.l2_bytes / 2,
        copying=sum(count * max(2 * load.instructions, 4 * load.cache_cycles) for load, count in copies),
        epilogue_operations=epilogue_operations,
    )


def cluster_count(work_tiles: int | None, tile: PersistentTile, target: Target) -> int:
    """The fewest clusters that need no more waves than all would: the others could only compete for L2."""
    most = target.sms // tile.cluster
    return ceil_div(work_tiles, ceil_div(work_tiles, most)) if work_tiles else most


def _divide_memory(shape: GemmShape, tile: PersistentTile, target: Target) -> tuple[int, int] | None:
    """Stages and epilogue bytes. A long sum wants stages, and a short one room for its results."""
    options = [
        (stages, epilogue)
        for stages in range(_FEWEST_STAGES, tile.most_stages + 1)
        for epilogue in _EPILOGUE_BYTES
        if tile.shared_bytes(stages, epilogue, shape.atom.k_block_scales) <= target.shared_per_block
    ]
    is_short = shape.k_is_known and shape.k * shape.atom.element_bytes <= 2 * LINE_BYTES
    return max(options, key=lambda option: option[::-1] if is_short else option, default=None)


@attrs.frozen(kw_only=True)
class Multiplying:
    """What a main loop's way of multiplying costs a block, in cycles."""

    math: float  # for a k-tile
    shared: float  # the same of shared memory
    start: float
    held_stages: int  # that no load can be filling
    hides_epilogue: bool  # behind the next tile's main loop
    epilogue_slowdown: float = 1
    handover: float = 0  # for which it waits between tiles
    feed: float = 1  # how fast its operands arrive, over the target's rates for L2 and TMA


def math_cycles(shape: GemmShape, config: PersistentConfig, target: Target) -> float:
    """For one k-tile of one block, at the peak."""
    atom = shape.atom.by(config.instruction, target)
    assert atom is not None
    return 2 * math.prod(config.block) * target.sms * target.clock_hz / atom.flops(target)


def persistent_timer(shape: GemmShape, config: PersistentConfig, target: Target, own: Multiplying) -> Timer:
    tile, costs, k_tiles = config.tile, target.costs, ceil_div(shape.k, config.block_k)
    rows, columns = min(tile.block_m, shape.m), min(tile.block_n, shape.n)
    line_bytes = min(LINE_BYTES, shape.atom.element_bytes * shape.k)

    # One k-tile of one block, in cycles.
    passes = shape.scales.promotions(config.block_k) * (1 + (shape.scales.span == 1)) if shape.scales else 0
    promoting = passes * tile.block_m * tile.block_n / 128
    (_, a_sharers), (b_outer, b_sharers) = tile.operand_tiles
    b_lines = min(b_outer, shape.n)
    # Requests merge only where other tiles want the same boxes, so an operand that none shares counts in full.
    a_weight, b_weight = (1 if is_shared else costs.tma_l2_reuse for is_shared in (shape.n > columns, shape.m > rows))
    from_l2 = (a_weight * rows / a_sharers + b_weight * b_lines / b_sharers) * line_bytes
    scales = tile.scale_bytes(shape.atom.k_block_scales)
    from_l2 += scales
    into_sm = ((rows + b_lines) * line_bytes + scales) / costs.tma_bytes_per_cycle
    waiting = shape.latency(*config.work_shape[:2], target) / (config.stages - own.held_stages)

    def waves(work_tiles: int, k_tiles: int, operations: int, output_bytes: int, reuse: float) -> tuple[float, float]:
        """These work tiles' cycles, and what the last wave takes more if nothing follows to hide its epilogue."""
        clusters = cluster_count(work_tiles, tile, target)
        l2_rate = target.l2_bandwidth / target.clock_hz / (clusters * tile.cluster)
        arriving = max(from_l2 / (costs.tma_l2_reuse * l2_rate), into_sm) / own.feed
        k_tile_cycles = costs.overlapped(own.math, own.shared, arriving, config.copying, promoting)
        main_loop = k_tiles * max(k_tile_cycles, waiting)

        issuing = tile.block_m * tile.block_n * (operations + 2) / 128 * own.epilogue_slowdown
        epilogue = costs.overlapped(
            issuing, rows * columns * output_bytes / min(reuse * l2_rate, costs.tma_bytes_per_cycle)
        )
        alone = main_loop + epilogue
        each = costs.overlapped(main_loop + own.handover, epilogue) if own.hides_epilogue else alone
        return ceil_div(work_tiles, clusters) * each, alone - each

    def cycles(whole: int, slices: int, slice_k_tiles: int) -> float:
        total, last = own.start + costs.cluster_start * (tile.cluster > 1) + 2.0 * costs.memory_latency, 0.0
        if whole:
            time, last = waves(whole, k_tiles, config.epilogue_operations, shape.output_bytes, costs.tma_l2_reuse)
            total += time
        if slices:
            time, last = waves(slices, slice_k_tiles, _PARTIAL_OPERATIONS, 4, 1)
            total += time
        return total + last

    return cycles
