"""One ranking over the candidates of every main loop, of a product or of an attention."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Protocol

import attrs

from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.ranges import Sizes
from lightsched.ir.expr import Expr
from lightsched.plan import Launch
from lightsched.rules.common.cost import Config, GemmShape, Timer
from lightsched.rules.common.loads import Layout
from lightsched.rules.common.splits import KernelModel, Merge
from lightsched.target import Target

_SHORTLIST = 14  # of the tiles that suit a range's typical size, those that are rated at its others


class MainLoop(Protocol):
    """A kernel for the sum over K, or over the keys. Repacks, splits and the epilogue are the same for all."""

    name: str
    tile_type: type
    strength: str  # why the cost model may prefer it to a newer loop
    ties: int  # by how many `tie_seconds` its estimate may trail another loop's and still win

    def runs_on(self, target: Target) -> bool: ...

    def candidates(self, problem: Any, tiles: Sequence[Any]) -> Iterable[Candidate] | str:
        """Legal ways to run the problem, or why there is none. `tiles`, if any, replace the loop's own list."""

    def timer(self, shape: GemmShape, config: Any, target: Target) -> Timer:
        """The cost model of one of its configs."""

    def plan(self, candidate: Candidate, splitting: Any, epilogue: Any, /) -> tuple[Launch, Any]:
        """Its launch, given what its rule settles for all loops, and how its data travels."""


@attrs.frozen
class PassedOver:
    """Why a newer main loop was not taken."""

    loop: str
    reason: str

    def notes(self) -> list[str]:
        return [f"not {self.loop}: {self.reason}"]


@attrs.frozen
class Candidate:
    """Two that are equal have the same kernel, whatever sizes they were planned for."""

    loop: MainLoop
    layout: Layout
    config: Config
    problem: Any = attrs.field(eq=False)  # the rule's own record, with `target`, `sizes` and `shape(layout)`
    seconds: float = attrs.field(eq=False)  # estimated, with the repacks
    passed_over: tuple[PassedOver, ...] = attrs.field(default=(), eq=False)

    @staticmethod
    def rated(loop: MainLoop, layout: Layout, config: Config, problem: Any, shape: GemmShape) -> Candidate:
        model = KernelModel(shape, config, problem.target, loop.timer(shape, config, problem.target))
        return Candidate(loop, layout, config, problem, shape.repack_seconds + min(model.options(model.tiles).values()))

    def model_at(self, sizes: Sizes) -> KernelModel:
        shape, target = attrs.evolve(self.problem, sizes=sizes).shape(self.layout), self.problem.target
        return KernelModel(shape, self.config, target, self.loop.timer(shape, self.config, target))

    def timed(self, launch: Launch, splits: Expr, is_merge: bool = False) -> Launch:
        """The main loop's launch, or the one that merges its slices, with this candidate's model and notes."""
        choices = *launch.choices, *([Merge()] if is_merge else self.passed_over)
        return attrs.evolve(launch, choices=choices, model=_Time(self, splits, is_merge))

    @property
    def repacks(self) -> int:
        return sum(operand.repack is not None for operand in self.layout)


@attrs.frozen(eq=False)
class _Time:
    candidate: Candidate
    splits: Expr
    is_merge: bool

    def seconds(self, dims: Sizes) -> float:
        model = self.candidate.model_at(dims)
        return model.seconds(model.tiles, estimate(self.splits, dims))[self.is_merge]


def choose(
    problem: Any, loops: Sequence[MainLoop], place: int, tiles: Sequence[Any] = (), samples: Sequence[Sizes] = ()
) -> Candidate | None:
    """The candidate at this `place` in the ranking, or the last. `loops` has the newest first.

    A kernel that serves a range of sizes is ranked by its times at the `samples` of that range.
    """
    found: dict[MainLoop, list[Candidate] | str] = {}
    for loop in loops:
        own_tiles = [tile for tile in tiles if isinstance(tile, loop.tile_type)]
        if loop.runs_on(problem.target) and (own_tiles or not tiles):
            offered = loop.candidates(problem, own_tiles)
            found[loop] = offered if isinstance(offered, str) else _best_for_each_tile(offered)
    ranked = [candidate for offered in found.values() if not isinstance(offered, str) for candidate in offered]
    ranked.sort(key=lambda candidate: candidate.seconds - candidate.loop.ties * problem.target.costs.tie_seconds)
    if not ranked:
        return None
    if len(samples) > 1:
        ranked[:_SHORTLIST] = _ranked_over(ranked[:_SHORTLIST], [attrs.evolve(problem, sizes=each) for each in samples])
    chosen = ranked[min(place, len(ranked) - 1)]
    newer = list(found)[: list(found).index(chosen.loop)]
    reasons = (PassedOver(loop.name, _why_not(found[loop], ranked[0])) for loop in newer if found[loop])
    return attrs.evolve(chosen, passed_over=tuple(reasons))


def _ranked_over(candidates: Sequence[Candidate], problems: Sequence[Any]) -> list[Candidate]:
    """By the product of their times, so that each size counts alike."""
    sized: dict[int, list[tuple[Any, GemmShape]]] = {}

    def score(candidate: Candidate) -> float:
        loop, layout = candidate.loop, candidate.layout
        if id(layout) not in sized:
            sized[id(layout)] = [(each, each.shape(layout)) for each in problems]
        times = (Candidate.rated(loop, layout, candidate.config, *each).seconds for each in sized[id(layout)])
        return math.prod(seconds - loop.ties * problems[0].target.costs.tie_seconds for seconds in times)

    return sorted(candidates, key=score)


def _best_for_each_tile(candidates: Iterable[Candidate]) -> list[Candidate]:
    best: dict[Hashable, Candidate] = {}
    for candidate in candidates:
        if (tile := candidate.config.tile) not in best or candidate.seconds < best[tile].seconds:
            best[tile] = candidate
    return sorted(best.values(), key=lambda candidate: candidate.seconds)


def _why_not(offered: Sequence[Candidate] | str, best: Candidate) -> str:
    if isinstance(offered, str):
        return offered
    if best is offered[0]:
        return "`choice` passed over it"
    if offered[0].repacks > best.repacks:
        return f"an operand would need a repack, which costs more than {offered[0].loop.name} saves"
    return f"the cost model prefers {best.loop.name}'s {best.loop.strength} for this shape"
