"""The builder's tensors, in the manner of TVM's tensor expressions."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import attrs

from lightsched.analysis.verify import check_buffer, check_stages
from lightsched.errors import Error, Location
from lightsched.frontend.builder import sizes
from lightsched.frontend.chains import shallow
from lightsched.frontend.names import Distinct
from lightsched.frontend.value import Operators, Value, as_dtype, as_index, as_value, describe
from lightsched.ir import expr as ir
from lightsched.ir.expr import Buffer, Expr
from lightsched.ir.function import Reduction
from lightsched.ir.traverse import loads_in

# Slicing and `@` are operators written with the builder, so the modules that define them enter them here.
SYNTAX: dict[str, Callable[..., Tensor]] = {}


def fresh_axis(name: str, extent: Expr) -> Expr:
    """An axis distinct from all others, until `te.function` gives it a plain name."""
    return ir.axis(Distinct(name), extent)


@attrs.frozen(eq=False)
class Definition:
    """A stage whose loads name tensors. A placeholder has none."""

    name: str
    axes: tuple[Expr, ...]
    values: tuple[Expr, ...]
    reduction: Reduction | None
    location: Location | None
    producers: tuple[Definition, ...] = attrs.field(init=False, repr=False)
    chain: int = attrs.field(init=False)  # the stages on the longest way to this one, which its function must hold

    @producers.default
    def _find_producers(self) -> tuple[Definition, ...]:
        roots = list(self.values)
        if reduction := self.reduction:
            roots += [*reduction.initial, reduction.where, *(axis.extent for axis in reduction.axes)]
        return tuple(load.value.definition for load in loads_in(roots) if load.value.definition)

    @chain.default
    def _measure_chain(self) -> int:
        length = 1 + max((producer.chain for producer in self.producers), default=0)
        check_stages(length)
        return length

    @property
    def types(self) -> list[str]:
        return [value.dtype for value in (self.reduction.initial if self.reduction else self.values)]


@attrs.frozen(eq=False)
class TensorBuffer(Buffer):
    """What a load names while a function is being built. Names need not be distinct yet."""

    definition: Definition | None = None
    position: int = 0  # among the definition's outputs

    __eq__ = object.__eq__
    __hash__ = object.__hash__


@attrs.frozen(eq=False)
class Reduced(Operators):
    """The result of `te.sum` and its kin, which must be all that a `te.compute` returns."""

    values: tuple[Expr, ...]
    reduction: Reduction
    shown: tuple[int, ...]  # the outputs that the caller gets

    def _apply(self, function: Callable[..., Value], name: str, *others: Any) -> Any:
        raise Error("a reduction must be the whole body of a te.compute; do the rest in a second one")

    def __repr__(self) -> str:
        return "a reduction, which must be the whole body of a te.compute"


class Tensor(Operators):
    """A placeholder or a computed array. Operators broadcast, and `x[i, j]` is one element."""

    __slots__ = ("_buffer", "shape")

    def __init__(self, buffer: TensorBuffer) -> None:
        check_buffer(buffer)
        self._buffer = buffer
        self.shape: sizes.Shape = tuple(map(sizes.size_of, buffer.shape))

    @property
    def name(self) -> str:
        return self._buffer.name

    @property
    def dtype(self) -> str:
        return self._buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Any) -> Any:
        parts = sizes.as_dimensions(key)
        if any(part is None or part is Ellipsis or isinstance(part, slice) for part in parts):
            return SYNTAX["[:]"](self, parts)
        if len(parts) != self.ndim:
            raise Error(f"{self.name!r} has {self.ndim} dimensions but is given {len(parts)} indices")
        return Value(ir.load(self._buffer, map(as_index, parts)))

    def __matmul__(self, other: Tensor) -> Tensor:
        return SYNTAX["@"](self, other)

    def _apply(self, function: Callable[..., Value], name: str, *others: Any) -> Any:
        return elementwise(function, name, self, *others)

    def __bool__(self) -> bool:
        raise Error(f"the truth of the tensor {self.name!r} is not known yet; use te.if_then_else")

    def __iter__(self) -> Iterator[Any]:
        raise Error(f"{self.name!r} is one tensor, and cannot be unpacked or looped over")

    def __repr__(self) -> str:
        return f"Tensor({self.name}: {self.dtype}[{', '.join(map(str, self.shape))}])"


def check_name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise Error(f"a name must be text that is not empty, not {describe(name)}")
    return name


def check_tensor(thing: Any, least_rank: int = 0) -> Tensor:
    if not isinstance(thing, Tensor):
        raise Error(f"expected a tensor from te.placeholder or te.compute, not {type(thing).__name__}")
    if thing.ndim < least_rank:
        raise Error(f"expected at least {least_rank} dimensions, but {thing!r} has {thing.ndim}")
    return thing


def placeholder(shape: Any, dtype: Any = "float32", name: str = "placeholder") -> Tensor:
    """An input array."""
    return Tensor(
        TensorBuffer(check_name(name), tuple(map(sizes.extent_of, sizes.as_dimensions(shape))), as_dtype(dtype))
    )


def var(name: str) -> Value:
    """A symbolic size, bound from the shapes of the arrays at each call. Equal names are one size."""
    return Value(ir.dim(check_name(name)))


def scalar(name: str, dtype: Any = "float32") -> Value:
    """A scalar parameter."""
    return Value(ir.scalar(check_name(name), as_dtype(dtype)))


def compute(shape: Any, fcompute: Callable[..., Any], name: str = "compute") -> Any:
    """The tensor whose element at `i, j, ...` is `fcompute(i, j, ...)`, or several if that gives several."""
    extents = tuple(map(sizes.extent_of, sizes.as_dimensions(shape)))
    axes = tuple(map(fresh_axis, _axis_names(fcompute, len(extents), check_name(name)), extents))
    body = fcompute(*map(Value, axes))
    location = _caller()
    tensors: list[Tensor] = []
    parts = body if isinstance(body, tuple | list) else [body]
    check_stages(len(parts))
    for part in parts:
        if isinstance(part, Reduced):
            definition, shown = Definition(name, axes, part.values, part.reduction, location), part.shown
        else:
            definition, shown = Definition(name, axes, (shallow(as_value(part).data),), None, location), (0,)
        tensors += [Tensor(TensorBuffer(name, extents, definition.types[i], definition, i)) for i in shown]
    return tensors[0] if len(tensors) == 1 and not isinstance(body, tuple | list) else tuple(tensors)


def _axis_names(fcompute: Callable[..., Any], rank: int, name: str) -> list[str]:
    if type(fcompute) is FunctionType and not fcompute.__dict__:  # binding a signature is a tenth of a stage's cost
        code = fcompute.__code__
        is_variadic = code.co_flags & inspect.CO_VARARGS and code.co_argcount < rank
        if not code.co_kwonlyargcount and (code.co_argcount == rank or is_variadic):
            return [*code.co_varnames[: code.co_argcount], *(f"i{d}" for d in range(code.co_argcount, rank))]
    try:
        bound = inspect.signature(fcompute).bind(*range(rank))
    except (TypeError, ValueError):
        raise Error(f"{name!r} has {rank} dimensions, so it needs a function of {rank} indices") from None
    named = [key for key, index in bound.arguments.items() if isinstance(index, int)]
    return named + [f"i{d}" for d in range(len(named), rank)]


def _caller() -> Location | None:
    """The line of the user's program that is building a tensor."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("lightsched."):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else None


def elementwise(function: Callable[..., Any], name: str, *operands: Any) -> Any:
    """`function` of scalars, broadcast over those operands that are tensors."""
    shapes = [operand.shape for operand in operands if isinstance(operand, Tensor)]
    if not shapes:
        return function(*operands)

    def element(operand: Any, index: Sequence[Value]) -> Any:
        return operand[sizes.broadcast_index(operand.shape, index)] if isinstance(operand, Tensor) else operand

    return compute(sizes.broadcast_shapes(shapes), lambda *i: function(*(element(x, i) for x in operands)), name)
