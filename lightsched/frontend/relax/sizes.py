"""Elements of tensors that are computed from sizes alone, as sizes again.

An exporter has no arithmetic on sizes. It turns a shape into a tensor, computes with that, and turns the result back.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from lightsched.analysis.index.addresses import inside, volume
from lightsched.analysis.index.simplify import simplify
from lightsched.errors import Error
from lightsched.ir import expr as ir
from lightsched.ir import limits
from lightsched.ir.dtypes import BOOL, FLOATS, INDEX
from lightsched.ir.expr import FALSE, TRUE, ZERO, Buffer, Expr
from lightsched.ir.function import Stage
from lightsched.ir.traverse import substitute

_WIDE_TYPES = (INDEX, BOOL, "int32", "int64", "float32", "float64")  # in which arithmetic on sizes is exact
_FINEST_FRACTION = 1024

Fraction = tuple[Expr, int]  # an index or a condition, and a positive denominator


def elements_as_sizes(vector: Buffer, stages: Sequence[Stage], weights: Mapping[Buffer, Any]) -> tuple[Expr, ...]:
    if len(vector.shape) != 1 or vector.shape[0].op != "const" or vector.shape[0].value > limits.MAX_RANK:
        raise _depends_on_data()
    sizes = _Sizes(stages, weights)
    return tuple(sizes.whole(ir.load(vector, [d])) for d in range(vector.shape[0].value))


def _depends_on_data() -> Error:
    return Error("R.tensor_to_shape makes a shape that depends on data: split the function there, and pass the sizes")


class _Sizes:
    def __init__(self, stages: Sequence[Stage], weights: Mapping[Buffer, Any]) -> None:
        self._stages, self._weights = {stage.outputs[0]: stage for stage in stages}, weights
        self._known: dict[Expr, Fraction] = {}

    def whole(self, expr: Expr) -> Expr:
        numerator, denominator = self._fraction(expr)
        if denominator != 1:
            raise _depends_on_data()
        return numerator

    def _fraction(self, expr: Expr) -> Fraction:
        if expr not in self._known:
            if expr.dtype not in _WIDE_TYPES:
                raise _depends_on_data()
            numerator, denominator = self._convert(expr)
            self._known[expr] = simplify(numerator), denominator
        return self._known[expr]

    def _alike(self, *exprs: Expr) -> tuple[list[Expr], int]:
        """Numerators over one denominator."""
        fractions = [self._fraction(expr) for expr in exprs]
        common = math.lcm(*(denominator for _, denominator in fractions))
        return [top if bottom == common else top * (common // bottom) for top, bottom in fractions], common

    def _convert(self, expr: Expr) -> Fraction:
        op = expr.op
        if op == "dim" or expr in (TRUE, FALSE):
            return expr, 1
        if (
            op == "const"
            and math.isfinite(expr.value)
            and (ratio := expr.value.as_integer_ratio())[1] <= _FINEST_FRACTION
        ):
            return ir.const(ratio[0]), ratio[1]
        if op == "load":
            return self._element(expr.value, [*map(self.whole, expr.args)])
        if op in ("if", "select"):
            if (condition := self.whole(expr.args[0])).op == "const":
                return self._fraction(expr.args[1 if condition.value else 2])
            branches, common = self._alike(*expr.args[1:])
            return ir.select(condition, *branches), common
        if op in ("cast", "floor", "ceil", "trunc"):
            return self._rounded(expr)
        if op in ir.UNARY and (op != "not" or expr.dtype == BOOL):
            numerator, denominator = self._fraction(expr.args[0])
            return ir.unary(op, numerator), denominator
        if op in ("add", "sub", "min", "max", *ir.COMPARISONS) or (op in ("and", "or") and expr.dtype == BOOL):
            operands, common = self._alike(*expr.args)
            return ir.binary(op, *operands), 1 if expr.dtype == BOOL else common
        if op in ("floordiv", "floormod", "truncdiv", "truncmod"):
            return ir.binary(op, *map(self.whole, expr.args)), 1
        if op in ("mul", "div"):
            (a, below_a), (b, below_b) = map(self._fraction, expr.args)
            if op == "mul":
                return a * b, below_a * below_b
            if b.op == "const" and b.value:
                return a * (below_b if b.value > 0 else -below_b), below_a * abs(b.value)
        raise _depends_on_data()

    def _rounded(self, expr: Expr) -> Fraction:
        numerator, denominator = self._fraction(expr.args[0])
        if numerator.dtype == BOOL:
            return numerator if expr.dtype == BOOL else ir.select(numerator, ir.ONE, ZERO), 1
        if expr.dtype == BOOL:
            return ir.binary("ne", numerator, 0), 1
        if denominator == 1 or (expr.op == "cast" and expr.dtype in FLOATS):
            return numerator, denominator
        if expr.op == "ceil":
            return ir.ceil_div(numerator, denominator), 1
        return ir.binary("floordiv" if expr.op == "floor" else "truncdiv", numerator, denominator), 1

    def _element(self, buffer: Buffer, indices: list[Expr]) -> Fraction:
        if inside(indices, buffer.shape) is not TRUE:
            raise _depends_on_data()
        if buffer in self._weights and all(index.op == "const" for index in indices):
            number = self._weights[buffer][tuple(index.value for index in indices)].item()
            return self._fraction(ir.const(number, buffer.dtype))
        if (stage := self._stages.get(buffer)) is None:
            raise _depends_on_data()
        point = dict(zip(stage.axes, indices, strict=True))
        if (reduction := stage.reduction) is None:
            return self._fraction(substitute(stage.values[0], point))
        ops, count = reduction.combiner.simple_ops, volume(reduction.axes)
        if ops is None or reduction.where is not TRUE or count.op != "const" or count.value > limits.MAX_RANK:
            raise _depends_on_data()
        steps = itertools.product(*(map(ir.const, range(self.whole(axis.extent).value)) for axis in reduction.axes))
        terms = (substitute(stage.values[0], dict(zip(reduction.axes, step, strict=True))) for step in steps)
        total = functools.reduce(functools.partial(ir.binary, ops[0]), terms, reduction.initial[0])
        return self._fraction(substitute(total, point))
