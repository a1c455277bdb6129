"""Moves, comparisons, selections and conversions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np

from lightsched.simulator.isa import rounding
from lightsched.simulator.isa.decode import Op, Step, decodes
from lightsched.simulator.isa.rounding import MODES, flush, narrow, widen
from lightsched.simulator.ptx.syntax import Register
from lightsched.simulator.threads import ThreadGroup
from lightsched.simulator.values import BOOL, DTYPES, F32, F64, S32, U32, UNSIGNED, Value, select

Function = Callable[..., Value]


@decodes("mov")
def _move(op: Op) -> Step:
    target, source = op.operands
    if type(target) is tuple:
        return _unpack(op)
    result = op.slot(target)
    if type(source) is tuple:
        return _pack(op)
    if type(source) is not Register:
        return op.compute(lambda value: value, op.bits_dtype)
    origin = op.slot(source)

    # The contents move unread: ptxas removes copies of a wgmma's accumulators, so they are no early use.
    def step(group: ThreadGroup) -> None:
        group.registers[result] = group.registers[origin]

    return step


def _pack(op: Op) -> Step:
    whole, result = UNSIGNED[op.dtype.itemsize], op.slot(op.operands[0])
    size = whole.itemsize // len(op.operands[1])
    first, *rest = (op.reader(part, UNSIGNED[size]) for part in op.operands[1])

    def step(group: ThreadGroup) -> None:
        value = first(group).astype(whole)
        for position, read in enumerate(rest, 1):
            value = value | read(group).astype(whole) << 8 * size * position
        group.registers[result] = value

    return step


def _unpack(op: Op) -> Step:
    read = op.reader(op.operands[1], UNSIGNED[op.dtype.itemsize])
    size = op.dtype.itemsize // len(op.operands[0])
    parts = [(op.slot(part), 8 * size * position) for position, part in enumerate(op.operands[0]) if part is not None]

    def step(group: ThreadGroup) -> None:
        value = read(group)
        for slot, shift in parts:
            group.registers[slot] = (value >> shift if shift else value).astype(UNSIGNED[size])

    return step


_COMPARISONS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge},
}
_FLOAT_COMPARISONS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_COMBINATIONS = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def _comparison(op: Op) -> tuple[Function, np.dtype]:
    kind = op.type
    if kind in ("f16x2", "bf16x2"):
        op.refuse()
    if "f" not in kind:
        name = op.require(*_COMPARISONS)
        return _COMPARISONS[name], op.bits_dtype if name in ("eq", "ne") else op.dtype
    compare = _FLOAT_COMPARISONS[op.require(*_FLOAT_COMPARISONS)]
    if kind == "f32" and op.take("ftz"):
        return lambda a, b: compare(flush(a), flush(b)), F32
    if kind in ("f16", "bf16"):
        return lambda a, b: compare(widen(a, kind), widen(b, kind)), op.dtype
    return compare, op.dtype


@decodes("setp")
def _set_predicate(op: Op) -> Step:
    compare, dtype = _comparison(op)
    combination = op.take(*_COMBINATIONS)
    if combination is None and type(op.operands[0]) is not tuple:
        return op.compute(compare, dtype, dtype)
    targets = op.operands[0] if type(op.operands[0]) is tuple else (op.operands[0], None)
    direct, opposite = map(op.slot, targets)
    a, b = (op.reader(operand, dtype) for operand in op.operands[1:3])
    combine = _COMBINATIONS[combination or "and"]
    c = op.reader(op.operands[3], BOOL) if combination else lambda group: np.True_

    def step(group: ThreadGroup) -> None:
        outcome, other = compare(a(group), b(group)), c(group)
        group.registers[direct], group.registers[opposite] = combine(outcome, other), combine(~outcome, other)

    return step


@decodes("set")
def _set(op: Op) -> Step:
    compare, dtype = _comparison(op)
    kind = op.types[0]
    true = narrow(np.float32(1), kind) if kind in ("f32", "f16", "bf16") else ~UNSIGNED[DTYPES[kind].itemsize].type(0)
    if combination := op.take(*_COMBINATIONS):
        combine = _COMBINATIONS[combination]
        return op.compute(lambda a, b, c: true * combine(compare(a, b), c), dtype, dtype, BOOL)
    return op.compute(lambda a, b: true * compare(a, b), dtype, dtype)


@decodes("selp")
def _select(op: Op) -> Step:
    return op.compute(lambda a, b, condition: select(condition, a, b), op.bits_dtype, op.bits_dtype, BOOL)


@decodes("slct")
def _select_by_sign(op: Op) -> Step:
    dtype = DTYPES[op.types[0]]
    return op.compute(lambda a, b, c: select(c >= 0, a, b), dtype, dtype, op.dtype)


_TO_INTEGER: dict[str, Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_SMALL_PAIRS = {"e4m3x2": 8, "e5m2x2": 8, "ue8m0x2": 8, "e2m1x2": 4}  # the bits of each; the first is the low one


@decodes("cvt")
def _convert(op: Op) -> Step:
    if len(op.types) != 2:
        op.refuse()
    target, source = op.types
    if source in _SMALL_PAIRS:
        return _from_small_floats(op, target, source)
    if target in _SMALL_PAIRS:
        return _to_small_floats(op, target, source)
    if target == "tf32":
        return op.compute(_to_tf32(op), F32)
    if "f" in target:
        convert = _to_float(op, target.removesuffix("x2"), source)
        if target.endswith("x2"):
            return op.compute(lambda high, low: rounding.pack_halves(convert(low), convert(high)), F32, F32)
        return op.compute(convert, op.dtype)
    dtype, held = DTYPES[target], UNSIGNED[op.operands[0].size]
    if "f" in source:
        to_integer = _float_to_integer(op, dtype, source)
        return op.compute(lambda value: to_integer(value).astype(held), op.dtype)
    if op.take("sat"):
        ours, theirs = np.iinfo(dtype), np.iinfo(op.dtype)
        low, high = max(ours.min, theirs.min), min(ours.max, theirs.max)
        return op.compute(lambda value: np.clip(value, low, high).astype(held), op.dtype)
    if held.itemsize == dtype.itemsize:
        return op.compute(lambda value: value.astype(held), op.dtype)
    # A register wider than the target type gets the result extended.
    return op.compute(lambda value: value.astype(dtype).astype(held), op.dtype)


def _from_small_floats(op: Op, target: str, source: str) -> Step:
    op.require("rn")
    if target not in ("f16x2", "bf16x2"):
        op.refuse()
    bits = _SMALL_PAIRS[source]
    halves = narrow(widen(np.arange(1 << bits), source[:-2]), target[:-2])
    return op.compute(lambda pair: rounding.pack_halves(halves[pair & (1 << bits) - 1], halves[pair >> bits]), op.dtype)


def _to_small_floats(op: Op, target: str, source: str) -> Step:
    if source not in ("f32", "f16x2", "bf16x2"):
        op.refuse()
    if target == "ue8m0x2":
        rounds_up, saturates = op.require("rz", "rp") == "rp", bool(op.take("satfinite"))
        convert: Function = functools.partial(rounding.to_ue8m0, rounds_up=rounds_up, saturates=saturates)
    else:
        op.require("rn")
        op.require("satfinite")
        convert = functools.partial(rounding.to_small_float, kind=target[:-2])

    def narrowed(high: Value, low: Value) -> Value:
        return convert(high).astype(DTYPES[target]) << _SMALL_PAIRS[target] | convert(low)

    if source == "f32":
        return op.compute(narrowed, F32, F32)
    kind = source[:-2]
    return op.compute(lambda pair: narrowed(*(widen(half, kind) for half in rounding.split_halves(pair)[::-1])), U32)


def _to_float(op: Op, target: str, source: str) -> Function:
    if source.endswith("x2"):
        op.refuse()
    whole, mode = op.take(*_TO_INTEGER), op.take(*MODES) or "rn"
    flushes, saturates, rectifies, finite = op.take("ftz"), op.take("sat"), op.take("relu"), op.take("satfinite")
    largest = {"f16": 65504.0, "bf16": float.fromhex("0x1.fep127")}.get(target) if finite else None
    if finite and largest is None:
        op.refuse()
    if "f" not in source and mode == "rn" and target in ("f32", "f64") and not saturates:
        dtype = DTYPES[target]
        return lambda value: value.astype(dtype)
    if target == "f32" and source in ("f16", "bf16") and not (flushes or saturates):
        return lambda value: widen(value, source)
    exact = np.longdouble if source in ("s64", "u64") else F64

    def convert(value: Value) -> Value:
        value = widen(value, source) if "f" in source else value.astype(exact)
        if flushes and source == "f32":
            value = flush(value)
        if whole:
            value = _TO_INTEGER[whole](value)
        if saturates:
            value = rounding.saturate(value)
        if rectifies:
            value = np.where(value < 0, value.dtype.type(0), value)
        if largest is not None:
            value = np.clip(value, -largest, largest)
        value = narrow(value, target, mode)
        return flush(value) if flushes and target == "f32" else value

    return convert


def _float_to_integer(op: Op, dtype: np.dtype, source: str) -> Function:
    to_whole, flushes = _TO_INTEGER[op.require(*_TO_INTEGER)], op.take("ftz") and source == "f32"
    op.ignore("sat")  # these conversions always saturate
    limits = np.iinfo(dtype)
    # NaN becomes 0, except from float64 or to 64 bits, where it sets the top bit.
    for_nan = UNSIGNED[dtype.itemsize].type((source == "f64" or dtype.itemsize == 8) << (limits.bits - 1)).view(dtype)

    def convert(value: Value) -> Value:
        value = to_whole(flush(value) if flushes else widen(value, source)).astype(F64)
        if limits.min <= value.min() and value.max() < float(limits.max + 1):
            return value.astype(dtype)
        result = np.where(value >= float(limits.max + 1), dtype.type(limits.max), value.astype(dtype))
        return np.where(value != value, for_nan, np.where(value <= limits.min, dtype.type(limits.min), result))

    return convert


def _to_tf32(op: Op) -> Function:
    mode = op.require("rna", "rn", "rz")

    def convert(value: Value) -> Value:
        bits = value.view(U32)
        bias = {"rna": 0x1000, "rz": 0}[mode] if mode != "rn" else 0xFFF + (bits >> 13 & 1)
        return np.where(value != value, np.uint32(0x7FFFE000), (bits + bias) & 0xFFFFE000)

    return convert


@decodes("cvt.pack")
def _convert_and_pack(op: Op) -> Step:
    op.require("sat")
    limits = np.iinfo(DTYPES[op.types[0]])

    def function(a: Value, b: Value, rest: Value = None) -> Value:
        high, low = (np.clip(x, limits.min, limits.max).astype(U32) & (1 << limits.bits) - 1 for x in (a, b))
        return high << limits.bits | low | (0 if rest is None else rest << 16)

    return op.compute(function, S32, S32, *([U32] if limits.bits == 8 else []))
