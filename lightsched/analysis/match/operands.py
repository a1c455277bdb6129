"""A contraction's operand as a matrix, and how a tile of it can be read."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.analysis.index.addresses import Store, at, fetch, unflatten, volume
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.simplify import conjuncts, linear, simplify
from lightsched.analysis.index.vectors import lane_axis
from lightsched.ir.expr import TRUE, Expr, all_of, axis, binary, ceil_div, const, if_then_else, less
from lightsched.ir.traverse import rewrite


def masked(value: Expr, condition: Expr) -> Expr:
    """A lowered value that is zero, and reads nothing, where `condition` is false."""
    if condition is TRUE:
        return value
    guarded = _reading_only_if(value, condition)
    return simplify(guarded if value.op == "fetch" else if_then_else(condition, guarded, const(0, value.dtype)))


def _reading_only_if(value: Expr, condition: Expr) -> Expr:
    def guard(expr: Expr) -> Expr:
        return fetch(expr.value, expr.args[0], all_of([expr.args[1], condition])) if expr.op == "fetch" else expr

    return rewrite(value, guard, lambda expr: expr.has_load)


def store_if(store: Store, condition: Expr) -> Store:
    """A store that neither writes nor reads where `condition` is false."""
    if condition is TRUE:
        return store
    value = masked(store.value, condition) if store.value.has_load else store.value
    offset, guard = (_reading_only_if(part, condition) for part in (store.offset, store.guard))
    return Store(store.buffer, simplify(offset), value, simplify(all_of([guard, condition])))


def peel_zero_fill(value: Expr) -> tuple[Expr, Expr]:
    """Write a value as `inner if condition else 0`, with a condition that reads no data."""
    conditions: list[Expr] = []
    while value.op in ("if", "select") and value.args[2] is const(0, value.dtype) and not value.args[0].has_load:
        conditions += conjuncts(value.args[0])
        value = value.args[1]
    return all_of(conditions), value


def as_copy(value: Expr) -> Expr:
    """A lowered value as one guarded fetch, if it is one but for zero fills."""
    condition, inner = peel_zero_fill(value)
    return masked(inner, condition) if inner.op == "fetch" else value


@attrs.frozen
class Matrix:
    """A lowered value over three boxes, each read in row-major order. It is zero past the end of K."""

    value: Expr
    batch: tuple[Expr, ...]
    outer: tuple[Expr, ...]  # the result's rows for A, its columns for B
    k: tuple[Expr, ...]

    def piece(self, k_major: bool, width: int, block_k: int) -> Piece:
        """`width` elements along K if `k_major`, else along the outer axes."""
        size, k_size = volume(self.outer), volume(self.k)
        batch, lane = axis("batch", volume(self.batch)), lane_axis(width)
        k_tile = axis("step", simplify(ceil_div(k_size, block_k)))
        if k_major:
            outer, inner = axis("outer", size), axis("depth", block_k // width)
            position, along = outer, k_tile * block_k + inner * width + lane
        else:
            outer, inner = axis("outer", simplify(ceil_div(size, width))), axis("depth", block_k)
            position, along = outer * width + lane, k_tile * block_k + inner
            if linear(size).alignment % width:
                position = binary("min", position, size - 1)
        point = unflatten(batch, self.batch) | unflatten(position, self.outer) | unflatten(along, self.k)
        value = masked(at(self.value, point), NO_FACTS.remainder(less(along, k_size)))
        return Piece(value, batch, outer, inner, k_tile, lane)


@attrs.frozen
class Piece:
    """The elements of one copy into a tile. Only `k_tile` changes in the main loop."""

    value: Expr
    batch: Expr
    outer: Expr  # counts pieces if they run along the outer axes, else elements
    k: Expr  # within the k-tile; counts pieces if they run along K
    k_tile: Expr
    lane: Expr


def stride_along(offset: Expr, axes: Sequence[Expr]) -> Expr:
    """How far `offset` moves for the first step of the innermost of `axes`, with every other axis at 0."""
    origin = {symbol: const(0) for symbol in (offset, *offset.symbols) if symbol.op == "axis"}
    return simplify(at(offset, origin | {axes[-1]: const(1)}) - at(offset, origin))
