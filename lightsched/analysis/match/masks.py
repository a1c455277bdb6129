"""Which keys a row of attention can see, from the conditions under which a score is -inf.

The range errs on the wide side: a condition narrows it only with a proof, and otherwise stays in the score. A proof
that holds for most rows alone comes with a test, and a row that fails it computes its scores as they are written.
Of the data, just one thing is taken for granted: under a finite mask, no dot product lies beyond `LARGEST_DOT`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence

import attrs

from lightsched.analysis.group import Group
from lightsched.analysis.index.linear import Linear, bounds, may_wrap
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.index.vectors import varies, varies_with_any
from lightsched.ir.dtypes import BOOL, FLOATS, INDEX, INTEGERS, integer_range, represent
from lightsched.ir.expr import FALSE, ZERO, Expr, all_of, binary, cast, const, less, select, unary
from lightsched.ir.traverse import loads_in, postorder, replace, rewrite

LARGEST_DOT = 2.0**14
VERY_LOW = -65504.0  # float16's lowest number, which models add to a score in place of -inf
_WEIGHTLESS = 128.0  # a score so far below another has a weight of 0 in float32
_FAR = 2**52  # beyond times in microseconds, and far from overflowing a sum of such
_ANY_FLOAT = (-math.inf, math.inf)

Literal = tuple[Expr, bool]  # a condition, and the truth that it must have


@attrs.frozen
class KeyRange:
    """`first <= key < end`, both from 0 to the number of keys."""

    first: Expr
    end: Expr


@attrs.frozen
class Mask:
    """No key outside `visible` has weight. Within it the score is `edge_score`, and `score` too unless `is_open`."""

    visible: KeyRange
    score: Expr
    edge_score: Expr
    # For a row that a finite mask hides every key from, whose positions may wrap, or whose summary found a gap.
    is_open: Expr
    spans: Expr | None = None  # with a summary, a bit for each span of keys: no key has weight where it is 0
    summary: Group | None = None  # what must be computed first; see `mask_summary.py`

    def is_bounded(self, key: Expr) -> bool:
        return (self.visible.first, self.visible.end) != (ZERO, key.extent) or self.is_open is not FALSE


def find_mask(score: Expr, summed: Expr, key: Expr) -> Mask:
    """For a float32 `score`, of which only the keys that are `summed` count."""
    score = simplify(select(summed, rewrite(score, _as_choice), const(-math.inf, score.dtype)))
    hard = list(needed(score, -math.inf))
    visible, understood = key_range(hard, key)
    exact = assuming(score, understood)
    if_near, provisos = _understood_if_near(needed(exact, VERY_LOW), key)
    still_hard = set(needed(exact, -math.inf))
    if soft := [literal for literal in if_near if literal not in still_hard]:
        if outweighs(assuming(exact, if_near), [assuming(exact, [(each, not truth)]) for each, truth in soft]):
            whole = key_range([*understood, *if_near.values()], key)[0]
            provisos.append(less(whole.first, whole.end))  # a finite mask hides a key only from a row that sees another
        else:
            if_near, provisos = _understood_if_near([each for each in if_near if each in still_hard], key)
    narrow = key_range([*understood, *if_near.values()], key)[0]
    is_open = simplify(unary("not", all_of(provisos)))
    first, end = select(is_open, visible.first, narrow.first), select(is_open, visible.end, narrow.end)
    if (either := KeyRange(simplify(first), simplify(end))) == visible:
        return Mask(visible, exact, exact, FALSE)
    return Mask(either, assuming(exact, if_near), exact, is_open)


def _understood_if_near(conditions: Iterable[Literal], key: Expr) -> tuple[dict[Literal, Literal], list[Expr]]:
    """For some conditions, another that amounts to a range; and the provisos under which the two are the same."""

    def is_entered(part: Expr) -> bool:
        is_sum = part.dtype == INDEX and part.op in ("add", "sub", "mul")
        return is_sum or (varies(part, key) and part.op not in ("load", "fetch"))

    found, provisos = {}, []
    for literal in conditions:
        if key_range([literal], key)[1]:
            found[literal] = literal
            continue
        numbers = [part for part in postorder([literal[0]], is_entered) if part.dtype in (INDEX, *INTEGERS)]
        far = [part for part in numbers if not is_entered(part) and part.op != "const" and _size(part) > _FAR]
        clamped = {part: _clamped(part, _FAR) for part in far}
        if key_range([near := (replace(literal[0], clamped), literal[1])], key)[1]:
            found[literal] = near
            provisos += [binary("eq", *pair) for pair in clamped.items()]
    return found, provisos


def outweighs(seen: Expr, hidden: Iterable[Expr]) -> bool:
    """Whether any score `seen` leaves no weight for any of the others, however each is rounded."""
    least = _float_bounds(seen)[0]
    return all(_float_bounds(score)[1] < least - abs(least) / 64 - _WEIGHTLESS for score in hidden)


def _float_bounds(score: Expr) -> tuple[float, float]:
    """An interval for a score that is not NaN. Its slot is the dot product, and other data may be infinite."""
    known: dict[Expr, tuple[float, float]] = {}
    for part in postorder([score], lambda part: part.dtype in FLOATS and part.op not in ("load", "fetch")):
        if part.dtype not in FLOATS:
            known[part] = bounds(part)
            continue
        ends = _extremes(part, [known.get(arg, _ANY_FLOAT) for arg in part.args])
        rounded = part.dtype if part.op == "cast" or part.dtype == "float64" else "float32"
        ends = [represent(end, rounded) for end in ends]
        known[part] = _ANY_FLOAT if any(map(math.isnan, ends)) else (min(ends), max(ends))
    return known[score]


def _extremes(expr: Expr, args: list[tuple[float, float]]) -> Iterable[float]:
    """Numbers among which are the least and the greatest value of a float, given those of its arguments."""
    op = expr.op
    if op in ("const", "slot", "tanh"):
        return [expr.value] if op == "const" else (-LARGEST_DOT, LARGEST_DOT) if op == "slot" else (-1, 1)
    if op in ("if", "select"):
        return [*args[1], *args[2]]
    if op in ("add", "sub", "mul"):
        return [getattr(operator, op)(a, b) for a in args[0] for b in args[1]]
    if op == "div" and args[1][0] > 0:
        return [a / b for a in args[0] for b in args[1]]
    if op in ("sqrt", "rsqrt") and args[0][0] > 0:
        return [end ** (0.5 if op == "sqrt" else -0.5) for end in args[0]]
    if op == "abs":
        return [0, *map(abs, args[0])]
    return args[0] if op == "cast" else [-end for end in args[0]] if op == "neg" else _ANY_FLOAT


def _as_choice(expr: Expr) -> Expr:
    """Arithmetic on one condition and constants, such as `(1 - seen) * lowest`, as a choice between two constants."""
    if expr.op not in ("cast", "add", "sub", "mul") or expr.dtype not in (*FLOATS, *INTEGERS):
        return expr
    if expr.args[0].dtype == BOOL:
        return select(expr.args[0], const(1, expr.dtype), const(0, expr.dtype))
    choice, *others = [arg for arg in expr.args if arg.op != "const"] or [expr]
    if others or choice.op not in ("if", "select") or any(arg.op != "const" for arg in choice.args[1:]):
        return expr
    outcomes = []
    for chosen in choice.args[1:]:
        args = [chosen if arg is choice else arg for arg in expr.args]
        outcome = cast(chosen, expr.dtype)
        if expr.op != "cast":
            outcome = const(exact := getattr(operator, expr.op)(*(arg.value for arg in args)), expr.dtype)
        if outcome.op != "const" or (expr.op != "cast" and outcome.value != exact):
            return expr
        outcomes.append(outcome)
    return select(choice.args[0], *outcomes)


def literals(condition: Expr, truth: bool = True) -> Iterator[Literal]:
    """The parts that must all hold for `condition` to have this truth."""
    pending, seen = [(condition, truth)], set()
    while pending:
        condition, truth = part = pending.pop()
        if part in seen or (condition.op == "const" and condition.value == truth):
            continue
        seen.add(part)
        if condition.op == "not":
            pending.append((condition.args[0], not truth))
        elif condition.op == ("and" if truth else "or"):
            pending += [(arg, truth) for arg in reversed(condition.args)]
        elif (inner := _tested_flag(condition)) is not None:
            pending.append((inner[0], inner[1] == truth))
        else:
            yield part


def all_hold(conditions: Iterable[Literal]) -> Expr:
    return all_of(each if truth else unary("not", each) for each, truth in conditions)


def _tested_flag(condition: Expr) -> Literal | None:
    """What `mask == 0` and its kin ask, where the mask is a condition that was kept as two numbers."""
    if condition.op not in ("cast", "eq", "ne") or (condition.args[-1].op != "const" and condition.op != "cast"):
        return None
    flag = condition.args[0]
    while flag.op == "cast":
        flag = flag.args[0]
    inner = flag if flag.dtype == BOOL else flag.args[0] if flag.op in ("if", "select") else None
    if inner is None:
        return None
    outcomes = [simplify(replace(condition, {inner: const(truth, BOOL)})) for truth in (True, False)]
    known = [_constant_truth(outcome) for outcome in outcomes]
    return (inner, bool(known[0])) if set(known) == {True, False} else None


def _constant_truth(condition: Expr) -> bool | None:
    if condition.op == "const":
        return bool(condition.value)
    if condition.op not in ("cast", "eq", "ne") or not all(arg.op == "const" for arg in condition.args):
        return None
    first, *others = (arg.value for arg in condition.args)
    return {"cast": first != 0, "eq": [first] == others, "ne": [first] != others}[condition.op]


def needed_for_weight(score: Expr) -> Iterator[Literal]:
    """Conditions without which a score is -inf."""
    return needed(rewrite(score, _as_choice), -math.inf)


def is_only_masked_by(score: Expr, conditions: Collection[Literal]) -> bool:
    """Whether each condition hides keys, and only an infinite dot product gives -inf to a key that meets them all."""
    rest = assuming(rewrite(score, _as_choice), conditions)
    is_huge = any(
        part.op == "const" and part.dtype in FLOATS and abs(part.value) >= -VERY_LOW for part in postorder([rest])
    )
    return {*conditions} <= {*needed_for_weight(score)} and not is_huge and not loads_in([rest])


def is_one_where_seen(factor: Expr, score: Expr) -> bool:
    """Whether it is 1 for every key whose score is not -inf, and 0 for any other key where it is not 1."""
    choice = rewrite(factor, _as_choice)
    outcomes = [each.value for each in choice.args[1:] if each.op == "const"] if choice.op in ("if", "select") else []
    return sorted(outcomes) == [0, 1] and {*literals(choice.args[0], outcomes[0] == 1)} <= {*needed_for_weight(score)}


def _is_at_most(expr: Expr, limit: float) -> bool:
    return expr.op == "const" and expr.value <= limit


def needed(score: Expr, limit: float) -> Iterator[Literal]:
    """Conditions without which the score is `limit` or less, or has that added to it."""
    for expr in _additive_parts(score, limit):
        for truth in (True, False) if expr.op in ("if", "select") else ():
            yield from literals(expr.args[0], truth) if _is_at_most(expr.args[1 + truth], limit) else ()


def summands(score: Expr, limit: float) -> list[Expr]:
    """The terms that are added up, and perhaps rounded or scaled, wherever the score is more than `limit`."""
    return [expr for expr in _additive_parts(score, limit) if not _parts_added(expr, limit)]


def _additive_parts(score: Expr, limit: float) -> Iterator[Expr]:
    pending, seen = [score], set()
    while pending:
        if (expr := pending.pop()) in seen:
            continue
        seen.add(expr)
        yield expr
        pending += _parts_added(expr, limit)


def _parts_added(expr: Expr, limit: float) -> list[Expr]:
    args = expr.args
    if expr.op in ("if", "select"):
        return [args[2 - truth] for truth in (True, False) if _is_at_most(args[1 + truth], limit)]
    if expr.op == "sub" or (expr.op == "cast" and expr.dtype in ("float32", "float16", "bfloat16")):
        return [args[0]] if args[0].dtype not in (*INTEGERS, INDEX, BOOL) else []
    if expr.op in ("mul", "div") and args[1].op == "const" and 0 < args[1].value < math.inf:
        return [args[0]]
    return list(args) if expr.op == "add" else []


def assuming(score: Expr, known: Iterable[Literal]) -> Expr:
    """The score where these hold, without the zeros that masks then add to it."""

    def tidy(expr: Expr) -> Expr:
        if expr.op in ("if", "select") and (truth := _constant_truth(expr.args[0])) is not None:
            return expr.args[2 - truth]
        for number, addend in (expr.args, expr.args[::-1]) if expr.op == "add" else ():
            if addend.op == "const" and addend.value == 0:
                return number
        return expr

    truths = {condition: const(truth, BOOL) for condition, truth in known}
    # A tile computes the score where they do not hold as well, so each load keeps its guard.
    return simplify(rewrite(replace(score, {read: read for read in loads_in([score])} | truths), tidy))


def key_range(conditions: Iterable[Literal], key: Expr) -> tuple[KeyRange, list[Literal]]:
    """The range that some of the conditions amount to, and those conditions."""
    firsts, ends, understood = [ZERO], [key.extent], []
    for literal in conditions:
        if not varies(literal[0], key):  # it hides a whole row, or nothing
            ends.append(select(literal[0], *(key.extent, ZERO)[:: 1 if literal[1] else -1]))
            understood.append(literal)
            continue
        limits = [_solve(form, key) for form in _margins(*literal, key)]
        if limits and None not in limits:
            for is_lower, limit in filter(None, limits):
                (firsts if is_lower else ends).append(limit)
            understood.append(literal)
    first = binary("min", functools.reduce(functools.partial(binary, "max"), firsts), key.extent)
    end = binary("max", functools.reduce(functools.partial(binary, "min"), ends), ZERO)
    return KeyRange(simplify(first) if firsts[1:] else ZERO, simplify(end) if ends[1:] else key.extent), understood


def _margins(condition: Expr, truth: bool, key: Expr) -> list[Linear]:
    """Forms that are all at least 0 exactly when the condition has this truth, or none."""
    if condition.op not in ("lt", "le", "eq", "ne") or condition.args[0].dtype not in (INDEX, *INTEGERS):
        return []
    left, right = condition.args
    if left.dtype == "uint64" and not (_fits(left) and _fits(right)):
        return []
    if condition.op in ("lt", "le") and right.op == "abs" and not truth:
        return _margins(binary("le" if condition.op == "lt" else "lt", right, left), True, key)
    if condition.op in ("lt", "le") and left.dtype != INDEX and left.op == "abs" and truth:
        sides = [binary(condition.op, side, right) for side in (left.args[0], const(0, left.dtype) - left.args[0])]
        below, above = (_margins(side, True, key) for side in sides)
        return below + above if below and above else []
    gap = linear(as_index_along(right, [key])) - linear(as_index_along(left, [key]))
    if condition.op in ("eq", "ne"):
        return [gap, gap * -1] if truth == (condition.op == "eq") else []
    gap -= int(condition.op == "lt")
    return _either_side(gap if truth else gap * -1 - 1, key)


def _either_side(form: Linear, key: Expr) -> list[Linear]:
    """`n - max(a, b) >= 0`, as a window's `abs` gives, is one bound for each."""
    atoms = [atom for atom in form.terms if varies(atom, key)]
    if len(atoms) == 1 and atoms[0].op == ("max" if form.terms[atoms[0]] < 0 else "min"):
        return [form.without(atoms[0]) + linear(arg) * form.terms[atoms[0]] for arg in atoms[0].args]
    return [form]


def as_index_along(number: Expr, axes: Sequence[Expr]) -> Expr:
    """An integer as an index, with the arithmetic on these axes laid open as far as it cannot wrap."""
    if number.dtype != INDEX and varies_with_any(number, axes) and not may_wrap(number):
        if number.op == "cast" and number.args[0].dtype in (INDEX, *INTEGERS):
            return as_index_along(number.args[0], axes)
        if number.op in ("add", "sub", "mul", "floordiv"):
            return binary(number.op, *(as_index_along(arg, axes) for arg in number.args))
    return cast(number, INDEX)


def _size(number: Expr) -> int:
    return max(map(abs, bounds(number)))


def _fits(number: Expr) -> bool:
    (low, high), (least, greatest) = integer_range("int64"), bounds(number)
    return low <= least and greatest <= high


def _clamped(number: Expr, size: int) -> Expr:
    below = binary("min", number, size)
    return below if bounds(number)[0] >= -size else binary("max", below, -size)


def _solve(form: Linear, key: Expr) -> tuple[bool, Expr] | None:
    """`form >= 0` as (True, first) or (False, end), if 64 bits can work that out."""
    atoms = [atom for atom in form.terms if varies(atom, key)]
    if len(atoms) != 1:
        return None
    atom, weight = atoms[0], form.terms[atoms[0]]
    rest = form.without(atom)
    for other, coefficient in rest.ordered():
        # A term that outweighs all the others together settles the sign, whatever its size.
        reach = max(map(abs, form.without(other).bounds)) + 1
        if _size(other) > max(reach, _FAR):
            rest = rest.without(other) + linear(_clamped(other, reach)) * coefficient
    quotient = linear(rest.to_expr() // abs(weight))
    limit = quotient * -1 if weight > 0 else quotient + 1  # the atom is at least this, or less than it
    if atom is key:
        steps = postorder([bound := limit.to_expr()], lambda part: part.dtype == INDEX)
        return (weight > 0, bound) if all(_fits(step) for step in steps if step.dtype == INDEX) else None
    if atom.op != "floordiv" or atom.args[1].op != "const" or atom.args[1].value <= 0:
        return None
    beyond = linear(atom.args[0]) - limit * atom.args[1].value
    return _solve(beyond if weight > 0 else beyond * -1 - 1, key)
