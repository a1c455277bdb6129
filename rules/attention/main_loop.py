"""What Attention's main loops share: their choices, and the cost of a KV tile."""

from __future__ import annotations

from typing import Any

import attrs

from lightsched.rules.attention.problem import AttentionProblem
from lightsched.rules.attention.scores import is_heavy
from lightsched.rules.common.cost import Config, GemmShape, KTileCost, Timer
from lightsched.rules.common.ranking import Candidate
from lightsched.target import Target

_SOFTMAX_INSTRUCTIONS = 5  # for each score, and as many again if it takes loads or a long function
_KEYS_PER_ROW, _KEYS_PER_SPLIT = 16, (128, 1024)  # at least: partials then are a small share of the traffic


@attrs.frozen(kw_only=True)
class AttentionConfig(Config):
    """Its k-tiles are the KV tiles."""

    columns: int
    cost: KTileCost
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
        return config.cost.timer(shape, config, target)

    def rated(
        self: Any, problem: AttentionProblem, shape: GemmShape, tile: Any, cost: KTileCost, **choices: Any
    ) -> Candidate:
        """`cost` is that of the two products and their loads. The softmax and the rescaling are added here."""
        softmax = _SOFTMAX_INSTRUCTIONS * (1 + is_heavy(problem.form.scores, problem.form.key)) * tile.block_n
        cost = attrs.evolve(cost, instructions=cost.instructions + tile.block_m * (softmax + shape.n) / 32)
        keys = min(max(_KEYS_PER_ROW * min(shape.m, tile.block_m), _KEYS_PER_SPLIT[0]), _KEYS_PER_SPLIT[1])
        choices |= {"block_k": tile.block_n, "columns": problem.head.columns, "fewest_k_tiles": keys // tile.block_n}
        return Candidate.rated(self, problem.layout, AttentionConfig(tile=tile, cost=cost, **choices), problem, shape)
