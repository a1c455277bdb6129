"""How tensor cores add products of 8-bit floats, after Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores".

The products of one instruction and the running sum are aligned to the largest exponent among them. Each is then cut
toward zero after 13 bits of fraction, and so is their sum. A long sum that is never promoted stops growing.
"""

from __future__ import annotations

import numpy as np

from lightsched.simulator.values import F32, U32

_FRACTION_BITS = 13
_LAST_PLACE = np.float32(2.0**-_FRACTION_BITS)
_KEPT = np.uint32(0xFFFFFFFF << 23 - _FRACTION_BITS & 0xFFFFFFFF)


def _power_below(values: np.ndarray) -> np.ndarray:
    return (np.ascontiguousarray(values).view(U32) & np.uint32(0x7F800000)).view(F32)


def short_sums(a: np.ndarray, b: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """`sums + a @ b`, for float32 matrices or batches of them. float32 holds every value on the way exactly."""
    left, right = np.moveaxis(a, -1, 0)[..., None], np.moveaxis(b, -2, 0)[..., None, :]
    # A product is not normalised first: its exponent is the sum of its factors'.
    largest = np.maximum((_power_below(left) * _power_below(right)).max(0), _power_below(sums))
    unit = np.maximum(largest, np.float32(2.0**-100)) * _LAST_PLACE
    total = (np.trunc(left * right / unit).sum(0) + np.trunc(sums / unit)) * unit
    cut = (np.ascontiguousarray(total).view(U32) & _KEPT).view(F32)
    return cut if np.isfinite(largest).all() else np.where(np.isfinite(largest), cut, sums + a @ b)
