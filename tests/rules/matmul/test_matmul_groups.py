"""Narrow groups of a convolution share a tile, and keep their infinities to themselves."""

import numpy as np
import pytest
from generators.random_convolutions import check_groups
from kernel_cases import assert_exact, free_launches, gemm_of, labels_of, shape_of, small_integers
from support import machine_code, seeded

import lightsched as ls
from lightsched import ops, te


@pytest.mark.parametrize("seed", seeded(4, 60))
def test_random_layers(seed, device):
    check_groups(seed, device)


def grouped(image, groups, dtype="float16", around=lambda operand: operand):
    width = image[-1]
    x, w = te.placeholder(image, dtype, "x"), te.placeholder((width, 3, 3, width // groups), dtype, "w")
    y = ops.conv2d(around(x), around(w), padding=1, groups=groups, layout="NHWC")
    bias = te.placeholder((width,), y.dtype, "bias")
    return te.function([x, w, bias, ops.relu(y + bias)])


@pytest.mark.parametrize("groups", [4, 7])
def test_an_infinity_stays_in_its_group(groups, device):
    module = grouped((te.var("n"), 9, 9, 4 * groups), groups)
    inputs = small_integers(module, {"n": 2})
    inputs["x"][1, 4, 4, 5], inputs["x"][0, 0, 8, -1], inputs["w"][2, 1, 1, 0] = np.inf, np.nan, -np.inf
    schedule = assert_exact(module, device, free_launches(sms=2), [{"n": 2}], inputs)
    assert gemm_of(schedule, {"n": 2}).shape[1].value >= 16


def test_integers_with_zero_points(device):
    module = grouped((2, 9, 9, 56), 7, "uint8", lambda operand: operand.astype("int32") - 120)
    gemm = gemm_of(assert_exact(module, device, free_launches(sms=2)))
    assert gemm.atom.uses_tensor_cores and not gemm.resums


def test_a_transposed_convolution(device):
    x, w = te.placeholder((2, 28, 7, 7), "float16", "x"), te.placeholder((28, 4, 3, 3), "float16", "w")
    module = te.function([x, w, ops.conv_transpose(x, w, stride=2, groups=7)])
    assert_exact(module, device, free_launches(sms=2), specials=(np.inf,))


@pytest.mark.parametrize("target", ["a100", "h100"])
def test_resnexts_narrowest_layer(target):
    schedule = ls.apply_default_schedule(grouped((32, 56, 56, 128), 32), target)
    gemm, (sass,) = gemm_of(schedule), machine_code(schedule).values()
    assert labels_of(schedule) == ["matmul"] and shape_of(gemm) == (8, 32 * 56 * 56, 16, 144)
    assert gemm.waste < 0.12 and gemm.transfers.a.copy_bytes == 16 and gemm.transfers.store_width == 8
    assert "STL" not in sass
    assert schedule.report()[0]["read_bytes"] < 1.01 * 32 * 56 * 56 * 128 * 2


def test_wide_groups_stay_apart():
    gemm = gemm_of(ls.apply_default_schedule(grouped((32, 7, 7, 1024), 32), "a100"))
    assert gemm.batch.value == 32 and not gemm.resums
