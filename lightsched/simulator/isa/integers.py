"""Integer arithmetic, logic and bit manipulation."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np

from lightsched.simulator.isa.decode import Op, Step, decodes
from lightsched.simulator.ptx.kernel import CARRY_SLOT
from lightsched.simulator.ptx.syntax import Immediate
from lightsched.simulator.threads import ThreadGroup
from lightsched.simulator.values import S8, S16, S32, S64, SIGNED, U8, U16, U32, U64, UNSIGNED, Value, reinterpret

Function = Callable[..., Value]


def _doubled(dtype: np.dtype) -> np.dtype:
    return (SIGNED if dtype.kind == "i" else UNSIGNED)[2 * dtype.itemsize]


def _saturate_s32(value: Value) -> Value:
    return np.clip(value, -(2**31), 2**31 - 1).astype(S32)


@decodes("add", "sub", "addc", "subc")
def _add(op: Op) -> Step:
    function = operator.add if op.name.startswith("add") else operator.sub
    if op.take("sat"):
        return op.compute(lambda a, b: _saturate_s32(function(a.astype(S64), b)), S32, S32)
    if op.name.endswith("c") or "cc" in op.modifiers:
        a, b = (op.reader(operand, op.bits_dtype) for operand in op.operands[1:])
        return _with_carry(op, a, b, subtracts=function is operator.sub)
    return op.compute(function, op.bits_dtype, op.bits_dtype)


def _with_carry(op: Op, read_a: Function, read_b: Function, subtracts: bool = False) -> Step:
    result, dtype = op.slot(op.operands[0]), op.bits_dtype
    carries_in, carries_out = op.name.endswith("c"), op.take("cc")

    def step(group: ThreadGroup) -> None:
        a, b = read_a(group), read_b(group)
        carry = reinterpret(group.registers[CARRY_SLOT], dtype) if carries_in else dtype.type(0)
        partial = a - b if subtracts else a + b
        total = partial - carry if subtracts else partial + carry
        if carries_out:
            overflow = (a < b) | (partial < carry) if subtracts else (partial < a) | (total < partial)
            group.registers[CARRY_SLOT] = overflow.astype(dtype)
        group.registers[result] = total

    return step


def _high_product(a: Value, b: Value) -> Value:
    dtype = a.dtype
    if dtype.itemsize < 8:
        wide = _doubled(dtype)
        return ((a.astype(wide) * b.astype(wide)) >> 8 * dtype.itemsize).astype(UNSIGNED[dtype.itemsize])
    x, y = a.view(U64), b.view(U64)
    x_low, x_high, y_low, y_high = x & 0xFFFFFFFF, x >> 32, y & 0xFFFFFFFF, y >> 32
    middle = x_high * y_low + (x_low * y_low >> 32)
    high = x_high * y_high + (middle >> 32) + ((x_low * y_high + (middle & 0xFFFFFFFF)) >> 32)
    return high - y * (a < 0) - x * (b < 0) if dtype.kind == "i" else high


def _product(op: Op) -> tuple[Function, np.dtype, np.dtype]:
    """The multiplication that `op` asks for, the dtype of its sources, and the (unsigned) dtype of its result."""
    part = op.require("lo", "hi", "wide")
    if part == "lo":
        return operator.mul, op.bits_dtype, op.bits_dtype
    if part == "hi":
        return _high_product, op.dtype, op.bits_dtype
    wide = UNSIGNED[2 * op.dtype.itemsize]
    return lambda a, b: a.astype(wide) * b.astype(wide), op.dtype, wide


@decodes("mul")
def _multiply(op: Op) -> Step:
    product, source, _ = _product(op)
    return op.compute(product, source, source)


@decodes("mad", "madc")
def _multiply_add(op: Op) -> Step:
    product, source, result = _product(op)
    if op.name == "madc" or "cc" in op.modifiers:
        a, b = (op.reader(operand, source) for operand in op.operands[1:3])
        return _with_carry(op, lambda group: product(a(group), b(group)), op.reader(op.operands[3], result))
    return op.compute(lambda a, b, c: product(a, b) + c, source, source, result)


@decodes("mul24", "mad24")
def _multiply_24(op: Op) -> Step:
    shift = 16 if op.require("lo", "hi") == "hi" else 0

    def function(a: Value, b: Value, c: Value = 0) -> Value:
        return ((a << 8 >> 8).astype(S64) * (b << 8 >> 8).astype(S64) >> shift).astype(U32) + c

    return op.compute(function, op.dtype, op.dtype, *([U32] if op.name == "mad24" else []))


def _quotient(a: Value, b: Value) -> Value:
    """Rounds towards zero. Division by zero is unspecified, and no fault, on a GPU too."""
    if a.dtype.kind == "u" or (a.min() >= 0 and b.min() >= 0):
        return a // b
    return (a - np.fmod(a, b)) // b


_BY_TYPE: dict[str, Function] = {
    "div": _quotient,
    "rem": lambda a, b: a - _quotient(a, b) * b,  # NumPy's division by a scalar is far faster than its remainder
    "min": np.minimum,
    "max": np.maximum,
}


@decodes(*_BY_TYPE)
def _signed_binary(op: Op) -> Step:
    function = _BY_TYPE[op.name]
    if op.name in ("min", "max") and op.take("relu"):
        return op.compute(lambda a, b: np.maximum(function(a, b), 0), S32, S32)
    return op.compute(function, op.dtype, op.dtype)


@decodes("and", "or", "xor")
def _logic(op: Op) -> Step:
    function = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}[op.name]
    return op.compute(function, op.bits_dtype, op.bits_dtype)


def _bit_length(value: Value) -> Value:
    for shift in (1, 2, 4, 8, 16, 32)[: 3 + value.dtype.itemsize.bit_length() - 1]:
        value = value | value >> shift
    return np.bitwise_count(value).astype(U32)


def _reverse_bits(value: Value) -> Value:
    width = 8 * value.dtype.itemsize
    return functools.reduce(operator.or_, [(value >> bit & 1) << (width - 1 - bit) for bit in range(width)])


_UNARY: dict[str, Function] = {
    "not": np.invert,
    "neg": lambda a: ~a + 1,
    "cnot": lambda a: (a == 0).astype(a.dtype),
    "popc": lambda a: np.bitwise_count(a).astype(U32),
    "clz": lambda a: 8 * a.dtype.itemsize - _bit_length(a),
    "brev": _reverse_bits,
}


@decodes(*_UNARY)
def _unary(op: Op) -> Step:
    return op.compute(_UNARY[op.name], op.bits_dtype)


@decodes("abs")
def _absolute(op: Op) -> Step:
    return op.compute(np.abs, op.dtype)


@decodes("sad")
def _sum_of_differences(op: Op) -> Step:
    return op.compute(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, *[op.dtype] * 3)


@decodes("bfind")
def _find_bit(op: Op) -> Step:
    as_shift, bits, top = op.take("shiftamt"), op.bits_dtype, 8 * op.dtype.itemsize - 1

    def function(a: Value) -> Value:
        length = _bit_length(np.where(a < 0, ~a, a).view(bits))
        return np.where(length == 0, np.uint32(0xFFFFFFFF), top + 1 - length if as_shift else length - 1)

    return op.compute(function, op.dtype)


@decodes("shl", "shr")
def _shift(op: Op) -> Step:
    # NumPy, like PTX, shifts everything out when the amount is the width or more.
    function = operator.lshift if op.name == "shl" else operator.rshift
    dtype = op.dtype
    width = 8 * dtype.itemsize
    if dtype is U32 or (isinstance(op.operands[2], Immediate) and 0 <= op.constant(op.operands[2]) < width):
        return op.compute(function, dtype, dtype)
    return op.compute(lambda a, amount: function(a, np.minimum(amount, width).astype(dtype)), dtype, U32)


def _concatenate(low: Value, high: Value) -> Value:
    return low.astype(U64) | high.astype(U64) << 32


@decodes("shf")
def _funnel_shift(op: Op) -> Step:
    left, clamps = op.require("l", "r") == "l", op.require("clamp", "wrap") == "clamp"

    def function(low: Value, high: Value, amount: Value) -> Value:
        amount = np.minimum(amount, 32) if clamps else amount & 31
        return (_concatenate(low, high) >> (32 - amount if left else amount)).astype(U32)

    return op.compute(function, U32, U32, U32)


def _low_bits(count: Value, dtype: np.dtype) -> Value:
    return ~(~dtype.type(0) << count.astype(dtype))


@decodes("bfe")
def _extract(op: Op) -> Step:
    dtype, bits = op.dtype, op.bits_dtype

    def function(a: Value, start: Value, length: Value) -> Value:
        start, length = start & 0xFF, length & 0xFF
        mask = _low_bits(length, bits)
        field = (a >> start.astype(dtype)).view(bits) & mask
        if dtype.kind == "u":
            return field
        negative = (a >> (start + length - 1).astype(dtype) & 1 != 0) & (length != 0)
        return field | ~mask * negative

    return op.compute(function, dtype, U32, U32)


@decodes("bfi")
def _insert(op: Op) -> Step:
    dtype = op.bits_dtype

    def function(field: Value, base: Value, start: Value, length: Value) -> Value:
        start = (start & 0xFF).astype(dtype)
        mask = _low_bits(length & 0xFF, dtype) << start
        return base & ~mask | field << start & mask

    return op.compute(function, dtype, dtype, U32, U32)


@decodes("prmt")
def _permute(op: Op) -> Step:
    def function(a: Value, b: Value, selector: Value) -> Value:
        source = _concatenate(a, b)
        result = np.uint32(0)
        for position in range(4):
            nibble = selector >> 4 * position
            byte = (source >> (nibble & 7) * 8).astype(U32) & 0xFF
            if (nibble & 8).any():
                byte = np.where(nibble & 8, (byte >> 7) * 0xFF, byte)
            result = result | byte << 8 * position
        return result

    return op.compute(function, U32, U32, U32)


@decodes("lop3")
def _truth_table(op: Op) -> Step:
    def function(a: Value, b: Value, c: Value, table: Value) -> Value:
        result = np.uint32(0)
        for row in range(8):
            if table >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return op.compute(function, U32, U32, U32, U32)


@decodes("dp4a", "dp2a")
def _dot_product(op: Op) -> Step:
    a_signed, b_signed = (kind == "s32" for kind in op.types)
    a_dtype = (S8 if a_signed else U8) if op.name == "dp4a" else (S16 if a_signed else U16)
    b_dtype = S8 if b_signed else U8
    first = 2 if op.name == "dp2a" and op.require("lo", "hi") == "hi" else 0

    def function(a: Value, b: Value, total: Value) -> Value:
        for i in range(4 // a_dtype.itemsize):
            x, y = (a >> 8 * a_dtype.itemsize * i).astype(a_dtype), (b >> 8 * (first + i)).astype(b_dtype)
            total = total + x.astype(U32) * y.astype(U32)
        return total

    return op.compute(function, U32, U32, U32)
