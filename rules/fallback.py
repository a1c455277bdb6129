"""The rule that takes everything: one thread per few outputs, and reductions as serial loops."""

from __future__ import annotations

import attrs

from lightsched.analysis.fusion.epilogue import Epilogue, Obstacle, find_epilogue
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import Region, Store, long_axes, lower, overwritten, volume
from lightsched.analysis.index.simplify import simplify
from lightsched.ir.expr import Expr
from lightsched.kernels.pointwise.elementwise import Part
from lightsched.plan import Launch, Plan
from lightsched.rules.pointwise.filters import repack_filters
from lightsched.rules.pointwise.regions import plan_parts, plan_regions, spread, spread_all
from lightsched.rules.pointwise.serial import serial_reduction
from lightsched.rules.pointwise.windows import overlap_windows
from lightsched.rules.rowwise.solves import plan_solve
from lightsched.rules.rowwise.sorts import plan_sort
from lightsched.target import Target


@attrs.frozen
class Fallback:
    """Vectorised elementwise code, tiled transposes, gathers, and windows reduced by one thread."""

    def __call__(self, group: Group, target: Target) -> Plan:
        launches: list[Launch] = []
        pending = [group]
        while pending:
            piece = pending.pop()
            epilogue = find_epilogue(piece, piece.reductions[0]) if piece.reductions else None
            if isinstance(epilogue, Obstacle):
                halves = piece.cut(epilogue.stage)
                assert halves is not None, "an obstacle always comes after the reduction"
                pending += reversed(halves)
                continue
            planned = _plan_reduction(piece, epilogue, target) if epilogue else plan_regions(_regions(piece), target)
            launches += [each.computing(piece.stages) if each.stages is None else each for each in planned]
        return Plan(launches)


def _plan_reduction(group: Group, epilogue: Epilogue, target: Target) -> list[Launch]:
    anchor = group.reductions[0]
    if anchor.reduction and not anchor.reduction.is_fold:
        return (plan_sort if anchor.reduction.sorts else plan_solve)(group, epilogue, target)
    region = Region(anchor.axes, epilogue.stores)
    serial, repacks = repack_filters(region, serial_reduction(group, anchor, epilogue), target)
    parts: list[Part] = []
    windows = 1
    if region.stores and (overlapped := overlap_windows(region, serial, target)) is not None:
        parts, windows = spread(overlapped[0], target), overlapped[1]
    elif region.stores:
        parts = spread(region, target, serial)
    parts += spread_all(epilogue.borders, target)
    if not parts:
        return []
    launch = plan_parts(parts, target, "window", windows)
    if len(region.stores) == len(serial.results) == 1 and windows == 1 and not epilogue.borders:
        pairs = overwritten(region.stores, [*serial.values, serial.reduction.where], serial.reduction.initial)
        launch = attrs.evolve(launch, overwrites=tuple(pairs))
    if serial.reduction.combiner.simple_ops == ("add",) and serial.values[0].op == "mul":
        launch = attrs.evolve(launch, operations=simplify(2 * volume(anchor.axes + serial.reduction.axes)), math="fma")
    return [*repacks, launch]


def _regions(group: Group) -> list[Region]:
    """Outputs over one box share their threads, and so the work that they have in common."""
    boxes: dict[tuple[Expr, ...], list[Store]] = {}
    for buffer in group.outputs:
        axes, value = group.definitions[buffer]
        boxes.setdefault(long_axes(axes), []).append(group.store(buffer, axes, lower(value)))
    return [Region(axes, tuple(stores)) for axes, stores in boxes.items()]
