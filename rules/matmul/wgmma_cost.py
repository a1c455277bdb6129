"""The cost model that picks a wgmma kernel's tile, cluster and stages."""

from __future__ import annotations

import attrs

from lightsched.kernels.gemm.tma import LINE_BYTES
from lightsched.kernels.gemm.warp_specialised import LAUNCH_REGISTERS, LEAST_PRODUCER_REGISTERS, consumer_registers
from lightsched.kernels.gemm.wgmma import WgmmaTile
from lightsched.rules.common.cost import Config, GemmShape, Timer, ceil_div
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

_STAGES = range(3, 9)
_EPILOGUE_BYTES = (8192, 4096)  # for each consumer warp: four or two boxes of a TMA store
_PARTIAL_OPERATIONS = 3  # to pass a partial sum through the subtile
_LOOP_REGISTERS = 32  # of a producer that copies, besides its cursors, and of a consumer's main loop
_EPILOGUE_REGISTERS = 64  # of a consumer, besides its accumulators


@attrs.frozen(kw_only=True)
class WgmmaConfig(Config):
    epilogue_bytes: int
    producer_registers: int
    input_registers: int  # what a consumer has left to hold the epilogue's inputs
    streams_output: bool  # it is too large to be worth keeping in L2
    copying: float  # the producer's cycles for one k-tile's cp.async
    epilogue_operations: int  # for each result

    @property
    def work_shape(self) -> tuple[int, int, int]:
        return self.tile.block_m * self.tile.cluster_m, self.tile.block_n * self.tile.cluster_n, self.block_k

    def wave_size(self, target: Target) -> int:
        return target.sms // self.tile.cluster

    def raster_group(self, target: Target) -> int:
        side = (target.sms * self.tile.block_m * self.tile.block_n) ** 0.5
        return 1 << max(round(side * 1.4 / self.work_shape[0]).bit_length() - 1, 0)

    def words(self) -> list[str]:
        tile = self.tile
        return [
            f"wgmma tile {' x '.join(map(str, self.block))}",
            "ping-pong consumers" if tile.ping_pong else "cooperative consumers",
            f"{self.stages} stages",
            *([f"clusters of {tile.cluster_m} x {tile.cluster_n}"] if tile.cluster > 1 else []),
        ]


def wgmma_config(
    shape: GemmShape,
    tile: WgmmaTile,
    copied: tuple[bool, bool],
    epilogue_operations: int,
    stored_bytes: int,
    target: Target,
) -> WgmmaConfig | None:
    """The choices for a tile, if it fits. `copied` says whether cp.async, rather than TMA, loads A and B."""
    sides = zip((shape.a, shape.b), (tile.block_m, tile.block_n), copied, strict=True)
    block_k = LINE_BYTES // shape.atom.element_bytes
    copies = [(load, outer * block_k // (128 * load.loader.width)) for load, outer, is_copied in sides if is_copied]
    cursors = sum(load.registers * count for load, count in copies)
    registers = max(ceil_div(int(cursors) + _LOOP_REGISTERS, 16) * 16 + 8 if copies else 0, LEAST_PRODUCER_REGISTERS)
    memory, held = _divide_memory(shape, tile, target), tile.accumulator_registers + _EPILOGUE_REGISTERS
    if shape.scales:  # one wgmma's sums and the scales, which are gone by the epilogue
        promoting = tile.block_n // 2 + shape.scales.registers(tile.block_m // 8, tile.block_n) + _LOOP_REGISTERS
        held = max(held, tile.accumulator_registers + promoting)
    if (
        memory is None
        or target.sms < tile.cluster
        or registers >= LAUNCH_REGISTERS
        or consumer_registers(registers) < held
        or (shape.scales and tile.ping_pong)
    ):
        return None
    return WgmmaConfig(
        tile=tile,
        block_k=block_k,
        stages=memory[0],
        epilogue_bytes=memory[1],
        producer_registers=registers,
        input_registers=consumer_registers(registers) - held,
        streams_output=stored_bytes > target.l2_bytes / 2,
        copying=sum(count * max(2 * load.instructions, 4 * load.cache_cycles) for load, count in copies),
        epilogue_operations=epilogue_operations,
    )


def cluster_count(work_tiles: int | None, tile: WgmmaTile, target: Target) -> int:
    """The fewest clusters that need no more waves than all would: the others could only compete for L2."""
    most = target.sms // tile.cluster
    return ceil_div(work_tiles, ceil_div(work_tiles, most)) if work_tiles else most


def _divide_memory(shape: GemmShape, tile: WgmmaTile, target: Target) -> tuple[int, int] | None:
    """Stages and epilogue bytes. A long sum wants stages, and a short one room for its results."""
    options = [
        (stages, epilogue)
        for stages in _STAGES
        for epilogue in _EPILOGUE_BYTES
        if tile.shared_bytes(stages, epilogue) <= target.shared_per_block
    ]
    is_short = shape.k_is_known and shape.k * shape.atom.element_bytes <= 2 * LINE_BYTES
    return max(options, key=lambda option: option[::-1] if is_short else option, default=None)


def wgmma_timer(shape: GemmShape, config: WgmmaConfig, target: Target) -> Timer:
    tile, costs, k_tiles = config.tile, target.costs, ceil_div(shape.k, config.block_k)
    rows, columns = min(tile.block_m, shape.m), min(tile.block_n, shape.n)
    line_bytes = min(LINE_BYTES, shape.atom.element_bytes * shape.k)

    # One k-tile of one block, in cycles. Each wgmma reads its 64 rows of A and the whole of B.
    operations = 2 * tile.block_m * tile.block_n * config.block_k
    atom = shape.atom.by("wgmma", target)
    assert atom is not None
    math = operations * target.sms * target.clock_hz / atom.flops(target)
    passes = shape.scales.promotions(config.block_k) * (1 + (shape.scales.span == 1)) if shape.scales else 0
    promoting = passes * tile.block_m * tile.block_n / 128
    lines = tile.block_m // 64 * (64 + tile.block_n) + costs.fill_share * (tile.block_m + tile.block_n)
    shared = lines * LINE_BYTES / costs.shared_bytes_per_cycle
    # Requests merge only where other tiles want the same boxes, so an operand that none shares counts in full.
    a_weight, b_weight = (1 if is_shared else costs.tma_l2_reuse for is_shared in (shape.n > columns, shape.m > rows))
    from_l2 = (a_weight * rows / tile.cluster_n + b_weight * columns / tile.cluster_m) * line_bytes
    into_sm = (rows + columns) * line_bytes / costs.tma_bytes_per_cycle

    def waves(work_tiles: int, k_tiles: int, operations: int, output_bytes: int, reuse: float) -> tuple[float, float]:
        """These work tiles' cycles, and what the last wave takes more if nothing follows to hide its epilogue."""
        clusters = cluster_count(work_tiles, tile, target)
        l2_rate = target.l2_bandwidth / target.clock_hz / (clusters * tile.cluster)
        arriving = max(from_l2 / (costs.tma_l2_reuse * l2_rate), into_sm)
        k_tile_cycles = costs.overlapped(math + costs.wgmma_gap, shared, arriving, config.copying, promoting)
        main_loop = k_tiles * max(k_tile_cycles, shape.latency(*config.work_shape[:2], target) / (config.stages - 2))

        # In ping-pong a consumer has half the warps for its epilogue, but the other's main loop hides it.
        issuing = tile.block_m * tile.block_n * (operations + 2) / 128 * (1.5 if tile.ping_pong else 1)
        epilogue = costs.overlapped(
            issuing, rows * columns * output_bytes / min(reuse * l2_rate, costs.tma_bytes_per_cycle)
        )
        alone = main_loop + epilogue
        each = max(costs.overlapped(main_loop, epilogue), alone / 2) if tile.ping_pong else alone
        return ceil_div(work_tiles, clusters) * each, alone - each

    def cycles(whole: int, slices: int, slice_k_tiles: int) -> float:
        total, last = costs.wgmma_start + costs.cluster_start * (tile.cluster > 1) + 2.0 * costs.memory_latency, 0.0
        if whole:
            time, last = waves(whole, k_tiles, config.epilogue_operations, shape.output_bytes, costs.tma_l2_reuse)
            total += time
        if slices:
            time, last = waves(slices, slice_k_tiles, _PARTIAL_OPERATIONS, 4, 1)
            total += time
        return total + last

    return cycles
