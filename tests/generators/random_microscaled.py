"""Random MXFP8, MXFP4 and NVFP4 products in many spellings, and their values from ml_dtypes in float64."""

import attrs
import ml_dtypes
import numpy as np

import lightsched as ls
from lightsched import ops, te

FORMATS = {  # the codes, the scales and their block
    "mxfp8": ("float8_e4m3fn", "uint8", 32),
    "mxfp4": ("uint8", "uint8", 32),
    "nvfp4": ("uint8", "float8_e4m3fn", 16),
}


def in_tiles(scales, padding=0):
    rows, count = scales.shape
    padded = np.pad(scales.view(np.uint8), ((0, -rows % 128), (0, -count % 4)), constant_values=padding)
    return padded.reshape(-1, 4, 32, padded.shape[1] // 4, 4).transpose(0, 3, 2, 1, 4).reshape(-1).view(scales.dtype)


def by_choices(code):
    value = te.const(0, "float32")
    for number, each in enumerate(np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn)):
        value = te.select(code == number, float(each), value)
    return value


def by_fields(code):
    exponent, fraction = (code >> 1 & 3).astype("float32"), (code & 1).astype("float32")
    magnitude = te.select(exponent == 0, fraction / 2, (1 + fraction / 2) * te.exp2(exponent - 1))
    return (1 - 2 * (code >> 3 & 1).astype("float32")) * magnitude


E2M1_SPELLINGS = (
    lambda byte, k: by_choices(byte >> (k % 2 * 4).astype("uint8") & 15),
    lambda byte, k: by_fields(te.select(k % 2 == 0, byte % 16, byte // 16)),
    lambda byte, k: te.select(k % 2 == 1, by_fields(byte >> 4), by_fields(byte)),
)
E8M0_SPELLINGS = {
    "exp2": lambda value, byte: value * te.exp2(byte.astype("float32") - 127),
    "shift": lambda value, byte: te.reinterpret(byte.astype("int32") << 23, "float32") * value,
    "pow": lambda value, byte: value * te.const(2, "float32") ** (byte.astype("int32") - 127).astype("float32"),
    "ldexp": lambda value, byte: te.ldexp(value, byte.astype("int32") - 127),
}


@attrs.frozen
class Side:
    placeholders: list
    tensor: object
    inputs: dict
    values: np.ndarray


def random_side(rng, name, form, shape, spelling="tiles", dtype="float32", code_type=None, extreme=0, has_nan=False):
    """`spelling` is "tiles", "rows" or "arithmetic". All scales are 2**extreme times larger."""
    codes_type, scale_type, block = FORMATS[form]
    *outer, k = shape
    count = -(-k // block)
    if form == "mxfp8":
        codes_type = code_type or codes_type
        codes = (rng.integers(-8, 9, shape) / 2).astype(getattr(ml_dtypes, codes_type))
        values = codes.astype(np.float64)
    else:
        nibbles = rng.integers(0, 16, shape, dtype=np.uint8)
        codes, values = (
            nibbles[..., ::2] + 16 * nibbles[..., 1::2],
            nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float64),
        )
    if form == "nvfp4":
        scales = rng.choice([0, 0.25, 0.5, 0.75, 1, 1.875, 1 if spelling == "tiles" else -1.5], (*outer, count))
        scales = scales.astype(ml_dtypes.float8_e4m3fn)
    else:
        scales = rng.integers(125 + extreme, 129 + extreme, (*outer, count)).astype(np.uint8)
    if has_nan:
        scales.view(np.uint8).flat[rng.integers(scales.size)] = 0x7F if form == "nvfp4" else 255
    factors = (scales if form == "nvfp4" else scales.view(ml_dtypes.float8_e8m0fnu)).astype(np.float64)
    values = values * factors.repeat(block, -1)[..., :k]
    scales = in_tiles(scales, 255) if spelling == "tiles" else scales

    q, s = te.placeholder(codes.shape, codes_type, name), te.placeholder(scales.shape, scale_type, f"{name}_scales")
    e2m1, e8m0 = (choices[rng.integers(len(choices))] for choices in (E2M1_SPELLINGS, [*E8M0_SPELLINGS.values()]))

    def element(*index):
        *row, j = index
        value = q[index].astype("float32") if form == "mxfp8" else e2m1(q[(*row, j // 2)], j)
        scale = s[(*row, j // block)]
        return (value * scale.astype("float32") if form == "nvfp4" else e8m0(value, scale)).astype(dtype)

    is_spelt = spelling == "arithmetic"
    tensor = te.compute(shape, element, f"{name}_values") if is_spelt else ops.dequantize_blocks(q, s, dtype)
    return Side([q, s], tensor, {q.name: codes, s.name: scales}, values)


def random_halves(rng, name, shape, dtype):
    x, values = te.placeholder(shape, dtype, name), rng.integers(-4, 5, shape).astype(np.float64)
    return Side([x], x, {name: values.astype(getattr(ml_dtypes, dtype, dtype))}, values)


def check_product(a, b, target, rules=None, is_turned=False):
    """Run `a @ b.T`, which is exact in float32 for these values. Returns the schedule."""
    k = te.reduce_axis(a.values.shape[-1], "k")
    want = a.values @ b.values.swapaxes(-1, -2)
    want = want.swapaxes(-1, -2) if is_turned else want

    def element(*index):
        *batch, i, j = index
        i, j = (j, i) if is_turned else (i, j)
        return te.sum(a.tensor[(*batch, i, k)].astype("float32") * b.tensor[(*batch, j, k)].astype("float32"), k)

    function = te.function([*a.placeholders, *b.placeholders, te.compute(want.shape, element, "y")])
    schedule = ls.apply_default_schedule(function, target, rules=rules)
    got = ls.compile_and_run(schedule, a.inputs | b.inputs, device="sim")["y"]
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-7 * np.nanmax(abs(want)), err_msg=schedule.explain())
    return schedule


def full_size_product(form, rows):
    codes, scales, block = FORMATS[form]
    placeholders, sides = [], []
    for name, count in ("a", rows), ("b", 14336):
        q = te.placeholder((count, 4096 if form == "mxfp8" else 2048), codes, name)
        s = te.placeholder((-(-count // 128) * 128 * 4096 // block,), scales, f"{name}_scales")
        placeholders, sides = [*placeholders, q, s], [*sides, ops.dequantize_blocks(q, s)]
    return te.function([*placeholders, ops.gelu(ops.dense(*sides)).astype("bfloat16")])
