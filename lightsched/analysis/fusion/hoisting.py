"""Brings small work forward, so that a stage which applies it to a large result can join the launch of that result.

A norm that is then scaled by a product of the time step is the usual case. The partition gives such a stage to the
later of the two, where it could be no epilogue. A norm's gate comes forward too, to the other products of its input.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lightsched.analysis.index.addresses import volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.vectors import varies_with_any
from lightsched.analysis.match.contraction import is_contraction
from lightsched.analysis.ordering import ancestors, moved_before
from lightsched.ir import dtypes
from lightsched.ir.expr import Buffer, Table
from lightsched.ir.function import Stage
from lightsched.ir.traverse import loads_in

_LEAST_READERS = 4  # of each element of the small operand
_FARTHEST = 256  # stages; it keeps the pass linear


class Anchors:
    """For each buffer, the reduction or table that opens the latest launch that it depends on."""

    def __init__(self) -> None:
        self.of: dict[Buffer, Stage] = {}
        self.place: dict[Stage, int] = {}

    def latest(self, buffers: Sequence[Buffer]) -> Stage | None:
        return max((self.of[each] for each in buffers if each in self.of), key=self.place.__getitem__, default=None)

    def add(self, stage: Stage) -> None:
        self.place[stage], anchor = len(self.place), self.latest(stage.reads)
        if (reduction := stage.reduction) is not None:
            for_row = [read.value for read in loads_in(stage.values) if not varies_with_any(read, reduction.axes)]
            follows = anchor and anchor.reduction and anchor.reduction.axes == reduction.axes
            anchor = anchor if follows and self.latest(for_row) is anchor else stage
        elif isinstance(stage.outputs[0], Table):
            anchor = stage
        if anchor is not None:
            self.of |= dict.fromkeys(stage.outputs, anchor)


def _most_stored(anchor: Stage) -> int:
    """The elements of the largest stage that can join the anchor's launch: a norm has one for each term."""
    reduction = anchor.reduction
    columns = reduction.axes if reduction and not is_product(anchor) else ()
    return estimate(volume(anchor.axes + columns))


def _with_tables_first(stages: Sequence[Stage]) -> list[Stage]:
    """Tables that wait for no reduction go ahead of all else, where they share a launch."""
    waiting: set[Buffer] = set()
    for stage in stages:
        if stage.reduction or not waiting.isdisjoint(stage.reads):
            waiting.update(stage.outputs)
    tables = (each for stage in stages for each in stage.outputs if isinstance(each, Table) and each not in waiting)
    return list(dict.fromkeys([*ancestors(stages, tables), *stages]))


def is_product(stage: Stage) -> bool:
    return stage.reduction is not None and is_contraction(stage, stage.values[0])


def _gates(stage: Stage, anchors: Anchors, first_products: Mapping[Buffer, Stage]) -> list[Buffer]:
    """Operands from a product that could join an earlier one of its input, ahead of what makes the other operands."""
    product = anchors.latest(stage.reads)
    gates = [each for each in stage.reads if anchors.of.get(each) is product]
    other = anchors.latest([each for each in stage.reads if each not in gates])
    if not product or not other or not is_product(product) or is_product(other):
        return []
    return gates if any(anchors.place[first_products[each]] < anchors.place[other] for each in product.reads) else []


def with_small_operands_first(stages: Sequence[Stage], most_gate_bytes: float) -> list[Stage]:
    """A larger gate stays, since its product's epilogue reads the other operand at no cost."""
    anchors = Anchors()
    ordered: list[Stage] = []
    first_products: dict[Buffer, Stage] = {}  # by their operands
    for stage in _with_tables_first(stages):
        if stage.reduction is None and len(stage.reads) > 1:
            size = estimate(stage.outputs[0].size)
            small = [each for each in stage.reads if _LEAST_READERS * estimate(each.size) <= size]
            if size * dtypes.size_of(stage.outputs[0].dtype) <= most_gate_bytes:
                small += _gates(stage, anchors, first_products)
            anchor = anchors.latest([each for each in stage.reads if each not in small])
            if anchor and anchor is not anchors.latest(stage.reads) and size <= _most_stored(anchor):
                start = anchors.place[anchor]
                if len(ordered) - start <= _FARTHEST:
                    ordered[start:] = moved_before(ordered[start:], small, anchor)
                    anchors.place |= {each: place for place, each in enumerate(ordered[start:], start)}
        for operand in stage.reads if is_product(stage) else ():
            first_products.setdefault(operand, stage)
        ordered.append(stage)
        anchors.add(stage)
    return ordered
