"""Seeded random functions of several reductions over shared rows, each built beside its meaning in plain NumPy.

Values are small integers, NaN and infinities, so every order of reduction gives the same result.
A long campaign: cd tests && python -m generators.random_reductions FIRST_SEED LAST_SEED
"""

import math
import random

import attrs
import ml_dtypes
import numpy as np
from kernel_cases import campaign

import lightsched as ls
from lightsched import ops, te
from lightsched.target.gpus import as_target

EXTENTS = (1, 2, 3, 4, 7, 8, 12, 16, 31, 32, 40, 64, 100, 129, 256, 520, 1024, 5000, 16384)
MOST_ELEMENTS = 40_000
LARGEST_TERM = 9


@attrs.frozen
class Twin:
    """A tensor, and a function from the inputs to its values."""

    tensor: object
    values: object

    def then(self, built, computed):
        return twin(built(self.tensor), lambda inputs: computed(self.values(inputs)))

    def beside(self, other, built, computed):
        return twin(built(self.tensor, other.tensor), lambda given: computed(self.values(given), other.values(given)))


def twin(tensor, values):
    """Every stage rounds to its type. The oracle holds all values as float64."""
    stored = getattr(ml_dtypes, tensor.dtype, tensor.dtype)
    return Twin(tensor, lambda inputs: np.asarray(values(inputs)).astype(stored).astype(np.float64))


def clipped(x, limit=LARGEST_TERM):
    return x.then(lambda t: ops.clip(t, -limit, limit), lambda v: np.clip(v, -limit, limit))


def lowest(dtype):
    return -math.inf if "float" in dtype else int(np.iinfo(dtype).min)


def top_two(a, b):
    return te.maximum(a[0], b[0]), te.maximum(te.minimum(a[0], b[0]), te.maximum(a[1], b[1]))


def counted_maximum(a, b):
    best = te.maximum(a[0], b[0])
    return best, te.select(a[0] == best, a[1], 0) + te.select(b[0] == best, b[1], 0)


def second_largest(rows, floor):
    ordered = np.sort(np.concatenate([rows, np.full((*rows.shape[:-1], 2), floor)], -1))
    return np.where(np.isnan(ordered[..., -1]), np.nan, ordered[..., -2])


def position(rows, largest, last):
    """NaN beats every number, and the first or the last of equals wins."""
    rank = np.where(np.isnan(rows), 1e99, np.clip(rows if largest else -rows, -1e90, 1e90))
    return rows.shape[-1] - 1 - rank[..., ::-1].argmax(-1) if last else rank.argmax(-1)


class Function:
    def __init__(self, seed):
        draw = self.draw = random.Random(seed)
        self.dtype = draw.choice(["float16", "float16", "bfloat16", "float32", "float32", "float64", "int32"])
        while math.prod(extents := [draw.choice(EXTENTS) for _ in range(draw.choice([1, 2, 2, 2, 3]))]) > MOST_ELEMENTS:
            pass
        self.dims = {f"n{i}": extent for i, extent in enumerate(extents) if draw.random() < 0.2}
        self.shape = [te.var(f"n{i}") if f"n{i}" in self.dims else extent for i, extent in enumerate(extents)]
        self.axes = sorted(draw.sample(range(len(extents)), draw.randint(1, max(len(extents) - 1, 1))))
        if draw.random() < 0.4:
            self.axes = [len(extents) - 1]
        self.row_shape = [1 if i in self.axes else extent for i, extent in enumerate(self.shape)]
        self.column_shape = [extent if i in self.axes else 1 for i, extent in enumerate(self.shape)]
        self.inputs, self.results = [], []
        self.x = self.input(self.shape)

    def input(self, shape):
        tensor = te.placeholder(shape, self.dtype, f"x{len(self.inputs)}")
        self.inputs.append(tensor)
        return twin(tensor, lambda inputs: inputs[tensor.name])

    def spread(self, small):
        return twin(
            ops.broadcast_to(small.tensor, self.shape),
            lambda inputs: np.broadcast_to(small.values(inputs), inputs["x0"].shape),
        )

    def factor(self):
        kind = self.draw.choice(["x", "x", "x", "row", "row", "column", "other", "result", "result"])
        if kind == "x":
            return self.x
        if kind == "result" and self.results:
            return self.spread(clipped(self.draw.choice(self.results)))
        return self.spread(self.input({"column": self.column_shape, "other": self.shape}.get(kind, self.row_shape)))

    def term(self):
        """Something to reduce. Some are the same all along a row."""
        term = self.factor()
        while self.draw.random() < 0.4:
            built, computed = self.draw.choice(
                [(lambda a, b: a * b, np.multiply), (lambda a, b: a - b, np.subtract), (te.maximum, np.maximum)]
            )
            term = term.beside(self.factor(), built, computed)
            if self.draw.random() < 0.7:
                break
            term = clipped(term)
        return term

    def reducer(self):
        """A function of (value, axes, where) for the builder, and one of (rows, taken) for NumPy."""
        draw, floor = self.draw, lowest(self.dtype)
        start, last = draw.choice([0, 0, 5]), draw.random() < 0.5

        def zero(dtype):
            return te.const(0, dtype)

        def floor_of(dtype):
            return te.const(floor, dtype)

        sum_of_sizes = te.comm_reducer(lambda a, b: te.abs(a) + te.abs(b), zero)
        greatest_size = te.comm_reducer(lambda a, b: te.maximum(te.abs(a), te.abs(b)), zero)
        two_best = te.comm_reducer(top_two, lambda a, b: (floor_of(a), floor_of(b)))
        best_count = te.comm_reducer(counted_maximum, lambda a, b: (floor_of(a), zero(b)))
        sum_and_count = te.comm_reducer(lambda a, b: (a[0] + b[0], a[1] + b[1]), lambda a, b: (zero(a), zero(b)))
        one, length = te.const(1, "int32"), self.shape[self.axes[0]]
        capped = te.comm_reducer(lambda a, b: te.minimum(a + b, length).astype("int32"), zero)

        def greatest(rows, taken):
            return np.where(taken, rows, floor).max(-1)

        def total(value, axes, where):
            return te.sum(value, axes, where, init=start)

        def sums(rows, taken):
            return np.where(taken, rows, 0).sum(-1)

        return draw.choice(
            [
                *[(total, lambda rows, taken: start + sums(rows, taken))] * 4,
                (te.max, greatest),
                (
                    lambda value, axes, where: te.min(value, axes, where, init=1),
                    lambda rows, taken: np.minimum(np.where(taken, rows, 1).min(-1), 1),
                ),
                (
                    lambda value, axes, where: te.prod(te.select(value < 0, -1, 1), axes, where),
                    lambda rows, taken: np.where(taken & (rows < 0), -1, 1).prod(-1),
                ),
                (
                    lambda value, axes, where: te.all(value < 2, axes, where),
                    lambda rows, taken: (~taken | (rows < 2)).all(-1),
                ),
                (
                    lambda value, axes, _: te.argmax(value, axes, last=last),
                    lambda rows, _: position(rows, True, last),
                ),
                (
                    lambda value, axes, _: te.argmin(value, axes, last=last),
                    lambda rows, _: position(rows, False, last),
                ),
                (
                    lambda value, axes, where: capped((value > 0).astype("int32"), axes, where),
                    lambda rows, taken: np.minimum((taken & (rows > 0)).sum(-1), self.length),
                ),
                (sum_of_sizes, lambda rows, taken: sums(np.abs(rows), taken)),
                (greatest_size, lambda rows, taken: np.where(taken, np.abs(rows), 0).max(-1)),
                (
                    lambda value, axes, where: two_best((value, floor_of(value.dtype)), axes, where),
                    lambda rows, taken: second_largest(np.where(taken, rows, floor), floor),
                ),
                (
                    lambda value, axes, where: best_count((value, one), axes, where),
                    lambda rows, taken: (taken & (rows == greatest(rows, taken)[..., None])).sum(-1),
                ),
                (
                    lambda value, axes, where: sum_and_count((value, one), axes, where),
                    lambda rows, taken: taken.sum(-1),
                ),
            ]
        )

    def reduce(self):
        term, (built, computed) = self.term(), self.reducer()
        mask = self.draw.choice([None, None, None, "data", "index"])

        def element(*row):
            axes = {i: te.reduce_axis(self.shape[i], f"k{i}") for i in self.axes}
            index = tuple(axes.get(i, place) for i, place in enumerate(row))
            where = {"data": self.x.tensor[index] > -2, "index": (index[0] + 2 * index[-1]) % 3 != 1}.get(mask)
            return built(term.tensor[index], list(axes.values()), where)

        def values(inputs):
            x, ends = inputs["x0"].astype(np.float64), range(-len(self.axes), 0)
            index, self.length = np.indices(x.shape), x.shape[self.axes[0]]
            taken = {"data": x > -2, "index": (index[0] + 2 * index[-1]) % 3 != 1}.get(mask, np.ones(x.shape, bool))
            row_shape = [1 if i in self.axes else extent for i, extent in enumerate(x.shape)]
            moved = (np.moveaxis(each, self.axes, ends) for each in (term.values(inputs), taken))
            return computed(*(each.reshape(math.prod(row_shape), -1) for each in moved)).reshape(row_shape)

        made = te.compute(self.row_shape, element, f"reduction{len(self.results)}")
        result = twin(made[-1] if isinstance(made, tuple | list) else made, values)
        self.results.append(result.then(lambda t: t.astype(self.dtype), lambda v: v))
        return result

    def outputs(self):
        outputs = [self.reduce() for _ in range(self.draw.choice([1, 2, 2, 3, 4]))]
        outputs = [each for each in outputs[:-1] if self.draw.random() < 0.6] + outputs[-1:]
        if self.draw.random() < 0.5:
            first, last = clipped(self.results[0], 99), clipped(self.results[-1], 99)
            outputs.append(first.beside(last, lambda a, b: a - b, np.subtract))
        if self.draw.random() < 0.4:
            outputs.append(self.factor().beside(clipped(self.results[-1], 99), lambda a, b: a + b, np.add))
        return {f"y{i}": each for i, each in enumerate(outputs)}

    def target(self):
        target = as_target(self.draw.choice(["sm_75", "sm_80", "sm_90"]))
        limits = self.draw.choice([{}, {}, {}, {"threads_per_block": 32}, {"threads_per_block": 200}])
        return attrs.evolve(target, sms=self.draw.choice([1, 1, 3, 20, target.sms]), **limits)

    def values(self, dims):
        numbers = np.random.default_rng(self.draw.randrange(2**32))
        specials = self.draw.choice([[], [], [np.nan], [np.inf], [np.nan, np.inf, -np.inf]])
        inputs = {}
        for tensor in self.inputs:
            shape = [extent if isinstance(extent, int) else dims[f"n{i}"] for i, extent in enumerate(tensor.shape)]
            values = numbers.integers(-3, 3, shape, endpoint=True).astype(np.float64)
            for special in specials if "float" in self.dtype and values.size > 2 else ():
                values.flat[numbers.integers(values.size, size=2)] = special
            inputs[tensor.name] = values.astype(getattr(ml_dtypes, self.dtype, self.dtype))
        return inputs


def check_reductions(seed, device):
    function = Function(seed)
    outputs = function.outputs()
    tensors = {tensor.name: tensor for tensor in function.inputs} | {name: y.tensor for name, y in outputs.items()}
    schedule = ls.apply_default_schedule(te.function(tensors), function.target())
    smaller = {name: function.draw.choice([1, 5, 8, 33]) for name, size in function.dims.items() if size > 32}
    for dims in [function.dims, function.dims | smaller][: 1 + bool(smaller)]:
        inputs = function.values(dims)
        got = ls.compile_and_run(schedule, inputs, device=device)
        for name, output in outputs.items():
            with np.errstate(invalid="ignore", over="ignore"):
                want = output.values(inputs)
            np.testing.assert_array_equal(got[name].astype(np.float64), want, f"{name}\n{schedule.explain(dims)}")
    return schedule


if __name__ == "__main__":
    campaign(check_reductions)
