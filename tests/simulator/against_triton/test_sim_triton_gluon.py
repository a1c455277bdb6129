"""Exact products on kernels in Gluon, Triton's low-level language, for forms that Triton does not choose by itself."""

import re

import numpy as np
import pytest
from simulator.sim_helper import Map, Out, run_ptx

pytest.importorskip("triton")
import triton
from simulator.against_triton.triton_helper import NO_SCRATCH, operands
from triton.backends.compiler import GPUTarget
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# The names are those of Triton 3.9 and of 3.6.
copy_load, tma_load = (getattr(unit, "async_load", unit.async_copy_global_to_shared) for unit in (async_copy, tma))


def compile_gluon(function, signature, constants=None, blocks=1, aligned=True, capability=90):
    constants = constants or {}
    plain = [i for i, kind in enumerate(signature.values()) if aligned and "tensordesc" not in kind]
    promises = {(i,): [["tt.divisibility", 16]] for i in plain}
    source = GluonASTSource(function, {**signature, **dict.fromkeys(constants, "constexpr")}, constants, promises)
    options = {"num_warps": 4, "num_ctas": blocks}
    kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    return kernel.asm["ptx"], kernel.metadata.shared


def descriptor_type(shape, split=()):
    return f"tensordesc<fp16{list(shape)},NVMMASharedLayout(128, 16, {len(shape)}, cga_layout={list(split)})>"


def descriptor(array, box):
    return Map(array, box, 128), *map(np.int32, array.shape), *(np.int64(step // 2) for step in array.strides)


@gluon.jit
def store_tile(c, total):
    layout: gl.constexpr = total.type.layout
    rows = gl.arange(0, total.shape[0], gl.SliceLayout(1, layout))[:, None]
    gl.store(c + rows * total.shape[1] + gl.arange(0, total.shape[1], gl.SliceLayout(0, layout))[None, :], total)


@gluon.jit
def multicast_matmul(a, b, c, K):
    """Two blocks take 64 rows of A each, and share B."""
    x = gl.allocate_shared_memory(gl.float16, [128, 64], a.layout)
    y = gl.allocate_shared_memory(gl.float16, [64, 64], b.layout)
    full = mbarrier.allocate_mbarrier()
    mbarrier.init(full, 1)
    total = gl.zeros((128, 64), gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16], [[1, 0]]))
    for step in range(K // 64):
        mbarrier.expect(full, 2 * 64 * 64 * 2)
        hopper.cluster.barrier()
        tma.async_load(a, [0, step * 64], full, x)
        tma.async_load(b, [step * 64, 0], full, y, multicast=True)
        mbarrier.wait(full, step & 1)
        total = hopper.warpgroup_mma(x, y, total)
    store_tile(c, total)


@pytest.mark.skipif(not hasattr(hopper, "cluster"), reason="this Triton's Gluon has no multicast")
@pytest.mark.parametrize("order", range(3))
def test_multicast_in_a_cluster(order):
    types = {"a": descriptor_type((128, 64), [[1, 0]]), "b": descriptor_type((64, 64), [[0, 0]])}
    ptx, shared = compile_gluon(multicast_matmul, {**types, "c": "*fp32", "K": "i32"}, blocks=2)
    assert "multicast::cluster" in ptx
    a, b, expected = operands("fp16", 128, 64, 192, True, False)
    c = Out((128, 64), np.float32)
    args = *descriptor(a, (64, 64)), *descriptor(b, (64, 64)), c, np.int32(192), *NO_SCRATCH
    run_ptx(ptx, 2, 128, *args, shared=shared, order=order)
    np.testing.assert_array_equal(c.array, expected)


@gluon.jit
def produce(a, b, x, y, full, empty, K):
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows, columns = gl.arange(0, 64, gl.SliceLayout(1, layout)), gl.arange(0, 64, gl.SliceLayout(0, layout))
    for step in range(K // 64):
        stage = step % 2
        mbarrier.wait(empty.index(stage), step // 2 & 1 ^ 1)
        copy_load(x.index(stage), a + rows[:, None] * K + step * 64 + columns[None, :])
        async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
        mbarrier.expect(full.index(stage), 64 * 64 * 2)
        tma_load(b, [step, 0, 0], full.index(stage), y.index(stage))


@gluon.jit
def consume(c, x, y, full, empty, K):
    total = gl.zeros((64, 64), gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
    for step in range(K // 64):
        stage = step % 2
        mbarrier.wait(full.index(stage), step // 2 & 1)
        hopper.fence_async_shared()
        total = hopper.warpgroup_mma(x.index(stage), y.index(stage).reshape([64, 64]), total)
        mbarrier.arrive(empty.index(stage))
    store_tile(c, total)


@gluon.jit
def ring_matmul(a, b, c, K):
    """A producer warpgroup brings A by cp.async and B by a 3-d TMA load."""
    x = gl.allocate_shared_memory(gl.float16, [2, 64, 64], gl.NVMMASharedLayout(128, 16))
    y = gl.allocate_shared_memory(gl.float16, [2, 1, 64, 64], b.layout)
    full = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(2):
        mbarrier.init(full.index(stage), 129)
        mbarrier.init(empty.index(stage), 1)
    gl.warp_specialize([(consume, (c, x, y, full, empty, K)), (produce, (a, b, x, y, full, empty, K))], [4], [40])


@pytest.mark.parametrize("order", range(3))
def test_warp_specialised_ring(order):
    ptx, shared = compile_gluon(
        ring_matmul, {"a": "*fp16", "b": descriptor_type((1, 64, 64)), "c": "*fp32", "K": "i32"}
    )
    assert all(word in ptx for word in ("setmaxnreg", "cp.async.mbarrier.arrive.noinc", "tensor.3d"))
    # Triton hands arguments to the producer by having every thread store the same words. That is harmless, but a
    # race to the simulator, so leave those stores (the only ones to shared memory) to thread 0.
    only_first = r"{ .reg .pred first; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 first, t, 0; @first \g<0> }"
    ptx = re.sub(r"st\.shared[^;]*;", only_first, ptx)
    a, b, expected = operands("fp16", 64, 64, 320, True, False)
    c = Out((64, 64), np.float32)
    args = a, *descriptor(b.reshape(5, 64, 64), (1, 64, 64)), c, np.int32(320), *NO_SCRATCH
    run_ptx(ptx, 1, 256, *args, shared=shared, order=order)
    np.testing.assert_array_equal(c.array, expected)


@gluon.jit
def one_tile(a, b, c, SWIZZLE: gl.constexpr, MN_MAJOR: gl.constexpr, A_IN_REGISTERS: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    result: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    rows, columns = gl.arange(0, 64, gl.SliceLayout(1, layout)), gl.arange(0, 64, gl.SliceLayout(0, layout))
    offsets = rows[:, None] * 64 + columns[None, :]
    x = gl.load(a + offsets)
    if A_IN_REGISTERS:
        x = gl.convert_layout(x, gl.DotOperandLayout(0, result, 2))
    else:
        x = gl.allocate_shared_memory(gl.float16, [64, 64], gl.NVMMASharedLayout(SWIZZLE, 16, 2, MN_MAJOR), x)
    shared_b: gl.constexpr = gl.NVMMASharedLayout(SWIZZLE, 16, 2, not MN_MAJOR)
    y = gl.allocate_shared_memory(gl.float16, [64, 64], shared_b, gl.load(b + offsets))
    hopper.fence_async_shared()
    store_tile(c, hopper.warpgroup_mma(x, y, gl.zeros((64, 64), gl.float32, result)))


@pytest.mark.parametrize(
    ("swizzle", "mn_major", "a_in_registers"),
    [(128, False, True), *((swizzle, major, False) for swizzle in (32, 64) for major in (False, True))],
)
def test_operands_written_by_plain_stores(swizzle, mn_major, a_in_registers):
    constants = {"SWIZZLE": swizzle, "MN_MAJOR": mn_major, "A_IN_REGISTERS": a_in_registers}
    ptx, shared = compile_gluon(one_tile, {"a": "*fp16", "b": "*fp16", "c": "*fp32"}, constants)
    a, b, expected = operands("fp16", 64, 64, 64, True, False)
    c = Out((64, 64), np.float32)
    run_ptx(ptx, 1, 128, a, b, c, *NO_SCRATCH, shared=shared)
    np.testing.assert_array_equal(c.array, expected)
