"""Gated epilogues, which read a product's results two at a time, as a gated activation and a rotary embedding do.

The columns are reordered so that the two of a pair are neighbours, and one thread then holds both.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from lightsched.analysis.fusion.epilogue import Epilogue, Placed, place_consumer, place_results
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import Region, Store, at, lower
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.ir.expr import FALSE, ONE, TRUE, ZERO, Buffer, Expr, axis, load
from lightsched.ir.function import Combiner, Stage
from lightsched.ir.traverse import loads_in, postorder, replace

Box = tuple[Expr, ...]
Point = dict[Expr, Expr]

_MEMBER = axis("member of a pair", 2)


def find_gated_epilogue(group: Group) -> tuple[Group, Epilogue] | None:
    """The same work with the pair as its one reduction's last axis, and the stores for each pair."""
    (anchor,) = group.reductions
    assert anchor.reduction is not None
    (sums,), column = anchor.outputs, anchor.axes[-1]
    if (distance := _distance(group, sums)) is None or linear(column.extent).alignment % (2 * distance):
        return None
    high, low = axis("pairs", simplify(column.extent // (2 * distance))), axis("pair", distance)
    axes, point = (*anchor.axes[:-1], high, low, _MEMBER), {column: (high * 2 + _MEMBER) * distance + low}
    gated = attrs.evolve(
        anchor,
        outputs=(Buffer(f"pairs of {sums.name}", tuple(each.extent for each in axes), sums.dtype),),
        axes=axes,
        values=(at(anchor.values[0], point),),
        reduction=attrs.evolve(anchor.reduction, initial=(at(anchor.reduction.initial[0], point),)),
    )
    place = (*anchor.axes[:-1], column // (2 * distance), column % distance, column // distance % 2)
    view = attrs.evolve(anchor, values=(simplify(load(gated.outputs[0], place)),), reduction=None)
    stages = tuple(each for stage in group.stages for each in ((gated, view) if stage is anchor else (stage,)))
    group = attrs.evolve(group, stages=stages)
    epilogue = _epilogue(group, gated, distance)
    return None if epilogue is None else (group, epilogue)


def as_two_sums(gated: Stage) -> Stage:
    """A reduction with one output for each member of a pair."""
    assert gated.reduction is not None
    (sums,), members = gated.outputs, [{_MEMBER: ZERO}, {_MEMBER: ONE}]
    initial = tuple(at(gated.reduction.initial[0], member) for member in members)
    return attrs.evolve(
        gated,
        outputs=tuple(Buffer(f"{sums.name} ({number})", sums.shape[:-1], sums.dtype) for number in range(2)),
        axes=gated.axes[:-1],
        values=tuple(at(gated.values[0], member) for member in members),
        reduction=attrs.evolve(
            gated.reduction, combiner=Combiner.simple(["add"] * 2, [sums.dtype] * 2), initial=initial
        ),
    )


def _reads(value: Expr, sums: Buffer) -> list[Expr]:
    return [read for read in loads_in([value]) if read.value == sums]


def _distance(group: Group, sums: Buffer) -> int | None:
    """The fewest columns that lie between two results which one element of an output reads."""
    gaps = set()
    for output in group.outputs:
        reads = _reads(group.definitions[output][1], sums) if output != sums else []
        gaps |= {simplify(a.args[-1] - b.args[-1]) for a in reads for b in reads}
    return min((gap.value for gap in gaps if gap.op == "const" and gap.value > 0), default=None)


def _epilogue(group: Group, gated: Stage, distance: int) -> Epilogue | None:
    both = as_two_sums(gated)
    results, placed = place_results(both)
    stores: list[Store] = []
    borders = []
    for output in group.outputs:
        axes, value = group.definitions[output]
        if not _reads(value, gated.outputs[0]):
            borders.append(Region(axes, (group.store(output, axes, lower(value)),)))
            continue
        whole: tuple[Box, Point] = tuple(axes), {}
        for pieces in [whole], _sides(axes, value):
            found = [_stores(group, output, box, shift, distance, both, placed) for box, shift in pieces]
            if found and all(found):
                break
        else:
            return None
        stores += (store for piece in found for store in piece if store.guard is not FALSE)
    return Epilogue(results, tuple(stores), tuple(borders), gate_axis=_MEMBER)


def _sides(axes: Sequence[Expr], value: Expr) -> list[tuple[Box, Point]]:
    """The boxes on both sides of the outermost seam, as between the part of a head that is rotated and the rest."""
    for part in reversed(postorder([value], lambda part: part.op != "load")):
        whole, seam = part.args[0].args if part.op == "if" and part.args[0].op == "lt" else (ZERO, ZERO)
        if whole in axes and seam.op == whole.extent.op == "const":
            sides = {ZERO: axis("before", seam), seam: axis("after", simplify(whole.extent - seam))}
            return [
                (tuple(side if each is whole else each for each in axes), {whole: side + start})
                for start, side in sides.items()
            ]
    return []


def _stores(
    group: Group, output: Buffer, piece: Box, shift: Point, distance: int, both: Stage, placed: Placed
) -> list[Store]:
    """The stores of a piece of an output, or none."""
    indices = {each: shift.get(each, each) for each in group.definitions[output][0]}
    for box, points in _halvings(piece, distance):
        places = ({each: at(index, point) for each, index in indices.items()} for point in points)
        stores = [store for place in places if (store := _store(group, output, box, place, both, placed))]
        if len(stores) == len(points):
            return stores
    return []


def _halvings(axes: Sequence[Expr], distance: int) -> Iterator[tuple[Box, list[Point]]]:
    """Ways to cover a box by one smaller box or two, each as that box and the points that it stands for."""
    yield tuple(axes), [{}]
    for position, whole in reversed(list(enumerate(axes))):
        for step in dict.fromkeys([distance, 1]):
            if linear(whole.extent).alignment % (2 * step) == 0:
                high, low = axis("halves", simplify(whole.extent // (2 * step))), axis("half", step)
                box = (*axes[:position], high, low, *axes[position + 1 :])
                yield box, [{whole: (high * 2 + half) * step + low} for half in range(2)]


def _store(group: Group, output: Buffer, box: Box, point: Point, both: Stage, placed: Placed) -> Store | None:
    """The store of a part of an output, if each of its elements reads a pair of its own."""
    axes, value = group.definitions[output]
    value = at(value, point)
    reads = _reads(value, group.reductions[0].outputs[0])
    if any(read.args[-1] not in (ZERO, ONE) for read in reads):
        return None
    members = {read: load(both.outputs[read.args[-1].value], read.args[:-1]) for read in reads}
    element = place_consumer(box, replace(value, members), placed)
    if isinstance(element, str) or element.covered is not TRUE:
        return None
    within = dict(zip(box, element.indices, strict=True))
    indices = [at(at(each, point), within) for each in axes]
    return group.store(output, indices, lower(element.value), element.guard)
