"""Floating-point formats and correctly rounded arithmetic on lane values."""

from __future__ import annotations

import functools

import ml_dtypes
import numpy as np

from lightsched.simulator.values import F32, F64, S64, U8, U16, U32, U64, Value

MODES = ("rn", "rz", "rm", "rp")
_FORMATS = {"f16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16), "f32": F32, "f64": F64}
FP8 = {"e4m3": np.dtype(ml_dtypes.float8_e4m3fn), "e5m2": np.dtype(ml_dtypes.float8_e5m2)}
_BYTES = np.arange(256, dtype=U8)
_E2M1 = np.dtype(ml_dtypes.float4_e2m1fn)
# The value of each code of the floats of up to 8 bits.
_SMALL_FLOATS = {
    **{kind: _BYTES.view(dtype).astype(F32) for kind, dtype in FP8.items()},
    "e2m1": _BYTES[:16].view(_E2M1).astype(F32),
    "ue4m3": (_BYTES & 0x7F).view(FP8["e4m3"]).astype(F32),
    "ue8m0": _BYTES.view(ml_dtypes.float8_e8m0fnu).astype(F32),
}
_SMALLEST_NORMAL_F32 = np.float32(2.0**-126)
_HALFWAY = np.int64(-(2**63))
_DROPPED_BITS_TO_TOP = np.int64(35)


@functools.cache
def _f16_table() -> np.ndarray:
    return np.arange(1 << 16, dtype=U16).view(np.float16).astype(F32)


def widen(value: Value, kind: str) -> Value:
    """The register contents of a float type as numbers. Narrower floats become float32."""
    if kind == "f16":
        return _f16_table().take(value)
    if kind == "bf16":
        return (value.astype(U32) << 16).view(F32)
    return _SMALL_FLOATS[kind].take(value) if kind in _SMALL_FLOATS else value


def to_small_float(value: Value, kind: str) -> Value:
    """To fp8 or e2m1. Rounds to nearest, and takes whatever is too large, infinity included, to the largest number.

    e2m1 has no NaN, and takes that to the largest number too.
    """
    dtype, for_nan = (_E2M1, 0x7) if kind == "e2m1" else (FP8[kind], 0x7F)
    largest = float(ml_dtypes.finfo(dtype).max)
    bits = np.asarray(np.clip(value, -largest, largest)).astype(dtype).view(U8)
    return np.where(value != value, np.uint8(for_nan), bits)


def to_ue8m0(value: Value, rounds_up: bool, saturates: bool) -> Value:
    """The power of two at or next to a float32's magnitude. The least is 2^-127, which float32 has as a subnormal."""
    bits = value.view(U32) & np.uint32(0x7FFFFFFF)
    code = np.where(bits <= 1 << 22, 0, (bits + np.uint32(0x7FFFFF * rounds_up)) >> 23)
    return np.where(value != value, 255, np.minimum(code, 254 if saturates else 255)).astype(U8)


def narrow(value: Value, kind: str, mode: str = "rn") -> Value:
    """Rounds exact numbers once to a float type, and returns register contents."""
    dtype = _FORMATS[kind]
    if dtype.itemsize == 2 and value.dtype.itemsize > 4:
        value = _to_odd_f32(value)
    result = value.astype(dtype)
    if mode != "rn":
        rounded = result.astype(F32 if dtype.itemsize == 2 else dtype).astype(value.dtype)
        result = redirect(result, value - rounded, mode)
    return result.view(U16) if dtype.itemsize == 2 else result


def redirect(nearest: Value, error: Value, mode: str) -> Value:
    """Turns a result rounded to nearest into one rounded by `mode`, given the sign of (exact - nearest)."""
    bits = nearest.view(f"i{nearest.dtype.itemsize}")
    negative = bits < 0
    above, below = error > 0, error < 0
    too_large = negative & above | ~negative & below  # in magnitude
    too_small = negative & below | ~negative & above
    away = {"rz": np.False_, "rm": negative, "rp": ~negative}[mode]
    return (bits + (away & too_small).astype(bits.dtype) - (~away & too_large).astype(bits.dtype)).view(nearest.dtype)


def _to_odd(nearest: Value, error: Value) -> Value:
    """Rounding to odd keeps enough of the error for a second, narrower rounding to be correct."""
    inexact = (error != 0) & (error == error)
    truncated = redirect(nearest, error, "rz")
    bits = truncated.view(f"u{nearest.dtype.itemsize}")
    return (bits | inexact.astype(bits.dtype)).view(nearest.dtype)


def _to_odd_f32(value: Value) -> Value:
    nearest = value.astype(F32)
    return _to_odd(nearest, value - nearest)


def two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded sum and its exact error."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def sum_to_odd(a: Value, b: Value) -> Value:
    return _to_odd(*two_sum(a, b))


def two_product(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded float64 product and its error, which is exact away from overflow and underflow."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def _halves(value: Value) -> tuple[Value, Value]:
    scaled = value * 134217729.0
    high = scaled - (scaled - value)
    return high, value - high


def fma_f32(a: Value, b: Value, c: Value) -> Value:
    """`a` and `b` are float32 numbers held as float64, in which their product is exact.

    Rounding the sum twice can go wrong only where it lands halfway between two float32 numbers.
    """
    total = a * b
    if total.shape == c.shape and total.ndim:
        total += c
    else:
        total = np.asarray(total + c)
    result = total.astype(F32)
    dropped = total.view(S64)
    dropped <<= _DROPPED_BITS_TO_TOP
    if dropped.flat[dropped.argmin()] == _HALFWAY:
        # Ties are common when the factors came from 16-bit floats, but then the sum is nearly always exact.
        product, addend = a * b, c.astype(F64)
        total = product + addend
        doubtful = (dropped == _HALFWAY) & ((total - product != addend) | (total - addend != product))
        if np.count_nonzero(doubtful):
            return sum_to_odd(product, addend).astype(F32)
    return result


def fma_f64(a: Value, b: Value, c: Value) -> Value:
    """Boldo and Melquiond's emulation. At the ends of the exponent range it falls back on long double."""
    product, product_error = two_product(a, b)
    total, total_error = two_sum(c, product)
    result = total + sum_to_odd(total_error, product_error)
    unsafe = ~np.isfinite(result) | (np.abs(product) < 2.0**-960)
    if unsafe.any():
        return np.where(unsafe, (a.astype(np.longdouble) * b + c).astype(F64), result)
    return result


def flush(value: Value) -> Value:
    """Subnormal float32 numbers become zeros of the same sign."""
    tiny = np.abs(value) < _SMALLEST_NORMAL_F32
    return np.where(tiny, np.copysign(np.float32(0), value), value) if tiny.any() else value


def saturate(value: Value) -> Value:
    """Clamps to [0, 1]; NaN becomes 0."""
    return np.where(value > 0, np.minimum(value, 1), value.dtype.type(0))


def pack_halves(low: Value, high: Value) -> Value:
    return low.astype(U32) | (high.astype(U32) << 16)


def split_halves(value: Value) -> tuple[Value, Value]:
    return value.astype(U16), (value >> 16).astype(U16)


def pack_floats(low: Value, high: Value) -> Value:
    return low.view(U32).astype(U64) | (high.view(U32).astype(U64) << 32)


def split_floats(value: Value) -> tuple[Value, Value]:
    return value.astype(U32).view(F32), (value >> 32).astype(U32).view(F32)


def high_word(value: Value) -> Value:
    """A float64 with its low 32 bits cleared."""
    return (value.view(U64) & np.uint64(0xFFFFFFFF00000000)).view(F64)
