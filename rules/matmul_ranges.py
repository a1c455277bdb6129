"""Kernels for ranges of a symbolic size, chosen at launch, so that one token does not run a 128-row tile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from lightsched.analysis.addresses import volume
from lightsched.analysis.contraction import Contraction
from lightsched.analysis.simplify import simplify
from lightsched.ir import dtypes
from lightsched.ir.expr import ONE, Expr, all_of, at_most, binary, const, less, symbols_of
from lightsched.schedule.plan import Launch
from lightsched.schedule.sizes import estimate

# A symbolic side gets a kernel for each of these ranges: (its upper end, the size that it is planned for).
_SIZE_RANGES = ((16, 16), (128, 128), (None, 2048))


def size_ranges(product: Contraction) -> Iterator[tuple[Expr, dict[str, int], bool]]:
    """For each kernel to plan: when it runs, the dims to plan it for, and whether its result stays small."""
    batch, rows, columns = map(volume, (product.batch, product.rows, product.columns))
    side = rows if rows.op != "const" else columns
    names = sorted(symbol.value for symbol in symbols_of(side))
    if not names:
        yield const(True, dtypes.BOOL), {}, batch.op == "const"
        return
    is_bounded = batch.op == "const" and "const" in (rows.op, columns.op)
    ones = dict.fromkeys(names, 1)
    smallest = estimate(side, ones)
    above = const(True, dtypes.BOOL)
    if len(names) == 1 and side.op == "dim" or (smallest == 1 and side.op == "mul"):  # noqa: RUF021
        yield binary("eq", side, ONE), ones, is_bounded
        above = binary("ne", side, ONE)
    for limit, typical in _SIZE_RANGES:
        if limit is None or smallest <= limit:
            size = max(round((typical / max(smallest, 1)) ** (1 / len(names))), 1)
            when = above if limit is None else all_of([above, at_most(side, limit)])
            yield simplify(when), dict.fromkeys(names, size), is_bounded and limit is not None
            above = less(limit or 0, side)


def add_range(launches: list[Launch], planned: Sequence[Launch], when: Expr) -> list[Launch]:
    """Add a range's launches. Those that the range before it already has only widen their condition."""
    tail = launches[len(launches) - len(planned) :]
    if [launch.code for launch in tail] == [launch.code for launch in planned] and when.op != "const":
        widened = [attrs.evolve(new, when=binary("or", old.when, when)) for old, new in zip(tail, planned, strict=True)]
        return launches[: len(launches) - len(planned)] + widened
    return launches + [attrs.evolve(launch, when=all_of([launch.when, when])) for launch in planned]
