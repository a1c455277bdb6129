"""Matrix instructions against the PTX ISA's own index formulas, for the forms that Triton does not produce."""

import numpy as np
import pytest
from simulator.sim_helper import Out, run_cuda

GROUP, PART = np.arange(32)[:, None] // 4, np.arange(32)[:, None] % 4

# For element i of a lane: its (row, column) in A, and its k in B, whose column is always the lane's group.
PLACES = {
    "m16n8k8": (lambda i: (GROUP + 8 * (i // 2), 2 * PART + i % 2), lambda i: 2 * PART + i),
    "m16n8k16": (
        lambda i: (GROUP + 8 * (i // 2 % 2), 2 * PART + i % 2 + 8 * (i // 4)),
        lambda i: 2 * PART + i % 2 + 8 * (i // 2),
    ),
    "m8n8k16": (lambda i: (GROUP, 4 * PART + i), lambda i: 4 * PART + i),
    "m16n8k32": (
        lambda i: (GROUP + 8 * (i // 4 % 2), 4 * PART + i % 4 + 16 * (i // 8)),
        lambda i: 4 * PART + i % 4 + 16 * (i // 4),
    ),
}
DTYPES = {"f16": np.float16, "f32": np.float32, "s8": np.int8, "u8": np.uint8, "s32": np.int32}


def run_mma(shape, types, arch, a_order=None):
    """Returns the accumulator fragments that the kernel gave, and those expected."""
    m, k = (16 if shape.startswith("m16") else 8), int(shape.partition("k")[2])
    c_type, a_type, b_type = (DTYPES[name] for name in types.split("."))
    rng = np.random.default_rng(0)
    limit = 128 if c_type is np.int32 else 5
    a, b, c = (
        rng.integers(-limit, limit, size).astype(dtype)
        for size, dtype in [((m, k), a_type), ((k, 8), b_type), ((m, 8), c_type)]
    )
    a_place, b_k = PLACES[shape]
    i = np.arange(m // 4)
    c_place = GROUP + 8 * (i // 2), 2 * PART + i % 2
    fragments = a[a_place(np.arange(m * k // 32))], b[b_k(np.arange(k // 4)), GROUP], c[c_place]
    words = [np.ascontiguousarray(fragment).view(np.uint32) for fragment in fragments]
    na, nb, nc = (word.shape[1] for word in words)
    numbers = [range(nc), [nc + j for j in a_order or range(na)], range(nc + na, nc + na + nb), range(nc)]
    text = ", ".join("{" + ", ".join(f"%{number}" for number in group) + "}" for group in numbers)
    outputs = ", ".join(f'"+r"(d[{j}])' for j in range(nc))
    inputs = ", ".join(
        f'"r"({name}[t * {count} + {j}])' for name, count in (("a", na), ("b", nb)) for j in range(count)
    )
    source = f"""KERNEL k(const unsigned* a, const unsigned* b, const unsigned* c, unsigned* out) {{
        unsigned t = threadIdx.x, d[{nc}];
        for (int j = 0; j < {nc}; ++j) d[j] = c[t * {nc} + j];
        asm("mma.sync.aligned.{shape}.row.col.{types}.{types.split(".")[0]} {text};" : {outputs} : {inputs});
        for (int j = 0; j < {nc}; ++j) out[t * {nc} + j] = d[j];
    }}"""
    out = Out(fragments[2].shape, c_type)
    run_cuda(source, 1, 32, *words, out, arch=arch)
    return out.array, (a.astype(np.int64) @ b.astype(np.int64) + c)[c_place]


@pytest.mark.parametrize(
    ("shape", "types", "arch"),
    [
        ("m16n8k8", "f32.f16.f16", "sm_75"),
        ("m8n8k16", "s32.s8.s8", "sm_75"),
        ("m8n8k16", "s32.u8.s8", "sm_75"),
        ("m16n8k16", "f32.f16.f16", "sm_80"),
        ("m16n8k16", "f16.f16.f16", "sm_80"),
        ("m16n8k32", "s32.s8.u8", "sm_80"),
        ("m16n8k32", "s32.u8.u8", "sm_120"),
    ],
)
def test_mma_follows_the_specified_layout(shape, types, arch):
    np.testing.assert_array_equal(*run_mma(shape, types, arch))


def test_swapped_fragment_registers_give_a_wrong_product():
    got, expected = run_mma("m16n8k16", "f32.f16.f16", "sm_80", a_order=[0, 2, 1, 3])
    assert (got != expected).mean() > 0.9


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("trans", ["", ".trans"])
def test_ldmatrix_and_stmatrix(count, trans):
    registers = "{" + ", ".join(f"%{j}" for j in range(count)) + "}"
    # Lanes that name no row give a wild address, which must be ignored.
    source = f"""KERNEL k(const uint4* x, unsigned* fragments, uint4* back) {{
        __shared__ uint4 from[32], to[32];
        unsigned t = threadIdx.x, r[4], wild = t < {8 * count} ? 0 : 1 << 20;
        from[t] = x[t];
        __syncwarp();
        asm volatile("ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 {registers}, [%4];"
            : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
            : "r"(wild + (unsigned)__cvta_generic_to_shared(from + t)) : "memory");
        for (int j = 0; j < {count}; ++j) fragments[32 * j + t] = r[j];
        asm volatile("stmatrix.sync.aligned.m8n8.x{count}{trans}.b16 [%4], {registers};"
            :: "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "l"(to + t + wild) : "memory");
        __syncwarp();
        if (!wild) back[t] = to[t];
    }}"""
    x = np.arange(256, dtype=np.uint16).reshape(4, 8, 8)
    fragments, back = Out((count, 8, 8), np.uint16), Out((count, 8, 8), np.uint16)
    run_cuda(source, 1, 32, x, fragments, back, arch="sm_90")
    np.testing.assert_array_equal(fragments.array, x[:count].swapaxes(1, 2) if trans else x[:count])
    np.testing.assert_array_equal(back.array, x[:count])
