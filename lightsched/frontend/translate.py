"""Put a stage's own axes and buffers in place of the stand-ins that a front end built it with."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lightsched.ir.expr import Expr, with_args
from lightsched.ir.traverse import postorder


def translate(root: Expr, point: dict[Expr, Expr], read: Callable[[Expr, Sequence[Expr]], Expr]) -> Expr:
    """Replace loop variables and loads in one pass. `read` gets each load as it was, and its new indices."""
    done: dict[Expr, Expr] = {}
    for expr in postorder([root], lambda expr: expr.has_load or not expr.symbols.isdisjoint(point)):
        if expr.op == "axis":
            done[expr] = point.get(expr, expr)
        else:
            args = [done.get(arg, arg) for arg in expr.args]
            done[expr] = read(expr, args) if expr.op == "load" else with_args(expr, args)
    return done[root]
