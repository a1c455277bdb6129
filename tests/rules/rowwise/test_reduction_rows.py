"""Softmax and the norms: several passes over a row in one launch."""

import re

import attrs
import numpy as np
import pytest
from generators import random_reductions
from kernel_cases import assert_exact, choices_of, free_launches, planned, rows_of, rules_of
from support import assert_matches_reference, machine_code

import lightsched as ls
from lightsched import ops, te
from lightsched.rules.rowwise.launches import SplitPass
from lightsched.target.gpus import as_target


def applying(operator, shape, dtype="float32", **options):
    x = te.placeholder(shape, dtype, "x")
    return te.function([x, operator(x, **options)])


@pytest.mark.parametrize(
    ("operator", "shape", "axis", "dtype", "in_registers"),
    [
        (ops.softmax, (70, 5), 1, "float32", "all"),
        (ops.softmax, (3, 5000), 1, "float16", "all"),
        (ops.softmax, (2, 9001), 1, "float32", "none"),
        (ops.softmax, (2, 37, 24), 1, "bfloat16", "all"),
        (ops.softmax, (2100, 16), 0, "float16", "none"),
        (ops.log_softmax, (5, 3, 12), (0, 2), "float64", "all"),
        (ops.layer_norm, (9, 6, 20), (1, 2), "float16", "all"),
        (ops.rms_norm, (50, 12), 0, "float32", "all"),
    ],
)
def test_one_launch_over_any_axis(device, operator, shape, axis, dtype, in_registers):
    schedule = assert_matches_reference(applying(operator, shape, dtype, axis=axis), device)
    assert rules_of(schedule) == ["Reduction"]
    assert rows_of(schedule).in_registers == in_registers


def test_group_and_instance_norm_with_their_consumers(device):
    x = te.placeholder((2, 12, 6, 8), "float16", "x")
    weight, bias = te.placeholder((12,), "float16", "weight"), te.placeholder((12,), "float16", "bias")
    for normed in (ops.silu(ops.group_norm(x, 3, weight, bias)), ops.instance_norm(x, weight, bias) + x):
        schedule = assert_matches_reference(te.function([x, weight, bias, normed]), device, "sm_75")
        assert rules_of(schedule) == ["Reduction"]


def test_statistics_a_prologue_and_the_result_are_all_stored(device):
    x, residual = te.placeholder((10, 96), "float32", "x"), te.placeholder((10, 96), "float32", "residual")
    both = x + residual
    top = ops.max(both, 1, keepdims=True)
    total = ops.sum(both - top, 1, keepdims=True)
    module = te.function([x, residual, top, total * 2, ops.reshape(both * total, (40, 24))])
    assert rules_of(assert_exact(module, device)) == ["Reduction"]


def test_a_later_pass_may_index_by_an_earlier_result(device):
    x = te.placeholder((6, 200), "float32", "x")
    best, k = ops.argmax(x, 1), te.reduce_axis(200)
    shifted = te.compute((6,), lambda i: te.sum(x[i, (k + best[i]) % 200] * x[i, k], k))
    marked = te.compute((6, 200), lambda i, j: te.select(best[i] == j, shifted[i], x[i, best[i]]))
    assert rules_of(assert_exact(te.function([x, marked]), device)) == ["Reduction"]


def test_masked_rows_give_what_the_reference_gives(device):
    values = np.zeros((4, 64), np.float16)
    values[1, 16:], values[2], values[3, 9] = -np.inf, -np.inf, np.nan
    assert_exact(applying(ops.softmax, values.shape, "float16"), device, inputs={"x": values})


@pytest.mark.parametrize("axis", [0, 1])
def test_one_launch_at_every_symbolic_size(device, axis):
    module = applying(ops.softmax, (te.var("m"), te.var("n")), axis=axis)
    schedule = ls.apply_default_schedule(module, "sm_80")
    for m, n in [(0, 4), (4, 0), (1, 1), (70, 3), (5, 132), (2, 9000), (1, 4500 + 1), (700, 8)]:
        inputs = {"x": np.random.default_rng(0).normal(size=(m, n)).astype(np.float32)}
        (got,), (want,) = (
            ls.compile_and_run(schedule, inputs, device=device).values(),
            ls.reference(module, inputs).values(),
        )
        np.testing.assert_allclose(got, want, rtol=1e-5)
        assert len(schedule.report({"m": m, "n": n})) <= 1


def test_a_consumer_that_mixes_rows_is_cut_off(device):
    x = te.placeholder((40, 40), "float32", "x")
    normed = ops.softmax(x)
    mixed = te.compute((40, 40), lambda i, j: normed[i, j] + normed[j, i], "mixed")
    first, second = planned(assert_matches_reference(te.function([x, mixed]), device))
    assert (first.rule, second.rule, second.stages[-1]) == ("Reduction", "Fallback", "mixed")
    assert any("'mixed'" in reason for _, reason in first.declined)


def test_a_large_transposed_result_is_cut_off_but_one_with_whole_rows_is_not():
    x = te.placeholder((8, 196, 768), "float16", "x")
    for order, rules in (((0, 2, 1), ["Reduction", "Fallback"]), ((1, 0, 2), ["Reduction"])):
        module = te.function([x, ops.relu(ops.transpose(ops.layer_norm(x), order))])
        assert rules_of(ls.apply_default_schedule(module, "sm_80")) == rules


def test_a_few_very_long_rows_use_the_whole_gpu():
    schedule = ls.apply_default_schedule(applying(ops.softmax, (2, 2**22)), "sm_80")
    assert [launch["grid"][0] >= 100 for launch in schedule.report()] == [True, True, True]


def test_a_softmax_over_a_vocabulary_is_split_while_the_batch_is_small(device):
    module = applying(ops.softmax, (te.var("batch"), 128256))
    schedule = assert_matches_reference(module, device, dims={"batch": 1})
    assert [launch["grid"][0] >= 16 for launch in schedule.report({"batch": 1})] == [True] * 3
    assert [len(schedule.report({"batch": batch})) for batch in (0, 16, 64)] == [0, 3, 1]


def spread_case(seed, device, monkeypatch):
    """Random reductions over few long rows, where launches cost nothing. Returns whether the passes were split."""
    target = attrs.evolve(free_launches(sms=24), threads_per_block=(32, 64, 200)[seed % 3])
    monkeypatch.setattr(random_reductions, "EXTENTS", (1, 2, 3, 8, 12, 1031, 2100, 4099, 6144))
    monkeypatch.setattr(random_reductions.Function, "target", lambda self: target)
    schedule = random_reductions.check_reductions(seed, device)
    return bool(choices_of(schedule, SplitPass, random_reductions.Function(seed).dims))


@pytest.mark.parametrize("seed", [21, 22, 81, 86, 90, 98])
def test_random_passes_over_split_rows(seed, device, monkeypatch):
    assert spread_case(seed, device, monkeypatch)


@pytest.mark.slow
def test_more_random_passes_over_split_rows(device, monkeypatch):
    assert sum(spread_case(seed, device, monkeypatch) for seed in range(150)) >= 15


@pytest.mark.parametrize(
    ("shape", "dtype", "norm"),
    [
        ((2, 40, 4, 6), "float16", ops.layer_norm),
        ((1, 12, 7, 7), "float32", ops.softmax),
        ((te.var("n"), 36, 2, 10), "bfloat16", ops.rms_norm),
    ],
)
def test_a_norm_behind_a_permute_transposes_in_registers(device, shape, dtype, norm):
    x, residual = te.placeholder(shape, dtype, "x"), te.placeholder(shape, dtype, "residual")
    module = te.function([x, residual, norm(ops.transpose(x + residual, (0, 2, 3, 1)))])
    schedule = assert_matches_reference(module, device, dims={"n": 3})
    assert rules_of(schedule) == ["Reduction"] and rows_of(schedule).transposes


def permuted_case(seed, device):
    """Two passes over the channels of a random tensor, stored channels last. Returns whether threads transposed."""
    random = np.random.default_rng(seed)
    dtype, sizes = ("float16", "float32", "int8")[seed % 3], random.choice([2, 3, 4, 8, 12, 20, 40], 3).tolist()
    x = te.placeholder([te.var(f"n{i}") if random.random() < 0.2 else size for i, size in enumerate(sizes)], dtype, "x")
    last = ops.transpose(x, (0, 2, 1))
    below = last - ops.max(last, axis=2, keepdims=True)
    outputs = {"out": below - ops.min(below, axis=2, keepdims=True), **({"twice": x + x} if seed % 2 else {})}
    schedule = ls.apply_default_schedule(te.function({"x": x, **outputs}), "sm_80")
    values = random.integers(-30, 30, sizes).astype(dtype)
    got = ls.compile_and_run(schedule, {"x": values}, device=device)
    np.testing.assert_array_equal(got["out"], (values - values.min(1, keepdims=True)).transpose(0, 2, 1))
    np.testing.assert_array_equal(got.get("twice", 2 * values), 2 * values)
    return rows_of(schedule, {f"n{i}": size for i, size in enumerate(sizes)}).transposes


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 60), marks=pytest.mark.slow)])
def test_random_passes_behind_a_permute(seeds, device):
    assert sum(permuted_case(seed, device) for seed in seeds) >= len(seeds) / 3


@pytest.mark.parametrize("shape", [(32, 96, 56, 56), (32, 768, 7, 7), (8, 1024, 16, 16)])
def test_a_large_norm_behind_a_permute_is_one_launch_of_vector_stores(shape):
    x, weight = te.placeholder(shape, "float16", "x"), te.placeholder(shape[1:2], "float16", "weight")
    module = te.function([x, weight, ops.layer_norm(ops.transpose(x, (0, 2, 3, 1)), weight, weight)])
    (code,) = machine_code(ls.apply_default_schedule(module, "sm_80")).values()
    assert set(re.findall(r"STG\S*|STL", code)) == {"STG.E.128"}


def test_a_small_block_limit_is_kept(device):
    target = attrs.evolve(as_target("sm_80"), threads_per_block=64)
    (launch,) = assert_matches_reference(applying(ops.layer_norm, (3, 6000)), device, target).report()
    assert launch["rule"] == "Reduction" and launch["block"][0] == 64


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_shared_divisor_gives_the_bits_of_a_division(device, dtype):
    random = np.random.default_rng(0)
    special = np.array([0, -0.0, np.inf, -np.inf, np.nan, 3.4e38, 1e38, 1e-45, -1e-39, 1, 3], np.float32)
    any_bits = random.integers(0, 2**32, 245, np.uint32).view(np.float32)
    values = np.concatenate([special, any_bits, random.normal(size=256).astype(np.float32)])
    a, b = te.placeholder((512,), "float32", "a"), te.placeholder((512, 1), "float32", "b")
    divisor = ops.max(ops.broadcast_to(b, (512, 512)), 1)
    quotients = te.compute((512, 512), lambda i, j: (a[j] / divisor[i]).astype(dtype), "y")
    schedule = ls.apply_default_schedule(te.function([a, b, quotients]), "sm_80")
    assert "(corrected_quotient(" in schedule.source()
    got = ls.compile_and_run(schedule, {"a": values, "b": values[:, None]}, device=device)["y"]
    with np.errstate(all="ignore"):
        got, want = got.astype(np.float32), (values / values[:, None]).astype(got.dtype).astype(np.float32)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))
