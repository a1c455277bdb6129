"""Which stages share a launch, and that long functions stay linear in size."""

from kernel_cases import assert_exact, choices_of, rules_of
from support import assert_matches_reference

import lightsched as ls
from lightsched import ops, te
from lightsched.rules.matmul.choices import Gemm


def stages_of(schedule):
    return [launch["stages"] for launch in schedule.report()]


def test_a_residual_joins_the_later_of_its_two_convolutions(device):
    x = te.placeholder((1, 6, 6, 16), "float16", "x")
    w, shortcut = te.placeholder((3, 3, 16, 16), "float16", "w"), te.placeholder((1, 1, 16, 16), "float16", "s")
    layout = dict(layout="NHWC", kernel_layout="HWIO")
    first = ops.clip(ops.conv2d(x, shortcut, name="first", **layout), 0, 6, name="act")
    second = ops.conv2d(first, w, padding=1, name="second", **layout)
    schedule = assert_exact(te.function([x, w, shortcut, ops.relu(second + first, name="y")]), device)
    early, late = stages_of(schedule)
    # The pad belongs to the convolution that reads it, not to the one before.
    assert early == ["first", "act"] and "pad" in late[0] and late[-1] == "y"


def test_a_producer_that_is_an_output_is_stored_and_then_read(device):
    x, w = te.placeholder((20, 24), "float16", "x"), te.placeholder((24, 16), "float16", "w")
    halved = x * 0.5
    assert rules_of(assert_exact(te.function([x, w, halved, halved @ w]), device)) == ["Fallback", "Matmul"]


def test_a_residual_sum_that_is_an_output_shares_the_launch_of_its_norm(device):
    x, residual = (te.placeholder((te.var("rows"), 200), "float16", name) for name in ("x", "residual"))
    total = x + residual
    module = te.function([x, residual, total, ops.rms_norm(total)])
    assert rules_of(assert_matches_reference(module, device)) == ["Reduction"]


def test_each_addend_of_a_complex_product_gets_tensor_cores(device):
    a, b = (te.placeholder((20, 24), "float16", name) for name in "ab")
    c, d = (te.placeholder((24, 16), "float16", name) for name in "cd")
    k = te.reduce_axis(24)
    real = te.compute((20, 16), lambda i, j: te.sum(a[i, k] * c[k, j] - b[i, k] * d[k, j], k, init=a[i, j]))
    schedule = assert_exact(te.function([a, b, c, d, real]), device)
    assert [gemm.atom.name for gemm in choices_of(schedule, Gemm)] == ["float16", "float16"]


def test_a_convolution_to_one_channel_reads_along_its_channels():
    x, w = te.placeholder((16, 56, 56, 128), "float16", "x"), te.placeholder((1, 3, 3, 128), "float16", "w")
    module = te.function([x, w, ops.conv2d(x, w, padding=1, layout="NHWC")])
    assert rules_of(ls.apply_default_schedule(module, "sm_80")) == ["GEMV"]


def test_each_of_chained_matmuls_gets_the_matmul_rule(device):
    x, w = te.placeholder((20, 24), "float16", "x"), te.placeholder((24, 24), "float16", "w")
    hidden = ops.clip(x @ w, -3, 3)
    assert rules_of(assert_exact(te.function([x, w, hidden, hidden @ w + hidden]), device)) == ["Matmul", "Matmul"]


def written(schedule):
    return [[buffer.name for buffer in each.launch.writes] for each in schedule.functions[0].launches]


def test_a_norm_reads_the_narrow_result_and_not_its_square(device):
    x, w = te.placeholder((20, 64), "float16", "x"), te.placeholder((64, 64), "float16", "w")
    hidden = ops.clip(x @ w, -9, 9, name="hidden")
    wide = hidden.astype("float32")
    out = ops.relu(wide - ops.sum(wide * wide, -1, keepdims=True) / 64, name="out")
    assert written(assert_exact(te.function([x, w, out]), device)) == [["hidden"], ["out"]]


def test_a_cut_stores_the_one_buffer_that_a_rotation_needs(device):
    x, w = te.placeholder((20, 32), "float16", "x"), te.placeholder((32, 32), "float16", "w")
    cos, sin = (te.placeholder((20, 32), "float16", name) for name in ("cos", "sin"))
    q = ops.matmul(x, w, name="q")
    out = ops.relu(q * cos + ops.concat([-q[:, 16:], q[:, :16]], 1) * sin, name="out")
    rules = [ls.rules.Matmul(combine=False), ls.rules.Fallback()]
    assert written(assert_exact(te.function([x, w, cos, sin, out]), device, rules=rules)) == [["q"], ["out"]]


def chain(length):
    x = y = te.placeholder((33,), "int32", "x")
    for step in range(length):
        y = te.compute((33,), lambda i, y=y, step=step: (y[i] * 3) ^ step, f"step{step}")
    return te.function([x, y])


def diamonds(levels, shift):
    x = y = te.placeholder((64,), "int32", "x")
    for level in range(levels):
        left = te.compute((64,), lambda i, y=y: y[(i + shift) % 64] + 1, f"left{level}")
        right = te.compute((64,), lambda i, y=y: y[(i * (1 + 2 * shift)) % 64] * 3, f"right{level}")
        y = left ^ right
    return te.function([x, y])


def test_a_long_chain_is_cut_into_kernels_of_bounded_size(device):
    assert len(assert_exact(chain(60), device).report()) == 1
    assert len(assert_exact(chain(300), device).report()) <= 4
    assert len(ls.apply_default_schedule(chain(1000), "sm_80").source()) < 100_000


def test_diamonds_do_not_blow_up(device):
    assert len(assert_exact(diamonds(40, shift=0), device).report()) == 1
    assert len(assert_exact(diamonds(40, shift=1), device).source()) < 200_000


def test_a_long_epilogue_and_a_long_prologue(device):
    x = y = te.placeholder((16, 16), "int32", "x")
    for step in range(250):
        y = (y @ x if step == 125 else y * 3) ^ step
    assert rules_of(assert_exact(te.function([x, y]), device)).count("Matmul") == 1


def test_many_outputs_are_spread_over_launches(device):
    x = te.placeholder((70, 8), "float32", "x")
    assert 2 <= len(rules_of(assert_exact(te.function([x, *ops.split(x + 1, 70)]), device))) <= 4
