"""The verifier. Every later pass relies on what it checks, and checks none of it again."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from lightsched.analysis.index.overruns import find_overrun
from lightsched.errors import Error
from lightsched.ir import limits
from lightsched.ir.dtypes import BOOL, FLOATS, INDEX, INTEGERS, STORABLE
from lightsched.ir.expr import (
    ARITHMETIC,
    BIT_COUNTS,
    COMPARISONS,
    MATH,
    SYMBOLS,
    Buffer,
    Expr,
    const,
    if_then_else,
    symbols_of,
)
from lightsched.ir.function import Function, Module, Reduction, Stage
from lightsched.ir.printer import format_expr
from lightsched.ir.traverse import postorder

_NUMBERS = frozenset((*INTEGERS, *FLOATS))
# The types that an operation's operands may have.
_OPERAND_TYPES: dict[str, frozenset[str]] = {
    **dict.fromkeys(("add", "sub", "mul", "min", "max", "lt", "le", "neg", "abs"), _NUMBERS | {INDEX}),
    **dict.fromkeys(("floordiv", "floormod", "truncdiv", "truncmod"), frozenset((*INTEGERS, INDEX))),
    **dict.fromkeys(("and", "or", "xor", "not"), frozenset((*INTEGERS, BOOL))),
    **dict.fromkeys(("shl", "shr", *BIT_COUNTS), frozenset(INTEGERS)),
    **dict.fromkeys(("div", *MATH), frozenset(FLOATS)),
    **dict.fromkeys(("eq", "ne"), _NUMBERS | {INDEX, BOOL}),
}
_MAX_SIZE_NODES = 1000  # of a size written out as a tree, which is how the runtime stores it


def verified(functions: Iterable[Function]) -> Module:
    """A module of these functions, or an Error that names the first fault."""
    module = Module(tuple(functions))
    if (name := _first_repeat(function.name for function in module.functions)) is not None:
        raise Error(f"two functions are named {name!r}")
    for function in module.functions:
        verify(function)
    return module


def verify(function: Function, checks_bounds: bool = True) -> None:
    try:
        _verify(function, checks_bounds)
    except Error as error:
        raise Error(error.cause, error.location or function.location) from None


def _verify(function: Function, checks_bounds: bool) -> None:
    check_stages(len(function.stages))
    if not function.outputs:
        raise Error(f"{function.name} writes none of its parameters, so it has no output")
    buffers = [*function.inputs, *(buffer for stage in function.stages for buffer in stage.outputs)]
    for kind, named in (("parameters", function.parameters), ("buffers", buffers)):
        if (name := _first_repeat(thing.name for thing in named)) is not None:
            raise Error(f"{function.name} has two {kind} named {name!r}")
    for buffer in function.inputs:
        check_buffer(buffer)
    defined = set(function.inputs)
    scalars = {parameter.scalar for parameter in function.parameters if parameter.scalar}
    for stage in function.stages:
        try:
            _verify_stage(stage, defined, scalars)
            if checks_bounds:
                check_bounds(stage)
        except Error as error:
            raise Error(f"in {stage.name!r}: {error.cause}", stage.location) from None
        defined.update(stage.outputs)
    defined.difference_update(function.inputs)
    for buffer in function.outputs:
        if buffer not in defined:
            raise Error(f"no stage defines the output {buffer.name!r}")


def _first_repeat(names: Iterable[str]) -> str | None:
    seen = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None


def check_buffer(buffer: Buffer) -> None:
    if buffer.dtype not in STORABLE:
        raise Error(f"{buffer.name!r} cannot hold {buffer.dtype}")
    if len(buffer.shape) > limits.MAX_RANK:
        raise Error(f"{buffer.name!r} has {len(buffer.shape)} dimensions; the limit is {limits.MAX_RANK}")
    for extent in buffer.shape:
        if extent.op not in ("const", "dim"):
            _check_size(extent, buffer.name)
        elif extent.op == "const" and extent.value < 0:
            raise Error(f"{buffer.name!r} has the negative size {extent.value}")
    if math.prod(extent.value or 1 for extent in buffer.shape if extent.op == "const") > limits.MAX_ELEMENTS:
        raise Error(f"{buffer.name!r} has more than {limits.MAX_ELEMENTS:,} elements, which is the limit")


def _check_size(extent: Expr, name: str) -> None:
    nodes: dict[Expr, int] = {}
    for expr in postorder([extent]):
        if expr.dtype not in (INDEX, BOOL) or expr.op in ("axis", "scalar", "slot", "load", "cast"):
            cause = f"may only do integer arithmetic on sizes, but has `{format_expr(expr)}`"
            raise Error(f"the shape of {name!r} {cause}")
        nodes[expr] = 1 + sum(nodes[arg] for arg in expr.args)
        if nodes[expr] > _MAX_SIZE_NODES:
            raise Error(f"a size of {name!r} has more than {_MAX_SIZE_NODES} terms, which is the limit")
    check_nesting([extent])


def check_operations(count: int) -> None:
    if count > limits.MAX_STAGE_NODES:
        raise Error(f"the expression has more than {limits.MAX_STAGE_NODES} operations, which is the limit")


def check_stages(count: int) -> None:
    if count > limits.MAX_STAGES:
        raise Error(f"the function has more than {limits.MAX_STAGES} stages, which is the limit")


def check_nesting(roots: Sequence[Expr]) -> list[Expr]:
    """Refuse expressions that are too deep or too large, and return their nodes in postorder."""
    order = postorder(roots)
    check_operations(len(order))
    if len(order) > limits.MAX_DEPTH and max(depths(order).values()) > limits.MAX_DEPTH:
        raise Error(f"the expression is nested more than {limits.MAX_DEPTH} deep, which is the limit")
    return order


def depths(order: Sequence[Expr]) -> dict[Expr, int]:
    depth: dict[Expr, int] = {}
    for expr in order:
        depth[expr] = 1 + max([depth.get(arg, 0) for arg in expr.args], default=0)
    return depth


def _verify_stage(stage: Stage, defined: set[Buffer], scalars: set[Expr]) -> None:
    reduction = stage.reduction
    axes = stage.axes + (reduction.axes if reduction else ())
    for buffer in stage.outputs:
        check_buffer(buffer)
        if buffer.shape != tuple(axis.extent for axis in stage.axes):
            raise Error(f"the axes do not span the shape of {buffer.name!r}")
    if len(axes) > limits.MAX_LOOPS:
        raise Error(f"it has {len(axes)} axes; the limit is {limits.MAX_LOOPS}")
    if (name := _first_repeat(axis.value for axis in axes)) is not None:
        raise Error(f"two axes are named {name!r}")
    for expr in check_nesting(stage.expressions):
        _check_node(expr)
    for buffer in stage.reads:
        if buffer not in defined:
            raise Error(f"{buffer.name!r} is read before anything is written to it")
    _check_scope(stage.values, axes, scalars)
    if reduction is not None:
        _verify_reduction(stage, reduction, scalars)
    elif len(stage.outputs) != 1 or _types(stage.values) != _types(stage.outputs):
        raise Error("the value does not have the type of the output")


def _types(things: Iterable[Expr | Buffer]) -> list[str]:
    return [thing.dtype for thing in things]


def _verify_reduction(stage: Stage, reduction: Reduction, scalars: set[Expr]) -> None:
    combiner = reduction.combiner
    _check_scope([*reduction.initial, *(axis.extent for axis in reduction.axes)], stage.axes, scalars)
    _check_scope([reduction.where], stage.axes + reduction.axes, scalars)
    _check_scope(combiner.results, combiner.running + combiner.incoming, scalars)
    for expr in check_nesting(combiner.results):
        _check_node(expr)
        if expr.op == "load":
            raise Error("a reduction's combiner may not read a buffer")
    like_outputs = [reduction.initial, combiner.running, combiner.results]
    if combiner.associative:
        like_outputs.append(combiner.incoming)
    if any(_types(part) != _types(stage.outputs) for part in like_outputs):
        raise Error("the reduction does not have the types of the outputs")
    if _types(combiner.incoming) != _types(stage.values) or reduction.where.dtype != BOOL:
        raise Error("the values do not have the types that the reduction takes")
    if reduction.sorts and (not stage.axes or stage.axes[-1] in symbols_of(stage.values[0])):
        raise Error("a sort needs a last axis for the positions, which its key may not mention")
    if reduction.solves and (len(stage.axes) < 2 or stage.axes[-1] in symbols_of(stage.values[0])):
        raise Error("a solve needs axes for its rows and columns, and its matrix may not mention the columns")
    if math.prod(axis.extent.value or 1 for axis in reduction.axes if axis.extent.op == "const") > limits.MAX_ELEMENTS:
        raise Error(f"it reduces more than {limits.MAX_ELEMENTS:,} values, which is the limit")


def _check_scope(roots: Iterable[Expr], bound: Sequence[Expr], scalars: set[Expr]) -> None:
    for root in roots:
        for symbol in symbols_of(root):
            if symbol.op != "dim" and symbol not in bound and symbol not in scalars:
                raise Error(f"the {symbol.op} {symbol.value!r} is used where it has no value")


def _check_node(expr: Expr) -> None:
    op, args = expr.op, expr.args
    if op == "const" or op in SYMBOLS:
        return
    if op == "load":
        if len(args) != len(expr.value.shape):
            raise Error(f"{expr.value.name!r} has {len(expr.value.shape)} dimensions but is given {len(args)} indices")
        well_typed = all(arg.dtype == INDEX for arg in args)
    elif op in ("if", "select"):
        well_typed = _types(args) == [BOOL, expr.dtype, expr.dtype]
    elif op in ("cast", "reinterpret"):
        well_typed = len(args) == 1
    elif op in _OPERAND_TYPES:
        count = MATH.get(op, 2 if op in ARITHMETIC or op in COMPARISONS else 1)
        operand = args[0].dtype
        well_typed = operand in _OPERAND_TYPES[op] and _types(args) == [operand] * count
        well_typed = well_typed and expr.dtype == (BOOL if op in COMPARISONS else operand)
    else:
        raise Error(f"unknown operation {op!r}")
    if not well_typed:
        raise Error(f"{op} cannot take {', '.join(_types(args))}")


def check_bounds(stage: Stage) -> None:
    reduction = stage.reduction
    if reduction is None:
        overrun = find_overrun(stage.axes, stage.values)
    else:
        roots = [if_then_else(reduction.where, value, const(0, value.dtype)) for value in stage.values]
        if any(expr.op in ("if", "select") for expr in postorder(reduction.combiner.results)):
            roots = []  # the combiner decides which values are read
        axes = stage.axes + reduction.axes
        overrun = find_overrun(axes, [*roots, reduction.where]) or find_overrun(stage.axes, reduction.initial)
    if overrun is not None:
        raise Error(overrun)
