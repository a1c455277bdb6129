"""Symbolic sizes that decide whether an operand's rows are whole vectors."""

import random

import numpy as np
import pytest

import lightsched as ls
from lightsched import ops, te


def head(columns, operator):
    x = te.placeholder((te.var("n"), 2048), "float16", "x")
    w = te.placeholder((2048, columns) if operator is ops.matmul else (columns, 2048), "float16", "w")
    return te.function([x, w, operator(x, w)])


@pytest.mark.parametrize("target", ["a100", "h100"])
@pytest.mark.parametrize("operator", [ops.matmul, ops.dense])
def test_a_symbolic_vocabulary_costs_what_a_fixed_one_does(operator, target):
    fixed, free = (ls.apply_default_schedule(head(columns, operator), target) for columns in (151936, te.var("v")))
    for rows in 1, 8, 100, 300, 2000:
        sizes = {"n": rows, "v": 151936}
        ours, best = (sum(each["modelled_us"] for each in r) for r in (free.report(sizes), fixed.report({"n": rows})))
        assert ours < 1.15 * best
        assert free.workspace_bytes(sizes) < 32 << 20


def test_one_product_runs_at_any_sizes():
    schedule = ls.apply_default_schedule(head(te.var("v"), ops.matmul), "a100")
    for n in 1, 2, 16, 17, 65, 512, 513, 9000:
        for v in 1, 8, 4095, 4096, 4097, 4104, 50257:
            running = [each.launch for each in schedule.functions[0].launches if each.runs_at({"n": n, "v": v})]
            assert sum(launch.operations is not None for launch in running) == 1, (n, v)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 14))])
def test_random_products_on_both_sides_of_the_alignment(seed, device):
    choose, numbers = random.Random(seed).choice, np.random.default_rng(seed)
    dtype, free = choose(["float16", "float16", "int8", "float32"]), choose(["v", "v", "k", "kv", "nv"])
    fixed = {"n": choose([1, 5, 24]), "k": 32, "v": 48}
    n, k, v = (te.var(name) if name in free else size for name, size in fixed.items())
    wide = "int32" if dtype == "int8" else "float32"
    x, w, bias = te.placeholder((n, k), dtype, "x"), te.placeholder((k, v), dtype, "w"), te.placeholder((v,), wide, "b")
    y = ops.matmul(x.astype(wide), w.astype(wide)) + bias
    schedule = ls.apply_default_schedule(te.function([x, w, bias, y]), choose(["sm_80", "sm_90a"]))
    exe = ls.build(schedule, device=device)
    for sizes in {"k": 48, "v": 80}, {"k": 48, "v": 77}, {"k": 19, "v": 16}, {"k": 16, "v": 4112}, {"k": 0, "v": 0}:
        n, k, v = (sizes.get(name, size) if name in free else size for name, size in fixed.items())
        x, w, bias = (numbers.integers(-3, 4, shape) for shape in ((n, k), (k, v), (v,)))
        np.testing.assert_array_equal(exe(x.astype(dtype), w.astype(dtype), bias.astype(wide)), x @ w + bias)
