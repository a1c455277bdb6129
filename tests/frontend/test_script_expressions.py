"""Intrinsics, operators and types, against values worked out by hand or by Python's math."""

import math

import numpy as np
import pytest
from frontend.scripts import read, run

from lightsched.ir.traverse import postorder

INF, NAN = math.inf, math.nan


def evaluate(expression, dtype, values, result=None):
    count = len(values)
    body = f"for i in range({count}):\n  v = x[i]\n  y[i] = {expression}"
    return run(read(f"x={dtype}[{count}] y={result or dtype}[{count}]", body), x=values)["y"]


@pytest.mark.parametrize(
    "name",
    [
        "exp",
        "exp2",
        "expm1",
        "log",
        "log2",
        "log10",
        "log1p",
        "sqrt",
        "erf",
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "atanh",
    ],
)
def test_maths(name):
    expected = [getattr(math, name)(v) for v in (0.25, 0.75)]
    np.testing.assert_allclose(evaluate(f"T.{name}(v)", "float64", [0.25, 0.75]), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("expression", "dtype", "values", "result", "expected"),
    [
        ("T.round(v)", "float32", [0.5, 1.5, 2.5, -0.5], None, [0, 2, 2, 0]),
        ("T.floor(v) * 100 + T.ceil(v) * 10 + T.trunc(v)", "float32", [1.5, -1.5], None, [121, -211]),
        ("T.rsqrt(v) + T.exp10(v) + T.sigmoid(v - v)", "float32", [4], None, [10001]),
        ("T.hypot(v, 4) + T.copysign(1, -v) + T.fmod(-7, v) + T.pow(v, 3)", "float32", [3], None, [30]),
        ("T.ldexp(v, 200)", "float32", [2.0**-140, 0], None, [2.0**60, 0]),
        ("T.nextafter(v, T.float16(9))", "float16", [1, 0, -1, 9], None, [1 + 2**-10, 2**-24, -1 + 2**-11, 9]),
        ("T.isnan(v) + 2 * T.isinf(v) + 4 * T.isfinite(v)", "float32", [NAN, -INF, 1], "int32", [1, 2, 4]),
        ("T.min(v, T.infinity('float32')) > T.float32('-inf')", "float32", [0, -INF], "bool", [True, False]),
        ("T.max(v, 0)", "float32", [NAN, -1], None, [NAN, 0]),
        ("v % 3", "float32", [-1, 7], None, [2, 1]),
        ("v // 2 * 10 + v % 2", "int32", [-3, 3], None, [-19, 11]),
        ("T.Div(v, 2) * 10 + T.truncmod(v, 2)", "int32", [-3, 3], None, [-11, 11]),
        ("T.truncdiv(i - 3, 2) + T.ceildiv(v, 4)", "int32", [5, 8], None, [1, 1]),
        ("7 // v + 7 % v + T.truncdiv(7, v)", "int32", [0], None, [0]),
        ("T.popcount(v) * 100 + T.clz(v)", "int32", [0, 1, -1], None, [32, 131, 3200]),
        ("T.clz(v)", "uint64", [1, 2**63], "int32", [63, 0]),
        ("(v >> 4) & 15 | ~v << 4", "uint8", [0xA5], None, [0xAA]),
        ("T.shift_right(v, i * 40)", "int32", [-8, -8], None, [-8, -1]),
        ("T.shift_left(v, i * 32)", "uint32", [3, 3], None, [3, 0]),
        ("(i ^ 1) + (i << 3) + (~i & 3)", "int32", [0, 0], None, [4, 10]),
        ("T.reinterpret('uint16', v)", "float16", [1, -2], "uint16", [0x3C00, 0xC000]),
        ("T.reinterpret(v, dtype='float32')", "int32", [0x3F800000], "float32", [1]),
        ("T.q_multiply_shift(v, 1 << 30, 31, -1)", "int32", [10, -10, 9], None, [3, -2, 2]),
        ("T.Cast('int32', v)", "float32", [-2.9, 1e20, -1e20, NAN], "int32", [-2, 2**31 - 1, -(2**31), 0]),
        ("T.Cast('uint8', v)", "float32", [-5, 257], "uint8", [251, 1]),
        ("v.astype('int8')", "int32", [200], "int32", [-56]),
        ("T.min_value('int8') + T.max_value('int16') + v", "int64", [0], None, [32639]),
        ("T.uint64(18446744073709551615) - v", "uint64", [1], None, [2**64 - 2]),
        # A bare integer is an int32, so narrower data is widened and does not wrap.
        ("v + 100", "int8", [100], "int32", [200]),
        ("v + T.int8(100)", "int8", [100], "int32", [-56]),
        ("v + i", "uint32", [0, 2**32 - 1], "int64", [0, 0]),
        ("(T.int64(i) * 2**62 * 3 + 1) % 5 + v", "int64", [0, 0], None, [1, (1 - 2**62) % 5]),
        ("v * 0.1", "float64", [1], None, [0.1]),
        # 16-bit floats are rounded only by a cast or a store.
        ("v + T.float16(1) - v", "float16", [2048], None, [1]),
        ("T.Cast('float16', v + T.float16(1)) - v", "float16", [2048], None, [0]),
        ("T.Cast('bfloat16', v)", "float32", [257, 259], None, [256, 260]),
        ("1 if 0 < v <= 2 and not v == 1 else 0", "int32", [0, 1, 2, 3], None, [0, 0, 1, 0]),
        ("T.if_then_else(T.likely(v > 0), v, 0, dtype='int32')", "int32", [-1, 4], None, [0, 4]),
        ("T.Let(t * t, where={t: v + 1})", "int32", [2], None, [9]),
        ("v * x.shape[0] * math.pi / math.sqrt(math.pi**2)", "float64", [3, 4], None, [6, 8]),
        ("x[v]", "int32", [2, -1, 3], None, [3, 0, 0]),
    ],
)
def test_expression(expression, dtype, values, result, expected):
    got = evaluate(expression, dtype, values, result)
    np.testing.assert_array_equal(got, np.array(expected, result or dtype), strict=True)


def test_casts_and_masks_leave_indices_affine():
    function = read(
        "x=int32[8] y=int32[8]", "for i in range(8): y[i] = x[(T.Cast('int64', i) >> T.int64(1)) + (i & 3)]"
    )
    (index,) = function.stages[0].values[0].args
    assert {part.dtype for part in postorder([index])} == {"index"}
    assert repr(index) == "i // 2 + i % 4"
