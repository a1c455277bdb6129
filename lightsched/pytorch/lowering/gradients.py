"""The backward operators of convolution, batch norm and pooling. PyTorch decomposes the others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from lightsched import ops, te
from lightsched.frontend.builder import sizes
from lightsched.frontend.builder.sizes import Size
from lightsched.frontend.builder.tensor import Tensor
from lightsched.frontend.ops import gradients
from lightsched.frontend.ops.gradients import Share
from lightsched.frontend.ops.pointwise import widened
from lightsched.frontend.ops.pooling import bin_at, pool_windows, window_divisor
from lightsched.frontend.ops.reductions import Rows
from lightsched.frontend.ops.windows import Layout, flat_index, windows
from lightsched.frontend.value import Value, cast, convert
from lightsched.ir.dtypes import compute_type
from lightsched.pytorch.fakes import Unsupported, fake_of, memory_order
from lightsched.pytorch.lowering.arrays import Array, copied, is_empty, laid_out, resized
from lightsched.pytorch.lowering.contractions import batched, layout_of, one_or_each, unbatched
from lightsched.pytorch.lowering.table import Call, aten, lowers


def _in_order(x: Array, order: tuple[int, ...]) -> Tensor:
    """A view that lists the dimensions in `order`, whatever the memory behind it."""
    return x.tensor if x.order == order else copied(x, x.shape, x.dtype, order, f"{x.tensor.name}_permuted").tensor


def _layout(order: Sequence[int], leading: str = "NC") -> Layout:
    standard = leading + "DHW"[5 - len(order) :]
    return Layout("".join(standard[d] for d in order), standard)


@lowers(aten.convolution_backward.default)
def _convolution_backward(call: Call, gradient: Array, x: Array, weight: Array, _: Any, *options: Any) -> list[Any]:
    *geometry, transposed, _, groups, wanted = options
    if is_empty(gradient.shape) or is_empty(x.shape):
        raise Unsupported("of an empty tensor")
    groups, (stride, padding, dilation) = sizes.whole_number(groups, "groups", 1), map(one_or_each, geometry)
    # A transposed convolution is the data gradient of an ordinary one, so there the two swap roles.
    image, result = (gradient, x) if transposed else (x, gradient)
    image, result = resized(image, {1: weight.shape[1] * groups}), resized(result, {1: weight.shape[0]})
    slides = windows(image.shape[2:], weight.shape[2:], stride, padding, dilation)
    results: list[Any] = [None] * 3
    if wanted[0]:
        order, name = memory_order(fake_of(call.node)[0]), f"{call.name}_data"
        data, kernel = _layout(order), _layout(weight.order, "OI")
        if transposed:
            convolve = (ops.conv1d, ops.conv2d, ops.conv3d)[x.ndim - 3]
            arguments = stride, padding, dilation, groups, data.letters, kernel.letters, None
            stored = convolve(_in_order(image, order), weight.tensor, *arguments, name)
        else:
            stored = gradients.conv_data_gradient(
                _in_order(result, order), weight.tensor, slides, groups, data, kernel, name
            )
        results[0] = resized(Array(stored, order), dict(enumerate(x.shape)))
    if wanted[1]:
        order = memory_order(fake_of(call.node)[1])
        layouts = _layout(image.order), _layout(order, "OI")
        operands = _in_order(resized(result, {0: image.shape[0]}), image.order), image.tensor
        stored = gradients.conv_weight_gradient(*operands, slides, groups, *layouts, f"{call.name}_weight")
        results[1] = Array(stored, order)
    if wanted[2]:
        summed = [gradient.position(d) for d in range(x.ndim) if d != 1]
        results[2] = ops.sum(gradient.tensor, summed, name=f"{call.name}_bias")
    return results


@lowers(aten.native_batch_norm_backward.default)
def _batch_norm_backward(call: Call, gradient: Array, x: Array, weight: Array | None, *options: Any) -> list[Any]:
    """PyTorch's decomposition hides that its two sums read one gradient, and so they would not share a pass."""
    running_mean, running_variance, saved_mean, saved_rstd, is_training, eps, wanted = options
    if is_empty(x.shape):
        raise Unsupported("of an empty tensor")
    wide, gradient = compute_type(x.dtype), resized(gradient, dict(enumerate(x.shape)))
    axis = gradient.position(1)
    rows = Rows(gradient.tensor, [d for d in range(x.ndim) if d != axis])

    def rstd(c: Value) -> Value:
        return convert(saved_rstd[c,], wide) if is_training else te.rsqrt(convert(running_variance[c,], wide) + eps)

    def centred(i: Sequence[Value]) -> Value:
        value = convert(x[[i[gradient.position(d)] for d in range(x.ndim)]], wide)
        return value - convert((saved_mean if is_training else running_mean)[i[axis],], wide)

    total = rows.reduce(te.sum, lambda i: convert(gradient.tensor[i], wide), f"{call.name}_bias")
    moment = rows.reduce(te.sum, lambda i: convert(gradient.tensor[i], wide) * centred(i), f"{call.name}_moment")

    def element(*i: Value) -> Value:
        c, value = i[axis], convert(gradient.tensor[i], wide)
        if is_training:
            share = 1 / cast(rows.length, wide)
            value = value - centred(i) * (moment[c] * share * rstd(c) * rstd(c)) - total[c] * share
        return convert(value * (rstd(c) if weight is None else rstd(c) * convert(weight[c,], wide)), x.dtype)

    of_data = Array(te.compute(gradient.tensor.shape, element, call.name), gradient.order)
    of_weight = te.compute(total.shape, lambda c: moment[c] * rstd(c), f"{call.name}_weight")
    results = laid_out(of_data, call.order) if wanted[0] else None, of_weight, total
    return [result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True)]


@attrs.frozen
class _Pooled:
    """The arguments of a pool's backward operator, each with a batch."""

    call: Call
    gradient: Array
    x: Array
    indices: Array | None

    @staticmethod
    def of(call: Call, rank: int, gradient: Array, x: Array, indices: Array | None = None) -> _Pooled:
        gradient, x = (batched(each, rank, call.name) for each in (gradient, x))
        return _Pooled(call, gradient, x, indices and batched(indices, rank, call.name))

    @property
    def layout(self) -> Layout:
        return Layout.of(self.x.tensor, layout_of(self.x))

    @property
    def lengths(self) -> Sequence[Size]:
        return self.x.shape[2:]

    def chosen(self, n: Value, c: Value, position: Sequence[Value], place: Sequence[Value]) -> Value:
        assert self.indices is not None
        is_chosen = self.indices[(n, c, *position)] == cast(flat_index(place, self.lengths), "int64")
        return te.select(is_chosen, widened(self.gradient[(n, c, *position)]), 0)

    def divided_by(self, divisor: Callable[[Sequence[Value]], Any]) -> Share:
        return lambda n, c, position, _: widened(self.gradient[(n, c, *position)]) / divisor(position)

    def spread(self, operator: Callable[..., Tensor], geometry: Any, share: Share) -> Array:
        call = self.call
        total = Array(operator(self.x.tensor.shape, self.layout, geometry, share, call.name), self.x.order)
        return (
            laid_out(total, call.order)
            if total.ndim == len(call.shape)
            else unbatched(total, len(call.shape), call.name)
        )


def _pooling(rank: int) -> None:
    @lowers(getattr(aten, f"max_pool{rank}d_with_indices_backward").default)
    def max_pool(call: Call, gradient: Array, x: Array, window: Any, stride: Any, *options: Any) -> Array:
        padding, dilation, ceil_mode, indices = options
        pooled = _Pooled.of(call, rank, gradient, x, indices)
        geometry = map(one_or_each, (window, stride or window, padding, dilation))
        slides = pool_windows(pooled.x.tensor, pooled.layout, *geometry, ceil_mode=ceil_mode)  # type: ignore[misc]
        return pooled.spread(gradients.pool_gradient, slides, pooled.chosen)

    @lowers(getattr(aten, f"avg_pool{rank}d_backward").default)
    def avg_pool(call: Call, gradient: Array, x: Array, window: Any, stride: Any, padding: Any, *options: Any) -> Array:
        pooled = _Pooled.of(call, rank, gradient, x)
        size, step, margin = map(one_or_each, (window, stride or window, padding))
        geometry = pooled.x.tensor, pooled.layout, size, step, margin, 1
        share = pooled.divided_by(window_divisor(pool_windows(*geometry), *options))
        return pooled.spread(gradients.pool_gradient, pool_windows(*geometry, options[0]), share)

    @lowers(getattr(aten, f"adaptive_max_pool{rank}d_backward").default)
    def adaptive_max_pool(call: Call, gradient: Array, x: Array, indices: Array) -> Array:
        pooled = _Pooled.of(call, rank, gradient, x, indices)
        return pooled.spread(gradients.adaptive_pool_gradient, gradient.shape[-rank:], pooled.chosen)

    @lowers(getattr(aten, f"_adaptive_avg_pool{rank}d_backward").default)
    def adaptive_avg_pool(call: Call, gradient: Array, x: Array) -> Array:
        pooled, bins = _Pooled.of(call, rank, gradient, x), gradient.shape[-rank:]
        share = pooled.divided_by(lambda at: sizes.product([n for _, n in map(bin_at, at, pooled.lengths, bins)]))
        return pooled.spread(gradients.adaptive_pool_gradient, bins, share)


_pooling(2)
_pooling(3)
