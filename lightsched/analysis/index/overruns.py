"""The search for indices that are certainly out of bounds.

It reports only a point at which it has seen the index leave the buffer, so it errs towards silence.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lightsched.analysis.index.linear import bounds
from lightsched.ir.dtypes import BOOL, INDEX
from lightsched.ir.expr import Expr, symbols_of
from lightsched.ir.printer import format_expr, format_type
from lightsched.ir.traverse import postorder

_POINTS = 256
_RANDOM = np.random.RandomState(0).randint(0, 2**62, (64, 2, _POINTS), dtype=np.int64)
_LARGE = 720720 * 64  # divisible by every small number, for functions that expect round sizes

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "floordiv": np.floor_divide,
    "floormod": np.remainder,
    "truncdiv": lambda a, b: (a - np.fmod(a, b)) // b,
    "truncmod": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "xor": np.logical_xor,
    "not": np.logical_not,
    "if": np.where,
    "select": np.where,
}


def evaluate_indices(order: Sequence[Expr], symbols: Mapping[Expr, Any]) -> dict[Expr, Any]:
    """The values of those indices and conditions in `order` that depend on no data."""
    values = dict(symbols)
    with np.errstate(all="ignore"):
        for expr in order:
            if expr.dtype in (INDEX, BOOL):
                if expr.op == "const":
                    values[expr] = expr.value
                elif expr.op in _OPERATIONS and all(arg in values for arg in expr.args):
                    values[expr] = _OPERATIONS[expr.op](*(values[arg] for arg in expr.args))
    return values


def _surely_inside(index: Expr, extent: Expr) -> bool:
    if index.op == "axis" and index.extent is extent:
        return True
    low, high = bounds(index)
    return low >= 0 and high < bounds(extent)[0]


def find_overrun(axes: Sequence[Expr], roots: Sequence[Expr]) -> str | None:
    """Describe a load in `roots` that leaves its buffer, whatever the data and the symbolic sizes."""
    loads = [expr for expr in postorder(roots, lambda expr: expr.has_load) if expr.op == "load"]
    suspects = [
        (load, d)
        for load in loads
        for d, (index, extent) in enumerate(zip(load.args, load.value.shape, strict=True))
        if not index.has_load and not _surely_inside(index, extent)
    ]
    if not suspects:
        return None
    extents = [axis.extent for axis in axes] + [load.value.shape[d] for load, d in suspects]
    dims = sorted({s for expr in (*roots, *extents) for s in symbols_of(expr) if s.op == "dim"}, key=lambda s: s.value)
    trials = [dict.fromkeys(dims, size) for size in ((64, 1, 2, 3, _LARGE) if dims else (0,))]
    trials += [
        {dim: special if dim is chosen else usual for dim in dims}
        for chosen in (dims if len(dims) > 1 else ())
        for special, usual in ((_LARGE, 64), (64, _LARGE), (1, 64), (64, 1))
    ]
    order = postorder([*roots, *extents])
    first = None
    for sizes in trials:
        points, live = _sample(axes, order, sizes)
        if live.any():
            found = _search(roots, order, suspects, points, live)
            if found is None:
                return None
            first = first or found
    return first


def _sample(axes: Sequence[Expr], order: list[Expr], sizes: dict[Expr, int]) -> tuple[dict[Expr, Any], Any]:
    """Points that favour the ends of each axis and the constants nearby, and which of them exist."""
    constants = [expr.value for expr in order if expr.op == "const" and expr.dtype == INDEX and 0 < expr.value < 2**62]
    landmarks = np.array([1, *constants], np.int64)
    points: dict[Expr, Any] = dict(sizes)
    live = np.ones(_POINTS, bool)
    for position, axis in enumerate(axes):
        extent = evaluate_indices(postorder([axis.extent]), points).get(axis.extent)
        if extent is None:
            return points, ~np.ones(_POINTS, bool)
        kind, number = _RANDOM[position % len(_RANDOM)]
        near = landmarks[number % len(landmarks)] + kind // 8 % 3 - 1
        choices = np.choose(kind % 6, [0, 0, -1, -1, near, number])
        choices[:2] = 0, -1
        points[axis] = choices % np.maximum(extent, 1)
        live &= extent > 0
    return points, live


def _search(
    roots: Sequence[Expr], order: list[Expr], suspects: list[tuple[Expr, int]], points: dict[Expr, Any], live: Any
) -> str | None:
    values = evaluate_indices(order, points)
    reached = dict.fromkeys(roots, live)
    for expr in reversed(order):
        if expr.has_load and expr in reached:
            # `and` and `or` count as guards too, as they do in C. What `select` reads and discards does no harm.
            lazy = expr.op in ("if", "select") or (expr.op in ("and", "or") and expr.dtype == BOOL)
            for position, arg in enumerate(expr.args):
                here = reached[expr]
                if lazy and position:
                    if expr.args[0] not in values:
                        continue
                    here = here & (values[expr.args[0]] == (position == 1 and expr.op != "or"))
                reached[arg] = here | reached.get(arg, False)
    for load, d in suspects:
        index, extent = values.get(load.args[d]), values.get(load.value.shape[d])
        if load in reached and index is not None and extent is not None:
            outside = reached[load] & ((index < 0) | (index >= extent))
            if outside.any():
                return _describe(load, d, values, int(outside.argmax()))
    return None


def _describe(load: Expr, d: int, values: dict[Expr, Any], point: int) -> str:
    def at(expr: Expr) -> int:
        return int(np.broadcast_to(values[expr], _POINTS)[point])

    symbols = sorted(symbols_of(load.args[d]) | symbols_of(load.value.shape[d]), key=lambda symbol: symbol.value)
    where = ", ".join(f"{symbol.value} = {at(symbol)}" for symbol in symbols)
    return (
        f"{format_expr(load)} is out of bounds of {format_type(load.value)}: "
        f"index {d} is {at(load.args[d])}{' at ' + where if where else ''}"
    )
