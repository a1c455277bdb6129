"""The record of rates, and the ranking that rules share."""

import pickle

import attrs
import pytest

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
