"""The scalar instructions that are new in sm_100a, against tables and exact arithmetic."""

import math

import ml_dtypes
import numpy as np
import pytest
from simulator.sim_helper import Out, run_cuda

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
CONSTRAINTS = {2: ("unsigned short", "h"), 4: ("unsigned", "r"), 8: ("unsigned long long", "l")}


def apply(instruction, dtype, *sources):
    """Runs PTX on each row of the sources. A row of two elements is one packed register."""
    result = Out((len(sources[0]), *np.dtype(dtype).shape), np.dtype(dtype).base)
    kinds = [CONSTRAINTS[array[0].nbytes] for array in (result.array, *sources)]
    parameters = ", ".join(f"{name}* p{i}" for i, (name, _) in enumerate(kinds))
    inputs = ", ".join(f'"{letter}"(p{i}[threadIdx.x])' for i, (_, letter) in enumerate(kinds) if i)
    source = f'KERNEL k({parameters}) {{ asm("{instruction}" : "={kinds[0][1]}"(p0[threadIdx.x]) : {inputs}); }}'
    run_cuda(source, 1, len(sources[0]), result, *map(np.ascontiguousarray, sources), arch="sm_100a")
    return result.array


def test_to_e2m1_rounds_ties_to_even_and_saturates():
    def code(x):
        if math.isnan(x):
            return 7
        return min(range(8), key=lambda i: (abs(E2M1[i] - min(abs(x), 6)), i % 2)) | 8 * (math.copysign(1, x) < 0)

    high = np.float32([*np.arange(-7, 7, 0.125), np.inf, -np.inf, np.nan, -0.0])
    low = high[::-1]
    got = apply("{ .reg .b8 t; cvt.rn.satfinite.e2m1x2.f32 t, %1, %2; cvt.u16.u8 %0, t; }", np.uint16, high, low)
    assert got.tolist() == [code(x) << 4 | code(y) for x, y in zip(high, low, strict=True)]


def test_from_e2m1():
    pairs, values = np.arange(256, dtype=np.uint16), np.concatenate([E2M1, -E2M1]).astype(np.float16)
    got = apply("{ .reg .b8 t, u; mov.b16 {t, u}, %1; cvt.rn.f16x2.e2m1x2 %0, t; }", (np.float16, 2), pairs)
    assert got.tobytes() == np.stack([values[pairs % 16], values[pairs // 16]], axis=1).tobytes()


@pytest.mark.parametrize("mode", ["rz", "rp", "rp.satfinite"])
def test_to_ue8m0(mode):
    def code(x):
        most = 254 if "satfinite" in mode else 255
        if not 0 < x < math.inf:
            return 255 if math.isnan(x) else most if x else 0
        return min(max((math.floor if mode == "rz" else math.ceil)(math.log2(x)) + 127, 0), most)

    high = np.float32(
        [0, np.inf, np.nan, *(f * 2.0**e for e in (-130, -127, -126, -1, 0, 9, 127) for f in (1, 1.01, 1.9))]
    )
    got = apply(f"cvt.{mode}.ue8m0x2.f32 %0, %1, %2;", np.uint16, high, high[::-1])
    assert got.tolist() == [code(float(x)) << 8 | code(float(y)) for x, y in zip(high, high[::-1], strict=True)]


def test_from_ue8m0():
    codes = np.stack([np.arange(256), np.arange(256)[::-1]], axis=1)
    got = apply("cvt.rn.bf16x2.ue8m0x2 %0, %1;", (ml_dtypes.bfloat16, 2), codes.astype(np.uint8))
    np.testing.assert_array_equal(got.astype(np.float32), np.where(codes == 255, np.nan, 2.0 ** (codes - 127)))


@pytest.mark.parametrize(
    ("instruction", "function"),
    [
        ("add.f32x2 %0, %1, %2;", lambda a, b, c: a + b),
        ("sub.rn.ftz.f32x2 %0, %1, %2;", lambda a, b, c: a - b),
        ("mul.f32x2 %0, %1, %2;", lambda a, b, c: a * b),
        ("fma.rn.f32x2 %0, %1, %2, %3;", lambda a, b, c: a * b + c),
        ("fma.rn.ftz.f32x2 %0, %1, %2, %3;", lambda a, b, c: a * b + c),
        ("max.f32 %0, %1, %2, %3;", lambda *three: np.max(three, axis=0)),
        ("min.NaN.abs.f32 %0, %1, %2, %3;", lambda *three: np.abs(three).min(axis=0)),
        ("redux.sync.max.f32 %0, %1, -1;", lambda a, b, c: a.reshape(2, 32).max(axis=1).repeat(32)),
        ("redux.sync.min.abs.NaN.f32 %0, %1, -1;", lambda a, b, c: abs(a).reshape(2, 32).min(axis=1).repeat(32)),
    ],
)
def test_packed_and_three_input_floats(instruction, function):
    shape = (2,) if "x2" in instruction else ()
    sources = np.random.default_rng(0).integers(-(2**20), 2**20, (3, 64, *shape))
    got = apply(instruction, (np.float32, shape), *sources.astype(np.float32))
    np.testing.assert_array_equal(got, function(*sources).astype(np.float32))


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_mixed_precision(name, dtype):
    a, b, c = np.random.default_rng(0).integers(-250, 250, (3, 64))
    halves, whole = (a.astype(dtype), b.astype(dtype)), (c + 0.125).astype(np.float32)
    np.testing.assert_array_equal(
        apply(f"fma.rn.f32.{name} %0, %1, %2, %3;", np.float32, *halves, whole), a * b + whole
    )
    np.testing.assert_array_equal(apply(f"sub.f32.{name} %0, %1, %2;", np.float32, halves[0], whole), a - whole)
