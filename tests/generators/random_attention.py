"""Random attentions, written out with the builder, against plain NumPy in float64.

`cd tests && python -m generators.random_attention 0 500` runs a long campaign.
"""

import functools
import operator

import attrs
import numpy as np
from attention_cases import UNFUSED, with_sms
from kernel_cases import campaign, rules_of

import lightsched as ls
from lightsched import ops, te
from lightsched.ir import dtypes
from lightsched.target.gpus import as_target

TARGETS = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_90a", "sm_120"]
LAYOUTS = ["bhsd", "bhsd", "bshd", "bshd", "bhds", "sbhd"]
EPSILON = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2.0**-20}


class Case:
    """One function, built twice from the same draws: as stages, and as NumPy arrays of shape (b, h, i, j)."""

    def __init__(self, seed, tile=None):
        """With a `tile` of tcgen05's, only what that loop takes is drawn."""
        self.random, self.tile = np.random.default_rng(seed), tile
        pick = self.pick
        self.dtype = pick("float16", "float16", "bfloat16", "float32")
        self.target = attrs.evolve(as_target(pick(*TARGETS)), sms=pick(1, 1, 8, 64))
        groups = pick(1, 2)
        self.sizes = {"b": pick(1, 2), "h": groups * pick(1, 1, 2, 3), "g": groups}
        self.sizes |= {"i": pick(1, 2, 7, 33, 64, 70, 130), "j": pick(2, 13, 64, 65, 128, 150, 192)}
        if self.sizes["i"] < 8 and pick(True, False):
            self.sizes["j"] = pick(512, 600, 777)
        depth = pick(5, 16, 24, 32, 40, 64, 64, 80, 128, 160, 256)
        self.sizes |= {"d": depth, "e": pick(depth, depth, depth, 3, 48, 64)}
        if seed % 8 == 7 and (self.dtype == "float16" or self.target.shared_per_block > 2**17):
            self.sizes |= {"d": pick(24, 264, 320, 512, 576), "e": pick(260, 384, 512)}
        if tile:
            self.dtype, self.target = pick("float16", "bfloat16"), with_sms(pick("sm_100a", "sm_103a"), pick(1, 1, 16))
            self.sizes |= {"i": pick(7, 70, 130, 270), "j": pick(13, 65, 256, 384, 300, 520, 1100)}
            self.sizes |= {"d": pick(64, 64, 128, 56), "e": pick(64, 64, 128, 120)}
            self.sizes |= {"b": 1, "h": groups} if self.sizes["i"] * self.sizes["j"] > 50_000 else {}
        self.shape = {k: te.var(k) if k in "bij" and self.random.random() < 0.2 else n for k, n in self.sizes.items()}
        self.tensors, self.inputs = [], {}
        self.grid = np.ix_(*(range(self.sizes[letter]) for letter in "bhij"))

    @property
    def has_whole_pages(self):
        return isinstance(self.shape["j"], int) and isinstance(self.shape["b"], int) and self.shape["j"] % 128 == 0

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def given(self, name, shape, array):
        self.tensors.append(te.placeholder(tuple(shape), array.dtype.name, name))
        self.inputs[name] = np.ascontiguousarray(array)
        return self.tensors[-1]

    def data(self, name, letters, draw, dtype):
        array = np.asarray(draw(size=[self.sizes[letter] for letter in letters])).astype(dtypes.to_numpy(dtype))
        return self.given(name, (self.shape[letter] for letter in letters), array), array.astype(float)

    def operand(self, name, letters, lengths=None):
        """A reader by (batch, head, position, element), and its values. Slots past `lengths` hold NaN."""
        values = self.random.normal(size=[self.sizes[x] for x in letters]).astype(dtypes.to_numpy(self.dtype))
        stored = values.copy()
        for sequence, length in enumerate(() if lengths is None else lengths):
            stored[sequence, :, max(length, 0) :] = np.nan
        if name != "q" and self.random.random() < 0.2 and (not self.tile or self.has_whole_pages):
            return self.paged(name, stored), values.astype(float)
        order = [
            "bhsd".index(letter) for letter in self.pick(*(each for each in LAYOUTS if each[3] == "d" or not self.tile))
        ]
        tensor = self.given(name, (self.shape[letters[d]] for d in order), stored.transpose(order))
        if self.random.random() < 0.15 and (name == "q" or not self.tile):
            return lambda *i: -tensor[[i[d] for d in order]], -values.astype(float)
        return lambda *i: tensor[[i[d] for d in order]], values.astype(float)

    def paged(self, name, stored):
        (batch, heads, length, size), page = stored.shape, 128 if self.tile else self.pick(4, 16, 128)
        table = self.random.permutation(batch * -(-length // page)).reshape(batch, -1).astype("int32")
        pool = np.full((table.size, page, heads, size), np.nan, stored.dtype)
        pool[table[:, np.arange(length) // page], np.arange(length) % page] = stored.transpose(0, 2, 1, 3)
        pages = self.given(name, pool.shape, pool)
        places = self.given(f"{name}_table", (self.shape["b"], table.shape[1]), table)
        return lambda b, h, j, d: pages[places[b, j // page], j % page, h, d]

    def conditions(self):
        """Functions of (b, h, i, j) that say whether a key is seen, each with its values; and any lengths."""
        (b, _, i, j), found, lengths = self.grid, [], None
        as_type = self.pick(lambda index: index, lambda index: index.astype("int64"))
        if self.random.random() < 0.08:  # a block of keys that all lie ahead
            return [(lambda b, h, i, j: j.astype("int64") + 130 <= i.astype("int64"), j + 130 <= i)], None
        for kind in self.random.permutation(8)[: self.pick(0, 1, 1, 2)]:
            if kind < 2:
                shift = self.pick(0, -3, self.sizes["j"] - self.sizes["i"])
                found.append((lambda b, h, i, j, shift=shift: as_type(j) <= as_type(i) + shift, j <= i + shift))
            elif kind == 2:
                width = self.pick(1, 20, 70)
                windows = (
                    lambda b, h, i, j, w=width: te.abs(i - j) < w,
                    lambda b, h, i, j, w=width: ~(te.abs(i.astype("int64") - j.astype("int64")) >= w),
                )
                found.append((windows[width == 20], abs(i - j) < width))
            elif kind == 3:
                found.append((lambda b, h, i, j: i // 16 == j // 32, i // 16 == j // 32))
            elif kind == 4:
                draw = lambda size: self.random.integers(-1, self.sizes["j"] + 2, size)  # noqa: E731
                used, lengths = self.data("used", "b", draw, self.pick("int32", "int64"))
                found.append((lambda b, h, i, j, used=used: j < used[b], j < lengths[b]))
            elif kind == 5:
                keep, flags = self.data("keep", "bij", lambda size: self.random.random(size) < 0.7, "bool")
                found.append((lambda b, h, i, j, keep=keep: keep[b, i, j], flags[b, i, j] != 0))
            elif kind == 6:
                found.append(self.by_timestamps())
            else:
                found.append((lambda b, h, i, j: (i + j) % 3 != 0, (i + j) % 3 != 0))
        return found, None if lengths is None else lengths.astype(int)

    def by_timestamps(self):
        """In milliseconds, in nanoseconds, or so late that they wrap."""
        (b, _, i, j), now = self.grid, self.pick(17 * 10**11, 17 * 10**11, 17 * 10**17, 2**63 - 30_000)
        starts = np.full(self.sizes["b"], now, "int64")
        times = starts[0] + self.random.integers(0, 1000 * self.sizes["j"], self.sizes["i"])
        start, asked = self.given("start", [self.shape["b"]], starts), self.given("asked", [self.shape["i"]], times)
        return lambda b, h, i, j: start[b] + j.astype("int64") * 1000 <= asked[i], starts[b] + j * 1000 <= times[i]

    def modification(self, is_filled):
        """A function of (score, b, h, i, j), and the same on the array of scores. A fill may follow it."""
        _, h, i, j = self.grid
        kind = self.pick("none", "none", "alibi", "cap", "bias", "flag", *["padded rows"] * 4 * is_filled)
        if self.tile and kind == "none" and self.pick(True, False):  # so that the results must be rescaled
            climb, climbs = self.data("climb", "i", lambda size: self.random.integers(0, 3, size) / 32, "float32")
            return lambda s, b, h, i, j: s + climb[i] * j, lambda s: s + climbs[i] * j
        if kind == "flag":
            self.tensors.append(flag := te.scalar("flag", "bool"))
            self.inputs["flag"] = is_set = self.pick(True, False)
            return lambda s, *_: s * te.select(flag, te.const(0.5, "float32"), 1), lambda s: s * (0.5 if is_set else 1)
        if kind == "padded rows":
            draw = lambda size: np.where(self.random.random(size) < 0.3, -np.inf, 0)  # noqa: E731
            bias, biases = self.data("padding", "i", draw, "float32")
            return lambda s, b, h, i, j: s + bias[i], lambda s: s + biases[i]
        if kind == "alibi":
            slope, slopes = self.data("slope", "h", lambda size: self.random.random(size) / 64, "float32")
            return lambda s, b, h, i, j: s + slope[h] * (j - i), lambda s: s + slopes[h] * (j - i)
        if kind == "bias":
            bias, biases = self.data("bias", "hij", self.random.normal, self.dtype)
            return lambda s, b, h, i, j: s + bias[h, i, j], lambda s: s + biases[h, i, j]
        return (
            (lambda s, *_: te.tanh(s / 2) * 2, lambda s: np.tanh(s / 2) * 2)
            if kind == "cap"
            else (lambda s, *_: s,) * 2
        )

    def build(self):
        """The module, its expected result, and how far the result may be from that."""
        shape, share = self.shape, self.sizes["h"] // self.sizes["g"]
        conditions, lengths = self.conditions()
        hiding = self.pick("select", "add", "finite", "finite", "where") if conditions else "none"
        lengths = None if hiding == "finite" else lengths
        (q, qs), (k, ks), (v, vs) = (
            self.operand("q", "bhid"),
            self.operand("k", "bgjd", lengths),
            self.operand("v", "bgje", lengths),
        )
        root, dots_type = self.sizes["d"] ** 0.5, self.pick("float32", "float32", self.dtype)
        divides, zero_if_empty = self.pick(True, False), self.pick(True, False)
        modify, modified = self.modification(is_filled=hiding == "finite" and not divides)

        def seen(*at):
            return functools.reduce(operator.and_, (condition(*at) for condition, _ in conditions))

        def where(*at):
            return {"where": seen(*at)} if hiding == "where" else {}

        def score(*at):
            dot = dots[at].astype("float32")
            value = modify(dot / root if divides else dot * (1 / root), *at)
            if hiding == "finite" and divides:
                return value + (1 - seen(*at).astype("float32")) * -1e30
            if hiding == "add":
                return value + te.select(seen(*at), te.const(0, "float32"), -np.inf)
            return (
                value
                if hiding in ("none", "where")
                else te.select(seen(*at), value, -1e30 if hiding == "finite" else -np.inf)
            )

        def weight(*at):
            quotient = powers[at] / total[at[:3]]
            return (te.select(peak[at[:3]] == -np.inf, 0, quotient) if zero_if_empty else quotient).astype(weight_type)

        d, j, weight_type = (
            te.reduce_axis(shape["d"]),
            te.reduce_axis(shape["j"]),
            self.pick(self.dtype, self.dtype, self.dtype if self.tile else "float32"),
        )
        square = tuple(shape[letter] for letter in "bhij")
        dots = te.compute(
            square, lambda b, h, i, j: te.sum(q(b, h, i, d).astype(dots_type) * k(b, h // share, j, d), d), "dots"
        )
        scores = te.compute(square, score, "scores")
        peak = te.compute(square[:3], lambda *at: te.max(scores[(*at, j)], j, **where(*at, j)), "peak")
        powers = te.compute(square, lambda *at: te.exp(scores[at] - peak[at[:3]]), "powers")
        total = te.compute(square[:3], lambda *at: te.sum(powers[(*at, j)], j, **where(*at, j)), "total")
        weights = te.compute(square, weight, "weights")
        y = te.compute(
            (*square[:3], shape["e"]),
            lambda b, h, i, e: te.sum(weights[b, h, i, j] * v(b, h // share, j, e), j, **where(b, h, i, j)),
            "mixed",
        )

        visible = np.ones([self.sizes[letter] for letter in "bhij"], bool)
        for _, values in conditions:
            visible &= values
        self.sees_a_key = visible.any()
        exact = qs @ ks.repeat(share, 1).swapaxes(2, 3) / root
        logits = np.where(visible, modified(exact), -1e30)
        is_empty = np.isneginf(logits).all(-1) if hiding == "finite" else ~visible.any(-1)
        logits[is_empty] = 0
        shares = np.exp(logits - logits.max(-1, keepdims=True))
        want = shares / shares.sum(-1, keepdims=True) @ vs.repeat(share, 1)
        want[is_empty] = 0 if zero_if_empty or hiding == "where" else np.nan
        y, want = self.epilogue(y.astype(self.dtype), want)
        tolerance = abs(vs).max() * (2 * EPSILON[self.dtype] + abs(exact).max() * EPSILON[dots_type])
        return te.function([*self.tensors, y]), want, tolerance

    def epilogue(self, y, want):
        kind = self.pick("none", "merge", "merge", "gate", "pad", "transpose")
        if kind == "merge":
            merged = ops.reshape(ops.transpose(y, (0, 2, 1, 3)), (y.shape[0], y.shape[2], y.shape[1] * y.shape[3]))
            return merged, want.transpose(0, 2, 1, 3).reshape(len(want), want.shape[2], -1)
        if kind == "gate":
            gate, gates = self.data("gate", "hie", self.random.random, self.dtype)
            return y * gate, want * gates
        if kind == "pad":
            widths = [(0, 0), (0, 0), (1, 2), (0, 0)]
            return ops.pad(y, widths), np.pad(want, widths)
        return (ops.transpose(y, (0, 1, 3, 2)), want.swapaxes(2, 3)) if kind == "transpose" else (y, want)


def check(seed, device, tile=None):
    case = Case(seed, tile)
    module, want, tolerance = case.build()
    schedule = ls.apply_default_schedule(module, case.target, rules=[ls.rules.Attention(_tile=tile), *UNFUSED])
    dims = {letter: size for letter, size in case.sizes.items() if not isinstance(case.shape[letter], int)}
    story = f"seed {seed}\n{schedule.explain(dims)}"
    # A mask that provably hides every key leaves no first product to fuse.
    assert set(rules_of(schedule, dims)) == {"Attention"} or not case.sees_a_key, story
    (got,) = ls.compile_and_run(schedule, case.inputs | dims, device=device).values()
    np.testing.assert_allclose(got.astype(float), want, rtol=0, atol=tolerance, err_msg=story)


if __name__ == "__main__":
    campaign(check)
