"""The tensor-expression builder, and the operators that PyTorch has no twin for."""

import math

import numpy as np
import pytest
from frontend.scripts import run

import lightsched as ls
from lightsched import ops, te

NAN = math.nan


def value_of(result, **inputs):
    """Each input is a tensor and its values."""
    function = te.function({name: tensor for name, (tensor, _) in inputs.items()} | {"y": result}).function()
    return run(function, **{name: values for name, (_, values) in inputs.items()})["y"]


def test_conv_bias_relu_pad():
    x = te.placeholder((1, 2, 3, 3), "float16", "x")
    w = te.placeholder((1, 2, 2, 2), "float16", "w")
    b = te.placeholder((1, 1, 1), "float16", "b")
    y = ops.pad(ops.relu(ops.conv2d(x, w) + b), [(0, 1), (1, 0)], name="y")
    function = te.function([x, w, b, y]).function()
    assert [stage.name for stage in function.stages] == ["conv2d", "add", "relu", "y"]
    assert {stage.location.file for stage in function.stages} == {__file__}
    got = run(function, x=np.arange(18).reshape(x.shape), w=np.ones(w.shape), b=[[[-65]]])["y"]
    assert got.dtype == "float16"
    assert got.tolist() == [[[[0, 0, 0], [0, 11, 19], [0, 0, 0]]]]


def test_one_definition_gives_one_text():
    def build():
        x = te.placeholder((te.var("n"), 7), name="x")
        return repr(te.function([x, ops.adaptive_avg_pool(x[None], 3)]))

    assert build() == build()


def test_sizes_and_scalars():
    n, count, alpha = te.var("n"), te.var("count"), te.scalar("alpha")
    x = te.placeholder(n, name="x")
    y = te.compute(count + n, lambda i: te.if_then_else(i < n, x[i] * alpha, i), "y")
    function = te.function([x, alpha, count, y]).function()
    assert run(function, x=[1, 2], alpha=0.5, count=2)["y"].tolist() == [0.5, 1, 2, 3]
    assert run(function, x=[], alpha=0.5, count=0)["y"].tolist() == []


def test_where_init_and_an_extent_that_follows_the_index():
    x = te.placeholder(4, "int32")

    def window(i):
        k = te.reduce_axis((i - 1, i + 1))
        return te.sum(x[k], k, where=k >= 0, init=100 * i)

    assert value_of(te.compute(4, window), x=(x, [1, 2, 3, 4])).tolist() == [1, 103, 205, 307]


def test_axes_of_one_name_stay_apart():
    x = te.placeholder((2, 2), "int32")
    first, second = te.reduce_axis(2), te.reduce_axis(2)
    total = te.compute(2, lambda k: te.sum(x[first, second] * k, [first, second]))
    assert value_of(total, x=(x, [[1, 2], [3, 4]])).tolist() == [0, 10]


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [([1, 5, 5], {}, 1), ([1, 5, 5], {"last": True}, 2), ([1, NAN, 9, NAN], {}, 1), ([-math.inf] * 3, {}, 0)],
)
def test_argmax(values, options, expected):
    x = te.placeholder(len(values))
    assert value_of(ops.argmax(x, **options), x=(x, values)) == expected
    assert value_of(ops.argmin(-x, **options), x=(x, values)) == expected


def test_comm_reducer():
    def merge(a, b):
        peak = te.maximum(a[0], b[0])
        return peak, a[1] * te.exp(a[0] - peak) + b[1] * te.exp(b[0] - peak)

    online = te.comm_reducer(merge, lambda first, second: (te.min_value(first), 0))
    x, k = te.placeholder(7), te.reduce_axis(7)
    peak, total = te.compute((), lambda: online((x[k], 1.0), k))
    values = np.arange(7.0)
    assert value_of(peak + te.log(total), x=(x, values)) == pytest.approx(np.log(np.exp(values).sum()))


def test_types():
    half, byte, index = te.placeholder(2, np.float16), te.placeholder((2, 2), "int8"), te.var("n")
    results = [half * 0.5, np.float32(2) * half, index * half, half + byte, byte + 1, byte + 1000, byte * 0.5, byte / 2]
    assert [r.dtype for r in results] == ["float16"] * 4 + ["int8", "int32", "float32", "float32"]
    results = [byte @ byte, ops.sum(byte > 0), ops.mean(byte), ops.softmax(half), half + half.astype("bfloat16")]
    assert [r.dtype for r in results] == ["int32", "int32", "float32", "float16", "float32"]


def test_quantisation():
    x, scale = te.placeholder((2, 3)), te.placeholder(2)
    inputs = {"x": (x, [[0.5, 1.5, 500], [-1, 0.3, -500]]), "scale": (scale, [1, 0.25])}
    quantized = ops.quantize(x, scale, 10, axis=0)
    assert value_of(quantized, **inputs).tolist() == [[10, 12, 127], [6, 11, -128]]
    assert value_of(ops.dequantize(quantized, scale, 10, axis=0), **inputs).tolist() == [[0, 2, 117], [-1, 0.25, -34.5]]


def test_packed_weights():
    words, scale = te.placeholder((1, 1), "int32"), te.placeholder((1, 2), "float16")
    inputs = {"words": (words, [[0xFEDC3210 - 2**32]]), "scale": (scale, [[1, 2]])}
    assert value_of(ops.dequantize_packed(words, scale), **inputs).tolist() == [[-8, -7, -6, -5, 8, 10, 12, 14]]
    assert value_of(ops.dequantize_packed(words, scale, 0, bits=8), **inputs).tolist() == [[0x10, 0x32, 440, 508]]


def test_long_chains_and_long_sums():
    x = y = te.placeholder(300, "int32")
    for _ in range(1000):
        y = y + 1
    assert value_of(te.compute((), lambda: sum(y[k] for k in range(300))), x=(x, range(300))) == 300 * 1000 + 44850


X, W = te.placeholder((1, 4, 5, 5), name="x"), te.placeholder((3, 2, 3, 3), name="w")
V, K = te.placeholder(4, name="v"), te.reduce_axis(4)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: te.placeholder((2, 1.5)), "a size must be an integer"),
        (lambda: te.placeholder(2, "complex64"), "unsupported element type"),
        (lambda: te.compute((2, 2), lambda i: i), "needs a function of 2 indices"),
        (lambda: te.compute(4, lambda i: V), "expected a scalar value, not Tensor"),
        (lambda: te.compute(4, lambda i: V[i] if i > 0 else 0), "the truth of `0 < i` is not known"),
        (lambda: te.compute(4, lambda i: 1 + te.sum(V[K], K)), "must be the whole body"),
        (lambda: te.compute(4, lambda i: te.max(V[i], 0)), "te.maximum"),
        (lambda: te.function([V, te.compute(4, lambda i: V[K])]), "the axis 'k' is used where it has no value"),
        (
            lambda: te.function([V, te.compute(5, lambda i: V[i], "y")]),
            r"test_builder.py:\d+: in 'y': .* out of bounds",
        ),
        (lambda: te.function([V + 1]), "placeholder 'v', which is not among the parameters"),
        (lambda: te.function([V, V * te.scalar("s")]), "the scalar 's' is used where it has no value"),
        (lambda: te.function([V, te.placeholder(4, name="v")]), "two inputs are named 'v'"),
        (lambda: te.function([V]), "no output"),
        (lambda: te.exp(V, V), "wrong arguments for exp"),
        (lambda: V + np.ones(4), "expected a scalar value"),
        (lambda: X + V, r"\(1, 4, 5, 5\) and \(4\) do not broadcast"),
        (lambda: X[0], "4 dimensions but is given 1"),
        (lambda: X @ V, "inner sizes .* 5 and 4"),
        (lambda: ops.conv2d(X, W), "channels .* 4 and 2"),
        (lambda: ops.conv2d(X, W, groups=2), "3 output channels do not divide into 2 groups"),
        (lambda: ops.conv2d(X, W, layout="NCH"), "letters NCHW"),
        (lambda: ops.max_pool(X, 6), "does not fit"),
        (lambda: ops.max_pool(X, 2, 0), "a stride must be an integer of at least 1"),
        (lambda: ops.reshape(X, (3, -1)), "cannot reshape"),
        (lambda: ops.split(V, 3), "do not add up"),
        (lambda: ops.softmax(V, 1), "no axis 1"),
        (lambda: ops.bias_add(X, V, -1), "one value for each of the 5 channels"),
        (lambda: ops.take(V, V), "indices must be integers"),
    ],
)
def test_mistakes(build, cause):
    with pytest.raises(ls.Error, match=cause):
        build()


def test_a_reflection_wider_than_the_data_is_refused():
    x = te.placeholder((4,), name="x")
    assert ls.ops.pad(x, [(3, 3)], mode="reflect").shape == (10,)
    with pytest.raises(ls.Error, match="narrower than its dimension"):
        ls.ops.pad(x, [(0, 4)], mode="reflect")


def test_a_correction_that_is_no_number_is_refused():
    with pytest.raises(ls.Error, match="correction must be a number"):
        ls.ops.variance(te.placeholder((4,)), correction="a")
