"""The cost model that picks a tile, a number of stages and a split of the sum.

It lists the legal choices and estimates each from the target's SMs, registers, shared memory and
bandwidths. The estimates only rank choices: they are not predictions of run time.
"""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from lightsched.ir import dtypes
from lightsched.kernels.matmul import Tile
from lightsched.rules.matmul_feeds import Feed
from lightsched.rules.matmul_math import Math
from lightsched.schedule.target import Target

# Rows, columns, bytes of depth, and a warp's rows and columns.
TENSOR_CORE_TILES = (
    Tile(128, 256, 128, 64, 64),
    Tile(256, 128, 128, 64, 64),
    Tile(128, 256, 64, 64, 64),
    Tile(128, 128, 128, 64, 64),
    Tile(128, 128, 64, 64, 64),
    Tile(128, 128, 64, 32, 64),
    Tile(64, 256, 64, 64, 64),
    Tile(256, 64, 64, 64, 64),
    Tile(64, 128, 128, 32, 64),
    Tile(128, 64, 64, 32, 64),
    Tile(64, 64, 128, 32, 32),
    Tile(32, 128, 128, 32, 32),
    Tile(128, 32, 64, 32, 32),
    Tile(16, 128, 128, 16, 32),
    Tile(16, 128, 64, 16, 32),
    Tile(16, 64, 128, 16, 16),
    Tile(32, 32, 256, 16, 16),
    Tile(32, 32, 64, 16, 16),
)
FMA_TILES = (
    Tile(128, 128, 64, 32, 64),
    Tile(64, 128, 64, 32, 64),
    Tile(64, 64, 64, 32, 32),
    Tile(16, 128, 64, 16, 32),
    Tile(32, 64, 64, 16, 32),
    Tile(16, 32, 32, 16, 32),
)

LAUNCH_SECONDS = 3e-6  # one more launch, with the drain and refill of the GPU around it
_LEAST_SPLIT_GAIN = 10e-6
_REGISTERS_PER_SM = 65536
_MOST_REGISTERS = 255
_SPARE_REGISTERS = 40  # beyond the estimate, before ptxas is held to an occupancy
_RESERVED_SHARED = 1024  # bytes that each resident block costs besides its own
_SCHEDULERS = 4  # warp schedulers, each with its share of the tensor cores
SHARED_BYTES_PER_CYCLE = 128
_PORT_BYTES_PER_CYCLE = 40  # what one SM can draw from L2, however idle the others are
MEMORY_LATENCY = 700  # cycles
_BARRIER_CYCLES = 40
_IMPERFECT_OVERLAP = 0.15  # of the work on the less busy units that is not hidden
FEWEST_STEPS_PER_SPLIT = 4


@attrs.frozen
class Workload:
    """A matrix product as numbers."""

    batch: int
    rows: int
    columns: int
    depth: int
    math: Math
    a: Feed
    b: Feed
    input_bytes: int  # distinct bytes of both operands
    output_bytes: int  # that the epilogue moves for each result
    can_split: bool
    depth_is_known: bool


@attrs.frozen
class Choice:
    tile: Tile
    stages: int
    splits: int
    resident: int  # blocks that fit an SM with registers to spare
    seconds: float


def tiles_for(math: Math) -> tuple[Tile, ...]:
    return TENSOR_CORE_TILES if math.uses_tensor_cores else FMA_TILES


def choices(work: Workload, target: Target, tiles: tuple[Tile, ...] | None = None) -> Iterator[Choice]:
    """Every legal choice, with its estimated time."""
    sum_bytes = dtypes.size_of(work.math.sum_type)
    for tile in tiles or tiles_for(work.math):
        registers = _registers(work, tile)
        if registers > _MOST_REGISTERS or tile.threads > target.threads_per_block:
            continue
        if not tiles and (tile.rows >= 4 * max(work.rows, 32) or tile.columns >= 4 * max(work.columns, 32)):
            continue
        tile_count = work.batch * ceil_div(work.rows, tile.rows) * ceil_div(work.columns, tile.columns)
        steps = max(ceil_div(work.depth * work.math.element_bytes, tile.depth_bytes), 1)
        step = _Step.of(work, tile, target)
        for stages in _stage_counts(work, tile, steps, target):
            shared = tile.shared_bytes(stages, sum_bytes)
            by_shared = max(target.shared_per_sm // (shared + _RESERVED_SHARED), 1)
            room = min(by_shared, target.threads_per_sm // tile.threads, target.blocks_per_sm)
            resident = _resident(room, tile, min(registers + _SPARE_REGISTERS, _MOST_REGISTERS))
            for splits in _split_counts(work, tile_count, steps, resident, target):
                seconds = _seconds(work, tile, step, stages, splits, resident, tile_count, steps, target)
                yield Choice(tile, stages, splits, resident, seconds)


def least_seconds(work: Workload, target: Target) -> float:
    """A floor under every choice's estimate."""
    results = work.batch * work.rows * work.columns
    memory = (work.input_bytes + results * work.output_bytes) / target.memory_bandwidth
    return max(2 * results * work.depth / work.math.flops(target), memory, MEMORY_LATENCY * 3 / target.clock_hz)


def pack_seconds(bytes_moved: int, target: Target) -> float:
    return LAUNCH_SECONDS + bytes_moved / (0.8 * target.memory_bandwidth)


def with_split(seconds: float, splits: int, result_bytes: int, target: Target) -> float:
    """A product's estimate with the launch that adds up its partial sums, if it has one.

    A split also costs the host a launch and a workspace, and takes the epilogue out of the product's
    kernel. So it is charged the least gain that is worth that.
    """
    if splits == 1:
        return seconds
    partials = splits * result_bytes
    rate = target.l2_bandwidth if partials < target.l2_bytes / 2 else target.memory_bandwidth / 2
    seconds += LAUNCH_SECONDS + partials / rate + ceil_div(splits, 16) * MEMORY_LATENCY / target.clock_hz
    return seconds + _LEAST_SPLIT_GAIN


def band_height(tile: Tile, resident: int, target: Target) -> int:
    """The row tiles of a band that make the blocks in flight cover a square, which shares the most data."""
    in_flight = target.sms * resident
    return 1 << round(max(in_flight * tile.columns // tile.rows, 1).bit_length() / 2 - 0.3)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _copies(feed: Feed, outer: int, tile: Tile, element_bytes: int) -> float:
    """Per thread and step."""
    return outer * tile.depth_bytes / (element_bytes * feed.loader.width * tile.threads)


def _registers(work: Workload, tile: Tile) -> float:
    sums = tile.warp_rows * tile.warp_columns * dtypes.size_of(work.math.sum_type) // 128
    if work.math.uses_tensor_cores:
        fragments = (tile.warp_rows + tile.warp_columns) // 2
    else:
        fragments = 2 * tile.warp_rows + tile.warp_columns
    sides = ((work.a, tile.rows), (work.b, tile.columns))
    cursors = sum(feed.registers * max(_copies(feed, outer, tile, work.math.element_bytes), 1) for feed, outer in sides)
    return sums + fragments + cursors + 24


def _resident(room: int, tile: Tile, registers: float) -> int:
    return max(min(room, int(_REGISTERS_PER_SM // (tile.threads * registers))), 1)


def _stage_counts(work: Workload, tile: Tile, steps: int, target: Target) -> list[int]:
    """Three stages or more, where asynchronous copies can use them and shared memory has room."""
    is_async = work.a.loader.is_async or work.b.loader.is_async
    wanted = (3, 4, 6) if is_async else (2,)
    counts = sorted({min(count, steps + 1) if work.depth_is_known else count for count in wanted})
    sum_bytes = dtypes.size_of(work.math.sum_type)
    return [count for count in counts if tile.shared_bytes(count, sum_bytes) <= target.shared_per_block]


def _split_counts(work: Workload, tile_count: int, steps: int, resident: int, target: Target) -> list[int]:
    """No split, and those that just fill one, two or three blocks on every SM."""
    if not work.can_split or tile_count >= 2 * target.sms:
        return [1]
    fills = (target.sms * blocks // tile_count for blocks in range(1, max(min(resident, 3), 2) + 1))
    return sorted({1, *(max(min(splits, steps // FEWEST_STEPS_PER_SPLIT), 1) for splits in fills)})


@attrs.frozen
class _Step:
    """What one step of one block asks of an SM's units, in cycles, and of L2, in bytes."""

    math: float
    shared: float
    issue: float
    exposed: float  # a warp's own cycles on operands that pass through registers, in which it multiplies nothing
    global_bytes: float

    @staticmethod
    def of(work: Workload, tile: Tile, target: Target) -> _Step:
        size = work.math.element_bytes
        depth = tile.depth_bytes // size
        multiplies = tile.rows * tile.columns * depth
        math = 2 * multiplies * target.sms * target.clock_hz / work.math.flops(target)
        fragment_bytes = tile.warps * (tile.warp_rows + tile.warp_columns) * tile.depth_bytes
        if work.math.uses_tensor_cores:
            instructions = multiplies * size / (16 * 8 * 32) + fragment_bytes / 512 * (13 if size == 4 else 1)
            shared = fragment_bytes / SHARED_BYTES_PER_CYCLE
        else:
            loads = tile.warps * (tile.warp_rows / 4 + tile.warp_columns / 8) * tile.depth_bytes / 16
            instructions, shared = multiplies / 32 + loads, 2 * loads
        instructions += 20 * tile.warps
        global_bytes = exposed = 0.0
        filled = work.depth / (ceil_div(work.depth, depth) * depth)
        for feed, outer, extent in ((work.a, tile.rows, work.rows), (work.b, tile.columns, work.columns)):
            warp_copies = tile.warps * _copies(feed, outer, tile, size)
            instructions += warp_copies * feed.instructions
            shared += warp_copies * feed.cache_cycles
            global_bytes += min(outer, extent) * depth * filled * feed.global_bytes
            if not feed.loader.is_async:
                exposed += warp_copies / tile.warps * feed.instructions + feed.is_scattered * MEMORY_LATENCY / 2
        return _Step(math, shared, instructions / _SCHEDULERS, exposed, global_bytes)


def overlapped(*costs: float) -> float:
    longest = max(costs)
    return longest + _IMPERFECT_OVERLAP * (sum(costs) - longest)


def _seconds(
    work: Workload,
    tile: Tile,
    step: _Step,
    stages: int,
    splits: int,
    resident: int,
    tile_count: int,
    steps: int,
    target: Target,
) -> float:
    blocks = max(tile_count * splits, 1)
    turns = ceil_div(blocks, target.sms)  # blocks on the busiest SM
    together = min(resident, turns)
    bandwidth = min(target.l2_bandwidth / target.clock_hz / min(blocks, target.sms), _PORT_BYTES_PER_CYCLE)

    # A scheduler with one warp has nothing to run while that warp waits.
    warps = tile.warps * together / _SCHEDULERS
    stalls = 1 / warps if warps < 1 else 1 + 0.1 / warps**2
    busy = overlapped(step.math * stalls, step.shared, step.issue * stalls, step.global_bytes / bandwidth)
    steps_in_flight = stages - 1 if work.a.loader.is_async and work.b.loader.is_async else 1
    step_cycles = max(busy + (_BARRIER_CYCLES + step.exposed) / together, MEMORY_LATENCY / (steps_in_flight * together))

    sum_bytes = dtypes.size_of(work.math.sum_type)
    output_bytes = sum_bytes if splits > 1 else work.output_bytes
    results = min(tile.rows, work.rows) * min(tile.columns, work.columns)
    leaving = tile.rows * tile.columns * 2 * sum_bytes / SHARED_BYTES_PER_CYCLE + results * output_bytes / bandwidth
    # Other resident blocks keep multiplying while one fills its pipeline or stores.
    ends = (3 * MEMORY_LATENCY + leaving) / together + _IMPERFECT_OVERLAP * leaving
    on_chip = turns * (ceil_div(steps, splits) * step_cycles + ends) / target.clock_hz

    result_count = work.batch * work.rows * work.columns
    memory = (work.input_bytes + result_count * work.output_bytes) / target.memory_bandwidth
    seconds = overlapped(on_chip, memory)
    return with_split(seconds, splits, result_count * sum_bytes, target)
