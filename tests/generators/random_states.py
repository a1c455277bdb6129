"""Seeded random layers of small steps over states that are updated in place. Layers repeat, some with one change.

A long campaign: cd tests && python -m generators.random_states FIRST_SEED LAST_SEED
"""

import random

import numpy as np
from kernel_cases import campaign, free_launches, small_integers

import lightsched as ls
from lightsched import ops, te

STEPS = ("centre", "dense", "scan", "sort", "add", "advance", "swap", "write", "count", "rank_one", "concat", "take")
STEPS += ("window", "turned")


class Layers:
    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        self.dtype = draw.choice(["float32", "float16", "int32"])
        self.shape = draw.choice([1, 1, 2, 8]), draw.choice([8, 33, 64, 128])
        self.inputs, self.states, self.outputs = [], [], []

    def placeholder(self, shape, dtype=None):
        self.inputs.append(te.placeholder(shape, dtype or self.dtype, f"x{len(self.inputs)}"))
        return self.inputs[-1]

    def updated(self, shape, change):
        old = te.placeholder(shape, self.dtype, f"state{len(self.states)}")
        self.states.append((old, change(old)))
        return self.states[-1]

    def step(self, kind, x, earlier, reads_old):
        (rows, columns), version = self.shape, 0 if reads_old else 1
        match kind:
            case "centre":
                return x - ops.max(x, 1, keepdims=True) + 2
            case "dense":
                return ops.dense(x, self.placeholder((columns, columns)))
            case "scan":
                return ops.cumsum(x)
            case "sort":
                return ops.sort(x)
            case "add":
                return x + ops.flip(earlier, 1)
            case "advance":
                return ops.flip(self.updated(self.shape, lambda old: old + x)[version], 1) + x
            case "swap":
                return self.updated(self.shape, lambda _: x * 2)[0] + earlier
            case "write":
                places = self.placeholder((rows,), "int32")
                cache = self.updated((12, columns), lambda old: ops.index_copy(old, places, x))[version]
                return x + ops.sum(cache, 0, keepdims=True)
            case "count":
                counts = self.updated((rows, 150), lambda old: ops.scatter_add(old, x.astype("int32") + 2, earlier, 1))
                return counts[version][:, :columns]
            case "rank_one":
                state = self.updated((rows, columns, columns), lambda old: old + x[:, None] * earlier[:, :, None])
                return ops.sum(state[version] * ops.clip(x, -1, 1)[:, None], 2)
            case "window":  # a step of a causal convolution
                new = ops.clip(x @ self.placeholder((columns, columns)), -2, 2)[:, :, None]
                state = self.updated((rows, columns, 3), lambda old: ops.concat([old, new], 2)[:, :, 1:])[version]
                return ops.sum(ops.concat([state, new], 2) * self.placeholder((columns, 4)), 2)
            case "turned":  # elementwise work between a concat and its product
                parts = [each - ops.max(each, 1, keepdims=True) for each in (x, ops.clip(earlier * 2, -1, 2))]
                joined = ops.concat(parts, 0)
                turned = joined + ops.flip(joined, int(reads_old)) * self.placeholder(joined.shape)
                return (ops.clip(turned, -2, 2) @ self.placeholder((columns, columns)))[::2]
            case "concat":
                parts = [x - ops.min(x, 1, keepdims=True), ops.clip(x @ self.placeholder((columns, 16)), -2, 2)]
                return ops.concat(parts, 1) @ self.placeholder((columns + 16, columns))
        return ops.gather(earlier, x.astype("int32") + 2, 1)

    def build(self):
        draw, made = self.random, [self.placeholder(self.shape)]
        layer = [(draw.choice(STEPS), draw.random() < 0.4, draw.randint(1, 3)) for _ in range(draw.randint(2, 4))]
        for kind, reads_old, back in layer * draw.randint(1, 3):
            value = self.step(kind, made[-1], made[-min(back, len(made))], reads_old ^ (draw.random() < 0.1))
            made.append(ops.clip(value, -2, 2 if draw.random() < 0.9 else 1))
            self.outputs += [made[-1]] * (draw.random() < 0.15)
        return te.function([*self.inputs, *self.states, *self.outputs, made[-1] + 1])


def check(seed, device):
    layers = Layers(seed)
    module = layers.build()
    schedule = ls.apply_default_schedule(module, layers.random.choice(["h100", "h100", "sm_80", free_launches()]))
    inputs = small_integers(module, seed=seed)
    wanted, states = ls.reference(module, inputs), {old.name: inputs[old.name] for old, _ in layers.states}
    results = ls.build(schedule, device=device).run(inputs, out=states)
    for name, values in wanted.items():
        np.testing.assert_array_equal(results[name], values, f"{name} of seed {seed}\n{schedule.explain()}")
    return schedule


if __name__ == "__main__":
    campaign(check)
