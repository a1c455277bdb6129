"""Each operation on each type, on the values where C, PTX and NumPy are apt to disagree."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from kernel_cases import assert_exact
from support import assert_matches_reference

import lightsched as ls
from lightsched import ops, te
from lightsched.ir import dtypes
from lightsched.ir.expr import MATH


def awkward(dtype):
    if dtype in dtypes.FLOATS:
        values = [
            0.0,
            -0.0,
            0.5,
            1.5,
            2.5,
            -2.5,
            -1,
            3.75,
            1e-7,
            200.7,
            -300.2,
            65504,
            3e9,
            -3e9,
            1e20,
            np.inf,
            -np.inf,
            np.nan,
        ]
        with np.errstate(over="ignore"):
            return np.array(values).astype(dtypes.to_numpy(dtype))
    low, high = dtypes.integer_range(dtype)
    values = [0, 1, 2, 3, 7, 8, 31, 33, 64, 100, -1, -2, -7, -100, low, low + 1, high - 1, high]
    return np.array([value for value in values if low <= value <= high], dtypes.to_numpy(dtype))


def on_all_pairs(dtype, functions):
    first, second = zip(*itertools.product(awkward(dtype), repeat=2), strict=True)
    a, b = (te.placeholder((len(first),), dtype, name) for name in "ab")
    outputs = [te.compute(a.shape, lambda i, f=f: f(a[i], b[i]), f"result{n}") for n, f in enumerate(functions)]
    kind = dtypes.to_numpy(dtype)
    return te.function([a, b, *outputs]), {"a": np.array(first, kind), "b": np.array(second, kind)}


COMMON = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: -a,
    lambda a, b: te.abs(a),
    te.maximum,
    te.minimum,
    lambda a, b: a < b,
    lambda a, b: a >= b,
    lambda a, b: a != b,
    lambda a, b: te.select(a == b, a, b + b),
]
INTEGER = [
    te.floordiv,
    te.floormod,
    te.truncdiv,
    te.truncmod,
    lambda a, b: a // 4 + a % 3,
    lambda a, b: (a & b) ^ (~a | b),
    lambda a, b: a << b,
    lambda a, b: a >> b,
    lambda a, b: (a >> 2) & 15,
    lambda a, b: te.popcount(a),
    lambda a, b: te.clz(a),
    lambda a, b: (a * b).astype("int64"),
    lambda a, b: a + 1 > a,
]
FLOAT = [
    lambda a, b: a / b,
    lambda a, b: te.round(a),
    lambda a, b: te.floor(a),
    lambda a, b: te.ceil(a),
    lambda a, b: te.trunc(a),
    lambda a, b: te.isnan(a),
    lambda a, b: te.isinf(a),
    te.copysign,
    te.fmod,
]


@pytest.mark.parametrize("dtype", dtypes.INTEGERS)
def test_integer_operations(dtype, device):
    module, inputs = on_all_pairs(dtype, COMMON + INTEGER)
    assert_exact(module, device, inputs=inputs)


@pytest.mark.parametrize(("dtype", "target"), [*((d, "sm_80") for d in dtypes.FLOATS), ("bfloat16", "sm_75")])
def test_exact_float_operations(dtype, target, device):
    module, inputs = on_all_pairs(dtype, COMMON + FLOAT)
    assert_exact(module, device, target, inputs=inputs)


@pytest.mark.parametrize("largest", [2**31 - 1, 2**31, 2**32 - 1])
@pytest.mark.parametrize("divisor", [7, 19])
def test_a_large_index_keeps_its_top_bits_in_a_division(largest, divisor, device):
    def both(i):
        index = te.maximum(largest - i * 33_554_393, 2**30)  # no multiple of the divisor can be taken out
        return (index // divisor).astype("int64") * 100 + (index % divisor).astype("int64")

    schedule = ls.apply_default_schedule(te.function([te.compute((64,), both, "y")]), "sm_80")
    index = np.maximum(largest - 33_554_393 * np.arange(64), 2**30)
    assert ("in_31_bits" in schedule.source(headers="include")) == (largest < 2**31)
    got = ls.compile_and_run(schedule, {}, device=device)["y"]
    np.testing.assert_array_equal(got, index // divisor * 100 + index % divisor)


def test_a_small_index_is_divided_by_a_power_of_two_past_32_bits(device):
    def small(i):
        return 100 // (i % 7 - 3)

    quotient, remainder = (
        te.compute((7,), lambda i, f=f: f(small(i).astype("int64"), 2**40)) for f in (te.floordiv, te.floormod)
    )
    got = ls.compile_and_run(te.function({"quotient": quotient, "remainder": remainder}), {}, device=device)
    assert got["quotient"].tolist() == [-1, -1, -1, 0, 0, 0, 0]
    assert got["remainder"].tolist() == [2**40 - 34, 2**40 - 50, 2**40 - 100, 0, 100, 50, 33]


def test_bool_operations(device):
    functions = [lambda a, b: a & b, lambda a, b: a | ~b, lambda a, b: a ^ b, lambda a, b: a == b, te.maximum]
    module, inputs = on_all_pairs("bool", functions)
    assert_exact(module, device, inputs=inputs)


@pytest.mark.parametrize("dtype", dtypes.STORABLE)
def test_casts(dtype, device):
    values = awkward(dtype)
    x = te.placeholder(values.shape, dtype, "x")
    casts = [ops.cast(x, other, f"as_{other}") for other in dtypes.STORABLE if other != dtype]
    assert_exact(te.function([x, *casts]), device, inputs={"x": values})


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_maths_functions(dtype, device):
    x, y = (te.placeholder((40,), dtype, name) for name in "xy")
    names = sorted(set(MATH) - {"rint", "nextafter"})
    outputs = [getattr(te, name)(*(x + 1.5 if name == "acosh" else x, y)[: MATH[name]], name=name) for name in names]
    positive = np.linspace(0.05, 0.95, 40).astype(dtype)
    assert_matches_reference(te.function([x, y, *outputs]), device, inputs={"x": positive})


def test_reinterpret_keeps_the_bits(device):
    x, words = te.placeholder((9,), "float16", "x"), te.placeholder((9,), "uint32", "words")
    outputs = [te.reinterpret(x * 3, "uint16"), te.reinterpret(x, "bfloat16"), te.reinterpret(words >> 2, "float32")]
    assert_exact(te.function([x, words, *outputs]), device)


def test_a_value_is_rounded_where_a_stage_reads_it_and_nowhere_else(device):
    x = te.placeholder((1,), "float16", "x")
    within = te.compute((1,), lambda i: x[i] + 1 - x[i], "within")
    between = te.compute((1,), lambda i, total=x + 1: total[i] - x[i], "between")
    got = ls.compile_and_run(te.function([x, within, between]), {"x": np.array([2048], np.float16)}, "sm_80", device)
    assert (got["within"][0], got["between"][0]) == (1, 0)


def test_scalar_parameters(device):
    x = te.placeholder((4,), "float32", "x")
    half, count, flag = te.scalar("half", "bfloat16"), te.scalar("count", "int64"), te.scalar("flag", "bool")
    out = te.compute((4,), lambda i: te.select(flag, x[i] * half, x[i]) + (count >> 32).astype("float32"))
    inputs = {"half": ml_dtypes.bfloat16(1.5), "count": 2**34, "flag": True}
    assert_exact(te.function([x, half, count, flag, out]), device, inputs=inputs)


@pytest.mark.parametrize("dtype", ["float8_e5m2", "bfloat16"])
def test_reinterpreting_keeps_the_bits_of_a_nan(dtype, device):
    unsigned = f"uint{8 * dtypes.size_of(dtype)}"
    bits = ~np.arange(32, dtype=unsigned)
    x, y = te.placeholder((32,), dtype, "x"), te.placeholder((32,), unsigned, "y")
    from_float = te.compute((32,), lambda i: te.reinterpret(x[i], unsigned), "from_float")
    to_float = te.compute((32,), lambda i: te.reinterpret(y[31 - i], dtype), "to_float")
    exe = ls.build(te.function([x, y, from_float, to_float]), "sm_80", device)
    got = exe.run({"x": bits.view(dtypes.to_numpy(dtype)), "y": bits})
    assert got["from_float"].tolist() == got["to_float"].view(unsigned)[::-1].tolist() == bits.tolist()
