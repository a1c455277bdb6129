"""Attention's main loop for every target: mma.sync, or FMA where tensor cores would change the numerics."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lightsched.kernels.attention.hooks import AttentionForm, Split
from lightsched.kernels.attention.mma_sync import AttentionTile, Head, MmaSyncAttention, emit_mma_sync_attention
from lightsched.plan import Launch
from lightsched.rules.attention.choices import transfer_by
from lightsched.rules.attention.main_loop import AttentionConfig, AttentionLoop
from lightsched.rules.attention.operands import key_stride, load_queries
from lightsched.rules.attention.problem import AttentionProblem
from lightsched.rules.attention.scores import is_heavy
from lightsched.rules.common.cost import MOST_REGISTERS, KTileCost
from lightsched.rules.common.ranking import Candidate
from lightsched.target import Target

# block_m, block_n and warp_m. A taller warp reads K and V from shared memory half as often.
TILES = tuple(
    AttentionTile(block_m, block_n, warp_m)
    for block_m, warp_m, block_ns in (
        (128, 32, (64, 32)),
        (128, 16, (64,)),
        (64, 16, (64, 32, 16)),
        (32, 16, (64, 32, 16)),
        (16, 16, (64, 32, 16)),
    )
    for block_n in block_ns
)
WIDE_TILES = tuple(
    AttentionTile(*sizes)
    for sizes in (
        (64, 32, 32, 4),
        (64, 32, 16, 2),
        (32, 32, 16, 4),
        (32, 32, 16, 2),
        (32, 16, 16, 2),
        (16, 32, 16, 4),
        (16, 16, 16, 4),
        (16, 16, 16, 2),
    )
)

_SPARE_REGISTERS = 24  # beyond the estimate, before ptxas is held to an occupancy


class MmaSync(AttentionLoop):
    name = "mma.sync"
    tile_type: type = AttentionTile
    strength = "smaller tiles"
    ties = 0

    def runs_on(self, target: Target) -> bool:
        return True

    def candidates(self, problem: AttentionProblem, tiles: Sequence[AttentionTile]) -> Iterator[Candidate]:
        """The tiles within the target's limits. If all would spill registers, the smallest is taken."""
        target, shape, size = problem.target, problem.shape(problem.layout), problem.qk_atom.element_bytes
        own = [tile for tile in (WIDE_TILES if problem.head.is_wide else TILES) if tile.block_m < 2 * max(shape.m, 16)]
        legal = {
            tile: _registers(problem, tile)
            for tile in tiles or own
            if tile.shared_bytes(problem.head, size) <= target.shared_per_block
            and tile.threads <= target.threads_per_block
            and _slices_evenly(problem.head, tile)
        }
        for tile in [tile for tile in legal if legal[tile] <= MOST_REGISTERS] or list(legal)[-1:]:
            queries = tile.warp_m * problem.head.head_dim * size // 128 // tile.head_slices
            registers = legal[tile] + _SPARE_REGISTERS
            holds = problem.qk_atom.uses_tensor_cores and registers + queries <= MOST_REGISTERS
            registers = min(int(registers) + holds * queries, MOST_REGISTERS)
            resident = max(target.resident_blocks(tile.threads, registers, tile.shared_bytes(problem.head, size))[0], 1)
            cost = _kv_tile_cost(problem, tile, holds)
            yield self.rated(
                problem, shape, tile, cost, tile.head_slices, stages=1, resident=resident, has_spare_registers=holds
            )

    def plan(self, candidate: Candidate, split: Split | None, form: AttentionForm) -> tuple[Launch, tuple[str, ...]]:
        problem, config, (k, v) = candidate.problem, candidate.config, candidate.layout
        assert isinstance(config, AttentionConfig)
        loaders = load_queries(problem, problem.head.head_dim_pitch).loader, k.load.loader, v.load.loader
        plan = MmaSyncAttention(
            form,
            split,
            *loaders,
            strides=(key_stride(k, form.key), key_stride(v, form.key)),
            head=problem.head,
            tile=config.tile,
            shared_bytes=config.tile.shared_bytes(problem.head, problem.qk_atom.element_bytes),
            resident=config.resident,
            uses_tensor_cores=problem.qk_atom.uses_tensor_cores,
            holds_queries=config.has_spare_registers,
            has_wide_weights=problem.has_wide_weights,
        )
        return emit_mma_sync_attention(plan), tuple(map(transfer_by, loaders))


def _slices_evenly(head: Head, tile: AttentionTile) -> bool:
    """A warp's columns must not straddle the 64 within which a line is swizzled."""
    columns = head.columns // tile.head_slices
    return tile.head_slices == 1 or columns % 64 == 0 or 64 % columns == 0


def _kv_tile_cost(problem: AttentionProblem, tile: AttentionTile, holds_queries: bool) -> KTileCost:
    """The warps of each row read all of K and V. Those two wait for memory in turn, so half a KV tile is in flight."""
    head, target, atom, warps = problem.head, problem.target, problem.qk_atom, tile.block_m // tile.warp_m
    elements, loads = tile.block_n * (head.head_dim + head.columns), [each.load for each in problem.layout]
    loads = loads if head.loaded_key else loads[1:] * 2
    multiplies = tile.block_m * (elements + problem.has_wide_weights * tile.block_n * head.columns)
    read = ((warps + 1) * elements + (not holds_queries) * tile.block_m * head.head_dim) * atom.element_bytes
    read += 4 * tile.block_m * tile.block_n * {1: 0, 2: 4, 4: 20}[tile.head_slices]  # to add up the slices
    arriving = tile.block_n * (head.loaded_key + head.columns)
    copying = arriving / 64 * sum(load.instructions / load.loader.width for load in loads)
    cycles = 2 * multiplies * target.sms * target.clock_hz / atom.flops(target)
    issued = multiplies / (128 * atom.k if atom.uses_tensor_cores else 32) + read / 512 + copying
    loaded, in_flight = arriving / 2 * sum(load.global_bytes for load in loads), 1 if head.values_are_keys else 0.5
    return KTileCost(cycles, read / target.costs.shared_bytes_per_cycle, issued, loaded, tile.warps, in_flight)


def _registers(problem: AttentionProblem, tile: AttentionTile) -> float:
    head, mma_tiles = problem.head, tile.warp_m // 16
    acc, scores = mma_tiles * head.columns // tile.head_slices // 2, mma_tiles * tile.block_n // 2
    cursors = 0.0
    for operand, pitch in zip(problem.layout, (head.key_pitch, head.column_pitch), strict=True):
        load = operand.load
        copies = max(tile.block_n * pitch / (load.loader.width * tile.threads), 1)
        cursors += 6 if load.is_ideal and not load.loader.matrix.value.args[0].has_load else load.registers * copies
    copies_of_scores = 1 + is_heavy(problem.form.scores, problem.form.key) + problem.has_wide_weights / 2
    fragments = 16 if problem.qk_atom.uses_tensor_cores else 8 * mma_tiles + 32
    edges = 8 * problem.form.has_edges(tile.block_n)
    return acc + scores * copies_of_scores + cursors + fragments + edges + 8 * mma_tiles + 16
