"""Readable text for expressions and functions. It is for people, and nothing reads it back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from lightsched.ir import dtypes
from lightsched.ir.expr import SYMBOLS, TRUE, Buffer, Expr
from lightsched.ir.function import Function, Parameter, Stage
from lightsched.ir.traverse import postorder

# Python's own symbols and precedences.
_INFIX = {
    "lt": ("<", 4),
    "le": ("<=", 4),
    "eq": ("==", 4),
    "ne": ("!=", 4),
    "or": ("|", 5),
    "xor": ("^", 6),
    "and": ("&", 7),
    "shl": ("<<", 8),
    "shr": (">>", 8),
    "add": ("+", 9),
    "sub": ("-", 9),
    "mul": ("*", 10),
    "div": ("/", 10),
    "floordiv": ("//", 10),
    "floormod": ("%", 10),
}
_LOGICAL = {"or": ("or", 1), "and": ("and", 2)}
_NOT, _COMPARISON, _PREFIX, _ATOM = 3, 4, 11, 12
_REDUCTIONS = {"add": "sum", "mul": "prod", "and": "all", "or": "any"}

# Longer text gets a name. That keeps the output linear in the number of nodes, however they are shared.
_LONGEST_REPEATED = 40
_LONGEST_LINE = 400


class _Printer:
    """The text of some expressions, with `definitions` for the parts that were given a name."""

    def __init__(self, roots: Sequence[Expr]) -> None:
        self.definitions: list[str] = []
        self._texts: dict[Expr, tuple[str, int]] = {}
        order = postorder(roots)
        uses = Counter(arg for expr in order if expr.op != "axis" for arg in expr.args)
        for expr in order:
            text, precedence = self._render(expr)
            longest = _LONGEST_REPEATED if uses[expr] > 1 else _LONGEST_LINE
            if uses[expr] and expr.op not in SYMBOLS and len(text) > longest:
                name = f"%{len(self.definitions)}"
                self.definitions.append(f"{name} = {text}")
                text, precedence = name, _ATOM
            self._texts[expr] = text, precedence

    def text(self, expr: Expr, precedence: int = 0) -> str:
        text, own = self._texts[expr]
        return text if own >= precedence else f"({text})"

    def texts(self, exprs: Iterable[Expr]) -> str:
        return ", ".join(map(self.text, exprs))

    def _render(self, expr: Expr) -> tuple[str, int]:
        op, args = expr.op, expr.args
        if op == "const":
            return _format_constant(expr), _ATOM
        if op in SYMBOLS:
            return str(expr.value), _ATOM
        if op == "size":
            return f"({expr.value})", _ATOM
        if op == "load":
            return f"{expr.value.name}[{self.texts(args) or '()'}]", _ATOM
        if op in _INFIX:
            symbol, level = _LOGICAL[op] if expr.dtype == dtypes.BOOL and op in _LOGICAL else _INFIX[op]
            left = self.text(args[0], level + (level == _COMPARISON))
            return f"{left} {symbol} {self.text(args[1], level + 1)}", level
        if op == "not" and expr.dtype == dtypes.BOOL:
            return f"not {self.text(args[0], _NOT)}", _NOT
        if op in ("neg", "not"):
            return ("-" if op == "neg" else "~") + self.text(args[0], _ATOM), _PREFIX
        name = {"cast": expr.dtype, "reinterpret": f"reinterpret_{expr.dtype}", "if": "if_then_else"}.get(op, op)
        return f"{name}({self.texts(args)})", _ATOM


def _format_constant(expr: Expr) -> str:
    if expr.dtype in dtypes.FLOATS and expr.dtype != "float64":
        return str(np.float32(expr.value))  # the shortest text that gives this float32
    return str(expr.value)


def format_expr(expr: Expr) -> str:
    printer = _Printer([expr])
    suffix = f" where {'; '.join(printer.definitions)}" if printer.definitions else ""
    return printer.text(expr) + suffix


def format_type(buffer: Buffer) -> str:
    return f"{buffer.dtype}[{', '.join(map(format_expr, buffer.shape))}]"


def _format_ranges(axes: Sequence[Expr]) -> str:
    return ", ".join(f"{axis.value} < {format_expr(axis.extent)}" for axis in axes)


def format_stage(stage: Stage) -> str:
    types = ", ".join(f"{buffer.name}: {format_type(buffer)}" for buffer in stage.outputs)
    element = ", ".join(axis.value for axis in stage.axes) or "()"
    targets = ", ".join(f"{buffer.name}[{element}]" for buffer in stage.outputs)
    reduction = stage.reduction
    if reduction is None:
        printer = _Printer(stage.values)
        lines = [f"{targets} = {printer.texts(stage.values)}"]
    elif reduction.sorts:
        printer = _Printer(stage.values)
        order = f"argsort({printer.texts(stage.values)} for {_format_ranges(reduction.axes)})"
        lines = [f"{targets} = {order}[{stage.axes[-1].value}]"]
    elif reduction.solves:
        printer = _Printer(stage.values)
        lines = [f"{targets} = solve_lower({printer.texts(stage.values)} for {_format_ranges(reduction.axes)})"]
    else:
        combiner = reduction.combiner
        ops = combiner.simple_ops
        printer = _Printer([*stage.values, *reduction.initial, reduction.where, *(() if ops else combiner.results)])
        kind = "reduce" if combiner.associative else "fold"
        name = "_".join(_REDUCTIONS.get(op, op) for op in ops) if ops else kind
        name = f"coarse_{name}" if reduction.is_coarse else name
        name = f"distinct_{name}" if reduction.has_distinct_places else name
        where = "" if reduction.where is TRUE else f" if {printer.text(reduction.where)}"
        domain = f"for {_format_ranges(reduction.axes)}{where}"
        lines = [f"{targets} = {name}({printer.texts(stage.values)} {domain}) from {printer.texts(reduction.initial)}"]
        if not ops:
            slots = ", ".join(slot.value for slot in combiner.running + combiner.incoming)
            lines.append(f"{kind}({slots}) = {printer.texts(combiner.results)}")
    return "\n    ".join([f"stage {stage.name} -> {types}", *printer.definitions, *lines])


def _format_parameter(parameter: Parameter) -> str:
    if parameter.scalar:
        return f"{parameter.name}: {'size' if parameter.scalar.op == 'dim' else parameter.scalar.dtype}"
    buffers = [buffer for buffer in (parameter.input, parameter.output) if buffer]
    direction = ("in" if parameter.input else "") + ("out" if parameter.output else "")
    names = " -> ".join(buffer.name for buffer in buffers)
    alias = "" if names == parameter.name else f" as {names}"
    return f"{direction} {parameter.name}: {format_type(buffers[0])}{alias}"


def format_function(function: Function) -> str:
    header = f"function {function.name}({', '.join(map(_format_parameter, function.parameters))})"
    return "\n  ".join([header, *(format_stage(stage).replace("\n    ", "\n      ") for stage in function.stages)])
