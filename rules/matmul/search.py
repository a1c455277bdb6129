"""One ranking over the candidates of every main loop."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import attrs

from lightsched.kernels.gemm.epilogue import GemmEpilogue
from lightsched.kernels.gemm.work_tiles import WorkTiles
from lightsched.plan import Launch
from lightsched.rules.matmul.choices import Config, PassedOver, Transfers
from lightsched.rules.matmul.cost import GemmShape, repack_seconds
from lightsched.rules.matmul.operands import Layout
from lightsched.rules.matmul.problem import GemmProblem
from lightsched.rules.matmul.splits import KernelModel, Timer
from lightsched.target import Target

_SHORTLIST = 14  # of the tiles that suit a range's typical size, those that are rated at its others


class MainLoop(Protocol):
    """A kernel for the sum over K. Repacks, splits and the epilogue around it are the same for all."""

    name: str
    tile_type: type
    strength: str  # why the cost model may prefer it to a newer loop
    ties: int  # by how many `tie_seconds` its estimate may trail another loop's and still win

    def runs_on(self, target: Target) -> bool: ...

    def candidates(self, problem: GemmProblem, tiles: Sequence[Any]) -> Iterable[Candidate] | str:
        """Legal ways to run the problem, or why there is none. `tiles`, if any, replace the loop's own list."""

    def timer(self, shape: GemmShape, config: Any, target: Target) -> Timer:
        """The cost model of one of its configs."""

    def raster_group(self, config: Any, target: Target) -> int:
        """The rows of tiles that make the work tiles in flight cover a square, which shares the most data."""

    def plan(self, candidate: Candidate, work_tiles: WorkTiles, epilogue: GemmEpilogue) -> tuple[Launch, Transfers]:
        """The product's launch, and how its data travels."""


@attrs.frozen
class Candidate:
    """Two that are equal have the same kernel, whatever sizes they were planned for."""

    loop: MainLoop
    layout: Layout
    config: Config
    problem: GemmProblem = attrs.field(eq=False)
    seconds: float = attrs.field(eq=False)  # estimated, with the repacks
    passed_over: tuple[PassedOver, ...] = attrs.field(default=(), eq=False)

    @staticmethod
    def rated(
        loop: MainLoop, layout: Layout, config: Config, problem: GemmProblem, shape: GemmShape, repacking: float
    ) -> Candidate:
        model = KernelModel(shape, config, problem.target, loop.timer(shape, config, problem.target))
        return Candidate(loop, layout, config, problem, repacking + model.best_seconds())

    def model_at(self, sizes: Mapping[str, int]) -> KernelModel:
        shape, target = GemmShape.of(attrs.evolve(self.problem, sizes=sizes), self.layout), self.problem.target
        return KernelModel(shape, self.config, target, self.loop.timer(shape, self.config, target))

    @property
    def repacks(self) -> int:
        return sum(operand.repack is not None for operand in self.layout)


def choose(
    problem: GemmProblem,
    loops: Sequence[MainLoop],
    place: int,
    tiles: Sequence[Any] = (),
    samples: Sequence[Mapping[str, int]] = (),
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


def _ranked_over(candidates: Sequence[Candidate], problems: Sequence[GemmProblem]) -> list[Candidate]:
    """By the product of their times, so that each size counts alike."""
    sized: dict[int, list[tuple[GemmProblem, GemmShape, float]]] = {}

    def score(candidate: Candidate) -> float:
        loop, layout = candidate.loop, candidate.layout
        if id(layout) not in sized:
            sized[id(layout)] = [(each, GemmShape.of(each, layout), repack_seconds(each, layout)) for each in problems]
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
