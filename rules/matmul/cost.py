"""What the cost models of all main loops share: a product as numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from lightsched.analysis.index.addresses import volume
from lightsched.analysis.index.estimates import estimate
from lightsched.ir import dtypes
from lightsched.ir.expr import Expr
from lightsched.ir.traverse import loads_in
from lightsched.kernels.gemm.promotion import BlockScales
from lightsched.rules.common.loads import OperandLoad
from lightsched.rules.matmul.operands import Layout
from lightsched.rules.matmul.problem import GemmProblem
from lightsched.target import Target
from lightsched.target.atoms import MmaAtom
from lightsched.target.roofline import launch_seconds, memory_seconds


@attrs.frozen
class GemmShape:
    """A matrix product in one layout, as numbers."""

    batch: int
    m: int
    n: int
    k: int
    math: MmaAtom
    a: OperandLoad
    b: OperandLoad
    input_bytes: int  # distinct bytes of both operands
    output_bytes: int  # that the epilogue moves for each result
    can_split: bool
    k_is_known: bool
    row_groups: int = 0  # each with its own B
    scales: BlockScales | None = None

    @staticmethod
    def of(problem: GemmProblem, layout: Layout) -> GemmShape:
        a, b, sizes = layout[0].load, layout[1].load, problem.sizes
        left, right = a.loader.matrix, b.loader.matrix
        extents = [volume(axes) for axes in (left.batch, left.outer, right.outer, left.k)]
        batch, m, n, k = (max(estimate(extent, sizes), 1) for extent in extents)
        row_groups, batch, matrices = (batch, 1, min(batch, m)) if problem.row_groups else (0, batch, batch)
        inputs = _bytes_read([left.value], sizes, batch * m * k) + _bytes_read([right.value], sizes, matrices * n * k)
        # An output may have only some of the results.
        stored = sum(estimate(each.size, sizes) * dtypes.size_of(each.dtype) for each in problem.group.outputs)
        outputs = min(
            sum(dtypes.size_of(store.buffer.dtype) for store in problem.stores), ceil_div(stored, batch * m * n)
        )
        outputs += _bytes_read([store.value for store in problem.stores], sizes, batch * m * n) // (batch * m * n)
        rest = problem.can_split, extents[3].op == "const", row_groups, problem.block_scales
        return GemmShape(batch, m, n, k, problem.math, a, b, inputs, outputs, *rest)

    @property
    def results(self) -> int:
        return self.batch * self.m * self.n

    def tiles(self, height: int, width: int) -> int:
        down = ceil_div(self.m, height)
        down = min(down + self.row_groups - 1, self.m) if self.row_groups else down
        return self.batch * down * ceil_div(self.n, width)

    def latency(self, height: int, width: int, target: Target) -> float:
        """Of a k-tile's loads. Where no other tile shares them, they queue behind all that memory is delivering."""
        is_unshared = self.m <= height or self.n <= width
        is_busy = memory_seconds(target, self.input_bytes) > target.costs.memory_latency / target.clock_hz
        return target.costs.memory_latency * (target.costs.loaded_latencies if is_busy and is_unshared else 1)

    def memory_seconds(self, target: Target) -> float:
        return memory_seconds(target, self.input_bytes + self.results * self.output_bytes)


def _bytes_read(values: Sequence[Expr], sizes: Mapping[str, int], most_elements: int) -> int:
    buffers = dict.fromkeys(fetch.value for fetch in loads_in(values))
    return sum(min(estimate(buffer.size, sizes), most_elements) * dtypes.size_of(buffer.dtype) for buffer in buffers)


def repack_seconds(problem: GemmProblem, layout: Layout) -> float:
    seconds = 0.0
    for operand in layout:
        if operand.repack is not None and not operand.is_constant:
            repacked = operand.repack.stores[0].buffer
            count = estimate(repacked.size, problem.sizes)
            moved = _bytes_read([operand.source], problem.sizes, count) + count * dtypes.size_of(repacked.dtype)
            seconds += launch_seconds(problem.target, moved)
    return seconds


def untiled_seconds(problem: GemmProblem) -> float:
    """With no tiles, as a later rule would run it. It is given a split product's start, so only the work decides."""
    shape, target = GemmShape.of(problem, problem.layouts[0]), problem.target
    stage = problem.product.stage  # as written, without the zeros that a rewrite adds
    assert stage.reduction is not None
    terms = estimate(volume(stage.axes + stage.reduction.axes))
    rate = min(target.costs.untiled_terms_per_cycle * target.sms * target.clock_hz, shape.math.flops(target) / 2)
    start = 2 * target.costs.launch_seconds + 6 * target.costs.memory_latency / target.clock_hz
    return start + target.costs.overlapped(terms / rate, shape.memory_seconds(target))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
