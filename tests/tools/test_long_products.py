"""`check` on a GPU whose tensor cores truncate."""

import functools

import numpy as np
import pytest
from tools.tensor_core_model import CORES, truncated_product

import lightsched as ls
from lightsched import ops, te
from lightsched.tools import check as checking
from lightsched.tools.check import check, tensor_core_depths
from lightsched.tools.compare import compare, tolerance_for
from lightsched.tools.inputs import random_inputs

DEPTH, SLOW = te.var("depth"), pytest.mark.slow


def product(rows, depth, dtype="float16"):
    a, b = te.placeholder((rows, depth), dtype, name="a"), te.placeholder((16, depth), dtype, name="b")
    k = te.reduce_axis((0, depth))
    terms = lambda i, j: te.sum(a[i, k].astype("float32") * b[j, k].astype("float32"), k)  # noqa: E731
    return [a, b, te.compute((rows, 16), terms, name="c")]


@functools.cache
def schedule():
    return ls.apply_default_schedule(te.function(product(32, DEPTH)), "sm_80")


def operands(depth, kind="signed"):
    inputs = random_inputs(schedule().functions[0].function, {"depth": depth})
    a, b = inputs["a"], inputs["b"]
    return {"signed": (a, b), "positive": (abs(a), abs(b)), "with itself": (a, a[:16])}[kind]


@functools.cache
def modelled(card, depth, kind="signed"):
    return truncated_product(*operands(depth, kind), card)


def wrong_values(monkeypatch, a, b, result):
    """What `check` makes of a GPU that gives this result."""
    monkeypatch.setattr(checking.Executable, "run", lambda self, inputs: {"c": result})
    return check(schedule(), {"a": a, "b": b}, "gpu").comparisons[0].wrong


@pytest.mark.parametrize(
    ("card", "terms", "total"),
    [
        ("a100", [1, 2**-24, 2**-24], 1 + 2**-23),  # one extra bit
        ("a100", [1] + [2**-25] * 4, 1),
        ("h100", [1] + [2**-25] * 4, 1 + 2**-23),  # two
        ("h100", [1] + [2**-26] * 8, 1),
        ("h100", [-1] + [-(2**-25)] * 3, -1),  # toward zero, not to the nearest
        ("a100", [1, 2**-24, *[0] * 6, 2**-24], 1),  # in two steps
        ("h100", [1, 2**-24, *[0] * 6, 2**-24], 1 + 2**-23),
    ],
)
def test_the_model(card, terms, total):
    assert truncated_product(np.array([terms]), np.ones((1, len(terms))), card).item() == total


@pytest.mark.parametrize(
    ("card", "depth", "kind"),
    [
        ("a100", 2048, "with itself"),
        ("a100", 28_672, "signed"),
        ("a100", 28_672, "with itself"),
        ("h100", 28_672, "signed"),
        ("h100", 57_344, "positive"),
        *(pytest.param(card, 131_072, kind, marks=SLOW) for card in CORES for kind in ("signed", "positive")),
    ],
)
def test_a_right_product_passes(monkeypatch, card, depth, kind):
    assert not wrong_values(monkeypatch, *operands(depth, kind), modelled(card, depth, kind))


@pytest.mark.parametrize("kind", ["signed", "with itself"])
def test_the_allowance_is_less_than_five_times_what_the_model_needs(monkeypatch, kind):
    a, b = operands(28_672, kind)
    exact = a.astype(np.float64) @ b.astype(np.float64).T
    assert wrong_values(monkeypatch, a, b, (exact + 5 * (modelled("a100", 28_672, kind) - exact)).astype(np.float32))


@pytest.mark.parametrize(
    ("depth", "dropped", "share"), [(28_672, 1, 0.7), (28_672, 16, 0.9), pytest.param(131_072, 16, 0.6, marks=SLOW)]
)
def test_a_dropped_term_or_step_is_caught_in_most_results(monkeypatch, depth, dropped, share):
    a, b = operands(depth)
    result = modelled("a100", depth) - a[:, -dropped:].astype(np.float32) @ b[:, -dropped:].astype(np.float32).T
    assert wrong_values(monkeypatch, a, b, result) > share * result.size


def test_the_simulator_gets_no_allowance():
    function, (a, b) = schedule().functions[0].function, operands(28_672)
    want = ls.reference(ls.Module((function,)), {"a": a, "b": b})["c"]
    assert compare("c", modelled("h100", 28_672), want, tolerance_for(function, function.outputs[0])).wrong


def convolution():
    x, w = te.placeholder((1, 8, 8, 512), "float16", name="x"), te.placeholder((64, 3, 3, 512), "float16", name="w")
    return [x, w, ops.relu(ops.conv2d(x, w, padding=1, layout="NHWC"))]


@pytest.mark.parametrize(
    ("tensors", "target", "depths"),
    [
        (product(256, 8192), "sm_90a", [8192]),
        (convolution(), "sm_80", [4608]),
        (product(1, 8192), "sm_80", []),
        (product(32, 8192, "float32"), "sm_80", []),
    ],
    ids=["wgmma", "convolution", "GEMV", "float32"],
)
def test_only_sums_on_tensor_cores_get_an_allowance(tensors, target, depths):
    module = te.function(tensors)
    assert [*tensor_core_depths(ls.apply_default_schedule(module, target), module.function(), {}).values()] == depths
