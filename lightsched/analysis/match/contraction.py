"""Sums of `f(A) * g(B)`, with their axes sorted by which operand uses them.

Convolutions of any rank, layout, stride and dilation are contractions like any other: a window's
position is a row and its taps are K.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import combinations

import attrs

from lightsched.analysis.index.addresses import at, long_axes
from lightsched.analysis.index.invert import split_digits
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.simplify import simplify
from lightsched.ir import dtypes
from lightsched.ir.dtypes import FLOATS, INTEGERS
from lightsched.ir.expr import TRUE, Expr, binary, cast, const, is_rounded, node, symbols_of
from lightsched.ir.function import Stage

_MOST_FACTORS = 6


@attrs.frozen
class Contraction:
    """`stage[point] = initial + sum over k of a * b`. No axis here has extent 1."""

    stage: Stage
    a: Expr  # over batch, rows and k
    b: Expr  # over batch, columns and k
    batch: tuple[Expr, ...]
    rows: tuple[Expr, ...]
    columns: tuple[Expr, ...]
    k: tuple[Expr, ...]
    point: dict[Expr, Expr]  # the stage's axes; a grouped convolution's channel is split in two

    def transposed(self) -> Contraction:
        return attrs.evolve(self, a=self.b, b=self.a, rows=self.columns, columns=self.rows)


def is_contraction(stage: Stage, term: Expr) -> bool:
    return isinstance(match_contraction(stage, term), Contraction)


def match_contraction(stage: Stage, term: Expr) -> Contraction | str:
    """Match a reduction, given its inlined value, or say why it is no contraction.

    At least one of rows and columns is not empty.
    """
    reduction = stage.reduction
    assert reduction is not None
    if reduction.combiner.simple_ops != ("add",) or term.dtype == dtypes.BOOL:
        return f"'{stage.name}' is not a single sum"
    if reduction.where is not TRUE:
        return f"the range of '{stage.name}' differs from output to output"
    k = long_axes(reduction.axes)
    sortings = (_sort_axes(stage, a, b, k) for a, b in _factorisations(term))
    candidates = [found for found in sortings if found and (found.rows or found.columns)]
    if not candidates and term.op in ("if", "select") and term.args[1].op == "mul":
        return f"'{stage.name}' has a condition around its product, not around one operand"
    if not candidates:
        return f"'{stage.name}' does not sum a product of two operands that differ in their axes"
    return max(candidates, key=lambda found: min(_nominal(found.rows), _nominal(found.columns)))


def _nominal(axes: Sequence[Expr]) -> int:
    return math.prod(bounds(axis.extent)[1] for axis in axes)


def _factorisations(term: Expr) -> list[tuple[Expr, Expr]]:
    """The ways to write `term` as a product of two, the one that the user wrote first."""
    written = factors_of(term, most=2)
    found = [(written[0], written[1])] if len(written) == 2 else []
    parts = factors_of(term, _MOST_FACTORS)
    for count in range(1, len(parts) // 2 + 1 if len(parts) > 2 else 0):
        for chosen in combinations(range(len(parts)), count):
            sides = [[part for i, part in enumerate(parts) if (i in chosen) == side] for side in (True, False)]
            found.append((reduce(Expr.__mul__, sides[0]), reduce(Expr.__mul__, sides[1])))
    return found


def factors_of(term: Expr, most: int, whole: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """At most so many values whose product is `term`. Those that are `whole` are not taken apart."""
    parts = [term]
    position = 0
    while position < len(parts) < most:
        part = parts[position]
        if whole is not None and whole(part):
            position += 1
        elif part.op == "mul":
            parts[position : position + 1] = part.args
        elif part.op == "neg" and part.args[0].op == "mul":
            left, right = part.args[0].args
            parts[position : position + 1] = [const(-1, part.dtype) * left, right]
        elif part.op == "div" and part.dtype in FLOATS and part.args[0].op == "mul":
            parts[position : position + 1] = [part.args[0], binary("div", const(1, part.dtype), part.args[1])]
        elif part.op == "cast" and part.args[0].op == "mul" and _keeps_value(part):
            parts[position : position + 1] = [cast(factor, part.dtype) for factor in part.args[0].args]
        else:
            position += 1
    return parts


def split_scale(operand: Expr, k: Sequence[Expr]) -> tuple[Expr, list[Expr]]:
    """The operand without the factors that are the same all along the sum, and those factors."""
    parts = factors_of(operand, _MOST_FACTORS)
    varying = [part for part in parts if not symbols_of(part).isdisjoint(k)]
    return reduce(Expr.__mul__, varying), [part for part in parts if part not in varying]


def _keeps_value(conversion: Expr) -> bool:
    """A product of narrow floats is computed in float32, so casting it to float32 changes nothing."""
    return conversion.dtype == "float32" and conversion.args[0].dtype in dtypes.NARROW_FLOATS


def _widens_fp8(conversion: Expr) -> bool:
    source = conversion.args[0]
    return conversion.dtype in dtypes.HALVES and source.dtype in dtypes.FP8 and is_rounded(source)


def _sort_axes(stage: Stage, a: Expr, b: Expr, k: tuple[Expr, ...]) -> Contraction | None:
    if symbols_of(a).isdisjoint(k) or symbols_of(b).isdisjoint(k):
        return None
    spatial = long_axes(stage.axes)
    shared = [axis for axis in spatial if axis in symbols_of(a) and axis in symbols_of(b)]
    point = {axis: axis for axis in spatial}
    digits: list[Expr] = []
    for axis in spatial:
        parts = [axis]
        if axis in shared:
            values, split = split_digits([axis], [a, b])
            left, right = at(a, values), at(b, values)
            if any(digit not in symbols_of(left) & symbols_of(right) for digit in split):
                a, b, parts = left, right, split
                point |= values
        digits += parts
    in_a, in_b = symbols_of(a), symbols_of(b)
    rows = tuple(digit for digit in digits if digit in in_a and digit not in in_b)
    columns = tuple(digit for digit in digits if digit in in_b and digit not in in_a)
    batch = tuple(digit for digit in digits if digit not in rows + columns)
    return Contraction(stage, a, b, batch, rows, columns, k, point)


def narrow(operand: Expr, dtype: str) -> Expr | None:
    """The operand as a value of `dtype`, if that loses nothing."""
    if operand.dtype not in FLOATS:
        low, high = bounds(operand)
        limit = dtypes.EXACT_INTEGERS.get(dtype, 0)
        least, greatest = dtypes.integer_range(dtype) if dtype in INTEGERS else (-limit, limit)
        if not least <= low <= high <= greatest:
            return None
        if operand.op not in ("if", "select"):
            return simplify(cast(operand, dtype))
    elif dtype not in FLOATS:
        return None
    if operand.dtype == dtype and is_rounded(operand):
        return operand
    if operand.op == "const":
        narrowed = const(operand.value, dtype)
        return narrowed if narrowed.value == operand.value else None
    if operand.dtype in dtypes.FP8 and dtype in dtypes.HALVES and is_rounded(operand):
        return cast(operand, dtype)
    if operand.op == "cast" and (operand.dtype not in dtypes.NARROW_FLOATS or _widens_fp8(operand)):
        return narrow(operand.args[0], dtype)
    if operand.op in ("if", "select", "min", "max", "neg", "abs"):
        fixed = operand.args[:1] if operand.op in ("if", "select") else ()
        parts = [narrow(arg, dtype) for arg in operand.args[len(fixed) :]]
        if all(part is not None for part in parts):
            return node(operand.op, dtype, (*fixed, *filter(None, parts)))
    return None
