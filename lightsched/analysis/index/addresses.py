"""From indices to flat offsets, and back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from lightsched.analysis.activations import with_quick_activations
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.simplify import conjuncts, margin, simplify
from lightsched.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Buffer,
    Expr,
    all_of,
    at_most,
    axis,
    const,
    less,
    node,
    product,
    with_args,
)
from lightsched.ir.traverse import loads_in, postorder, substitute


def flatten(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The row-major offset of an element."""
    offset = ZERO
    for index, extent in zip(indices, shape, strict=True):
        offset = offset * extent + index
    return simplify(offset)


def unflatten(offset: Expr, axes: Sequence[Expr]) -> dict[Expr, Expr]:
    """The value of each axis at a row-major `offset` within their box."""
    values = {}
    for position, each in reversed(list(enumerate(axes))):
        values[each] = simplify(offset % each.extent if position else offset)
        offset = offset // each.extent
    return values


def volume(axes: Sequence[Expr]) -> Expr:
    """The number of points in the box of `axes`."""
    return simplify(product(axis.extent for axis in axes))


def long_axes(axes: Sequence[Expr]) -> tuple[Expr, ...]:
    """The axes whose extent is not 1; no simplified expression mentions the others."""
    return tuple(axis for axis in axes if axis.extent is not ONE)


def inside(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The part of `0 <= indices < shape` that is not provable."""
    checks = [check for i, extent in zip(indices, shape, strict=True) for check in (at_most(0, i), less(i, extent))]
    return NO_FACTS.remainder(all_of(checks))


def at(expr: Expr, values: dict[Expr, Expr]) -> Expr:
    """`expr` with symbols replaced, simplified."""
    return simplify(substitute(expr, values))


def fetch(buffer: Buffer, offset: Expr, guard: Expr = TRUE) -> Expr:
    return const(0, buffer.dtype) if guard is FALSE else node("fetch", buffer.dtype, (offset, guard), buffer)


def lower(root: Expr) -> Expr:
    """Turn each load into a fetch that is guarded by its own bounds.

    Every node can then be evaluated anywhere, so lazy branches need no control flow, and a shared
    subexpression is computed once whichever branches use it.
    """
    for expr in postorder([root], lambda expr: expr.has_load and "lowered" not in expr.memo):
        if expr.has_load and "lowered" not in expr.memo:
            expr.memo["lowered"] = _lower_node(with_args(expr, [a.memo.get("lowered", a) for a in expr.args]))
    return with_quick_activations(simplify(root.memo.get("lowered", root)))


def _lower_node(expr: Expr) -> Expr:
    if expr.op == "load":
        shape = expr.value.shape
        return fetch(expr.value, flatten(expr.args, shape), inside(expr.args, shape))
    if expr.op == "if" and expr.args[1].op == "fetch" and expr.args[2] is const(0, expr.dtype):
        condition, fetched, _ = expr.args
        if set(conjuncts(simplify(condition))) <= set(conjuncts(fetched.args[1])):
            return fetched  # a zero pad is exactly the fetch's own guard
    return expr


@attrs.frozen
class Store:
    """`if guard: buffer[offset] = value`, all lowered. Storing rounds the value."""

    buffer: Buffer
    offset: Expr
    value: Expr
    guard: Expr = TRUE

    @property
    def expressions(self) -> tuple[Expr, Expr, Expr]:
        return self.offset, self.value, self.guard

    @property
    def reached(self) -> Expr:
        """The offset over axes that end where the guard does, for counting the elements that are stored."""
        spans: dict[Expr, tuple[int, int]] = {}
        for form in filter(None, map(margin, conjuncts(self.guard))):
            for whole, sign in form.terms.items() if len(form.terms) == 1 else ():
                if whole.op == "axis" and whole.extent.op == "const" and abs(sign) == 1:
                    start, stop = spans.get(whole, (0, whole.extent.value))
                    spans[whole] = (-form.constant, stop) if sign > 0 else (start, form.constant + 1)
        return substitute(self.offset, {a: axis(a.value, max(j - i, 0)) + i for a, (i, j) in spans.items()})

    def at(self, values: dict[Expr, Expr]) -> Store:
        return Store(self.buffer, *(at(expr, values) for expr in self.expressions))


def overwritten(
    stores: Sequence[Store], others: Sequence[Expr], initial: Sequence[Expr] = ()
) -> Iterator[tuple[Buffer, Buffer]]:
    """Inputs that are read only at the element which one store then makes of them, and the buffers of those stores.

    `others` are all else that the kernel evaluates, but for the `initial` values of the storing thread's own totals.
    """
    for store in (each for each in stores if each.guard is TRUE):
        rest = [expr for each in stores if each is not store for expr in each.expressions]
        own = loads_in([store.value, *initial])
        elsewhere = [
            *loads_in([*others, *rest, store.offset, store.guard]),
            *(f for f in own if f.args[0] is not store.offset),
        ]
        yield from ((each.value, store.buffer) for each in own if all(each.value != f.value for f in elsewhere))


@attrs.frozen
class Region:
    """Stores to make at every point of a box."""

    axes: tuple[Expr, ...]
    stores: tuple[Store, ...]
