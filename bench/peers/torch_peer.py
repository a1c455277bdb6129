"""Each workload as a PyTorch user would write it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import attrs
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.report.results import CUDNN, FLASH, SCALED_MM
from bench.workloads.attention import Attention, AttentionVariant, ModelAttention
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

Arrange = Callable[..., Sequence[Tensor]]


def _as_given(*inputs: Tensor) -> Sequence[Tensor]:
    return inputs


@attrs.frozen
class Version:
    """`run(*arrange(*inputs))`. Arranging is what a user would do once, such as laying out weights; it is not timed."""

    run: Callable[..., Tensor]
    arrange: Arrange = _as_given

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.run(*self.arrange(*inputs))


@attrs.frozen
class Versions:
    chain: Version  # the whole function
    bare: Version | None = None  # its one cuBLAS or cuDNN call, where it has one
    libraries: Mapping[str, Version] = attrs.Factory(dict)  # the whole function by a special kernel


def versions(workload: Workload) -> Versions:
    match workload:
        case Gemm():
            return _gemm(workload)
        case DenseAdd():
            chain = Version(lambda x, w, residual: torch.addmm(residual, x, w.T))
            return Versions(chain, Version(lambda x, w, residual: x @ w.T))
        case Int4Gemm():
            return _int4_gemm()
        case GgufGemm():
            return Versions(Version(_gguf_gemm))
        case ScaledGemm():
            return _scaled_gemm(workload)
        case BlockScaledGemm():
            return Versions(Version(_block_scaled_gemm))
        case MicroscaledGemm():
            return _microscaled_gemm(workload)
        case GatedGemm():
            return Versions(Version(lambda x, gate, up: functional.silu(x @ gate.T) * (x @ up.T)))
        case GroupedGemm():
            return Versions(Version(functools.partial(_grouped_gemm, workload.fixed_inputs()["ends"])))
        case AttentionVariant():
            return Versions(Version(functools.partial(_attention_variant, workload.kind)))
        case Attention():
            return _attention(workload)
        case ModelAttention():
            return Versions(Version(_MODEL_ATTENTIONS[workload.kind]))
        case Conv():
            return _conv(workload)
        case Streaming():
            return Versions(Version(_STREAMING[workload.kind]))
    raise NotImplementedError(f"no PyTorch version of {workload}")


def _gemm(gemm: Gemm) -> Versions:
    def arrange(x: Tensor, w: Tensor, bias: Tensor) -> Sequence[Tensor]:
        return x.mT if gemm.layout[0] == "t" else x, w.mT if gemm.layout[1] == "t" else w, bias

    def bare(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        return torch._int_mm(x, w) if x.dtype == torch.int8 else x @ w

    def chain(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        if x.dtype == torch.int8 or gemm.batch:
            return torch.relu(bare(x, w, bias) + bias)
        return torch.relu(torch.addmm(bias, x, w))  # cuBLASLt adds the bias itself

    return Versions(Version(chain, arrange), Version(bare, arrange))


def _int4_gemm() -> Versions:
    def signed(x: Tensor, packed: Tensor, scale: Tensor) -> Sequence[Tensor]:
        return x, packed.view(torch.int32), scale  # PyTorch cannot shift a uint32

    def dequantize(packed: Tensor, scale: Tensor) -> Tensor:
        fields = (packed[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32, device=packed.device)) & 15
        groups = fields.view(*scale.shape, Int4Gemm.GROUP).to(scale.dtype)
        return ((groups - Int4Gemm.ZERO_POINT) * scale[..., None]).flatten(1)

    chain = Version(lambda x, packed, scale: x @ dequantize(packed, scale).T, signed)
    # cuBLAS has no 4-bit product, so the bare operator gets its weights as float16.
    bare = Version(lambda x, w: x @ w.T, lambda x, packed, scale: (x, dequantize(packed.view(torch.int32), scale)))
    return Versions(chain, bare)


def _gguf_gemm(x: Tensor, blocks: Tensor) -> Tensor:
    blocks = blocks.to(torch.uint8)  # the expected result is made from widened inputs
    scale = torch.stack([blocks[..., 0], blocks[..., 1] & GgufGemm.SCALE_MASK], -1).view(torch.float16)
    codes = torch.cat([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], -1).to(torch.int8) - 8
    return x @ (codes * scale).flatten(1).to(x.dtype).T


def _scaled_gemm(gemm: ScaledGemm) -> Versions:
    def in_floats(x: Tensor, w: Tensor, *scales: Tensor) -> Sequence[Tensor]:
        dtype = torch.bfloat16 if x.itemsize < 4 else x.dtype  # float16 would overflow
        return x.to(dtype), w.to(dtype)

    def chain(x: Tensor, w: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        x, w = in_floats(x, w)
        return (x @ w.T * rows * columns).to(x.dtype)

    def scaled_mm(x: Tensor, w: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        return torch._scaled_mm(x, w.T, rows, columns, out_dtype=torch.bfloat16)

    libraries = {SCALED_MM: Version(scaled_mm)} if gemm.x_type.startswith("float8") else {}
    return Versions(Version(chain), Version(lambda x, w: x @ w.T, in_floats), libraries)


def _block_scaled_gemm(x: Tensor, w: Tensor, p: Tensor, q: Tensor) -> Tensor:
    def restored(codes: Tensor, scales: Tensor) -> Tensor:
        blocks = codes.float().unflatten(1, (scales.shape[1], -1))
        return (blocks * scales[..., None]).flatten(1).to(torch.bfloat16 if codes.itemsize < 4 else codes.dtype)

    return restored(x, p) @ restored(w, q).T


def _microscaled_gemm(gemm: MicroscaledGemm) -> Versions:
    def restored(codes: Tensor, scales: Tensor) -> Tensor:
        dtype, values = torch.bfloat16 if codes.itemsize < 4 else torch.float32, codes.float()
        if gemm.format != "mxfp8":
            fields = torch.stack([codes.int() & 15, codes.int() >> 4], -1).flatten(1)
            exponent, fraction = fields >> 1 & 3, (fields & 1) / 2
            values = (1 - 2 * (fields >> 3)) * torch.where(
                exponent == 0, fraction, (1 + fraction) * 2.0 ** (exponent - 1)
            )
        factors = scales.float().abs() if gemm.format == "nvfp4" else torch.exp2(scales.float() - 127)
        if scales.ndim == 1:
            tiles = factors.view(-1, gemm.k // gemm.block // 4, 32, 4, 4)
            factors = tiles.permute(0, 3, 2, 1, 4).reshape(-1, gemm.k // gemm.block)[: len(codes)]
        return (values.unflatten(1, (-1, gemm.block)) * factors[..., None]).flatten(1).to(dtype)

    def scaled_mm(x: Tensor, p: Tensor, w: Tensor, q: Tensor) -> Tensor:
        x, w = (each if gemm.format == "mxfp8" else each.view(torch.float4_e2m1fn_x2) for each in (x, w))
        p, q = (each if gemm.format == "nvfp4" else each.view(torch.float8_e8m0fnu) for each in (p, q))
        return torch._scaled_mm(x, w.T, p, q, out_dtype=torch.bfloat16)

    if gemm.only_weights:
        return Versions(Version(lambda x, w, q: x @ restored(w, q).T))
    chain = Version(lambda x, p, w, q: restored(x, p) @ restored(w, q).T)
    has_them = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (10, 0)
    return Versions(chain, None, {SCALED_MM: Version(scaled_mm)} if has_them else {})


def _grouped_gemm(stops: list[int], x: Tensor, w: Tensor, ends: Tensor) -> Tensor:
    if x.is_cuda and x.dtype == torch.bfloat16 and torch.cuda.get_device_capability() >= (9, 0):
        return torch._grouped_mm(x, w.mT, ends)
    # Elsewhere that operator reads the ends on the host, which a graph cannot.
    return torch.cat([run @ matrix.T for run, matrix in zip(x.tensor_split(stops[:-1]), w, strict=True)])


def _attention_variant(kind: str, q: Tensor, k: Tensor, v: Tensor, *more: Tensor) -> Tensor:
    """A head at a time, since the scores of them all would take gigabytes."""
    results = []
    for head in range(q.shape[1]):
        shared = head * k.shape[1] // q.shape[1]
        s = (q[:, head] @ k[:, shared].mT).float()
        s = (s + more[0][:, head] @ more[1][:, shared].mT if kind == "rotary" else s) * q.shape[3] ** -0.5
        if kind == "biased":
            s = s + (more[0][:, head, :, :, None].float() + more[1][:, head, :, None]).flatten(2)
        if kind == "sinks":
            weights = torch.cat([s, more[0][:, head].expand(*s.shape[:2], 1)], 2).softmax(2)[..., :-1]
        else:
            weights = s.softmax(2).where(more[0] > 0, 0) if kind == "masked" else s.softmax(2)
        weights = weights * more[1][:, head] if kind in ("sinks", "masked") else weights
        out = weights.to(v.dtype) @ v[:, shared]
        if kind == "merged":
            share = (s.logsumexp(2, keepdim=True) - more[1][:, head]).sigmoid()
            out = more[0][:, head].float().lerp(out.float(), share.float()).to(v.dtype)
        results.append(out)
    return torch.stack(results, 1)


def _attention(attention: Attention) -> Versions:
    def chain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=attention.is_causal, enable_gqa=True)

    def by(backend: SDPBackend) -> Version:
        return Version(sdpa_kernel(backend)(chain))

    return Versions(
        Version(chain), None, {FLASH: by(SDPBackend.FLASH_ATTENTION), CUDNN: by(SDPBackend.CUDNN_ATTENTION)}
    )


def _absorbed(q: Tensor, cache: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q, cache, cache[..., :512])


def _by_documents(q: Tensor, k: Tensor, v: Tensor, documents: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, (documents[:, None] == documents).tril())


def _by_buckets(q: Tensor, k: Tensor, v: Tensor, learned: Tensor) -> Tensor:
    at = torch.arange(k.shape[2], device=k.device)
    bias = learned[((at - at[:, None]).abs() + 1.5).log().long()].permute(2, 0, 1).contiguous()
    return functional.scaled_dot_product_attention(q, k, v, bias[None])


_MODEL_ATTENTIONS: dict[str, Callable[..., Tensor]] = {
    "wide": functional.scaled_dot_product_attention,
    "absorbed": _absorbed,
    "documents": _by_documents,
    "buckets": _by_buckets,
}


def _conv(conv: Conv) -> Versions:
    convolve = functional.conv3d if len(conv.size) == 3 else functional.conv2d
    groups = conv.channels if conv.depthwise else conv.groups

    def arrange(x: Tensor, w: Tensor, *others: Tensor) -> Sequence[Tensor]:
        if conv.channels_last:
            w = w.permute(2, 3, 0, 1) if conv.depthwise else w.permute(3, 2, 0, 1)
            x, w = x.permute(0, 3, 1, 2), w.contiguous(memory_format=torch.channels_last)
            others = tuple(each.permute(0, 3, 1, 2) if each.ndim == 4 else each for each in others)
        return x, w, *others

    def bare(x: Tensor, w: Tensor, *others: Tensor) -> Tensor:
        return convolve(x, w, stride=conv.stride, padding=conv.padding, groups=groups)

    def chain(x: Tensor, w: Tensor, bias: Tensor, addend: Tensor | None = None) -> Tensor:
        out = convolve(x, w, bias, stride=conv.stride, padding=conv.padding, groups=groups)
        out = out if addend is None else out + addend
        out = torch.relu(out) if conv.relu else out
        out = out.float() if conv.out_dtype == "float32" else out
        out = functional.pad(out, (0, 1, 0, 1)) if conv.pad_output else out
        return out.permute(0, 2, 3, 1) if conv.channels_last else out

    return Versions(Version(chain, arrange), Version(bare, arrange))


def _route_counts(x: Tensor) -> Tensor:
    picks = torch.softmax(x, -1).topk(8).indices.flatten().sort().values
    ends = picks.new_zeros(x.shape[-1]).index_add(0, picks, torch.ones_like(picks)).cumsum(0)
    return torch.cat([picks, ends]).to(x.dtype)


def _rms_norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=1e-5)


_STREAMING: dict[str, Callable[..., Tensor]] = {
    "add_silu": lambda x, residual: functional.silu(x + residual),
    "softmax": lambda x: torch.softmax(x, -1),
    "layer_norm": lambda x, gamma, beta: functional.layer_norm(x, gamma.shape, gamma, beta),
    "sum_all": lambda x: x.sum(),
    "sum_columns": lambda x: x.sum(0),
    "transpose": lambda x: x.T.contiguous(),
    "cumsum": lambda x: x.cumsum(-1),
    "sort": lambda x: x.sort().values,
    "norm_product": lambda x, token: functional.linear(_rms_norm(token), x),
    "product_norm": lambda x, tokens: _rms_norm(tokens @ x.T),
    "two_products": lambda x, a, b: (a @ x[: len(x) // 2].T).amax(0) - (b @ x[len(x) // 2 :].T).amax(0),
    "product_beside_sort": lambda x, token, others: others.sort().values[:, 128:129] + token @ x.T,
    "route_counts": _route_counts,
    "solve": lambda x, matrix: torch.linalg.solve_triangular(matrix * 0.0625, x, upper=False, unitriangular=True),
    "route": lambda x: torch.softmax(x, -1).topk(8).indices.flatten().sort().values.to(x.dtype),
}
