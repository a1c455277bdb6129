"""Relax functions as text, which need no TVM. The expected values are plain NumPy's."""

import pickle
import textwrap

import numpy as np
import pytest

import lightsched as ls
from lightsched import te

FUNCTIONS = """\
n = TypeVar("n")
m = TypeVar("m")
@I.ir_module
class Module:
    @T.prim_func
    def add(a: T.Buffer((n,), "int32"), b: T.Buffer((n,), "int32"), c: T.Buffer((n,), "int32")):
        for i in range(n):
            c[i] = a[i] + b[i]

    @T.prim_func
    def join(a: T.Buffer((n,), "int32"), b: T.Buffer((m,), "int32"), c: T.Buffer((n + m,), "int32")):
        for i in range(n + m):
            c[i] = T.if_then_else(i < n, a[i], b[i - n])

    @T.prim_func
    def halves(a: T.Buffer((2 * n,), "int32"), low: T.Buffer((n,), "int32"), high: T.Buffer((n,), "int32")):
        for i in range(n):
            low[i] = a[i]
        for i in range(n):
            high[i] = a[i + n]

    @T.prim_func
    def row_sums(a: T.Buffer((n, m), "int32"), s: T.Buffer((n,), "int32")):
        for i, k in T.grid(n, m):
            with T.block("sum"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    s[vi] = 0
                s[vi] = s[vi] + a[vi, vk]

    @T.prim_func
    def set_first(a: T.Buffer((n,), "int32"), value: T.int32):
        a[0] = value

    @T.prim_func
    def first_only(value: T.Buffer((), "int32"), a: T.Buffer((n,), "int32")):
        a[0] = value[()]

    @T.prim_func
    def take(a: T.Buffer((n,), "int32"), index: T.Buffer((), "int64"), b: T.Buffer((), "int32")):
        b[()] = a[index[()]]

    @T.prim_func
    def count(out: T.Buffer((n,), "int32"), start: T.int64):
        for i in range(n):
            out[i] = T.Cast("int32", start + i)

    @T.prim_func
    def outside(a: T.Buffer((n,), "int32"), b: T.Buffer((n,), "int32")):
        T.call_extern("handle", "copy", a.data, b.data)

    @R.function(private=True)
    def swapped(a: R.Tensor((m,), "int32"), b: R.Tensor((n,), "int32")):
        cls = Module
        both = R.call_tir(cls.join, (b, a), out_ty=R.Tensor((n + m,), "int32"))
        return both
"""
FIRST_LINE = FUNCTIONS.count("\n") + 4  # of the body of `main`
X, Y = 'x: R.Tensor((n,), "int32")', 'y: R.Tensor((m,), "int32")'
VECTOR = 'R.Tensor((n,), "int32")'


def module(parameters, body):
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 8)
    return ls.parse(f"{FUNCTIONS}    @R.function\n    def main({parameters}):\n        cls = Module\n{body}\n")


def results(mod, **inputs):
    arrays = {name: np.array(value, np.int32) if isinstance(value, list) else value for name, value in inputs.items()}
    outputs = ls.reference(mod, arrays, function="main")
    return [outputs[name].tolist() for name in mod.function("main").returns]


def test_a_callee_has_sizes_of_its_own():
    mod = module(f"{X}, {Y}", "a = cls.swapped(x, y)\nb = cls.swapped(a, x)\nreturn b")
    assert results(mod, x=[1, 2], y=[7, 8, 9]) == [[1, 2, 7, 8, 9, 1, 2]]


def test_tuples_in_and_out():
    body = f"""
        with R.dataflow():
            parts = R.call_tir(cls.halves, (p[1][0],), out_ty=[{VECTOR}, {VECTOR}])
            low, high = parts
            total = R.call_tir(cls.add, R.tuple(high, p[0]), out_sinfo={VECTOR})
            R.output(total)
        return (total, (parts[0], p[0]), low)
    """
    mod = module(f'p: R.Tuple({VECTOR}, R.Tuple(R.Tensor(("2 * n",), "int32")))', body)
    assert results(mod, p_0=[10, 20], p_1_0=[1, 2, 3, 4]) == [[13, 24], [1, 2], [10, 20], [1, 2]]


@pytest.mark.parametrize("shape", ["R.shape([n, 2, 3])", "(n, 2, -1)", "[R.shape_of(x)[0], 2, 3]"])
def test_reshapes(shape):
    body = f"""
        cube = R.reshape(x, {shape})
        rows = R.reshape(cube, R.shape([n * 2, 3]))
        return R.call_tir(cls.row_sums, (rows,), out_ty=R.Tensor((n * 2,), "int32"))
    """
    x = np.arange(18, dtype=np.int32).reshape(3, 6)
    assert results(module('x: R.Tensor((n, 6), "int32")', body), x=x) == [x.reshape(6, 3).sum(1).tolist()]


def test_sizes_as_shapes_scalars_and_casts():
    body = """
        q = T.int64()
        z = R.match_cast(u, R.Tensor((q,), "int32"))
        older = R.call_tir(cls.count, R.tuple(), R.Tensor((m,), "int32"), tir_vars=R.shape([q + k]))
        return older, R.shape_to_tensor(R.shape([q, m * 2]))
    """
    mod = module('u: R.Tensor(dtype="int32", ndim=1), s: R.Shape([m]), k: T.int64', body)
    assert results(mod, u=[0] * 5, m=3, k=2) == [[7, 8, 9], [5, 6]]


def test_a_shape_as_a_tensor_after_tvms_passes():
    body = """
        sizes = R.call_pure_packed("relax.run.shape_to_tensor", R.shape_of(x), ty_args=(R.Tensor((1,), "int64"),))
        return sizes, R.call_tir(cls.take, (x, R.const(2, "int64")), R.Tensor((), "int32"))
    """
    assert results(module(X, body), x=[4, 5, 6]) == [[3], 6]


@pytest.mark.parametrize("name", ["1.0.bias", "1_0_bias", "_1_0_bias"])
def test_a_weight_whose_name_starts_with_a_digit(name):
    mod = module(f"{X}, 1_0_bias: {VECTOR}", f"return R.call_tir(cls.add, (x, 1_0_bias), {VECTOR})")
    exe = ls.build(mod, "sm_80", "sim", function="main", constants={name: np.array([1, 2], np.int32)})
    assert exe(np.array([10, 20], np.int32)).tolist() == [11, 22]


def test_a_cast_to_a_known_size_is_checked_at_each_call():
    mod = module(f"{X}, {Y}", f"z = R.match_cast(y, {VECTOR})\nreturn R.call_tir(cls.add, (x, z), out_ty={VECTOR})")
    assert results(mod, x=[1, 2], y=[3, 4]) == [[4, 6]]
    with pytest.raises(ls.Error, match=r"'y' must have shape \(n,\), not \(3,\)"):
        results(mod, x=[1, 2], y=[3, 4, 5])


def test_a_local_function_sees_its_surroundings_and_serves_two_sizes():
    body = """
        @R.function
        def after_x(a: R.Tensor((m,), "int32")):
            return R.call_tir(cls.join, (x, a), out_ty=R.Tensor((n + m,), "int32"))
        return after_x(after_x(x))
    """
    assert results(module(X, body), x=[1, 2]) == [[1, 2] * 3]


def test_what_a_call_leaves_unwritten_is_zero():
    mod = module(X, f'return R.call_tir(cls.first_only, (R.const(-3, "int32"),), out_ty={VECTOR})')
    assert results(mod, x=[1, 2, 3]) == [[-3, 0, 0]]


def test_calls_in_place_keep_the_order_of_the_results(device):
    body = f"""
        before = R.call_tir(cls.add, (x, x), out_ty={VECTOR})
        changed = R.call_tir_inplace(cls.set_first, (x, R.prim_value(9)), inplace_indices=[0], out_ty={VECTOR})
        after = R.call_tir(cls.add, (changed, before), out_ty={VECTOR})
        again = R.call_tir_inplace(cls.set_first, (before, v), 0, {VECTOR})
        return after, changed, again
    """
    exe = ls.build(module(f'{X}, v: R.Prim("int32")', body), "sm_80", device, function="main")
    x, expected = np.array([1, 2, 3], np.int32), [[11, 6, 9], [9, 2, 3], [5, 4, 6]]
    assert [each.tolist() for each in pickle.loads(pickle.dumps(exe))(x, 5)] == expected
    assert x.tolist() == [1, 2, 3]
    out = np.zeros_like(x), x, np.zeros_like(x)
    exe(x, 5, out=out)
    assert [each.tolist() for each in out] == expected


def test_calls_are_fused_afresh_and_parameters_may_be_constants(device):
    body = """
        sums = R.call_tir(cls.row_sums, (a,), out_ty=R.Tensor((3,), "int32"))
        return R.call_tir(cls.add, (sums, fc_bias), out_ty=R.Tensor((3,), "int32"))
    """
    mod = module('a: R.Tensor((3, m), "int32"), fc_bias: R.Tensor((3,), "int32")', body)
    schedule = ls.apply_default_schedule(mod, "sm_80", function="main", constants=["fc.bias"])
    assert schedule.report({"m": 8})[-1]["stages"] == ["sums.sum", "result.c"]
    exe = ls.build(schedule, device=device, constants={"fc.bias": np.array([1, 2, 3], np.int32)})
    assert exe(np.ones((3, 8), np.int32)).tolist() == [9, 10, 11]


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(seed):
    random = np.random.default_rng(seed)
    sizes = {"n": int(random.integers(1, 5)), "m": int(random.integers(1, 5))}
    inputs = {name: random.integers(-9, 9, sizes[dim], np.int32) for name, dim in zip("xy", "nm", strict=True)}
    values, lines = {"x": ("n", inputs["x"].copy()), "y": ("m", inputs["y"].copy())}, []
    for step in range(8):
        (a, (p, u)), (b, (q, v)) = ([*values.items()][i] for i in random.integers(len(values), size=2))
        kind = random.integers(5)
        if kind == 0:
            size, value, call = f"{q} + {p}", np.concatenate([v, u]), f"cls.swapped({a}, {b})"
        elif kind == 1:
            size, value, call = p, 2 * u, f"R.call_tir(cls.add, ({a}, {a}), OUT)"
        elif kind == 2:
            u[0] = step
            size, value, call = p, u, f"R.call_tir_inplace(cls.set_first, ({a}, {step}), [0], OUT)"
        elif kind == 3:
            pairs = f"R.reshape(cls.swapped({a}, {a}), ({p}, 2))"
            size, value, call = p, np.tile(u, 2).reshape(-1, 2).sum(1), f"R.call_tir(cls.row_sums, ({pairs},), OUT)"
        else:
            size, value, call = p, u.copy(), f"R.call_tir(cls.halves, (cls.swapped({a}, {a}),), [OUT, OUT])[1]"
        lines.append(f"v{step} = " + call.replace("OUT", f'R.Tensor(({size},), "int32")'))
        values[f"v{step}"] = size, value
    returned = list(random.choice(list(values), 3))
    mod = module(f"{X}, {Y}", "\n".join([*lines, f"return {', '.join(returned)}"]))
    assert results(mod, **inputs)[:3] == [values[name][1].tolist() for name in returned]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("if x:\n    y = x\nelse:\n    y = x\nreturn y", "control flow .* choose between them in Python"),
        ("return cls.main(x)", "calls itself"),
        ("return R.nn.relu(x)", "R.nn.relu is not a call to TensorIR: .* relax.transform.LegalizeOps"),
        ("return x + x", "LegalizeOps"),
        (f'return R.call_dps_packed("sort", (x,), out_ty={VECTOR})', "calls outside code.*split the function"),
        ('return R.builtin.alloc_tensor(R.shape([n]), "int32", 0)', "already lowered"),
        ("return R.tensor_to_shape(x)", "depends on data"),
        ('return R.call_pure_packed("vm.builtin.tensor_to_shape", x)', "depends on data"),
        ('return R.call_tir(cls.take, (x, R.const(-1, "int64")), R.Tensor((), "int32"))', "index that is out of range"),
        ('return metadata["ir.GenericConst"][0]', "text does not hold its values. Pass the tvm.IRModule.*constants="),
        (f"return R.call_tir(cls.missing, (x,), {VECTOR})", "no function 'missing'"),
        (f"return R.call_tir(cls.add, (x,), {VECTOR})", "add has 3 parameters, and the call fills 2"),
        (
            'return R.call_tir(cls.add, (x, x), R.Tensor((n,), "int64"))',
            r"'c' of add is int32\(n\), and is given int64",
        ),
        ('return R.call_tir(cls.add, (x, x), R.Tensor((n + 1,), "int32"))', r"n and n \+ 1 may differ"),
        ('return R.call_tir(cls.add, (x, x), R.Tensor((m,), "int32"))', "no parameter's shape gives the size 'm'"),
        (f"return R.call_tir_inplace(cls.set_first, (x, 1), [2], {VECTOR})", "inplace_indices"),
        ("return R.reshape(R.const(1), (2,))", "cannot reshape"),
    ],
)
def test_refusals_name_the_line_and_what_to_do(body, cause):
    mod = module(X, body)
    with pytest.raises(ls.Error, match=f":{FIRST_LINE}: .*{cause}"):
        ls.build(mod, "sm_80", "sim", function="main")


def test_a_refused_function_stops_only_those_that_call_it(device):
    mod = module(X, f"return R.call_tir(cls.outside, (x,), {VECTOR})")
    line = FUNCTIONS.count("\n", 0, FUNCTIONS.index("T.call_extern")) + 1
    with pytest.warns(RuntimeWarning, match="'outside' is left out"):
        exe = pickle.loads(pickle.dumps(ls.build(mod, "sm_80", device)))
    assert exe["add"](*np.ones((2, 3), np.int32)).tolist() == [2, 2, 2]
    for ask in (lambda: exe["outside"], lambda: mod.function("outside"), lambda: mod.function("main")):
        with pytest.raises(ls.Error, match=f":{line}: .*outside code"):
            ask()


def test_the_one_readable_function_is_not_taken_for_a_refused_one():
    functions = FUNCTIONS.split("\n\n")
    mod = ls.parse(f"{functions[0]}\n{functions[-2]}")
    with pytest.raises(ls.Error, match=r"several functions.*\(it has add, outside\)"):
        ls.compile_and_run(mod, {}, "sm_80", "sim")
    with pytest.warns(RuntimeWarning), pytest.raises(ls.Error, match="several functions"):
        ls.build(mod, "sm_80", "sim")(*np.ones((2, 3), np.int32))


def test_without_a_name_the_tensor_ir_function_is_meant():
    text = FUNCTIONS.split("\n\n")[0] + f"\n    @R.function\n    def main({X}):\n        return R.nn.relu(x)\n"
    assert ls.parse(text).function().name == "add"


def test_a_module_that_is_not_legalised_is_refused_at_once():
    with pytest.raises(ls.Error, match=r":3: R\.nn\.relu .*LegalizeOps"):
        ls.parse('@R.function\ndef main(x: R.Tensor((4,), "float32")):\n    return R.nn.relu(x)')


@pytest.mark.parametrize("start", [b"\x08\x0a\x12\x07pytorch\x1a\x052.1.0:", b"\x08\x07:\xfe\x01\n\x10"])
def test_an_onnx_file_is_shown_the_way_in(start, tmp_path):
    (tmp_path / "model").write_bytes(start + bytes(range(256)))
    with pytest.raises(ls.Error, match=r"is an ONNX model.*from_onnx.*LegalizeOps"):
        ls.load(tmp_path / "model")


@pytest.mark.parametrize("offsets", [(0, 0, 0), (9, 9, 9), (-3, -3, -3), (0, 0, 1), (0, 1, 0), (1, 0, 0)])
def test_tvms_causal_mask_is_attention_only_if_its_triangles_make_a_softmax(offsets, device):
    def triangle(x, offset):
        return te.compute(x.shape, lambda i, j: te.if_then_else(j <= i + offset, x[i, j], 0))

    q, k, v = (te.placeholder((40, 32), "float16", name) for name in "qkv")
    scores = triangle(ls.ops.dense(q, k), offsets[0])
    powers = te.exp(scores - ls.ops.max(scores, axis=1, keepdims=True))
    weights = triangle(powers, offsets[1]) / ls.ops.sum(triangle(powers, offsets[2]), axis=1, keepdims=True)
    schedule = ls.apply_default_schedule(te.function([q, k, v, ls.ops.matmul(weights, v)]), "sm_80")
    is_softmax = offsets[0] >= offsets[1] == offsets[2]  # a maximum over more keys cancels too
    assert ({launch["rule"] for launch in schedule.report()} == {"Attention"}) == is_softmax

    q, k, v = np.random.default_rng(0).normal(0, 0.4, (3, 40, 32)).astype(np.float16)
    powers = np.exp(np.tril(q.astype(float) @ k.T, offsets[0]))
    with np.errstate(invalid="ignore"):  # a row that sees no key
        expected = np.tril(powers, offsets[1]) / np.tril(powers, offsets[2]).sum(1, keepdims=True) @ v
    np.testing.assert_allclose(ls.build(schedule, device=device)(q, k, v), expected, atol=4e-3)


def test_too_many_stages_are_refused_before_any_is_inlined(monkeypatch):
    call = f"x = R.call_tir(cls.add, (x, x), out_ty={VECTOR})\n"
    with pytest.raises(ls.Error, match="more than 50000 stages"):
        module(X, call * 52_000 + ")")  # the stray bracket shows that the text is not even parsed

    head = f"    @R.function\n    def f{{}}({X}):\n        cls = Module\n"
    levels = (head.format(n + 1) + f"        x = cls.f{n}(x)\n" * 2 + "        return x\n" for n in range(16))
    doubling = ls.parse(f"{FUNCTIONS}{head.format(0)}        {call}        return x\n{''.join(levels)}")
    assert len(doubling.function("f3").stages) == 8
    monkeypatch.delattr("lightsched.frontend.inlining.Inliner.inline")
    with pytest.raises(ls.Error, match="more than 50000 stages"):
        doubling.function("f16")
