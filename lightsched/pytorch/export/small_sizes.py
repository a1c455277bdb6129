"""The sizes 0 and 1 at which an exported graph is no longer the model.

Tracing takes every dynamic size to be at least 2, and records no condition for what it concludes from that: that
`squeeze` keeps the dimension, that `x[:2]` has two rows, that `x[1]` exists. So each operator is tried on meta tensors
at the small sizes, and those at which it fails or gives other shapes than the traced ones are excluded.
"""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from lightsched.frontend.value import as_condition, as_value
from lightsched.ir.expr import Expr, binary
from lightsched.pytorch.fakes import SYMBOLIC, fake_of, tensors_of, typical
from lightsched.pytorch.symbols import Symbols
from lightsched.runtime import sizes

_MOST_AT_ONCE = 4  # of an operator with more symbols than this, one at a time is made small

Point = dict[Any, int]  # values of PyTorch's symbols


def exclusions(exported: ExportedProgram, symbols: Symbols, stated: Sequence[Expr]) -> list[Expr]:
    """Conditions to add to the `stated` ones."""
    conditions, found = [*map(sizes.from_expr, stated)], []
    example = {symbol: value for symbol, value in _example(exported) if symbols.knows(symbol)}
    for node, free in _distinct_calls(exported) if example else ():
        if not free <= example.keys():
            continue  # it depends on data, and is refused
        large = {symbol: value for symbol, value in example.items() if symbol in free}
        dims = {symbol: as_value(symbols.expression(symbol)) for symbol in large}
        for small in _small_points(list(large)):
            point = large | small
            named = {dims[symbol].expr.value: value for symbol, value in point.items()}
            if not all(sizes.evaluate(each, named) for each in conditions if sizes.names_in(each) <= named.keys()):
                continue
            if not _is_as_traced(node, point) and _is_as_traced(node, large):  # some have no meta kernel
                differences = (as_condition(dims[symbol] != value) for symbol, value in small.items())
                found.append(functools.reduce(functools.partial(binary, "or"), differences))
                conditions.append(sizes.from_expr(found[-1]))
    return found


def _example(exported: ExportedProgram) -> Iterator[tuple[Any, int]]:
    """The value of each symbol in the call that was traced. An input's size is linear in its symbol."""
    for fake in map(fake_of, exported.graph.find_nodes(op="placeholder")):
        for size in getattr(fake, "shape", [fake]):
            if isinstance(size, torch.SymInt) and len(size.node.expr.free_symbols) == 1:
                (symbol,) = size.node.expr.free_symbols
                at_0, at_1 = (int(size.node.expr.subs(symbol, value)) for value in (0, 1))
                if at_0 != at_1:
                    yield symbol, max((typical(size) - at_0) // (at_1 - at_0), 2)


def _distinct_calls(exported: ExportedProgram) -> Iterator[tuple[Node, set[Any]]]:
    """One of each set of like calls, with the symbols that it depends on."""
    graphs = (module.graph for module in exported.graph_module.modules() if isinstance(module, GraphModule))
    seen = set()
    for node in (node for graph in graphs for node in graph.nodes):
        is_operator = isinstance(node.target, torch._ops.OpOverload)
        if not is_operator or torch.Tag.pointwise in node.target.tags or not tensors_of(node):
            continue
        arguments = map_aggregate((node.args, node.kwargs), lambda each: _described(fake_of(each)))
        if (key := (node.target, str(arguments))) not in seen:
            seen.add(key)
            numbers = tree_leaves((arguments, [[*result.shape] for result in tensors_of(node)]))
            yield node, {s for number in numbers if isinstance(number, SYMBOLIC) for s in number.node.expr.free_symbols}


def _described(fake: Any) -> Any:
    if not isinstance(fake, torch.Tensor):
        return fake
    return fake.dtype, [*fake.shape], [*fake.stride()] if fake.layout == torch.strided else None


def _small_points(free: Sequence[Any]) -> Iterator[Point]:
    """Those with the fewest symbols come first, since excluding one excludes all that contain it."""
    for count in range(1, len(free) + 1) if len(free) <= _MOST_AT_ONCE else [1]:
        for chosen in itertools.combinations(free, count):
            for values in itertools.product((0, 1), repeat=count):
                yield dict(zip(chosen, values, strict=True))


def _is_as_traced(node: Node, point: Point) -> bool:
    def concrete(argument: Any) -> Any:
        fake = fake_of(argument)
        if isinstance(fake, SYMBOLIC):
            return fake.node.pytype(fake.node.expr.xreplace(point))
        if isinstance(fake, torch.Tensor):
            shape, strides = ([*map(concrete, numbers)] for numbers in (fake.shape, fake.stride()))
            return torch.empty_strided(shape, strides, dtype=fake.dtype, device="meta")
        return torch.device("meta") if isinstance(fake, torch.device) else fake

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            args, kwargs = map_aggregate((node.args, node.kwargs), concrete)
            results = tree_leaves(node.target(*args, **kwargs))  # type: ignore[operator]
        shapes = [[*result.shape] for result in results if isinstance(result, torch.Tensor)]
        return shapes == [[*map(concrete, traced.shape)] for traced in tensors_of(node)]
    except Exception:  # PyTorch's checks of shapes raise errors of many types
        return False
