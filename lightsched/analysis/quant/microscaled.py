"""The matcher of MXFP8, MXFP4 and NVFP4. It errs towards None.

A function of so few bits is known by its table of values, so its spelling does not matter.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from lightsched.analysis.index.addresses import at
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.index.vectors import varies
from lightsched.analysis.match.contraction import factors_of, narrow
from lightsched.analysis.quant.bits import follow_bits
from lightsched.ir import dtypes
from lightsched.ir.dtypes import FLOATS, FP8, INDEX, INTEGERS
from lightsched.ir.evaluate import Array, Evaluator
from lightsched.ir.expr import (
    TRUE,
    Expr,
    axis,
    binary,
    cast,
    ceil_div,
    const,
    if_then_else,
    reinterpret,
    select,
    slot,
    unary,
)
from lightsched.ir.minifloats import (
    E2M1_VALUES,
    E8M0_BIAS,
    E8M0_NAN,
    MX_BLOCK,
    NVFP4_BLOCK,
    e2m1_value,
    e8m0_value,
    nibble,
)
from lightsched.ir.traverse import postorder, replace

_MOST_FACTORS = 6
_MOST_CODES_TRIED = 12
_E2M1 = np.array(E2M1_VALUES)


class Greatest(enum.Enum):
    """What a function makes of the scale byte 255."""

    NAN = enum.auto()  # as the format and the tensor cores do
    INFINITY = enum.auto()  # as `exp2` does
    POWER = enum.auto()  # 2**128, as `ldexp` does


@attrs.frozen
class Microscaled:
    """An operand as `codes` times `scale` times the `factors`, which do not change along K. It is zero but `where`."""

    codes: Expr  # fp8, or e2m1 codes as uint8
    scale: Expr  # an e8m0 code as uint8, or e4m3
    block: int
    factors: tuple[Expr, ...]
    where: Expr = TRUE
    has_zero: bool = False  # the scale byte 0 means that, as it does when shifted into a float's exponent
    greatest: Greatest = Greatest.NAN

    @property
    def is_fp4(self) -> bool:
        return self.codes.dtype not in FP8

    @property
    def exact_types(self) -> tuple[str, ...]:
        """Those of 16 bits that hold a code times its scale, but at the very ends of float32's range."""
        return ("bfloat16",) if self.block == MX_BLOCK else ("float16", "bfloat16")

    def dequantised(self, dtype: str) -> Expr:
        """Without the factors."""
        where, scale = self.where, self.scale
        codes = e2m1_value(self.codes) if self.is_fp4 else self.codes
        if self.block == MX_BLOCK:
            byte = binary("min", scale, E8M0_NAN - 1) if self.greatest is Greatest.POWER else scale
            scale = e8m0_value(byte, self.has_zero, self.greatest is Greatest.NAN)
        if self.greatest is Greatest.POWER:  # no float holds it, so the codes take a factor of 2
            is_greatest = binary("eq", if_then_else(where, self.scale, const(0, "uint8")), E8M0_NAN)
            codes = cast(cast(codes, dtype) * select(is_greatest, const(2, dtype), const(1, dtype)), dtype)
        if self.is_fp4:  # it has no NaN, so the test can be made once for a block
            scale, where = if_then_else(where, scale, const(0, scale.dtype)), TRUE
        value = cast(cast(codes, "float32") * cast(scale, "float32"), dtype)
        return simplify(if_then_else(where, value, const(0, dtype)))

    def for_tensor_cores(self) -> Microscaled:
        """Their e8m0 scales have no zero and their e4m3 ones no sign, so the codes take those."""
        if self.has_zero:
            zero = const(0, "uint8") if self.is_fp4 else cast(cast(self.codes, "float32") * 0, self.codes.dtype)
            return attrs.evolve(self, codes=select(binary("eq", self.scale, 0), zero, self.codes), has_zero=False)
        if self.block == MX_BLOCK:
            return self
        if self.scale.op == "abs":
            return attrs.evolve(self, scale=self.scale.args[0])
        sign = binary("and", binary("shr", reinterpret(self.scale, "uint8"), 4), 8)
        return attrs.evolve(self, codes=binary("xor", self.codes, sign), scale=unary("abs", self.scale))

    def as_bytes(self, k: Expr, byte: Expr) -> Expr:
        """The codes over the axis `byte`. fp4 has two in each, the first in the low half."""
        if not self.is_fp4:
            return at(self.codes, {k: byte})
        low, high = (at(self.codes, {k: byte * 2 + half}) for half in (0, 1))
        pair = binary("or", low, binary("shl", high, 4))
        form = follow_bits(pair)
        parts = postorder([pair], lambda part: part.op not in ("load", "fetch"))
        forms = ((part, follow_bits(part)) for part in parts if part.dtype == "uint8")
        return next(part for part, own in forms if (own.terms, own.constant) == (form.terms, form.constant))


def find_microscaled(operand: Expr, k: Expr) -> Microscaled | None:
    if dtypes.compute_type(operand.dtype) != "float32":
        return None
    parts = _factors(operand, k)
    if not (varying := [part for part in parts if varies(part, k)]):
        return None
    value, roundings, where = _product(varying), {"float32"}, TRUE
    while True:
        if value.op == "cast" and value.dtype not in FP8 and value.args[0].dtype in FLOATS:
            value, roundings = value.args[0], roundings | {value.dtype}
        elif value.op == "if" and value.args[2] is const(0, value.dtype):
            value, where = value.args[1], binary("and", where, value.args[0])
        else:
            break
    inner = _factors(value, k)
    for block in (MX_BLOCK, NVFP4_BLOCK) if len(inner) > 1 else ():
        scales = [part for part in inner if is_fixed_within(part, k, block)]
        if not 0 < len(scales) < len(inner):
            continue
        scale = e8m0_code(_product(scales)) if block == MX_BLOCK else narrow(_product(scales), "float8_e4m3fn")
        values = _product([part for part in inner if part not in scales])
        fp8 = (narrow(values, dtype) for dtype in FP8 if block == MX_BLOCK)
        if scale and (codes := e2m1_code(values, k) or next(filter(None, fp8), None)):
            found = Microscaled(codes, scale, block, tuple(part for part in parts if part not in varying), where)
            if not roundings <= {"float32", *found.exact_types}:
                return None
            return _with_ends(found, value, inner, scales) if block == MX_BLOCK else found
    return None


def _with_ends(found: Microscaled, value: Expr, factors: list[Expr], scales: list[Expr]) -> Microscaled | None:
    """With what the bytes 0 and 255 mean in `value`, the product of the factors."""
    table = _e8m0_table(_product(scales))
    assert table is not None
    code, numbers, offset, powers = table
    found = attrs.evolve(found, has_zero=bool(powers[0] == 0))
    if numbers[-1] + offset < E8M0_NAN or np.isnan(powers[-1]):
        return found
    half = powers[-1]
    if len(scales) > 1:  # applied one by one, they may not overflow
        others = (part for part in factors if part not in scales)
        probe = replace(value, {part: const(1 if i else 0.5, part.dtype) for i, part in enumerate(others)})
        half = np.nan if (halves := _tabulated(probe, code, numbers)) is None else halves[-1]
    greatest = {np.inf: Greatest.INFINITY, 2.0**E8M0_BIAS: Greatest.POWER}.get(half)
    return attrs.evolve(found, greatest=greatest) if greatest else None


def with_halves(term: Expr, k: Expr) -> Expr:
    """A term of a product, with its fp4 operands in the spelling that is unpacked two at a time."""
    operands = factors_of(term, 2)
    sides = [find_microscaled(operand, k) for operand in operands]
    if term.dtype != "float32" or not any(side and side.is_fp4 for side in sides):
        return term
    parts: list[Expr] = []
    for operand, side in zip(operands, sides, strict=True):
        parts += [side.dequantised(side.exact_types[0]), *side.factors] if side and side.is_fp4 else [operand]
    return simplify(_product([cast(part, "float32") for part in parts]))


def is_fixed_within(value: Expr, position: Expr, size: int) -> bool:
    block, within = axis("block", simplify(ceil_div(position.extent, size))), axis("within", size)
    return not varies(at(value, {position: block * size + within}), within)


def outermost_reads(value: Expr) -> list[Expr]:
    """Without those that only give another its place."""
    parts = postorder([value], lambda part: part.has_load and part.op not in ("load", "fetch"))
    return [part for part in parts if part.op in ("load", "fetch")]


def _factors(value: Expr, k: Expr) -> list[Expr]:
    def is_whole(part: Expr) -> bool:
        return part.op == "mul" and (e8m0_code(part) or e2m1_code(part, k)) is not None

    if value.op == "div" and not is_fixed_within(value, k, NVFP4_BLOCK):
        return [*_factors(value.args[0], k), binary("div", const(1, value.dtype), value.args[1])]
    return factors_of(value, _MOST_FACTORS, is_whole)


def _product(factors: Sequence[Expr]) -> Expr:
    return functools.reduce(Expr.__mul__, factors)


def e8m0_code(value: Expr) -> Expr | None:
    """The byte whose power of two `value` is. It may be 0 for the least, and infinite where that is NaN."""
    table = _e8m0_table(value)
    return simplify(cast(cast(table[0], "int32") + table[2], "uint8")) if table else None


@functools.lru_cache(maxsize=256)
def _e8m0_table(value: Expr) -> tuple[Expr, Array, int, Array] | None:
    """The integer that decides `value`, its numbers, what makes bytes of them, and what they give."""
    for code, numbers, values in reversed(list(_tables(value))):
        middle = len(numbers) // 2
        offset = int(np.frexp(values[middle])[1]) - 1 + E8M0_BIAS - int(numbers[middle])
        each = numbers + offset
        is_power = (values == np.ldexp(1.0, each - E8M0_BIAS)) | ((each == 0) & (values == 0))
        if each[0] >= 0 and each[-1] <= E8M0_NAN and np.where(each == E8M0_NAN, ~np.isfinite(values), is_power).all():
            return code, numbers, offset, values
    return None


@functools.lru_cache(maxsize=256)
def e2m1_code(value: Expr, along: Expr, with_minus_zero: bool = False) -> Expr | None:
    """The code from 0 to 15, as uint8, for which `value` stands. In a sum, the sign of a zero does not count."""
    if value.dtype not in FLOATS:
        return None
    for code, numbers, values in _tables(value):
        if numbers[0] == 0 and len(numbers) == len(_E2M1) and _are_e2m1(values, numbers, with_minus_zero):
            return simplify(cast(code, "uint8"))
    return _field_of_word(value, along, with_minus_zero)


def _are_e2m1(values: Array, codes: Array, with_minus_zero: bool) -> bool:
    wanted = _E2M1[codes]
    return np.array_equal(values, wanted) and (not with_minus_zero or values.tobytes() == wanted.tobytes())


def _tables(value: Expr) -> Iterator[tuple[Expr, Array, Array]]:
    """Each integer of at most 256 values that decides `value`, outermost first, with those and what they give."""
    parts = reversed(postorder([value], lambda part: part.has_load and part.op not in ("load", "fetch")))
    spans = ((part, *bounds(part)) for part in parts if part.has_load and part.dtype in (*INTEGERS, INDEX))
    for code, low, high in [span for span in spans if 7 <= span[2] - span[1] < 256][::-1][:_MOST_CODES_TRIED][::-1]:
        numbers = np.arange(low, high + 1)
        if (values := _tabulated(value, code, numbers)) is not None:
            yield code, numbers, values


def _tabulated(value: Expr, code: Expr, numbers: Array) -> Array | None:
    hole = slot("code", code.dtype)
    function = replace(value, {code: hole})
    if function.has_load or function.symbols != {hole}:
        return None
    with np.errstate(all="ignore"):
        (values,) = Evaluator([function], lambda *_: numbers)({hole: numbers.astype(dtypes.to_numpy(code.dtype))})
        return values.astype(np.float64)


def _field_of_word(value: Expr, along: Expr, with_minus_zero: bool) -> Expr | None:
    """Where each neighbour is worked out from the word's bits, and no code is ever put together."""
    reads = outermost_reads(value)
    if not reads or reads[-1].dtype not in INTEGERS:
        return None
    count = 2 * dtypes.size_of(reads[-1].dtype)
    if linear(along.extent).alignment % count:
        return None
    run, words, places = axis("packed run", simplify(along.extent // count)), set(), []
    for neighbour in range(count):
        own = at(value, {along: run * count + neighbour})
        words.update(outermost_reads(own))
        if len(words) != 1 or (place := _place_of_code(own, next(iter(words)), with_minus_zero)) is None:
            return None
        places.append(place)
    place_of = along % count
    if places != list(range(count)):
        order = const(sum(each << 4 * neighbour for neighbour, each in enumerate(places)), "uint64")
        place_of = cast(nibble(order, place_of), INDEX)
    return simplify(nibble(at(words.pop(), {run: along // count}), place_of))


def _place_of_code(value: Expr, word: Expr, with_minus_zero: bool) -> int | None:
    def is_of_word(part: Expr) -> bool:
        return part.dtype not in FLOATS and all(bit.args[0] is word for bit in follow_bits(part).terms)

    if word.dtype not in INTEGERS:
        return None
    leaves = filter(is_of_word, postorder([value], lambda part: part is not word and not is_of_word(part)))
    used = sorted({bit.value for leaf in leaves for bit in follow_bits(leaf).terms})
    if not 4 <= len(used) <= 8:
        return None
    cases = np.arange(1 << len(used), dtype=np.uint64)
    numbers = np.bitwise_or.reduce([(cases >> i & 1) << bit for i, bit in enumerate(used)])
    if (values := _tabulated(value, word, numbers)) is None:
        return None
    starts = (bit for bit in used if bit % 4 == 0)
    return next((bit // 4 for bit in starts if _are_e2m1(values, numbers >> bit & 15, with_minus_zero)), None)
