"""Scales that change only from one block of K to the next, taken out so that tensor cores multiply the raw operands.

sum (a * p) * (b * q) = sum over the blocks of p * q * (the block's sum of a * b)
"""

from __future__ import annotations

import functools
import math

import attrs

from lightsched.analysis.index.addresses import at, lower, unflatten, volume
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import varies, varies_with_any
from lightsched.analysis.match.contraction import Contraction, factors_of
from lightsched.analysis.match.operands import Matrix
from lightsched.ir.expr import Expr, axis, cast, ceil_div, const
from lightsched.kernels.gemm.promotion import Promotion

SCALE_BLOCK = 128  # of K; also the most that fp8 sums may gather before they are promoted
_MOST_FACTORS = 6
_SPANS = (128, 64, 32, 16, 8)


def split_block_scales(product: Contraction) -> tuple[Contraction, list[Expr]] | None:
    """The product over one axis of K without such factors, and the factors."""
    k = axis("k", volume(product.k))
    operands, scales = [], []
    for operand in product.a, product.b:
        parts = factors_of(at(operand, unflatten(k, product.k)), _MOST_FACTORS)
        fixed = [part for part in parts if _is_fixed_within(part, k, SCALE_BLOCK)]
        if len(fixed) == len(parts):
            return None
        operands.append(functools.reduce(Expr.__mul__, (part for part in parts if part not in fixed)))
        scales += fixed
    return (attrs.evolve(product, a=operands[0], b=operands[1], k=(k,)), scales) if scales else None


def promotion_for(product: Contraction, scales: tuple[Expr, ...], warp_n: int) -> Promotion:
    """For warps that each have `warp_n` columns."""
    sides = [const(1, "float32")] * 2
    for scale in scales:
        side, factor = varies_with_any(scale, product.columns), cast(lower(scale), "float32")
        sides[side] = factor if sides[side] is const(1, "float32") else sides[side] * factor
    span = scale_span(product, scales)
    rows, columns = (
        Matrix(*side, product.k)
        for side in zip(sides, [product.batch] * 2, (product.rows, product.columns), strict=True)
    )
    return Promotion(rows, columns, span if span % warp_n == 0 else math.gcd(span, warp_n))


def scale_span(product: Contraction, scales: tuple[Expr, ...]) -> int:
    """How many neighbouring columns share all their scales."""
    column = axis("column", volume(product.columns))
    flat = [at(scale, unflatten(column, product.columns)) for scale in scales]
    return next((span for span in _SPANS if all(_is_fixed_within(scale, column, span) for scale in flat)), 1)


def _is_fixed_within(value: Expr, position: Expr, size: int) -> bool:
    block, within = axis("block", simplify(ceil_div(position.extent, size))), axis("within", size)
    return not varies(at(value, {position: block * size + within}), within)
