"""Float products as a mantissa and an exponent, so that no part of one overflows or underflows, however it is grouped.

A mantissa's size is from 1 to 2, unless it is 0, infinite or NaN, and then its exponent means nothing. Scaling is
exact, so a product that stays in range has the bits of the plain one.
"""

from __future__ import annotations

import math

import numpy as np

from lightsched.ir.expr import Expr, all_of, binary, cast, const, reinterpret, select, unary

EXPONENT = "int64"  # a few million terms could overflow an int32

Wide = tuple[Expr, Expr]


def split(value: Expr) -> Wide:
    if value.op == "const" and value.value == 1:
        return value, const(0, EXPONENT)
    integer, digits, bias = _format(value.dtype)
    size = unary("abs", value)
    is_subnormal = binary("lt", size, const(2.0 ** (1 - bias), value.dtype))
    bits = reinterpret(select(is_subnormal, value * 2**digits, value), integer)
    field = binary("and", binary("shr", bits, digits), 2 * bias + 1)
    exponent = field - select(is_subnormal, const(bias + digits, integer), const(bias, integer))
    mantissa = binary("or", binary("and", bits, ~(2 * bias + 1 << digits)), bias << digits)
    is_plain = all_of([binary("lt", const(0, value.dtype), size), binary("lt", size, const(math.inf, value.dtype))])
    return select(is_plain, reinterpret(mantissa, value.dtype), value), cast(exponent, EXPONENT)


def multiply(a: Wide, b: Wide) -> Wide:
    product = a[0] * b[0]
    fits = binary("lt", unary("abs", product), const(2, product.dtype))
    return select(fits, product, product * const(0.5, product.dtype)), a[1] + b[1] + cast(unary("not", fits), EXPONENT)


def join(mantissa: Expr, exponent: Expr) -> Expr:
    """Scales in two steps, so that each factor is a normal number, and only the second step rounds."""
    integer, digits, bias = _format(mantissa.dtype)
    whole = cast(binary("min", binary("max", exponent, 2 * (1 - bias)), 2 * bias), integer)
    half = binary("shr", whole, 1)
    first, second = (reinterpret(binary("shl", part + bias, digits), mantissa.dtype) for part in (half, whole - half))
    return mantissa * first * second


def _format(dtype: str) -> tuple[str, int, int]:
    """The integer type of its bits, how many are the fraction's, and the exponent's bias."""
    info = np.finfo(dtype)
    return f"int{info.bits}", int(info.nmant), int(info.maxexp) - 1
