"""Consumers that Matmul inlines, and those at which it has the group cut."""

import pytest
from kernel_cases import (
    assert_exact,
    free_launches,
    gemm_of,
    labels_of,
    rules_of,
    shape_of,
)
from support import assert_matches_reference

import lightsched as ls
from lightsched import ops, te


def after_product(consume, depth=40, rows=36):
    a, b = te.placeholder((rows, depth), "float16", "a"), te.placeholder((depth, 48), "float16", "b")
    extra = te.placeholder((rows, 48), "float32", "extra")
    outputs = consume(ops.matmul(a, b, out_dtype="float32"), extra)
    return te.function([a, b, extra, *(outputs if isinstance(outputs, list | tuple) else [outputs])])


INLINED = {
    "residual and cast": lambda y, e: ops.relu(y + e).astype("float16"),
    "transpose": lambda y, e: ops.transpose(y + e),
    "reshape across rows": lambda y, e: ops.reshape(y, (54, 32)),
    "heads": lambda y, e: ops.transpose(ops.reshape(y, (2, 18, 6, 8)), (0, 2, 1, 3)),
    "strided slice": lambda y, e: ops.slice(ops.slice(y, 0, 1, 30, 2), 1, 2, 47, 3),
    "flip": lambda y, e: ops.flip(y),
    "pad": lambda y, e: ops.pad(y, [(2, 3), (8, 16)], -3.5),
    "work after a pad": lambda y, e: ops.transpose(ops.pad(y, [(1, 0), (0, 3)], 1)) * 2 + 1,
    "reshape after a pad": lambda y, e: ops.reshape(ops.pad(y, [(2, 2), (1, 1)], 7), (25, 80)),
    "slice of the border alone": lambda y, e: [y, ops.slice(ops.pad(y, [(4, 0), (0, 0)], 7), 0, 0, 3)],
    "concat": lambda y, e: ops.concat([e, y, e * 2], 1),
    "two uses of one element": lambda y, e: y * ops.relu(y + 1),
    "split": lambda y, e: ops.split(y, 3, 1),
    "the sum and its consumer": lambda y, e: [y, ops.transpose(ops.relu(y))],
    "causal mask": lambda y, e: te.compute(y.shape, lambda i, j: te.if_then_else(j <= i, y[i, j], -9.0)),
}


@pytest.mark.parametrize("kind", INLINED)
def test_consumers_run_in_the_matmul_launch(kind, device):
    assert labels_of(assert_exact(after_product(INLINED[kind]), device)) == ["matmul"]


def test_the_contiguous_axis_of_a_transposed_output_becomes_the_columns():
    schedule = ls.apply_default_schedule(after_product(lambda y, e: ops.transpose(y)), "sm_80")
    assert shape_of(gemm_of(schedule)) == (48, 36, 40) and gemm_of(schedule).transfers.store_width == 4


DECLINED = {
    "mirror": lambda y, e: te.compute((36, 36), lambda i, j: y[i, j] + y[j, i], "culprit"),
    "three": lambda y, e: te.compute((36, 16), lambda i, j: y[i, j] * y[i, j + 16] + y[i, j + 32], "culprit"),
    "upsample": lambda y, e: te.compute((36, 96), lambda i, j: y[i, j // 2], "culprit"),
    "index from data": lambda y, e: te.compute((36,), lambda i: y[i, e[i, 0].astype("int32")], "culprit"),
}


@pytest.mark.parametrize("kind", DECLINED)
def test_a_consumer_that_cannot_be_inlined_is_cut_off_and_named(kind, device):
    schedule = assert_exact(after_product(lambda y, e: DECLINED[kind](ops.relu(y), e) + 1), device)
    product, rest = schedule.report()
    assert (product["rule"], product["stages"]) == ("Matmul", ["matmul", "relu"])
    assert (rest["rule"], rest["stages"][0]) == ("Fallback", "culprit")
    assert gemm_of(schedule).atom.uses_tensor_cores
    for launch in (product, rest):
        assert launch["declined"][0]["rule"] == "Matmul" and "'culprit'" in launch["declined"][0]["reason"]


def test_a_split_applies_the_initial_value_the_epilogue_and_the_border_once(device):
    a, b = te.placeholder((20, 2000), "float16", "a"), te.placeholder((24, 2000), "float16", "b")
    k = te.reduce_axis(2000)
    y = te.compute((20, 24), lambda i, j: te.sum(a[i, k].astype("float32") * b[j, k], k, init=2.5))
    schedule = assert_exact(
        te.function([a, b, ops.pad(ops.relu(y), [(1, 1), (0, 2)], 4)]), device, free_launches(sms=6)
    )
    assert labels_of(schedule) == ["matmul", "finish"]


def test_a_pad_of_no_rows_is_all_border(device):
    module = after_product(lambda y, e: ops.pad(y, [(1, 2), (0, 0)], 5), rows=te.var("n"))
    assert_exact(module, device, dims=[{"n": 0}, {"n": 1}, {"n": 19}])


def test_a_float16_result_is_rounded_before_its_consumer_reads_it(device):
    a, b = te.placeholder((16, 4096), "float16", "a"), te.placeholder((4096, 16), "float16", "b")
    out = ops.matmul(a * a + 1, b * b).astype("float32") - 24000  # float16 is in steps of 16 there
    assert_exact(te.function([a, b, out]), device)


def test_attention_as_plain_stages(device):
    q, k, v = (te.placeholder((3, 21, 16), "float16", name) for name in "qkv")
    out = ops.matmul(ops.softmax(ops.matmul(q, k, transpose_b=True) * 0.25), v)
    schedule = assert_matches_reference(te.function([q, k, v, out]), device, rules=ls.rules.DEFAULT_RULES[1:])
    assert rules_of(schedule) == ["Matmul", "Reduction", "Matmul"]


def test_accumulating_in_place(device):
    module = ls.parse("""
@T.prim_func
def main(a: T.Buffer((20, 24), "float16"), b: T.Buffer((24, 40), "float16"), c: T.Buffer((20, 40), "float32")):
    for i, j, k in T.grid(20, 40, 24):
        with T.block("update"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            c[vi, vj] += T.Cast("float32", a[vi, vk]) * T.Cast("float32", b[vk, vj])
""")
    assert rules_of(assert_exact(module, device)) == ["Matmul"]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_conv_bias_relu_pad_is_one_launch(dtype, device):
    x, w = te.placeholder((1, 17, 9, 15), dtype, "x"), te.placeholder((40, 17, 2, 2), dtype, "w")
    bias = te.placeholder((40,), dtype, "bias")
    out = ops.pad(ops.relu(ops.bias_add(ops.conv2d(x, w), bias)), [(0, 0), (0, 0), (0, 1), (0, 1)], name="pad_output")
    (launch,) = assert_exact(te.function([x, w, bias, out]), device).report()
    assert launch["rule"] == "Matmul" and "pad_output" in launch["stages"]
