"""Softmax and the normalisations. For 16-bit data, everything before the result is kept in float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lightsched.errors import Error
from lightsched.frontend.builder import maths, reducers, sizes
from lightsched.frontend.builder.tensor import Tensor, check_tensor, compute
from lightsched.frontend.ops.layout import replaced, reshape
from lightsched.frontend.ops.pointwise import along, float_type, widened
from lightsched.frontend.ops.reductions import Index, Rows, moments
from lightsched.frontend.value import Value, convert


def softmax(x: Tensor, axis: Any = -1, name: str = "softmax") -> Tensor:
    """exp(x) over its sum along `axis`."""
    rows = Rows(x, axis)
    peak = rows.reduce(reducers.max, lambda i: widened(x[i]), f"{name}_max")
    powers = compute(x.shape, lambda *i: maths.exp(widened(x[i]) - peak[rows.row_of(i)]), f"{name}_exp")
    total = rows.reduce(reducers.sum, powers.__getitem__, f"{name}_sum")
    return compute(x.shape, lambda *i: convert(powers[i] / total[rows.row_of(i)], float_type(x.dtype)), name)


def log_softmax(x: Tensor, axis: Any = -1, name: str = "log_softmax") -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    rows = Rows(x, axis)
    peak = rows.reduce(reducers.max, lambda i: widened(x[i]), f"{name}_max")

    def shifted(index: Index) -> Value:
        return widened(x[index]) - peak[rows.row_of(index)]

    total = rows.reduce(reducers.sum, lambda i: maths.exp(shifted(i)), f"{name}_sum")
    dtype = float_type(x.dtype)
    return compute(x.shape, lambda *i: convert(shifted(i) - maths.log(total[rows.row_of(i)]), dtype), name)


def _affine(value: Value, x: Tensor, scale: Any, shift: Any) -> Value:
    value = value if scale is None else value * scale
    return convert(value if shift is None else value + shift, float_type(x.dtype))


def _per_channel(weight: Tensor | None, bias: Tensor | None, axis: int, x: Tensor, index: Index) -> tuple[Any, Any]:
    return along(weight, axis, x, index, "the weight"), along(bias, axis, x, index, "the bias")


def _within_row(operand: Tensor | None, what: str, rows: Rows, index: Index) -> Value | None:
    if operand is None:
        return None
    shape = tuple(rows.shape[d] for d in rows.axes)
    if check_tensor(operand).ndim != len(shape) or not all(map(sizes.same, operand.shape, shape)):
        raise Error(f"{what} must have the shape {sizes.format_shape(shape)}, but is {operand!r}")
    return operand[[index[d] for d in rows.axes]]


def _normalised(
    x: Tensor, rows: Rows, affine: Callable[[Index], Any], eps: float, name: str, suffix: str = "", centred: bool = True
) -> tuple[Tensor, ...]:
    """The result, then what gradients need of each row: its mean if `centred`, and its reciprocal deviation."""
    if centred:
        *mean, squares = moments(rows, x, name)
    else:
        mean, squares = [], rows.reduce(reducers.sum, lambda i: widened(x[i]) ** 2, f"{name}_squares")

    def rstd(row: Index) -> Value:
        return maths.rsqrt(squares[row] / rows.length + eps)

    def element(*i: Value) -> Value:
        deviation = widened(x[i]) - mean[0][rows.row_of(i)] if centred else widened(x[i])
        return _affine(deviation * rstd(rows.row_of(i)), x, *affine(i))

    return compute(x.shape, element, name + suffix), *mean, rows.per_row(rstd, f"{name}_rstd")


def row_norm(x: Tensor, weight: Any, bias: Any, axis: Any, eps: float, name: str, centred: bool) -> tuple[Tensor, ...]:
    """`layer_norm` if `centred`, else `rms_norm`, followed by its statistics."""
    rows = Rows(x, axis)
    operands = (weight, "the weight"), (bias, "the bias")
    return _normalised(
        x, rows, lambda i: [_within_row(*each, rows, i) for each in operands], eps, name, centred=centred
    )


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    axis: Any = -1,
    eps: float = 1e-5,
    name: str = "layer_norm",
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over one axis or several."""
    return row_norm(x, weight, bias, axis, eps, name, centred=True)[0]


def rms_norm(
    x: Tensor, weight: Tensor | None = None, axis: Any = -1, eps: float = 1e-5, name: str = "rms_norm"
) -> Tensor:
    """x / sqrt(mean(x * x) + eps) * weight."""
    return row_norm(x, weight, None, axis, eps, name, centred=False)[0]


def _channel_axis(x: Tensor, axis: int) -> int:
    axis = sizes.normalise_axis(axis, check_tensor(x, 2).ndim)
    if axis == 0:
        raise Error("axis 0 is the batch, and cannot hold the channels")
    return axis


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    axis: int = 1,
    eps: float = 1e-5,
    name: str = "group_norm",
) -> Tensor:
    """Normalise each sample over each group of the channels along `axis`, then scale and shift per channel."""
    return group_norm_and_statistics(x, groups, weight, bias, axis, eps, name)[0]


def group_norm_and_statistics(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, axis: int, eps: float, name: str
) -> tuple[Tensor, ...]:
    axis = _channel_axis(x, axis)
    channels = x.shape[axis]
    if sizes.whole_number(groups, "groups", 1) > 1 and isinstance(channels, int) and channels % groups:
        raise Error(f"{channels} channels do not divide into {groups} groups")
    width = sizes.tidy(channels // groups)
    grouped = reshape(x, replaced(x.shape, axis, groups, width), f"{name}_groups")
    rows = Rows(grouped, [d for d in range(1, grouped.ndim) if d != axis])

    def affine(i: Index) -> Any:
        return _per_channel(weight, bias, axis, x, (*i[:axis], i[axis] * width + i[axis + 1], *i[axis + 2 :]))

    scaled, *statistics = _normalised(grouped, rows, affine, eps, name, "_scaled")
    return reshape(scaled, x.shape, name), *statistics


def instance_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    axis: int = 1,
    eps: float = 1e-5,
    name: str = "instance_norm",
) -> Tensor:
    """Normalise each channel of each sample on its own, then scale and shift per channel."""
    axis = _channel_axis(x, axis)
    rows = Rows(x, [d for d in range(1, x.ndim) if d != axis])
    return _normalised(x, rows, lambda i: _per_channel(weight, bias, axis, x, i), eps, name)[0]


def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    axis: int = 1,
    eps: float = 1e-5,
    name: str = "batch_norm",
) -> Tensor:
    """Batch normalisation for inference, with the statistics given per channel."""

    def element(*i: Value) -> Value:
        centred = widened(x[i]) - along(mean, axis, x, i, "the mean")
        normal = centred * maths.rsqrt(widened(along(variance, axis, x, i, "the variance")) + eps)
        return _affine(normal, x, *_per_channel(weight, bias, axis, x, i))

    return compute(check_tensor(x).shape, element, name)
