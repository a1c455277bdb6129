"""Matrix products and convolutions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from lightsched.errors import Error
from lightsched.frontend.builder import maths, reducers, sizes
from lightsched.frontend.builder.reducers import reduce_axis
from lightsched.frontend.builder.sizes import Size
from lightsched.frontend.builder.tensor import SYNTAX, Reduced, Tensor, check_tensor, compute, elementwise
from lightsched.frontend.ops.windows import Layout, padded, per_dimension, windows
from lightsched.frontend.value import Value, as_dtype, as_value, convert, promote
from lightsched.ir import dtypes


def sum_of_products(a: Value, b: Value, axes: Any, out_dtype: Any) -> Reduced:
    """Integers narrower than 32 bits accumulate in int32 unless told otherwise."""
    dtype = promote(a.dtype, b.dtype)
    if out_dtype is not None:
        dtype = as_dtype(out_dtype)
    elif dtype not in dtypes.FLOATS and dtypes.size_of(dtype) < 4:
        dtype = "int32"
    return reducers.sum(convert(a, dtype) * convert(b, dtype), axes)


def matmul(
    a: Tensor,
    b: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: Any = None,
    name: str = "matmul",
) -> Tensor:
    """NumPy's matmul: leading dimensions broadcast, and either operand may be a vector."""
    a, b = check_tensor(a, 1 + bool(transpose_a)), check_tensor(b, 1 + bool(transpose_b))
    *rows, depth = a.shape[-2:][:: -1 if transpose_a else 1]
    other_depth, *columns = b.shape[-2:][:: -1 if transpose_b else 1]
    sizes.require_same(depth, other_depth, f"the inner sizes of {a!r} and {b!r}")
    batch = sizes.broadcast_shapes([a.shape[:-2], b.shape[:-2]])
    k = reduce_axis(depth, "k")

    def element(*index: Value) -> Reduced:
        outer, inner = index[: len(batch)], index[len(batch) :]
        in_a = (*inner[: len(rows)], k)[:: -1 if transpose_a else 1]
        in_b = (k, *inner[len(rows) :])[:: -1 if transpose_b else 1]
        left = a[sizes.broadcast_index(a.shape[:-2], outer) + in_a]
        return sum_of_products(left, b[sizes.broadcast_index(b.shape[:-2], outer) + in_b], k, out_dtype)

    return compute((*batch, *rows, *columns), element, name)


def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None, out_dtype: Any = None, name: str = "dense") -> Tensor:
    """`x @ weight.T + bias`, for a weight of shape (outputs, inputs)."""
    product = matmul(x, weight, transpose_b=True, out_dtype=out_dtype, name=name)
    return product if bias is None else elementwise(operator.add, f"{name}_bias", product, bias)


def grouped_mm(
    x: Tensor, weights: Tensor, ends: Tensor, transpose_b: bool = False, out_dtype: Any = None, name: str = "grouped_mm"
) -> Tensor:
    """Each row of `x` times `weights[g]`, for the first g whose `ends[g]` lies past the row; or else times zeros."""
    if (check_tensor(x).ndim, check_tensor(weights).ndim, check_tensor(ends).ndim) != (2, 3, 1):
        raise Error(f"grouped_mm takes a matrix, a stack of matrices and a vector, not {x!r}, {weights!r} and {ends!r}")
    if ends.dtype not in dtypes.INTEGERS:
        raise Error(f"the ends of the groups must be integers, not {ends.dtype}")
    depth, columns = weights.shape[1:][:: -1 if transpose_b else 1]
    sizes.require_same(x.shape[1], depth, f"the inner sizes of {x!r} and {weights!r}")
    sizes.require_same(weights.shape[0], ends.shape[0], f"the numbers of groups in {weights!r} and {ends!r}")
    g, k = reduce_axis(ends.shape[0], "g"), reduce_axis(depth, "k")

    def group_of(i: Value) -> Reduced:
        return reducers.min(convert(g, "int32"), g, convert(i, "int64") < ends[g], convert(ends.shape[0], "int32"))

    groups = compute(x.shape[:1], group_of, f"{name}_runs")

    def element(i: Value, j: Value) -> Reduced:
        return sum_of_products(x[i, k], weights[(groups[i], *(k, j)[:: -1 if transpose_b else 1])], k, out_dtype)

    return compute((x.shape[0], columns), element, name)


def _layouts(x: Tensor, weight: Tensor, layout: Any, kernel_layout: Any, leading: str) -> tuple[Layout, Layout]:
    """By default the weight's layout mirrors the data's: OIHW goes with NCHW, and OHWI with NHWC."""
    data = Layout.of(x, layout)
    if check_tensor(weight).ndim != x.ndim:
        raise Error(f"the weight must have {x.ndim} dimensions, as the data has, but is {weight!r}")
    return data, Layout.of(weight, kernel_layout or data.letters.translate(str.maketrans("NC", leading)), "OI")


def _per_group(channels: Size, groups: int, what: str) -> Size:
    if isinstance(channels, int) and channels % groups:
        raise Error(f"{channels} {what} channels do not divide into {groups} groups")
    return sizes.tidy(channels // groups)


def _convolution(rank: int) -> Callable[..., Tensor]:
    def convolve(
        x: Tensor,
        weight: Tensor,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        layout: str | None = None,
        kernel_layout: str | None = None,
        out_dtype: Any = None,
        name: str = f"conv{rank}d",
    ) -> Tensor:
        """Cross-correlation, as in every deep learning framework. The default layout has channels first."""
        if check_tensor(x).ndim != rank + 2:
            raise Error(f"conv{rank}d needs data of {rank + 2} dimensions, not {x!r}")
        data, kernel = _layouts(x, weight, layout, kernel_layout, "OI")
        batch, channels, *lengths = data.unpack(x.shape)
        filters, depth, *taps = kernel.unpack(weight.shape)
        per_group = _per_group(filters, sizes.whole_number(groups, "groups", 1), "output")
        sizes.require_same(channels, depth * groups, f"the channels of {x!r} and of {groups} group(s) of {weight!r}")
        slides = windows(lengths, taps, stride, padding, dilation)
        source = padded(x, data, slides, 0)
        c = reduce_axis(depth, "rc")
        offsets = [reduce_axis(size, f"r{d.lower()}") for size, d in zip(taps, data.spatial_letters, strict=True)]

        def element(*index: Value) -> Reduced:
            n, f, *position = data.unpack(index)
            channel = f // per_group * depth + c if groups > 1 else c
            at = [window.at(p, r) for window, p, r in zip(slides, position, offsets, strict=True)]
            axes = [axis for axis in data.pack(None, c, *offsets) if axis is not None]
            left, right = source[data.pack(n, channel, *at)], weight[kernel.pack(f, c, *offsets)]
            return sum_of_products(left, right, axes, out_dtype)

        return compute(data.pack(batch, filters, *(window.positions for window in slides)), element, name)

    convolve.__name__ = convolve.__qualname__ = f"conv{rank}d"
    return convolve


conv1d, conv2d, conv3d = _convolution(1), _convolution(2), _convolution(3)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str | None = None,
    kernel_layout: str | None = None,
    out_dtype: Any = None,
    name: str = "conv_transpose",
) -> Tensor:
    """Transposed convolution in 1, 2 or 3 dimensions. The weight is IOHW for NCHW data, and IHWO for NHWC."""
    data, kernel = _layouts(x, weight, layout, kernel_layout, "IO")
    batch, channels, *lengths = data.unpack(x.shape)
    per_group, weight_channels, *taps = kernel.unpack(weight.shape)
    sizes.require_same(channels, weight_channels, f"the channels of {x!r} and the inputs of {weight!r}")
    depth = _per_group(channels, sizes.whole_number(groups, "groups", 1), "input")
    if isinstance(padding, str):
        raise Error(f"a transposed convolution's padding must be widths, not {padding!r}")
    slides = windows(lengths, taps, stride, padding, dilation)
    extra = per_dimension(output_padding, len(slides), "output_padding")
    outputs = [(w.length - 1) * w.stride + w.reach - w.before - w.after + e for w, e in zip(slides, extra, strict=True)]

    # Spread the data out by the stride; an ordinary convolution with the flipped weight does the rest.
    def spread(*index: Value) -> Value:
        n, c, *position = data.unpack(index)
        inside, source = as_value(True), []
        for window, p in zip(slides, position, strict=True):
            at = p - (window.reach - 1 - window.before)
            inside = inside & (at >= 0) & (at <= (window.length - 1) * window.stride)
            inside = inside & (at % window.stride == 0) if window.stride > 1 else inside
            source.append(at // window.stride)
        return maths.if_then_else(inside, x[data.pack(n, c, *source)], convert(0, x.dtype))

    spread_lengths = [size + window.reach - 1 for size, window in zip(outputs, slides, strict=True)]
    source = compute(data.pack(batch, channels, *spread_lengths), spread, "spread_input")
    c = reduce_axis(depth, "rc")
    offsets = [reduce_axis(size, f"r{d.lower()}") for size, d in zip(taps, data.spatial_letters, strict=True)]

    def element(*index: Value) -> Reduced:
        n, f, *position = data.unpack(index)
        channel, own = (f // per_group * depth + c, f % per_group) if groups > 1 else (c, f)
        at = [p + r * window.dilation for window, p, r in zip(slides, position, offsets, strict=True)]
        flipped = [window.taps - 1 - r for window, r in zip(slides, offsets, strict=True)]
        axes = [axis for axis in data.pack(None, c, *offsets) if axis is not None]
        left, right = source[data.pack(n, channel, *at)], weight[kernel.pack(own, channel, *flipped)]
        return sum_of_products(left, right, axes, out_dtype)

    return compute(data.pack(batch, per_group * groups, *outputs), element, name)


SYNTAX["@"] = matmul
