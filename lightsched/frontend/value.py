"""Scalar values with operators and type promotion, for the builder and the TVMScript reader alike."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lightsched.analysis.index.linear import bounds
from lightsched.errors import Error
from lightsched.ir import dtypes
from lightsched.ir import expr as ir
from lightsched.ir.dtypes import BOOL, FLOATS, INDEX, INTEGERS, SIGNED, STORABLE, UNSIGNED
from lightsched.ir.expr import Expr

_INDEX_TYPES = ("int32", "int64")
_BITWISE = ("and", "or", "xor", "shl", "shr")
_INTEGER_DIVISIONS = ("floordiv", "floormod", "truncdiv", "truncmod")
_ALIASES = {"boolean": BOOL, "uint1": BOOL, "int": "int32", "float": "float32", "half": "float16", "double": "float64"}
_ALIASES |= {"e4m3_float8": "float8_e4m3fn", "e5m2_float8": "float8_e5m2"}  # TVM's earlier names


def _operator(op: str, swap: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Operators, other: Any) -> Any:
        if isinstance(self, Value) and isinstance(other, Operators) and not isinstance(other, Value):
            return NotImplemented  # the tensor's reflected operator broadcasts this scalar
        return self._apply(lambda a, b: binary(op, b, a) if swap else binary(op, a, b), op, other)

    return method


class Operators:
    """Python's operators, in terms of `_apply`."""

    __slots__ = ()
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us

    def _apply(self, function: Callable[..., Value], name: str, *others: Any) -> Any:
        raise NotImplementedError

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swap=True)
    __mod__, __rmod__ = _operator("floormod"), _operator("floormod", swap=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", swap=True)
    __and__, __rand__ = _operator("and"), _operator("and", swap=True)
    __or__, __ror__ = _operator("or"), _operator("or", swap=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", swap=True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", swap=True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", swap=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return self._apply(negate, "negative")

    def __abs__(self) -> Any:
        return self._apply(absolute, "abs")

    def __invert__(self) -> Any:
        return self._apply(invert, "not")

    def astype(self, dtype: Any) -> Any:
        """Convert to another element type."""
        return self._apply(lambda value: cast(value, dtype), "cast")


class Value(Operators):
    """An expression and the type that its author sees.

    Loop variables, sizes and integer constants are int32 or int64 to the author and `index` in the
    IR. They take their declared type only where they meet data.
    """

    __slots__ = ("dtype", "expr")

    def __init__(self, expr: Expr, dtype: str | None = None) -> None:
        self.expr = expr
        self.dtype = dtype or ("int64" if expr.dtype == INDEX else expr.dtype)

    @property
    def is_index(self) -> bool:
        return self.expr.dtype == INDEX

    @property
    def data(self) -> Expr:
        """The expression in its declared type."""
        return ir.cast(self.expr, self.dtype) if self.is_index else self.expr

    def _apply(self, function: Callable[..., Value], name: str, *others: Any) -> Value:
        return function(self, *others)

    def __bool__(self) -> bool:
        if self.expr.op == "const":
            return bool(self.expr.value)
        raise Error(
            f"the truth of `{self}` is not known yet; use &, |, ~ and if_then_else in place of and, or, not, if"
        )

    def __repr__(self) -> str:
        return repr(self.expr)


def as_dtype(dtype: Any) -> str:
    """The name of an element type given as text, or as a NumPy type."""
    name = dtype
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        name = np.dtype(dtype).name
    if not isinstance(name, str) or _ALIASES.get(name, name) not in STORABLE:
        raise Error(f"unsupported element type {describe(name)}; the types are {', '.join(STORABLE)}")
    return _ALIASES.get(name, name)


def describe(thing: Any) -> str:
    """Short text for a message."""
    if isinstance(thing, tuple | list | dict):
        return f"a {type(thing).__name__} of {len(thing)}"
    text = "a huge integer" if isinstance(thing, int) and thing.bit_length() > 128 else repr(thing)
    return text if len(text) <= 80 else text[:77] + "..."


def _fits(number: int, dtype: str) -> bool:
    low, high = dtypes.integer_range(dtype)
    return low <= number <= high


def constant(number: float, dtype: str) -> Value:
    if isinstance(number, int) and number.bit_length() > 1000:
        raise Error(f"the constant does not fit {dtype}")
    if dtype in INTEGERS and not (math.isfinite(number) and _fits(int(number), dtype)):
        raise Error(f"the constant {describe(number)} does not fit {dtype}")
    return Value(ir.const(number, INDEX if dtype in _INDEX_TYPES else dtype), dtype)


def as_value(thing: Any, beside: str | None = None) -> Value:
    """`thing` as a Value. A Python number takes the type it is `beside`, if that can hold its kind."""
    if isinstance(thing, Value):
        return thing
    if isinstance(thing, np.generic) and thing.dtype.name in STORABLE:
        thing = thing.item()
    if isinstance(thing, bool):
        return constant(thing, BOOL)
    if beside in dtypes.FP8 and isinstance(thing, int | float) and constant(thing, beside).expr.value != thing:
        beside = "float32"  # with so few digits and no room, the nearest value would be another number
    if isinstance(thing, int):
        if beside is not None and (beside in FLOATS or (beside in INTEGERS and _fits(thing, beside))):
            return constant(thing, beside)
        return constant(thing, "int32" if _fits(thing, "int32") else "int64" if thing < 2**63 else "uint64")
    if isinstance(thing, float):
        return constant(thing, beside if beside in FLOATS else "float32")
    raise Error(f"expected a scalar value, not {describe(thing)}")


def as_index(thing: Any, what: str = "an index") -> Expr:
    value = as_value(thing)
    if value.dtype in FLOATS:
        raise Error(f"{what} must be an integer, but `{describe(value)}` is {value.dtype}")
    return ir.as_index(value.expr)


def as_condition(thing: Any) -> Expr:
    value = as_value(thing)
    return value.expr if value.dtype == BOOL else binary("ne", value, 0).expr


def promote(a: str, b: str) -> str:
    """TVM's rule: a float beats an integer, wider beats narrower, and unsigned beats signed."""
    if a == b:
        return a
    if {a, b} in (set(dtypes.HALVES), set(dtypes.FP8)):
        return "float32"
    return max(a, b, key=lambda t: (t in FLOATS, t != BOOL, dtypes.size_of(t), t in UNSIGNED))


def cast(thing: Any, dtype: Any) -> Value:
    dtype = as_dtype(dtype)
    value = as_value(thing, "float64" if isinstance(thing, float) else None)
    if value.is_index and dtype in _INDEX_TYPES and (value.expr.op != "const" or _fits(value.expr.value, dtype)):
        return Value(value.expr, dtype)
    return Value(ir.cast(value.expr, dtype))


def convert(thing: Any, dtype: str) -> Value:
    """A cast that, unlike `cast`, does not round a value which has the type already."""
    value = as_value(thing, dtype)
    return value if value.dtype == dtype else cast(value, dtype)


def unify(a: Any, b: Any) -> tuple[Expr, Expr, str]:
    """Two operands in one type, and that type as declared."""
    if not isinstance(a, Value):
        a = as_value(a, b.dtype if isinstance(b, Value) else None)
    b = as_value(b, a.dtype)
    dtype = promote(a.dtype, b.dtype)
    if a.is_index and b.is_index:
        return a.expr, b.expr, dtype
    return convert(a, dtype).data, convert(b, dtype).data, dtype


def binary(op: str, left: Any, right: Any) -> Value:
    """An operation from the IR's ARITHMETIC or COMPARISONS, or `pow`."""
    if op == "pow":
        return power(left, right)
    a, b, dtype = unify(left, right)
    if op in _BITWISE:
        return _bitwise(op, a, b, dtype)
    if op == "div" and dtype not in FLOATS:
        return binary(op, cast(Value(a), "float32"), cast(Value(b), "float32"))
    if op in _INTEGER_DIVISIONS and dtype in FLOATS:
        return Value(_float_division(op, a, b))
    if dtype == BOOL:
        return _on_booleans(op, a, b)
    if op in _INTEGER_DIVISIONS and b.op == "const" and b.value == 0:
        raise Error("division by zero")
    result = ir.binary(op, a, b)
    if result.op == "const" and result.dtype == INDEX and not _fits(result.value, "int64"):
        raise Error("a constant overflows 64 bits")
    if op == "mul" and result.dtype == INDEX and _overflows(result):  # a hash of a loop variable, say
        return Value(ir.binary(op, ir.cast(a, dtype), ir.cast(b, dtype)))
    return Value(result, BOOL if op in ir.COMPARISONS else dtype)


def _overflows(product: Expr) -> bool:
    """Whether a product may pass 64 bits, unlike an index. One of sizes has the bounds to, but never does."""
    if any(symbol.op == "dim" for symbol in product.symbols):
        return any(factor.op == "const" and abs(factor.value) > 2**32 for factor in product.args)
    return not all(_fits(bound, "int64") for bound in bounds(product))


def _on_booleans(op: str, a: Expr, b: Expr) -> Value:
    logical = {"add": "or", "max": "or", "mul": "and", "min": "and", "sub": "xor", "eq": "eq", "ne": "ne"}
    if op in logical:
        return Value(ir.binary(logical[op], a, b))
    return cast(binary(op, cast(Value(a), "int32"), cast(Value(b), "int32")), BOOL)


def _bitwise(op: str, a: Expr, b: Expr, dtype: str) -> Value:
    if dtype in FLOATS or (dtype == BOOL and op in ("shl", "shr")):
        raise Error(f"bit operations need integers, not {dtype}")
    if a.dtype != INDEX:
        return Value(ir.binary(op, a, b))
    # Indices have no bit operations, but the usual ones are arithmetic, which the analyses can follow.
    if op == "and" and a.op == "const":
        a, b = b, a
    if b.op == "const":
        if op in ("shl", "shr") and 0 <= b.value < 8 * dtypes.size_of(dtype) - 1:
            return binary("mul" if op == "shl" else "floordiv", Value(a, dtype), 1 << b.value)
        if op == "and" and 0 <= b.value < 2**62 and b.value & (b.value + 1) == 0:
            return Value(a % (b.value + 1), dtype)
    result = ir.binary(op, ir.cast(a, dtype), ir.cast(b, dtype))
    return constant(result.value, dtype) if result.op == "const" else Value(result)


def _float_division(op: str, a: Expr, b: Expr) -> Expr:
    if op in ("floordiv", "truncdiv"):
        return ir.call(op.removesuffix("div"), ir.binary("div", a, b))
    remainder = ir.call("fmod", a, b)
    if op == "truncmod":
        return remainder
    signs_differ = ir.binary("ne", ir.binary("lt", remainder, 0), ir.binary("lt", b, 0))
    return ir.select(ir.binary("and", ir.binary("ne", remainder, 0), signs_differ), remainder + b, remainder)


def power(base: Any, exponent: Any) -> Value:
    a, b, dtype = unify(base, exponent)
    if dtype in FLOATS:
        return Value(a * a if b.op == "const" and b.value == 2 else ir.call("pow", a, b))
    if b.op != "const" or not 0 <= b.value <= 64:
        raise Error("an integer power needs a constant exponent from 0 to 64; cast the base to a float type")
    result = constant(1, dtype)
    for _ in range(b.value):
        result = binary("mul", result, Value(a, dtype))
    return result


def negate(thing: Any) -> Value:
    value = as_value(thing)
    if value.dtype == BOOL:
        raise Error("a bool cannot be negated; use a logical not")
    return binary("sub", 0, value) if value.is_index else Value(ir.unary("neg", value.expr))


def absolute(thing: Any) -> Value:
    value = as_value(thing)
    if value.is_index:
        return binary("max", value, negate(value))
    return Value(ir.unary("abs", value.expr)) if value.dtype in FLOATS + SIGNED else value


def invert(thing: Any) -> Value:
    """Logical not of a bool, bitwise not of an integer."""
    value = as_value(thing)
    if value.dtype in FLOATS:
        raise Error(f"bit operations need integers, not {value.dtype}")
    return binary("sub", -1, value) if value.is_index else Value(ir.unary("not", value.expr))


def if_then_else(condition: Any, then: Any, otherwise: Any) -> Value:
    a, b, dtype = unify(then, otherwise)
    return Value(ir.if_then_else(as_condition(condition), a, b), dtype)


def select(condition: Any, then: Any, otherwise: Any) -> Value:
    a, b, dtype = unify(then, otherwise)
    return Value(ir.select(as_condition(condition), a, b), dtype)
