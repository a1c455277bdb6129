"""The IR's scalar operations on NumPy arrays, for the reference interpreter and for tables of small functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lightsched.ir import dtypes
from lightsched.ir.expr import MATH, Expr
from lightsched.ir.traverse import postorder

Array = np.ndarray[Any, Any]


def working_type(dtype: str) -> np.dtype[Any]:
    return dtypes.to_numpy(dtypes.compute_type(dtype))


def _unsigned(a: Array) -> Array:
    return a.astype(f"u{a.itemsize}")


def _truncdiv(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b


def _shift_left(a: Array, count: Array) -> Array:
    inside = (count >= 0) & (count < 8 * a.itemsize)
    return np.where(inside, a << np.where(inside, count, 0), 0)


def _shift_right(a: Array, count: Array) -> Array:
    inside = (count >= 0) & (count < 8 * a.itemsize)
    return np.where(inside, a >> np.where(inside, count, 0), np.where(a < 0, -1, 0).astype(a.dtype))


def _leading_zeros(a: Array) -> Array:
    smeared = _unsigned(a)
    for step in (1, 2, 4, 8, 16, 32):
        smeared = smeared | (smeared >> step)
    return 8 * a.itemsize - np.bitwise_count(smeared)


def _in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*(arg.astype(np.float64) for arg in args))


_SPECIAL_MATH: dict[str, Callable[..., Any]] = {
    "exp10": lambda a: np.power(10.0, a),
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "erf": np.frompyfunc(math.erf, 1, 1),
}

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _in_float64(_SPECIAL_MATH.get(name) or getattr(np, name)) for name in MATH},
    "nextafter": np.nextafter,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "floormod": np.remainder,
    "truncdiv": _truncdiv,
    "truncmod": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": _shift_left,
    "shr": _shift_right,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "neg": np.negative,
    "abs": np.abs,
    "not": np.invert,
    "popcount": lambda a: np.bitwise_count(_unsigned(a)),
    "clz": _leading_zeros,
    # Nothing traps and no load leaves its buffer, so reading both branches is harmless.
    "if": np.where,
    "select": np.where,
}


def _float_to_integer(a: Array, dtype: str) -> Array:
    wide = dtype if dtypes.size_of(dtype) >= 4 else "int32"
    low, high = dtypes.integer_range(wide)
    exact = np.trunc(a.astype(np.float64))
    inside = (exact >= low) & (exact < float(high + 1))
    result = np.where(inside, exact, 0).astype(wide)
    result = np.where(exact < low, np.array(low, wide), result)
    return np.where(exact >= float(high + 1), np.array(high, wide), result)


def _cast(a: Array, dtype: str) -> Array:
    if a.dtype.kind == "f" and dtype not in (*dtypes.FLOATS, dtypes.BOOL):
        a = _float_to_integer(a, dtype)
    return dtypes.converted(a, dtype)


class Evaluator:
    """Evaluates some expressions on arrays that broadcast against each other."""

    def __init__(self, roots: Sequence[Expr], load: Callable[[Expr, list[Array]], Array]) -> None:
        self._roots = roots
        self._load = load
        self._order = postorder(roots)
        self._last_use = {arg: expr for expr in self._order if expr.op != "axis" for arg in expr.args}
        for root in roots:
            self._last_use.pop(root, None)

    def __call__(self, symbols: Mapping[Expr, Array]) -> list[Array]:
        values: dict[Expr, Array] = {}
        for expr in self._order:
            if expr in symbols:
                values[expr] = symbols[expr]
                continue
            values[expr] = np.asarray(self._apply(expr, [values[arg] for arg in expr.args]), working_type(expr.dtype))
            for arg in expr.args:
                if self._last_use.get(arg) is expr:
                    values.pop(arg, None)
        return [values[root] for root in self._roots]

    def _apply(self, expr: Expr, args: list[Array]) -> Any:
        if expr.op == "const":
            return expr.value
        if expr.op == "load":
            return self._load(expr, args)
        if expr.op == "cast":
            return _cast(args[0], expr.dtype)
        if expr.op == "reinterpret":
            return args[0].astype(dtypes.to_numpy(expr.args[0].dtype)).view(dtypes.to_numpy(expr.dtype))
        return OPERATIONS[expr.op](*args)
