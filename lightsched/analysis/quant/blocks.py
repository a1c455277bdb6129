"""Weights in blocks of bytes, as GGUF stores them: the codes of 32 neighbours along K, and their scale beside them."""

from __future__ import annotations

import attrs

from lightsched.analysis.index.addresses import at, fetch
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.index.vectors import varies
from lightsched.analysis.match.operands import Matrix
from lightsched.analysis.quant.bits import follow_bits
from lightsched.analysis.quant.codes import WORD_BITS, Code
from lightsched.analysis.quant.quantised import Packing, Quantised
from lightsched.ir import dtypes
from lightsched.ir.expr import TRUE, Expr, all_of, at_most, axis, const, less, node, reinterpret, symbols_of
from lightsched.ir.traverse import loads_in, replace

BLOCK_CODES = 32
_LONGEST_BLOCK = 48  # bytes


@attrs.frozen
class Blocks:
    """A column is one line of blocks, which the `packing` reads byte by byte."""

    packing: Packing
    pitch: int  # the bytes of a block
    first_code: int  # the byte at which its codes begin
    in_halves: bool  # whether a word has four neighbours from each half of the block, and not eight from one place
    values: tuple[Expr, ...] | None  # the shared values, over `block_byte`s; None if some lie elsewhere


def block_byte(place: int, dtype: str) -> Expr:
    return node("slot", dtype, (const(place),), "block")


def find_blocks(weights: Quantised) -> Blocks | None:
    codes = weights.codes
    (k,) = codes.k
    if linear(k.extent).alignment % BLOCK_CODES or weights.group % BLOCK_CODES:
        return None
    block = axis("block", simplify(k.extent // BLOCK_CODES))
    number = reinterpret(codes.value, "uint8") if codes.value.dtype in dtypes.FP8 else codes.value
    fields = [_field(at(number, {k: block * BLOCK_CODES + each}), weights.bits) for each in range(BLOCK_CODES)]
    if len(found := [each for each in fields if each]) < BLOCK_CODES or len({flip for *_, flip in found}) > 1:
        return None
    origin = found[0][0]
    places = [_distance(read, origin) for read, *_ in found]
    pitch = linear(origin.args[0]).terms.get(block, 0)
    if None in places or not 0 < pitch <= _LONGEST_BLOCK or varies(simplify(origin.args[0] - pitch * block), block):
        return None
    first_bits = [8 * (place or 0) + shift for place, (_, shift, _) in zip(places, found, strict=True)]
    lowest = min(first_bits)
    if lowest % 8 or sorted(first_bits) != [lowest + i * weights.bits for i in range(BLOCK_CODES)]:
        return None
    if (dealt := _word_order(sorted(range(BLOCK_CODES), key=first_bits.__getitem__), weights.bits)) is None:
        return None

    values = [at(matrix.value, {matrix.k[0]: block}) for _, matrix in weights.shared]
    beside = {read: _distance(read, origin) for read in loads_in(values)}
    are_inside = weights.group == BLOCK_CODES and None not in beside.values() and origin.dtype in dtypes.INTEGERS
    rest = (replace(value, {read: block_byte(0, read.dtype) for read in beside}) for value in values)
    are_inside = are_inside and not any(symbol.op == "axis" for value in rest for symbol in symbols_of(value))
    used = [place or 0 for place in (*places, *(beside.values() if are_inside else ()))]
    if max(used) - min(used) >= pitch:
        return None
    # A block may start with bytes that nothing reads, and its line must start on a word.
    start = min(used) - (linear(origin.args[0]).constant + min(used)) % pitch
    start = start if max(used) - start < pitch else min(used)
    byte = axis("element", simplify(block.extent * pitch))
    offset = simplify(origin.args[0] - pitch * block + start + byte)
    if NO_FACTS.remainder(all_of([at_most(0, offset), less(offset, origin.value.size)])) is not TRUE:
        return None
    elements = Matrix(fetch(origin.value, offset), codes.batch, codes.outer, (byte,))
    code = Code(weights.bits, const(0, "int32"), found[0][2], elements.value, dealt[0])
    held = {read: block_byte((place or 0) - start, read.dtype) for read, place in beside.items()}
    inside = tuple(replace(value, held) for value in values) if are_inside else None
    return Blocks(Packing(elements, code, along_k=True), pitch, lowest // 8 - start, dealt[1], inside)


def _field(code: Expr, bits: int) -> tuple[Expr, int, int] | None:
    """The fetch of the byte that holds a code, its lowest bit there, and the bits that are flipped."""
    form = follow_bits(code)
    terms = sorted(form.terms, key=lambda bit: bit.value)
    if len(terms) != bits or (read := terms[0].args[0]).op != "fetch" or dtypes.size_of(read.dtype) != 1:
        return None
    shift, flip = terms[0].value, -sum(weight for weight in form.terms.values() if weight < 0)
    is_field = all((b.args[0], b.value, abs(form.terms[b])) == (read, shift + i, 1 << i) for i, b in enumerate(terms))
    return (read, shift, flip) if is_field and form.constant == flip else None


def _distance(read: Expr, origin: Expr) -> int | None:
    apart = simplify(read.args[0] - origin.args[0])
    return apart.value if read.value == origin.value and read.args[1] is TRUE and apart.op == "const" else None


def _word_order(codes: list[int], bits: int) -> tuple[tuple[int, ...], bool] | None:
    """Given a block's codes as they lie, the order that all its words have, and whether they are in halves."""
    count = WORD_BITS // bits
    words = [codes[first : first + count] for first in range(0, BLOCK_CODES, count)]
    for in_halves in (False, True) if bits == 4 else (False,):
        orders = set()
        for number, word in enumerate(words):
            own = [16 * (n // 4) + 4 * number + n % 4 if in_halves else count * number + n for n in range(count)]
            orders.add(tuple(map(own.index, word)) if sorted(word) == own else ())
        if len(orders) == 1 and (order := orders.pop()):
            return order, in_halves
    return None
