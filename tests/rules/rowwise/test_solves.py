import numpy as np
import pytest
from generators.random_solves import check_solve, system
from kernel_cases import choices_of, labels_of
from support import seeded

import lightsched as ls
from lightsched import ops, te
from lightsched.rules.rowwise.solves import Substituted


@pytest.mark.parametrize("seed", seeded(4, 60))
def test_random_systems(seed, device):
    assert labels_of(check_solve(seed, device), {"n": 9, "m": 9})[:1] == ["solve"]


def solving(a_shape, b_shape, dtype="float32", **options):
    a, b = te.placeholder(a_shape, dtype, "a"), te.placeholder(b_shape, "float32", "b")
    return te.function([a, b, ops.solve_triangular(a, b, **{"upper": False} | options)])


def test_one_kernel_takes_any_number_of_rows(device):
    n = te.var("n")
    schedule = ls.apply_default_schedule(solving((n, n), (2, n, 3)), "sm_80")
    for rows in 0, 32, 67:
        a, b, x = system(np.random.default_rng(rows), (), rows, 3, upper=False, left=True, unitriangular=False)
        inputs = {"a": a.astype("float32"), "b": b.astype("float32")}
        np.testing.assert_array_equal(ls.compile_and_run(schedule, inputs, device=device)["solve"], x)


def test_a_chunk_of_a_delta_net_needs_no_workspace_and_no_division():
    schedule = ls.apply_default_schedule(solving((1024, 64, 64), (1024, 64, 128), unitriangular=True), "sm_90a")
    assert choices_of(schedule, Substituted) == [Substituted(64, has_panels=False)]
    assert schedule.workspace_bytes() == 0 and "IS_UNIT = true" in schedule.source()


@pytest.mark.parametrize(
    ("a", "b", "dtype", "message"),
    [
        ((4, 5), (5, 2), "float32", "sides of the matrix"),
        ((4, 4), (5, 2), "float32", "sizes of the system"),
        ((4, 4), (4,), "float32", "at least 2 dimensions"),
        ((4, 4), (4, 2), "int32", "floats of one type"),
    ],
)
def test_bad_systems_are_refused(a, b, dtype, message):
    with pytest.raises(ls.Error, match=message):
        solving(a, b, dtype)
