"""Associative combiners with an identity, so that a thread with nothing to reduce has something to hand on."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import attrs

from lightsched.ir import dtypes, wide_products
from lightsched.ir.dtypes import BOOL, FLOATS, NARROW_FLOATS
from lightsched.ir.expr import FALSE, TRUE, Expr, binary, cast, const, node, select, slot
from lightsched.ir.function import Combiner
from lightsched.ir.traverse import postorder, substitute


@attrs.frozen
class Monoid:
    """A combiner over types that are computed in: float32 stands for the 16-bit floats.

    A combiner that is not simple has no known identity. It gets one more component, which says
    whether the others hold anything yet. Each float product gets one more too, for its exponent.
    """

    running: tuple[Expr, ...]
    incoming: tuple[Expr, ...]
    results: tuple[Expr, ...]
    identity: tuple[Expr, ...]
    is_simple: bool
    products: tuple[int, ...] = ()  # the components that are mantissas; their exponents come last

    @staticmethod
    def of(combiner: Combiner) -> Monoid:
        running, incoming = tuple(map(_widened, combiner.running)), tuple(map(_widened, combiner.incoming))
        results = tuple(map(_widened, combiner.results))
        if (ops := combiner.simple_ops) is not None:
            identity = tuple(_identity(op, part.dtype) for op, part in zip(ops, running, strict=True))
            monoid = Monoid(running, incoming, results, identity, is_simple=True)
            products = [part for part, op in enumerate(ops) if op == "mul" and running[part].dtype in FLOATS]
            return functools.reduce(Monoid._with_exponent, products, monoid)
        has_run, has_come = slot("running is present", BOOL), slot("incoming is present", BOOL)
        parts = zip(results, running, incoming, strict=True)
        results = tuple(select(has_come, select(has_run, both, new), old) for both, old, new in parts)
        identity = (*(const(0, part.dtype) for part in running), FALSE)
        either = binary("or", has_run, has_come)
        return Monoid((*running, has_run), (*incoming, has_come), (*results, either), identity, is_simple=False)

    def _with_exponent(self, part: int) -> Monoid:
        old, new = (slot(f"{side} exponent{part}", wide_products.EXPONENT) for side in ("running", "incoming"))
        mantissa, exponent = wide_products.multiply((self.running[part], old), (self.incoming[part], new))
        return Monoid(
            (*self.running, old),
            (*self.incoming, new),
            (*self.results[:part], mantissa, *self.results[part + 1 :], exponent),
            (*self.identity, const(0, old.dtype)),
            is_simple=True,
            products=(*self.products, part),
        )

    def element(self, values: Sequence[Expr], where: Expr = TRUE) -> tuple[Expr, ...]:
        """The combiner's `values` as an element, which is the identity unless `where` holds."""
        values = [cast(value, "float32") if value.dtype in NARROW_FLOATS else value for value in values]
        if not self.is_simple:
            return (*values, where)
        for part in self.products:
            values[part], exponent = wide_products.split(values[part])
            values.append(exponent)
        return tuple(select(where, value, neutral) for value, neutral in zip(values, self.identity, strict=True))

    def combine(self, running: Sequence[Expr], incoming: Sequence[Expr]) -> tuple[Expr, ...]:
        values = dict(zip(self.running + self.incoming, [*running, *incoming], strict=True))
        return tuple(substitute(result, values) for result in self.results)

    def finish(self, initial: Sequence[Expr], total: Sequence[Expr]) -> list[Expr]:
        """The combiner's results, from its initial values and the total of the elements."""
        values = list(self.combine(self.element(initial), total))
        for part in reversed(self.products):
            values[part] = wide_products.join(values[part], values.pop())
        return values[: len(initial)]

    def beside(self, other: Monoid) -> Monoid:
        """Both at once: this one's components, then the other's. It only combines."""
        names = range(len(self.running), len(self.running) + len(other.running))
        running = tuple(slot(f"further running{i}", part.dtype) for i, part in zip(names, other.running, strict=True))
        incoming = tuple(slot(f"further incoming{i}", part.dtype) for i, part in zip(names, other.running, strict=True))
        return Monoid(
            self.running + running,
            self.incoming + incoming,
            self.results + other.combine(running, incoming),
            self.identity + other.identity,
            self.is_simple and other.is_simple,
        )


def _identity(op: str, dtype: str) -> Expr:
    if dtype in FLOATS:  # -0.0, because 0.0 + -0.0 is 0.0
        return const({"add": -0.0, "mul": 1.0, "max": -math.inf, "min": math.inf}[op], dtype)
    low, high = dtypes.integer_range(dtype)
    return const({"mul": 1, "and": -1, "max": low, "min": high}.get(op, 0), dtype)


def _widened(root: Expr) -> Expr:
    """The same value, with float32 for the type of each narrow float slot and of all arithmetic on them."""
    done: dict[Expr, Expr] = {}
    for expr in postorder([root]):
        args = tuple(done.get(arg, arg) for arg in expr.args)
        if expr.op == "reinterpret":
            args = (cast(args[0], expr.args[0].dtype),)
        keeps_type = expr.dtype not in NARROW_FLOATS or expr.op in ("cast", "reinterpret", "scalar")
        rebuilt = node(expr.op, expr.dtype if keeps_type else "float32", args, expr.value)
        done[expr] = cast(rebuilt, "float32") if rebuilt.dtype in NARROW_FLOATS else rebuilt
    return done[root]
