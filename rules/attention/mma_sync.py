"""Attention's main loop for every target: mma.sync, or FMA where tensor cores would change the numerics."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from lightsched.kernels.attention.hooks import Split
from lightsched.kernels.attention.mma_sync import AttentionTile, MmaSyncAttention, emit_mma_sync_attention
from lightsched.plan import Launch
from lightsched.rules.attention.choices import Candidate, transfer_by
from lightsched.rules.attention.operands import Operands, load_queries
from lightsched.rules.attention.problem import AttentionProblem
from lightsched.rules.attention.scores import is_heavy

# block_m, block_n and warp_m, the best first. A taller warp reads K and V from shared memory half as often.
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

_MOST_REGISTERS = 255
_SPARE_REGISTERS = 24  # beyond the estimate, before ptxas is held to an occupancy
_BUSY_WARPS = 8  # on an SM: two to a scheduler, so that one's softmax overlaps the other's products


@attrs.frozen
class _Fit:
    tile: AttentionTile
    shared_bytes: int
    resident: int
    holds_queries: bool


def mma_sync_candidate(
    problem: AttentionProblem, operands: Operands, batch: int, rows: int, only: AttentionTile | None = None
) -> Candidate | None:
    """The first tile that keeps an SM busy, of those no taller than the problem can fill the GPU with."""
    tallest = 128 if batch * -(-rows // 128) >= problem.target.sms else 64
    tiles = [only] if only else [tile for tile in TILES if tile.block_m <= min(max(2 * rows - 1, 16), tallest)]
    fits = list(_fits(problem, operands, tiles))
    if not fits:
        return None
    # Rather a short tile that wastes nothing, or one block of a tall one, than many blocks with idle warps.
    least = min(fits[0].tile.block_m, 64)
    busy = (f for f in fits if f.tile.block_m >= least and f.resident * f.tile.threads >= 32 * _BUSY_WARPS)
    fit = next(busy, fits[0])
    q, k, v = load_queries(problem, problem.head.head_dim_pitch).loader, operands.k.load.loader, operands.v.load.loader

    def emit(split: Split | None) -> Launch:
        plan = MmaSyncAttention(
            form=problem.form,
            split=split,
            q=q,
            k=k,
            v=v,
            strides=(operands.k.stride(problem.form.key), operands.v.stride(problem.form.key)),
            head=problem.head,
            tile=fit.tile,
            shared_bytes=fit.shared_bytes,
            resident=fit.resident,
            uses_tensor_cores=problem.qk_math.uses_tensor_cores,
            holds_queries=fit.holds_queries,
            has_wide_weights=problem.has_wide_weights,
        )
        return emit_mma_sync_attention(plan)

    transfers = tuple(map(transfer_by, (q, k, v)))
    return Candidate("mma.sync", fit.tile.block_m, fit.tile.block_n, fit.resident, transfers, emit)


def _fits(problem: AttentionProblem, operands: Operands, tiles: list[AttentionTile]) -> Iterator[_Fit]:
    """The tiles within the target's limits. The last is taken even if it spills registers."""
    target, size = problem.target, problem.qk_math.element_bytes
    for tile in tiles:
        shared = tile.shared_bytes(problem.head, size)
        registers = _registers(problem, operands, tile)
        if shared > target.shared_per_block or tile.threads > target.threads_per_block:
            continue
        if registers > _MOST_REGISTERS and tile is not tiles[-1]:
            continue
        queries = tile.warp_m * problem.head.head_dim * size // 128
        holds = problem.qk_math.uses_tensor_cores and registers + queries + _SPARE_REGISTERS <= _MOST_REGISTERS
        with_spare = min(int(registers) + holds * queries + _SPARE_REGISTERS, _MOST_REGISTERS)
        yield _Fit(tile, shared, max(target.resident_blocks(tile.threads, with_spare, shared)[0], 1), holds)


def _registers(problem: AttentionProblem, operands: Operands, tile: AttentionTile) -> float:
    head, mma_tiles = problem.head, tile.warp_m // 16
    acc, scores = mma_tiles * head.columns // 2, mma_tiles * tile.block_n // 2
    cursors = 0.0
    for operand, pitch in (operands.k, head.head_dim_pitch), (operands.v, head.column_pitch):
        load = operand.load
        copies = max(tile.block_n * pitch / (load.loader.width * tile.threads), 1)
        cursors += 6 if load.is_ideal and not load.loader.matrix.value.args[0].has_load else load.registers * copies
    copies_of_scores = 1 + is_heavy(problem.form.scores, problem.form.key) + problem.has_wide_weights / 2
    fragments = 16 if problem.qk_math.uses_tensor_cores else 8 * mma_tiles + 32
    edges = 8 * problem.form.has_edges(tile.block_n)
    return acc + scores * copies_of_scores + cursors + fragments + edges + 8 * mma_tiles + 16
