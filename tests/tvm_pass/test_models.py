"""The example's models and random ones, against TVM's build for the CPU."""

import numpy as np
import pytest
import tvm
from numpy.testing import assert_allclose, assert_array_equal
from tvm import relax, tirx
from tvm.relax import op
from tvm_pass.deployed import call_prim_func, call_relax, generate
from tvm_pass.modules import compiled, cuda, module, on_cpu, small_integers, statuses

from examples import inside_tvm
from lightsched.tvm import ApplyDefaultSchedule


def types_of(params):
    return [(tuple(map(int, each.ty.shape)), str(each.ty.dtype)) for each in params]


def test_conv_bias_relu_pad(deploy):
    mod, rng = inside_tvm.conv_bias_relu_pad(), np.random.default_rng(0)
    arrays = small_integers(rng, "float16", *(shape for shape, _ in types_of(mod["main"].params)))
    with cuda():
        ours = (schedule := ApplyDefaultSchedule())(mod)
    got, events = deploy(tvm.compile(ours, cuda()), schedule)(call_prim_func, "main", arrays)
    assert_array_equal(got[-1], on_cpu(mod, call_prim_func, "main", arrays)[-1])
    assert len(events) == 1


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_resnet(deploy, dtype):
    mod, rng = inside_tvm.resnet(dtype), np.random.default_rng(0)
    if dtype == "int8":
        arrays = [rng.integers(-2, 3, shape).astype(kind) for shape, kind in types_of(mod["main"].params)]
        arrays[0] *= 20
    else:
        shapes = [shape for shape, _ in types_of(mod["main"].params)]
        arrays = [(rng.normal(size=s) / np.prod(s[1:] if i else 1) ** 0.5).astype(dtype) for i, s in enumerate(shapes)]
    executable, schedule = compiled(mod)
    assert {*statuses(schedule).values()} == {"scheduled"}
    (got,), _ = deploy(executable, schedule)(call_relax, [("main", *arrays)])
    (expected,) = on_cpu(mod, call_relax, [("main", *arrays)])
    assert len(np.unique(expected)) > 5
    # The CPU's build sums in float16, and ours in float32.
    assert_allclose(got, expected, rtol=0, atol=0 if dtype == "int8" else 0.01 * np.abs(expected).max())


@pytest.mark.slow
def test_llama_with_4_bit_weights_and_a_paged_cache(deploy):
    mod, rng = inside_tvm.llama(cuda()), np.random.default_rng(0)
    weights = [
        rng.integers(0, 2**32, shape, "uint32") if dtype == "uint32" else rng.uniform(0.01, 0.03, shape).astype(dtype)
        for shape, dtype in types_of(mod["prefill"].params[2:])
    ]
    weights = [each * 50 if each.ndim == 1 else each for each in weights]  # the norms'
    weights[0] = rng.normal(size=weights[0].shape).astype("float32")
    executable, schedule = compiled(mod)
    assert "refused" not in statuses(schedule).values(), schedule.explain()
    assert statuses(schedule)["tir_kv_cache_transpose_append"] == statuses(schedule)["fused_rope"] == "scheduled"
    run, reference = (
        deploy(executable, schedule),
        tvm.compile(inside_tvm.llama(tvm.target.Target("llvm")), "llvm").jit(),
    )
    for counts in (2,), (15, 1, 1), (19, 1):  # the second decodes its way into a new page
        steps = [rng.integers(0, 96, (1, count), "int32") for count in counts]
        results, _ = run(generate, steps, weights)
        for got, expected in zip(results, generate(tvm, reference, tvm.cpu(), steps, weights), strict=True):
            assert_allclose(got, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


def random_model(rng, steps):
    """A chain over a matrix with a symbolic number of rows. Its values stay small integers, so results are exact."""
    dtype, rows = str(rng.choice(["float16", "float32", "int32"])), tirx.Var("rows", "int64")
    columns = int(rng.choice([6, 16, 40]))

    def constant(*shape):
        return relax.const(small_integers(rng, dtype, shape)[0])

    choices = [
        lambda x, n: op.matmul(x, constant(n, int(rng.choice([3, 24, 64])))),
        lambda x, n: op.nn.relu(x + constant(n)),
        lambda x, n: x - op.max(x, 1, keepdims=True),
        lambda x, n: x + op.sum(x.astype("float32"), 0).astype("int32").astype(dtype),
        lambda x, n: op.matmul(x, op.clip(op.matmul(op.permute_dims(x), x), -2, 2)),
        lambda x, n: op.concat([x, -x], 1),
        lambda x, n: op.reshape(op.reshape(x, (rows * n,)) * relax.const(2, dtype), (rows, n)),
        lambda x, n: op.take(x, relax.const(rng.permutation(n)), 1),
    ]

    def body(builder, x):
        for _ in range(steps):
            x = builder.emit(op.clip(choices[rng.integers(len(choices))](x, int(x.ty.shape[1])), -2, 2))
        return x

    inputs = small_integers(
        rng, dtype, *((count, columns) for count in (0, 1, rng.integers(2, 17), rng.integers(17, 300)))
    )
    return module(dtype, main=(body, (rows, columns))), [("main", x) for x in inputs]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_random_models(deploy, seed):
    rng = np.random.default_rng(seed)
    mod, calls = random_model(rng, 4 if seed else 2)
    executable, schedule = compiled(mod, ("sm_80", "sm_90", "sm_75", "sm_100")[seed % 4])
    assert "refused" not in statuses(schedule).values(), schedule.explain()
    results, _ = deploy(executable, schedule)(call_relax, calls)
    for got, expected in zip(results, on_cpu(mod, call_relax, calls), strict=True):
        assert_array_equal(got, expected)
