"""Scalar instructions against Python's exact integers and fractions, and control flow against NumPy."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from simulator.sim_helper import Out, run_cuda

COUNT = 256
CONSTRAINTS = {2: "h", 4: "r", 8: "l"}
CTYPES = {2: "unsigned short", 4: "unsigned", 8: "unsigned long long"}


def run_asm(cases, arch="sm_90"):
    """Runs each (PTX, result dtype, source arrays) as inline asm in one kernel. %0 is the result."""
    lines, words = [], []
    for row, (text, dtype, sources) in enumerate(cases):
        size, inputs = np.dtype(dtype).itemsize, []
        for source in sources:
            cast = CTYPES[source.itemsize]
            inputs.append(f'"{CONSTRAINTS[source.itemsize]}"(({cast})in[{len(words) * COUNT} + i])')
            words.append(source.view(f"u{source.itemsize}").astype(np.uint64))
        statement = f'asm("{{ {text}; }}" : "={CONSTRAINTS[size]}"(r) : {", ".join(inputs)})'
        lines.append(f"{{ {CTYPES[size]} r; {statement}; out[{row * COUNT} + i] = r; }}")
    body = "\n".join(lines)
    source = f"KERNEL k(const {CTYPES[8]}* in, {CTYPES[8]}* out) {{ int i = blockIdx.x * 64 + threadIdx.x; {body} }}"
    out = Out((len(cases), COUNT), np.uint64)
    run_cuda(source, COUNT // 64, 64, np.stack(words), out, arch=arch)
    return [
        row.astype(f"u{np.dtype(case[1]).itemsize}").view(case[1]) for row, case in zip(out.array, cases, strict=True)
    ]


def integers(kind, seed):
    """`kind` is a PTX type, or "n" for bit counts."""
    rng = np.random.default_rng(seed)
    if kind == "n":
        return rng.integers(0, 70, COUNT).astype(np.uint32)
    dtype = np.dtype(f"{'i' if kind[0] == 's' else 'u'}{int(kind[1:]) // 8}")
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, COUNT, dtype, endpoint=True)
    values[::2] >>= rng.integers(0, limits.bits, COUNT // 2).astype(dtype)
    values[:32] = rng.choice(np.array([0, 1, limits.min, limits.max], dtype), 32)
    return values


def truncated(a, b):
    return int(Fraction(a, b)) if b else None


def field(a, start, length, signed):
    bits = a >> start & (1 << length) - 1
    return bits - (1 << length) if signed and length and bits >> length - 1 else bits


def permuted(a, b, selector):
    chosen = [((a | b << 32) >> 8 * (selector >> 4 * i & 7) & 255, selector >> 4 * i & 8) for i in range(4)]
    return sum((255 * (byte >> 7) if sign else byte) << 8 * i for i, (byte, sign) in enumerate(chosen))


def integer_cases(t):
    """(opcode, result bits, source types, the exact result before wrapping or None if unspecified)."""
    n, signed, b = int(t[1:]), t[0] == "s", "b" + t[1:]
    yield f"add.{t}", n, [t, t], lambda x, y: x + y
    yield f"sub.{t}", n, [t, t], lambda x, y: x - y
    yield f"mul.lo.{t}", n, [t, t], lambda x, y: x * y
    yield f"mul.hi.{t}", n, [t, t], lambda x, y: x * y >> n
    yield f"mad.hi.{t}", n, [t, t, t], lambda x, y, z: (x * y >> n) + z
    yield f"div.{t}", n, [t, t], truncated
    yield f"rem.{t}", n, [t, t], lambda x, y: x - truncated(x, y) * y if y else None
    yield f"min.{t}", n, [t, t], min
    yield f"max.{t}", n, [t, t], max
    yield f"sad.{t}", n, [t, t, t], lambda x, y, z: abs(x - y) + z
    yield f"shr.{t}", n, [t, "n"], lambda x, y: x >> y
    yield f"shl.{b}", n, [t, "n"], lambda x, y: x << y
    yield f"set.lt.u32.{t}", 32, [t, t], lambda x, y: -(x < y)
    yield f"cvt.u64.{t}", 64, [t], lambda x: x
    yield f"cvt.s8.{t}", 32, [t], lambda x: (x + 128) % 256 - 128
    yield f"cvt.sat.u8.{t}", 16, [t], lambda x: min(max(x, 0), 255)
    yield f"cvt.sat.s8.{t}", 16, [t], lambda x: min(max(x, -128), 127)
    if signed:
        yield f"abs.{t}", n, [t], abs
        yield f"neg.{t}", n, [t], lambda x: -x
    if n < 64:
        yield f"mad.wide.{t}", 2 * n, [t, t, f"u{2 * n}"], lambda x, y, z: x * y + z
    if n > 16:
        yield f"bfe.{t}", n, [t, "n", "n"], lambda x, start, length: field(x, start, length, signed)
        yield f"bfind.{t}", 32, [t], lambda x: max(x, ~x).bit_length() - 1
    if n > 16 and not signed:
        yield f"popc.{b}", 32, [t], int.bit_count
        yield f"clz.{b}", 32, [t], lambda x: n - x.bit_length()
        yield f"brev.{b}", n, [t], lambda x: int(f"{x:0{n}b}"[::-1], 2)
        yield f"bfi.{b}", n, [t, t, "n", "n"], lambda x, y, p, k: y & ~((1 << k) - 1 << p) | x % (1 << k) << p
    if t == "u32":
        yield "prmt.b32", n, [t, t, t], permuted
        yield "shf.l.wrap.b32", n, [t, t, "n"], lambda x, y, k: (x | y << 32) << k % 32 >> 32
        yield "shf.r.clamp.b32", n, [t, t, "n"], lambda x, y, k: (x | y << 32) >> min(k, 32)
        yield "lop3.b32 %0, %1, %2, %3, 0xCA", n, [t, t, t], lambda x, y, z: x & y | ~x & z
        yield "mul24.lo.u32", n, [t, t], lambda x, y: (x % 2**24) * (y % 2**24)
        yield (
            "dp4a.u32.s32",
            n,
            [t, t, t],
            lambda x, y, z: z + sum(field(x, i, 8, False) * field(y, i, 8, True) for i in (0, 8, 16, 24)),
        )
        yield "add.cc.u32 %0, %1, %2; addc.u32 %0, 0, 0", n, [t, t], lambda x, y: x + y >> 32
        yield "sub.cc.u32 %0, %1, %2; subc.u32 %0, 0, 0", n, [t, t], lambda x, y: x - y >> 32
    if t == "s32":
        yield "add.sat.s32", n, [t, t], lambda x, y: min(max(x + y, -(2**31)), 2**31 - 1)
        yield "slct.s32.s32", n, [t, t, t], lambda x, y, z: x if z >= 0 else y
        yield (
            "cvt.pack.sat.u8.s32.b32",
            n,
            [t, t, "u32"],
            lambda x, y, z: z << 16 | min(max(x, 0), 255) << 8 | min(max(y, 0), 255),
        )


def with_operands(opcode, count):
    return opcode if " " in opcode else f"{opcode} " + ", ".join(f"%{i}" for i in range(count + 1))


@pytest.mark.parametrize("kind", ["u16", "s16", "u32", "s32", "u64", "s64"])
def test_integer_instructions(kind):
    cases = list(integer_cases(kind))
    runs = [
        (with_operands(opcode, len(types)), f"u{bits // 8}", [integers(t, seed) for seed, t in enumerate(types)])
        for opcode, bits, types, _ in cases
    ]
    for (opcode, bits, _, exact), (_, _, sources), got in zip(cases, runs, run_asm(runs), strict=True):
        for result, *values in zip(got.tolist(), *(source.tolist() for source in sources), strict=True):
            expected = exact(*values)
            assert expected is None or result == expected % 2**bits, (opcode, values)


FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
TO_WHOLE = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def rounded(exact, kind, mode):
    """A fraction rounded to a float type, by the definition."""
    limits = ml_dtypes.finfo(FLOATS[kind])
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    result = TO_WHOLE[mode](exact / step) * step
    if abs(result) > float(limits.max):
        outwards = mode == "rn" or mode == ("rp" if exact > 0 else "rm")
        return math.copysign(math.inf if outwards else float(limits.max), exact)
    return float(result)


def floats(kind, seed):
    """Half have short mantissas, whose sums and products land on ties."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(COUNT)
    values[::2] = (rng.integers(-(2**12), 2**12, COUNT // 2) | 1) / 2**12
    return (values * 2.0 ** rng.integers(*((-8, 8) if kind == "f16" else (-30, 30)), COUNT)).astype(FLOATS[kind])


def rounding_cases(mode):
    """(opcode, result type, source types, the exact result)."""
    for t in ("f32", "f64") + (("f16", "bf16") if mode == "rn" else ()):
        yield f"add.{mode}.{t}", t, [t, t], lambda x, y: x + y
        yield f"sub.{mode}.{t}", t, [t, t], lambda x, y: x - y
        yield f"mul.{mode}.{t}", t, [t, t], lambda x, y: x * y
        if t != "f64" or mode == "rn":
            yield f"fma.{mode}.{t}", t, [t, t, t], lambda x, y, z: x * y + z
    yield f"div.{mode}.f32", "f32", ["f32", "f32"], lambda x, y: x / y
    for source, targets in {"f64": "f32 f16 bf16", "f32": "f16 bf16", "s32": "f32 f16", "u64": "f32 f64"}.items():
        for target in targets.split():
            yield f"cvt.{mode}.{target}.{source}", target, [source], lambda x: x


@pytest.mark.parametrize("mode", TO_WHOLE)
def test_results_are_rounded_once(mode):
    cases = list(rounding_cases(mode))
    runs = [
        (
            with_operands(opcode, len(types)),
            FLOATS[kind],
            [(floats if t in FLOATS else integers)(t, seed) for seed, t in enumerate(types)],
        )
        for opcode, kind, types, _ in cases
    ]
    for (opcode, kind, _, exact), (_, _, sources), got in zip(cases, runs, run_asm(runs), strict=True):
        for result, *values in zip(got.tolist(), *(source.tolist() for source in sources), strict=True):
            assert result == rounded(exact(*map(Fraction, values)), kind, mode), (opcode, values)


def test_fma_is_not_rounded_through_float64():
    # The product 1 + 2^-11 + 2^-24 is a tie, and the addend is too small to survive in float64.
    a, c = np.full(COUNT, 1 + 2.0**-12, np.float32), np.full(COUNT, 2.0**-80, np.float32)
    (got,) = run_asm([("fma.rn.f32 %0, %1, %1, %2", np.float32, [a, c])])
    assert (got == np.float32(1 + 2.0**-11 + 2.0**-23)).all()


def test_special_values():
    nan, inf = np.nan, np.inf
    x = np.resize(np.float32([nan, 1, -0.0, 0.0, inf, -3e9, 2.5, 1e-40]), COUNT)
    y = np.resize(np.float32([2, nan, 0.0, -0.0, 1, -inf, -3.5, -1]), COUNT)
    tie = np.full(COUNT, 1 + 2.0**-11, np.float32)
    top = 2**31 - 1
    predicate = ".reg .pred p; {}; selp.s32 %0, 1, 0, p"
    cases = [
        ("max.f32", np.float32, [x, y], [2, 1, 0.0, 0.0, inf, -3e9, 2.5, 1e-40]),
        ("min.NaN.f32", np.float32, [x, y], [nan, nan, -0.0, -0.0, 1, -inf, -3.5, -1]),
        ("copysign.f32", np.float32, [y, tie], tie[:8] * [1, 1, 1, -1, 1, -1, -1, -1]),
        ("cvt.sat.f32.f32", np.float32, [x], [0, 1, 0, 0, 1, 0, 1, 1e-40]),
        ("add.ftz.f32", np.float32, [x, x], [nan, 2, -0.0, 0, inf, -6e9, 5, 0]),
        ("cvt.rni.s32.f32", np.int32, [x], [0, 1, 0, 0, top, ~top, 2, 0]),
        ("cvt.rpi.u32.f32", np.uint32, [x], [0, 1, 0, 0, 2**32 - 1, 0, 3, 1]),
        ("cvt.rmi.sat.s8.f32", np.int16, [y], [2, 0, 0, 0, 1, -128, -4, -1]),
        ("cvt.rn.relu.f16.f32", np.float16, [y], [2, nan, 0, -0.0, 1, 0, 0, 0]),
        ("cvt.rn.satfinite.f16.f32", np.float16, [x], [nan, 1, -0.0, 0, 65504, -65504, 2.5, 0]),
        ("cvt.rna.tf32.f32", np.float32, [tie], [1 + 2.0**-10] * 8),
        ("cvt.rn.tf32.f32", np.float32, [tie], [1] * 8),
        (predicate.format("setp.ltu.f32 p, %1, %2"), np.int32, [x, y], [1, 1, 0, 0, 0, 0, 0, 0]),
        (predicate.format("setp.ne.f32 p, %1, %2"), np.int32, [x, y], [0, 0, 0, 0, 1, 1, 1, 1]),
        (predicate.format("testp.finite.f32 p, %1"), np.int32, [x], [0, 1, 1, 1, 0, 1, 1, 1]),
    ]
    results = run_asm([(with_operands(text, len(sources)), dtype, sources) for text, dtype, sources, _ in cases])
    for (text, dtype, _, expected), got in zip(cases, results, strict=True):
        assert repr(got[:8].tolist()) == repr(np.array(expected, dtype).tolist()), text


@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_packed_halves(kind):
    a, b, c = (np.random.default_rng(seed).integers(-9, 9, 2 * COUNT).astype(FLOATS[kind]) for seed in range(3))
    words = [value.view(np.uint32) for value in (a, b, c)]
    cases = {
        f"add.{kind}x2": (words[:2], a + b),
        f"sub.{kind}x2": (words[:2], a - b),
        f"mul.{kind}x2": (words[:2], a * b),
        f"max.{kind}x2": (words[:2], np.maximum(a, b)),
        f"fma.rn.{kind}x2": (words, a * b + c),
        f"cvt.rn.{kind}x2.f32": ([a[1::2].astype(np.float32), a[::2].astype(np.float32)], a),
    }
    results = run_asm([(with_operands(text, len(sources)), np.uint32, sources) for text, (sources, _) in cases.items()])
    for (text, (_, expected)), got in zip(cases.items(), results, strict=True):
        assert got.view(FLOATS[kind]).tolist() == expected.tolist(), text


@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
def test_divergent_loops_calls_and_switches(arch):
    source = """
    struct Arguments { char add; long long scale; int table[4]; };
    __constant__ int primes[5] = {2, 3, 5, 7, 11};
    __device__ __noinline__ int2 collatz(int n) {
        int steps = 0, top = n;
        for (; n != 1; ++steps) { n = n % 2 ? 3 * n + 1 : n / 2; top = max(top, n); }
        return {steps, top};
    }
    __device__ __noinline__ void bump(int* anywhere) { *anywhere += 1; }
    KERNEL k(int* out, Arguments arguments) {
        __shared__ int shared[50];
        int t = threadIdx.x + 10 * threadIdx.y, i = (blockIdx.x + 2 * blockIdx.y) * 50 + t, local = 5, way;
        int2 found = collatz(i + 1);
        shared[t] = 7;
        out[i] = 9;
        bump(i % 3 == 0 ? &local : i % 3 == 1 ? shared + t : out + i);
        asm("{ T: .branchtargets A, B, C; brx.idx %1, T; A: mov.s32 %0, 4; bra E; B: mov.s32 %0, 6; bra E;"
            "C: mov.s32 %0, 9; E: }" : "=r"(way) : "r"(i % 3));
        out[i] = found.x * arguments.scale + found.y + arguments.add + arguments.table[i % 4] + primes[i % 5]
                 + local * shared[t] * out[i] + way;
    }"""
    layout = np.dtype([("add", "i1"), ("scale", "i8"), ("table", "i4", 4)], align=True)
    out = Out(200, np.int32)
    run_cuda(source, (2, 2), (10, 5), out, np.array([(-3, 1000, [1, 20, 300, 4000])], layout)[0], arch=arch)
    for i, got in enumerate(out.array):
        path = [i + 1]
        while path[-1] != 1:
            path.append(3 * path[-1] + 1 if path[-1] % 2 else path[-1] // 2)
        tables = [1, 20, 300, 4000][i % 4] + [2, 3, 5, 7, 11][i % 5] + [378 + 4, 360 + 6, 350 + 9][i % 3]
        assert got == 1000 * (len(path) - 1) + max(path) - 3 + tables


def test_shuffles_votes_and_reductions():
    x = np.random.default_rng(0).integers(-50, 50, (6, 32)).astype(np.int32)
    lane = np.arange(32)
    halves = x.reshape(6, 2, 16)
    cases = {
        "__shfl_xor_sync(~0u, v, 5)": x[:, lane ^ 5],
        "__shfl_down_sync(~0u, v, 3, 8)": x[:, np.where(lane % 8 < 5, lane + 3, lane)],
        "__shfl_up_sync(~0u, v, 2, 16)": x[:, np.where(lane % 16 >= 2, lane - 2, lane)],
        "__shfl_sync(~0u, v, v)": np.take_along_axis(x, x % 32, axis=1),
        "i % 32 < 16 ? __shfl_sync(0xffff, v, 1, 4) : 0": x[:, lane // 4 * 4 + 1] * (lane < 16),
        "__ballot_sync(~0u, v > 0)": ((x > 0) << lane).sum(axis=1, keepdims=True).astype(np.int32),
        "__any_sync(~0u, v > 47)": (x > 47).any(axis=1, keepdims=True),
        "__all_sync(~0u, v < 47)": (x < 47).all(axis=1, keepdims=True),
        "__reduce_add_sync(~0u, v)": x.sum(axis=1, keepdims=True),
        "__reduce_max_sync(0xffffu << (i & 16), v)": halves.max(axis=2).repeat(16, axis=1),
    }
    body = "".join(f"out[{192 * row} + i] = {code};" for row, code in enumerate(cases))
    out = Out((len(cases), 6, 32), np.int32)
    run_cuda(
        f"KERNEL k(const int* x, int* out) {{ int i = blockIdx.x * 64 + threadIdx.x, v = x[i]; {body} }}", 3, 64, x, out
    )
    for (code, expected), got in zip(cases.items(), out.array, strict=True):
        assert (got == expected).all(), code
