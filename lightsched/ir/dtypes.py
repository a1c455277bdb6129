"""Element types, which the IR names by string."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

# Loop variables, sizes and arithmetic on them. An index never wraps: code generation picks
# 32 or 64 bits from its bounds. No buffer holds indices.
INDEX = "index"
BOOL = "bool"

FP8 = ("float8_e4m3fn", "float8_e5m2")
HALVES = ("float16", "bfloat16")
NARROW_FLOATS = FP8 + HALVES  # for storage only: arithmetic on them is in float32
FLOATS = (*NARROW_FLOATS, "float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = SIGNED + UNSIGNED
STORABLE = (BOOL, *INTEGERS, *FLOATS)
HELD_AS_BYTES = ("float8_e8m0fnu", "float4_e2m1fn_x2")  # PyTorch's tensors of these are uint8 to us
EXACT_INTEGERS = {"float16": 2**11, "bfloat16": 2**8}  # each holds every integer up to this magnitude

_NUMPY: dict[str, np.dtype[Any]] = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in STORABLE}
_NUMPY[INDEX] = np.dtype(np.int64)


def to_numpy(dtype: str) -> np.dtype[Any]:
    return _NUMPY[dtype]


def from_torch(dtype: object) -> str:
    """Our name for one of PyTorch's types."""
    name = str(dtype).removeprefix("torch.")
    return "uint8" if name in HELD_AS_BYTES else name


def size_of(dtype: str) -> int:
    """Bytes in one stored element."""
    return _NUMPY[dtype].itemsize


def compute_type(dtype: str) -> str:
    """The type in which values of `dtype` are computed and accumulated."""
    return "float32" if dtype in NARROW_FLOATS else dtype


def integer_range(dtype: str) -> tuple[int, int]:
    """The least and the greatest value of a bool or integer type."""
    if dtype == BOOL:
        return 0, 1
    bits = 8 * size_of(dtype)
    return (0, 2**bits - 1) if dtype in UNSIGNED else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def converted(values: np.ndarray[Any, Any], dtype: str) -> np.ndarray[Any, Any]:
    """NumPy's conversion, but to fp8 PyTorch's: by way of float32, and e4m3, which has no infinity, saturates."""
    if dtype in FP8:
        values = values.astype(np.float32)
        values = np.asarray(np.clip(values, -448, 448)) if dtype == "float8_e4m3fn" else values
    return values.astype(_NUMPY[dtype], copy=False)


def represent(value: float, dtype: str) -> bool | int | float:
    """The value of `dtype` that a number becomes: floats round to nearest and integers wrap."""
    if dtype == INDEX:
        return int(value)
    if dtype == BOOL:
        return bool(value)
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            return float(converted(np.array(float(value)), dtype) if dtype in FP8 else _NUMPY[dtype].type(float(value)))
    low, high = integer_range(dtype)
    return (int(value) - low) % (high - low + 1) + low
