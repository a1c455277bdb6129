"""The dequantisations in a loop over lanes that arch/unpack.cuh does two at a time, with the very same results."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import attrs

from lightsched.analysis.index.vectors import varies
from lightsched.analysis.quant.codes import Code, choosing_first, find_centred, find_code
from lightsched.analysis.quant.microscaled import e2m1_code, outermost_reads
from lightsched.ir.dtypes import FP8, HALVES, INTEGERS
from lightsched.ir.expr import Expr, cast, const, is_rounded
from lightsched.ir.traverse import loads_in, postorder, rewrite


@attrs.frozen
class Unpacking:
    """`((field ^ flip) - zero - offset) * scale`, where consecutive lanes share the fields of `word`."""

    word: Expr
    code: Code
    dtype: str  # what it is computed in
    zero: Expr  # an int32
    offset: Expr | None
    scale: Expr | None
    is_e2m1: bool = False  # then the field's value as that stands for the difference, and a `zero` of 1 doubles it

    @property
    def operands(self) -> list[Expr]:
        return [operand for operand in (self.word, self.zero, self.offset, self.scale) if operand is not None]


def find_unpackings(
    roots: Iterable[Expr], lane: Expr, enter: Callable[[Expr], bool] = lambda _: True
) -> dict[Expr, Unpacking]:
    """The largest parts of `roots` that are unpackings along `lane`, among those that `enter` admits."""
    roots, found = list(roots), dict[Expr, Unpacking]()

    def search(expr: Expr) -> bool:
        if not (expr.has_load and varies(expr, lane) and enter(expr)):
            return False
        if expr.dtype in (*HALVES, "float32") and (unpacking := _unpacking(expr, lane)):
            found[expr] = unpacking
        return expr not in found

    if any(read.dtype in INTEGERS for read in loads_in(roots)):
        postorder(roots, search)
    return found


def _unpacking(expr: Expr, lane: Expr) -> Unpacking | None:
    """With its scale if the product is rounded to 16 bits. A centred code alone is exact in float16."""
    expr = rewrite(expr, choosing_first, lambda part: part.has_load and part.op != "fetch")
    if expr.op == "cast" and expr.dtype in HALVES and (product := expr.args[0]).op == "mul":
        for weight, scale in (product.args, product.args[::-1]) if product.dtype in (expr.dtype, "float32") else ():
            scale = scale.args[0] if scale.op == "cast" and scale.dtype == "float32" else scale
            scale = cast(scale, expr.dtype) if scale.dtype in FP8 and is_rounded(scale) else scale
            if scale.dtype == expr.dtype and is_rounded(scale) and (found := _centred(weight, lane, expr.dtype, scale)):
                return found
    return _centred(expr, lane, "float16", None)


def _centred(expr: Expr, lane: Expr, dtype: str, scale: Expr | None) -> Unpacking | None:
    code = find_centred(expr, lambda value: find_code(value, lane))
    if code and code.word and code.word.dtype not in FP8 and (zeros := code.zeros_in(dtype)):
        return Unpacking(code.word, code, dtype, *zeros, scale)
    expr, is_doubled = _without_doubling(expr)
    reads = outermost_reads(expr)
    if len(reads) == 1 and reads[0].dtype in INTEGERS and (nibble := e2m1_code(expr, lane, with_minus_zero=True)):
        code = find_code(nibble, lane)
        if code and code.word and (code.bits, code.zero.value) == (4, 0):
            return Unpacking(code.word, code, dtype, is_doubled, None, scale, is_e2m1=True)
    return None


def _without_doubling(expr: Expr) -> tuple[Expr, Expr]:
    """A value, and an int32 that is 1 where `expr` is twice that. No float of 16 bits or more rounds twice an e2m1."""
    product = expr
    while product.op == "cast" and product.dtype in (*HALVES, "float32"):
        product = product.args[0]
    for value, factor in (product.args, product.args[::-1]) if product.op == "mul" else ():
        factor = factor.args[0] if factor.op == "cast" and factor.dtype == "float32" else factor
        if factor.op == "select" and factor.args[1:] == (const(2, factor.dtype), const(1, factor.dtype)):
            return value, cast(factor.args[0], "int32")
    return expr, const(0, "int32")
