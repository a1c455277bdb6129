"""What the cost models of all main loops share: a product as numbers, and the time of its k-tiles."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from lightsched.analysis.index.estimates import estimate
from lightsched.integers import ceil_div
from lightsched.ir import dtypes
from lightsched.ir.expr import Expr
from lightsched.ir.traverse import loads_in
from lightsched.kernels.gemm.promotion import BlockScales
from lightsched.rules.common.loads import Layout, OperandLoad
from lightsched.target import Target
from lightsched.target.atoms import MmaAtom
from lightsched.target.roofline import launch_seconds, memory_seconds, sm_bytes_per_cycle

MOST_REGISTERS = 255  # of a thread
_FREE_SWELLING = 1.5  # three channels padded to four stay below this
_SCHEDULERS = 4  # warp schedulers, each with its share of the tensor cores

# A main loop's cycles for so many whole tiles, then so many slices of so many k-tiles each.
Timer = Callable[[int, int, int], float]


@attrs.frozen(kw_only=True)
class Config:
    """What every main loop chooses. Each adds fields of its own."""

    tile: Any  # the loop's own type, with `block_m` and `block_n`
    block_k: int
    stages: int
    resident: int = 1  # blocks that fit an SM with registers to spare
    fewest_k_tiles: int = 4  # in a split-K slice

    @property
    def block(self) -> tuple[int, int, int]:
        return self.tile.block_m, self.tile.block_n, self.block_k

    @property
    def work_shape(self) -> tuple[int, int, int]:
        """The same for all the blocks that share a work tile."""
        return self.block

    def wave_size(self, target: Target) -> int:
        """The work tiles that it takes to give every SM work."""
        return target.sms

    def raster_group(self, target: Target) -> int:
        """The rows of tiles that make the work tiles in flight cover a square, which shares the most data."""
        return 8

    def words(self) -> list[str]:
        raise NotImplementedError


@attrs.frozen
class GemmShape:
    """A matrix product in one layout, as numbers. An attention is one whose sum runs over the keys."""

    batch: int
    m: int
    n: int
    k: int
    atom: MmaAtom
    a: OperandLoad
    b: OperandLoad
    input_bytes: int  # distinct bytes of both operands
    output_bytes: int  # that the epilogue moves for each result
    can_split: bool
    k_is_known: bool
    repack_seconds: float
    is_attention: bool = False  # then no tile shares its queries, and all tiles are split or none
    row_groups: int = 0  # each with its own B
    scales: BlockScales | None = None

    @property
    def results(self) -> int:
        return self.batch * self.m * self.n

    def tiles(self, height: int, width: int) -> int:
        down = ceil_div(self.m, height)
        down = min(down + self.row_groups - 1, self.m) if self.row_groups else down
        return self.batch * down * ceil_div(self.n, width)

    def latency(self, height: int, width: int, target: Target) -> float:
        """Of a k-tile's loads. Where no other tile shares them, they queue behind all that memory is delivering."""
        is_unshared = self.m <= height or (self.n <= width and not self.is_attention)
        is_busy = memory_seconds(target, self.input_bytes) > target.costs.memory_latency / target.clock_hz
        return target.costs.memory_latency * (target.costs.loaded_latencies if is_busy and is_unshared else 1)

    def memory_seconds(self, target: Target) -> float:
        return memory_seconds(target, self.input_bytes + self.results * self.output_bytes)


def block_timer(shape: GemmShape, config: Config, cycles: Callable[[int, int, int], float]) -> Timer:
    """From the `cycles` of so many blocks, which each run so many k-tiles and move so many bytes for each result."""
    k_tiles, partial_bytes = ceil_div(shape.k, config.block_k), dtypes.size_of(shape.atom.accumulator_type)
    return lambda whole, slices, slice_k_tiles: (
        (whole and cycles(whole, k_tiles, shape.output_bytes))
        + (slices and cycles(slices, slice_k_tiles, partial_bytes))
    )


@attrs.frozen
class KTileCost:
    """What one k-tile of one block asks of an SM's units, in cycles, and of L2, in bytes."""

    math: float
    shared: float
    instructions: float  # of all its warps
    global_bytes: float
    warps: int  # that multiply
    in_flight: float  # k-tiles whose loads wait for memory together
    exposed: float = 0  # a warp's own cycles on operands that pass through registers, in which it multiplies nothing

    def timer(self, shape: GemmShape, config: Config, target: Target) -> Timer:
        (height, width, _), costs, issue = config.block, target.costs, self.instructions / _SCHEDULERS
        latency, results = shape.latency(height, width, target), min(height, shape.m) * min(width, shape.n)
        turning = height * width * 2 * dtypes.size_of(shape.atom.accumulator_type) / costs.shared_bytes_per_cycle

        def cycles(blocks: int, k_tiles: int, output_bytes: int) -> float:
            waves = ceil_div(blocks, target.sms)  # blocks on the busiest SM
            together, bandwidth = min(config.resident, waves), sm_bytes_per_cycle(target, blocks)
            # A scheduler with one warp has nothing to run while that warp waits.
            warps = self.warps * together / _SCHEDULERS
            stalls = 1 / warps if warps < 1 else 1 + 0.1 / warps**2
            busy = costs.overlapped(self.math * stalls, self.shared, issue * stalls, self.global_bytes / bandwidth)
            each = max(busy + (costs.barrier + self.exposed) / together, latency / (self.in_flight * together))
            leaving = turning + results * output_bytes / bandwidth
            # Other resident blocks keep multiplying while one fills its pipeline or stores.
            ends = (3 * costs.memory_latency + leaving) / together + costs.imperfect_overlap * leaving
            return waves * (k_tiles * each + ends)

        return block_timer(shape, config, cycles)


def bytes_read(values: Sequence[Expr], sizes: Mapping[str, int], most_elements: int) -> int:
    buffers = dict.fromkeys(fetch.value for fetch in loads_in(values))
    return sum(min(estimate(buffer.size, sizes), most_elements) * dtypes.size_of(buffer.dtype) for buffer in buffers)


def repack_seconds(layout: Layout, sizes: Mapping[str, int], target: Target) -> float:
    seconds = 0.0
    for operand in layout:
        if operand.repack is not None and not operand.is_constant:
            repacked = operand.repack.stores[0].buffer
            count = estimate(repacked.size, sizes)
            moved = bytes_read([operand.source], sizes, count) + count * dtypes.size_of(repacked.dtype)
            if operand.source.op == "fetch":  # a copy that swells its source holds workspace, and crowds L2
                swelling = count - _FREE_SWELLING * estimate(operand.source.value.size, sizes)
                moved += int(2 * max(swelling, 0)) * dtypes.size_of(repacked.dtype)
            seconds += launch_seconds(target, moved)
    return seconds
