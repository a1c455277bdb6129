"""Random departures from the textbook's attention, each in several spellings, against NumPy in float64.

A spelling is written once, over `xp`, which is either the builder or NumPy. So the oracle is the formula as written.
`cd tests && python -m generators.random_attention_forms 0 500` runs a long campaign.
"""

import functools
import operator

import numpy as np
from attention_cases import UNFUSED, with_sms
from generators.random_attention import EPSILON, Case
from kernel_cases import campaign, rules_of

import lightsched as ls
from lightsched import ops, te
from lightsched.kernels.attention.wgmma import WgmmaAttentionTile


def _each(function):
    """`function` of every element of tensors, which are broadcast, and of numbers."""

    def apply(*operands):
        tensors = [each for each in operands if isinstance(each, te.Tensor)]
        shape = [next((t.shape[d] for t in tensors if not _is_one(t.shape[d])), 1) for d in range(4)]

        def read(x, index):
            if not isinstance(x, te.Tensor):
                return x
            return x[[0 if _is_one(size) else i for size, i in zip(x.shape, index, strict=True)]]

        return te.compute(shape, lambda *index: function(*(read(each, index) for each in operands)))

    return staticmethod(apply)


def _is_one(size):
    return isinstance(size, int) and size == 1


class Stages:
    exp, exp2, log, maximum, where = map(_each, (te.exp, te.exp2, te.log, te.maximum, te.select))
    is_infinite, is_nan = _each(lambda x: te.abs(x) == np.inf), _each(lambda x: x != x)
    max, sum = (staticmethod(functools.partial(each, axis=3, keepdims=True)) for each in (ops.max, ops.sum))

    def __init__(self, dtype):
        self.dtype = dtype

    def beside(self, scores, sinks, is_first):
        column = te.compute((*scores.shape[:3], 1), lambda b, h, i, _: sinks[0, h, 0, 0])
        return ops.concat([column, scores][:: 1 if is_first else -1], 3)

    def part(self, both, first, keys):
        return te.compute((*both.shape[:3], keys), lambda b, h, i, j: both[b, h, i, j + first])

    def mix(self, weights, v):
        (read, columns), rounded, j = v, weights.astype(self.dtype), te.reduce_axis(weights.shape[3])
        return te.compute(
            (*weights.shape[:3], columns),
            lambda b, h, i, e: te.sum(rounded[b, h, i, j].astype("float32") * read(b, h, j, e), j),
        )


class Arrays:
    exp, exp2, log, maximum, is_infinite, is_nan = np.exp, np.exp2, np.log, np.maximum, np.isinf, np.isnan
    where, mix = staticmethod(np.where), np.matmul
    max, sum = (staticmethod(functools.partial(each, axis=3, keepdims=True)) for each in (np.max, np.sum))

    def beside(self, scores, sinks, is_first):
        return np.concatenate([np.broadcast_to(sinks, (*scores.shape[:3], 1)), scores][:: 1 if is_first else -1], 3)

    def part(self, both, first, keys):
        return both[..., first : first + keys]


def logsumexp(xp, s):
    peak = xp.where(xp.is_infinite(peak := xp.max(s)), 0, peak)
    return xp.log(xp.sum(xp.exp(s - peak))) + peak


def softmax(xp, s, spelling):
    if spelling == "logsumexp":
        return xp.exp(s - logsumexp(xp, s))
    if spelling == "shifted twice":
        s = s - xp.max(s)
    shifted = s - xp.max(s)
    powers = xp.exp2(shifted * float(np.log2(np.e))) if spelling == "base 2" else xp.exp(shifted)
    if spelling == "log_softmax":
        return xp.exp(shifted - xp.log(xp.sum(powers)))
    return powers * (1 / xp.sum(powers)) if spelling == "reciprocal" else powers / xp.sum(powers)


SOFTMAXES = ["quotient", "reciprocal", "base 2", "shifted twice", "logsumexp", "log_softmax"]
NORMALISATIONS = ["softmax", "softmax", "first column", "last column", "denominator", "rescaled", "after", "never"]
NORMALISATIONS += ["masked total"]
CHANGES = ["none", "none", "by head", "hidden again", "other mask", "times a mask", "nan_to_num"]
STATISTICS = {
    "logsumexp": logsumexp,
    "maximum": lambda xp, s: xp.max(s),
    "total": lambda xp, s: xp.sum(xp.exp(s - xp.max(s))),
}


class FormCase(Case):
    def __init__(self, seed, tile=None):
        super().__init__(seed, tile)
        self.suits_wgmma = seed % 3 == 2 and not tile
        if self.suits_wgmma:
            self.dtype, self.target = self.pick("float16", "bfloat16"), with_sms("sm_90a", self.pick(1, 1, 16))
            sizes = {"b": 1, "i": self.pick(70, 100), "j": self.pick(65, 150, 520), "d": 64, "e": self.pick(48, 64)}
            self.sizes |= sizes
            self.shape |= {letter: size for letter, size in sizes.items() if isinstance(self.shape[letter], int)}
            self.grid = np.ix_(*(range(self.sizes[letter]) for letter in "bhij"))

    def operand(self, name, letters):
        if not self.suits_wgmma:
            return super().operand(name, letters)
        tensor, values = self.data(name, letters, self.random.normal, self.dtype)
        return lambda *index: tensor[index], values

    def by_head(self, name, draw):
        tensor, values = self.data(name, "h", draw, "float32")
        return te.compute((1, self.shape["h"], 1, 1), lambda _, h, *__: tensor[h]), values.reshape(1, -1, 1, 1)

    def square(self, element):
        return te.compute([self.shape[letter] for letter in "bhij"], element)

    def product(self, suffix, depth):
        share, d = self.sizes["h"] // self.sizes["g"], te.reduce_axis(self.shape[depth])
        (q, qs), (k, ks) = self.operand(f"q{suffix}", f"bhi{depth}"), self.operand(f"k{suffix}", f"bgj{depth}")
        dots = self.square(lambda b, h, i, j: te.sum(q(b, h, i, d).astype("float32") * k(b, h // share, j, d), d))
        return dots, qs @ ks.repeat(share, 1).swapaxes(2, 3)

    def scores(self):
        """The scores and where they are seen, each as a tensor and as an array."""
        (dots, exact), scale = self.product("", "d"), self.sizes["d"] ** -0.5
        if self.sizes["d"] <= 128 and not self.tile and self.random.random() < 0.25:
            self.shape["r"] = self.sizes["r"] = self.pick(3, 8, 64)
            more, exact = (second := self.product("_rotary", "r"))[0], exact + second[1]
            dots = (dots + more) * scale if self.pick(True, False) else dots * scale + more * scale
        else:
            dots = dots * scale
        modify, modified = self.modification(is_filled=False)
        s, exact = self.square(lambda *at: modify(dots[at], *at)), modified(exact * scale)
        if self.random.random() < 0.25:
            chances = np.array([0.3, 0.3, self.sizes["j"] / 8, self.sizes["j"]])
            draw = lambda size: self.random.choice([np.inf, np.nan, -np.inf, 0], size, p=chances / chances.sum())  # noqa: E731
            extremes, values = self.data("extremes", "ij", draw, "float32")
            s, exact = self.square(lambda *at, s=s: s[at] + extremes[at[2:]]), exact + values
        conditions, visible = self.conditions()[0], np.ones(exact.shape, bool)
        for _, values in conditions:
            visible &= values
        seen = self.square(lambda *at: functools.reduce(operator.and_, (each(*at) for each, _ in conditions), True))
        self.sees_a_key, fill = visible.any(), self.pick(-np.inf, -np.inf, -(2.0**100))
        fill = -np.inf if self.normalisation == "masked total" else fill
        if conditions:
            s, exact = Stages.where(seen, s, fill), np.where(visible, exact, fill)
        return (s, exact), (seen, visible)

    def attend(self, xp, s, v, keys, sinks, heads, seen, other):
        normalisation, change = self.normalisation, self.change
        if normalisation.endswith("column"):
            is_first = normalisation == "first column"
            weights = xp.part(softmax(xp, xp.beside(s, sinks, is_first), self.softmax), int(is_first), keys)
        elif normalisation == "denominator":
            powers = xp.exp(s - (peak := xp.maximum(xp.max(s), sinks)))
            weights = powers / (xp.sum(powers) + xp.exp(sinks - peak))
        elif normalisation == "masked total":
            powers = xp.exp(s - xp.max(s)) * seen
            weights = powers / (xp.sum(powers) + 0.125)
        elif normalisation in ("after", "never"):
            weights = powers = xp.exp(s - xp.max(s))
        else:
            weights = softmax(xp, s, self.softmax)
        if change == "by head":
            weights = weights * heads
        elif change in ("hidden again", "other mask"):
            weights = xp.where(seen if change == "hidden again" else other, weights, 0)
        elif change == "times a mask":
            weights = weights * other
        elif change == "nan_to_num":
            weights = xp.where(xp.is_nan(weights), 0, weights)
        y = xp.mix(weights, v)
        if normalisation == "rescaled":
            y = y / (1 + xp.exp(sinks - logsumexp(xp, s)))
        return [
            y / xp.sum(powers) if normalisation == "after" else y,
            *(STATISTICS[each](xp, s) for each in self.wanted),
        ]

    def build(self):
        """The module, and for each of its results what is expected and how far it may be from that."""
        pick, share = self.pick, self.sizes["h"] // self.sizes["g"]
        self.softmax, self.normalisation = pick(*SOFTMAXES), pick(*NORMALISATIONS)
        self.change = pick(*CHANGES[: -1 if self.normalisation in ("after", "never", "masked total") else None])
        self.wanted = list(self.random.permutation(list(STATISTICS))[: pick(0, 0, 1, 1, 3)])
        (s, exact), (seen, visible) = self.scores()
        v, vs = self.operand("v", "bgje")
        sinks, sink_values = self.by_head("sinks", lambda size: self.random.choice([-2, 0, 3, 5, 200, -np.inf], size))
        heads, head_values = self.by_head("heads", self.random.random)
        flags, flag_values = self.data("dropped", "ij", lambda size: self.random.random(size) < 0.7, "bool")
        other, values = (
            self.square(lambda *at: flags[at[2:]]),
            (lambda b, h, j, e: v(b, h // share, j, e), self.shape["e"]),
        )
        y, *statistics = self.attend(Stages(self.dtype), s, values, self.shape["j"], sinks, heads, seen, other)
        with np.errstate(all="ignore"):
            given = self.sizes["j"], sink_values, head_values, visible, flag_values != 0
            want, *expected = self.attend(Arrays(), exact, vs.repeat(share, 1), *given)
            most = np.nanmax(Arrays.sum(np.exp(exact - Arrays.max(exact))), initial=1)
        y, want = self.epilogue(y.astype(self.dtype), want)
        tolerance = abs(vs).max() * 4 * EPSILON[self.dtype] * (most if self.normalisation == "never" else 1)
        tolerance *= np.nanmax(
            abs(want), initial=1
        )  # in a row of equal huge scores, `s - logsumexp` normalises nothing
        return te.function([*self.tensors, y, *statistics]), [(want, tolerance), *((each, 1e-4) for each in expected)]


def check(seed, device, tile=None):
    case = FormCase(seed, tile)
    module, expected = case.build()
    is_forced = case.suits_wgmma and "r" not in case.sizes  # keys in two parts are joined only for many rows
    rules = [ls.rules.Attention(_tile=WgmmaAttentionTile(64, 2) if is_forced else tile), *UNFUSED]
    schedule = ls.apply_default_schedule(module, case.target, rules=rules)
    dims = {letter: size for letter, size in case.sizes.items() if not isinstance(case.shape[letter], int)}
    story = f"seed {seed}: {case.softmax}, {case.normalisation}, {case.change}, {case.wanted}\n{schedule.explain(dims)}"
    assert set(rules_of(schedule, dims)) == {"Attention"} or not case.sees_a_key, story
    results = ls.compile_and_run(schedule, case.inputs | dims, device=device).values()
    for got, (want, tolerance) in zip(results, expected, strict=True):
        np.testing.assert_allclose(got.astype(float), want, rtol=1e-5, atol=tolerance, err_msg=story)


if __name__ == "__main__":
    campaign(check)
