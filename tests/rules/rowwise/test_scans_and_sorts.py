"""Scans, sorts and top-k, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from kernel_cases import labels_of

import lightsched as ls
from lightsched import ops, te


def run(build, x, device, shape=None, **options):
    """The outputs of `build(x)` at each array of `x`, from one schedule, and that schedule."""
    arrays = x if isinstance(x, list) else [x]
    source = te.placeholder(shape or arrays[0].shape, arrays[0].dtype.name, "x")
    built = build(source)
    module = te.function([source, *(built if isinstance(built, tuple) else [built])])
    schedule = ls.apply_default_schedule(module, "sm_80", **options)
    results = []
    for array in arrays:
        got, want = ls.compile_and_run(schedule, {"x": array}, device=device), ls.reference(module, {"x": array})
        np.testing.assert_equal(*({name: v.astype("float64") for name, v in each.items()} for each in (got, want)))
        results.append(list(got.values()))
    return results if isinstance(x, list) else results[0], schedule


def integers(shape, dtype="float32", most=3):
    return np.random.default_rng(0).integers(-most, most + 1, shape).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "axis", "labels"),
    [((9001,), 0, ["totals", "scan"]), ((37, 100), 1, ["scan"]), ((2, 150, 35), 1, ["totals", "scan"])],
)
def test_a_cumulative_sum_takes_linear_time_and_runs_its_consumers(device, shape, axis, labels):
    x = integers(shape)
    (got,), schedule = run(lambda x: ops.cumsum(x * 2, axis) - x, x, device)
    np.testing.assert_array_equal(got, np.cumsum(2 * x, axis) - x)
    assert labels_of(schedule) == labels


def test_one_scan_serves_every_size(device):
    arrays = [integers(shape, "int64") for shape in ((3, 1), (0, 5), (2, 0), (5, 700), (1, 1500))]
    results, _ = run(lambda x: ops.cumsum(x, exclusive=True), arrays, device, (te.var("rows"), te.var("n")))
    for x, (got,) in zip(arrays, results, strict=True):
        np.testing.assert_array_equal(got, np.cumsum(x, -1) - x)


def test_any_associative_combiner_scans(device):
    def latest_peak(x):
        return te.compute(x.shape, lambda i: te.argmax(x[k := te.reduce_axis(i + 1)], k, last=True))

    x = integers(300, most=40)
    (got,), schedule = run(latest_peak, x, device)
    assert got.tolist() == [i - np.argmax(x[i::-1]) for i in range(300)] and labels_of(schedule) == ["scan"]


@pytest.mark.parametrize(
    ("dtype", "shape", "axis"),
    [("float32", (2, 2100), 1), (ml_dtypes.bfloat16, (50, 8), 1), ("float64", (40, 3), 0), ("int8", (70,), 0)],
)
def test_a_sort_is_stable_and_puts_nan_last(device, dtype, shape, axis):
    x = integers(shape, dtype, most=20)
    if dtype != "int8":
        x.flat[[1, 2, 3, 5, 7]] = np.nan, -0.0, np.inf, -np.nan, -np.inf
    wide = x.astype("float64")
    (up, down), _ = run(lambda x: (ops.argsort(x, axis), ops.argsort(x, axis, descending=True)), x, device)
    np.testing.assert_array_equal(up, np.argsort(wide, axis, kind="stable"))
    np.testing.assert_array_equal(down, np.argsort(-np.nan_to_num(wide, nan=1e9, posinf=1e8), axis, kind="stable"))


def test_one_top_k_serves_every_length(device):
    arrays = [integers((2, n), most=500) for n in (0, 3, 33, 4200)]
    results, schedule = run(lambda x: ops.topk(x, 5), arrays, device, (2, te.var("n")))
    for x, (values, indices) in zip(arrays, results, strict=True):
        np.testing.assert_array_equal(indices, np.argsort(-x, kind="stable")[:, :5])
        np.testing.assert_array_equal(values, np.take_along_axis(x, indices, 1))
    assert labels_of(schedule, {"n": 128256}) == ["sort", "merge", "merge"]
    assert schedule.source().count("__global__") == 3


@pytest.mark.slow
def test_a_sort_of_several_rounds(device):
    x = integers(17000, "int32", most=900)
    (got,), schedule = run(ops.argsort, x, device, rules=[ls.rules.Fallback()])
    np.testing.assert_array_equal(got, np.argsort(x, kind="stable"))
    assert labels_of(schedule) == ["sort", "merge", "merge"]


def test_sampling_from_a_vocabulary_spreads_over_the_gpu():
    logits = te.placeholder((1, 128256), "float32", "logits")
    report = ls.apply_default_schedule(te.function([logits, ops.cumsum(ops.sort(logits))]), "sm_80").report()
    assert len(report) == 5 and min(launch["grid"][0] for launch in report) >= 32


def test_a_k_beyond_the_length_is_refused():
    with pytest.raises(ls.Error, match="k must be from 0 to 4"):
        ops.topk(te.placeholder((4,)), 5)
