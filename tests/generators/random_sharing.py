"""Seeded random graphs of small steps, some in chains and some independent, whose launches are shared.

A long campaign: cd tests && python -m generators.random_sharing FIRST_SEED LAST_SEED
"""

import random

from kernel_cases import assert_exact, campaign

from lightsched import ops, te

STEPS = ("sort", "top", "scan", "centre", "columns", "pad", "count", "unsort", "place", "dot", "token", "experts")
STEPS += ("long dot", "groups", "pick", "roll", "gate")


class Graph:
    """Every tensor is a matrix of small integers."""

    def __init__(self, seed):
        self.random, self.inputs = random.Random(seed), []
        self.dtype = self.random.choice(["float32", "float16", "int32"])
        self.is_symbolic = self.random.random() < 0.15

    def placeholder(self, shape, dtype=None):
        self.inputs.append(te.placeholder(shape, dtype or self.dtype, f"x{len(self.inputs)}"))
        return self.inputs[-1]

    def source(self):
        return self.placeholder((self.random.choice([1, 3, 8, 20, 75]), self.random.choice([8, 33, 64, 136, 520])))

    def step(self, x):
        rows, columns = x.shape
        match self.random.choice(STEPS):
            case "token":  # a prologue, whose result may be read again
                return ops.dense(x[:1] - ops.max(x[:1], 1, keepdims=True), self.placeholder((200, columns)))
            case "experts":  # a short sum, and a norm
                stream = x + ops.sum(self.placeholder((rows, self.random.choice([2, 5]), columns)), 1)
                return stream - ops.max(stream, 1, keepdims=True)
            case "long dot":  # split along K, so that a launch finishes it
                wide = self.placeholder((rows, 1024))
                y = ops.clip(ops.dense(wide, self.placeholder((columns, 1024))), -40, 40) + x
                return y - ops.max(y, 1, keepdims=True) + 3
            case "groups":  # other rows than the next step's
                y = ops.reshape(x, (-1, 4 if columns % 4 == 0 else columns))
                return ops.reshape(ops.cumsum(y), x.shape)
            case "pick":  # from the same row, or from any
                along = self.random.choice([0, 1, 1])
                return ops.gather(x, ops.topk(x, min(columns, 5))[1] % x.shape[along], along)
            case "roll":  # each row needs its neighbour's
                return ops.sort(ops.concat([x[-1:], x], 0)[:rows])
            case "gate":
                y, gate = (ops.clip(ops.dense(x, self.placeholder((40, columns))), -2, 2) for _ in range(2))
                return (y - ops.max(y, 1, keepdims=True)) * gate
            case "sort":
                return ops.sort(x, self.random.choice([0, 1, 1]))
            case "top":
                return ops.topk(x, min(columns, 8))[self.random.randrange(2)].astype(self.dtype)
            case "scan":
                return ops.cumsum(x)
            case "centre":
                return x - ops.max(x, 1, keepdims=True)
            case "columns":
                return ops.transpose(x - ops.min(x, 0, keepdims=True))
            case "pad":  # guarded vectors
                return ops.sum(ops.pad(x, [(1, 2), (8, 8)]), 1, keepdims=True) + ops.pad(
                    ops.flip(x, 0), [(2, 1), (0, 0)]
                )
            case "count":
                none = te.compute((rows, self.random.choice([40, 72])), lambda *_: te.const(0, "int32"))
                ones = te.compute(x.shape, lambda *_: te.const(1, "int32"))
                return ops.scatter_add(none, x.astype("int32") * 9 + 20, ones, 1).astype(self.dtype)
            case "unsort":  # a sort's positions, of all the rows or of all but one
                count = max(rows - self.random.randrange(2), 1)
                order = ops.topk(ops.sum(x, 1), count)[1]
                return ops.index_copy(te.compute(x.shape, lambda *_: te.const(3, self.dtype)), order, x[:count])
            case "place":  # some places repeat, and some are outside
                places = self.placeholder((24,), "int32") * 5 + self.placeholder((24,), "int32") + 9
                start = self.placeholder((20, columns)) + 1
                return ops.index_copy(start, places, self.placeholder((24, columns)))[: max(rows, 2)]
        return ops.dense(x, self.placeholder((self.random.choice([8, 40]), columns)))

    def build(self):
        made, read = [self.source() for _ in range(self.random.randint(1, 3))], set()
        first = len(made)
        for _ in range(self.random.randint(3, 6)):
            position = len(made) - 1 if self.random.random() < 0.6 else self.random.randrange(len(made))
            made.append(ops.clip(self.step(made[position]), -3, 3))
            read.add(position)
        outputs = [each for i, each in enumerate(made) if i >= first and (i not in read or self.random.random() < 0.2)]
        if self.is_symbolic:
            x = self.placeholder((te.var("n"), 64))
            outputs += [ops.sum(x, 1), ops.cumsum(x), ops.sort(x)]
        if self.random.random() < 0.3:
            outputs += self.products()
        if self.random.random() < 0.4:
            outputs += self.sorted_totals(made[-1].astype("int32"))
        return te.function([*self.inputs, *outputs])

    def sorted_totals(self, x):
        """Of whole sorted rows, in which the order does not matter, and of others in which it does."""
        rows = ops.sort(x) if self.random.random() < 0.7 else ops.topk(x, -(-x.shape[1] // 2))[0]
        terms = self.random.choice([rows, rows * rows, rows[:, ::2], rows * self.placeholder(rows.shape, "int32")])
        return [rows, self.random.choice([ops.sum, ops.max])(terms, self.random.choice([0, 1, 1]))]

    def products(self):
        """Tiled ones, of which some read an earlier one's result."""
        dtype, made = self.random.choice(["float16", "float32"]), []
        for _ in range(self.random.randint(2, 4)):
            shape = self.random.choice([24, 40, 70]), self.random.choice([32, 72])
            x = self.random.choice(made) if made and self.random.random() < 0.3 else self.placeholder(shape, dtype)
            weight = self.placeholder((self.random.choice([40, 64]), x.shape[1]), dtype)
            made.append(ops.clip(ops.dense(x, weight), -3, 3))
        return made


def check(seed, device):
    graph = Graph(seed)
    module = graph.build()
    dims = [{"n": size} for size in (0, 1, 70)] if graph.is_symbolic else [None]
    return assert_exact(module, device, graph.random.choice(["sm_75", "sm_80", "sm_90a"]), dims)


if __name__ == "__main__":
    campaign(check)
