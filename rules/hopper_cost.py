"""The cost model that picks a wgmma kernel's tile, cluster, stages and split of the sum.

Like the model for mma.sync, with which its estimates are compared, it only ranks choices.
"""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from lightsched.kernels.hopper import LINE_BYTES, TILE_DEPTH, WgmmaTile, consumer_registers
from lightsched.rules.matmul_cost import (
    FEWEST_STEPS_PER_SPLIT,
    MEMORY_LATENCY,
    SHARED_BYTES_PER_CYCLE,
    Workload,
    ceil_div,
    overlapped,
    with_split,
)
from lightsched.rules.matmul_feeds import Feed
from lightsched.schedule.target import Target

_SHAPES = (
    WgmmaTile(128, 256),
    WgmmaTile(256, 128),
    WgmmaTile(128, 192),
    WgmmaTile(128, 128),
    WgmmaTile(128, 64),
    WgmmaTile(128, 128, takes_turns=True),
    WgmmaTile(64, 256, takes_turns=True),
    WgmmaTile(128, 64, takes_turns=True),
    WgmmaTile(64, 128, takes_turns=True),
    WgmmaTile(64, 64, takes_turns=True),
)
WGMMA_TILES = tuple(
    attrs.evolve(shape, cluster_rows=rows, cluster_columns=columns)
    for shape in _SHAPES
    for rows, columns in ((1, 1), (2, 1), (1, 2))
)

_STAGES = range(3, 9)
_OUTLET_BYTES = (8192, 4096)  # for each consumer warp: four or two boxes of a TMA store
_LEAST_PRODUCER_REGISTERS = 40
_LOOP_REGISTERS = 32  # of a producer that copies, besides its cursors
_EPILOGUE_REGISTERS = 64  # of a consumer, besides its sums
_FILL_SHARE = 0.75  # of the writes to the ring that delay reads; a guess
_PORT_BYTES_PER_CYCLE = 64  # what TMA can draw into one SM
_L2_REUSE = 1.5  # neighbouring SMs ask for the same boxes at the same time, and their requests merge
_START_CYCLES = 300  # barriers, tensor maps and registers
_CLUSTER_START_CYCLES = 400
_STEP_CYCLES = 16  # between one group of wgmmas and the next


@attrs.frozen
class WgmmaChoice:
    tile: WgmmaTile
    stages: int
    outlet_bytes: int
    producer_registers: int
    splits: int
    seconds: float

    @property
    def input_registers(self) -> int:
        """What a consumer has left to hold the epilogue's inputs."""
        return consumer_registers(self.producer_registers) - self.tile.sum_registers - _EPILOGUE_REGISTERS


def wgmma_choices(
    work: Workload, tile: WgmmaTile, copied: tuple[bool, bool], epilogue_operations: int, target: Target
) -> Iterator[WgmmaChoice]:
    """The legal choices for a tile. `copied` says whether cp.async, rather than TMA, loads A and B."""
    sides = zip((work.a, work.b), (tile.rows, tile.columns), copied, strict=True)
    copies = [(feed, outer * TILE_DEPTH // (128 * feed.loader.width)) for feed, outer, is_copied in sides if is_copied]
    cursors = sum(feed.registers * count for feed, count in copies)
    registers = max(ceil_div(int(cursors) + _LOOP_REGISTERS, 16) * 16 + 8 if copies else 0, _LEAST_PRODUCER_REGISTERS)
    memory = _divide_memory(work, tile, target)
    if memory is None or registers >= 168 or consumer_registers(registers) < tile.sum_registers + _EPILOGUE_REGISTERS:
        return
    tiles = cluster_tiles(work.batch, work.rows, work.columns, tile)
    steps, clusters = ceil_div(work.depth, TILE_DEPTH), target.sms // tile.cluster
    if not clusters:
        return
    filling = min(clusters // tiles, steps // FEWEST_STEPS_PER_SPLIT) if work.can_split else 1
    for splits in sorted({1, max(filling // 2, 1), max(filling, 1)}):
        operations = epilogue_operations if splits == 1 else 0
        seconds = _seconds(work, tile, copies, operations, memory[0], tiles * splits, splits, target)
        yield WgmmaChoice(tile, *memory, registers, splits, seconds)


def cluster_tiles(batch: int, rows: int, columns: int, tile: WgmmaTile) -> int:
    """The pieces of the result, each of which one cluster computes."""
    down, across = tile.rows * tile.cluster_rows, tile.columns * tile.cluster_columns
    return batch * ceil_div(rows, down) * ceil_div(columns, across)


def cluster_count(tasks: int | None, tile: WgmmaTile, target: Target) -> int:
    """The fewest clusters that need no more rounds than all would: the others could only compete for L2."""
    most = target.sms // tile.cluster
    return ceil_div(tasks, ceil_div(tasks, most)) if tasks else most


def band_height(tile: WgmmaTile, target: Target) -> int:
    """The rows of clusters in a band that make the tiles in flight cover a square, which shares the most data."""
    side = (target.sms * tile.rows * tile.columns) ** 0.5
    return 1 << max(round(side * 1.4 / (tile.rows * tile.cluster_rows)).bit_length() - 1, 0)


def _divide_memory(work: Workload, tile: WgmmaTile, target: Target) -> tuple[int, int] | None:
    """Stages and outlet bytes. A long sum wants stages, and a short one room for its results."""
    options = [
        (stages, outlet)
        for stages in _STAGES
        for outlet in _OUTLET_BYTES
        if tile.shared_bytes(stages, outlet) <= target.shared_per_block
    ]
    is_short = work.depth_is_known and work.depth <= 2 * TILE_DEPTH
    return max(options, key=lambda option: option[::-1] if is_short else option, default=None)


def _seconds(
    work: Workload,
    tile: WgmmaTile,
    copies: list[tuple[Feed, int]],
    epilogue_operations: int,
    stages: int,
    tasks: int,
    splits: int,
    target: Target,
) -> float:
    clusters = cluster_count(tasks, tile, target)
    rounds = ceil_div(tasks, clusters)
    l2_rate = _L2_REUSE * target.l2_bandwidth / target.clock_hz / (clusters * tile.cluster)

    # One step of one block, in cycles. Each wgmma reads its 64 rows of A and the whole of B.
    math = 2 * tile.rows * tile.columns * TILE_DEPTH * target.sms * target.clock_hz / target.tensor_flops
    lines = tile.rows // 64 * (64 + tile.columns) + _FILL_SHARE * (tile.rows + tile.columns)
    shared = lines * LINE_BYTES / SHARED_BYTES_PER_CYCLE
    rows, columns = min(tile.rows, work.rows), min(tile.columns, work.columns)
    line_bytes = min(LINE_BYTES, 2 * work.depth)
    from_l2 = (rows / tile.cluster_columns + columns / tile.cluster_rows) * line_bytes / l2_rate
    arriving = max(from_l2, (rows + columns) * line_bytes / _PORT_BYTES_PER_CYCLE)
    copying = sum(count * max(2 * feed.instructions, 4 * feed.cache_cycles) for feed, count in copies)
    step = overlapped(math + _STEP_CYCLES, shared, arriving, copying)
    main_loop = ceil_div(ceil_div(work.depth, TILE_DEPTH), splits) * max(step, MEMORY_LATENCY / (stages - 2))

    # A consumer that takes turns has half the warps for its epilogue, but the other's main loop hides it.
    output_bytes = 4 if splits > 1 else work.output_bytes
    issuing = tile.rows * tile.columns * (epilogue_operations + 2) / 128 * (1.5 if tile.takes_turns else 1)
    epilogue = overlapped(issuing, rows * columns * output_bytes / min(l2_rate, _PORT_BYTES_PER_CYCLE))
    if tile.takes_turns:
        cycles = (rounds - 1) * max(overlapped(main_loop, epilogue), (main_loop + epilogue) / 2) + main_loop + epilogue
    else:
        cycles = rounds * (main_loop + epilogue)
    cycles += _START_CYCLES + _CLUSTER_START_CYCLES * (tile.cluster > 1) + 2 * MEMORY_LATENCY

    results = work.batch * work.rows * work.columns
    memory = (work.input_bytes + results * work.output_bytes) / target.memory_bandwidth
    seconds = overlapped(cycles / target.clock_hz, memory)
    return with_split(seconds, splits, results * 4, target)
