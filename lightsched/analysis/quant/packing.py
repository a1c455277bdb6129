"""Where in memory the 4- or 8-bit codes of a matrix lie, found by following each bit through its arithmetic.

It errs towards None.
"""

from __future__ import annotations

import attrs

from lightsched.analysis.index.addresses import at, fetch
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.match.operands import Matrix
from lightsched.ir import dtypes
from lightsched.ir.dtypes import FP8, INDEX, INTEGERS, SIGNED
from lightsched.ir.expr import Expr, axis

WORD_BITS = 32
_FOLLOWED_BITS = 72  # more than any type has, so that the last is always a sign

# For each bit of a value, lowest first: which bit of the fetched element it is, or None for 0.
_Bits = list[int | None]


@attrs.frozen
class Packing:
    """Each 32-bit word holds neighbouring codes of one column, or of one place along K."""

    elements: Matrix  # the fetch of the buffer's own elements, whose packed axis counts those
    bits: int
    is_signed: bool
    along_k: bool
    order: tuple[int, ...]  # which of the neighbours each field is, from the lowest bits up


def find_packing(codes: Matrix) -> Packing | None:
    """`codes` has one axis on each side."""
    options = ((bits, along_k) for bits in (4, 8) for along_k in (True, False))
    return next(filter(None, (_packing(codes, bits, along_k) for bits, along_k in options)), None)


def _packing(codes: Matrix, bits: int, along_k: bool) -> Packing | None:
    (packed,), count = codes.k if along_k else codes.outer, WORD_BITS // bits
    if linear(packed.extent).alignment % count:
        return None
    word = axis("word", simplify(packed.extent // count))
    reads, shifts, signs = [], [], set()
    for neighbour in range(count):
        field = _field(at(codes.value, {packed: word * count + neighbour}), bits)
        if field is None:
            return None
        reads.append(field[0])
        shifts.append(field[1])
        signs.add(field[2])
    buffer, (first, guard) = reads[0].value, reads[0].args
    distances = [linear(read.args[0]) - linear(first) for read in reads]
    if (
        len(signs) > 1
        or any(each.terms for each in distances)
        or {(r.value, r.args[1]) for r in reads} != {(buffer, guard)}
    ):
        return None
    size, lowest = 8 * dtypes.size_of(buffer.dtype), min(each.constant for each in distances)
    starts = [(each.constant - lowest) * size + shift for each, shift in zip(distances, shifts, strict=True)]
    if size > WORD_BITS or sorted(starts) != list(range(0, WORD_BITS, bits)):
        return None
    per_word = WORD_BITS // size
    element = axis("element", simplify(word.extent * per_word))
    value = at(fetch(buffer, first + lowest + element % per_word, guard), {word: element // per_word})
    elements = Matrix(value, codes.batch, *((codes.outer, (element,)) if along_k else ((element,), codes.k)))
    return Packing(elements, bits, signs.pop(), along_k, tuple(sorted(range(count), key=starts.__getitem__)))


def _field(code: Expr, bits: int) -> tuple[Expr, int, bool] | None:
    """The fetch, the shift and whether it is signed, if `code` is a field of this many bits."""
    found = _follow(code)
    if found is None or (shift := found[1][0]) is None or found[1][:bits] != list(range(shift, shift + bits)):
        return None
    above = set(found[1][bits:])
    return (found[0], shift, above != {None}) if above in ({None}, {shift + bits - 1}) else None


def _follow(expr: Expr) -> tuple[Expr, _Bits] | None:
    """The one fetch that an integer or fp8 value is made from, and the origin of each of its bits."""
    if expr.dtype not in (*INTEGERS, INDEX, *FP8):
        return None
    if expr.op == "fetch":
        return expr, _wrapped(list(range(_FOLLOWED_BITS)), expr.dtype)
    if expr.op == "reinterpret" or (expr.op == "cast" and {expr.dtype, expr.args[0].dtype}.isdisjoint(FP8)):
        found = _follow(expr.args[0])
        return found and (found[0], _wrapped(found[1], expr.dtype))
    if len(expr.args) != 2 or expr.dtype in FP8:
        return None
    value, other = expr.args[::-1] if expr.op in ("and", "mul") and expr.args[0].op == "const" else expr.args
    found = _follow(value) if other.op == "const" else None
    bits = found and _moved(found[1], expr.op, other.value)
    return (found[0], _wrapped(bits, expr.dtype)) if found and bits else None


def _moved(bits: _Bits, op: str, number: int) -> _Bits | None:
    if op in ("mul", "floordiv", "floormod") and number > 0 and number.bit_count() == 1:
        power = number.bit_length() - 1
        op, number = {"mul": ("shl", power), "floordiv": ("shr", power), "floormod": ("and", number - 1)}[op]
    if op == "and":
        return [bit if number >> place & 1 else None for place, bit in enumerate(bits)]
    if op in ("shl", "shr") and 0 <= number < 64:
        return bits[number:] + bits[-1:] * number if op == "shr" else ([None] * number + bits)[: len(bits)]
    return None


def _wrapped(bits: _Bits, dtype: str) -> _Bits:
    if dtype == INDEX:
        return bits
    width = 8 * dtypes.size_of(dtype)
    return bits[:width] + [bits[width - 1] if dtype in SIGNED else None] * (len(bits) - width)
