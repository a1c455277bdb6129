"""A contraction restated in a form that suits tensor cores, with what it takes to get the same results."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.analysis.group import Group
from lightsched.analysis.match.contraction import Contraction
from lightsched.ir.expr import TRUE, Expr


@attrs.frozen
class Rewrite:
    product: Contraction
    addends: Sequence[Expr] = ()  # lowered; to add to each of its sums
    sums: Sequence[Group] = ()  # reductions that the addends read, in launches of their own
    note: str = ""  # what those launches are for
    is_stored: Expr = TRUE  # false for results that the stage does not have
    may_add_nans: bool = False  # it multiplies by zeros where the stage has no term, and `0 * inf` is NaN
