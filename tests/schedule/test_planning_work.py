"""A repeated layer is planned once, and long functions take linear work. Work is counted in lines of Python."""

import sys
from collections import Counter

import attrs
import numpy as np
import pytest

import lightsched as ls
from bench.static.compile_times import forget
from lightsched import ops, te
from lightsched.analysis.fusion import recurrent
from lightsched.rules import DEFAULT_RULES, Fallback, Matmul
from lightsched.schedule.chain import Chain

WIDTH, HEADS, KEYS = 32, 2, 16


def updates(count):
    old = new = te.placeholder((count + 1, 64), "float32", "out")
    for step in range(count):
        new = ops.slice_scatter(new, ops.slice(new, 0, step, step + 1) * 2, 0, step + 1)
    return te.function({"out": (old, new)})


def decoder(layers, rows=2, pitch=WIDTH):
    """With a `pitch` that is odd, weights are repacked."""
    x = te.placeholder((rows, WIDTH), "float16", "x")
    place = te.placeholder(1, "int32", "place")
    parameters = {"x": x, "place": place}

    def linear(x, name):
        parameters[name] = weight = te.placeholder((WIDTH, pitch), "float16", name)
        return x @ weight[:, :WIDTH]

    def cached(new, name):
        old = te.placeholder((rows, HEADS, KEYS, WIDTH // HEADS), "float16", name)
        row = te.compute(old.shape, lambda b, h, t, d: te.if_then_else(t == place[0], new[b, h, 0, d], old[b, h, t, d]))
        parameters[name] = old, row
        return row

    for n in range(layers):
        normed = te.compute(x.shape, lambda i, j, x=x: x[i, j] * 0.25, f"scaled{n}")
        q, k, v = (ops.reshape(linear(normed, f"{w}{n}"), (rows, HEADS, 1, WIDTH // HEADS)) for w in "qkv")
        scores = q @ ops.transpose(cached(k, f"keys{n}"), (0, 1, 3, 2))
        mixed = ops.softmax(scores, -1) @ cached(v, f"values{n}")
        x = x + linear(ops.reshape(mixed, (rows, WIDTH)), f"o{n}") * 0.125
    return te.function(parameters | {"y": x})


def lines_run(module):
    """By function, while the module is scheduled."""
    counts = Counter()

    def trace(frame, event, _):
        counts[frame.f_code] += 1
        return trace

    forget()
    before = sys.gettrace()
    sys.settrace(trace)
    try:
        ls.apply_default_schedule(module, "sm_80")
    finally:
        sys.settrace(before)
    return counts


@pytest.mark.slow
@pytest.mark.parametrize(("build", "size"), [(updates, 20), (decoder, 5)])
def test_no_function_does_quadratic_work(build, size):
    """Linear work grows twice as much in the second doubling as in the first, and quadratic work four times."""
    ls.apply_default_schedule(build(3), "sm_80")
    small, middle, large = (lines_run(build(size * factor)) for factor in (1, 2, 4))
    excess = {code: large[code] - middle[code] - 2 * abs(middle[code] - small[code]) for code in large}
    worst = sorted(excess, key=excess.get)[-3:]
    assert sum(excess.values()) < 0.02 * large.total(), [(code, excess[code]) for code in worst]
    assert excess[worst[-1]] < 0.02 * large.total(), worst[-1]


def test_more_layers_ask_no_more_of_the_rules(monkeypatch):
    asked, call, copy = [], Matmul.__call__, Fallback.__call__
    monkeypatch.setattr(Matmul, "__call__", lambda *given: asked.append(any(given[1].reductions)) or call(*given))
    monkeypatch.setattr(Fallback, "__call__", lambda *given: asked.append(not given[1].patches) or copy(*given))
    counts = []
    for layers in 4, 9:
        asked.clear()
        ls.apply_default_schedule(decoder(layers), "sm_80")
        counts.append(sum(asked))
    assert 0 < counts[0] == counts[1]


def test_a_cache_that_attention_has_claimed_is_not_analysed_as_a_recurrent_state(monkeypatch):
    analysed = []
    monkeypatch.setattr(recurrent, "find_rows", analysed.append)
    ls.apply_default_schedule(decoder(2), "sm_80")
    assert not analysed


@pytest.mark.parametrize("target", ["sm_80", "h100"])
def test_repeats_get_the_plans_and_the_words_that_each_would_alone(target, monkeypatch):
    module, constants = decoder(4, rows=32, pitch=WIDTH + 1), ["q1", "k1", "v1", "o1", "o2"]
    together = ls.apply_default_schedule(module, target, constants=constants)
    monkeypatch.setattr(Chain, "run_repeats_once", Chain.run)
    alone = ls.apply_default_schedule(module, target, constants=constants)
    assert together.explain() == alone.explain()
    assert together.report() == alone.report()


def test_each_layer_has_its_own_weights_and_caches():
    module, random = decoder(3, pitch=WIDTH + 1), np.random.default_rng(0)
    shapes = {p.name: [n.value for n in p.input.shape] for p in module.function().parameters if p.input}
    inputs = {name: random.normal(0, 0.5, shape).astype("float16") for name, shape in shapes.items()}
    inputs["place"] = np.array([5], "int32")
    expected = ls.reference(module, inputs)
    constants = {name: inputs.pop(name) for name in ("o0", "o1", "o2")}
    for name, value in ls.build(module, "sm_80", "sim", constants=constants).run(inputs).items():
        np.testing.assert_allclose(value, expected[name], atol=4e-3, rtol=4e-3)


def test_a_users_rule_sees_every_layer_by_its_names():
    seen = set()

    def mine(group, target):
        seen.update(buffer.name for stage in group.stages for buffer in stage.reads)
        return ls.rules.Decline("")

    ls.apply_default_schedule(decoder(3), "sm_80", rules=[mine, *DEFAULT_RULES])
    assert seen >= {"o0", "o1", "o2"}


def test_an_error_in_a_repeated_layer_names_its_stage():
    with pytest.raises(ls.Error, match=r"no rule takes '\w"):
        ls.apply_default_schedule(decoder(3), "sm_80", rules=DEFAULT_RULES[:1])


def test_plans_that_hide_names_are_made_for_each_layer(monkeypatch):
    class Reads:
        def __init__(self, group):
            self.notes = lambda: [f"makes {group.outputs[0].name}"]

    def noting(rule, group, target, call=Fallback.__call__):
        launches = call(rule, group, target).launches
        return ls.rules.Plan(attrs.evolve(each, choices=(Reads(group),)) for each in launches)

    monkeypatch.setattr(Fallback, "__call__", noting)
    xs = [te.placeholder((4, 8), "float32", f"x{n}") for n in range(3)]
    sums = {f"y{n}": x @ ops.transpose(x, (1, 0)) for n, x in enumerate(xs)}
    module = te.function({x.name: x for x in xs} | sums)
    words = ls.apply_default_schedule(module, "sm_80", rules=[Fallback()]).explain()
    assert all(f"makes y{n}" in words for n in range(3))
