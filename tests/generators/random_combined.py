"""Random products that one launch may run together: horizontal fusion, gates, rotations and groups, against NumPy.

cd tests && python -m generators.random_combined 0 500
"""

import random

import numpy as np
from generators.random_quantised import Inputs
from kernel_cases import campaign, free_launches

import lightsched as ls
from lightsched import ops, te


class Case:
    """Each method gives a tensor and its values. All of those are small integers, so every sum is exact."""

    def __init__(self, seed):
        self.draw, self.numbers, self.inputs = random.Random(seed), np.random.default_rng(seed), Inputs()
        draw = self.draw
        self.dtype = draw.choice(["float16", "float16", "bfloat16", "float32", "int8"])
        self.wide = "int32" if self.dtype == "int8" else "float32"
        self.rows, self.depth = draw.choice([1, 1, 2, 13, 40, 150]), draw.choice([24, 64, 72, 256, 1024])
        self.layout = draw.choice(["NK", "NK", "KN", "4 bits" if self.dtype == "float16" else "NK"])
        self.depth = 256 if self.layout == "4 bits" else self.depth
        self.length = te.var("rows") if seed % 8 == 7 else None
        self.x = self.given((self.rows, self.depth), self.dtype, has_rows=True)

    def given(self, shape, dtype, values=None, has_rows=False):
        values = self.numbers.integers(-2, 3, shape) if values is None else values
        symbolic = (self.length, *shape[1:]) if has_rows and self.length is not None else None
        return self.inputs.add(f"in{len(self.inputs.tensors)}", values, dtype, symbolic), values

    def product(self, columns):
        (x, xs), k = self.x, self.depth
        if self.layout == "4 bits":
            codes = self.numbers.integers(0, 16, (columns, k))
            packed, _ = self.given((), "uint32", sum(codes[:, field::8] << 4 * field for field in range(8)))
            scale, scales = self.given((columns, k // 32), "float16")
            w, ws = ops.dequantize_packed(packed, scale, 7), (codes - 7) * scales.repeat(32, 1)
        else:
            w, ws = self.given((columns, k) if self.layout == "NK" else (k, columns), self.dtype)
        want = xs @ (ws if self.layout == "KN" else ws.T)
        if self.dtype == "float16" and self.draw.random() < 0.3:  # rounded, though the others may not be
            y = ops.cast(ops.matmul(x, w, transpose_b=self.layout != "KN"), self.wide)
            return self.biased(y, want.astype("float16").astype(int))
        return self.biased(ops.matmul(x, w, transpose_b=self.layout != "KN", out_dtype=self.wide), want)

    def grouped(self, columns):
        (x, xs), groups, is_turned = self.x, self.draw.choice([1, 3, 9]), self.draw.random() < 0.6
        ends = self.numbers.integers(-3, self.rows + 4, groups)
        ends = np.sort(ends) if self.draw.random() < 0.8 else ends
        w, ws = self.given((groups, columns, self.depth) if is_turned else (groups, self.depth, columns), self.dtype)
        stops, _ = self.given((), self.draw.choice(["int32", "int64"]), ends)
        want = np.zeros((self.rows, columns), int)
        for group in reversed(range(groups)):
            want[: max(ends[group], 0)] = xs[: max(ends[group], 0)] @ (ws[group].T if is_turned else ws[group])
        return self.biased(ops.grouped_mm(x, w, stops, is_turned, self.wide), want)

    def biased(self, y, want):
        if self.draw.random() < 0.6:
            return y, want
        bias, values = self.given(want.shape[1:], self.wide)
        return y + bias, want + values

    def gated(self, gate, up):
        return ops.clip(gate[0], 0, 3) * up[0], gate[1].clip(0, 3) * up[1]

    def halves(self, y, want):
        return list(zip(ops.split(y, 2, axis=1), np.split(want, 2, 1), strict=True))

    def rotated(self, y, want, head, style):
        (cos, cs), (sin, ss) = (self.given((self.rows, head), self.wide, has_rows=True) for _ in range(2))
        turned = head // 2 if style in ("partial", "joined") else head
        half, e = 1 if style == "neighbours" else turned // 2, np.arange(want.shape[1]) % head

        def element(i, j):
            other = te.if_then_else(j // half % 2 == 0, -y[i, j + half], y[i, j - half])
            if style == "neighbours":
                other = te.if_then_else(j % 2 == 0, -y[i, j // 2 * 2 + 1], y[i, j // 2 * 2])
            value = y[i, j] * cos[i, j % head] + other * sin[i, j % head]
            return te.if_then_else(j % head < turned, value, y[i, j])

        other = np.where(e // half % 2 == 0, -np.roll(want, -half, 1), np.roll(want, half, 1))
        result = self.rotated_in_slices(y, cos, sin) if style == "joined" else te.compute(y.shape, element)
        return result, np.where(e < turned, want * cs[:, e] + other * ss[:, e], want)

    def rotated_in_slices(self, y, cos, sin):
        """The first half of each head is cut off, rotated, and joined to the rest again."""
        rows, head = cos.shape
        part, rest = ops.split(ops.reshape(y, (rows, y.shape[1] // head, head)), 2, axis=2)
        low, high = ops.split(part, 2, axis=2)
        other = ops.concat([-high, low], 2)
        turned = te.compute(part.shape, lambda i, h, j: part[i, h, j] * cos[i, j] + other[i, h, j] * sin[i, j])
        return ops.reshape(ops.concat([turned, rest], 2), y.shape)

    def cached(self, y, want):
        """Written into a larger array at rows that are data."""
        cache, old = self.given((self.rows + 5, want.shape[1]), self.wide)
        places = self.numbers.permutation(self.rows + 5)[: self.rows]
        at, _ = self.given((self.rows,), "int64", places, has_rows=True)
        new = old.copy()
        new[places] = want
        return ops.index_copy(cache, at, y), new

    def results(self):
        draw = self.draw
        head, kind = draw.choice([4, 16, 64]), draw.choice(["horizontal", "horizontal", "gate", "gate", "groups"])
        style = draw.choice([None, "halves", "halves", "neighbours", "partial", "joined"])
        columns = head * draw.randint(1, 5)
        if kind == "groups":
            y = self.grouped(2 * columns)
            return [self.gated(*self.halves(*y)) if draw.random() < 0.4 else y]
        if kind == "gate":
            is_whole = draw.random() < 0.3
            parts = self.halves(*self.product(2 * columns)) if is_whole else [self.product(columns) for _ in range(2)]
            return [self.gated(*draw.sample(parts, 2)), *parts[: draw.random() < 0.2]]
        results = [self.product(head * draw.randint(1, 5)) for _ in range(draw.randint(1, 5))]
        results = [self.rotated(*y, head, style) if style and draw.random() < 0.7 else y for y in results]
        results = [self.cached(*y) if draw.random() < 0.3 else y for y in results]
        if draw.random() < 0.2:  # a consumer that no epilogue takes
            y, want = results[0]
            results[0] = y + ops.flip(y, 0), want + want[::-1]
        return results


def check(seed, device, archs=("sm_75", "sm_80", "sm_80", "sm_90a", "sm_90a")):
    """Returns the schedule, and the sizes at which it ran."""
    case = Case(seed)
    results = case.results()
    arch = case.draw.choice(archs)
    target = free_launches(arch, case.draw.choice([3, 8])) if case.draw.random() < 0.3 else arch
    schedule = ls.apply_default_schedule(te.function([*case.inputs.tensors, *(y for y, _ in results)]), target)
    dims = None if case.length is None else {"rows": case.rows}
    outputs = ls.compile_and_run(schedule, case.inputs.arrays, device=device)
    for got, (_, want) in zip(outputs.values(), results, strict=True):
        np.testing.assert_array_equal(got, want, schedule.explain(dims))
    return schedule, dims


if __name__ == "__main__":
    campaign(check)
