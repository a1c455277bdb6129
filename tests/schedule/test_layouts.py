"""The order in which temporaries are stored."""

import attrs
import numpy as np
import pytest
from generators.random_convolutions import STEPS, check_network, check_picture
from kernel_cases import assert_exact, choices_of, free_launches, labels_of, planned

import lightsched as ls
from lightsched import ops, te
from lightsched.rules.rowwise.launches import RowChoices
from lightsched.target.gpus import as_target


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))]


@pytest.mark.parametrize("seed", seeds(2, 80))
def test_random_networks(seed, device):
    check_network(seed, device)


@pytest.mark.parametrize("step", STEPS[4:])
def test_each_step_between_convolutions(step, device):
    check_network(1, device, [step])


@pytest.mark.parametrize("seed", seeds(2, 20))
def test_random_first_layers(seed, device):
    check_picture(seed, device)


def two_layers(between, returns_middle=False, **options):
    x = te.placeholder((16, 64, 30, 30), "float16", "x")
    first, second = (te.placeholder((64, 64, 3, 3), "float16", name) for name in ("first", "second"))
    middle = between(ops.conv2d(x, first, padding=1))
    results = [middle] * returns_middle + [ops.conv2d(middle, second, padding=1)]
    return ls.apply_default_schedule(te.function([x, first, second, *results]), "a100", constants=["first", "second"])


def test_a_producer_writes_what_the_next_convolution_wants():
    assert labels_of(two_layers(ops.relu)) == ["repack", "matmul", "matmul"]
    assert labels_of(two_layers(lambda y: ops.max_pool(y, 2))) == ["repack", "matmul", "window", "matmul"]


def test_outputs_keep_their_layout():
    assert labels_of(two_layers(ops.relu, returns_middle=True)) == ["repack", "matmul", "repack", "matmul"]


def positions(count, place):
    return te.compute((count,), lambda i: place(i.astype("int64")))


def gated(y):
    weights = te.compute((64, 64, 1, 1), lambda i, j, *_: (i - j).astype("float16"))
    return y * ops.sigmoid(ops.conv2d(ops.mean(y, (2, 3), keepdims=True), weights))


@pytest.mark.parametrize(
    ("between", "launches"),
    [
        (lambda y: ops.silu(ops.group_norm(y, 4)), ["rows"]),
        (lambda y: ops.take(y, positions(60, lambda i: i // 2), 2), []),
        (lambda y: ops.take(y, positions(30, lambda i: (i + 3) % 30), 3) + 1, []),
    ],
)
def test_nothing_is_copied_between_convolutions(between, launches):
    assert labels_of(two_layers(between)) == ["repack", "matmul", *launches, "matmul"]


def test_a_depthwise_convolution_keeps_the_channels_of_its_input_last(device):
    x, taps = te.placeholder((2, 43, 64), "float16", "x"), te.placeholder((64, 4), "float16", "taps")
    w, tap = te.placeholder((24, 64), "float16", "w"), te.reduce_axis((0, 4), "tap")
    mixed = te.compute((2, 64, 40), lambda b, c, t: te.sum(x[b, t + tap, c] * taps[c, tap], tap))
    schedule = assert_exact(te.function([x, taps, w, w @ ops.clip(mixed, -2, 2)]), device)
    (window,) = (each.launch for each in planned(schedule) if each.launch.label == "window")
    assert [extent.value for extent in window.writes[0].shape] == [2, 40, 64]


def test_a_pool_takes_no_taps_beyond_its_picture():
    x = te.placeholder((8, 256, 7, 7), "float16", "x")
    function = te.function([x, ops.avg_pool(x, 256, ceil_mode=True)]).function()
    (total,) = (stage.reduction for stage in function.stages if stage.reduction)
    assert [each.extent.value for each in total.axes] == [7, 7]


def test_the_parts_of_a_large_concat_are_stored_in_their_places():
    x, w = te.placeholder((4096, 512), "float16", "x"), te.placeholder((512, 512), "float16", "w")
    down = te.placeholder((1024, 4096), "float16", "down")
    module = te.function([x, w, down, ops.concat([ops.rms_norm(x), ops.relu(x @ w)], 1) @ down])
    schedule = ls.apply_default_schedule(module, "h100")
    assert labels_of(schedule) == ["rows", "matmul", "matmul"]
    assert schedule.workspace_bytes() == 4096 * 1024 * 2


def joined_and_turned(text, picture, also_joined=False):
    x, y = te.placeholder((text, 64), "float16", "x"), te.placeholder((picture, 64), "float16", "y")
    turns, w = te.placeholder((text + picture, 64), "float16", "turns"), te.placeholder((64, 64), "float16", "w")
    joined = ops.concat([each - ops.max(each, 1, keepdims=True) for each in (x, y)], 0)
    return te.function([x, y, turns, w, (joined + ops.flip(joined, 1) * turns) @ w, *[joined] * also_joined])


@pytest.mark.parametrize("also_joined", [False, True])
def test_elementwise_work_on_a_concat_is_done_by_the_launch_of_each_part(device, also_joined):
    costs = attrs.evolve(as_target("a100").costs, launch_seconds=1e-9)  # so that a small concat counts
    target = attrs.evolve(as_target("a100"), costs=costs)
    schedule = assert_exact(joined_and_turned(24, 70, also_joined), device, target)
    assert (labels_of(schedule) == ["rows", "rows", "matmul"]) != also_joined


def test_a_large_concat_and_what_is_made_of_it_are_one_buffer():
    schedule = ls.apply_default_schedule(joined_and_turned(4096, 28672), "h100")
    assert schedule.workspace_bytes() == 32768 * 64 * 2


def test_a_product_applies_gates_as_it_loads():
    x, w = te.placeholder((32, 64, 56, 56), "float16", "x"), te.placeholder((16, 64, 1, 1), "float16", "w")
    schedule = ls.apply_default_schedule(te.function([x, w, ops.conv2d(gated(x), w)]), "h100")
    assert schedule.workspace_bytes() < 32 * 64 * 56 * 56 // 10


def test_a_norm_is_scaled_in_its_own_launch_by_products_that_are_written_after_it():
    x, step = te.placeholder((4096, 512), "float16", "x"), te.placeholder((1, 512), "float16", "step")
    scales, shifts = (te.placeholder((512, 512), "float16", name) for name in ("scales", "shifts"))
    y = ops.layer_norm(x) * (ops.silu(step) @ scales) + ops.silu(step) @ shifts
    *small, norm = ls.apply_default_schedule(te.function([x, step, scales, shifts, y]), "h100").report()
    assert [each["rule"] for each in small] == ["GEMV"] and norm["written_bytes"] == 4096 * 512 * 2


def test_a_slice_of_a_stored_result_is_not_stored_again():
    x, w = te.placeholder((4096, 256), "float16", "x"), te.placeholder((256, 768), "float16", "w")
    y = x @ w
    q = te.compute((4096, 256), lambda i, j: y[i, j])
    flipped = te.compute((4096, 256), lambda i, j: q[i, j] + q[4095 - i, j])
    product, rest = ls.apply_default_schedule(te.function([x, w, y, flipped]), "h100").report()
    assert (product["written_bytes"], rest["written_bytes"]) == (4096 * 768 * 2, 4096 * 256 * 2)


def test_only_the_wanted_slice_of_a_result_is_stored(device):
    x, w = te.placeholder((24, 32), "float16", "x"), te.placeholder((32, 128), "float16", "w")
    gate, up, rest, _ = ops.split(ops.clip(x @ w, -2, 2), 4, axis=1)
    schedule = assert_exact(te.function([x, w, gate * up, rest @ w]), device)
    assert schedule.report()[0]["written_bytes"] == 2 * 24 * 32 * 2


def test_a_slice_is_not_stored_beside_a_result_that_is_read_through_a_concat():
    x, w = te.placeholder((24, 32), "float16", "x"), te.placeholder((32, 32), "float16", "w")
    keys, values = ops.split(x @ w, 2, axis=1)
    module = te.function([x, w, ops.sum(ops.concat([keys, x], 1), 0), ops.max(values, 0)])
    assert ls.apply_default_schedule(module, "h100").report()[0]["written_bytes"] == 24 * 32 * 2


def test_a_product_gathers_the_rows_of_a_temporary(device):
    x, w = te.placeholder((24, 32), "float16", "x"), te.placeholder((32, 32), "float16", "w")
    chosen, inputs = te.placeholder((40,), "int32", "chosen"), {"chosen": np.arange(-8, 32, dtype=np.int32)}
    y = ops.clip(x @ w, -2, 2)
    gathered = te.compute((40, 32), lambda i, k: y[chosen[i], k])
    schedule = assert_exact(te.function([x, w, chosen, gathered @ w]), device, inputs=inputs)
    assert labels_of(schedule) == ["matmul", "matmul"]


@pytest.mark.parametrize("groups", [32, 8, 256])
def test_a_large_group_norm_passes_over_its_picture_three_times(groups):
    x = te.placeholder((1, 256, 256, 256), "float16", "x")
    launches = ls.apply_default_schedule(te.function([x, ops.group_norm(x, groups, axis=3)]), "h100").report()
    assert len(launches) == 2
    assert sum(each["read_bytes"] + each["written_bytes"] for each in launches) < 3.1 * 256**3 * 2


@pytest.mark.parametrize("seed", seeds(4, 40))
def test_moments_in_one_pass_are_as_accurate_as_in_two(seed, device):
    random = np.random.default_rng(seed)
    groups, width, dtype = int(random.integers(1, 5)), int(random.choice([1, 2, 3, 4, 8])), "float32"
    values = random.normal(random.choice([0, 1e3]), 1, (1, int(random.integers(4200, 5000)), groups, width))
    values[0, 0] += random.choice([0, 300])  # a shift by the first element would not survive this
    values[0, :, 1:2], values[0, 7, 2:3] = 3.3, np.inf
    values = values.astype(dtype)
    x = te.placeholder((1, te.var("n") if seed % 4 == 3 else values.shape[1], groups * width), dtype, "x")
    schedule = ls.apply_default_schedule(te.function([x, ops.group_norm(x, groups, axis=2)]), free_launches(sms=24))
    (got,) = ls.compile_and_run(schedule, {"x": values.reshape(1, -1, groups * width)}, device=device).values()
    with np.errstate(invalid="ignore"):
        centred = values - values.mean((1, 3), np.float64, keepdims=True)
        expected = centred / np.sqrt((centred**2).mean((1, 3), keepdims=True) + 1e-5)
    np.testing.assert_allclose(got.reshape(values.shape), expected, 1e-5, 1e-3)
    launches = choices_of(schedule, RowChoices, {"n": values.shape[1]} if seed % 4 == 3 else None)
    assert len(launches) == (1 if launches[0].in_registers == "all" else 2)


def test_an_infinity_lies_infinitely_far_from_a_centre_that_stays_finite(device):
    x, values = te.placeholder((2, 20000), "float32", "x"), np.full((2, 20000), 3, "float32")
    gaps = x - ops.clip(ops.mean(x, 1, keepdims=True), -1, 1)
    values[1, 5] = np.inf
    spread = ls.build(te.function([x, ops.sum(gaps * gaps, 1)]), free_launches(sms=24), device)
    assert spread(values).tolist() == [80000, np.inf]


@pytest.mark.parametrize("target", ["a100", "h100"])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_a_first_layer_only_pads_its_channels(layout, target):
    is_last = layout == "NHWC"
    x = te.placeholder((32, 224, 224, 3) if is_last else (32, 3, 224, 224), "float16", "x")
    w = te.placeholder((64, 7, 7, 3) if is_last else (64, 3, 7, 7), "float16", "w")
    module = te.function([x, w, ops.conv2d(x, w, 2, 3, layout=layout)])
    assert ls.apply_default_schedule(module, target, constants=["w"]).workspace_bytes() == 32 * 224 * 224 * 4 * 2
