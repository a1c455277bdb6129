"""Matrix products compiled by Triton, whose code generator is proven on hardware."""

import warnings

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "i8": np.int8, "i32": np.int32}
DTYPES |= {"fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}
IS_OLD_TRITON = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)
NO_SCRATCH = (np.uint64(0), np.uint64(0))


@triton.jit
def pointer_matmul(
    a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, A_K: tl.constexpr, B_K: tl.constexpr
):
    """A_K and B_K say whether K is the operand's contiguous axis."""
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), c.dtype.element_ty)
    for start in range(0, K, BK):
        ka, kb = start + tl.arange(0, BK)[None, :], start + tl.arange(0, BK)[:, None]
        x = tl.load(a + (m * K + ka if A_K else ka * M + m), (m < M) & (ka < K), 0)
        y = tl.load(b + (n * K + kb if B_K else kb * N + n), (n < N) & (kb < K), 0)
        total = tl.dot(x, y, total, out_dtype=c.dtype.element_ty)
    tl.store(c + m * N + n, total, (m < M) & (n < N))


@triton.jit
def descriptor_matmul(
    a, b, c, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, A_K: tl.constexpr, B_K: tl.constexpr
):
    m, n = tl.program_id(0) * BM, tl.program_id(1) * BN
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        x = a.load([m, k]) if A_K else a.load([k, m]).T
        y = b.load([n, k]).T if B_K else b.load([k, n])
        total = tl.dot(x, y, total)
    c.store([m, n], total.to(c.dtype))


def compile_triton(function, signature, constants, capability, warps=4, stages=3):
    """The PTX and the bytes of dynamic shared memory. Pointers and sizes are promised to be multiples of 16."""
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if "tensordesc" not in kind}
    source = ASTSource(function, {**signature, **dict.fromkeys(constants, "constexpr")}, constants, aligned)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"num_warps": warps, "num_stages": stages}
        kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    return kernel.asm["ptx"], kernel.metadata.shared


def operands(kind, m, n, k, a_k_major, b_k_major):
    """A and B as stored, and their product. Small integers make every sum exact."""
    rng = np.random.default_rng(0)
    limit = 128 if kind == "i8" else 8
    a, b = rng.integers(-limit, limit, (m, k)), rng.integers(-limit, limit, (k, n))
    stored = (a if a_k_major else a.T), (b.T if b_k_major else b)
    return *(np.ascontiguousarray(matrix).astype(DTYPES[kind]) for matrix in stored), a @ b
