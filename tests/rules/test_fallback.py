"""Fallback: vectors, transposes, several outputs, windows, and that it takes everything."""

import re

import numpy as np
import pytest
from kernel_cases import (
    assert_exact,
    choices_of,
    free_launches,
    labels_of,
    rules_of,
    small_integers,
)
from support import assert_matches_reference, machine_code

import lightsched as ls
from lightsched import ops, te
from lightsched.rules import Fallback
from lightsched.rules.pointwise.regions import PerThread
from lightsched.tools.profile import profile


def access_bits(schedule, opcode):
    (code,) = machine_code(schedule).values()
    widths = (re.search(r"\.[US]?(8|16|64|128)\b", access) for access in re.findall(rf"{opcode}\.[\w.]+", code))
    return {int(width[1]) if width else 32 for width in widths}


def test_elementwise_code_moves_16_bytes_at_a_time(device):
    x, bias = te.placeholder((5, 64), "float16", "x"), te.placeholder((64,), "float16", "bias")
    schedule = assert_exact(te.function([x, bias, ops.relu(x + bias)]), device)
    assert access_bits(schedule, "LDG") == access_bits(schedule, "STG") == {128}


def test_a_symbolic_length_is_vectors_and_a_tail(device):
    x = te.placeholder((te.var("m"), te.var("n")), "float32", "x")
    dims = [{"m": m, "n": n} for m, n in [(0, 5), (1, 1), (3, 1), (7, 37)]]
    schedule = assert_exact(te.function([x, x * 2]), device, dims=dims)
    assert access_bits(schedule, "LDG") == {32, 128}


@pytest.mark.parametrize(
    ("shape", "order", "dtype"),
    [
        ((72, 136), (1, 0), "float16"),
        ((67, 35), (1, 0), "float32"),
        ((2, 32, 6, 8), (0, 2, 3, 1), "int8"),
        ((2, 5, 7, 18), (0, 3, 1, 2), "float64"),
        ((5, 136, 3, 3), (0, 2, 3, 1), "float16"),
        ((te.var("n"), 20, 4), (0, 2, 1), "float32"),
        ((te.var("n"), 3, 24), (1, 2, 0), "bfloat16"),
    ],
)
def test_transposes_go_through_shared_memory(shape, order, dtype, device):
    x = te.placeholder(shape, dtype, "x")
    dims = [{"n": n} for n in (0, 1, 70)] if not isinstance(shape[0], int) else [None]
    assert labels_of(assert_exact(te.function([x, ops.transpose(x, order) + 1]), device, dims=dims)) == ["transpose"]


def test_a_split_and_a_concat_are_one_launch(device):
    x, y = te.placeholder((6, 48), "float16", "x"), te.placeholder((6, 5), "float16", "y")
    outputs = [*ops.split(x, [8, 40], 1), ops.concat([y, x, y], 1)]
    assert labels_of(assert_exact(te.function([x, y, *outputs]), device)) == ["elementwise"]


def test_an_empty_reshaped_piece_of_a_concat_is_not_read(device):
    past, new = te.placeholder((8, te.var("n")), "float16", "past"), te.placeholder((40,), "float16", "new")
    module = te.function([past, new, ops.concat([ops.reshape(past, (8 * te.var("n"),)), new])])
    assert_exact(module, device, dims=[{"n": 0}, {"n": 3}])


def test_an_index_out_of_range_reads_zero_even_from_an_inlined_stage(device):
    x, picks = te.placeholder((5, 8), "float32", "x"), te.placeholder((6,), "int32", "picks")
    module = te.function([x, picks, ops.take(x + 10, picks)])
    inputs = {"x": np.ones((5, 8), np.float32), "picks": np.array([0, 4, 5, -1, 2**31 - 1, -(2**31)], np.int32)}
    assert ls.compile_and_run(module, inputs, "sm_80", device)["take"][:, 0].tolist() == [11, 11, 0, 0, 0, 0]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_short_windows_stay_in_one_thread(layout, device):
    x = te.placeholder((2, 16, 16, 16), "float16", "x")
    w = te.placeholder((16, 1, 3, 3) if layout == "NCHW" else (3, 3, 1, 16), "float16", "w")
    kernel_layout = "OIHW" if layout == "NCHW" else "HWIO"
    depthwise = ops.conv2d(x, w, padding=1, groups=16, layout=layout, kernel_layout=kernel_layout)
    schedule = assert_exact(te.function([x, w, ops.max_pool(ops.relu(depthwise), 3, 2, 1, layout=layout)]), device)
    assert rules_of(schedule) == ["Fallback", "Fallback"]
    assert all(launch["grid"][0] * launch["block"][0] <= 2 * 16**3 for launch in schedule.report())


@pytest.mark.parametrize(("layout", "stride"), [("NHWC", 1), ("NHWC", 2), ("NCHW", 1)])
def test_overlapping_windows_share_their_loads(layout, stride, device):
    x, w = te.placeholder((3, 24, 24, 24), "float16", "x"), te.placeholder((24, 1, 3, 3), "float16", "w")
    depthwise = ops.conv2d(x, w, stride, 1, groups=24, layout=layout, kernel_layout="OIHW")
    module = te.function(
        [x, w, ops.pad(ops.relu(depthwise), [(1, 0), (0, 8)]), ops.max_pool(x, 3, stride, 1, layout=layout)]
    )
    choices = choices_of(assert_exact(module, device, free_launches(sms=1)), PerThread)
    assert sum(choice.windows > 1 for choice in choices) == 2


def test_windows_of_uneven_length(device):
    x = te.placeholder((2, 3, 11, 13), "float32", "x")
    assert_matches_reference(te.function([x, ops.adaptive_avg_pool(x, (4, 5))]), device)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_a_range_taken_from_data_ends_where_the_data_says(dtype, device):
    x, starts = te.placeholder((50,), "float32", "x"), te.placeholder((5,), dtype, "starts")

    def segment(i):
        k = te.reduce_axis((starts[i], starts[i + 1]))
        return te.sum(x[k], k)

    inputs = {"starts": np.array([0, 7, 7, 31, 50], dtype)}
    assert_exact(te.function([x, starts, te.compute((4,), segment)]), device, inputs=inputs)


def test_an_update_that_is_not_associative_runs_in_order(device):
    module = ls.parse("""
@T.prim_func
def main(digits: T.Buffer((7, 9), "int32"), number: T.Buffer((7,), "int32")):
    for i, k in T.grid(7, 9):
        with T.block("horner"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                number[vi] = 1
            number[vi] = number[vi] * 10 + digits[vi, vk]
""")
    assert rules_of(assert_exact(module, device)) == ["Fallback"]


def test_fallback_alone_takes_a_whole_model_block(device):
    x, w = te.placeholder((6, 20), "float16", "x"), te.placeholder((12, 20), "float16", "w")
    out = ops.pad(ops.softmax(ops.dense(ops.layer_norm(x), w)), [(0, 1), (1, 0)])
    module = te.function([x, w, out, ops.argmax(out, 1)])
    schedule = assert_matches_reference(module, device, rules=[Fallback()])
    assert set(rules_of(schedule)) == {"Fallback"} and choices_of(schedule, PerThread)[-1].reduces


def test_empty_and_rank_0_buffers(device):
    x, empty = te.placeholder((), "float32", "x"), te.placeholder((3, 0), "float32", "empty")
    assert_exact(te.function([x, empty, x * x, empty + 1, ops.sum(empty, 1) + x]), device)


def test_offsets_past_2_to_the_31_are_64_bits_wide():
    x = te.placeholder((70_000, 40_000), "int8", "x")
    source = ls.apply_default_schedule(te.function([x, x + x]), "sm_80").source()
    assert "in_x + i64(item) * 16" in source


def test_an_index_computed_through_floats(device):
    x, w = te.placeholder((20, 24), "float16", "x"), te.placeholder((48, 16), "float16", "w")

    def nearest(i):
        return (i.astype("float32") * 0.5).astype("int64")

    resized = te.compute((40, 48), lambda i, j: x[nearest(i), nearest(j)], "resized")
    for result in (resized, resized @ w):
        assert_matches_reference(te.function([x, w, result]), device)


def test_a_transpose_needs_no_more_threads_than_the_target_allows(device):
    x = te.placeholder((40, 48), "float16", "x")
    target = {"kind": "cuda", "arch": "sm_80", "max_num_threads": 32}
    assert labels_of(assert_exact(te.function([x, ops.transpose(x, (1, 0))]), device, target)) == ["elementwise"]


def test_a_loop_whose_length_is_a_choice(device):
    x, is_on = te.placeholder((6, 8), name="x"), te.placeholder((6,), "bool", "is_on")

    def total(i):
        k = te.reduce_axis(te.if_then_else(is_on[i], 8, 0))
        return te.sum(x[i, k], k)

    module = te.function([x, is_on, te.compute((6,), total)])
    assert_exact(module, device, inputs={"is_on": np.arange(6) % 2 == 0}, rules=[ls.rules.Fallback()])


def depthwise(multiplier=1, kernel_layout="OHWI", size=24, taps=3):
    x = te.placeholder((2, size, size, 16), "float16", "x")
    extents = {"O": 16 * multiplier, "H": taps, "W": taps, "I": 1}
    w = te.placeholder([extents[letter] for letter in kernel_layout], "float16", "w")
    y = ops.conv2d(x, w, padding=taps // 2, groups=16, layout="NHWC", kernel_layout=kernel_layout)
    return te.function([x, w, ops.relu(y)])


@pytest.mark.parametrize(("multiplier", "taps"), [(1, 3), (1, 7), (2, 3)])
def test_depthwise_weights_are_packed_with_their_channels_last(device, multiplier, taps):
    module = depthwise(multiplier, taps=taps)
    schedule = assert_exact(module, device, free_launches(sms=1))
    assert labels_of(schedule) == ["repack", "window"]
    assert profile(schedule, small_integers(module))[-1]["sector_efficiency"] > 0.9


def test_depthwise_weights_are_left_alone_if_they_lie_well_or_the_work_is_small():
    for module in (depthwise(kernel_layout="HWOI"), depthwise(size=4)):
        assert labels_of(ls.apply_default_schedule(module, free_launches(sms=1))) == ["window"]


def test_two_filters_from_one_buffer_get_a_repack_each(device):
    x, w, r = te.placeholder((400, 16), name="x"), te.placeholder((16, 6), name="w"), te.reduce_axis(3)
    y = te.compute((398, 16), lambda i, c: te.sum(x[i + r, c] * w[c, r] - w[c, r + 3], r))
    assert labels_of(assert_exact(te.function([x, w, y]), device, free_launches(sms=1))) == [
        "repack",
        "repack",
        "window",
    ]


def test_a_zero_that_is_no_pad_keeps_its_condition(device):
    x = te.placeholder((6,), "int32", "x")
    module = te.function({"x": x, "y": te.compute((6,), lambda i: te.if_then_else(i % 3 == 0, x[i], 0))})
    got = ls.compile_and_run(module, {"x": np.arange(1, 7, dtype="int32")}, device=device)
    assert got["y"].tolist() == [1, 0, 0, 4, 0, 0]


def test_differences_of_points_whose_three_loads_the_compiler_widens_to_four(device):
    x = te.placeholder((te.var("n"), 3), "float32", "x")
    steps = te.compute((x.shape[0] - 1, 3), lambda i, j: x[i + 1, j] - x[i, j], "steps")
    exe = ls.build(te.function([x, steps]), "sm_80", device)
    for count in range(10, 14):
        points = np.arange(3 * count, dtype=np.float32).reshape(count, 3) ** 2
        np.testing.assert_array_equal(exe(points), np.diff(points, axis=0))
