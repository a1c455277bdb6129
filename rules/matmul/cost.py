"""What the cost models of all main loops share: their parameters, and a product as numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from lightsched.analysis.index.addresses import volume
from lightsched.analysis.index.estimates import estimate
from lightsched.ir import dtypes
from lightsched.ir.expr import Expr
from lightsched.ir.traverse import loads_in
from lightsched.rules.common.loads import OperandLoad
from lightsched.rules.common.math import Math
from lightsched.rules.matmul.operands import Layout
from lightsched.rules.matmul.problem import GemmProblem
from lightsched.target import Target
from lightsched.target.roofline import LAUNCH_SECONDS, MEMORY_LATENCY, launch_seconds, memory_seconds, overlapped


@attrs.frozen
class CostParameters:
    """Every assumption about time that is not a target's or any launch's. Counts without a unit are cycles of an SM."""

    shared_bytes_per_cycle: int = 128
    barrier: int = 40
    loaded_latencies: int = 2  # a wait for memory that is busy, over one for memory that is idle
    untiled_terms_per_cycle: int = 16  # each takes two loads, of which L1 serves a warp's worth in a cycle

    tma_bytes_per_cycle: int = 64  # what TMA can draw into one SM
    tma_l2_reuse: float = 1.5  # neighbouring SMs ask for the same boxes at the same time, and their requests merge
    fill_share: float = 0.75  # of the writes to the pipeline that delay wgmma's reads; a guess
    wgmma_start: int = 300  # barriers, tensor maps and registers
    cluster_start: int = 400
    wgmma_gap: int = 16  # between one group of wgmmas and the next
    wgmma_tie_seconds: float = 0.4e-6  # two models cannot tell estimates this close apart, and wgmma takes the tie


COSTS = CostParameters()


@attrs.frozen
class GemmShape:
    """A matrix product in one layout, as numbers."""

    batch: int
    m: int
    n: int
    k: int
    math: Math
    a: OperandLoad
    b: OperandLoad
    input_bytes: int  # distinct bytes of both operands
    output_bytes: int  # that the epilogue moves for each result
    can_split: bool
    k_is_known: bool
    row_groups: int = 0  # each with its own B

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
        is_known = extents[3].op == "const"
        return GemmShape(batch, m, n, k, problem.math, a, b, inputs, outputs, problem.can_split, is_known, row_groups)

    @property
    def results(self) -> int:
        return self.batch * self.m * self.n

    def tiles(self, height: int, width: int) -> int:
        down = ceil_div(self.m, height)
        down = min(down + self.row_groups - 1, self.m) if self.row_groups else down
        return self.batch * down * ceil_div(self.n, width)

    def latency(self, height: int, width: int, target: Target) -> int:
        """Of a k-tile's loads. Where no other tile shares them, they queue behind all that memory is delivering."""
        is_busy = memory_seconds(target, self.input_bytes) > MEMORY_LATENCY / target.clock_hz
        return MEMORY_LATENCY * (COSTS.loaded_latencies if is_busy and (self.m <= height or self.n <= width) else 1)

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
    rate = min(COSTS.untiled_terms_per_cycle * target.sms * target.clock_hz, shape.math.flops(target) / 2)
    start = 2 * LAUNCH_SECONDS + 6 * MEMORY_LATENCY / target.clock_hz
    return start + overlapped(terms / rate, shape.memory_seconds(target))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
