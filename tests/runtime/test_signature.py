import numpy as np
import pytest

from lightsched.errors import Error
from lightsched.ir import expr as ir
from lightsched.ir.function import Function, Parameter
from lightsched.ir.traverse import evaluate_size
from lightsched.runtime import sizes
from lightsched.runtime.signature import bind_inputs

n, m = ir.dim("n"), ir.dim("m")


def function(*shapes, output=(), scalars=()):
    def buffer(name, shape):
        return ir.Buffer(name, tuple(map(ir.as_index, shape)), "int8")

    inputs = [Parameter(name, input=buffer(name, shape)) for name, shape in zip("abc", shapes, strict=False)]
    numbers = [Parameter(scalar.value, scalar=scalar) for scalar in scalars]
    return Function("f", (*inputs, *numbers, Parameter("y", output=buffer("y", output))), ())


def arrays(*shapes):
    return {name: np.broadcast_to(np.int8(0), shape) for name, shape in zip("abc", shapes, strict=False)}


@pytest.mark.parametrize(
    ("declared", "actual", "dims"),
    [
        ([(n + 1,)], [(1,)], {"n": 0}),
        ([(2 * n, 3)], [(14, 3)], {"n": 7}),
        ([(100 - n,)], [(93,)], {"n": 7}),
        ([(n * n,)], [(49,)], {"n": 7}),
        ([(n * m,), (m,)], [(21,), (3,)], {"n": 7, "m": 3}),
        ([(n + m,), (2 * m + 1,)], [(10,), (7,)], {"n": 7, "m": 3}),
        ([(n // 2,), ((n + 1) // 2,)], [(3,), (4,)], {"n": 7}),
        ([(n % 4, (n + 31) // 32), (n,)], [(3, 1), (7,)], {"n": 7}),
    ],
)
def test_dims_are_solved_from_shapes(declared, actual, dims):
    assert bind_inputs(function(*declared), arrays(*actual))[0] == dims


@pytest.mark.parametrize(
    ("declared", "actual", "message"),
    [
        ([(n, 3)], [(5,)], r"'a' must have shape \(n, 3\), not \(5,\)"),
        ([(2 * n,)], [(7,)], r"shape \(2 \* n,\), not \(7,\)"),
        ([(n + 1,)], [(0,)], r"shape \(n \+ 1,\)"),
        ([(n + 1,), (n,)], [(5,), (5,)], r"'a' must have .* where n = 5 from 'b'"),
        ([(n,)], [(2**31,)], "makes n 2147483648; the limit is 2147483647"),
        ([(n // 2,)], [(3,)], "do not determine n"),
        ([(n * m,), (m,)], [(0,), (0,)], "do not determine n"),
    ],
)
def test_shapes_that_do_not_fit(declared, actual, message):
    with pytest.raises(Error, match=message):
        bind_inputs(function(*declared), arrays(*actual))


def test_any_dim_may_be_given_by_name():
    assert bind_inputs(function((n // 2,), output=(m,)), arrays((3,)) | {"n": 7, "m": 2})[0] == {"n": 7, "m": 2}


def test_a_negative_output_extent_is_refused():
    with pytest.raises(Error, match=r"'y' of shape \(n - 2,\) would be \(-1,\) for n = 1"):
        bind_inputs(function((n,), output=(n - 2,)), arrays((1,)))


def test_a_size_parameter_is_inferred_or_must_agree():
    f = function((n,), scalars=[n])
    assert bind_inputs(f, arrays((5,)))[1]["n"] == bind_inputs(f, arrays((5,)) | {"n": np.int64(5)})[1]["n"] == 5
    for wrong, message in ((4, "where n = 4 as given"), (-1, "from 0 to"), (5.0, "must be an integer")):
        with pytest.raises(Error, match=message):
            bind_inputs(f, arrays((5,)) | {"n": wrong})


@pytest.mark.parametrize(
    ("dtype", "given", "stored"),
    [
        ("float16", 0.1, np.float16(0.1)),
        ("float16", 1e9, np.inf),
        ("float32", -(10**400), -np.inf),
        ("bfloat16", 257, 256),
        ("uint64", 2**64 - 1, 2**64 - 1),
        ("bool", np.True_, True),
        ("int8", 128, None),
        ("int32", 1.5, None),
        ("float32", np.zeros(1), None),
    ],
)
def test_scalars_take_their_declared_type(dtype, given, stored):
    f = function(scalars=[ir.scalar("s", dtype)])
    if stored is None:
        with pytest.raises(Error, match="'s' must be"):
            bind_inputs(f, {"s": given})
    else:
        value = bind_inputs(f, {"s": given})[1]["s"]
        assert value.dtype.name == dtype and value == stored


def test_names_and_kinds_are_checked():
    f = function((), (2,))
    good = {"a": 3, "b": np.zeros(2, np.int8)}
    assert bind_inputs(f, good)[1]["a"].shape == ()
    for inputs, message in (
        ({}, "missing inputs 'a', 'b'"),
        (good | {"z": 1}, "'z' is not an input"),
        (good | {"y": 1}, "'y' is an output"),
        (good | {"b": np.zeros(2)}, "'b' must be int8, not float64"),
        (good | {"b": [0, 0]}, "not list"),
        ([1, 2], "must be a dict"),
    ):
        with pytest.raises(Error, match=message):
            bind_inputs(f, inputs)


def test_sizes_as_data_agree_with_the_ir_and_bisection_misses_no_solution():
    random = np.random.default_rng(0)
    operations = ["add", "sub", "mul", "floordiv", "floormod", "truncdiv", "min", "max"]

    def draw(depth):
        if depth == 0:
            return n if random.random() < 0.5 else ir.const(int(random.integers(-3, 6)))
        return ir.binary(str(random.choice(operations)), draw(depth - 1), draw(int(random.integers(depth))))

    solved = 0
    for _ in range(300):
        expr = draw(2)
        size, table = sizes.from_expr(expr), [evaluate_size(expr, {"n": value}) for value in range(30)]
        assert [sizes.evaluate(size, {"n": value}) for value in range(30)] == table
        if (found := sizes.solutions(size, "n", table[7], {})) is not None:
            assert [value in found for value in range(30)] == [entry == table[7] for entry in table], size
            solved += 1
    assert solved > 100
