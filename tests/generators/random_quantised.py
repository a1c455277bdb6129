"""Random products with quantised weights, against NumPy on the codes that were packed.

cd tests && python -m generators.random_quantised 0 500
"""

import random

import ml_dtypes
import numpy as np
from kernel_cases import campaign, free_launches, gemm_of

import lightsched as ls
from lightsched import ops, te
from lightsched.rules import DEFAULT_RULES, Matmul
from lightsched.rules.matmul.packed import MMA_TILES, WGMMA_TILES

FP8 = ("float8_e4m3fn", "float8_e5m2")


def numpy_type(name):
    return np.dtype(getattr(ml_dtypes, name, name))


class Inputs:
    def __init__(self):
        self.tensors, self.arrays = [], {}

    def add(self, name, array, dtype, shape=None):
        self.arrays[name] = np.ascontiguousarray(array).astype(numpy_type(dtype))
        self.tensors.append(te.placeholder(shape or array.shape, dtype, name))
        return self.tensors[-1]

    def matrix(self, name, array, dtype, is_turned):
        """An element by its place in `array`, however it is stored."""
        tensor = self.add(name, array.T if is_turned else array, dtype)
        return (lambda i, j: tensor[j, i]) if is_turned else (lambda i, j: tensor[i, j])


def packed_codes(draw, inputs, codes, bits, is_signed):
    """Packs the (columns, K) codes in some way, and returns how to read one back."""
    word = draw.choice(["uint32", "int32", "int32", "uint8", "int8", "uint16"])
    width, along_k = 8 * np.dtype(word).itemsize, draw.random() < 0.7
    count = width // bits
    places = draw.sample(range(count), count) if draw.random() < 0.4 else list(range(count))
    fields = (codes if along_k else codes.T).reshape(codes.shape[not along_k], -1, count) % 2**bits
    words = sum(fields[..., i] << bits * place for i, place in enumerate(places)).astype(f"uint{width}").view(word)
    is_turned = draw.random() < (0.4 if width == 32 and along_k else 0.1)
    read, by_shifts = inputs.matrix("codes", words, word, is_turned), draw.random() < 0.5

    def code(column, k):
        line, position = (column, k) if along_k else (k, column)
        place = position % count
        if places != sorted(places):
            place = sum(te.select(position % count == i, each, 0) for i, each in enumerate(places))
        whole = read(line, position // count).astype("int32")
        if is_signed and by_shifts:
            return whole << (32 - bits - place * bits).astype("int32") >> 32 - bits
        field = whole >> (place * bits).astype("int32") & 2**bits - 1
        return (field ^ 2 ** (bits - 1)) - 2 ** (bits - 1) if is_signed else field

    return code


def quantised_weights(draw, numbers, inputs, n, k, dtype):
    """The (columns, K) weights as a stage, and their values. All are multiples of 1/8, so that sums are exact."""
    kind = draw.choice([4, 4, 4, 8, 8, *FP8])
    if kind in FP8:
        codes = (numbers.integers(-40, 40, (n, k)) / 2).astype(numpy_type(kind)).astype(np.float64)
        code = inputs.matrix("codes", codes, kind, draw.random() < 0.3)
    else:
        is_signed = draw.random() < 0.3
        codes = numbers.integers(0, 2**kind, (n, k)) - is_signed * 2 ** (kind - 1)
        code = packed_codes(draw, inputs, codes, kind, is_signed)
    group, span = draw.choice([16, 32, 64, 128, 256, k]), draw.choice([1, 1, 1, 16])

    def shared(name, low, high, dtype, step=1):
        table = numbers.integers(low, high, (-(-n // span), -(-k // group))) * step
        read = inputs.matrix(name, table, dtype, draw.random() < 0.5)
        return lambda column, at: read(column // span, at // group), table.repeat(span, 0).repeat(group, 1)[:n, :k]

    def rounded(values):
        return values.astype(np.float32).astype(numpy_type(dtype)).astype(np.float64)

    zero_kind = None if kind in FP8 else draw.choice([None, "constant", "constant", "masked", "uint8", "int32", dtype])
    zero, zeros = (lambda *_: 0), 0
    if zero_kind == "constant":
        zeros = draw.choice([7, 8, 128, -3])
        zero = lambda *_: zeros  # noqa: E731
    elif zero_kind == "masked":
        read, zeros = shared("zeros", 0, 16, "int32")
        zero = lambda *i: read(*i) & 15  # noqa: E731
    elif zero_kind:
        zero, zeros = shared("zeros", 0, 2**kind, zero_kind)
    scale_type = draw.choice([dtype, dtype, dtype, "float32", None])
    scale, scales = shared("scales", 1, 8, scale_type, 0.25) if scale_type else (lambda *_: 1, 1)
    offset, offsets = shared("offsets", -4, 4, dtype, 0.5) if draw.random() < 0.2 else (None, 0)

    def weight(column, at):
        centred = code(column, at) if zero_kind is None else code(column, at) - zero(column, at)
        value = (centred.astype(dtype) * scale(column, at)).astype(dtype)
        return value if offset is None else value + offset(column, at)

    return te.compute((n, k), weight, "weights"), rounded(rounded(rounded(codes - zeros) * scales) + offsets)


def check(seed, device, must_be_packed=True):
    draw, numbers, inputs = random.Random(seed), np.random.default_rng(seed), Inputs()
    dtype, arch = draw.choice(["float16", "bfloat16"]), draw.choice(["sm_80", "sm_89", "sm_90a", "sm_90a"])
    tile = draw.choice(WGMMA_TILES if arch == "sm_90a" and draw.random() < 0.8 else MMA_TILES)
    arch = "sm_80" if arch == "sm_89" and (tile.sliced_k_groups > 2 or tile.block_m > 16) else arch
    m, n = draw.randint(2, tile.block_m + 9), 8 * draw.randint(1, tile.block_n // 8 + 3)
    k = draw.choice([128, 256, 384, 1152, 32 * draw.randint(1, 40), 8 * draw.randint(1, 60)])
    weights, values = quantised_weights(draw, numbers, inputs, n, k, dtype)
    rows = numbers.integers(-2, 3, (m, k))
    x, r = inputs.add("x", rows, dtype, (te.var("rows") if seed % 10 == 9 else m, k)), te.reduce_axis(k)

    def element(i, j):
        return te.sum(x[i, r].astype("float32") * weights[j, r].astype("float32"), r)

    is_turned = draw.random() < 0.15
    shape = (n, x.shape[0]) if is_turned else (x.shape[0], n)
    out = te.compute(shape, (lambda j, i: element(i, j)) if is_turned else element, "out")
    target = free_launches(arch, draw.choice([1, 3, 8])) if draw.random() < 0.5 else arch
    module = te.function([*inputs.tensors, out])
    forced = [Matmul(_tiles=(tile,)), *DEFAULT_RULES]
    schedule = ls.apply_default_schedule(module, target, rules=forced)
    got = ls.compile_and_run(schedule, inputs.arrays, device=device)["out"]
    np.testing.assert_array_equal(
        got.T if is_turned else got, rows @ values.T, schedule.explain({"rows": m} if seed % 10 == 9 else None)
    )
    return gemm_of(schedule, {"rows": m})


def check_dynamic(seed, device):
    """Activations that are scaled by their peaks and cast to 8 bits, then scaled back as the product's operand."""
    draw, numbers, inputs = random.Random(seed), np.random.default_rng(seed), Inputs()
    dtype, arch = draw.choice(["int8", *FP8]), draw.choice(["sm_80", "sm_89", "sm_90a"])
    m, n, k = draw.randint(17, 90), draw.randint(40, 150), 128 * draw.randint(1, 4)
    span = k if dtype == "int8" else draw.choice([128, k])
    # Each block's peak is 8 times a power of two, so that the scales and the sums are exact.
    levels = numbers.integers(-32, 33, (m, k // span, span)) / 4
    levels[..., 0] = 8
    scales = 2.0 ** numbers.integers(-1, 2, (m, k // span, 1))
    weights = numbers.integers(-2, 3, (n, k))
    dims = {"rows": m} if seed % 4 == 3 else {}
    x = inputs.add("x", (levels * scales).reshape(m, k), "float16", (te.var("rows") if dims else m, k))
    w, r, rows = inputs.add("w", weights, dtype), te.reduce_axis(span), x.shape[0]
    peak = te.compute((rows, k // span), lambda i, b: te.max(te.abs(x[i, b * span + r]), r), "peak")
    scale = te.compute(peak.shape, lambda i, b: peak[i, b].astype("float32") / 8, "scale")
    codes = te.compute(x.shape, lambda i, j: (x[i, j].astype("float32") / scale[i, j // span]).astype(dtype), "codes")
    wide = codes.astype("float32")
    restored = te.compute(x.shape, lambda i, j: wide[i, j] * scale[i, j // span], "restored")
    schedule = ls.apply_default_schedule(te.function([x, w, ops.dense(restored, w.astype("float32"))]), arch)
    (got,) = ls.compile_and_run(schedule, inputs.arrays, device=device).values()
    want = (levels.astype(numpy_type(dtype)).astype(np.float64) * scales).reshape(m, k) @ weights.T
    np.testing.assert_array_equal(got, want, schedule.explain(dims))
    return gemm_of(schedule, dims)


def check_wide(seed, device):
    """A float32 product of fp8 values, whose sums need up to 24 bits. Scales may change with each block of K."""
    draw, numbers, inputs = random.Random(seed), np.random.default_rng(seed), Inputs()
    arch, has_scales = ["sm_89", "sm_90a", "sm_120"][seed % 2 + (seed % 10 == 9)], seed % 4 > 1
    m, n, k = draw.randint(17, 150), draw.randint(40, 150), 128 * draw.randint(1, 3)

    def operand(name, rows):
        values = numbers.integers(-3, 4, (rows, k)).astype(np.float64)
        values[:, ::64] *= 128
        scales = 2.0 ** numbers.integers(0, 1 + has_scales, (rows, k // 128))
        code = inputs.matrix(name, values, draw.choice(FP8), draw.random() < 0.2)
        scale = inputs.matrix(f"{name}_scales", scales, "float32", False) if has_scales else lambda *_: 1
        scaled = te.compute((rows, k), lambda i, j: code(i, j).astype("float32") * scale(i, j // 128), f"{name}_wide")
        return scaled, values * scales.repeat(128, 1)

    (x, rows), (w, columns) = operand("x", m), operand("w", n)
    schedule = ls.apply_default_schedule(te.function([*inputs.tensors, ops.dense(x, w)]), arch)
    (got,) = ls.compile_and_run(schedule, inputs.arrays, device=device).values()
    np.testing.assert_array_equal(got, rows @ columns.T, schedule.explain())
    return gemm_of(schedule)


if __name__ == "__main__":
    campaign(check)
