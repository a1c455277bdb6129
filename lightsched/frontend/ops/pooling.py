"""Pooling in 1, 2 or 3 dimensions, with PyTorch's rules. The default layout has channels first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from lightsched.frontend.builder import maths, reducers, sizes
from lightsched.frontend.builder.reducers import reduce_axis
from lightsched.frontend.builder.sizes import Size
from lightsched.frontend.builder.tensor import Reduced, Tensor, compute
from lightsched.frontend.combiners import identity
from lightsched.frontend.ops.pointwise import float_type, widened
from lightsched.frontend.ops.windows import Layout, Window, flat_index, is_inside, padded, per_dimension, windows
from lightsched.frontend.value import Value, cast, convert

Reducer = Callable[[Value, Any, Sequence[Value]], Reduced]  # from an element, the taps and the element's place


def pool_windows(
    x: Tensor, data: Layout, window: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool = False
) -> list[Window]:
    taps = [sizes.whole_number(size, "a window", 1) for size in per_dimension(window, x.ndim - 2, "the window")]
    slides = windows(data.unpack(x.shape)[2:], taps, taps if stride is None else stride, padding, dilation)
    return [*map(_with_partial_step, slides)] if ceil_mode else slides


def _with_partial_step(window: Window) -> Window:
    """Pad for one last window that overhangs the end, unless it would start beyond the data."""
    positions = (window.length + window.before + window.after - window.reach + window.stride - 1) // window.stride + 1
    positions = sizes.least(positions, (window.length + window.before - 1) // window.stride + 1)
    needed = (positions - 1) * window.stride + window.reach - window.length - window.before
    return attrs.evolve(window, after=sizes.tidy(needed))


def _without_idle_taps(window: Window) -> Window:
    """Leave out the taps that lie past the data at every position, as where a window is larger than the picture."""
    if not isinstance(end := window.before + window.length, int) or not isinstance(window.taps, int):
        return window
    idle = max(window.taps - max(-(-end // window.dilation), 1), 0)
    return attrs.evolve(window, taps=window.taps - idle, after=window.after - idle * window.dilation)


def _slide(x: Tensor, data: Layout, slides: list[Window], fill: Any, reducer: Reducer, name: str) -> Any:
    slides = [_without_idle_taps(each) if not sizes.surely_at_most(each.positions, 0) else each for each in slides]
    source = padded(x, data, slides, fill)
    taps = [reduce_axis(w.taps, f"r{d.lower()}") for w, d in zip(slides, data.spatial_letters, strict=True)]

    def element(*index: Value) -> Reduced:
        n, c, *position = data.unpack(index)
        at = [*map(Window.at, slides, position, taps)]
        return reducer(source[data.pack(n, c, *at)], taps, [p - w.before for p, w in zip(at, slides, strict=True)])

    return compute(data.pack(*data.unpack(x.shape)[:2], *(window.positions for window in slides)), element, name)


def _wide_sum(value: Value, axes: Any, _: Any) -> Reduced:
    return reducers.sum(widened(value), axes)


def _greatest(lengths: Sequence[Size], return_indices: bool) -> Reducer:
    """With `return_indices`, also where the first such value lies in its channel, or the last NaN."""
    count = sizes.product(lengths)
    dtype = "int32" if isinstance(count, int) and count < 2**31 else "int64"

    def with_index(value: Value, axes: Any, place: Sequence[Value]) -> Reduced:
        found = reducers.extreme_position(
            value, axes, is_inside(place, lengths), False, dtype, largest=True, last_nan=True
        )
        return Reduced((found.values[0], cast(flat_index(place, lengths), dtype).data), found.reduction, (0, 1))

    return with_index if return_indices else lambda value, axes, _: reducers.max(value, axes)


def max_pool(
    x: Tensor,
    window: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
    name: str = "max_pool",
    return_indices: bool = False,
) -> Any:
    """The greatest value in each window, and its index if asked. The stride defaults to the window."""
    data = Layout.of(x, layout)
    slides = pool_windows(x, data, window, stride, padding, dilation, ceil_mode)
    reducer = _greatest(data.unpack(x.shape)[2:], return_indices)
    return _slide(x, data, slides, Value(identity("max", x.dtype)), reducer, name)


def avg_pool(
    x: Tensor,
    window: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    layout: str | None = None,
    name: str = "avg_pool",
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window. The stride defaults to the window."""
    data = Layout.of(x, layout)
    geometry = x, data, window, stride, padding, 1
    total = _slide(x, data, pool_windows(*geometry, ceil_mode), 0, _wide_sum, f"{name}_sum")
    divisor = window_divisor(pool_windows(*geometry), ceil_mode, count_include_pad, divisor_override)
    return compute(total.shape, lambda *i: convert(total[i] / divisor(data.unpack(i)[2:]), float_type(x.dtype)), name)


def window_divisor(
    slides: Sequence[Window], ceil_mode: bool, count_include_pad: bool, override: int | None
) -> Callable[[Sequence[Value]], Any]:
    """What an average pool divides by at a position. `slides` have only the padding that was asked for."""

    def counted(w: Window, position: Value) -> Any:
        if count_include_pad and not ceil_mode:
            return w.taps
        low, high = (0, w.before + w.length + w.after) if count_include_pad else (w.before, w.before + w.length)
        return maths.minimum(w.at(position, w.taps), high) - maths.maximum(w.at(position, 0), low)

    return lambda position: sizes.product([*map(counted, slides, position)]) if override is None else override


def bin_at(position: Value, length: Any, bins: Any) -> tuple[Any, Any]:
    """Where a bin starts, and its width."""
    if sizes.same(length % bins, 0):
        return position * (length // bins), length // bins
    start = position * length // bins
    return start, ((position + 1) * length + bins - 1) // bins - start


def _bins(x: Tensor, data: Layout, size: Any, reducer: Reducer, name: str) -> Any:
    batch, channels, *lengths = data.unpack(x.shape)
    counts = per_dimension(size, len(lengths), "the output size")
    counts = tuple(n if isinstance(n, Value) else sizes.whole_number(n, "an output size", 1) for n in counts)

    def element(*index: Value) -> Reduced:
        n, c, *position = data.unpack(index)
        starts, widths = zip(*map(bin_at, position, lengths, counts), strict=True)
        taps = [reduce_axis(width, f"r{d.lower()}") for width, d in zip(widths, data.spatial_letters, strict=True)]
        place = [start + tap for start, tap in zip(starts, taps, strict=True)]
        return reducer(x[data.pack(n, c, *place)], taps, place)

    return compute(data.pack(batch, channels, *counts), element, name)


def adaptive_max_pool(
    x: Tensor, size: Any, layout: str | None = None, name: str = "adaptive_max_pool", return_indices: bool = False
) -> Any:
    """The greatest value in each of `size` bins per spatial dimension, and its index if asked."""
    data = Layout.of(x, layout)
    return _bins(x, data, size, _greatest(data.unpack(x.shape)[2:], return_indices), name)


def adaptive_avg_pool(x: Tensor, size: Any, layout: str | None = None, name: str = "adaptive_avg_pool") -> Tensor:
    """The mean of each of `size` bins per spatial dimension. A size of 1 is global pooling."""
    data = Layout.of(x, layout)
    total = _bins(x, data, size, _wide_sum, f"{name}_sum")

    def element(*index: Value) -> Value:
        bins = map(bin_at, *(data.unpack(items)[2:] for items in (index, x.shape, total.shape)))
        return convert(total[index] / sizes.product([width for _, width in bins]), float_type(x.dtype))

    return compute(total.shape, element, name)
