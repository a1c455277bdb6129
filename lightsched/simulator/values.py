"""Lane values: what one register holds across many threads.

A lane value is a NumPy scalar or array that broadcasts to (blocks, threads). It stays as small as it can: a loop
counter is a scalar, a shared address has shape (threads,), a tile's origin (blocks, 1). Values are never changed in
place. A mask is a boolean lane value, or None for "every lane".
"""

from __future__ import annotations

from typing import Any

import numpy as np

Value = Any
Mask = Any

WARP = 32

BOOL = np.dtype(np.bool_)
U8, U16, U32, U64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
S8, S16, S32, S64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
F32, F64 = np.dtype(np.float32), np.dtype(np.float64)

UNSIGNED: dict[int, np.dtype] = {1: U8, 2: U16, 4: U32, 8: U64}
SIGNED: dict[int, np.dtype] = {1: S8, 2: S16, 4: S32, 8: S64}

# One array item per memory access. NumPy moves complex128 faster than a 16-byte void, and bit for bit.
ITEM: dict[int, np.dtype] = {**UNSIGNED, 16: np.dtype(np.complex128), 32: np.dtype("V32")}

# How a register of each PTX type is held. The 8- and 16-bit floats and tf32 stay as bits.
DTYPES: dict[str, np.dtype] = {
    **{f"{kind}{8 * size}": dtype for kind in "bu" for size, dtype in UNSIGNED.items()},
    **{f"s{8 * size}": dtype for size, dtype in SIGNED.items()},
    **{"f16": U16, "bf16": U16, "f16x2": U32, "bf16x2": U32, "tf32": U32, "f32": F32, "f64": F64, "pred": BOOL},
    **{"e4m3": U8, "e5m2": U8, "e4m3x2": U16, "e5m2x2": U16},
    **{"e2m1": U8, "e2m1x2": U8, "ue4m3": U8, "ue8m0": U8, "ue8m0x2": U16, "f32x2": U64},
}


class Deferred:
    """Register contents that are not a plain lane value. No dtype matches, so readers take their slow path."""

    __slots__ = ()
    dtype = None

    def resolve(self) -> Value:
        raise NotImplementedError


class _Undefined(Deferred):
    """A register never written. Compilers read such registers harmlessly, so it yields conspicuous bits."""

    def resolve(self) -> Value:
        return np.uint64(0xCDCDCDCDCDCDCDCD)


UNDEFINED = _Undefined()


def reinterpret(value: Value, dtype: np.dtype) -> Value:
    """The bits of `value` as `dtype`. A wider register gives its low bits."""
    if isinstance(value, Deferred):
        value = value.resolve()
    size = value.dtype.itemsize
    if dtype is BOOL:
        return value.astype(BOOL)
    if size != dtype.itemsize:
        value = value.view(UNSIGNED[size]).astype(UNSIGNED[dtype.itemsize])
    return value.view(dtype)


def select(condition: Value, chosen: Value, other: Value) -> Value:
    """`np.where` that keeps uniform values uniform."""
    if condition.ndim == 0:
        return chosen if condition else other
    return np.where(condition, chosen, other)


def blend(condition: Value, chosen: Value, other: Value) -> Value:
    """`select` on raw register contents, which may differ in dtype or be undefined."""
    if other is UNDEFINED or other is chosen:
        return chosen
    if chosen is UNDEFINED:
        return other
    if isinstance(chosen, Deferred):
        chosen = chosen.resolve()
    if other.dtype is not chosen.dtype:
        other = reinterpret(other, chosen.dtype)
    if chosen.ndim == 0 and other.ndim == 0 and chosen.tobytes() == other.tobytes():
        return chosen
    return np.where(condition, chosen, other)


def both(mask: Mask, condition: Mask) -> Mask:
    if mask is None:
        return condition
    return mask if condition is None else mask & condition


def varies_by_block(value: Value) -> bool:
    return value is not None and value.ndim == 2 and value.shape[0] > 1


def collapse(value: Value) -> Value:
    """Drops the block axis if every block holds the same."""
    if value is not None and value.ndim == 2 and (value.shape[0] == 1 or (value == value[0]).all()):
        return value[0] if value.shape[1] > 1 else value[0, 0]
    return value


def spread(value: Value, shape: tuple[int, ...]) -> np.ndarray:
    """`value` as an array of exactly `shape`. For small arrays a copy is faster than `np.broadcast_to`."""
    if value.shape == shape:
        return value
    full = np.empty(shape, value.dtype)
    full[...] = value
    return full


def by_warp(value: Value, threads: int) -> np.ndarray:
    """`value` with shape (blocks or 1, warps, 32)."""
    rows = value.shape[0] if value.ndim == 2 else 1
    if value.size != rows * threads:
        value = spread(value, (rows, threads))
    return value.reshape(rows, -1, WARP)


def from_warps(value: np.ndarray) -> Value:
    """The inverse of `by_warp`."""
    return value.reshape(-1) if value.shape[0] == 1 else value.reshape(value.shape[0], -1)


def first_where(condition: Value, value: Value) -> int:
    """`value` in the first lane where `condition` holds."""
    if condition.shape != value.shape:
        shape = np.broadcast(condition, value).shape
        condition, value = spread(condition, shape), spread(value, shape)
    return int(value.flat[condition.argmax()])
