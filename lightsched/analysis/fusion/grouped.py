"""A grouped GEMM: its rows come in groups, each with a matrix of its own, as in a mixture of experts.

One stage finds each row's group, the first that ends after it, and the product indexes its matrices by that.
"""

from __future__ import annotations

import attrs

from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import at, lower
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.match.masks import key_range
from lightsched.ir import dtypes
from lightsched.ir.expr import TRUE, ZERO, Buffer, Expr, axis, cast, less, select
from lightsched.ir.function import Stage
from lightsched.ir.traverse import loads_in, replace


@attrs.frozen
class RowGroups:
    """A group has the rows before its `end` that no earlier group has. The last group has all that are left."""

    numbers: Buffer  # of each row's group; never stored
    index: Expr  # an axis
    row: Expr  # the product's axis
    end: Expr  # lowered, over `index`, and from 0 to the number of rows

    def known(self, expr: Expr) -> Expr:
        """`expr` for the rows of the group `index`."""
        reads = (read for read in loads_in([expr]) if read.value == self.numbers and read.args[0] is self.row)
        return simplify(replace(expr, dict.fromkeys(reads, cast(self.index, self.numbers.dtype))))


def numbering_of(group: Group, stage: Stage) -> tuple[Expr, Expr] | None:
    """An axis over the groups and each one's end, if `stage` gives the first group that ends after each row."""
    reduction = stage.reduction
    if (
        reduction is None
        or reduction.combiner.simple_ops != ("min",)
        or (len(stage.axes), len(reduction.axes)) != (1, 1)
    ):
        return None
    (row,), (listed,), dtype = stage.axes, reduction.axes, stage.outputs[0].dtype
    if listed.extent.op != "const" or dtype not in dtypes.INTEGERS:
        return None
    value, condition, otherwise = group.inline(stage.values[0]), group.inline(reduction.where), reduction.initial[0]
    if otherwise.op != "const" or not listed.extent.value <= otherwise.value <= dtypes.integer_range(dtype)[1]:
        return None
    if condition is TRUE and value.op in ("if", "select"):
        condition, value, otherwise = value.args
    if value is not simplify(cast(listed, dtype)) or otherwise is not cast(listed.extent, dtype):
        return None
    rows, understood = key_range([(condition, True)], row)
    if not understood or rows.first is not ZERO:
        return None
    index = axis("row group", listed.extent + 1)
    return index, lower(select(less(index, listed.extent), at(rows.end, {listed: index}), row.extent))


def find_row_groups(group: Group) -> tuple[Group, RowGroups] | None:
    """`group` without the stage that numbers the rows of its product, and the groups of rows."""
    if len(group.reductions) != 2 or (found := numbering_of(group, group.reductions[0])) is None:
        return None
    numbering, product = group.reductions
    (numbers,), (index, end) = numbering.outputs, found
    rest = attrs.evolve(group, stages=tuple(stage for stage in group.stages if stage is not numbering))
    rows = {read.args[0] for read in loads_in([rest.inline(product.values[0])]) if read.value == numbers}
    if len(rows) != 1 or (row := rows.pop()) not in product.axes or row.extent is not numbering.axes[0].extent:
        return None
    return rest, RowGroups(numbers, index, row, end)
