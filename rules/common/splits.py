"""Whether to split the last wave's tiles along K, so that no SM idles while others finish.

The tiles of full waves are never split, so partial sums take room for a few waves at most, whatever the sizes.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs

from lightsched.analysis.index.simplify import simplify
from lightsched.integers import ceil_div
from lightsched.ir import dtypes
from lightsched.ir.expr import ONE, Expr, as_index, at_most, binary, const, select
from lightsched.rules.common.cost import Config, GemmShape, Timer
from lightsched.target import Target
from lightsched.target.roofline import launch_seconds, memory_seconds

_LEAST_GAIN = 1.02  # less is finer than the model can tell, and not worth a workspace
_WAVES_OF_SLICES = (0.5, 1, 2, 3, 4)
_MOST_CASES = 6  # that the host tells apart at each call


@attrs.frozen
class Merge:
    """The second launch of a split."""

    def notes(self) -> list[str]:
        return ["merges the partial results in a fixed order, then runs the epilogue"]


def split_count(room: Expr | int, tiles: Expr, most: Expr, least: int = 1) -> Expr:
    """The slices of each of `tiles` that fill the `room` for so many blocks."""
    return simplify(binary("max", binary("min", as_index(room) // binary("max", tiles, ONE), most), least))


def slices_at_once(splits: int) -> int:
    """How many partial sums a thread of the finishing launch has in flight."""
    return 4 if splits <= 4 else 8 if splits <= 16 else 16


@attrs.frozen
class KernelModel:
    """The time of one kernel on one shape, and of the launch that finishes its split tiles."""

    shape: GemmShape
    config: Config
    target: Target
    timer: Timer

    @property
    def tiles(self) -> int:
        return self.shape.tiles(*self.config.work_shape[:2])

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.shape.k, self.config.block_k)

    def seconds(self, tiles: int, splits: int) -> tuple[float, float]:
        """The product's launch and the finishing one."""
        shape, target, costs = self.shape, self.target, self.target.costs
        split_tiles = tiles % self.config.wave_size(target) if splits > 1 else 0
        cycles = self.timer(tiles - split_tiles, split_tiles * splits, ceil_div(self.k_tiles, splits))
        split_results = shape.results * split_tiles / max(self.tiles, tiles)
        partials = split_results * splits * dtypes.size_of(shape.atom.accumulator_type)
        evicted = max(partials - target.l2_bytes / 2, 0)
        moved = shape.input_bytes + (shape.results - split_results) * shape.output_bytes + evicted
        product = costs.launch_seconds + costs.overlapped(cycles / target.clock_hz, memory_seconds(target, moved))
        if not split_tiles:
            return product, 0.0
        finish = launch_seconds(target, split_results * shape.output_bytes + evicted, cached_bytes=partials - evicted)
        return product, finish + (ceil_div(splits, slices_at_once(splits)) - 1) * costs.memory_latency / target.clock_hz

    def options(self, tiles: int) -> dict[int, float]:
        """The time with room for each number of slices. With none, nothing is split."""
        wave_size, most = self.config.wave_size(self.target), self.k_tiles // self.config.fewest_k_tiles
        times = {1: sum(self.seconds(tiles, 1))}
        can_split = self.shape.can_split and (tiles < wave_size or not self.shape.is_attention)
        if not can_split or most < 2 or tiles % wave_size == 0:
            return {0: times[1]}
        rooms = {room: max(min(room // (tiles % wave_size), most), 1) for room in _rooms(wave_size)}
        times |= {splits: _LEAST_GAIN * sum(self.seconds(tiles, splits)) for splits in set(rooms.values()) - {1}}
        return {room: times[splits] for room, splits in rooms.items()}


def _rooms(wave_size: int) -> list[int]:
    return [0, *(int(waves * wave_size) for waves in _WAVES_OF_SLICES)]


@attrs.frozen
class _Case:
    """The sizes of the last wave up to `last`, and their summed time with each room."""

    last: int
    times: dict[int, float]

    @property
    def room(self) -> int:
        return min(self.times, key=self.times.__getitem__)

    def joined(self, later: _Case) -> _Case:
        return _Case(later.last, {room: time + later.times[room] for room, time in self.times.items()})

    def loss_with(self, later: _Case) -> float:
        return min(self.joined(later).times.values()) - self.times[self.room] - later.times[later.room]


def choose_splits(models: Sequence[KernelModel], tile_counts: range, last_wave: Expr, k_tiles: Expr) -> Expr:
    """The slices for each tile of the last wave, as a size. `models` are one kernel's, at sizes that it serves."""
    wave_size = models[0].config.wave_size(models[0].target)
    first_counts = {tiles % wave_size: tiles for tiles in reversed(tile_counts[:wave_size]) if tiles % wave_size}
    cases = []
    for size, tiles in sorted(first_counts.items()):
        options = min(models, key=lambda model: abs(model.tiles - tiles)).options(tiles)
        cases.append(_Case(size, {room: options.get(room, float("inf")) for room in _rooms(wave_size)}))
    cases = _merged(cases)
    if not any(case.room for case in cases):
        return ONE
    room = const(cases[-1].room)
    for case in reversed(cases[:-1]):
        room = select(at_most(last_wave, case.last), const(case.room), room)
    return split_count(room, last_wave, k_tiles // models[0].config.fewest_k_tiles)


def _merged(cases: Sequence[_Case]) -> list[_Case]:
    """Join the neighbours that agree, then those whose joining costs the least."""
    merged: list[_Case] = []
    for case in cases:
        merged.append(merged.pop().joined(case) if merged and merged[-1].room == case.room else case)
    while len(merged) > _MOST_CASES:
        losses = [first.loss_with(second) for first, second in itertools.pairwise(merged)]
        place = losses.index(min(losses))
        merged[place : place + 2] = [merged[place].joined(merged[place + 1])]
    return merged
