"""Operators that write to a part of a tensor. The scheduler makes them touch only that part where it can."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

from lightsched import te
from lightsched.frontend.builder import sizes
from lightsched.frontend.builder.sizes import Shape, Size, same
from lightsched.frontend.builder.tensor import Tensor
from lightsched.frontend.combiners import identity
from lightsched.frontend.ops.layout import replaced
from lightsched.frontend.ops.scatters import scattered
from lightsched.frontend.value import Value, as_value, cast, convert
from lightsched.ir.dtypes import FLOATS, compute_type
from lightsched.pytorch.fakes import Unsupported, fake_of, typical
from lightsched.pytorch.lowering.arrays import Array, is_empty
from lightsched.pytorch.lowering.pointwise import as_type, scaled
from lightsched.pytorch.lowering.table import Call, aten, lowers
from lightsched.pytorch.lowering.views import position_of, wrapped

Index = tuple[Value, ...]
_FOLDS = {"sum": "sum", "add": "sum", "mean": "sum", "prod": "prod", "multiply": "prod", "amax": "max", "amin": "min"}
_OPERATIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


@lowers(aten.slice_scatter.default)
def _slice_scatter(call: Call, x: Array, source: Array, dim: int, start: Size, end: Size, step: Size) -> Tensor:
    dim, first = dim % x.ndim, position_of(call, 3, start, dim)

    def element(*index: Value) -> Value:
        at = index[dim] - first
        inside = (at >= 0) & (at < source.shape[dim] * step) & (True if same(step, 1) else at % step == 0)
        return te.if_then_else(inside, convert(source[replaced(index, dim, at // step)], x.dtype), x[index])

    return call.compute(element)


@lowers(aten.select_scatter.default)
def _select_scatter(call: Call, x: Array, source: Array, dim: int, index: Size) -> Tensor:
    dim, at = dim % x.ndim, position_of(call, 3, index, dim)
    return call.compute(lambda *i: te.if_then_else(i[dim] == at, convert(source[replaced(i, dim)], x.dtype), x[i]))


@lowers(aten.as_strided_scatter.default)
def _as_strided_scatter(call: Call, x: Array, source: Array, shape: Shape, strides: Shape, offset: Any) -> Tensor:
    """Only as the gradient of `as_strided`, into new zeros. Other memory may reach beyond the tensor that views it."""
    made = call.node.all_input_nodes[0]
    if made.target not in (aten.full.default, aten.full_like.default) or x.ndim != 1:
        raise Unsupported
    lengths, steps = ([*map(fake_of, call.traced(position))] for position in (2, 3))
    inner_first = sorted((d for d, n in enumerate(shape) if not same(n, 1)), key=lambda d: typical(steps[d]))
    reach: Any = 1
    for d in inner_first:
        if not statically_known_true(steps[d] >= reach):
            raise Unsupported("whose elements may overlap")
        reach = reach + (lengths[d] - 1) * steps[d]

    def element(i: Value) -> Value:
        rest = i if offset is None else i - offset
        inside, index = rest >= 0, [as_value(0)] * len(shape)
        for d in reversed(inner_first):
            index[d], rest = rest // strides[d], rest % strides[d]
            inside = inside & (index[d] < shape[d])
        return te.if_then_else(inside & (rest == 0), convert(source[index], x.dtype), x[i,])

    return call.compute(element)


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def _index_put(call: Call, x: Array, indices: list[Array | None], values: Array, accumulate: bool) -> Array | Tensor:
    """The reverse of advanced indexing: the indices' dimensions replace theirs if those are adjacent, and else lead."""
    given = {d: index for d, index in enumerate(indices) if index is not None}
    if any(index.dtype in ("bool", "uint8") for index in given.values()):
        ((first, mask), *others) = given.items()
        if others or mask.dtype != "bool" or not same(sizes.product(values.shape), 1):
            raise Unsupported("by a mask, other than x[mask] = number")
        value = as_type(values, (as_value(0),) * values.ndim, x.dtype)
        end = first + mask.ndim
        return call.compute(lambda *i: te.select(mask[i[first:end]], x[i] + value if accumulate else value, x[i]))
    lookup = sizes.broadcast_shapes([index.shape for index in given.values()])
    start = min(given) if max(given) - min(given) + 1 == len(given) else 0
    rest, end = [size for d, size in enumerate(x.shape) if d not in given], start + len(lookup)
    shape = (*rest[:start], *lookup, *rest[start:])

    def update(u: Index) -> tuple[Sequence[Any], Value]:
        others = iter(u[:start] + u[end:])
        places = {d: wrapped(index.broadcast(u[start:end]), x.shape[d]) for d, index in given.items()}
        padded = (as_value(0),) * max(values.ndim - len(u), 0) + u
        return [places[d] if d in places else next(others) for d in range(x.ndim)], values.broadcast(padded)

    return x if is_empty(shape) else scattered(x, shape, update, "sum" if accumulate else None, call.name)


def _folding(
    call: Call,
    x: Array,
    shape: Shape,
    place: Callable[[Index], Sequence[Any]],
    value: Callable[[Index], Any],
    reduce: str | None,
    include_self: bool = True,
) -> Array | Tensor:
    if x.ndim == 0:
        raise Unsupported("into a tensor with no dimensions")
    if is_empty(shape):
        return x
    fold, start = _FOLDS[reduce] if reduce else None, x.logical
    if fold and not include_self:
        neutral = Value(identity(_OPERATIONS[fold], x.dtype))
        start = scattered(x, shape, lambda u: (place(u), neutral), None, f"{call.name}_start")
    total = scattered(start, shape, lambda u: (place(u), value(u)), fold, call.name)
    if reduce != "mean":
        return total
    none = te.compute(x.shape, lambda *i: te.const(0, "int32"), f"{call.name}_none")
    count = scattered(none, shape, lambda u: (place(u), 1), "sum", f"{call.name}_count")

    def mean(*i: Value) -> Value:
        divisor = te.maximum(count[i] + int(include_self), 1)
        return total[i] / cast(divisor, compute_type(x.dtype)) if x.dtype in FLOATS else total[i] // divisor

    return te.compute(x.shape, lambda *i: convert(mean(*i), x.dtype), f"{call.name}_mean")


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_reduce.two)
def _scatter(call: Call, x: Array, dim: int, index: Array, source: Any, reduce: Any = None, **options: Any) -> Any:
    def value(u: Index) -> Value:
        return source[u] if isinstance(source, Array) else cast(source, x.dtype)

    shape = index.shape or (1,)
    return _folding(call, x, shape, lambda u: replaced(u, dim % x.ndim, index[u]), value, reduce, **options)


@lowers(aten.scatter_add.default)
def _scatter_add(call: Call, x: Array, dim: int, index: Array, source: Array) -> Any:
    return _scatter(call, x, dim, index, source, "sum")


@lowers(aten.index_copy.default, aten.index_reduce.default)
def _index_copy(
    call: Call, x: Array, dim: int, index: Array, source: Array, reduce: Any = None, alpha: Any = 1, **options: Any
) -> Any:
    dim %= max(x.ndim, 1)

    def place(u: Index) -> Sequence[Any]:
        return replaced(u, dim, index[u[dim : dim + 1]])

    def value(u: Index) -> Value:
        return scaled(source[u], alpha)

    return _folding(call, x, replaced(x.shape, dim, sizes.product(index.shape)), place, value, reduce, **options)


@lowers(aten.index_add.default)
def _index_add(call: Call, x: Array, dim: int, index: Array, source: Array, *, alpha: Any) -> Any:
    return _index_copy(call, x, dim, index, source, "sum", alpha)


@lowers(aten.histc.default)
def _histogram(call: Call, x: Array, bins: Size, low: Any, high: Any) -> Tensor:
    if isinstance(low, Value) or isinstance(high, Value) or low == high:
        raise Unsupported("with a range that depends on data")
    wide = "float64" if x.dtype == "float64" or x.dtype not in FLOATS else "float32"

    def update(u: Index) -> tuple[Sequence[Any], Any]:
        value = convert(x[u], wide)
        place = te.minimum(cast((value - low) * cast(bins, wide) / (high - low), "int64"), cast(bins - 1, "int64"))
        return [te.select((value >= low) & (value <= high), place, -1)], 1

    none = te.compute((bins,), lambda i: te.const(0, "int64"), f"{call.name}_none")
    return scattered(none, x.shape, update, "sum", call.name)
