"""Attention as plain stages: scores in float32, a softmax, and a second product of operands in their own type."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from lightsched.errors import Error
from lightsched.frontend.builder import maths, reducers, sizes
from lightsched.frontend.builder.reducers import reduce_axis
from lightsched.frontend.builder.sizes import Size
from lightsched.frontend.builder.tensor import Reduced, Tensor, check_tensor, compute
from lightsched.frontend.value import Value, cast, convert
from lightsched.ir.dtypes import BOOL, FLOATS, compute_type

Index = tuple[Value, ...]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: Any = None,
    name: str = "attention",
) -> Tensor:
    """PyTorch's `scaled_dot_product_attention`, over operands of shape (..., heads, length, head size).

    Keys and values may have a whole fraction of the query's heads. A bool mask is true where a key is seen, and any
    other is added to the scores. With `is_causal`, query i sees the keys up to i. One that sees none gives zeros.
    """
    query, key, value = (check_tensor(each, 2) for each in (query, key, value))
    if query.dtype not in FLOATS or not query.dtype == key.dtype == value.dtype:
        raise Error(f"attention needs floats of one type, not {query!r}, {key!r} and {value!r}")
    sizes.require_same(query.shape[-1], key.shape[-1], f"the head sizes of {query!r} and {key!r}")
    sizes.require_same(key.shape[-2], value.shape[-2], f"the lengths of {key!r} and {value!r}")
    batch = sizes.broadcast_shapes([query.shape[:-2], _ungrouped(key, query), _ungrouped(value, query)])
    if attn_mask is not None:
        shape = (*batch, query.shape[-2], key.shape[-2])
        is_fitting = check_tensor(attn_mask).ndim <= len(shape) and all(
            sizes.same(own, 1) or sizes.same(own, wanted)
            for own, wanted in zip(attn_mask.shape[::-1], shape[::-1], strict=False)
        )
        if not is_fitting or attn_mask.dtype not in (BOOL, *FLOATS):
            raise Error(f"the mask must be bool or float and fit {sizes.format_shape(shape)}, but is {attn_mask!r}")
    element, _ = attend(query, key, value, attn_mask, is_causal, scale, batch, name)
    return compute((*batch, query.shape[-2], value.shape[-1]), element, name)


def _ungrouped(x: Tensor, query: Tensor) -> tuple[Size, ...]:
    """The leading sizes of keys or values, as if each query head had its own."""
    if min(x.ndim, query.ndim) < 3 or not isinstance(own := x.shape[-3], int) or own == 0:
        return x.shape[:-2]
    heads = query.shape[-3]
    if isinstance(heads, int) and heads > 1 and heads % own:
        raise Error(f"the {own} heads of {x!r} do not divide the {heads} of {query!r}")
    return (*x.shape[:-3], heads) if isinstance(heads, int) and heads > 1 else x.shape[:-2]


def attend(
    q: Any, k: Any, v: Any, mask: Any, is_causal: bool, scale: Any, batch: Sequence[Size], name: str
) -> tuple[Callable[..., Reduced], Callable[..., Value]]:
    """One element of the result, and a row's logsumexp, for operands with a shape and a type that can be indexed."""
    wide, (queries, depth), keys = compute_type(q.dtype), q.shape[-2:], k.shape[-2]
    if scale is None:
        scale = 1 / math.sqrt(max(depth, 1)) if isinstance(depth, int) else maths.rsqrt(cast(depth, wide))

    def read(x: Any, outer: Index, *inner: Value) -> Value:
        index = list(sizes.broadcast_index(x.shape[:-2], outer))
        if index and not sizes.same(x.shape[-3], 1) and not sizes.same(x.shape[-3], batch[-1]):
            index[-1] //= sizes.tidy(batch[-1] // x.shape[-3])  # several query heads share this one
        return x[(*index, *inner)]

    def similarity(*i: Value) -> Reduced:
        d = reduce_axis(depth, "d")
        return reducers.sum(convert(read(q, i[:-2], i[-2], d), wide) * convert(read(k, i[:-2], i[-1], d), wide), d)

    def score(*i: Value) -> Value:
        value, hidden = products[i] * cast(scale, wide), cast(-math.inf, wide)
        if mask is not None:
            entry = mask[sizes.broadcast_index(mask.shape, i)]
            value = maths.select(entry, value, hidden) if mask.dtype == BOOL else value + convert(entry, wide)
        return maths.select(i[-1] <= i[-2], value, hidden) if is_causal else value

    def weight(*i: Value) -> Value:
        """A query that may see no key gets zeros, not NaN."""
        return convert(maths.select(peak[i[:-1]] == -math.inf, 0, powers[i] / total[i[:-1]]), q.dtype)

    def logsumexp(*i: Value) -> Value:
        return maths.select(peak[i] == -math.inf, peak[i], peak[i] + maths.log(total[i]))

    j = reduce_axis(keys, "j")
    products = compute((*batch, queries, keys), similarity, f"{name}_products")
    scores = compute(products.shape, score, f"{name}_scores")
    peak = compute(scores.shape[:-1], lambda *i: reducers.max(scores[(*i, j)], j), f"{name}_max")
    powers = compute(scores.shape, lambda *i: maths.exp(scores[i] - peak[i[:-1]]), f"{name}_exp")
    total = compute(peak.shape, lambda *i: reducers.sum(powers[(*i, j)], j), f"{name}_sum")
    weights = compute(scores.shape, weight, f"{name}_weights")
    return lambda *i: reducers.sum(weights[(*i[:-1], j)] * read(v, i[:-2], j, i[-1]), j), logsumexp
