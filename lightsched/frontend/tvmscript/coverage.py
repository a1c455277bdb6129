"""Proofs that several partial writes leave no element of a buffer as it was. They err towards False."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from lightsched.analysis.index.facts import NO_FACTS, Facts
from lightsched.analysis.index.overruns import evaluate_indices
from lightsched.analysis.index.simplify import simplify
from lightsched.ir.dtypes import INDEX
from lightsched.ir.expr import FALSE, TRUE, Expr, at_most, axis, binary, ceil_div, less, symbols_of, unary
from lightsched.ir.traverse import postorder, substitute

_MAX_ENUMERATED = 2**24  # points times nodes
_MAX_STEPS = 2000
_MAX_RESIDUES = 16

Claim = tuple[Expr, bool]


def is_impossible(condition: Expr) -> bool:
    """Whether `condition` is false for all data, all sizes and all axes within their extents."""
    if condition in (TRUE, FALSE):
        return condition is FALSE
    order = postorder([condition])
    symbols = sorted(symbols_of(condition), key=lambda symbol: symbol.digest)
    if all(symbol.op == "axis" and symbol.extent.op == "const" for symbol in symbols):
        extents = [max(symbol.extent.value, 0) for symbol in symbols]
        if math.prod(extent or 1 for extent in extents) * len(order) <= _MAX_ENUMERATED:
            grid = dict(zip(symbols, np.indices(extents, sparse=True), strict=True))
            if (truth := evaluate_indices(order, grid).get(condition)) is not None:
                return not np.any(truth)
    return all(_refute(simplify(case)) for case in _by_residue(condition, order))


def _by_residue(condition: Expr, order: list[Expr]) -> Iterator[Expr]:
    """Split one axis by its remainder, which settles writes to every second or third element."""
    for expr in order:
        if expr.op == "floormod" and expr.args[1].op == "const" and 1 < expr.args[1].value <= _MAX_RESIDUES:
            axes = [symbol for symbol in symbols_of(expr) if symbol.op == "axis"]
            if len(axes) == 1:
                whole, base = axes[0], expr.args[1].value
                quotient = axis(f"{whole.value}/", simplify(ceil_div(whole.extent, base)))
                inside = binary("and", less(whole, whole.extent), condition)
                yield from (substitute(inside, {whole: quotient * base + residue}) for residue in range(base))
                return
    yield condition


def _refute(condition: Expr) -> bool:
    """A tableau: every way of making the condition true must run into a contradiction."""
    branches: list[tuple[list[Claim], frozenset[Claim], Facts]] = [([(condition, True)], frozenset(), NO_FACTS)]
    for _ in range(_MAX_STEPS):
        if not branches:
            return True
        claims, assumed, facts = branches.pop()
        if not claims:
            return False
        (expr, holds), *rest = claims
        if expr.op in ("eq", "ne") and expr.args[0].dtype == INDEX:
            expr, holds = binary("and", at_most(*expr.args), at_most(*expr.args[::-1])), holds == (expr.op == "eq")
        if expr.op == "not":
            branches.append(([(expr.args[0], not holds), *rest], assumed, facts))
        elif expr.op in ("and", "or"):
            first, second = ((arg, holds) for arg in expr.args)
            ways = [[first, second]] if holds == (expr.op == "and") else [[second], [first]]
            branches += [([*way, *rest], assumed, facts) for way in ways]
        elif (expr, not holds) not in assumed and not facts.proves(unary("not", expr) if holds else expr):
            branches.append((rest, assumed | {(expr, holds)}, facts.assuming(expr, holds)))
    return False
