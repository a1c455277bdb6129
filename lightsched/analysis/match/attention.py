"""Finds attention in plain stages: products that make scores, reductions over their keys, and a second product.

`online.py` says what those reductions come to. Where it cannot, the stages are computed one by one, as written.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from functools import reduce

import attrs

from lightsched.analysis.group import Definition, define, inline
from lightsched.analysis.index.addresses import at, long_axes
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.invert import invert
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import varies
from lightsched.analysis.match.contraction import factors_of
from lightsched.analysis.match.masks import Literal
from lightsched.analysis.match.online import FLOATS, Row, Unmatched, is_number, is_power, require
from lightsched.ir.expr import TRUE, ZERO, Buffer, Expr, axis, binary, cast, const, load, node, symbols_of
from lightsched.ir.function import Stage
from lightsched.ir.traverse import loads_in, postorder, replace

_LONGEST = 96  # stages in one attention
_MOST_PRODUCTS = 4  # that are tried as the source of its scores
_MOST_FACTORS = 6


@attrs.frozen
class DotProduct:
    term: Expr
    head_dim: tuple[Expr, ...]  # that it is summed over


@attrs.frozen
class Statistic:
    """The element of a reduction over the keys that belongs to a row."""

    stage: Stage
    indices: tuple[Expr, ...]
    value: Expr  # over ROW_MAX and ROW_TOTAL


@attrs.frozen
class Attended:
    """`result[axes] = initial + finished`, where MEAN is the sum over `key` of `softmax(score) * gates * value`.

    The expressions are over the result's axes and `key`. They read what lies outside `stages`, and inline nothing else
    but constants.
    """

    stages: tuple[Stage, ...]
    inner: frozenset[Stage]  # the first products, all that has an element for each score, and the statistics
    result: Stage
    key: Expr
    dot: Expr  # the slot through which `score` reads the sum of `products`, unrounded and without initial values
    products: tuple[DotProduct, ...]
    score: Expr
    summed: Expr  # the keys that all the reductions range over
    kept: tuple[Literal, ...]  # without which a weight is made 0 after the softmax, and is not 0 already
    masks_on_weights: tuple[Literal, ...]  # those, and the ones that the score has too
    gates: tuple[Expr, ...]
    factors_of_totals: tuple[Expr, ...]  # all the rest holds only if these are 1 wherever a key is seen
    value: Expr
    finished: Expr  # over MEAN, ROW_MAX and ROW_TOTAL
    finished_with_any_masks: Expr | None  # over KEEPS_A_KEY too, for where those masks are not just the score's
    statistics: tuple[Statistic, ...]  # those that something else reads
    weight_type: str  # the narrowest to which the function rounds the weights
    is_zero_if_empty: bool  # MEAN is 0, not NaN, for a row whose scores are all -inf


def find_attention(stages: Sequence[Stage], outputs: Collection[Buffer]) -> Iterator[Attended]:
    """Each attention among normalised stages whose scores and weights nothing else wants. No two share a stage."""
    flow = _Flow(stages, outputs)
    sums: dict[Buffer, tuple[Stage, ...]] = {}  # the latest that a buffer is an elementwise function of
    powers: dict[Buffer, tuple[Stage, ...]] = {}  # those of them that it reads through an exponential
    constants: list[Stage] = []
    is_constant: set[Buffer] = set()
    taken: set[Stage] = set()

    def latest(table: dict[Buffer, tuple[Stage, ...]], stage: Stage) -> tuple[Stage, ...]:
        found = {each for buffer in stage.reads for each in table.get(buffer, ())}
        return tuple(sorted(found, key=flow.position.__getitem__, reverse=True)[:_MOST_PRODUCTS])

    for stage in stages:
        output, read = stage.outputs[0], latest(sums, stage)
        has_power = read and any(map(is_power, postorder(stage.values)))
        raised = read if has_power else latest(powers, stage)
        if stage.reduction is None:
            sums[output], powers[output] = read, raised
            if is_constant.issuperset(stage.reads) and not any(s.op == "axis" for s in stage.values[0].symbols):
                constants.append(stage)
                is_constant.add(output)
        elif _is_product(stage):
            for products in _sources(raised):
                try:
                    found = _Matcher(flow, products, stage, constants).match()
                except Unmatched:
                    continue
                if taken.isdisjoint(found.stages):
                    taken.update(found.stages)
                    yield found
                    break
            sums[output] = (stage,)


def _is_product(stage: Stage) -> bool:
    is_sum = stage.reduction is not None and stage.reduction.combiner.simple_ops == ("add",)
    return is_sum and stage.outputs[0].dtype in FLOATS and stage.values[0].op in ("mul", "cast", "div")


def _sources(products: Sequence[Stage]) -> Iterator[tuple[Stage, ...]]:
    """Which products to compute in the kernel. The others, such as the small ones of a bias, are read from memory."""
    size = {each: estimate(each.outputs[0].size) for each in products}
    if len(largest := [each for each in products if size[each] == max(size.values())]) > 1:
        yield tuple(largest[::-1])
    yield from ((each,) for each in sorted(products, key=lambda each: -size[each]))


class _Flow:
    """Who writes and who reads each buffer."""

    def __init__(self, stages: Sequence[Stage], outputs: Collection[Buffer]) -> None:
        self.stages, self.outputs = stages, set(outputs)
        self.position = {stage: number for number, stage in enumerate(stages)}
        self.readers: dict[Buffer, list[Stage]] = {}
        for stage in stages:
            for buffer in stage.reads:
                self.readers.setdefault(buffer, []).append(stage)

    def up_to_reductions(self, products: Sequence[Stage]) -> set[Stage]:
        """The products, whatever is an elementwise function of them, and the reductions of that."""
        found, pending = set(products), list(products)
        while pending:
            buffer = (stage := pending.pop()).outputs[0]
            require(buffer not in self.outputs and stage.destination is None and len(found) <= _LONGEST)
            pending += [each for each in self.readers.get(buffer, ()) if each not in found and not each.reduction]
            found.update(self.readers.get(buffer, ()))
        return found

    def with_those_between(self, some: Collection[Stage]) -> tuple[Stage, ...]:
        places = [self.position[stage] for stage in some]
        reached: set[Buffer] = set()
        after, needed, found = [], set[Buffer](), []
        for stage in self.stages[min(places) : max(places) + 1]:
            if stage in some or not reached.isdisjoint(stage.reads):
                reached.update(stage.outputs)
                after.append(stage)
        for stage in reversed(after):
            if stage in some or not needed.isdisjoint(stage.outputs):
                needed.update(stage.reads)
                found.append(stage)
        return tuple(found[::-1])

    def read_elsewhere(self, stages: Sequence[Stage], inner: Collection[Stage]) -> set[Buffer]:
        """The buffers that something beyond `stages` needs, itself or through one that is not `inner`."""
        own, wanted = set(stages), set[Buffer]()
        for stage in reversed(stages):
            buffer = stage.outputs[0]
            if buffer in self.outputs or not own.issuperset(self.readers.get(buffer, ())):
                wanted.add(buffer)
            if buffer in wanted and stage not in inner and not stage.reduction:
                wanted.update(stage.reads)
        return wanted


class _Matcher:
    def __init__(self, flow: _Flow, products: Sequence[Stage], result: Stage, constants: Sequence[Stage]) -> None:
        self.flow, self.result = flow, result
        self.products = {stage.outputs[0]: stage for stage in products}
        self.inner = flow.up_to_reductions(products) - {result}
        reductions = {each.outputs[0]: each for each in self.inner if each.reduction and each not in products}
        assert result.reduction is not None
        require(reductions and len(keys := long_axes(result.reduction.axes)) == 1)
        self.key, self.stages = keys[0], flow.with_those_between(self.inner | {result})
        needed = {buffer for stage in self.stages for buffer in stage.reads}
        between = [each for each in self.stages if each not in self.inner and each is not result]
        require(len(self.stages) <= _LONGEST and result.outputs[0] not in needed)
        require(not any(each.reduction or each.destination for each in between))
        require(all(len(each.outputs) == 1 and not each.destination for each in self.inner))
        own = {stage.outputs[0] for stage in self.stages}
        require(all(own.isdisjoint(each.reads) for each in products))
        definitions: dict[Buffer, Definition] = {}
        for stage in reversed(constants):
            needed.update(stage.reads if stage.outputs[0] in needed else ())
        for stage in (*(each for each in constants if each.outputs[0] in needed), *self.stages):
            if stage.reduction is None:
                definitions[stage.outputs[0]] = define(stage, definitions)
        self.row = Row(self.key, inline(result.reduction.where, definitions), self.products, reductions, definitions)

    def match(self) -> Attended:
        found, row = self._match_row(), self.row
        if found.factors_of_totals:
            self.row = Row(row.key, row.summed, row.products, row.reductions, row.definitions, hides_masked_keys=True)
            with contextlib.suppress(Unmatched):
                return self._match_row()
        return found

    def _match_row(self) -> Attended:
        result, row = self.result, self.row
        assert result.reduction is not None
        term = row.settled(inline(result.values[0], row.definitions))
        factors = factors_of(term, _MOST_FACTORS, whole=lambda part: part.op == "div" and not self._has_columns(part))
        weights, values = ([each for each in factors if row.reads(each) == is_weight] for is_weight in (True, False))
        require(weights and values)
        require(not row.reads(row.summed, *(inline(each, row.definitions) for each in result.reduction.initial)))
        weight = row.weigh(reduce(Expr.__mul__, weights))
        finished, is_zero_if_empty = row.result(weight)
        loads = sorted(row.products_in(row.score), key=lambda each: self.flow.position[self.products[each.value]])
        require([each.value for each in loads] == list(self.products) and all(map(self._is_plain_product, loads)))
        wanted = self.flow.read_elsewhere(self.stages, self.inner)
        statistics = [
            self._statistic(each, loads[0]) for each in self.stages if each in self.inner and each.outputs[0] in wanted
        ]
        dot = node("slot", "float32", (self.key,), "dot")
        products, initials = zip(*(self._dot_product(each, number) for number, each in enumerate(loads)), strict=True)
        return Attended(
            stages=self.stages,
            inner=frozenset(self.inner),
            result=result,
            key=self.key,
            dot=dot,
            products=products,
            score=cast(self._over_one_sum(row.score, dict(zip(loads, initials, strict=True)), dot), "float32"),
            summed=row.summed,
            kept=weight.kept,
            masks_on_weights=row.masks_on_weights,
            gates=weight.gates,
            factors_of_totals=tuple(row.factors_of_totals),
            value=reduce(Expr.__mul__, values),
            finished=finished,
            finished_with_any_masks=row.with_any_masks(weight, finished),
            statistics=tuple(statistics),
            weight_type=next((dtype for dtype in ("bfloat16", "float16") if dtype in weight.types), "float32"),
            is_zero_if_empty=is_zero_if_empty,
        )

    def _has_columns(self, factor: Expr) -> bool:
        """Whether it changes along an axis that the scores lack, as the values do."""
        of_scores = {symbol for each in self.row.products_in(factor) for symbol in each.symbols}
        return any(symbol.op == "axis" and symbol not in of_scores for symbol in factor.symbols)

    def _is_plain_product(self, read: Expr) -> bool:
        """Not a shifted one, in which each query has keys of its own."""
        reduction = self.products[read.value].reduction
        assert reduction is not None
        along = [index for index in read.args if varies(index, self.key)]
        is_shifted = any(s.op == "axis" and s is not self.key for index in along for s in index.symbols)
        return reduction.where is TRUE and bool(along) and not is_shifted

    def _dot_product(self, read: Expr, number: int) -> tuple[DotProduct, Expr]:
        """With its initial value."""
        stage, prefix = self.products[read.value], f"depth{number or ''}"
        assert stage.reduction is not None
        head_dim = {old: axis(f"{prefix} {old.value}", old.extent) for old in long_axes(stage.reduction.axes)}
        point = dict(zip(stage.axes, read.args, strict=True)) | head_dim
        return DotProduct(at(stage.values[0], point), tuple(head_dim.values())), at(stage.reduction.initial[0], point)

    def _over_one_sum(self, score: Expr, initials: dict[Expr, Expr], dot: Expr) -> Expr:
        """Products that are added with equal scales are one longer product, which is rounded where their sum was."""
        whole = next(part for part in postorder([score]) if len(self.row.products_in(part)) == len(initials))
        addends: list[tuple[Expr, tuple[Expr, ...]]] = []
        pending: list[tuple[Expr, tuple[Expr, ...]]] = [(whole, ())]
        while pending:
            part, scales = pending.pop()
            scored = [arg for arg in part.args if self.row.products_in(arg)]
            require(part.dtype in FLOATS and len(addends) + len(pending) < _LONGEST)
            if part in initials or not scored:
                addends.append((part, scales))
            elif part.op in ("add", "cast"):
                pending += [(arg, scales) for arg in part.args]
            else:
                require(len(scored) == 1 and (part.op == "mul" or (part.op == "div" and scored[0] is part.args[0])))
                scale = cast(part.args[part.args[0] is scored[0]], "float32")
                scale = scale if part.op == "mul" else binary("div", const(1, "float32"), scale)
                pending.append((scored[0], (*scales, scale)))
        of_products = [scales for part, scales in addends if part in initials]
        require(len(of_products) == len(initials) and len(set(of_products)) == 1)
        others = [(initials.get(part, part), scales) for part, scales in addends]
        terms = [(dot, of_products[0]), *(each for each in others if not is_number(each[0], 0))]
        total = reduce(Expr.__add__, (reduce(Expr.__mul__, scales, cast(part, "float32")) for part, scales in terms))
        score = replace(score, {whole: cast(total, whole.dtype)})
        require(not self.row.products_in(score))
        return score

    def _statistic(self, stage: Stage, product: Expr) -> Statistic:
        """Each element must belong to one row. One that the weights do not read is found by the products it reads."""
        row, buffer = self.row, stage.outputs[0]
        read = next((each for each in row.values if each.value == buffer), None)
        if read is None:
            own = tuple(axis(f"own {each.value}", each.extent) for each in stage.axes)
            reads = [each for each in loads_in([row.terms(stage, own, is_own=True)[0]]) if each.value == product.value]
            require(reads)
            first, element = ([at(index, {self.key: ZERO}) for index in each.args] for each in (reads[0], product))
            inverse = invert(own, first, product.value.shape, element)
            require(inverse is not None and not inverse.free and NO_FACTS.proves(inverse.guard))
            assert inverse is not None
            read = simplify(load(buffer, (at(each, inverse.point) for each in own)))
        rows = [each for each in self.result.axes if any(each in symbols_of(index) for index in read.args)]
        back = invert(
            rows, read.args, buffer.shape, [simplify(axis(f"own {each.value}", each.extent)) for each in stage.axes]
        )
        require(back is not None and not back.free and NO_FACTS.proves(back.guard))
        return Statistic(stage, read.args, row.exact_value(read))
