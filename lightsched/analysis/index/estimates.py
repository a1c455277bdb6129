"""Stand-ins for symbolic sizes, for choices that must be made before the sizes are known."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise

from lightsched.analysis.index.simplify import linear, simplify
from lightsched.ir.dtypes import BOOL, INDEX
from lightsched.ir.expr import Expr, symbols_of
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


def count_elements(offsets: Iterable[Expr], dims: Mapping[str, int] | None = None) -> int:
    """About how many elements are accessed. Offsets a constant apart, as a stencil's, overlap in their runs."""
    shifts: dict[Expr, set[int]] = {}
    for offset in offsets:
        shift = linear(offset).constant
        shifts.setdefault(simplify(offset - shift), set()).add(shift)
    total = 0
    for offset, starts in shifts.items():
        run = 1
        for atom, step in sorted(linear(offset).terms.items(), key=lambda term: abs(term[1])):
            if abs(step) <= run and not atom.has_load:
                run += abs(step) * max(count_values(atom, dims) - 1, 0)
        covered = run + sum(min(later - start, run) for start, later in pairwise(sorted(starts)))
        total += count_values(offset, dims) * covered // run
    return total


def count_values(index: Expr, dims: Mapping[str, int] | None = None) -> int:
    """At most how many values an index takes over its axes. Packed fields share a word, and a gather takes one row."""
    counts: dict[frozenset[Expr], int] = {}  # of the terms that have axes in common
    for atom in linear(index).terms:
        axes = frozenset(each for each in symbols_of(atom) if each.op == "axis")
        count = math.prod(estimate(each.extent, dims) for each in axes)
        if atom.op in ("floordiv", "floormod") and atom.args[1].op == "const" and atom.args[1].value > 0:
            number, divisor = linear(atom.args[0]), atom.args[1].value
            if atom.op == "floormod":
                count = min(count, divisor)
            elif all(part.op == "axis" for part in number.terms):
                ends = [step * max(estimate(part.extent, dims) - 1, 0) for part, step in number.terms.items()]
                low, high = (number.constant + sum(side(end, 0) for end in ends) for side in (min, max))
                count = min(count, high // divisor - low // divisor + 1)
        for other in [other for other in counts if other & axes]:
            axes, count = axes | other, count * counts.pop(other)
        counts[axes] = min(count, math.prod(estimate(each.extent, dims) for each in axes))
    return math.prod(counts.values())


def can_estimate(index: Expr) -> bool:
    """Whether an index is a size. One computed through floats, as in a resize, is not, even from dims alone."""
    parts = postorder([index])
    return all(
        part.dtype in (INDEX, BOOL) and part.op not in ("axis", "scalar", "slot", "load", "fetch") for part in parts
    )
