"""The `coordinates` hook of an operand whose windows TMA gathers."""

from __future__ import annotations

from collections.abc import Mapping

from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.tma.im2col import Windows
from lightsched.ir import dtypes
from lightsched.ir.expr import Expr, const
from lightsched.kernels.codegen.problem import Problem
from lightsched.kernels.codegen.syntax import value_type
from lightsched.plan import Im2col, SymbolicTensorMap


def im2col_map(windows: Windows, line_bytes: int, pixels: int) -> SymbolicTensorMap:
    size, slides = dtypes.size_of(windows.buffer.dtype), windows.slides[::-1]
    strides = tuple(simplify(stride * size) for stride in windows.strides)
    walk = Im2col(*zip(*((slide.lower, slide.upper, slide.step) for slide in slides), strict=True))
    box = line_bytes // size, pixels
    return SymbolicTensorMap(windows.buffer, const(windows.start * size), windows.sizes, strides, box, line_bytes, walk)


def add_windows(
    problem: Problem,
    signature: str,
    names: Mapping[Expr, str],
    tensor_map: SymbolicTensorMap,
    coordinates: list[Expr],
    offsets: list[Expr],
) -> None:
    with problem.method(f"Windows<{len(coordinates)}> {signature}", names) as body:
        body.declare(coordinates + offsets)
        at = (body.value(each) if value_type(each) == "int" else f"int({body.value(each)})" for each in coordinates)
        tap = (f"u16({body.value(each)})" for each in offsets)
        body.line(f"return {{{problem.argument(tensor_map)}, {{{', '.join(at)}}}, {{{', '.join(tap)}}}}};")
