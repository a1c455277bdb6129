"""Shapes as the builder's callers see them: a size is a Python integer, or a Value if it is symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.simplify import simplify
from lightsched.errors import Error
from lightsched.frontend.chains import shallow
from lightsched.frontend.value import Value, as_index, binary, describe
from lightsched.ir import limits
from lightsched.ir.expr import Expr, at_most, const

Size = Any  # int or Value; the two mix freely in arithmetic, which a union cannot say
Shape = tuple[Size, ...]


def extent_of(size: Size) -> Expr:
    """The canonical expression, so that equal sizes are one node."""
    if type(size) is int and 0 <= size <= limits.MAX_ELEMENTS:  # nearly all are
        return const(size)
    return simplify(shallow(as_index(size, "a size")))


def size_of(extent: Expr) -> Size:
    return extent.value if extent.op == "const" else Value(extent)


def tidy(size: Size) -> Size:
    return size if type(size) is int else size_of(extent_of(size))


def same(a: Size, b: Size) -> bool:
    return a == b if type(a) is type(b) is int else extent_of(a) is extent_of(b)


def surely_at_most(a: Size, b: Size) -> bool:
    return NO_FACTS.proves(at_most(extent_of(a), extent_of(b)))


def least(a: Size, b: Size) -> Size:
    return tidy(binary("min", a, b))


def greatest(a: Size, b: Size) -> Size:
    return tidy(binary("max", a, b))


def product(sizes: Sequence[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return tidy(total)


def as_tuple(things: Any) -> tuple[Any, ...]:
    """One thing or a list of them."""
    if not isinstance(things, tuple | list | range):
        return (things,)
    if things[limits.MAX_STAGE_NODES :]:
        raise Error(f"a list has more than {limits.MAX_STAGE_NODES} items, which is the limit")
    return tuple(things)


def as_dimensions(things: Any) -> tuple[Any, ...]:
    """A shape or an index."""
    things = as_tuple(things)
    if len(things) > 2 * limits.MAX_RANK + 1:  # an index may drop every dimension, and add as many
        raise Error(f"there are {len(things)} dimensions; the limit is {limits.MAX_RANK}")
    return things


def format_shape(shape: Shape) -> str:
    return f"({', '.join(map(str, shape))})"


def require_same(a: Size, b: Size, what: str) -> None:
    if not same(a, b):
        raise Error(f"{what} must be equal, but are {a} and {b}")


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for d, size in enumerate(shape, len(result) - len(shape)):
            if same(result[d], 1):
                result[d] = size
            elif not same(size, 1) and not same(size, result[d]):
                raise Error(f"the shapes {' and '.join(map(format_shape, shapes))} do not broadcast")
    return tuple(result)


def broadcast_index(shape: Shape, index: Sequence[Any]) -> tuple[Any, ...]:
    """The element of an operand of `shape` that goes with `index` of the broadcast result."""
    return tuple(0 if same(size, 1) else i for size, i in zip(shape, index[len(index) - len(shape) :], strict=True))


def whole_number(number: Any, what: str, minimum: int | None = None) -> int:
    if not isinstance(number, int | np.integer) or (minimum is not None and number < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
        raise Error(f"{what} must be an integer{bound}, not {describe(number)}")
    return int(number)


def normalise_axis(axis: Any, rank: int) -> int:
    if not -rank <= whole_number(axis, "an axis") < rank:
        raise Error(f"there is no axis {axis} in a tensor of {rank} dimensions")
    return int(axis) % rank


def normalise_axes(axes: Any, rank: int) -> list[int]:
    """Distinct axes in the order given. None is all of them."""
    result = list(range(rank)) if axes is None else [normalise_axis(axis, rank) for axis in as_tuple(axes)]
    if len(set(result)) < len(result):
        raise Error(f"the axes {axes} name one dimension twice")
    return result
