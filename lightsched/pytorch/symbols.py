"""PyTorch's symbolic sizes as ours."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from lightsched import te
from lightsched.frontend.builder import sizes
from lightsched.frontend.builder.sizes import Shape, Size
from lightsched.pytorch.fakes import Unsupported, fake_of, tensors_of

# By the name of the SymPy class. Each folds its arguments from the left.
_OPERATIONS: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": sizes.greatest,
    "Min": sizes.least,
}


@attrs.frozen
class Source:
    """Where a call finds a dim: the magnitude of an integer, or the length of one of a tensor's dimensions."""

    node: Node
    dimension: int | None

    def read(self, value: Any) -> int:
        return abs(value) if self.dimension is None else value.shape[self.dimension]


class Symbols:
    """The dims of one graph, and where a call finds the value of each.

    A dim stands for a symbol, or for a term that we have no integer formula for, such as `ceil(0.3 * n)`.
    The host computes those as the model wrote them, so they round as they do in eager.
    """

    def __init__(self, graph: Graph) -> None:
        extents: Iterable[Any] = (size for node in graph.nodes for fake in tensors_of(node) for size in fake.shape)
        expressions = {size.node.expr for size in extents if isinstance(size, torch.SymInt)}
        # An integer that shapes nothing may be huge, so it is passed as a scalar instead.
        self._in_shapes = {term for expr in expressions for term in (*_terms(expr), *expr.free_symbols)}
        self._converted: dict[Any, Size] = {}
        self.sources: dict[str, Source] = {}

    def awaits(self, size: Any) -> bool:
        """Whether a value would be a new dim."""
        if not isinstance(size, torch.SymInt):
            return False
        return size.node.expr in self._in_shapes and size.node.expr not in self._converted

    def learn(self, node: Node) -> None:
        """Note the dims that can be read off a value which PyTorch holds."""
        fake = fake_of(node)
        found: Iterable[tuple[Any, Any]] = enumerate(fake.shape) if isinstance(fake, torch.Tensor) else [(None, fake)]
        for dimension, size in found:
            if not self.awaits(size) or (sign := 1 if dimension is not None else _sign(size)) is None:
                continue
            expr = size.node.expr
            name = expr.name if expr.is_Symbol else f"size{len(self.sources)}"
            self.sources[name] = Source(node, dimension)
            self._converted[expr] = sizes.tidy(sign * te.var(name))

    def implied_by(self, known: Mapping[str, int]) -> dict[str, int]:
        """The dims that follow from those of another graph with the same symbols."""
        dims = {}
        for name, source in self.sources.items():
            fake = fake_of(source.node)
            expr = (fake if source.dimension is None else fake.shape[source.dimension]).node.expr
            value = expr.subs({symbol: known[symbol.name] for symbol in expr.free_symbols if symbol.name in known})
            if value.is_Integer:
                dims[name] = abs(int(value))
        return dims

    def knows(self, symbol: Any) -> bool:
        return symbol in self._converted

    def define(self, symbol: Any, name: str) -> None:
        """Make a dim of a symbol that the function's own parameters give."""
        self._converted[symbol] = te.var(name)

    def size(self, size: int | torch.SymInt) -> Size:
        return size if isinstance(size, int) else self.expression(size.node.expr)

    def size_or(self, size: int | torch.SymInt, otherwise: Any) -> Size:
        try:
            return self.size(size)
        except Unsupported:
            return otherwise

    def shape(self, shape: Iterable[int | torch.SymInt]) -> Shape:
        return tuple(map(self.size, shape))

    def expression(self, expr: Any) -> Size:
        if expr not in self._converted:
            self._converted[expr] = sizes.tidy(self._translate(expr))
        return self._converted[expr]

    def _translate(self, expr: Any) -> Size:
        kind = type(expr).__name__
        if expr.is_Integer:
            return int(expr)
        if kind in _OPERATIONS:
            return functools.reduce(_OPERATIONS[kind], map(self.expression, expr.args))
        if _is_power(expr):
            return sizes.product([self.expression(expr.args[0])] * int(expr.args[1]))
        raise Unsupported("with a size that depends on data" if free_unbacked_symbols(expr) else f"of size {expr}")


def _is_power(expr: Any) -> bool:
    return type(expr).__name__ in ("Pow", "PowByNatural") and expr.args[1].is_Integer and bool(expr.args[1] > 0)


def _terms(expr: Any) -> Iterator[Any]:
    """What is left of a size once it is taken apart at the operations that we have."""
    if type(expr).__name__ in _OPERATIONS or _is_power(expr):
        for argument in expr.args:
            yield from _terms(argument)
    elif not expr.is_Integer:
        yield expr


def _sign(number: Any) -> int | None:
    """No dim is negative, so this guards the sign unless it is known. It cannot if it depends on data."""
    if statically_known_true(number >= 0):
        return 1
    return None if free_unbacked_symbols(number) else 1 if number >= 0 else -1
