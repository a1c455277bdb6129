"""Scales that change only from one block of K to the next, taken out so that tensor cores multiply the raw operands.

sum (a * p) * (b * q) = sum over the blocks of p * q * (the block's sum of a * b)
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs

from lightsched.analysis.index.addresses import at, lower, unflatten, volume
from lightsched.analysis.index.vectors import varies_with_any
from lightsched.analysis.match.contraction import Contraction, factors_of
from lightsched.analysis.match.operands import Matrix
from lightsched.analysis.quant.microscaled import is_fixed_within
from lightsched.ir.expr import Expr, axis, binary, cast, const
from lightsched.kernels.gemm.promotion import BlockScales
from lightsched.rules.common.atoms import choose_atom, narrow_atom
from lightsched.target import Target

_MOST_FACTORS = 6
_BLOCKS = (128, 64, 32, 16)  # of K, from the longest k-tile to the shortest atom
_SPANS = (128, 64, 32, 16, 8)


def split_block_scales(product: Contraction, target: Target) -> tuple[Contraction, list[Expr], int] | None:
    """The product over one axis of K without the factors that keep it from tensor cores, those, and their block."""
    if choose_atom(product.a, product.b, target).a_type != "float32":
        return None
    k = axis("k", volume(product.k))
    sides = [_factors(at(operand, unflatten(k, product.k))) for operand in (product.a, product.b)]
    for block in _BLOCKS if any(len(parts) > 1 for parts in sides) else ():
        factors = [part for parts in sides for part in parts if is_fixed_within(part, k, block)]
        raw = [[part for part in parts if part not in factors] for parts in sides]
        if factors and all(raw):
            a, b = (functools.reduce(Expr.__mul__, parts) for parts in raw)
            if narrow_atom(a, b, "float32", target, block=block):
                return attrs.evolve(product, a=a, b=b, k=(k,)), factors, block
    return None


def block_scales(product: Contraction, factors: Sequence[Expr], block: int) -> BlockScales:
    sides = [const(1, "float32")] * 2
    for each in factors:
        side, factor = varies_with_any(each, product.columns), cast(lower(each), "float32")
        sides[side] = factor if sides[side] is const(1, "float32") else sides[side] * factor
    column = axis("column", volume(product.columns))
    flat = [at(each, unflatten(column, product.columns)) for each in factors]
    span = next((span for span in _SPANS if all(is_fixed_within(each, column, span) for each in flat)), 1)
    rows = Matrix(sides[0], product.batch, product.rows, product.k)
    return BlockScales(rows, Matrix(sides[1], product.batch, product.columns, product.k), block, span)


def _factors(operand: Expr) -> list[Expr]:
    if operand.op == "div" and operand.dtype == "float32":
        return [*_factors(operand.args[0]), binary("div", const(1, "float32"), operand.args[1])]
    return factors_of(operand, _MOST_FACTORS)
