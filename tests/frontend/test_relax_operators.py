"""Operators that stay after LegalizeOps, and shapes that are computed in tensors."""

import math
import random

import numpy as np
import pytest

import lightsched as ls


def run(call, device=None, **arrays):
    signature = ", ".join(f'{k}: R.Tensor(("{k}_rows", "{k}_columns"), "{v.dtype}")' for k, v in arrays.items())
    signature = signature.replace('"u_columns"', "1").replace('"rows_columns"', "1")
    mod = ls.parse(f"@I.ir_module\nclass Module:\n    @R.function\n    def main({signature}):\n        return {call}\n")
    outputs = ls.compile_and_run(mod, arrays, "sm_80", device=device) if device else ls.reference(mod, arrays)
    return [outputs[name] for name in mod.function("main").returns]


def random_call(choose, x):
    """A call, and its results by NumPy."""
    axis, flag, dtype = choose([0, 1, -1]), choose([False, True]), choose(["int32", "int64"])
    order = np.argsort(-x if flag else x, axis, kind="stable").astype(dtype)
    name = choose(["cumsum", "cumprod", "sort", "argsort", "topk", "topk"])
    if name == "sort":
        return f"R.sort(x, axis={axis}, descending={flag})", [np.take_along_axis(x, order, axis)]
    if name == "argsort":
        return f"R.argsort(x, axis={axis}, descending={flag}, dtype={dtype!r})", [order]
    if name == "topk":
        k, kind = choose([0, 1, 3]), choose(["both", "values", "indices"])
        order = order.take(range(k), axis) if k else order
        results = {"values": [np.take_along_axis(x, order, axis)], "indices": [order]}
        call = f"R.topk(x, k={k}, axis={axis}, ret_type={kind!r}, largest={flag}, dtype={dtype!r})"
        return call, results.get(kind, results["values"] + results["indices"])
    axis, dtype = choose([axis, None]), choose([None, "void", "int64"])
    totals = getattr(np, name)(x, axis, dtype="int64" if dtype == "int64" else x.dtype)
    if flag:
        totals = np.delete(np.insert(totals, 0, name == "cumprod", axis or 0), -1, axis or 0)
    return f"R.{name}(x, axis={axis}, dtype={dtype!r}, exclusive={flag})", [totals]


def check_random_call(seed, device=None):
    x = np.random.default_rng(seed).choice([-2, -1, 1, 1, 2], (4, 6)).astype(["float32", "int32"][seed % 2])
    call, expected = random_call(random.Random(seed).choice, x)
    for ours, theirs in zip(run(call, device, x=x), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, call, strict=True)


def test_random_scans_and_sorts():
    for seed in range(80):
        check_random_call(seed)


@pytest.mark.slow
def test_kernels_of_random_scans_and_sorts(device):
    for seed in range(16):
        check_random_call(seed, device)


def test_topk_keeps_its_shape_when_the_axis_is_short():
    (values,) = run('R.topk(x, k=3, ret_type="values")', x=np.array([[1, 2]], "int32"))
    assert values.tolist() == [[2, 1, 0]]


def test_sampling_takes_the_entry_that_crosses_the_draw(device):
    p = np.array([[0, 0.25, 0, 0.75], [0.5, 0.25, 0.125, 0.125]], "float32")
    u, rows = np.array([[0, 0.25, 0.5, 0.8, 1]], "float32").T.copy(), np.array([[0, 0, 1, 1, 1]], "int32").T.copy()
    (tokens,) = run('R.multinomial_from_uniform(p, u, rows, dtype="int64")', device, p=p, u=u, rows=rows)
    assert tokens.tolist() == [[1], [3], [1], [2], [3]]


STEPS = {
    "a + 3": lambda a, b: a + 3,
    "a * b": lambda a, b: a * b,
    "T.int64(0) - (b - a) // T.int64(3)": lambda a, b: -((b - a) // 3),
    "T.max(a - 4, b % 3)": lambda a, b: max(a - 4, b % 3),
    "T.Select(a == b or a < 2, T.int64(7), a)": lambda a, b: 7 if a == b or a < 2 else a,
    'T.Cast("int64", T.ceil(T.Cast("float64", a) / T.float64(1.5)))': lambda a, b: math.ceil(a / 1.5),
    'T.Cast("int64", T.Cast("float32", a - b) * T.float32(0.75))': lambda a, b: int((a - b) * 0.75),
    'T.Cast("int64", T.floor(T.Cast("float32", a) / T.float32(-2)))': lambda a, b: math.floor(a / -2),
}
COUNT = """
@I.ir_module
class Module:
{steps}
    @T.prim_func
    def count(out: T.Buffer(("k",), "int64")):
        for i in range(k):
            out[i] = i

    @R.function
    def main(x: R.Tensor(("n", "m"), "int32")):
        cls = Module
        k = T.int64()
        sizes = R.shape_to_tensor(R.shape_of(x))
{calls}
        R.match_cast(R.tensor_to_shape(sizes), R.Shape([k, m]))
        return R.call_tir(cls.count, (), R.Tensor((k,), "int64"))
"""
STEP = """
    @T.prim_func
    def step{0}(x: T.Buffer((2,), "int64"), y: T.Buffer((2,), "int64")):
        a, b = x[0], x[1]
        for i in range(2):
            y[i] = T.if_then_else(i == 0, {1}, b)
"""


@pytest.mark.parametrize("seed", range(20))
def test_random_arithmetic_on_a_shape_gives_a_size(seed):
    chosen = random.Random(seed).choices([*STEPS], k=3)
    steps = "".join(STEP.format(*each) for each in enumerate([*chosen, "T.max(a, 0)"]))
    calls = "\n".join(f'        sizes = R.call_tir(cls.step{i}, (sizes,), R.Tensor((2,), "int64"))' for i in range(4))
    mod = ls.parse(COUNT.format(steps=steps, calls=calls))
    for n, m in (1, 1), (9, 2), (5, 12):
        length = n
        for step in chosen:
            length = STEPS[step](length, m)
        (got,) = ls.reference(mod, {"x": np.zeros((n, m), "int32")}, function="main").values()
        assert got.tolist() == [*range(length)], chosen


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Field 'elem_type'")
@pytest.mark.parametrize(("dtype", "start", "step"), [("int64", 0, 1), ("int32", 2, 3), ("float32", 1, 0.5)])
def test_onnx_range_cumsum_and_topk_over_a_symbolic_length(dtype, start, step, device):
    onnx, relax = pytest.importorskip("onnx"), pytest.importorskip("tvm.relax")
    from onnx import helper, numpy_helper
    from onnx.reference import ReferenceEvaluator
    from tvm.relax.frontend.onnx import from_onnx

    constants = {"one": np.array(1), "k": np.array([2]), "start": np.array(start, dtype), "step": np.array(step, dtype)}
    nodes = [
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("Gather", ["shape", "one"], ["length"]),
        helper.make_node("Cast", ["length"], ["limit"], to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))),
        helper.make_node("Range", ["start", "limit", "step"], ["positions"]),
        helper.make_node("CumSum", ["x", "one"], ["totals"], exclusive=1, reverse=1),
        helper.make_node("TopK", ["totals", "k"], ["values", "indices"], largest=0),
        helper.make_node("Neg", ["values"], ["negated"]),
    ]
    given = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [3, "seq"])
    kind = helper.make_tensor_value_info
    results = [kind(name, onnx.TensorProto.UNDEFINED, None) for name in ("positions", "negated", "indices")]
    weights = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "g", [given], results, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
    exe = ls.build(relax.transform.LegalizeOps()(from_onnx(model)), "sm_80", device, function="main")
    for length in 2, 11:
        x = np.random.default_rng(length).normal(size=(3, length)).astype("float32")
        for ours, theirs in zip(exe(x), ReferenceEvaluator(model).run(None, {"x": x}), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
