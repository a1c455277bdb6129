"""Products and running products whose parts leave their type's range, against Python's decimals."""

import decimal
import itertools
import operator

import ml_dtypes
import numpy as np
import pytest
from support import slow

import lightsched as ls
from lightsched import ops, te

UNBOUNDED = decimal.Context(prec=30, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX, traps=[])


def running_products(row):
    with decimal.localcontext(UNBOUNDED):
        return [float(total) for total in itertools.accumulate(map(decimal.Decimal, row.tolist()), operator.mul)]


def rows_of(dtype, length, seed):
    """Their running products leave the range and return, or meet a zero, an infinity or a NaN."""
    numbers, info = np.random.default_rng(seed), ml_dtypes.finfo(dtype)
    steepest = min(max(9, 16 * info.maxexp // length), info.maxexp - 2)
    growth = 2.0 ** numbers.integers(0, steepest, (9, length)) * numbers.choice([-1, 1], (9, length))
    half = length // 2
    growth[0, 0] = growth[1, half] = 0
    growth[2, :half] = 1 / growth[2, half : 2 * half]
    growth[3, half : 2 * half] = 1 / growth[3, :half]
    growth[4, ::2], growth[4, 1::2] = float(info.smallest_subnormal), 2.0 ** (info.maxexp - 1)
    growth[5] = 1 / growth[5]
    growth[5, -1], growth[6, 3], growth[6, half], growth[7, half] = np.inf, 0, np.inf, np.nan
    growth[8, ::2] = 1 / growth[8, 1::2]
    growth[:, :: length // 4] *= 1.5
    return growth.astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "length", "axis"),
    [
        ("float32", 4400, 1),
        ("float64", 700, 0),
        ("float32", 12, 0),
        *(slow(dtype, *rest) for dtype in ("float32", "float64", "bfloat16") for rest in ((8, 1), (90, 0), (40000, 1))),
    ],
)
def test_no_part_of_a_product_overflows_or_underflows(dtype, length, axis, device):
    rows = rows_of(dtype, length, seed=length)
    given = rows if axis else rows.T
    x = te.placeholder(given.shape, dtype, "x")
    module = te.function([x, ops.cumprod(x, axis), ops.prod(x, axis)])
    running, whole = ls.build(module, "sm_80", device)(given)
    info = ml_dtypes.finfo(dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        want = np.array([running_products(row) for row in rows.astype(np.float64)]).astype(dtype).astype(np.float64)
        limits = {"rtol": 8 * float(info.eps), "atol": float(info.smallest_subnormal)}
        np.testing.assert_allclose((running if axis else running.T).astype(np.float64), want, **limits)
        np.testing.assert_allclose(whole.astype(np.float64), want[:, -1], **limits)


@pytest.mark.parametrize(("dtype", "length"), [("float16", 300), slow("float16", 6), slow("float32", 70000)])
def test_a_product_takes_a_condition_and_an_initial_value_and_shares_its_pass(dtype, length, device):
    x, k = te.placeholder((te.var("n"), length), dtype, "x"), te.reduce_axis(length)
    product = te.compute(x.shape[:1], lambda i: te.prod(x[i, k], k, where=x[i, k] != 3, init=x[i, 0]), "product")
    module = te.function([x, product, ops.max(x, 1), ops.prod(-x, 1)])
    rows = np.tile(np.array([[2.0**-14, 2.0**14], [2.0**14, 2.0**-14]], dtype), length // 2)
    rows[:, -2:] = 3, -0.5
    got = ls.build(module, "sm_80", device)(rows)
    np.testing.assert_array_equal(got, [rows[:, 0] * -0.5, [2.0**14] * 2, [-1.5] * 2])
