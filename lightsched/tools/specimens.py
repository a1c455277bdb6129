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
from lightsched.tools.specimen_functions import (
    BLOCK_FORMATS,
    absorbed_attention,
    applied,
    attention,
    attention_with_gaps,
    attention_with_sinks,
    causal_product,
    experts,
    four_bit,
    fp8,
    gated,
    gguf,
    grouped,
    microscaled,
    padded_convolution,
    product,
    quantised,
    routing,
    scatter,
    side_by_side,
    solve,
    two_products,
    windows,
)

_AttentionTile = AttentionTile | TmaAttentionTile
_LONG_KV, _SHORT_KV = Tcgen05AttentionTile(128, 2), Tcgen05AttentionTile(64, 3)

_N = te.var("n")
_MMA, _LARGE_MMA = MmaTile(64, 64, 64, 32, 32), MmaTile(128, 128, 128, 64, 64)
_SINGLE, _PAIRED, _SWAPPED = Tcgen05Tile(128, 64), Tcgen05Tile(128, 128, paired=True), Tcgen05Tile(16, 128)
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


def _cooperative(rows: int, columns: int, cluster: tuple[int, int] = (1, 1)) -> WgmmaTile:
    return WgmmaTile(rows, columns, False, *cluster)


def _ping_pong(rows: int, columns: int, cluster: tuple[int, int] = (1, 1)) -> WgmmaTile:
    return WgmmaTile(rows, columns, True, *cluster)


ELEMENTWISE = Specimen("a cubin loads and runs", applied(ops.silu, (70, 120), dtype="float32"))

# Within each kind, the plainest comes first: the first failure then says the most.
SPECIMENS = (
    ELEMENTWISE,
    Specimen("4-bit weights, unpacked", four_bit(0, 70, 96)),
    Specimen("transpose", applied(ops.transpose, (70, 520))),
    Specimen("three channels, deinterleaved", applied(ops.transpose, (2, 24, 40, 3), axes=(0, 3, 1, 2))),
    Specimen("pooling", applied(ops.max_pool, (2, 3, 17, 19), window=3, stride=2, padding=1)),
    Specimen(
        "depthwise convolution, filters repacked",
        applied(ops.conv2d, (2, 28, 28, 48), (48, 1, 3, 3), padding=1, groups=48, layout="NHWC", kernel_layout="OIHW"),
    ),
    Specimen("GELU of bfloat16", applied(ops.gelu, (70, 120), dtype="bfloat16")),
    Specimen("GELU by tanh", applied(ops.gelu, (70, 120), approximate="tanh")),
    # Scatters, scans and sorts
    Specimen("scatter, the last update wins", scatter(ops.index_copy)),
    Specimen("scatter, updates added", scatter(ops.index_add)),
    Specimen("running sums of short rows", applied(ops.cumsum, (70, 200), dtype="float32")),
    Specimen("running sums of long rows", applied(ops.cumsum, (2, 20_003), dtype="int32")),
    Specimen("sort in a block", applied(ops.argsort, (7, 200))),
    Specimen("triangular solve", applied(solve, (3, 24, 24), (3, 24, 40), dtype="float32")),
    Specimen("triangular solve, in panels", applied(solve, (70, 70), (70, 40), dtype="float32")),
    Specimen("sort of long rows", applied(ops.sort, (2, 9001), dtype="float32")),
    Specimen("top 50 of a long row", applied(lambda x: ops.topk(x, 50)[1], (1, 9001), dtype="float32")),
    Specimen("a launch shared in turn, in one block", applied(routing, (7, 120), dtype="int32"), sms=None),
    Specimen("a launch shared in turn, in stripes", applied(routing, (75, 120), dtype="int32"), sms=None),
    Specimen(
        "a norm, after the sums that finish its row",
        applied(lambda x, w: ops.rms_norm(ops.dense(x, w)), (20, 2048), (120, 2048)),
        sms=None,
    ),
    Specimen("a launch shared side by side", applied(side_by_side, (9, 4104), (11, 200), dtype="int32")),
    Specimen(
        "products that share a launch", applied(two_products, (40, 72), (64, 72), (70, 64), (64, 64)), _MMA, sms=None
    ),
    Specimen(
        "wgmma, products that share a launch",
        applied(two_products, (152, 72), (200, 72), (264, 64), (200, 64)),
        WgmmaTile(128, 64, cluster_n=2),
        sms=None,
    ),
    Specimen(
        "a norm, repeated in each block of its product",
        applied(lambda x, w: ops.dense(ops.rms_norm(x), w), (1, 1032), (1100, 1032)),
        sms=None,
    ),
    # Reductions
    Specimen("sums of rows of 8", applied(ops.sum, (1100, 8), axis=1)),
    Specimen("argmax of rows", applied(ops.argmax, (7, 2008), axis=1)),
    Specimen("variance of rows", applied(ops.variance, (70, 200), axis=1)),
    Specimen("sums of columns, split", applied(ops.sum, (3000, 72), axis=0)),
    Specimen("a maximum of symbolic length, split", applied(ops.max, (_N,), dtype="float32"), dims={"n": 100_003}),
    Specimen("softmax of rows of 8", applied(ops.softmax, (1100, 8))),
    Specimen("softmax in a warp", applied(ops.softmax, (70, 200))),
    Specimen("softmax of columns", applied(ops.softmax, (300, 72), axis=0)),
    Specimen("softmax of rows too long to hold", applied(ops.softmax, (3, 40_008))),
    Specimen("softmax of a long row, split", applied(ops.softmax, (1, 20_008))),
    Specimen("softmax of long columns, split", applied(ops.softmax, (_N, 8), axis=0), dims={"n": 5003}),
    Specimen("layer norm of symbolic rows", applied(ops.layer_norm, (5, _N)), dims={"n": 20_008}),
    Specimen(
        "layer norm behind a permute", applied(lambda x: ops.layer_norm(ops.transpose(x, (0, 2, 1))), (3, 40, 56))
    ),
    Specimen("matrix times vector, short rows", applied(ops.dense, (1, 8), (700, 8))),
    Specimen("matrix times vector", applied(ops.dense, (1, 2008), (14, 2008))),
    Specimen("vector times matrix, split", applied(ops.matmul, (1, 3000), (3000, 72))),
    Specimen("vector times matrix, symbolic depth", applied(ops.matmul, (1, _N), (_N, 72)), dims={"n": 3001}),
    Specimen("4-bit matrix times vector", four_bit(1, 72, 1024)),
    Specimen("two matrices times a vector, gated", applied(gated, (1, 1000), (72, 1000), (72, 1000))),
    # mma.sync, and FMA
    Specimen("mma.sync, K-major operands", product(200, 136, 400), _LARGE_MMA),
    Specimen("mma.sync, MN-major bfloat16", product(72, 88, 200, "tn", "bfloat16"), _MMA),
    Specimen("mma.sync, copies of 4 and 8 bytes", product(70, 76, 202, "nn"), _MMA, sms=None),
    Specimen("mma.sync, through registers", product(71, 73, 75, "nt"), _MMA, sms=None),
    Specimen("mma.sync, MN-major through registers", product(71, 73, 75, "tn"), _MMA, sms=None),
    Specimen("mma.sync, int8, split", product(40, 56, 4112, dtype="int8"), _MMA),
    Specimen("mma.sync, the last wave split", product(120, 264, 4104), _MMA),
    Specimen("mma.sync, tf32", product(72, 88, 100, dtype="float32"), _MMA, tf32=True),
    Specimen("mma.sync, 4-bit weights", four_bit(9, 72, 64), _MMA, sms=None),
    Specimen("mma.sync, 4-bit weights unpacked first", four_bit(520, 72, 256), _LARGE_MMA),
    Specimen("mma.sync, convolution and pad", applied(padded_convolution, (1, 9, 11, 24), (40, 3, 3, 24)), _MMA),
    Specimen(
        "mma.sync, channels first, repacked", applied(ops.conv2d, (2, 32, 16, 24), (72, 32, 3, 3), padding=1), _MMA
    ),
    Specimen(
        "mma.sync, transposed convolution", applied(ops.conv_transpose, (1, 32, 9, 9), (32, 40, 4, 4), stride=2), _MMA
    ),
    Specimen("mma.sync, narrow groups merged", grouped(7, 4), MmaTile(128, 16, 64, 32, 16)),
    Specimen("mma.sync, causal product", applied(causal_product, (72, 72), (72, 40)), _MMA),
    Specimen("mma.sync, causal product, split", applied(causal_product, (56, 2056), (2056, 40)), _MMA),
    Specimen("FMA, split", product(40, 56, 1028, dtype="float32"), _MMA),
    Specimen("FMA, the last wave split", product(56, 264, 1028, dtype="float32"), _MMA),
    Specimen("FMA, copies of 4 and 8 bytes", product(71, 74, 75, "nn", "float32"), _MMA, sms=None),
    Specimen("FMA, int8 weights", quantised(13, "int8", dtype="float32"), _MMA, sms=None),
    # wgmma
    Specimen("wgmma, K-major operands", product(328, 264, 600), _ping_pong(64, 256)),
    Specimen("wgmma, MN-major operands", product(328, 264, 400, "tn"), _ping_pong(128, 128)),
    Specimen("wgmma, cooperative, GELU", product(328, 264, 400, then=ops.gelu), _cooperative(128, 64)),
    Specimen("wgmma, bfloat16, odd width", product(328, 391, 400, dtype="bfloat16"), _cooperative(128, 192)),
    Specimen("wgmma, split", product(72, 120, 2056), _cooperative(128, 128)),
    Specimen("wgmma, the last wave split", product(120, 264, 4104), _cooperative(128, 64)),
    Specimen("wgmma, the last wave split, odd width", product(56, 263, 4104), _ping_pong(64, 64)),
    Specimen(
        "wgmma, convolution and pad", applied(padded_convolution, (4, 14, 14, 40), (72, 3, 3, 40)), _ping_pong(128, 64)
    ),
    Specimen("wgmma, copies of 4 and 8 bytes", product(130, 140, 70, "nn"), _ping_pong(64, 64), sms=None),
    Specimen(
        "wgmma, channels first", applied(ops.conv2d, (2, 40, 16, 24), (72, 40, 3, 3), padding=1), _ping_pong(64, 128)
    ),
    Specimen("wgmma, narrow groups merged", grouped(7, 8), _ping_pong(128, 64)),
    Specimen("wgmma, im2col in 1 dimension", windows((2, 101, 64), stride=3, dilation=2), _ping_pong(64, 64)),
    Specimen("wgmma, im2col in 2 dimensions", windows((3, 19, 14, 64), stride=2), _ping_pong(128, 64, (1, 2))),
    Specimen("wgmma, im2col in 3 dimensions", windows((2, 3, 5, 7, 64)), _ping_pong(64, 64)),
    Specimen(
        "wgmma, im2col for B", applied(ops.conv2d, (2, 64, 8, 12), (72, 64, 3, 3), padding=1), _ping_pong(64, 128)
    ),
    Specimen(
        "wgmma, im2col for B, multicast",
        applied(ops.conv2d, (2, 64, 8, 12), (72, 64, 3, 3), padding=1),
        _ping_pong(64, 128, (2, 1)),
    ),
    Specimen("wgmma, ping-pong, multicast of A", product(328, 264, 400), _ping_pong(128, 64, (1, 2))),
    Specimen(
        "wgmma, ping-pong, multicast of B, batched",
        product(200, 136, 400, "nn", batch=(3,)),
        _ping_pong(64, 128, (2, 1)),
    ),
    Specimen("wgmma, cooperative, multicast of A", product(520, 264, 400, "tn"), _cooperative(256, 128, (1, 2))),
    Specimen("wgmma, cooperative, multicast of B", product(520, 520, 400), _cooperative(128, 256, (2, 1))),
    Specimen("wgmma, clusters on the whole GPU", product(2808, 760, 72), _cooperative(128, 64, (2, 1)), sms=None),
    # tcgen05
    Specimen("tcgen05, K-major operands", product(328, 520, 400), Tcgen05Tile(128, 256)),
    Specimen("tcgen05, MN-major operands", product(328, 264, 400, "tn"), Tcgen05Tile(128, 128)),
    Specimen("tcgen05, GELU, batched", product(136, 264, 600, batch=(2,), then=ops.gelu), _SINGLE),
    Specimen("tcgen05, bfloat16, odd width", product(328, 391, 400, dtype="bfloat16"), Tcgen05Tile(128, 192)),
    Specimen("tcgen05, the last wave split", product(120, 264, 4104), _SINGLE),
    Specimen("tcgen05, the last wave split, odd width", product(56, 263, 4104), _SINGLE),
    Specimen("tcgen05, convolution and pad", applied(padded_convolution, (4, 14, 14, 40), (72, 3, 3, 40)), _SINGLE),
    Specimen("tcgen05, copies of 4 and 8 bytes", product(130, 140, 70, "nn"), _SINGLE, sms=None),
    Specimen("tcgen05, channels first", applied(ops.conv2d, (2, 40, 16, 24), (72, 40, 3, 3), padding=1), _SINGLE),
    Specimen("tcgen05, narrow groups merged", grouped(7, 8), _SINGLE),
    Specimen("tcgen05, im2col in 1 dimension", windows((2, 101, 64), stride=3, dilation=2), _SINGLE),
    Specimen("tcgen05, im2col in 3 dimensions", windows((2, 3, 5, 7, 64)), _SINGLE),
    Specimen("tcgen05, gate and up by TMA", applied(gated, (70, 200), (96, 200), (96, 200)), _SINGLE, sms=None),
    Specimen("tcgen05, gate and up", applied(gated, (70, 200), (72, 200), (72, 200)), _SINGLE, sms=None),
    Specimen("tcgen05, grouped GEMM", experts, _SINGLE),
    Specimen(
        "tcgen05, residual", applied(lambda x, w, r: ops.dense(x, w) + r, (200, 72), (136, 72), (200, 136)), _SINGLE
    ),
    Specimen("tcgen05, fp8", fp8("e5m2", "e4m3fn"), Tcgen05Tile(128, 128)),
    Specimen("tcgen05, fp8 with scales in blocks of 32", fp8("e4m3fn", "e4m3fn", 32), _SINGLE),
    Specimen("tcgen05, int8", product(136, 200, 656, dtype="int8"), _SINGLE, needs="tcgen05 int8"),
    Specimen("tcgen05, swapped", product(13, 648, 720), _SWAPPED),
    Specimen("tcgen05, swapped, split", product(27, 136, 2056, "nn"), Tcgen05Tile(32, 128)),
    Specimen("tcgen05, swapped, MN-major", product(56, 264, 400, "tn"), Tcgen05Tile(64, 128)),
    Specimen("tcgen05, pairs", product(520, 520, 400), Tcgen05Tile(128, 256, paired=True)),
    Specimen("tcgen05, pairs, MN-major operands", product(328, 264, 400, "tn"), _PAIRED),
    Specimen("tcgen05, pairs, split", product(200, 184, 2056), Tcgen05Tile(128, 192, paired=True)),
    Specimen("tcgen05, pairs, im2col in 2 dimensions", windows((3, 19, 14, 64), stride=2), _PAIRED),
    Specimen("tcgen05, pairs, im2col for B", applied(ops.conv2d, (2, 64, 8, 12), (72, 64, 3, 3), padding=1), _PAIRED),
    Specimen("tcgen05, pairs, fp8 with block scales", fp8("e4m3fn", "e4m3fn", 128), _PAIRED),
    Specimen("tcgen05, pairs on the whole GPU", product(2808, 888, 72), Tcgen05Tile(128, 64, paired=True), sms=None),
    # Operands of 8 bits
    Specimen("mma.sync, fp8", fp8("e4m3fn", "e5m2"), _MMA),
    Specimen("mma.sync, fp8 with block scales", fp8("e4m3fn", "e4m3fn", 128), _MMA),
    Specimen("mma.sync, fp8 with block scales, large", fp8("e4m3fn", "e4m3fn", 128), MmaTile(128, 128, 128, 32, 64)),
    Specimen("wgmma, int8", product(136, 200, 656, dtype="int8"), _cooperative(128, 256)),
    Specimen("mma.sync, fp8 with scales in blocks of 32", fp8("e4m3fn", "e4m3fn", 32), _MMA),
    Specimen("wgmma, fp8 with scales in blocks of 32", fp8("e4m3fn", "e4m3fn", 32), _cooperative(128, 128)),
    Specimen("wgmma, fp8", fp8("e5m2", "e4m3fn"), _cooperative(128, 128)),
    Specimen("wgmma, fp8 with block scales", fp8("e4m3fn", "e4m3fn", 128), _cooperative(128, 192)),
    # Scales that tensor cores apply
    *(
        Specimen(f"{title}, {form}", microscaled(form, rows), tile, needs=feature)
        for form in BLOCK_FORMATS
        for title, rows, tile, feature in _SCALED_TILES
    ),
    Specimen("tcgen05, NVFP4, split", microscaled("NVFP4", 40, 4352), _SINGLE),
    Specimen(
        "scaled mma.sync, split",
        microscaled("MXFP4", 13, 8192),
        MmaTile(16, 128, 128, 16, 32),
        sms=16,
        needs="scaled mma.sync",
    ),
    Specimen("MXFP4, expanded on older GPUs", microscaled("MXFP4", 520, 256), sms=1),
    # Packed weights
    Specimen("packed mma.sync, MXFP4", microscaled("MXFP4", 13, 576, "bfloat16"), PackedMmaTile(16, 128, 64, 2)),
    Specimen("packed wgmma, NVFP4", microscaled("NVFP4", 27, 576, "bfloat16"), PackedWgmmaTile(32, 128, 32, 1)),
    Specimen("packed mma.sync, 4 bits", four_bit(13, 136, 1280), PackedMmaTile(16, 64, 64, 2), sms=None),
    Specimen("packed mma.sync, GGUF blocks", gguf(13, 136, 1280), PackedMmaTile(16, 64, 64, 2), sms=None),
    Specimen("packed mma.sync, GGUF blocks, split", gguf(5, 264, 4096), PackedMmaTile(8, 64, 32, 4)),
    Specimen("packed mma.sync, 4 bits, split", four_bit(5, 264, 4096), PackedMmaTile(8, 64, 32, 4)),
    Specimen("packed mma.sync, GPTQ's layout", quantised(50, "uint32"), PackedMmaTile(64, 128, 32, 1)),
    Specimen("packed mma.sync, AWQ's layout", quantised(13, "uint32", along="N"), PackedMmaTile(16, 128, 64, 2)),
    Specimen("packed mma.sync, int8", quantised(13, "int8", dtype="bfloat16"), PackedMmaTile(16, 128, 32, 1)),
    Specimen("packed mma.sync, fp8 along N", quantised(7, "float8_e4m3fn", along="N"), PackedMmaTile(8, 64, 32, 2)),
    Specimen("packed wgmma, 4 bits", four_bit(136, 264, 640), PackedWgmmaTile(128, 256, 32, 1), sms=None),
    Specimen("packed wgmma, 4 bits, split", four_bit(50, 520, 4096), PackedWgmmaTile(64, 128, 32, 2)),
    Specimen("packed wgmma, GPTQ's layout", quantised(27, "uint32"), PackedWgmmaTile(32, 128, 32, 2)),
    Specimen("packed wgmma, AWQ's layout", quantised(13, "uint32", along="N"), PackedWgmmaTile(16, 128, 32, 1)),
    Specimen("packed wgmma, fp8", quantised(7, "float8_e4m3fn", dtype="bfloat16"), PackedWgmmaTile(8, 128, 32, 1)),
    # Combined products
    Specimen("mma.sync, gate and up", applied(gated, (13, 200), (72, 200), (72, 200)), _MMA),
    Specimen("mma.sync, gate and up, split", applied(gated, (13, 4104), (32, 4104), (32, 4104)), _MMA),
    Specimen("mma.sync, grouped GEMM", experts, _MMA),
    Specimen("mma.sync, residual", applied(lambda x, w, r: ops.dense(x, w) + r, (70, 72), (136, 72), (70, 136)), _MMA),
    Specimen("FMA, gate and up", applied(gated, (13, 200), (72, 200), (72, 200), dtype="float32"), _MMA),
    Specimen("FMA, grouped GEMM", lambda: experts("float32"), _MMA),
    Specimen(
        "wgmma, gate and up by TMA", applied(gated, (70, 200), (96, 200), (96, 200)), _ping_pong(64, 64), sms=None
    ),
    Specimen("wgmma, gate and up", applied(gated, (70, 200), (72, 200), (72, 200)), _ping_pong(64, 64), sms=None),
    Specimen("wgmma, grouped GEMM", experts, _ping_pong(64, 128)),
    Specimen("wgmma, grouped GEMM, multicast", experts, _cooperative(128, 128, (1, 2))),
    Specimen(
        "wgmma, residual",
        applied(lambda x, w, r: ops.dense(x, w) + r, (200, 72), (136, 72), (200, 136)),
        _ping_pong(64, 128),
    ),
    # Attention
    Specimen("attention, mma.sync", attention(150, 200, 64), AttentionTile(128, 64, 32)),
    Specimen("attention, mma.sync, causal", attention(150, 150, 128, is_causal=True), AttentionTile(128, 32, 32)),
    Specimen("attention, mma.sync, a head of 256", attention(70, 70, 256), AttentionTile(64, 32, 16)),
    Specimen("attention, decoding", attention(1, 200, 128, heads=4)),
    Specimen("attention, decoding, split", attention(1, 1100, 128, heads=4)),
    Specimen("attention, sinks", attention_with_sinks(70, 100), AttentionTile(64, 32, 16)),
    Specimen("attention, sinks, split", attention_with_sinks(4, 1100)),
    Specimen("attention, wgmma, sinks", attention_with_sinks(100, 150), WgmmaAttentionTile(64, 2)),
    Specimen("attention, a mask's summary", attention_with_gaps(2, 4096), AttentionTile(16, 64, 16)),
    Specimen("attention, wgmma, a mask's summary", attention_with_gaps(70, 512), WgmmaAttentionTile(128, 2)),
    Specimen("attention, mma.sync, a head of 512", attention(20, 40, 512), AttentionTile(16, 16, 16, 2)),
    Specimen("attention, mma.sync, absorbed", absorbed_attention(16, 50), AttentionTile(16, 16, 16, 4)),
    Specimen("attention, wgmma, a head of 512", attention(70, 150, 512), WgmmaAttentionTile(64, 1, 2)),
    Specimen("attention, wgmma, absorbed, split", absorbed_attention(40, 2100), WgmmaAttentionTile(64, 2, 2)),
    Specimen("attention, float32", attention(40, 70, 24, dtype="float32")),
    Specimen("attention, keys repacked", attention(260, 70, 18, heads=2)),
    Specimen("attention, wgmma", attention(150, 300, 64, heads=2), WgmmaAttentionTile(128, 2), sms=2),
    Specimen("attention, wgmma, causal", attention(200, 200, 128, is_causal=True), WgmmaAttentionTile(128, 2)),
    Specimen(
        "attention, wgmma, batched", applied(ops.attention, *[(3, 72, 64)] * 3), WgmmaAttentionTile(128, 2), sms=2
    ),
    Specimen("attention, wgmma, split", attention(100, 2100, 64, dtype="bfloat16"), WgmmaAttentionTile(64, 3)),
    Specimen("attention, tcgen05", attention(200, 400, 64, heads=3), Tcgen05AttentionTile(128, 3), sms=2),
    Specimen("attention, tcgen05, causal", attention(300, 300, 128, is_causal=True), _LONG_KV),
    Specimen("attention, tcgen05, batched", applied(ops.attention, *[(3, 136, 64)] * 3), _LONG_KV, sms=2),
    Specimen("attention, tcgen05, rescaled", attention(150, 400, 128, scale=4.0), _LONG_KV),
    Specimen("attention, tcgen05, sinks", attention_with_sinks(150, 150), _SHORT_KV),
    Specimen("attention, tcgen05, a mask's summary", attention_with_gaps(140, 512), _SHORT_KV),
    Specimen("attention, tcgen05, split", attention(140, 2100, 64, dtype="bfloat16"), _LONG_KV),
)
