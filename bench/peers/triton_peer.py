"""Triton as a peer: which kernel does a workload, in which configurations. Triton compiles with no GPU."""

from __future__ import annotations

import functools
import importlib.util
import math
import os
import tempfile
import warnings
from typing import Any

import attrs

from bench.peers.dlight import Binary, PeerError
from bench.report.tables import one_line
from bench.workloads.attention import Attention, AttentionVariant
from bench.workloads.convolutions import Conv
from bench.workloads.products import Gemm, Int4Gemm, ScaledGemm
from bench.workloads.streaming import Streaming
from bench.workloads.workload import Workload

_TYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "int8": "i8", "int32": "i32"}
_TYPES |= {"uint32": "u32", "float8_e4m3fn": "fp8e4nv"}

# Rows, columns, depth, warps and stages.
_LARGE_TILES = ((128, 256, 64, 8, 3), (128, 128, 64, 4, 3), (128, 128, 32, 4, 4))
_TILES_BY_TYPE = {
    "float32": ((128, 128, 16, 8, 3), (64, 64, 32, 4, 3)),
    "int8": ((128, 256, 128, 8, 3), (128, 128, 128, 8, 3)),
}
_SMALL_TILES = ((16, 64, 128, 4, 4), (16, 32, 256, 2, 3))
_ATTENTION_TILES = ((128, 64, 4, 3), (128, 64, 8, 3), (128, 128, 8, 2))  # queries, keys, warps and stages
_LONGEST_ROW = 2**15  # that one program holds
_FEW_OUTPUTS = 2**18  # large tiles would leave most SMs idle


@attrs.frozen
class Configuration:
    kernel: str
    grid: tuple[int, ...]
    sizes: dict[str, int]
    tile: dict[str, int]
    warps: int = 4
    stages: int = 3

    @property
    def function(self) -> Any:
        from bench.peers import triton_kernels

        return getattr(triton_kernels, self.kernel)

    def launch(self, *tensors: Any) -> None:
        self.function[self.grid](*tensors, **self.sizes, **self.tile, num_warps=self.warps, num_stages=self.stages)

    def __str__(self) -> str:
        return f"tile {'x'.join(map(str, self.tile.values()))}, {self.warps} warps"


def is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def configurations(workload: object) -> list[Configuration]:
    """The ways to run a workload; none for a kind that has no plain kernel."""
    if isinstance(workload, Gemm):
        return _gemm(workload)
    if isinstance(workload, Int4Gemm | ScaledGemm):
        return _quantised(workload)
    if isinstance(workload, Attention):
        return _attention(workload)
    if isinstance(workload, Conv) and workload.channels_last and not workload.depthwise:
        return _conv(workload)
    return _streaming(workload) if isinstance(workload, Streaming) else []


def _gemm(gemm: Gemm) -> list[Configuration]:
    sizes = {"M": gemm.m, "N": gemm.n, "K": gemm.k}
    sizes |= {"X_TRANSPOSED": gemm.layout[0] == "t", "W_TRANSPOSED": gemm.layout[1] == "t"}
    is_small = gemm.m * gemm.n < _FEW_OUTPUTS
    tiles = _TILES_BY_TYPE.get(gemm.dtype, _SMALL_TILES if is_small else _LARGE_TILES)
    return [
        Configuration(
            "gemm",
            (math.ceil(gemm.m / m) * math.ceil(gemm.n / n), math.prod(gemm.batch)),
            sizes,
            {"BM": m, "BN": n, "BK": k},
            warps,
            stages,
        )
        for m, n, k, warps, stages in tiles
    ]


def _quantised(gemm: Int4Gemm | ScaledGemm) -> list[Configuration]:
    tiles = (
        ((16, 64, 128, 4, 4), (64, 64, 128, 4, 4)) if gemm.m <= 64 else ((128, 128, 128, 8, 3), (128, 128, 64, 4, 3))
    )
    kernel, sizes = (
        "int4_gemm" if isinstance(gemm, Int4Gemm) else "scaled_gemm",
        {"M": gemm.m, "N": gemm.n, "K": gemm.k},
    )
    return [
        Configuration(kernel, (math.ceil(gemm.m / m), math.ceil(gemm.n / n)), sizes, {"BM": m, "BN": n, "BK": k}, *rest)
        for m, n, k, *rest in tiles
        if gemm.k % k == 0
    ]


def _attention(attention: Attention) -> list[Configuration]:
    """Heads that share keys are further rows, where no mask tells them apart."""
    sharing = attention.heads[0] // attention.heads[1]
    packed = 1 if attention.is_causal or isinstance(attention, AttentionVariant) else sharing
    rows, matrices = attention.queries * packed, attention.batch * attention.heads[0] // packed
    sizes = {"ROWS": rows, "KEYS": attention.keys, "HEAD": attention.head, "SHARING": sharing // packed}
    kernel, more = "attention", dict[str, Any](IS_CAUSAL=attention.is_causal)
    if isinstance(attention, AttentionVariant):
        kernel, more = "attention_variant", {"HEADS": attention.heads[0], "KIND": attention.kind}
    return [
        Configuration(kernel, (math.ceil(rows / m), matrices), sizes | more, {"BM": m, "BN": n}, warps, stages)
        for m, n, warps, stages in (_ATTENTION_TILES if rows > 16 else ((16, 64, 4, 4), (16, 128, 4, 3)))
    ]


def _conv(conv: Conv) -> list[Configuration]:
    if conv.positions != conv.size or conv.taps[0] != conv.taps[1] or not conv.relu or conv.residual or conv.groups > 1:
        return []
    (height, width), pixels = conv.size, conv.batch * math.prod(conv.size)
    sizes = {"PIXELS": pixels, "HEIGHT": height, "WIDTH": width}
    sizes |= {"CHANNELS": conv.channels, "FILTERS": conv.filters, "TAPS": conv.taps[0]}
    # The tiles are turned, since there are many pixels and few filters.
    return [
        Configuration(
            "conv_nhwc",
            (math.ceil(pixels / m), math.ceil(conv.filters / n)),
            sizes,
            {"BM": m, "BN": n, "BK": k},
            warps,
            stages,
        )
        for n, m, k, warps, stages in _LARGE_TILES
        if conv.channels % k == 0
    ]


def _streaming(workload: Streaming) -> list[Configuration]:
    kind, columns, size = workload.kind, workload.shape[-1], math.prod(workload.shape)
    rows = size // columns
    if kind in ("softmax", "layer_norm") and columns <= _LONGEST_ROW:
        block = 1 << (columns - 1).bit_length()
        return [Configuration(kind, (rows,), {"COLUMNS": columns}, {"BLOCK": block}, warps) for warps in (4, 8)]
    if kind == "add_silu":
        return [Configuration(kind, (math.ceil(size / 2048),), {"SIZE": size}, {"BLOCK": 2048})]
    if kind == "transpose":
        grid = (math.ceil(columns / 64), math.ceil(rows / 64))
        return [Configuration(kind, grid, {"ROWS": rows, "COLUMNS": columns}, {"BLOCK": 64})]
    return []


@functools.cache
def binaries(workload: Workload | None, arch: str) -> list[Binary]:
    """Each configuration's machine code, compiled with an empty cache, and the CPU time that took."""
    if workload is None or not is_installed() or not configurations(workload):
        return []
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    function = workload.module().function()
    pointers = {buffer.name: f"*{_TYPES[buffer.dtype]}" for buffer in function.inputs + function.outputs}
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(len(pointers))}
    target, found = GPUTarget("cuda", int(arch[3:].rstrip("a")), 32), []
    for each in configurations(workload):
        constants = each.sizes | each.tile
        source = ASTSource(each.function, pointers | dict.fromkeys(constants, "constexpr"), constants, aligned)
        with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            triton.knobs.cache.dir = folder
            start = _cpu_seconds()
            try:
                kernel = triton.compile(source, target, {"num_warps": each.warps, "num_stages": each.stages})
            except Exception as error:
                raise PeerError(one_line(error)) from error
            found.append(Binary(kernel.asm["cubin"], _cpu_seconds() - start))
    return found


def _cpu_seconds() -> float:
    """Children included: Triton runs ptxas as a program."""
    used = os.times()
    return used.user + used.system + used.children_user + used.children_system
