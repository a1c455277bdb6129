"""Quantised layers as PyTorch users write them, against eager."""

import pytest
import torch
from kernel_cases import choices_of, rules_of

from lightsched.pytorch import schedules
from lightsched.rules.matmul.choices import Gemm

N, K, GROUP = 136, 256, 128
FP8 = torch.float8_e4m3fn


def words(*shape):
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32)


def scales(*shape, dtype=torch.float16):
    return (torch.rand(shape) / 32 + 1 / 64).to(dtype)


def fields(packed, order=range(8)):
    """Along a new last dimension."""
    return torch.stack([packed >> 4 * place & 15 for place in order], -1)


def mlc(x, packed, scale):
    return x @ ((fields(packed).view(N, -1, 32) - 7).to(x.dtype) * scale[..., None]).flatten(1).T


def gptq(x, packed, zeros, scale):
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)
    codes = (packed[:, None] >> shifts[:, None] & 15).view(-1, GROUP, N)
    points = (zeros[..., None] >> shifts & 15).view(-1, 1, N) + 1
    return x @ ((codes - points).to(x.dtype) * scale[:, None]).view(K, N)


def awq(x, packed, zeros, scale):
    place = torch.arange(8, dtype=torch.int32, device=x.device)
    shifts = 4 * (place // 2 + place % 2 * 4)
    codes, points = ((each[..., None] >> shifts & 15).flatten(1) for each in (packed, zeros))
    return x @ ((codes.view(-1, GROUP, N) - points[:, None]).to(x.dtype) * scale[:, None]).view(K, N)


def torchao_int4(x, packed, scale, offset):
    codes = torch.stack([packed >> 4, packed & 15], -1).view(N, -1, GROUP)
    return x @ ((codes.to(x.dtype) - 8) * scale[..., None] + offset[..., None]).flatten(1).T


def by_column(x, weight, scale):
    return (x @ weight.to(x.dtype).T) * scale


def scaled_mm(x, weight, x_scale, scale):
    return torch._scaled_mm(x.to(FP8), weight.T, x_scale, scale, out_dtype=torch.bfloat16)


def dynamic_fp8(x, weight, scale):
    """A scale for each row, as quantised at run time, and for each block of the weights."""
    x_scale = x.abs().amax(1, keepdim=True).float() / 256
    blocks = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:N]
    return ((x / x_scale).to(FP8).float() * x_scale) @ (weight.float() * blocks).T


def int8(x, weight, scale):
    return (x * 30).round().clamp(-127, 127).to(torch.int8).float() @ weight.float().T * scale


def q4_0(x, blocks):
    codes = torch.cat([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], -1).to(torch.int8) - 8
    return x @ (codes * blocks[..., :2].view(torch.float16)).flatten(1).T


def q4_0_blocks():
    codes = words(N, K // 32, 4).view(torch.uint8)
    return (torch.cat([scales(N, K // 32, 1).view(torch.uint8), codes], -1),)


def int8s():
    return torch.randint(-128, 128, (N, K), dtype=torch.int8)


FORMATS = {
    "q4f16": (mlc, lambda: (words(N, K // 8), scales(N, K // 32))),
    "GPTQ": (gptq, lambda: (words(K // 8, N), words(K // GROUP, N // 8), scales(K // GROUP, N))),
    "AWQ": (awq, lambda: (words(K, N // 8), words(K // GROUP, N // 8), scales(K // GROUP, N))),
    "torchao int4": (
        torchao_int4,
        lambda: (words(N, K // 8).view(torch.uint8), scales(N, K // GROUP), scales(N, K // GROUP)),
    ),
    "Q4_0": (q4_0, q4_0_blocks),
    "torchao int8": (by_column, lambda: (int8s(), scales(N))),
    "int8pack": (torch._weight_int8pack_mm, lambda: (int8s(), scales(N))),
    "fp8 weights": (by_column, lambda: (torch.randn(N, K).to(FP8), scales(N))),
    "scaled_mm": (scaled_mm, lambda: (torch.randn(N + 8, K).to(FP8), torch.tensor(0.5), torch.tensor(0.3))),
    "fp8 blocks": (dynamic_fp8, lambda: (torch.randn(N, K).to(FP8), scales(2, 2, dtype=torch.float32))),
    "int8": (int8, lambda: (int8s(), scales(N, dtype=torch.float32))),
}
QUICK = [("GPTQ", 13, "sm_80"), ("AWQ", 50, "sm_90a"), ("scaled_mm", 50, "sm_89"), ("int8pack", 1, "sm_80")]


@pytest.mark.parametrize(
    ("name", "rows", "target"),
    [
        pytest.param(name, rows, target, marks=[pytest.mark.slow] * ((name, rows, target) not in QUICK))
        for name in FORMATS
        for rows in (1, 13, 50, 200)
        for target in ("sm_80", "sm_89", "sm_90a")
    ],
)
def test_each_format_matches_eager(harness, name, rows, target):
    function, weights = FORMATS[name]
    inputs = torch.randn(rows, K).half(), *weights()
    if harness.device == "gpu" and name == "scaled_mm" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("eager has no fp8 product on this GPU")
    compiled = harness.check(
        lambda *x: function(*x), *inputs, compiled=harness.compile(lambda *x: function(*x), target=target)
    )
    (schedule,) = schedules(compiled, *inputs)
    assert "GEMV" in rules_of(schedule) if rows == 1 else choices_of(schedule, Gemm)[0].atom.uses_tensor_cores


def test_scaled_mm_takes_fp8_tensor_cores_even_for_a_float32_result(harness):
    if harness.device == "gpu" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("eager has no fp8 product on this GPU")

    def product(x, weight, scale):
        return torch._scaled_mm(x, weight.T, scale, scale, out_dtype=torch.float32)

    inputs = *(torch.randint(-3, 4, (rows, K)).to(FP8) for rows in (48, 64)), torch.tensor(0.5)
    compiled = harness.check(product, *inputs, compiled=harness.compile(product, target="sm_89"))
    assert choices_of(schedules(compiled, *inputs)[0], Gemm)[0].atom.name == "fp8"
