"""Operators that move elements and change none: views, joins, pads and look-ups."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lightsched import ops, te
from lightsched.frontend.builder.sizes import Size, same
from lightsched.frontend.builder.tensor import Tensor
from lightsched.frontend.ops.layout import replaced
from lightsched.frontend.value import Value, as_value, cast
from lightsched.pytorch.fakes import Unsupported, is_dense, memory_order, tensors_of
from lightsched.pytorch.lowering.arrays import Array, copied, digits, is_empty, reshaped, same_shape
from lightsched.pytorch.lowering.table import Call, aten, lowers


@lowers(aten.view.default, aten.unsqueeze.default, aten.squeeze.dims, aten.alias.default)
def _view(call: Call, x: Array, *_: Any) -> Array:
    return reshaped(x, call.shape, call.name)


@lowers(aten.permute.default)
def _permute(call: Call, x: Array, dimensions: list[int]) -> Array:
    return x.permuted(dimensions)


@lowers(aten.expand.default)
def _expand(call: Call, x: Array, *_: Any, **__: Any) -> Array | Tensor:
    return x if same_shape(x.shape, call.shape) else call.compute(lambda *i: x.broadcast(i))


def position_of(call: Call, argument: int, given: Size, dim: int) -> Size:
    """An index or a slice's start, which counts from the end if it is negative."""
    traced, length = call.traced(argument), call.traced(0).shape[dim]
    if given is None or statically_known_true(traced >= 0):
        return 0 if given is None else given
    from_end = given + call.symbols.size(length)
    from_end = from_end if statically_known_true(traced + length >= 0) else te.maximum(from_end, 0)
    return from_end if statically_known_true(traced < 0) else te.select(as_value(given) < 0, from_end, given)


@lowers(aten.slice.Tensor)
def _slice(call: Call, x: Array, dim: int, start: Size, end: Size, step: Size) -> Array | Tensor:
    if same_shape(x.shape, call.shape):
        return x
    dim, first = dim % x.ndim, position_of(call, 2, start, dim)
    return call.compute(lambda *i: x[replaced(i, dim, i[dim] * step + first)])


@lowers(aten.select.int)
def _select(call: Call, x: Array, dim: int, index: Size) -> Tensor:
    dim, at = dim % x.ndim, position_of(call, 2, index, dim)
    return call.compute(lambda *i: x[(*i[:dim], at, *i[dim:])])


@lowers(aten.split_with_sizes.default)
def _split(call: Call, x: Array, lengths: list[Size], dim: int) -> list[Tensor]:
    dim %= x.ndim

    def part(start: Size, length: Size) -> Tensor:
        return te.compute(replaced(x.shape, dim, length), lambda *i: x[replaced(i, dim, i[dim] + start)], call.name)

    return list(map(part, itertools.accumulate(lengths, initial=0), lengths))


@lowers(aten.diagonal.default)
def _diagonal(call: Call, x: Array, offset: int, dim1: int, dim2: int) -> Tensor:
    def element(*index: Value) -> Value:
        along = {dim1 % x.ndim: index[-1] + max(-offset, 0), dim2 % x.ndim: index[-1] + max(offset, 0)}
        others = iter(index)
        return x[[along[d] if d in along else next(others) for d in range(x.ndim)]]

    return call.compute(element)


@lowers(aten.unfold.default)
def _unfold(call: Call, x: Array, dim: int, size: int, step: int) -> Tensor:
    dim %= max(x.ndim, 1)
    return call.compute(lambda *i: x[replaced(i[:-1], dim, i[dim] * step + i[-1])])


def _views_an_input(node: Any) -> bool:
    while node.target is operator.getitem or getattr(node.target, "is_view", False):
        node = node.args[0]
    return bool(node.op == "placeholder")


@lowers(aten.as_strided.default)
def _as_strided(call: Call, x: Array, shape: list[Size], strides: list[Size], offset: Size) -> Array | Tensor:
    base, (view,) = call.traced(0), tensors_of(call.node)
    first = view.storage_offset() - base.storage_offset()
    last = first + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    # An input's offset is not guarded, so only a view that starts from it is the same in every call.
    is_inside = statically_known_true(first >= 0) and statically_known_true(last < base.numel())
    if not is_dense(base) or not is_inside or (offset is not None and _views_an_input(call.node)):
        raise Unsupported("of memory that its argument may not cover")
    order = memory_order(base)
    if same_shape(x.shape, call.shape) and is_dense(view) and memory_order(view) == order:
        return x

    def element(*index: Value) -> Value:
        flat = sum((i * stride for i, stride in zip(index, strides, strict=True)), call.symbols.size(first))
        stored = digits(flat, [x.shape[d] for d in order])
        return x[[stored[order.index(d)] for d in range(x.ndim)]]

    return call.compute(element)


@lowers(aten.flip.default)
def _flip(call: Call, x: Array, dims: list[int]) -> Tensor:
    return ops.flip(x.logical, dims if x.ndim else [], call.name)


@lowers(aten.repeat.default)
def _repeat(call: Call, x: Array, repeats: list[Size]) -> Tensor:
    def element(*index: Value) -> Value:
        own = len(index) - x.ndim
        return x[
            [i if same(n, 1) else i % size for i, n, size in zip(index[own:], repeats[own:], x.shape, strict=True)]
        ]

    return call.compute(element)


@lowers(aten.cat.default)
def _cat(call: Call, parts: list[Array], dim: int) -> Tensor:
    shape = call.shape
    dim %= len(shape)

    def conforming(part: Array) -> Tensor:
        wanted = replaced(shape, dim, part.shape[dim])
        fits = part.dtype == call.dtype and same_shape(part.shape, wanted)
        return (part if fits else copied(part, wanted, call.dtype, range(part.ndim), f"{call.name}_part")).logical

    return ops.concat([conforming(part) for part in parts if not is_empty(part.shape)], dim, call.name)


def _pad(call: Call, x: Array, widths: Sequence[Size], value: Any, mode: str) -> Tensor:
    if is_empty(x.shape):
        return call.compute(lambda *i: cast(value, x.dtype))
    pairs = list(zip(widths[0::2], widths[1::2], strict=True))
    return ops.pad(x.logical, pairs[::-1], cast(value, x.dtype), mode, call.name)


@lowers(aten.constant_pad_nd.default)
def _constant_pad(call: Call, x: Array, widths: list[Size], value: Any) -> Tensor:
    return _pad(call, x, widths, value, "constant")


@lowers(aten.reflection_pad1d.default, aten.reflection_pad2d.default, aten.reflection_pad3d.default)
def _reflection_pad(call: Call, x: Array, widths: list[Size]) -> Tensor:
    return _pad(call, x, widths, 0, "reflect")


@lowers(aten.replication_pad1d.default, aten.replication_pad2d.default, aten.replication_pad3d.default)
def _replication_pad(call: Call, x: Array, widths: list[Size]) -> Tensor:
    return _pad(call, x, widths, 0, "edge")


@lowers(aten.embedding.default)
def _embedding(call: Call, weight: Array, indices: Array, *_: Any) -> Tensor:
    return ops.take(weight.logical, indices.logical, 0, call.name)


@lowers(aten.index_select.default)
def _index_select(call: Call, x: Array, dim: int, indices: Array) -> Tensor:
    dim %= max(x.ndim, 1)
    return call.compute(lambda *i: x[replaced(i, dim, indices[i[dim : dim + 1] or (0,)])])


@lowers(aten.gather.default)
def _gather(call: Call, x: Array, dim: int, indices: Array, **_: Any) -> Tensor:
    return call.compute(lambda *i: x[replaced(i, dim % max(x.ndim, 1), indices[i])])


def wrapped(index: Value, size: Size) -> Value:
    return te.select(index < 0, index + size, index)


@lowers(aten.index.Tensor)
def _index(call: Call, x: Array, indices: list[Array | None]) -> Tensor:
    """NumPy's advanced indexing. The indices' dimensions replace theirs if those are adjacent, and else lead."""
    given = {d: index for d, index in enumerate(indices) if index is not None}
    if any(index.dtype in ("bool", "uint8") for index in given.values()):
        raise Unsupported("by a mask")
    start = min(given) if max(given) - min(given) + 1 == len(given) else 0
    end = start + max(index.ndim for index in given.values())

    def element(*index: Value) -> Value:
        others = iter(index[:start] + index[end:])
        looked_up = {d: array.broadcast(index[start:end]) for d, array in given.items()}
        return x[[wrapped(looked_up[d], x.shape[d]) if d in looked_up else next(others) for d in range(x.ndim)]]

    return call.compute(element)


@lowers(torch.ops.prims.broadcast_in_dim.default)
def _broadcast_in_dim(call: Call, x: Array, shape: list[Size], dimensions: list[int]) -> Tensor:
    return call.compute(lambda *i: x.broadcast([i[d] for d in dimensions]))
