"""A group of stages: what one rule is asked to schedule."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property

import attrs

from lightsched.analysis.index.addresses import Store, at, flatten, lower
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.simplify import simplify
from lightsched.ir import dtypes
from lightsched.ir.expr import TRUE, Buffer, Expr, all_of, cast
from lightsched.ir.function import Stage
from lightsched.ir.traverse import loads_in, rewrite, substitute

# A stage's axes, and its rounded value at them.
Definition = tuple[tuple[Expr, ...], Expr]


def inline(expr: Expr, definitions: Mapping[Buffer, Definition]) -> Expr:
    """Replace each load of a defined buffer by its definition."""

    def expand(load: Expr) -> Expr:
        if load.op != "load" or load.value not in definitions:
            return load
        axes, value = definitions[load.value]
        indices = {axis: simplify(index) for axis, index in zip(axes, load.args, strict=True)}
        return substitute(value, indices)

    return simplify(rewrite(expr, expand, lambda part: part.has_load))


def define(stage: Stage, definitions: Mapping[Buffer, Definition]) -> Definition:
    """What a reader of a stage with no reduction sees, given the definitions of the stages before it."""
    return stage.axes, cast(inline(stage.values[0], definitions), stage.outputs[0].dtype)


def cheapest_to_store(wanted: Iterable[Buffer], stages: Sequence[Stage], stored: Collection[Buffer]) -> list[Buffer]:
    """The buffers of `stages` from which a later launch gets `wanted` with the least memory traffic.

    That launch computes the stages in between. Buffers in `stored` are written in any case.
    """
    defined = {buffer for stage in stages for buffer in stage.outputs}

    def traffic(read: Mapping[Buffer, int]) -> int:
        written = {buffer: estimate(buffer.size) for buffer in read if buffer in defined and buffer not in stored}
        return sum((count + written.get(buffer, 0)) * dtypes.size_of(buffer.dtype) for buffer, count in read.items())

    best = frontier = {buffer: estimate(buffer.size) for buffer in wanted}  # with the elements that are read
    for stage in reversed(stages):
        buffer = stage.outputs[0]
        if stage.reduction is None and buffer in frontier and buffer not in stored:
            frontier = dict(frontier)
            count = frontier.pop(buffer)
            for read in loads_in(stage.expressions):
                frontier[read.value] = min(frontier.get(read.value, 0) + count, estimate(read.value.size))
            best = min(best, frontier, key=lambda buffers: (traffic(buffers), len(buffers)))
    return [buffer for buffer in best if buffer in defined]


@attrs.frozen(eq=False, slots=False)
class Group:
    """Normalised stages in dependency order, and the buffers among theirs that must be stored.

    Buffers that the stages read but do not define are in memory. A cheap stage may be in several groups.
    """

    stages: tuple[Stage, ...]
    outputs: tuple[Buffer, ...]
    # Buffers that are the same at every call. A launch that reads only these and writes only scratch space runs once.
    constants: frozenset[Buffer] = frozenset()

    @staticmethod
    def computing(outputs: Iterable[Buffer], stages: Sequence[Stage], stored: Collection[Buffer] = ()) -> Group:
        """The group of those `stages` that `outputs` need, given that `stored` are in memory."""
        outputs = tuple(dict.fromkeys(outputs))
        needed = set(outputs)
        kept = []
        for stage in reversed(stages):
            if not needed.isdisjoint(stage.outputs):
                needed.update(buffer for buffer in stage.reads if buffer not in stored)
                kept.append(stage)
        return Group(tuple(reversed(kept)), outputs)

    @cached_property
    def reductions(self) -> tuple[Stage, ...]:
        return tuple(stage for stage in self.stages if stage.reduction)

    @cached_property
    def patches(self) -> tuple[Stage, ...]:
        return tuple(stage for stage in self.stages if stage.destination)

    @cached_property
    def definitions(self) -> dict[Buffer, Definition]:
        """Every stage without a reduction, in terms of memory and of the results of reductions."""
        definitions: dict[Buffer, Definition] = {}
        for stage in self.stages:
            if stage.reduction is None:
                definitions[stage.outputs[0]] = define(stage, definitions)
        return definitions

    def inline(self, expr: Expr) -> Expr:
        return inline(expr, self.definitions)

    def is_constant(self, expr: Expr) -> bool:
        """Whether a value is the same at every call, so that preparing it costs a call nothing."""
        varies = any(symbol.op in ("dim", "scalar") for symbol in expr.symbols)
        buffers = (buffer for read in loads_in([expr]) for buffer in read.value.in_memory)
        return bool(self.constants) and not varies and self.constants.issuperset(buffers)

    def store(self, buffer: Buffer, indices: Sequence[Expr], value: Expr, guard: Expr = TRUE) -> Store:
        """The store of a lowered value to an element of an output. A patch's goes straight to its destination."""
        patch = next((stage for stage in self.patches if buffer in stage.outputs), None)
        if patch is None or (place := patch.destination) is None:
            return Store(buffer, flatten(indices, buffer.shape), value, guard)
        point = dict(zip(patch.axes, indices, strict=True))
        offset, where = (at(self.inline(e), point) for e in (flatten(place.indices, place.after.shape), place.where))
        return Store(place.after, lower(offset), value, simplify(all_of([guard, lower(where)])))

    def downstream(self, sources: Iterable[Stage]) -> list[Stage]:
        """`sources` and every stage that depends on one of them, in order."""
        reached = {buffer for stage in sources for buffer in stage.outputs}
        found = []
        for stage in self.stages:
            if not reached.isdisjoint(stage.outputs + stage.reads):
                reached.update(stage.outputs)
                found.append(stage)
        return found

    def cut(self, stage: Stage) -> tuple[Group, Group] | None:
        """Two groups to run in turn, the second from `stage` on; None if the first would be empty."""
        later = self.downstream([stage])
        late = {buffer for member in later for buffer in member.outputs}
        # Whatever depends on an earlier reduction is stored; the rest is cheap to compute again.
        earlier = self.downstream(member for member in self.reductions if member not in later)
        costly = {buffer for member in earlier for buffer in member.outputs} - late
        wanted = [buffer for member in later for buffer in member.reads if buffer in costly]
        crossing = cheapest_to_store(wanted, earlier, stored=self.outputs)
        if not crossing and late.issuperset(self.outputs):
            defined = {buffer for member in self.stages for buffer in member.outputs}
            crossing = [buffer for buffer in stage.reads if buffer in defined]
        early = [buffer for buffer in self.outputs if buffer not in late] + crossing
        if not early or not late:
            return None
        second = Group.computing((buffer for buffer in self.outputs if buffer in late), self.stages, set(crossing))
        return Group.computing(early, self.stages), second
