"""The small functions that the specimens are made of."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lightsched import ops, te
from lightsched.integers import round_up
from lightsched.ir.function import Module

_LAST = {"layout": "NHWC", "kernel_layout": "OHWI"}
BLOCK_FORMATS = {  # the types of the codes and the scales, and the terms in a block and in a byte
    "MXFP8": ("float8_e4m3fn", "uint8", 32, 1),
    "MXFP4": ("uint8", "uint8", 32, 2),
    "NVFP4": ("uint8", "float8_e4m3fn", 16, 2),
}


def applied(operator: Callable[..., Any], *shapes: Any, dtype: str = "float16", **options: Any) -> Callable[[], Module]:
    def module() -> Module:
        inputs = [te.placeholder(shape, dtype, f"x{number}") for number, shape in enumerate(shapes)]
        return te.function([*inputs, operator(*inputs, **options)])

    return module


def product(
    m: int,
    n: int,
    k: int,
    layout: str = "nt",
    dtype: str = "float16",
    batch: tuple[int, ...] = (),
    then: Any = ops.relu,
) -> Callable[[], Module]:
    """With a bias. In `layout`, "t" marks an operand that is stored transposed."""
    turns_a, turns_b = (letter == "t" for letter in layout)
    shapes = (*batch, *((k, m) if turns_a else (m, k))), (*batch, *((n, k) if turns_b else (k, n))), (n,)
    return applied(lambda a, b, bias: then(ops.matmul(a, b, turns_a, turns_b) + bias), *shapes, dtype=dtype)


def four_bit(rows: int, columns: int, depth: int) -> Callable[[], Module]:
    """A product with 4-bit weights, or with no rows the weights alone."""

    def module() -> Module:
        packed = te.placeholder((columns, depth // 8), "uint32", "packed")
        scale = te.placeholder((columns, depth // 32), "float16", "scale")
        x, weights = te.placeholder((rows, depth), "float16", "x"), ops.dequantize_packed(packed, scale)
        return te.function([x, packed, scale, ops.dense(x, weights)] if rows else [packed, scale, weights])

    return module


def gguf(rows: int, columns: int, depth: int) -> Callable[[], Module]:
    """Q4_0's blocks, with two bits of each scale's exponent cleared, so that any bytes will do."""

    def module() -> Module:
        x = te.placeholder((rows, depth), "float16", "x")
        blocks = te.placeholder((columns, depth // 32, 18), "uint8", "blocks")

        def weight(j: Any, k: Any) -> Any:
            low, high, pair = (blocks[j, k // 32, place].astype("int32") for place in (0, 1, 2 + k % 16))
            scale = te.reinterpret((low | (high & 0xAF) << 8).astype("uint16"), "float16")
            return (te.if_then_else(k % 32 < 16, pair & 15, pair >> 4) - 8).astype("float16") * scale

        return te.function([x, blocks, ops.dense(x, te.compute((columns, depth), weight, "w"))])

    return module


def solve(matrix: te.Tensor, right_side: te.Tensor) -> te.Tensor:
    """Small factors keep a random system well conditioned."""
    return ops.solve_triangular(matrix * 0.0625, right_side, upper=False, unitriangular=True)


def quantised(rows: int, codes: str, along: str = "K", dtype: str = "float16") -> Callable[[], Module]:
    """With a scale for each 64 of K. Words of 4-bit codes lie as in GPTQ, or along N as in AWQ."""

    def module() -> Module:
        depth = 640
        words = (depth // 8, 160) if along == "K" else (depth, 20)
        x, scale = te.placeholder((rows, depth), dtype, "x"), te.placeholder((depth // 64, 160), dtype, "scale")
        w = te.placeholder(words if codes == "uint32" else (160, depth) if along == "K" else (depth, 160), codes, "w")

        def weight(j: Any, k: Any) -> Any:
            if codes != "uint32":
                return (w[j, k] if along == "K" else w[k, j]).astype(dtype) * scale[k // 64, j]
            word, field = (w[k // 8, j], k % 8) if along == "K" else (w[k, j // 8], j % 2 * 4 + j % 8 // 2)
            return ((word >> (field * 4).astype(codes) & 15).astype(dtype) - 8) * scale[k // 64, j]

        return te.function([x, w, scale, ops.dense(x, te.compute((160, depth), weight, "weights"))])

    return module


def fp8(a: str, b: str, block: int | None = None) -> Callable[[], Module]:
    def module() -> Module:
        x, w = te.placeholder((136, 640), f"float8_{a}", "x"), te.placeholder((200, 640), f"float8_{b}", "w")
        if block is None:
            return te.function([x, w, ops.dense(x, w, out_dtype="bfloat16")])
        p, q = te.placeholder((136, 640 // block), "float32", "p"), te.placeholder((2, 640 // block), "float32", "q")
        scaled_x = te.compute(x.shape, lambda i, k: x[i, k].astype("float32") * p[i, k // block], "scaled_x")
        scaled_w = te.compute(w.shape, lambda j, k: w[j, k].astype("float32") * q[j // 128, k // block], "scaled_w")
        return te.function([x, w, p, q, ops.cast(ops.dense(scaled_x, scaled_w), "bfloat16")])

    return module


def microscaled(form: str, rows: int, k: int = 1280, halves: str | None = None) -> Callable[[], Module]:
    """Activations in `halves`, or in the weights' own format."""
    codes, scales, block, per_byte = BLOCK_FORMATS[form]

    def operand(name: str, count: int) -> tuple[te.Tensor, ...]:
        q = te.placeholder((count, k // per_byte), codes, name)
        shape = (count, k // block) if halves else (round_up(count, 128) * k // block,)
        s = te.placeholder(shape, scales, f"{name}_scales")
        return q, s, ops.dequantize_blocks(q, s, halves or "float32")

    def module() -> Module:
        *weights, w = operand("w", 328)
        *inputs, x = [te.placeholder((rows, k), halves, "x")] * 2 if halves else operand("x", rows)
        return te.function([*inputs, *weights, ops.cast(ops.dense(x, w), "bfloat16")])

    return module


def padded_convolution(x: te.Tensor, w: te.Tensor) -> te.Tensor:
    return ops.pad(ops.relu(ops.conv2d(x, w, padding=1, **_LAST)), [(1, 1), (1, 1), (0, 0)])


def windows(image: tuple[int, ...], **options: Any) -> Callable[[], Module]:
    """A channels-last convolution with 3 taps each way."""
    rank = len(image) - 2
    convolve, layout = (ops.conv1d, ops.conv2d, ops.conv3d)[rank - 1], f"N{'DHW'[-rank:]}C"
    return applied(convolve, image, (72, *[3] * rank, image[-1]), padding=1, layout=layout, **options)


def grouped(groups: int, channels: int) -> Callable[[], Module]:
    width = groups * channels
    return applied(ops.conv2d, (2, 13, 11, width), (width, 3, 3, channels), padding=1, groups=groups, **_LAST)


def causal_product(p: te.Tensor, v: te.Tensor) -> te.Tensor:
    def element(i: Any, j: Any) -> Any:
        k = te.reduce_axis(i + 1 + p.shape[1] - p.shape[0])
        return te.sum(p[i, k] * v[k, j], k)

    return te.compute((p.shape[0], v.shape[1]), element)


def gated(x: te.Tensor, gate: te.Tensor, up: te.Tensor) -> te.Tensor:
    return ops.silu(ops.dense(x, gate)) * ops.dense(x, up)


def experts(dtype: str = "float16") -> Module:
    """Groups of 0, 45, 90 and 135 rows, and 30 that are in none."""
    x, w = te.placeholder((300, 200), dtype, "x"), te.placeholder((4, 136, 200), dtype, "w")
    ends = te.compute((4,), lambda g: (g * (g + 1) // 2 * 45).astype("int32"), "ends")
    return te.function([x, w, ops.grouped_mm(x, w, ends, transpose_b=True)])


def scatter(operator: Callable[..., te.Tensor]) -> Callable[[], Module]:
    """Many updates have the same place, and some have none."""

    def scatter(x: te.Tensor, updates: te.Tensor) -> te.Tensor:
        return operator(x, te.compute((3000,), lambda u: (u * 37 % 211).astype("int32"), "places"), updates)

    return applied(scatter, (200, 8), (3000, 8), dtype="float32")


def routing(logits: te.Tensor) -> te.Tensor:
    """The order of the tokens' picks by expert."""
    return ops.argsort(ops.reshape(ops.topk(logits - ops.max(logits, 1, keepdims=True), 6)[1], (-1,)))


def side_by_side(x: te.Tensor, y: te.Tensor) -> te.Tensor:
    return ops.concat([ops.sum(x, 1), ops.reshape(ops.sort(y), (-1,)), ops.reshape(ops.cumsum(y), (-1,))], 0) * 2


def two_products(x: te.Tensor, w: te.Tensor, y: te.Tensor, v: te.Tensor) -> te.Tensor:
    return ops.sum(ops.dense(x, w), 0) + ops.max(ops.dense(y, v), 0)


def attention(queries: int, keys: int, head: int, heads: int = 1, **options: Any) -> Callable[[], Module]:
    """The heads share their keys."""
    return applied(ops.attention, (heads, queries, head), (1, keys, head), (1, keys, head), **options)


def attention_with_sinks(queries: int, keys: int) -> Callable[[], Module]:
    """Some weights are dropped after the softmax, and a logsumexp scales the result."""

    def attend(q: Any, k: Any, v: Any, sinks: Any, kept: Any) -> Any:
        scores = ops.matmul(q, k, transpose_b=True, out_dtype="float32") / 8
        peak = ops.max(scores, 1, keepdims=True)
        powers = te.compute(scores.shape, lambda i, j: te.exp(scores[i, j] - peak[i, 0]))
        total = ops.sum(powers, 1, keepdims=True)
        share = te.compute(peak.shape, lambda *i: te.sigmoid(peak[i] + te.log(total[i]) - sinks[i]))
        return (ops.matmul(ops.where(kept > 0, powers / total, 0).astype(v.dtype), v) * share).astype(v.dtype)

    return applied(attend, (queries, 64), (keys, 64), (keys, 64), (queries, 1), (queries, keys))


def absorbed_attention(heads: int, keys: int) -> Callable[[], Module]:
    """MLA's decoding, with its queries in two parts."""

    def attend(latent: Any, rotary: Any, cache: Any) -> Any:
        return ops.attention(ops.concat([latent, rotary], 2), cache, ops.slice(cache, 2, 0, 512))

    return applied(attend, (2, heads, 512), (2, heads, 64), (2, keys, 576))


def attention_with_gaps(queries: int, keys: int) -> Callable[[], Module]:
    """A mask from data, with no key of the second 128 seen. The queries pass through registers."""

    def attend(q: Any, k: Any, v: Any, kept: Any) -> Any:
        return ops.attention(
            -q, k, v, te.compute(kept.shape, lambda i, j: (kept[i, j] > -1) & ((j < 128) | (j >= 256)))
        )

    return applied(attend, (queries, 64), (keys, 64), (keys, 64), (queries, keys))
