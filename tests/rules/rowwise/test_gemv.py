"""Matrix-vector products. Small integers make every sum exact, so the values must be the reference's own."""

import attrs
import pytest
from kernel_cases import assert_exact, labels_of, rows_of, rules_of

import lightsched as ls
from lightsched import ops, te
from lightsched.target.gpus import as_target

ONE_SM = attrs.evolve(as_target("sm_80"), sms=1)  # so that small matrices are tiled as large ones are


def product(outputs, depth, dtype="float16", along_rows=True, batch=(), out_dtype="float32"):
    x = te.placeholder((*batch, 1, depth), dtype, "x")
    w = te.placeholder((*batch, outputs, depth) if along_rows else (*batch, depth, outputs), dtype, "w")
    return te.function([x, w, ops.matmul(x, w, transpose_b=along_rows, out_dtype=out_dtype, name="y")])


@pytest.mark.parametrize(
    ("options", "tile"),
    [
        ({"outputs": 64, "depth": 1096}, ("along", 4, 8)),
        ({"outputs": 67, "depth": 256, "dtype": "bfloat16", "batch": (3,)}, ("along", 4, 8)),
        ({"outputs": 5, "depth": 77, "dtype": "float32"}, ("along", 1, 1)),
        ({"outputs": 40, "depth": 512, "dtype": "int8", "out_dtype": "int32"}, ("along", 4, 16)),
        ({"outputs": 200, "depth": 264, "along_rows": False}, ("across", 8, 8)),
        ({"outputs": 36, "depth": 51, "along_rows": False, "dtype": "float32", "batch": (2, 3)}, ("across", 4, 1)),
        ({"outputs": 33, "depth": 20, "along_rows": False}, ("across", 1, 4)),
    ],
)
def test_both_axes_of_the_matrix(device, options, tile):
    schedule = assert_exact(product(**options), device, ONE_SM)
    assert rules_of(schedule) == ["GEMV"]
    chosen = rows_of(schedule)
    assert ("across" if chosen.across else "along", chosen.rows, chosen.columns) == tile


def test_the_vector_may_be_the_second_operand(device):
    w, x = te.placeholder((30, 128), "float32", "w"), te.placeholder((128,), "float32", "x")
    assert rules_of(assert_exact(te.function([w, x, ops.matmul(w, ops.relu(x))]), device)) == ["GEMV"]


@pytest.mark.parametrize(("outputs", "depth", "along_rows"), [(3, 40000, True), (16, 9000, False)])
def test_few_outputs_split_the_depth(device, outputs, depth, along_rows):
    x = te.placeholder((1, depth), "float16", "x")
    w = te.placeholder((outputs, depth) if along_rows else (depth, outputs), "float16", "w")
    bias = te.placeholder((outputs,), "float32", "bias")
    y = ops.pad(ops.relu(ops.matmul(x, w, transpose_b=along_rows, out_dtype="float32") + bias), [(2, 1)], value=5)
    schedule = assert_exact(te.function([x, w, bias, y]), device)
    assert (rules_of(schedule), labels_of(schedule)) == (["GEMV", "GEMV"], ["gemv", "merge"])


@pytest.mark.parametrize("along_rows", [True, False])
def test_symbolic_outputs_and_depth(device, along_rows):
    sizes = [(0, 8), (8, 0), (1, 1), (70, 64), (9, 131), (64, 5), (2, 30000), (8, 7001)]
    module = product(te.var("n"), te.var("k"), along_rows=along_rows)
    schedule = assert_exact(module, device, dims=[{"n": n, "k": k} for n, k in sizes])
    assert set(rules_of(schedule)) == {"GEMV"}


def test_one_token_of_a_symbolic_row_count_is_a_gemv(device):
    x, w = te.placeholder((te.var("tokens"), 64), "float16", "x"), te.placeholder((48, 64), "float16", "w")
    module = te.function([x, w, ops.pad(ops.dense(x, w, out_dtype="float32"), [(1, 1), (0, 8)])])
    schedule = assert_exact(module, device, dims=[{"tokens": 1}])
    assert rules_of(schedule, {"tokens": 1}) == ["GEMV"]


@pytest.mark.parametrize(
    ("bits", "word", "dtype", "axis", "along_rows", "arch"),
    [
        (4, "uint32", "float16", 1, True, "sm_80"),
        (4, "uint32", "float16", 0, False, "sm_75"),
        (4, "int32", "float16", 1, False, "sm_80"),
        (4, "uint8", "bfloat16", 1, True, "sm_80"),
        (8, "uint32", "float32", 1, True, "sm_80"),
    ],
)
def test_packed_weights(device, bits, word, dtype, axis, along_rows, arch):
    shape = [64, 640] if along_rows else [640, 64]
    fields = (8 if word == "uint8" else 32) // bits
    packed, scale = (
        te.placeholder([size // step if i == axis else size for i, size in enumerate(shape)], kind, name)
        for step, kind, name in ((fields, word, "packed"), (32, dtype, "scale"))
    )
    x = te.placeholder((1, 640), dtype, "x")
    w = ops.dequantize_packed(packed, scale, bits=bits, axis=axis)
    module = te.function([x, packed, scale, ops.matmul(x, w, transpose_b=along_rows, out_dtype="float32")])
    schedule = assert_exact(module, device, attrs.evolve(as_target(arch), sms=2))
    assert set(rules_of(schedule)) == {"GEMV"}
    assert " = unpack<" in schedule.source()
    assert rows_of(schedule).stages_vector == along_rows


def test_a_consumer_that_mixes_outputs_is_cut_off(device):
    x, w = te.placeholder((1, 64), "float32", "x"), te.placeholder((20, 64), "float32", "w")
    y = ops.dense(x, w)
    assert rules_of(assert_exact(te.function([x, w, y * ops.flip(y, 1)]), device)) == ["GEMV", "Fallback"]


def test_depthwise_convolution_is_no_gemv():
    x, w = te.placeholder((1, 8, 20, 20), "float16", "x"), te.placeholder((8, 1, 7, 7), "float16", "w")
    schedule = ls.apply_default_schedule(te.function([x, w, ops.conv2d(x, w, groups=8)]), "sm_80")
    assert rules_of(schedule) == ["Fallback"]
