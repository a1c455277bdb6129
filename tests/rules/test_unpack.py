"""Unpacking quantised weights in pairs gives the very bits that computing each in float32 gives."""

import ml_dtypes
import numpy as np
import pytest

import lightsched as ls
from lightsched import te

ROWS, COLUMNS = 64, 256
SPECIAL_SCALES = [0.0, -0.0, np.inf, np.nan, 6e-8, -1e-40, 65504, 3e38]


def nibble(words, i, j, order=lambda field: field):
    return (words[i, j // 8] >> (order(j % 8) * 4).astype(words.dtype)) & 15


def shuffled(field):
    return field % 2 * 4 + field // 2


# The type of the words, that of the scales, the weight less its zero, and whether that can be unpacked in pairs.
CASES = {
    "nibbles": ("uint32", "float16", lambda w, z, i, j: nibble(w, i, j).astype("float16") - 7, True),
    "bfloat16": ("uint32", "bfloat16", lambda w, z, i, j: nibble(w, i, j).astype("bfloat16") - 8, True),
    "packed zeros": (
        "int32",
        "float16",
        lambda w, z, i, j: (nibble(w, i, j) - nibble(w, 0, j)).astype("float16"),
        True,
    ),
    "signed bytes": ("int8", "float16", lambda w, z, i, j: w[i, j].astype("float16") - z[i].astype("float16"), True),
    "unsigned bytes": ("uint8", "bfloat16", lambda w, z, i, j: w[i, j].astype("bfloat16") - 200, True),
    "fractional zero": ("uint32", "float16", lambda w, z, i, j: nibble(w, i, j).astype("float16") - 7.3, True),
    "far zero": ("uint32", "float16", lambda w, z, i, j: nibble(w, i, j).astype("float16") - 200, True),
    "wrapping zero": ("uint8", "float16", lambda w, z, i, j: (w[i, j] - 8).astype("float16"), False),
    "another order": ("uint32", "float16", lambda w, z, i, j: nibble(w, i, j, shuffled).astype("float16"), True),
}


@pytest.mark.parametrize(("case", "arch"), [*((case, "sm_80") for case in CASES), ("bfloat16", "sm_75")])
def test_every_bit_is_the_references(device, case, arch):
    word_type, dtype, centred, is_paired = CASES[case]
    words = te.placeholder((ROWS, COLUMNS if word_type.endswith("8") else COLUMNS // 8), word_type, "words")
    zeros, scales = te.placeholder((ROWS,), "int8", "zeros"), te.placeholder((ROWS, COLUMNS // 2), dtype, "scales")
    weights = te.compute((ROWS, COLUMNS), lambda i, j: centred(words, zeros, i, j) * scales[i, j // 2], "weights")
    schedule = ls.apply_default_schedule(module := te.function([words, zeros, scales, weights]), arch)
    assert (" = unpack<" in schedule.source()) == is_paired

    random = np.random.default_rng(0)
    inputs = {
        tensor.name: random.integers(0, 256, size, np.uint8).view(getattr(ml_dtypes, tensor.dtype, tensor.dtype))
        for tensor, size in ((words, (ROWS, COLUMNS // (1 if word_type.endswith("8") else 2))), (zeros, ROWS))
    }
    inputs["scales"] = random.integers(0, 2**16, (ROWS, COLUMNS // 2), np.uint16).view(getattr(ml_dtypes, dtype, dtype))
    with np.errstate(over="ignore"):
        inputs["scales"][:, : len(SPECIAL_SCALES)] = SPECIAL_SCALES
    got, want = ls.compile_and_run(schedule, inputs, device=device)["weights"], ls.reference(module, inputs)["weights"]
    with np.errstate(invalid="ignore"):
        is_number = ~np.isnan(want)
        np.testing.assert_array_equal(~np.isnan(got), is_number)
    np.testing.assert_array_equal(got.view(np.uint16)[is_number], want.view(np.uint16)[is_number])
