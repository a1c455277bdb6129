"""Elementwise operators and factories.

As in eager PyTorch, operands are promoted to one type, 16-bit floats compute in float32, and the
result of each operator is rounded to its type.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from lightsched import ops, te
from lightsched.frontend.builder.tensor import Tensor
from lightsched.frontend.value import Value, cast, convert
from lightsched.ir.dtypes import BOOL, FLOATS, compute_type
from lightsched.pytorch.fakes import dtype_name
from lightsched.pytorch.lowering.arrays import Array, same_shape
from lightsched.pytorch.lowering.table import Call, aten, lowers

Index = tuple[Value, ...]


def as_type(operand: Any, index: Index, dtype: str) -> Value:
    """An element of an array, or a number, in `dtype`."""
    if isinstance(operand, Array):
        return convert(operand.broadcast(index), dtype)
    return cast(operand, dtype)


def _operand(operand: Any, index: Index, dtype: str) -> Value | None:
    """A scalar keeps its precision beside 16-bit floats: `x * 0.1` does not round 0.1 to 16 bits."""
    if operand is None:
        return None
    is_scalar = not isinstance(operand, Array) or operand.ndim == 0
    return convert(as_type(operand, index, compute_type(dtype) if is_scalar else dtype), compute_type(dtype))


def _overloads(names: str) -> list[Any]:
    packets = (name.partition(".") for name in names.split())
    return [getattr(getattr(aten, packet), overload or "default") for packet, _, overload in packets]


def _arithmetic(names: str, function: Callable[..., Value]) -> None:
    """Every positional argument is an operand, promoted to the result's type."""

    @lowers(*_overloads(names))
    def lower(call: Call, *operands: Any, **options: Any) -> Tensor:
        dtype = call.dtype
        return call.compute(lambda *i: convert(function(*(_operand(x, i, dtype) for x in operands), **options), dtype))


def _predicate(names: str, function: Callable[..., Value], dtype: str | None = None) -> None:
    """The result is bool, and the operands are converted to `dtype` or else to their common type."""

    @lowers(*_overloads(names))
    def lower(call: Call, *operands: Any) -> Tensor:
        common = dtype or _common_type(call.traced(0), call.traced(len(operands) - 1))
        return call.compute(lambda *i: function(*(as_type(x, i, common) for x in operands)))


def _common_type(*fakes: Any) -> str:
    stand_ins = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    return dtype_name(torch.result_type(*(stand_ins.get(type(fake), fake) for fake in fakes)))


def scaled(value: Value, factor: Any) -> Value:
    return value if not isinstance(factor, Value) and factor == 1 else value * cast(factor, value.dtype)


def _divide(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "trunc":
        return te.trunc(a / b) if a.dtype in FLOATS else te.truncdiv(a, b)
    if a.dtype not in FLOATS:
        return a // b
    # Python's rule. floor(a / b) is one too many where the quotient rounds up to a whole number.
    remainder = te.fmod(a, b)
    quotient = te.round((a - remainder) / b)
    too_high = (remainder != 0) & ((b < 0) != (remainder < 0))
    return te.select(b == 0, a / b, te.select(too_high, quotient - 1, quotient))


_SIMPLE_POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    3: lambda x: x * x * x,
    0.5: te.sqrt,
    -0.5: te.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def _power(base: Value, exponent: Value) -> Value:
    if base.dtype in FLOATS and exponent.expr.op == "const" and exponent.expr.value in _SIMPLE_POWERS:
        return _SIMPLE_POWERS[exponent.expr.value](base)
    return base**exponent


def _clamp(x: Value, low: Value | None, high: Value | None) -> Value:
    x = x if low is None else te.maximum(x, low)
    return x if high is None else te.minimum(x, high)


def _elu(x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    return te.select(x > 0, x * scale, te.expm1(x * input_scale) * (alpha * scale))


def _on_floats(function: Callable[[Value], Value], otherwise: Callable[[Value], Any]) -> Callable[[Value], Value]:
    return lambda x: function(x) if x.dtype in FLOATS else otherwise(x)


_SAME_NAME = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sigmoid erf sin cos tan asin acos atan sinh cosh tanh
    asinh acosh atanh abs atan2 hypot maximum minimum"""
for _name in _SAME_NAME.split():
    _arithmetic(_name, getattr(te, _name))
for _name in ("floor", "ceil", "trunc", "round"):
    _arithmetic(_name, _on_floats(getattr(te, _name), lambda x: x))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _predicate(f"{_name}.Tensor {_name}.Scalar", getattr(operator, _name))
for _name, _function in (("and", operator.and_), ("or", operator.or_), ("xor", operator.xor)):
    _arithmetic(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar", _function)
    _predicate(f"logical_{_name}", _function, BOOL)
for _name, _function in (("left", operator.lshift), ("right", operator.rshift)):
    for _overload in ("Tensor", "Tensor_Scalar", "Scalar_Tensor"):
        _arithmetic(f"bitwise_{_name}_shift.{_overload}", _function)
    _arithmetic(f"__{_function.__name__}__.Tensor __{_function.__name__}__.Scalar", _function)

_arithmetic("add.Tensor", lambda a, b, alpha: a + scaled(b, alpha))
_arithmetic("sub.Tensor", lambda a, b, alpha: a - scaled(b, alpha))
_arithmetic("add.Scalar", lambda a, b, alpha: a + b * alpha)
_arithmetic("sub.Scalar", lambda a, b, alpha: a - b * alpha)
_arithmetic("mul.Tensor mul.Scalar", operator.mul)
_arithmetic("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor", _divide)
_arithmetic("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", operator.mod)
_arithmetic("fmod.Tensor fmod.Scalar", te.truncmod)
_arithmetic("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", _power)
_arithmetic("copysign.Tensor copysign.Scalar", te.copysign)
_arithmetic("bitwise_not", operator.invert)
_arithmetic("neg", operator.neg)
_arithmetic("reciprocal", lambda x: 1 / x)
_arithmetic("sign", lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))
_arithmetic("clamp clamp.Tensor hardtanh", _clamp)
_arithmetic("relu", ops.relu)
_arithmetic("leaky_relu", ops.leaky_relu)  # type: ignore[arg-type]
_arithmetic("elu", _elu)
_arithmetic("gelu", ops.gelu)
_arithmetic("silu", ops.silu)
_arithmetic("hardswish", ops.hardswish)
_arithmetic("hardsigmoid", lambda x: ops.clip(x + 3, 0, 6) / 6)
_predicate("logical_not", operator.invert, BOOL)
_predicate("isnan", _on_floats(te.isnan, lambda x: False))
_predicate("isinf", _on_floats(te.isinf, lambda x: False))


@lowers(aten.ldexp.Tensor)
def _ldexp(call: Call, x: Array, exponent: Array) -> Tensor:
    dtype = compute_type(call.dtype)

    def element(*i: Value) -> Value:
        value = as_type(x, i, dtype)
        if exponent.dtype in FLOATS:
            return convert(value * te.exp2(as_type(exponent, i, dtype)), call.dtype)
        return convert(te.ldexp(value, exponent.broadcast(i)), call.dtype)

    return call.compute(element)


@lowers(aten.where.self)
def _where(call: Call, condition: Array, a: Array, b: Array) -> Tensor:
    dtype = call.dtype
    return call.compute(lambda *i: te.select(condition.broadcast(i), as_type(a, i, dtype), as_type(b, i, dtype)))


@lowers(aten._to_copy.default, aten.clone.default, aten.lift_fresh_copy.default)
@lowers(torch.ops.prims.convert_element_type.default)
def _convert(call: Call, x: Array, *_: Any, **__: Any) -> Array | Tensor:
    if x.dtype == call.dtype and same_shape(x.shape, call.shape):
        return x  # values never change, so a copy is needed only where a region ends
    return call.compute(lambda *i: as_type(x, i, call.dtype))


@lowers(aten.copy.default)
def _copy(call: Call, destination: Array, source: Array, non_blocking: bool) -> Array | Tensor:
    return _convert(call, source)


@lowers(aten.full.default, aten.full_like.default, aten.fill.Scalar)
def _full(call: Call, shape: Any, value: Any, **_: Any) -> Tensor:
    return call.compute(lambda *i: cast(value, call.dtype))


@lowers(aten.scalar_tensor.default)
def _scalar_tensor(call: Call, value: Any, **_: Any) -> Tensor:
    return _full(call, (), value)


@lowers(aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default)
@lowers(aten.new_empty_strided.default)
def _empty(call: Call, *_: Any, **__: Any) -> Tensor:
    return _full(call, call.shape, 0)


@lowers(torch.ops.prims.iota.default)
def _iota(call: Call, length: Any, *, start: Any, step: Any, **_: Any) -> Tensor:
    return call.compute(lambda i: cast(i * step + start, call.dtype))
