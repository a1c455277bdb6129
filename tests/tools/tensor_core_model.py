"""How tensor cores add, bit for bit, after Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores" (2025).

A step adds some exact products to the running float32 sum. Each addend is aligned to the step's largest
exponent and cut toward zero, and so is the result.
"""

import numpy as np

# Products in a step of 16-bit inputs, and the bits kept beyond float32's 23 when aligning.
CORES = {"a100": (8, 1), "h100": (16, 2)}


def _exponent(values):
    return np.where(values == 0, -200, np.frexp(values)[1] - 1)


def _cut(values, exponent):
    unit = np.ldexp(1.0, exponent)
    return np.trunc(values / unit) * unit


def truncated_product(a, b, card):
    """`a @ b.T` in float32. float64 holds every value on the way exactly."""
    (products, extra_bits), a, b = CORES[card], a.astype(np.float64).T, b.astype(np.float64).T
    a_exponents, b_exponents = _exponent(a), _exponent(b)
    total = np.zeros((a.shape[1], b.shape[1]))
    for start in range(0, len(a), products):
        step = slice(start, start + products)
        # A product is not normalised first: its exponent is the sum of its factors'.
        largest = np.maximum((a_exponents[step, :, None] + b_exponents[step, None]).max(0), _exponent(total))
        last_bit = largest - 23 - extra_bits
        total = _cut(total, last_bit) + _cut(a[step, :, None] * b[step, None], last_bit).sum(0)
        total = _cut(total, _exponent(total) - 23)
    return total.astype(np.float32)
