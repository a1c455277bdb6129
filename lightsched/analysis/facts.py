"""Proofs of inequalities on indices, with symbolic sizes and under known conditions.

A proof that is not found says nothing: the answer errs towards False.
"""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from lightsched.analysis.linear import Linear, bounds, factors, monomial
from lightsched.analysis.simplify import conjuncts, linear, long_division, margin, simplify
from lightsched.ir.expr import FALSE, TRUE, Expr, all_of, unary
from lightsched.ir.traverse import postorder

_SEARCH_LIMIT = 200  # forms tried in one proof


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
        """Search for a chain of lower bounds on `goal` that ends in one which intervals settle."""
        known = [form for form in map(margin, self.conditions) if form is not None]
        if not known and not any(_mentions_dim(atom) for atom in goal.terms):
            return goal.bounds[0] >= 0
        pending = [goal]
        for form in pending:
            low, high = form.bounds
            if low >= 0:
                return True
            if high >= 0 and len(pending) < _SEARCH_LIMIT:
                pending += [stronger for stronger in _strengthen(form, known) if stronger not in pending]
        return False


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


def _mentions_dim(atom: Expr) -> bool:
    return atom.op == "dim" or any(symbol.op == "dim" for symbol in atom.symbols)


def _strengthen(form: Linear, known: list[Linear]) -> Iterator[Linear]:
    """Forms with one atom eliminated, any of which being at least 0 makes `form` so."""
    # A reduction axis's extent may mention other axes, so atoms with more symbols go first.
    atoms = sorted(form.terms, key=lambda atom: (-len(atom.symbols), atom.digest))
    for fact in known:
        for atom in atoms:
            if fact.terms.get(atom, 0) * form.terms[atom] > 0:
                scale = abs(fact.terms[atom])
                yield form * scale + (scale - 1) - fact * abs(form.terms[atom])
                break
    for atom in atoms:
        parts = list(factors(atom))
        variable = next((part for part in parts if part.op != "dim"), None)
        if variable is not None:
            parts.remove(variable)
            if all(bounds(part)[0] >= 0 for part in parts):
                weight = (Linear({monomial(parts): 1}) if parts else Linear({}, 1)) * form.terms[atom]
                yield from _eliminate(form.without(atom), variable, weight, upper=form.terms[atom] < 0)
            if not known:
                return


def _has_positive_divisor(atom: Expr) -> bool:
    """A size is positive if it divides the extent of an axis in use, since an empty loop evaluates nothing."""
    least, divisor = bounds(atom.args[1])[0], linear(atom.args[1])
    if least != 0 or not divisor.terms:
        return least > 0
    extents = (linear(symbol.extent) for symbol in atom.symbols if symbol.op == "axis")
    return any(long_division(extent, divisor)[1] == Linear({}) for extent in extents)


def _eliminate(rest: Linear, atom: Expr, weight: Linear, upper: bool) -> Iterator[Linear]:
    """Replace `atom` in `rest + weight * atom` by its upper or lower bound."""
    if atom.op == "axis" and upper:
        yield rest + (linear(atom.extent) - 1) * weight
        return
    if atom.op in ("floordiv", "floormod") and _has_positive_divisor(atom):
        number, divisor = map(linear, atom.args)
        if atom.op == "floormod" and upper:
            yield rest + (divisor - 1) * weight
        elif atom.op == "floordiv":
            # x - (d - 1) <= d * (x // d) <= x, and an integer f is at least 0 when d*f + (d - 1) is.
            yield rest * divisor + (number if upper else number - divisor + 1) * weight + divisor - 1
    elif atom.op == ("min" if upper else "max"):
        yield from (rest + linear(arg) * weight for arg in atom.args)
    yield rest + weight * bounds(atom)[upper]
