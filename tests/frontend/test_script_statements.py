"""Loops, stores and reductions, and the stages that they become."""

import math

import numpy as np
import pytest
from frontend.scripts import read, run, script

import lightsched as ls

NAN = math.nan


def roles(function):
    return {p.name: "in" * bool(p.input) + "out" * bool(p.output) for p in function.parameters if not p.scalar}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("for i in range(6): y[5 - i] = x[i]", [6, 5, 4, 3, 2, 1]),
        ("for i, j in T.grid(2, 3): y[j * 2 + i] = x[i * 3 + j]", [1, 4, 2, 5, 3, 6]),
        ("for i in range(3):\n  y[2 * i] = x[i]\n  y[2 * i + 1] = -x[i]", [1, -1, 2, -2, 3, -3]),
        ("for i in range(2): y[i] = 9\nfor i in range(2, 6): y[i] = x[i - 2]", [9, 9, 1, 2, 3, 4]),
        ("for i in range(3): y[i] = x[i]\nfor i in range(3): y[i + 3] = y[i] * 10", [1, 2, 3, 10, 20, 30]),
        ("for i in range(6):\n  if x[i] > 4:\n    y[i] = 1\n  else:\n    y[i] = 0", [0, 0, 0, 0, 1, 1]),
        ("for i in range(6):\n  y[i] = 0\n  for k in range(i + 1):\n    y[i] += x[k]", [1, 3, 6, 10, 15, 21]),
        ("for i, k in T.grid(6, 3):\n  if k == 0:\n    y[i] = 100\n  y[i] += x[k] * i", [100, 106, 112, 118, 124, 130]),
        ("for i in range(6):\n  t: T.int32 = i\n  for k in range(2): t += x[k]\n  y[i] = t", [3, 4, 5, 6, 7, 8]),
        ("for i in range(6):\n  t = x[i]\n  if t > 3: t = 0\n  y[i] = t", [1, 2, 3, 0, 0, 0]),
        ("for i, k in T.grid(6, 4): y[i] = x[k] + i", [4, 5, 6, 7, 8, 9]),
        (
            """
            for a, b in T.grid(2, 4):
                with T.block("split"):
                    i = T.axis.spatial(6, a * 4 + b)
                    T.where(a * 4 + b < 6)
                    y[i] = x[i] * 2
            """,
            [2, 4, 6, 8, 10, 12],
        ),
        (
            """
            total = T.alloc_buffer((1,), "int32")
            for i in range(6):
                total[0] = 0
                for k in range(2):
                    total[0] += x[k] * i
                y[i] = total[0]
            """,
            [0, 3, 6, 9, 12, 15],
        ),
        (
            """
            for i in range(2):
                with T.block("half"):
                    part = T.match_buffer(y[i * 3 : i * 3 + 3], (3,), "int32")
                    for j in range(3):
                        part[j] = x[j] + i
            """,
            [1, 2, 3, 2, 3, 4],
        ),
        (
            """
            @T.macro
            def scale(target, i, factor):
                target[i] = x[i] * factor
            for i in range(6):
                scale(y, i, factor=3)
            """,
            [3, 6, 9, 12, 15, 18],
        ),
    ],
)
def test_an_output_that_is_written_in_full_is_not_an_input(body, expected):
    function = read("x=int32[6] y=int32[6]", body)
    assert roles(function) == {"x": "in", "y": "out"}
    assert run(function, x=[1, 2, 3, 4, 5, 6])["y"].tolist() == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("for i in range(2): y[i + 1] = 0", [1, 0, 0, 4]),
        ("for i in range(4): y[i] *= 2", [2, 4, 6, 8]),
        ("for i, k in T.grid(4, 3): y[i] += k", [4, 5, 6, 7]),
        ("for i in range(2):\n  t = y[i]\n  y[i] = y[i + 2]\n  y[i + 2] = t", [3, 4, 1, 2]),
        ("first = y[1]\nfor i in range(4): y[i] = y[i] - first", [-1, 0, 1, 2]),
        ("for i in range(0): y[i] = 9", [1, 2, 3, 4]),
    ],
)
def test_a_buffer_whose_old_values_matter_is_both(body, expected):
    function = read("y=int32[4]", body)
    assert roles(function) == {"y": "inout"}
    assert run(function, y=[1, 2, 3, 4])["y"].tolist() == expected


@pytest.mark.parametrize(
    ("size", "body", "expected"),
    [
        ("n+n", "for i in range(n): y[i] = x[i]\nfor i in range(n): y[n + i] = -x[i]", [1, 2, -1, -2]),
        ("2*n", "for i in range(n):\n  y[2 * i] = x[i]\n  y[2 * i + 1] = 0", [1, 0, 2, 0]),
        ("n*n", "for i, j in T.grid(n, n): y[i * n + j] = x[i] * 10 + x[j]", [11, 12, 21, 22]),
        ("n+1", "y[0] = 7\nfor i in range(n): y[i + 1] = x[i]", [7, 1, 2]),
    ],
)
def test_slices_cover_a_symbolic_size(size, body, expected):
    function = read(f"x=int32[n] y=int32[{size}]", body)
    assert run(function, x=[1, 2])["y"].tolist() == expected


def test_one_name_may_take_all_the_loops_of_a_grid():
    body = """
        for iters in T.grid(*x.shape):
            with T.block("transpose"):
                i, j = T.axis.remap("S" * len(iters), iters)
                y[j, i] = x[iters] + x[*iters]
    """
    assert run(read("x=int32[1, 2] y=int32[2, 1]", body), x=[[1, 2]])["y"].tolist() == [[2], [4]]


def test_fused_and_triangular_loops():
    fused = read("x=int32[6] y=int32[2, 3]", "for v in range(6): y[v // 3, v % 3] = x[v]")
    assert run(fused, x=range(6))["y"].tolist() == [[0, 1, 2], [3, 4, 5]]
    lower = read("y=int32[n, n]", "for i in range(n):\n  for j in range(i): y[i, j] = 0")
    assert run(lower, y=np.ones((3, 3)))["y"].tolist() == np.triu(np.ones((3, 3))).tolist()
    pairs = read("x=int32[n] y=int32[]", "y[()] = 0\nfor i in range(n):\n  for j in range(i): y[()] += x[i] * x[j]")
    assert run(pairs, x=[2, 3, 5])["y"] == 6 + 10 + 15


def test_an_extent_may_come_from_data():
    body = "for i in range(3):\n  y[i] = 0\n  for k in range(starts[i], starts[i + 1]): y[i] += x[k]"
    function = read("starts=int32[4] x=int32[5] y=int32[3]", body)
    assert run(function, starts=[0, 2, 2, 5], x=[1, 2, 3, 4, 5])["y"].tolist() == [3, 0, 12]


def test_a_scalar_is_a_size_only_if_a_shape_or_an_extent_uses_it():
    body = "y[0] = offset\nfor k in range(count): y[0] += x[k] * alpha"
    function = read("x=float32[n] y=float32[1] n=int32 count=int64 offset=int32 alpha=float32", body)
    assert [p.scalar.op for p in function.parameters[2:]] == ["dim", "dim", "scalar", "scalar"]
    assert run(function, x=[1, 2, 4], count=2, offset=-5, alpha=0.5)["y"].tolist() == [-3.5]


def test_an_init_may_read_the_old_value_and_stand_last():
    body = """
        for i, k in T.grid(2, 3):
            with T.block("scaled"):
                vi, vk = T.axis.remap("SR", [i, k])
                y[vi] += x[vk]
                with T.init():
                    y[vi] = y[vi] * 10
    """
    function = read("x=int32[3] y=int32[2]", body)
    assert [stage.name for stage in function.stages] == ["scaled"]
    assert run(function, x=[1, 2, 3], y=[1, 2])["y"].tolist() == [16, 26]


def fold(update, dtype="float32", start=1):
    return read(f"x={dtype}[4] y={dtype}[1]", f"y[0] = {start}\nfor k in range(4):\n  {update}")


@pytest.mark.parametrize(
    ("update", "op", "expected"),
    [
        ("y[0] = x[k] + y[0]", "add", 12),
        ("y[0] = y[0] + x[k] - k + 2", "add", 14),
        ("y[0] -= x[k]", "add", -10),
        ("y[0] = T.fma(x[k], x[k], y[0])", "add", 40),
        ("y[0] = x[k] * y[0] * 2", "mul", 480),
        ("y[0] = T.max(x[k], y[0])", "max", 5),
        ("y[0] = T.Select(y[0] > x[k], y[0], x[k])", "max", 5),
        ("if -x[k] < y[0]: y[0] = -x[k]", "min", -5),
        ("if x[k] > 2: y[0] += x[k]", "add", 9),
        ("if k % 2 == 0: y[0] += x[k]\n  else: y[0] -= x[k]", "add", 0),
        ("y[0] = y[0] ^ x[k]", "xor", 4),
        ("y[0] |= x[k]", "or", 7),
        ("y[0] = T.Cast('int32', T.Cast('int64', y[0]) + T.Cast('int64', x[k]))", "add", 12),
        ("y[0] = y[0] * 10 + x[k]", None, 13521),
        ("y[0] = x[k] - y[0]", None, 2),
        ("y[0] = y[0] + y[0]", None, 16),
    ],
)
def test_kinds_of_reduction(update, op, expected):
    function = fold(update, "int32")
    (stage,) = function.stages
    assert stage.reduction.combiner.simple_ops == (op and (op,))
    assert stage.reduction.combiner.associative == (op is not None)
    assert run(function, x=[3, 5, 2, 1])["y"] == expected


def test_max_propagates_nan_but_a_comparison_passes_over_it():
    assert np.isnan(run(fold("y[0] = T.max(y[0], x[k])"), x=[3, NAN, 5, 1])["y"])
    assert run(fold("if x[k] > y[0]: y[0] = x[k]"), x=[3, NAN, 5, 1])["y"] == 5


def test_two_sums_in_one_loop_are_one_stage():
    body = "a[0] = 0\nb[0] = 0\nfor k in range(3):\n  a[0] += x[k]\n  b[0] = T.max(b[0], x[k])"
    function = read("x=int32[3] a=int32[1] b=int32[1]", body)
    assert [stage.reduction.combiner.simple_ops for stage in function.stages] == [("add", "max")]
    assert run(function, x=[1, 5, 2]) == {"a": 8, "b": 5}


def test_an_accumulator_may_read_another():
    body = """
        mean[0] = 0
        squares[0] = 0
        for k in range(4):
            delta = x[k] - mean[0]
            mean[0] += delta / (k + 1)
            squares[0] += delta * (x[k] - mean[0])
    """
    outputs = run(read("x=float32[4] mean=float32[1] squares=float32[1]", body), x=[1, 3, 5, 7])
    assert outputs == {"mean": 4, "squares": 20}


@pytest.mark.parametrize(
    ("update", "start", "position"),
    [
        ("if x[k] > best[0]:\n    best[0] = x[k]\n    at[0] = k", -99, 1),
        ("if x[k] >= best[0]:\n    at[0] = k\n    best[0] = x[k]", -99, 3),
        ("if x[k] < best[0]:\n    best[0] = x[k]\n    at[0] = k", 99, 2),
        ("at[0] = T.Select(best[0] < x[k], at[0], k)\n  best[0] = T.min(best[0], x[k])", 99, 4),
        (
            "keep = best[0] > x[k] or best[0] == x[k] and at[0] > k\n"
            "  at[0], best[0] = T.Select(keep, at[0], k), T.Select(best[0] > x[k], best[0], x[k])",
            -99,
            3,
        ),
    ],
)
def test_selections_are_associative(update, start, position):
    body = f"best[0] = {start}\nat[0] = -1\nfor k in range(6):\n  {update}"
    function = read("x=float32[6] best=float32[1] at=int32[1]", body)
    assert [stage.reduction.combiner.associative for stage in function.stages] == [True]
    x = [2, 7, 0, 7, 0, 3]
    assert run(function, x=x) == {"at": position, "best": x[position]}


def test_a_selection_whose_ties_depend_on_the_order_stays_serial():
    body = "best[0] = 0\nat[0] = -1\nfor k in range(3):\n  if x[k] > best[0]:\n    best[0] = x[k]\n    at[0] = ids[k]"
    function = read("x=int32[3] ids=int32[3] best=int32[1] at=int32[1]", body)
    assert not function.stages[0].reduction.combiner.associative
    assert run(function, x=[5, 5, 5], ids=[4, 9, 1])["at"] == 4


def test_a_flat_sum_of_hundreds_of_terms():
    terms = "".join(f" {'+-'[k % 3 == 0]} x[{k}]" for k in range(800))
    x = np.arange(800)
    assert run(read("x=int32[800] y=int32[]", f"y[()] = 0{terms}"), x=x)["y"] == np.where(x % 3, x, -x).sum()


def test_forty_levels_of_shared_lets():
    body = "v0 = x[0]\n" + "".join(f"v{i + 1} = v{i} + v{i}\n" for i in range(40)) + "y[0] = v40"
    function = read("x=int64[1] y=int64[1]", body)
    assert run(function, x=[3])["y"] == 3 * 2**40
    assert len(repr(function)) < 2000


def test_a_chain_of_a_thousand_stages():
    function = ls.parse(script("y=int32[2]", "for i in range(2): y[i] = y[i] + i\n" * 1000)).function()
    assert len(function.stages) == 1000
    assert run(function, y=[5, 5])["y"].tolist() == [5, 1005]
