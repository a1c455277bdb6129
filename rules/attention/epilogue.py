"""What an attention stores: the consumers of its result, and those of each row's maximum and total."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import attrs

from lightsched.analysis.fusion.epilogue import Element, Epilogue, Obstacle, find_epilogue, place_consumer
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import Region, Store, at, flatten, lower
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import varies
from lightsched.analysis.match.attention import Attended
from lightsched.ir.expr import TRUE, Buffer, Expr, all_of, const, less, select
from lightsched.ir.traverse import loads_in, rewrite
from lightsched.plan import Decline


def plan_epilogue(
    around: Group, found: Attended, point: dict[Expr, Expr], axes: Sequence[Expr]
) -> tuple[Epilogue, tuple[Store, ...]] | Decline:
    """The stores for each result, and those for each row, over `axes`. `around` lacks the inner stages."""
    placed = {
        each.stage.outputs[0]: Element(each.indices, around.inline(each.value), TRUE, each.stage.axes, TRUE)
        for each in found.statistics
    }
    consumers = around.downstream([found.result])
    of_rows = [each for each in around.downstream(each.stage for each in found.statistics) if each not in consumers]
    stage_of = {each.outputs[0]: each for each in of_rows}
    row_stores = []
    for buffer in (each for each in around.outputs if each in placed or each in stage_of):
        element = placed.get(buffer) or place_consumer(*around.definitions[buffer], placed)
        if isinstance(element, str) or element.covered is not TRUE:
            reason = element if isinstance(element, str) else "some of it belongs to no row"
            return Decline(f"cannot inline '{stage_of[buffer].name}': {reason}", stage_of[buffer])
        store = around.store(buffer, element.indices, lower(element.value), element.guard).at(point)
        once = (less(each, 1) for each in axes if not varies(store.offset, each))
        row_stores.append(attrs.evolve(store, guard=simplify(all_of([store.guard, *once]))))

    outputs = tuple(each for each in around.outputs if each not in placed and each not in stage_of)
    epilogue = find_epilogue(attrs.evolve(around, outputs=outputs), found.result)
    if isinstance(epilogue, Obstacle):
        return Decline(epilogue.reason, epilogue.stage)

    def held(read: Expr) -> Expr:
        own = placed.get(read.value) if read.op == "fetch" else None
        if own is None or read.args[0] is not at(flatten(own.indices, read.value.shape), point):
            return read
        return select(read.args[1], at(lower(own.value), point), const(0, read.dtype))

    stores = [each.at(point) for each in epilogue.stores]
    stores = [attrs.evolve(each, value=rewrite(each.value, held)) for each in stores] if placed else stores
    epilogue = attrs.evolve(epilogue, stores=tuple(stores))
    if readers := [each for each in consumers[1:] if not {*placed, *stage_of}.isdisjoint(each.reads)]:
        own = find_epilogue(attrs.evolve(around, outputs=tuple(each.outputs[0] for each in readers)), found.result)
        reads = loads_in(expr for store in stores for expr in store.expressions)
        if isinstance(own, Obstacle) or own.borders or any(read.value in placed for read in reads):
            reason = "it reads the maximum or the total of another row"
            return Decline(f"cannot inline '{readers[0].name}': {reason}", readers[0])
        epilogue = attrs.evolve(epilogue, borders=tuple(_without(placed, region) for region in epilogue.borders))
    return epilogue, tuple(row_stores)


def _without(buffers: Collection[Buffer], border: Region) -> Region:
    """A border reads statistics only in the branch that it does not take, and they are not in memory."""

    def dropped(read: Expr) -> Expr:
        return const(0, read.dtype) if read.op == "fetch" and read.value in buffers else read

    return Region(border.axes, tuple(attrs.evolve(each, value=rewrite(each.value, dropped)) for each in border.stores))
