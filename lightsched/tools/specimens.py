"""Small functions with ragged sizes that, between them, get every form of kernel that real sizes get.

A new form needs one entry in SPECIMENS. tests/tools/test_doctor.py names the forms that have none.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from lightsched import ops, te
from lightsched.api import apply_default_schedule
from lightsched.ir.function import Module
from lightsched.kernels.attention.mma_sync import AttentionTile
from lightsched.kernels.attention.producer import TmaAttentionTile
from lightsched.kernels.attention.tcgen05 import Tcgen05AttentionTile
from lightsched.kernels.attention.wgmma import WgmmaAttentionTile
from lightsched.kernels.gemm.mma_sync import MmaTile
from lightsched.kernels.gemm.packed import PackedMmaTile, PackedTile, PackedWgmmaTile
from lightsched.kernels.gemm.persistent import PersistentTile
from lightsched.kernels.gemm.tcgen05 import Tcgen05Tile
from lightsched.kernels.gemm.wgmma import WgmmaTile
from lightsched.rules import DEFAULT_RULES, Attention, Matmul
from lightsched.schedule.result import Schedule
from lightsched.target import Target
from lightsched.target.arch import Feature

_AttentionTile = AttentionTile | TmaAttentionTile
_LONG_KV, _SHORT_KV = Tcgen05AttentionTile(128, 2), Tcgen05AttentionTile(64, 3)

_N = te.var("n")
_LAST = {"layout": "NHWC", "kernel_layout": "OHWI"}
_MMA, _LARGE_MMA = MmaTile(64, 64, 64, 32, 32), MmaTile(128, 128, 128, 64, 64)
_SINGLE, _PAIRED, _SWAPPED = Tcgen05Tile(128, 64), Tcgen05Tile(128, 128, paired=True), Tcgen05Tile(16, 128)
_BLOCK_FORMATS = {  # the types of the codes and the scales, and the terms in a block and in a byte
    "MXFP8": ("float8_e4m3fn", "uint8", 32, 1),
    "MXFP4": ("uint8", "uint8", 32, 2),
    "NVFP4": ("uint8", "float8_e4m3fn", 16, 2),
}
_SCALED_TILES: tuple[tuple[str, int, MmaTile | Tcgen05Tile, Feature], ...] = (
    ("tcgen05", 136, Tcgen05Tile(128, 128), "tcgen05"),
    ("tcgen05, pairs", 264, Tcgen05Tile(128, 256, paired=True), "tcgen05"),
    ("tcgen05, swapped", 72, Tcgen05Tile(64, 128), "tcgen05"),
    ("scaled mma.sync", 136, MmaTile(64, 128, 128, 32, 64), "scaled mma.sync"),
)
_NEEDS: tuple[tuple[Any, Feature], ...] = (
    (WgmmaTile | PackedWgmmaTile | WgmmaAttentionTile, "wgmma"),
    (Tcgen05Tile | Tcgen05AttentionTile, "tcgen05"),
    (PackedTile, "cp.async"),
)


@attrs.frozen
class Specimen:
    title: str
    module: Callable[[], Module]
    tile: MmaTile | PersistentTile | PackedTile | _AttentionTile | None = None  # in place of the rule's own choice
    dims: Mapping[str, int] = attrs.field(factory=dict, kw_only=True)
    sms: int | None = attrs.field(default=4, kw_only=True)  # of a miniature of the target; None for the real one
    tf32: bool = attrs.field(default=False, kw_only=True)
    needs: Feature | None = attrs.field(kw_only=True)

    @needs.default
    def _needed_by_tile(self) -> Feature | None:
        return next((feature for kind, feature in _NEEDS if isinstance(self.tile, kind)), None)

    def suits(self, target: Target) -> bool:
        return self.needs is None or target.has(self.needs)

    def schedule(self, target: Target) -> Schedule:
        tile = self.tile
        forced = Attention(_tile=tile) if isinstance(tile, _AttentionTile) else Matmul(_tiles=(tile,) if tile else None)
        rules = [forced if isinstance(rule, type(forced)) else rule for rule in DEFAULT_RULES]
        target = target if self.sms is None else _miniature(target, self.sms)
        return apply_default_schedule(self.module(), target, rules=rules, tf32=self.tf32)


def specimens_for(target: Target) -> list[Specimen]:
    return [specimen for specimen in SPECIMENS if specimen.suits(target)]


def _miniature(target: Target, sms: int) -> Target:
    """So few and so slow SMs that small functions get repacks, splits and several tiles a block, on any GPU."""
    rates = {"memory_bandwidth": 2e6, "l2_bandwidth": 4e6, "tensor_flops": 3e8, "fma_flops": 2e7}
    scaled: dict[str, Any] = {name: rate * sms for name, rate in rates.items()}
    return attrs.evolve(target, sms=sms, l2_bytes=sms * 2**17, clock_hz=1.5e5, **scaled)


def _of(operator: Callable[..., Any], *shapes: Any, dtype: str = "float16", **options: Any) -> Callable[[], Module]:
    def module() -> Module:
        inputs = [te.placeholder(shape, dtype, f"x{number}") for number, shape in enumerate(shapes)]
        return te.function([*inputs, operator(*inputs, **options)])

    return module


def _product(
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
    return _of(lambda a, b, bias: then(ops.matmul(a, b, turns_a, turns_b) + bias), *shapes, dtype=dtype)


def _four_bit(rows: int, columns: int, depth: int) -> Callable[[], Module]:
    """A product with 4-bit weights, or with no rows the weights alone."""

    def module() -> Module:
        packed = te.placeholder((columns, depth // 8), "uint32", "packed")
        scale = te.placeholder((columns, depth // 32), "float16", "scale")
        x, weights = te.placeholder((rows, depth), "float16", "x"), ops.dequantize_packed(packed, scale)
        return te.function([x, packed, scale, ops.dense(x, weights)] if rows else [packed, scale, weights])

    return module


def _gguf(rows: int, columns: int, depth: int) -> Callable[[], Module]:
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


def _solve(matrix: te.Tensor, right_side: te.Tensor) -> te.Tensor:
    """Small factors keep a random system well conditioned."""
    return ops.solve_triangular(matrix * 0.0625, right_side, upper=False, unitriangular=True)


def _quantised(rows: int, codes: str, along: str = "K", dtype: str = "float16") -> Callable[[], Module]:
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


def _fp8(a: str, b: str, block: int | None = None) -> Callable[[], Module]:
    def module() -> Module:
        x, w = te.placeholder((136, 640), f"float8_{a}", "x"), te.placeholder((200, 640), f"float8_{b}", "w")
        if block is None:
            return te.function([x, w, ops.dense(x, w, out_dtype="bfloat16")])
        p, q = te.placeholder((136, 640 // block), "float32", "p"), te.placeholder((2, 640 // block), "float32", "q")
        scaled_x = te.compute(x.shape, lambda i, k: x[i, k].astype("float32") * p[i, k // block], "scaled_x")
        scaled_w = te.compute(w.shape, lambda j, k: w[j, k].astype("float32") * q[j // 128, k // block], "scaled_w")
        return te.function([x, w, p, q, ops.cast(ops.dense(scaled_x, scaled_w), "bfloat16")])

    return module


def _microscaled(form: str, rows: int, k: int = 1280, halves: str | None = None) -> Callable[[], Module]:
    """Activations in `halves`, or in the weights' own format."""
    codes, scales, block, per_byte = _BLOCK_FORMATS[form]

    def operand(name: str, count: int) -> tuple[te.Tensor, ...]:
        q = te.placeholder((count, k // per_byte), codes, name)
        shape = (count, k // block) if halves else (-(-count // 128) * 128 * k // block,)
        s = te.placeholder(shape, scales, f"{name}_scales")
        return q, s, ops.dequantize_blocks(q, s, halves or "float32")

    def module() -> Module:
        *weights, w = operand("w", 328)
        *inputs, x = [te.placeholder((rows, k), halves, "x")] * 2 if halves else operand("x", rows)
        return te.function([*inputs, *weights, ops.cast(ops.dense(x, w), "bfloat16")])

    return module


def _padded_convolution(x: te.Tensor, w: te.Tensor) -> te.Tensor:
    return ops.pad(ops.relu(ops.conv2d(x, w, padding=1, **_LAST)), [(1, 1), (1, 1), (0, 0)])


def _windows(image: tuple[int, ...], **options: Any) -> Callable[[], Module]:
    """A channels-last convolution with 3 taps each way."""
    rank = len(image) - 2
    convolve, layout = (ops.conv1d, ops.conv2d, ops.conv3d)[rank - 1], f"N{'DHW'[-rank:]}C"
    return _of(convolve, image, (72, *[3] * rank, image[-1]), padding=1, layout=layout, **options)


def _grouped(groups: int, channels: int) -> Callable[[], Module]:
    width = groups * channels
    return _of(ops.conv2d, (2, 13, 11, width), (width, 3, 3, channels), padding=1, groups=groups, **_LAST)


def _causal_product(p: te.Tensor, v: te.Tensor) -> te.Tensor:
    def element(i: Any, j: Any) -> Any:
        k = te.reduce_axis(i + 1 + p.shape[1] - p.shape[0])
        return te.sum(p[i, k] * v[k, j], k)

    return te.compute((p.shape[0], v.shape[1]), element)


def _gated(x: te.Tensor, gate: te.Tensor, up: te.Tensor) -> te.Tensor:
    return ops.silu(ops.dense(x, gate)) * ops.dense(x, up)


def _experts(dtype: str = "float16") -> Module:
    """Groups of 0, 45, 90 and 135 rows, and 30 that are in none."""
    x, w = te.placeholder((300, 200), dtype, "x"), te.placeholder((4, 136, 200), dtype, "w")
    ends = te.compute((4,), lambda g: (g * (g + 1) // 2 * 45).astype("int32"), "ends")
    return te.function([x, w, ops.grouped_mm(x, w, ends, transpose_b=True)])


def _scatter(operator: Callable[..., te.Tensor]) -> Callable[[], Module]:
    """Many updates have the same place, and some have none."""

    def scatter(x: te.Tensor, updates: te.Tensor) -> te.Tensor:
        return operator(x, te.compute((3000,), lambda u: (u * 37 % 211).astype("int32"), "places"), updates)

    return _of(scatter, (200, 8), (3000, 8), dtype="float32")


def _routing(logits: te.Tensor) -> te.Tensor:
    """The order of the tokens' picks by expert."""
    return ops.argsort(ops.reshape(ops.topk(logits - ops.max(logits, 1, keepdims=True), 6)[1], (-1,)))


def _side_by_side(x: te.Tensor, y: te.Tensor) -> te.Tensor:
    return ops.concat([ops.sum(x, 1), ops.reshape(ops.sort(y), (-1,)), ops.reshape(ops.cumsum(y), (-1,))], 0) * 2


def _two_products(x: te.Tensor, w: te.Tensor, y: te.Tensor, v: te.Tensor) -> te.Tensor:
    return ops.sum(ops.dense(x, w), 0) + ops.max(ops.dense(y, v), 0)


def _attention(queries: int, keys: int, head: int, heads: int = 1, **options: Any) -> Callable[[], Module]:
    """The heads share their keys."""
    return _of(ops.attention, (heads, queries, head), (1, keys, head), (1, keys, head), **options)


def _attention_with_sinks(queries: int, keys: int) -> Callable[[], Module]:
    """Some weights are dropped after the softmax, and a logsumexp scales the result."""

    def attend(q: Any, k: Any, v: Any, sinks: Any, kept: Any) -> Any:
        scores = ops.matmul(q, k, transpose_b=True, out_dtype="float32") / 8
        peak = ops.max(scores, 1, keepdims=True)
        powers = te.compute(scores.shape, lambda i, j: te.exp(scores[i, j] - peak[i, 0]))
        total = ops.sum(powers, 1, keepdims=True)
        share = te.compute(peak.shape, lambda *i: te.sigmoid(peak[i] + te.log(total[i]) - sinks[i]))
        return (ops.matmul(ops.where(kept > 0, powers / total, 0).astype(v.dtype), v) * share).astype(v.dtype)

    return _of(attend, (queries, 64), (keys, 64), (keys, 64), (queries, 1), (queries, keys))


def _absorbed_attention(heads: int, keys: int) -> Callable[[], Module]:
    """MLA's decoding, with its queries in two parts."""

    def attend(latent: Any, rotary: Any, cache: Any) -> Any:
        return ops.attention(ops.concat([latent, rotary], 2), cache, ops.slice(cache, 2, 0, 512))

    return _of(attend, (2, heads, 512), (2, heads, 64), (2, keys, 576))


def _attention_with_gaps(queries: int, keys: int) -> Callable[[], Module]:
    """A mask from data, with no key of the second 128 seen. The queries pass through registers."""

    def attend(q: Any, k: Any, v: Any, kept: Any) -> Any:
        return ops.attention(
            -q, k, v, te.compute(kept.shape, lambda i, j: (kept[i, j] > -1) & ((j < 128) | (j >= 256)))
        )

    return _of(attend, (queries, 64), (keys, 64), (keys, 64), (queries, keys))


def _cooperative(rows: int, columns: int, cluster: tuple[int, int] = (1, 1)) -> WgmmaTile:
    return WgmmaTile(rows, columns, False, *cluster)


def _ping_pong(rows: int, columns: int, cluster: tuple[int, int] = (1, 1)) -> WgmmaTile:
    return WgmmaTile(rows, columns, True, *cluster)


ELEMENTWISE = Specimen("a cubin loads and runs", _of(ops.silu, (70, 120), dtype="float32"))

# Within each kind, the plainest comes first: the first failure then says the most.
SPECIMENS = (
    ELEMENTWISE,
    Specimen("4-bit weights, unpacked", _four_bit(0, 70, 96)),
    Specimen("transpose", _of(ops.transpose, (70, 520))),
    Specimen("three channels, deinterleaved", _of(ops.transpose, (2, 24, 40, 3), axes=(0, 3, 1, 2))),
    Specimen("pooling", _of(ops.max_pool, (2, 3, 17, 19), window=3, stride=2, padding=1)),
    Specimen(
        "depthwise convolution, filters repacked",
        _of(ops.conv2d, (2, 28, 28, 48), (48, 1, 3, 3), padding=1, groups=48, layout="NHWC", kernel_layout="OIHW"),
    ),
    Specimen("GELU of bfloat16", _of(ops.gelu, (70, 120), dtype="bfloat16")),
    Specimen("GELU by tanh", _of(ops.gelu, (70, 120), approximate="tanh")),
    # Scatters, scans and sorts
    Specimen("scatter, the last update wins", _scatter(ops.index_copy)),
    Specimen("scatter, updates added", _scatter(ops.index_add)),
    Specimen("running sums of short rows", _of(ops.cumsum, (70, 200), dtype="float32")),
    Specimen("running sums of long rows", _of(ops.cumsum, (2, 20_003), dtype="int32")),
    Specimen("sort in a block", _of(ops.argsort, (7, 200))),
    Specimen("triangular solve", _of(_solve, (3, 24, 24), (3, 24, 40), dtype="float32")),
    Specimen("triangular solve, in panels", _of(_solve, (70, 70), (70, 40), dtype="float32")),
    Specimen("sort of long rows", _of(ops.sort, (2, 9001), dtype="float32")),
    Specimen("top 50 of a long row", _of(lambda x: ops.topk(x, 50)[1], (1, 9001), dtype="float32")),
    Specimen("a launch shared in turn, in one block", _of(_routing, (7, 120), dtype="int32"), sms=None),
    Specimen("a launch shared side by side", _of(_side_by_side, (9, 4104), (11, 200), dtype="int32")),
    Specimen(
        "products that share a launch", _of(_two_products, (40, 72), (64, 72), (70, 64), (64, 64)), _MMA, sms=None
    ),
    Specimen(
        "wgmma, products that share a launch",
        _of(_two_products, (152, 72), (200, 72), (264, 64), (200, 64)),
        WgmmaTile(128, 64, cluster_n=2),
        sms=None,
    ),
    Specimen(
        "a norm, repeated in each block of its product",
        _of(lambda x, w: ops.dense(ops.rms_norm(x), w), (1, 1032), (1100, 1032)),
        sms=None,
    ),
    # Reductions
    Specimen("sums of rows of 8", _of(ops.sum, (1100, 8), axis=1)),
    Specimen("argmax of rows", _of(ops.argmax, (7, 2008), axis=1)),
    Specimen("variance of rows", _of(ops.variance, (70, 200), axis=1)),
    Specimen("sums of columns, split", _of(ops.sum, (3000, 72), axis=0)),
    Specimen("a maximum of symbolic length, split", _of(ops.max, (_N,), dtype="float32"), dims={"n": 100_003}),
    Specimen("softmax of rows of 8", _of(ops.softmax, (1100, 8))),
    Specimen("softmax in a warp", _of(ops.softmax, (70, 200))),
    Specimen("softmax of columns", _of(ops.softmax, (300, 72), axis=0)),
    Specimen("softmax of rows too long to hold", _of(ops.softmax, (3, 40_008))),
    Specimen("softmax of a long row, split", _of(ops.softmax, (1, 20_008))),
    Specimen("softmax of long columns, split", _of(ops.softmax, (_N, 8), axis=0), dims={"n": 5003}),
    Specimen("layer norm of symbolic rows", _of(ops.layer_norm, (5, _N)), dims={"n": 20_008}),
    Specimen("layer norm behind a permute", _of(lambda x: ops.layer_norm(ops.transpose(x, (0, 2, 1))), (3, 40, 56))),
    Specimen("matrix times vector, short rows", _of(ops.dense, (1, 8), (700, 8))),
    Specimen("matrix times vector", _of(ops.dense, (1, 2008), (14, 2008))),
    Specimen("vector times matrix, split", _of(ops.matmul, (1, 3000), (3000, 72))),
    Specimen("vector times matrix, symbolic depth", _of(ops.matmul, (1, _N), (_N, 72)), dims={"n": 3001}),
    Specimen("4-bit matrix times vector", _four_bit(1, 72, 1024)),
    Specimen("two matrices times a vector, gated", _of(_gated, (1, 1000), (72, 1000), (72, 1000))),
    # mma.sync, and FMA
    Specimen("mma.sync, K-major operands", _product(200, 136, 400), _LARGE_MMA),
    Specimen("mma.sync, MN-major bfloat16", _product(72, 88, 200, "tn", "bfloat16"), _MMA),
    Specimen("mma.sync, copies of 4 and 8 bytes", _product(70, 76, 202, "nn"), _MMA, sms=None),
    Specimen("mma.sync, through registers", _product(71, 73, 75, "nt"), _MMA, sms=None),
    Specimen("mma.sync, MN-major through registers", _product(71, 73, 75, "tn"), _MMA, sms=None),
    Specimen("mma.sync, int8, split", _product(40, 56, 4112, dtype="int8"), _MMA),
    Specimen("mma.sync, the last wave split", _product(120, 264, 4104), _MMA),
    Specimen("mma.sync, tf32", _product(72, 88, 100, dtype="float32"), _MMA, tf32=True),
    Specimen("mma.sync, 4-bit weights", _four_bit(9, 72, 64), _MMA, sms=None),
    Specimen("mma.sync, 4-bit weights unpacked first", _four_bit(520, 72, 256), _LARGE_MMA),
    Specimen("mma.sync, convolution and pad", _of(_padded_convolution, (1, 9, 11, 24), (40, 3, 3, 24)), _MMA),
    Specimen("mma.sync, channels first, repacked", _of(ops.conv2d, (2, 32, 16, 24), (72, 32, 3, 3), padding=1), _MMA),
    Specimen(
        "mma.sync, transposed convolution", _of(ops.conv_transpose, (1, 32, 9, 9), (32, 40, 4, 4), stride=2), _MMA
    ),
    Specimen("mma.sync, narrow groups merged", _grouped(7, 4), MmaTile(128, 16, 64, 32, 16)),
    Specimen("mma.sync, causal product", _of(_causal_product, (72, 72), (72, 40)), _MMA),
    Specimen("mma.sync, causal product, split", _of(_causal_product, (56, 2056), (2056, 40)), _MMA),
    Specimen("FMA, split", _product(40, 56, 1028, dtype="float32"), _MMA),
    Specimen("FMA, the last wave split", _product(56, 264, 1028, dtype="float32"), _MMA),
    Specimen("FMA, copies of 4 and 8 bytes", _product(71, 74, 75, "nn", "float32"), _MMA, sms=None),
    Specimen("FMA, int8 weights", _quantised(13, "int8", dtype="float32"), _MMA, sms=None),
    # wgmma
    Specimen("wgmma, K-major operands", _product(328, 264, 600), _ping_pong(64, 256)),
    Specimen("wgmma, MN-major operands", _product(328, 264, 400, "tn"), _ping_pong(128, 128)),
    Specimen("wgmma, cooperative, GELU", _product(328, 264, 400, then=ops.gelu), _cooperative(128, 64)),
    Specimen("wgmma, bfloat16, odd width", _product(328, 391, 400, dtype="bfloat16"), _cooperative(128, 192)),
    Specimen("wgmma, split", _product(72, 120, 2056), _cooperative(128, 128)),
    Specimen("wgmma, the last wave split", _product(120, 264, 4104), _cooperative(128, 64)),
    Specimen("wgmma, the last wave split, odd width", _product(56, 263, 4104), _ping_pong(64, 64)),
    Specimen(
        "wgmma, convolution and pad", _of(_padded_convolution, (4, 14, 14, 40), (72, 3, 3, 40)), _ping_pong(128, 64)
    ),
    Specimen("wgmma, copies of 4 and 8 bytes", _product(130, 140, 70, "nn"), _ping_pong(64, 64), sms=None),
    Specimen("wgmma, channels first", _of(ops.conv2d, (2, 40, 16, 24), (72, 40, 3, 3), padding=1), _ping_pong(64, 128)),
    Specimen("wgmma, narrow groups merged", _grouped(7, 8), _ping_pong(128, 64)),
    Specimen("wgmma, im2col in 1 dimension", _windows((2, 101, 64), stride=3, dilation=2), _ping_pong(64, 64)),
    Specimen("wgmma, im2col in 2 dimensions", _windows((3, 19, 14, 64), stride=2), _ping_pong(128, 64, (1, 2))),
    Specimen("wgmma, im2col in 3 dimensions", _windows((2, 3, 5, 7, 64)), _ping_pong(64, 64)),
    Specimen("wgmma, im2col for B", _of(ops.conv2d, (2, 64, 8, 12), (72, 64, 3, 3), padding=1), _ping_pong(64, 128)),
    Specimen(
        "wgmma, im2col for B, multicast",
        _of(ops.conv2d, (2, 64, 8, 12), (72, 64, 3, 3), padding=1),
        _ping_pong(64, 128, (2, 1)),
    ),
    Specimen("wgmma, ping-pong, multicast of A", _product(328, 264, 400), _ping_pong(128, 64, (1, 2))),
    Specimen(
        "wgmma, ping-pong, multicast of B, batched",
        _product(200, 136, 400, "nn", batch=(3,)),
        _ping_pong(64, 128, (2, 1)),
    ),
    Specimen("wgmma, cooperative, multicast of A", _product(520, 264, 400, "tn"), _cooperative(256, 128, (1, 2))),
    Specimen("wgmma, cooperative, multicast of B", _product(520, 520, 400), _cooperative(128, 256, (2, 1))),
    Specimen("wgmma, clusters on the whole GPU", _product(2808, 760, 72), _cooperative(128, 64, (2, 1)), sms=None),
    # tcgen05
    Specimen("tcgen05, K-major operands", _product(328, 520, 400), Tcgen05Tile(128, 256)),
    Specimen("tcgen05, MN-major operands", _product(328, 264, 400, "tn"), Tcgen05Tile(128, 128)),
    Specimen("tcgen05, GELU, batched", _product(136, 264, 600, batch=(2,), then=ops.gelu), _SINGLE),
    Specimen("tcgen05, bfloat16, odd width", _product(328, 391, 400, dtype="bfloat16"), Tcgen05Tile(128, 192)),
    Specimen("tcgen05, the last wave split", _product(120, 264, 4104), _SINGLE),
    Specimen("tcgen05, the last wave split, odd width", _product(56, 263, 4104), _SINGLE),
    Specimen("tcgen05, convolution and pad", _of(_padded_convolution, (4, 14, 14, 40), (72, 3, 3, 40)), _SINGLE),
    Specimen("tcgen05, copies of 4 and 8 bytes", _product(130, 140, 70, "nn"), _SINGLE, sms=None),
    Specimen("tcgen05, channels first", _of(ops.conv2d, (2, 40, 16, 24), (72, 40, 3, 3), padding=1), _SINGLE),
    Specimen("tcgen05, narrow groups merged", _grouped(7, 8), _SINGLE),
    Specimen("tcgen05, im2col in 1 dimension", _windows((2, 101, 64), stride=3, dilation=2), _SINGLE),
    Specimen("tcgen05, im2col in 3 dimensions", _windows((2, 3, 5, 7, 64)), _SINGLE),
    Specimen("tcgen05, gate and up by TMA", _of(_gated, (70, 200), (96, 200), (96, 200)), _SINGLE, sms=None),
    Specimen("tcgen05, gate and up", _of(_gated, (70, 200), (72, 200), (72, 200)), _SINGLE, sms=None),
    Specimen("tcgen05, grouped GEMM", _experts, _SINGLE),
    Specimen("tcgen05, residual", _of(lambda x, w, r: ops.dense(x, w) + r, (200, 72), (136, 72), (200, 136)), _SINGLE),
    Specimen("tcgen05, fp8", _fp8("e5m2", "e4m3fn"), Tcgen05Tile(128, 128)),
    Specimen("tcgen05, fp8 with scales in blocks of 32", _fp8("e4m3fn", "e4m3fn", 32), _SINGLE),
    Specimen("tcgen05, int8", _product(136, 200, 656, dtype="int8"), _SINGLE, needs="tcgen05 int8"),
    Specimen("tcgen05, swapped", _product(13, 648, 720), _SWAPPED),
    Specimen("tcgen05, swapped, split", _product(27, 136, 2056, "nn"), Tcgen05Tile(32, 128)),
    Specimen("tcgen05, swapped, MN-major", _product(56, 264, 400, "tn"), Tcgen05Tile(64, 128)),
    Specimen("tcgen05, pairs", _product(520, 520, 400), Tcgen05Tile(128, 256, paired=True)),
    Specimen("tcgen05, pairs, MN-major operands", _product(328, 264, 400, "tn"), _PAIRED),
    Specimen("tcgen05, pairs, split", _product(200, 184, 2056), Tcgen05Tile(128, 192, paired=True)),
    Specimen("tcgen05, pairs, im2col in 2 dimensions", _windows((3, 19, 14, 64), stride=2), _PAIRED),
    Specimen("tcgen05, pairs, im2col for B", _of(ops.conv2d, (2, 64, 8, 12), (72, 64, 3, 3), padding=1), _PAIRED),
    Specimen("tcgen05, pairs, fp8 with block scales", _fp8("e4m3fn", "e4m3fn", 128), _PAIRED),
    Specimen("tcgen05, pairs on the whole GPU", _product(2808, 888, 72), Tcgen05Tile(128, 64, paired=True), sms=None),
    # Operands of 8 bits
    Specimen("mma.sync, fp8", _fp8("e4m3fn", "e5m2"), _MMA),
    Specimen("mma.sync, fp8 with block scales", _fp8("e4m3fn", "e4m3fn", 128), _MMA),
    Specimen("wgmma, int8", _product(136, 200, 656, dtype="int8"), _cooperative(128, 256)),
    Specimen("mma.sync, fp8 with scales in blocks of 32", _fp8("e4m3fn", "e4m3fn", 32), _MMA),
    Specimen("wgmma, fp8 with scales in blocks of 32", _fp8("e4m3fn", "e4m3fn", 32), _cooperative(128, 128)),
    Specimen("wgmma, fp8", _fp8("e5m2", "e4m3fn"), _cooperative(128, 128)),
    Specimen("wgmma, fp8 with block scales", _fp8("e4m3fn", "e4m3fn", 128), _cooperative(128, 192)),
    # Scales that tensor cores apply
    *(
        Specimen(f"{title}, {form}", _microscaled(form, rows), tile, needs=feature)
        for form in _BLOCK_FORMATS
        for title, rows, tile, feature in _SCALED_TILES
    ),
    Specimen("tcgen05, NVFP4, split", _microscaled("NVFP4", 40, 4352), _SINGLE),
    Specimen(
        "scaled mma.sync, split",
        _microscaled("MXFP4", 13, 8192),
        MmaTile(16, 128, 128, 16, 32),
        sms=16,
        needs="scaled mma.sync",
    ),
    Specimen("MXFP4, expanded on older GPUs", _microscaled("MXFP4", 520, 256), sms=1),
    # Packed weights
    Specimen("packed mma.sync, MXFP4", _microscaled("MXFP4", 13, 576, "bfloat16"), PackedMmaTile(16, 128, 64, 2)),
    Specimen("packed wgmma, NVFP4", _microscaled("NVFP4", 27, 576, "bfloat16"), PackedWgmmaTile(32, 128, 32, 1)),
    Specimen("packed mma.sync, 4 bits", _four_bit(13, 136, 1280), PackedMmaTile(16, 64, 64, 2), sms=None),
    Specimen("packed mma.sync, GGUF blocks", _gguf(13, 136, 1280), PackedMmaTile(16, 64, 64, 2), sms=None),
    Specimen("packed mma.sync, GGUF blocks, split", _gguf(5, 264, 4096), PackedMmaTile(8, 64, 32, 4)),
    Specimen("packed mma.sync, 4 bits, split", _four_bit(5, 264, 4096), PackedMmaTile(8, 64, 32, 4)),
    Specimen("packed mma.sync, GPTQ's layout", _quantised(50, "uint32"), PackedMmaTile(64, 128, 32, 1)),
    Specimen("packed mma.sync, AWQ's layout", _quantised(13, "uint32", along="N"), PackedMmaTile(16, 128, 64, 2)),
    Specimen("packed mma.sync, int8", _quantised(13, "int8", dtype="bfloat16"), PackedMmaTile(16, 128, 32, 1)),
    Specimen("packed mma.sync, fp8 along N", _quantised(7, "float8_e4m3fn", along="N"), PackedMmaTile(8, 64, 32, 2)),
    Specimen("packed wgmma, 4 bits", _four_bit(136, 264, 640), PackedWgmmaTile(128, 256, 32, 1), sms=None),
    Specimen("packed wgmma, 4 bits, split", _four_bit(50, 520, 4096), PackedWgmmaTile(64, 128, 32, 2)),
    Specimen("packed wgmma, GPTQ's layout", _quantised(27, "uint32"), PackedWgmmaTile(32, 128, 32, 2)),
    Specimen("packed wgmma, AWQ's layout", _quantised(13, "uint32", along="N"), PackedWgmmaTile(16, 128, 32, 1)),
    Specimen("packed wgmma, fp8", _quantised(7, "float8_e4m3fn", dtype="bfloat16"), PackedWgmmaTile(8, 128, 32, 1)),
    # Combined products
    Specimen("mma.sync, gate and up", _of(_gated, (13, 200), (72, 200), (72, 200)), _MMA),
    Specimen("mma.sync, gate and up, split", _of(_gated, (13, 4104), (32, 4104), (32, 4104)), _MMA),
    Specimen("mma.sync, grouped GEMM", _experts, _MMA),
    Specimen("mma.sync, residual", _of(lambda x, w, r: ops.dense(x, w) + r, (70, 72), (136, 72), (70, 136)), _MMA),
    Specimen("FMA, gate and up", _of(_gated, (13, 200), (72, 200), (72, 200), dtype="float32"), _MMA),
    Specimen("FMA, grouped GEMM", lambda: _experts("float32"), _MMA),
    Specimen("wgmma, gate and up by TMA", _of(_gated, (70, 200), (96, 200), (96, 200)), _ping_pong(64, 64), sms=None),
    Specimen("wgmma, gate and up", _of(_gated, (70, 200), (72, 200), (72, 200)), _ping_pong(64, 64), sms=None),
    Specimen("wgmma, grouped GEMM", _experts, _ping_pong(64, 128)),
    Specimen("wgmma, grouped GEMM, multicast", _experts, _cooperative(128, 128, (1, 2))),
    Specimen(
        "wgmma, residual",
        _of(lambda x, w, r: ops.dense(x, w) + r, (200, 72), (136, 72), (200, 136)),
        _ping_pong(64, 128),
    ),
    # Attention
    Specimen("attention, mma.sync", _attention(150, 200, 64), AttentionTile(128, 64, 32)),
    Specimen("attention, mma.sync, causal", _attention(150, 150, 128, is_causal=True), AttentionTile(128, 32, 32)),
    Specimen("attention, mma.sync, a head of 256", _attention(70, 70, 256), AttentionTile(64, 32, 16)),
    Specimen("attention, decoding", _attention(1, 200, 128, heads=4)),
    Specimen("attention, decoding, split", _attention(1, 1100, 128, heads=4)),
    Specimen("attention, sinks", _attention_with_sinks(70, 100), AttentionTile(64, 32, 16)),
    Specimen("attention, sinks, split", _attention_with_sinks(4, 1100)),
    Specimen("attention, wgmma, sinks", _attention_with_sinks(100, 150), WgmmaAttentionTile(64, 2)),
    Specimen("attention, a mask's summary", _attention_with_gaps(2, 4096), AttentionTile(16, 64, 16)),
    Specimen("attention, wgmma, a mask's summary", _attention_with_gaps(70, 512), WgmmaAttentionTile(128, 2)),
    Specimen("attention, mma.sync, a head of 512", _attention(20, 40, 512), AttentionTile(16, 16, 16, 2)),
    Specimen("attention, mma.sync, absorbed", _absorbed_attention(16, 50), AttentionTile(16, 16, 16, 4)),
    Specimen("attention, wgmma, a head of 512", _attention(70, 150, 512), WgmmaAttentionTile(64, 1, 2)),
    Specimen("attention, wgmma, absorbed, split", _absorbed_attention(40, 2100), WgmmaAttentionTile(64, 2, 2)),
    Specimen("attention, float32", _attention(40, 70, 24, dtype="float32")),
    Specimen("attention, keys repacked", _attention(260, 70, 18, heads=2)),
    Specimen("attention, wgmma", _attention(150, 300, 64, heads=2), WgmmaAttentionTile(128, 2), sms=2),
    Specimen("attention, wgmma, causal", _attention(200, 200, 128, is_causal=True), WgmmaAttentionTile(128, 2)),
    Specimen("attention, wgmma, batched", _of(ops.attention, *[(3, 72, 64)] * 3), WgmmaAttentionTile(128, 2), sms=2),
    Specimen("attention, wgmma, split", _attention(100, 2100, 64, dtype="bfloat16"), WgmmaAttentionTile(64, 3)),
    Specimen("attention, tcgen05", _attention(200, 400, 64, heads=3), Tcgen05AttentionTile(128, 3), sms=2),
    Specimen("attention, tcgen05, causal", _attention(300, 300, 128, is_causal=True), _LONG_KV),
    Specimen("attention, tcgen05, batched", _of(ops.attention, *[(3, 136, 64)] * 3), _LONG_KV, sms=2),
    Specimen("attention, tcgen05, rescaled", _attention(150, 400, 128, scale=4.0), _LONG_KV),
    Specimen("attention, tcgen05, sinks", _attention_with_sinks(150, 150), _SHORT_KV),
    Specimen("attention, tcgen05, a mask's summary", _attention_with_gaps(140, 512), _SHORT_KV),
    Specimen("attention, tcgen05, split", _attention(140, 2100, 64, dtype="bfloat16"), _LONG_KV),
)
