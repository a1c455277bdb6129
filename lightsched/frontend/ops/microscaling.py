"""MXFP8, MXFP4 and NVFP4: codes of 8 or 4 bits, with a scale for each short block of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from lightsched.errors import Error
from lightsched.frontend.builder import sizes
from lightsched.frontend.builder.sizes import Size
from lightsched.frontend.builder.tensor import Tensor, check_tensor, compute
from lightsched.frontend.value import Value, as_dtype, as_index, convert
from lightsched.ir import minifloats
from lightsched.ir.dtypes import FLOATS, FP8
from lightsched.ir.expr import Expr, cast, unary
from lightsched.ir.minifloats import MX_BLOCK, NVFP4_BLOCK, TILE_BLOCKS, TILE_BYTES, TILE_ROWS

_BLOCKS = {"uint8": MX_BLOCK, "float8_e4m3fn": NVFP4_BLOCK}


@attrs.frozen
class BlockFormat:
    """The types of the codes and the scales, and the elements in a row of codes."""

    codes: str
    scales: str
    width: Size

    @property
    def is_known(self) -> bool:
        return self.scales in _BLOCKS and (self.codes == "uint8" or (self.codes in FP8 and self.scales == "uint8"))

    @property
    def block(self) -> int:
        return _BLOCKS[self.scales]

    @property
    def terms(self) -> Size:
        return sizes.tidy(self.width * (1 if self.codes in FP8 else 2))

    @property
    def blocks(self) -> Size:
        return _ceil_div(self.terms, self.block)

    def tiled_size(self, rows: Size) -> Size:
        return sizes.tidy(_ceil_div(rows, TILE_ROWS) * _ceil_div(self.blocks, TILE_BLOCKS) * TILE_BYTES)

    def tiled_scale(self, scales: Any, row: Value, k: Value) -> Value:
        """From a vector of tiles. As in cuBLAS, an e4m3 scale has no sign."""
        tiles = sizes.extent_of(_ceil_div(self.blocks, TILE_BLOCKS))
        scale: Value = scales[Value(minifloats.tiled_offset(as_index(row), as_index(k // self.block), tiles)),]
        return scale if self.scales == "uint8" else Value(unary("abs", scale.data))

    def value(self, code_at: Callable[[Value], Value], scale: Value, k: Value) -> Value:
        """Term `k` of a row, as float32."""
        code: Expr = code_at(k if self.codes in FP8 else k // 2).data
        code = code if self.codes in FP8 else minifloats.e2m1_value(minifloats.nibble(code, as_index(k % 2)))
        factor = minifloats.e8m0_value(scale.data) if self.scales == "uint8" else scale.data
        return Value(cast(code, "float32") * cast(factor, "float32"))


def _ceil_div(size: Size, divisor: int) -> Size:
    return sizes.tidy((size + (divisor - 1)) // divisor)


def dequantize_blocks(codes: Tensor, scales: Tensor, dtype: Any = "float32", name: str = "dequantize") -> Tensor:
    """MXFP8, MXFP4 or NVFP4 along the last axis.

    `codes` are fp8, or uint8 with two e2m1 in each, the first in the low half. `scales` are uint8, an e8m0 for each
    32 terms, or e4m3, one for each 16 of fp4. They lie as the codes do, or for a matrix in a vector of cuBLAS's tiles.
    """
    if check_tensor(codes).ndim == 0 or as_dtype(dtype) not in FLOATS:
        raise Error(f"dequantize_blocks makes floats from rows of codes, not {as_dtype(dtype)} from {codes!r}")
    *outer, width = codes.shape
    form = BlockFormat(codes.dtype, check_tensor(scales).dtype, width)
    if not form.is_known:
        raise Error(f"{codes!r} and {scales!r} must be fp8 and uint8, uint8 and uint8, or uint8 and float8_e4m3fn")
    is_tiled = (codes.ndim, scales.ndim) == (2, 1)
    wanted: Sequence[Size] = [form.tiled_size(outer[0])] if is_tiled else [*outer, form.blocks]
    if scales.ndim != len(wanted) or not all(map(sizes.same, scales.shape, wanted)):
        raise Error(f"the scales of {codes!r} must have the shape {tuple(wanted)}, but are {scales!r}")

    def element(*index: Value) -> Value:
        *row, k = index
        scale = form.tiled_scale(scales, row[0], k) if is_tiled else scales[(*row, k // form.block)]
        return convert(form.value(lambda place: codes[(*row, place)], scale, k), as_dtype(dtype))

    return compute((*outer, form.terms), element, name)
