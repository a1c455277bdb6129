import numpy as np
import pytest
from attention_cases import normal
from generators.random_attention_forms import check
from kernel_cases import rules_of
from support import machine_code, seeded

import lightsched as ls
from bench.static.sass import read_listing
from bench.workloads.catalogue import WORKLOADS
from lightsched import ops, te


@pytest.mark.parametrize("seed", seeded(4, 80))
def test_a_random_form_of_attention_matches_numpy(seed, device):
    check(seed, device)


def instructions_per_mma(name, gpu):
    (workload,) = [each for each in WORKLOADS if each.name == name]
    (listing,) = machine_code(ls.apply_default_schedule(workload.module(), gpu)).values()
    (kernel,) = read_listing(listing).values()
    return kernel.instructions_per_mma


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention_sinks", "attention_merged"])
def test_sinks_and_a_logsumexp_cost_the_main_loop_next_to_nothing(name):
    assert instructions_per_mma(name, "a100") <= 1.05 * instructions_per_mma("attention_prefill", "a100")


def normalised_late(keys, is_ranged):
    """The unnormalised result, the maximum and the total, over the keys before each query if `is_ranged`."""
    q, k, v = (
        te.placeholder((length, 16), "float16", name) for name, length in zip("qkv", (5, keys, keys), strict=True)
    )
    s, j = ops.matmul(q, k, transpose_b=True, out_dtype="float32"), te.reduce_axis(keys)

    def where(i):
        return {"where": j < i} if is_ranged else {}

    peak = te.compute((5,), lambda i: te.max(s[i, j], j, **where(i)))
    total = te.compute((5,), lambda i: te.sum(te.exp(s[i, j] - peak[i]), j, **where(i)))
    sums = te.compute((5, 16), lambda i, e: te.sum(te.exp(s[i, j] - peak[i]) * v[j, e], j, **where(i)))
    return te.function([q, k, v, sums, peak, total])


@pytest.mark.parametrize(("keys", "is_ranged"), [(0, False), (7, True)])
def test_sums_over_no_keys_are_zero(keys, is_ranged, device):
    module, inputs = normalised_late(te.var("n"), is_ranged), normal({"q": (5, 16), "k": (keys, 16), "v": (keys, 16)})
    schedule = ls.apply_default_schedule(module, "sm_80")
    assert set(rules_of(schedule, {"n": keys})) == {"Attention"}
    got = ls.compile_and_run(schedule, inputs, device=device)
    for name, want in ls.reference(module, inputs).items():
        np.testing.assert_allclose(got[name], want, rtol=1e-4, atol=1e-5)


def odd_powers(s):
    peak = ops.max(s, 1)
    return te.compute(s.shape, lambda i, j: te.select(j % 2 == 1, te.exp(s[i, j] - peak[i]), 0))


@pytest.mark.parametrize(
    "weigh",
    [
        lambda s: ops.where((p := ops.softmax(s)) > 0.1, p, 0),
        lambda s: ops.softmax(ops.softmax(s)),
        lambda s: ops.softmax(s) * s,
        lambda s: ops.softmax(s) + 0.5,
        lambda s: (p := odd_powers(s)) / (ops.sum(p, 1, keepdims=True) + 0.5),
        lambda s: (p := ops.softmax(s)) / ops.sum(p * p, 1, keepdims=True),
        lambda s: ops.softmax(s) / ops.max(-s, 1, keepdims=True),
        lambda s: ops.softmax(s) * ops.flip(ops.max(s, 1, keepdims=True), 0),
        lambda s: ops.softmax(s) * ops.max(ops.slice(s, 1, 0, 31), 1, keepdims=True),
    ],
)
def test_what_one_pass_cannot_keep_up_is_left_as_written(weigh):
    q, k, v = (te.placeholder((32, 32), "float32", name) for name in "qkv")
    module = te.function([q, k, v, ops.matmul(weigh(ops.matmul(q, k)), v)])
    assert "Attention" not in rules_of(ls.apply_default_schedule(module, "sm_80"))
