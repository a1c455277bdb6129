"""The Attention rule: what it takes and declines, decoding, paged caches, and its numerics."""

import numpy as np
import pytest
from attention_cases import (
    UNFUSED,
    assert_attends,
    attention,
    attention_of,
    exact,
    normal,
    paged,
    paged_inputs,
    shapes,
    with_sms,
)
from kernel_cases import labels_of, rules_of
from support import assert_matches_reference, slow

import lightsched as ls
from lightsched import ops, te
from lightsched.ir.expr import ONE

THREE_LAUNCHES = ["Matmul", "Reduction", "Matmul"]


def operands(queries=40, keys=72, head=32):
    return [te.placeholder((2, n, head), "float16", name) for name, n in zip("qkv", (queries, keys, keys), strict=True)]


def test_a_chain_without_the_rule_gives_three_launches():
    module = attention(shapes(256, 256, heads=4))
    assert rules_of(ls.apply_default_schedule(module, "sm_80")) == ["Attention"]
    assert rules_of(ls.apply_default_schedule(module, "sm_80", rules=UNFUSED)) == THREE_LAUNCHES


def test_a_declined_attention_gives_three_launches_that_say_why():
    report = ls.apply_default_schedule(attention(shapes(256, 256, 584, heads=4)), "sm_80").report()
    assert [launch["rule"] for launch in report] == THREE_LAUNCHES
    assert all("584, not a constant up to 576" in launch["declined"][0]["reason"] for launch in report)


def test_other_groups_never_hear_of_it():
    q, k, v = operands()
    for result in ops.softmax(ops.matmul(q, k, transpose_b=True)), ops.relu(ops.matmul(q, k, transpose_b=True)) @ v:
        report = ls.apply_default_schedule(te.function([q, k, v, result]), "sm_80").report()
        assert "Attention" not in {each["rule"] for launch in report for each in (launch, *launch["declined"])}


def test_weights_that_are_wanted_are_stored():
    q, k, v = operands()
    weights = ops.softmax(ops.matmul(q, k, transpose_b=True))
    assert rules_of(ls.apply_default_schedule(te.function([q, k, v, weights @ v]), "sm_80")) == ["Attention"]
    assert rules_of(ls.apply_default_schedule(te.function([q, k, v, weights, weights @ v]), "sm_80")) == THREE_LAUNCHES


def test_a_softmax_over_the_queries_is_not_attention():
    q, k, v = operands(72, 72)
    result = ops.softmax(ops.matmul(q, k, transpose_b=True), axis=1) @ v
    assert "Attention" not in rules_of(ls.apply_default_schedule(te.function([q, k, v, result]), "sm_80"))


TVM_FORM = """
@T.prim_func
def main(q: T.Buffer((3, 21, 16), "float16"), k: T.Buffer((3, 37, 16), "float16"), v: T.Buffer((3, 37, 16), "float16"),
         y: T.Buffer((21, 3, 16), "float16")):
    dots = T.alloc_buffer((3, 21, 37), "float16")
    scores = T.alloc_buffer((3, 21, 37), "float16")
    peak = T.alloc_buffer((3, 21), "float16")
    powers = T.alloc_buffer((3, 21, 37), "float16")
    total = T.alloc_buffer((3, 21), "float16")
    weights = T.alloc_buffer((3, 21, 37), "float16")
    mixed = T.alloc_buffer((3, 21, 16), "float16")
    for h, i, j, d in T.grid(3, 21, 37, 16):
        if d == 0:
            dots[h, i, j] = T.float16(0.0)
        dots[h, i, j] = dots[h, i, j] + q[h, i, d] * k[h, j, d]
    for h, i, j in T.grid(3, 21, 37):
        scores[h, i, j] = dots[h, i, j] / T.sqrt(T.float16(16.0))
    for h, i, j in T.grid(3, 21, 37):
        if j == 0:
            peak[h, i] = T.float16(-65504.0)
        peak[h, i] = T.max(peak[h, i], scores[h, i, j])
    for h, i, j in T.grid(3, 21, 37):
        powers[h, i, j] = T.exp(scores[h, i, j] - peak[h, i])
    for h, i, j in T.grid(3, 21, 37):
        if j == 0:
            total[h, i] = T.float16(0.0)
        total[h, i] = total[h, i] + powers[h, i, j]
    for h, i, j in T.grid(3, 21, 37):
        weights[h, i, j] = powers[h, i, j] / total[h, i]
    for h, i, d, j in T.grid(3, 21, 16, 37):
        if j == 0:
            mixed[h, i, d] = T.float16(0.0)
        mixed[h, i, d] = mixed[h, i, d] + weights[h, i, j] * v[h, j, d]
    for i, h, d in T.grid(21, 3, 16):
        y[i, h, d] = mixed[h, i, d]
"""


def test_it_takes_the_stages_that_tvm_makes_of_attention(device):
    """All of them are float16, and the maximum starts from the lowest finite number."""
    assert rules_of(assert_matches_reference(ls.parse(TVM_FORM), device, "sm_80")) == ["Attention"]


@pytest.mark.parametrize(
    ("dtype", "target", "head"),
    [
        ("float16", "sm_80", 64),
        ("float32", "sm_80", 16),
        slow("bfloat16", "sm_90a", 128),
        slow("float16", "sm_75", 64),
        slow("bfloat16", "sm_75", 32),
        slow("bfloat16", "sm_120", 256),
    ],
)
def test_its_error_is_no_more_than_the_unfused_forms(dtype, target, head, device):
    sizes = shapes(72, 200, head)
    module, inputs = attention(sizes, dtype), normal(sizes, dtype)

    def error(rules):
        (got,) = ls.compile_and_run(
            ls.apply_default_schedule(module, target, rules=rules), inputs, device=device
        ).values()
        return np.linalg.norm(got.astype(float) - exact(**inputs))

    assert ls.apply_default_schedule(module, target).workspace_bytes() == 0
    # At real sizes the unfused products have tiles enough, and sum in order too.
    assert error(None) <= 1.1 * error([ls.rules.Matmul(split_k=False), *UNFUSED[1:]])


def test_float32_takes_tensor_cores_only_with_tf32(device):
    module = attention(shapes(20, 70, 24), "float32", is_causal=True)
    assert attention_of(ls.apply_default_schedule(module, "sm_80")).atom.name == "fma"
    assert attention_of(assert_matches_reference(module, device, "sm_80", tf32=True)).atom.name == "tf32"


def test_scores_of_any_size_and_rows_that_see_nothing(device):
    sizes = shapes(20, 70, 16)
    inputs = normal(sizes) | {"mask": np.random.default_rng(0).random((20, 70)) < 0.7}
    inputs["mask"][3], inputs["mask"][4, :66] = False, False
    schedule = ls.apply_default_schedule(attention(sizes, mask=((20, 70), "bool")), "sm_80")
    for factor in 0, 1, 100, 10_000:
        scaled = inputs | {name: inputs[name] * np.float16(factor) for name in "qk"}
        assert_attends(schedule, scaled, exact(**scaled), device)
    inputs["k"][0, 0, 5, 0] = np.nan  # which spoils just the rows that see it
    assert_attends(schedule, inputs, exact(**inputs), device)


def position(i):
    return i.astype("int64")


@pytest.mark.parametrize(
    ("addend", "width"),
    [
        (lambda i, j: te.select(te.abs(position(i) - position(j)) > 3, -np.inf, te.const(0, "float32")), 3),
        (lambda i, j: (1 - (te.abs(i - j) <= 9).astype("float16")) * -65504, 9),
        (lambda i, j: (i != j).astype("int64").astype("float32") * -1e9, 0),
    ],
    ids=["too far", "one less the flag", "a flag times a number"],
)
def test_masks_written_in_other_ways_skip_keys_too(addend, width, device):
    sizes = shapes(70, 70, 16)
    tensors, inputs = [te.placeholder(shape, "float16", name) for name, shape in sizes.items()], normal(sizes)
    module = te.function([*tensors, ops.attention(*tensors, te.compute((70, 70), addend))])
    want = exact(**inputs, mask=abs(np.arange(70)[:, None] - np.arange(70)) <= width)
    assert assert_attends(ls.apply_default_schedule(module, "sm_80"), inputs, want, device).skips_keys


@pytest.mark.parametrize("target", ["sm_80", slow("sm_75"), slow("sm_90a")])
def test_decoding_packs_the_heads_and_splits_the_keys(target, device):
    sizes = shapes(1, 1100, 32, heads=8, kv_heads=2)
    schedule, inputs = ls.apply_default_schedule(attention(sizes), target), normal(sizes)
    choices = assert_attends(schedule, inputs, exact(**inputs), device)
    assert (choices.batch.value, choices.rows.value, choices.config.tile.block_m) == (2, 4, 16)
    assert choices.splits.value > 4 and labels_of(schedule) == ["attention", "merge"]


@pytest.mark.parametrize("target", ["sm_80", slow("sm_90a")])
def test_one_build_serves_any_batch_and_lengths(target, device):
    b, m, n = map(te.var, "bmn")
    schedule = ls.apply_default_schedule(attention(shapes(m, n, 16, batch=b, heads=2, kv_heads=1)), target)
    for batch, queries, keys in (2, 1, 700), (1, 1, 9), (1, 35, 130), (1, 9, 2100), (2, 3, 0), (1, 40, 0):
        inputs = normal(shapes(queries, keys, 16, batch=batch, heads=2, kv_heads=1))
        dims = {"b": batch, "m": queries, "n": keys}
        choices = assert_attends(schedule, inputs, exact(**inputs), device, dims)
        assert (choices.config.tile.block_m == 16) == (2 * queries <= 16)
        assert ("merge" in labels_of(schedule, dims)) == (keys >= 600)


@pytest.mark.parametrize("target", ["sm_80", slow("sm_75"), slow("sm_90a")])
def test_decoding_from_a_paged_cache(target, device):
    layout = (1, 4, 2, 32, 16, 36)
    schedule = ls.apply_default_schedule(paged(4, *layout), with_sms(target, 16))
    choices = assert_attends(schedule, *paged_inputs([0, 5, 576, 333], *layout), device)
    assert choices.skips_keys and choices.splits is not ONE and len(schedule.report()) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([(4, 8), (6, 16), (6, 8)], "head sizes"),
        ([(4, 8), (6, 8), (5, 8)], "lengths"),
        ([(4, 5, 8), (3, 6, 8), (3, 6, 8)], "do not divide"),
        ([(4, 8), (6, 8), (6, 8), (4, 5)], "the mask must"),
    ],
)
def test_the_operator_names_what_does_not_fit(arguments, message):
    with pytest.raises(ls.Error, match=message):
        ops.attention(*(te.placeholder(shape, "float16") for shape in arguments))
