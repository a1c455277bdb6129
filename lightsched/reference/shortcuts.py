"""Stages that the reference computes whole: sorts, solves, and scatters and scans, whose folds would be quadratic."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lightsched.ir.evaluate import OPERATIONS, Array, Evaluator, working_type
from lightsched.ir.expr import TRUE, Expr
from lightsched.ir.function import Stage
from lightsched.ir.scatters import as_scatter, mentions
from lightsched.ir.traverse import postorder

Loader = Callable[[Expr, list[Array]], Array]
Evaluate = Callable[[Expr, tuple[Expr, ...]], Array]  # an expression at every point of some axes


def is_quick(stage: Stage) -> bool:
    return _method(stage) is not None


def fill_quickly(stage: Stage, arrays: list[Array], symbols: Mapping[Expr, Array], load: Loader) -> bool:
    """Compute the stage, if it is of one of these kinds."""
    if (method := _method(stage)) is None:
        return False

    def evaluate(expr: Expr, axes: tuple[Expr, ...]) -> Array:
        shape = [max(int(size), 0) for size in Evaluator([_longest(each, stage) for each in axes], load)(symbols)]
        if 0 in shape:
            return np.zeros(shape, working_type(expr.dtype))
        grid = dict(zip(axes, np.indices(shape, sparse=True), strict=True))
        return np.broadcast_to(Evaluator([expr], load)({**symbols, **grid})[0], shape)

    arrays[0][...] = method(stage, evaluate).astype(working_type(stage.outputs[0].dtype)).astype(arrays[0].dtype)
    return True


def _method(stage: Stage) -> Callable[[Stage, Evaluate], Array] | None:
    reduction = stage.reduction
    if reduction is None or len(stage.outputs) != 1:
        return None
    if not reduction.is_fold:
        return _sort if reduction.sorts else _solve
    combiner = reduction.combiner
    if _scanned_axis(stage) is not None and combiner.simple_ops:
        return _scan
    is_box = not any(each.extent.has_load or mentions([each], stage.axes) for each in reduction.axes)
    is_plain = combiner.simple_ops or combiner.results == combiner.incoming
    return _scatter if is_box and is_plain and as_scatter(stage) else None


def _scanned_axis(stage: Stage) -> Expr | None:
    """The axis i, if the stage folds `i + 1` values that do not mention it."""
    assert stage.reduction is not None
    extent = stage.reduction.axes[0].extent if len(stage.reduction.axes) == 1 else TRUE
    along = next((each for each in stage.axes if extent is each + 1), None)
    if along is None or stage.reduction.where is not TRUE:
        return None
    return None if along in postorder(stage.values) else along


def _longest(axis: Expr, stage: Stage) -> Expr:
    along = _scanned_axis(stage)
    return along.extent if along is not None and axis not in stage.axes else axis.extent


def _folding(stage: Stage, value: Array) -> tuple[Any, Array]:
    """The NumPy function of a simple reduction, and `value` in the type that it accumulates in."""
    assert stage.reduction is not None
    (op,) = stage.reduction.combiner.simple_ops or ()
    return OPERATIONS[op], value.astype(np.float64 if value.dtype.kind == "f" else value.dtype)


def _sort(stage: Stage, evaluate: Evaluate) -> Array:
    assert stage.reduction is not None
    keys = evaluate(stage.values[0], (*stage.axes[:-1], *stage.reduction.axes))
    return np.argsort(keys, kind="stable")[..., : len(evaluate(stage.axes[-1], stage.axes[-1:]))]


def _solve(stage: Stage, evaluate: Evaluate) -> Array:
    assert stage.reduction is not None
    matrix = evaluate(stage.values[0], (*stage.axes[:-1], *stage.reduction.axes)).astype(np.float64)
    unknowns = evaluate(stage.values[1], stage.axes).astype(np.float64)
    for row in range(unknowns.shape[-2]):
        known = (matrix[..., row, :row, None] * unknowns[..., :row, :]).sum(-2)
        unknowns[..., row, :] = (unknowns[..., row, :] - known) / matrix[..., row, row, None]
    return unknowns


def _scan(stage: Stage, evaluate: Evaluate) -> Array:
    assert stage.reduction is not None
    along, (inner,) = _scanned_axis(stage), stage.reduction.axes
    fold, values = _folding(stage, evaluate(stage.values[0], tuple(inner if a is along else a for a in stage.axes)))
    totals = fold.accumulate(values, stage.axes.index(along), values.dtype)
    return fold(evaluate(stage.reduction.initial[0], stage.axes), totals)


def _scatter(stage: Stage, evaluate: Evaluate) -> Array:
    reduction, scatter = stage.reduction, as_scatter(stage)
    assert reduction is not None and scatter is not None
    updates = (*(each for each in stage.axes if each not in scatter.places), *reduction.axes)
    result = np.array(evaluate(reduction.initial[0], stage.axes))
    places = [evaluate(scatter.places.get(each, each), updates) for each in stage.axes]
    is_made = evaluate(scatter.where, updates)
    for place, size in zip(places, result.shape, strict=True):
        is_made = is_made & (place >= 0) & (place < size)
    index, values = tuple(place[is_made] for place in places), evaluate(stage.values[0], updates)[is_made]
    if reduction.combiner.simple_ops:
        fold, result = _folding(stage, result)
        fold.at(result, index, values)
        return result
    latest = np.full(result.shape, -1)
    np.maximum.at(latest, index, np.arange(len(values)))
    result[latest >= 0] = values[latest[latest >= 0]]
    return result
