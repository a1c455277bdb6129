"""PyTorch's symbolic sizes as ours."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from lightsched import te
from lightsched.frontend import sizes
from lightsched.frontend.sizes import Shape, Size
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


class Symbols:
    """The symbols of one graph that are dims for us, and where a call finds the value of each."""

    def __init__(self, graph: Graph) -> None:
        extents: Iterable[Any] = (size for node in graph.nodes for fake in tensors_of(node) for size in fake.shape)
        # An integer that shapes nothing may be negative or huge, so it is passed as a scalar instead.
        self._in_shapes = {s for size in extents if isinstance(size, torch.SymInt) for s in size.node.expr.free_symbols}
        self._converted: dict[Any, Size] = {}
        self.sources: dict[str, tuple[Node, int | None]] = {}  # an integer, or a tensor and one of its dimensions

    def learn(self, node: Node) -> None:
        """Note the symbols that can be read off a value which PyTorch holds."""
        fake = fake_of(node)
        found: Iterable[tuple[Any, Any]] = enumerate(fake.shape) if isinstance(fake, torch.Tensor) else [(None, fake)]
        for dimension, size in found:
            if not isinstance(size, torch.SymInt) or size.node.expr not in self._in_shapes:
                continue
            if dimension is not None or statically_known_true(size >= 0):
                self.sources.setdefault(size.node.expr.name, (node, dimension))

    def size(self, size: int | torch.SymInt) -> Size:
        return size if isinstance(size, int) else self._convert(size.node.expr)

    def size_or(self, size: int | torch.SymInt, otherwise: Any) -> Size:
        try:
            return self.size(size)
        except Unsupported:
            return otherwise

    def shape(self, shape: Iterable[int | torch.SymInt]) -> Shape:
        return tuple(map(self.size, shape))

    def _convert(self, expr: Any) -> Size:
        if expr not in self._converted:
            self._converted[expr] = sizes.tidy(self._translate(expr))
        return self._converted[expr]

    def _translate(self, expr: Any) -> Size:
        kind = type(expr).__name__
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol and expr.name in self.sources:
            return te.var(expr.name)
        if kind in _OPERATIONS:
            return functools.reduce(_OPERATIONS[kind], map(self._convert, expr.args))
        if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] > 0:
            return sizes.product([self._convert(expr.args[0])] * int(expr.args[1]))
        raise Unsupported("with a size that depends on data" if free_unbacked_symbols(expr) else f"of size {expr}")
