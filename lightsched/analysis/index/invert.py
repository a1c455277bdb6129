"""Which point of a consumer reads a given element: the inverse of an index map.

The address is a sum of digits of the consumer's axes. Sorted by weight they form a mixed-radix
number, and decoding an element's address gives them back. Maps of any other shape get None.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.analysis.index.addresses import at, flatten
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.ir.expr import ONE, ZERO, Expr, all_of, at_most, axis, binary, const, less, symbols_of
from lightsched.ir.traverse import postorder


@attrs.frozen
class Inverse:
    """The points that read one element."""

    point: dict[Expr, Expr]  # each of the consumer's axes, in terms of the element and `free`
    guard: Expr  # false for elements that no point reads
    free: tuple[Expr, ...]  # new axes, outermost first, for the digits that the address ignores


def split_digits(axes: Sequence[Expr], indices: Sequence[Expr]) -> tuple[dict[Expr, Expr], list[Expr]]:
    """Split axes wherever `indices` divide them evenly: each axis in terms of the digits, and the digits."""
    values = {original: original for original in axes}
    digits = list(axes)
    while (found := _find_division(indices, digits)) is not None:
        whole, base = found
        high, low = axis(f"{whole.value}h", _quotient(whole.extent, base)), axis(f"{whole.value}l", base)
        position = digits.index(whole)
        digits[position : position + 1] = [high, low]
        step = {whole: high * base + low}
        values = {original: at(value, step) for original, value in values.items()}
        indices = [at(index, step) for index in indices]
    return values, digits


def _quotient(extent: Expr, base: int) -> Expr:
    return linear(extent).exact_div(base).to_expr()


def _find_division(indices: Sequence[Expr], digits: Sequence[Expr]) -> tuple[Expr, int] | None:
    for expr in postorder(indices):
        if expr.op in ("floordiv", "floormod") and expr.dtype == "index" and expr.args[1].op == "const":
            for atom, coefficient in linear(expr.args[0]).ordered():
                base, rest = divmod(expr.args[1].value, abs(coefficient))
                splits = atom in digits and not rest and base > 1 and atom.extent is not const(base)
                if splits and atom.extent is not ZERO and linear(atom.extent).alignment % base == 0:
                    return atom, base
    return None


def invert(
    axes: Sequence[Expr], indices: Sequence[Expr], shape: Sequence[Expr], element: Sequence[Expr]
) -> Inverse | None:
    """Solve `indices(axes) == element`. Both must lie within `shape`."""
    if any(index.has_load for index in indices):
        return None
    values, digits = split_digits(axes, indices)
    indices = [at(index, values) for index in indices]
    unrolled = _unrolling(indices, digits)
    values = {original: at(value, unrolled) for original, value in values.items()}
    indices = [at(index, unrolled) for index in indices]
    solved: dict[Expr, Expr] = {}
    guards = []
    for first, last in _coupled_dimensions(indices, digits):
        part = slice(first, last + 1)
        guard = _decode(flatten(indices[part], shape[part]), flatten(element[part], shape[part]), digits, solved)
        if guard is None:
            return None
        guards.append(guard)
    free = {digit: axis(f"free{i}", digit.extent) for i, digit in enumerate(digits) if digit not in solved}
    solved |= {digit: ZERO if digit.extent is ONE else renamed for digit, renamed in free.items()}
    point = {original: at(value, solved) for original, value in values.items()}
    return Inverse(point, NO_FACTS.remainder(all_of(guards)), tuple(f for f in free.values() if f.extent is not ONE))


def _unrolling(indices: Sequence[Expr], digits: Sequence[Expr]) -> dict[Expr, Expr]:
    """For each digit that the indices roll, as `(i + 3) % n` does, the roll back. It only renumbers the points."""
    found = {}
    for expr in postorder(indices):
        if expr.op == "floormod" and expr.dtype == "index" and expr.args[1].op == "const":
            shift, extent = linear(expr.args[0]).constant, expr.args[1]
            if (digit := simplify(expr.args[0] - shift)) in digits and digit.extent is extent:
                found[digit] = (digit - shift) % extent
    return found


def _coupled_dimensions(indices: Sequence[Expr], digits: Sequence[Expr]) -> list[tuple[int, int]]:
    """Runs of dimensions that share digits, and so have to be decoded as one number."""
    runs: list[tuple[int, int]] = []
    for last, index in enumerate(indices):
        used = symbols_of(index).intersection(digits)
        first = next((i for i in range(last) if not used.isdisjoint(symbols_of(indices[i]))), last)
        while runs and runs[-1][1] >= first:
            first = min(first, runs.pop()[0])
        runs.append((first, last))
    return runs


def _decode(address: Expr, wanted: Expr, digits: Sequence[Expr], solved: dict[Expr, Expr]) -> Expr | None:
    """Add to `solved` the digits that make `address` equal `wanted`; return when there are such."""
    terms = []  # (digit, weight, whether it counts down)
    rest = address
    for digit in digits:
        if digit in symbols_of(address) and digit.extent is not ONE:
            base = at(rest, {digit: ZERO})
            weight = simplify(at(rest, {digit: ONE}) - base)
            if simplify(base + weight * digit) is not rest or not symbols_of(weight).isdisjoint(digits):
                return None
            falls = weight.op == "const" and weight.value < 0
            terms.append((digit, const(-weight.value) if falls else weight, falls))
            rest = simplify(base + weight * (digit.extent - 1)) if falls else base
    terms.sort(key=lambda term: linear(term[1]).bounds[1])
    span = ZERO  # the most that the lighter digits add up to
    for digit, weight, _ in terms:
        if not NO_FACTS.proves(less(span, weight)) and simplify(span + 1) is not weight:
            return None
        span = simplify(span + weight * (digit.extent - 1))
    number = simplify(wanted - rest)
    checks = [at_most(0, number)]
    for digit, weight, falls in reversed(terms):
        value, number = simplify(number // weight), simplify(number % weight)
        checks.append(less(value, digit.extent))
        solved[digit] = simplify(digit.extent - 1 - value) if falls else value
    return all_of([*checks, binary("eq", number, ZERO)])
