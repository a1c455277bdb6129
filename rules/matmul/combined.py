"""Several groups' work as one product: horizontal fusion, a gated epilogue, and a grouped GEMM."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator

import attrs

from lightsched.analysis.fusion.epilogue import Obstacle, find_epilogue
from lightsched.analysis.fusion.gated import find_gated_epilogue
from lightsched.analysis.fusion.graph import GroupGraph
from lightsched.analysis.fusion.grouped import find_row_groups, numbering_of
from lightsched.analysis.fusion.horizontal import fuse_horizontally, joined_term, plain_product
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import volume
from lightsched.analysis.match.contraction import Contraction, match_contraction
from lightsched.ir.expr import ZERO, Expr
from lightsched.ir.traverse import loads_in
from lightsched.plan import Decline, Fusion, Plan, Rule
from lightsched.rules.common.delegation import delegate
from lightsched.rules.gemv import plan_gemv
from lightsched.rules.matmul.problem import prepare_problem
from lightsched.rules.matmul.rewrites.rewrite import Rewrite
from lightsched.target import Target

_MOST_FUSED_PRODUCTS = 4  # each one more costs every load a comparison


def propose_products(graph: GroupGraph, plan: Rule, combine: bool) -> Iterator[Fusion]:
    """Each grouped product. With `combine`, each other too: fused with its family, or alone for a gated epilogue."""
    families: dict[Hashable, Group] = {}
    for group in graph.groups():
        if (found := plain_product(group)) is None:
            continue
        product, term, family = found
        if numbering := _numbering(graph, term):  # apart, each row would read its matrix by itself: no need to compare
            (numbers,) = numbering.outputs
            is_shared = numbers in graph.whole.outputs or graph.readers[numbers] != {group}
            parts = (group,) if is_shared else (numbering, group)
            yield Fusion(graph.merged(parts, numbering.stages), parts, plan)
        elif combine:
            first = families.get(family)
            parts = (first, group) if first and _can_join(graph, first, group, term) else (group,)
            families[family] = graph.merged(parts)
            yield Fusion(families[family], parts, plan, volume(product.axes[:-1]))


def _numbering(graph: GroupGraph, term: Expr) -> Group | None:
    """The group that does nothing but number the groups of rows for this term."""
    writers = filter(None, (graph.writer.get(read.value) for read in loads_in([term])))
    bare = (each for each in writers if (each.reductions, each.outputs) == (each.stages[-1:], each.stages[-1].outputs))
    return next((group for group in bare if numbering_of(group, group.stages[-1])), None)


def _can_join(graph: GroupGraph, first: Group, group: Group, term: Expr) -> bool:
    """Only the consumers of a product may read what those fused with it give, which must be no buffer's version."""
    (product,), place = group.reductions, graph.position[first]
    writers = {each: graph.writer[each] for each in graph.inputs[group] if each in graph.writer}
    if len(first.reductions) == _MOST_FUSED_PRODUCTS or any(graph.position[each] > place for each in writers.values()):
        return False
    shared = {buffer for buffer, writer in writers.items() if writer is first}
    summed = {read.value for read in loads_in(map(group.inline, product.expressions))}
    results = {buffer for stage in first.downstream(first.reductions) for buffer in stage.outputs}
    if (shared and group.patches) or not shared <= results - summed:
        return False
    terms = [first.inline(stage.values[0]) for stage in first.reductions]
    return joined_term([*first.reductions, product], [*terms, term]) is not None


def plan_product(tiled: Callable[..., Plan | Decline], may_gate: bool, whole: Group, target: Target) -> Plan | Decline:
    """One product for a fusion. A decline that names a stage says where `whole` could be cut."""
    rest, row_groups = find_row_groups(whole) or (whole, None)
    if (group := fuse_horizontally(rest)) is None:
        return Decline("its products differ in more than their columns")
    epilogue = find_epilogue(group, group.reductions[0])
    if isinstance(epilogue, Obstacle):
        if not may_gate or (gated := find_gated_epilogue(group)) is None:
            return Decline(epilogue.reason, epilogue.stage if len(whole.reductions) > 1 else None)
        group, epilogue = gated
    (anchor,), gate_axis = group.reductions, epilogue.gate_axis
    term = group.inline(anchor.values[0])
    product = match_contraction(anchor, row_groups.known(term) if row_groups else term)
    if isinstance(product, str):
        return Decline(product)
    if not product.columns or (row_groups.row in product.columns if row_groups else gate_axis in product.rows):
        product = product.transposed()
    if row_groups:
        product = attrs.evolve(product, batch=(row_groups.index, *product.batch))

    def is_kept(form: Contraction) -> bool:
        """Whether a form of the product has its gated columns side by side, and just the rows that are grouped."""
        keeps_rows = row_groups is None or (form.batch, form.rows) == ((row_groups.index,), (row_groups.row,))
        return keeps_rows and (gate_axis is None or form.columns[-1:] == (gate_axis,))

    if not product.columns or volume(anchor.axes + product.k) is ZERO or not is_kept(product):
        return Decline(f"'{anchor.name}' has other axes than its gated epilogue or groups of rows allow")
    if not product.rows:
        single_row = delegate("Matmul", "GEMV", plan_gemv(group, target, {}, epilogue))
        return Plan(single_row) if single_row else Decline("GEMV declines its single row")
    problem, launches = prepare_problem(group, Rewrite(product), epilogue, target, row_groups)
    if not is_kept(problem.product):
        return Decline("a rewrite reorders its rows or columns")
    plan = tiled(problem, launches, epilogue)
    if row_groups and isinstance(plan, Plan) and any(row_groups.numbers in each.buffers for each in plan.launches):
        return Decline(f"it reads '{row_groups.numbers.name}' at other rows than its own")
    return plan
