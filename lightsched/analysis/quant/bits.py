"""An integer as a weighted sum of the bits that it is made from, so that equal spellings give equal sums.

What cannot be followed stands for itself: its own bits are the terms. So a sum is always true.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from lightsched.analysis.index.linear import Interval, Linear, bounds, holds
from lightsched.ir import dtypes
from lightsched.ir.dtypes import BOOL, FLOATS, FP8, INTEGERS
from lightsched.ir.expr import INTEGER_OPERATORS, Expr, node
from lightsched.ir.traverse import postorder


def follow_bits(value: Expr) -> Linear:
    """Each term's argument is the value that it is a bit of, and its `value` is its place there."""
    for expr in postorder([value], lambda expr: "bits" not in expr.memo and _is_followed(expr)):
        if "bits" not in expr.memo and expr.dtype not in FLOATS:
            form = _unwrapped(expr) if _is_followed(expr) else None
            if form and not holds(expr.dtype, form.bounds):
                form = _bitwise(partial(dtypes.represent, dtype=expr.dtype), form) if expr.dtype in INTEGERS else None
            expr.memo["bits"] = form or _own_bits(expr, bounds(expr))
    return value.memo["bits"]


def _is_followed(expr: Expr) -> bool:
    return expr.op not in ("fetch", "axis") and (expr.op == "reinterpret" or expr.dtype not in FLOATS)


def _own_bits(source: Expr, span: Interval) -> Linear:
    width = max(span[1], ~span[0], 0).bit_length()
    weights = [1 << place for place in range(width)] + [-1 << width] * (span[0] < 0)
    return Linear({node("bit", BOOL, (source,), place): weight for place, weight in enumerate(weights)})


def _unwrapped(expr: Expr) -> Linear | None:
    """The result of one operation, before it is cut to the width of its type."""
    op, args = expr.op, expr.args
    if op == "reinterpret" and args[0].dtype in FP8:
        return args[0].args[0].memo.get("bits") if args[0].op == op else _own_bits(args[0], (0, 255))
    if not args or any(arg.dtype in FLOATS for arg in args):
        return Linear({}, int(expr.value)) if op == "const" else None
    forms = [arg.memo["bits"] for arg in args]
    if op in ("if", "select"):
        step = _binary("mul", forms[0], forms[1] - forms[2])
        return step and forms[2] + step
    if op in ("cast", "reinterpret"):  # a difference that wraps as unsigned comes back as signed
        is_cut = {expr.dtype, args[0].dtype} <= {*INTEGERS} and dtypes.size_of(expr.dtype) <= dtypes.size_of(
            args[0].dtype
        )
        return _unwrapped(args[0]) if is_cut and args[0].op in ("add", "sub") else forms[0]
    if op in ("neg", "not"):
        return forms[0] * -1 + (0 if op == "neg" else 1 if expr.dtype == BOOL else -1)
    return _binary(op, *forms) if len(forms) == 2 else None


def _binary(op: str, a: Linear, b: Linear) -> Linear | None:
    if op in ("add", "sub"):
        return a + b if op == "add" else a - b
    if op == "mul" and not (a.terms and b.terms):
        return b * a.constant if b.terms else a * b.constant
    if op in INTEGER_OPERATORS and len(a.terms | b.terms) <= 1:
        return _bit_by_bit(INTEGER_OPERATORS[op], a, b)
    if op in ("lt", "le"):
        return _bitwise(lambda difference: difference < 0, a - b - int(op == "le"))
    op = op.replace("trunc", "floor") if a.bounds[0] >= 0 else op
    if op in ("floordiv", "floormod") and not b.terms and b.constant > 0 and b.constant.bit_count() == 1:
        op, b = ("and", b - 1) if op == "floormod" else ("shr", Linear({}, b.constant.bit_length() - 1))
    if op in ("shl", "shr") and not b.terms and 0 <= b.constant < 64:
        return a * (1 << b.constant) if op == "shl" else _bitwise(lambda each: each >> b.constant, a)
    return _bitwise(INTEGER_OPERATORS[op], a, b) if op in ("and", "or", "xor") else None


def _bitwise(function: Callable[..., float], *forms: Linear) -> Linear | None:
    """A function that treats each binary digit alone. It keeps a sum a sum if no two terms change the same digit."""
    changed_by: dict[int, Expr] = {}
    for form in forms:
        for bit, weight in form.terms.items():
            digits = (form.constant + weight) ^ form.constant
            if any(digits & others and other is not bit for others, other in changed_by.items()):
                return None
            changed_by[digits] = bit
    return _bit_by_bit(function, *forms)


def _bit_by_bit(function: Callable[..., float], *forms: Linear) -> Linear:
    base = int(function(*(form.constant for form in forms)))
    bits = (bit for form in forms for bit in form.terms)
    weights = {bit: int(function(*(form.constant + form.terms.get(bit, 0) for form in forms))) - base for bit in bits}
    return Linear({bit: weight for bit, weight in weights.items() if weight}, base)
