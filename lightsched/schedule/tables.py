"""Costly values that many elements share, such as rotary sines or T5's position bias, as tables that are made once.

Left alone, a stage with no reduction is computed again by every element that reads it.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import attrs

from lightsched.analysis.fusion.partition import is_too_large_to_inline
from lightsched.analysis.group import Definition, Group, define, inline
from lightsched.analysis.index.addresses import at, long_axes
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.index.vectors import varies, varies_with_any
from lightsched.analysis.index.work import instructions, is_long
from lightsched.analysis.match.contraction import is_contraction
from lightsched.analysis.match.masks import VERY_LOW, as_index_along
from lightsched.analysis.normalise import normalise_stage
from lightsched.analysis.ordering import Order
from lightsched.ir import dtypes
from lightsched.ir.dtypes import BOOL, FLOATS, INDEX, INTEGERS
from lightsched.ir.expr import COMPARISONS, ZERO, Buffer, Expr, Table, axis, binary, is_rounded, load
from lightsched.ir.function import Stage
from lightsched.ir.traverse import loads_in, postorder, replace
from lightsched.target import Target
from lightsched.target.target import LANES_PER_SM

_FEWEST_SHARERS = 4  # of each entry
_DEARER_THAN_A_LOAD = 6  # instructions
_DEAR_FOR_ONE_AXIS = 24  # a channel's scale is not: vectors and tiles share that as it is
_MOST_INSTRUCTIONS = 400  # of a value that is not too large to inline, at a guess
_LARGEST_LOOK_UP = 2**16  # elements; a gather from more moves data, and is no computation
_LAUNCHES_SAVED = 2  # the time that a table must save


class _Origin(NamedTuple):
    """What inlining would make of a value, known without doing it."""

    is_costly: bool
    largest: float  # the elements of the largest buffer that it reads; infinite if that is a row's statistic


def with_tables(whole: Group, target: Target) -> Group:
    tabulator = _Tabulator(whole, target)
    stages = [tabulator.rewritten(stage) for stage in reversed(whole.stages)][::-1]
    if not tabulator.tables:
        return whole
    position = {buffer: number for number, stage in enumerate(stages) for buffer in stage.outputs}
    after: dict[int, list[Stage]] = defaultdict(list)
    for table in tabulator.tables.values():
        after[max((position.get(buffer, -1) for buffer in table.reads), default=-1)].append(table)
    later = (each for number, stage in enumerate(stages) for each in (stage, *after[number]))
    return Group.computing(whole.outputs, [*after[-1], *later])


class _Tabulator:
    def __init__(self, whole: Group, target: Target) -> None:
        self.target, self.order, outputs = target, Order(whole.stages), set(whole.outputs)
        self.least_saved = _LAUNCHES_SAVED * target.costs.launch_seconds * target.clock_hz * target.sms * LANES_PER_SM
        self.tables: dict[tuple[tuple[Expr, ...], Expr], Stage] = {}  # by their axes and their inlined value
        self.evaluations: dict[Buffer, float] = defaultdict(
            float, {each: estimate(each.size) for each in whole.outputs}
        )
        self.definitions: dict[Buffer, Definition] = {}
        self.defined: set[Stage] = set()
        self.origins: dict[Buffer, _Origin] = {}
        epilogues: dict[Buffer, Buffer] = {}  # with the product's result that each follows
        for stage in whole.stages:
            if stage.reduction and not is_contraction(stage, stage.values[0]):
                self.origins |= dict.fromkeys(stage.outputs, _Origin(False, math.inf))  # which its own rule shares
            elif stage.reduction:
                epilogues[stage.outputs[0]] = stage.outputs[0]
            elif not _is_stored_by_product(stage, epilogues) and stage.outputs[0] not in outputs:
                self.origins[stage.outputs[0]] = self._origins(stage.values[0])[stage.values[0]]

    def _origins(self, value: Expr) -> dict[Expr, _Origin]:
        found: dict[Expr, _Origin] = {}
        for part in postorder([value]):
            below = [found[arg] for arg in part.args if part.op != "axis"]
            is_costly, largest = is_long(part), 0.0
            if part.op == "load":
                is_costly, largest = self.origins.get(part.value) or (False, estimate(part.value.size))
                is_costly |= largest <= _LARGEST_LOOK_UP and any(index.has_load for index in part.args)
            is_costly |= any(each.is_costly for each in below)
            found[part] = _Origin(is_costly, max([largest, *(each.largest for each in below)]))
        return found

    def rewritten(self, stage: Stage) -> Stage:
        """The stage, reading tables where that pays. All its readers must have been seen."""
        axes, count = long_axes(stage.axes), self.evaluations[stage.outputs[0]]
        if stage.reduction or not axes:
            for buffer in stage.reads:
                self._count(buffer, estimate(buffer.size))
            return stage
        value, loads = stage.values[0], {}
        conditions = [part.args[0] for part in postorder([value]) if part.op in ("if", "select")]
        chosen = [each for each in axes if any(varies(condition, each) for condition in conditions)]
        if count * _MOST_INSTRUCTIONS > self.least_saved:
            origins = self._origins(value)

            def is_entered(part: Expr) -> bool:
                is_costly, largest = origins[part]
                if not is_costly or not varies(part, axes[-1]):
                    return False
                own = count * _share(part, chosen)
                if largest * _FEWEST_SHARERS <= own and (entry := self._entry(stage, part, own)):
                    loads[part] = entry
                return part not in loads

            postorder([value], is_entered)
        value = replace(value, loads) if loads else value
        for read in loads_in([value]):
            self._count(read.value, count * _share(read, chosen if varies(read, axes[-1]) else {*chosen, axes[-1]}))
        return attrs.evolve(stage, values=(value,)) if loads else stage

    def _count(self, buffer: Buffer, evaluations: float) -> None:
        self.evaluations[buffer] = max(self.evaluations[buffer], evaluations)

    def _inlined(self, value: Expr) -> Expr:
        reads = (read.value for read in loads_in([value]))
        for stage in self.order.ancestors(reads, lambda each: not each.reduction and each.outputs[0] in self.origins):
            if stage not in self.defined and not is_too_large_to_inline((found := define(stage, self.definitions))[1]):
                self.definitions[stage.outputs[0]] = found
            self.defined.add(stage)
        return inline(value, self.definitions)

    def _entry(self, stage: Stage, part: Expr, count: float) -> Expr | None:
        """A load that stands for `part`, which is evaluated `count` times."""
        if part.dtype in (INDEX, BOOL) or not is_rounded(part):
            return None
        value = self._inlined(part)
        work, own = instructions(value, long_axes(stage.axes)[-1:]), [a for a in stage.axes if varies(value, a)]
        if work < (_DEARER_THAN_A_LOAD if own[1:] else _DEAR_FOR_ONE_AXIS) or not _is_worth_hiding(value):
            return None
        axes, indices, point = _table_axes(value, own)
        point |= {each: ZERO for each in stage.axes if each not in own}
        name = f"table {len(self.tables) + 1}, for {stage.outputs[0].name}"
        buffer = Table(name, tuple(each.extent for each in axes), part.dtype)
        entries = estimate(buffer.size)
        whole = normalise_stage(Stage(name, (buffer,), axes, (at(value, point),)))
        if (key := (whole.axes, whole.values[0])) in self.tables:
            buffer = self.tables[key].outputs[0]  # type: ignore[assignment]
        elif (
            entries * _FEWEST_SHARERS > count
            or (count - entries) * (work - 1) < self.least_saved
            or entries * dtypes.size_of(part.dtype) > self.target.l2_bytes // 2
            or not _grows_like_an_input(value, axes)
        ):
            return None
        table = Stage(buffer.name, (buffer,), axes, (at(part, point),), location=stage.location)
        self.tables[key] = normalise_stage(table, self.origins)  # the earliest reader's, which all the others follow
        for read in table.reads:
            self._count(read, entries)
        return simplify(load(buffer, indices))


def _is_stored_by_product(stage: Stage, epilogues: dict[Buffer, Buffer]) -> bool:
    """Whether a product would store this costly value in place of its result. Notes the stages of each epilogue."""
    buffer = stage.outputs[0]
    followed = (each for each in stage.reads if each in epilogues and estimate(buffer.size) <= estimate(each.size))
    if (source := next(followed, None)) is None:
        return False
    epilogues[buffer] = result = epilogues[source]
    return dtypes.size_of(buffer.dtype) <= dtypes.size_of(result.dtype) and any(map(is_long, postorder(stage.values)))


def _share(part: Expr, axes: Iterable[Expr]) -> float:
    """Of the points along `axes`, those with an element of their own in `part`. A concat's short piece has few."""
    share = 1.0
    for each in axes:
        if not varies(part, each):
            share /= max(estimate(each.extent), 1)
        elif part.op == "load":
            sizes = [
                size for size, index in zip(part.value.shape, part.args, strict=True) if each in linear(index).terms
            ]
            share *= min([1.0, *(estimate(size) / max(estimate(each.extent), 1) for size in sizes)])
    return share


def _is_worth_hiding(value: Expr) -> bool:
    """A mask is not: attention skips keys only if it sees why they are hidden."""
    parts = postorder([value])
    if any(part.op == "const" and part.dtype in FLOATS and part.value <= VERY_LOW for part in parts):
        return False
    return any(is_long(part) or (part.op == "load" and any(each.has_load for each in part.args)) for part in parts)


def _grows_like_an_input(value: Expr, axes: Sequence[Expr]) -> bool:
    """With symbolic lengths, a table of every query and key might be of any size."""
    free = [each for each in axes if each.extent.op != "const"]
    return len(free) < 2 or any(all(varies(read, each) for each in free) for read in loads_in([value]))


def _table_axes(value: Expr, axes: Sequence[Expr]) -> tuple[tuple[Expr, ...], list[Expr], dict[Expr, Expr]]:
    """A table's axes, the entry for each point of `axes`, and a point for each entry. Two may share a distance."""
    for row, column in itertools.combinations(axes, 2):
        if _follows_distance(value, row, column):
            last, others = row.extent - 1, [each for each in axes if each not in (row, column)]
            distance = axis("distance", simplify(binary("max", last + column.extent, ZERO)))
            point = {row: binary("max", last - distance, ZERO), column: binary("max", distance - last, ZERO)}
            return (*others, distance), [*others, column - row + last], point
    return tuple(axes), list(axes), {}


def _follows_distance(value: Expr, row: Expr, column: Expr) -> bool:
    """Whether the value is the same wherever `column - row` is. It errs towards no."""
    pair = row, column

    def is_distance(part: Expr) -> bool:
        sides = part.args if part.op in COMPARISONS else (part,)
        if sides[0].dtype not in (INDEX, *INTEGERS) or not all(varies(part, each) for each in pair):
            return False
        forms = [linear(as_index_along(side, pair)) for side in sides]
        terms = (forms[0] - forms[1] if forms[1:] else forms[0]).terms
        is_open = all(atom in pair or not varies_with_any(atom, pair) for atom in terms)
        return is_open and terms.get(row, 0) == -terms.get(column, 0)

    reached = postorder([value], lambda part: varies_with_any(part, pair) and not is_distance(part))
    return row not in reached and column not in reached
