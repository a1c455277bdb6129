"""The mask analysis against enumeration: each row must give each key the weight that its scores as written do.

LIGHTSCHED_SEEDS=20000 makes a long campaign of this.
"""

import math
import operator
import os
import random

import numpy as np
import pytest

from lightsched.analysis.index.addresses import lower
from lightsched.analysis.match.masks import LARGEST_DOT, find_mask
from lightsched.ir.dtypes import FLOATS, INDEX
from lightsched.ir.expr import TRUE, Buffer, axis, binary, call, cast, const, load, node, scalar, select, unary
from lightsched.ir.traverse import postorder

SEEDS = range(int(os.environ.get("LIGHTSCHED_SEEDS", "400")))
ROWS, KEYS = 6, 10
ROW, KEY = axis("row", ROWS), axis("key", KEYS)
DOT = node("slot", "float32", (KEY,), "dot")
LOWEST = float(np.finfo("float32").min)
OPERATORS = {name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "lt", "le", "eq", "ne", "neg")}
OPERATORS |= {"abs": abs, "floormod": operator.mod, "div": operator.truediv, "min": np.minimum, "max": np.maximum}
OPERATORS |= {"and": np.logical_and, "or": np.logical_or, "not": np.logical_not, "select": np.where, "tanh": np.tanh}


def evaluate(root, given):
    """For each row and key. Integers wrap, but no index may overflow and no load may leave its buffer."""
    values = {ROW: np.arange(ROWS)[:, None].astype(object), KEY: np.arange(KEYS).astype(object)}
    for expr in postorder([root], lambda part: part is not DOT):
        if expr in values:
            continue
        args = [values.get(arg) for arg in expr.args]
        if expr.op == "fetch":
            offsets, data = np.where(args[1], args[0], 0).astype(int), given[expr.value.name]
            assert 0 <= offsets.min() <= offsets.max() < len(data), "a load lost its guard"
            value = np.where(args[1], data[offsets], 0)
        elif expr.op in ("const", "scalar", "slot", "cast"):
            value = expr.value if expr.op == "const" else args[0] if expr.op == "cast" else given[expr.value]
        else:
            value = OPERATORS[expr.op](*args)
        if expr.dtype in (*FLOATS, "bool"):
            value = np.array(value, ndmin=2).astype(expr.dtype)
        else:
            value, limits = np.array(value, object, ndmin=2), np.iinfo("int64" if expr.dtype == INDEX else expr.dtype)
            wrapped = (value - limits.min) % 2**limits.bits + limits.min
            assert expr.dtype != INDEX or (wrapped == value).all(), "an index overflows"
            value = wrapped
        values[expr] = value
    return np.broadcast_to(values[root], (ROWS, KEYS))


def real(number):
    return const(number, "float32")


class Case:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.pick = lambda *options: self.rng.choice(options)
        size = self.pick(1, 1, 1, LARGEST_DOT)
        self.given = {"dot": np.random.default_rng(seed).uniform(-size, size, (ROWS, KEYS))}

    def data(self, dtype, draw, index):
        """A scalar, or an element of a new buffer."""
        name = f"data{len(self.given)}"
        self.given[name] = draw() if index is None else np.array([draw() for _ in range(KEYS)], object)
        return scalar(name, dtype) if index is None else load(Buffer(name, (const(KEYS),), dtype), [index])

    def comparison(self):
        pick, dtype = self.pick, self.pick(INDEX, INDEX, "int64", "int64", "int64", "int32", "int8", "uint8", "uint64")
        limits = np.iinfo("int32" if dtype == INDEX else dtype)
        epoch = pick(0, 0, limits.max - 5, limits.min, limits.max // 5, limits.max >> 22, limits.max >> 11)

        def moment():
            def draw():
                return min(max(pick(epoch, epoch, epoch, 0) + self.rng.randint(-2, 12), limits.min), limits.max)

            return cast(self.data(limits.dtype.name, draw, pick(None, ROW)), dtype)

        key, row = cast(KEY, dtype), cast(ROW, dtype)
        step, shift = pick(1, 1, 2, 3, 40), pick(0, 0, 1, 3, -2, -ROWS, KEYS)
        sides = pick(
            lambda: (key, row + shift),
            lambda: (key + ROWS, row),
            lambda: (key * step + shift, moment()),
            lambda: (moment() + key * step, moment()),
            lambda: (moment() - key, const(shift, dtype)),
            lambda: (key + epoch, moment() + row),
            lambda: (unary("abs", pick(row, moment()) - key), const(shift, dtype)),
            lambda: ((key + pick(shift, moment())) // step, pick(row, moment()) // 2),
            lambda: (binary(pick("min", "max"), key, moment()), row + shift),
            lambda: ((key + row) % 3, const(1, dtype)),
            lambda: (row, moment()),
        )()
        return binary(pick("lt", "le", "le", "lt", "eq", "ne"), *sides[:: pick(1, -1)])

    def timestamps(self):
        """Two large numbers, of which only the difference is small."""
        epoch = self.pick(-1, 1, 1) * 2 ** self.rng.randint(30, 62)
        start, now = (self.data("int64", lambda: epoch + self.rng.randint(0, 9), at) for at in (None, ROW))
        return binary(self.pick("lt", "le"), *(start + cast(KEY, "int64"), now)[:: self.pick(1, -1)])

    def condition(self):
        pick = self.pick
        return pick(
            *[self.comparison] * 8,
            self.timestamps,
            lambda: unary("not", self.condition()),
            lambda: binary(pick("and", "and", "or"), self.condition(), self.condition()),
            lambda: binary(pick("eq", "ne"), cast(self.condition(), "int32"), pick(0, 1, 2)),
            lambda: self.data("bool", lambda: pick(True, True, False), pick(None, ROW, KEY)),
            lambda: pick(binary("le", KEY, ROW), binary("lt", DOT, real(0.5))),
        )()

    def changed(self, score):
        pick, low = self.pick, real(self.pick(-math.inf, -math.inf, LOWEST, -1e9, -1e9, -65504, -1e4))

        def bias():
            number = pick(0.5, -1e5, -1e12, -math.inf)
            return self.data("float32", lambda: pick(0, number), pick(None, ROW, ROW, KEY, ROW - KEY))

        return pick(
            lambda: select(self.condition(), score, low),
            lambda: select(self.condition(), low, score),
            lambda: select(binary("le", KEY, ROW), pick(score, score + bias()), low),
            lambda: score + select(self.condition(), real(0), low),
            lambda: score + (real(1) - cast(self.condition(), "float32")) * real(max(low.value, -1e30)),
            lambda: score + bias(),
            lambda: score + pick(real(-1e12), real(1e30), cast(KEY - ROW, "float32") * real(pick(0.5, 3e4))),
            lambda: score * pick(real(0.125), real(1e-6), real(64), select(self.condition(), real(1), real(0.5))),
            lambda: pick(cast(cast(score, "float16"), "float32"), call("tanh", score) * real(30)),
        )()


def weights(scores):
    powers = np.exp(scores.astype(float) - scores.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


@np.errstate(all="ignore")
def check(seed):
    """Returns whether some key is skipped."""
    case, score = Case(seed), DOT
    for _ in range(case.pick(1, 2, 2, 3, 4)):
        score = case.changed(score)
    score, summed = lower(score), lower(case.pick(*[TRUE] * 7, case.condition()))
    mask, story = find_mask(score, summed, KEY), f"seed {seed}: {score} where {summed}"
    written = np.where(evaluate(summed, case.given), evaluate(score, case.given), -np.inf)
    parts = mask.visible.first, mask.visible.end, mask.is_open, mask.score, mask.edge_score
    first, end, is_open, plain, edge = (evaluate(part, case.given) for part in parts)
    assert min(first.min(), end.min()) >= 0 and max(first.max(), end.max()) <= KEYS, story
    is_visible = (first <= np.arange(KEYS)) & (np.arange(KEYS) < end)
    rows = ~(np.isnan(written) | np.isposinf(written)).any(1)  # a hidden key need not spread its NaN
    for scores in (edge, np.where(is_open, edge, plain)) if mask.is_bounded(KEY) else (plain,):
        got = weights(np.where(is_visible, scores, -np.inf))
        np.testing.assert_array_equal(got[rows].round(12), weights(written)[rows].round(12), story)
    return not is_visible.all()


def test_each_key_keeps_its_weight():
    assert sum(map(check, SEEDS)) > len(SEEDS) // 6


def keys_seen(score, **given):
    visible = find_mask(lower(score), TRUE, KEY).visible
    return [int(count) for count in (evaluate(visible.end, given) - evaluate(visible.first, given))[:, 0]]


@pytest.mark.parametrize("low", [-math.inf, LOWEST, -1e9, -65504])
def test_ordinary_masks_skip_keys(low):
    score, is_past = cast(cast(DOT * real(0.125), "float16"), "float32"), binary("le", KEY, ROW)
    assert keys_seen(select(is_past, score, real(low))) == [1, 2, 3, 4, 5, 6]
    window = binary("and", is_past, binary("lt", ROW - KEY, 3))
    assert keys_seen(call("tanh", score) * real(50) + select(window, real(0), real(low))) == [1, 2, 3, 3, 3, 3]


@pytest.mark.parametrize(("now", "counts"), [(17 * 10**14, [1, 2, 3, 4, 5, 6]), (2**63 - 9000, [KEYS] * ROWS)])
def test_timestamps_skip_keys_unless_they_may_wrap(now, counts):
    asked = load(Buffer("asked", (const(ROWS),), "int64"), [ROW])
    is_past = binary("le", scalar("start", "int64") + cast(KEY, "int64") * 1000, asked)
    assert keys_seen(select(is_past, DOT, real(-math.inf)), start=now, asked=now + np.arange(ROWS) * 1000) == counts
