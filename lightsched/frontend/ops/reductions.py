"""Reductions over some axes of a tensor. `axis` is one, several, or None for all."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

from lightsched.errors import Error
from lightsched.frontend.builder import maths, reducers, sizes
from lightsched.frontend.builder.tensor import Tensor, check_tensor, compute
from lightsched.frontend.ops.pointwise import float_type, widened
from lightsched.frontend.value import Value, as_dtype, convert, describe
from lightsched.ir import dtypes

Index = tuple[Any, ...]


class Rows:
    """A tensor's elements, in rows that run along some of its axes."""

    def __init__(self, x: Tensor, axis: Any) -> None:
        self.shape = check_tensor(x).shape
        self.axes = sorted(sizes.normalise_axes(axis, x.ndim))
        self.length = sizes.product([x.shape[d] for d in self.axes])

    def row_of(self, index: Index) -> Index:
        return tuple(i for d, i in enumerate(index) if d not in self.axes)

    def per_row(self, function: Callable[[Index], Any], name: str, keepdims: bool = False) -> Tensor:
        """One value for each row, from the row's index."""
        if not keepdims:
            return compute(self.row_of(self.shape), lambda *i: function(i), name)
        shape = [1 if d in self.axes else size for d, size in enumerate(self.shape)]
        return compute(shape, lambda *i: function(self.row_of(i)), name)

    def reduce(self, reducer: Any, element: Callable[[Index], Any], name: str, keepdims: bool = False) -> Tensor:
        """Reduce each row of `element(index)`."""
        reduced = {d: reducers.reduce_axis(self.shape[d], f"k{d}") for d in self.axes}

        def fold(row: Index) -> Any:
            kept = iter(row)
            index = tuple(reduced[d] if d in reduced else next(kept) for d in range(len(self.shape)))
            return reducer(element(index), list(reduced.values()))

        return self.per_row(fold, name, keepdims)


def _accumulate(reducer: Any, x: Tensor, axis: Any, keepdims: bool, dtype: Any, name: str) -> Tensor:
    narrow = check_tensor(x).dtype not in dtypes.FLOATS and dtypes.size_of(x.dtype) < 4
    dtype = as_dtype(dtype) if dtype is not None else "int32" if narrow else x.dtype
    return Rows(x, axis).reduce(reducer, lambda i: convert(x[i], dtype), name, keepdims)


def sum(x: Tensor, axis: Any = None, keepdims: bool = False, dtype: Any = None, name: str = "sum") -> Tensor:
    """The sum. By default bool and integers narrower than 32 bits give int32."""
    return _accumulate(reducers.sum, x, axis, keepdims, dtype, name)


def prod(x: Tensor, axis: Any = None, keepdims: bool = False, dtype: Any = None, name: str = "prod") -> Tensor:
    """The product, typed as `sum` is."""
    return _accumulate(reducers.prod, x, axis, keepdims, dtype, name)


def max(x: Tensor, axis: Any = None, keepdims: bool = False, name: str = "max") -> Tensor:
    """The greatest value, or NaN if there is one."""
    return Rows(x, axis).reduce(reducers.max, x.__getitem__, name, keepdims)


def min(x: Tensor, axis: Any = None, keepdims: bool = False, name: str = "min") -> Tensor:
    """The least value, or NaN if there is one."""
    return Rows(x, axis).reduce(reducers.min, x.__getitem__, name, keepdims)


def any(x: Tensor, axis: Any = None, keepdims: bool = False, name: str = "any") -> Tensor:
    """Whether some value is not zero."""
    return Rows(x, axis).reduce(reducers.any, x.__getitem__, name, keepdims)


def all(x: Tensor, axis: Any = None, keepdims: bool = False, name: str = "all") -> Tensor:
    """Whether no value is zero."""
    return Rows(x, axis).reduce(reducers.all, x.__getitem__, name, keepdims)


def argmax(
    x: Tensor, axis: Any = None, keepdims: bool = False, last: bool = False, dtype: Any = "int64", name: str = "argmax"
) -> Tensor:
    """The position of the first greatest value, or of the `last`. NaN counts as the greatest."""
    return Rows(x, axis).reduce(partial(reducers.argmax, last=last, dtype=dtype), x.__getitem__, name, keepdims)


def argmin(
    x: Tensor, axis: Any = None, keepdims: bool = False, last: bool = False, dtype: Any = "int64", name: str = "argmin"
) -> Tensor:
    """The position of the first least value, or of the `last`. NaN counts as the least."""
    return Rows(x, axis).reduce(partial(reducers.argmin, last=last, dtype=dtype), x.__getitem__, name, keepdims)


def mean(x: Tensor, axis: Any = None, keepdims: bool = False, name: str = "mean") -> Tensor:
    """The mean. The sum is kept in float32 or wider."""
    rows = Rows(x, axis)
    total = rows.reduce(reducers.sum, lambda i: widened(x[i]), f"{name}_sum")
    return rows.per_row(lambda row: convert(total[row] / rows.length, float_type(x.dtype)), name, keepdims)


def moments(rows: Rows, x: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """Each row's mean, and its sum of squared deviations: two passes, for accuracy."""
    total = rows.reduce(reducers.sum, lambda i: widened(x[i]), f"{name}_sum")
    centre = rows.per_row(lambda row: total[row] / rows.length, f"{name}_mean")
    return centre, rows.reduce(reducers.sum, lambda i: (widened(x[i]) - centre[rows.row_of(i)]) ** 2, f"{name}_squares")


def variance(
    x: Tensor, axis: Any = None, keepdims: bool = False, correction: int = 0, name: str = "variance"
) -> Tensor:
    """The sum of squared deviations over the count less `correction`."""
    return variance_and_mean(x, axis, keepdims, correction, name)[0]


def variance_and_mean(x: Tensor, axis: Any, keepdims: bool, correction: int, name: str) -> tuple[Tensor, Tensor]:
    if not isinstance(correction, Real | Value):
        raise Error(f"correction must be a number, not {describe(correction)}")
    rows = Rows(x, axis)
    (centre, squares), count = moments(rows, x, name), maths.maximum(rows.length - correction, 0)
    spread = rows.per_row(lambda row: convert(squares[row] / count, float_type(x.dtype)), name, keepdims)
    return spread, rows.per_row(lambda row: convert(centre[row], spread.dtype), f"{name}_centre", keepdims)
