"""Reductions, scans, sorts, softmax and norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from lightsched import ops, te
from lightsched.frontend.builder.tensor import Tensor
from lightsched.frontend.ops.norms import group_norm_and_statistics, row_norm
from lightsched.frontend.ops.reductions import Rows, variance_and_mean
from lightsched.frontend.ops.scans import running
from lightsched.frontend.value import Value, convert
from lightsched.ir.dtypes import compute_type
from lightsched.pytorch.fakes import Unsupported, tensors_of
from lightsched.pytorch.lowering.arrays import Array, is_empty, reshaped, resized
from lightsched.pytorch.lowering.table import Call, aten, lowers


def _axes(x: Array, dims: Any) -> Any:
    """PyTorch takes no dimensions for all of them, and lets a 0-d tensor be reduced over dimension 0."""
    return None if x.ndim == 0 or dims in (None, []) else dims


def _as_result_type(call: Call, x: Array) -> Tensor:
    return x.logical if x.dtype == call.dtype else ops.cast(x.logical, call.dtype, f"{call.name}_input")


def _optional(x: Array | None) -> Tensor | None:
    return None if x is None else x.logical


def _accumulating(reduce: Callable[..., Tensor], *operators: Any) -> None:
    @lowers(*operators)
    def lower(call: Call, x: Array, dims: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
        return reduce(_as_result_type(call, x), _axes(x, dims), keepdim, name=call.name)


def _choosing(reduce: Callable[..., Tensor], *operators: Any) -> None:
    @lowers(*operators)
    def lower(call: Call, x: Array, dims: Any = None, keepdim: bool = False) -> Tensor:
        return reduce(x.logical, _axes(x, dims), keepdim, name=call.name)


_accumulating(ops.sum, aten.sum.dim_IntList)
_accumulating(ops.prod, aten.prod.default, aten.prod.dim_int)
_accumulating(ops.mean, aten.mean.default, aten.mean.dim)
_choosing(ops.max, aten.amax.default, aten.max.default)
_choosing(ops.min, aten.amin.default, aten.min.default)
_choosing(ops.argmax, aten.argmax.default)
_choosing(ops.argmin, aten.argmin.default)


@lowers(aten.any.default, aten.any.dim, aten.any.dims)
def _any(call: Call, x: Array, dims: Any = None, keepdim: bool = False) -> Tensor:
    """Unlike the others, it reduces nothing when given no dimensions."""
    return ops.any(x.logical, dims if x.ndim else None, keepdim, call.name)


@lowers(aten.max.dim, aten.min.dim)
def _extreme_and_position(call: Call, x: Array, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    value, position = (ops.max, ops.argmax) if call.node.target is aten.max.dim else (ops.min, ops.argmin)
    arguments = x.logical, _axes(x, dim), keepdim
    return value(*arguments, name=call.name), position(*arguments, name=f"{call.name}_indices")


@lowers(aten.var.correction, aten.var_mean.correction)
def _variance(call: Call, x: Array, dims: Any, *, correction: Any, keepdim: bool) -> Any:
    both = variance_and_mean(x.logical, _axes(x, dims), keepdim, 1 if correction is None else correction, call.name)
    return both[0] if call.node.target is aten.var.correction else both


@lowers(aten.linalg_vector_norm.default)
def _vector_norm(call: Call, x: Array, power: Any, dims: Any, keepdim: bool, **_: Any) -> Tensor:
    if isinstance(power, Value):
        raise Unsupported("of a symbolic order")
    rows, wide = Rows(x.logical, _axes(x, dims)), compute_type(call.dtype)
    needs_no_root = power in (0, 1, math.inf, -math.inf)

    def term(index: Any) -> Value:
        size = abs(convert(x[index], wide))
        return convert(size != 0, wide) if power == 0 else size if needs_no_root else size**power

    def root(total: Value) -> Value:
        return total if needs_no_root else te.sqrt(total) if power == 2 else total ** (1 / power)

    totals = rows.reduce({math.inf: te.max, -math.inf: te.min}.get(power, te.sum), term, f"{call.name}_sum")
    return rows.per_row(lambda row: convert(root(totals[row]), call.dtype), call.name, keepdim)


@lowers(aten.cumsum.default, aten.cumprod.default)
def _running_total(call: Call, x: Array, dim: int, **_: Any) -> Array | Tensor:
    operator = ops.cumsum if call.node.target is aten.cumsum.default else ops.cumprod
    return operator(_as_result_type(call, x), dim, name=call.name) if x.ndim else x


@lowers(aten.cummax.default, aten.cummin.default)
def _running_extreme(call: Call, x: Array, dim: int) -> tuple[Tensor, Tensor]:
    if x.ndim == 0:
        raise Unsupported("of a tensor with no dimensions")
    value, position = (te.max, te.argmax) if call.node.target is aten.cummax.default else (te.min, te.argmin)
    indices = running(partial(position, last=True), x.logical, dim, f"{call.name}_indices")
    return running(value, x.logical, dim, call.name), indices


@lowers(aten.sort.default, aten.sort.stable)
def _sort(call: Call, x: Array, dim: int, descending: bool, **_: Any) -> tuple[Tensor, Tensor]:
    return _top_k(call, x, x.shape[dim] if x.ndim else 1, dim, descending)


@lowers(aten.topk.default)
def _top_k(call: Call, x: Array, k: Any, dim: int, largest: bool, *_: Any) -> tuple[Tensor, Tensor]:
    if x.ndim == 0:
        raise Unsupported("of a tensor with no dimensions")
    return ops.topk(x.logical, k, dim, largest, call.name)


@lowers(aten._softmax.default, aten._log_softmax.default)
def _softmax(call: Call, x: Array, dim: int, half_to_float: bool) -> Tensor:
    operator = ops.softmax if call.node.target is aten._softmax.default else ops.log_softmax
    return operator(_as_result_type(call, x), _axes(x, dim), call.name)


def _sized_for(x: Array, axes: Sequence[int], parameter: Array | None) -> Array:
    return x if parameter is None else resized(x, dict(zip(axes, parameter.shape, strict=True)))


def _with_statistics(call: Call, result: Array | Tensor, *statistics: Tensor) -> Any:
    """Eager's statistics of an empty tensor differ from one device to another."""
    shapes = (call.symbols.shape(fake.shape) for fake in tensors_of(call.node)[1:])
    saved = (reshaped(Array.row_major(each), next(shapes), f"{each.name}_saved") for each in statistics)
    return result, *([None] * len(statistics) if is_empty(call.shape) else saved)


@lowers(aten.native_layer_norm.default)
def _layer_norm(call: Call, x: Array, shape: list[Any], weight: Array | None, bias: Array | None, eps: Any) -> Any:
    axes = range(x.ndim - len(shape), x.ndim)
    x = _sized_for(x, axes, weight or bias)
    return _with_statistics(call, *row_norm(x.logical, _optional(weight), _optional(bias), axes, eps, call.name, True))


@lowers(aten._fused_rms_norm.default)
def _rms_norm(call: Call, x: Array, shape: list[Any], weight: Array | None, eps: Any) -> Any:
    axes = range(x.ndim - len(shape), x.ndim)
    eps = torch.finfo(getattr(torch, compute_type(call.dtype))).eps if eps is None else eps
    x = _sized_for(x, axes, weight)
    return _with_statistics(call, *row_norm(x.logical, _optional(weight), None, axes, eps, call.name, False))


@lowers(aten.native_group_norm.default)
def _group_norm(call: Call, x: Array, weight: Array | None, bias: Array | None, *options: Any) -> Any:
    *_, groups, eps = options
    x = _sized_for(x, [1], weight or bias)
    # On the tensor as it is stored, because the operator's last stage is only a view.
    stored = x if x.position(0) == 0 else Array.row_major(x.logical)
    result, *statistics = group_norm_and_statistics(
        stored.tensor, groups, _optional(weight), _optional(bias), stored.position(1), eps, call.name
    )
    return _with_statistics(call, Array(result, stored.order), *statistics)


@lowers(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(
    call: Call, x: Array, weight: Array | None, bias: Array | None, mean: Array, variance: Array, _: Any, eps: Any
) -> Any:
    x = _sized_for(x, [1], mean)
    statistics = mean.logical, variance.logical
    result = ops.batch_norm(x.tensor, *statistics, _optional(weight), _optional(bias), x.position(1), eps, call.name)
    # The CPU saves two empty tensors, and CUDA the mean and the reciprocal deviation.
    shape, wide = call.symbols.shape(tensors_of(call.node)[1].shape), compute_type(variance.dtype)
    saved_mean = te.compute(shape, lambda c: mean[c,], f"{call.name}_mean")
    rstd = te.compute(shape, lambda c: te.rsqrt(convert(variance[c,], wide) + eps), f"{call.name}_rstd")
    return Array(result, x.order), saved_mean, rstd
