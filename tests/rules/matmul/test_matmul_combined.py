"""Horizontal fusion, gated epilogues and grouped GEMMs: products that one launch runs where several would."""

import numpy as np
import pytest
from generators import random_combined
from kernel_cases import assert_exact, choices_of, gemm_of, rules_of
from support import seeded

import lightsched as ls
from lightsched import ops, te
from lightsched.rules.matmul.choices import Gemm
from lightsched.tools.inputs import random_inputs
from lightsched.tools.profile import profile


def half(*shape, name="x"):
    return te.placeholder(shape, "float16", name)


@pytest.mark.parametrize("seed", seeded(8, 200))
def test_random_products_match_numpy(seed, device):
    random_combined.check(seed, device)


def gated(rows, width=14336, depth=4096):
    x, gate, up = half(rows, depth), half(width, depth, name="gate"), half(width, depth, name="up")
    return te.function([x, gate, up, ops.silu(ops.dense(x, gate)) * ops.dense(x, up)])


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_few_rows_are_one_launch_and_many_keep_their_tensor_maps(gpu):
    schedule = ls.apply_default_schedule(gated(te.var("rows")), gpu)
    assert rules_of(schedule, {"rows": 1}) == ["GEMV"] and schedule.workspace_bytes({"rows": 1}) == 0
    assert gemm_of(schedule, {"rows": 16}).joins and gemm_of(schedule, {"rows": 16}).is_gated
    if gpu == "h100":
        assert [gemm.transfers.b.unit[:3] for gemm in choices_of(schedule, Gemm, {"rows": 8192})] == ["TMA"]


def test_the_way_back_keeps_products_apart():
    way_back = ls.rules.Matmul(combine=False)
    for rules in [way_back], [way_back, *ls.rules.DEFAULT_RULES]:
        assert rules_of(ls.apply_default_schedule(gated(8, 64, 64), "sm_80", rules=rules)) == ["Matmul", "Matmul"]


def test_a_product_that_needs_the_other_is_not_fused_horizontally(device):
    x, w = half(64, 64), half(64, 64, name="w")
    first = ops.clip(ops.dense(x, w), -2, 2)
    assert len(assert_exact(te.function([x, w, first, ops.dense(x, first)]), device).report()) == 2


@pytest.mark.parametrize("rows", [1, 5])
def test_products_fuse_horizontally_though_only_some_are_rounded(rows, device):
    x, w, v = half(rows, 64), half(32, 64, name="w"), half(48, 64, name="v")
    module = te.function([x, w, v, ops.matmul(x, w, False, True), ops.matmul(x, v, False, True, "float32")])
    assert len(assert_exact(module, device).report()) == 1


@pytest.mark.parametrize("rows", [1, 5])
def test_a_rotation_of_part_of_each_head_joins_its_product(rows, device):
    x, w = half(rows, 32), half(64, 32, name="w")
    part, rest = ops.split(ops.reshape(ops.dense(x, w), (rows, 2, 32)), 2, axis=2)
    low, high = ops.split(part, 2, axis=2)
    rotated = ops.concat([part + ops.concat([-high, low], 2), rest], 2)
    assert len(assert_exact(te.function([x, w, rotated]), device).report()) == 1


def experts(rows, groups, width, depth):
    x, w, ends = half(rows, depth), half(groups, width, depth, name="w"), te.placeholder((groups,), "int32", "ends")
    return te.function([x, w, ends, ops.grouped_mm(x, w, ends, transpose_b=True)])


@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize(("rows", "groups"), [(16, 8), (8192, 8), (32768, 128)])
def test_a_grouped_product_runs_on_tensor_cores(rows, groups, gpu):
    schedule = ls.apply_default_schedule(experts(rows, groups, 1536, 2048), gpu)
    assert gemm_of(schedule).is_grouped and gemm_of(schedule).atom.uses_tensor_cores
    assert set(rules_of(schedule)) == {"Matmul"}


def test_a_few_tokens_read_only_their_own_experts():
    module = experts(6, 16, 128, 256)
    inputs = random_inputs(module.function(), {}) | {"ends": np.repeat([0, 2, 6], [3, 9, 4]).astype("int32")}
    (record,) = profile(ls.apply_default_schedule(module, "sm_80"), inputs, blocks=1000)
    assert 2 * 128 * 256 * 2 <= record["bytes"] < 5 * 128 * 256 * 2


@pytest.mark.parametrize(
    ("shapes", "message"),
    [([(4, 8), (8, 3), (2,)], "a stack"), ([(4, 8), (2, 9, 3), (2,)], "inner"), ([(4, 8), (2, 8, 3), (3,)], "groups")],
)
def test_the_operator_names_what_does_not_fit(shapes, message):
    with pytest.raises(ls.Error, match=message):
        ops.grouped_mm(half(*shapes[0]), half(*shapes[1]), te.placeholder(shapes[2], "int32"))
