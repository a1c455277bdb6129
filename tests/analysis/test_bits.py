"""The sum of bits that is found for an integer expression has the value that NumPy computes for it."""

import operator
import random

import numpy as np

from lightsched.analysis.index.addresses import fetch
from lightsched.analysis.quant.bits import follow_bits
from lightsched.ir.expr import Buffer, binary, cast, const, reinterpret, select, unary

TYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]
BINARY = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "floordiv": operator.floordiv,
    "floormod": operator.mod,
    "truncmod": np.fmod,
}


def grow(draw, values):
    """Add one operation on the latest expression to `values`, which holds what each one evaluates to."""
    a = list(values)[-1]
    x, kind = values[a], draw.choice([*BINARY, "and", "and", "shr", "cast", "cast", "reinterpret", "unary", "select"])
    b = draw.choice([each for each in values if each.dtype == a.dtype])
    if draw.random() < 0.7 or kind in ("shl", "shr", "floordiv", "floormod", "truncmod"):
        b = const(draw.choice([1, 2, 3, 4, 7] if kind in ("shl", "shr") else [1, 2, 7, 8, 15, 16, 112]), a.dtype)
    y = values[b] if b in values else np.full_like(x, b.value)
    if kind == "cast":
        dtype = draw.choice(TYPES)
        values[cast(a, dtype)] = x.astype(dtype)
    elif kind == "reinterpret":
        dtype = a.dtype[1:] if a.dtype[0] == "u" else f"u{a.dtype}"
        values[reinterpret(a, dtype)] = x.view(dtype)
    elif kind == "unary":
        op, result = draw.choice([("neg", -x), ("not", ~x)])
        values[unary(op, a)] = result
    elif kind == "select":
        op, step = draw.choice(["lt", "le", "ne"]), const(16, a.dtype)
        condition = binary(op, a, b)
        values[select(condition, a, a - step)] = np.where(chosen := getattr(operator, op)(x, y), x, x - 16)
        return {condition: chosen}
    else:
        values[binary(kind, a, b)] = BINARY[kind](x, y)
    return {}


def test_a_sum_of_bits_has_the_value_of_its_expression():
    followed = 0
    for seed in range(1500):
        draw, dtype = random.Random(seed), TYPES[seed % len(TYPES)]
        word = fetch(Buffer("words", (const(1),), dtype), const(0))
        values, conditions = {word: np.frombuffer(draw.randbytes(24 * np.dtype(dtype).itemsize), dtype)}, {}
        for _ in range(6):
            conditions |= grow(draw, values)
        known = {expr: array.astype(object) for expr, array in (values | conditions).items()}
        expr = list(values)[-1]
        form = follow_bits(expr)
        if all(bit.args[0] in known for bit in form.terms):
            total = sum(weight * (known[bit.args[0]] >> bit.value & 1) for bit, weight in form.terms.items())
            np.testing.assert_array_equal(known[expr], total + form.constant, f"seed {seed}")
            followed += bool(form.terms) and all(bit.args[0] is word for bit in form.terms)
    assert followed > 150  # so many are followed all the way to the word
