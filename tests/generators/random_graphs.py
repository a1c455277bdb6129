"""Seeded random stage graphs whose values are small integers, NaN and infinities, so that results must be exact.

A long campaign: cd tests && python -m generators.random_graphs FIRST_SEED LAST_SEED
"""

import math
import random

from kernel_cases import assert_exact, campaign, free_launches

from lightsched import ops, te

SIZES = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 32, 40, 64, 72)
LARGEST_TENSOR = 12_000
LARGEST_VALUE = 200  # exact in bfloat16, and sums of such products are exact in float32


class Graph:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.dtype = self.random.choice(["float16"] * 4 + ["float32"] * 2 + ["bfloat16", "int32", "float64"])
        self.inputs = []
        self.size = te.var("n") if self.random.random() < 0.25 else None
        self.nominal = 9

    def count(self, shape):
        return math.prod(extent if isinstance(extent, int) else 3 * self.nominal for extent in shape)

    def extent(self):
        return self.random.choice(SIZES)

    def placeholder(self, shape, dtype=None):
        self.inputs.append(te.placeholder(shape, dtype or self.dtype, f"x{len(self.inputs)}"))
        return self.inputs[-1]

    def source(self, shape):
        """An input of this shape, as it is or through a producer."""
        kind = self.random.randrange(8)
        axis = self.random.randrange(len(shape)) if shape else 0
        if kind == 0 and len(shape) > 1:
            order = self.random.sample(range(len(shape)), len(shape))
            return ops.transpose(
                self.placeholder([shape[i] for i in order]), [order.index(i) for i in range(len(shape))]
            )
        if kind == 1 and shape and isinstance(shape[axis], int):
            start = self.random.choice([1, 8])
            wider = [*shape[:axis], shape[axis] + start + self.random.choice([0, 7]), *shape[axis + 1 :]]
            return ops.slice(self.placeholder(wider), axis, start, start + shape[axis])
        if kind == 2:
            return self.placeholder(shape) + 1
        if kind == 3:
            return ops.clip(self.placeholder(shape, "int8"), -2, 2).astype(self.dtype)
        return self.placeholder(shape)

    def static_axis(self, x):
        axes = [i for i, extent in enumerate(x.shape) if isinstance(extent, int)]
        return self.random.choice(axes) if axes else None

    def matmul(self, x):
        if x.ndim < 2:
            return None
        batch = list(x.shape[:-2]) if self.random.random() < 0.4 else []
        shape, flipped = [x.shape[-1], self.extent()], self.random.random() < 0.5
        other = self.source(batch + (shape[::-1] if flipped else shape))
        return ops.matmul(x, other, transpose_b=flipped)

    def conv(self, x):
        if x.ndim not in (3, 4):
            return None
        spatial = "W" if x.ndim == 3 else "HW"
        layout = self.random.choice([f"NC{spatial}", f"N{spatial}C"])
        channels = x.shape[layout.index("C")]
        if not all(isinstance(extent, int) for extent in x.shape[1:]):
            return None
        groups = self.random.choice([g for g in (1, 1, 1, 2, 4, channels) if channels % g == 0])
        dilation = self.random.choice([1, 1, 2])
        taps = [self.random.choice([1, 2, 3]) for _ in spatial]
        filters = groups * self.random.choice([1, 4, 8, 9])
        kernel_layout = self.random.choice([f"OI{spatial}", f"{spatial}IO", f"O{spatial}I"])
        sizes = {"O": filters, "I": channels // groups, **dict(zip(spatial, taps, strict=True))}
        weight = self.source([sizes[letter] for letter in kernel_layout])
        padding = [(tap - 1) * dilation // 2 + (tap % 2 == 0) for tap in taps]
        conv = ops.conv1d if x.ndim == 3 else ops.conv2d
        return conv(x, weight, self.random.choice([1, 1, 2]), padding, dilation, groups, layout, kernel_layout)

    def reduce(self, x):
        if not x.ndim:
            return None
        axes = tuple(sorted(self.random.sample(range(x.ndim), self.random.randint(1, min(x.ndim, 2)))))
        kind = self.random.randrange(5)
        if kind == 0:
            return ops.argmax(x, axes[0]).astype(self.dtype)
        if kind == 1:
            return x - ops.max(x, axes, keepdims=True)
        if kind == 2:
            shifted = x - ops.min(x, axes, keepdims=True)
            return shifted + ops.clip(ops.sum(shifted, axes, keepdims=True), -9, 9)
        return (ops.sum if kind == 3 else ops.max)(x, axes, keepdims=self.random.random() < 0.3)

    def pool(self, x):
        return ops.max_pool(x, 3, self.random.choice([1, 2]), 1) if x.ndim in (3, 4) else None

    def pointwise(self, x):
        kind = self.random.randrange(4)
        if kind == 0:
            return ops.relu(x)
        if kind == 1:
            return te.minimum(x, -x + 1)
        shape = [1 if self.random.random() < 0.4 else extent for extent in x.shape]
        return x + self.source(shape) if kind == 2 else x * self.source(shape)

    def transpose(self, x):
        return ops.transpose(x, self.random.sample(range(x.ndim), x.ndim)) if x.ndim > 1 else None

    def reshape(self, x):
        leading = [] if all(isinstance(extent, int) for extent in x.shape) else [x.shape[0]]
        rest = x.shape[len(leading) :]
        if not all(isinstance(extent, int) for extent in rest):
            return ops.reshape(x, [x.shape[0] * x.shape[1], *x.shape[2:]]) if x.ndim > 1 else None
        left, shape = math.prod(rest), []
        for _ in range(self.random.randint(0, 2)):
            shape.append(self.random.choice([d for d in range(1, left + 1) if left % d == 0]))
            left //= shape[-1]
        return ops.reshape(x, [*leading, *shape, left])

    def slice(self, x):
        if (axis := self.static_axis(x)) is None:
            return None
        start = self.random.randrange(x.shape[axis])
        return ops.slice(
            x, axis, start, self.random.randint(start + 1, x.shape[axis]), self.random.choice([1, 1, 2, 3])
        )

    def pad(self, x):
        widths = [(self.random.choice([0, 0, 1, 8]), self.random.choice([0, 0, 2])) for _ in x.shape]
        return ops.pad(x, widths, self.random.choice([0, -3])) if x.ndim else None

    def flip(self, x):
        return ops.flip(x, self.random.randrange(x.ndim)) if x.ndim else None

    def concat(self, x):
        if not x.ndim:
            return None
        axis = self.random.randrange(x.ndim)
        other = self.source([*x.shape[:axis], self.extent(), *x.shape[axis + 1 :]])
        return ops.concat(self.random.choice([[x, other], [other, x], [x, x]]), axis)

    def take(self, x):
        axis = self.static_axis(x)  # some of the indices are negative, and read zero
        return None if axis is None else ops.take(x, self.placeholder([self.extent()], "int32"), axis)

    def outputs(self):
        shape = [self.extent() for _ in range(self.random.choice([2, 2, 3, 4]))]
        while self.count(shape) > LARGEST_TENSOR // 4:
            shape[self.random.randrange(len(shape))] = self.random.choice(SIZES[:7])
        if self.size is not None:
            shape[self.random.choice([0, 0, len(shape) - 1])] = self.size
        made = [self.source(shape)]
        heavy = [self.matmul, self.matmul, self.conv, self.conv, self.reduce, self.pool]
        light = [self.pointwise] * 2 + [
            self.transpose,
            self.reshape,
            self.slice,
            self.pad,
            self.flip,
            self.concat,
            self.take,
        ]
        steps, reductions = self.random.randint(3, 8), 0
        while len(made) < steps:
            x, known = made[-1] if self.random.random() < 0.85 else self.random.choice(made), len(self.inputs)
            is_heavy = reductions < 2 and self.random.random() < (0.2 if reductions else 0.6)
            step = self.random.choice(heavy if is_heavy else light)
            result = step(x)
            if result is None or self.count(result.shape) > LARGEST_TENSOR:
                del self.inputs[known:]
                continue
            reductions += is_heavy
            if is_heavy or step == self.pointwise:
                result = ops.clip(result, -LARGEST_VALUE, LARGEST_VALUE)
            twins = [other for other in made if repr(other.shape) == repr(result.shape)]
            made.append(result + self.random.choice(twins) if twins and self.random.random() < 0.2 else result)
        return [made[-1], *(tensor for tensor in made[1:-1] if self.random.random() < 0.15)]

    def build(self, times=1):
        """The same graph on other inputs each time, as a model's layers are."""
        state, outputs = self.random.getstate(), []
        for _ in range(times):
            self.random.setstate(state)
            outputs += self.outputs()
        return te.function([*self.inputs, *outputs])


def check_graph(seed, device, archs=("sm_80", "sm_80", "sm_75", "sm_86", "sm_90a", "sm_90a"), times=1):
    graph = Graph(seed)
    module = graph.build(times)
    arch = graph.random.choice(archs)
    target = free_launches(arch, graph.random.choice([2, 16])) if graph.random.random() < 0.6 else arch
    dims = [{"n": size} for size in (1, graph.nominal, 3 * graph.nominal, 0)] if graph.size is not None else [None]
    specials = (math.nan, math.inf, -math.inf) if seed % 3 == 0 else ()
    return assert_exact(module, device, target, dims, specials=specials)


if __name__ == "__main__":
    campaign(check_graph)
