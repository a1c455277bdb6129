"""Which iteration of a store's loops writes a given element."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.invert import invert
from lightsched.analysis.index.linear import Linear, bounds
from lightsched.analysis.index.overruns import find_overrun
from lightsched.analysis.index.simplify import conjuncts, linear, simplify
from lightsched.errors import Error
from lightsched.frontend.names import Names
from lightsched.frontend.tvmscript.stores import Loop, Store
from lightsched.ir import limits
from lightsched.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Buffer,
    Expr,
    all_of,
    at_most,
    axis,
    binary,
    const,
    if_then_else,
    less,
    load,
    symbols_of,
)
from lightsched.ir.traverse import substitute


@attrs.frozen
class Placement:
    axes: tuple[Expr, ...]  # one for each dimension of the buffer
    point: dict[Expr, Expr]  # the loops that index the buffer, in terms of `axes` and `repeats`
    region: Expr  # true for the elements that some iteration reaches
    repeats: tuple[Loop, ...]  # the loops that come back to the same element, outermost first
    pinned: frozenset[Expr]  # the loops whose value the element determines


def place(store: Store) -> Placement:
    shape, indexing = store.variable.shape, store.indexing_axes
    names = Names(loop.axis.value for loop in store.loops)
    whole = {loop.axis for loop in store.loops if loop.extent is loop.axis.extent}
    axes = []
    for d, (index, extent) in enumerate(zip(store.indices, shape, strict=True)):
        if index in whole and index.extent is extent:
            whole.remove(index)
            axes.append(index)
        elif index is ZERO and extent is ONE:
            axes.append(axis(names.claim(f"i{d}"), ONE))
        else:
            return _invert(store, names)
    repeats = tuple(loop for loop in store.loops if loop.axis not in indexing)
    return Placement(tuple(axes), {}, TRUE, repeats, indexing)


def _invert(store: Store, names: Names) -> Placement:
    variable, indexing = store.variable, store.indexing_axes
    target = load(Buffer(variable.name, variable.shape, variable.dtype), store.indices)
    ragged = [less(loop.axis, loop.extent) for loop in store.loops if loop.extent is not loop.axis.extent]
    taken = all_of([*ragged, *store.guards])
    guarded = if_then_else(taken, target, const(0, variable.dtype))
    if not taken.has_load and (overrun := find_overrun([loop.axis for loop in store.loops], [guarded])):
        raise Error(f"the store to {overrun}")
    axes = tuple(axis(names.claim(f"i{d}"), extent) for d, extent in enumerate(variable.shape))
    loops = [loop for loop in store.loops if loop.axis in indexing]
    inverse = invert([loop.axis for loop in loops], store.indices, variable.shape, axes)
    if inverse is None:
        return _scatter(store, axes)
    renamed = {digit: axis(names.claim("part"), digit.extent) for digit in inverse.free}
    point = {original: substitute(value, renamed) for original, value in inverse.point.items()}
    conditions = conjuncts(substitute(inverse.guard, renamed))
    conditions += [less(loop.axis, loop.extent) for loop in loops if loop.extent is not loop.axis.extent]
    # Index arithmetic takes an axis that has at most one value to be 0, even where it has none.
    conditions += [less(0, loop.axis.extent) for loop in loops if bounds(loop.axis) == (0, 0)]
    if ragged or store.guards:  # iterations that are skipped may point outside, and so at another row
        for index, element in zip(store.indices, axes, strict=True):
            inside = binary("and", at_most(0, index), less(index, element.extent))
            conditions += [] if NO_FACTS.proves(inside) or len(axes) == 1 else [inside]
    repeats: list[Loop] = []
    for loop in store.loops:
        digits = [digit for digit in renamed.values() if digit in symbols_of(point.get(loop.axis, ZERO))]
        repeats += [Loop(digit, digit.extent) for digit in digits] if loop.axis in indexing else [loop]
    pinned = frozenset(original for original, value in point.items() if symbols_of(value).isdisjoint(renamed.values()))
    return Placement(axes, point, all_of(conditions), tuple(repeats), pinned)


def _scatter(store: Store, fresh: Sequence[Expr]) -> Placement:
    """No formula gives an element's iteration, so it folds over all of them, and takes those that name its place."""
    whole = {loop.axis for loop in store.loops if loop.extent is loop.axis.extent}
    axes, conditions = [], []
    for index, element in zip(store.indices, fresh, strict=True):
        is_shared = index in whole and index.extent is element.extent and index not in axes
        axes.append(index if is_shared else element)
        conditions += [] if is_shared else [binary("eq", element, index)]
    repeats = tuple(loop for loop in store.loops if loop.axis not in axes)
    return Placement(tuple(axes), {}, all_of(conditions), repeats, frozenset(whole.intersection(axes)))


def upper_bound(extent: Expr, axes: Sequence[Expr]) -> Expr:
    """An extent that is at least `extent`, and mentions none of `axes` and no data."""
    form = linear(extent)
    bound = Linear({}, form.constant)
    for atom, coefficient in form.terms.items():
        if atom in axes:
            bound += (linear(upper_bound(atom.extent, axes)) - 1) * max(coefficient, 0)
        elif atom.has_load or any(symbol in axes or symbol.op == "scalar" for symbol in atom.symbols):
            bound += coefficient * bounds(atom)[coefficient > 0]
        else:
            bound += Linear({atom: coefficient})
    return const(limits.MAX_ELEMENTS) if bound.constant > limits.MAX_ELEMENTS else simplify(bound.to_expr())
