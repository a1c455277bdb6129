"""Exact products from Triton's Blackwell kernels, run as Triton wrote them."""

import ml_dtypes
import numpy as np
import pytest
from simulator.sim_helper import Map, Out, run_ptx

pytest.importorskip("triton", minversion="3.9")
import triton
import triton.language as tl
from simulator.against_triton.triton_helper import (
    DTYPES,
    NO_SCRATCH,
    compile_triton,
    descriptor_matmul,
    operands,
    pointer_matmul,
)

slow = pytest.mark.slow
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def run_triton(ptx, grid, *args, **options):
    return run_ptx(ptx, grid, 128, *args, *NO_SCRATCH, tcgen05_fences=False, **options)


def descriptor(target, box, swizzle):
    array = getattr(target, "array", target)
    strides = (np.int64(step // array.itemsize) for step in array.strides)
    return Map(target, box, swizzle), *map(np.int32, array.shape), *strides


@pytest.mark.parametrize(
    ("kind", "tile", "a_k", "b_k"),
    [
        ("fp16", (128, 128, 64), True, True),
        pytest.param("bf16", (128, 256, 64), False, False, marks=slow),
        pytest.param("fp16", (64, 128, 32), False, True, marks=slow),
        pytest.param("bf16", (64, 32, 16), True, False, marks=slow),
        pytest.param("fp8e4nv", (128, 128, 128), True, True, marks=slow),
        pytest.param("fp8e5", (128, 64, 64), False, False, marks=slow),
        pytest.param("fp32", (128, 64, 32), True, True, marks=slow),
    ],
)
def test_products_fed_by_tma(kind, tile, a_k, b_k):
    rows, columns, depth = tile
    m, n, k = 2 * rows - 16, columns, 5 * depth
    boxes = (rows, depth)[:: 1 if a_k else -1], (columns, depth)[:: 1 if b_k else -1], (rows, columns)
    kinds = kind, kind, "fp32"
    types = {name: f"tensordesc<{each}{list(box)}>" for name, each, box in zip("abc", kinds, boxes, strict=True)}
    constants = {"BM": rows, "BN": columns, "BK": depth, "A_K": a_k, "B_K": b_k}
    ptx, shared = compile_triton(descriptor_matmul, {**types, "K": "i32"}, constants, 100)
    a, b, expected = operands(kind, m, n, k, a_k, b_k)
    c, args = Out((m, n), np.float32), []
    for target, each, (height, width) in zip((a, b, c), kinds, boxes, strict=True):
        size = np.dtype(DTYPES[each]).itemsize
        swizzle = min(128, width * size)
        args += descriptor(target, (height, swizzle // size), swizzle)
    counters = run_triton(ptx, 2, *args, np.int32(k), shared=shared, count=True)
    np.testing.assert_array_equal(c.array, expected)
    assert counters.total.tcgen05_operations == 2 * (2 * rows) * n * k
    assert counters.main_loop.count("tcgen05.mma") > 0 == counters.main_loop.count("tcgen05.ld")


@slow
@pytest.mark.parametrize(
    ("kind", "result", "b_k"),
    [("i8", "i32", True), ("i8", "i32", False), ("fp16", "fp16", True), ("bf16", "fp32", False)],
)
def test_products_fed_by_cp_async(kind, result, b_k):
    m, n, k = 128, 64, 192
    types = {"a": f"*{kind}", "b": f"*{kind}", "c": f"*{result}", "M": "i32", "N": "i32", "K": "i32"}
    ptx, shared = compile_triton(pointer_matmul, types, {"BM": m, "BN": n, "BK": 64, "A_K": True, "B_K": b_k}, 100)
    assert "tcgen05.mma" in ptx
    a, b, expected = operands(kind, m, n, k, True, b_k)
    c = Out((m, n), DTYPES[result])
    run_triton(ptx, 1, a, b, c, *map(np.int32, (m, n, k)), shared=shared)
    np.testing.assert_array_equal(c.array, expected)


@triton.jit
def tiled_scales(tiles, step, ROWS: tl.constexpr, COUNT: tl.constexpr):
    """From 512-byte tiles of 128 rows by 4 scales."""
    raw = tiles.load([0, 0, step * (COUNT // 4), 0, 0]).reshape(ROWS // 128, COUNT // 4, 32, 4, 4)
    return raw.trans(0, 3, 2, 1, 4).reshape(ROWS, COUNT)


@triton.jit
def scaled_matmul(a, b, a_tiles, b_tiles, c, steps, N: tl.constexpr, FORMAT: tl.constexpr, COUNT: tl.constexpr):
    total = tl.zeros((128, N), tl.float32)
    for step in range(steps):
        of_a, of_b = tiled_scales(a_tiles, step, 128, COUNT), tiled_scales(b_tiles, step, N, COUNT)
        total = tl.dot_scaled(a.load([0, step * 128]), of_a, FORMAT, b.load([0, step * 128]).T, of_b, FORMAT, total)
    tl.store(c + tl.arange(0, 128)[:, None] * N + tl.arange(0, N)[None, :], total)


def quantised(rng, element, rows, k, block):
    """The stored elements, the scales' bytes and the values. Blocks of 16 have e4m3 scales, and the others ue8m0."""
    if element == "e2m1":
        codes = rng.integers(0, 16, (rows, k), np.uint8)
        stored, values = codes[:, ::2] | codes[:, 1::2] << 4, E2M1[codes]
    else:
        values = rng.integers(-6, 7, (rows, k))
        stored = values.astype(ml_dtypes.float8_e4m3fn)
    if block == 16:
        scales = rng.choice([0.5, 1, 1.5, 2], (rows, k // block))
        scale_bytes = scales.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    else:
        powers = rng.integers(-1, 3, (rows, k // block))
        scales, scale_bytes = 2.0**powers, (127 + powers).astype(np.uint8)
    return stored, scale_bytes, values * scales.repeat(block, axis=1)


def in_tiles(scale_bytes):
    rows, count = scale_bytes.shape
    tiles = scale_bytes.reshape(rows // 128, 4, 32, count // 4, 4).transpose(0, 3, 2, 1, 4)
    return np.ascontiguousarray(tiles).reshape(1, rows // 128, count // 4, 2, 256)


@pytest.mark.parametrize(
    ("capability", "element", "block", "n", "form"),
    [
        (100, "e2m1", 32, 128, "kind::mxf4.block_scale.block32"),
        pytest.param(100, "e4m3", 32, 128, "kind::mxf8f6f4.block_scale.block32", marks=slow),
        pytest.param(100, "e4m3", 32, 256, "kind::mxf8f6f4.block_scale.block32", marks=slow),
        pytest.param(103, "e2m1", 16, 256, "kind::mxf4nvf4.block_scale.block16", marks=slow),
        pytest.param(120, "e4m3", 32, 128, "scale_vec::1X", marks=slow),
        pytest.param(120, "e2m1", 32, 128, "scale_vec::2X", marks=slow),
        pytest.param(120, "e2m1", 16, 128, "scale_vec::4X", marks=slow),
    ],
)
def test_block_scaled_products(capability, element, block, n, form):
    steps, depth, rng = 3, 256 if element == "e2m1" else 128, np.random.default_rng(0)
    count, kind, scale_kind = (
        depth // block,
        "u8" if element == "e2m1" else "fp8e4nv",
        "fp8e4nv" if block == 16 else "u8",
    )
    boxes = [(1, rows // 128, count // 4, 2, 256) for rows in (128, n)]
    types = {"a": f"tensordesc<{kind}[128,128]>", "b": f"tensordesc<{kind}[{n},128]>"}
    types |= {f"{name}_tiles": f"tensordesc<{scale_kind}{list(box)}>" for name, box in zip("ab", boxes, strict=True)}
    constants = {"N": n, "FORMAT": element, "COUNT": count}
    ptx, shared = compile_triton(
        scaled_matmul, {**types, "c": "*fp32", "steps": "i32"}, constants, capability, stages=2
    )
    assert form in ptx
    (a, of_a, left), (b, of_b, right) = (quantised(rng, element, rows, steps * depth, block) for rows in (128, n))
    args = *descriptor(a, (128, 128), 128), *descriptor(b, (n, 128), 128)
    for scale_bytes, box in zip((of_a, of_b), boxes, strict=True):
        swizzle = 128 if (capability, block) == (120, 16) else 0  # Triton's choice, which halves the box
        args += descriptor(in_tiles(scale_bytes), (*box[:-1], swizzle or 256), swizzle)
    c = Out((128, n), np.float32)
    run_triton(ptx, 1, *args, c, np.int32(steps), shared=shared)
    np.testing.assert_array_equal(c.array, left @ right.T)


@triton.jit
def fp8_by_fp4(a, b, a_scales, b_scales, c):
    rows, k = tl.arange(0, 128)[:, None], tl.arange(0, 128)[None, :]
    x, y = tl.load(a + rows * 128 + k), tl.load(b + rows * 64 + tl.arange(0, 64)[None, :])
    at = rows * 4 + tl.arange(0, 4)[None, :]
    tl.store(c + rows * 128 + k, tl.dot_scaled(x, tl.load(a_scales + at), "e4m3", y.T, tl.load(b_scales + at), "e2m1"))


@slow
def test_fp8_by_fp4_pins_the_order_of_nibbles():
    types = {"a": "*fp8e4nv", "b": "*u8", "a_scales": "*u8", "b_scales": "*u8", "c": "*fp32"}
    ptx, shared = compile_triton(fp8_by_fp4, types, {}, 100)
    assert "kind::mxf8f6f4" in ptx
    rng, c = np.random.default_rng(0), Out((128, 128), np.float32)
    (a, of_a, left), (b, of_b, right) = (quantised(rng, element, 128, 128, 32) for element in ("e4m3", "e2m1"))
    run_triton(ptx, 1, a, b, of_a, of_b, c, shared=shared)
    np.testing.assert_array_equal(c.array, left @ right.T)
