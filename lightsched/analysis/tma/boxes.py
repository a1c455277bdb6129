"""Accesses that a tensor map can describe, so that TMA moves them a box at a time. The proofs err towards None.

A map has two dimensions for the sides of a box, whose bounds supply the zeros past the edges. All else that
moves the address (a batch, a tap, an index read from data) is one coordinate in a third dimension, the plane.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import attrs

from lightsched.analysis.index.addresses import at, unflatten, volume
from lightsched.analysis.index.invert import split_digits
from lightsched.analysis.index.linear import Linear, factors, monomial
from lightsched.analysis.index.simplify import conjuncts, linear, margin, simplify
from lightsched.analysis.index.vectors import VECTOR_BYTES, varies
from lightsched.ir import dtypes
from lightsched.ir.expr import ONE, TRUE, ZERO, Buffer, Expr, all_of, binary, ceil_div, const, select, symbols_of

_LARGEST_SIZE = 2**31 - 1  # coordinates are signed 32-bit numbers


@attrs.frozen
class Side:
    """A box of axes, read in row-major order. Its last axes are one run of evenly spaced elements."""

    leading: tuple[Expr, ...]
    run: tuple[Expr, ...]
    stride: Expr  # elements
    size: Expr  # the run's length, or less if a guard cuts it short

    def allows(self, extent: int) -> bool:
        """Whether boxes of this extent, laid end to end, never straddle two runs."""
        return not self.leading or linear(volume(self.run)).alignment % extent == 0

    def split(self, position: Expr) -> tuple[Expr, dict[Expr, Expr]]:
        """A position's coordinate within its run, and the values of the leading axes."""
        if not self.leading:
            return simplify(position), {}
        length = volume(self.run)
        return simplify(position % length), unflatten(simplify(position // length), self.leading)


@attrs.frozen
class Boxes:
    """`buffer[start + plane * plane_stride + line * lines.stride + i]`, for i along `within`, where `valid`."""

    buffer: Buffer
    start: int
    within: Side  # contiguous
    lines: Side
    plane: Expr
    plane_stride: Expr
    valid: Expr  # the same throughout a box

    @property
    def has_planes(self) -> bool:
        return self.plane is not ZERO or self.valid is not TRUE

    @property
    def sizes(self) -> tuple[Expr, ...]:
        """Innermost first. There are as many planes as the buffer holds whole, and a valid one is whole."""
        if not self.has_planes:
            return self.within.size, self.lines.size
        span = (self.lines.size - 1) * self.lines.stride + self.within.size
        planes = (self.buffer.size - self.start - span) // binary("max", self.plane_stride, ONE) + 1
        return self.within.size, self.lines.size, simplify(binary("max", planes, ZERO))

    @property
    def strides(self) -> tuple[Expr, ...]:
        return (self.lines.stride, self.plane_stride) if self.has_planes else (self.lines.stride,)

    def coordinates(self, within: Expr, line: Expr, point: dict[Expr, Expr]) -> list[Expr]:
        """The coordinates of the box at these positions along its sides. A box that is not valid is in plane -1."""
        (x, first), (y, second) = self.within.split(within), self.lines.split(line)
        plane = at(select(self.valid, self.plane, const(-1)), point | first | second)
        return [x, y, plane] if self.has_planes else [x, y]


def find_boxes(
    buffer: Buffer, offset: Expr, guard: Expr, within: Sequence[Expr], lines: Sequence[Expr]
) -> Boxes | None:
    """Describe a guarded access that is contiguous along the axes `within`."""
    sides = []
    for axes in (within, lines):
        values, digits = split_digits(axes, [offset])
        offset, guard = at(offset, values), at(guard, values)
        found = _find_side(digits, offset, guard)
        if found is None:
            return None
        side, offset, guard = found
        sides.append(side)
    plane, plane_stride, start = _factor(linear(offset))
    alignment = VECTOR_BYTES // dtypes.size_of(buffer.dtype)
    if plane is ZERO:
        plane_stride = const(alignment)  # any would do
    boxes = Boxes(buffer, start, sides[0], sides[1], plane, plane_stride, guard)
    is_aligned = start % alignment == 0 and all(linear(stride).alignment % alignment == 0 for stride in boxes.strides)
    if boxes.within.stride is not ONE or not is_aligned or start < 0:
        return None
    # An empty buffer has no map, so a kernel that would still ask it for zeros cannot use one.
    if guard is not TRUE and any(size.op != "const" for size in boxes.sizes):
        return None
    return boxes if all(size.op != "const" or 0 < size.value <= _LARGEST_SIZE for size in boxes.sizes) else None


def _find_side(axes: Sequence[Expr], offset: Expr, guard: Expr) -> tuple[Side, Expr, Expr] | None:
    """The side with the longest run, and the offset and guard that are left once the run is taken out."""
    last = axes[-1]
    stride = stride_of(offset, last)
    checks = [check for check in conjuncts(guard) if varies(check, last)]
    if stride is None or len(checks) > 1:
        return None
    first = len(axes) - 1
    while first and not checks and not varies(guard, axes[first - 1]):
        if stride_of(offset, axes[first - 1]) is not simplify(stride * volume(axes[first:])):
            break
        first -= 1
    run = tuple(axes[first:])
    size = _limit(checks[0], last) if checks else volume(run)
    if size is None:
        return None
    others = all_of(check for check in conjuncts(guard) if check not in checks)
    return Side(tuple(axes[:first]), run, stride, size), at(offset, dict.fromkeys(run, ZERO)), others


def is_size(expr: Expr) -> bool:
    return not expr.has_load and all(symbol.op == "dim" for symbol in symbols_of(expr))


def stride_of(offset: Expr, axis: Expr) -> Expr | None:
    """The positive size by which `offset` moves at every step of `axis`."""
    stride = Linear({})
    for atom, coefficient in linear(offset).terms.items():
        if varies(atom, axis):
            others = [factor for factor in factors(atom) if factor is not axis]
            if len(others) + 1 != len(list(factors(atom))) or not all(map(is_size, others)):
                return None
            stride += Linear({monomial(others): coefficient}) if others else coefficient
    return stride.to_expr() if stride.bounds[0] >= 0 and stride.bounds[1] > 0 else None


def _limit(check: Expr, axis: Expr) -> Expr | None:
    """The n for which `check` is `axis < n`, if it is 0 only where the axis is empty."""
    form = margin(check)
    if form is None or form.terms.get(axis) != -1:
        return None
    limit = (form.without(axis) + 1).to_expr()
    if limit.op == "const" and axis.extent.op == "const":
        return const(min(limit.value, axis.extent.value))
    multiple = max(linear(axis.extent).alignment, 1)
    is_padding = is_size(limit) and simplify(ceil_div(limit, multiple) * multiple) is axis.extent
    return limit if is_padding else None


def _factor(form: Linear) -> tuple[Expr, Expr, int]:
    """Write `form` as `plane * stride + start`, with the largest stride that is a size."""
    if not form.terms:
        return ZERO, ZERO, form.constant
    scale = math.gcd(*form.terms.values())
    parts = {atom: Counter(factors(atom)) for atom in form.terms}
    first = next(iter(parts.values()))
    common = Counter(factor for factor in first.elements() if factor.op == "dim" and not form.constant)
    for counts in parts.values():
        common &= counts
    plane = Linear({}, form.constant // scale)
    for atom, coefficient in form.terms.items():
        others = list((parts[atom] - common).elements())
        plane += Linear({monomial(others): coefficient // scale}) if others else coefficient // scale
    stride = Linear({monomial(list(common.elements())): scale}) if common else Linear({}, scale)
    return plane.to_expr(), stride.to_expr(), form.constant % scale
