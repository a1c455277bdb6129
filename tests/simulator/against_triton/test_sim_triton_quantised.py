"""The instructions of quantised products, as Triton emits them."""

import re

import ml_dtypes
import numpy as np
import pytest
from simulator.sim_helper import Out, run_ptx

pytest.importorskip("triton")
import triton
import triton.language as tl
from simulator.against_triton.test_sim_triton_wgmma import with_proxy_fence
from simulator.against_triton.triton_helper import DTYPES, IS_OLD_TRITON, NO_SCRATCH, compile_triton


@triton.jit
def product(a, b, c, K, N: tl.constexpr, BK: tl.constexpr, SCALE: tl.constexpr, ADDEND: tl.constexpr):
    """One tile of a @ b.T. An ADDEND puts `a` in registers, and a SCALE promotes each step's sums."""
    m, n, k = tl.arange(0, 64)[:, None], tl.arange(0, N)[None, :], tl.arange(0, BK)
    total = tl.zeros((64, N), c.dtype.element_ty)
    for start in range(0, K, BK):
        x, y = tl.load(a + m * K + start + k[None, :]), tl.load(b + n * K + start + k[:, None])
        if ADDEND:
            x = x.to(b.dtype.element_ty) + ADDEND
        total = total + tl.dot(x, y) * SCALE if SCALE else tl.dot(x, y, total)
    tl.store(c + m * N + n, total)


@triton.jit
def convert(x, y):
    tl.store(y + tl.arange(0, 256), tl.load(x + tl.arange(0, 256)).to(y.dtype.element_ty))


def run_product(a, b, kinds, capability, instruction, scale=0, addend=0):
    signature = {"a": f"*{kinds[0]}", "b": f"*{kinds[1]}", "c": "*fp32", "K": "i32"}
    constants = {"N": len(b), "BK": 128, "SCALE": scale, "ADDEND": addend}
    ptx, shared = compile_triton(product, signature, constants, capability, stages=2)
    assert re.search(instruction, ptx)
    c, operands = Out((64, len(b)), np.float32), (x.astype(DTYPES[kind]) for x, kind in zip((a, b), kinds, strict=True))
    run_ptx(with_proxy_fence(ptx), (1,), 128, *operands, c, np.int32(a.shape[1]), *NO_SCRATCH, shared=shared)
    return c.array


@pytest.mark.parametrize(
    ("kinds", "capability", "instruction"),
    [
        (("fp8e4nv", "fp8e5"), 89, "m16n8k32.row.col.f32.e4m3.e5m2.f32"),
        (("fp8e5", "fp8e4nv"), 90, "m64n16k32.f32.e5m2.e4m3"),
    ],
)
def test_fp8_product_is_exact(kinds, capability, instruction):
    random = np.random.default_rng(0)
    a, b = random.integers(-4, 5, (64, 256)), random.integers(-4, 5, (16, 256))
    np.testing.assert_array_equal(run_product(a, b, kinds, capability, instruction), a @ b.T)


def test_an_fp8_sum_drifts_unless_it_is_promoted():
    a, b = np.full((64, 2048), 1.125), np.full((16, 2048), 1.125)
    drifting, promoted = (run_product(a, b, ["fp8e4nv"] * 2, 90, "wgmma", scale) for scale in (0, 2))
    assert (drifting < 0.995 * (a @ b.T)).all()
    np.testing.assert_array_equal(promoted, 2 * a @ b.T)


@pytest.mark.parametrize("rows", [8, *(pytest.param(rows, marks=pytest.mark.slow) for rows in (16, 32))])
def test_narrow_wgmma_from_registers_is_exact(rows):
    if IS_OLD_TRITON and rows == 8:
        pytest.skip("Triton 3.6 has no wgmma of 8 columns")
    random = np.random.default_rng(0)
    a, b = random.integers(-100, 100, (64, 256)), random.integers(-4, 5, (rows, 256))
    instruction = rf"m64n{rows}k16.f32.f16.f16 {{[^}}]*}}, {{"
    np.testing.assert_array_equal(run_product(a, b, ("i8", "fp16"), 90, instruction, addend=3), (a + 3) @ b.T)


@pytest.mark.skipif(IS_OLD_TRITON, reason="Triton 3.6 narrows float32 by way of float16")
@pytest.mark.parametrize(("kind", "name"), [("fp8e4nv", "e4m3x2"), ("fp8e5", "e5m2x2")])
def test_conversions_keep_each_lane_and_saturate(kind, name):
    codes, largest = np.arange(256, dtype=np.uint8).view(DTYPES[kind]), float(ml_dtypes.finfo(DTYPES[kind]).max)
    numbers = codes.astype(np.float32) * np.float32(1.3)
    for values, kinds, instruction, expected in (
        (codes, (kind, "fp16"), f"cvt.rn.f16x2.{name}", codes),
        (
            numbers,
            ("fp32", kind),
            f"cvt.rn.satfinite.{name}.f32",
            np.clip(numbers, -largest, largest).astype(codes.dtype),
        ),
    ):
        ptx, _ = compile_triton(convert, {"x": f"*{kinds[0]}", "y": f"*{kinds[1]}"}, {}, 89, warps=1)
        assert instruction in ptx
        result = Out((256,), DTYPES[kinds[1]])
        run_ptx(ptx, (1,), 32, values, result, *NO_SCRATCH)
        np.testing.assert_array_equal(result.array.astype(np.float32), expected.astype(np.float32))
