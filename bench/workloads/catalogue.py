"""The functions that are measured."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from bench.workloads.attention import VARIANTS, Attention, AttentionVariant, ModelAttention
from bench.workloads.convolutions import Conv
from bench.workloads.products import (
    BlockScaledGemm,
    DenseAdd,
    GatedGemm,
    Gemm,
    GgufGemm,
    GroupedGemm,
    Int4Gemm,
    MicroscaledGemm,
    ScaledGemm,
)
from bench.workloads.streaming import Streaming
from bench.workloads.workload import Workload


def _resnet50() -> Iterator[Conv]:
    """Its 23 different convolutions, on 32 channels-last pictures. A bias stands for each batch norm."""

    def layer(name: str, channels: int, filters: int, side: int, taps: int, **options: Any) -> Conv:
        geometry = (side, side), (taps, taps), (taps // 2, taps // 2)
        return Conv(f"resnet50_{name}", 32, channels, filters, *geometry, channels_last=True, **options)

    yield layer("stem", 3, 64, 224, 7, stride=2)
    for stage, (width, side) in enumerate([(64, 56), (128, 28), (256, 14), (512, 7)], 1):
        if stage == 1:  # its shortcut has the shape of its `expand`
            yield layer("1_enter", width, width, side, 1)
        else:
            yield layer(f"{stage}_enter", 2 * width, width, 2 * side, 1)
            yield layer(f"{stage}_3x3_s2", width, width, 2 * side, 3, stride=2)
            yield layer(f"{stage}_shortcut", 2 * width, 4 * width, 2 * side, 1, stride=2, relu=False)
        yield layer(f"{stage}_reduce", 4 * width, width, side, 1)
        yield layer(f"{stage}_3x3", width, width, side, 3)
        yield layer(f"{stage}_expand", width, 4 * width, side, 1, residual=True)


def _llama() -> Iterator[Workload]:
    """Llama-3-8B's four products, and its widest again with quantised weights."""
    layers = {"qkv": (6144, 4096), "out": (4096, 4096), "up": (14336, 4096), "down": (4096, 14336)}
    for (name, sizes), rows in itertools.product(layers.items(), (8, 32, 64, 256, 1024, 4096)):
        yield Gemm(f"llama_{name}_{rows}", rows, *sizes, dtype="bfloat16")
    for rows in 1, 16, 64, 2048:
        yield Int4Gemm(f"w4a16_{rows}", rows, *layers["up"])
        yield ScaledGemm(f"w8a16_{rows}", rows, *layers["up"], "bfloat16", "int8")
        yield ScaledGemm(f"fp8_{rows}", rows, *layers["up"], "float8_e4m3fn", "float8_e4m3fn")
        yield ScaledGemm(f"int8_{rows}", rows, *layers["up"], "int8", "int8")
    yield from (BlockScaledGemm(f"fp8_blocks_of_{block}", 2048, *layers["up"], block) for block in (32, 128))
    for form, rows in itertools.product(("mxfp8", "mxfp4", "nvfp4"), (16, 2048)):
        yield MicroscaledGemm(f"{form}_{rows}", rows, *layers["up"], form)
    yield from (MicroscaledGemm(f"mxfp4_weights_{rows}", rows, *layers["up"], "mxfp4", True) for rows in (1, 16))
    yield from (GatedGemm(f"gated_{rows}", rows, *layers["up"]) for rows in (1, 16, 2048))


_ROWS = (16384, 4096)

WORKLOADS: tuple[Workload, ...] = (
    Gemm("gemm_4096_nt", 4096, 4096, 4096),
    Gemm("gemm_4096_nn", 4096, 4096, 4096, "nn"),
    Gemm("gemm_4096_tn", 4096, 4096, 4096, "tn"),
    Gemm("gemm_4096_bf16", 4096, 4096, 4096, dtype="bfloat16"),
    Gemm("gemm_4096_int8", 4096, 4096, 4096, dtype="int8"),
    Gemm("gemm_2048_f32", 2048, 2048, 2048, "nn", "float32"),
    Gemm("gemm_ragged", 4000, 3000, 2040),
    Gemm("gemm_odd_pitch", 4095, 4097, 4093),
    Gemm("gemm_batched", 1024, 1024, 64, batch=(32,)),
    Gemm("gemm_long_k", 128, 128, 32768),
    Gemm("gemm_16_rows", 16, 14336, 4096),
    Int4Gemm("gemm_int4", 2048, 4096, 4096),
    DenseAdd("dense_add_17_rows", 17, 1000, 512),
    Conv("conv_nhwc_3x3", 32, 128, 128, (56, 56), (3, 3), (1, 1), channels_last=True, out_dtype="float32"),
    Conv("conv_nchw_3x3", 32, 256, 256, (28, 28), (3, 3), (1, 1)),
    Conv("conv2d_nchw_bias", 50, 8, 320, (72, 128), (3, 3), (1, 1), relu=False),
    Conv("conv3d_two_adds", 2, 1280, 1280, (25, 18, 32), (3, 1, 1), (1, 0, 0), shift=True, relu=False),
    Conv("conv_bias_relu_pad", 1, 17, 40, (9, 17), (2, 2), (0, 0), pad_output=True),
    Conv("depthwise_3x3", 32, 144, 144, (56, 56), (3, 3), (1, 1), channels_last=True, depthwise=True),
    Conv("conv_groups_of_4", 32, 128, 128, (56, 56), (3, 3), (1, 1), channels_last=True, groups=32),
    Attention("attention_prefill", 2, (32, 8), 4096, 4096, 128),
    Attention("attention_causal", 2, (32, 8), 4096, 4096, 128, is_causal=True),
    Attention("attention_decode_1", 1, (32, 8), 1, 8192, 128),
    Attention("attention_decode_16", 16, (32, 8), 1, 8192, 128),
    Attention("attention_vit", 64, (12, 12), 197, 197, 64),
    ModelAttention("attention_vae", "wide", 1, 1, 16384),
    ModelAttention("attention_absorbed", "absorbed", 32, 128, 8192),
    ModelAttention("attention_documents", "documents", 1, 32, 8192),
    ModelAttention("attention_buckets", "buckets", 8, 64, 512),
    *(AttentionVariant(f"attention_{kind}", 2, (32, 8), 4096, 4096, 128, kind=kind) for kind in VARIANTS),
    GroupedGemm("experts_16", 16, 14336, 4096, 8),
    GroupedGemm("experts_8192", 8192, 14336, 4096, 8),
    Gemm("gemv_rows", 1, 14336, 4096),
    Gemm("gemv_columns", 1, 14336, 4096, "nn"),
    Int4Gemm("gemv_int4", 1, 14336, 4096),
    DenseAdd("dense_add_1_row", 1, 1000, 512),
    Streaming("softmax", "softmax", _ROWS),
    Streaming("layer_norm", "layer_norm", _ROWS),
    Streaming("sum_all", "sum_all", (2**26,), "float32"),
    Streaming("sum_columns", "sum_columns", _ROWS),
    Streaming("add_silu", "add_silu", _ROWS),
    Streaming("transpose", "transpose", _ROWS),
    Streaming("softmax_1_row", "softmax", (1, 128256), "float32"),
    Streaming("cumsum", "cumsum", (16, 128256), "float32"),
    Streaming("sort", "sort", (16, 128256), "float32"),
    Streaming("token_norm_product", "norm_product", (14336, 4096)),
    Streaming("solve_triangular", "solve", (1024, 64, 128), "float32"),
    GgufGemm("gguf_q4_0_16", 16, 14336, 4096),
    Streaming("route_8_tokens", "route", (8, 128), "float32"),
    Streaming("route_2048_tokens", "route_counts", (2048, 128), "float32"),
    Streaming("split_product_norm", "product_norm", (2048, 8192)),
    Streaming("two_products", "two_products", (4096, 1024)),
    Streaming("token_product_beside_sort", "product_beside_sort", (4096, 4096)),
    *_llama(),
    *_resnet50(),
)
# What a first run on a GPU times first: each main kind of kernel, the most asked for at the front.
HEADLINES = (
    *("conv_bias_relu_pad", "gemm_4096_nt", "attention_causal", "conv_nhwc_3x3", "gemm_16_rows", "gemv_int4"),
    *("attention_decode_16", "fp8_2048", "conv_nchw_3x3", "conv3d_two_adds", "attention_prefill", "layer_norm"),
)
# These sweep sizes, which matters only when they are timed. Elsewhere a few stand for them all.
SWEEPS = {each.name for each in (*_llama(), *_resnet50())} - {"w4a16_16", "w8a16_16", "fp8_2048", "gated_16"}
