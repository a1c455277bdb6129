"""The parameters, buffers and symbolic sizes of one TVMScript function."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

import attrs

from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.verify import check_buffer
from lightsched.errors import Error
from lightsched.frontend.chains import shallow
from lightsched.frontend.tvmscript.expressions import (
    TYPE_NAMES,
    Annotation,
    Api,
    Declaration,
    Scope,
    call_with,
    element_type,
)
from lightsched.frontend.tvmscript.helpers import Helpers
from lightsched.frontend.tvmscript.stores import Variable
from lightsched.frontend.value import Value, as_index, describe
from lightsched.ir import expr as ir
from lightsched.ir.dtypes import INTEGERS
from lightsched.ir.expr import ONE, ZERO, Buffer, Expr, symbols_of

BUFFER_TYPES = ("Buffer", "Tensor", "buffer", "buffer_decl")
ALLOCATIONS = ("alloc_buffer", "sblock_alloc_buffer", "decl_buffer", "alloc_local", "alloc_tensor")
# They describe a layout in memory, and the arrays that we are given carry their own.
_LAYOUT_KEYWORDS = {"strides", "elem_offset", "align", "offset_factor", "scope", "buffer_type", "axis_separators"}


class ScalarsAreSizes(Exception):
    """Scalar parameters turned up in a shape or an extent: read the function again, with them as dims."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


@attrs.frozen
class BufferType:
    shape: tuple[Expr, ...]
    dtype: str
    allocates: bool


@attrs.frozen
class Handle:
    """A pointer parameter, which `T.match_buffer` gives a shape."""

    name: str

    def __repr__(self) -> str:
        return f"the handle {self.name!r}"


@attrs.frozen(eq=False)
class View:
    """A variable, or a part of one, as the text indexes it."""

    name: str
    variable: Variable
    shape: tuple[Expr, ...]
    locate: Callable[[tuple[Expr, ...]], tuple[Expr, ...]] = tuple

    @property
    def dtype(self) -> str:
        return self.variable.dtype

    def indices(self, key: Any) -> tuple[Expr, ...]:
        """The element of the variable that `view[key]` names."""
        parts = key if isinstance(key, tuple) else (key,)
        if len(parts) != len(self.shape):
            raise Error(f"{self.name!r} has {len(self.shape)} dimensions but is given {len(parts)} indices")
        if any(isinstance(part, slice) for part in parts):
            raise Error(f"a slice of {self.name!r} is a vector access, which belongs to an already scheduled function")
        return self.locate(tuple(map(as_index, parts)))

    def __repr__(self) -> str:
        return f"the buffer {self.name!r}"


class Local(View):
    """A scalar that changes. It is a buffer of no dimensions, which its bare name reads and writes."""


def declare_size(name: str, dtype: str) -> Value:
    """A variable with no value. Only an integer can get one, from the shape of an array."""
    if dtype in INTEGERS:
        return Value(ir.dim(name), dtype if dtype == "int64" else "int32")
    return Value(ir.scalar(name, dtype))


class Declarations(Helpers):
    def __init__(self, file: str, scope: Scope, sizes: set[str]) -> None:
        super().__init__(file, scope.new_child())
        self.parameters: dict[str, Variable | Expr | Handle] = {}
        self.parameter_names: dict[str, str] = {}  # a handle goes by the name of the buffer matched to it
        self._sizes = sizes
        self._function_scope = self.scope.maps[0]
        self._declares_freely = False

    def declare_parameters(self, function: ast.FunctionDef) -> None:
        spec = function.args
        if spec.vararg or spec.kwarg or spec.defaults or spec.kwonlyargs:
            raise Error("a function may have only plain parameters, with no defaults")
        arguments = spec.posonlyargs + spec.args
        if len({argument.arg for argument in arguments}) < len(arguments):
            raise Error("two parameters have the same name")
        self._declare_body_sizes(function)
        declared: dict[str, Any] = {}
        # Scalars go first, because a shape may use one that comes later. No name is bound before all are read.
        for argument in sorted(
            arguments, key=lambda argument: isinstance(argument.annotation, ast.Call | ast.Subscript)
        ):
            try:
                declared[argument.arg] = self._parameter(argument)
            except Error as error:
                raise Error(error.cause, error.location or self.location(argument)) from None
            if isinstance(declared[argument.arg], Value):
                self.scope[argument.arg] = declared[argument.arg]
        self.scope.update(declared)
        for argument in arguments:
            found = declared[argument.arg]
            self.parameters[argument.arg] = (
                found.variable if isinstance(found, View) else found.expr if isinstance(found, Value) else found
            )

    def _declare_body_sizes(self, function: ast.FunctionDef) -> None:
        """TVM prints `n = T.int64()` in the body even where the signature uses it."""
        for statement in function.body:
            if isinstance(statement, ast.Assign):
                target, source = statement.targets[0], statement.value
                pairs = zip(getattr(target, "elts", [target]), getattr(source, "elts", [source]), strict=False)
                for name, call in pairs:
                    if isinstance(name, ast.Name) and isinstance(call, ast.Call) and not call.args:
                        dtype = TYPE_NAMES.get(self.api_path(call) or "")
                        if dtype in INTEGERS:
                            self.scope[name.id] = declare_size(name.id, dtype)

    def _parameter(self, argument: ast.arg) -> View | Value | Handle:
        name, node = argument.arg, argument.annotation
        if node is None:
            raise Error(f"the parameter {name!r} has no type")
        if self.api_path(node) in ("handle", "Ptr"):
            return Handle(name)
        found = self.evaluate(node)
        if isinstance(found, Annotation) and found.path in BUFFER_TYPES:  # the older `T.Buffer[shape, dtype]`
            typed = isinstance(found.arguments, tuple) and any(isinstance(a, str | Api) for a in found.arguments[-1:])
            found = call_with(self._buffer_type, "T.Buffer", found.arguments if typed else (found.arguments,), {})
        if isinstance(found, BufferType):
            return self.new_view(name, found, is_parameter=True)
        dtype = found.dtype if isinstance(found, Declaration | Value) else element_type(found)
        return declare_size(name, dtype) if name in self._sizes else Value(ir.scalar(name, dtype))

    def new_view(self, name: str, kind: BufferType, is_parameter: bool = False) -> View:
        check_buffer(Buffer(name, kind.shape, kind.dtype))
        return View(name, Variable(name, kind.shape, kind.dtype, is_parameter), kind.shape)

    def call(self, path: str, node: ast.Call) -> Any:
        if path in BUFFER_TYPES or path in ALLOCATIONS:
            kind = self._read_buffer_type(path, node.args, node.keywords)
            return attrs.evolve(kind, allocates=path in ALLOCATIONS)
        if path == "match_buffer":
            raise Error("the result of T.match_buffer must be assigned to a name")
        return super().call(path, node)

    def _read_buffer_type(self, path: str, args: list[ast.expr], keywords: list[ast.keyword]) -> BufferType:
        kept = [keyword for keyword in keywords if keyword.arg not in _LAYOUT_KEYWORDS]
        for keyword in kept:
            if keyword.arg == "layout" and not isinstance(keyword.value, ast.Constant):
                raise Error("a buffer with a layout belongs to a function that is already scheduled")
        kept = [keyword for keyword in kept if keyword.arg != "layout"]
        return call_with(self._buffer_type, f"T.{path}", *self.arguments(ast.Call(ast.Name(path), args, kept)))

    def _buffer_type(self, shape: Any, dtype: Any = "float32") -> BufferType:
        extents = shape if isinstance(shape, tuple) else (shape,)
        return BufferType(tuple(self.extent(self._unquote(extent)) for extent in extents), element_type(dtype), False)

    def _unquote(self, extent: Any) -> Any:
        """A size in quotes is an expression, and declares the names in it."""
        if not isinstance(extent, str):
            return extent
        try:
            tree = ast.parse(extent.strip(), mode="eval")
        except (SyntaxError, ValueError, MemoryError):
            raise Error(f"the size {describe(extent)} is not an expression") from None
        self._declares_freely = True
        try:
            return self.evaluate(tree.body)
        except Error as error:
            raise Error(f"in the size {describe(extent)}: {error.cause}") from None
        finally:
            self._declares_freely = False

    def undefined(self, name: str) -> Any:
        if not self._declares_freely:
            return super().undefined(name)
        return self._function_scope.setdefault(name, declare_size(name, "int64"))

    def extent(self, thing: Any) -> Expr:
        """A size or a loop's extent, in canonical form so that equal ones are one node."""
        extent = as_index(thing, "a size")
        if extent.op in ("const", "dim"):
            return extent
        scalars = {s.value for s in symbols_of(extent) if s.op == "scalar" and s.dtype in INTEGERS} - self._sizes
        if scalars and not extent.has_load:
            raise ScalarsAreSizes(scalars)
        return simplify(shallow(extent))

    def match_buffer(self, name: str, node: ast.Call) -> View:
        if not node.args:
            raise Error("T.match_buffer needs a handle and a shape")
        source = node.args[0]
        kind = self._read_buffer_type("match_buffer", node.args[1:], node.keywords)
        if isinstance(source, ast.Subscript):
            return self._match_region(name, self.evaluate(source.value), self.evaluate(source.slice), kind)
        handle = self.evaluate(source)
        if not isinstance(handle, Handle) or self.parameters[handle.name] is not handle:
            raise Error(f"T.match_buffer needs a handle that has no buffer yet, not {describe(handle)}")
        view = self.new_view(name, kind, is_parameter=True)
        self.parameters[handle.name] = view.variable
        self.parameter_names[handle.name] = name
        return view

    def _match_region(self, name: str, whole: Any, key: Any, kind: BufferType) -> View:
        """A window on a buffer. Its dimensions are the last of the region's."""
        parts = key if isinstance(key, tuple) else (key,)
        if not isinstance(whole, View) or len(parts) != len(whole.shape) or len(kind.shape) > len(parts):
            raise Error(f"the region does not fit {describe(whole)}")
        if kind.dtype != whole.dtype or any(isinstance(part, slice) and part.step is not None for part in parts):
            raise Error(f"a region of {whole.name!r} must have its type, {whole.dtype}, and no step")
        starts = [(0 if part.start is None else part.start) if isinstance(part, slice) else part for part in parts]
        origin = tuple(map(as_index, starts))
        leading = (ZERO,) * (len(parts) - len(kind.shape))
        if any(
            isinstance(p, slice) and p.stop is not None and simplify(as_index(p.stop) - start) is not ONE
            for p, start in zip(parts[: len(leading)], origin, strict=False)
        ):
            raise Error(f"the region does not have the shape of {name!r}")

        def locate(indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
            return whole.locate(tuple(start + index for start, index in zip(origin, leading + indices, strict=True)))

        return View(name, whole.variable, kind.shape, locate)
