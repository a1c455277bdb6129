"""The rule that takes everything: one thread per few outputs, and reductions as serial loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from lightsched.analysis.addresses import Region, Store, flatten, long_axes, lower
from lightsched.analysis.epilogue import Epilogue, Obstacle, find_epilogue
from lightsched.analysis.group import Group
from lightsched.ir.expr import Expr
from lightsched.ir.function import Stage
from lightsched.kernels.elementwise import Fold, Part
from lightsched.rules.filters import pack_filters
from lightsched.rules.regions import plan_parts, plan_regions, spread, spread_all
from lightsched.rules.windows import overlap_windows
from lightsched.schedule.plan import Launch, Plan
from lightsched.schedule.target import Target

_LONGEST_UNROLLED_WINDOW = 32


@attrs.frozen
class Fallback:
    """Vectorised elementwise code, tiled transposes, gathers, and windows folded by one thread."""

    def __call__(self, group: Group, target: Target) -> Plan:
        launches: list[Launch] = []
        pending = [group]
        while pending:
            piece = pending.pop()
            names = None if piece is group else tuple(stage.name for stage in piece.stages)
            if not piece.reductions:
                launches += plan_regions(_regions(piece), target, stages=names)
                continue
            epilogue = find_epilogue(piece, piece.reductions[0])
            if isinstance(epilogue, Obstacle):
                halves = piece.cut(epilogue.stage)
                assert halves is not None, "an obstacle always comes after the reduction"
                pending += reversed(halves)
                continue
            launches += _plan_fold(piece, epilogue, target, names)
        return Plan(launches)


def _plan_fold(group: Group, epilogue: Epilogue, target: Target, names: tuple[str, ...] | None) -> list[Launch]:
    anchor = group.reductions[0]
    region = Region(anchor.axes, epilogue.stores)
    fold, packs = pack_filters(region, serial_fold(group, anchor, epilogue), target)
    parts: list[Part] = []
    fields: dict[str, Any] = {"label": "window", "stages": names}
    if region.stores and (overlapped := overlap_windows(region, fold, target)) is not None:
        parts = spread(overlapped[0], target)
        fields["notes"] = (f"each thread folds {overlapped[1]} neighbouring windows, sharing their loads",)
    elif region.stores:
        parts = spread(region, target, fold)
    parts += spread_all(epilogue.borders, target)
    return [*packs, plan_parts(parts, target, **fields)] if parts else []


def _regions(group: Group) -> list[Region]:
    """Outputs over one box share their threads, and so the work that they have in common."""
    boxes: dict[tuple[Expr, ...], list[Store]] = {}
    for buffer in group.outputs:
        axes, value = group.definitions[buffer]
        boxes.setdefault(long_axes(axes), []).append(Store(buffer, flatten(axes, buffer.shape), lower(value)))
    return [Region(axes, tuple(stores)) for axes, stores in boxes.items()]


def serial_fold(group: Group, stage: Stage, epilogue: Epilogue) -> Fold:
    """A reduction stage as a loop nest for one thread."""
    reduction = stage.reduction
    assert reduction is not None
    initial = tuple(lower(group.inline(value)) for value in reduction.initial)
    reduction = attrs.evolve(reduction, initial=initial, where=lower(group.inline(reduction.where)))
    values = tuple(lower(group.inline(value)) for value in stage.values)
    return Fold(reduction, values, epilogue.results, unroll_factors(reduction.axes))


def unroll_factors(axes: Sequence[Expr]) -> tuple[int, ...]:
    """Unroll the innermost short loops whole, so that their loads are in flight together."""
    factors: list[int] = []
    steps = 1
    for axis in reversed(axes):
        length = axis.extent.value if axis.extent.op == "const" else _LONGEST_UNROLLED_WINDOW + 1
        factors.append(0 if steps * length <= _LONGEST_UNROLLED_WINDOW else 4 if steps == 1 else 1)
        steps *= length
    return tuple(reversed(factors))
