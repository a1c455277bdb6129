"""The types in a Relax function, and the symbolic sizes that matching a value to a type binds.

Each call of a function has its own stand-ins for the sizes that the function names. `bound` gives each, once it is
matched, in the dims of the outermost function.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from lightsched.analysis.index.simplify import simplify
from lightsched.errors import Error
from lightsched.frontend.inlining import may_differ, solve_sizes
from lightsched.frontend.names import Distinct
from lightsched.frontend.relax.values import Definition, ScalarType, Shape, ShapeType, Tensor, TensorType, format_shape
from lightsched.frontend.tvmscript.declarations import Declarations
from lightsched.frontend.tvmscript.expressions import (
    TYPE_NAMES,
    Annotation,
    Declaration,
    as_sequence,
    call_with,
    default_scope,
    element_type,
)
from lightsched.frontend.value import Value, describe
from lightsched.ir import expr as ir
from lightsched.ir import limits
from lightsched.ir.expr import Expr, symbols_of
from lightsched.ir.printer import format_expr
from lightsched.ir.traverse import substitute


class SizeIsFixed(Exception):
    """A dim must equal some other size: read the function again with that in its place, so that calls are checked."""

    def __init__(self, dim: Expr, size: Expr) -> None:
        self.dim, self.size = dim, size


class Types(Declarations):
    def __init__(self, file: str, sizes: set[str]) -> None:
        super().__init__(file, default_scope(), sizes)
        self.bound: dict[Expr, Expr] = {}
        self.passed_as_numbers: set[Expr] = set()  # these dims cannot be replaced

    def enter(self, definition: Definition) -> None:
        """Give a function a scope in which the sizes that it has to match are new."""
        fresh: dict[Expr, Expr] = {}
        self.scope = definition.scope.new_child()
        self._function_scope = self.scope.maps[0]
        self._declare_body_sizes(definition.node)
        for name, thing in list(self.scope.items()):
            if isinstance(thing, Value) and thing.expr.op == "dim" and thing.expr not in self.bound:
                is_outer_dim = definition.is_local and not _is_stand_in(thing.expr) and name not in self._function_scope
                if not is_outer_dim:
                    stand_in = fresh.setdefault(thing.expr, ir.dim(Distinct(thing.expr.value)))
                    self.scope[name] = Value(stand_in, "int64")

    def undefined(self, name: str) -> Any:
        if not self._declares_freely:
            return super().undefined(name)
        return self._function_scope.setdefault(name, Value(ir.dim(Distinct(name)), "int64"))

    def resolve(self, expr: Expr) -> Expr:
        """In the dims of the outermost function."""
        if unknown := sorted(symbol.value for symbol in stand_ins([expr]) - self.bound.keys()):
            raise Error(f"no parameter's shape gives the size {str(unknown[0])!r}, and sizes cannot come from data")
        return substitute(expr, self.bound)

    def size(self, thing: Any) -> Expr:
        return simplify(self.resolve(self.extent(self._unquote(thing))))

    def type_of(self, node: ast.expr | None) -> Any:
        """A type, a tuple of them, or None for one that says nothing."""
        if isinstance(node, ast.Tuple | ast.List):
            return tuple(map(self.type_of, node.elts))
        path = self.api_path(node) if node else None
        if node is None or path in ("relax.Object", "relax.Any", "relax.Callable"):
            return None
        call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
        if path in TYPE_NAMES:
            return ScalarType(TYPE_NAMES[path])
        if path == "relax.Tuple":
            parts = tuple(map(self.type_of, call.args))
            return parts[0] if len(parts) == 1 and isinstance(call.args[0], ast.Tuple | ast.List) else parts
        readers: dict[str | None, Any] = {
            "relax.Tensor": self._tensor_type,
            "relax.Shape": self._shape_type,
            "relax.Prim": self._scalar_type,
        }
        if path in readers:
            return call_with(readers[path], f"R.{str(path).removeprefix('relax.')}", *self.arguments(call))
        found = self.evaluate(node)
        if isinstance(found, Annotation) and found.path == "relax.Tensor":
            return call_with(self._tensor_type, "R.Tensor", as_sequence(found.arguments), {})
        if isinstance(found, Declaration):
            return ScalarType(found.dtype)
        raise Error(f"expected a Relax type, not {describe(found)}")

    def _tensor_type(self, shape: Any = None, dtype: Any = None, vdevice: Any = None, ndim: Any = -1) -> TensorType:
        if isinstance(shape, str) and dtype is None:
            shape, dtype = None, shape
        return TensorType(self._shape_type(shape, ndim).shape, element_type(dtype) if dtype else None)

    def _shape_type(self, values: Any = None, ndim: Any = -1) -> ShapeType:
        if isinstance(values, Shape):
            return ShapeType(values.extents)
        if values is not None:
            return ShapeType(tuple(self.extent(self._unquote(size)) for size in as_sequence(values)))
        if not isinstance(ndim, int) or ndim > limits.MAX_RANK:
            raise Error(f"ndim must be an integer of at most {limits.MAX_RANK}, not {describe(ndim)}")
        return ShapeType(None if ndim < 0 else (None,) * ndim)

    def _scalar_type(self, dtype: Any = "int64", value: Any = None) -> ScalarType:
        return ScalarType(element_type(dtype), None if value is None else self.extent(self._unquote(value)))

    def match(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        """Check each value against its type, and bind the sizes that the types are the first to name."""
        equations = [equation for kind, value in pairs for equation in self._equations(kind, value)]
        patterns = [pattern for pattern, _, _ in equations]
        self.bound = solve_sizes([equation[:2] for equation in equations], stand_ins(patterns), self.bound)
        for pattern, size, what in equations:
            self.require_equal(simplify(self.resolve(pattern)), size, what)

    def _equations(self, kind: Any, value: Any) -> list[tuple[Expr, Expr, str]]:
        match kind, value:
            case None, _:
                return []
            case tuple(), tuple() if len(kind) == len(value):
                return [equation for pair in zip(kind, value, strict=True) for equation in self._equations(*pair)]
            case ScalarType(size=size), Value() | int() | float():
                return [] if size is None else [(size, self.size(value), describe(value))]
            case TensorType(dtype=dtype), Tensor(buffer=buffer):
                if dtype not in (None, buffer.dtype):
                    raise Error(f"{value} is {buffer.dtype}, where {dtype} is expected")
                extents = buffer.shape
            case ShapeType(), Shape():
                extents = value.extents
            case _:
                raise Error(f"{describe(value)} does not have the type that is expected of it")
        if kind.shape is None:
            return []
        what = f"{value} is {format_shape(extents)}, where {format_shape(kind.shape)} is expected"
        if len(kind.shape) != len(extents):
            raise Error(what)
        return [(pattern, size, what) for pattern, size in zip(kind.shape, extents, strict=True) if pattern]

    def require_equal(self, a: Expr, b: Expr, what: str) -> None:
        if not may_differ(a, b):
            return
        for dim, size in (b, a), (a, b):
            if dim.op == "dim" and dim not in symbols_of(size) and dim not in self.passed_as_numbers:
                raise SizeIsFixed(dim, size)
        raise Error(f"{what}: {format_expr(a)} and {format_expr(b)} may differ")


def _is_stand_in(symbol: Expr) -> bool:
    return symbol.op == "dim" and isinstance(symbol.value, Distinct)


def stand_ins(exprs: Sequence[Expr | None]) -> set[Expr]:
    return {symbol for expr in exprs if expr for symbol in symbols_of(expr) if _is_stand_in(symbol)}
