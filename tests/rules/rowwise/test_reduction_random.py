"""Random shapes, layouts, passes and targets for GEMV and Reduction, against the reference."""

import math
import random

import attrs
import pytest
from kernel_cases import assert_exact
from support import assert_matches_reference, seeded

from lightsched import ops, te
from lightsched.rules import GEMV, Fallback, Reduction
from lightsched.target.gpus import as_target

EXTENTS = (1, 2, 3, 4, 7, 8, 12, 16, 31, 32, 40, 64, 100, 129, 256, 520, 1024, 5000, 16384, 40001)
MOST_ELEMENTS = 150_000


def random_target(draw):
    target = as_target(draw.choice(["sm_75", "sm_80", "sm_90"]))
    limits = draw.choice([{}, {}, {}, {"threads_per_block": 32}, {"threads_per_block": 200, "shared_per_block": 4096}])
    return attrs.evolve(target, sms=draw.choice([1, 1, 3, 20, target.sms]), **limits)


def random_shape(draw, rank):
    """Extents, of which some may be symbolic, and the values of those."""
    while math.prod(extents := [draw.choice(EXTENTS) for _ in range(rank)]) > MOST_ELEMENTS:
        pass
    dims = {f"n{i}": extent for i, extent in enumerate(extents) if draw.random() < 0.2}
    return [te.var(f"n{i}") if f"n{i}" in dims else extent for i, extent in enumerate(extents)], dims


def random_view(draw, x):
    kind = draw.choice(["plain", "plain", "plain", "transpose", "flip", "pad", "slice"])
    if kind == "transpose":
        return ops.transpose(x, draw.sample(range(x.ndim), x.ndim))
    if kind == "pad":
        return ops.pad(x, [(draw.choice([0, 1, 8]), draw.choice([0, 8]))], value=draw.choice([0, 1]))
    if kind == "slice":
        return ops.slice(x, draw.randrange(x.ndim), step=2)
    return ops.flip(x, draw.randrange(x.ndim)) if kind == "flip" else x


def random_reduction(draw):
    shape, dims = random_shape(draw, draw.choice([1, 2, 2, 3, 4]))
    x = te.placeholder(shape, draw.choice(["float16", "bfloat16", "float32", "float64", "int8", "int32"]), "x")
    values = random_view(draw, x)
    axes = tuple(sorted(draw.sample(range(x.ndim), draw.randint(1, x.ndim))))
    outputs = []
    for is_last in [False] * draw.choice([0, 0, 1, 2]) + [True]:
        operator = draw.choice([ops.sum, ops.sum, ops.max, ops.min, ops.argmax, ops.any])
        result = operator(values, axes, keepdims=True)
        if not is_last or draw.random() < 0.4:
            values = ops.clip(values - result.astype(values.dtype), -3, 3)
            outputs += [random_view(draw, values)] * (is_last or draw.random() < 0.2)
        elif is_last:
            outputs.append(random_view(draw, result))
    return te.function([x, *dict.fromkeys(outputs)]), dims


def random_gemv(draw):
    (*batch, outputs, depth), dims = random_shape(draw, draw.choice([2, 2, 3]))
    dtype, along_rows = draw.choice(["float16", "float32", "int8"]), draw.random() < 0.5
    vector_type = "float16" if dtype == "int8" and draw.random() < 0.5 else dtype
    x = te.placeholder((*batch, 1, depth), vector_type, "x")
    w = te.placeholder((*batch, outputs, depth) if along_rows else (*batch, depth, outputs), dtype, "w")
    matrix = ops.flip(w, draw.choice([-1, -2])) if draw.random() < 0.2 else w
    out_dtype = "int32" if vector_type == "int8" else "float32"
    y = ops.matmul(x, ops.cast(matrix, vector_type), transpose_b=along_rows, out_dtype=out_dtype)
    return te.function([x, w, random_view(draw, y + 1)]), dims


def random_norm(draw):
    shape, dims = random_shape(draw, draw.choice([2, 2, 3]))
    x = te.placeholder(shape, draw.choice(["float16", "bfloat16", "float32"]), "x")
    axes = tuple(sorted(draw.sample(range(x.ndim), draw.randint(1, x.ndim - 1))))
    operator = draw.choice([ops.softmax, ops.softmax, ops.log_softmax, ops.rms_norm])
    return te.function([x, random_view(draw, operator(random_view(draw, x), axis=axes))]), dims


def check(seed, device):
    draw = random.Random(seed)
    if seed % 6 == 1:
        module, dims = random_norm(draw)
        assert_matches_reference(module, device, random_target(draw), dims)
        return
    module, dims = (random_gemv if seed % 3 == 0 else random_reduction)(draw)
    other_dims = {name: draw.choice([1, 5, 8, 33]) for name in dims if dims[name] > 32}
    sizes = [dims, dims | other_dims] if other_dims else [dims]
    assert_exact(module, device, random_target(draw), dims=sizes, rules=[GEMV(), Reduction(), Fallback()])


@pytest.mark.parametrize("seed", seeded(12, 24))
def test_random_functions(device, seed):
    check(seed, device)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24, 600))
def test_many_random_functions(device, seed):
    check(seed, device)
