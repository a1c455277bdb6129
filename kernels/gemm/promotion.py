"""The hooks of gemm/promotion.cuh."""

from __future__ import annotations

import attrs

from lightsched.analysis.index.addresses import at, unflatten, volume
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.match.operands import Matrix
from lightsched.ir.expr import axis, ceil_div
from lightsched.kernels.codegen.problem import Problem, parameter


@attrs.frozen
class Promotion:
    """The float32 factors of each k-tile's sums. Neither changes within a k-tile."""

    row_scales: Matrix
    column_scales: Matrix
    span: int  # neighbouring columns that share a scale: 1, or a power of two from 8


def add_promotion(problem: Problem, promotion: Promotion | None, block_k: int) -> None:
    if promotion is None:
        problem.constants(PROMOTES=False)
        return
    problem.constants(PROMOTES=True, SCALE_SPAN=promotion.span)
    for side, matrix, span in ("row", promotion.row_scales, 1), ("column", promotion.column_scales, promotion.span):
        batch, k_tile = axis("batch", volume(matrix.batch)), axis("step", simplify(ceil_div(volume(matrix.k), block_k)))
        outer = axis(side, simplify(ceil_div(volume(matrix.outer), span)))
        point = unflatten(batch, matrix.batch) | unflatten(outer * span, matrix.outer)
        value = at(matrix.value, point | unflatten(k_tile * block_k, matrix.k))
        signature = f"float {side}_scale(int batch, {parameter(outer, side)}, int k_tile)"
        with problem.method(signature, {batch: "batch", outer: side, k_tile: "k_tile"}) as body:
            body.line(f"return {body.value(value)};")
