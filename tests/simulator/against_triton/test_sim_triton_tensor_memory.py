"""Gluon on Blackwell, for forms that Triton does not choose by itself: pairs, and each way into tensor memory."""

import re

import numpy as np
import pytest
from simulator.sim_helper import Out

pytest.importorskip("triton", minversion="3.9")
from simulator.against_triton.test_sim_triton_gluon import compile_gluon, descriptor_type
from simulator.against_triton.test_sim_triton_tcgen05 import descriptor, quantised, run_triton
from simulator.against_triton.triton_helper import operands
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import TensorMemoryLayout, mbarrier, tma

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
slow = pytest.mark.slow


@gluon.jit
def offsets(tile, layout: gl.constexpr):
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, layout))
    return rows[:, None] * tile.shape[1] + gl.arange(0, tile.shape[1], gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def put(tile, source, SHAPE: gl.constexpr):
    tile.store(gl.load(source + offsets(tile, tile.get_reg_layout(instr_variant=SHAPE))))


@gluon.jit
def take(target, tile, SHAPE: gl.constexpr):
    layout: gl.constexpr = tile.get_reg_layout(instr_variant=SHAPE)
    gl.store(target + offsets(tile, layout), tile.load(layout))


@gluon.jit
def there_and_back(source, target, IN: gl.constexpr, OUT: gl.constexpr, LAYOUT: gl.constexpr):
    tile = blackwell.allocate_tensor_memory(source.dtype.element_ty, [128, 32], LAYOUT)
    put(tile, source, IN)
    take(target, tile, OUT)


@slow
@pytest.mark.parametrize("shape", ["16x64b", "16x128b", "16x256b"])
@pytest.mark.parametrize("stores", [False, True])
@pytest.mark.parametrize("kind", ["fp32", "fp16"])
def test_each_shape_against_32x32b(shape, stores, kind):
    layout = TensorMemoryLayout((128, 32), 1 if kind == "fp32" else 2)
    constants = {"IN": shape if stores else "32x32b", "OUT": "32x32b" if stores else shape, "LAYOUT": layout}
    ptx, shared = compile_gluon(there_and_back, {"source": f"*{kind}", "target": f"*{kind}"}, constants, capability=100)
    assert f"tcgen05.{'st' if stores else 'ld'}.sync.aligned.{shape}" in ptx
    assert ("pack::16b" in ptx) == (kind == "fp16")
    source = np.random.default_rng(0).normal(size=(128, 32)).astype(kind.replace("fp", "float"))
    target = Out(source.shape, source.dtype)
    run_triton(ptx, 1, source, target, shared=shared)
    np.testing.assert_array_equal(target.array, source)


@gluon.jit
def copied(source, target, SWIZZLE: gl.constexpr):
    tile = blackwell.allocate_tensor_memory(gl.float32, [128, 32], TensorMemoryLayout((128, 32), 1))
    values = gl.load(source + offsets(tile, gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])))
    staged = gl.allocate_shared_memory(gl.float32, [128, 32], gl.NVMMASharedLayout(SWIZZLE, 32), values)
    done = mbarrier.allocate_mbarrier()
    mbarrier.init(done, 1)
    blackwell.fence_async_shared()
    blackwell.tcgen05_copy(staged, tile)
    blackwell.tcgen05_commit(done)
    mbarrier.wait(done, 0)
    take(target, tile, "32x32b")


@slow
@pytest.mark.parametrize("swizzle", [32, 128])
def test_copy_of_whole_rows(swizzle):
    ptx, shared = compile_gluon(copied, {"source": "*fp32", "target": "*fp32"}, {"SWIZZLE": swizzle}, capability=100)
    assert "128x256b" in ptx
    source, target = np.arange(128 * 32, dtype=np.float32).reshape(128, 32), Out((128, 32), np.float32)
    run_triton(ptx, 1, source, target, shared=shared)
    np.testing.assert_array_equal(target.array, source)


@gluon.jit
def product(a, b, held_a, c, steps, SUMS: gl.constexpr, HELD: gl.constexpr, SHARES_B: gl.constexpr):
    """With a layout in HELD, every step takes `held_a` from tensor memory in place of its part of A."""
    x = gl.allocate_shared_memory(gl.float16, a.block_type.shape, a.layout)
    y = gl.allocate_shared_memory(gl.float16, b.block_type.shape, b.layout)
    sums = blackwell.allocate_tensor_memory(gl.float32, [x.shape[0], y.shape[1]], SUMS)
    if HELD is not None:
        left = blackwell.allocate_tensor_memory(gl.float16, x.shape, HELD)
        put(left, held_a, "32x32b")
    else:
        left = x
    loaded, multiplied = mbarrier.allocate_mbarrier(two_ctas=SUMS.two_ctas), mbarrier.allocate_mbarrier()
    mbarrier.init(loaded, 1)
    mbarrier.init(multiplied, 2 if SHARES_B else 1)
    for step in range(steps):
        mbarrier.expect(loaded, a.nbytes_per_cta + b.nbytes_per_cta)
        tma.async_load(a, [0, 64 * step], loaded, x)
        tma.async_load(b, [64 * step, 0], loaded, y, multicast=SHARES_B)
        mbarrier.wait(loaded, step % 2)
        blackwell.tcgen05_mma(left, y, sums, use_acc=step != 0, multicast=SHARES_B, mbarriers=[multiplied])
        mbarrier.wait(multiplied, step % 2)
    take(c, sums, "32x32b")


@pytest.mark.parametrize(
    ("m", "blocks", "holds_a"),
    [
        (256, 2, False),
        *(
            pytest.param(*case, marks=slow)
            for case in [(128, 2, False), (128, 1, True), (64, 1, True), (256, 2, True), (512, 4, False)]
        ),
    ],
)
def test_pairs_and_a_in_tensor_memory(m, blocks, holds_a):
    by_rows, by_columns = (bases[: blocks // 2] for bases in ([[1, 0], [2, 0]], [[0, 1], [0, 0]]))
    sums, held = (TensorMemoryLayout((m // blocks, n), 1, cga_layout=by_rows, two_ctas=blocks > 1) for n in (128, 64))
    types = {"a": descriptor_type((m, 64), by_rows), "b": descriptor_type((64, 128), by_columns), "held_a": "*fp16"}
    constants = {"SUMS": sums, "HELD": held if holds_a else None, "SHARES_B": blocks == 4}
    ptx, shared = compile_gluon(product, {**types, "c": "*fp32", "steps": "i32"}, constants, blocks, capability=100)
    assert f"tcgen05.mma.cta_group::{min(blocks, 2)}" in ptx
    assert bool(re.search(r"cp\.async\S*multicast", ptx)) == (blocks == 4)
    a, b, expected = operands("fp16", m, 128, 192, True, False)
    held_a = np.ascontiguousarray(a[:, :64])
    if holds_a:
        expected = np.tile(held_a, 3).astype(np.float32) @ b.astype(np.float32)
    for order in range(3):
        c = Out((m, 128), np.float32)
        args = *descriptor(a, (m // blocks, 64), 128), *descriptor(b, (64, 64), 128), held_a, c, np.int32(3)
        run_triton(ptx, blocks, *args, shared=shared, order=order)
        np.testing.assert_array_equal(c.array, expected)


@gluon.jit
def scaled_pair(a, b, a_scales, b_scales, c):
    """Each block holds the scales of its own rows of A, and those of all of B."""
    x = gl.allocate_shared_memory(a.dtype, a.block_type.shape, a.layout)
    y = gl.allocate_shared_memory(b.dtype, b.block_type.shape, b.layout)
    layout: gl.constexpr = TensorMemoryLayout((128, 256), 1, cga_layout=[[1, 0]], two_ctas=True)
    sums = blackwell.allocate_tensor_memory(gl.float32, [256, 256], layout)
    of_a = blackwell.allocate_tensor_memory(gl.uint8, [256, 4], blackwell.TensorMemoryScalesLayout([[1, 0]]))
    of_b = blackwell.allocate_tensor_memory(gl.uint8, [256, 4], blackwell.TensorMemoryScalesLayout([[0, 0]]))
    put(of_a, a_scales, "32x32b")
    put(of_b, b_scales, "32x32b")
    loaded, multiplied = mbarrier.allocate_mbarrier(two_ctas=True), mbarrier.allocate_mbarrier()
    mbarrier.init(loaded, 1)
    mbarrier.init(multiplied, 1)
    mbarrier.expect(loaded, a.nbytes_per_cta + b.nbytes_per_cta)
    tma.async_load(a, [0, 0], loaded, x)
    tma.async_load(b, [0, 0], loaded, y)
    mbarrier.wait(loaded, 0)
    blackwell.tcgen05_mma_scaled(
        x, y.permute((1, 0)), sums, of_a, of_b, "e4m3", "e4m3", use_acc=False, mbarriers=[multiplied]
    )
    mbarrier.wait(multiplied, 0)
    take(c, sums, "32x32b")


@slow
def test_block_scales_in_a_pair():
    tile = "tensordesc<fp8e4nv[256, 128],NVMMASharedLayout(128, 8, 2, cga_layout=[[1, 0]])>"
    types = {"a": tile, "b": tile, "a_scales": "*u8", "b_scales": "*u8", "c": "*fp32"}
    ptx, shared = compile_gluon(scaled_pair, types, blocks=2, capability=100)
    assert "cta_group::2.kind::mxf8f6f4" in ptx
    rng, c = np.random.default_rng(0), Out((256, 256), np.float32)
    (a, of_a, left), (b, of_b, right) = (quantised(rng, "e4m3", 256, 128, 32) for _ in range(2))
    run_triton(ptx, 2, *descriptor(a, (128, 128), 128), *descriptor(b, (128, 128), 128), of_a, of_b, c, shared=shared)
    np.testing.assert_array_equal(c.array, left @ right.T)
