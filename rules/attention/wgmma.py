"""Attention's main loop for sm_90a: keys and values that TMA can bring, and rows enough for two warpgroups."""

from __future__ import annotations

from lightsched.analysis.tma.boxes import Boxes, find_boxes
from lightsched.kernels.attention.hooks import Split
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
from lightsched.rules.attention.choices import Candidate, transfer_by
from lightsched.rules.attention.operands import Operand, Operands, load_queries
from lightsched.rules.attention.problem import AttentionProblem
from lightsched.rules.attention.scores import is_heavy

TILES = (WgmmaAttentionTile(128, 2), WgmmaAttentionTile(64, 3), WgmmaAttentionTile(64, 2))

_SPARE_REGISTERS = 40


def wgmma_candidate(
    problem: AttentionProblem, operands: Operands, rows: int, only: WgmmaAttentionTile | None = None
) -> Candidate | str:
    """The first tile that fits, or why there is none."""
    form, head, target = problem.form, problem.head, problem.target
    if problem.qk_math.element_bytes != 2 or problem.pv_math != problem.qk_math or problem.has_wide_weights:
        return "it takes operands and weights that are all float16 or all bfloat16"
    if target.threads_per_block < THREADS:
        return f"it needs {THREADS} threads in a block, and the target allows {target.threads_per_block}"
    if rows <= BLOCK_M // 2 and only is None:
        return f"so few rows would leave one of its two warpgroups of {BLOCK_M // 2} idle"
    k, v, q = _boxes(problem, operands.k), _boxes(problem, operands.v), load_queries(problem, query_pitch(head)).loader
    if k is None or v is None or not q.k_major:
        return "its operands must be contiguous along the head, and a tensor map must describe the keys and values"

    def has_registers(tile: WgmmaAttentionTile) -> bool:
        # A KV tile's scores, the last one's weights, and whatever a mask's loads or a long function hold meanwhile.
        scores = tile.block_n // 2 * (1.5 + is_heavy(form.scores, form.key))
        return -(-head.columns // BOX) * BOX // 2 + scores + _SPARE_REGISTERS <= consumer_registers()

    def fits(tile: WgmmaAttentionTile) -> bool:
        has_room = tile.shared_bytes(head) <= target.shared_per_block and (has_registers(tile) or tile.block_n == BOX)
        return has_room and k.lines.allows(tile.block_n) and v.lines.allows(tile.block_n)

    if (tile := next(filter(fits, [only] if only else TILES), None)) is None:
        return f"no tile fits both the pages of its keys and the shared memory of {target.name}"
    is_cramped = not has_registers(tile) and form.has_edges(tile.block_n) and form.scores.mask.edge_score.has_load
    # Work tiles of unequal length are best dealt out by the GPU, as blocks end. A loop over them takes registers.
    most_blocks = None if is_cramped or form.scores.mask.is_bounded(form.key) else target.sms
    reads = operands.k.value, operands.v.value

    def emit(split: Split | None) -> Launch:
        return emit_wgmma_attention(WgmmaAttention(form, split, q, k, v, reads, head, tile, most_blocks, is_cramped))

    return Candidate("wgmma", BLOCK_M, tile.block_n, 1, (transfer_by(q), "TMA", "TMA"), emit)


def _boxes(problem: AttentionProblem, operand: Operand) -> Boxes | None:
    value = operand.value
    if value.op != "fetch":
        return None
    boxes = find_boxes(value.value, value.args[0], value.args[1], operand.head, [problem.form.key])
    # Only a map's own edge gives zeros past the end of the head.
    return boxes if boxes and boxes.within.allows(BOX) else None
