"""A 16-bit matrix as a function of 4- or 8-bit codes, and of values that a group along K shares."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import attrs

from lightsched.analysis.index.addresses import at, unflatten, volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.linear import bounds, holds
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.index.vectors import varies
from lightsched.analysis.match.contraction import narrow
from lightsched.analysis.match.operands import Matrix
from lightsched.analysis.quant.bits import follow_bits
from lightsched.analysis.quant.codes import WORD_BITS, Code, choosing_first, find_centred, find_code
from lightsched.analysis.quant.microscaled import e2m1_code, e8m0_code
from lightsched.ir import dtypes
from lightsched.ir.dtypes import FLOATS, FP8, INTEGERS
from lightsched.ir.expr import Buffer, Expr, axis, cast, ceil_div, const, slot
from lightsched.ir.minifloats import E2M1
from lightsched.ir.traverse import loads_in, postorder, replace, rewrite

_GROUPS = (2**30, 1024, 512, 256, 128, 64, 32, 16)  # the first is for values that do not change along K
_MOST_SHARED_VALUES = 3


@attrs.frozen
class Packing:
    """Each 32-bit word holds neighbouring codes of one column, or of one place along K."""

    elements: Matrix  # the fetch of the buffer's own elements, whose packed axis counts those
    code: Code
    along_k: bool


@attrs.frozen
class Quantised:
    """The matrix is `formula`, in which `centred` is `code - zero`, or the value of a code that is a float."""

    codes: Matrix  # unsigned or fp8, over one axis on each side
    bits: int
    packing: Packing | None  # None if the codes are not plain fields of words
    zero: Expr  # an int32: a constant, or one of the shared values
    centred: Expr
    formula: Expr
    group: int
    shared: tuple[tuple[Expr, Matrix], ...]  # what stands for each in `formula`, and its matrix of columns by groups
    float_type: str | None = None  # of the codes: fp8, or E2M1


@functools.lru_cache(maxsize=32)  # each range of a symbolic size asks again
def find_quantised(matrix: Matrix) -> Quantised | None:
    source = max(loads_in([matrix.value]), key=lambda fetch: estimate(fetch.value.size), default=None)
    if source is None or source.dtype not in INTEGERS + FP8:
        return None
    column, k = axis("column", volume(matrix.outer)), axis("k", volume(matrix.k))
    value = rewrite(at(matrix.value, unflatten(column, matrix.outer) | unflatten(k, matrix.k)), choosing_first)
    flat, cuts = Matrix(value, matrix.batch, (column,), (k,)), list(_cuts(value, source.value, k))
    if source.dtype in INTEGERS and (found := _as_fp4(flat, cuts)):
        return found
    # Those that lie in whole words first, then any that are narrow enough to be put into such.
    codes = sorted(_codes(flat, cuts), key=lambda each: (each[2] is None, each[1].bits > 4))
    return next(filter(None, (_restated(flat, cuts, *each) for each in codes)), None)


def _cuts(root: Expr, buffer: Buffer, k: Expr) -> Iterator[Expr]:
    """The nodes through which every path from `root` to the buffer's codes goes, the outermost first.

    The buffer may hold scales too, which a whole group along K reads alike.
    """
    reads = {fetch for fetch in loads_in([root]) if fetch.value == buffer}
    group, within = axis("group", simplify(ceil_div(k.extent, _GROUPS[-1]))), axis("within", _GROUPS[-1])
    reads = {each for each in reads if varies(at(each, {k: group * _GROUPS[-1] + within}), within)} or reads
    for node in reversed(postorder([root], lambda expr: expr.has_load and expr not in reads)):
        if node.has_load and reads.isdisjoint(loads_in([replace(root, {node: slot("cut", node.dtype)})])):
            yield node


def _as_fp4(matrix: Matrix, cuts: list[Expr]) -> Quantised | None:
    for cut in cuts:
        if nibble := e2m1_code(cut, matrix.k[0]):
            code, packing = Code(4, const(0, "int32")), None
            for along in (*matrix.k, *matrix.outer):
                if (found := find_code(nibble, along)) and (found.bits, found.zero.value) == (4, 0):
                    packing = packing or _packing(matrix, found, along)
            return _restated(matrix, cuts, cut, code, packing, nibble)
    return None


def _codes(matrix: Matrix, cuts: list[Expr]) -> Iterator[tuple[Expr, Code, Packing | None]]:
    for cut in cuts:
        for along in (*matrix.k, *matrix.outer):
            if (code := find_code(cut, along)) and (cut.dtype not in FP8 or (code.bits, code.zero.value) == (8, 0)):
                yield cut, code, _packing(matrix, code, along)
        if cut.dtype in FP8 and cut.op in ("fetch", "reinterpret"):
            yield cut, Code(8, const(0, "int32")), None
        elif cut.dtype in INTEGERS:
            low, high = min(bounds(cut), follow_bits(cut).bounds, key=lambda span: span[1] - span[0])
            if -256 < low <= high < 256 and high - low < 256:
                yield cut, Code((high - low).bit_length(), const(-low, "int32")), None


def _packing(matrix: Matrix, code: Code, along: Expr) -> Packing | None:
    if not code.word or code.word.op != "fetch" or code.bits < 4 or len(code.order) * code.bits != WORD_BITS:
        return None
    element = axis("element", simplify(along.extent // code.per_word))
    value = at(code.word, {along: element * code.per_word})
    if code.per_word < len(code.order) and (value.op != "fetch" or linear(value.args[0]).terms.get(element) != 1):
        return None
    outer, k = ((element,) if along in side else side for side in (matrix.outer, matrix.k))
    return Packing(Matrix(value, matrix.batch, outer, k), code, along in matrix.k)


def _formula(root: Expr, cuts: list[Expr], held: Expr, code: Code, centred: Expr) -> Iterator[tuple[Expr, Expr]]:
    """The zero, and `root` in terms of `centred`. The first puts into that as much as is exact in its type."""
    if held.dtype in FLOATS:  # with no way back through its own type where it is only widened
        casts = (node for node in postorder([root]) if node.op == "cast" and node.args[0] is held)
        yield code.zero, replace(root, {node: cast(centred, node.dtype) for node in (held, *casts)})
    for cut in cuts:
        if (found := find_centred(cut, {held: code}.get)) and (zeros := found.zeros_in(root.dtype)):
            value = centred if zeros[1] is None else cast(centred - zeros[1], root.dtype)
            yield zeros[0], replace(root, {cut: cast(value, cut.dtype)})


def _restated(
    matrix: Matrix, cuts: list[Expr], held: Expr, code: Code, packing: Packing | None, nibble: Expr | None = None
) -> Quantised | None:
    """With a `nibble`, `held` is its value as e2m1."""
    dtype, bits = matrix.value.dtype, 4 if code.bits <= 4 else 8
    centred = _rounded_slot("centred", dtype)
    if not (found := next(_formula(matrix.value, cuts, held, code, centred), None)):
        return None
    zero, formula = map(simplify, found)
    codes = attrs.evolve(matrix, value=held if held.dtype in FP8 else cast(nibble or held, "int32") + code.zero)
    float_type = E2M1 if nibble else held.dtype if held.dtype in FP8 else None
    parts = postorder([formula], lambda expr: varies(expr, centred.args[0]) and expr is not centred)
    parts = [part for part in (*parts, zero) if not varies(part, centred.args[0]) and part.op != "const"]
    stand_ins, stored = {}, {}
    for number, part in enumerate(dict.fromkeys(parts)):
        if (value := _as_stored(part, dtype)) is None or number == _MOST_SHARED_VALUES:
            return None
        leaf = _rounded_slot(f"value{number}", value.dtype)
        stand_ins[part], stored[leaf] = cast(leaf, part.dtype), value
    for size in _GROUPS:
        group, within = axis("group", simplify(ceil_div(matrix.k[0].extent, size))), axis("within", size)
        values = {leaf: at(value, {matrix.k[0]: group * size + within}) for leaf, value in stored.items()}
        if not any(varies(value, within) for value in values.values()):
            shared = tuple((leaf, attrs.evolve(matrix, value=value, k=(group,))) for leaf, value in values.items())
            formula = simplify(replace(formula, stand_ins, lambda expr: expr is not centred))
            return Quantised(
                codes, bits, packing, stand_ins.get(zero, zero), centred, formula, size, shared, float_type
            )
    return None


def _rounded_slot(name: str, dtype: str) -> Expr:
    """A value from outside, known to be one that its type can store."""
    return cast(slot(name, dtypes.compute_type(dtype)), dtype)


def _as_stored(value: Expr, dtype: str) -> Expr | None:
    """The value in the matrix's own type if that holds it, and else in 32 bits."""
    if value.dtype in FLOATS:
        if dtype == "bfloat16" and e8m0_code(value):
            return simplify(cast(value, dtype))
        return narrow(value, dtype) or (None if value.dtype == "float64" else simplify(cast(value, "float32")))
    return simplify(cast(value, "int32")) if holds("int32", bounds(value)) else None
