"""A run of nodes that become one lightsched function."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from itertools import filterfalse
from typing import Any

import attrs
import torch
from torch.fx import Node

from lightsched import te
from lightsched.frontend.builder import sizes
from lightsched.frontend.builder.tensor import Tensor
from lightsched.frontend.names import Names
from lightsched.ir.expr import symbols_of
from lightsched.ir.function import Function, Module
from lightsched.pytorch.dynamo.compiled import CompiledRegion, Result
from lightsched.pytorch.fakes import SYMBOLIC, Unsupported, dtype_name, fake_of, is_dense, is_host_scalar, memory_order
from lightsched.pytorch.lowering.arrays import Array, copied
from lightsched.pytorch.lowering.graph import GraphLowering
from lightsched.pytorch.options import Options
from lightsched.pytorch.passes.mutations import is_mutation
from lightsched.pytorch.symbols import Symbols
from lightsched.runtime.sizes import from_expr

_NUMBER_TYPES = {torch.SymInt: "int64", torch.SymFloat: "float64", torch.SymBool: "bool"}


class GraphRegion(GraphLowering):
    """`views` are the nodes of the graph that every reader lowers again, so that no view is ever stored."""

    def __init__(self, symbols: Symbols, views: Collection[Node], name_of: Callable[[Node], str]) -> None:
        super().__init__(symbols, Names(symbols.sources))
        self._views, self._name_of = views, name_of
        self._inputs: dict[str, Node] = {}
        self._orders: dict[str, tuple[int, ...]] = {}  # of the inputs that are arrays
        self.members: dict[Node, None] = {}

    def try_mutation(self, node: Node) -> bool:
        """Take on the write to an input, if the region computes its value."""
        target, source = node.args[:2]
        if source not in self.members and source not in self._views:
            return False
        try:
            old, new = self.value_of(target), self.value_of(source)  # type: ignore[arg-type]
        except Unsupported:
            return False
        self.values[node] = copied(new, old.shape, old.dtype, old.order, node.name)
        self.members[node] = None
        return True

    def value_of(self, node: Node) -> Any:
        if node not in self.values:
            self.values[node] = self.lowered(node) if node in self._views else self._take(node)
        return self.values[node]

    def _take(self, node: Node) -> Any:
        """A value from outside the region."""
        if (number := self.known_number(fake := fake_of(node))) is not None:
            return number
        name = self.names.claim(self._name_of(node))
        self._inputs[name] = node
        if isinstance(fake, SYMBOLIC):
            self.parameters[name] = te.scalar(name, _NUMBER_TYPES[type(fake)])
            return self.parameters[name]
        if not isinstance(fake, torch.Tensor) or fake.layout != torch.strided:
            raise Unsupported("of something other than a strided tensor")
        if is_host_scalar(fake):
            self.parameters[name] = scalar = te.scalar(name, dtype_name(fake.dtype))
            return Array.row_major(te.compute((), lambda: scalar, f"{name}_value"))
        self._orders[name] = memory_order(fake)
        return self.placeholder(name, fake, self._orders[name])

    def finish(self, outputs: Sequence[Node], name: str, options: Options) -> tuple[CompiledRegion, list[Node]]:
        """The callable that gives `outputs` and makes the checks, and the nodes that it takes."""
        input_names = {node: name for name, node in self._inputs.items()}
        made: dict[Node, tuple[str, Result | None]] = {}
        for node in filter(is_mutation, outputs):
            updated, new = input_names[node.all_input_nodes[0]], self.values[node]
            self.parameters[updated] = self.parameters[updated], self.stored(new, new, new.order, node.name)
            made[node] = updated, None
        for node in filterfalse(is_mutation, outputs):
            tensor = self._output(node)
            self.parameters[fresh := self.names.claim(tensor.name)] = tensor
            made[node] = fresh, self._result(tensor, fake_of(node))
        results = dict(made[node] for node in outputs)
        if not outputs:  # a function must have one
            spare = self.names.claim("checked")
            self.parameters[spare] = te.compute((), lambda: te.const(True, "bool"), spare)
            results[spare] = Result(torch.bool, fake_of(next(iter(self.checks)).args[0]).device, (), (), ())
        function = _without_unused_inputs(self.function(name))
        orders = {p.name: self._orders.get(p.name) for p in function.parameters if p.name in self._inputs}
        return CompiledRegion(Module((function,)), orders, results, options), [self._inputs[each] for each in orders]

    def _output(self, node: Node) -> Tensor:
        """A stage whose memory, read with the fake tensor's strides, is the node's value."""
        array, order = self.values[node], memory_order(fake_of(node))
        *_, root = array.lineage()
        if array.is_row_major and root.is_row_major and order == array.order and not root.is_input:
            array, order = root, root.order  # a reshape moves nothing
        significant = [d for d in order if not sizes.same(array.shape[d], 1)]
        is_in_order = significant == [d for d in array.order if d in significant]
        return self.stored(array, array, array.order if is_in_order else order, node.name)

    def _result(self, tensor: Tensor, fake: torch.Tensor) -> Result:
        shape, order = self.symbols.shape(fake.shape), memory_order(fake)
        strides = [sizes.product([shape[e] for e in order[order.index(d) + 1 :]]) for d in range(fake.ndim)]
        if is_dense(fake):  # then only the strides of dimensions of size 1 may differ from those
            strides = [*map(self.symbols.size_or, fake.stride(), strides)]
        described = (tuple(from_expr(sizes.extent_of(n)) for n in part) for part in (tensor.shape, shape, strides))
        return Result(fake.dtype, fake.device, *described)


def _without_unused_inputs(function: Function) -> Function:
    used: set[Any] = {buffer for stage in function.stages for buffer in stage.reads}
    used.update(symbol for stage in function.stages for expr in stage.expressions for symbol in symbols_of(expr))
    kept = (p for p in function.parameters if p.output or (p.input or p.scalar) in used)
    return attrs.evolve(function, parameters=tuple(kept))
