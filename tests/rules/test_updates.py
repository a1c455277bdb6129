"""Writes to a part of a buffer, and scatters."""

import numpy as np
import pytest
from generators import random_updates
from kernel_cases import labels_of, rules_of
from numpy.testing import assert_array_equal
from support import seeded

import lightsched as ls
from lightsched import ops, te


@pytest.mark.parametrize("seed", seeded(5, 60))
def test_no_reader_sees_the_wrong_version(device, seed):
    random_updates.check(seed, device)


def script(signature, *lines):
    return ls.parse(f"@T.prim_func\ndef f({signature}):\n" + "".join(f"    {line}\n" for line in lines))


def integers(shape, low=-3, high=4, dtype="float32", seed=0):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


CACHE = 'cache: T.Buffer((2, 4096, 8), "float32"), new: T.Buffer((2, 3, 8), "float32")'


@pytest.mark.parametrize(
    ("parameter", "start", "given"),
    [
        ("", "7", {}),
        (", at: T.int32", "at", {"at": 7}),
        (', at: T.Buffer((1,), "int64")', "at[0]", {"at": np.array([7])}),
    ],
)
def test_a_write_to_a_slice_touches_only_the_slice(device, parameter, start, given):
    module = script(
        CACHE + parameter, "for b, t, d in T.grid(2, 3, 8):", f"    cache[b, {start} + t, d] = new[b, t, d]"
    )
    schedule = ls.apply_default_schedule(module, "sm_80")
    (launch,) = schedule.report()
    assert launch["written_bytes"] == 2 * 3 * 8 * 4 and "first copies cache" in schedule.explain()
    cache, new = integers((2, 4096, 8)), integers((2, 3, 8), 5, 9)
    want = cache.copy()
    want[:, 7:10] = new
    assert ls.build(schedule, device=device)(cache, new, **given, out=cache) is cache
    assert_array_equal(cache, want)


@pytest.mark.parametrize(
    ("target", "rows", "rule"), [("sm_80", 1, "GEMV"), ("sm_80", 9, "Matmul"), ("sm_90a", 130, "Matmul")]
)
@pytest.mark.parametrize("is_paged", [False, True])
def test_a_write_joins_the_launch_that_makes_its_values(device, target, rows, rule, is_paged):
    pool, slots = te.placeholder((200, 64), "float16", "pool"), te.placeholder((rows,), "int32", "slots")
    x, w = te.placeholder((rows, 64), "float16", "x"), te.placeholder((64, 64), "float16", "w")
    keys = ops.dense(x, w)
    updated = ops.index_copy(pool, slots, keys) if is_paged else ops.slice_scatter(pool, keys, 0, 3)
    schedule = ls.apply_default_schedule(te.function([(pool, updated), slots, x, w]), target)
    assert rules_of(schedule)[-1] == rule and len(rules_of(schedule)) == 1 + (is_paged and rows > 16)
    arrays = [integers((200, 64), dtype="float16"), integers(rows, -20, 220, "int32", seed=1)]
    arrays += [integers(shape, -1, 2, "float16", seed=2) for shape in ((rows, 64), (64, 64))]
    want = arrays[0].copy()
    for slot, key in zip(arrays[1] if is_paged else range(3, 3 + rows), arrays[2] @ arrays[3].T, strict=True):
        if 0 <= slot < 200:
            want[slot] = key
    assert_array_equal(ls.build(schedule, device=device)(*arrays, out=arrays[0]), want)


@pytest.mark.parametrize("operator", ["=", "+="])
def test_one_scatter_serves_any_number_of_updates(device, operator):
    signature = 'y: T.Buffer((50, 4), "float32"), a: T.handle, b: T.handle'
    matches = 'x = T.match_buffer(a, (n, 4), "float32")', 'ids = T.match_buffer(b, (n,), "int32")'
    loop = "for i, d in T.grid(n, 4):", "    if ids[i] != 7:", f"        y[ids[i], d] {operator} x[i, d]"
    function = ls.build(script(signature, "n = T.int64()", *matches, *loop), "sm_80", device)
    for n in 0, 1, 300:
        y, x, ids = integers((50, 4)), integers((n, 4), seed=1), integers(n, -5, 55, "int32")
        want = y.copy()
        for place, row in zip(ids, x, strict=True):
            if 0 <= place < 50 and place != 7:
                want[place] = row + want[place] * (operator == "+=")
        assert_array_equal(function(y, x, ids, out=y), want)


def test_two_buffers_may_share_their_places_and_an_index_needs_no_inverse(device):
    signature = ", ".join(f'{name}: T.Buffer((40,), "int32")' for name in ("k", "v", "x"))
    module = script(signature, "for i in range(40):", "    k[i * i % 40] = x[i]", "    v[i * i % 40] = -x[i]")
    k, v, x = (integers(40, -99, 99, "int32", seed) for seed in range(3))
    got = ls.build(module, "sm_80", device)(k, v, x)
    for i in range(40):
        k[i * i % 40], v[i * i % 40] = x[i], -x[i]
    assert_array_equal(got, (k, v))


def test_a_large_scatter_takes_no_quadratic_work():
    x, ids = te.placeholder((10**6, 64), name="x"), te.placeholder((10**6,), "int64", "ids")
    updates = te.placeholder((10**6, 64), name="updates")
    schedule = ls.apply_default_schedule(te.function([(x, ops.index_add(x, ids, updates)), ids, updates]), "sm_80")
    assert labels_of(schedule)[:2] == ["sort", "merge"] and "scan" in labels_of(schedule)


def test_a_rule_that_knows_nothing_of_patches_still_gives_the_right_values(device):
    def plain(group, target):
        stages = tuple(ls.ir.function.Stage(s.name, s.outputs, s.axes, s.values, s.reduction) for s in group.stages)
        return ls.rules.Fallback()(type(group)(stages, group.outputs), target)

    x, new = te.placeholder((9, 4), name="x"), te.placeholder((2, 4), name="new")
    module = te.function([(x, ops.slice_scatter(x, new * 2, 0, 5)), new])
    array, fresh = integers((9, 4)), integers((2, 4), seed=1)
    want = np.concatenate([array[:5], 2 * fresh, array[7:]])
    assert_array_equal(ls.build(module, "sm_80", device, rules=[plain])(array, fresh, out=array), want)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x, ids: te.function([(x, ids)]), "a placeholder and a computed tensor"),
        (lambda x, ids: te.function([(x, x[1:])]), "shapes or types differ"),
        (lambda x, ids: ops.scatter(x, ids, 1), "as many dimensions"),
        (lambda x, ids: ops.index_add(x, ids, x), "do not broadcast"),
        (lambda x, ids: ops.scatter(x, ids[:, None], 1, reduce="mean"), "reduce= takes"),
    ],
)
def test_bad_updates_are_refused(build, message):
    with pytest.raises(ls.Error, match=message):
        build(te.placeholder((5, 4)), te.placeholder((3,), "int32"))


def test_a_scripts_place_may_wait_in_a_scratch_buffer(device):
    module = ls.parse("""
@T.prim_func
def f(x: T.Buffer((6,), "float32"), at: T.Buffer((6,), "int32"), y: T.Buffer((6,), "float32")):
    place = T.alloc_buffer((), "int32")
    for i in range(6):
        place[()] = 5 - at[i]
        y[place[()]] = x[i]
""")
    inputs = {"x": np.arange(6, dtype="float32"), "at": np.int32([1, 0, 2, 3, 5, 9]), "y": np.full(6, -1, "float32")}
    np.testing.assert_array_equal(ls.compile_and_run(module, inputs, device=device)["y"], [4, -1, 3, 2, 0, 1])


@pytest.mark.parametrize(("bins", "updates"), [(40, 20), (40, 300), pytest.param(3, 70000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("adds_old_counts", [False, True])
def test_integers_are_counted_in_place(device, bins, updates, adds_old_counts):
    counts, places = te.placeholder((bins,), "int32", "counts"), te.placeholder((updates,), "int32", "places")
    weights = ops.take(ops.flip(counts, 0), places, 0) if adds_old_counts else places + 1
    schedule = ls.apply_default_schedule(
        te.function([(counts, ops.index_add(counts, places, weights)), places]), "h100"
    )
    assert adds_old_counts or schedule.functions[0].in_place == ("counts",)
    old, picks = np.arange(bins, dtype="int32") % 5, np.random.default_rng(0).integers(0, bins, updates, "int32")
    wanted = old + np.bincount(picks, old[::-1][picks] if adds_old_counts else picks + 1, bins)
    ls.build(schedule, device=device).run({"counts": old, "places": picks}, out={"counts": old})
    np.testing.assert_array_equal(old, wanted)
