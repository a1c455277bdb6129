"""Products under a condition on indices keep their tensor cores, and never multiply a term that is skipped."""

import numpy as np
import pytest
from kernel_cases import (
    assert_exact,
    free_launches,
    gemm_of,
    labels_of,
    rules_of,
    small_integers,
)

import lightsched as ls
from lightsched import ops, te

CONDITIONS = {
    "row": lambda i, j, k: k <= i,
    "column": lambda i, j, k: k > j,
    "one for each": lambda i, j, k: (k <= i + 9) & (k >= j),
    "depth": lambda i, j, k: k % 3 != 1,
    "result": lambda i, j, k: j <= i,
    "result and row": lambda i, j, k: (j <= i) & (k < i),
    "never": lambda i, j, k: (k < i) & (k > i),
}


def conditioned(condition, dtype="float16", rows=37, depth=48, as_branch=False):
    a, b = te.placeholder((rows, depth), dtype, "a"), te.placeholder((depth, 40), dtype, "b")
    k, wide = te.reduce_axis(depth), "int32" if dtype == "int8" else dtype

    def element(i, j):
        term = a[i, k].astype(wide) * b[k, j].astype(wide)
        if as_branch:
            return te.sum(te.if_then_else(condition(i, j, k), term, 0), k, init=3)
        return te.sum(term, k, where=condition(i, j, k), init=3)

    return te.function({"a": a, "b": b, "y": ops.pad(te.compute((rows, 40), element) + 1, [(1, 0), (0, 8)])})


def with_infinities(module):
    inputs = small_integers(module)
    inputs["a"][5, 20], inputs["a"][30, 7] = np.inf, np.nan
    inputs["b"][22, 3], inputs["b"][1, 33] = -np.inf, np.inf
    return inputs


@pytest.mark.parametrize("as_branch", [False, True])
@pytest.mark.parametrize("name", CONDITIONS)
def test_skipped_infinities_leave_no_trace(device, name, as_branch):
    module = conditioned(CONDITIONS[name], as_branch=as_branch)
    schedule = assert_exact(module, device, inputs=with_infinities(module))
    assert name == "never" or gemm_of(schedule).atom.name == "float16"


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_with_a_split_sum(device, arch):
    module = conditioned(lambda i, j, k: k <= 50 * i, depth=2048)
    schedule = assert_exact(module, device, free_launches(arch, sms=16), inputs=with_infinities(module))
    assert labels_of(schedule)[-2:] == ["matmul", "finish"]


def test_nothing_is_summed_again_where_no_nan_can_come_of_it(device):
    assert not gemm_of(assert_exact(conditioned(CONDITIONS["row"], "int8"), device)).resums
    assert not gemm_of(assert_exact(conditioned(CONDITIONS["result"]), device)).resums


def test_symbolic_rows(device):
    module = conditioned(CONDITIONS["row"], "float32", rows=te.var("n"))
    assert set(rules_of(assert_exact(module, device, dims=[{"n": n} for n in (0, 1, 19)]))) == {"Matmul"}


def test_a_range_that_grows_with_the_row(device):
    p, v = te.placeholder((3, 33, 33), "float16", "p"), te.placeholder((3, 33, 16), "float16", "v")

    def element(h, i, j):
        k = te.reduce_axis(i + 1)
        return te.sum(p[h, i, k] * v[h, k, j], k)

    schedule = assert_exact(te.function([p, v, te.compute((3, 33, 16), element)]), device)
    assert labels_of(schedule) == ["matmul"] and gemm_of(schedule).resums


def test_a_convolution_that_tests_its_bounds_around_the_product(device):
    module = ls.parse("""
@T.prim_func
def conv(x: T.Buffer((7, 9, 16), "float16"), w: T.Buffer((24, 3, 3, 16), "float16"),
         y: T.Buffer((7, 9, 24), "float16")):
    for i, j, o, r, s, c in T.grid(7, 9, 24, 3, 3, 16):
        with T.block("conv"):
            vi, vj, vo, vr, vs, vc = T.axis.remap("SSSRRR", [i, j, o, r, s, c])
            with T.init():
                y[vi, vj, vo] = T.float16(0)
            if 1 <= vi + vr < 8 and 1 <= vj + vs < 10:
                y[vi, vj, vo] += x[vi + vr - 1, vj + vs - 1, vc] * w[vo, vr, vs, vc]
""")
    weights = small_integers(module)["w"]
    weights[2, 0, 0, 5] = np.inf
    schedule = assert_exact(module, device, inputs={"w": weights})
    assert gemm_of(schedule).transfers.a.copy_bytes == 16


def test_a_condition_that_fits_neither_operand_is_declined(device):
    (launch,) = assert_exact(conditioned(lambda i, j, k: k < i + j), device).report()
    assert launch["declined"][0]["reason"].endswith("depends on both the row and the column")
