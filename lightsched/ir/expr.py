"""Scalar expressions.

Nodes are interned, so equal expressions are one object and `is` compares them. The constructors
here only fold the obvious; they expect operands of one type, and the front ends do the promoting.

An 8- or 16-bit float node holds a float32 value. Only `cast` and a store round it.
"""

from __future__ import annotations

import functools
import operator
import os
import struct
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from lightsched.ir import dtypes
from lightsched.ir.dtypes import BOOL, INDEX

# Leaves. `value` holds the constant or the name. An axis has one argument: its extent.
#   axis    a loop variable in [0, extent)
#   dim     a symbolic size in [0, MAX_DIM]
#   scalar  a scalar parameter
#   slot    a value supplied from outside the expression, such as an accumulator
SYMBOLS = frozenset({"axis", "dim", "scalar", "slot"})
MAX_DIM = 2**31 - 1

# Both operands and the result have one type. `div` is for floats and the other divisions are for
# integers, where dividing by zero gives 0. `and`, `or` and `xor` are logical on bool and bitwise on
# integers. A shift by a negative count, or by the type's width or more, shifts every bit out.
ARITHMETIC = frozenset("add sub mul div floordiv floormod truncdiv truncmod min max and or xor shl shr".split())  # noqa: SIM905
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
UNARY = frozenset({"neg", "abs", "not"})

# Float functions by their C names, with their argument counts. `rint` rounds ties to even.
_ONE_ARGUMENT = """exp exp2 exp10 expm1 log log2 log10 log1p sqrt rsqrt sigmoid erf floor ceil trunc rint
    sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"""
_TWO_ARGUMENTS = "pow atan2 fmod hypot copysign nextafter"
MATH = dict.fromkeys(_ONE_ARGUMENT.split(), 1) | dict.fromkeys(_TWO_ARGUMENTS.split(), 2)
# Integer functions of one argument; the result has the argument's type.
BIT_COUNTS = frozenset({"popcount", "clz"})

# The remaining operations:
#   load         value is the Buffer and the arguments are indices; outside the buffer it yields zero
#   fetch        a load after lowering: its arguments are a flat offset and a guard, and it yields zero
#                where the guard is false; no stage holds one
#   size         value is a long sum of dims. Analyses take it whole, and the host adds it up; rules alone see one
#   if           (condition, then, else); only the chosen branch is read
#   select       the same, but both branches are read
#   cast         float to integer truncates, saturates and takes NaN to 0, by way of int32 if the type is
#                narrower; integer to integer wraps; to bool is `!= 0`
#   reinterpret  the same bits as another type of the same size


@attrs.frozen(eq=False, repr=False)
class Expr:
    """One interned node. Make nodes with the functions below, never directly."""

    op: str
    dtype: str
    args: tuple[Expr, ...]
    value: Any
    symbols: frozenset[Expr]  # the symbols below this node; `symbols_of` includes the node itself
    has_load: bool
    digest: int  # a structural hash that is the same in every process, for ordering terms
    memo: dict[str, Any]  # results of analyses that depend on this node alone

    def __reduce__(self) -> tuple[Any, ...]:
        return node, (self.op, self.dtype, self.args, self.value)

    def __add__(self, other: Expr | int) -> Expr:
        return binary("add", self, other)

    def __radd__(self, other: int) -> Expr:
        return binary("add", const(other, self.dtype), self)

    def __sub__(self, other: Expr | int) -> Expr:
        return binary("sub", self, other)

    def __rsub__(self, other: int) -> Expr:
        return binary("sub", const(other, self.dtype), self)

    def __mul__(self, other: Expr | int) -> Expr:
        return binary("mul", self, other)

    def __rmul__(self, other: int) -> Expr:
        return binary("mul", const(other, self.dtype), self)

    def __floordiv__(self, other: Expr | int) -> Expr:
        return binary("floordiv", self, other)

    def __mod__(self, other: Expr | int) -> Expr:
        return binary("floormod", self, other)

    @property
    def extent(self) -> Expr:
        """An axis's extent."""
        return self.args[0]


@attrs.frozen(cache_hash=True)
class Buffer:
    """A dense row-major array. Its name is unique within its function."""

    name: str
    shape: tuple[Expr, ...]
    dtype: str

    @property
    def size(self) -> Expr:
        return product(self.shape)

    @property
    def in_memory(self) -> tuple[Buffer, ...]:
        return (self,)


@attrs.frozen(cache_hash=True)
class Table(Buffer):
    """Costly values that many elements share. They are always stored, never inlined. Only the scheduler makes one."""


@attrs.frozen(cache_hash=True)
class JoinedBuffer(Buffer):
    """Buffers of constant shapes, read where they lie as if concatenated. Only the scheduler makes one."""

    parts: tuple[Buffer, ...]
    dimension: int

    @property
    def in_memory(self) -> tuple[Buffer, ...]:
        return self.parts

    @property
    def widths(self) -> list[int]:
        """Each part's elements, from the joined dimension inwards."""
        return [product(part.shape[self.dimension :]).value for part in self.parts]


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_interning = threading.Lock()
_NO_SYMBOLS: frozenset[Expr] = frozenset()

if hasattr(os, "register_at_fork"):  # the thread that holds the lock does not exist in a child
    os.register_at_fork(after_in_child=lambda: globals().update(_interning=threading.Lock()))


def node(op: str, dtype: str, args: tuple[Expr, ...] = (), value: Any = None) -> Expr:
    """The one node with these parts, with no folding."""
    # Floats are keyed by their bits, which tell the signs of 0.0 and of NaN apart, and make NaN equal to itself.
    key = (op, dtype, struct.pack("d", value) if type(value) is float else value, *map(id, args))
    found = _interned.get(key)
    if found is not None:
        return found
    symbols, has_load = _NO_SYMBOLS, op in ("load", "fetch")
    label = value.digest if op == "size" else getattr(value, "name", value)
    digest = zlib.crc32(f"{op} {dtype} {label}".encode(errors="replace"))
    for arg in args:
        if not arg.symbols <= symbols:
            symbols = _union(symbols, arg.symbols) if symbols else arg.symbols
        if arg.op in SYMBOLS and arg not in symbols:
            symbols = _with_symbol(symbols, arg)
        has_load = has_load or arg.has_load
        digest = (digest * 1_000_003 + arg.digest) % (2**61 - 1)
    with _interning:
        return _interned.setdefault(key, Expr(op, dtype, args, value, symbols, has_load, digest, {}))


# Nodes share these sets, each of which takes more memory than a node.
_union = functools.lru_cache(maxsize=1024)(operator.or_)


@functools.lru_cache(maxsize=1024)
def _with_symbol(symbols: frozenset[Expr], symbol: Expr) -> frozenset[Expr]:
    return symbols | {symbol}


def symbols_of(expr: Expr) -> frozenset[Expr]:
    """The axes, dims, scalars and slots that `expr` mentions, those in its axes' extents included."""
    return _with_symbol(expr.symbols, expr) if expr.op in SYMBOLS else expr.symbols


@functools.lru_cache(maxsize=4096)
def _index_const(value: int) -> Expr:
    return node("const", INDEX, (), value)


def const(value: float, dtype: str = INDEX) -> Expr:
    if dtype == INDEX:  # by far the most common node
        return _index_const(int(value))
    return node("const", dtype, (), dtypes.represent(value, dtype))


TRUE, FALSE = const(True, BOOL), const(False, BOOL)
ZERO, ONE = const(0), const(1)


def as_index(value: Expr | int) -> Expr:
    return cast(value, INDEX) if isinstance(value, Expr) else const(value)


def axis(name: str, extent: Expr | int) -> Expr:
    """A loop variable. Two axes with one name and one extent are the same axis."""
    return node("axis", INDEX, (as_index(extent),), name)


def dim(name: str) -> Expr:
    return node("dim", INDEX, (), name)


def scalar(name: str, dtype: str) -> Expr:
    return node("scalar", dtype, (), name)


def slot(name: str, dtype: str) -> Expr:
    return node("slot", dtype, (), name)


def load(buffer: Buffer, indices: Iterable[Expr | int]) -> Expr:
    return node("load", buffer.dtype, tuple(as_index(index) for index in indices), buffer)


def _truncdiv(a: int, b: int) -> int:
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


INTEGER_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": lambda a, b: a // b if b else 0,
    "floormod": lambda a, b: a % b if b else 0,
    "truncdiv": _truncdiv,
    "truncmod": lambda a, b: a - b * _truncdiv(a, b) if b else 0,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
}


def binary(op: str, a: Expr, b: Expr | int) -> Expr:
    """An operation from ARITHMETIC or COMPARISONS."""
    if not isinstance(b, Expr):
        b = const(b, a.dtype)
    assert a.dtype == b.dtype, f"{op} of {a.dtype} and {b.dtype}"
    dtype = BOOL if op in COMPARISONS else a.dtype
    if a.dtype not in dtypes.FLOATS:
        if a.op == b.op == "const" and op in INTEGER_OPERATORS:
            return const(INTEGER_OPERATORS[op](a.value, b.value), dtype)
        folded = _fold_identity(op, a, b)
        if folded is not None:
            return folded
    return node(op, dtype, (a, b))


def _fold_identity(op: str, a: Expr, b: Expr) -> Expr | None:
    if a.dtype == BOOL and op in ("and", "or"):
        neutral, absorbing = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
        if a is absorbing or b is absorbing:
            return absorbing
        return b if a is neutral or a is b else a if b is neutral else None
    if b.op == "const" and (op, b.value) in (("add", 0), ("sub", 0), ("mul", 1), ("floordiv", 1)):
        return a
    if a.op == "const" and (op, a.value) in (("add", 0), ("mul", 1)):
        return b
    return None


def unary(op: str, a: Expr) -> Expr:
    """An operation from UNARY or BIT_COUNTS."""
    if a.op == "const":
        if op == "not":
            return const(not a.value if a.dtype == BOOL else ~a.value, a.dtype)
        if op in UNARY:
            return const(-a.value if op == "neg" else abs(a.value), a.dtype)
    return a.args[0] if op == a.op == "not" else node(op, a.dtype, (a,))


def call(function: str, *args: Expr) -> Expr:
    """A function from MATH."""
    assert len(args) == MATH[function]
    assert all(arg.dtype == args[0].dtype and arg.dtype in dtypes.FLOATS for arg in args)
    return node(function, args[0].dtype, args)


def is_rounded(expr: Expr) -> bool:
    """Whether the value is certainly one that its declared type can store."""
    for _ in range(8):  # deeper chains are merely rounded again
        if expr.dtype not in dtypes.NARROW_FLOATS:
            return True
        if expr.op in ("const", "scalar", "load", "fetch", "cast", "reinterpret"):
            return True
        if expr.op not in ("neg", "abs", "min", "max", "if", "select"):
            return False
        operands = expr.args[1:] if expr.op in ("if", "select") else expr.args
        unknown = [arg for arg in operands if arg.op not in ("const", "load", "fetch", "cast")]
        if len(unknown) != 1:
            return not unknown
        expr = unknown[0]
    return False


def cast(a: Expr, dtype: str) -> Expr:
    """Convert to `dtype`. A cast of a narrow float to its own type rounds it."""
    if a.dtype == dtype and is_rounded(a):
        return a
    if a.op == "const" and (a.dtype not in dtypes.FLOATS or dtype in dtypes.FLOATS):
        return const(a.value, dtype)
    return node("cast", dtype, (a,))


def reinterpret(a: Expr, dtype: str) -> Expr:
    assert INDEX not in (a.dtype, dtype) and dtypes.size_of(a.dtype) == dtypes.size_of(dtype)
    a = cast(a, a.dtype)
    return a if a.dtype == dtype else node("reinterpret", dtype, (a,))


def _choose(op: str, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    assert condition.dtype == BOOL and then.dtype == otherwise.dtype
    if condition is TRUE or then is otherwise:
        return then
    return otherwise if condition is FALSE else node(op, then.dtype, (condition, then, otherwise))


def if_then_else(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return _choose("if", condition, then, otherwise)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return _choose("select", condition, then, otherwise)


def less(a: Expr | int, b: Expr | int) -> Expr:
    """`a < b` on indices."""
    return binary("lt", as_index(a), as_index(b))


def at_most(a: Expr | int, b: Expr | int) -> Expr:
    """`a <= b` on indices."""
    return binary("le", as_index(a), as_index(b))


def all_of(conditions: Iterable[Expr]) -> Expr:
    result = TRUE
    for condition in conditions:
        result = binary("and", result, condition)
    return result


def product(factors: Iterable[Expr]) -> Expr:
    result = ONE
    for factor in factors:
        result = result * factor
    return result


def ceil_div(a: Expr, b: int) -> Expr:
    return (a + (b - 1)) // b


def with_args(expr: Expr, args: Sequence[Expr]) -> Expr:
    """`expr` over other arguments, folded again."""
    if all(map(operator.is_, args, expr.args)):
        return expr
    op = expr.op
    if op in ARITHMETIC or op in COMPARISONS:
        return binary(op, args[0], args[1])
    if op in ("if", "select"):
        return _choose(op, *args)
    if op == "cast":
        return cast(args[0], expr.dtype)
    if op in UNARY:
        return unary(op, args[0])
    return node(op, expr.dtype, tuple(args), expr.value)
