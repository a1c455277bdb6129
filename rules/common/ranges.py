"""Kernels for ranges of a symbolic size, chosen at launch, so that one token does not run a 128-row tile."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import attrs

from lightsched.analysis.index.addresses import volume
from lightsched.analysis.index.estimates import dims_for, estimate
from lightsched.analysis.index.linear import bounds, factors
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.match.contraction import Contraction
from lightsched.ir.expr import MAX_DIM, ONE, TRUE, Expr, all_of, at_most, binary, less, symbols_of
from lightsched.target import Target

_FILLING_RESULTS_PER_SM = 4 * 128 * 128  # beyond this, the best tile is the same for any number of rows
_MANY_ROWS = 4096
_FEW_RESULTS_PER_SM = 64 * 64  # below this, only a split of the sum gives every SM a good tile
_K_RANGES = ((2048, 1024), (32768, 8192), (None, 262144))  # each range's upper end, and the K that it is planned for
# Each range's upper end, and the row counts at which its kernel is rated, the typical one first.
_ROW_RANGES = ((16, (16, 8)), (64, (64, 32, 48)), (128, (128, 96)), (512, (384, 192, 256, 320, 448, 512)))
_MIDDLE_SHARES = (0.5, 0.1, 0.3, 0.7, 0.9)  # of the way through a wide range, on a logarithmic scale

Sizes = Mapping[str, int]


@attrs.frozen
class SizeRange:
    """The sizes that one kernel serves. Only `when` is exact: the rest steers choices."""

    when: Expr
    samples: tuple[Sizes, ...]
    least: Sizes = attrs.Factory(dict)
    most: Sizes = attrs.Factory(dict)  # a dim that is left out has no limit
    k_dims: Sizes = attrs.Factory(dict)  # of the samples, if K has ranges of its own

    @property
    def typical(self) -> Sizes:
        return self.samples[0]

    def values_of(self, size: Expr) -> range:
        """About which values a size that grows with the dims takes."""
        names = [symbol.value for symbol in symbols_of(size)]
        low = estimate(size, dict.fromkeys(names, 1) | dict(self.least))
        high = estimate(size, dict.fromkeys(names, MAX_DIM) | dict(self.most))
        return range(low, min(max(low, high), MAX_DIM) + 1, max(linear(size).alignment, 1))

    def can_join(self, later: SizeRange) -> bool:
        return self.k_dims == later.k_dims

    def joined(self, later: SizeRange) -> SizeRange:
        when = binary("or", self.when, later.when)
        return attrs.evolve(later, when=when, samples=later.samples + self.samples, least=self.least)


def size_ranges(product: Contraction, target: Target) -> Iterator[SizeRange]:
    """Ranges of the row count. Those with few results are divided by K, if it is free to grow."""
    results, k = volume(product.batch + product.rows + product.columns), volume(product.k)
    names = sorted(symbol.value for symbol in symbols_of(k) - symbols_of(results))
    for rows in _row_ranges(product, target):
        is_bounded = all(symbol.value in rows.most for symbol in symbols_of(results))
        is_few = is_bounded and estimate(results, rows.typical) < _FEW_RESULTS_PER_SM * target.sms
        if not names or not is_few or rows.when.op == "eq":  # GEMV splits at each call
            yield rows
            continue
        smallest, above = max(estimate(k, {**rows.typical, **dict.fromkeys(names, 1)}), 1), TRUE
        for limit, typical in _K_RANGES:
            if limit is None or smallest <= limit:
                below, dims = TRUE if limit is None else at_most(k, limit), dims_for(typical, smallest, names)
                samples = tuple({**sizes, **dims} for sizes in rows.samples)
                yield attrs.evolve(rows, when=simplify(all_of([rows.when, above, below])), samples=samples, k_dims=dims)
                above = less(limit or 0, k)


def _batch_ranges(batch: Expr, results: int, k: Expr, target: Target) -> Iterator[SizeRange]:
    """A symbolic batch of small products may be too few for the GPU, and then a long sum is split."""
    names = sorted(symbol.value for symbol in symbols_of(batch))
    smallest = max(estimate(batch, dict.fromkeys(names, 1)), 1)
    few = target.sms * _FEW_RESULTS_PER_SM // max(results, _FEW_RESULTS_PER_SM)
    if not names or few < smallest or bounds(k)[1] <= _K_RANGES[0][0]:
        yield SizeRange(TRUE, ({},))
        return
    typical, one, limit, many = (dims_for(size, smallest, names) for size in (few // 8, 1, few, 8 * few))
    yield SizeRange(simplify(at_most(batch, few)), (typical, one, limit), most=limit)
    yield SizeRange(simplify(less(few, batch)), (many,), least=limit)


def _row_ranges(product: Contraction, target: Target) -> Iterator[SizeRange]:
    batch, rows, columns = map(volume, (product.batch, product.rows, product.columns))
    side, other = (rows, columns) if rows.op != "const" else (columns, rows)
    names = sorted(symbol.value for symbol in symbols_of(side))
    if not names:
        yield from _batch_ranges(batch, estimate(rows * columns), volume(product.k), target)
        return
    ones = dict.fromkeys(names, 1)
    smallest = max(estimate(side, ones), 1)
    above, least = TRUE, ones
    if all(factor.op == "dim" for factor in factors(side)):  # then a side of 1 means that each dim is 1
        yield SizeRange(binary("eq", side, ONE), (ones,), most=ones)
        above = binary("ne", side, ONE)
    many = max(_FILLING_RESULTS_PER_SM * target.sms // max(estimate(batch * other), 1), _MANY_ROWS)
    middle = many // 2, _spread(_ROW_RANGES[-1][0], many // 2)
    for limit, counts in (*_ROW_RANGES, middle, (None, _spread(many // 2, 2 * many))):
        if limit is None or smallest <= limit:
            when = above if limit is None else all_of([above, at_most(side, limit)])
            samples = tuple(dims_for(count, smallest, names) for count in counts)
            most = {} if limit is None else dims_for(limit, smallest, names)
            yield SizeRange(simplify(when), samples, least, most)
            above, least = less(limit or 0, side), dims_for((limit or 0) + 1, smallest, names)


def _spread(low: int, high: int) -> tuple[int, ...]:
    """Row counts between two, in steps of the smallest tile that would serve them."""
    return tuple(round(low * (high / low) ** share / 64) * 64 for share in _MIDDLE_SHARES)
