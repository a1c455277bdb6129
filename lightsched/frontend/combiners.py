"""Recognise what kind of reduction an update is.

An update gives each accumulator's next value, over `running` slots and anything else. What is not
recognised becomes a serial combiner, which is always right but runs in one thread per output.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from lightsched.analysis.index.simplify import conjuncts, linear
from lightsched.errors import Error
from lightsched.ir import dtypes
from lightsched.ir.dtypes import BOOL, FLOATS, INDEX, INTEGERS
from lightsched.ir.expr import ONE, TRUE, ZERO, Expr, binary, cast, const, if_then_else, select, slot, symbols_of, unary
from lightsched.ir.function import SIMPLE_COMBINERS, Combiner
from lightsched.ir.traverse import postorder, replace, substitute


@attrs.frozen
class Fold:
    combiner: Combiner
    values: tuple[Expr, ...]
    where: Expr = TRUE


def running_slots(types: Sequence[str]) -> tuple[Expr, ...]:
    return tuple(slot(f"running{i}", dtype) for i, dtype in enumerate(types))


def incoming_slots(types: Sequence[str]) -> tuple[Expr, ...]:
    return tuple(slot(f"incoming{i}", dtype) for i, dtype in enumerate(types))


def identity(op: str, dtype: str) -> Expr:
    if op in ("min", "max"):
        low, high = (-math.inf, math.inf) if dtype in FLOATS else dtypes.integer_range(dtype)
        return const(low if op == "max" else high, dtype)
    return const({"mul": 1, "and": -1}.get(op, 0), dtype)


def arg_combiner(types: Sequence[str], value_at: int, largest: bool, last: bool, last_nan: bool = False) -> Combiner:
    """Keep the extreme value and its position, the first or the last among equals.

    NaN beats any number. With `last_nan`, the last of several wins, whatever `last` says.
    """
    running, incoming = running_slots(types), incoming_slots(types)
    old, new = running[value_at], incoming[value_at]
    positions = running[1 - value_at], incoming[1 - value_at]
    wins_tie = binary("lt", *(positions[::-1] if last else positions))
    better = binary("lt", new, old) if largest else binary("lt", old, new)
    keep = binary("or", better, binary("and", binary("eq", old, new), wins_tie))
    if old.dtype in FLOATS:
        beats_new = binary("or", binary("eq", new, new), binary("lt", *positions[::-1]) if last_nan else wins_tie)
        keep = binary("or", keep, binary("and", binary("ne", old, old), beats_new))
    return Combiner(running, incoming, tuple(map(select, (keep, keep), running, incoming)), associative=True)


def recognise(updates: Sequence[Expr], axes: Sequence[Expr], initial: Sequence[Expr]) -> Fold:
    """The fold over `axes` that applies `updates`, which are over `running_slots`."""
    running = running_slots([update.dtype for update in updates])
    where = TRUE
    while (peeled := _peel_condition(updates, running)) is not None:
        where, updates = binary("and", where, peeled[0]), peeled[1]
    fold = _simple(updates, running) or _selection(updates, running, axes, initial) or _serial(updates, running)
    return attrs.evolve(fold, where=binary("and", where, fold.where))


def split_first_step(updates: Sequence[Expr], axes: Sequence[Expr]) -> tuple[list[Expr], list[Expr]] | None:
    """The updates and the initial values, where `if k == 0` resets every accumulator in place of an init."""
    running = running_slots([update.dtype for update in updates])
    at_start = {binary("eq", axis, ZERO) for axis in axes}
    needed = {binary("eq", axis, ZERO) for axis in axes if axis.extent is not ONE}
    resets = {
        expr.args[2]: expr
        for expr in postorder(updates)
        if expr.op in ("if", "select") and expr.args[2] in running and not _depends(expr.args[1], running)
        if needed <= set(conjuncts(expr.args[0])) <= at_start
    }
    hidden = {reset: slot(f"reset {own.value}", own.dtype) for own, reset in resets.items()}
    if len(resets) < len(running) or any(_depends(replace(update, hidden), running) for update in updates):
        return None
    plain = {reset: own for own, reset in resets.items()}
    starts = [substitute(resets[own].args[1], dict.fromkeys(axes, ZERO)) for own in running]
    return [replace(update, plain) for update in updates], starts


def _depends(expr: Expr, running: Sequence[Expr]) -> bool:
    return not symbols_of(expr).isdisjoint(running)


def _peel_condition(updates: Sequence[Expr], running: Sequence[Expr]) -> tuple[Expr, list[Expr]] | None:
    """A condition without which every accumulator stays as it is, and the updates under it."""
    if any(update.op not in ("if", "select") or update.args[0] is not updates[0].args[0] for update in updates):
        return None
    condition = updates[0].args[0]
    for taken, skipped, holds in ((1, 2, condition), (2, 1, unary("not", condition))):
        if not _depends(condition, running) and [update.args[skipped] for update in updates] == list(running):
            return holds, [update.args[taken] for update in updates]
    return None


def _simple(updates: Sequence[Expr], running: Sequence[Expr]) -> Fold | None:
    ops, values = [], []
    for update, own in zip(updates, running, strict=True):
        found = _contribution(update, own)
        if found is None or _depends(found[1], running):
            return None
        ops.append(found[0])
        values.append(found[1])
    return Fold(Combiner.simple(ops, [own.dtype for own in running]), tuple(values))


def _contribution(update: Expr, own: Expr) -> tuple[str, Expr] | None:
    """The operation and the value for which `update` is `operation(own, value)`."""
    update, own_as_read = _without_widening(update, own)
    op: str | None = None
    parts: dict[Expr, Expr | None] = {own_as_read: None}  # None is the operation's identity
    for expr in postorder([update], lambda expr: own in expr.symbols and expr is not own_as_read):
        if expr is own_as_read or own not in expr.symbols or expr.dtype != update.dtype:
            continue
        if expr.op in ("if", "select") and own not in symbols_of(expr.args[0]):
            if op is not None and expr.args[1] in parts and expr.args[2] in parts:
                branches = (parts[arg] or identity(op, expr.dtype) for arg in expr.args[1:])
                parts[expr] = if_then_else(expr.args[0], *branches)
            continue
        step = _step(expr, own)
        if step is not None and step[1] in parts and op in (None, step[0]):
            op, earlier = step[0], parts[step[1]]
            parts[expr] = step[2] if earlier is None else binary(op, earlier, step[2])
    value = parts.get(update)
    if op is None or value is None or (value.dtype != own.dtype and op not in ("add", "mul")):
        return None
    return op, value if value.dtype == own.dtype else cast(value, own.dtype)


def _without_widening(update: Expr, own: Expr) -> tuple[Expr, Expr]:
    """See through `narrow(wide(own) + x)`, which is what adding a wider value to an accumulator gives."""
    if update.op == "cast":
        wide = update.args[0].dtype
        alike = any(wide in kind and own.dtype in kind for kind in (FLOATS, INTEGERS))
        if alike and dtypes.size_of(wide) >= dtypes.size_of(own.dtype):
            return update.args[0], own if wide == own.dtype else cast(own, wide)
    return update, own


def _step(expr: Expr, own: Expr) -> tuple[str, Expr, Expr] | None:
    """`expr` as an operation, the operand that holds the accumulator, and the other operand."""
    if expr.op in ("if", "select"):
        return _extreme_by_selection(expr, own)
    if expr.op not in (*SIMPLE_COMBINERS, "sub"):
        return None
    a, b = expr.args
    if own not in symbols_of(b):
        return ("add", a, unary("neg", b)) if expr.op == "sub" else (expr.op, a, b)
    return (expr.op, b, a) if expr.op != "sub" and own not in symbols_of(a) else None


def _extreme_by_selection(expr: Expr, own: Expr) -> tuple[str, Expr, Expr] | None:
    condition, then, otherwise = expr.args
    if condition.op not in ("lt", "le") or {*condition.args} != {then, otherwise}:
        return None
    op = "min" if then is condition.args[0] else "max"
    if own not in symbols_of(otherwise):
        return op, then, otherwise
    if own in symbols_of(then):
        return None
    if then.dtype in FLOATS:  # a comparison with NaN fails, so this form passes over NaN
        then = select(binary("eq", then, then), then, identity(op, then.dtype))
    return op, otherwise, then


def _operands(updates: Sequence[Expr], running: Sequence[Expr]) -> list[Expr]:
    """The largest parts of the updates that do not depend on an accumulator."""
    parts = postorder(updates, lambda expr: _depends(expr, running))
    return [part for part in parts if not _depends(part, running) and part.op != "const"]


_ORDER_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    **dict.fromkeys(("if", "select"), lambda condition, then, otherwise: then if condition else otherwise),
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "max": lambda a, b: a if a != a or a > b else b,
    "min": lambda a, b: a if a != a or a < b else b,
}


def _selection(
    updates: Sequence[Expr], running: Sequence[Expr], axes: Sequence[Expr], initial: Sequence[Expr]
) -> Fold | None:
    """Recognise argmax and argmin, however spelled, by trying every order that their operands can be in."""
    operands = _operands(updates, running) if len(updates) == 2 else []
    if len(operands) != 2:
        return None
    steps = [
        expr for expr in postorder(updates, lambda expr: expr not in operands) if expr not in (*operands, *running)
    ]
    if any(s.op not in _ORDER_OPERATIONS or (s.op in ("and", "or", "not") and s.dtype != BOOL) for s in steps):
        return None
    for value_at, (value, position) in itertools.product((0, 1), (operands, operands[::-1])):
        leaves = running[value_at], running[1 - value_at], value, position
        if [leaf.dtype for leaf in leaves[:2]] != [value.dtype, position.dtype] or value.dtype == BOOL:
            continue
        if not _keeps_apart(steps, leaves):
            continue

        def outcome(*state: float, leaves: Any = leaves, value_at: int = value_at) -> tuple[float, float]:
            values = dict(zip(leaves, state, strict=True))
            for step in steps:
                values[step] = _ORDER_OPERATIONS[step.op](*(values[arg] for arg in step.args))
            return values[updates[value_at]], values[updates[1 - value_at]]

        # Where positions only grow, an update need not compare them to break ties.
        position_orders = [(0, 1), (1, 1)] + [(1, 0)] * (not _grows(position, axes, initial[1 - value_at]))
        cases = [(old, i, new, j) for old, new in ((0, 1), (1, 1), (1, 0)) for i, j in position_orders]
        for largest, last in itertools.product((True, False), repeat=2):
            if all(outcome(*case) == _winner(case, largest, last) for case in cases):
                types = [own.dtype for own in running]
                skips_nan = value.dtype in FLOATS and outcome(0, 0, math.nan, 1) == (0, 0)
                values = (position, value) if value_at else (value, position)
                where = binary("eq", value, value) if skips_nan else TRUE
                return Fold(arg_combiner(types, value_at, largest, last), values, where)
    return None


def _winner(case: tuple[int, int, int, int], largest: bool, last: bool) -> tuple[int, ...]:
    return max(case[:2], case[2:], key=lambda pair: (pair[0] if largest else -pair[0], pair[1] if last else -pair[1]))


def _keeps_apart(steps: Sequence[Expr], leaves: Sequence[Expr]) -> bool:
    """Whether values are only ever compared with values, and positions with positions."""
    kinds = dict(zip(leaves, ("value", "position", "value", "position"), strict=True))
    for step in steps:
        met = {kinds.get(arg) for arg in step.args} - {None}
        if len(met) > 1:
            return False
        if step.dtype != BOOL:
            kinds[step] = met.pop()  # type: ignore[assignment]
    return True


def _grows(position: Expr, axes: Sequence[Expr], start: Expr) -> bool:
    """Whether `position` never falls below `start`, nor from one point of the reduction to the next."""
    if position.op != "cast" or position.args[0].dtype != INDEX or start.op != "const":
        return False
    form = linear(position.args[0])
    span, remaining = linear(ONE), form
    for axis in reversed([axis for axis in axes if axis.extent is not ONE]):
        weight = linear(substitute(form.to_expr(), {axis: ONE}) - substitute(form.to_expr(), {axis: ZERO}))
        if (weight - span).bounds[0] < 0:
            return False
        span, remaining = weight * linear(axis.extent), remaining - weight * linear(axis)
    low, high = form.bounds
    is_affine = not _depends(remaining.to_expr(), axes)
    return is_affine and start.value <= low and high <= dtypes.integer_range(position.dtype)[1]


def _serial(updates: Sequence[Expr], running: Sequence[Expr]) -> Fold:
    values = tuple(_operands(updates, running)) or (TRUE,)
    incoming = incoming_slots([value.dtype for value in values])
    slots = {value: own for value, own in zip(values, incoming, strict=True) if value is not TRUE}
    results = tuple(replace(update, slots) for update in updates)
    if any(result.has_load for result in results):
        raise Error("an index depends on the running value of a reduction; such a scan is not supported")
    return Fold(Combiner(tuple(running), incoming, results, associative=False), values)
