"""Small workloads, and a device that needs no GPU. Its times are made up, to test the arithmetic on them."""

import itertools
import os
import time
from types import SimpleNamespace

from bench.report.results import Result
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

GEMM = Gemm("gemm_nt", 40, 24, 48)
ADD_SILU = Streaming("add_silu", "add_silu", (9, 40))

# Every branch of the workloads, at sizes that all differ, so that swapped axes show.
SMALL = (
    GEMM,
    Gemm("gemm_nn", 17, 24, 40, "nn"),
    Gemm("gemm_tn", 17, 24, 128, "tn"),
    Gemm("gemm_bf16", 17, 24, 40, dtype="bfloat16"),
    Gemm("gemm_int8", 17, 24, 40, dtype="int8"),
    Gemm("gemm_f32", 70, 24, 40, "nn", "float32"),
    Gemm("gemm_batched", 17, 24, 40, batch=(3,)),
    Int4Gemm("gemm_int4", 3, 10, 64),
    DenseAdd("dense_add", 5, 12, 16),
    Conv("conv_nhwc", 2, 32, 24, (5, 7), (3, 3), (1, 1), channels_last=True, out_dtype="float32"),
    Conv("conv_block", 2, 8, 12, (5, 7), (3, 3), (1, 1), channels_last=True, stride=2, groups=2, residual=True),
    Conv("conv_nchw", 2, 4, 6, (5, 7), (3, 3), (1, 1)),
    Conv("conv3d", 2, 4, 6, (5, 3, 7), (3, 1, 1), (1, 0, 0), shift=True, relu=False),
    Conv("conv_pad", 1, 3, 4, (5, 7), (2, 2), (0, 0), pad_output=True),
    Conv("depthwise", 2, 6, 6, (5, 7), (3, 3), (1, 1), channels_last=True, depthwise=True),
    Streaming("softmax", "softmax", (9, 40)),
    Streaming("layer_norm", "layer_norm", (9, 40)),
    Streaming("sum_all", "sum_all", (500,), "float32"),
    Streaming("sum_columns", "sum_columns", (9, 40)),
    ADD_SILU,
    Streaming("transpose", "transpose", (70, 90)),
)
# Those that are not held against DLight.
NEWER = (
    Int4Gemm("w4a16", 3, 10, 128),
    ScaledGemm("w8a16", 3, 24, 128, "bfloat16", "int8"),
    ScaledGemm("fp8", 17, 32, 128, "float8_e4m3fn", "float8_e4m3fn"),
    ScaledGemm("int8", 17, 24, 128, "int8", "int8"),
    BlockScaledGemm("fp8_blocks", 17, 32, 128, 32),
    *(MicroscaledGemm(form, 17, 32, 128, form) for form in ("mxfp8", "nvfp4")),
    MicroscaledGemm("mxfp4_weights", 3, 32, 128, "mxfp4", only_weights=True),
    GatedGemm("gated", 3, 24, 40),
    GroupedGemm("experts", 19, 24, 40, 3),
    Attention("attention", 2, (4, 2), 19, 70, 16),
    Attention("attention_causal", 1, (4, 2), 70, 70, 16, is_causal=True),
    *(AttentionVariant(f"attention_{kind}", 2, (4, 2), 19, 128, 16, kind=kind) for kind in VARIANTS),
    *(ModelAttention(f"attention_{kind}", kind, 1, 2, 24) for kind in ("wide", "absorbed", "documents", "buckets")),
    Streaming("cumsum", "cumsum", (3, 70), "float32"),
    Streaming("solve", "solve", (2, 8, 5), "float32"),
    GgufGemm("gguf", 3, 10, 128),
    Streaming("sort", "sort", (3, 70), "float32"),
    Streaming("route", "route", (3, 70), "float32"),
    Streaming("norm_product", "norm_product", (70, 40)),
    Streaming("route_counts", "route_counts", (3, 70), "float32"),
    *(Streaming(kind, kind, (16, 40)) for kind in ("product_norm", "two_products", "product_beside_sort")),
)


class CpuDevice:
    """CPU tensors and the simulator. A replay of a graph runs its calls again."""

    name, torch_device, lightsched_device, compile_backend = "Stand-in", "cpu", "sim", "eager"

    def __init__(self, l2_bytes=1024, times=(1e-3,)):
        self.l2_bytes, self.usable = l2_bytes, True
        self._times = itertools.cycle(times)

    def capture(self, run):
        run()
        return SimpleNamespace(replay=run)

    def seconds(self, graph):
        return next(self._times)

    def is_usable(self):
        return self.usable


def cpu_session():
    """With Triton's kernels in its interpreter, which has to be chosen before Triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    from bench.gpu.session import Session
    from bench.gpu.timing import Effort

    return Session("sm_80", CpuDevice, Effort(most_sets=2, least_calls=1))


def troubled_session():
    """Does what the name of a job's case says. A result's note is the process that gave it."""

    def handle(job):
        if job is None:
            return {"gpu": "Stand-in", "target": "sm_80", "versions": {}}
        if job.case.name == "hang":
            time.sleep(600)
        if job.case.name == "crash":
            os._exit(7)
        if job.case.name == "raise":
            raise RuntimeError("first line\nsecond line")
        return Result("ok", str(os.getpid()), microseconds=1.0), job.case.name != "spoil"

    return handle
