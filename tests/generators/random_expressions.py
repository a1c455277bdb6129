"""Deep random expressions of one element, against Python's own arithmetic.

They reach what single operations cannot: brackets, the types of intermediate values, and every shortcut that the
emitter takes from a value's bounds.
Run a campaign with `cd tests && python -m generators.random_expressions FIRST LAST`.
"""

import operator
import random
from collections import namedtuple

import numpy as np
from kernel_cases import campaign

import lightsched as ls
from lightsched import te

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
COUNT, OUTPUTS, DEPTH = 48, 10, 4
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt]
# For each operation: ours, and what it means on unbounded integers.
ARITHMETIC = [
    *((each, each) for each in (operator.add, operator.sub, operator.sub, operator.mul)),
    (operator.floordiv, lambda a, b: a // b if b else 0),
    (operator.mod, lambda a, b: a % b if b else 0),
    (te.maximum, max),
    (te.minimum, min),
]
BITWISE = [(each, each) for each in (operator.and_, operator.or_, operator.xor)]

Term = namedtuple("Term", "at values")  # our expression at an index, and the value that it should have at each


def apply(ours, meaning, *terms):
    values = [meaning(*each) for each in zip(*(term.values for term in terms), strict=True)]
    return Term(lambda i: ours(*(term.at(i) for term in terms)), values)


def wrapped(value, dtype):
    limits = np.iinfo(dtype)
    return (value - limits.min) % 2**limits.bits + limits.min


class Terms:
    """Draws terms of each type."""

    def __init__(self, seed):
        self.random, self.inputs = random.Random(seed), {}

    def given(self, dtype, values):
        tensor = te.placeholder((COUNT,), dtype, f"x{len(self.inputs)}")
        self.inputs[tensor] = np.array(values, dtype)
        return Term(lambda i: tensor[i], values)

    def chosen(self, draw, depth):
        choose = self.random.choice([te.select, te.if_then_else])
        return apply(choose, lambda c, a, b: a if c else b, self.truth(depth - 1), draw(depth - 1), draw(depth - 1))

    def index(self, depth):
        """Arithmetic on the loop variable, which goes below 0 and never wraps."""
        if depth <= 0:
            step, start = self.random.choice([1, 1, 2, 5, -3]), self.random.randint(-40, 9)
            return Term(lambda i: i * step + start, [i * step + start for i in range(COUNT)])
        ours, meaning = self.random.choice(ARITHMETIC)
        if self.random.random() < 0.5 and (ours is not operator.mul or depth == 1):
            return apply(ours, meaning, self.index(depth - 1), self.index(depth - 1))
        number = self.random.choice([2, 3, 4, 7, 12, -5])
        return apply(lambda a: ours(a, number), lambda a: meaning(a, number), self.index(depth - 1))

    def integer(self, dtype, depth):
        def draw(depth):
            return self.integer(dtype, depth)

        kind, limits = self.random.random(), np.iinfo(dtype)
        if depth <= 0:
            low, high = self.random.choice([(limits.min, limits.max), (max(limits.min, -9), 9)])
            return self.given(dtype, [self.random.randint(low, high) for _ in range(COUNT)])
        if kind < 0.2:
            other = self.random.choice([*INTEGERS, None, None, None])
            source = self.integer(other, depth - 1) if other else self.index(depth - 1)
            return apply(lambda a: a.astype(dtype), lambda a: wrapped(a, dtype), source)
        if kind < 0.3:
            return self.chosen(draw, depth)
        if kind < 0.4:
            return apply(operator.invert, lambda a: wrapped(~a, dtype), draw(depth - 1))
        if kind < 0.55:  # these narrow the bounds, from which the emitter drops wrapping and masks
            bits = self.random.randrange(1, limits.bits)
            narrow = self.random.choice([lambda a: a >> bits, lambda a: a & (2**bits - 1), lambda a: a << bits])
            return apply(narrow, lambda a: wrapped(narrow(a), dtype), draw(depth - 1))
        ours, meaning = self.random.choice(ARITHMETIC + BITWISE)
        return apply(ours, lambda a, b: wrapped(meaning(a, b), dtype), draw(depth - 1), draw(depth - 1))

    def real(self, depth):
        """float32. No product feeds a sum unless it is exact, so a fused multiply and add changes nothing."""
        kind = self.random.random()
        if depth <= 0:
            return self.given("float32", [np.float32(self.random.uniform(-50, 50)) for _ in range(COUNT)])
        if kind < 0.15:
            bits = self.random.choice([7, 16, 22, 23, 24, 25, 30])
            whole = apply(*[lambda a: a & (2**bits - 1)] * 2, self.integer("int32", min(depth - 1, 1)))
            return apply(lambda a: a.astype("float32"), np.float32, whole)
        if kind < 0.3:
            rounded = (lambda a: a.astype("float16").astype("float32"), lambda a: np.float32(np.float16(a)))
            return apply(*rounded, self.real(depth - 1))
        if kind < 0.4:
            return self.chosen(self.real, depth)
        if kind < 0.55:
            return apply(
                *[self.random.choice([operator.neg, lambda a: a * 4, lambda a: a * -0.5])] * 2, self.real(depth - 1)
            )
        both = self.random.choice([operator.add, operator.sub, operator.truediv])
        return apply(both, both, self.real(depth - 1), self.real(depth - 1))

    def truth(self, depth):
        if depth > 1 and self.random.random() < 0.6:
            if self.random.random() < 0.2:
                return apply(operator.invert, operator.not_, self.truth(depth - 1))
            return apply(*self.random.choice(BITWISE), self.truth(depth - 1), self.truth(depth - 1))
        dtype = self.random.choice(INTEGERS)
        draw = self.random.choice([self.index, self.real, lambda depth: self.integer(dtype, depth)])
        compare = self.random.choice(COMPARISONS)
        return apply(compare, lambda a, b: bool(compare(a, b)), draw(depth - 1), draw(depth - 1))

    def output(self):
        dtype, depth = self.random.choice([*INTEGERS, *["index", "float32", "bool"] * 3]), self.random.randint(2, DEPTH)
        if dtype == "index":
            return apply(lambda a: a.astype("int64"), int, self.index(depth))
        return {"float32": self.real, "bool": self.truth}.get(dtype, lambda depth: self.integer(dtype, depth))(depth)


def check_expressions(seed, device):
    """Require Python's very values of the kernel and of the reference. Returns the Schedule."""
    draws = Terms(seed)
    with np.errstate(all="ignore"):
        terms = {f"y{number}": draws.output() for number in range(OUTPUTS)}
    outputs = [te.compute((COUNT,), term.at, name) for name, term in terms.items()]
    module, inputs = te.function([*draws.inputs, *outputs]), {x.name: values for x, values in draws.inputs.items()}
    schedule = ls.apply_default_schedule(module, "sm_80")
    for got in (ls.reference(module, inputs), ls.compile_and_run(schedule, inputs, device=device)):
        for name, term in terms.items():
            np.testing.assert_array_equal(got[name], np.array(term.values, got[name].dtype), f"{name} of seed {seed}")
    return schedule


if __name__ == "__main__":
    campaign(check_expressions)
