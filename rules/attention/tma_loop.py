"""What Attention's wgmma and tcgen05 loops share: keys and values that TMA can bring, and a persistent launch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from lightsched.analysis.tma.boxes import Boxes, find_boxes
from lightsched.ir.expr import Expr
from lightsched.kernels.attention.hooks import AttentionForm, Split
from lightsched.kernels.attention.producer import BOX, TmaAttention, emit_tma_attention, query_pitch
from lightsched.plan import Launch
from lightsched.rules.attention.choices import transfer_by
from lightsched.rules.attention.main_loop import AttentionConfig, AttentionLoop
from lightsched.rules.attention.operands import in_memory, load_queries, loaded_keys
from lightsched.rules.attention.problem import AttentionProblem
from lightsched.rules.common.cost import GemmShape, KTileCost
from lightsched.rules.common.ranking import Candidate
from lightsched.target import Target
from lightsched.target.arch import Feature
from lightsched.target.atoms import MmaAtom


class TmaLoop(AttentionLoop):
    name: str
    feature: Feature
    strength = "faster tensor cores"
    ties = 1

    def tiles_for(self, problem: AttentionProblem, shape: GemmShape, given: Sequence[Any]) -> Sequence[Any] | str:
        """Those `given`, or else its own; or why none suits the shape."""
        raise NotImplementedError

    def has_spare_registers(self, problem: AttentionProblem, tile: Any) -> bool:
        raise NotImplementedError

    def kv_tile_cost(self, problem: AttentionProblem, tile: Any, atom: MmaAtom) -> KTileCost:
        raise NotImplementedError

    def runs_on(self, target: Target) -> bool:
        return target.has(self.feature)

    def candidates(self, problem: AttentionProblem, tiles: Sequence[Any]) -> list[Candidate] | str:
        head, target, shape = problem.head, problem.target, problem.shape(problem.layout)
        atom = problem.qk_atom.by(self.name, target)
        if atom is None or problem.pv_atom != problem.qk_atom or problem.has_wide_weights:
            return "it takes operands and weights that are all float16 or all bfloat16"
        offered: Any = self.tiles_for(problem, shape, tiles)
        if isinstance(offered, str):
            return offered
        if target.threads_per_block < (threads := offered[0].threads):
            return f"it needs {threads} threads in a block, and the target allows {target.threads_per_block}"
        boxes, found = [boxes for _, boxes in _described(problem)], []
        if len(boxes) < 2 or not load_queries(problem, query_pitch(head)).loader.k_major:
            return "its operands must be contiguous along the head, and a tensor map must describe the keys and values"
        for tile in offered:
            is_roomy = self.has_spare_registers(problem, tile)
            fits = tile.shared_bytes(head) <= target.shared_per_block and (is_roomy or tiles or tile.block_n == BOX)
            if fits and all(each.lines.allows(tile.block_n) for each in boxes):
                cost = self.kv_tile_cost(problem, tile, atom)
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
        plan = TmaAttention(form, split, q, k, v, reads, problem.head, config.tile, most_blocks, is_cramped)
        return emit_tma_attention(plan), (transfer_by(q), "TMA", "TMA")


def _described(problem: AttentionProblem) -> Iterator[tuple[Expr, Boxes]]:
    """Those of the keys and the values that a tensor map describes."""
    form, (k, v) = problem.form, problem.layout
    values = in_memory(v, form.columns)
    for value, head in in_memory(k, loaded_keys(problem)[1]) if problem.head.loaded_key else values, values:
        boxes = find_boxes(value.value, value.args[0], value.args[1], head, [form.key]) if value.op == "fetch" else None
        if boxes and boxes.within.allows(BOX):  # only a map's own edge gives zeros past the end of the head
            yield value, boxes
