"""Groups that one launch could run, and the sizes at which the cost model prefers that launch to theirs."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import reduce
from itertools import groupby

import attrs

from lightsched.analysis.fusion.grouped import numbering_of
from lightsched.analysis.fusion.horizontal import family_of, joined_term, plain_product
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.ranges import SizeRange
from lightsched.analysis.index.simplify import conjuncts, simplify
from lightsched.analysis.ordering import gives, needs
from lightsched.ir.expr import FALSE, TRUE, Buffer, Expr, all_of, binary, unary
from lightsched.ir.function import Stage
from lightsched.ir.traverse import loads_in
from lightsched.plan import Plan
from lightsched.schedule.scheduled import modelled_seconds
from lightsched.target import Target

_MOST_FUSED_PRODUCTS = 4  # each one more costs every load a comparison
_ROW_BANDS = (*((rows, (rows,)) for rows in (1, 16, 64, 128, 512, 2048)), (None, (8192,)))  # that are judged apart


@attrs.define(eq=False)
class Cluster:
    """Groups that can run one after another, and perhaps as one."""

    groups: list[Group]
    products: list[Stage] = attrs.Factory(list)
    terms: list[Expr] = attrs.Factory(list)
    numbering: Group | None = None  # of the product's groups of rows

    def combined(self, whole: Group, readers: Mapping[Buffer, Collection[Group]]) -> Group:
        members = {stage for group in (self.numbering, *self.groups) if group for stage in group.stages}
        outputs = (output for group in self.groups for output in group.outputs)
        wanted = (each for each in outputs if each in whole.outputs or not {*readers.get(each, ())} <= {*self.groups})
        return Group(tuple(stage for stage in whole.stages if stage in members), tuple(wanted))


def _needs(group: Group) -> set[Buffer]:
    """What must be in memory. A patch waits even for what its own group computes again."""
    own = {buffer for stage in group.stages for buffer in stage.outputs}
    read = {buffer for stage in group.stages for buffer in stage.reads} - own
    return read.union(*(set(needs(patch)) - set(patch.reads) for patch in group.patches))


def _gives(group: Group) -> list[Buffer]:
    return [*group.outputs, *(buffer for patch in group.patches for buffer in gives(patch))]


def readers_of(groups: Iterable[Group]) -> dict[Buffer, list[Group]]:
    readers: dict[Buffer, list[Group]] = {}
    for group in groups:
        for buffer in _needs(group):
            readers.setdefault(buffer, []).append(group)
    return readers


def find_clusters(groups: Sequence[Group], outputs: Collection[Buffer]) -> list[Cluster]:
    """All the groups, in an order in which they can run: a product moves up to the first that it is fused with."""
    clusters: list[Cluster] = []
    place: dict[Buffer, int] = {}  # the cluster that gives a buffer
    families: dict[Hashable, int] = {}
    readers = readers_of(groups)
    for group in groups:
        position, needed = len(clusters), _needs(group)
        clusters.append(Cluster([group]))
        if (product := plain_product(group)) is not None:
            term = group.inline(product.values[0])
            family = family_of(product, term)
            first = families.get(family)
            if first is not None and _can_join(clusters[first], first, group, term, needed, place):
                clusters[position].groups.clear()
                clusters[position := first].groups.append(group)
            elif source := _numbering(term, clusters, place):
                clusters[position].numbering = numbering = source.groups[0]
                if numbering.outputs[0] not in outputs and readers[numbering.outputs[0]] == [group]:
                    clusters[position].groups.insert(0, source.groups.pop())
            else:
                families[family] = position
            clusters[position].products.append(product)
            clusters[position].terms.append(term)
        place |= dict.fromkeys(_gives(group), position)
    return [cluster for cluster in clusters if cluster.groups]


def _can_join(
    cluster: Cluster, position: int, group: Group, term: Expr, needed: set[Buffer], place: Mapping[Buffer, int]
) -> bool:
    """Only the consumers of a product may read what those fused with it give, which must be no buffer's version."""
    (product,) = group.reductions
    assert product.reduction is not None
    if len(cluster.products) == _MOST_FUSED_PRODUCTS or any(place.get(buffer, -1) > position for buffer in needed):
        return False
    shared = {buffer for buffer in needed if place.get(buffer) == position}
    summed = {read.value for read in loads_in([term, group.inline(product.reduction.initial[0])])}
    results = {
        each for member in cluster.groups for stage in member.downstream(member.reductions) for each in stage.outputs
    }
    if (shared and group.patches) or not shared <= results - summed:
        return False
    return joined_term([*cluster.products, product], [*cluster.terms, term]) is not None


def _numbering(term: Expr, clusters: Sequence[Cluster], place: Mapping[Buffer, int]) -> Cluster | None:
    """The cluster that does nothing but number the groups of rows for this term."""
    for read in loads_in([term]):
        groups = clusters[place[read.value]].groups if read.value in place else []
        if len(groups) == 1 and groups[0].outputs == groups[0].stages[-1].outputs:
            (group,) = groups
            if group.reductions == group.stages[-1:] and numbering_of(group, group.stages[-1]):
                return clusters[place[read.value]]
    return None


def sizes_to_combine(
    product: Stage, combined: Sequence[Plan], apart: Sequence[Plan], constants: Collection[Buffer], target: Target
) -> tuple[Expr, Expr]:
    """The sizes at which the combined plans are no slower, and the other sizes."""

    def seconds(plans: Sequence[Plan], dims: Mapping[str, int]) -> float:
        launches = (each for plan in plans for each in plan.launches if estimate(each.when, dims))
        each_call = (each for each in launches if not {*each.buffers} <= {*constants, *each.writes})
        return sum(modelled_seconds(each, target, dims) for each in each_call if estimate(each.blocks, dims))

    sizes, ranges = {True: FALSE, False: FALSE}, SizeRange().divided(volume(product.axes[:-1]), _ROW_BANDS)
    for verdict, alike in groupby(ranges, lambda rows: seconds(combined, rows.typical) <= seconds(apart, rows.typical)):
        sizes[verdict] = binary("or", sizes[verdict], reduce(SizeRange.joined, alike).when)
    return simplify(sizes[True]), simplify(sizes[False])


def only_at(sizes: Expr, plan: Plan) -> Plan:
    """The plan for just these sizes, without the kernels that none of them would run."""
    if sizes is TRUE:
        return plan
    launches = (each for each in plan.launches if not _exclude_each_other(each.when, sizes))
    return Plan(attrs.evolve(each, when=all_of([sizes, each.when])) for each in launches)


def _exclude_each_other(first: Expr, second: Expr) -> bool:
    for one, other in (first, second), (second, first):
        if one.op == "or":
            return all(_exclude_each_other(part, other) for part in one.args)
    return any(NO_FACTS.assuming(first).proves(unary("not", part)) for part in conjuncts(second))
