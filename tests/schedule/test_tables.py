"""Costly values that many elements share are computed once."""

import attrs
import numpy as np
import pytest
from attention_cases import exact, normal, shapes, with_sms
from support import seeded

import lightsched as ls
from lightsched import ops, te


def tables(schedule):
    """The shape of each."""
    (function,) = schedule.functions
    written = (buffer for each in function.launches for buffer in each.launch.writes)
    return [tuple(each.value for each in buffer.shape) for buffer in written if buffer.name.startswith("table")]


def always(arch="sm_80"):
    """A target whose launches cost so little that small tables pay."""
    target = with_sms(arch, 1)
    return attrs.evolve(target, costs=attrs.evolve(target.costs, launch_seconds=1e-12))


def rotated(tokens, heads):
    x, at = te.placeholder((heads, tokens, 64), "float32", "x"), te.placeholder((tokens,), "int32", "at")
    angle = te.compute((tokens, 64), lambda t, d: at[t].astype("float32") * te.exp(d.astype("float32") * -0.1))
    return te.function(
        [x, at, te.compute(x.shape, lambda h, t, d: x[h, t, d] * te.sin(angle[t, d]) + te.cos(angle[t, d]))]
    )


def test_sines_are_tabulated_only_where_that_pays():
    schedule = ls.apply_default_schedule(rotated(2048, 64), "h100")
    assert tables(schedule) == [(2048, 64)] * 2 and len(schedule.report()) == 2
    for tokens, heads in (8, 64), (2**17, 2):
        assert len(ls.apply_default_schedule(rotated(tokens, heads), "h100").report()) == 1


def test_a_norm_keeps_its_statistics():
    x = te.placeholder((8, 2048, 4096), "float16", "x")
    assert tables(ls.apply_default_schedule(te.function([x, ops.softmax(x)]), always())) == []


def test_layers_share_a_bias_by_distance_and_still_skip_keys(device):
    sizes = shapes(70, 130, 16, heads=2)
    q, k, v = (te.placeholder(shape, "float16", name) for name, shape in sizes.items())
    learned = te.placeholder((8, 2), "float16", "learned")

    def entry(_, h, i, j):
        bucket = te.log(te.abs(j.astype("int64") - i.astype("int64")).astype("float32") + 1.5).astype("int64")
        return te.select(j <= i, learned[bucket, h], -np.inf)

    bias = te.compute((1, 2, 70, 130), entry, "bias")
    module = te.function([q, k, v, learned, ops.attention(ops.attention(q, k, v, bias), k, v, bias)])
    schedule = ls.apply_default_schedule(module, always())
    assert tables(schedule) == [(2, 199)] and schedule.explain().count("skips the keys") == 2
    inputs, weights, (i, j) = normal(sizes), normal({"learned": (8, 2)}), np.ogrid[:70, :130]
    added = np.where(j <= i, weights["learned"].T[:, np.log(abs(j - i) + 1.5).astype(int)], -np.inf)
    want = exact(**inputs | {"q": exact(**inputs, mask=added)}, mask=added)
    np.testing.assert_allclose(*ls.compile_and_run(schedule, inputs | weights, device=device).values(), want, atol=4e-3)


# Each takes the module, of which `te` and NumPy have the same functions, and the two indices.
PLACES = [
    lambda m, i, j: j - i,
    lambda m, i, j: m.abs(2 * i - 2 * j) + (j > i).astype("int32"),
    lambda m, i, j: (j.astype("int8") - i.astype("int8")) * 9,
    lambda m, i, j: j - 2 * i,
    lambda m, i, j: j + i,
    lambda m, i, j: j // 4 - i // 4,
    lambda m, i, j: (j - i) // 4 + j % 2,
]


@pytest.mark.parametrize("seed", seeded(3, 28))
def test_a_random_shared_value_matches_numpy(seed, device):
    random, place = np.random.default_rng(seed), PLACES[seed % len(PLACES)]
    batch, rows, columns = shape = 8, *map(int, random.integers(2, 40, 2))
    is_free, dtype, is_staged = random.random() < 0.3, random.choice(["float16", "float32"]), random.random() < 0.5
    x, scale = (
        te.placeholder((batch, te.var("n") if is_free else rows, columns), "float32", "x"),
        te.placeholder((5,), "float32", "scale"),
    )

    def shared(i, j):
        at = place(te, i, j)
        return (te.sin(at.astype("float32")) * scale[at.astype("int32") % 5]).astype(str(dtype))

    staged = te.compute(x.shape[1:], shared)
    y = te.compute(x.shape, lambda b, i, j: x[b, i, j] * (staged[i, j] if is_staged else shared(i, j)))
    schedule = ls.apply_default_schedule(te.function([x, scale, y]), always())
    assert [len(each) for each in tables(schedule)] == [1 if seed % len(PLACES) < 2 else 2] or seed % len(PLACES) == 2
    inputs, at = normal({"x": shape, "scale": (5,)}, "float32"), place(np, *np.ogrid[:rows, :columns])
    want = inputs["x"] * (np.sin(at.astype(float)) * inputs["scale"][at % 5]).astype(dtype)
    got = ls.compile_and_run(schedule, inputs, device=device).values()
    np.testing.assert_allclose(*got, want, rtol=2e-3 if dtype == "float16" else 1e-5, atol=1e-6)


@pytest.mark.parametrize("tokens", [1, 16])
def test_what_fills_a_small_part_of_a_cache_is_not_shared(tokens):
    new, past = (te.placeholder((8, n, 128), "float32", name) for name, n in (("new", tokens), ("past", 8192)))
    longer = ops.concat([past, te.compute(new.shape, lambda *i: te.sin(new[i]))], 1)
    assert tables(ls.apply_default_schedule(te.function([new, past, longer]), always())) == []
