"""Whether launches that follow each other can be cut into stripes, of which none uses what another writes.

A stripe is the same fraction of each launch's blocks, such as those of four rows. Errs towards a single stripe.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate
from operator import mul

import attrs

from lightsched.analysis.index.addresses import at
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.simplify import linear
from lightsched.ir.expr import TRUE, ZERO, Buffer, Expr, axis

WHOLE = Fraction(1)


@attrs.frozen(eq=False)
class Territory:
    """What each block of a launch may touch: they take `per_block` values of the `leading` axis each, in order.

    Any further blocks, as those of a border, make only accesses that do not mention that axis.
    """

    leading: Expr
    per_block: Fraction
    accesses: tuple[tuple[int, Expr, Expr], ...]  # all of them: an argument's number, an offset and its guard
    _pitches: dict[tuple[int, Fraction], int | None] = attrs.field(factory=dict, init=False)

    def with_all_of(self, arguments: Iterable[int]) -> Territory:
        """The same, but any block may touch any element of these."""
        return attrs.evolve(self, accesses=(*self.accesses, *((number, ZERO, TRUE) for number in arguments)))

    def blocks_in(self, stripe: Fraction) -> int:
        return int(stripe * self.leading.extent.value / self.per_block)

    def pitch(self, argument: int, stripe: Fraction) -> int | None:
        """The p, if any, for which stripe s stays within the argument's elements from s * p up to (s + 1) * p."""
        if (key := (argument, stripe)) not in self._pitches:
            found = {self._pitch(offset, guard, stripe) for n, offset, guard in self.accesses if n == argument}
            self._pitches[key] = found.pop() if len(found) == 1 else None
        return self._pitches[key]

    def _pitch(self, offset: Expr, guard: Expr, stripe: Fraction) -> int | None:
        number, span = axis("(stripe)", math.ceil(1 / stripe)), int(stripe * self.leading.extent.value)
        point = {self.leading: number * span + axis("(within stripe)", span)}
        form = linear(at(offset, point))
        if (pitch := form.terms.get(number, 0)) <= 0:
            return None
        rest, facts = form.without(number), NO_FACTS.assuming(at(guard, point))
        return pitch if facts.is_nonnegative(rest) and facts.is_nonnegative(rest * -1 + (pitch - 1)) else None


def narrowest_stripe(chain: Sequence[tuple[Territory, Mapping[Buffer, int]]], written: Collection[Buffer]) -> Fraction:
    """Each launch of the chain comes with its buffers' places among its arguments. All sizes are constants."""
    users = Counter(buffer for _, places in chain for buffer in places)
    passed = [buffer for buffer in users if users[buffer] > 1 and buffer in written]
    least = _common_multiple(step / t.leading.extent.value for t, _ in chain for step in (t.per_block, WHOLE))
    lines = {count for buffer in passed for count in accumulate((each.value for each in buffer.shape), mul) if count}

    def is_private(buffer: Buffer, stripe: Fraction) -> bool:
        pitches = {territory.pitch(places[buffer], stripe) for territory, places in chain if buffer in places}
        return len(pitches) == 1 and None not in pitches

    stripes = sorted({least, *(_common_multiple([least, WHOLE / count]) for count in lines)})
    return next((each for each in stripes if each < 1 and all(is_private(b, each) for b in passed)), WHOLE)


def _common_multiple(fractions: Iterable[Fraction]) -> Fraction:
    numerators, denominators = zip(*(each.as_integer_ratio() for each in fractions), strict=True)
    return Fraction(math.lcm(*numerators), math.gcd(*denominators))
