"""How one IR operation is spelled in CUDA, given the text of its operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightsched.analysis.activations import ACTIVATIONS
from lightsched.analysis.index.linear import bounds, may_wrap
from lightsched.ir import dtypes
from lightsched.ir.dtypes import BOOL, FLOATS, HALVES, INDEX, NARROW_FLOATS
from lightsched.ir.expr import COMPARISONS, MATH, Expr, is_rounded

STORED_TYPES = {
    "bool": "bool",
    "int8": "i8",
    "int16": "i16",
    "int32": "int",
    "int64": "i64",
    "uint8": "u8",
    "uint16": "u16",
    "uint32": "u32",
    "uint64": "u64",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "float",
    "float64": "double",
}

# How tightly text binds. Bit operators are always bracketed, as a careful person would write them.
ATOM, PREFIX, PRODUCT, SUM, COMPARISON, AND, OR, CHOICE = range(8)
_INFIX = {
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    "lt": ("<", COMPARISON),
    "le": ("<=", COMPARISON),
    "eq": ("==", COMPARISON),
    "ne": ("!=", COMPARISON),
}
_BITWISE = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_HELPERS = {
    "min": "min_of",
    "max": "max_of",
    "floordiv": "floor_div",
    "floormod": "floor_mod",
    "truncdiv": "trunc_div",
    "truncmod": "trunc_mod",
    "shl": "shift_left",
    "shr": "shift_right",
    "popcount": "popcount",
    "clz": "leading_zeros",
    **{step: step for step in ("divisor_scale", "reciprocal", "corrected_quotient")},  # see reduce/rows.cuh
    **{name: name for name in ACTIVATIONS},
}
_INT_LIMIT = 2**31


class Text(NamedTuple):
    code: str
    binding: int = ATOM

    def within(self, binding: int) -> str:
        return self.code if self.binding <= binding else f"({self.code})"


def index_type(limit: int) -> str:
    """The C type for indices from 0 to `limit`."""
    return "int" if limit < _INT_LIMIT else "i64"


def value_type(expr: Expr) -> str:
    """The C type of the expression's value. An index is 64 bits wide unless its bounds prove 32 enough."""
    if expr.dtype == INDEX:
        low, high = bounds(expr)
        return index_type(max(-low, high))
    return STORED_TYPES[dtypes.compute_type(expr.dtype)]


def literal(expr: Expr) -> Text:
    value, ctype = expr.value, value_type(expr)
    if expr.dtype == BOOL:
        return Text("true" if value else "false")
    if expr.dtype in FLOATS:
        if math.isfinite(value):
            code = f"{np.float32(value)!s}f" if ctype == "float" else repr(value)
        else:
            nan = f"__uint_as_float({np.float32(value).view(np.uint32):#x})"
            code = nan if math.isnan(value) else "-" * (value < 0) + "infinity()"
            code = code if ctype == "float" else f"double({code})"
    elif ctype in ("int", "i64") and value in (-(2**31), -(2**63)):
        return Text(f"{ctype}({value + 1}ll - 1)")
    elif ctype in ("int", "u32", "i64", "u64"):
        code = str(value) + {"int": "", "u32": "u", "i64": "ll", "u64": "ull"}[ctype]
    else:
        return Text(f"{ctype}({value})")
    return Text(code, PREFIX if code.startswith("-") else ATOM)


def operation(expr: Expr, operands: Sequence[Text]) -> Text:
    op = expr.op
    if op in ("if", "select"):
        condition, then, otherwise = (operand.within(OR) for operand in operands)
        choice = Text(f"{condition} ? {then} : {otherwise}", CHOICE)
        return _as_own_type(expr, choice, expr.args[1:])
    if op == "cast":
        return _cast(expr, operands[0])
    if op in COMPARISONS:
        return Text(f"{operands[0].within(SUM)} {_INFIX[op][0]} {operands[1].within(SUM)}", COMPARISON)
    if expr.dtype in FLOATS:
        return _float_operation(expr, operands)
    if expr.dtype == BOOL:
        return _bool_operation(op, operands)
    return _index_operation(expr, operands) if expr.dtype == INDEX else _integer_operation(expr, operands)


def _call(function: str, operands: Sequence[Text]) -> Text:
    return Text(f"{function}({', '.join(operand.code for operand in operands)})")


def _infix(op: str, operands: Sequence[Text]) -> Text:
    symbol, binding = _INFIX[op]
    return Text(f"{operands[0].within(binding)} {symbol} {operands[1].within(binding - 1)}", binding)


def _bitwise(op: str, operands: Sequence[Text]) -> Text:
    return Text(f"{operands[0].within(PREFIX)} {_BITWISE[op]} {operands[1].within(PREFIX)}", CHOICE)


def _float_operation(expr: Expr, operands: Sequence[Text]) -> Text:
    suffix = "" if expr.dtype == "float64" else "f"
    if expr.op in _INFIX:
        return _infix(expr.op, operands)
    if expr.op == "neg":
        return Text(f"-{operands[0].within(ATOM)}", PREFIX)
    if expr.op in MATH:
        return _call(expr.op + suffix, operands)
    return _call(f"fabs{suffix}" if expr.op == "abs" else _HELPERS[expr.op], operands)


def _bool_operation(op: str, operands: Sequence[Text]) -> Text:
    if op == "not":
        return Text(f"!{operands[0].within(ATOM)}", PREFIX)
    if op in ("and", "min", "mul"):
        return Text(f"{operands[0].within(AND)} && {operands[1].within(AND)}", AND)
    if op in ("or", "max", "add"):
        return Text(f"{operands[0].within(COMPARISON)} || {operands[1].within(COMPARISON)}", OR)
    assert op in ("xor", "sub"), f"{op} of bool"
    return Text(f"{operands[0].within(SUM)} != {operands[1].within(SUM)}", COMPARISON)


def _as_own_type(expr: Expr, text: Text, operands: Sequence[Expr]) -> Text:
    """Narrow an index that was computed in 64 bits because an operand needed them."""
    ctype = value_type(expr)
    return _call(ctype, [text]) if ctype == "int" and "i64" in map(value_type, operands) else text


def _index_operation(expr: Expr, operands: Sequence[Text]) -> Text:
    op, (a, b) = expr.op, expr.args
    ctype = "i64" if "i64" in map(value_type, (expr, a, b)) else "int"
    if op in _INFIX:
        if ctype not in (value_type(a), value_type(b)):
            operands = [_call("i64", operands[:1]), operands[1]]
        text = _infix(op, operands)
    elif op in ("floordiv", "floormod") and b.op == "const" and b.value > 0 and b.value.bit_count() == 1:
        widest = 31 if value_type(a) == "int" else 63  # C leaves a shift by the type's width or more undefined
        shift, mask = Text(str(min(b.value.bit_length() - 1, widest))), Text(str(b.value - 1))
        text = _bitwise("shr", [operands[0], shift]) if op == "floordiv" else _bitwise("and", [operands[0], mask])
    elif op in ("floordiv", "floormod") and bounds(a)[0] >= 0 and bounds(b)[0] >= 0:
        if ctype == "int" and b.op == "const" and _needs_33_bit_multiplier(b.value):
            operands = [_call("in_31_bits", operands[:1]), operands[1]]
        text = _call(f"{'udiv' if op == 'floordiv' else 'umod'}{'' if ctype == 'int' else '64'}", operands)
    else:
        text = _call(f"{_HELPERS[op]}<{ctype}>", operands)
    return _as_own_type(expr, text, expr.args)


def _needs_33_bit_multiplier(divisor: int) -> bool:
    """To divide any u32 by it, as for 7. An even divisor is halved first, which spares the extra bit."""
    scale = 2 ** divisor.bit_length() // 2
    return divisor % 2 == 1 and -(scale << 32) % divisor > scale


def _integer_operation(expr: Expr, operands: Sequence[Text]) -> Text:
    op, ctype, bits = expr.op, value_type(expr), 8 * dtypes.size_of(expr.dtype)
    if op in _INFIX and (expr.dtype in ("uint32", "uint64") or not may_wrap(expr)):
        text = _infix(op, operands)
    elif op in ("add", "sub", "mul", "neg", "abs"):
        return _call(f"wrap_{op}<{ctype}>", operands)
    elif op == "not":
        text = Text(f"~{operands[0].within(ATOM)}", PREFIX)
    elif op in ("and", "or", "xor") or (op == "shr" and 0 <= bounds(expr.args[1])[0] <= bounds(expr.args[1])[1] < bits):
        text = _bitwise(op, operands)
    else:
        return _call(f"{_HELPERS[op]}<{ctype}>", operands)
    return text if bits >= 32 else _call(ctype, [text])


def _cast(expr: Expr, operand: Text) -> Text:
    source, ctype = expr.args[0], value_type(expr)
    if expr.dtype == BOOL:
        return Text(f"{operand.within(SUM)} != 0", COMPARISON)
    if expr.dtype in FLOATS:
        value = to_floating(source, operand, expr.dtype)
        exact = source.dtype not in FLOATS and max(map(abs, bounds(source))) <= dtypes.EXACT_INTEGERS.get(expr.dtype, 0)
        exact |= source.dtype in dtypes.FP8 and expr.dtype in HALVES and is_rounded(source)
        rounds = expr.dtype in NARROW_FLOATS and not exact
        return _call(f"round_to<{STORED_TYPES[expr.dtype]}>", [value]) if rounds else value
    if source.dtype in FLOATS:
        wide = ctype if ctype in ("u32", "i64", "u64") else "int"
        converted = _call(f"to_{wide}", [operand])
        return converted if wide == ctype else _call(ctype, [converted])
    return operand if value_type(source) == ctype else _call(ctype, [operand])


def to_floating(source: Expr, operand: Text, dtype: str) -> Text:
    """The operand in the type that `dtype` computes in, not yet rounded to `dtype`."""
    ctype = STORED_TYPES[dtypes.compute_type(dtype)]
    if value_type(source) == ctype:
        return operand
    if dtype in HALVES and source.dtype == "float64":
        return _call("narrow_to_odd", [operand])
    if ctype == "float" and source.dtype in dtypes.INTEGERS and 0 <= bounds(source)[0] <= bounds(source)[1] < 2**23:
        return _call("small_to_float", [operand])
    return _call(ctype, [operand])
