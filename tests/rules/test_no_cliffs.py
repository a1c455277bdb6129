"""Common operators keep their rule, and work for the whole GPU, from one size to the next."""

import math

import pytest
from kernel_cases import choices_of, rules_of

import lightsched as ls
from lightsched import ops, te
from lightsched.rules.matmul.choices import Gemm
from lightsched.target.gpus import as_target

TARGETS = ("sm_75", "sm_80", "sm_86", "sm_90a")
WIDTHS = (1024, 11008, 32000, 50257, 262144)  # from a small layer to the largest vocabularies


def half(*shape, name="x"):
    return te.placeholder(shape, "float16", name)


def dense(rows, width, transposed=True):
    x, w = half(rows, 4096), half(*((width, 4096) if transposed else (4096, width)), name="w")
    return [x, w, ops.matmul(x, w, transpose_b=transposed)]


def quantised(rows, width, bits, k_axis=1, packed_axis=1):
    width = width // 32 * 32
    shape, groups = [width, width], [width, width]
    shape[k_axis] = groups[k_axis] = 4096
    shape[packed_axis] //= 32 // bits
    groups[packed_axis] //= 32
    x, packed, scale = half(rows, 4096), te.placeholder(shape, "uint32", "packed"), half(*groups, name="scale")
    w = ops.dequantize_packed(packed, scale, 1, bits=bits, axis=packed_axis, group_size=32)
    return [x, packed, scale, ops.matmul(x, w, transpose_b=k_axis == 1)]


def experts(width):
    x, packed = half(4096), te.placeholder((2, width, 512), "uint32", "packed")
    picks, k = te.placeholder((8,), "int32", "picks"), te.reduce_axis(4096)

    def product(e, n):
        field = packed[picks[e], n, k // 8] >> (k % 8 * 4).astype("uint32") & 15
        return te.sum(x[k] * field.astype("float16"), k)

    return [x, packed, picks, te.compute((8, width), product)]


def over_rows(operator, rows, columns, axis=-1):
    x = half(rows, columns)
    return [x, operator(x, axis=axis)]


def conv(width, layout):
    side = math.isqrt(width)
    x = half(*((2, side, side, 64) if layout == "NHWC" else (2, 64, side, side)))
    w = half(*((64, 3, 3, 64) if layout == "NHWC" else (64, 64, 3, 3)), name="w")
    return [x, w, ops.conv2d(x, w, padding=1, layout=layout)]


PRODUCTS = {"GEMV", "Matmul"}
CASES = {
    "gemv": (lambda n: dense(1, n), PRODUCTS),
    "gemv, K first": (lambda n: dense(1, n, transposed=False), PRODUCTS),
    "4-bit gemv": (lambda n: quantised(1, n, 4), PRODUCTS),
    "2-bit gemv, K first": (lambda n: quantised(1, n, 2, k_axis=0, packed_axis=0), PRODUCTS),
    "8-bit gemv, packed along N": (lambda n: quantised(1, n, 8, k_axis=0, packed_axis=1), PRODUCTS),
    "4-bit experts": (experts, PRODUCTS),
    "two rows": (lambda n: dense(2, n), PRODUCTS),
    "4-bit, two rows": (lambda n: quantised(2, n, 4), PRODUCTS),
    "many rows": (lambda n: dense(300, n), {"Matmul"}),
    "channels last": (lambda n: conv(n, "NHWC"), {"Matmul"}),
    "channels first": (lambda n: conv(n, "NCHW"), {"Matmul"}),
    "softmax of long rows": (lambda n: over_rows(ops.softmax, 256, n), {"Reduction"}),
    "norm of many rows": (lambda n: over_rows(ops.layer_norm, n, 768), {"Reduction"}),
    "argmax": (lambda n: over_rows(ops.argmax, 256, n), {"Reduction"}),
    "column sums": (lambda n: over_rows(ops.sum, 4096, n, axis=0), {"Reduction"}),
    "row sums": (lambda n: over_rows(ops.sum, n, 512), {"Reduction"}),
}


@pytest.mark.parametrize("case", CASES)
def test_no_size_or_target_falls_off_its_rule(case):
    make, rules = CASES[case]
    for width in WIDTHS:
        module = te.function(make(width))
        for target in map(as_target, TARGETS):
            schedule = ls.apply_default_schedule(module, target)
            working = [launch for launch in schedule.report() if launch["stages"]]
            assert {launch["rule"] for launch in working} <= rules, schedule.explain()
            assert working[0]["grid"][0] >= target.sms // 5, schedule.explain()


def grouped(rows=512):
    """Two products that share their groups of rows, as an expert's gate and up do."""
    x, ends = half(rows, 256), te.placeholder((8,), "int32", "ends")
    weights = [half(8, 256, 256, name=name) for name in ("gate", "up")]
    gate, up = (ops.grouped_mm(x, w, ends, transpose_b=True) for w in weights)
    return [x, ends, *weights, ops.silu(gate) * up]


def gated(rows):
    x, gate, up = half(rows, 256), half(512, 256, name="gate"), half(512, 256, name="up")
    return [x, gate, up, ops.silu(ops.dense(x, gate)) * ops.dense(x, up)]


def attention(head):
    q, k, v = (half(1, 2, 64, head, name=name) for name in "qkv")
    return [q, k, v, ops.attention(q, k, v)]


def residual_norm():
    x, residual = half(8, 256), half(8, 256, name="residual")
    return [x, residual, (total := x + residual), ops.rms_norm(total)]


FUSIONS = {
    "grouped": (grouped, ["Matmul", "Matmul"]),
    "gated": (lambda: gated(8), ["Matmul"]),
    "gated, one row": (lambda: gated(1), ["GEMV"]),
    "attention": (lambda: attention(64), ["Attention"]),
    "attention that is declined": (lambda: attention(1024), ["Matmul", "Reduction", "Matmul"]),
    "residual and norm": (residual_norm, ["Reduction"]),
}


@pytest.mark.parametrize("case", FUSIONS)
def test_a_rule_that_declines_changes_no_kernel_at_any_place(case):
    def never(group, target):
        return ls.rules.Decline("not mine")

    make, expected = FUSIONS[case]
    module, rules = te.function(make()), ls.rules.DEFAULT_RULES
    plain = ls.apply_default_schedule(module, "h100")
    assert rules_of(plain) == expected
    for place in range(len(rules) + 1):
        schedule = ls.apply_default_schedule(module, "h100", rules=[*rules[:place], never, *rules[place:]])
        assert (rules_of(schedule), schedule.source()) == (expected, plain.source())


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_a_grouped_product_stays_on_tensor_cores_without_combining(gpu):
    rules = [ls.rules.Matmul(combine=False), *ls.rules.DEFAULT_RULES[2:]]
    gemms = choices_of(ls.apply_default_schedule(te.function(grouped()), gpu, rules=rules), Gemm)
    assert [gemm.is_grouped and gemm.atom.uses_tensor_cores for gemm in gemms] == [True, True]
