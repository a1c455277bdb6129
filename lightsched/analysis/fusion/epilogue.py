"""Consumers of a reduction, rewritten as stores made by whoever holds each result.

Consumers are inverted one stage at a time. Elements of an output that read no result, such as
the frame of a pad, are its border. Every element is in exactly one store or one border.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.analysis.group import Group, inline
from lightsched.analysis.index.addresses import Region, Store, at, flatten, inside, lower
from lightsched.analysis.index.facts import NO_FACTS, Facts, path_facts
from lightsched.analysis.index.invert import invert
from lightsched.analysis.index.simplify import conjuncts, margin, simplify
from lightsched.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Buffer,
    Expr,
    all_of,
    at_most,
    axis,
    binary,
    cast,
    const,
    less,
    select,
    slot,
    symbols_of,
    unary,
)
from lightsched.ir.function import Stage
from lightsched.ir.traverse import loads_in, replace, rewrite, substitute

Box = dict[Expr, tuple[Expr, Expr]]  # axis -> [start, stop)


@attrs.frozen
class Epilogue:
    """All that a group stores, in terms of its reduction's axes."""

    results: tuple[Expr, ...]  # slots for the finished, unrounded results, the initial value included
    stores: tuple[Store, ...]
    borders: tuple[Region, ...]
    gate_axis: Expr | None = None  # of extent 2. The stores lack it, and have a result for each of its values


@attrs.frozen
class Obstacle:
    """A consumer that cannot be computed from one result alone."""

    stage: Stage
    reason: str


@attrs.frozen
class Element:
    """The element of a buffer that belongs to one result."""

    indices: tuple[Expr, ...]
    value: Expr
    guard: Expr  # over the reduction's axes: whether this result has an element
    axes: tuple[Expr, ...]
    covered: Expr  # over `axes`, the buffer's own: whether that element belongs to a result


Placed = dict[Buffer, Element]


def place_results(anchor: Stage) -> tuple[tuple[Expr, ...], Placed]:
    """Slots for a reduction's results, and those as the elements of its outputs."""
    results = tuple(slot(f"result{i}", buffer.dtype) for i, buffer in enumerate(anchor.outputs))
    own = tuple(map(simplify, anchor.axes))
    return results, {
        buffer: Element(own, cast(result, buffer.dtype), TRUE, anchor.axes, TRUE)
        for buffer, result in zip(anchor.outputs, results, strict=True)
    }


def find_epilogue(group: Group, anchor: Stage) -> Epilogue | Obstacle:
    """Fuse everything in `group` that is not a producer of `anchor` behind it."""
    results, placed = place_results(anchor)
    other = next((stage for stage in group.reductions if stage is not anchor), None)
    if other is not None:
        return Obstacle(other, f"'{other.name}' is a further reduction")
    consumers = group.downstream([anchor])[1:]
    dependent = {stage.outputs[0] for stage in consumers}
    side = {buffer: definition for buffer, definition in group.definitions.items() if buffer not in dependent}
    for stage in consumers:
        found = place_consumer(stage.axes, inline(stage.values[0], side), placed)
        if isinstance(found, str):
            return Obstacle(stage, f"cannot inline '{stage.name}': {found}")
        placed[stage.outputs[0]] = found

    stores, borders = [], []
    for buffer in group.outputs:
        covered = FALSE
        if buffer in placed:
            element = placed[buffer]
            covered = element.covered
            stores.append(group.store(buffer, element.indices, lower(element.value), element.guard))
        if covered is not TRUE:
            axes, value = group.definitions[buffer]
            borders += _border(group.store(buffer, axes, lower(_without_loads(value, anchor.outputs))), axes, covered)
    return Epilogue(results, tuple(store for store in stores if store.guard is not FALSE), tuple(borders))


def place_consumer(axes: tuple[Expr, ...], value: Expr, placed: Placed) -> Element | str:
    """Where a consumer's element for one result lies, or why there is not exactly one."""
    reads = [(load, facts) for load, facts in path_facts(value) if load.value in placed]
    if not reads:
        return "it does not use the result"
    boxes = [_reading_box(axes, load, facts) for load, facts in reads]
    box = boxes[0]
    if any(other != box for other in boxes):
        return "its elements read more than one result each"
    if box is None:
        return "the part of it that reads the result is not a box"
    shrunk = {whole: axis(whole.value, simplify(stop - start)) for whole, (start, stop) in box.items()}
    shifted = {whole: shrunk[whole] + start for whole, (start, _) in box.items()}

    first = reads[0][0]
    source = placed[first.value]
    indices = [at(index, shifted) for index in first.args]
    inverse = invert(list(shrunk.values()), indices, first.value.shape, source.indices)
    if inverse is None:
        return "its index into the result has no inverse"
    if inverse.free:
        return "several of its elements read each result"
    point = {whole: at(shifted[whole], inverse.point) for whole in axes}
    covered = _covered_at(source, first)
    guard = simplify(all_of([source.guard, inverse.guard]))
    for load, _ in reads[1:]:
        other = placed[load.value]
        alike = (load.args, other.indices) == (first.args, source.indices)
        if not alike and at(flatten(load.args, load.value.shape), point) is not flatten(
            other.indices, load.value.shape
        ):
            return "its elements read more than one result each"
        if _covered_at(other, load) is not covered or not NO_FACTS.assuming(guard).proves(other.guard):
            return "it reads parts of the result that are padded or sliced differently"

    in_box = all_of(check for a, (start, stop) in box.items() for check in (at_most(start, a), less(a, stop)))
    in_box = NO_FACTS.remainder(in_box)
    held = {load: slot(f"held{i}", load.dtype) for i, (load, _) in enumerate(reads)}
    value = _settle(replace(value, held), NO_FACTS.assuming(in_box))
    value = at(value, point | {held[load]: placed[load.value].value for load in held})
    return Element(tuple(point.values()), cast(value, value.dtype), guard, axes, simplify(all_of([in_box, covered])))


def _covered_at(source: Element, load: Expr) -> Expr:
    return at(source.covered, dict(zip(source.axes, load.args, strict=True)))


def _reading_box(axes: Sequence[Expr], load: Expr, facts: Facts) -> Box | None:
    """A box that holds every point which makes this load, and in which the load is always in range."""
    needed = inside(load.args, load.value.shape)
    box, used = _box_of(axes, facts.conditions if needed is not TRUE else ())
    return box if Facts(tuple(used)).proves(needed) else None


def _box_of(axes: Sequence[Expr], conditions: Sequence[Expr]) -> tuple[Box, list[Expr]]:
    """The box that the conditions on single axes describe, and those conditions."""
    box = {a: (ZERO, a.extent) for a in axes}
    used = []
    for condition in conditions:
        form = margin(condition)
        bounded = [a for a in axes if a in symbols_of(condition)]
        if form is None or len(bounded) != 1 or abs(form.terms.get(bounded[0], 0)) != 1:
            continue
        rest = form.without(bounded[0]).to_expr()
        if rest.has_load or any(symbol.op != "dim" for symbol in symbols_of(rest)):
            continue
        start, stop = box[bounded[0]]
        if form.terms[bounded[0]] > 0:
            start = _smaller(_larger(start, simplify(0 - rest)), stop)
        else:
            stop = _larger(_smaller(stop, simplify(rest + 1)), start)
        box[bounded[0]] = start, stop
        used.append(condition)
    return box, used


def _smaller(a: Expr, b: Expr) -> Expr:
    return simplify(binary("min", a, b))


def _larger(a: Expr, b: Expr) -> Expr:
    return simplify(binary("max", a, b))


def _settle(value: Expr, facts: Facts) -> Expr:
    """Take the branches that `facts` decide."""

    def choose(expr: Expr) -> Expr:
        if expr.op == "if" and facts.proves(expr.args[0]):
            return expr.args[1]
        if expr.op == "if" and any(facts.proves(unary("not", part)) for part in conjuncts(expr.args[0])):
            return expr.args[2]
        return expr

    return rewrite(value, choose) if facts.conditions else value


def _without_loads(value: Expr, buffers: Sequence[Buffer]) -> Expr:
    """`value` for places where it is known not to use `buffers`."""
    return replace(value, {load: const(0, load.dtype) for load in loads_in([value]) if load.value in buffers})


def _border(store: Store, axes: tuple[Expr, ...], covered: Expr) -> list[Region]:
    box, used = _box_of(axes, conjuncts(covered))
    if used != conjuncts(covered):
        return [Region(axes, (attrs.evolve(store, guard=simplify(all_of([store.guard, unary("not", covered)]))),))]
    # Outside a box is one slab per axis: within the box on earlier axes, and outside it on this one.
    regions = []
    point = {a: a for a in axes}
    ranges = list(axes)
    for position, (whole, (start, stop)) in enumerate(box.items()):
        if (start, stop) == (ZERO, whole.extent):
            continue
        outside = ranges[position] = axis(whole.value, simplify(whole.extent - (stop - start)))
        skip = select(less(outside, start), ZERO, stop - start)
        regions.append(Region(tuple(ranges), (store.at(point | {whole: outside + skip}),)))
        ranges[position] = axis(whole.value, simplify(stop - start))
        point[whole] = ranges[position] + start
    return regions


def finish(epilogue: Epilogue, values: Sequence[Expr]) -> tuple[Store, ...]:
    """The stores, with the results given in terms of whatever a kernel accumulated."""
    results = dict(zip(epilogue.results, values, strict=True))
    return tuple(attrs.evolve(store, value=substitute(store.value, results)) for store in epilogue.stores)
