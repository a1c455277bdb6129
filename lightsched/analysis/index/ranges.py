"""Ranges of a symbolic size, each with a kernel of its own, so that one token does not run a tile of 128 rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.ir.expr import MAX_DIM, TRUE, Expr, all_of, at_most, less, symbols_of

Sizes = Mapping[str, int]
Band = tuple[int | None, Sequence[int]]  # a range's upper end, and the values at which it is rated, the typical first


@attrs.frozen
class SizeRange:
    """The sizes that one kernel serves. Only `when` is exact: the rest steers choices."""

    above: Expr = TRUE
    below: Expr = TRUE
    samples: tuple[Sizes, ...] = ({},)
    least: Sizes = attrs.Factory(dict)
    most: Sizes = attrs.Factory(dict)  # a dim that is left out has no limit
    beside: Expr = TRUE  # a condition on another size; only ranges with the same one can be joined

    @property
    def when(self) -> Expr:
        return simplify(all_of([self.above, self.below, self.beside]))

    @property
    def typical(self) -> Sizes:
        return self.samples[0]

    def values_of(self, size: Expr) -> range:
        """About which values a size that grows with the dims takes."""
        low = estimate(size, dict.fromkeys(dims_of(size), 1) | dict(self.least))
        high = estimate(size, dict.fromkeys(dims_of(size), MAX_DIM) | dict(self.most))
        return range(low, min(max(low, high), MAX_DIM) + 1, max(linear(size).alignment, 1))

    def joined(self, later: SizeRange) -> SizeRange:
        """This range and the next of the same size, as one."""
        return attrs.evolve(self, below=later.below, samples=later.samples + self.samples, most=later.most)

    def divided(self, size: Expr, bands: Iterable[Band]) -> Iterator[SizeRange]:
        """By the bands that `size` can reach. It grows evenly in those of its dims that the samples leave free."""
        names = [name for name in dims_of(size) if name not in self.typical]
        if not names:
            yield self
            return
        smallest = max(estimate(size, {**self.typical, **dict.fromkeys(names, 1)}), 1)

        def dims_for(value: int) -> dict[str, int]:
            return dict.fromkeys(names, max(round((value / smallest) ** (1 / len(names))), 1))

        part = self
        for limit, values in bands:
            samples = tuple({**sizes, **dims_for(value)} for sizes in self.samples for value in values)
            if limit is None:
                yield attrs.evolve(part, samples=samples)
            elif smallest <= limit:
                below, most = all_of([self.below, at_most(size, limit)]), {**self.most, **dims_for(limit)}
                yield attrs.evolve(part, below=below, samples=samples, most=most)
                above, least = all_of([self.above, less(limit, size)]), {**self.least, **dims_for(limit + 1)}
                part = attrs.evolve(self, above=above, least=least)


def dims_of(size: Expr) -> list[str]:
    return sorted(symbol.value for symbol in symbols_of(size))
