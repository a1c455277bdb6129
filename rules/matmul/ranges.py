"""The ranges of a product's symbolic sizes that get kernels of their own."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from lightsched.analysis.index.addresses import volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.linear import bounds, factors
from lightsched.analysis.index.ranges import SizeRange, dims_of
from lightsched.analysis.match.contraction import Contraction
from lightsched.ir.expr import ONE, binary
from lightsched.target import Target

_FILLING_RESULTS_PER_SM = 4 * 128 * 128  # beyond this, the best tile is the same for any number of rows
_MANY_ROWS = 4096
_FEW_RESULTS_PER_SM = 64 * 64  # below this, only a split of the sum gives every SM a good tile
_SHORT_K = 2048
_K_BANDS = ((_SHORT_K, (1024,)), (32768, (8192,)), (None, (262144,)))
_ROW_BANDS = ((16, (16, 8)), (64, (64, 32, 48)), (128, (128, 96)), (512, (384, 192, 256, 320, 448, 512)))
_MIDDLE_SHARES = (0.5, 0.1, 0.3, 0.7, 0.9)  # of the way through a wide range, on a logarithmic scale


def size_ranges(product: Contraction, target: Target) -> Iterator[SizeRange]:
    """Ranges of the row count. Those with few results are divided by K, if it is free to grow."""
    results = volume(product.batch + product.rows + product.columns)
    for rows in _row_ranges(product, target):
        is_bounded = all(name in rows.most for name in dims_of(results))
        is_few = is_bounded and estimate(results, rows.typical) < _FEW_RESULTS_PER_SM * target.sms
        # GEMV splits at each call.
        yield from rows.divided(volume(product.k), _K_BANDS) if is_few and rows.when.op != "eq" else [rows]


def _row_ranges(product: Contraction, target: Target) -> Iterator[SizeRange]:
    batch, rows, columns = map(volume, (product.batch, product.rows, product.columns))
    side, other = (rows, columns) if rows.op != "const" else (columns, rows)
    if not dims_of(side):  # a symbolic batch of small products may be too few for the GPU, and then a long sum is split
        few = target.sms * _FEW_RESULTS_PER_SM // max(estimate(rows * columns), _FEW_RESULTS_PER_SM)
        may_split = SizeRange().values_of(batch).start <= few > 0 and bounds(volume(product.k))[1] > _SHORT_K
        batches = (few, (few // 8, 1, few)), (None, (8 * few,))
        yield from SizeRange().divided(batch, batches) if may_split else [SizeRange()]
        return
    many = max(_FILLING_RESULTS_PER_SM * target.sms // max(estimate(batch * other), 1), _MANY_ROWS)
    wide = (many // 2, _spread(_ROW_BANDS[-1][0], many // 2)), (None, _spread(many // 2, 2 * many))
    first, *others = SizeRange().divided(side, (*_ROW_BANDS, *wide))
    if all(factor.op == "dim" for factor in factors(side)):  # then a side of 1 means that each dim is 1
        ones = dict.fromkeys(dims_of(side), 1)
        yield SizeRange(below=binary("eq", side, ONE), samples=(ones,), most=ones)
        first = attrs.evolve(first, above=binary("ne", side, ONE))
    yield from (first, *others)


def _spread(low: int, high: int) -> tuple[int, ...]:
    """Row counts between two, in steps of the smallest tile that would serve them."""
    return tuple(round(low * (high / low) ** share / 64) * 64 for share in _MIDDLE_SHARES)
