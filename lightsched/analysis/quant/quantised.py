"""A 16-bit matrix as a function of 4- or 8-bit codes, and of values that a group along K shares.

It is matched from the arithmetic alone, and errs towards None.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import attrs

from lightsched.analysis.index.addresses import at, unflatten, volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.linear import Interval, bounds
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import varies
from lightsched.analysis.match.contraction import narrow
from lightsched.analysis.match.operands import Matrix
from lightsched.analysis.quant.packing import Packing, find_packing
from lightsched.ir import dtypes
from lightsched.ir.dtypes import EXACT_INTEGERS, FLOATS, FP8, INTEGERS
from lightsched.ir.expr import Expr, axis, cast, ceil_div, const, slot
from lightsched.ir.traverse import loads_in, postorder, replace

WHOLE_COLUMN = 2**30  # the group of values that do not change along K
_GROUPS = (WHOLE_COLUMN, 1024, 512, 256, 128, 64, 32)
_MOST_SHARED_VALUES = 3
# The zero points that arch/unpack.cuh takes off for nothing, by the matrix's type and the bits of a code.
_FREE_ZEROS = {("float16", 4): (0, 63), ("bfloat16", 4): (0, 63), ("float16", 8): (0, 255), ("bfloat16", 8): (128, 128)}


@attrs.frozen
class Quantised:
    """The matrix is `formula`, in which `centred` is `(code ^ flip) - zero`, or the value of an fp8 code."""

    codes: Matrix  # over one axis on each side
    bits: int
    packing: Packing | None  # None if the codes are not plain fields of words
    flip: int
    zero: Expr  # an int32: a constant, or one of the shared values
    centred: Expr
    formula: Expr
    group: int
    shared: tuple[tuple[Expr, Matrix], ...]  # what stands for each in `formula`, and its matrix of columns by groups


@functools.lru_cache(maxsize=32)  # each range of a symbolic size asks again
def find_quantised(matrix: Matrix) -> Quantised | None:
    source = max(loads_in([matrix.value]), key=lambda fetch: estimate(fetch.value.size), default=None)
    if source is None or source.dtype not in INTEGERS + FP8:
        return None
    column, k = axis("column", volume(matrix.outer)), axis("k", volume(matrix.k))
    value = at(matrix.value, unflatten(column, matrix.outer) | unflatten(k, matrix.k))
    flat = Matrix(value, matrix.batch, (column,), (k,))
    reads = {fetch for fetch in loads_in([value]) if fetch.value == source.value}
    codes = [attrs.evolve(flat, value=code) for code in _cuts(value, reads) if code.dtype in INTEGERS + FP8]
    for code in codes:
        if packing := find_packing(code):
            return _restated(flat, code, packing.bits, packing.is_signed, packing)
    for bits, is_signed in (4, False), (4, True), (8, False), (8, True):
        low, high = _range_of(bits, is_signed)
        for code in reversed(codes):
            if code.value.dtype in FP8 and bits == 8 and code.value.op in ("fetch", "reinterpret"):
                return _restated(flat, code, bits, False, None)
            if code.value.dtype in INTEGERS and low <= bounds(code.value)[0] and bounds(code.value)[1] <= high:
                return _restated(flat, code, bits, is_signed, None)
    return None


def _cuts(root: Expr, reads: set[Expr]) -> Iterator[Expr]:
    """The nodes through which every path from `root` to these fetches goes, the outermost first."""
    for node in reversed(postorder([root], lambda expr: expr.has_load and expr not in reads)):
        if node.has_load and reads.isdisjoint(loads_in([replace(root, {node: slot("cut", node.dtype)})])):
            yield node


def _range_of(bits: int, is_signed: bool) -> Interval:
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if is_signed else (0, (1 << bits) - 1)


def _restated(matrix: Matrix, codes: Matrix, bits: int, is_signed: bool, packing: Packing | None) -> Quantised | None:
    dtype, code = matrix.value.dtype, codes.value
    centred = _rounded_slot("centred", dtype)
    if code.dtype in FP8:
        flip, zero, formula = 0, const(0, "int32"), replace(matrix.value, _widenings(matrix.value, code, centred))
    else:
        flip, zero, formula = _centre(matrix.value, code, bits, is_signed, centred)
    formula = simplify(formula)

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
            return Quantised(codes, bits, packing, flip, stand_ins.get(zero, zero), centred, formula, size, shared)
    return None


def _rounded_slot(name: str, dtype: str) -> Expr:
    """A value from outside, known to be one that its type can store."""
    return cast(slot(name, dtypes.compute_type(dtype)), dtype)


def _as_stored(value: Expr, dtype: str) -> Expr | None:
    """The value in the matrix's own type if that holds it, and else in 32 bits."""
    if value.dtype in FLOATS:
        return narrow(value, dtype) or (None if value.dtype == "float64" else simplify(cast(value, "float32")))
    low, high = dtypes.integer_range("int32")
    return simplify(cast(value, "int32")) if low <= bounds(value)[0] and bounds(value)[1] <= high else None


def _widenings(root: Expr, code: Expr, centred: Expr) -> dict[Expr, Expr]:
    """An fp8 code in terms of `centred`, with no way back through fp8 where it is only widened."""
    casts = (node for node in postorder([root]) if node.op == "cast" and node.args[0] is code)
    return {node: cast(centred, node.dtype) for node in (code, *casts)}


def _centre(root: Expr, code: Expr, bits: int, is_signed: bool, centred: Expr) -> tuple[int, Expr, Expr]:
    """The flip, the zero and the formula. As much of `root` as is exact in its type goes into `centred`."""
    dtype, limit = root.dtype, EXACT_INTEGERS[root.dtype]
    flip = -_range_of(bits, is_signed)[0]  # flipping a sign bit adds as much
    node, zero, is_centred = code, const(flip, "int32"), False
    low, high = _range_of(bits, is_signed)
    users = postorder([root])
    while len(readers := [user for user in users if node in user.args]) == 1:
        (user,) = readers
        if user.op == "xor" and node is code and not is_signed and _constant_in(user.args[1], 0, high):
            flip = user.args[1].value
        elif user.op in ("add", "sub") and user.args[0] is node and not is_centred:
            taken = _small_integer(user.args[1], limit)
            if taken is None:
                break
            taken = const(0, "int32") - taken if user.op == "add" else taken
            span = low - bounds(taken)[1], high - bounds(taken)[0]
            if not _holds(user.dtype, span) or not _holds(dtype, span):
                break
            zero, (low, high), is_centred = zero + taken, span, True
        elif user.op != "cast" or not _holds(user.dtype, (low, high)):
            break
        node = user
    least, most = _FREE_ZEROS[dtype, bits]
    value = centred
    if not least <= bounds(zero)[0] <= bounds(zero)[1] <= most:
        # Both this difference and what it takes off are exact: `zero` lies within `limit` of every code.
        zero, value = const(least, "int32"), cast(centred - cast(zero - least, dtype), dtype)
    return flip, simplify(zero), replace(root, {node: cast(value, node.dtype)})


def _constant_in(expr: Expr, low: int, high: int) -> bool:
    return expr.op == "const" and low <= expr.value <= high


def _holds(dtype: str, span: Interval) -> bool:
    if dtype in INTEGERS:
        low, high = dtypes.integer_range(dtype)
        return low <= span[0] and span[1] <= high
    return dtype in ("float32", "float64", *EXACT_INTEGERS) and max(-span[0], span[1]) <= EXACT_INTEGERS.get(
        dtype, 2**24
    )


def _small_integer(expr: Expr, limit: int) -> Expr | None:
    """`expr` as an int32, if it is an integer within `limit` of 0."""
    types = [expr.dtype]
    while expr.op == "cast" and expr.dtype in FLOATS:
        expr = expr.args[0]
        types.append(expr.dtype)
    if expr.op == "const" and expr.dtype in FLOATS and abs(expr.value) <= limit and expr.value % 1 == 0:
        expr = const(expr.value, "int32")
    if expr.dtype not in INTEGERS or max(map(abs, bounds(expr))) > limit:
        return None
    return simplify(cast(expr, "int32")) if all(_holds(dtype, bounds(expr)) for dtype in types) else None
