"""Indices as a constant plus coefficients times atoms, and the intervals of integer expressions.

An atom is any index that is not a sum: an axis, a dim, a quotient, a remainder, a product of
atoms, a minimum, or a value cast from data. Intervals err on the wide side.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import attrs

from lightsched.ir import dtypes
from lightsched.ir.dtypes import INDEX
from lightsched.ir.expr import MAX_DIM, Expr, const, node
from lightsched.ir.traverse import postorder

Interval = tuple[int, int]


@attrs.define
class Linear:
    """`constant + sum(coefficient * atom)`. No coefficient is 0. Never changed once made."""

    terms: dict[Expr, int]
    constant: int = 0

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.constant + other)
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            total = terms.get(atom, 0) + coefficient
            if total:
                terms[atom] = total
            else:
                del terms[atom]
        return Linear(terms, self.constant + other.constant)

    def __sub__(self, other: Linear | int) -> Linear:
        return self + other * -1

    def __mul__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear({atom: c * other for atom, c in self.terms.items()} if other else {}, self.constant * other)
        result = self * other.constant + Linear(other.terms) * self.constant
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                result += Linear({monomial([*factors(left), *factors(right)]): a * b})
        return result

    def exact_div(self, divisor: int) -> Linear:
        """Divide coefficients that are all multiples of `divisor`; the constant rounds down."""
        return Linear({atom: c // divisor for atom, c in self.terms.items()}, self.constant // divisor)

    def split(self, belongs: Callable[[Expr, int], bool]) -> tuple[Linear, Linear]:
        """The terms for which `belongs(atom, coefficient)` holds, and the others with the constant."""
        chosen = {atom: c for atom, c in self.terms.items() if belongs(atom, c)}
        rest = {atom: c for atom, c in self.terms.items() if atom not in chosen}
        return Linear(chosen), Linear(rest, self.constant)

    def without(self, atom: Expr) -> Linear:
        return Linear({other: c for other, c in self.terms.items() if other is not atom}, self.constant)

    def ordered(self) -> list[tuple[Expr, int]]:
        """The terms, largest coefficient first, in an order that is the same in every process."""
        return sorted(self.terms.items(), key=lambda term: (-abs(term[1]), term[0].digest))

    @property
    def alignment(self) -> int:
        """The largest number known to divide every value; 0 if the value is always 0."""
        return math.gcd(self.constant, *self.terms.values())

    @property
    def bounds(self) -> Interval:
        low = high = self.constant
        for atom, coefficient in self.terms.items():
            least, greatest = bounds(atom)
            low += coefficient * (least if coefficient > 0 else greatest)
            high += coefficient * (greatest if coefficient > 0 else least)
        return low, high

    def to_expr(self) -> Expr:
        """The canonical expression: equal forms give one node."""
        result: Expr | None = None
        ordered = self.ordered()
        positive = [(atom, c) for atom, c in ordered if c > 0]
        for atom, coefficient in positive:
            result = atom * coefficient if result is None else result + atom * coefficient
        if result is None:
            result = const(self.constant)
        for atom, coefficient in ordered:
            if coefficient < 0:
                result = result - atom * -coefficient
        if positive:
            result = result + self.constant if self.constant >= 0 else result - -self.constant
        return result


def factors(atom: Expr) -> Iterator[Expr]:
    """The atoms whose product is `atom`."""
    while atom.op == "mul":
        yield atom.args[1]
        atom = atom.args[0]
    yield atom


def monomial(atoms: list[Expr]) -> Expr:
    """The canonical product of one or more atoms."""
    result, *others = sorted(atoms, key=lambda atom: (atom.op == "dim", atom.digest))
    for atom in others:
        result = node("mul", INDEX, (result, atom))
    return result


def bounds(expr: Expr) -> Interval:
    """The least and greatest values that an index, integer or bool expression may take."""
    known = expr.memo.get("bounds")
    if known is None:
        for part in postorder([expr], lambda part: "bounds" not in part.memo and _follows_arguments(part)):
            if "bounds" not in part.memo and part.dtype not in dtypes.FLOATS:
                part.memo["bounds"] = _within_type(_interval(part), part.dtype)
        known = expr.memo["bounds"]
    return known


def may_wrap(expr: Expr) -> bool:
    """Whether the exact result of an integer operation may lie outside its type."""
    interval = _interval(expr)
    return interval is None or not holds(expr.dtype, interval)


def holds(dtype: str, span: Interval) -> bool:
    """Whether a type holds every integer in `span`."""
    if dtype in dtypes.FLOATS:
        return dtype not in dtypes.FP8 and max(-span[0], span[1]) <= dtypes.EXACT_INTEGERS.get(dtype, 2**24)
    low, high = dtypes.integer_range("int64" if dtype == INDEX else dtype)
    return low <= span[0] and span[1] <= high


def _follows_arguments(expr: Expr) -> bool:
    return expr.dtype not in (*dtypes.FLOATS, dtypes.BOOL) and expr.op not in ("load", "fetch")


def _within_type(interval: Interval | None, dtype: str) -> Interval:
    if dtype == INDEX:
        return interval or dtypes.integer_range("int64")
    return interval if interval and holds(dtype, interval) else dtypes.integer_range(dtype)


def _interval(expr: Expr) -> Interval | None:
    op = expr.op
    if op == "const":
        return int(expr.value), int(expr.value)
    if op == "dim":
        return 0, MAX_DIM
    if op == "size":
        return bounds(expr.value)
    if op == "axis":
        return 0, max(bounds(expr.extent)[1] - 1, 0)
    if not _follows_arguments(expr):
        return None
    if op == "cast":
        return None if expr.args[0].dtype in dtypes.FLOATS else bounds(expr.args[0])
    if op in ("if", "select"):
        (a, b), (c, d) = bounds(expr.args[1]), bounds(expr.args[2])
        return min(a, c), max(b, d)
    return _binary_interval(op, *map(bounds, expr.args)) if len(expr.args) == 2 else None


def _binary_interval(op: str, left: Interval, right: Interval) -> Interval | None:
    (a, b), (c, d) = left, right
    if op == "add":
        return a + c, b + d
    if op == "sub":
        return a - d, b - c
    if op == "mul":
        corners = a * c, a * d, b * c, b * d
        return min(corners), max(corners)
    if op == "min":
        return min(a, c), min(b, d)
    if op == "max":
        return max(a, c), max(b, d)
    if op == "floordiv" and c > 0:
        return min(a // c, a // d), max(b // c, b // d)
    if op in ("floordiv", "truncdiv"):
        return (0, b) if a >= 0 and c >= 0 else (-max(-a, b), max(-a, b))
    if op in ("floormod", "truncmod"):
        largest = max(d - 1, -c - 1, 0)
        if c >= 0 and (op == "floormod" or a >= 0):
            return 0, min(largest, b) if a >= 0 else largest
        return -largest, largest
    if op == "and" and (a >= 0 or c >= 0):
        return 0, min(high for low, high in (left, right) if low >= 0)
    if op == "shr" and a >= 0:
        return 0, b >> min(max(c, 0), 64)
    return None
