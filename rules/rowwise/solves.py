"""The launch of a batch of triangular systems: a thread for each column of unknowns."""

from __future__ import annotations

import attrs

from lightsched.analysis.fusion.epilogue import Epilogue, finish
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import at, long_axes, lower, unflatten, volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.simplify import simplify
from lightsched.integers import round_up
from lightsched.ir import dtypes
from lightsched.ir.expr import ZERO, Buffer, axis, ceil_div, const, less, select, slot
from lightsched.kernels.reduce.solve import Systems, emit_solve
from lightsched.plan import Launch
from lightsched.rules.pointwise.regions import plan_regions
from lightsched.rules.rowwise.threads import WARP
from lightsched.target import Target

_PANEL_BYTES = 256  # of a thread's registers, if that holds a whole column; else half as many
_MOST_THREADS = 128


@attrs.frozen
class Substituted:
    panel: int
    has_panels: bool

    def notes(self) -> list[str]:
        held = f"{self.panel} rows at a time" if self.has_panels else "each column in one thread's registers"
        return [f"solves by substitution, {held}"]


def plan_solve(group: Group, epilogue: Epilogue, target: Target) -> list[Launch]:
    stage = group.reductions[0]
    assert stage.reduction is not None
    borders = plan_regions(epilogue.borders, target)
    if volume(stage.axes) is ZERO or not epilogue.stores:
        return borders
    (inner,), (*outer, row, column) = stage.reduction.axes, stage.axes
    system, wide = axis("system", volume(outer)), dtypes.compute_type(stage.outputs[0].dtype)
    point, unknown = unflatten(system, long_axes(outer)), slot("x", wide)
    matrix, right_side = (at(lower(group.inline(value)), point) for value in stage.values)
    stores = tuple(store.at(point) for store in finish(epilogue, [slot("x", stage.outputs[0].dtype)]))
    is_unit = at(matrix, {inner: row}) is const(1, matrix.dtype)
    systems = Systems(system, row, inner, column, matrix, right_side, unknown, stores, is_unit)

    longest, most = bounds(row.extent)[1], _PANEL_BYTES // dtypes.size_of(wide)
    panel = round_up(longest, 4) if longest <= most else most // 2
    scratch = Buffer(f"{stage.outputs[0].name} (unknowns)", (volume(stage.axes),), wide) if longest > most else None
    threads = min(round_up(max(estimate(column.extent), 1), WARP), _MOST_THREADS, target.threads_per_block)
    blocks = simplify(select(simplify(less(0, row.extent)), system.extent * ceil_div(column.extent, threads), ZERO))
    launch = emit_solve(systems, panel, scratch, threads, blocks)
    launch = attrs.evolve(launch, operations=simplify(volume(stage.axes) * row.extent), math="fma")
    return [launch.described("solve", Substituted(panel, scratch is not None)), *borders]
