"""Stores whose places come from data, and stores that search. The oracle is the same text, run by Python."""

import contextlib
import itertools
import random
import types

import numpy as np
import pytest
from support import seeded

import lightsched as ls

PYTHON_T = types.SimpleNamespace(
    prim_func=lambda function: function,
    Buffer=lambda *_: None,
    grid=lambda *extents: itertools.product(*map(range, extents)),
    sblock=lambda name: contextlib.nullcontext(),
    axis=types.SimpleNamespace(remap=lambda _, loops: loops, spatial=lambda _, i: i, opaque=lambda _, i: i),
)


def script(arrays, lines, symbolic=()):
    """The first size of each array in `symbolic` is `n`."""
    shapes = {name: ("n", *each.shape[1:]) if name in symbolic else each.shape for name, each in arrays.items()}
    signature = ", ".join(f'{name}: T.Buffer({shapes[name]}, "{each.dtype}")' for name, each in arrays.items())
    return f"@T.prim_func\ndef main({signature}):\n" + "".join(f"    {line}\n" for line in lines)


def check(text, arrays, device, n):
    """Return the launches."""
    expected, names = {name: each.copy() for name, each in arrays.items()}, {"T": PYTHON_T, "n": n}
    exec(text, names)
    names["main"](**expected)
    schedule = ls.apply_default_schedule(mod := ls.parse(text), "sm_80")
    inputs = {p.name: arrays[p.name] for p in mod.function().parameters if p.input}
    for name, got in ls.compile_and_run(schedule, inputs, device=device).items():
        np.testing.assert_array_equal(got, expected[name], f"{name}\n{text}")
    return schedule.report({"n": n} if mod.function().dims else {})


def cache(seed, count, is_distinct):
    numbers = np.random.default_rng(seed)
    slots = numbers.permutation(64)[:count] if is_distinct else numbers.integers(0, 9, count)
    return {
        "pool": numbers.integers(-9, 9, (16, 3, 4, 8), "int32"),
        "x": numbers.integers(-99, 99, (count, 8), "int32"),
        "slot": np.where(numbers.random(count) < 0.2, -1, slots).astype("int32"),
    }


def append(bindings, stores, width=8):
    head = [f"for t, d in T.grid(n, {width}):", "    if slot[t] != -1:", '        with T.sblock("append"):']
    return head + [" " * 12 + line for line in (*bindings, *stores)]


SPATIAL = [
    ['i, j = T.axis.remap("SS", [t, d])'],
    ["i = T.axis.spatial(n, n - 1 - (n - 1 - t))", "j = T.axis.spatial(8, d)"],
]
ORDERED = [["i = T.axis.opaque(n, t)", "j = T.axis.spatial(8, d)"], ["i, j = t, d"]]


def element(part):
    return f"pool[slot[i] // 4, {part}, slot[i] % 4, j]"


@pytest.mark.parametrize("seed", seeded(5, 60))
def test_random_appends(seed, device):
    choose = random.Random(seed).choice
    is_declared, parts = seed % 3 != 2, choose([(0,), (0, 1), (1, 2), (0, 1, 2), (2, 0), (0, 2)])
    stores = [f"{element(part)} = x[i, j] * {part + 1}" for part in parts]
    arrays = cache(seed, 40, is_declared)
    lines = append(choose(SPATIAL if is_declared else ORDERED), stores, choose([8, 5]))
    launches = check(script(arrays, lines, ("x", "slot")), arrays, device, 40)
    if is_declared:
        assert len(launches) <= (1 if parts == tuple(range(parts[0], parts[-1] + 1)) else len(parts))


@pytest.mark.parametrize(
    "stores",
    [
        [f"{element(0)} += x[i, j]", f"{element(1)} = 7"],
        [f"{element(1)} = slot[i] + j"],
        ["pool[slot[i] // 4, 0, slot[i] % 4, 0] = x[i, j]"],
    ],
    ids=["accumulates", "follows from its place", "collides for certain"],
)
def test_spatial_axes_are_not_believed_where_places_may_well_repeat(stores, device):
    arrays = cache(0, 12, is_distinct=False)
    check(script(arrays, append(SPATIAL[0], stores)).replace("(n, ", "(12, "), arrays, device, 12)


def test_masking_chosen_rows_orders_the_rows_and_not_each_element(device):
    numbers = np.random.default_rng(0)
    arrays = {"rows": np.array([2, 0, 2, 4, 0], "int32"), "allowed": numbers.integers(0, 2, (5, 3000), "int32")}
    arrays["logits"] = numbers.integers(0, 99, (5, 3000), "int32")
    store = "logits[rows[i], j] = logits[rows[i], j] if allowed[rows[i], j] == 1 else -1"
    text = script(arrays, ["for i, j in T.grid(n, 3000):", f"    {store}"], ["rows"])
    check(text, arrays, device, 5)
    assert ls.apply_default_schedule(ls.parse(text), "sm_80").workspace_bytes({"n": 5}) < 3000


def test_a_copy_between_pages_needs_spatial_axes(device):
    arrays = cache(0, 6, True) | {"slot": np.array([3, 9, -1, 17, 4, 30], "int32")}
    stores = [f"{element(part)} = pool[8 + slot[i] // 4, {part}, slot[i] % 4, j]" for part in (0, 1)]
    check(script(arrays, append(SPATIAL[0], stores), ("x", "slot")), arrays, device, 6)
    with pytest.raises(ls.Error, match="another iteration"):
        ls.parse(script(arrays, append(ORDERED[0], stores), ("x", "slot")))


def search(generator, depth=2):
    choose = generator.choice
    if not depth or generator.random() < 0.2:
        return [f"{choose(['best', 'best', 'other'])}[i] = {choose(['k', 'x[k, i]', 'x[k, i] - j', '3', 'k * 2 + j'])}"]
    test = choose(["x[k, i] > 90", "x[k, i] > 200", "k == 0", "k > 0 and x[k - 1, i] < x[k, i] - 150", "k + j < 9 * i"])
    lines = [f"if {test}:", *("    " + line for line in search(generator, depth - 1))]
    if generator.random() < 0.5:
        lines += ["else:", *("    " + line for line in search(generator, depth - 1))]
    return lines


@pytest.mark.parametrize("seed", seeded(4, 80))
def test_the_last_of_random_conditional_stores_is_found_in_parallel(seed, device):
    generator = random.Random(seed)
    arrays = {"x": np.random.default_rng(seed).integers(-99, 99, (70, 3), "int32")}
    arrays |= {name: np.full(3, -5, "int32") for name in ("best", "other")}
    body = [*search(generator), *(search(generator) if seed % 2 else [])]
    lines = [f"for i, k, j in T.grid(3, n, {generator.choice([1, 2])}):", *("    " + line for line in body)]
    text = script(arrays, lines, ["x"])
    check(text, arrays, device, 70)
    launches = ls.apply_default_schedule(ls.parse(text), "sm_80").report({"n": 10**6})
    assert max(launch["modelled_us"] for launch in launches) < 100
    if any(stage.reduction for stage in ls.parse(text).function().stages):
        assert max(launch["grid"][0] * launch["block"][0] for launch in launches) > 1000
