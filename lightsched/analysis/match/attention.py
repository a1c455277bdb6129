"""Finds attention in plain stages: a product, a function of each score, a softmax, and a second product.

It errs towards finding none. Stages that only look alike are then computed one by one, as written.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

import attrs
import ml_dtypes

from lightsched.analysis.group import Definition, define, inline
from lightsched.analysis.index.addresses import at, long_axes
from lightsched.analysis.index.simplify import conjuncts
from lightsched.analysis.index.vectors import varies
from lightsched.analysis.match.contraction import factors_of
from lightsched.ir import dtypes
from lightsched.ir.dtypes import HALVES
from lightsched.ir.expr import TRUE, Buffer, Expr, axis, binary, cast, const, node, select, unary
from lightsched.ir.function import Stage
from lightsched.ir.traverse import loads_in, replace

_FLOATS = ("float32", *HALVES)
_LONGEST = 48  # stages from one product to the other
_MOST_PRODUCTS = 3  # that are tried as the source of one softmax
_MOST_FACTORS = 6


@attrs.frozen
class Attended:
    """`result[axes] = initial + sum over key of softmax(score) * value`, all over the result's axes and `key`.

    The expressions read what lies outside `stages`, and inline nothing else but constants.
    """

    stages: tuple[Stage, ...]  # from the first product to the second
    key: Expr
    dot: Expr  # the slot through which `score` reads the first product, unrounded and without its initial value
    term: Expr  # that it sums over `head_dim`
    head_dim: tuple[Expr, ...]
    score: Expr
    summed: Expr  # the keys that the softmax and the second product range over
    value: Expr
    weight_type: str  # the narrowest to which the function rounds the softmax
    is_zero_if_empty: bool  # a row whose scores are all -inf gives zeros, not NaN

    @property
    def result(self) -> Stage:
        return self.stages[-1]


def find_attention(stages: Sequence[Stage]) -> Iterator[Attended]:
    """Each attention among normalised stages. No two share a stage."""
    position = {stage: number for number, stage in enumerate(stages)}
    sums: dict[Buffer, tuple[Stage, ...]] = {}  # the latest that a buffer is an elementwise function of
    shifted: dict[Buffer, tuple[Stage, ...]] = {}  # the sums behind a maximum that it is such a function of
    constants: list[Stage] = []
    is_constant: set[Buffer] = set()
    taken: set[Stage] = set()

    def latest(table: dict[Buffer, tuple[Stage, ...]], stage: Stage) -> tuple[Stage, ...]:
        found = {each for buffer in stage.reads for each in table.get(buffer, ())}
        return tuple(sorted(found, key=position.__getitem__, reverse=True)[:_MOST_PRODUCTS])

    for stage in stages:
        output = stage.outputs[0]
        if stage.reduction is None:
            sums[output], shifted[output] = latest(sums, stage), latest(shifted, stage)
            if is_constant.issuperset(stage.reads) and not any(s.op == "axis" for s in stage.values[0].symbols):
                constants.append(stage)
                is_constant.add(output)
        elif _reduces_by(stage, "max"):
            shifted[output] = latest(sums, stage)
        elif _reduces_by(stage, "add") and stage.values[0].op in ("mul", "cast"):
            for first in latest(shifted, stage):
                between = _between(stages[position[first] : position[stage] + 1])
                if between and taken.isdisjoint(between) and (found := _Matcher(between, constants).match()):
                    taken.update(between)
                    yield found
                    break
            sums[output] = (stage,)


def _reduces_by(stage: Stage, op: str) -> bool:
    is_float = stage.outputs[0].dtype in _FLOATS
    return stage.reduction is not None and stage.reduction.combiner.simple_ops == (op,) and is_float == (op != "or")


def _between(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    """The stages on a path from the first to the last, or none if they cannot be a softmax between two sums."""
    reached, after = set(stages[0].outputs), [stages[0]]
    for stage in stages[1:]:
        if not reached.isdisjoint(stage.reads):
            reached.update(stage.outputs)
            after.append(stage)
    needed, found = set(stages[-1].outputs), []
    for stage in reversed(after):
        if not needed.isdisjoint(stage.outputs):
            needed.update(stage.reads)
            found.append(stage)
    return tuple(found[::-1]) if len(found) <= _LONGEST and sum(bool(s.reduction) for s in found) in (4, 5) else ()


def _unrounded(expr: Expr) -> Expr:
    while expr.op == "cast" and expr.dtype in _FLOATS and expr.args[0].dtype in _FLOATS:
        expr = expr.args[0]
    return expr


def _unwidened(expr: Expr) -> Expr:
    return expr.args[0] if expr.op == "cast" and expr.dtype == "float32" and expr.args[0].dtype in HALVES else expr


def _is(expr: Expr, number: float) -> bool:
    return (expr := _unrounded(expr)).op == "const" and expr.value == number


@attrs.frozen
class _Reduced:
    """A reduction over the keys, as one element of the result sees it."""

    term: Expr
    initial: Expr
    where: frozenset[Expr]


class _Matcher:
    def __init__(self, stages: tuple[Stage, ...], constants: Sequence[Stage]) -> None:
        self.stages = stages
        self.stage_of = {stage.outputs[0]: stage for stage in stages if stage.reduction}
        self.definitions: dict[Buffer, Definition] = {}
        needed = {buffer for stage in stages for buffer in stage.reads}
        for stage in reversed(constants):
            needed.update(stage.reads if stage.outputs[0] in needed else ())
        for stage in (*(each for each in constants if each.outputs[0] in needed), *stages):
            if stage.reduction is None:
                self.definitions[stage.outputs[0]] = define(stage, self.definitions)

    def match(self) -> Attended | None:
        result = self.stages[-1]
        assert result.reduction is not None
        if len(keys := long_axes(result.reduction.axes)) != 1:
            return None
        self.key = keys[0]
        factors = factors_of(inline(result.values[0], self.definitions), _MOST_FACTORS, whole=self._is_weight)
        weights = [factor for factor in factors if self._reads(factor)]
        self.summed = inline(result.reduction.where, self.definitions)
        if len(weights) != 1 or len(factors) == 1 or self._reads(self.summed, *result.reduction.initial):
            return None
        weight, types, guard = _peel(weights[0])
        score = self._score_of(weight, guard)
        products = [] if score is None else [load for load in loads_in([score]) if load.value in self.stage_of]
        if score is None or len(products) != 1 or not self._is_plain_product(products[0]):
            return None

        first = self.stages[0]
        assert first.reduction is not None
        head_dim = {old: axis(f"depth {old.value}", old.extent) for old in long_axes(first.reduction.axes)}
        point = dict(zip(first.axes, products[0].args, strict=True)) | head_dim
        dot = node("slot", "float32", (self.key,), "dot")
        initial = at(first.reduction.initial[0], point)
        product = cast(dot if _is(initial, 0) else dot + cast(initial, "float32"), first.outputs[0].dtype)
        return Attended(
            stages=self.stages,
            key=self.key,
            dot=dot,
            term=at(first.values[0], point),
            head_dim=tuple(head_dim.values()),
            score=cast(replace(score, {products[0]: product}), "float32"),
            summed=self.summed,
            value=reduce(Expr.__mul__, (factor for factor in factors if factor is not weights[0])),
            weight_type=next((dtype for dtype in ("bfloat16", "float16") if dtype in types), "float32"),
            is_zero_if_empty=guard is not None,
        )

    def _reads(self, *roots: Expr) -> list[Expr]:
        """The loads of what lies between the products, the first included."""
        return [load for load in loads_in(roots) if load.value in self.stage_of or load.value in self.definitions]

    def _is_weight(self, factor: Expr) -> bool:
        return _quotient(_unrounded(factor)) is not None and all(map(self._reads, _unrounded(factor).args))

    def _is_plain_product(self, load: Expr) -> bool:
        """Not a shifted one, in which each query has keys of its own."""
        first = self.stages[0]
        assert first.reduction is not None
        along = [index for index in load.args if varies(index, self.key)]
        is_shifted = any(s.op == "axis" and s is not self.key for index in along for s in index.symbols)
        return load.value == first.outputs[0] and first.reduction.where is TRUE and bool(along) and not is_shifted

    def _reduced(self, load: Expr, op: str) -> _Reduced | None:
        """What `load` is the reduction of, if it is one by `op` over just the result's keys."""
        stage = self.stage_of.get(load.value) if load.op == "load" else None
        if stage is None or stage.reduction is None or not _reduces_by(stage, op) or varies(load, self.key):
            return None
        axes = long_axes(stage.reduction.axes)
        if len(axes) != 1 or axes[0].extent is not self.key.extent:
            return None
        point = dict(zip(stage.axes, load.args, strict=True)) | {axes[0]: self.key}
        parts = stage.values[0], stage.reduction.initial[0], stage.reduction.where
        term, initial, where = (at(inline(part, self.definitions), point) for part in parts)
        found = _Reduced(term, _unrounded(initial), frozenset(conjuncts(where)))
        return found if found.where == frozenset(conjuncts(self.summed)) else None

    def _score_of(self, weight: Expr, guard: Expr | None) -> Expr | None:
        """The score, if `weight` is exp(score - row_max) / total and `guard` says that every score is -inf."""
        power, total = _quotient(weight) or (weight, weight)
        if (summed := self._reduced(total, "add")) is None or not _is(summed.initial, 0):
            return None
        (kept, power), (kept_in_total, term) = _zero_unless(power), _zero_unless(summed.term)
        if (shifted := _shifted(power)) is None or _shifted(term) != shifted or kept is not kept_in_total:
            return None
        score, row_max = shifted
        greatest = self._reduced(row_max, "max")
        if greatest is None or _unrounded(greatest.term) is not _unrounded(score) or greatest.initial.op != "const":
            return None
        # TVM starts from the lowest finite number, which changes nothing. A higher start could underflow the sum.
        if greatest.initial.value > float(ml_dtypes.finfo(dtypes.to_numpy(score.dtype)).min):
            return None
        if kept is not TRUE:
            # TVM's causal mask zeroes the hidden scores and then their exponentials, which is to make the scores -inf.
            also_kept, shown = _zero_unless(score)
            is_mask = also_kept is kept and guard is None and not self._reads(kept)
            return select(kept, shown, const(-float("inf"), shown.dtype)) if is_mask else None
        if guard is None:
            return score
        if guard.op == "eq" and _unrounded(guard.args[0]) is row_max and _is(guard.args[1], -float("inf")):
            return score if _is(greatest.initial, -float("inf")) else None
        seen = self._reduced(guard.args[0], "or") if guard.op == "not" else None
        hidden = binary("eq", score, const(-float("inf"), score.dtype))
        return score if seen and seen.term is unary("not", hidden) and _is(seen.initial, False) else None


def _peel(weight: Expr) -> tuple[Expr, set[str], Expr | None]:
    """The weight without its casts and its one `0 if guard else`; the types of those casts; and the guard."""
    types, guard = set(), None
    while True:
        if _unrounded(weight) is not weight:
            types.add(weight.dtype)
            weight = weight.args[0]
        elif guard is None and weight.op in ("if", "select") and _is(weight.args[1], 0):
            guard, weight = weight.args[0], weight.args[2]
        else:
            return weight, types, guard


def _zero_unless(expr: Expr) -> tuple[Expr, Expr]:
    """The condition and x, for `x if condition else 0`."""
    choice = _unrounded(expr)
    return (
        (choice.args[0], choice.args[1]) if choice.op in ("if", "select") and _is(choice.args[2], 0) else (TRUE, expr)
    )


def _quotient(expr: Expr) -> tuple[Expr, Expr] | None:
    """a and b, for a / b or a * (1 / b)."""
    if expr.op == "div":
        return _unrounded(expr.args[0]), _unrounded(expr.args[1])
    for number, inverse in (expr.args, expr.args[::-1]) if expr.op == "mul" else ():
        if (inverse := _unrounded(inverse)).op == "div" and _is(inverse.args[0], 1):
            return _unrounded(number), _unrounded(inverse.args[1])
    return None


def _shifted(power: Expr) -> tuple[Expr, Expr] | None:
    """The score and the row maximum of exp(score - row_max)."""
    if (power := _unrounded(power)).op != "exp" or (difference := _unrounded(power.args[0])).op != "sub":
        return None
    return (_unwidened(difference.args[0]), _unrounded(difference.args[1])) if difference.dtype in _FLOATS else None
