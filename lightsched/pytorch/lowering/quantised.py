"""Products of quantised operands. Scales and a bias meet the float32 sum, which is then rounded once."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import attrs

from lightsched import te
from lightsched.frontend.builder.sizes import Size, product, same
from lightsched.frontend.builder.tensor import Tensor
from lightsched.frontend.ops.microscaling import BlockFormat
from lightsched.frontend.value import Value, convert
from lightsched.ir.dtypes import FP8
from lightsched.pytorch.fakes import Unsupported
from lightsched.pytorch.lowering.arrays import Array, reshaped, resized
from lightsched.pytorch.lowering.table import Call, aten, lowers

_BLOCK = 128
# Of torch.nn.functional's ScalingType and SwizzleType.
_TENSOR_AND_ROW_RECIPES = ([0], [1])
_MICROSCALED_RECIPES = ([3], [2], [2, 0])  # blocks of 32, of 16, and of 16 with a scale for the tensor
_IN_TILES = 1


def _scale_at(scale: Array, shape: Sequence[Size], index: Sequence[Any]) -> Value:
    """Along each dimension there is one scale for all, one for each, or one for each block."""
    if scale.ndim != 2:
        return scale[[0] * scale.ndim]
    places = zip(scale.shape, shape, index, strict=True)
    return scale[[0 if same(count, 1) else i if same(count, size) else i // _BLOCK for count, size, i in places]]


def _has_known_blocks(scale: Array, shape: Sequence[Size]) -> bool:
    if scale.ndim != 2:
        return all(same(count, 1) for count in scale.shape)
    counts = ((1, size, (size + _BLOCK - 1) // _BLOCK) for size in shape)
    return all(any(same(count, each) for each in known) for count, known in zip(scale.shape, counts, strict=True))


@lowers(aten._scaled_mm.default)
def _scaled_product(
    call: Call, a: Array, b: Array, a_scale: Array, b_scale: Array, bias: Array | None, result_scale: Any, *_: Any
) -> Tensor:
    if result_scale is not None and call.dtype in FP8:  # for other types, PyTorch ignores it
        raise Unsupported("with scale_result, whose meaning depends on the device")
    if a_scale.dtype != "float32":
        return _microscaled_product(call, a, b, [a_scale], [b_scale], bias)
    if a.dtype not in FP8 or b.dtype not in FP8:
        raise Unsupported("of fp4 with float32 scales")
    depth = a.shape[1] if isinstance(a.shape[1], int) else b.shape[0]
    a, b = resized(a, {1: depth}), resized(b, {0: depth})
    if not (_has_known_blocks(a_scale, a.shape) and _has_known_blocks(b_scale, b.shape)):
        raise Unsupported(f"with scales that are not for the tensor, for rows or for blocks of {_BLOCK}")
    k = te.reduce_axis(depth, "k")
    has_blocks = any(s.ndim == 2 and not same(s.shape[d], 1) for s, d in ((a_scale, 1), (b_scale, 0)))

    def scale(i: Value, j: Value, k: Any) -> Value:
        return _scale_at(a_scale, a.shape, (i, k)) * _scale_at(b_scale, b.shape, (k, j))

    # Inside the sum, not in stages of their own, which the launch that quantises an operand would store in float32.
    def term(i: Value, j: Value) -> Any:
        left, right = convert(a[i, k], "float32"), convert(b[k, j], "float32")
        if has_blocks:
            left, right = left * _scale_at(a_scale, a.shape, (i, k)), right * _scale_at(b_scale, b.shape, (k, j))
        summed = te.sum(left * right, k)  # on a GPU, eager's comes from fp8 tensor cores too
        return attrs.evolve(summed, reduction=attrs.evolve(summed.reduction, is_coarse=True))

    sums = te.compute(call.shape, term, f"{call.name}_sum")

    def element(i: Value, j: Value) -> Value:
        total = sums[i, j] if has_blocks else sums[i, j] * scale(i, j, 0)
        return convert(total if bias is None else total + _flat(bias, call)[j,], call.dtype)

    return call.compute(element)


def _microscaled_product(
    call: Call, a: Array, b: Array, a_scales: Sequence[Array], b_scales: Sequence[Array], bias: Array | None
) -> Tensor:
    """Each side's first scales are in cuBLAS's tiles. Any others are for the whole tensor."""
    width = a.shape[1] if isinstance(a.shape[1], int) else b.shape[0]
    sides = []
    for codes, (scales, *_), name in (a, a_scales, "a"), (b.permuted((1, 0)), b_scales, "b"):
        form = BlockFormat(codes.dtype, scales.dtype, width)
        if not form.is_known or (a.dtype in FP8) != (b.dtype in FP8):
            raise Unsupported("with types that are not those of MXFP8, MXFP4 or NVFP4")
        count, wanted = product(scales.shape), form.tiled_size(codes.shape[0])
        if isinstance(count, int) and isinstance(wanted, int) and count != wanted:
            raise Unsupported(f"with {count} scales for {name}, where its tiles of 128 x 4 have {wanted}")
        tiles = resized(reshaped(scales, (count,), f"{call.name}_{name}_scales"), {0: wanted})
        sides.append((form, resized(codes, {1: width}), tiles))
    k = te.reduce_axis(form.terms, "k")

    def value(row: Value, form: BlockFormat, codes: Array, tiles: Array) -> Value:
        return form.value(lambda place: codes[row, place], form.tiled_scale(tiles, row, k), k)

    sums = te.compute(call.shape, lambda i, j: te.sum(value(i, *sides[0]) * value(j, *sides[1]), k), f"{call.name}_sum")

    def element(i: Value, j: Value) -> Value:
        scales = [scale[[0] * scale.ndim] for scale in (*a_scales[1:], *b_scales[1:])]
        total = sums[i, j] * functools.reduce(operator.mul, scales) if scales else sums[i, j]
        return convert(total if bias is None else total + _flat(bias, call)[j,], call.dtype)

    return call.compute(element)


def _flat(bias: Array, call: Call) -> Array:
    return reshaped(bias, call.shape[1:], f"{call.name}_bias")


if hasattr(aten, "_scaled_mm_v2"):  # which torch.nn.functional.scaled_mm calls

    @lowers(aten._scaled_mm_v2.default)
    def _scaled_by_recipes(call: Call, a: Array, b: Array, *options: Any) -> Tensor:
        a_scales, a_recipe, a_swizzle, b_scales, b_recipe, b_swizzle, bias, _, contracted, _ = options
        if list(a_recipe) in _MICROSCALED_RECIPES and a_recipe == b_recipe and not contracted:
            if [*a_swizzle[:1], *b_swizzle[:1]] != [_IN_TILES] * 2:
                raise Unsupported("with block scales that are not SWIZZLE_32_4_4")
            return _microscaled_product(call, a, b, a_scales, b_scales, bias)
        if list(a_recipe) not in _TENSOR_AND_ROW_RECIPES or list(b_recipe) not in _TENSOR_AND_ROW_RECIPES or contracted:
            raise Unsupported("with a recipe for blocks of 128, or with contraction_dim")
        return _scaled_product(call, a, b, a_scales[0], b_scales[0], bias, None)


@lowers(aten._weight_int8pack_mm.default)
def _int8_weights_product(call: Call, x: Array, weight: Array, scales: Array) -> Tensor:
    x, k = resized(x, {1: weight.shape[1]}), te.reduce_axis(weight.shape[1], "k")

    def term(i: Value, j: Value) -> Any:
        return te.sum(convert(x[i, k], "float32") * convert(weight[j, k], "float32"), k)

    sums = te.compute(call.shape, term, f"{call.name}_sum")
    return call.compute(lambda i, j: convert(sums[i, j] * scales[j,], call.dtype))
