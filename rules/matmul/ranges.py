"""The ranges of a product's symbolic sizes that get kernels of their own."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from lightsched.analysis.index.addresses import volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.linear import bounds, factors
from lightsched.analysis.index.ranges import SizeRange, dims_of
from lightsched.analysis.match.contraction import Contraction
from lightsched.ir.expr import ONE, TRUE, binary, unary
from lightsched.target import Target

_FILLING_RESULTS_PER_SM = 4 * 128 * 128  # beyond this, the best tile is the same for any number of rows
_MANY_ROWS = 4096
_FEW_RESULTS_PER_SM = 64 * 64  # below this, only a split of the sum gives every SM a good tile
_SHORT_K = 2048
_K_BANDS = ((_SHORT_K, (1024,)), (32768, (8192,)), (None, (262144,)))
_ROW_BANDS = ((16, (16, 8)), (64, (64, 32, 48)), (128, (128, 96)), (512, (384, 192, 256, 320, 448, 512)))
_COLUMN_BANDS = ((4096, ()), (None, (32768,)))  # the few are rated at the nominal size
_MIDDLE_SHARES = (0.5, 0.1, 0.3, 0.7, 0.9)  # of the way through a wide range, on a logarithmic scale


def size_ranges(product: Contraction, target: Target, by_columns: bool) -> Iterator[SizeRange]:
    """Ranges of the row count. Those with few results are divided by K, if it is free to grow.

    With `by_columns`, a column count that varies apart from the rows gets other tiles where it is large.
    """
    results = volume(product.batch + product.rows + product.columns)
    for rows in _row_ranges(product, target, by_columns):
        is_bounded = all(name in rows.most for name in dims_of(results))
        is_few = is_bounded and estimate(results, rows.typical) < _FEW_RESULTS_PER_SM * target.sms
        # GEMV splits at each call.
        yield from rows.divided(volume(product.k), _K_BANDS) if is_few and rows.when.op != "eq" else [rows]


def _row_ranges(product: Contraction, target: Target, by_columns: bool) -> Iterator[SizeRange]:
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
    series = [[*SizeRange().divided(side, (*_ROW_BANDS, *wide))]]
    if by_columns and dims_of(other) and set(dims_of(other)).isdisjoint(dims_of(side)):
        *_, large = SizeRange().divided(other, _COLUMN_BANDS)
        large = attrs.evolve(large, above=TRUE, beside=large.above)
        small = [attrs.evolve(each, beside=unary("not", large.beside)) for each in series[0]]
        series = [small, [*large.divided(side, (*_ROW_BANDS, (None, (_MANY_ROWS, 1024))))]]
    if all(factor.op == "dim" for factor in factors(side)):  # then a side of 1 means that each dim is 1
        ones = dict.fromkeys(dims_of(side), 1)
        yield SizeRange(below=binary("eq", side, ONE), samples=(ones,), most=ones)
        series = [[attrs.evolve(first, above=binary("ne", side, ONE)), *others] for first, *others in series]
    yield from (each for ranges in series for each in ranges)


def _spread(low: int, high: int) -> tuple[int, ...]:
    """Row counts between two, in steps of the smallest tile that would serve them."""
    return tuple(round(low * (high / low) ** share / 64) * 64 for share in _MIDDLE_SHARES)
