"""Proofs of inequalities on indices, with symbolic sizes and under known conditions.

A proof that is not found says nothing: the answer errs towards False.
"""

from __future__ import annotations

import attrs

from lightsched.analysis.index.linear import Linear
from lightsched.analysis.index.simplify import conjuncts, is_nonnegative, margin, simplify
from lightsched.ir.expr import FALSE, TRUE, Expr, all_of, unary
from lightsched.ir.traverse import postorder


@attrs.frozen
class Facts:
    """Conditions that are known to hold, besides every axis being within its extent."""

    conditions: tuple[Expr, ...] = ()

    def assuming(self, condition: Expr, holds: bool = True) -> Facts:
        condition = simplify(condition if holds else unary("not", condition))
        if condition.op == "not" and condition.args[0].op == "or":
            first, second = condition.args[0].args
            return self.assuming(first, holds=False).assuming(second, holds=False)
        return Facts(tuple(dict.fromkeys([*self.conditions, *conjuncts(condition)])))

    def proves(self, condition: Expr) -> bool:
        return self.remainder(condition) is TRUE

    def remainder(self, condition: Expr) -> Expr:
        """`condition` without the conjuncts that follow from these facts."""
        if FALSE in self.conditions:
            return TRUE
        return all_of(part for part in conjuncts(simplify(condition)) if not self._proves_part(part))

    def _proves_part(self, condition: Expr) -> bool:
        form = margin(condition)
        return condition in self.conditions or (form is not None and self.is_nonnegative(form))

    def is_nonnegative(self, goal: Linear) -> bool:
        known = [form for form in map(margin, self.conditions) if form is not None]
        return is_nonnegative(goal, known)


NO_FACTS = Facts()


def path_facts(root: Expr, facts: Facts = NO_FACTS) -> list[tuple[Expr, Facts]]:
    """Each load, with the conditions that hold on every path to it."""
    order = postorder([root], lambda expr: expr.has_load)
    known = {root: facts}
    for expr in reversed(order):
        if expr.has_load:
            for position, arg in enumerate(expr.args):
                here = known[expr]
                if expr.op == "if" and position:
                    here = here.assuming(expr.args[0], holds=position == 1)
                if arg in known:
                    here = Facts(tuple(fact for fact in here.conditions if fact in known[arg].conditions))
                known[arg] = here
    return [(expr, known[expr]) for expr in order if expr.op == "load"]
