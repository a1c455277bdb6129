"""Reductions over the keys that one pass can keep up, each as a formula in what an online softmax ends with.

That is a row's greatest score, its total of `exp(score - greatest)`, and the mean of the values under those weights.
Any maximum of a rising line in the score follows from the first. Any sum of `exp(line)` times what is the same all
along the row follows from the first two. No spelling is matched whole: a softmax is the case where the formula cancels.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial, reduce

import attrs
import ml_dtypes

from lightsched.analysis.group import Definition, inline
from lightsched.analysis.index.addresses import at, long_axes
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.simplify import conjuncts, simplify
from lightsched.analysis.index.vectors import varies
from lightsched.analysis.match.masks import Literal, all_hold, literals, needed_for_weight
from lightsched.ir import dtypes
from lightsched.ir.dtypes import HALVES
from lightsched.ir.expr import TRUE, Buffer, Expr, binary, call, cast, const, less, select, slot, unary
from lightsched.ir.function import Stage
from lightsched.ir.traverse import loads_in, postorder, replace, rewrite, substitute

FLOATS = ("float32", *HALVES)
ROW_MAX, ROW_TOTAL, MEAN = (slot(name, "float32") for name in ("row maximum", "row total", "weighted mean"))
KEEPS_A_KEY = slot("whether the masks on a row's weights keep any", dtypes.BOOL)
_POWERS = slot("sum of the powers", "float32")
_SCORE = slot("score", "float32")
_ANY_SHIFT = slot("maximum of hidden scores too", "float32")  # which no kernel knows, so it has to cancel
_ZERO, _LOWEST = const(0, "float32"), const(-math.inf, "float32")
_IS_EMPTY = binary("eq", ROW_MAX, _LOWEST)
_KEEPS_NONE = unary("not", KEEPS_A_KEY)
_MOST_SINKS = 8


class Unmatched(Exception):
    """The stages are not what one pass over the keys can compute."""


def require(condition: object) -> None:
    if not condition:
        raise Unmatched


def unrounded(expr: Expr) -> Expr:
    while expr.op == "cast" and expr.dtype in FLOATS and expr.args[0].dtype in FLOATS:
        expr = expr.args[0]
    return expr


def unwidened(expr: Expr) -> Expr:
    return expr.args[0] if expr.op == "cast" and expr.dtype == "float32" and expr.args[0].dtype in HALVES else expr


def is_number(expr: Expr, number: float) -> bool:
    return (expr := unrounded(expr)).op == "const" and expr.value == number


def is_power(expr: Expr) -> bool:
    """An exponential, in any constant base above 1."""
    if expr.op == "pow":
        return (base := unrounded(expr.args[0])).op == "const" and 1 < base.value < math.inf
    return expr.op in ("exp", "exp2")


def _wide(expr: Expr) -> Expr:
    require(expr.dtype in FLOATS)
    return cast(expr, "float32")


@attrs.frozen
class _Line:
    """`formula`, which is `slope * score` plus what is the same all along a row."""

    score: Expr
    slope: float = 1.0
    formula: Expr = _SCORE


@attrs.frozen
class Weight:
    """A term of a sum over the keys: a power, times what depends on the row alone, times what depends on no score."""

    power: _Line  # its formula is the exponential, and its slope that of the natural logarithm
    formula: Expr = _POWERS  # the sum of the terms, given that of the powers, if there were no `kept` and `gates`
    kept: tuple[Literal, ...] = ()  # without which a key's term is 0
    gates: tuple[Expr, ...] = ()  # factors that change from key to key
    types: frozenset[str] = frozenset()  # that it is rounded to


class Row:
    """The reductions over one row of scores, as an element of the second product sees them.

    With `hides_masked_keys`, a mask on the powers that every sum has is taken for one on the scores.
    """

    def __init__(
        self,
        key: Expr,
        summed: Expr,
        products: Collection[Buffer],
        reductions: Mapping[Buffer, Stage],
        definitions: Mapping[Buffer, Definition],
        hides_masked_keys: bool = False,
    ) -> None:
        self.hides_masked_keys = hides_masked_keys
        self.factors_of_totals: list[Expr] = []  # left out, so each must be 1 wherever a key is seen
        self.key, self.summed, self.products = key, summed, products
        self.reductions, self.definitions = reductions, definitions
        self.values: dict[Expr, Expr] = {}  # of the loads of `reductions`
        self._totals: set[Expr] = set()  # those values that are just ROW_TOTAL, unless the row is empty

    def reads(self, *roots: Expr) -> bool:
        return any(load.value in self.products or load.value in self.reductions for load in loads_in(roots))

    def products_in(self, root: Expr) -> list[Expr]:
        return [load for load in loads_in([root]) if load.value in self.products]

    def weigh(self, term: Expr) -> Weight:
        """Takes the second product's weights apart, which settles `score` for all the other reductions."""
        weight = self._weight(term)
        self._written, self._slope = weight.power.score, weight.power.slope
        self.score = self._written
        if not math.isclose(self._slope, 1, rel_tol=1e-7):
            self.score = _wide(self.score) * const(self._slope, "float32")
        # TVM's causal mask zeroes the hidden scores and then their exponentials, which is to make the scores -inf.
        choice, self._zeroed = unrounded(self.score), set[Literal]()
        is_zeroed = choice.op in ("if", "select") and is_number(choice.args[2], 0)
        if is_zeroed and {*literals(choice.args[0])} == {*weight.kept} and not self.reads(choice.args[0]):
            self._zeroed = {*weight.kept}
            self.score = select(choice.args[0], choice.args[1], const(-math.inf, choice.dtype))
        elif self.hides_masked_keys:
            require(weight.kept and not self.reads(*(condition for condition, _ in weight.kept)))
            self._zeroed = {*weight.kept}
            self.score = select(all_hold(weight.kept), self.score, const(-math.inf, self.score.dtype))
        self._hiding = {*needed_for_weight(self.score), *literals(self.summed)}
        self.masks_on_weights = weight.kept
        kept = tuple(each for each in weight.kept if not self._is_implied(each))
        require(not self.reads(*(condition for condition, _ in kept)))
        return attrs.evolve(weight, kept=kept)

    def result(self, weight: Weight) -> tuple[Expr, bool]:
        """The second product as a formula in MEAN, and whether that must be 0 for a row with no key, not NaN."""
        power = self._at_peak(weight.power)
        formula = self._formula(weight)

        def cancel(part: Expr) -> Expr:
            is_quotient = part.op == "div" and part.args[0] in (_POWERS, _zero_if_empty(_POWERS))
            return MEAN if is_quotient and unrounded(part.args[1]) in self._totals else part

        if self._is_level(power) and not varies(cancelled := rewrite(formula, cancel), _POWERS):
            formula, is_zero_if_empty = cancelled, False
            while formula is not (bare := replace(formula, {_zero_if_empty(MEAN): MEAN})):
                formula, is_zero_if_empty = bare, True
            if formula is not MEAN and self.summed is not TRUE:
                formula = _zero_if_empty(formula)
        else:
            formula, is_zero_if_empty = self._summed(substitute(formula, {_POWERS: MEAN * (ROW_TOTAL * power)})), True
        require(not varies(formula, _ANY_SHIFT))
        return formula, is_zero_if_empty

    def with_any_masks(self, weight: Weight, result: Expr) -> Expr | None:
        """`result` holds if the weights are masked as the scores were. Other masks may keep a NaN, or drop them all."""
        conditions = [condition for condition, _ in self.masks_on_weights]
        if not conditions or self.reads(*conditions) or self._zeroed or self.summed is not TRUE:
            return None
        at_peak = {_SCORE: self._peak(weight.power), _POWERS: self._at_peak(weight.power)}
        each_weight = self._summed(substitute(self._resolved(weight.formula), at_peak))
        is_finite = binary("lt", unary("abs", ROW_MAX), const(math.inf, "float32"))
        return select(is_finite, result, select(binary("or", _IS_EMPTY, _KEEPS_NONE), each_weight, result))

    def _formula(self, weight: Weight) -> Expr:
        """At the row's peak, taking it that masks on the weights keep no key just where the row sees none."""
        return substitute(self._resolved(_masked_like_scores(weight.formula)), {_SCORE: self._peak(weight.power)})

    def exact_value(self, load: Expr) -> Expr:
        require(not varies(value := self.value(load), _ANY_SHIFT))
        return value

    def value(self, load: Expr) -> Expr:
        """An element of a reduction over this row."""
        if load not in self.values:
            require(not varies(load, self.key))
            self.values[load] = cast(self._reduce(load), load.dtype)
        return self.values[load]

    def terms(self, stage: Stage, indices: tuple[Expr, ...], is_own: bool = False) -> tuple[Expr, list[Expr]]:
        """A reduction's term for each key, and those for the columns that are joined on at either end: the sinks.

        If `is_own`, the indices are not yet those of this row.
        """
        assert stage.reduction is not None
        require(len(axes := long_axes(stage.reduction.axes)) == 1)
        more = simplify(axes[0].extent - self.key.extent)
        require(more.op == "const" and 0 <= more.value <= _MOST_SINKS)
        point = dict(zip(stage.axes, indices, strict=True))
        term, where = (inline(part, self.definitions) for part in (stage.values[0], stage.reduction.where))
        require(is_own or {*conjuncts(at(where, point | {axes[0]: self.key}))} == {*conjuncts(self.summed)})
        require(where is TRUE or not more.value)
        for ahead in range(more.value + 1):
            places = [const(i) if i < ahead else self.key.extent + i for i in range(more.value)]
            sinks = [self.settled(at(term, point | {axes[0]: place})) for place in places]
            if not any(map(self.products_in, sinks)):
                return self.settled(at(term, point | {axes[0]: self.key + ahead})), sinks
        raise Unmatched

    def settled(self, root: Expr) -> Expr:
        """With the branch of a concatenation that is taken, which for a symbolic length needs a proof."""

        def choose(part: Expr) -> Expr:
            if part.op == "if" and not part.args[0].has_load and any(s.op == "dim" for s in part.args[0].symbols):
                if NO_FACTS.proves(part.args[0]):
                    return part.args[1]
                if NO_FACTS.proves(simplify(unary("not", part.args[0]))):
                    return part.args[2]
            return part

        return simplify(rewrite(root, choose))

    def _reduce(self, load: Expr) -> Expr:
        stage = self.reductions[load.value]
        assert stage.reduction is not None
        (term, sinks), ops = self.terms(stage, load.args), stage.reduction.combiner.simple_ops
        require(ops in ([("max",), ("add",)] if load.dtype in FLOATS else [("or",), ("and",)]))
        op = "".join(ops or ())
        initial = at(
            inline(stage.reduction.initial[0], self.definitions), dict(zip(stage.axes, load.args, strict=True))
        )
        identity = {"max": -math.inf, "add": 0, "or": False, "and": True}[op]
        others = [self._resolved(each) for each in (*sinks, initial) if not is_number(each, identity)]
        if op == "max":
            line = self._line(term)
            value = self._at_peak(line, is_exact=False)
            value = substitute(value, {ROW_MAX: _ANY_SHIFT}) if self._zeroed else value
        elif op == "add":
            weight = self._weight(term)
            masks = [cast(all_hold([each]), "float32") for each in weight.kept if not self._is_implied(each)]
            require(self._zeroed <= {*weight.kept} and not self.reads(*masks))
            self.factors_of_totals += [*masks, *weight.gates]
            require(math.isclose(weight.power.slope * self._ratio(weight.power), 1, rel_tol=1e-6))
            power = self._at_peak(weight.power)
            value = self._summed(substitute(self._formula(weight), {_POWERS: ROW_TOTAL * power}))
            is_bare = _masked_like_scores(weight.formula) in (_POWERS, _zero_if_empty(_POWERS))
            if not others and is_bare and self._is_level(power):
                self._totals.add(value)
        else:
            (condition, truth), *rest = literals(term, op == "or")
            require(not rest and not self._zeroed and self._says_is_seen((condition, truth)))
            value = unary("not", _IS_EMPTY) if op == "or" else _IS_EMPTY
        return reduce(partial(binary, op), (cast(each, value.dtype) for each in others), value)

    def _summed(self, total: Expr) -> Expr:
        """A sum over no keys, or over an empty range of its own, is 0 whatever its terms would be."""
        has_keys = simplify(less(0, self.key.extent))
        return select(has_keys, total, _ZERO) if self.summed is TRUE else _zero_if_empty(total)

    def _resolved(self, root: Expr) -> Expr:
        """What is the same all along the row, with formulas for the reductions that it reads."""
        require(not self.products_in(root))
        values = {load: self.value(load) for load in loads_in([root]) if load.value in self.reductions}

        def tidy(part: Expr) -> Expr:
            if part.op == "eq" and unrounded(part.args[0]) is ROW_MAX and is_number(part.args[1], -math.inf):
                return _IS_EMPTY
            if part.op == "select" and part.args[0] is unary("not", _IS_EMPTY):
                return select(_IS_EMPTY, part.args[2], part.args[1])
            return part

        return rewrite(replace(root, values), tidy)

    def _ratio(self, line: _Line, is_exact: bool = True) -> float:
        """Of a line's score to the row's. Rounding keeps the order, so a maximum may be of scores rounded otherwise."""
        if line.score is self._written or (not is_exact and unrounded(line.score) is unrounded(self._written)):
            return 1 / self._slope
        (own, factor), (written, scale) = _without_scale(line.score), _without_scale(self._written)
        require(own is written)
        return factor / scale / self._slope

    def _peak(self, line: _Line, is_exact: bool = True) -> Expr:
        ratio = self._ratio(line, is_exact)
        return ROW_MAX if math.isclose(ratio, 1, rel_tol=1e-7) else ROW_MAX * const(ratio, "float32")

    def _at_peak(self, line: _Line, is_exact: bool = True) -> Expr:
        return substitute(self._resolved(line.formula), {_SCORE: self._peak(line, is_exact)})

    def _is_level(self, power: Expr) -> bool:
        """Whether the greatest power is 1, so that their total neither overflows nor underflows."""
        # TVM starts a maximum from the lowest finite number, which changes nothing.
        lowest = float(ml_dtypes.finfo(dtypes.to_numpy(self._written.dtype)).min)
        terms: dict[Expr, float] = Counter()  # type: ignore[assignment]
        pending = [(power.args[-1], 1.0)]
        while pending:
            part, factor = pending.pop()
            part, scale = _without_scale(unrounded(part))
            part, factor = unrounded(part), factor * scale
            if part.op in ("add", "sub"):
                pending += [(part.args[0], factor), (part.args[1], factor if part.op == "add" else -factor)]
            elif part.op == "max" and part.args[1].op == "const" and part.args[1].value <= lowest:
                pending.append((part.args[0], factor))
            else:
                terms[ROW_MAX if part is _ANY_SHIFT else part] += factor
        return all(abs(factor) < 1e-6 for factor in terms.values())

    def _is_implied(self, literal: Literal) -> bool:
        """Whether every key with a weight meets it."""
        return literal in self._hiding or self._says_is_seen(literal)

    def _says_is_seen(self, literal: Literal) -> bool:
        condition, truth = literal
        if (condition.op, truth) not in (("eq", False), ("ne", True), ("lt", True)):
            return False
        lowest, score = condition.args if condition.op == "lt" else condition.args[::-1]
        return is_number(lowest, -math.inf) and unrounded(score) is unrounded(self._written)

    def _line(self, expr: Expr) -> _Line:
        require(expr.dtype in FLOATS and self.products_in(expr))
        if not any(load.value in self.reductions for load in loads_in([expr])):
            return _Line(unwidened(expr))
        if expr.op == "cast":
            return self._line(expr.args[0])
        require(expr.op in ("add", "sub", "mul", "div"))
        is_swapped = expr.op in ("add", "mul") and not self.products_in(expr.args[0])
        inner, other = expr.args[::-1] if is_swapped else expr.args
        require(not varies(other, self.key))
        line, scale = self._line(inner), 1.0
        if expr.op in ("mul", "div"):
            require(other.op == "const" and 0 < other.value < math.inf)
            scale = other.value if expr.op == "mul" else 1 / other.value
        return _Line(line.score, line.slope * scale, binary(expr.op, line.formula, _wide(other)))

    def _weight(self, term: Expr) -> Weight:
        require(term.dtype in FLOATS)
        if term.op == "cast":
            inner = self._weight(term.args[0])
            return attrs.evolve(inner, types=inner.types | {term.dtype})
        if is_power(term):
            line, base = self._line(term.args[-1]), [_wide(unrounded(each)) for each in term.args[:-1]]
            slope = line.slope * (1 if term.op == "exp" else math.log(base[0].value if base else 2))
            return Weight(_Line(line.score, slope, call(term.op, *base, line.formula)))
        if term.op == "abs":
            inner = self._weight(term.args[0])
            require(_masked_like_scores(inner.formula) in (_POWERS, _zero_if_empty(_POWERS)) and not inner.gates)
            return inner
        if term.op in ("if", "select"):
            return self._chosen(*term.args)
        require(term.op in ("mul", "div"))
        op, (scored, other) = term.op, term.args
        if op == "mul" and not self.products_in(scored):
            scored, other = other, scored
        if op == "mul" and (inverse := unrounded(other)).op == "div" and is_number(inverse.args[0], 1):
            op, other = "div", inverse.args[1]
        flag = unrounded(other)
        if self.hides_masked_keys and op == "mul" and flag.op == "cast" and flag.args[0].dtype == dtypes.BOOL:
            return self._chosen(flag.args[0], scored, const(0, scored.dtype))
        weight = self._weight(scored)
        if not varies(other, self.key):
            return attrs.evolve(weight, formula=binary(op, weight.formula, _wide(other)))
        require(not self.reads(other))
        gate = _wide(other) if op == "mul" else binary("div", const(1, "float32"), _wide(other))
        return attrs.evolve(weight, gates=(*weight.gates, gate))

    def _chosen(self, condition: Expr, then: Expr, otherwise: Expr) -> Weight:
        truth = bool(self.products_in(then))
        shown, filling = (then, otherwise) if truth else (otherwise, then)
        weight = self._weight(shown)
        formula, kept = weight.formula, list(weight.kept)
        for literal in literals(condition, truth):
            test = self._test_of_weight(literal)
            if test == "is finite":
                continue
            require(is_number(filling, 0))
            if test == "is a number":
                whole = substitute(
                    self._weight(literal[0].args[0]).formula, {_POWERS: ROW_TOTAL * weight.power.formula}
                )
                require(self._weight(literal[0].args[0]).power == weight.power)
                formula = select(binary("ne", whole, whole), _ZERO, formula)
            elif varies(literal[0], self.key):
                formula = select(_KEEPS_NONE, _ZERO, formula)
                kept.append(literal)
            else:
                formula = select(literal[0], *((formula, _ZERO) if literal[1] else (_ZERO, formula)))
        return attrs.evolve(weight, formula=formula, kept=tuple(kept))

    def _test_of_weight(self, literal: Literal) -> str | None:
        """What `nan_to_num` asks. Normalised weights are never infinite, and one NaN leaves the others NaN or 0."""
        condition, truth = literal
        if (condition.op, truth) not in (("eq", False), ("eq", True), ("ne", False), ("ne", True)):
            return None
        tested, other = condition.args
        is_infinite = other.op == "const" and abs(other.value) == math.inf and truth == (condition.op == "ne")
        is_own = other is tested and truth == (condition.op == "eq")
        tested = tested.args[0] if is_infinite and tested.op == "abs" else tested
        if not (is_infinite or is_own) or not self.products_in(tested):
            return None
        if not any(load.value in self.reductions for load in loads_in([tested])):
            return None
        weight = self._weight(tested)
        steps = postorder([weight.formula], lambda part: varies(part, _POWERS))
        is_scaled = any(part.op == "mul" and varies(part, _POWERS) for part in steps)
        sums = [self.reductions.get(load.value) for load in loads_in([weight.formula, weight.power.formula])]
        has_total = any(each and each.reduction and each.reduction.combiner.simple_ops == ("add",) for each in sums)
        require(has_total and not is_scaled and not weight.gates)
        return "is finite" if is_infinite else "is a number"


def _zero_if_empty(value: Expr) -> Expr:
    return value if value.op == "select" and value.args[:2] == (_IS_EMPTY, _ZERO) else select(_IS_EMPTY, _ZERO, value)


def _masked_like_scores(formula: Expr) -> Expr:
    def as_empty(part: Expr) -> Expr:
        return _zero_if_empty(part.args[2]) if part.op == "select" and part.args[0] is _KEEPS_NONE else part

    return rewrite(formula, as_empty)


def _without_scale(expr: Expr) -> tuple[Expr, float]:
    """A value and the positive constant that `expr` is so many times."""
    scale = 1.0
    while expr.op in ("mul", "div"):
        inner, factor = expr.args[::-1] if expr.op == "mul" and expr.args[0].op == "const" else expr.args
        if factor.op != "const" or not 0 < factor.value < math.inf:
            break
        expr, scale = unwidened(inner), scale * (factor.value if expr.op == "mul" else 1 / factor.value)
    return expr, scale
