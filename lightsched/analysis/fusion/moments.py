"""A mean and the squared deviations from it in one pass, for rows that would have to be read again for a second.

Each part of a row carries its count, its own mean and its squared deviations from that, and parts merge by Chan's
formula. So nothing large is subtracted, as it would be from a plain sum of squares.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.analysis.fusion.rows import Pass, Rows
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.vectors import varies_with_any
from lightsched.analysis.match.monoid import Monoid
from lightsched.ir.dtypes import FLOATS, FP8, INDEX
from lightsched.ir.expr import Expr, binary, const, select, slot


def with_moments_in_one_pass(rows: Rows, columns: Sequence[Expr]) -> Rows:
    """Joins a second pass that sums `(x - m) ** 2` to a first that sums `x`, if `m` is a share of that sum."""
    if len(rows.passes) < 2:
        return rows
    first, second, *later = rows.passes
    square = second.terms[0]
    if len(second.terms) != 1 or not _sums(second, 0) or square.dtype not in ("float32", "float64"):
        return rows
    if square.op != "mul" or square.args[0] is not square.args[1] or square.args[0].op != "sub":
        return rows
    value, centre = sorted(square.args[0].args, key=lambda side: not varies_with_any(side, columns))
    if varies_with_any(centre, columns) or value not in first.terms or not _sums(first, first.terms.index(value)):
        return rows
    if not _is_share_of(centre, first.totals[first.terms.index(value)]):
        return rows
    count, mean, squares = totals = tuple(slot(f"moment{order}", value.dtype) for order in range(3))
    terms = const(1, value.dtype), value, const(0, value.dtype)
    both = Pass(first.stage, first.monoid.beside(_moments(value.dtype)), first.terms + terms, first.totals + totals)
    offset = mean - centre
    return attrs.evolve(rows, passes=(both, *later)).at({second.totals[0]: squares + count * (offset * offset)})


def _sums(each: Pass, part: int) -> bool:
    monoid = each.monoid
    return monoid.results[part] is monoid.running[part] + monoid.incoming[part]


def _is_share_of(centre: Expr, total: Expr) -> bool:
    """An infinity makes the moments NaN. That is the true result only if the centre becomes the same infinity."""
    while centre.op == "cast" and centre.dtype in FLOATS and centre.dtype not in FP8:
        centre = centre.args[0]
    if centre.op not in ("div", "mul"):
        return False
    orders = [centre.args, centre.args[::-1]] if centre.op == "mul" else [centre.args]
    return any(whole in (total, const(0, total.dtype) + total) and _is_positive(by) for whole, by in orders)


def _is_positive(factor: Expr) -> bool:
    """At least where the row has elements, as its length is."""
    if factor.op == "const":
        return bool(factor.value > 0)
    return factor.op == "cast" and factor.args[0].dtype == INDEX and bounds(factor.args[0])[0] >= 0


def _moments(dtype: str) -> Monoid:
    running, incoming = (tuple(slot(f"{side} moment{i}", dtype) for i in range(3)) for side in ("running", "incoming"))
    (count, mean, squares), (new_count, new_mean, new_squares), zero = running, incoming, const(0, dtype)
    total, gap = count + new_count, new_mean - mean
    step = gap * binary("div", new_count, select(binary("eq", total, zero), const(1, dtype), total))
    results = total, mean + step, squares + new_squares + gap * count * step
    return Monoid(running, incoming, results, (zero,) * 3, is_simple=False)
