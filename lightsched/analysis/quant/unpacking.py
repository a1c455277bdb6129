"""Finds the dequantisations that arch/unpack.cuh does two lanes at a time, with the very same results."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import attrs

from lightsched.analysis.index.addresses import at
from lightsched.analysis.index.linear import bounds, may_wrap
from lightsched.analysis.index.vectors import varies
from lightsched.ir import dtypes
from lightsched.ir.dtypes import HALVES, INTEGERS
from lightsched.ir.expr import Expr, axis, cast, const, is_rounded
from lightsched.ir.traverse import postorder

_FIELD_BITS = {15: 4, 255: 8}  # by mask


@attrs.frozen
class Unpacking:
    """`(field - zero) * scale`, where consecutive lanes take consecutive fields of `word`, lowest first."""

    word: Expr
    bits: int
    is_signed: bool = False
    zero: Expr | None = None  # an integer
    scale: Expr | None = None
    dtype: str = "float16"  # what it is computed in

    @property
    def fields_per_word(self) -> int:
        return 8 * dtypes.size_of(self.word.dtype) // self.bits

    @property
    def operands(self) -> list[Expr]:
        return [operand for operand in (self.word, self.zero, self.scale) if operand is not None]


def find_unpackings(
    roots: Iterable[Expr], lane: Expr, enter: Callable[[Expr], bool] = lambda _: True
) -> dict[Expr, Unpacking]:
    """The largest parts of `roots` that are unpackings along `lane`, among those that `enter` admits."""
    found: dict[Expr, Unpacking] = {}

    def search(expr: Expr) -> bool:
        if not (expr.has_load and varies(expr, lane) and enter(expr)):
            return False
        if expr.dtype in (*HALVES, "float32") and (unpacking := _scaled(expr, lane) or _centred(expr, lane)):
            found[expr] = unpacking
        return expr not in found

    if lane.extent.value % 4 == 0:
        postorder(roots, search)
    return found


def _scaled(expr: Expr, lane: Expr) -> Unpacking | None:
    """A product that is rounded to 16 bits."""
    if expr.op != "cast" or expr.dtype not in HALVES or (product := expr.args[0]).op != "mul":
        return None
    for weight, scale in (product.args, product.args[::-1]):
        if scale.op == "cast" and scale.dtype == "float32":
            scale = scale.args[0]
        is_exact = product.dtype in (expr.dtype, "float32") and scale.dtype == expr.dtype and is_rounded(scale)
        if is_exact and (found := _centred(weight, lane)) and (expr.dtype == "float16" or found.bits == 4):
            return attrs.evolve(found, scale=scale, dtype=expr.dtype)
    return None


def _centred(expr: Expr, lane: Expr) -> Unpacking | None:
    """A field, or a field less a small integer, as a float. Every float type holds it exactly."""
    if expr.op == "cast":
        return _centred(expr.args[0], lane) if expr.dtype in dtypes.FLOATS or _keeps_value(expr) else None
    if expr.op != "sub":
        return _field(expr, lane)
    if expr.dtype == dtypes.INDEX or (expr.dtype in INTEGERS and may_wrap(expr)):
        return None
    found, zero = _centred(expr.args[0], lane), _small_integer(expr.args[1])
    if found is None or found.zero is not None or zero is None:
        return None
    least, greatest = (-128, 127) if found.is_signed else (0, 63 if found.bits == 4 else 255)
    return attrs.evolve(found, zero=zero) if least <= bounds(zero)[0] and bounds(zero)[1] <= greatest else None


def _small_integer(expr: Expr) -> Expr | None:
    """`expr` as an integer. Casts to floats are dropped: they change nothing within the range allowed for a zero."""
    while expr.op == "cast" and expr.dtype in dtypes.FLOATS:
        expr = expr.args[0]
    if expr.op == "const" and float(expr.value).is_integer() and abs(expr.value) < 256:
        return const(expr.value, "int32")
    return expr if expr.dtype in INTEGERS else None


def _keeps_value(conversion: Expr) -> bool:
    source = conversion.args[0]
    return source.dtype in INTEGERS and conversion.dtype in INTEGERS and bounds(conversion) == bounds(source)


def _field(expr: Expr, lane: Expr) -> Unpacking | None:
    if expr.op == "fetch" and expr.dtype in ("int8", "uint8") and varies(expr, lane):
        return Unpacking(expr, 8, is_signed=expr.dtype == "int8")
    if expr.op != "and" or expr.dtype not in INTEGERS:
        return None
    shifted, mask = expr.args if expr.args[1].op == "const" else expr.args[::-1]
    shifted = _low_bits_of(shifted)
    if mask.op != "const" or mask.value not in _FIELD_BITS or shifted.op != "shr":
        return None
    word, shift = shifted.args
    while word.op == "cast" and _keeps_value(word) and word.args[0].dtype != dtypes.INDEX:
        word = word.args[0]
    found, width = Unpacking(word, _FIELD_BITS[mask.value]), lane.extent.value
    count = found.fields_per_word
    if word.dtype not in INTEGERS or width % count or width * found.bits % 32:
        return None
    field = axis("field", count)
    if varies(at(word, {lane: axis("word", width // count) * count + field}), field):
        return None
    shifts = (at(cast(shift, dtypes.INDEX), {lane: const(position)}) for position in range(width))
    return found if all(each is const(i % count * found.bits) for i, each in enumerate(shifts)) else None


def _low_bits_of(expr: Expr) -> Expr:
    """`expr` without casts between integer types, none of which changes the lowest byte."""
    while expr.op == "cast" and expr.args[0].dtype in INTEGERS:
        expr = expr.args[0]
    return expr
