"""Attention's main loop for sm_90a: keys and values that TMA can bring, and rows enough for two warpgroups."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lightsched.analysis.tma.boxes import Boxes, find_boxes
from lightsched.ir.expr import Expr
from lightsched.kernels.attention.hooks import AttentionForm, Split
from lightsched.kernels.attention.wgmma import (
    BLOCK_M,
    BOX,
    WgmmaAttention,
    WgmmaAttentionTile,
    emit_wgmma_attention,
    query_pitch,
)
from lightsched.kernels.gemm.warp_specialised import THREADS, consumer_registers
from lightsched.plan import Launch
from lightsched.rules.attention.choices import transfer_by
from lightsched.rules.attention.main_loop import AttentionConfig, AttentionLoop
from lightsched.rules.attention.operands import in_memory, load_queries, loaded_keys
from lightsched.rules.attention.problem import AttentionProblem
from lightsched.rules.attention.scores import is_heavy
from lightsched.rules.common.cost import KTileCost
from lightsched.rules.common.ranking import Candidate
from lightsched.target import Target
from lightsched.target.atoms import MmaAtom

TILES = (WgmmaAttentionTile(128, 2), WgmmaAttentionTile(64, 3), WgmmaAttentionTile(64, 2))
WIDE_TILES = (WgmmaAttentionTile(64, 2, head_slices=2), WgmmaAttentionTile(64, 1, head_slices=2))

_SPARE_REGISTERS = 40


class Wgmma(AttentionLoop):
    name = "wgmma"
    tile_type: type = WgmmaAttentionTile
    strength = "faster tensor cores"
    ties = 1

    def runs_on(self, target: Target) -> bool:
        return target.has("wgmma")

    def candidates(self, problem: AttentionProblem, tiles: Sequence[WgmmaAttentionTile]) -> list[Candidate] | str:
        form, head, target, shape = problem.form, problem.head, problem.target, problem.shape(problem.layout)
        atom = problem.qk_atom.by(self.name, target)
        if atom is None or problem.pv_atom != problem.qk_atom or problem.has_wide_weights:
            return "it takes operands and weights that are all float16 or all bfloat16"
        if target.threads_per_block < THREADS:
            return f"it needs {THREADS} threads in a block, and the target allows {target.threads_per_block}"
        if head.is_wide and shape.m <= BLOCK_M // 4 and not tiles:
            return f"so few rows would leave half of its {BLOCK_M // 2} idle"
        if not head.is_wide and shape.m <= BLOCK_M // 2 and not tiles:
            return f"so few rows would leave one of its two warpgroups of {BLOCK_M // 2} idle"
        boxes, found = [boxes for _, boxes in _described(problem)], []
        if len(boxes) < 2 or not load_queries(problem, query_pitch(head)).loader.k_major:
            return "its operands must be contiguous along the head, and a tensor map must describe the keys and values"
        columns = -(-head.columns // BOX) * BOX
        for tile in tiles or (WIDE_TILES if head.is_wide else TILES):
            # A KV tile's scores, the last one's weights, and whatever a mask's loads or a long function hold meanwhile.
            scores = tile.block_n // 2 * (1.5 + is_heavy(form.scores, form.key))
            is_roomy = columns // tile.head_slices // 2 + scores + _SPARE_REGISTERS <= consumer_registers()
            fits = tile.shared_bytes(head) <= target.shared_per_block and (is_roomy or tile.block_n == BOX)
            if fits and all(each.lines.allows(tile.block_n) for each in boxes):
                cost = _kv_tile_cost(problem, tile, columns, atom)
                found.append(self.rated(problem, shape, tile, cost, stages=tile.stages, has_spare_registers=is_roomy))
        return found or f"no tile fits both the pages of its keys and the shared memory of {target.name}"

    def plan(self, candidate: Candidate, split: Split | None, form: AttentionForm) -> tuple[Launch, tuple[str, ...]]:
        problem, config, mask = candidate.problem, candidate.config, form.scores.mask
        assert isinstance(config, AttentionConfig)
        q = load_queries(problem, query_pitch(problem.head)).loader
        reads, (k, v) = zip(*_described(problem), strict=True)
        is_cramped = not config.has_spare_registers and form.has_edges(config.block_k) and mask.edge_score.has_load
        # Work tiles of unequal length are best dealt out by the GPU, as blocks end. A loop over them takes registers.
        most_blocks = None if is_cramped or problem.head.is_wide or mask.is_bounded(form.key) else problem.target.sms
        plan = WgmmaAttention(form, split, q, k, v, reads, problem.head, config.tile, most_blocks, is_cramped)
        return emit_wgmma_attention(plan), (transfer_by(q), "TMA", "TMA")


def _kv_tile_cost(problem: AttentionProblem, tile: WgmmaAttentionTile, columns: int, atom: MmaAtom) -> KTileCost:
    head, target, costs = problem.head, problem.target, problem.target.costs
    size = 2 * tile.block_n * (head.head_dim + columns)  # bytes, which are read for every 64 rows
    arriving = 2 * tile.block_n * (head.loaded_key + columns)
    math = tile.block_m * size * target.sms * target.clock_hz / atom.flops(target)
    read = tile.block_m // 64 * size + costs.fill_share * arriving + 2 * tile.block_m * head.head_dim
    return KTileCost(math, read / costs.shared_bytes_per_cycle, 0, arriving / costs.tma_l2_reuse, 8, tile.stages)


def _described(problem: AttentionProblem) -> Iterator[tuple[Expr, Boxes]]:
    """Those of the keys and the values that a tensor map describes."""
    form, (k, v) = problem.form, problem.layout
    values = in_memory(v, form.columns)
    for value, head in in_memory(k, loaded_keys(problem)[1]) if problem.head.loaded_key else values, values:
        boxes = find_boxes(value.value, value.args[0], value.args[1], head, [form.key]) if value.op == "fetch" else None
        if boxes and boxes.within.allows(BOX):  # only a map's own edge gives zeros past the end of the head
            yield value, boxes
