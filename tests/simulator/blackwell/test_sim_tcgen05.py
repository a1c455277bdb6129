"""tcgen05 kernels run right in every order, and each mistake planted in them is reported in every order."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from simulator.sim_helper import Map, Out, run_cuda

from lightsched.simulator import SimulatorError

ORDERS = range(3)


def source_and_fault(name, blocks, fault):
    common, kernel = (Path(__file__).with_name(file).read_text() for file in ("tcgen05.cuh", name))
    faults = re.findall(r"\w+", re.search(r"enum Fault \{(.*?)\}", kernel, re.DOTALL)[1])
    return f"#define BLOCKS {blocks}\n{common}{kernel}", np.int32(faults.index(fault))


def run_ring(blocks, fault="NONE", **options):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (rows, 192)).astype(np.float16) for rows in (256 * blocks, 32))
    c, (source, number) = Out((len(a), 32), np.float32), source_and_fault("ring.cu", blocks, fault)
    args = Map(a, (128, 64), 128), Map(b, (32 // blocks, 64), 128), c, np.uint32(32), number
    counters = run_cuda(source, blocks, 192, *args, arch="sm_100a", **options)
    return c.array, a.astype(np.float32) @ b.astype(np.float32).T, counters


@pytest.mark.parametrize("blocks", [1, 2])
@pytest.mark.parametrize("order", range(5))
def test_ring_is_exact(blocks, order):
    got, expected, counters = run_ring(blocks, order=order, count=True)
    np.testing.assert_array_equal(got, expected)
    assert counters.total.tcgen05_operations == 2 * expected.size * 192


IN_ANY_RING = [
    ("ODD_COLUMNS", "tensor-memory", "96 columns"),
    ("GROWING_ALLOCATION", "tensor-memory", "after a smaller one"),
    ("ALLOCATION_AFTER_PERMIT", "tensor-memory", "relinquish"),
    ("TOO_MANY_COLUMNS", "deadlock", "holds 512 of 512"),
    ("NO_RELEASE", "tensor-memory", "exits with 32 columns"),
    ("WRONG_RELEASE", "tensor-memory", "not an allocation"),
    ("EARLY_RELEASE", "tensor-race", "tcgen05.dealloc"),
    ("HALF_WARP_ALLOCATES", "divergence deadlock", "part of the warp|rest of its warp"),
    ("HALF_WARP_LOADS", "divergence deadlock", "part of the warp|rest of its warp"),
    ("ADDRESS_PER_LANE", "divergence", "disagree"),
    ("ASSUMES_ADDRESS_ZERO", "out-of-bounds", "columns 0 to 31"),
    ("PAST_THE_COLUMNS", "out-of-bounds", "outside an allocation"),
    ("OTHER_WARPS_LANES", "out-of-bounds", "reaches only lanes 32 to 63"),
    ("ADDS_AT_FIRST_STEP", "uninitialised", "tcgen05.mma at lane 0"),
    ("EVERY_LANE_ISSUES", "tcgen05", "32 lanes"),
    ("OTHER_LANE_COMMITS", "tensor-race", "tcgen05.ld .*tcgen05.mma"),
    ("COMMIT_BEFORE_LAST_STEP", "tensor-race", "tcgen05.ld"),
    ("NO_SUMS_WAIT", "tensor-race mbarrier", "tcgen05.ld|before any thread has waited"),
    ("NO_FENCE_BEFORE_LOAD", "missing-fence", "after_thread_sync"),
    ("NO_FENCE_AFTER_LOAD", "missing-fence", "before_thread_sync"),
    ("NO_FENCE_BEFORE_PRODUCT", "missing-fence", "after_thread_sync"),
    ("NO_LOAD_WAIT", "tensor-race", "tcgen05.ld of warp"),
    ("NO_DRAIN_WAIT", "tensor-race", "tcgen05.ld"),
    ("STAGE_FREED_BY_ARRIVAL", "shared-race", "tcgen05.mma .* may still be reading"),
    ("STAGE_FREED_FIRST", "shared-race", "tcgen05.mma"),
    ("NO_FULL_WAIT", "shared-race uninitialised", "tcgen05.mma's read"),
]
IN_A_PAIR = [
    ("BOTH_BLOCKS_ISSUE", "shared-race uninitialised", "tcgen05.mma's read"),
    ("ONLY_OWN_DRAIN", "tensor-race", r"tensor memory of block \(1"),
    ("PEER_LEAVES", "tensor-memory early-exit", r"block \(1, 0, 0\)"),
    ("NO_CLUSTER_BARRIER", "tensor-race", "tcgen05.dealloc"),
    ("RELEASES_ASTRIDE_BARRIER", "deadlock", "other block of the pair"),
    ("COMMIT_AS_PEER_EXITS", "early-exit", "which has exited|an arrival from warp 5"),
    ("ONE_BLOCK_RELEASES", "tensor-memory early-exit", r"block \(1, 0, 0\)"),
]


@pytest.mark.parametrize(
    ("blocks", "fault", "kinds", "words"),
    [
        *((1, *case) for case in IN_ANY_RING),
        *((2, *case) for case in IN_A_PAIR),
        *(pytest.param(2, *case, marks=pytest.mark.slow) for case in IN_ANY_RING),
    ],
)
def test_mistake_in_the_ring_is_reported_in_every_order(blocks, fault, kinds, words):
    for order in ORDERS:
        with pytest.raises(SimulatorError, match=words) as caught:
            run_ring(blocks, fault, order=order)
        assert caught.value.kind in kinds.split(), caught.value


def test_fences_can_be_waived_but_waits_cannot():
    np.testing.assert_array_equal(*run_ring(1, "NO_FENCE_BEFORE_LOAD", tcgen05_fences=False)[:2])
    with pytest.raises(SimulatorError, match="tensor-race"):
        run_ring(1, "NO_LOAD_WAIT", tcgen05_fences=False)


FP8 = {0: ml_dtypes.float8_e4m3fn, 1: ml_dtypes.float8_e5m2}
FP4 = {1: ml_dtypes.float4_e2m1fn}
# In the kernel's order: the operands' types by code, the code of the sums, and the scales of a row.
KINDS = {
    "f16": ({0: np.float16, 1: ml_dtypes.bfloat16}, 1, 0),
    "tf32": ({2: np.float32}, 1, 0),
    "i8": ({0: np.uint8, 1: np.int8}, 2, 0),
    "f8f6f4": (FP8, 1, 0),
    "mxf8f6f4": (FP8, 0, 1),
    "mxf4": (FP4, 0, 2),
    "mxf4nvf4": (FP4, 0, 4),
}


def run_product(kind, word, image=None, before=None, flipped_bits=0, holds_a=False, fault="NONE"):
    image = np.zeros(9216, np.uint8) if image is None else image
    before = np.zeros((128, 32), np.float32) if before is None else before
    after, (source, number) = Out(before.shape, before.dtype), source_and_fault("one_product.cu", 1, fault)
    choices = np.int32(before.shape[1]), np.int32(list(KINDS).index(kind)), np.uint32(word), np.uint64(flipped_bits)
    run_cuda(source, 1, 128, image, before, after, *choices, np.int32(holds_a), number, arch="sm_100a")
    return after.array


def random_operand(rng, dtype):
    """128 rows of 32 bytes as unswizzled 8 x 16-byte blocks, and their values."""
    is_fp4, is_integer = dtype is FP4[1], np.dtype(dtype).kind in "iu"
    shape = 128, 64 if is_fp4 else 32 // np.dtype(dtype).itemsize
    values = (rng.integers(0, 256, shape) if is_integer else rng.integers(-8, 9, shape) / 2).astype(dtype)
    raw = values.view(np.uint8)
    raw = raw[:, ::2] | raw[:, 1::2] << 4 if is_fp4 else raw
    return raw.reshape(16, 8, 2, 16).swapaxes(1, 2).ravel(), values.astype(np.float64)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(6))
def test_random_instruction_descriptors(kind, seed):
    rng, (types, sum_code, scales) = np.random.default_rng([seed, len(kind)]), KINDS[kind]
    m, n = 128 if scales or seed % 3 else 64, int(rng.choice([8, 16, 24, 48, 80, 128]))
    codes = rng.choice(list(types), 2).tolist() if kind != "f16" else [seed % 2] * 2
    word = sum_code << 4 | codes[0] << 7 | codes[1] << 10 | n // 8 << 17 | m // 16 << 24
    images, factors = (list(part) for part in zip(*(random_operand(rng, types[code]) for code in codes), strict=True))
    scale_type = ml_dtypes.float8_e4m3fn if scales == 4 and seed % 2 else ml_dtypes.float8_e8m0fnu
    for side, shift in enumerate((29, 4)):
        held = (2.0 ** rng.integers(-1, 2, (128, 4))).astype(scale_type)
        images.append(held.view(np.uint8).reshape(4, 32, 4).swapaxes(0, 1).ravel())
        if scales:
            first = scales * int(rng.integers(4 // scales))
            word |= first << shift | (scale_type is ml_dtypes.float8_e8m0fnu) << 23
            factors[side] *= held[:, first : first + scales].astype(float).repeat(factors[side].shape[1] // scales, 1)
        if kind != "i8" and rng.random() < 0.5:
            word, factors[side] = word | 1 << 13 + side, -factors[side]
    before = rng.integers(-99, 99, (128, n)).astype(np.int32 if kind == "i8" else np.float32)
    if kind == "i8":
        before, word = before + np.int32(2**31 - 1000), word | seed % 2 << 3
    lanes, holds_a = np.arange(128).reshape(4, 32)[:, : m // 4].ravel(), bool(rng.random() < 0.5)
    expected = before.astype(np.float64)
    expected[lanes] += factors[0][lanes if holds_a else slice(m)] @ factors[1][:n].T
    if kind == "i8":
        expected = (expected.clip(max=2**31 - 1) if word & 8 else expected).astype(np.int64).astype(np.int32)
    np.testing.assert_array_equal(run_product(kind, word, np.concatenate(images), before, holds_a=holds_a), expected)


SHAPE = 4 << 17 | 8 << 24
F16, I8, MXFP4 = SHAPE | 1 << 4, SHAPE | 2 << 4, SHAPE | 1 << 7 | 1 << 10 | 1 << 23


@pytest.mark.parametrize(
    ("kind", "word", "options", "fault_kind", "words"),
    [
        ("f16", F16, {"fault": "NO_STORE_WAIT", "holds_a": True}, "tensor-race", "tcgen05.st of warp 0"),
        ("f16", F16, {"fault": "NO_FENCE_AFTER_STORE"}, "missing-fence", "before_thread_sync"),
        ("f16", F16, {"fault": "NO_PROXY_FENCE"}, "missing-fence", "fence.proxy.async"),
        ("f16", F16, {"fault": "STORE_OVER_LIVE_OPERAND", "holds_a": True}, "tensor-race", "tcgen05.st .* reads"),
        ("f16", F16, {"fault": "STORE_OVER_LOAD"}, "tensor-race", "tcgen05.ld of warp 0 .* reads"),
        ("f16", F16, {"fault": "SUMS_AS_OPERAND"}, "tensor-race", "tcgen05.mma at .* writes"),
        ("f16", F16, {"fault": "SUMS_OVER_OPERAND"}, "tensor-race", "its own operand"),
        ("f16", F16, {"fault": "NO_FINAL_WAIT"}, "tensor-race", "tcgen05.dealloc"),
        ("mxf4", MXFP4, {"fault": "NO_SCALES"}, "uninitialised", "lane 0"),
        ("mxf4", MXFP4, {"fault": "SCALES_IN_ONE_QUARTER"}, "uninitialised", "lane 32"),
        ("mxf4", MXFP4, {"fault": "SCALES_DIFFER"}, "tcgen05", "each quarter"),
        *(("f16", F16 | 1 << bit, {}, "tcgen05", "reserved bits") for bit in (6, 23, 29, 31)),
        *(("mxf4", MXFP4 | 1 << bit, {}, "tcgen05", "reserved bits") for bit in (0, 3, 6, 31)),
        *(("f16", F16, {"flipped_bits": 1 << bit}, "tcgen05", "reserved bits") for bit in (14, 31, 47, 53, 60)),
        *(("f16", F16, {"flipped_bits": mode << 61}, "tcgen05", "swizzle") for mode in (1, 3, 5, 7)),
        ("f16", F16, {"flipped_bits": 1 << 46}, "tcgen05", "bit 46"),
        ("f16", F16 | 4, {}, "tcgen05", "sparsity"),
        ("f16", F16 | 16 << 24, {}, "tcgen05", "shape 384 x 32"),
        ("f16", F16 | 32 << 17, {}, "tcgen05", "shape 128 x 288"),
        ("i8", I8 | 1 << 17, {}, "tcgen05", "shape 128 x 40"),
        ("mxf4", MXFP4 ^ 12 << 24, {}, "tcgen05", "shape 64 x 32"),
        ("f16", F16 | 1 << 7, {}, "tcgen05", "type of operand"),
        ("tf32", F16, {}, "tcgen05", "type of operand"),
        ("mxf4", MXFP4 | 4 << 7, {}, "tcgen05", "type of operand"),
        ("i8", F16, {}, "tcgen05", "type of sums"),
        ("i8", I8 | 1 << 13, {}, "tcgen05", "negates"),
        ("mxf4", MXFP4 | 1 << 16, {}, "tcgen05", "not K-major"),
        ("f16", F16 | 1 << 15, {"holds_a": True}, "tcgen05", "must be K-major"),
        ("mxf4", MXFP4 | 1 << 4, {}, "tcgen05", "scale byte"),
        ("mxf4nvf4", MXFP4 | 2 << 29, {}, "tcgen05", "scale byte"),
        ("mxf4", MXFP4 ^ 1 << 23, {}, "tcgen05", "ue4m3"),
    ],
)
def test_mistake_in_one_product_is_reported(kind, word, options, fault_kind, words):
    with pytest.raises(SimulatorError, match=words) as caught:
        run_product(kind, word, **options)
    assert caught.value.kind == fault_kind, caught.value
