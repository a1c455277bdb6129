"""The matcher of dequantisations: which bits of which word make a code, and its zero point. It errs towards None."""

from __future__ import annotations

import functools
from collections.abc import Callable

import attrs

from lightsched.analysis.index.addresses import at
from lightsched.analysis.index.linear import bounds, holds
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.index.vectors import varies
from lightsched.analysis.quant.bits import follow_bits
from lightsched.ir import dtypes
from lightsched.ir.dtypes import FLOATS, FP8, INTEGERS
from lightsched.ir.expr import Expr, axis, cast, const, node, reinterpret, with_args
from lightsched.ir.traverse import postorder

WORD_BITS = 32


@attrs.frozen
class Code:
    """`(field ^ flip) - zero`, for an unsigned field of so many bits. For a narrow float, its bits are that."""

    bits: int
    zero: Expr  # an int32
    flip: int = 0
    word: Expr | None = None  # the read that holds the field, which neighbours along an axis share
    order: tuple[int, ...] = ()  # which neighbour each field is, from the lowest up, in a run that fills 32 bits

    @property
    def per_word(self) -> int:
        return 8 * dtypes.size_of(self.word.dtype) // self.bits if self.word else 1

    def fits(self, dtype: str) -> bool:
        return holds(dtype, (-bounds(self.zero)[1], (1 << self.bits) - 1 - bounds(self.zero)[0]))

    def zeros_in(self, dtype: str) -> tuple[Expr, Expr | None] | None:
        """The zero that arch/unpack.cuh takes off for nothing, and what is left to subtract. None if that rounds."""
        least, most = (0, 63) if self.bits <= 4 else (0, 255) if dtype == "float16" else (128, 128)
        if least <= bounds(self.zero)[0] and bounds(self.zero)[1] <= most:
            return self.zero, None
        is_exact = self.fits(dtype) and holds(dtype, bounds(self.zero - least))
        return (const(least, "int32"), cast(self.zero - least, dtype)) if is_exact else None


@functools.lru_cache(maxsize=256)
def find_code(value: Expr, along: Expr) -> Code | None:
    """`value` as a field of 2, 4 or 8 bits, which neighbours along the axis all read in one way."""
    number = reinterpret(value, "uint8") if value.dtype in FP8 else value
    for count in (4, 8, 16) if number.dtype in INTEGERS and number.has_load and varies(number, along) else ():
        run = axis("packed run", simplify(along.extent // count))
        points = [{along: run * count + neighbour} for neighbour in range(count)]
        if linear(along.extent).alignment % count == 0 and (code := _in_run(number, points)):
            return code
    return None


def _in_run(value: Expr, points: list[dict[Expr, Expr]]) -> Code | None:
    fields = []
    for point in points:
        form = follow_bits(at(value, point))
        bits = sorted(form.terms, key=lambda bit: bit.value)
        if len(bits) not in (2, 4, 8) or len(bits) * len(points) % WORD_BITS or abs(form.constant) > 2**16:
            return None
        read, shift = bits[0].args[0], bits[0].value
        if any((b.args[0], b.value, abs(form.terms[b])) != (read, shift + i, 1 << i) for i, b in enumerate(bits)):
            return None
        flip = -sum(weight for weight in form.terms.values() if weight < 0)  # as a sign bit is
        fields.append((Code(len(bits), const(flip - form.constant, "int32"), flip), read, shift))
    for word in postorder([value], lambda part: part.has_load and part.op != "fetch"):
        if word.op in ("fetch", "if", "select") and word.dtype in INTEGERS + FP8:
            share, starts = (code := attrs.evolve(fields[0][0], word=word)).per_word, {}
            for i, (each, read, shift) in enumerate(fields):
                if each == fields[0][0] and read is at(word, points[i]) is at(word, points[i - i % share]):
                    starts[(i - i % share) * code.bits + shift] = i
            if len(points) % share == 0 and sorted(starts) == [i * code.bits for i in range(len(points))]:
                return attrs.evolve(code, order=tuple(starts[start] for start in sorted(starts)))
    return None


def find_centred(value: Expr, code_of: Callable[[Expr], Code | None], depth: int = 8) -> Code | None:
    """`value` as a code less any integer, where no step rounds or wraps. Parts of it are kept as they are."""
    if value.dtype in FP8 or not depth:
        return None
    code = code_of(value) or (find_centred(value.args[0], code_of, depth - 1) if value.op == "cast" else None)
    for inner, other in {"sub": [value.args], "add": [value.args, value.args[::-1]]}.get(value.op, []):
        if not code and (taken := _as_integer(other)) and (code := find_centred(inner, code_of, depth - 1)):
            code = attrs.evolve(code, zero=code.zero - taken if value.op == "add" else code.zero + taken)
    return code if code and code.fits(value.dtype) else None


def _as_integer(value: Expr) -> Expr | None:
    """`value` as an int32, if it is a small integer that no cast rounds."""
    if value.dtype in FLOATS and value.op == "cast":
        found = _as_integer(value.args[0])
        return found if found and holds(value.dtype, bounds(found)) else None
    if value.op == "const":
        return const(value.value, "int32") if value.value % 1 == 0 and abs(value.value) <= 2**16 else None
    return cast(value, "int32") if value.dtype not in FLOATS and max(map(abs, bounds(value))) <= 2**16 else None


def choosing_first(value: Expr) -> Expr:
    """`f(a) if c else f(b)` as `f(a if c else b)`: halves that are scaled and then stacked are one formula."""
    if value.op not in ("if", "select") or value.args[0].has_load or value.dtype not in FLOATS:
        return value
    condition, then, otherwise = value.args
    differing = [(a, b) for a, b in zip(then.args, otherwise.args, strict=False) if a is not b]
    if then.op != otherwise.op or then.op not in ("cast", "add", "sub", "mul") or len(differing) != 1:
        return value
    ((a, b),) = differing
    if a.dtype != b.dtype or not a.has_load:
        return value
    chosen = choosing_first(node(value.op, a.dtype, (condition, a, b)))
    return with_args(then, [x if x is y else chosen for x, y in zip(then.args, otherwise.args, strict=True)])
