"""Roughly how many instructions a value takes."""

from __future__ import annotations

from collections.abc import Iterable

from lightsched.analysis.index.vectors import varies_with_any
from lightsched.ir.dtypes import INDEX
from lightsched.ir.expr import MATH, SYMBOLS, Expr
from lightsched.ir.traverse import postorder

_ROUNDINGS = ("floor", "ceil", "trunc", "rint", "copysign")
_INTEGER_DIVISIONS = ("floordiv", "floormod", "truncdiv", "truncmod")
_SHORT_FUNCTIONS = {"rsqrt": 4, "exp2": 4, "exp": 8, "sqrt": 8, "div": 8, "tanh": 14, "sigmoid": 14}
_LONG_FUNCTION = 25


def is_long(expr: Expr) -> bool:
    """Whether the operation itself is a routine, and not an instruction or two."""
    if expr.op in _INTEGER_DIVISIONS:
        return expr.args[1].op != "const" and expr.dtype != INDEX
    return expr.op == "div" or (expr.op in MATH and expr.op not in _ROUNDINGS)


def instructions(value: Expr, along: Iterable[Expr]) -> float:
    """For each step of a loop over the axes `along`. Whatever does not vary with them is worked out before it."""
    along = tuple(along)
    parts = postorder([value], lambda part: varies_with_any(part, along))
    return sum(_own(part) for part in parts if part.op not in SYMBOLS and varies_with_any(part, along))


def _own(expr: Expr) -> float:
    if is_long(expr):
        return _SHORT_FUNCTIONS.get(expr.op, _LONG_FUNCTION)
    if expr.op in ("load", "fetch"):
        return 4 if any(index.has_load for index in expr.args) else 1
    if expr.dtype == INDEX and expr.op in ("add", "sub", "mul"):
        return 0  # unrolling makes it an address's immediate
    return 2 if expr.args[-1].dtype in ("int64", "uint64", "float64") else 1
