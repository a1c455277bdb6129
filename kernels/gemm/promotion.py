"""The hooks of gemm/promotion.cuh."""

from __future__ import annotations

import math

import attrs

from lightsched.analysis.index.addresses import at, unflatten, volume
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.match.operands import Matrix, masked
from lightsched.ir.expr import TRUE, axis, ceil_div, const, less
from lightsched.kernels.codegen.problem import Problem, parameter


@attrs.frozen
class BlockScales:
    """Two more operands: the float32 factors of the sums over each block of K."""

    rows: Matrix
    columns: Matrix
    block: int  # terms of K that share a scale: a power of two
    span: int  # neighbouring columns that share one: 1, or a power of two from 8

    @property
    def are_ones(self) -> bool:
        """Whether sums are promoted for their precision alone."""
        return self.rows.value is self.columns.value is const(1, "float32")

    def promotions(self, block_k: int) -> int:
        """In each k-tile."""
        return max(block_k // self.block, 1)

    def registers(self, warp_m: int, warp_n: int) -> int:
        return 0 if self.are_ones else warp_m // 8 + (warp_n // 4 if self.span == 1 else 3)


def add_promotion(problem: Problem, scales: BlockScales | None, block_k: int, warp_n: int) -> None:
    problem.constants(PROMOTES=scales is not None)
    if scales is None:
        return
    span = scales.span if scales.span % warp_n == 0 else math.gcd(scales.span, warp_n)
    count, k = scales.promotions(block_k), volume(scales.rows.k)
    problem.constants(PROMOTIONS=count, SCALE_SPAN=span)
    block = axis("block", simplify(ceil_div(k, block_k) * count))
    first_k = block * (block_k // count)
    # The last k-tile may hold blocks that are all padding, and have no scales.
    is_inside = TRUE if count == 1 or scales.are_ones else simplify(less(first_k, k))
    for side, matrix, sharers in ("row", scales.rows, 1), ("column", scales.columns, span):
        batch, outer = (
            axis("batch", volume(matrix.batch)),
            axis(side, simplify(ceil_div(volume(matrix.outer), sharers))),
        )
        point = unflatten(batch, matrix.batch) | unflatten(outer * sharers, matrix.outer) | unflatten(first_k, matrix.k)
        signature = f"float {side}_scale(int batch, {parameter(outer, side)}, int block)"
        with problem.method(signature, {batch: "batch", outer: side, block: "block"}) as body:
            body.line(f"return {body.value(masked(at(matrix.value, point), is_inside))};")
