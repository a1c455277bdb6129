"""One small function for each family of kernel, with ragged sizes."""

from __future__ import annotations

from lightsched import ops, te
from lightsched.ir.function import Module


def elementwise() -> Module:
    x = te.placeholder((70, 120), "float32", name="x")
    return te.function([x, ops.silu(x)])


def memory_bound() -> dict[str, Module]:
    x, long = te.placeholder((70, 520), "float16", name="x"), te.placeholder((300_000,), "float32", name="x")
    vector = te.placeholder((1, 520), "float16", name="vector")
    return {
        "transpose": te.function([x, ops.transpose(x)]),
        "softmax": te.function([x, ops.softmax(x)]),
        "a long maximum": te.function([long, ops.max(long)]),
        "matrix times vector": te.function([vector, x, ops.dense(vector, x)]),
    }


def contractions() -> dict[str, Module]:
    image = te.placeholder((2, 14, 14, 64), "float16", name="image")
    filters = te.placeholder((72, 3, 3, 64), "float16", name="filters")
    convolved = ops.relu(ops.conv2d(image, filters, padding=1, layout="NHWC", kernel_layout="OHWI"))
    return {
        "float16 matmul, K-major operands": _matmul("float16", k_major=True),
        "float16 matmul, MN-major operands": _matmul("float16", k_major=False),
        "bfloat16 matmul": _matmul("bfloat16", k_major=True),
        "int8 matmul": _matmul("int8", k_major=True),
        "float32 matmul": _matmul("float32", k_major=True),
        "convolution, ReLU and output pad": te.function([image, filters, ops.pad(convolved, [(1, 1), (1, 1), (0, 0)])]),
    }


def _matmul(dtype: str, k_major: bool) -> Module:
    m, n, k = 328, 264, 400
    a = te.placeholder((m, k) if k_major else (k, m), dtype, name="a")
    b = te.placeholder((n, k) if k_major else (k, n), dtype, name="b")
    return te.function([a, b, ops.matmul(a, b, transpose_a=not k_major, transpose_b=k_major)])
