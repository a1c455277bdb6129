"""From the nodes of an ATen graph to a function, for `torch.compile` and `torch.export` alike."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from lightsched import ops, te
from lightsched.analysis.verify import verify
from lightsched.errors import Error
from lightsched.frontend.builder.assembly import assemble
from lightsched.frontend.builder.tensor import Tensor
from lightsched.frontend.names import Names
from lightsched.ir.function import Function
from lightsched.pytorch.fakes import Unsupported, dtype_name, fake_of, memory_order
from lightsched.pytorch.lowering import (
    attention,
    bit_casts,
    contractions,
    gradients,
    pointwise,
    quantised,
    reductions,
    scatters,
    views,
)
from lightsched.pytorch.lowering.arrays import Array, copied, is_empty, laid_out, same_shape
from lightsched.pytorch.lowering.backward_decompositions import SAVING_LESS
from lightsched.pytorch.lowering.checks import Checked, with_index_checks
from lightsched.pytorch.lowering.decompositions import decompositions_except
from lightsched.pytorch.lowering.minifloats import own_lowering
from lightsched.pytorch.lowering.table import LOWERINGS, Call, arguments_of, aten
from lightsched.pytorch.names import stage_name
from lightsched.pytorch.symbols import Symbols

# Importing these fills the table.
_TABLES = (attention, bit_casts, contractions, gradients, pointwise, quantised, reductions, scatters, views)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = decompositions_except([*(each for each in LOWERINGS if not isinstance(each, str)), aten.polar.default])
    return with_index_checks(table, LOWERINGS) | SAVING_LESS


class GraphLowering:
    """Builds one function. A subclass chooses its nodes, and says in `value_of` what it takes from outside."""

    def __init__(self, symbols: Symbols, names: Names) -> None:
        self.symbols, self.names = symbols, names
        self.values: dict[Node, Any] = {}
        self.parameters: dict[str, Any] = {}  # as `te.function` takes them
        self._stored: set[Tensor] = set()

    def value_of(self, node: Node) -> Any:
        return self.values[node]

    def lowered(self, node: Node) -> Any:
        """A node's Array, a list with one for each of its results, or a `Checked`. Raises `Unsupported`."""
        if node.target is operator.getitem:
            return self.value_of(node.all_input_nodes[0])[node.args[1]]
        if (lowering := own_lowering(node) or LOWERINGS.get(node.target) or LOWERINGS.get(str(node.target))) is None:
            raise Unsupported
        call, fake = Call(node, stage_name(node), self.symbols), fake_of(node)
        try:
            positional, keywords = map_arg(arguments_of(node), self.value_of)
            if isinstance(fake, torch.Tensor) and is_empty(call.shape):
                return Array.row_major(ops.full(call.shape, 0, call.dtype, call.name))
            result = lowering(call, *positional, **keywords)
            if isinstance(result, Checked):
                return result
            if isinstance(fake, torch.Tensor):
                return _conform(result, fake, call)
            if any(user.users and result[user.args[1]] is None for user in node.users):
                raise Unsupported("with more than its first result used")
            return [None if part is None else _conform(part, fake[i], call) for i, part in enumerate(result)]
        except Error as error:  # the builder refuses what our operators do not cover
            raise Unsupported(error.cause) from None

    def known_number(self, fake: Any) -> Any:
        """A constant, or a formula over the dims. Otherwise None."""
        if isinstance(fake, torch.SymInt):
            return self.symbols.size_or(fake, None)
        return fake if isinstance(fake, int | float) else None

    def placeholder(self, name: str, fake: torch.Tensor, order: tuple[int, ...]) -> Array:
        """A new input like `fake`, with its dimensions stored in `order`."""
        shape = self.symbols.shape(fake.shape)
        self.parameters[name] = te.placeholder([shape[d] for d in order], dtype_name(fake.dtype), name)
        return Array(self.parameters[name], order)

    def stored(self, array: Array, like: Array | Tensor, order: Sequence[int], name: str) -> Tensor:
        """The array with the shape and type of `like`, in a stage that is no other parameter's."""
        fits = (array.order, array.dtype) == (tuple(order), like.dtype) and same_shape(array.shape, like.shape)
        if not fits or array.is_input or array.tensor in self._stored:
            array = copied(array, like.shape, like.dtype, order, name)
        self._stored.add(array.tensor)
        return array.tensor

    @property
    def checks(self) -> dict[Node, Checked]:
        return {node: value for node, value in self.values.items() if isinstance(value, Checked)}

    def function(self, name: str) -> Function:
        function = assemble(self.parameters, name, [*self.checks.values()])
        # PyTorch's guards may allow only a few sizes, such as those with `n // 2 == 5`, which our search would miss.
        verify(function, checks_bounds=not function.dims)
        return function


def _conform(result: Array | Tensor, fake: torch.Tensor, call: Call) -> Array:
    """Give a result the fake tensor's layout and type, and its very expressions for the sizes."""
    shape, dtype, order = call.symbols.shape(fake.shape), dtype_name(fake.dtype), memory_order(fake)
    array = laid_out(Array.row_major(result), order) if isinstance(result, Tensor) else result
    if array.dtype == dtype and same_shape(array.shape, shape):
        return array
    return copied(array, shape, dtype, order, f"{call.name}_result")
