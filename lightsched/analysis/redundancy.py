"""Takes out two things that traced models are full of: stages that repeat another, and tables of positions.

Both hide structure. Products do not share an operand that is computed twice, and a roll or an upsampling that reads
its indices from a table is a gather, which cannot be inverted or proven in range.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

import attrs

from lightsched.analysis.group import Definition, define, inline
from lightsched.analysis.index.addresses import inside
from lightsched.analysis.normalise import box_axes
from lightsched.ir import dtypes
from lightsched.ir.expr import TRUE, Buffer, Expr, axis, load
from lightsched.ir.function import Function, Stage
from lightsched.ir.traverse import loads_in, postorder, rewrite, substitute

_MOST_POSITION_NODES = 32


def without_redundancy(function: Function) -> Function:
    """Reductions are never shared: two attentions with the same scores are better off with their own."""
    roots = set(function.roots)
    originals: dict[Buffer, Buffer] = {}
    positions: dict[Buffer, Definition] = {}
    alike: dict[Hashable, list[Stage]] = {}

    def is_position(value: Expr) -> bool:
        return all(
            each.value in positions and inside(each.args, each.value.shape) is TRUE for each in loads_in([value])
        )

    def change(read: Expr) -> Expr:
        indices = (inline(index, positions) if index.has_load and is_position(index) else index for index in read.args)
        return load(originals.get(read.value, read.value), indices)

    stages = []
    for stage in function.stages:
        if any(buffer in originals or buffer in positions for buffer in stage.reads):
            stage = with_loads_changed(stage, change)
        buffer = stage.outputs[0]
        if stage.reduction is None and stage.reads:
            others = alike.setdefault((stage.reads, buffer.shape, buffer.dtype, stage.values[0].op), [])
            twin = next((other for other in others[-8:] if _value(other) is _value(stage)), None)
            if twin is not None and buffer not in roots:
                originals[buffer] = twin.outputs[0]
                continue
            others.append(stage)
        if stage.reduction is None and buffer.dtype in dtypes.INTEGERS and is_position(stage.values[0]):
            definition = define(stage, positions)
            if len(postorder([definition[1]])) <= _MOST_POSITION_NODES:
                positions[buffer] = definition
        stages.append(stage)
    return attrs.evolve(function, stages=tuple(stages))


def _value(stage: Stage) -> Expr:
    return substitute(stage.values[0], dict(zip(stage.axes, box_axes(stage.outputs[0].shape), strict=True)))


def with_loads_changed(stage: Stage, change: Callable[[Expr], Expr]) -> Stage:
    """A stage that is not yet normalised, with each load passed through `change`, even those in extents."""

    def visit(expr: Expr) -> Expr:
        if expr.op == "axis" and expr.extent.has_load:
            return axis(expr.value, changed(expr.extent))
        return change(expr) if expr.op == "load" else expr

    def changed(expr: Expr) -> Expr:
        return rewrite(expr, visit)

    if (reduction := stage.reduction) is not None:
        summed, initial = (tuple(map(changed, part)) for part in (reduction.axes, reduction.initial))
        reduction = attrs.evolve(reduction, axes=summed, initial=initial, where=changed(reduction.where))
    return attrs.evolve(stage, values=tuple(map(changed, stage.values)), reduction=reduction)
