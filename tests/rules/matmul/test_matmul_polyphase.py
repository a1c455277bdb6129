"""Transposed convolutions skip the zeros between their inputs."""

import numpy as np
import pytest
from kernel_cases import (
    assert_exact,
    free_launches,
    gemm_of,
    labels_of,
    rules_of,
    shape_of,
    small_integers,
)
from support import seeded

import lightsched as ls
from lightsched import ops, te
from lightsched.rules.matmul.wgmma import WGMMA_TILES


def transposed(data, weight, dtype="float16", **options):
    x, w = te.placeholder(data, dtype, "x"), te.placeholder(weight, dtype, "w")
    y = ops.conv_transpose(x, w, **options)
    residual = te.placeholder(y.shape, y.dtype, "residual")
    return te.function({"x": x, "w": w, "residual": residual, "y": ops.relu(y + residual)})


@pytest.mark.parametrize(
    ("data", "weight", "options", "shape"),
    [
        ((1, 16, 5, 6), (16, 24, 4, 4), {"stride": 2, "padding": 1}, (96, 42, 64)),
        ((2, 5, 6, 16), (16, 2, 2, 24), {"stride": 2, "layout": "NHWC"}, (60, 96, 16)),
        ((1, 5, 6, 16), (16, 3, 3, 8), {"stride": 2, "padding": 1, "layout": "NHWC"}, (4, 30, 8, 64)),
        ((1, 9, 16), (16, 16, 8), {"stride": 8, "padding": 4, "layout": "NWC"}, (10, 64, 32)),
        ((1, 4, 6, 16), (16, 3, 6, 8), {"stride": (1, 3), "layout": "NHWC"}, (42, 24, 96)),
        ((1, 4, 4, 32), (32, 4, 4, 8), {"stride": 2, "groups": 2, "layout": "NHWC"}, (2, 25, 32, 64)),
    ],
)
def test_only_the_taps_that_meet_an_input_are_summed(device, data, weight, options, shape):
    schedule = assert_exact(transposed(data, weight, **options), device)
    assert set(rules_of(schedule)) == {"Matmul"}
    assert shape_of(gemm_of(schedule)) == shape and gemm_of(schedule).atom.name == "float16"
    assert "relu" in schedule.report()[-1]["stages"]


@pytest.mark.parametrize("seed", seeded(6, 12))
def test_random_transposed_convolutions(device, seed):
    random = np.random.default_rng(seed)
    rank, groups = int(random.integers(1, 4)), int(random.integers(1, 3))
    lengths, taps, stride, dilation = (random.integers(1, high, rank).tolist() for high in (6, 6, 5, 3))
    channels, filters = int(random.choice([1, 3, 8])) * groups, int(random.choice([2, 5, 8]))
    is_last = random.random() < 0.5
    module = transposed(
        (2, *lengths, channels) if is_last else (2, channels, *lengths),
        (channels, *taps, filters) if is_last else (channels, filters, *taps),
        str(random.choice(["float16", "float32", "int8"])),
        stride=stride,
        dilation=dilation,
        padding=[int(random.integers(0, (size + 1) // 2)) for size in taps],
        output_padding=[int(random.integers(0, step)) for step in stride],
        groups=groups,
        layout=f"N{'DHW'[-rank:]}C" if is_last else None,
    )
    assert_exact(module, device, free_launches(str(random.choice(["sm_75", "sm_80", "sm_90a"]))))


@pytest.mark.parametrize("taps", [3, 4])
@pytest.mark.parametrize("spoiled", ["x", "w"])
def test_infinities_spread_as_in_the_sum_that_was_written(device, taps, spoiled):
    module = transposed((1, 4, 5, 8), (8, taps, taps, 8), stride=2, padding=1, layout="NHWC")
    inputs = small_integers(module)
    inputs[spoiled][0, 1, 2, 3] = np.inf
    inputs[spoiled][0, 0, 0, 7] = np.nan
    inputs[spoiled][0, 2, 0, 5] = inputs[spoiled][0, 0, 1, 5] = -np.inf
    expected = ls.reference(module, inputs)["y"]
    assert np.isnan(expected).any() and np.isfinite(expected).any()
    assert_exact(module, device, inputs=inputs)


def test_integers_need_no_search_for_infinities(device):
    module = transposed((1, 4, 5, 32), (32, 2, 2, 16), "int8", stride=2, layout="NHWC")
    assert labels_of(assert_exact(module, device)) == ["matmul"]


def test_symbolic_length(device):
    module = transposed((2, te.var("n"), 16), (16, 4, 8), stride=2, padding=1, layout="NWC")
    schedule = assert_exact(module, device, dims=[{"n": n} for n in (0, 1, 7, 70)])
    assert shape_of(gemm_of(schedule))[-2:] == (16, 32) and gemm_of(schedule).atom.name == "float16"


def test_wgmma(device):
    module = transposed((2, 9, 9, 64), (64, 4, 4, 32), stride=2, padding=1, layout="NHWC")
    rules = [ls.rules.Matmul(_tiles=WGMMA_TILES[:1])]
    assert gemm_of(assert_exact(module, device, "sm_90a", rules=rules)).loop == "wgmma"


@pytest.mark.parametrize("stride", [2, 3])
def test_written_by_hand_with_unflipped_weights(device, stride):
    x, w = te.placeholder((9, 16), "float16", "x"), te.placeholder((6, 16, 8), "float16", "w")
    r, c = te.reduce_axis(6), te.reduce_axis(16)

    def element(i, o):
        at = i + 1 - r
        return te.sum(x[at // stride, c] * w[r, c, o], [r, c], where=(at % stride == 0) & (at >= 0) & (at < 9 * stride))

    schedule = assert_exact(te.function([x, w, te.compute((8 * stride + 4, 8), element)]), device)
    assert shape_of(gemm_of(schedule))[-2:] == (8 * stride, 96 // stride) and gemm_of(schedule).atom.name == "float16"
