"""Each planted fault is reported, and the kernel without it runs right."""

import numpy as np
import pytest
from simulator.sim_helper import Out, run_cuda, run_ptx
from support import slow

from lightsched.errors import Error
from lightsched.simulator import SimulatorError

X = np.arange(1024, dtype=np.int32)

PRELUDE = """
__device__ unsigned shared_address(const void* p) { return __cvta_generic_to_shared(p); }
__device__ void copy16(void* to, const void* from, int bytes = 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :: "r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}
#define ASM(text) asm volatile(text ::: "memory")
"""


def run(body, blocks=3, threads=64):
    """`body` sees x (1024 counting ints), out (an int for each thread), s (256 shared ints), t, b and i."""
    source = f"""{PRELUDE}KERNEL k(const int* x, int* out, int zero) {{
        __shared__ __align__(16) int tile[256];
        volatile int* s = tile;
        int t = threadIdx.x, b = blockIdx.x, i = b * blockDim.x + t;
        {body}
    }}"""
    out = Out((blocks, threads), np.int32)
    run_cuda(source, blocks, threads, X, out, np.int32(0))
    return out.array


T, B = np.arange(64), np.arange(3)[:, None]
FLAT = 64 * B + T

# The code, its result, the text whose removal plants the fault, and the fault.
SYNCHRONISED = {
    "read after write": ("s[t] = i; __syncthreads(); out[i] = s[63 - t];", 64 * B + 63 - T, "__syncthreads();"),
    "write after read": (
        "s[t] = i; __syncthreads(); int v = s[63 - t]; /**/__syncthreads(); s[t] = 0; out[i] = v;",
        64 * B + 63 - T,
        "/**/__syncthreads();",
    ),
    "write after write": ("s[t] = 1; __syncthreads(); s[63 - t] = i; out[i] = s[63 - t];", FLAT, "__syncthreads();"),
    "write after a broadcast read": (
        "s[t] = b; __syncthreads(); out[i] = s[63]; /**/__syncthreads(); s[t] = 0;",
        B + 0 * T,
        "/**/__syncthreads();",
    ),
    "within a warp": ("s[t] = i; __syncwarp(); out[i] = s[t ^ 1];", FLAT ^ 1, "__syncwarp();"),
    "reuse within a warp": (
        "s[t] = i; __syncwarp(); int v = s[t ^ 1] + s[t & 32]; /**/__syncwarp(); s[t] = v; out[i] = s[t];",
        (FLAT ^ 1) + (FLAT & ~31),
        "/**/__syncwarp();",
    ),
    "addresses that differ by block": (
        "s[t] = i; __syncthreads(); int v = s[(t + b) % 64]; /**/__syncthreads(); s[t] = v; out[i] = s[t];",
        64 * B + (T + B) % 64,
        "/**/__syncthreads();",
    ),
    "some blocks leave early": (
        "if (b == 1) { out[i] = 0; return; } s[t] = i; __syncthreads(); out[i] = s[63 - t];",
        (64 * B + 63 - T) * (B != 1),
        "__syncthreads();",
    ),
    "narrow and wide accesses": (
        "((volatile char*)s)[t] = t; __syncthreads(); out[i] = s[t / 4] >> t % 4 * 8 & 255;",
        T + 0 * B,
        "__syncthreads();",
    ),
    "cp.async wait": (
        'copy16(tile + 4 * t, x + 4 * i); ASM("cp.async.wait_all;"); __syncthreads(); out[i] = s[t];',
        256 * B + T,
        'ASM("cp.async.wait_all;");',
    ),
    "cp.async commit": (
        'copy16(tile + 4 * t, x + 4 * i); ASM("cp.async.commit_group;"); ASM("cp.async.wait_group 0;");'
        "out[i] = s[4 * t];",
        4 * FLAT,
        'ASM("cp.async.commit_group;");',
    ),
    "cp.async leaves the newest groups": (
        'copy16(tile + 4 * t, x + 4 * i); ASM("cp.async.commit_group;"); /**/ASM("cp.async.commit_group;");'
        'ASM("cp.async.wait_group 1;"); out[i] = s[4 * t];',
        4 * FLAT,
        '/**/ASM("cp.async.commit_group;");',
    ),
    "cp.async barrier": (
        'if (t < 16) copy16(tile + 4 * t, x + 4 * i); ASM("cp.async.wait_all;"); __syncthreads(); out[i] = s[t];',
        256 * B + T,
        "__syncthreads();",
    ),
}


# A kernel's first statement picks the race detector.
DETECTORS = {"epochs": "", "groups": 'ASM("bar.sync 1, 64;");', "clocks": 'ASM("bar.sync 1;");'}


@pytest.mark.parametrize("name", SYNCHRONISED)
@pytest.mark.parametrize("detector", DETECTORS)
def test_dropping_a_barrier_or_wait_is_a_race(name, detector):
    body, expected, needed = SYNCHRONISED[name]
    body = DETECTORS[detector] + body
    np.testing.assert_array_equal(run(body), expected)
    with pytest.raises(SimulatorError) as caught:
        run(body.replace(needed, ""))
    assert caught.value.kind == "shared-race", caught.value


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        ("out[i + 1] = 0;", "out-of-bounds", r"offset 768 of arg1.*thread \(63, 0, 0\) of block \(2, 0, 0\)"),
        ("out[i] = x[i - 1];", "out-of-bounds", "offset -4 of arg0"),
        ("out[i] = *(int*)(long long)zero;", "out-of-bounds", "in no buffer"),
        ("s[t + 200] = 0;", "out-of-bounds", "offset 1024 of shared memory"),
        ("s[t - 1] = 0;", "out-of-bounds", "offset -4 of shared memory"),
        ("volatile int a[8]; a[t % 9] = 1; out[i] = a[zero];", "out-of-bounds", "local memory"),
        ("copy16(tile + 4 * t, x + 1020 + 4 * t);", "out-of-bounds", "offset 4096 of arg0"),
        ("int4 v = *(const int4*)(x + 2 * t); out[i] = v.x + v.y + v.z + v.w;", "misaligned", "offset 8 of arg0"),
        ("*(volatile long long*)(s + 1 + 2 * t) = 0;", "misaligned", "offset 4 of shared memory"),
        ("copy16(tile + 4 * t, x + t);", "misaligned", "offset 4 of arg0"),
        ("((int*)x)[i] = 0;", "read-only", "arg0"),
        ("out[i] += 1;", "uninitialised", "offset 0 of arg1"),
        ("if (t) s[t] = 1; __syncthreads(); out[i] = s[0];", "uninitialised", "shared memory"),
        ("if (b) s[t] = 1; out[i] = s[t];", "uninitialised", r"block \(0, 0, 0\)"),
        ("out[i / 2] = 7;", "global-race", "also writes"),
        ("out[t] = 7;", "global-race", "also writes"),
        ("out[i] = 1; if (i == 5) ((char*)out)[401] = 0;", "global-race", r"thread \(36, 0, 0\) of block \(1, 0, 0\)"),
        ("out[i] = 1; __syncthreads(); s[t] = out[(i + 64) % 192];", "global-race", "load at"),
        ("out[i] = 1; __syncthreads(); s[t] = __ldg(out + (i ^ 1));", "global-race", "load at"),
        ("out[i] = 1; __syncthreads(); s[t] = out[i & ~1]; out[i] = 2;", "global-race", "store at"),
        ("s[t / 2] = t;", "shared-race", "also writes"),
        ("s[t] = 1; __syncwarp(); out[i] = s[t ^ 32];", "shared-race", "thread 32 wrote"),
        ('if (t & 1) ASM("bar.sync 0; // a"); else { out[i] = 0; ASM("bar.sync 0;"); s[t] = 1; }', "deadlock", "warp"),
        ('if (t < 32) ASM("bar.sync 1;"); else ASM("bar.sync 2;");', "deadlock", "barrier 1"),
        ("int v = 0; if (t & 1) v = __shfl_xor_sync(~0u, i, 2); __syncthreads(); out[i] = v;", "divergence", "member"),
        ("if (t % 32 >= 16) return; out[i] = __shfl_xor_sync(~0u, i, 16);", "divergence", "does not take part"),
        (
            's[t] = 0; __syncthreads(); if (t < 40) asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];"'
            ': "=r"(out[i]) : "r"(shared_address(tile)));',
            "divergence",
            "part of the warp",
        ),
        ("if (i == 70) __trap();", "trap", r"thread \(6, 0, 0\) of block \(1, 0, 0\)"),
        ("atomicAdd(out, 1);", "unsupported", "atom"),
        ('asm("prmt.b32.f4e %0, %1, %1, %1;" : "=r"(out[i]) : "r"(i));', "unsupported", "modifier .f4e"),
        ("out[i] = clock();", "unsupported", "%clock"),
        ('printf("%d", i);', "unsupported", "vprintf"),
    ],
)
def test_fault_is_reported(body, kind, words):
    with pytest.raises(SimulatorError, match=words) as caught:
        run(body)
    assert caught.value.kind == kind
    assert isinstance(caught.value, Error)


def test_message_gives_the_line_and_its_caller():
    source = "__device__ void put(int* p) {\n *p = 1;\n}\nKERNEL k(int* out) {\n put(out + 9);\n}"
    with pytest.raises(SimulatorError, match=r"at test\.cu:2, called from test\.cu:5"):
        run_cuda(source, 1, 1, Out(4, np.int32))


@pytest.mark.parametrize("start", DETECTORS.values(), ids=DETECTORS)
def test_a_barrier_orders_the_global_accesses_of_its_block(start):
    write, read = "out[i] = i; __syncthreads();", "int v = out[(i ^ 32) & ~1]; __syncthreads();"
    np.testing.assert_array_equal(run(f"{start}{write}{read} out[i] = v;"), (FLAT ^ 32) & ~1)
    for step in write, read:
        with pytest.raises(SimulatorError, match=r"global-race|uninitialised"):
            run(f"{start}{write}{read} out[i] = v;".replace(step, step.removesuffix("__syncthreads();")))


def sync(number, threads=64):
    return f'asm volatile("bar.sync %0, %1;" :: "r"({number}), "r"({threads}) : "memory");'


@pytest.mark.parametrize("detector", ["epochs", slow("clocks")])
@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        (f"s[t] = i; {sync('1 + t / 64')} out[i] = s[t ^ 64];", "shared-race", "load"),
        (f"out[i] = 1; {sync(1, 128)} s[t] = out[i ^ 1];", "global-race", "load"),
        (f"if (t < 96) {sync('1 + t / 64')}", "deadlock", "barrier 2, where 32 of 64"),
        (f"if (t < 32 + 32 * (b != 1)) {sync(1)} __syncthreads();", "deadlock", "barrier 1, where 32 of 64"),
        (f"if (t & 1) {sync(1, 128)} else {{ out[i] = 0; {sync(2, 128)} s[t] = 1; }}", "deadlock", "warp"),
        (sync(1, "t < 32 ? 64 : 96"), "barrier", "thread count"),
        (sync("1 + t % 2"), "barrier", "whole warp"),
        (sync("16 + zero"), "barrier", "below 16"),
        (sync(1, "48 + zero"), "barrier", "multiple of 32"),
    ],
)
def test_a_fault_between_groups_of_warps_is_reported(body, kind, words, detector):
    with pytest.raises(SimulatorError, match=words) as caught:
        run(DETECTORS[detector] + body, threads=128)
    assert caught.value.kind == kind


@pytest.mark.parametrize("body", [sync(1), f"if (t < 64) {sync(1)} else {{ {sync(2)} {sync(1)} }}"])
def test_two_groups_may_not_use_one_barrier_with_nothing_to_order_them(body):
    with pytest.raises(SimulatorError, match="timing decides"):
        run(body, threads=128)


@pytest.mark.parametrize("detector", ["epochs", "clocks"])
def test_a_barrier_for_one_warp_serves_them_all_and_orders_each_alone(detector):
    body = f"{DETECTORS[detector]} s[t] = i; {sync(2, 32)} int v = s[t ^ 1]; {sync(2, 32)} s[t] = 0; out[i] = v;"
    np.testing.assert_array_equal(run(body), FLAT ^ 1)
    with pytest.raises(SimulatorError) as caught:
        run(body.replace("s[t ^ 1]", "s[t ^ 32]"))
    assert caught.value.kind == "shared-race"


def test_groups_pass_their_barriers_as_often_as_each_likes():
    step = f"s[t] = v; {sync('1 + t / 64')} v = s[t ^ 32] + 1; {sync('1 + t / 64')}"
    body = f"int v = t; for (int n = 0; n < b + t / 64; n++) {{ {step} }} __syncthreads(); {sync('2 - t / 64')}"
    t = np.arange(128)
    rounds = B + t // 64
    np.testing.assert_array_equal(run(f"{body} out[i] = v;", threads=128), (t ^ rounds % 2 * 32) + rounds)


def test_a_barrier_does_not_hold_back_a_load_through_the_read_only_cache():
    load = 'asm volatile("ld.global.nc.b32 %0, [%1];" : "=r"(v) : "l"(out + i) : "memory");'
    read = f"int v; out[i] = i; {load} __syncthreads();"
    np.testing.assert_array_equal(run(f"{read} out[i] = v + 1;"), FLAT + 1)
    with pytest.raises(SimulatorError, match=r"store at .* reads"):
        run(f"{read} out[i ^ 32] = v + 1;")


def test_threads_may_write_adjacent_bytes():
    np.testing.assert_array_equal(run("((char*)out)[i] = i;").reshape(-1).view(np.uint8)[:192], np.arange(192))


def test_race_between_blocks_of_different_batches():
    with pytest.raises(SimulatorError, match="global-race"):
        run("out[b == 99 ? t : i] = 0;", blocks=100, threads=1024)


def test_cp_async_fills_with_zeros_and_skips_the_source():
    # Only the bytes asked for need to exist: the first thread's are the last of x, and size 0 reads nothing.
    body = """copy16(tile + 4 * t, t == 1 ? nullptr : x + 1020 - 4 * t, t == 1 ? 0 : t % 3 * 4 + 4);
        ASM("cp.async.wait_all;"); out[i] = s[4 * t + 1];"""
    np.testing.assert_array_equal(run(body)[0], np.where((T == 1) | (T % 3 == 0), 0, 1021 - 4 * T))
    body = """asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p; }"
        :: "r"(shared_address(tile + t)), "l"(x + 1000 + t), "r"(int(t >= 24)) : "memory");
        ASM("cp.async.wait_all;"); out[i] = s[t];"""
    np.testing.assert_array_equal(run(body)[0], np.where(T < 24, 1000 + T, 0))


def test_a_register_never_written_may_be_read():
    ptx = """.visible .entry k(.param .u64 p) { .reg .b32 %r<3>; .reg .b64 %rd<2>;
        ld.param.u64 %rd1, [p]; and.b32 %r2, %r1, 0; st.global.u32 [%rd1], %r2; ret; }"""
    out = Out(1, np.int32)
    run_ptx(ptx, 1, 1, out)
    assert out.array[0] == 0


@pytest.mark.parametrize(
    ("offset", "result", "fault"),
    [(16, "c", None), (16, "d", "out-of-bounds"), (32, "a", "out-of-bounds"), (20, "a", "misaligned")],
)
def test_a_vector_may_end_past_its_buffer_only_if_aligned_and_unused_there(offset, result, fault):
    ptx = f""".version 8.0\n.target sm_80\n.address_size 64
.visible .entry k(.param .u64 x, .param .u64 out) {{
    .reg .b32 a, b, c, d; .reg .b64 p, q;
    ld.param.u64 p, [x]; ld.param.u64 q, [out];
    ld.global.nc.v4.b32 {{a, b, c, d}}, [p+{offset}];
    st.global.b32 [q], {result};
    ret;
}}"""
    out = Out((1,), np.int32)
    if fault is None:
        run_ptx(ptx, 1, 1, X[:7], out)
        assert out.array[0] == 6
    else:
        with pytest.raises(SimulatorError, match=fault):
            run_ptx(ptx, 1, 1, X[:7], out)
