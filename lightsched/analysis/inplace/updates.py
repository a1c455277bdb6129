"""Scatters, and writes to a part of a parameter, as patches: stages over just the elements that change.

A patch turns one version of a buffer into the next, and `schedule/storage.py` later gives the versions one memory
wherever no reader can tell. The stage that a patch replaces stays, as a view of the new version. An update of a
view, such as a slice of a slice, patches the buffer behind the view. What is not recognised is computed whole.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter

import attrs

from lightsched.analysis.group import Definition, Group
from lightsched.analysis.index.addresses import at, flatten, inside, unflatten, volume
from lightsched.analysis.index.estimates import can_estimate, estimate
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.invert import invert
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.simplify import conjuncts, linear, margin, simplify
from lightsched.analysis.inplace.repeats import FEW_UPDATES, Repeats, Writes, overwrites
from lightsched.analysis.normalise import normalise_stage
from lightsched.analysis.ordering import Order, ancestors, gives, needs
from lightsched.ir.dtypes import FLOATS, INDEX
from lightsched.ir.expr import (
    TRUE,
    ZERO,
    Buffer,
    Expr,
    all_of,
    axis,
    binary,
    cast,
    const,
    if_then_else,
    less,
    load,
    select,
    slot,
)
from lightsched.ir.function import Combiner, Destination, Function, Stage
from lightsched.ir.scatters import Scatter, as_scatter, mentions
from lightsched.ir.traverse import loads_in, postorder, rewrite, substitute

_FEW_PLACES = 32  # for so few, each place may as well reduce over all the updates
# Integers fold in any order. Comparing each update with this many places costs less than sorting it,
_COUNTED_PLACES = 256
_COUNTED_PAIRS = 2**24  # and this many comparisons in all cost less than the sort's launches
_PLAIN_PLACE = 12  # operations and constants: a load, and the wrapping of a negative index
_FARTHEST_PRODUCER = 256  # stages before a patch that may join its launch; it keeps the pass linear
_WIDE_ROW = 32  # elements that share a place, beside which finding each row's update costs little


def with_patches(function: Function, work: Group) -> Group:
    """Some of a function's normalised stages, in an order in which old versions are read as early as they can be."""
    stages, outputs, wanted = work.stages, work.outputs, set(work.outputs)
    updated = [(p.input, p.output) for p in function.parameters if p.input and p.output and p.output in wanted]
    if not updated and not any(map(as_scatter, stages)):
        return work
    patcher = _Patcher(function, work, updated)
    for stage in stages:
        patcher.add(stage)
    order = Order(ancestors(patcher.finished(), outputs))
    readers: dict[Buffer, list[Stage]] = defaultdict(list)
    for stage in order.stages:
        for buffer in stage.reads:
            readers[buffer].append(stage)
    for patch in [stage for stage in order.stages if stage.destination]:
        _put_after_old_readers(order, patch, readers, wanted)
    patched = order.stages
    inlinable = {stage.outputs[0] for stage in patched if stage.reduction is None}
    stored = [*outputs, *(buffer for buffer in patcher.stored if buffer in inlinable)]
    for stage in patched:
        if place := stage.destination:
            stored += (*stage.outputs, *(each for each in place.waits_for if each in inlinable or each == place.before))
    return Group(tuple(_counters_last(patched, {output for _, output in updated})), tuple(dict.fromkeys(stored)))


def _carrying(stages: Sequence[Stage], outputs: Sequence[Buffer]) -> set[Buffer]:
    """The buffers whose elements may reach `outputs` unchanged."""
    found = set(outputs)
    for stage in reversed(stages):
        if not found.isdisjoint(stage.outputs):
            pending = list(stage.reduction.initial if stage.reduction else stage.values)
            for part in postorder(pending, lambda part: part.op in ("if", "select")):
                if part.op == "load":
                    found.add(part.value)
    return found


class _Patcher:
    def __init__(self, function: Function, work: Group, updated: Sequence[tuple[Buffer, Buffer]]) -> None:
        stages, self._outputs = work.stages, work.outputs
        self._carrying = _carrying(stages, [output for _, output in updated])
        self._computed = {buffer for stage in stages for buffer in stage.outputs}
        self._names = {buffer.name for buffer in (*function.inputs, *self._computed)}
        self._names.update(buffer.name for stage in function.stages for buffer in stage.outputs)
        self._versions = {source for source, _ in updated}  # of the parameters that are updated
        self._views: dict[Buffer, Definition] = {}  # each one load of a version
        self._patches: dict[Buffer, Stage] = {}  # by the version that they make
        self._repeats = Repeats(self._add_new, self._fresh)
        self._stages: list[Stage] = []
        self.stored: list[Buffer] = []  # that must not be inlined
        self._reduced: set[Buffer] = set()  # that a reduction's launch might store

    def add(self, stage: Stage) -> None:
        if stage.reduction or not self._reduced.isdisjoint(stage.reads):
            self._reduced.update(stage.outputs)
        is_carrying = not self._carrying.isdisjoint(stage.outputs)
        if (scatter := as_scatter(stage)) is not None and self._add_scatter(stage, scatter, is_carrying):
            return
        if stage.reduction is None and is_carrying and self._add_partial_write(stage):
            return
        self._repeats.note(stage)
        self._keep(stage)

    def finished(self) -> list[Stage]:
        """The stages, with an output in the place of the version that it equals."""
        renamed: dict[Buffer, Buffer] = {}
        for output in self._outputs:
            if output in self._views:
                axes, value = self._views[output]
                if value.value in self._patches and _is_whole(value, axes):
                    renamed.setdefault(value.value, output)
        dropped = set(renamed.values())
        return [_renamed(stage, renamed) for stage in self._stages if dropped.isdisjoint(stage.outputs)]

    def _keep(self, stage: Stage) -> None:
        if stage.reduction is None and (view := self._resolved(stage.values[0])) is not None:
            self._views[stage.outputs[0]] = stage.axes, view
        self._stages.append(stage)

    def _fresh(self, wanted: str) -> str:
        numbered = (f"{wanted}_{number}" if number else wanted for number in itertools.count())
        name = next(name for name in numbered if name not in self._names)
        self._names.add(name)
        return name

    def _add_new(self, stage: Stage) -> None:
        self._stages.append(normalise_stage(stage, self._computed))
        self._computed.update(stage.outputs)

    def _resolved(self, value: Expr) -> Expr | None:
        """A value as one load of a version, if it is a load of one or of a view of one."""
        if value.op != "load" or any(index.has_load for index in value.args):
            return None
        if value.value in self._views:
            axes, view = self._views[value.value]
            return at(view, dict(zip(axes, value.args, strict=True)))
        return value if value.value in self._versions or value.value in self._patches else None

    def _base(self, old: Expr, axes: Sequence[Expr]) -> Expr | None:
        """The old value as a load of a version of a parameter, if each point of `axes` has an element of its own."""
        base = self._resolved(old)
        if base is None or base.value not in self._versions:
            return None
        if _is_whole(base, axes):
            return base
        if any(inside(read.args, read.value.shape) is not TRUE for read in (old, base)):
            return None
        element = [axis(f"element{d}", extent) for d, extent in enumerate(base.value.shape)]
        inverse = invert(axes, base.args, base.value.shape, element)
        return base if inverse is not None and not inverse.free else None

    def _add_scatter(self, stage: Stage, scatter: Scatter, is_carrying: bool) -> bool:
        reduction = stage.reduction
        assert reduction is not None
        bases = [self._base(old, stage.axes) if is_carrying else None for old in reduction.initial]
        updates, places = volume(reduction.axes), volume(list(scatter.places))
        if updates.op == "const" and updates.value <= FEW_UPDATES:
            if not any(bases) and not self._repeats.covers_all(stage, scatter):
                return False
        elif _is_counting(stage):
            self._add_count(stage, scatter)
            return True
        elif bounds(places)[1] <= _FEW_PLACES and reduction.combiner.associative:
            return False
        covers_all = not any(bases) and self._repeats.covers_all(stage, scatter)
        if not any(bases) and not covers_all and self._add_gather(stage, scatter):
            return True
        writes = self._repeats.writes(stage, scatter)
        for output, base, old, value in zip(stage.outputs, bases, reduction.initial, writes.values, strict=True):
            if covers_all:
                base = simplify(load(output, stage.axes))
            elif base is None and old.op == "load" and _is_whole(old, stage.axes):
                base = old
            elif base is None:
                start = Buffer(self._fresh(f"{output.name}_start"), output.shape, output.dtype)
                self._add_new(Stage(stage.name, (start,), stage.axes, (old,), None, stage.location))
                base = simplify(load(start, stage.axes))
            self._patch(stage, output, base, attrs.evolve(writes, values=(value,)), covers_all)
        return True

    def _add_count(self, stage: Stage, scatter: Scatter) -> None:
        """Every element looks at every update, so a place that takes work to find, as a histogram's bin, is stored."""
        reduction, conditions = stage.reduction, [scatter.where]
        assert reduction is not None
        for own, place in scatter.places.items():
            if len(postorder([place], lambda part: part.op != "load")) > _PLAIN_PLACE and place.has_load:
                axes = tuple(each for each in (*stage.axes, *reduction.axes) if mentions([place], [each]))
                found = Buffer(self._fresh(f"{stage.name}_places"), tuple(each.extent for each in axes), "int32")
                value = cast(select(inside([place], [own.extent]), place, const(-1)), "int32")
                self._add_new(Stage(found.name, (found,), axes, (value,), None, stage.location))
                self.stored.append(found)
                place = cast(load(found, axes), INDEX)
            conditions.append(binary("eq", own, place))
        self._add_new(attrs.evolve(stage, reduction=attrs.evolve(reduction, where=all_of(conditions))))

    def _add_gather(self, stage: Stage, scatter: Scatter) -> bool:
        """Where most rows of a new buffer are overwritten, find each row's update, and write every row just once."""
        reduction, places = stage.reduction, tuple(scatter.places)
        assert reduction is not None
        shared, updates = [each for each in stage.axes if each not in places], volume(reduction.axes)
        if not overwrites(reduction.combiner) or mentions([*scatter.places.values(), reduction.where], shared):
            return False
        if estimate(volume(shared)) < _WIDE_ROW or 2 * estimate(updates) < estimate(volume(places)):
            return False
        rows = (read for read in loads_in(stage.values) if mentions([read], shared))
        if any(read.value in self._reduced for read in rows) or bounds(updates)[1] >= 2**31:
            return False  # a product's epilogue scatters its rows at no cost
        found = Buffer(self._fresh(f"{stage.name}_source"), tuple(each.extent for each in places), "int32")
        running, incoming = slot("running0", "int32"), slot("incoming0", "int32")
        combiner = Combiner((running,), (incoming,), (incoming,), associative=False)
        search = attrs.evolve(reduction, combiner=combiner, initial=(const(-1, "int32"),))
        number = cast(flatten(reduction.axes, [each.extent for each in reduction.axes]), "int32")
        self._computed.add(found)
        self.add(
            normalise_stage(Stage(found.name, (found,), places, (number,), search, stage.location), self._computed)
        )
        source = cast(load(found, places), INDEX)
        point = unflatten(binary("max", source, ZERO), reduction.axes)
        step = {slot: at(value, point) for slot, value in zip(reduction.combiner.incoming, stage.values, strict=True)}
        for output, result, old in zip(stage.outputs, reduction.combiner.results, reduction.initial, strict=True):
            value = if_then_else(less(source, 0), old, substitute(result, step))
            self._add_new(Stage(stage.name, (output,), stage.axes, (value,), None, stage.location))
        return True

    def _add_partial_write(self, stage: Stage) -> bool:
        """Take on `new if condition else old`, where the condition confines the axes to a box."""
        value, conditions = stage.values[0], []
        if value.op not in ("if", "select") or (base := self._base(old := value.args[2], stage.axes)) is None:
            return False
        while value.op in ("if", "select") and value.args[2] is old:
            conditions += conjuncts(value.args[0])
            value = value.args[1]
        condition = all_of(conditions)
        axes, point = _confined(stage.axes, conditions)
        if (version := self._already_made(stage, base, condition, value, point)) is not None:
            self._keep(attrs.evolve(stage, values=(load(version, base.args),)))
            return True
        if axes == stage.axes:
            return False
        writes = Writes(axes, tuple(point.values()), (at(value, point),), at(condition, point))
        self._patch(stage, stage.outputs[0], base, writes)
        return True

    def _already_made(
        self, stage: Stage, base: Expr, condition: Expr, value: Expr, point: dict[Expr, Expr]
    ) -> Buffer | None:
        """The version that equals the stage, if all it does is to put an updated view back where it came from."""
        new = self._resolved(value)
        patch = self._patches.get(new.value) if new is not None else None
        place = patch.destination if patch else None
        if new is None or place is None or place.before != base.value:
            return None
        if any(at(a, point) is not at(b, point) for a, b in zip(new.args, base.args, strict=True)):
            return None
        # Every element that the patch changes must be one at which the stage takes the new value.
        element = [axis(f"element{d}", extent) for d, extent in enumerate(base.value.shape)]
        if (inverse := invert(stage.axes, base.args, base.value.shape, element)) is None:
            return None
        changed = at(at(condition, inverse.point), dict(zip(element, place.indices, strict=True)))
        return new.value if NO_FACTS.assuming(place.where).proves(changed) else None

    def _patch(self, stage: Stage, output: Buffer, base: Expr, writes: Writes, covers_all: bool = False) -> None:
        """Make `output`, which is `base` but for the writes, a view of a new version."""
        before, shape = base.value, tuple(each.extent for each in writes.axes)
        after = Buffer(self._fresh(f"{output.name}_updated"), before.shape, before.dtype)
        values, patch = (Buffer(self._fresh(f"{output.name}_{w}"), shape, output.dtype) for w in ("values", "patch"))
        self._add_new(Stage(stage.name, (values,), writes.axes, writes.values, None, stage.location))
        indices = tuple(at(index, dict(zip(stage.axes, writes.indices, strict=True))) for index in base.args)
        where = NO_FACTS.remainder(all_of([writes.where, inside(writes.indices, output.shape)]))
        destination = Destination(
            None if covers_all else before, after, indices, where, () if covers_all else (before,)
        )
        value = load(values, writes.axes)
        self._add_new(Stage(stage.name, (patch,), writes.axes, (value,), None, stage.location, destination))
        self._patches[after] = self._stages[-1]
        if before in self._versions:
            self._versions.add(after)
        self._keep(Stage(stage.name, (output,), stage.axes, (load(after, base.args),), None, stage.location))


def _is_counting(stage: Stage) -> bool:
    """Whether a scatter of integers, as a histogram, is best left a reduction over all the updates for each place."""
    reduction, elements = stage.reduction, volume(stage.axes)
    assert reduction is not None
    if not reduction.combiner.simple_ops or any(each.dtype in FLOATS for each in stage.outputs):
        return False
    most = bounds(elements)[1]
    return most <= _COUNTED_PLACES or most * bounds(volume(reduction.axes))[1] <= _COUNTED_PAIRS


def _is_whole(read: Expr, axes: Sequence[Expr]) -> bool:
    """Whether a load gives every element of its buffer, each at its own index."""
    shape = [simplify(extent) for extent in read.value.shape]
    return shape == [each.extent for each in axes] and read.args == tuple(map(simplify, axes))


def _confined(axes: Sequence[Expr], conditions: Sequence[Expr]) -> tuple[tuple[Expr, ...], dict[Expr, Expr]]:
    """A box, and distinct values of `axes` at its points, which include all that meet the conditions."""
    box: list[Expr] = []
    point = {each: each for each in axes}
    fixed: dict[Expr, Expr] = {}
    for whole in axes:
        sides = (pair for part in conditions if part.op == "eq" for pair in (part.args, part.args[::-1]))
        gaps = (linear(a) - linear(b) for a, b in sides if a.dtype == whole.dtype)
        values = ((gap.without(whole) * -1).to_expr() for gap in gaps if gap.terms.get(whole) == 1)
        value = next((value for value in values if not mentions([value], [whole, *fixed])), None)
        if value is not None and not mentions(fixed.values(), [whole]):
            fixed[whole] = value
            continue
        starts: list[Expr] = []
        stops: list[Expr] = []
        for form in filter(None, map(margin, conditions)):
            rest = form.without(whole).to_expr()
            if abs(form.terms.get(whole, 0)) == 1 and not mentions([rest], axes):
                if form.terms[whole] > 0:
                    starts.append(0 - rest)
                else:
                    stops.append(rest + 1)
        spans = ((start, simplify(stop - start)) for start in [*starts, ZERO] for stop in [*stops, whole.extent])
        start, length = min(
            ((start, length) for start, length in spans if can_estimate(length)),
            key=lambda span: (len(span[1].symbols), span[1].op == "const" and span[1].value),
        )
        box.append(axis(whole.value, simplify(binary("max", length, ZERO))))
        point[whole] = simplify(box[-1] + start)
    return tuple(box), point | {whole: at(value, point) for whole, value in fixed.items()}


def _renamed(stage: Stage, names: Mapping[Buffer, Buffer]) -> Stage:
    def change(root: Expr) -> Expr:
        def read(expr: Expr) -> Expr:
            return load(names[expr.value], expr.args) if expr.op == "load" and expr.value in names else expr

        return rewrite(root, read, lambda expr: expr.has_load)

    if (place := stage.destination) is not None:
        before, after = (names.get(version, version) for version in (place.before, place.after))  # type: ignore[arg-type]
        place = Destination(before, after, place.indices, place.where, (before,) if before else ())
        return attrs.evolve(stage, destination=place)
    # Only the views that stand for patched stages read a version by its own name.
    return stage if names.keys().isdisjoint(stage.reads) else attrs.evolve(stage, values=(change(stage.values[0]),))


def _put_after_old_readers(
    order: Order, patch: Stage, readers: Mapping[Buffer, Sequence[Stage]], outputs: Collection[Buffer]
) -> None:
    """Have a patch wait for whatever reads the version before it, and bring forward what else it waits for."""
    destination = patch.destination
    assert destination is not None
    settled: dict[Buffer, None] = {}
    if (old := destination.before) is not None:
        follows = order.descendants(patch)
        pending, seen = [old], {old}
        for buffer in pending:
            for reader in sorted(readers[buffer], key=order.place):
                result = reader.outputs[0]
                is_cheaper_unstored = reader.values[0].op == "load" or 2 * estimate(result.size) > estimate(old.size)
                if follows(reader):
                    settled[buffer] = None
                elif reader.reduction or reader.destination or result in outputs or not is_cheaper_unstored:
                    settled[gives(reader)[-1]] = None
                elif result not in seen:
                    seen.add(result)
                    pending.append(result)
    waits_for = tuple(dict.fromkeys([*destination.waits_for, *settled]))
    order.move_before(waits_for, patch)
    order.replace(attrs.evolve(patch, destination=attrs.evolve(destination, waits_for=waits_for)))
    # The patch can join the launch that makes its values only if all else comes before that one.
    near = order.stages[max(order.place(patch) - _FARTHEST_PRODUCER, 0) : order.place(patch)]
    if any(map(attrgetter("reduction"), near)):
        producers = ancestors(near, [read.value for read in loads_in(patch.values)])
        if anchor := next((stage for stage in reversed(producers) if stage.reduction), None):
            places = [read.value for read in loads_in([*destination.indices, destination.where])]
            order.move_before([*waits_for, *places], anchor)


def _counters_last(stages: list[Stage], updated: Collection[Buffer]) -> list[Stage]:
    """Parameters that are rewritten with no reduction, as a counter is, go last: together, and after their readers."""
    needed = {buffer for stage in stages for buffer in needs(stage)}
    costly: set[Buffer] = set()
    last = set()
    for stage in stages:
        if stage.reduction or stage.destination or not costly.isdisjoint(stage.reads):
            costly.update(gives(stage))
        elif stage.outputs[0] in updated and stage.outputs[0] not in needed:
            last.add(stage)
    return sorted(stages, key=last.__contains__)
