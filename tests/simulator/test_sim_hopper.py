"""A warp-specialised kernel runs right in every order, and each mistake planted in it is reported in every order."""

from pathlib import Path

import numpy as np
import pytest
from simulator.sim_helper import Map, Out, run_cuda

from lightsched.simulator import SimulatorError, encode_tensor_map

RING = Path(__file__).with_name("hopper_ring.cu").read_text()
ORDERS = range(4)
TILES, STEPS = 8, 3


def run_ring(fault="NONE", cp_async=False, rows=128 * TILES, **options):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (count, 64 * STEPS)).astype(np.float16) for count in (rows, 64))
    c = Out((rows, 64), np.float16)
    args = Map(a, (128, 64), 128), Map(b, (32, 64), 128), Map(c, (64, 64), 128), a, np.int32(TILES), np.int32(STEPS)
    source = f"#define FAULT {fault}\n#define CP_ASYNC {int(cp_async)}\n{RING}"
    counters = run_cuda(source, 4, 384, *args, arch="sm_90a", shared=68 * 1024, **options)
    return c.array, a.astype(np.float32) @ b.astype(np.float32).T, counters


@pytest.mark.parametrize("cp_async", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_ring_is_exact(cp_async, order):
    got, expected, _ = run_ring(cp_async=cp_async, order=order)
    np.testing.assert_array_equal(got, expected)


def test_ragged_rows_load_as_zeros_and_are_not_stored():
    got, expected, _ = run_ring(rows=128 * TILES - 77)
    np.testing.assert_array_equal(got, expected)


def test_a_sample_runs_whole_clusters():
    got, expected, counters = run_ring(blocks=[3], count=True)
    ran = np.arange(128 * TILES) // 128 % 4 >= 2
    np.testing.assert_array_equal(got[ran], expected[ran])
    assert np.isnan(got[~ran]).all()
    assert counters.blocks == 2
    assert counters.total.count("wgmma.mma_async") == 4 * STEPS * 4 * 8
    assert counters.main_loop.count("wgmma.mma_async") > 0 == counters.main_loop.count("st")
    assert counters.total.load_bytes == 4 * STEPS * (128 + 32) * 128
    assert counters.total.store_sectors == 4 * 128 * 4


@pytest.mark.parametrize(
    ("fault", "kinds", "words"),
    [
        ("CONSUMER_PARITY", "shared-race mbarrier deadlock", "mbarrier"),
        ("PRODUCER_PARITY", "deadlock", "phase 0 with 4 arrivals"),
        ("TOO_MANY_BYTES", "deadlock", "128 bytes pending"),
        ("TOO_FEW_BYTES", "shared-race uninitialised deadlock", ""),
        ("EARLY_RELEASE", "shared-race", "a wgmma of warpgroup"),
        ("NO_EMPTY_WAIT", "shared-race mbarrier", ""),
        ("LOCAL_RELEASE", "shared-race", "TMA load into block"),
        ("NO_WGMMA_WAIT", "wgmma shared-race", "wgmma"),
        ("NO_WGMMA_FENCE", "missing-fence", "wgmma.fence"),
        ("NO_PROXY_FENCE", "missing-fence", "fence.proxy.async"),
        ("NO_COPY_FENCE", "missing-fence", "fence.proxy.async"),
        ("NO_EPILOGUE_BARRIER", "shared-race", "TMA store's read"),
        ("NO_STORE_WAIT", "shared-race", "a bulk store"),
        ("NO_FINAL_STORE_WAIT", "early-exit", "a bulk store"),
        ("NO_EXIT_SYNC", "early-exit", "block"),
        ("NO_INIT_SYNC", "mbarrier", "initialis"),
        ("BARRIER_COUNT", "deadlock", "128 of 160 threads"),
        ("ARRIVAL_COUNT", "deadlock", "1 arrivals"),
        ("TOO_MANY_REGISTERS", "deadlock", "more registers"),
        ("MISALIGNED_TILE", "misaligned", "multiple of 1024"),
    ],
)
def test_planted_fault_is_reported_in_every_order(fault, kinds, words):
    for order in ORDERS:
        with pytest.raises(SimulatorError, match=words or None) as caught:
            run_ring(fault, cp_async=fault == "NO_COPY_FENCE", order=order)
        assert caught.value.kind in kinds.split(), caught.value


def test_accumulators_read_before_their_wait():
    source = f"""#define FAULT NONE\n#define CP_ASYNC 0\n{RING[: RING.index('extern "C"')]}
    KERNEL early(float* out) {{
        __shared__ __align__(1024) uint4 tile[512];
        for (int i = threadIdx.x; i < 512; i += 128) tile[i] = uint4{{}};
        asm volatile("fence.proxy.async;" ::: "memory");
        __syncthreads();
        float d[32] = {{}};
        asm volatile("wgmma.fence.sync.aligned;");
        wgmma(d, __cvta_generic_to_shared(tile), __cvta_generic_to_shared(tile), 0);
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;");
        out[threadIdx.x] = d[0];
    }}"""
    with pytest.raises(SimulatorError, match="accumulator is read before") as caught:
        run_cuda(source, 1, 128, Out(128, np.float32), arch="sm_90a")
    assert caught.value.kind == "wgmma"


HANDOVER = """KERNEL handover(int* out, int waits) {
    __shared__ int box[128];
    int t = threadIdx.x % 128;
    if (threadIdx.x < 128) {
        box[t] = 3 * t;
        asm volatile("bar.arrive 5, 256;" ::: "memory");
    } else {
        if (waits) asm volatile("bar.sync 5, 256;" ::: "memory");
        out[t] = box[127 - t];
    }
}"""


@pytest.mark.parametrize("order", ORDERS)
def test_named_barrier_hands_data_over(order):
    out = Out(128, np.int32)
    run_cuda(HANDOVER, 1, 256, out, np.int32(1), order=order)
    np.testing.assert_array_equal(out.array, 3 * np.arange(128)[::-1])
    with pytest.raises(SimulatorError, match=r"shared-race|uninitialised"):
        run_cuda(HANDOVER, 1, 256, out, np.int32(0), order=order)


def copy_box_source(rank, load_at, store_at, nbytes):
    load, store = (", ".join(map(str, coordinates[::-1])) for coordinates in (load_at, store_at))
    return f"""struct alignas(128) Map {{ char bytes[128]; }};
    KERNEL copy(const __grid_constant__ Map from, const __grid_constant__ Map to) {{
        __shared__ __align__(1024) char tile[{nbytes}];
        __shared__ unsigned long long barrier;
        asm volatile("{{ .reg .pred p; mbarrier.init.shared.b64 [%3], 1;"
            "mbarrier.arrive.expect_tx.shared.b64 _, [%3], {nbytes};"
            "cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
            " [%2], [%0, {{{load}}}], [%3];"
            "L: mbarrier.try_wait.parity.shared.b64 p, [%3], 0; @!p bra L;"
            "cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [%1, {{{store}}}], [%2];"
            "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; }}"
            :: "l"(&from), "l"(&to), "r"((unsigned)__cvta_generic_to_shared(tile)),
               "r"((unsigned)__cvta_generic_to_shared(&barrier)) : "memory");
    }}"""


@pytest.mark.parametrize("rank", range(1, 6))
def test_tma_boxes_of_every_rank_overhang_both_edges(rank):
    shape, box, coordinates = (2, 3, 2, 3, 8)[-rank:], (3, 2, 4, 5, 16)[-rank:], (-1, 2, -1, -1, -4)[-rank:]
    source = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
    out = Out(box, np.float32)
    code = copy_box_source(rank, coordinates, (0,) * rank, out.array.nbytes)
    run_cuda(code, 1, 1, Map(source, box), Map(out, box), arch="sm_90a")
    window = tuple(slice(16 + start, 16 + start + extent) for start, extent in zip(coordinates, box, strict=True))
    np.testing.assert_array_equal(out.array, np.pad(source, 16)[window])


def test_a_tma_load_stops_inside_a_chunk_and_a_store_cannot():
    source, out = np.arange(1, 7, dtype=np.float32), Out(12, np.float32)
    code = copy_box_source(1, (0,), (0,), 64)
    run_cuda(code, 1, 1, Map(source, (16,)), Map(out, (16,)), arch="sm_90a")
    np.testing.assert_array_equal(out.array, np.pad(source, (0, 6)))
    with pytest.raises(SimulatorError, match="whole 16-byte chunks"):
        run_cuda(code, 1, 1, Map(source, (16,)), Map(Out(11, np.float32), (16,)), arch="sm_90a")


@pytest.mark.parametrize(("load_at", "store_at", "kind"), [(1, 0, "misaligned"), (0, -4, "out-of-bounds")])
def test_illegal_tma_coordinates(load_at, store_at, kind):
    maps = Map(np.zeros(16, np.float32), (16,)), Map(Out(16, np.float32), (16,))
    with pytest.raises(SimulatorError) as caught:
        run_cuda(copy_box_source(1, (load_at,), (store_at,), 64), 1, 1, *maps, arch="sm_90a")
    assert caught.value.kind == kind


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"address": 8}, "address"),
        ({"strides": [136]}, "strides"),
        ({"box": [64, 257]}, "1 to 256"),
        ({"box": [4, 8]}, "multiple of 16 bytes"),
        ({"box": [128, 8]}, "fit the swizzle"),
        ({"dims": [0, 8]}, "dimension"),
        ({"strides": []}, "rank - 1"),
    ],
)
def test_encoder_is_as_strict_as_the_driver(change, rule):
    valid = {"dtype_code": 6, "address": 256, "dims": [64, 8], "strides": [128], "box": [64, 8], "swizzle_code": 3}
    assert len(encode_tensor_map(**valid)) == 128
    with pytest.raises(SimulatorError, match=rule):
        encode_tensor_map(**{**valid, **change})
