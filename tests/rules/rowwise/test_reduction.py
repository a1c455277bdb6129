"""Single reductions: every combiner, walk and split, held to the reference's exact values where order cannot matter."""

import attrs
import ml_dtypes
import numpy as np
import pytest
from kernel_cases import assert_exact, labels_of, rows_of, rules_of
from support import assert_matches_reference

import lightsched as ls
from lightsched import ops, te
from lightsched.target.gpus import as_target

SMALL_GPU = attrs.evolve(as_target("sm_80"), sms=2)


def reducing(operator, shape, axis, dtype="float32", **options):
    x = te.placeholder(shape, dtype, "x")
    return te.function([x, operator(x, axis, name="y", **options)])


def reasons(schedule):
    return " ".join(d["reason"] for launch in schedule.report() for d in launch["declined"] if d["rule"] == "Reduction")


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "traversal"),
    [
        ((300, 16), 1, "float32", ("along", 1, 4, 4)),
        ((37, 200), 1, "float16", ("along", 1, 8, 32)),
        ((3, 4099), 1, "float32", ("along", 1, 1, 256)),
        ((5, 6, 40), (0, 2), "int8", ("along", 1, 8)),
        ((300, 72), 0, "float16", ("across", 8, 1)),
        ((3, 100, 5), 1, "float64", ("across", 1, 1)),
        ((7, 3, 9, 4), (0, 2), "int64", ("across", 2, 1)),
    ],
)
def test_sums_go_the_way_memory_is_contiguous(device, shape, axis, dtype, traversal):
    schedule = assert_exact(reducing(ops.sum, shape, axis, dtype), device)
    assert rules_of(schedule) == ["Reduction"]
    chosen = rows_of(schedule)
    found = "across" if chosen.across else "along", chosen.rows, chosen.columns, chosen.threads_per_row
    assert found[: len(traversal)] == traversal


@pytest.mark.parametrize(
    ("operator", "dtype"),
    [(ops.max, "bfloat16"), (ops.min, "int16"), (ops.prod, "int32"), (ops.max, "uint64"), (ops.any, "uint8")],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_simple_combiners(device, operator, dtype, axis):
    module = reducing(operator, (70, 44), axis, dtype)
    values = np.random.default_rng(0).integers(0, 50, (70, 44)) * 2 + 1  # odd, so that a product never becomes 0
    values = -values if operator is ops.max and dtype == "bfloat16" else values  # idle lanes must not offer a 0
    values = values * (values > 98) if operator is ops.any else values
    inputs = {"x": values.astype(getattr(ml_dtypes, dtype, dtype))}
    assert rules_of(assert_exact(module, device, "sm_75", inputs=inputs)) == ["Reduction"]


def test_all_and_nan(device):
    x = te.placeholder((9, 70), "float32", "x")
    module = te.function([x, ops.all(x, 1), ops.max(x, 1), ops.argmin(x, 1)])
    values = np.random.default_rng(0).uniform(1, 2, (9, 70)).astype(np.float32)
    values[2, 69], values[3, [5, 40]], values[4] = 0, np.nan, np.inf
    assert rules_of(assert_exact(module, device, inputs={"x": values})) == ["Reduction"]


@pytest.mark.parametrize(("shape", "axis", "last"), [((5, 300), 1, False), ((300, 16), 0, True), ((2, 40000), 1, True)])
def test_argmax_breaks_ties_by_position(device, shape, axis, last):
    schedule = assert_exact(reducing(ops.argmax, shape, axis, "float16", last=last), device)
    assert set(rules_of(schedule)) == {"Reduction"}


@pytest.mark.parametrize(("columns", "launches"), [(45, 1), (30000, 2)])
def test_a_users_combiner_needs_no_identity_and_starts_once(device, columns, launches):
    # a + b + 1 is associative, but neither 0 nor the initial value is its identity.
    count_up = te.comm_reducer(
        lambda a, b: (a[0] + b[0] + 1, te.maximum(a[1], b[1])), lambda s, t: (te.const(7, s), te.const(-1, t))
    )
    x, k = te.placeholder((3, columns), "int32", "x"), te.reduce_axis(columns)
    outputs = te.compute((3,), lambda i: count_up((x[i, k], x[i, k].astype("float16")), k, where=k % 5 != i))
    assert rules_of(assert_exact(te.function([x, *outputs]), device)) == ["Reduction"] * launches


@pytest.mark.parametrize(("shape", "axis"), [((2, 60000), 1), ((3000, 24), 0), ((70001,), 0)])
def test_a_split_applies_the_initial_value_and_the_epilogue_once(device, shape, axis):
    x, k = te.placeholder(shape, "float16", "x"), te.reduce_axis(shape[axis])
    kept = shape[:axis] + shape[axis + 1 :]
    start = te.placeholder(kept, "float16", "start")
    total = te.compute(kept, lambda *i: te.sum(x[(*i[:axis], k, *i[axis:])], k, init=start[i] + 3))
    schedule = assert_exact(te.function([x, start, ops.relu(total + 100)]), device)
    assert labels_of(schedule) == ["reduce", "merge"]
    assert schedule.report()[0]["grid"][0] >= 16


def test_float16_partials_stay_in_float32(device):
    values = np.full(80000, 30, np.float16)  # any block's share overflows float16
    values[40000:] = -30
    values[-1] = -29
    assert ls.compile_and_run(reducing(ops.sum, values.shape, 0, "float16"), {"x": values}, device=device)["y"] == 1


@pytest.mark.parametrize("axis", [0, 1])
def test_one_build_serves_every_size(device, axis):
    module = reducing(ops.sum, (te.var("m"), te.var("n")), axis)
    sizes = [(0, 5), (5, 0), (1, 1), (3, 7), (300, 4), (40, 130), (2, 20000), (20001, 3), (9000, 8), (1, 20001)]
    schedule = assert_exact(module, device, dims=[{"m": m, "n": n} for m, n in sizes])
    few_and_long = schedule.report({"m": 10**6, "n": 8} if axis == 0 else {"m": 8, "n": 10**6})
    assert len(few_and_long) == 2 and few_and_long[0]["grid"][0] >= 100
    assert len(schedule.report({"m": 10**4, "n": 10**4})) == 1


def test_a_causal_range_and_a_gathered_row(device):
    x, index = te.placeholder((50, 96), "float32", "x"), te.placeholder((60,), "int32", "index")

    def element(i):
        k = te.reduce_axis(i + 1)
        return te.max(x[index[i], k] - 5, k)

    inputs = {"index": np.arange(-5, 55, dtype=np.int32)}
    schedule = assert_exact(te.function([x, index, te.compute((60,), element)]), device, inputs=inputs)
    assert rules_of(schedule) == ["Reduction"]


@pytest.mark.parametrize("columns", [100, 30000])
def test_extra_blocks_write_the_border(device, columns):
    x = te.placeholder((2, 3, columns), "float32", "x")
    module = te.function([x, ops.pad(ops.transpose(ops.sum(x, 2)), [(1, 2), (40, 0)], value=9)])
    assert rules_of(assert_exact(module, device)) == ["Reduction"] * (1 + (columns > 100))


def test_independent_reductions_share_a_pass_and_a_split(device):
    x = te.placeholder((40000,), "float32", "x")
    assert labels_of(assert_exact(te.function([x, ops.max(x) - ops.min(x)]), device)) == ["reduce", "merge"]


def test_groups_of_a_reshape_are_rows_and_not_windows(device):
    x = te.placeholder((6, 256), "float16", "x")
    schedule = assert_exact(te.function([x, ops.max(abs(ops.reshape(x, (6, 4, 64))), 2)]), device)
    assert (rows_of(schedule).rows, rows_of(schedule).columns) == (1, 8)


def test_a_targets_limits_are_kept(device):
    target = attrs.evolve(SMALL_GPU, threads_per_block=100, shared_per_block=2048)
    for axis in (0, 1):
        schedule = assert_exact(reducing(ops.argmax, (200, 400), axis, "float16"), device, target)
        assert all(launch["rule"] == "Reduction" and launch["block"][0] <= 64 for launch in schedule.report())


def test_offsets_past_32_bits_are_wide():
    source = ls.apply_default_schedule(reducing(ops.sum, (70000, 70000), 1, "float16"), "sm_80").source()
    assert "i64(row) * 70000" in source


def test_short_windows_go_to_one_thread():
    x = te.placeholder((8, 64, 56, 56), "float16", "x")
    for pooled in (ops.max_pool(x, 3, 2, 1), ops.avg_pool(x, 8, 8), ops.sum(x, 0)):
        schedule = ls.apply_default_schedule(te.function([x, pooled]), "sm_80")
        assert rules_of(schedule) == ["Fallback"]
        assert "one thread" in reasons(schedule)


def test_a_length_taken_from_data_is_declined(device):
    x, lengths = te.placeholder((4, 50), "float32", "x"), te.placeholder((4,), "int32", "lengths")

    def element(i):
        k = te.reduce_axis(lengths[i])
        return te.sum(x[i, k], k)

    module = te.function([x, lengths, te.compute((4,), element)])
    schedule = assert_matches_reference(module, device, inputs={"lengths": np.array([0, 1, 50, 7], np.int32)})
    assert "no useful bound" in reasons(schedule)


def test_a_serial_combiner_is_declined():
    module = ls.parse("""
@T.prim_func
def main(x: T.Buffer((4, 500), "float32"), y: T.Buffer((4,), "float32")):
    for i, k in T.grid(4, 500):
        with T.sblock("horner"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                y[vi] = T.float32(0)
            y[vi] = y[vi] * T.float32(0.5) + x[vi, vk]
""")
    assert "associative" in reasons(ls.apply_default_schedule(module, "sm_80"))


@pytest.mark.parametrize(
    ("reduce", "dtype", "value"),
    [(te.max, "int32", -7), (te.min, "int8", 100), (te.min, "uint32", 2**32 - 2), (te.sum, "float32", -0.0)],
)
def test_threads_past_the_end_of_a_row_add_nothing(reduce, dtype, value, device):
    x, k = te.placeholder((3, 201), dtype, "x"), te.reduce_axis(201)
    y = te.compute((3,), lambda i: reduce(x[i, k], k, init=value), "y")
    schedule = ls.apply_default_schedule(te.function([x, y]), "sm_80")
    got = ls.compile_and_run(schedule, {"x": np.full((3, 201), value, dtype)}, device=device)["y"]
    assert rules_of(schedule) == ["Reduction"] and got.tobytes() == np.full(3, value, dtype).tobytes()
