"""The record of rates, and the ranking that rules share."""

import pickle

import attrs
import pytest
from attention_cases import attention, attention_of, shapes

import lightsched as ls
from lightsched import ops, te
from lightsched.target.gpus import as_target


def dense(m, n, k):
    x, w = te.placeholder((m, k), "float16", "x"), te.placeholder((n, k), "float16", "w")
    return te.function([x, w, ops.dense(x, w)])


def times(module, target, dims=None, **options):
    return [launch["modelled_us"] for launch in ls.apply_default_schedule(module, target, **options).report(dims)]


def test_calibrated_costs_steer_the_plan_and_are_pickled_with_the_target():
    slow_launches = attrs.evolve(as_target("a100"), costs={"launch_seconds": 1e-3})
    assert pickle.loads(pickle.dumps(slow_launches)) == slow_launches != as_target("a100")
    assert len(times(dense(64, 64, 16384), "a100")) == 2
    (unsplit,) = times(dense(64, 64, 16384), slow_launches)
    assert 1000 < unsplit < 2000


@pytest.mark.parametrize(("costs", "cause"), [({"barier": 1}, "barier"), ({"barrier": -1}, "barrier must"), (3, "map")])
def test_bad_costs_are_refused(costs, cause):
    with pytest.raises(ls.Error, match=cause):
        attrs.evolve(as_target("a100"), costs=costs)


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_an_attention_is_rated_by_the_keys_that_it_visits(gpu):
    sizes = shapes(4096, 4096, 128, heads=32)
    (full,), (causal,) = (times(attention(sizes, is_causal=each), gpu) for each in (False, True))
    assert 0.5 < causal / full < 0.6
    assert 0.6 < 4 * 32 * 4096**2 * 128 / (full * 1e-6) / as_target(gpu).tensor_flops < 0.8


@pytest.mark.parametrize("batch", [1, 256])
def test_an_attention_for_any_batch_is_rated_near_the_one_for_each(batch):
    general, own = (attention(shapes(128, 128, batch=each, heads=12)) for each in (te.var("b"), batch))
    assert sum(times(general, "a100", {"b": batch})) < 1.15 * sum(times(own, "a100"))


def test_costs_steer_an_attention_too():
    decoding, prefill = attention(shapes(1, 8192, 128, heads=8)), attention(shapes(4096, 4096, 128, heads=32))
    assert len(times(decoding, "a100")) == 2
    assert len(times(decoding, attrs.evolve(as_target("a100"), costs={"launch_seconds": 1e-3}))) == 1
    assert attention_of(ls.apply_default_schedule(prefill, "h100")).loop == "wgmma"
    slow_tma = ls.apply_default_schedule(prefill, attrs.evolve(as_target("h100"), costs={"tma_l2_reuse": 0.1}))
    assert "not wgmma: the cost model prefers mma.sync" in slow_tma.explain()
