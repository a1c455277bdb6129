"""The scans, sorts and sampling, which LegalizeOps leaves as operators, written with the builder."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lightsched.errors import Error
from lightsched.frontend.builder import reducers, sizes
from lightsched.frontend.builder.tensor import Tensor, check_tensor, compute
from lightsched.frontend.ops import layout, scans, sorting
from lightsched.frontend.tvmscript.expressions import element_type
from lightsched.frontend.value import Value, cast, describe


def _as_type(x: Tensor, dtype: Any) -> Tensor:
    return x if dtype in (None, "", "void") else x.astype(element_type(dtype))


def _scan(running: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def scan(data: Tensor, axis: Any = None, dtype: Any = None, exclusive: Any = False) -> Tensor:
        if axis is None:
            data, axis = layout.reshape(data, [sizes.product(data.shape)]), 0
        return running(_as_type(data, dtype), axis, bool(exclusive))

    return scan


def _sort(x: Tensor, axis: Any = -1, descending: Any = False) -> Tensor:
    return sorting.sort(x, axis, bool(descending))


def _argsort(data: Tensor, axis: Any = -1, descending: Any = False, dtype: Any = "int32") -> Tensor:
    return _as_type(sorting.argsort(data, axis, bool(descending)), dtype)


def _topk(
    data: Tensor, k: Any = 1, axis: Any = -1, ret_type: Any = "both", largest: Any = True, dtype: Any = "int32"
) -> Tensor | tuple[Tensor, ...]:
    if ret_type not in ("both", "values", "indices"):
        raise Error(f'ret_type must be "both", "values" or "indices", not {describe(ret_type)}')
    axis = sizes.normalise_axis(axis, data.ndim)
    count = data.shape[axis] if isinstance(k, int) and k < 1 else k

    def padded(x: Tensor) -> Tensor:
        """Relax promises `k` elements even where a symbolic axis turns out shorter."""
        is_full = sizes.same(x.shape[axis], count)
        return x if is_full else compute(layout.replaced(x.shape, axis, count), lambda *index: x[index], "padded")

    values, indices = map(padded, sorting.topk(data, count, axis, bool(largest)))
    indices = _as_type(indices, dtype)
    return (values, indices) if ret_type == "both" else values if ret_type == "values" else indices


def _multinomial(prob: Tensor, uniform_sample: Any, sample_indices: Any, dtype: Any = "int64") -> Tensor:
    """For each draw, the first entry of its row at which the running total exceeds it, or else the last."""
    draws, rows = check_tensor(uniform_sample), check_tensor(sample_indices)
    if prob.ndim != 2 or any(each.ndim != 2 or not sizes.same(each.shape[1], 1) for each in (draws, rows)):
        raise Error(f"expected a matrix and two columns, not {prob!r}, {draws!r} and {rows!r}")
    totals = scans.cumsum(prob, 1)

    def first(draw: Value, _: Value) -> Any:
        k, row = reducers.reduce_axis(prob.shape[1]), rows[draw, 0]
        # Totals are rounded, so one may rise at an entry that cannot be drawn.
        crosses = (draws[draw, 0] < totals[row, k]) & (prob[row, k] > 0)
        return reducers.min(cast(k, "int32"), k, where=crosses, init=prob.shape[1] - 1)

    return _as_type(compute(draws.shape, first, "sample"), dtype)


OPERATORS: dict[str, Callable[..., Any]] = {
    "cumsum": _scan(scans.cumsum),
    "cumprod": _scan(scans.cumprod),
    "sort": _sort,
    "argsort": _argsort,
    "topk": _topk,
    "multinomial_from_uniform": _multinomial,
}
