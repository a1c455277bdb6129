"""All about a contraction that does not depend on the tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from lightsched.analysis.fusion.epilogue import Epilogue, finish
from lightsched.analysis.fusion.grouped import RowGroups
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import Region, Store, at, lower, volume
from lightsched.analysis.index.estimates import can_estimate, estimate
from lightsched.analysis.match.contraction import Contraction, split_scale
from lightsched.analysis.match.operands import masked, store_if, stride_along
from lightsched.integers import ceil_div
from lightsched.ir import dtypes
from lightsched.ir.expr import ONE, ZERO, Expr, all_of, cast, const, slot
from lightsched.kernels.gemm.epilogue import Resum, total_slot
from lightsched.kernels.gemm.promotion import BlockScales
from lightsched.kernels.gemm.scale_tiles import ScaleOperands
from lightsched.plan import Launch
from lightsched.rules.common.atoms import choose_atom, may_be_coarse
from lightsched.rules.common.cost import GemmShape, bytes_read, repack_seconds
from lightsched.rules.common.delegation import delegate, preparing
from lightsched.rules.common.loads import Layout
from lightsched.rules.fallback import Fallback
from lightsched.rules.matmul.operands import find_layouts
from lightsched.rules.matmul.rewrites.block_scales import block_scales, split_block_scales
from lightsched.rules.matmul.rewrites.microscales import split_microscales, tile_scales
from lightsched.rules.matmul.rewrites.polyphase import split_polyphase
from lightsched.rules.matmul.rewrites.rewrite import Rewrite
from lightsched.rules.matmul.rewrites.zero_points import remove_zero_points
from lightsched.rules.pointwise.serial import serial_reduction
from lightsched.rules.reduction import Reduction
from lightsched.target import Target
from lightsched.target.atoms import MmaAtom


@attrs.frozen
class GemmProblem:
    """A contraction whose operands, arithmetic and epilogue are settled."""

    group: Group
    product: Contraction
    atom: MmaAtom
    total: Expr  # the slot through which the stores read the sum
    stores: tuple[Store, ...]
    borders: tuple[Region, ...]
    layouts: list[Layout]
    target: Target
    resum: Resum | None
    sizes: Mapping[str, int] = attrs.Factory(dict)  # the dims to plan for; the kernel is right for any
    can_split: bool = True
    block_scales: BlockScales | None = None  # if sums are promoted: the factors of the term that `product` lacks
    scale_operands: ScaleOperands | None = None  # if the atom applies those itself
    partner: Expr | None = None  # a slot for the next column's sum, in a gated epilogue
    row_groups: RowGroups | None = None  # which are then the product's batch

    def shape(self, layout: Layout) -> GemmShape:
        a, b, sizes = layout[0].load, layout[1].load, self.sizes
        left, right = a.loader.matrix, b.loader.matrix
        extents = [volume(axes) for axes in (left.batch, left.outer, right.outer, left.k)]
        batch, m, n, k = (max(estimate(extent, sizes), 1) for extent in extents)
        row_groups, batch, matrices = (batch, 1, min(batch, m)) if self.row_groups else (0, batch, batch)
        inputs = bytes_read([left.value], sizes, batch * m * k) + bytes_read([right.value], sizes, matrices * n * k)
        # An output may have only some of the results.
        stored = sum(estimate(each.size, sizes) * dtypes.size_of(each.dtype) for each in self.group.outputs)
        outputs = min(sum(dtypes.size_of(store.buffer.dtype) for store in self.stores), ceil_div(stored, batch * m * n))
        outputs += bytes_read([store.value for store in self.stores], sizes, batch * m * n) // (batch * m * n)
        flags = self.can_split, extents[3].op == "const"
        numbers = batch, m, n, k, self.atom, a, b, inputs, outputs, *flags, repack_seconds(layout, sizes, self.target)
        return GemmShape(*numbers, row_groups=row_groups, scales=self.block_scales)

    def extents(self) -> tuple[int, ...]:
        """M, N and K, as the user wrote them."""
        product = self.product
        return tuple(estimate(volume(axes), self.sizes) for axes in (product.rows, product.columns, product.k))

    @property
    def batch(self) -> Expr:
        """How many matrices of results there are."""
        return ONE if self.row_groups else volume(self.product.batch)


def prepare_problem(
    group: Group, form: Rewrite, epilogue: Epilogue, target: Target, row_groups: RowGroups | None = None
) -> tuple[GemmProblem, list[Launch]]:
    """Settle what does not depend on the tile. The launches compute what its rewrites need beforehand."""
    product, is_stored, anchor = form.product, form.is_stored, form.product.stage
    assert anchor.reduction is not None
    dtype = anchor.outputs[0].dtype
    addends = [lower(group.inline(anchor.reduction.initial[0]))]
    launches: list[Launch] = []
    for restate in (split_polyphase, remove_zero_points):
        if (rewrite := restate(product)) is not None:
            product, is_stored = rewrite.product, all_of([is_stored, rewrite.is_stored])
            addends += rewrite.addends
            launches += [launch for sums in rewrite.sums for launch in _plan_sums(sums, rewrite.note, target)]

    product, scales, microscales = split_microscales(product, target, row_groups is not None, not epilogue.gate_axis)
    factors, block = list[Expr](), 0
    if microscales is None:
        product, more = _without_scales(product, target)
        product, factors, block = split_block_scales(product, target) or (product, [], 0)
        scales += more
    total = total_slot("float32" if microscales else choose_atom(product.a, product.b, target).accumulator_type)
    # The sum joins the initial value before it is rounded.
    result = cast(total, dtypes.compute_type(dtype))
    for scale in scales:
        result = result * cast(lower(scale), result.dtype)
    for addend in addends:
        if addend is not const(0, dtype):
            result = result + cast(addend, result.dtype)
    resum = None
    if form.may_add_nans or (microscales and microscales.may_add_nans):
        serial = serial_reduction(group, anchor, epilogue, is_rare=True).at(product.point)
        resum = Resum(masked(at(result, product.point), is_stored), slot("sum", result.dtype), serial)
        result = resum.slot
    results, partner = [cast(result, dtype)], None
    if (gate_axis := epilogue.gate_axis) is not None:
        partner = slot("partner", total.dtype)
        results = [at(results[0], {gate_axis: ZERO}), at(results[0], {gate_axis: ONE, total: partner})]
    stores = tuple(store_if(store.at(product.point), is_stored) for store in finish(epilogue, results))
    if row_groups:
        stores = tuple(Store(store.buffer, *map(row_groups.known, store.expressions)) for store in stores)
    if not (gate_axis or row_groups or _columns_are_contiguous(product, stores)):
        product, microscales = product.transposed(), microscales and microscales.transposed()
    if microscales and (chosen := microscales.atom(product, target)):
        tiled, tiling = tile_scales(product, microscales, chosen, target)
    else:
        chosen = choose_atom(product.a, product.b, target, may_be_coarse(anchor.reduction, epilogue, target), block)
        tiled, tiling = None, []
    blocks = [size for size in (block, chosen.longest_sum) if size]
    promoted = block_scales(product, factors, min(blocks)) if blocks else None
    layouts = find_layouts(group, product, chosen, target)
    problem = GemmProblem(group, product, chosen, total, stores, epilogue.borders, layouts, target, resum)
    problem = attrs.evolve(problem, block_scales=promoted, scale_operands=tiled, partner=partner, row_groups=row_groups)
    return problem, launches + tiling


def _columns_are_contiguous(product: Contraction, stores: Sequence[Store]) -> bool:
    """Whether the largest output moves less from column to column than from row to row."""
    if not stores:
        return True
    offset = max(stores, key=lambda store: estimate(store.buffer.size) * dtypes.size_of(store.buffer.dtype)).offset

    def distance(axes: Sequence[Expr]) -> float:
        stride = stride_along(offset, axes)
        return (can_estimate(stride) and abs(estimate(stride))) or float("inf")

    return distance(product.columns) <= distance(product.rows)


def _plan_sums(sums: Group, note: str, target: Target) -> list[Launch]:
    launches = delegate("Matmul", "Reduction", Reduction()(sums, target))
    return preparing(launches or delegate("Matmul", "Fallback", Fallback()(sums, target)), note)


def _without_scales(product: Contraction, target: Target) -> tuple[Contraction, list[Expr]]:
    """Move factors such as BLAS's alpha from the operands to the sum, if they alone rule out tensor cores."""
    if not choose_atom(product.a, product.b, target).uses_tensor_cores:
        (a, a_scales), (b, b_scales) = split_scale(product.a, product.k), split_scale(product.b, product.k)
        if choose_atom(a, b, target).uses_tensor_cores:
            return attrs.evolve(product, a=a, b=b), a_scales + b_scales
    return product, []
