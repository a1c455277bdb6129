"""What Matmul does with its sums: how wide the epilogue stores, and what it costs."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.analysis.index.addresses import Store, volume
from lightsched.analysis.index.vectors import VECTOR_BYTES, contiguous_start, varies, widths_dividing
from lightsched.analysis.match.operands import stride_along
from lightsched.ir import dtypes
from lightsched.ir.expr import ONE, Expr
from lightsched.ir.traverse import loads_in, postorder
from lightsched.kernels.gemm.epilogue import GemmEpilogue
from lightsched.kernels.gemm.loaders import Loader
from lightsched.rules.matmul.problem import GemmProblem

_UNROLLED_OPERATIONS = 1200  # of the epilogue, in one subtile: more would only slow the compiler and fill its cache
_HEAVY_OPERATION = 16  # a maths function or a division, in plain operations
_PLAIN = {"add", "sub", "mul", "min", "max", "cast", "const", "axis", "slot", "fetch", "select", "if"}
_PLAIN |= {"lt", "le", "and"}


def count_operations(stores: Sequence[Store]) -> int:
    """Roughly how many instructions the epilogue takes for each result."""
    nodes = postorder([store.value for store in stores], lambda expr: expr.op != "fetch")
    return sum(1 if node.op in _PLAIN else _HEAVY_OPERATION for node in nodes)


def residuals_of(problem: GemmProblem) -> tuple[Expr, ...]:
    """What the epilogue reads along the columns that has an element for every result, and so is in no cache."""
    product = problem.product
    if problem.partner:
        return ()
    reads = loads_in(store.value for store in problem.stores)
    plain = (read for read in reads if not any(part.has_load for part in read.args))
    return tuple(
        read
        for read in plain
        if all(varies(read, each) for each in product.rows + product.columns)
        and stride_along(read.args[0], product.columns) is ONE
        and not any(symbol.op == "slot" for symbol in read.symbols)
    )


def fused_epilogue(problem: GemmProblem, a: Loader, b: Loader, most_lanes: int = VECTOR_BYTES) -> GemmEpilogue:
    """The stores, as wide as one of them can be proven."""
    stores = problem.stores
    epilogue = GemmEpilogue(stores, problem.total, resum=problem.resum, partner=problem.partner)
    widest = VECTOR_BYTES // max((dtypes.size_of(store.buffer.dtype) for store in stores), default=VECTOR_BYTES)
    least = 2 if problem.partner else 1
    for width in widths_dividing(volume(b.matrix.outer), min(widest * least, most_lanes)):
        _, lane, vectors = epilogue.at_vector(a, b, width)
        if width == least or any(contiguous_start(store.buffer, store.offset, store.guard, lane) for store in vectors):
            break
    operations = count_operations(stores) + 4
    unroll = max(min(_UNROLLED_OPERATIONS // (operations * width), 1 if problem.resum else 8), 1)
    return attrs.evolve(epilogue, width=width, unroll=1 << (unroll.bit_length() - 1))
