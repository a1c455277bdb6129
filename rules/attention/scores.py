"""A score as the main loop computes it: without the masks that a range replaces, and with the scale left for last."""

from __future__ import annotations

import math
from collections.abc import Collection

import attrs

from lightsched.analysis.index.addresses import volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.simplify import linear
from lightsched.analysis.index.vectors import varies
from lightsched.analysis.index.work import instructions
from lightsched.analysis.match.attention import Attended
from lightsched.analysis.match.mask_summary import summarised
from lightsched.analysis.match.masks import find_mask
from lightsched.ir.expr import MATH, Buffer, Expr, binary, const, symbols_of, with_args
from lightsched.ir.traverse import loads_in, postorder, rewrite
from lightsched.kernels.attention.hooks import WEIGHT, Scores
from lightsched.kernels.attention.mma_sync import LONGEST_NARROW_HEAD

_ORDINARY = (2.0**-40, 2.0**40)  # a constant so far from 1 that it might overflow is applied as written
_FEWEST_KEYS_TO_SUMMARISE = 512  # with fewer, there is less to skip than a launch costs
_KV_TILE = 64


def plan_scores(score: Expr, summed: Expr, found: Attended, shared: Collection[Buffer]) -> Scores:
    """For a lowered float32 `score`. Other attentions' scores read the `shared` buffers too."""
    key, dot, is_zero_if_empty = found.key, found.dot, found.is_zero_if_empty

    def is_mask(added: Expr) -> bool:
        """It may as well be a bias, unless the function expects rows of -inf. Layers share the cost of finding out."""
        return is_zero_if_empty or all(read.value in shared for read in loads_in([added]))

    mask = find_mask(rewrite(score, _without_division), summed, key)
    # The largest head that one warp holds has no registers for both a summary and a ragged KV tile.
    head = sum(estimate(volume(each.head_dim)) for each in found.products)
    is_cramped = head == LONGEST_NARROW_HEAD and linear(key.extent).alignment % _KV_TILE != 0
    if estimate(key.extent) >= _FEWEST_KEYS_TO_SUMMARISE and not is_cramped:
        mask = summarised(mask, key, found.result.outputs[0].name, is_mask)
    inside, edge = _unscaled(mask.score, dot), _unscaled(mask.edge_score, dot)
    if inside is None or edge is None or inside[1] != edge[1] or not _is_ordinary(edge[1]):
        return Scores(dot, mask, None, is_zero_if_empty)
    return Scores(dot, attrs.evolve(mask, score=inside[0], edge_score=edge[0]), edge[1], is_zero_if_empty)


def is_heavy(scores: Scores, key: Expr) -> bool:
    """Whether a score or a weight takes loads or a long function. A KV tile's all start at once, in registers."""
    parts = [part for part in postorder([scores.mask.edge_score, scores.gate]) if varies(part, key)]
    return any(part.op in ("fetch", "div", *MATH) for part in parts)


def score_instructions(scores: Scores, key: Expr) -> float:
    """What each score takes besides the softmax. A mask from data is rated as if it hid nothing and left gaps."""
    score = scores.mask.edge_score if scores.mask.summary else scores.mask.score
    return instructions(score, [key]) + instructions(scores.gate, [key, WEIGHT])


def _is_ordinary(number: float) -> bool:
    return _ORDINARY[0] < number < _ORDINARY[1]


def _without_division(expr: Expr) -> Expr:
    """x / c as x * (1 / c), where c is a constant or the square root of a size."""
    if expr.op != "div" or expr.dtype == "float64":
        return expr
    number, divisor = expr.args
    if divisor.op == "const":
        is_safe = _is_ordinary(abs(divisor.value))
    else:
        parts = postorder([divisor], lambda part: part.op in ("cast", "sqrt"))
        is_safe = parts[0].op == "dim" or (parts[0].op == "const" and _is_ordinary(parts[0].value))
    return number * binary("div", const(1, expr.dtype), divisor) if is_safe else expr


def _constant(expr: Expr) -> float | None:
    """The value of a positive float32 constant, or of one's reciprocal or square root."""
    if expr.dtype != "float32" or symbols_of(expr) or expr.op not in ("const", "div", "sqrt", "rsqrt"):
        return None
    values = [expr.value] if expr.op == "const" else [_constant(arg) for arg in expr.args]
    if not all(value is not None and _is_ordinary(value) for value in values):
        return None
    first, last = float(values[0]), float(values[-1])  # type: ignore[arg-type]
    return {"const": first, "div": first / last, "sqrt": first**0.5, "rsqrt": first**-0.5}[expr.op]


def _unscaled(score: Expr, dot: Expr) -> tuple[Expr, float] | None:
    """Write the score as a positive constant times the dot product, or -inf where a mask says so."""
    if score is dot:
        return dot, 1.0
    for number, factor in (score.args, score.args[::-1]) if score.op == "mul" else ():
        if (scale := _constant(factor)) is not None and (inner := _unscaled(number, dot)) is not None:
            return inner[0], inner[1] * scale
    if score.op in ("if", "select") and not varies(score.args[0], dot):
        hidden = const(-math.inf, score.dtype)
        shown = [arg for arg in score.args[1:] if arg is not hidden]
        if len(shown) == 1 and (inner := _unscaled(shown[0], dot)) is not None:
            return with_args(score, [inner[0] if arg is shown[0] else arg for arg in score.args]), inner[1]
    return None
