"""A window's bounds checks as one test of bits. A pixel's cursor holds a bit for each tap that falls outside."""

from __future__ import annotations

from collections import defaultdict
from functools import partial, reduce

from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.simplify import conjuncts, margin
from lightsched.analysis.index.vectors import varies
from lightsched.analysis.match.operands import Piece
from lightsched.ir.expr import ZERO, Expr, all_of, binary, cast, const

_MOST_BITS = 31


def with_tap_mask(piece: Piece) -> Expr:
    """The guard of a copy along K. All of a thread's copies are at one tap, so they share the bits to test."""
    guard = piece.value.args[1]
    limits: dict[Expr, list[tuple[Expr, int, Expr]]] = defaultdict(list)  # each check is `sign * tap + room >= 0`
    for check in conjuncts(guard):
        if not check.has_load and varies(check, piece.k_tile) and (form := margin(check)) is not None:
            moving, _ = form.split(lambda atom, _: varies(atom, piece.k_tile))
            sign = 1 if moving.ordered()[0][1] > 0 else -1
            tap = (moving * sign).to_expr()
            room = (form - moving).to_expr()
            if varies(room, piece.outer) and not varies(tap, piece.outer) and not varies(check, piece.lane):
                limits[tap].append((check, sign, room))
    outside, wanted, replaced, used = [], [], set(), 0
    for tap, checks in limits.items():
        least, most = bounds(tap)
        count = most - least + 1
        if used + count <= _MOST_BITS:
            wanted.append(_bit(tap - least + used))
            for check, sign, room in checks:
                # The taps that fail are those before the edge, or those from it on.
                edge = ZERO - room if sign > 0 else room + 1
                edge = _bit(binary("min", binary("max", edge - least, ZERO), count) + used)
                outside.append(edge - (1 << used) if sign > 0 else (1 << used + count) - edge)
                replaced.add(check)
            used += count
    if len(wanted) < 2:  # both ends of one range are a single compare already
        return guard
    is_inside = binary("eq", binary("and", *(reduce(partial(binary, "or"), bits) for bits in (outside, wanted))), 0)
    return all_of([*(check for check in conjuncts(guard) if check not in replaced), is_inside])


def _bit(place: Expr) -> Expr:
    return binary("shl", const(1, "uint32"), cast(place, "uint32"))
