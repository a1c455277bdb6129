import numpy as np
import pytest

import lightsched as ls
from lightsched import te
from lightsched.tools.check import check
from lightsched.tools.inputs import choose_dims, random_inputs


def bits_as(value, dtype):
    return te.reinterpret(value.astype({"float32": "uint32", "float64": "uint64"}.get(dtype, "uint16")), dtype)


def wide(value):
    return value.astype("uint32")


# The type of a buffer of 16 columns, and how the scale of row i and term k is taken from it.
SCALES = {
    "low bfloat16": ("uint32", lambda w, i, k: bits_as(w[i, k] << 16, "float32")),
    "high bfloat16": ("uint32", lambda w, i, k: bits_as(w[i, k] & 0xFFFF0000, "float32")),
    "either bfloat16": ("uint32", lambda w, i, k: bits_as(w[i, k // 2] >> wide(k % 2) * 16 << 16, "float32")),
    "either float16": ("int32", lambda w, i, k: bits_as(w[i, k // 2] >> (k % 2 * 16).astype("int32"), "float16")),
    "by a choice": (
        "uint32",
        lambda w, i, k: bits_as(te.if_then_else(k < 8, w[i, k] % 65536, w[i, k] // 65536), "float16"),
    ),
    "one of four": ("uint64", lambda w, i, k: bits_as(w[i, 0] >> (k % 4).astype("uint64") * 16, "bfloat16")),
    "a whole word": ("int32", lambda w, i, k: te.reinterpret(w[i, k], "float32")),
    "float64": ("int64", lambda w, i, k: te.reinterpret(w[i, k], "float64")),
    "within a float": ("float32", lambda w, i, k: bits_as(te.reinterpret(w[i, k], "uint32"), "float16")),
    "two bytes": ("uint8", lambda w, i, k: bits_as(wide(w[i, 0]) | wide(w[i, 1]) << 8, "float16")),
    "two bytes added": ("uint8", lambda w, i, k: bits_as(wide(w[i, 3]) * 256 + wide(w[i, 2]), "bfloat16")),
    "e5m2": ("uint8", lambda w, i, k: bits_as(wide(w[i, k]) << 8, "float16")),
    "e8m0": ("uint8", lambda w, i, k: bits_as(wide(w[i, k]) << 23, "float32")),
    "e8m0 by exp2": ("uint8", lambda w, i, k: te.exp2(w[i, k].astype("float32") - 127)),
    "e8m0 by pow": (
        "uint32",
        lambda w, i, k: te.pow(2.0, ((w[i, k] >> 8 & 255).astype("int32") - 127).astype("float32")),
    ),
    "a signed exponent": ("int8", lambda w, i, k: bits_as(w[i, k].astype("int32") + 127 << 23, "float32")),
    "by ldexp": ("int32", lambda w, i, k: te.ldexp(te.const(1, "float32"), w[i, k])),
}


def unpacking(dtype, scale, through_a_stage=False):
    words = te.placeholder((64, 16), dtype, name="words")
    source = te.compute((64, 16), lambda i, k: words[63 - i, k]) if through_a_stage else words
    return words, te.compute((64, 16), lambda i, k: scale(source, i, k).astype("float32"), name="scales")


def inputs_and_scales(*arguments):
    module = te.function([*unpacking(*arguments)])
    inputs = random_inputs(module.function(), {})
    return inputs["words"], ls.reference(module, inputs)["scales"]


@pytest.mark.parametrize("through_a_stage", [False, True])
@pytest.mark.parametrize("kind", SCALES)
def test_packed_scales_are_of_ordinary_size_and_vary(kind, through_a_stage):
    _, scales = inputs_and_scales(*SCALES[kind], through_a_stage)
    assert set(np.floor(np.log2(np.abs(scales))).flat) == {-3, -2, -1, 0}


def test_the_weights_beside_a_scale_keep_all_their_bits():
    def first_two_of_eight(w, i, k):
        return bits_as(wide(w[i, k // 8 * 8]) | wide(w[i, k // 8 * 8 + 1]) << 8, "float16")

    blocks, _ = inputs_and_scales("uint8", first_two_of_eight)
    assert [len(set(blocks[:, column] >> 4)) > 8 for column in range(16)] == [c % 8 != 1 for c in range(16)]
    words, _ = inputs_and_scales(*SCALES["low bfloat16"])
    assert len(set((words >> 24).flat)) > 240


@pytest.mark.parametrize(
    "value",
    [
        lambda w, i, k: bits_as(w[i, k] & 15 | 0x6400, "float16"),
        lambda w, i, k: bits_as((wide(w[i, k]) & 0x7F) << 7, "float16"),
    ],
    ids=["4 bits under a fixed exponent", "e4m3"],
)
def test_bits_that_cannot_make_a_huge_float_are_left_alone(value):
    assert len(set(inputs_and_scales("uint8", value)[0].flat)) > 240


@pytest.mark.parametrize("kind", ["low bfloat16", "either float16", "e8m0 by exp2"])
def test_a_sum_over_packed_scales_passes_the_check_on_finite_values(kind):
    words, scales = unpacking(*SCALES[kind])
    x = te.placeholder((16,), "float32", name="x")
    module = te.function([words, x, ls.ops.sum(scales * x * 9, 1)])
    result = check(ls.apply_default_schedule(module, "sm_80"), inputs := random_inputs(module.function(), {}), "sim")
    assert result.passed and all(np.isfinite(sums).all() for sums in ls.reference(module, inputs).values())


def test_sizes_that_are_not_given_shrink_together_until_the_buffers_fit():
    def chosen(shape, dims=None, result=lambda x: x + 1):
        x = te.placeholder([te.var(size) if isinstance(size, str) else size for size in shape], "float16", name="x")
        return choose_dims(te.function([x, result(x)]).function(), dims)

    assert chosen(("a", "b", 64)) == {"a": 512, "b": 512}
    assert chosen(("a", "b", "c", "d", 16)) == dict.fromkeys("abcd", 32)
    assert chosen(("a",) * 5) == {"a": 32}
    assert chosen(("a", "b", 64), {"a": 2**20}) == {"a": 2**20, "b": 2}
    assert chosen(("a", 2**30)) == {"a": 1}
    outer = chosen(("a", "b"), result=lambda x: ls.ops.sum(x[:, :, None, None] * x, (2, 3)))
    assert outer == {"a": 64, "b": 64}
