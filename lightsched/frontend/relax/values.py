"""What the names in a Relax function may hold."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from lightsched.errors import Error
from lightsched.frontend.tvmscript.expressions import Scope
from lightsched.ir.expr import Buffer, Expr
from lightsched.ir.function import Function
from lightsched.ir.printer import format_expr


@attrs.define(eq=False)
class Tensor:
    """A call in place changes `buffer`, so every name for the tensor sees the change, as in TVM."""

    name: str
    buffer: Buffer

    def __repr__(self) -> str:
        return f"the tensor {self.name!r}"


@attrs.frozen
class Shape:
    extents: tuple[Expr, ...]

    def __repr__(self) -> str:
        return f"the shape {format_shape(self.extents)}"


@attrs.frozen
class TensorType:
    """An extent is None where only the rank is known, and the shape is None where not even that is."""

    shape: tuple[Expr | None, ...] | None
    dtype: str | None


@attrs.frozen
class ShapeType:
    shape: tuple[Expr | None, ...] | None


@attrs.frozen
class ScalarType:
    dtype: str
    size: Expr | None = None  # the size that the scalar gives


@attrs.frozen(eq=False)
class Definition:
    """A Relax function, with the names that it can see."""

    node: ast.FunctionDef
    scope: Scope
    members: Members
    is_local: bool = False

    def __repr__(self) -> str:
        return f"the function {self.node.name!r}"


@attrs.define(eq=False)
class Members:
    """The functions of one class, which call each other as `cls.name`. A refused one is its Error."""

    functions: dict[str, Function | Error | Definition] = attrs.Factory(dict)

    def __repr__(self) -> str:
        return "the module"


# The tensors that are bound into a TVM object's function, given its name, in the order in which its text has them.
BoundWeights = Callable[[str], list[Any]]


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What a nest of tuples holds, each named after its place."""
    if not isinstance(value, tuple):
        yield name, value
        return
    for position, part in enumerate(value):
        yield from leaves(f"{name}_{position}", part)


def format_shape(extents: tuple[Expr | None, ...]) -> str:
    return f"({', '.join('?' if extent is None else format_expr(extent) for extent in extents)})"
