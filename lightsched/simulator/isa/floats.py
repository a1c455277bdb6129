"""Floating-point arithmetic. Approximate instructions return the nearest float, which is within their bounds."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from lightsched.simulator.isa import rounding
from lightsched.simulator.isa.decode import Op, Step, decodes
from lightsched.simulator.isa.rounding import MODES, flush, narrow, widen
from lightsched.simulator.threads import ThreadGroup
from lightsched.simulator.values import DTYPES, F32, F64, UNSIGNED, Value

Function = Callable[..., Value]

_WIDENED_FACTORS = 20


def _lift(op: Op, function: Function, arity: int, mode: str = "rn") -> Step:
    """Applies `function` of numbers to registers: handles .ftz, .sat, .relu, 16-bit, mixed and packed types.

    `function` may return a wider type, exact or rounded to odd.
    """
    kind = op.types[0].removesuffix("x2")
    # In `fma.f32.f16` and its like, all sources but the last have the second type.
    types = [*[op.type] * (arity - 1), op.types[0]]
    kinds = [name.removesuffix("x2") for name in types]
    flushes, saturates, rectifies = op.take("ftz"), op.take("sat"), op.take("relu")
    if flushes and kind == "f16":
        op.refuse()
    flushes = flushes if kind != "f64" else None

    def scalar(*sources: Value) -> Value:
        numbers = list(map(widen, sources, kinds))
        result = function(*(map(flush, numbers) if flushes else numbers))
        if saturates:
            result = rounding.saturate(result)
        if rectifies:
            result = np.where(result < 0, result.dtype.type(0), result)
        result = narrow(result, kind, mode)
        return flush(result) if flushes and kind == "f32" else result

    return op.compute(_on_pairs(scalar, op.type) if op.type.endswith("x2") else scalar, *map(DTYPES.__getitem__, types))


def _on_pairs(function: Function, kind: str) -> Function:
    split, pack = rounding.split_halves, rounding.pack_halves
    if kind == "f32x2":
        split, pack = rounding.split_floats, rounding.pack_floats
    return lambda *sources: pack(*map(function, *map(split, sources)))


def _is_plain(op: Op, mode: str) -> bool:
    """Whether NumPy's own arithmetic on the registers is the whole answer."""
    return mode == "rn" and not op.modifiers and op.type in ("f32", "f64")


def _exact_sum(a: Value, b: Value, mode: str) -> Value:
    total = rounding.sum_to_odd(a.astype(F64), b.astype(F64))
    # Rounding down, x + -x is -0.
    return np.where(total == 0, -(-a - b), total) if mode == "rm" else total


@decodes("add", "sub", "mul", floats=True)
def _arithmetic(op: Op) -> Step:
    mode = op.take(*MODES) or "rn"
    name, plain = op.name, getattr(operator, op.name)
    if _is_plain(op, mode):
        return op.compute(plain, op.dtype, op.dtype)

    def directed_f64(a: Value, b: Value) -> Value:
        pair = rounding.two_product(a, b) if name == "mul" else rounding.two_sum(a, b if name == "add" else -b)
        return rounding.redirect(*pair, mode)

    def exact(a: Value, b: Value) -> Value:
        return a.astype(F64) * b if name == "mul" else _exact_sum(a, b if name == "add" else -b, mode)

    if op.type == "f64":
        return op.compute(directed_f64, F64, F64)
    # float32 has over twice the bits of a 16-bit float, so rounding through it is harmless.
    return _lift(op, plain if mode == "rn" else exact, 2, mode)


@decodes("fma", "mad", floats=True)
def _fma(op: Op) -> Step:
    mode = op.require(*MODES)
    if _is_plain(op, mode):
        return _fma_f32(op) if op.type == "f32" else op.compute(rounding.fma_f64, F64, F64, F64)
    if op.type == "f64":
        op.refuse()
    if op.type == "f32x2" and mode == "rn" and not op.modifiers:
        return _lift(op, lambda a, b, c: rounding.fma_f32(a.astype(F64), b.astype(F64), c), 3)
    return _lift(op, lambda a, b, c: _exact_sum(a.astype(F64) * b, c, mode), 3, mode)


def _fma_f32(op: Op) -> Step:
    result, read_c = op.slot(op.operands[0]), op.reader(op.operands[3], F32)
    read_a, read_b = (op.reader(operand, F32) for operand in op.operands[1:3])

    def step(group: ThreadGroup) -> None:
        recent = group.team.widened
        a, b = _as_f64(read_a(group), recent), _as_f64(read_b(group), recent)
        group.registers[result] = rounding.fma_f32(a, b, read_c(group))

    return step


def _as_f64(value: Value, recent: dict[int, tuple[Value, Value]]) -> Value:
    """A register tile uses each factor many times, so the latest conversions are kept."""
    known = recent.get(id(value))
    if known is None:
        if len(recent) == _WIDENED_FACTORS:
            del recent[next(iter(recent))]
        known = recent[id(value)] = value, value.astype(F64)  # holding the value keeps its id unique
    return known[1]


@decodes("div", floats=True)
def _divide(op: Op) -> Step:
    mode = op.require(*MODES, "approx", "full")
    if mode == "approx":
        # It multiplies by a reciprocal, which is flushed to zero for huge divisors.
        return _lift(op, lambda a, b: np.where(np.abs(b) > 2.0**126, a * np.copysign(F32.type(0), b), a / b), 2)
    if mode in ("rn", "full"):
        return op.compute(operator.truediv, op.dtype, op.dtype) if _is_plain(op, "rn") else _lift(op, np.divide, 2)
    if op.type != "f32":
        op.refuse()
    return _lift(op, lambda a, b: a.astype(F64) / b, 2, mode)


_UNARY: dict[str, Function] = {
    "rcp": lambda x: 1 / x,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


@decodes(*_UNARY, floats=True)
def _unary(op: Op) -> Step:
    function = _UNARY[op.name]
    mode = op.require("approx", *MODES)
    mode = "rn" if mode == "approx" else mode
    if op.type == "f64":
        if mode != "rn":
            op.refuse()
        if op.take("ftz"):  # these forms read and write the high word only
            return op.compute(lambda x: rounding.high_word(function(rounding.high_word(x))), F64)
    return _lift(op, lambda x: function(x.astype(F64)), 1, mode)


@decodes("neg", "abs", floats=True)
def _sign(op: Op) -> Step:
    function: Function = operator.neg if op.name == "neg" else np.abs
    return op.compute(function, op.dtype) if _is_plain(op, "rn") else _lift(op, function, 1)


@decodes("copysign", floats=True)
def _copysign(op: Op) -> Step:
    return op.compute(lambda sign, magnitude: np.copysign(magnitude, sign), op.dtype, op.dtype)


@decodes("min", "max", floats=True)
def _extremum(op: Op) -> Step:
    keeps_nan, is_max = op.take("NaN"), op.name == "max"
    choose = np.maximum if is_max else np.minimum
    on_tie = operator.and_ if is_max else operator.or_  # -0 is less than +0

    def pair(a: Value, b: Value) -> Value:
        result = choose(a, b)
        if not keeps_nan and np.isnan(result).any():
            result = np.where(a != a, b, np.where(b != b, a, result))
        tie = a == b
        if tie.any():
            bits = UNSIGNED[a.dtype.itemsize]
            result = np.where(tie, on_tie(a.view(bits), b.view(bits)).view(a.dtype), result)
        return result

    if len(op.operands) == 4:
        if op.take("abs"):
            return _lift(op, lambda a, b, c: pair(pair(abs(a), abs(b)), abs(c)), 3)
        return _lift(op, lambda a, b, c: pair(pair(a, b), c), 3)
    return op.compute(pair, op.dtype, op.dtype) if _is_plain(op, "rn") else _lift(op, pair, 2)


_TESTS: dict[str, Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda x: x == x,
    "notanumber": np.isnan,
    "normal": lambda x: np.isfinite(x) & ((np.abs(x) >= np.finfo(x.dtype).tiny) | (x == 0)),
    "subnormal": lambda x: (np.abs(x) < np.finfo(x.dtype).tiny) & (x != 0),
}


@decodes("testp", floats=True)
def _testp(op: Op) -> Step:
    return op.compute(_TESTS[op.require(*_TESTS)], op.dtype)
