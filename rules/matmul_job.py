"""All about a contraction that does not depend on the tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from lightsched.analysis.addresses import Region, Store, lower, volume
from lightsched.analysis.contraction import Contraction, split_scale
from lightsched.analysis.epilogue import Epilogue, finish
from lightsched.analysis.estimates import estimate
from lightsched.analysis.group import Group
from lightsched.analysis.operands import store_if
from lightsched.ir import dtypes
from lightsched.ir.expr import TRUE, Expr, all_of, cast, const
from lightsched.ir.traverse import loads_in
from lightsched.kernels.matmul import total_slot
from lightsched.rules.fallback import Fallback
from lightsched.rules.matmul_cost import Workload, pack_seconds
from lightsched.rules.matmul_layouts import Supply, find_layouts
from lightsched.rules.matmul_math import Math, choose_math
from lightsched.rules.matmul_results import columns_are_contiguous
from lightsched.rules.phases import split_phases
from lightsched.rules.reduction import Reduction
from lightsched.rules.zero_points import remove_zero_points
from lightsched.schedule.plan import Launch, Plan
from lightsched.schedule.target import Target


@attrs.frozen
class Job:
    """A contraction whose operands, arithmetic and epilogue are settled."""

    group: Group
    product: Contraction
    math: Math
    total: Expr  # the slot through which the stores read the sum
    stores: tuple[Store, ...]
    borders: tuple[Region, ...]
    layouts: list[tuple[Supply, Supply]]


def prepare_job(group: Group, product: Contraction, epilogue: Epilogue, target: Target) -> tuple[Job, list[Launch]]:
    """Settle what does not depend on the tile. The launches compute what its rewrites need beforehand."""
    anchor = product.stage
    assert anchor.reduction is not None
    dtype = anchor.outputs[0].dtype
    addends = [lower(group.inline(anchor.reduction.initial[0]))]
    launches: list[Launch] = []
    is_stored = TRUE
    for restate in (split_phases, remove_zero_points):
        if (rewrite := restate(product)) is not None:
            product, is_stored = rewrite.product, all_of([is_stored, rewrite.is_stored])
            addends += rewrite.addends
            launches += [launch for sums in rewrite.sums for launch in _plan_sums(sums, rewrite.note, target)]

    product, scales = _without_scales(product, target)
    total = total_slot(choose_math(product.a, product.b, target).sum_type)
    # The sum joins the initial value before it is rounded.
    result = cast(total, dtypes.compute_type(dtype))
    for scale in scales:
        result = result * cast(lower(scale), result.dtype)
    for addend in addends:
        if addend is not const(0, dtype):
            result = result + cast(addend, result.dtype)
    stores = tuple(store_if(store.at(product.point), is_stored) for store in finish(epilogue, [cast(result, dtype)]))
    if not columns_are_contiguous(product, stores):
        product = product.transposed()
    chosen = choose_math(product.a, product.b, target)
    layouts = find_layouts(group, product, chosen, target)
    return Job(group, product, chosen, total, stores, epilogue.borders, layouts), launches


def _plan_sums(sums: Group, note: str, target: Target) -> list[Launch]:
    plan = Reduction()(sums, target)
    plan = plan if isinstance(plan, Plan) else Fallback()(sums, target)
    return [attrs.evolve(launch, stages=(), notes=(note,)) for launch in plan.launches]


def _without_scales(product: Contraction, target: Target) -> tuple[Contraction, list[Expr]]:
    """Move factors such as BLAS's alpha from the operands to the sum, if they alone rule out tensor cores."""
    if not choose_math(product.a, product.b, target).uses_tensor_cores:
        (a, a_scales), (b, b_scales) = split_scale(product.a, product.depth), split_scale(product.b, product.depth)
        if choose_math(a, b, target).uses_tensor_cores:
            return attrs.evolve(product, a=a, b=b), a_scales + b_scales
    return product, []


def _bytes_read(values: Sequence[Expr], sizes: Mapping[str, int], most_elements: int) -> int:
    buffers = dict.fromkeys(fetch.value for fetch in loads_in(values))
    return sum(min(estimate(buffer.size, sizes), most_elements) * dtypes.size_of(buffer.dtype) for buffer in buffers)


def packing_seconds(supplies: Sequence[Supply], target: Target, sizes: Mapping[str, int]) -> float:
    seconds = 0.0
    for supply in supplies:
        if supply.pack is not None:
            packed = supply.pack.stores[0].buffer
            count = estimate(packed.size, sizes)
            moved = _bytes_read([supply.source], sizes, count) + count * dtypes.size_of(packed.dtype)
            seconds += pack_seconds(moved, target)
    return seconds


def workload(job: Job, a: Supply, b: Supply, sizes: Mapping[str, int], can_split: bool) -> Workload:
    left, right = a.feed.loader.matrix, b.feed.loader.matrix
    extents = [volume(axes) for axes in (left.batch, left.outer, right.outer, left.depth)]
    batch, rows, columns, depth = (max(estimate(extent, sizes), 1) for extent in extents)
    inputs = _bytes_read([left.value], sizes, batch * rows * depth)
    inputs += _bytes_read([right.value], sizes, batch * columns * depth)
    results = batch * rows * columns
    outputs = sum(dtypes.size_of(store.buffer.dtype) for store in job.stores)
    outputs += _bytes_read([store.value for store in job.stores], sizes, results) // results
    is_known = extents[3].op == "const"
    return Workload(batch, rows, columns, depth, job.math, a.feed, b.feed, inputs, outputs, can_split, is_known)
