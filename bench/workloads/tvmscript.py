"""The workloads as TVMScript, so that DLight schedules the very functions that we do.

This covers what the workloads use: static shapes, and sums and maxima. It is no general exporter.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from lightsched.ir import dtypes
from lightsched.ir.expr import TRUE, Buffer, Expr
from lightsched.ir.function import Function, Stage

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "floormod": "%", "shr": ">>"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_CALLS = {"if": "if_then_else", "select": "Select"} | {op: op for op in ("max", "min", "exp", "rsqrt", "sigmoid")}


def as_tvmscript(function: Function) -> str:
    parameters = function.inputs + function.outputs
    signature = ", ".join(f"{buffer.name}: T.Buffer({_type(buffer)})" for buffer in parameters)
    inner = [buffer for stage in function.stages for buffer in stage.outputs if buffer not in parameters]
    body = ['T.func_attr({"tirx.noalias": True})']
    body += [f"{buffer.name} = T.sblock_alloc_buffer({_type(buffer)})" for buffer in inner]
    body += [line for stage in function.stages for line in _stage(stage)]
    return f"@T.prim_func(s_tir=True)\ndef {function.name}({signature}):\n" + "".join(f"    {line}\n" for line in body)


def _type(buffer: Buffer) -> str:
    if buffer.dtype in dtypes.FP8:
        raise NotImplementedError(f"no TVMScript for {buffer.dtype}")
    return f'{tuple(extent.value for extent in buffer.shape)}, "{buffer.dtype}"'


def _stage(stage: Stage) -> Iterator[str]:
    reduction = stage.reduction
    folded = reduction.axes if reduction else ()
    axes = stage.axes + folded
    loops, kinds = ", ".join(f"loop_{axis.value}" for axis in axes), "S" * len(stage.axes) + "R" * len(folded)
    target, value = _element(stage.outputs[0], stage.axes), _text(stage.values[0])
    yield f"for {loops} in T.grid({_texts([axis.extent for axis in axes])}):"
    yield f'    with T.sblock("{stage.name}"):'
    yield f'        {_texts(axes)} = T.axis.remap("{kinds}", [{loops}])'
    if reduction:
        combine, is_box = reduction.combiner.simple_ops, all(axis.extent.op == "const" for axis in folded)
        if combine not in (("add",), ("max",)) or reduction.where is not TRUE or not is_box:
            raise NotImplementedError(f"no TVMScript for the reduction of {stage.name!r}")
        yield "        with T.init():"
        yield f"            {target} = {_text(reduction.initial[0])}"
        value = f"{target} + {value}" if combine == ("add",) else f"T.max({target}, {value})"
    yield f"        {target} = {value}"


def _element(buffer: Buffer, indices: Sequence[Expr]) -> str:
    return f"{buffer.name}[{_texts(indices) or '()'}]"


def _texts(exprs: Sequence[Expr]) -> str:
    return ", ".join(map(_text, exprs))


def _text(expr: Expr) -> str:
    op, args = expr.op, expr.args
    if op == "const" and expr.dtype == dtypes.INDEX:
        return str(expr.value)
    if op == "const":
        # TVM knows a maximum by its starting from the least finite value.
        return f'T.min_value("{expr.dtype}")' if expr.value == -math.inf else f"T.{expr.dtype}({expr.value})"
    if op == "axis":
        return f"v_{expr.value}"
    if op == "load":
        return _element(expr.value, args)
    if op == "cast":
        return f'T.Cast("{expr.dtype}", {_text(args[0])})'
    if op in _CALLS:
        return f"T.{_CALLS[op]}({_texts(args)})"
    symbol = ("and" if expr.dtype == dtypes.BOOL else "&") if op == "and" else _INFIX.get(op)
    if symbol is None:
        raise NotImplementedError(f"no TVMScript for {op!r}")
    return f"({_text(args[0])} {symbol} {_text(args[1])})"
