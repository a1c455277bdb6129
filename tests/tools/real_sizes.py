"""Functions at the sizes that models have, to learn which forms of kernel the rules choose."""

import itertools

from bench.workloads.catalogue import WORKLOADS
from bench.workloads.convolutions import Conv
from bench.workloads.products import GatedGemm, Gemm, Int4Gemm
from lightsched import ops, te

TOKENS = te.var("tokens")


def applied(operator, *shapes, dtype="float16", **options):
    inputs = [te.placeholder(shape, dtype, f"x{number}") for number, shape in enumerate(shapes)]
    return te.function([*inputs, operator(*inputs, **options)])


def causal_product(p, v):
    def element(h, i, j):
        k = te.reduce_axis(i + 1)
        return te.sum(p[h, i, k] * v[h, k, j], k)

    return te.compute(v.shape, element)


def dense_gelu(x, w):
    return ops.gelu(ops.dense(x, w))


def padded_convolution(x, w):
    return ops.pad(ops.conv2d(x, w, padding=1, layout="NHWC", kernel_layout="OHWI"), [(1, 1), (1, 1), (0, 0)])


def common():
    """The benchmark, and one or two of each operator that it lacks."""
    yield from (workload.module() for workload in WORKLOADS)
    yield applied(dense_gelu, (TOKENS, 768), (3072, 768))
    yield Int4Gemm("prefill", 16, 4096, 4096).module()
    yield applied(padded_convolution, (32, 56, 56, 64), (64, 3, 3, 64))
    yield applied(ops.conv_transpose, (8, 256, 32, 32), (256, 128, 4, 4), stride=2, padding=1)
    yield applied(ops.conv2d, (32, 56, 56, 144), (144, 1, 3, 3), groups=144, layout="NHWC", kernel_layout="OIHW")
    yield applied(ops.conv2d, (32, 28, 28, 256), (256, 3, 3, 8), padding=1, groups=32, layout="NHWC")
    yield applied(causal_product, (32, 1024, 1024), (32, 1024, 64))
    yield applied(ops.matmul, (32, 1, TOKENS), (32, TOKENS, 128))
    yield applied(ops.max_pool, (32, 64, 112, 112), window=3, stride=2, padding=1)
    yield applied(ops.transpose, (32, 224, 224, 3), axes=(0, 3, 1, 2))
    yield applied(lambda x: ops.layer_norm(ops.transpose(x, (0, 2, 3, 1))), (32, 96, 56, 56))
    yield applied(ops.softmax, (TOKENS, 128256))
    yield applied(ops.attention, (32, TOKENS, 128), (8, TOKENS, 128), (8, TOKENS, 128), is_causal=True)
    yield applied(lambda x: ops.topk(x, 50)[1], (16, 128256))
    yield applied(lambda x: ops.topk(x, 2)[1], (4096, 8))
    yield applied(ops.cumsum, (4096, 128))
    yield GatedGemm("gated", 64, 14336, 4096).module()
    for shape, axis in (((4096, 64), 1), ((4096, TOKENS), 1), ((512, 128256), 1), ((1024, 4096), 0)):
        yield applied(ops.softmax, shape, axis=axis)
        yield applied(ops.sum, shape, axis=axis)


def swept():
    """Many more sizes, types and layouts."""
    sides = (1, 8, 64, 200, 1024, 4096, 14336)
    for (m, n), k, layout in itertools.product(itertools.combinations(sides, 2), (64, 1024, 16384), ("nt", "nn", "tn")):
        yield from (Gemm("gemm", *sizes, k, layout).module() for sizes in ((m, n), (n, m)))
    for m, (n, k) in itertools.product((1, 4, 16, 128, 2048), ((1024, 1024), (4096, 14336), (1000, 1002))):
        yield from (Gemm("gemm", m, n, k, dtype=dtype).module() for dtype in ("bfloat16", "int8", "float32"))
        yield Gemm("gemm", m, n, k, "nn", "float32").module()
        yield Int4Gemm("int4", m, n, k // 32 * 32).module()
    layers = ((3, 64, 224), (4, 320, 64), (64, 64, 56), (256, 256, 14), (512, 512, 7))
    for batch, (channels, filters, side), taps, last in itertools.product((1, 32), layers, (1, 3), (False, True)):
        yield Conv("conv", batch, channels, filters, (side,) * 2, (taps,) * 2, (taps // 2,) * 2, last).module()
    for rows, columns in itertools.product((1, 32, 4096, 2**18, TOKENS), (8, 64, 1000, 4096, 128256, TOKENS)):
        if not (isinstance(rows, int) and isinstance(columns, int)) or rows * columns < 2**31:
            for operator, axis in itertools.product((ops.sum, ops.argmax, ops.softmax), (0, 1)):
                yield applied(operator, (rows, columns), axis=axis)
            yield applied(ops.transpose, (rows, columns))
            yield applied(ops.matmul, (1, rows), (rows, columns))
            yield applied(ops.dense, (1, columns), (rows, columns))
