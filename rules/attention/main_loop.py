"""What Attention's main loops share: their choices, and the cost of a KV tile."""

from __future__ import annotations

from typing import Any

import attrs

from lightsched.analysis.index.addresses import volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.vectors import varies, varies_with_any
from lightsched.rules.attention.problem import AttentionProblem
from lightsched.rules.attention.scores import score_instructions
from lightsched.rules.common.cost import Config, GemmShape, KTileCost, Timer
from lightsched.rules.common.ranking import Candidate
from lightsched.target import Target

_SOFTMAX_INSTRUCTIONS = 5  # for each score
_KEYS_PER_ROW, _KEYS_PER_SPLIT = 16, (128, 1024)  # at least: partials then are a small share of the traffic


@attrs.frozen(kw_only=True)
class AttentionConfig(Config):
    """Its k-tiles are the KV tiles."""

    columns: int
    cost: KTileCost
    overhang: int  # keys that a tile takes beyond those that its average row sees
    has_spare_registers: bool  # for mma.sync to hold the queries, or for wgmma to overlap its softmax

    @property
    def block(self) -> tuple[int, int, int]:
        return self.tile.block_m, self.columns, self.block_k

    def wave_size(self, target: Target) -> int:
        """A short tile waits on memory, and needs every resident block's loads in flight."""
        return target.sms * (self.resident if self.tile.block_m <= 32 else 1)


class AttentionLoop:
    """The part of a `MainLoop` that is the same for every attention."""

    def timer(self, shape: GemmShape, config: AttentionConfig, target: Target) -> Timer:
        return config.cost.timer(attrs.evolve(shape, k=shape.k + config.overhang), config, target)

    def rated(
        self: Any,
        problem: AttentionProblem,
        shape: GemmShape,
        tile: Any,
        cost: KTileCost,
        softmaxes: int = 1,
        **choices: Any,
    ) -> Candidate:
        """`cost` is the two products' and their loads'. The rescaling, and each row's `softmaxes`, are added here."""
        softmax = (_SOFTMAX_INSTRUCTIONS + score_instructions(problem.form.scores, problem.form.key)) * tile.block_n
        cost = attrs.evolve(cost, instructions=cost.instructions + tile.block_m * (softmaxes * softmax + shape.n) / 32)
        keys = min(max(_KEYS_PER_ROW * min(shape.m, tile.block_m), _KEYS_PER_SPLIT[0]), _KEYS_PER_SPLIT[1])
        choices |= {"block_k": tile.block_n, "columns": problem.head.columns, "fewest_k_tiles": keys // tile.block_n}
        config = AttentionConfig(tile=tile, cost=cost, overhang=_overhang(problem, shape, tile), **choices)
        return Candidate.rated(self, problem.layout, config, problem, shape)


def _overhang(problem: AttentionProblem, shape: GemmShape, tile: Any) -> int:
    """A tile takes every KV tile that any of its rows sees. An end that moves with the row is taken to keep pace."""
    form, visible = problem.form, problem.form.scores.mask.visible
    moving = [end for end in (visible.first, visible.end) if varies_with_any(end, form.rows)]
    alike = volume([row for row in form.rows if not any(varies(end, row) for end in moving)])
    queries = min(tile.block_m, shape.m) // max(estimate(alike, problem.sizes), 1)
    hidden = estimate(form.key.extent, problem.sizes) - shape.k
    return max(min(len(moving) * (queries + tile.block_n) // 2 - tile.block_n // 2, hidden), 0)
