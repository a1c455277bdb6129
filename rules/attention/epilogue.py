"""What an attention stores: the consumers of its result, and those of each row's maximum and total."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.analysis.fusion.epilogue import Element, Epilogue, Obstacle, find_epilogue, place_consumer
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import Store, at, flatten, lower
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import varies
from lightsched.analysis.match.attention import Attended
from lightsched.ir.expr import TRUE, Expr, all_of, const, less, select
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
    for store in (*stores, *(each for region in epilogue.borders for each in region.stores)):
        if any(read.value in placed for read in loads_in(store.expressions)):
            reader = next(each for each in consumers[1:] if not {*placed, *stage_of}.isdisjoint(each.reads))
            return Decline(f"cannot inline '{reader.name}': it reads the maximum or the total of another row", reader)
    return attrs.evolve(epilogue, stores=tuple(stores)), tuple(row_stores)
