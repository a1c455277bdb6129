"""The main loops for 4- and 8-bit weights under 16-bit activations, and their cost model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import attrs

from lightsched.analysis.quant.quantised import Quantised, find_quantised
from lightsched.integers import ceil_div
from lightsched.ir import dtypes
from lightsched.ir.expr import Expr
from lightsched.ir.minifloats import E2M1
from lightsched.ir.traverse import postorder
from lightsched.kernels.codegen.half2 import as_half2
from lightsched.kernels.gemm.epilogue import GemmEpilogue
from lightsched.kernels.gemm.packed import (
    PACKED_K_TILE,
    TABLE_GROUPS,
    PackedLoads,
    PackedMatmul,
    PackedMmaTile,
    PackedTile,
    PackedWgmmaTile,
    emit_packed,
)
from lightsched.kernels.gemm.work_tiles import WorkTiles
from lightsched.plan import Launch
from lightsched.rules.common.cost import Config, GemmShape, Timer, block_timer
from lightsched.rules.common.ranking import Candidate
from lightsched.rules.matmul.choices import Transfer, Transfers
from lightsched.rules.matmul.packed_loads import block_loads, packed_loads, pads_safely, with_zero_rows
from lightsched.rules.matmul.problem import GemmProblem
from lightsched.target import Target
from lightsched.target.costs import CostParameters
from lightsched.target.roofline import sm_bytes_per_cycle

# block_n, warp_n and sliced_k_groups.
_FEW_ROWS = ((32, 32, 8), (64, 64, 4), (64, 64, 8), (128, 64, 4), (128, 64, 2), (256, 64, 1))
MMA_TILES = (
    *(PackedMmaTile(8, *shape) for shape in (*_FEW_ROWS, (64, 32, 4), (128, 32, 2))),
    *(PackedMmaTile(16, *shape) for shape in _FEW_ROWS),
    *(PackedMmaTile(32, *shape) for shape in ((64, 32, 4), (128, 32, 2), (128, 32, 1), (256, 64, 1))),
    *(PackedMmaTile(64, *shape) for shape in ((128, 32, 2), (128, 32, 1), (256, 32, 1), (256, 64, 1))),
)
WGMMA_TILES = tuple(
    PackedWgmmaTile(rows, columns, 32, sliced_k_groups)
    for rows in (8, 16, 32, 64, 128)
    for columns, sliced_k_groups in ((128, 1), (128, 2), (256, 1))
)

_STAGES = range(3, 9)
_SCHEDULERS = 4
_E2M1_INSTRUCTIONS = 5  # of widen_e2m1
_K_BLOCKS = 4  # of a k-tile
_MOST_MMA_ROWS = 768  # beyond this the model rates the plain loop no slower, and that has fewer instructions
_MOST_BLOCK_ROWS = 64  # up to here the weights' bytes set the pace
_LEAST_WGMMA_ROWS = 32  # a narrower wgmma takes as long
_LINE_BYTES = 64  # a shorter piece of a line wastes what memory delivers


@attrs.frozen(kw_only=True)
class PackedConfig(Config):
    loads: PackedLoads

    def words(self) -> list[str]:
        tile, weights = self.tile, self.loads.weights
        kind = " e2m1" * (weights.float_type == E2M1)
        shared = f" in groups of {weights.group}" * (weights.group <= 1024)
        return [
            f"{weights.bits}-bit{kind} weights{shared}, packed along {'K' if self.loads.packing.along_k else 'N'}",
            *([f"read in their blocks of {self.loads.blocks.pitch} bytes"] if self.loads.blocks else []),
            f"unpacked into {'wgmma' if tile.uses_wgmma else 'mma.sync'}'s registers",
            f"tile {' x '.join(map(str, self.block))}",
            *[f"{tile.sliced_k_groups} sliced-K warp groups"] * (tile.sliced_k_groups > 1),
            f"{self.stages} stages",
        ]


@attrs.define(eq=False)
class Packed:
    """The weights stay packed in shared memory, and each warp unpacks its own columns into registers."""

    name: str
    tile_type: type
    own_tiles: tuple[PackedTile, ...]
    strength: str
    ties: int

    def runs_on(self, target: Target) -> bool:
        return target.has("wgmma") if self.tile_type is PackedWgmmaTile else target.has("cp.async")

    def candidates(self, problem: GemmProblem, tiles: Sequence[PackedTile]) -> list[Candidate] | str:
        if problem.atom.element_bytes != 2 or problem.block_scales:
            return []
        found: list[Candidate] = []
        reason = ""
        for side in (1,) if problem.partner or problem.row_groups else (1, 0):  # those settle which side has the rows
            operand = problem.layouts[0][side]
            if found or (weights := find_quantised(operand.load.loader.matrix)) is None:
                continue
            if not pads_safely(weights):
                reason = f"K is no multiple of {PACKED_K_TILE}, and the weights' formula might make NaN of the padding"
                continue
            name = problem.product.stage.outputs[0].name
            loads, reshuffle = packed_loads(weights, f"words {'ab'[side]} of {name}")
            if reshuffle and (as_they_lie := block_loads(weights)):
                rows = problem.extents()[1 - side]
                if self.tile_type is PackedMmaTile:
                    loads, reshuffle = as_they_lie, None
                elif rows <= _MOST_BLOCK_ROWS:
                    reason = "it would read a second copy of the codes, and the blocks for their scales"
                    continue
            is_constant = problem.group.is_constant(weights.codes.value)
            b = attrs.evolve(operand, repack=reshuffle, source=weights.codes.value, is_constant=is_constant)
            turned = problem if side else attrs.evolve(problem, product=problem.product.transposed())
            others = (layout[1 - side] for layout in problem.layouts if layout[side] is operand)
            a = next((a for a in others if a.load.loader.is_async and a.load.loader.k_major), None)
            reason = "cp.async cannot bring the activations along K"
            if a is not None:
                reason = f"no tile suits its rows and the shared memory of {problem.target.name}"
                shape = turned.shape((a, b))
                configs = _configs(shape, loads, tiles or _suited(self.own_tiles, shape), problem.target)
                found += [Candidate.rated(self, (a, b), config, turned, shape) for config in configs]
        return found or reason

    def timer(self, shape: GemmShape, config: PackedConfig, target: Target) -> Timer:
        return block_timer(shape, config, partial(_cycles, shape, config, target))

    def plan(self, candidate: Candidate, work_tiles: WorkTiles, epilogue: GemmEpilogue) -> tuple[Launch, Transfers]:
        config = candidate.config
        assert isinstance(config, PackedConfig)
        a, b = (operand.load.loader for operand in candidate.layout)
        padded, tile = with_zero_rows(a, config.tile.block_m), config.tile
        plan = PackedMatmul(a, b, padded, config.loads, work_tiles, epilogue, tile, config.stages, config.resident)
        return emit_packed(plan), Transfers(Transfer.by(a), Transfer.by(config.loads.elements), epilogue.width)


PACKED_WGMMA = Packed("packed wgmma", PackedWgmmaTile, WGMMA_TILES, "faster tensor cores", 2)
PACKED_MMA_SYNC = Packed("packed mma.sync", PackedMmaTile, MMA_TILES, "narrower tiles", 1)


def _suited(tiles: Sequence[PackedTile], shape: GemmShape) -> list[PackedTile]:
    tiles = [tile for tile in tiles if tile.uses_wgmma or shape.m <= _MOST_MMA_ROWS]
    return [tile for tile in tiles if min(shape.m, 64) <= 2 * tile.block_m <= 4 * max(shape.m, 4)]


def _configs(shape: GemmShape, loads: PackedLoads, tiles: Sequence[PackedTile], target: Target) -> Iterator[Config]:
    k_tiles = ceil_div(shape.k, PACKED_K_TILE)
    for tile in tiles:
        fitting = [n for n in _STAGES if tile.shared_bytes(n, loads) <= target.shared_per_block]
        if not fitting or tile.threads > target.threads_per_block or _registers(shape, loads, tile) > 255:
            continue
        # An SM's share of twice what the memory delivers while a load waits.
        wanted = 2 * target.costs.memory_latency * target.memory_bandwidth / target.clock_hz / target.sms
        ahead = max(
            ceil_div(int(1.25 * wanted), tile.sliced_k_groups * tile.weight_bytes(loads)),
            2 + (tile.block_m < 64),
        )
        stages = min(ahead + 1 + tile.uses_wgmma, fitting[-1])
        if shape.k_is_known:
            stages = max(min(stages, ceil_div(k_tiles, tile.sliced_k_groups) + 2), fitting[0])
        registers = min(_registers(shape, loads, tile) + 24, 255)
        resident = target.resident_blocks(tile.threads, registers, tile.shared_bytes(stages, loads))[0]
        # With so many k-tiles in each slice, 32 rows' partial sums are a quarter of the weights' size.
        slice_k_tiles = max(4 if shape.m <= 16 else 8, 2 * tile.sliced_k_groups)
        yield PackedConfig(
            tile=tile,
            block_k=PACKED_K_TILE,
            stages=stages,
            loads=loads,
            resident=max(resident, 1),
            fewest_k_tiles=slice_k_tiles,
        )


def _copies(shape: GemmShape, loads: PackedLoads, tile: PackedTile) -> float:
    """Per thread and k-tile."""
    copy_bytes = loads.elements.width * dtypes.size_of(loads.elements.matrix.value.dtype)
    pieces = tile.block_m * PACKED_K_TILE / shape.a.loader.width + tile.weight_bytes(loads) / copy_bytes
    return pieces * tile.sliced_k_groups / tile.threads


def _registers(shape: GemmShape, loads: PackedLoads, tile: PackedTile) -> int:
    tables = sum(dtypes.size_of(leaf.dtype) for leaf, _ in loads.weights.shared) * 2 * tile.warp_n // 32
    fragments = tile.warp_n * (5 if tile.uses_wgmma else 3) // 4
    return int(tile.block_m * tile.warp_n // 32 + fragments + tables + _copies(shape, loads, tile) + 32)


def _half2_instructions(weights: Quantised, uses_wgmma: bool, costs: CostParameters) -> float:
    of_integers = costs.unpack_float16 if weights.centred.dtype == "float16" else costs.unpack_bfloat16
    unpacking = {None: of_integers, E2M1: _E2M1_INSTRUCTIONS}.get(weights.float_type, costs.unpack_fp8)
    leaves = {weights.centred, *(leaf for leaf, _ in weights.shared)}

    def count(value: Expr) -> int:
        if value in leaves or value.op == "const":
            return 0
        if instruction := as_half2(value):
            return 1 + sum(map(count, instruction[1]))
        nodes = [node for node in postorder([value], lambda node: node not in leaves) if node not in leaves]
        return 3 + 2 * sum(node.op != "const" for node in nodes)

    return unpacking + costs.unpack_for_wgmma * uses_wgmma + count(weights.formula)


def _block_reads(loads: PackedLoads) -> int:
    """A lane's loads from shared memory for one column of a k-tile. Codes that start inside a word take two."""
    assert loads.blocks is not None
    starts = (loads.blocks.first_code + each * loads.blocks.pitch for each in range(_K_BLOCKS))
    words = sum(1 + (start % 4 > 0) for start in starts) * loads.weights.bits // 4
    return words + _K_BLOCKS * len(loads.blocks.values or ())


def _cycles(
    shape: GemmShape, config: PackedConfig, target: Target, blocks: int, k_tiles: int, output_bytes: int
) -> float:
    """For blocks that each multiply `k_tiles` k-tiles in all, and move `output_bytes` for each result."""
    tile, loads, costs = config.tile, config.loads, target.costs
    bits, rows, columns = loads.weights.bits, min(tile.block_m, shape.m), min(tile.block_n, shape.n)
    waves = ceil_div(blocks, target.sms)  # blocks on the busiest SM
    together = min(config.resident, waves)
    bandwidth = sm_bytes_per_cycle(target, blocks)

    # One k-tile of every warp group.
    unpacking = 2 * tile.warp_n * _half2_instructions(loads.weights, tile.uses_wgmma, costs)
    issued = unpacking + 3 * _copies(shape, loads, tile) + 32
    if tile.uses_wgmma:
        issued += 48
        multiplied, flops = max(tile.block_m, _LEAST_WGMMA_ROWS), costs.packed_wgmma_share * target.tensor_flops
        activation_reads = tile.block_n // 64
    else:
        is_paired_anew = loads.packing.along_k and loads.packing.code.order[1] != 2
        issued += tile.block_m * (tile.warp_n / 16 + (2.5 if is_paired_anew else 0.5))
        multiplied, flops = tile.block_m, shape.atom.flops(target)
        activation_reads = tile.block_n // tile.warp_n
    math = tile.sliced_k_groups * 2 * multiplied * tile.block_n * PACKED_K_TILE * target.sms * target.clock_hz / flops
    shared_bytes: float = tile.block_m * PACKED_K_TILE * 2 * (activation_reads + 1) + 2 * tile.weight_bytes(loads)
    if loads.blocks:
        reads = _block_reads(loads) * tile.warp_n / 8
        issued += 1.25 * reads  # with the permutes that join two words
        shared_bytes += reads * tile.block_n // tile.warp_n * costs.shared_bytes_per_cycle - tile.weight_bytes(loads)
    across = tile.block_n * (32 if loads.packing.along_k else bits) // 8
    line_bytes = loads.column_bytes if loads.elements.k_major else across
    global_bytes = rows * PACKED_K_TILE * 2 + columns * loads.column_bytes * max(_LINE_BYTES / line_bytes, 1)
    # A scheduler with one warp has nothing to run while that warp waits.
    warps = tile.warps * together / _SCHEDULERS
    stalls = 1 + 0.3 / warps**2
    busy = costs.overlapped(
        math * stalls,
        issued * tile.warps / _SCHEDULERS * stalls,
        tile.sliced_k_groups * shared_bytes / costs.shared_bytes_per_cycle,
        tile.sliced_k_groups * global_bytes / bandwidth,
    )
    ahead = config.stages - 1 - tile.uses_wgmma
    # After its barrier, mma.sync has no operand until the first k-block is read and unpacked. wgmma still has work.
    restart = 2 * costs.barrier + (0 if tile.uses_wgmma else unpacking / _K_BLOCKS * max(tile.warps / _SCHEDULERS, 1))
    k_tile_cycles = max(busy + restart / (together * tile.sliced_k_groups), costs.memory_latency / (ahead * together))

    if (
        loads.shared and loads.weights.group * TABLE_GROUPS == PACKED_K_TILE
    ):  # its table is asked for only one k-tile ahead
        k_tile_cycles = max(k_tile_cycles, costs.memory_latency / together)

    leaving = tile.sliced_k_groups * tile.block_m * tile.block_n * 8 / costs.shared_bytes_per_cycle
    leaving += rows * columns * output_bytes / bandwidth
    return waves * (
        ceil_div(k_tiles, tile.sliced_k_groups) * k_tile_cycles + (2 * costs.memory_latency + leaving) / together
    )
