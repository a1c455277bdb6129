"""The sizes of an ExportedProgram: their names, the conditions under which it was traced, and arithmetic on them."""

from __future__ import annotations

import ast
import contextlib
import math
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import keystr, tree_flatten_with_path
from torch.utils._sympy.printers import PythonPrinter

from lightsched import te
from lightsched.analysis.index.simplify import simplify
from lightsched.errors import Error
from lightsched.frontend.names import Names
from lightsched.frontend.tvmscript.expressions import Expressions, default_scope
from lightsched.frontend.value import Value, as_condition, as_value, cast
from lightsched.ir.expr import MAX_DIM, TRUE, Expr
from lightsched.pytorch.export import small_sizes
from lightsched.pytorch.fakes import Unsupported, fake_of
from lightsched.pytorch.lowering.table import aten
from lightsched.pytorch.symbols import Symbols

_SOURCE = re.compile(r"L(?:\['[^']*'\]|\[\d+\]|\.(?!size\()\w+)+(?:\.size\(\)\[\d+\])?")
_ITEM_OF_ARGUMENT = re.compile(r"^L\['(\w+)'\]\[(\d+|'[^']*')\]")
_ABOUT_MEMORY = re.compile(r"\.(?:stride|storage_offset)\(")  # our arrays are dense, whatever was traced
_NOT_ON_INTEGERS = re.compile(r"[^/]/[^/]|\d\.|math\.|float|round")
_ASSUMED_LEAST = 2  # tracing assumes this of every size, and PyTorch then lets 0 and 1 pass


def _user_inputs(program: ExportedProgram) -> list[Node]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def _arguments(program: ExportedProgram) -> dict[str, Any]:
    """The inputs by argument, nested as in a call. Export names those of `*rest` as `rest_0` and so on."""
    args, kwargs = program.call_spec.in_spec.unflatten([*map(fake_of, _user_inputs(program))])
    names = getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or ()
    return dict(zip(names, args, strict=False)) | kwargs


def _sources(program: ExportedProgram) -> list[str]:
    """Each input as a guard would write it, if every argument had a name of its own."""
    arguments = _arguments(program)
    sources = {id(leaf): f"L{keystr(path)}" for path, leaf in tree_flatten_with_path(arguments)[0]}
    return [sources.get(id(fake_of(node)), "") for node in _user_inputs(program)]


def _respelling(program: ExportedProgram) -> Callable[[str], str]:
    """From a source in a guard to that of `_sources`. They differ for `*args`, `**kwargs` and `strict=True`."""
    arguments, sources = _arguments(program), _sources(program)

    def respell(found: re.Match[str]) -> str:
        name, key = found.groups()
        if name in arguments:
            return found[0]
        if not key.isdigit():
            return f"L[{key}]"
        return sources[int(key)] if name == "flat_args" else f"L['{name}_{key}']"

    return lambda source: _ITEM_OF_ARGUMENT.sub(respell, source)


def _input_sizes(program: ExportedProgram) -> Iterator[tuple[str, str, Any]]:
    """Each integer among the inputs and their shapes: a name for it, its source, and the integer."""
    for node, source in zip(_user_inputs(program), _sources(program), strict=True):
        if isinstance(fake := fake_of(node), torch.Tensor):
            yield from ((f"{node.name}_{d}", f"{source}.size()[{d}]", size) for d, size in enumerate(fake.shape))
        elif isinstance(fake, int | torch.SymInt):
            yield node.name, source, fake


@contextlib.contextmanager
def ranges_of_symbols_only(exported: ExportedProgram) -> Iterator[None]:
    """`torch.export.load` lists a derived size such as `2*n` among the symbols, and decomposing then fails on it."""
    traced = _traced_sizes(exported)
    ranges = traced[0].node.shape_env.var_to_range if traced else {}
    derived = {size: ranges.pop(size) for size in list(ranges) if not size.is_Symbol}
    try:
        yield
    finally:
        ranges.update(derived)


def _traced_sizes(exported: ExportedProgram) -> list[Any]:
    fakes = (fake_of(node) for node in _user_inputs(exported))
    return [n for fake in fakes for n in getattr(fake, "shape", [fake]) if isinstance(n, torch.SymInt)]


def name_sizes(exported: ExportedProgram, program: ExportedProgram, symbols: Symbols) -> None:
    """Give each symbol the name of the user's `Dim`, or else one such as `x_0` after the first place that has it."""
    traced = _traced_sizes(exported)
    dims: dict[str, str] = traced[0].node.shape_env.source_name_to_debug_name if traced else {}
    given = dict(zip(map(_respelling(program), dims), dims.values(), strict=True))
    names = Names(node.name for node in _user_inputs(program) if isinstance(fake_of(node), torch.Tensor))
    symbolic = [each for each in _input_sizes(program) if isinstance(each[2], torch.SymInt)]
    for name, source, size in sorted(symbolic, key=lambda each: not each[2].node.expr.is_Symbol):
        for symbol in sorted(size.node.expr.free_symbols, key=str):
            if not symbols.knows(symbol):
                words = re.findall(r"[^\W\d]\w*", given.get(source, ""))  # a derived Dim is named `2*n + 1`
                symbols.define(symbol, names.claim(words[0] if len(words) == 1 else name))


def requirements(exported: ExportedProgram, program: ExportedProgram, symbols: Symbols) -> tuple[Expr, ...]:
    """What must hold of the sizes for the graph to be the model's. PyTorch checks most of it at each call."""
    scope: dict[str, Any] = {}
    variables: dict[str, str] = {}
    conditions: list[Any] = []
    for number, (_, source, size) in enumerate(_input_sizes(program)):
        variables[source], scope[f"size{number}"] = f"size{number}", symbols.size(size)
        if isinstance(size, torch.SymInt):
            scope |= {symbol.name: symbols.expression(symbol) for symbol in size.node.expr.free_symbols}
    for (_, _, traced), (_, _, size) in zip(_input_sizes(exported), _input_sizes(program), strict=True):
        if isinstance(traced, torch.SymInt) and (limits := exported.range_constraints.get(traced.node.expr)):
            value = as_value(symbols.size(size))
            conditions += [value >= int(limits.lower)] if limits.lower > _ASSUMED_LEAST else []
            conditions += [value <= int(limits.upper)] if limits.upper < MAX_DIM else []
    checks = (
        fake_of(node.args[0])
        for node in program.graph.find_nodes(op="call_function", target=aten._assert_scalar.default)
    )
    asserted = (check.node.expr for check in checks if isinstance(check, torch.SymBool))
    texts = [PythonPrinter().doprint(expr) for expr in asserted if all(s.name in scope for s in expr.free_symbols)]
    texts += [guard for each in (exported, program) for guard in each._guards_code if not _ABOUT_MEMORY.search(guard)]
    reader, respelled = Expressions("", default_scope().new_child(scope)), _respelling(program)
    for text in dict.fromkeys(texts):
        code = _SOURCE.sub(lambda found: variables.get(respelled(found[0]), found[0]), text)
        try:
            if _NOT_ON_INTEGERS.search(code):
                raise Error("it is not integer arithmetic")
            conditions.append(reader.evaluate(ast.parse(code, mode="eval").body))
        except Error as error:
            raise Error(
                f"the program holds only where `{text}`, which a call could not check ({error.cause}); "
                "export it with those sizes static"
            ) from None
    stated = [expr for expr in map(as_condition, conditions) if simplify(expr) is not TRUE]
    return tuple(dict.fromkeys([*stated, *small_sizes.exclusions(exported, symbols, stated)]))


def _as_float(number: Any) -> Value:
    return cast(as_value(number, "float64"), "float64")


# Python's arithmetic, as a model does it on sizes: `x / math.sqrt(x.shape[-1])`.
_NUMBER_OPERATIONS: dict[Any, Callable[..., Any]] = {
    **{op: op for op in (operator.add, operator.sub, operator.mul, operator.neg, operator.abs)},
    **{op: op for op in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)},
    operator.truediv: lambda a, b: _as_float(a) / _as_float(b),
    operator.pow: lambda a, b: _as_float(a) ** _as_float(b),
    math.pow: lambda a, b: _as_float(a) ** _as_float(b),
    torch.sym_float: _as_float,
    torch.sym_sqrt: lambda a: te.sqrt(_as_float(a)),
    torch.sym_max: te.maximum,
    torch.sym_min: te.minimum,
    torch.sym_int: lambda a: cast(a, "int64"),
    math.trunc: lambda a: cast(a, "int64"),
    math.floor: lambda a: cast(te.floor(_as_float(a)), "int64"),
    math.ceil: lambda a: cast(te.ceil(_as_float(a)), "int64"),
}


def compute_number(node: Node, value_of: Callable[[Node], Any]) -> Any:
    """A number that the backend would leave to the host, as a value that kernels compute."""
    if node.target not in _NUMBER_OPERATIONS:
        raise Unsupported
    operands: Any = map_arg(node.args, value_of)
    if isinstance(fake_of(node), torch.SymFloat) or any(isinstance(operand, float) for operand in operands):
        operands = map(_as_float, operands)
    return _NUMBER_OPERATIONS[node.target](*operands)
