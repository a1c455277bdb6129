"""The memory and launch interfaces, and the counters."""

import numpy as np
import pytest
from simulator.nvrtc_helper import compile_ptx
from simulator.sim_helper import Out, run_cuda

from lightsched.simulator import Memory, SimulatorError, launch, parse_ptx

SOURCE = """
extern "C" __global__ void __launch_bounds__(256) fill(int* out) {
    out[blockIdx.x * 256ull + threadIdx.x] = blockIdx.x;
}
extern "C" __global__ void add_neighbour(int* x, int distance) { x[threadIdx.x] += x[threadIdx.x ^ distance]; }
"""


@pytest.fixture(scope="module")
def program():
    return parse_ptx(compile_ptx(SOURCE))


def pointer(address):
    return np.uint64(address).tobytes()


def test_memory_tracks_what_is_written():
    memory = Memory()
    address = memory.allocate("x", 8)
    assert address % 256 == 0 and address > 2**32
    memory.write(address + 2, np.uint8([1, 2, 3]))
    assert memory.read(address, 6).tolist() == [255, 255, 1, 2, 3, 255]
    memory.poison(address + 3, 1)
    assert memory.written(address, 6).tolist() == [False, False, True, False, True, False]
    with pytest.raises(SimulatorError, match="outside x"):
        memory.read(address + 4, 5)
    memory.free(address)
    with pytest.raises(SimulatorError, match="no buffer"):
        memory.read(address, 1)


def test_sampled_blocks_of_a_huge_launch(program):
    memory, blocks = Memory(), 5 * 2**20
    out = memory.allocate("out", blocks * 1024)
    counters = launch(program, "fill", (blocks, 1, 1), (256, 1, 1), [pointer(out)], 0, memory, blocks=[0, blocks - 1])
    assert counters.blocks == 2
    assert (memory.read(out + (blocks - 1) * 1024, 1024).view(np.int32) == blocks - 1).all()
    assert memory.written(out, 2048).sum() == 1024


def test_updates_in_place_and_poisoned_workspace(program):
    memory = Memory()
    x = memory.allocate("x", 128, np.arange(32, dtype=np.int32))

    def add_neighbour(distance):
        launch(program, "add_neighbour", (1,), (32,), [pointer(x), np.int32(distance).tobytes()], 0, memory)

    add_neighbour(0)
    add_neighbour(0)
    np.testing.assert_array_equal(memory.read(x, 128).view(np.int32), 4 * np.arange(32))
    with pytest.raises(SimulatorError, match=r"global-race: store .* reads"):
        add_neighbour(1)
    memory.poison(x + 64, 4)
    with pytest.raises(SimulatorError, match="uninitialised: load of 4 bytes at offset 64 of x"):
        add_neighbour(0)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"kernel_name": "absent"}, "no kernel named"),
        ({"args": []}, "takes 1 arguments"),
        ({"args": [b"1234"]}, "has 4 bytes, not 8"),
        ({"grid": (0, 1, 1)}, "grid"),
        ({"grid": (1, 65536, 1)}, "grid"),
        ({"block": (512, 1, 1)}, "more than 256 threads"),
        ({"shared_bytes": 1 << 20}, "shared memory"),
        ({"blocks": [1]}, "not all in the grid"),
    ],
)
def test_bad_launch_is_refused(program, change, words):
    valid = {"kernel_name": "fill", "grid": (1, 1, 1), "block": (32, 1, 1), "args": [pointer(0)], "shared_bytes": 0}
    with pytest.raises(SimulatorError, match=words) as caught:
        launch(program, memory=Memory(), **{**valid, **change})
    assert caught.value.kind == "launch"


@pytest.mark.parametrize(("stride", "sectors"), [(0, 1), (1, 4), (2, 8), (8, 32)])
def test_sectors_and_main_loop(stride, sectors):
    source = """KERNEL k(const float* x, float* out, int stride, int rounds) {
        float total = 0;
        #pragma unroll 1
        for (int r = 0; r < rounds; ++r) total += x[r * 512 + threadIdx.x * stride];
        out[blockIdx.x * 64 + threadIdx.x] = total;
    }"""
    args = np.ones(5 * 512, np.float32), Out(192, np.float32), np.int32(stride), np.int32(5)
    counters = run_cuda(source, 3, 64, *args, count=True)
    total, loop = counters.total, counters.main_loop
    assert loop.count("ld.global") == total.count("ld.global") == 6 * 5
    assert (loop.load_sectors, loop.load_bytes) == (30 * sectors, 30 * (128 if stride else 4))
    assert (total.store_sectors, total.store_bytes, loop.store_bytes) == (24, 768, 0)
    assert loop.count() < total.count()
    assert loop.sector_efficiency == (128 if stride else 4) / (32 * sectors)


LOAD_4 = 'asm volatile("ld.shared.b32 %0, [%1];" : "=r"(r.x) : "r"(a));'
LOAD_8 = 'asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(r.x), "=r"(r.y) : "r"(a));'
LOAD_16 = 'asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];" : "=r"(r.x),"=r"(r.y),"=r"(r.z),"=r"(r.w) : "r"(a));'
LDMATRIX = LOAD_16.replace("ld.shared.v4.b32", "ldmatrix.sync.aligned.m8n8.x4.shared.b16")
CP_ASYNC = 'asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(a), "l"(x + t));'


@pytest.mark.parametrize(
    ("access", "offset", "wavefronts", "conflicts"),
    [
        (LOAD_4, "4 * t", 1, 0),
        (LOAD_4, "0", 1, 0),
        (LOAD_4, "8 * t", 2, 1),
        (LOAD_4, "128 * t", 32, 31),
        (LOAD_8, "8 * t", 2, 0),
        (LOAD_8, "16 * t", 4, 2),
        (LOAD_8, "t / 2 * 8", 1, 0),
        (LOAD_16, "16 * t", 4, 0),
        (LOAD_16, "t / 2 * 16", 2, 0),
        (LOAD_16, "32 * t", 8, 4),
        (LDMATRIX, "128 * t", 32, 28),
        (LDMATRIX, "128 * t + t % 8 * 16", 4, 0),
        (CP_ASYNC, "16 * t", 4, 0),
        (CP_ASYNC, "64 * t", 16, 12),
    ],
)
def test_bank_conflicts(access, offset, wavefronts, conflicts):
    source = f"""KERNEL k(const uint4* x) {{
        __shared__ uint4 tile[256];
        unsigned t = threadIdx.x, a = __cvta_generic_to_shared(tile) + {offset};
        uint4 r;
        for (int j = 0; j < 8; ++j) tile[32 * j + t] = x[t];
        __syncthreads();
        {access}
    }}"""
    total = run_cuda(source, 2, 32, np.zeros(128, np.uint32), count=True).total
    filling = 8 * 4
    assert (total.shared_wavefronts, total.bank_conflicts) == (2 * (filling + wavefronts), 2 * conflicts)
