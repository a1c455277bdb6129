"""A second plan for the calls in which symbolic sizes turn out to be whole vectors, as a vocabulary usually is.

It is the plan of the same group with `v // 8 * 8` in the place of `v`, from which every analysis sees the alignment.
"""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from lightsched.analysis.group import Group
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.index.vectors import VECTOR_BYTES
from lightsched.ir import dtypes
from lightsched.ir.expr import Buffer, Expr, all_of, axis, binary, load, symbols_of, unary, with_args
from lightsched.ir.function import Destination, Stage
from lightsched.ir.traverse import loads_in, postorder
from lightsched.plan import Decline, Launch, Plan, Rule
from lightsched.target import Target


def plan_by_alignment(rule: Rule, group: Group, target: Target) -> Plan | Decline:
    """The plan of a rule for products, with launches of their own for the sizes that align the operands' rows."""
    general = rule(group, target)
    if isinstance(general, Decline) or not (multiples := _wanted_multiples(group)):
        return general
    rounding = _Rounding(multiples)
    aligned = rule(rounding.group(group), target)
    if isinstance(aligned, Decline):
        return general
    is_aligned = simplify(all_of(binary("eq", dim % multiple, 0) for dim, multiple in multiples.items()))
    ways = (is_aligned, map(rounding.undone, aligned.launches)), (unary("not", is_aligned), general.launches)
    return Plan([attrs.evolve(each, when=all_of([when, each.when])) for when, launches in ways for each in launches])


def _wanted_multiples(group: Group) -> dict[Expr, int]:
    """For each dim that decides whether the rows of a matrix are whole vectors, what it must be a multiple of."""
    multiples: dict[Expr, int] = {}
    for stage in group.reductions:
        assert stage.reduction is not None
        if len(stage.reduction.axes) > 1:  # a window starts anywhere in a row
            continue
        for read in loads_in([group.inline(stage.values[0])]):
            width = VECTOR_BYTES // dtypes.size_of(read.dtype)
            if len(read.args) > 1 and (length := linear(read.value.shape[-1])).constant % width == 0:
                for atom, coefficient in length.ordered():
                    if atom.op == "dim" and coefficient % width:
                        multiples[atom] = max(multiples.get(atom, 1), width)
    return multiples


class _Rounding:
    """Rounds dims down to their multiples, and knows the way back for buffers."""

    def __init__(self, multiples: Mapping[Expr, int]) -> None:
        self._dims = frozenset(multiples)
        self._done = {dim: dim // multiple * multiple for dim, multiple in multiples.items()}
        self._originals: dict[Buffer, Buffer] = {}

    def group(self, group: Group) -> Group:
        return attrs.evolve(
            group, stages=tuple(map(self._stage, group.stages)), outputs=tuple(map(self._buffer, group.outputs))
        )

    def undone(self, launch: Launch) -> Launch:
        """A launch of the rounded group, on the buffers of the real one."""
        return launch.on_buffers(self._original)

    def _original(self, buffer: Buffer) -> Buffer:
        # The rest is scratch space. The two plans must not share any, as a constant's repack is filled only once.
        return self._originals.get(buffer) or attrs.evolve(buffer, name=f"{buffer.name} (aligned)")

    def _buffer(self, buffer: Buffer) -> Buffer:
        rounded = attrs.evolve(buffer, shape=self._exprs(*buffer.shape))
        self._originals |= {part: part for part in buffer.in_memory if part is not buffer} | {rounded: buffer}
        return rounded

    def _exprs(self, *roots: Expr) -> tuple[Expr, ...]:
        done = self._done
        for expr in postorder(roots, lambda expr: expr not in done):
            if expr in done:
                continue
            if expr.op == "axis":
                done[expr] = axis(expr.value, *self._exprs(expr.extent))
            elif expr.op == "load":
                done[expr] = load(self._buffer(expr.value), [done[arg] for arg in expr.args])
            else:
                done[expr] = with_args(expr, [done[arg] for arg in expr.args])
        keep = self._dims.isdisjoint
        return tuple(
            done[root] if root.op == "axis" or keep(symbols_of(root)) else simplify(done[root]) for root in roots
        )

    def _stage(self, stage: Stage) -> Stage:
        if reduction := stage.reduction:
            axes, initial = self._exprs(*reduction.axes), self._exprs(*reduction.initial)
            reduction = attrs.evolve(reduction, axes=axes, initial=initial, where=self._exprs(reduction.where)[0])
        if place := stage.destination:
            before, after = place.before and self._buffer(place.before), self._buffer(place.after)
            *indices, where = self._exprs(*place.indices, place.where)
            place = Destination(before, after, tuple(indices), where, tuple(map(self._buffer, place.waits_for)))
        return attrs.evolve(
            stage,
            outputs=tuple(map(self._buffer, stage.outputs)),
            axes=self._exprs(*stage.axes),
            values=self._exprs(*stage.values),
            reduction=reduction,
            destination=place,
        )
