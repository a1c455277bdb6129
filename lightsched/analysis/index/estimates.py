"""Stand-ins for symbolic sizes, for choices that must be made before the sizes are known."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from lightsched.ir.dtypes import BOOL, INDEX
from lightsched.ir.expr import Expr
from lightsched.ir.traverse import evaluate_size, postorder

NOMINAL_SIZE = 512


def estimate(size: Expr, dims: Mapping[str, int] | None = None) -> int:
    """The value of a size, with NOMINAL_SIZE for each dim that `dims` does not give."""
    if size.op == "const":
        return size.value
    if dims:
        return evaluate_size(size, defaultdict(lambda: NOMINAL_SIZE, dims))
    if "estimate" not in size.memo:
        size.memo["estimate"] = evaluate_size(size, defaultdict(lambda: NOMINAL_SIZE))
    return size.memo["estimate"]


def can_estimate(index: Expr) -> bool:
    """Whether an index is a size. One computed through floats, as in a resize, is not, even from dims alone."""
    parts = postorder([index])
    return all(
        part.dtype in (INDEX, BOOL) and part.op not in ("axis", "scalar", "slot", "load", "fetch") for part in parts
    )
