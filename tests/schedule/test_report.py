"""The report's bytes and times, where a launch uses only a part of a buffer or does more than its product."""

import itertools

import numpy as np
import pytest
from kernel_cases import assert_exact, labels_of

import lightsched as ls
from lightsched import ops, te
from lightsched.analysis.index.estimates import count_values
from lightsched.ir.expr import axis, const
from lightsched.rules.matmul import borders


@pytest.mark.parametrize("seed", range(40))
def test_no_index_takes_more_values_than_are_counted(seed):
    extents = np.random.default_rng(seed).integers(1, 9, 3).tolist()

    def index(point, total):
        random = np.random.default_rng(seed)
        for _ in range(3):
            a, b, scale, shift, divisor = (int(random.integers(*each)) for each in [(3,), (3,), (-2, 4), (7,), (1, 6)])
            number = point[a] + point[b] * scale + shift
            total = total * 50 + (number // divisor if random.random() < 0.7 else number % divisor)
        return total

    values = {index(point, 0) for point in itertools.product(*map(range, extents))}
    assert len(values) <= count_values(index([axis(f"i{d}", n) for d, n in enumerate(extents)], const(0)))


def test_only_the_chosen_packed_matrices_are_counted():
    x, words = te.placeholder((1024,), "float32", "x"), te.placeholder((8, 512, 128), "int32", "words")
    chosen, k = te.placeholder((2,), "int32", "chosen"), te.reduce_axis(1024)
    y = te.compute((2, 512), lambda e, i: te.sum(x[k] * (words[chosen[e], i, k // 8] >> k % 8 * 4 & 15), k))
    launch = ls.apply_default_schedule(te.function([x, words, chosen, y]), "a100").report()[0]
    assert 1 <= launch["read_bytes"] / (2 * 512 * 128 * 4) < 1.02


def test_a_grouped_product_reads_no_more_matrices_than_it_has_rows():
    x, w = te.placeholder((4, 256), "float16", "x"), te.placeholder((64, 256, 256), "float16", "w")
    ends = te.placeholder((64,), "int32", "ends")
    launch = ls.apply_default_schedule(te.function([x, w, ends, ops.grouped_mm(x, w, ends)]), "a100").report()[0]
    assert 1 <= launch["read_bytes"] / (4 * 256 * 256 * 2) < 1.02


def appending(length, width):
    x, w = te.placeholder((8, 64), "float16", "x"), te.placeholder((64, width), "float16", "w")
    cache = te.placeholder((8, length, width), "float16", "cache")
    return te.function([x, w, cache, ops.concat([cache, ops.reshape(x @ w, (8, 1, width))], 1)])


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_a_large_copy_has_a_launch_of_its_own_and_every_copy_takes_time(is_symbolic):
    for length, labels in (100, ["matmul"]), (8000, ["matmul", "border"]):
        schedule = ls.apply_default_schedule(appending(te.var("n") if is_symbolic else length, 1024), "h100")
        dims = {"n": length} if is_symbolic else None
        assert labels_of(schedule, dims) == labels
        copy = schedule.report(dims)[-1]
        assert 1 <= copy["written_bytes"] / (8 * length * 1024 * 2) < 1.02
        assert copy["modelled_us"] > 2 + (copy["read_bytes"] + copy["written_bytes"]) / 3.35e6


def test_a_copy_is_right_in_either_launch(device, monkeypatch):
    monkeypatch.setattr(borders, "_LEAST_BYTES_APART", 2000)
    schedule = assert_exact(appending(te.var("n"), 16), device, dims=[{"n": 3}, {"n": 9}])
    assert [labels_of(schedule, {"n": n}) for n in (3, 9)] == [["matmul"], ["matmul", "border"]]


@pytest.mark.parametrize("rows", [1200, te.var("n")])
def test_the_finish_of_a_split_product_counts_only_its_share_of_each_output(rows):
    x = te.placeholder((rows, 8192), "float16", "x")
    weights = [te.placeholder((width, 8192), "float16", f"w{n}") for n, width in enumerate((2048, 1024, 1024))]
    schedule = ls.apply_default_schedule(te.function([x, *weights, *(ops.dense(x, w) for w in weights)]), "h100")
    dims = {} if isinstance(rows, int) else {"n": 1200}
    finish = schedule.report(dims)[-1]
    assert labels_of(schedule, dims)[-1] == "finish"
    # It reads two float32 slices or more for each float16 that it writes.
    assert 0 < finish["written_bytes"] <= min(finish["read_bytes"] // 4, 1200 * 4096 * 2 // 2)


def test_each_result_of_a_partly_split_product_is_counted_once():
    x, w = te.placeholder((2048, 16384), "bfloat16", "x"), te.placeholder((7168, 16384), "bfloat16", "w")
    residual = te.placeholder((2048, 7168), "bfloat16", "residual")
    main, finish = ls.apply_default_schedule(te.function([x, w, residual, ops.dense(x, w) + residual]), "h100").report()
    results, operands = 2 * 2048 * 7168, 2 * 16384 * (2048 + 7168)
    partials = finish["read_bytes"] - finish["written_bytes"]
    assert 0 < finish["written_bytes"] < results
    assert main["written_bytes"] - partials + finish["written_bytes"] == pytest.approx(results, abs=4)
    assert main["read_bytes"] + finish["written_bytes"] == pytest.approx(operands + results, abs=4)
