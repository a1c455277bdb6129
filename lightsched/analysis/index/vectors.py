"""Proofs that the lanes of an access are one aligned vector. They err towards narrow accesses.

The expressions here have had `width * q + lane` substituted for an index, `lane` being an axis.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import attrs

from lightsched.analysis.index.simplify import linear
from lightsched.ir import dtypes
from lightsched.ir.expr import Buffer, Expr, JoinedBuffer, axis, symbols_of
from lightsched.ir.traverse import loads_in

VECTOR_BYTES = 16  # the widest access, and the alignment of every buffer
SECTOR_BYTES = 32  # the least that moves between the caches


def lane_axis(width: int) -> Expr:
    return axis("lane", width)


def widths_dividing(extent: Expr, widest: int) -> Iterator[int]:
    """The powers of two from `widest` down to 1 that are known to divide `extent`."""
    alignment = linear(extent).alignment
    return (width for width in (32, 16, 8, 4, 2, 1) if width <= widest and alignment % width == 0)


def varies(expr: Expr, symbol: Expr) -> bool:
    return expr is symbol or symbol in expr.symbols


def varies_with_any(expr: Expr, symbols: Iterable[Expr]) -> bool:
    return not symbols_of(expr).isdisjoint(symbols)


@attrs.frozen
class VectorAccess:
    """The lanes touch `buffer[start + position]`, within `count` elements that can move as one."""

    start: Expr  # the same in all lanes, and aligned to the vector or to VECTOR_BYTES
    position: Expr  # a function of the lane alone
    count: int


def vector_access(buffer: Buffer, offset: Expr, guard: Expr, lane: Expr) -> VectorAccess | None:
    """The vector that holds every lane's element, if there is one with few elements to spare."""
    if varies(guard, lane) or not varies(offset, lane):
        return None
    position, start = linear(offset).split(lambda atom, _: varies(atom, lane))
    if any(symbols_of(atom) != {lane} or atom.has_load for atom in position.terms):
        return None
    low, high = position.bounds
    count = 1 << (high - low).bit_length()
    size = dtypes.size_of(buffer.dtype)
    alignment = min(count, VECTOR_BYTES // size)
    shift = (start.constant + low) % alignment
    start, position = start + (low - shift), position - (low - shift)
    if start.alignment % alignment or high - low + shift >= count or count > 2 * lane.extent.value:
        return None
    if isinstance(buffer, JoinedBuffer) and any(each % count for each in (start.alignment, *buffer.widths)):
        return None  # it might straddle two parts
    # Elements that no lane asks for lie in an aligned piece with one that is asked for.
    whole = high - low + 1 == count
    if not whole and (high - low + shift < count - alignment or linear(buffer.size).alignment % alignment):
        return None
    return VectorAccess(start.to_expr(), position.to_expr(), count)


def contiguous_start(buffer: Buffer, offset: Expr, guard: Expr, lane: Expr) -> Expr | None:
    """Lane 0's offset, if the lanes are consecutive, aligned and guarded alike."""
    if lane.extent.value == 1:
        return offset
    access = vector_access(buffer, offset, guard, lane)
    return access.start if access and access.position is lane else None


def scattered_fetches(roots: Iterable[Expr], lane: Expr) -> list[Expr]:
    """The fetches that take one load per lane."""
    varying = [fetch for fetch in loads_in(roots) if varies(fetch, lane)]
    return [fetch for fetch in varying if vector_access(fetch.value, *fetch.args, lane) is None]  # type: ignore[call-arg]
