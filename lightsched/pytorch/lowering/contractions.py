"""Matrix products, convolutions and pooling. A bias is added to the float32 sum, which is then rounded once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lightsched import ops, te
from lightsched.frontend.builder.sizes import as_tuple, same
from lightsched.frontend.builder.tensor import Tensor
from lightsched.frontend.value import Value, convert
from lightsched.ir.dtypes import compute_type
from lightsched.pytorch.fakes import Unsupported
from lightsched.pytorch.lowering.arrays import Array, laid_out, reshaped, resized, same_shape
from lightsched.pytorch.lowering.pointwise import scaled
from lightsched.pytorch.lowering.table import Call, aten, lowers


def _unflattened(a: Array, b: Array) -> tuple[Array, Array]:
    """The operands before `linear` or `matmul` flattened their leading dimensions.

    PyTorch reshapes the product straight back, so this cancels both reshapes, and with them a
    division by a symbolic size in every address.
    """
    left, right = a.reshaped_from, b.reshaped_from
    if left is None or left.ndim <= a.ndim:
        return a, b
    if a.ndim == b.ndim == 2 and same(left.shape[-1], a.shape[-1]):
        return left, b
    if a.ndim == 3 and right is not None and same_shape(left.shape[:-2], right.shape[:-2]):
        keeps_matrices = same_shape(left.shape[-2:], a.shape[-2:]) and same_shape(right.shape[-2:], b.shape[-2:])
        return (left, right) if keeps_matrices else (a, b)
    return a, b


def _stored(x: Array) -> tuple[Tensor, bool]:
    """A matrix as it lies, and whether that is transposed."""
    is_transposed = x.ndim >= 2 and x.order == (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
    return x.tensor if is_transposed else x.logical, is_transposed


def _product(a: Array, b: Array, dtype: str, name: str) -> Tensor:
    inner = max(b.ndim - 2, 0)
    depth = a.shape[-1] if isinstance(a.shape[-1], int) else b.shape[inner]
    a, b = resized(a, {-1: depth}), resized(b, {**dict(enumerate(a.shape[:inner])), inner: depth})
    (left, transpose_a), (right, transpose_b) = _stored(a), _stored(b)
    return ops.matmul(left, right, transpose_a, transpose_b, dtype, name)


@lowers(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default, aten._int_mm.default)
@lowers(aten.mm.dtype, aten.bmm.dtype)
def _matmul(call: Call, a: Array, b: Array, *_: Any) -> Array:
    product = _product(*_unflattened(a, b), call.dtype, call.name)
    return reshaped(Array.row_major(product), call.shape, f"{call.name}_flat")


@lowers(aten._grouped_mm.default, "transformers.grouped_mm_fallback.default")
def _grouped_product(call: Call, a: Array, b: Array, ends: Array | None, bias: Array | None = None, *_: Any) -> Tensor:
    if bias is not None or b.ndim != 3 or (a.ndim == 2) != (ends is not None):
        raise Unsupported("with a bias, or with groups of anything but rows")
    if ends is None:
        return _product(a, b, call.dtype, call.name)
    weights, is_transposed = _stored(b)
    a, ends = resized(a, {1: b.shape[1]}), resized(ends, {0: b.shape[0]})
    return ops.grouped_mm(a.logical, weights, ends.logical, is_transposed, call.dtype, call.name)


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv.default, aten.addmm.dtype)
def _matmul_and_add(call: Call, bias: Array, a: Array, b: Array, *_: Any, beta: Any, alpha: Any) -> Array:
    wide = compute_type(call.dtype)
    product = _product(*(_unflattened(a, b) if bias.ndim <= 1 else (a, b)), wide, call.name)
    ignores_bias = not isinstance(beta, Value) and beta == 0  # even if it holds NaN

    def element(*index: Value) -> Value:
        total = scaled(product[index], alpha)
        return convert(
            total if ignores_bias else total + scaled(convert(bias.broadcast(index), wide), beta), call.dtype
        )

    result = te.compute(product.shape, element, f"{call.name}_bias")
    return reshaped(Array.row_major(result), call.shape, f"{call.name}_flat")


@lowers(aten.linalg_solve_triangular.default)
def _solve_triangular(call: Call, a: Array, b: Array, *, upper: bool, left: bool, unitriangular: bool) -> Array:
    """The result stays in rows, as the kernel stores it, though PyTorch's lies in columns."""
    rows = b.shape[-2 if left else -1]
    rows = rows if isinstance(rows, int) else a.shape[-1]
    a, b = resized(a, {-2: rows, -1: rows}), resized(b, {-2 if left else -1: rows})
    options = {"upper": upper, "left": left, "unitriangular": unitriangular}
    return Array.row_major(ops.solve_triangular(a.logical, b.logical, **options, name=call.name))


def layout_of(x: Array, leading: str = "NC") -> str:
    letters = leading + "DHW"[5 - x.ndim :]
    return "".join(letters[d] for d in x.order)


def one_or_each(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else list(values)


@lowers(aten.convolution.default)
def _convolution(call: Call, x: Array, weight: Array, bias: Array | None, *options: Any) -> Array | Tensor:
    stride, padding, dilation, transposed, output_padding, groups = options
    x = resized(x, {1: weight.shape[0] if transposed else weight.shape[1] * groups})
    keywords = {
        "stride": one_or_each(stride),
        "padding": one_or_each(padding),
        "dilation": one_or_each(dilation),
        "groups": groups,
        "layout": layout_of(x),
        "kernel_layout": layout_of(weight, "IO" if transposed else "OI"),
        "out_dtype": call.dtype if bias is None else compute_type(call.dtype),
        "name": call.name,
    }
    if transposed:
        stored = ops.conv_transpose(x.tensor, weight.tensor, output_padding=one_or_each(output_padding), **keywords)
    else:
        stored = (ops.conv1d, ops.conv2d, ops.conv3d)[x.ndim - 3](x.tensor, weight.tensor, **keywords)
    total = laid_out(Array(stored, x.order), call.order)
    if bias is None:
        return total
    return te.compute(total.shape, lambda *i: convert(total[i] + bias[i[1:2]], call.dtype), f"{call.name}_bias")


def batched(x: Array, rank: int, name: str) -> Array:
    """Pooling also takes a single sample."""
    return x if x.ndim == rank + 2 else reshaped(x, (1, *x.shape), f"{name}_batch")


def unbatched(result: Array, ndim: int, name: str) -> Array:
    return result if result.ndim == ndim else reshaped(result, result.shape[1:], f"{name}_sample")


def _pool(call: Call, x: Array, rank: int, operator: Callable[..., Any], *options: Any, **keywords: Any) -> Any:
    batch = batched(x, rank, call.name)
    pooled = operator(batch.tensor, *options, layout=layout_of(batch), name=call.name, **keywords)
    results = [unbatched(Array(each, batch.order), x.ndim, call.name) for each in as_tuple(pooled)]
    return results[0] if len(results) == 1 else results


def _max_pool(call: Call, *arguments: Any) -> Any:
    if any(user.users and user.args[1] == 1 for user in call.node.users):
        return _pool(call, *arguments, return_indices=True)
    return _pool(call, *arguments), None


def _pooling(rank: int) -> None:
    @lowers(getattr(aten, f"max_pool{rank}d_with_indices").default)
    def max_pool(call: Call, x: Array, window: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Any:
        geometry = map(one_or_each, (window, stride or window, padding, dilation))
        return _max_pool(call, x, rank, ops.max_pool, *geometry, ceil_mode)

    @lowers(getattr(aten, f"avg_pool{rank}d").default)
    def avg_pool(call: Call, x: Array, window: Any, stride: Any, padding: Any, *options: Any) -> Any:
        ceil_mode, count_include_pad, divisor = options
        geometry = map(one_or_each, (window, stride or window, padding))
        return _pool(call, x, rank, ops.avg_pool, *geometry, ceil_mode, count_include_pad, divisor_override=divisor)

    @lowers(getattr(aten, f"adaptive_max_pool{rank}d").default)
    def adaptive_max_pool(call: Call, x: Array, size: Any) -> Any:
        return _max_pool(call, x, rank, ops.adaptive_max_pool, one_or_each(size))

    @lowers(getattr(aten, f"_adaptive_avg_pool{rank}d").default)
    def adaptive_avg_pool(call: Call, x: Array, size: Any) -> Any:
        return _pool(call, x, rank, ops.adaptive_avg_pool, one_or_each(size))


_pooling(2)
_pooling(3)
