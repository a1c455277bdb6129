"""Random programs that write parts of a buffer and read it in between, against the same steps in NumPy.

Each runs with the buffer as its own output, and without.
`cd tests && python -m generators.random_updates 0 500` is a campaign.
"""

import numpy as np
from kernel_cases import campaign

import lightsched as ls
from lightsched import ops, te

FOLDS = {None: lambda _, new: new, "sum": np.add, "max": np.maximum}


class Program:
    """Every value is a pair: a tensor, and the array that it must equal."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.inputs, self.outputs = {}, []
        shape = (*self.random.choice([1, 3, 8, 40], 2).tolist(), int(self.random.choice([4, 8])))
        self.versions = [self.input(self.random.integers(-9, 9, shape).astype("float32"))]

    def choice(self, options):
        return options[self.random.integers(len(options))]

    def input(self, array):
        tensor = te.placeholder(array.shape, array.dtype.name, f"in{len(self.inputs)}")
        self.inputs[tensor.name] = tensor, array
        return tensor, array

    def integers(self, shape, low=-3, high=4, dtype="float32"):
        return self.input(self.random.integers(low, high, shape).astype(dtype))

    def version(self):
        return self.versions[-1] if self.random.random() < 0.75 else self.choice(self.versions)

    def values(self, shape):
        """From an input, from a product, or from some version of the buffer itself."""
        kind, (old, array) = self.choice(["input", "product", "buffer"]), self.version()
        if kind == "buffer" and len(shape) == 3 and all(a <= b for a, b in zip(shape, array.shape, strict=True)):
            part = tuple(slice(b - a, b) for a, b in zip(shape, array.shape, strict=True))
            return (old[part], array[part]) if self.random.random() < 0.5 else (old[part] + 1, array[part] + 1)
        if kind == "product":
            (a, x), (b, y) = self.integers((*shape[:-1], 16)), self.integers((16, shape[-1]))
            return a @ b, x @ y
        return self.integers(shape)

    def write(self, old, array, depth=0):
        axis, want = int(self.random.integers(3)), array.copy()
        size, lead = array.shape[axis], (slice(None),) * axis
        kind = self.choice(["slice", "moving slice", "rows", "rows", "elements", "whole"] + ["view"] * 2 * (depth < 2))
        if kind == "whole":
            return old + 1, array + 1
        if kind in ("slice", "moving slice", "view"):
            length = int(self.random.integers(1, size + 1))
            start = first = int(self.random.integers(size - length + 1))
            part = (*lead, slice(first, first + length))
            new, fresh = (
                self.write(old[part], array[part], depth + 1) if kind == "view" else self.values(want[part].shape)
            )
            if kind == "moving slice":
                start = self.input(np.array([first], "int32"))[0][0]
            want[part] = fresh
            return ops.slice_scatter(old, new, axis, start), want
        reduce, count = self.choice(list(FOLDS)), self.choice([1, 2, 5, 24])
        shape = (*array.shape[:axis], count, *array.shape[axis + 1 :])
        if kind == "rows":
            reduce = reduce and "sum"
        indices, places = self.integers(
            (count,) if kind == "rows" else shape, -1, size + 1, self.choice(["int32", "int64"])
        )
        new, fresh = self.values(shape)
        for point in np.ndindex(shape):
            place = places[point[axis] if kind == "rows" else point]
            if 0 <= place < size:
                element = (*point[:axis], place, *point[axis + 1 :])
                want[element] = FOLDS[reduce](want[element], fresh[point])
        if kind == "rows":
            return (ops.index_add if reduce else ops.index_copy)(old, indices, new, axis), want
        return ops.scatter(old, indices, new, axis, reduce), want

    def read(self):
        (old, array), (new, latest) = self.version(), self.versions[-1]
        kind = self.choice(["slice", "sum", "both", "all"])
        if kind == "slice":
            return old[:1] * 2, array[:1] * 2
        if kind == "sum":
            return ops.sum(old, 1), array.sum(1)
        return (old[-1:] - new[:1], array[-1:] - latest[:1]) if kind == "both" else (old - new, array - latest)


def check(seed, device):
    program = Program(seed)
    for _ in range(program.random.integers(1, 4)):
        program.outputs += [program.read() for _ in range(program.random.integers(2))]
        program.versions.append(program.write(*program.version()))
    program.outputs += [program.read() for _ in range(program.random.integers(2))]
    (buffer, original), (updated, final) = program.versions[0], program.versions[-1]
    parameters = {name: tensor for name, (tensor, _) in program.inputs.items()} | {buffer.name: (buffer, updated)}
    module = te.function(parameters | {f"out{i}": tensor for i, (tensor, _) in enumerate(program.outputs)})
    want = {buffer.name: final} | {f"out{i}": array for i, (_, array) in enumerate(program.outputs)}
    inputs = {name: array for name, (_, array) in program.inputs.items()}
    np.testing.assert_equal(ls.reference(module, inputs), want)

    schedule = ls.apply_default_schedule(module, program.choice(["sm_80", "sm_90a"]))
    executable, own = ls.build(schedule, device=device), original.copy()
    message = f"{module}\n{schedule.explain()}"
    np.testing.assert_equal(executable.run(inputs | {buffer.name: own}), want, message)
    np.testing.assert_array_equal(own, original)
    np.testing.assert_equal(executable.run(inputs | {buffer.name: own}, out={buffer.name: own}), want, message)


if __name__ == "__main__":
    campaign(check)
