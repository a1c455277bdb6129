"""What Matmul takes as operands: layouts, producers, convolutions, quantised weights, symbolic sizes."""

import random

import numpy as np
import pytest
from kernel_cases import (
    assert_exact,
    free_launches,
    gemm_of,
    labels_of,
    planned,
    rules_of,
    units_of,
)
from support import assert_matches_reference

import lightsched as ls
from lightsched import ops, te
from lightsched.rules.matmul.choices import Transfer


def product(rows, columns, depth, dtype="float16", out_dtype="float32", other=None):
    a, b = te.placeholder((rows, depth), dtype, "a"), te.placeholder((columns, depth), other or dtype, "b")
    k = te.reduce_axis(depth)
    out = te.compute((rows, columns), lambda i, j: te.sum(a[i, k].astype(out_dtype) * b[j, k].astype(out_dtype), k))
    return te.function([a, b, out])


@pytest.mark.parametrize(
    ("dtype", "other", "out_dtype", "target", "unit"),
    [
        ("float16", "int8", "float32", "sm_80", ("float16", "tensor cores")),
        ("float16", "float32", "float32", "sm_80", ("float32", "FMA")),
        ("float16", "bfloat16", "float32", "sm_80", ("float32", "FMA")),
        ("bfloat16", "bfloat16", "float32", "sm_75", ("float32", "FMA")),
        ("bfloat16", "bfloat16", "float32", "sm_120", ("bfloat16", "tensor cores")),
        ("float16", "float16", "float32", "sm_100", ("float16", "tensor cores")),
        ("uint8", "int8", "int32", "sm_89", ("int8", "tensor cores")),
        ("int8", "uint8", "int16", "sm_90", ("int8", "tensor cores")),
        ("int16", "int16", "int16", "sm_80", ("int32", "FMA")),
        ("int32", "int32", "int64", "sm_80", ("int64", "FMA")),
        ("float64", "float64", "float64", "sm_80", ("float64", "FMA")),
    ],
)
def test_the_unit_follows_from_the_types(dtype, other, out_dtype, target, unit, device):
    atom = gemm_of(assert_exact(product(19, 35, 45, dtype, out_dtype, other), device, target)).atom
    assert ((atom.name, "tensor cores") if atom.uses_tensor_cores else (atom.accumulator_type, "FMA")) == unit


def test_float32_keeps_its_digits_unless_tf32_is_asked_for(device):
    module = product(16, 16, 16, "float32")
    inputs = {"a": np.full((16, 16), 1 + 3 * 2**-12, np.float32), "b": np.eye(16, dtype=np.float32)}
    assert (ls.compile_and_run(module, inputs, "sm_80", device)["compute"] == inputs["a"]).all()
    assert (ls.compile_and_run(module, inputs, "sm_80", device, tf32=True)["compute"] == 1 + 2**-10).all()


@pytest.mark.parametrize(
    ("depth", "load"),
    [(68, Transfer("cp.async", True, 8)), (66, Transfer("cp.async", True, 4)), (67, Transfer("registers", True))],
)
def test_small_operands_are_read_as_wide_as_their_pitch_allows(depth, load, device):
    schedule = assert_exact(product(33, 21, depth), device)
    assert labels_of(schedule) == ["matmul"] and gemm_of(schedule).transfers.a == load


def test_odd_pitches_are_packed_where_that_pays(device):
    schedule = assert_exact(product(130, 259, 133), device, free_launches(sms=1))
    assert labels_of(schedule) == ["repack", "repack", "matmul"]
    assert gemm_of(schedule).transfers.a == gemm_of(schedule).transfers.b == Transfer("cp.async", True, 16)


@pytest.mark.parametrize("target", ["sm_80", free_launches(sms=1)], ids=["in the loader", "in a repack"])
def test_padded_depth_is_zero_after_the_transform(target, device):
    a, b = te.placeholder((70, 19), "float16", "a"), te.placeholder((19, 90), "float16", "b")
    # A padded zero would become 1 on one side and infinity on the other.
    out = ops.matmul(te.exp(a), 1 / b, out_dtype="float32")
    inputs = {"b": np.random.default_rng(0).uniform(1, 2, (19, 90)).astype(np.float16)}
    assert_matches_reference(te.function([a, b, out]), device, target, inputs=inputs)


def test_an_infinity_stays_in_its_own_row(device):
    a = np.ones((18, 20), np.float16)
    a[17, 19] = np.inf
    assert_exact(product(18, 9, 20), device, inputs={"a": a, "b": np.ones((9, 20), np.float16)})


def test_gathered_rows_out_of_range_are_zero(device):
    table, rows = te.placeholder((11, 40), "float16", "table"), te.placeholder((21,), "int64", "rows")
    weight = te.placeholder((24, 40), "float16", "weight")
    module = te.function([table, rows, weight, ops.dense(ops.take(table, rows), weight)])
    schedule = assert_exact(module, device, inputs={"rows": np.array([*range(-4, 15), 2**40, -(2**63)])})
    assert labels_of(schedule) == ["matmul"] and units_of(gemm_of(schedule))[0] == "cp.async"


def test_a_scale_inside_the_sum_joins_an_operand(device):
    a, b = te.placeholder((20, 24), "float32", "a"), te.placeholder((24, 28), "float32", "b")
    scale, k = te.placeholder((24,), "float32", "scale"), te.reduce_axis(24)
    out = te.compute((20, 28), lambda i, j: te.sum(a[i, k] * b[k, j] * scale[k], k))
    assert rules_of(assert_exact(te.function([a, b, scale, out]), device)) == ["Matmul"]


def test_factors_that_do_not_vary_along_the_sum_leave_the_tensor_cores_alone(device):
    a, b = te.placeholder((20, 24), "float16", "a"), te.placeholder((28, 24), "int8", "b")
    scale, k = te.placeholder((28,), "float32", "scale"), te.reduce_axis(24)
    out = te.compute(
        (20, 28), lambda i, j: te.sum(-(a[i, k].astype("float32") * 0.5 * (b[j, k] * scale[j])), k, init=3)
    )
    assert gemm_of(assert_exact(te.function([a, b, scale, out]), device)).atom.name == "float16"


def test_two_products_in_one_block_get_the_rule(device):
    x, gate, up = (te.placeholder((24, 24), "float16", name) for name in ("x", "gate", "up"))
    k = te.reduce_axis(24)
    sums = te.comm_reducer(lambda a, b: (a[0] + b[0], a[1] + b[1]), lambda *types: [te.const(0, t) for t in types])
    both = te.compute((24, 24), lambda i, j: sums((x[i, k] * gate[j, k], x[i, k] * up[j, k]), k))
    assert rules_of(assert_exact(te.function([x, gate, up, both[0] * both[1]]), device)) == ["Matmul"]


CONVOLUTIONS = {
    "NHWC": dict(layout="NHWC", kernel_layout="HWIO", padding=1),
    "NHWC strided, dilated": dict(layout="NHWC", kernel_layout="OHWI", padding=2, stride=2, dilation=2),
    "NHWC grouped": dict(layout="NHWC", kernel_layout="HWIO", padding=1, groups=2),
    "NCHW": dict(layout="NCHW", kernel_layout="OIHW", padding=1),
    "NCHW grouped, strided": dict(layout="NCHW", kernel_layout="OIHW", padding=1, stride=2, groups=2),
}


def convolution(channels, dtype="float16", before=lambda x: x, out_dtype="float32", **options):
    sizes = {"N": 2, "C": channels, "H": 9, "W": 10}
    kernel = {"O": 48, "I": channels // options.get("groups", 1), "H": 3, "W": 3}
    x = te.placeholder([sizes[letter] for letter in options["layout"]], dtype, "x")
    w = te.placeholder([kernel[letter] for letter in options["kernel_layout"]], dtype, "w")
    return te.function([x, w, ops.conv2d(before(x), w, out_dtype=out_dtype, **options)])


@pytest.mark.parametrize("kind", CONVOLUTIONS)
@pytest.mark.parametrize("channels", [6, 32])
def test_convolutions(kind, channels, device):
    schedule = assert_exact(convolution(channels, **CONVOLUTIONS[kind]), device, free_launches(sms=1))
    assert set(rules_of(schedule)) == {"Matmul"} and gemm_of(schedule).atom.name == "float16"
    if channels == 32:
        assert "registers" not in units_of(gemm_of(schedule))
        assert ("repack" in labels_of(schedule)) == kind.startswith("NCHW")


def test_a_repack_computes_the_producers_of_a_convolution_once(device):
    schedule = assert_exact(
        convolution(20, before=lambda x: x + 1, **CONVOLUTIONS["NCHW"]), device, free_launches(sms=1)
    )
    scratch = [each.launch.writes[0] for each in planned(schedule) if each.launch.label == "repack"]
    assert [2, 11, 12, 1, 24] in [[extent.value for extent in buffer.shape] for buffer in scratch]


def test_channels_first_with_no_horizontal_taps_loads_along_pixels(device):
    x, w = te.placeholder((2, 16, 5, 3, 8), "float16", "x"), te.placeholder((24, 16, 3, 1, 1), "float16", "w")
    schedule = assert_exact(te.function([x, w, ops.conv3d(x, w, padding=(1, 0, 0))]), device)
    assert labels_of(schedule) == ["matmul"] and gemm_of(schedule).transfers.b == Transfer("cp.async", False, 16)


def test_zero_points_keep_the_tensor_cores(device):
    a, b = te.placeholder((30, 48), "uint8", "a"), te.placeholder((40, 48), "int8", "b")
    zeros, k = te.placeholder((40,), "int8", "zeros"), te.reduce_axis(48)

    def term(i, j):
        return (a[i, k].astype("int32") - 3) * (b[j, k].astype("int32") - zeros[j].astype("int32"))

    sums = te.compute((30, 40), lambda i, j: te.sum(term(i, j), k))
    requantised = ops.clip(sums // 1024 + 5, -128, 127).astype("int8")
    assert gemm_of(assert_exact(te.function([a, b, zeros, sums, requantised]), device)).atom.name == "int8"


@pytest.mark.parametrize("kind", ["NHWC", "NCHW"])
def test_a_padded_convolution_with_a_zero_point(kind, device):
    x = te.placeholder((1, 16, 16, 16), "uint8", "x")
    w = te.placeholder((3, 3, 16, 24) if kind == "NHWC" else (24, 16, 3, 3), "int8", "w")
    out = ops.conv2d(x.astype("int32") - 7, w.astype("int32"), **CONVOLUTIONS[kind])
    assert gemm_of(assert_exact(te.function([x, w, out]), device, free_launches(sms=1))).atom.name == "int8"


def test_four_bit_weights_are_unpacked_in_the_loader(device):
    x, packed = te.placeholder((5, 256), "float16", "x"), te.placeholder((72, 32), "uint32", "packed")
    scale = te.placeholder((72, 8), "float16", "scale")
    out = ops.dense(x, ops.dequantize_packed(packed, scale), out_dtype="float32")
    schedule = assert_exact(te.function([x, packed, scale, out]), device)
    assert labels_of(schedule) == ["matmul"] and gemm_of(schedule).atom.name == "float16"


def test_a_symbolic_row_count_picks_its_kernel_at_launch(device):
    dims = [{"n": n} for n in (0, 1, 2, 16, 17, 129)]
    schedule = assert_exact(product(te.var("n"), 72, 64), device, dims=dims)
    assert rules_of(schedule, {"n": 0}) == []
    assert rules_of(schedule, {"n": 1}) == ["GEMV"]
    assert rules_of(schedule, {"n": 2}) == ["Matmul"]
    large = ls.apply_default_schedule(product(te.var("n"), 4096, 4096), "sm_80")
    few, many = (gemm_of(large, {"n": n}).config.tile for n in (8, 4000))
    assert few.block_m == 16 and (many.warp_m, many.warp_n) == (64, 64)


@pytest.mark.parametrize("target", ["sm_80", free_launches(sms=16)], ids=["direct", "packed"])
def test_every_size_symbolic(target, device):
    dims = [
        dict(zip("mnk", sizes, strict=True)) for sizes in [(1, 1, 1), (5, 3, 0), (0, 4, 4), (20, 33, 70), (130, 9, 8)]
    ]
    assert_exact(product(te.var("m"), te.var("n"), te.var("k")), device, target, dims=dims)


def test_a_batch_of_short_products_with_two_rows_keeps_its_tensor_cores(device):
    a, b = te.placeholder((8, 2, 16), "float16", "a"), te.placeholder((8, 16, 64), "float16", "b")
    assert gemm_of(assert_exact(te.function([a, b, a @ b]), device)).atom.name == "float16"


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 20))])
def test_a_mask_of_taps_keeps_each_window_inside_its_picture(seed, device):
    draw = random.Random(seed)
    taps, dilation, stride = ([draw.choice(each) for _ in "HW"] for each in ((2, 3, 5, 7), (1, 1, 2, 4), (1, 1, 2)))
    padding = [(tap - 1) * step // 2 + draw.choice([1, 2]) for tap, step in zip(taps, dilation, strict=True)]
    channels, height = draw.choice([4, 8, 24, 32]), te.var("h") if seed % 2 else draw.choice([2, 7])
    x = te.placeholder((2, height, draw.choice([3, 9]), channels), "float16", "x")
    w = te.placeholder((24, *taps, channels), "float16", "w")
    y = ops.conv2d(x, w, stride, padding, dilation, layout="NHWC", kernel_layout="OHWI", out_dtype="float32")
    dims = [{"h": 1}, {"h": 6}] if seed % 2 else [None]
    assert_exact(te.function([x, w, y]), device, free_launches("sm_90a" if seed % 5 == 4 else "sm_80"), dims)
