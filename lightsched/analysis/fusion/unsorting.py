"""A total of integers is the same in any order, so one over all of a sorted row reads the row as it was before.

It then need not wait for the sort, and may share its launch. Counting the tokens of each expert is the usual case.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Mapping

import attrs

from lightsched.analysis.group import Definition, Group, define, inline
from lightsched.analysis.index.addresses import inside
from lightsched.analysis.index.simplify import simplify
from lightsched.ir.dtypes import BOOL, INTEGERS
from lightsched.ir.expr import TRUE, Buffer, cast, slot
from lightsched.ir.function import Stage
from lightsched.ir.scatters import mentions
from lightsched.ir.traverse import loads_in, postorder, replace

_IN_ANY_ORDER = {"add", "min", "max", "and", "or"}
_LARGEST_DEFINITION = 48  # nodes, which each total computes again


def with_unsorted_totals(work: Group) -> Group:
    orders: set[Buffer] = set()  # each row has every position once
    definitions: dict[Buffer, Definition] = {}  # of what is made from those, element by element
    fills: dict[Buffer, Definition] = {}  # as the ones that a count adds
    stages = []
    for stage in work.stages:
        reduction, buffer = stage.reduction, stage.outputs[0]
        if reduction and reduction.sorts:
            if reduction.axes[0].extent is stage.axes[-1].extent:
                orders.add(buffer)
        elif stage.destination is None and any(each in orders or each in definitions for each in stage.reads):
            if reduction:
                stage = _unsorted(stage, orders, ChainMap(definitions, fills))
            elif len(postorder([(definition := define(stage, definitions))[1]])) <= _LARGEST_DEFINITION:
                definitions[buffer] = definition
        elif stage.destination is None and not reduction and all(each in fills for each in stage.reads):
            definition = define(stage, fills)
            if definition[1].op == "const":
                fills[buffer] = definition
        stages.append(stage)
    if all(new is old for new, old in zip(stages, work.stages, strict=True)):
        return work
    return attrs.evolve(work, stages=Group.computing(work.outputs, stages).stages)


def _unsorted(stage: Stage, orders: Collection[Buffer], definitions: Mapping[Buffer, Definition]) -> Stage:
    """The stage as it is, unless its terms know their place in the row only through one sort's positions."""
    reduction = stage.reduction
    assert reduction is not None
    ops = reduction.combiner.simple_ops
    types = [each.dtype for each in stage.outputs] + [each.dtype for each in reduction.combiner.running]
    is_exact = all(dtype in (*INTEGERS, BOOL) for dtype in types)
    if len(reduction.axes) != 1 or not is_exact or not ops or not _IN_ANY_ORDER.issuperset(ops):
        return stage
    (along,) = reduction.axes
    terms = [inline(each, definitions) for each in (reduction.where, *stage.values)]
    position = next((read for read in loads_in(terms) if read.value in orders and read.args[-1] is along), None)
    if position is None or position.value.shape[-1] is not along.extent:
        return stage
    elsewhere = [replace(each, {position: slot("position", position.dtype)}) for each in terms]
    if mentions([*elsewhere, *position.args[:-1]], [along]) or inside(position.args, position.value.shape) is not TRUE:
        return stage
    where, *values = (simplify(replace(each, {position: cast(along, position.dtype)})) for each in terms)
    return attrs.evolve(stage, values=tuple(values), reduction=attrs.evolve(reduction, where=where))
