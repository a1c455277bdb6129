"""Masks that come as data: what their summaries skip, who shares them, and how masks are modelled."""

import numpy as np
import pytest
from attention_cases import assert_attends, attention, exact, normal, shapes, with_sms
from generators.random_masks import check
from support import compile_schedule, seeded, slow

import lightsched as ls
from lightsched import ops, te
from lightsched.tools.profile import profile


def summaries(schedule):
    return sum(note.startswith("finds the keys") for launch in schedule.report() for note in launch["notes"])


def share_of_mmas(module, inputs, arch):
    record = profile(ls.apply_default_schedule(module, with_sms(arch, 2)), inputs, blocks=32)[-1]
    assert record["sampled_blocks"] == record["blocks"]
    return record["mma_executed_over_needed"]


@pytest.mark.parametrize("seed", seeded(2, 60))
def test_a_random_mask_matches_numpy(seed, device):
    check(seed, device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "hidden"), [("sm_80", False), ("sm_90a", False), ("sm_80", -np.inf), ("sm_90a", -65504)]
)
def test_a_causal_mask_tensor_skips_nearly_half(arch, hidden):
    sizes, seen = shapes(2048, 2048), np.tri(2048, dtype=bool)
    mask = seen if hidden is False else np.where(seen, 0, hidden).astype("float16")
    module = attention(sizes, mask=(mask.shape, mask.dtype.name))
    assert 0.5 < share_of_mmas(module, normal(sizes) | {"mask": mask}, arch) <= 0.55


@pytest.mark.parametrize("arch", ["sm_80", slow("sm_90a")])
def test_a_gap_between_seen_keys_is_skipped(arch):
    sizes, mask = shapes(128, 1024), np.isin(np.arange(1024) // 128, (0, 5))
    assert share_of_mmas(attention(sizes, mask=((1024,), "bool")), normal(sizes) | {"mask": mask}, arch) == 0.25


def test_layers_share_one_summary(device):
    sizes = shapes(8, 512, 16)
    q, k, v = (te.placeholder(shape, "float16", name) for name, shape in sizes.items())
    mask = te.placeholder((8, 512), "float16", "mask")

    def layer(x):
        return ops.softmax(ops.matmul(x, k, transpose_b=True) * 0.25 + mask) @ v

    assert summaries(ls.apply_default_schedule(te.function([q, k, v, mask, layer(q)]), "sm_80")) == 0
    schedule = ls.apply_default_schedule(te.function([q, k, v, mask, layer(layer(layer(q)))]), with_sms("sm_80", 1))
    assert summaries(schedule) == 1
    inputs = normal(sizes) | {"mask": np.where(np.tri(8, 512, 100), 0, -65504).astype("float16")}
    want = inputs["q"]
    for _ in range(3):
        want = exact(**inputs | {"q": want})
    np.testing.assert_allclose(*ls.compile_and_run(schedule, inputs, device=device).values(), want, atol=2e-3)


def test_a_bias_for_each_head_has_no_summary():
    module = attention(shapes(512, 512, heads=4), mask=((1, 4, 512, 512), "float16"))
    assert summaries(ls.apply_default_schedule(module, "sm_80")) == 0


@pytest.mark.slow
def test_a_finite_mask_hides_nothing_that_a_bias_may_lift(device):
    sizes = shapes(4, 512, 16, heads=2)
    q, k, v = (te.placeholder(shape, "float16", name) for name, shape in sizes.items())
    mask, bias = te.placeholder((512,), "float32", "mask"), te.placeholder((1, 2, 4, 512), "float32", "bias")
    module = te.function([q, k, v, mask, bias, ops.attention(q, k, v, mask + bias)])
    arrays = {
        "mask": np.where(np.arange(512) < 9, 0, -1e5).astype("float32"),
        "bias": np.zeros((1, 2, 4, 512), "float32"),
    }
    arrays["bias"][0, 1, :, 400] = 2e5
    inputs, schedule = normal(sizes), ls.apply_default_schedule(module, "sm_80")
    assert_attends(schedule, inputs | arrays, exact(**inputs, mask=arrays["mask"] + arrays["bias"]), device)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_a_summary_spills_nothing(gpu):
    module = attention(shapes(2048, 2048, 128, batch=2, heads=32, kv_heads=8), mask=((2, 1, 2048, 2048), "bool"))
    for compiled in compile_schedule(ls.apply_default_schedule(module, gpu)).values():
        assert "(C75" not in compiled.log and compiled.resources.spill_bytes == 0


def modelled(modify):
    q, k, v = (te.placeholder((48, 8192, 64), "float16", name) for name in "qkv")
    dots = ops.matmul(q, k, transpose_b=True)
    scores = te.compute(dots.shape, lambda h, i, j: modify(dots[h, i, j].astype("float32"), i, j))
    (launch,) = ls.apply_default_schedule(
        te.function([q, k, v, ops.softmax(scores).astype("float16") @ v]), "h100"
    ).report()
    return launch["modelled_us"]


def test_the_model_follows_the_mask_and_the_work_on_a_score():
    def window(width):
        def hide(score, i, j):
            behind = i.astype("int64") - j.astype("int64")
            return te.select((behind >= 0) & (behind < width), score, -np.inf)

        return modelled(hide)

    full = modelled(lambda score, i, j: score)
    assert full / 32 < window(128) < full / 8 and 0.5 * full < window(8192) < 0.6 * full
    assert modelled(lambda score, i, j: te.tanh(score / 30) * 30) > 1.3 * full
