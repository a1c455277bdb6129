"""Quantised operands with zero points, rewritten so that tensor cores multiply the raw bytes.

    sum (a + p) * (b + q) = sum a*b + q * sum a + p * sum b + K * p * q

This is exact in wrapping arithmetic. The plain sums get launches of their own.
"""

from __future__ import annotations

import attrs

from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import lower, volume
from lightsched.analysis.index.linear import may_wrap
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import varies_with_any
from lightsched.analysis.match.contraction import Contraction, narrow
from lightsched.analysis.normalise import normalise_stage
from lightsched.ir import dtypes
from lightsched.ir.expr import Buffer, Expr, cast, const, if_then_else, load, unary
from lightsched.ir.function import Combiner, Reduction, Stage
from lightsched.rules.matmul.rewrites.rewrite import Rewrite
from lightsched.target.atoms import BYTE_TYPES


def remove_zero_points(product: Contraction) -> Rewrite | None:
    dtype = product.a.dtype
    if dtype not in dtypes.INTEGERS or dtypes.size_of(dtype) > 4:
        return None
    a, b = (_as_byte_plus_offset(operand, product.k) for operand in (product.a, product.b))
    zero = const(0, dtype)
    if a is None or b is None or a[1] is b[1] is zero:
        return None
    correction = cast(volume(product.k), dtype) * a[1] * b[1]
    sums = []
    for name, raw, outer, offset in (("a", a[0], product.rows, b[1]), ("b", b[0], product.columns, a[1])):
        if offset is not zero:
            axes = product.batch + outer
            buffer = Buffer(f"sums of {name} of {product.stage.outputs[0].name}", tuple(x.extent for x in axes), dtype)
            adding = Reduction(product.k, Combiner.simple(["add"], [dtype]), (zero,))
            sums.append(Group((normalise_stage(Stage(buffer.name, (buffer,), axes, (raw,), adding)),), (buffer,)))
            correction = correction + offset * load(buffer, axes)
    note = "sums an operand along K, to correct for the other's zero point"
    return Rewrite(attrs.evolve(product, a=a[0], b=b[0]), [lower(correction)], sums, note)


def _as_byte_plus_offset(operand: Expr, k: tuple[Expr, ...]) -> tuple[Expr, Expr] | None:
    """A value that fits a byte, and an offset that is the same all along the sum."""
    if _fits_a_byte(operand):
        return operand, const(0, operand.dtype)
    if operand.op in ("add", "sub"):
        left, right = operand.args
        if _fits_a_byte(left) and not varies_with_any(right, k):
            return left, right if operand.op == "add" else unary("neg", right)
        if operand.op == "add" and _fits_a_byte(right) and not varies_with_any(left, k):
            return right, left
    if operand.op == "cast" and operand.args[0].op in ("add", "sub") and _cannot_wrap(operand.args[0]):
        inner = operand.args[0]  # a difference taken in 16 bits, then widened
        widened = [simplify(cast(arg, operand.dtype)) for arg in inner.args]
        return _as_byte_plus_offset(widened[0] + widened[1] if inner.op == "add" else widened[0] - widened[1], k)
    if operand.op == "cast" and operand.args[0].op == "if":
        condition, *branches = operand.args[0].args
        return _as_padded(condition, *(simplify(cast(branch, operand.dtype)) for branch in branches), k=k)
    return _as_padded(*operand.args, k=k) if operand.op == "if" else None


def _as_padded(*parts: Expr, k: tuple[Expr, ...]) -> tuple[Expr, Expr] | None:
    """Padding with 0 after the shift is padding with the zero point before it."""
    condition, inside, fill = parts
    found = _as_byte_plus_offset(inside, k) if fill is const(0, fill.dtype) else None
    if found is None:
        return None
    raw, offset = found
    padded = if_then_else(condition, raw, offset.args[0] if offset.op == "neg" else unary("neg", offset))
    return (padded, offset) if _fits_a_byte(padded) else None


def _fits_a_byte(value: Expr) -> bool:
    return any(narrow(value, dtype) for dtype in BYTE_TYPES)


def _cannot_wrap(value: Expr) -> bool:
    return value.dtype in dtypes.INTEGERS and not may_wrap(value)
