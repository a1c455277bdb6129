"""One format of packed codes, spelled in several ways: the plans must be equal, and the values NumPy's.

cd tests && python -m generators.random_spellings 0 200
"""

import random

import numpy as np
from generators.random_quantised import Inputs
from kernel_cases import campaign, gemm_of

import lightsched as ls
from lightsched import ops, te
from lightsched.rules import DEFAULT_RULES, Matmul
from lightsched.rules.matmul.packed import MMA_TILES, WGMMA_TILES

K, N, GROUP = 256, 64, 64


def draw_field(draw, word, place, bits):
    """The unsigned field at this place of a word, as an int32."""
    width, mask = 8 * np.dtype(word.dtype).itemsize, 2**bits - 1
    unsigned = word.astype(f"uint{width}")
    value = draw.choice([word, unsigned, word.astype("int32" if width <= 32 else "int64"), word.astype("int64")])
    shift, own = (place * bits).astype(value.dtype), (place * bits).astype(unsigned.dtype)
    one = te.const(1, unsigned.dtype)

    def chosen():
        result = value & mask
        for each in range(1, width // bits):
            result = te.select(place == each, (value >> each * bits) & mask, result)
        return result

    return draw.choice(
        [
            lambda: (value >> shift) & mask,
            lambda: (value >> shift).astype("int32") % 2**bits,
            lambda: (value >> shift).astype("uint8") & mask,
            lambda: mask - (~value >> shift & mask),
            lambda: (unsigned << (width - bits - own)) >> (width - bits),
            lambda: (unsigned & (one * mask << own)) >> own,
            lambda: unsigned // (one << own) & mask,
            lambda: (unsigned >> own) - (unsigned >> own >> bits << bits),
            chosen,
        ]
    )().astype("int32")


def draw_signed(draw, field, bits):
    half = 2 ** (bits - 1)
    return draw.choice(
        [
            lambda: (field ^ half) - half,
            lambda: field << 32 - bits >> 32 - bits,
            lambda: te.select(field >= half, field - 2 * half, field),
            lambda: te.select(field > half - 1, field | -2 * half, field),
            lambda: field - (field & half) * 2,
            lambda: (field & half - 1) - (field & half),
        ]
    )()


def draw_centred(draw, code, zero, dtype):
    return draw.choice(
        [
            lambda: (code - zero).astype(dtype),
            lambda: code.astype(dtype) - zero.astype(dtype),
            lambda: (code.astype("float32") - zero.astype("float32")).astype(dtype),
            lambda: (code.astype("int16") - zero.astype("int16")).astype(dtype),
        ]
    )()


def spellings(seed, rows, count):
    """Modules that are one function, their inputs, and its value."""
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    bits, dtype = draw.choice([4, 4, 4, 2, 8]), draw.choice(["float16", "bfloat16"])
    word = draw.choice(["uint32", "int32", "uint16", "int64"] + ["uint8", "int8"] * (bits < 8))
    word = "int32" if (word, bits) == ("int64", 2) else word
    size, is_signed, has_zeros = np.dtype(word).itemsize, draw.random() < 0.4, draw.random() < 0.4
    per_word = 8 * size // bits
    place_of = draw.choice([lambda i: i, lambda i: per_word - 1 - i, lambda i: i % 2 * (per_word // 2) + i // 2])
    codes = numbers.integers(0, 2**bits, (N, K)) - is_signed * 2 ** (bits - 1)
    fields = (codes % 2**bits).astype(np.uint64).reshape(N, -1, per_word)
    words = sum(fields[..., i] << np.uint64(bits * place_of(i)) for i in range(per_word)).astype(f"u{size}").view(word)
    zeros = numbers.integers(0, 4, (N, K // GROUP)) if has_zeros else np.full((N, K // GROUP), draw.choice([0, 1, 8]))
    scales, x = 2.0 ** numbers.integers(-1, 2, zeros.shape), numbers.integers(-2, 3, (rows, K))
    inputs = Inputs()
    w, s, a = inputs.add("w", words, word), inputs.add("s", scales, dtype), inputs.add("x", x, dtype)
    z = inputs.add("z", zeros, "uint8") if has_zeros else None

    def weight(n, k):
        code = draw_field(draw, w[n, k // per_word], place_of(k % per_word), bits)
        code = draw_signed(draw, code, bits) if is_signed else code
        zero = (z[n, k // GROUP] & 3).astype("int32") if has_zeros else te.const(int(zeros[0, 0]), "int32")
        centred, scale = draw_centred(draw, code, zero, dtype), s[n, k // GROUP]
        return centred * scale if draw.random() < 0.5 else scale * centred

    products = (ops.dense(a, te.compute((N, K), weight, "weights"), out_dtype="float32") for _ in range(count))
    want = x @ ((codes - zeros.repeat(GROUP, 1)) * scales.repeat(GROUP, 1)).T
    return [te.function([*inputs.tensors, product]) for product in products], inputs.arrays, want


def plan_of(schedule, rows):
    """The launches, and how the codes are taken from their words."""
    launches = [(each["rule"], each["grid"], each["block"]) for each in schedule.report()]
    marks = ("= unpack<", "FIELD_ORDER = ", "unpack_half2<BITS>(")
    lines = [line.partition(" = ")[2] for line in schedule.source().splitlines() if any(m in line for m in marks)]
    return launches, [line.partition(">(")[0] for line in lines], rows > 1 and gemm_of(schedule).loop


def check(seed, device, count=4):
    rows, arch = [(1, "sm_80"), (16, "sm_80"), (1, "sm_75"), (24, "sm_90a")][seed % 4]
    modules, arrays, want = spellings(seed, rows, count)
    tile = (WGMMA_TILES if arch == "sm_90a" else MMA_TILES)[0]  # at this size, no reshuffle would pay
    rules = [Matmul(_tiles=(tile,)), *DEFAULT_RULES] if rows > 1 else DEFAULT_RULES
    schedules = [ls.apply_default_schedule(module, arch, rules=rules) for module in modules]
    first, *others = (plan_of(schedule, rows) for schedule in schedules)
    assert all(other == first for other in others), (first, others)
    assert "packed" in first[2] if rows > 1 else "= unpack<" in schedules[0].source(), first
    for schedule in schedules[:2]:
        (got,) = ls.compile_and_run(schedule, arrays, device=device).values()
        np.testing.assert_array_equal(got, want, schedule.explain())


if __name__ == "__main__":
    campaign(check)
