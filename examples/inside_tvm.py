"""Compile with TVM, with lightsched in DLight's place. It needs TVM and a C++ compiler, and no GPU.

    python examples/inside_tvm.py [conv | resnet | resnet_int8 | llama] [sm_80]

The library that it writes runs in TVM's own runtime. The weights are arguments, so none is downloaded.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relax, te, tirx, topi
from tvm.relax import op
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache, RopeMode, TIRPagedKVCache

from lightsched.tvm import ApplyDefaultSchedule, get_default_pipeline


def conv_bias_relu_pad() -> Any:
    """One PrimFunc, as FuseTIR leaves it. DLight cannot schedule the pad."""
    x = te.placeholder((1, 17, 9, 17), "float16", "x")
    w = te.placeholder((40, 17, 2, 2), "float16", "w")
    bias = te.placeholder((40, 1, 1), "float16", "bias")
    y = topi.nn.pad(topi.nn.relu(topi.nn.conv2d_nchw(x, w, 1, 0, 1) + bias), (0, 0, 0, 0), (0, 0, 1, 1))
    return tvm.IRModule({"main": te.create_prim_func([x, w, bias, y])})


def resnet(
    dtype: str = "float16", blocks: Sequence[int] = (1, 1), width: int = 8, side: int = 32, classes: int = 10
) -> Any:
    """Bottleneck blocks, channels last, with the norms folded in. ResNet-50 is (3, 4, 6, 3), 64, 224 and 1000."""
    is_int8 = dtype == "int8"
    sums = "int32" if is_int8 else dtype
    params = [relax.Var("picture", relax.TensorType((1, side, side, 3), dtype))]

    def weight(name: str, kind: str, *shape: int) -> Any:
        params.append(relax.Var(f"{name}{len(params)}", relax.TensorType(shape, kind)))
        return params[-1]

    def conv(x: Any, before: int, after: int, size: int, stride: int = 1) -> Any:
        w = weight("w", dtype, after, size, size, before)
        y = op.nn.conv2d(x, w, stride, size // 2, data_layout="NHWC", kernel_layout="OHWI", out_dtype=sums)
        return y + weight("bias", sums, after)

    def activated(x: Any) -> Any:
        return op.clip(op.right_shift(x, relax.const(3, sums)), 0, 127).astype(dtype) if is_int8 else op.nn.relu(x)

    x = op.nn.max_pool2d(activated(conv(params[0], 3, width, 7, 2)), 3, 2, 1, layout="NHWC")
    channels = width
    for stage, count in enumerate(blocks):
        for block in range(count):
            narrow, stride = width << stage, 2 if stage and not block else 1
            y = activated(conv(activated(conv(x, channels, narrow, 1)), narrow, narrow, 3, stride))
            shortcut = conv(x, channels, 4 * narrow, 1, stride) if not block else x.astype(sums) if is_int8 else x
            x, channels = activated(conv(y, narrow, 4 * narrow, 1) + shortcut), 4 * narrow
    x = op.max(x, [1, 2]) if is_int8 else op.mean(x, [1, 2])
    scores = op.matmul(x, weight("w", dtype, channels, classes), out_dtype=sums) + weight("bias", sums, classes)

    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            scores = builder.emit_output(scores)
        builder.emit_func_output(scores)
    return builder.get()


class Linear4(nn.Module):
    """Eight 4-bit codes to a word and a scale for each 32, as in MLC-LLM's q4 formats."""

    def __init__(self, before: int, after: int) -> None:
        self.codes = nn.Parameter((after, before // 8), "uint32")
        self.scales = nn.Parameter((after, before // 32), "float32")

    def forward(self, x: Any) -> Any:
        def dequantise(codes: Any, scales: Any) -> Any:
            def value(i: Any, k: Any) -> Any:
                code = (codes[i, k // 8] >> (k % 8 * 4).astype("uint32")) & tirx.const(15, "uint32")
                return (code.astype("float32") - 7) * scales[i, k // 32]

            return te.compute((codes.shape[0], codes.shape[1] * 8), value, "dequantise")

        w = nn.tensor_expr_op(dequantise, "dequantise", [self.codes, self.scales])
        return nn.matmul(x, nn.permute_dims(w))


class Llama(nn.Module):
    """One layer in float32, with TVM's paged cache. The cache's attention kernels come scheduled, and stay TVM's."""

    HEADS, KV_HEADS, HEAD, WIDTH, HIDDEN, WORDS = 2, 1, 64, 128, 256, 96

    def __init__(self, target: Any) -> None:
        self.target = target
        self.embedding = nn.Embedding(self.WORDS, self.WIDTH)
        self.norms = nn.ModuleList([nn.RMSNorm(self.WIDTH, -1, bias=False) for _ in range(3)])
        self.qkv = Linear4(self.WIDTH, (self.HEADS + 2 * self.KV_HEADS) * self.HEAD)
        self.mix = Linear4(self.HEADS * self.HEAD, self.WIDTH)
        self.gate_up = Linear4(self.WIDTH, 2 * self.HIDDEN)
        self.down = Linear4(self.HIDDEN, self.WIDTH)
        self.head = Linear4(self.WIDTH, self.WORDS)

    def prefill(self, tokens: Any, cache: Any) -> Any:
        count = tokens.shape[1]
        x = self.embedding(tokens)
        qkv = nn.reshape(self.qkv(self.norms[0](x)), (1, count, self.HEADS + 2 * self.KV_HEADS, self.HEAD))
        attended = cache.attention_with_fused_qkv(0, qkv, self.HEADS, self.HEAD**-0.5)
        x += self.mix(nn.reshape(attended, (1, count, self.HEADS * self.HEAD)))
        gate, up = nn.split(self.gate_up(self.norms[1](x)), 2, -1)
        return self.head(self.norms[2](x + self.down(nn.silu(gate) * up)))

    decode = prefill  # for one token, so its sizes are fixed

    def create_cache(self, length: Any) -> Any:
        one, page, no = (tirx.const(value, "int64") for value in (1, 16, 0))
        heads = self.HEADS, self.KV_HEADS, self.HEAD, self.HEAD, 0, 0
        rope: tuple[Any, ...] = RopeMode.NORMAL, 1, 10000, {}, relax.prim_value(0), self.HEAD
        layers = relax.ShapeExpr([0, 1]), 1
        return TIRPagedKVCache(
            "mha", one, length, length, page, no, *layers, *heads, *rope, False, "float32", self.target
        )


def llama(target: Any) -> Any:
    rest = {"cache": nn.spec.Object(object_type=PagedKVCache), "$": {"param_mode": "plain", "effect_mode": "none"}}
    spec = {
        "prefill": {"tokens": nn.spec.Tensor([1, "count"], "int32"), **rest},
        "decode": {"tokens": nn.spec.Tensor([1, 1], "int32"), **rest},
        "create_cache": {"length": int, "$": {"param_mode": "none", "effect_mode": "none"}},
    }
    return Llama(target).export_tvm(spec)[0]


def main(name: str = "conv", arch: str = "sm_80") -> None:
    target = tvm.target.Target({"kind": "cuda", "arch": arch, "max_shared_memory_per_block": 49152}, host="llvm")
    models: dict[str, Callable[[], Any]] = {
        "resnet": resnet,
        "resnet_int8": lambda: resnet("int8"),
        "llama": lambda: llama(target),
    }
    schedule = ApplyDefaultSchedule()
    if name == "conv":
        with target:
            mod = schedule(conv_bias_relu_pad())  # was dl.ApplyDefaultSchedule(dl.gpu.Matmul(), ...)
        executable = tvm.compile(mod, target)
    elif name in models:
        executable = tvm.compile(models[name](), target, relax_pipeline=get_default_pipeline(target, schedule))
    else:
        sys.exit(f"unknown model {name!r}; choose from conv, {', '.join(models)}")
    executable.export_library(f"{name}.so")
    print(schedule.explain(), f"wrote {name}.so", sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:3])
