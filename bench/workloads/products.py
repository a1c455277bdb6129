"""Matrix products: plain, quantised, gated and grouped."""

from __future__ import annotations

import math
from typing import Any

import attrs

from bench.workloads.workload import Shape, Workload, product_operations
from lightsched import ops, te


@attrs.frozen
class Gemm(Workload):
    """relu(x @ w + bias). In `layout`, "t" marks an operand that is stored transposed."""

    m: int
    n: int
    k: int
    layout: str = "nt"
    dtype: str = "float16"
    batch: Shape = ()

    @property
    def operations(self) -> int:
        return product_operations(math.prod(self.batch), self.m, self.n, self.k)

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        transpose_x, transpose_w = (letter == "t" for letter in self.layout)
        total, result = ("int32", "int32") if self.dtype == "int8" else ("float32", self.dtype)
        x = te.placeholder(self.batch + ((self.k, self.m) if transpose_x else (self.m, self.k)), self.dtype, "x")
        w = te.placeholder(self.batch + ((self.n, self.k) if transpose_w else (self.k, self.n)), self.dtype, "w")
        bias = te.placeholder((self.n,), result, "bias")
        product = ops.matmul(x, w, transpose_x, transpose_w, out_dtype=total)
        out = te.compute(product.shape, lambda *i: te.maximum(product[i].astype(result) + bias[i[-1]], 0), "bias_relu")
        return [x, w, bias], out


@attrs.frozen
class DenseAdd(Workload):
    """x @ w.T + residual in float16."""

    m: int
    n: int
    k: int

    @property
    def operations(self) -> int:
        return product_operations(1, self.m, self.n, self.k)

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        x, w = te.placeholder((self.m, self.k), "float16", "x"), te.placeholder((self.n, self.k), "float16", "w")
        residual = te.placeholder((self.m, self.n), "float16", "residual")
        return [x, w, residual], ops.dense(x, w) + residual


@attrs.frozen
class Int4Gemm(Workload):
    """x @ w.T, where w is 4-bit fields, eight to a word, less ZERO_POINT and times one scale for each GROUP."""

    GROUP = 32
    ZERO_POINT = 7

    m: int
    n: int
    k: int

    @property
    def operations(self) -> int:
        return product_operations(1, self.m, self.n, self.k)

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        x = te.placeholder((self.m, self.k), "float16", "x")
        packed = te.placeholder((self.n, self.k // 8), "uint32", "packed")
        scale = te.placeholder((self.n, self.k // self.GROUP), "float16", "scale")
        return [x, packed, scale], ops.dense(x, ops.dequantize_packed(packed, scale, self.ZERO_POINT))


@attrs.frozen
class GgufGemm(Workload):
    """x @ w.T, where w is Q4_0's blocks. Two bits of each scale's exponent are cleared, so that any bytes will do."""

    SCALE_MASK = 0xAF

    m: int
    n: int
    k: int

    @property
    def operations(self) -> int:
        return product_operations(1, self.m, self.n, self.k)

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        x = te.placeholder((self.m, self.k), "float16", "x")
        blocks = te.placeholder((self.n, self.k // 32, 18), "uint8", "blocks")

        def weight(j: Any, k: Any) -> Any:
            low, high, pair = (blocks[j, k // 32, place].astype("int32") for place in (0, 1, 2 + k % 16))
            scale = te.reinterpret((low | (high & self.SCALE_MASK) << 8).astype("uint16"), "float16")
            return (te.if_then_else(k % 32 < 16, pair & 15, pair >> 4) - 8).astype("float16") * scale

        return [x, blocks], ops.dense(x, te.compute((self.n, self.k), weight, "w"))


@attrs.frozen
class ScaledGemm(Workload):
    """x @ w.T for 8-bit weights, times a scale for each row and one for each column, in bfloat16."""

    m: int
    n: int
    k: int
    x_type: str
    w_type: str

    @property
    def operations(self) -> int:
        return product_operations(1, self.m, self.n, self.k)

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        x, w = te.placeholder((self.m, self.k), self.x_type, "x"), te.placeholder((self.n, self.k), self.w_type, "w")
        rows, columns = (
            te.placeholder((self.m, 1), "float32", "rows"),
            te.placeholder((1, self.n), "float32", "columns"),
        )
        product = ops.dense(x, w, out_dtype="int32" if self.x_type == "int8" else "float32")
        return [x, w, rows, columns], ops.cast(product * rows * columns, "bfloat16")


@attrs.frozen
class BlockScaledGemm(Workload):
    """x @ w.T in bfloat16, for fp8 operands whose rows have a scale for each block of K."""

    m: int
    n: int
    k: int
    block: int

    @property
    def operations(self) -> int:
        return product_operations(1, self.m, self.n, self.k)

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        def operand(name: str, rows: int) -> tuple[te.Tensor, te.Tensor, te.Tensor]:
            codes = te.placeholder((rows, self.k), "float8_e4m3fn", name)
            scales = te.placeholder((rows, self.k // self.block), "float32", f"{name}_scales")
            scaled = te.compute(codes.shape, lambda i, k: codes[i, k].astype("float32") * scales[i, k // self.block])
            return codes, scales, scaled

        (x, p, left), (w, q, right) = operand("x", self.m), operand("w", self.n)
        return [x, w, p, q], ops.cast(ops.dense(left, right), "bfloat16")


@attrs.frozen
class MicroscaledGemm(Workload):
    """x @ w.T in bfloat16, with scales in cuBLAS's tiles. With `only_weights`, x is bfloat16 and scales lie in rows."""

    m: int
    n: int
    k: int
    format: str  # "mxfp8", "mxfp4" or "nvfp4"
    only_weights: bool = False

    @property
    def operations(self) -> int:
        return product_operations(1, self.m, self.n, self.k)

    @property
    def block(self) -> int:
        return 16 if self.format == "nvfp4" else 32

    def _scales(self, rows: int) -> tuple[int, ...]:
        return (rows, self.k // self.block) if self.only_weights else (-(-rows // 128) * 128 * self.k // self.block,)

    def fixed_inputs(self) -> dict[str, list[int]]:
        """Random bytes would span all of float32."""
        sides = {"w": self.n} if self.only_weights else {"x": self.m, "w": self.n}
        counts = {name: self._scales(rows)[-1] for name, rows in sides.items() if self.format != "nvfp4"}
        return {f"{name}_scales": [123 + i % 5 for i in range(count)] for name, count in counts.items()}

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        def operand(name: str, rows: int) -> list[te.Tensor]:
            width, dtype = (self.k, "float8_e4m3fn") if self.format == "mxfp8" else (self.k // 2, "uint8")
            codes, scale_type = (
                te.placeholder((rows, width), dtype, name),
                "float8_e4m3fn" if self.block == 16 else "uint8",
            )
            scales = te.placeholder(self._scales(rows), scale_type, f"{name}_scales")
            return [codes, scales, ops.dequantize_blocks(codes, scales, "bfloat16")]

        *left, x = (
            [te.placeholder((self.m, self.k), "bfloat16", "x")] * 2 if self.only_weights else operand("x", self.m)
        )
        *right, w = operand("w", self.n)
        return [*left, *right], ops.dense(x, w)


@attrs.frozen
class GatedGemm(Workload):
    """silu(x @ gate.T) * (x @ up.T) in bfloat16."""

    m: int
    n: int
    k: int

    @property
    def operations(self) -> int:
        return product_operations(2, self.m, self.n, self.k)

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        x = te.placeholder((self.m, self.k), "bfloat16", "x")
        gate, up = (te.placeholder((self.n, self.k), "bfloat16", name) for name in ("gate", "up"))
        return [x, gate, up], ops.silu(ops.dense(x, gate)) * ops.dense(x, up)


@attrs.frozen
class GroupedGemm(Workload):
    """Groups of rows, each times its own expert's weights, in bfloat16. The later groups are the longer."""

    m: int
    n: int
    k: int
    experts: int

    @property
    def operations(self) -> int:
        return product_operations(1, self.m, self.n, self.k)

    def fixed_inputs(self) -> dict[str, list[int]]:
        return {"ends": [round(self.m * (number / self.experts) ** 1.5) for number in range(1, self.experts + 1)]}

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        x = te.placeholder((self.m, self.k), "bfloat16", "x")
        w = te.placeholder((self.experts, self.n, self.k), "bfloat16", "w")
        ends = te.placeholder((self.experts,), "int32", "ends")
        return [x, w, ends], ops.grouped_mm(x, w, ends, transpose_b=True)
