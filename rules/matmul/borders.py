"""Where a product's border is written: a small one by further blocks of its launch, a large one by a launch of its own.

A product's blocks hold so much shared memory that few fit an SM, and so few threads cannot keep memory busy.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.analysis.index.addresses import Region, volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.ranges import SizeRange, Sizes, dims_of
from lightsched.analysis.index.simplify import simplify
from lightsched.ir import dtypes
from lightsched.ir.expr import FALSE, TRUE, ZERO, Expr, axis, less, select
from lightsched.kernels.pointwise.elementwise import Part
from lightsched.plan import Launch, TimeModel
from lightsched.rules.common.delegation import preparing
from lightsched.rules.matmul.problem import GemmProblem
from lightsched.rules.pointwise.regions import plan_regions, spread_all
from lightsched.target import Target
from lightsched.target.roofline import memory_seconds

_LEAST_BYTES_APART = 2**22  # read and written; below this, one wave of blocks has it all in flight


@attrs.frozen
class Borders:
    regions: Sequence[Region]
    are_apart: Expr  # the sizes at which they have their own launch
    target: Target

    @staticmethod
    def of(problem: GemmProblem, served: SizeRange) -> Borders:
        moved, target, product = _bytes_moved(problem.borders), problem.target, problem.product
        are_apart = simplify(less(_LEAST_BYTES_APART, moved))
        # Only a size that the product lacks, such as a cache's length, is worth deciding at each call.
        if {*dims_of(moved)} <= {*dims_of(volume(product.batch + product.rows + product.columns))}:
            are_apart = TRUE if estimate(are_apart, served.typical) else FALSE
        return Borders(problem.borders, are_apart, target)

    def riding(self) -> tuple[Part, ...]:
        """The work of the product's further blocks."""
        parts = [] if self.are_apart is TRUE else spread_all(self.regions, self.target)
        return tuple(parts if self.are_apart is FALSE else map(self._unless_apart, parts))

    def _unless_apart(self, part: Part) -> Part:
        item = axis(part.item.value, simplify(select(self.are_apart, ZERO, part.item.extent)))
        return attrs.evolve(part, item=item, stores=tuple(store.at({part.item: item}) for store in part.stores))

    def timed(self, product: Launch) -> Launch:
        """The product's launch, with what rides in it added to its time."""
        assert product.model is not None
        return attrs.evolve(product, model=_Time(product.model, self)) if self.regions else product

    def launches(self) -> list[Launch]:
        launches = [] if self.are_apart is FALSE else plan_regions(self.regions, self.target)
        purpose = "writes the elements that read no result of the product"
        return [attrs.evolve(each, when=self.are_apart) for each in preparing(launches, purpose, "border")]


@attrs.frozen(eq=False)
class _Time:
    product: TimeModel
    borders: Borders

    def seconds(self, dims: Sizes) -> float:
        moved = 0 if estimate(self.borders.are_apart, dims) else estimate(_bytes_moved(self.borders.regions), dims)
        return self.product.seconds(dims) + memory_seconds(self.borders.target, moved)


def _bytes_moved(regions: Sequence[Region]) -> Expr:
    """A border that reads anything is taken for a copy."""
    total = ZERO
    for region in regions:
        total += volume(region.axes) * sum(dtypes.size_of(s.buffer.dtype) << s.value.has_load for s in region.stores)
    return simplify(total)
