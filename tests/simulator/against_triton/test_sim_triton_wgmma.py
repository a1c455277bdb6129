"""Exact products on Triton's wgmma kernels. Feeding them by cp.async too exposes a swizzle error that TMA shares."""

import numpy as np
import pytest
from simulator.sim_helper import Map, Out, run_ptx

from lightsched.simulator import SimulatorError

pytest.importorskip("triton")
from simulator.against_triton.triton_helper import (
    DTYPES,
    IS_OLD_TRITON,
    NO_SCRATCH,
    compile_triton,
    descriptor_matmul,
    operands,
    pointer_matmul,
)

LAYOUTS = [(True, True), (True, False), (False, True), (False, False)]

# Triton takes the swizzle from the length of an operand's contiguous side: 64 elements give 128 bytes.
CASES = [
    *(("fp16", layout, (128, 128, 64)) for layout in LAYOUTS),
    ("bf16", (True, False), (64, 64, 64)),
    *(("fp16", layout, (64, width, width)) for width in (32, 16) for layout in LAYOUTS[:2]),
]


PROXY_FENCE = "fence.proxy.async.shared::cta;"


def with_proxy_fence(ptx):
    """The PTX ISA requires the fence between cp.async and wgmma. Triton 3.9 has it here, and 3.6 leaves it out."""
    return ptx.replace("wgmma.fence.", f"{PROXY_FENCE}\nwgmma.fence.") if IS_OLD_TRITON else ptx


def check_product_fed_by_cp_async(kind, layout, tile, edit):
    m, n, k = 144, 80, 336
    result = "i32" if kind == "i8" else "fp32"
    signature = {"a": f"*{kind}", "b": f"*{kind}", "c": f"*{result}", "M": "i32", "N": "i32", "K": "i32"}
    constants = dict(zip(["BM", "BN", "BK", "A_K", "B_K"], [*tile, *layout], strict=True))
    ptx, shared = compile_triton(pointer_matmul, signature, constants, 90, warps=tile[0] // 16)
    assert "wgmma.mma_async" in ptx and "cp.async.c" in ptx
    a, b, expected = operands(kind, m, n, k, *layout)
    c, grid = Out((m, n), DTYPES[result]), (-(-m // tile[0]), -(-n // tile[1]))
    run_ptx(edit(ptx), grid, 2 * tile[0], a, b, c, *map(np.int32, (m, n, k)), *NO_SCRATCH, shared=shared)
    np.testing.assert_array_equal(c.array, expected)


@pytest.mark.parametrize(
    ("kind", "layout", "tile"), [*CASES, ("fp32", (True, True), (64, 64, 32)), ("i8", (True, True), (64, 64, 128))]
)
def test_product_fed_by_cp_async_is_exact(kind, layout, tile):
    check_product_fed_by_cp_async(kind, layout, tile, with_proxy_fence)


def test_the_same_product_without_its_proxy_fence_is_refused():
    with pytest.raises(SimulatorError, match=r"missing-fence: wgmma's read .* no fence\.proxy\.async"):
        check_product_fed_by_cp_async(*CASES[4], lambda ptx: ptx.replace(PROXY_FENCE, ""))


def descriptor_arguments(target, block):
    """Triton passes a map, then sizes and strides. Its boxes are at most one swizzle wide."""
    array = getattr(target, "array", target)
    inner = min(block[1], 128 // array.itemsize)
    tensor_map = Map(target, (block[0], inner), inner * array.itemsize)
    return tensor_map, *map(np.int32, array.shape), np.int64(array.shape[1]), np.int64(1)


@pytest.mark.parametrize(("kind", "layout", "tile"), CASES)
def test_product_fed_and_stored_by_tma_is_exact(kind, layout, tile):
    m, n, k = 136, 72, 328
    bm, bn, bk = tile
    blocks = {"a": (bm, bk) if layout[0] else (bk, bm), "b": (bn, bk) if layout[1] else (bk, bn), "c": (bm, bn)}
    signature = {name: f"tensordesc<{'fp32' if name == 'c' else kind}[{r},{c}]>" for name, (r, c) in blocks.items()}
    constants = dict(zip(["BM", "BN", "BK", "A_K", "B_K"], [*tile, *layout], strict=True))
    ptx, shared = compile_triton(descriptor_matmul, {**signature, "K": "i32"}, constants, 90, warps=bm // 16)
    assert "wgmma.mma_async" in ptx and "complete_tx" in ptx and "bulk_group" in ptx
    a, b, expected = operands(kind, m, n, k, *layout)
    c = Out((m, n), np.float32)
    args = [arg for pair in zip((a, b, c), blocks.values(), strict=True) for arg in descriptor_arguments(*pair)]
    run_ptx(ptx, (-(-m // bm), -(-n // bn)), 2 * bm, *args, np.int32(k), *NO_SCRATCH, shared=shared, order=bk)
    np.testing.assert_array_equal(c.array, expected)
