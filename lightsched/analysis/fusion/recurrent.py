"""A recurrent layer's step: a state that is updated element by element, and multiplied by vectors before or after.

The partition gives each such product a group of its own, which reads the state again. As passes over the same rows
they read it once, and store the new state from registers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lightsched.analysis.fusion.partition import is_too_large_to_inline
from lightsched.analysis.fusion.rows import Rows, find_rows
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import volume
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.match.contraction import is_contraction
from lightsched.analysis.ordering import Order, ancestors, gives, needs
from lightsched.ir.expr import TRUE, Buffer, Expr, Table
from lightsched.ir.function import Stage

_MOST_STAGES = 96  # of one step; a loop over many tokens would inline each state into all later ones


def find_state_updates(whole: Group, claimed: frozenset[Stage]) -> Iterator[Group]:
    """For each input that is such a state, the stages that pass over it and those between, if none is `claimed`."""
    defined = {buffer for stage in whole.stages for buffer in stage.outputs}
    state_of: dict[Buffer, Buffer] = {}  # of the values that have an element for each of a state's
    passing: dict[Buffer, list[Stage]] = {}
    for stage in whole.stages:
        states = (state_of.get(each, None if each in defined else each) for each in stage.reads)
        if state := next((each for each in states if each and _passes_over(stage, simplify(each.size))), None):
            passing.setdefault(state, []).append(stage)
            state_of |= {} if stage.reduction else {stage.outputs[0]: state}
    outputs, order = set(whole.outputs), Order(whole.stages)
    for state, stages in passing.items():
        stored = [each.outputs[0] for each in stages if not each.reduction and each.outputs[0] in outputs]
        results = [each.outputs[0] for each in stages if each.reduction]
        if stored and results and len(stages) <= _MOST_STAGES:
            group = _step(order, ancestors(stages, [*stored, *results]), simplify(state.size), (*stored, *results))
            if group and claimed.isdisjoint(group.stages) and _is_one_traversal(group):
                yield group


def _passes_over(stage: Stage, size: Expr) -> bool:
    if (reduction := stage.reduction) is None:
        return not stage.destination and not isinstance(stage.outputs[0], Table) and volume(stage.axes) is size
    is_sum = reduction.combiner.simple_ops == ("add",) and reduction.where is TRUE
    return is_sum and volume(stage.axes + reduction.axes) is size


def _step(order: Order, passing: Sequence[Stage], size: Expr, outputs: tuple[Buffer, ...]) -> Group | None:
    """With the other values of that size which they read, such as an outer product. None if other work lies between."""
    read = (buffer for each in passing for buffer in each.reads)
    members = {*passing, *order.ancestors(read, lambda each: not each.reduction and _passes_over(each, size))}
    first = min(map(order.place, members))
    before = order.ancestors(outputs, lambda each: order.place(each) >= first)
    reached = {each.outputs[0] for each in members}
    between = set()
    for stage in before:
        if stage not in members and not reached.isdisjoint(needs(stage)):
            between.add(stage)
            reached.update(gives(stage))
    if any(each.reduction or each.destination for each in between) or len(members | between) > _MOST_STAGES:
        return None
    return Group(tuple(each for each in before if each in members or each in between), outputs)


def _is_one_traversal(group: Group) -> bool:
    """Norms have their own fusions, so one of the sums must be a product."""
    if any(is_too_large_to_inline(value) for _, value in group.definitions.values()):
        return False
    if not any(is_contraction(each, group.inline(each.values[0])) for each in group.reductions):
        return False
    rows = find_rows(group)
    return isinstance(rows, Rows) and not rows.borders
