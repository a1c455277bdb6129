"""Walks over expressions. None of them recurses, and each visits a shared node once."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping

from lightsched.ir.expr import INTEGER_OPERATORS, Expr, with_args

_HAS_LOAD = operator.attrgetter("has_load")


def postorder(roots: Iterable[Expr], enter: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Every node once, arguments first. Axes, and nodes that `enter` refuses, are listed as leaves."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    entered: list[tuple[Expr, Iterator[Expr]]] = []  # each with the siblings that follow it
    pending = iter(roots)
    while True:
        for expr in pending:
            if expr not in seen:
                seen.add(expr)
                if expr.args and expr.op != "axis" and (enter is None or enter(expr)):
                    entered.append((expr, pending))
                    pending = iter(expr.args)
                    break
                order.append(expr)
        else:
            if not entered:
                return order
            expr, pending = entered.pop()
            order.append(expr)


def loads_in(roots: Iterable[Expr]) -> list[Expr]:
    return [expr for expr in postorder(roots, _HAS_LOAD) if expr.op in ("load", "fetch")]


def rewrite(root: Expr, change: Callable[[Expr], Expr], enter: Callable[[Expr], bool] | None = None) -> Expr:
    """Rebuild bottom-up, passing each node through `change` once its arguments are done."""
    done: dict[Expr, Expr] = {}
    for expr in postorder([root], enter):
        is_leaf = not expr.args or expr.op == "axis"
        done[expr] = change(expr if is_leaf else with_args(expr, [*map(done.get, expr.args, expr.args)]))
    return done[root]


def substitute(root: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """Replace symbols, all at once. The extents of axes are left as they are."""
    values = {symbol: value for symbol, value in values.items() if symbol is not value}
    if not values:
        return root
    return replace(root, values, lambda expr: not expr.symbols.isdisjoint(values))


def replace(root: Expr, values: Mapping[Expr, Expr], enter: Callable[[Expr], bool] | None = None) -> Expr:
    """Replace any nodes, all at once."""
    done: dict[Expr, Expr] = {}
    for expr in postorder([root], lambda expr: expr not in values and (enter is None or enter(expr))):
        if expr in values:
            done[expr] = values[expr]
        elif expr.args and expr.op != "axis":
            done[expr] = with_args(expr, [*map(done.get, expr.args, expr.args)])
    return done.get(root, root)


def evaluate_size(expr: Expr, dims: Mapping[str, int]) -> int:
    """The value of an index or a condition that mentions nothing but dims."""
    if expr.op == "const":
        return int(expr.value)
    if expr.op == "dim":
        return dims[expr.value]
    if expr.op == "size":
        return evaluate_size(expr.value, dims)
    args = [evaluate_size(arg, dims) for arg in expr.args]
    if expr.op in ("if", "select"):
        return args[1] if args[0] else args[2]
    if expr.op == "not":
        return int(not args[0])
    return int(INTEGER_OPERATORS[expr.op](*args))
