"""A run of nodes that become one lightsched function."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch.fx import Node

from lightsched import te
from lightsched.analysis.verify import verify
from lightsched.frontend.builder import sizes
from lightsched.frontend.builder.assembly import assemble
from lightsched.frontend.builder.tensor import Tensor
from lightsched.frontend.names import Names
from lightsched.ir.expr import symbols_of
from lightsched.ir.function import Function, Module
from lightsched.pytorch.dynamo.compiled import CompiledRegion, Result
from lightsched.pytorch.fakes import SYMBOLIC, Unsupported, dtype_name, fake_of, is_dense, is_host_scalar, memory_order
from lightsched.pytorch.lowering.arrays import Array, copied
from lightsched.pytorch.lowering.checks import Checked
from lightsched.pytorch.lowering.node import lower
from lightsched.pytorch.options import Options
from lightsched.pytorch.passes.mutations import is_mutation
from lightsched.pytorch.symbols import Symbols
from lightsched.runtime.sizes import from_expr

_NUMBER_TYPES = {torch.SymInt: "int64", torch.SymFloat: "float64", torch.SymBool: "bool"}


@attrs.frozen
class _Input:
    node: Node
    parameter: Any  # a placeholder or a scalar
    order: tuple[int, ...] | None = None  # of a placeholder


class GraphRegion:
    """`views` are the nodes of the graph that every reader lowers again, so that no view is ever stored."""

    def __init__(self, symbols: Symbols, views: Collection[Node], name_of: Callable[[Node], str]) -> None:
        self._symbols, self._views, self._name_of = symbols, views, name_of
        self._values: dict[Node, Any] = {}
        self._inputs: dict[str, _Input] = {}
        self._names = Names(symbols.sources)
        self.members: dict[Node, None] = {}

    def lower(self, node: Node) -> None:
        if node.target is operator.getitem:
            self._values[node] = self._value_of(node.all_input_nodes[0])[node.args[1]]
        else:
            self._values[node] = lower(node, self._symbols, self._value_of)

    def try_mutation(self, node: Node) -> bool:
        """Take on the write to an input, if the region computes its value."""
        target, source = node.args[:2]
        if source not in self.members and source not in self._views:
            return False
        try:
            old, new = self._value_of(target), self._value_of(source)  # type: ignore[arg-type]
        except Unsupported:
            return False
        self._values[node] = copied(new, old.shape, old.dtype, old.order, node.name)
        self.members[node] = None
        return True

    def _value_of(self, node: Node) -> Any:
        if node not in self._values:
            if node in self._views:
                self.lower(node)
            else:
                self._values[node] = self._take(node)
        return self._values[node]

    def _take(self, node: Node) -> Any:
        """A value from outside the region."""
        fake = fake_of(node)
        if isinstance(fake, int | float):
            return fake
        if isinstance(fake, torch.SymInt) and (size := self._symbols.size_or(fake, None)) is not None:
            return size
        name = self._names.claim(self._name_of(node))
        if isinstance(fake, SYMBOLIC):
            self._inputs[name] = _Input(node, te.scalar(name, _NUMBER_TYPES[type(fake)]))
            return self._inputs[name].parameter
        if not isinstance(fake, torch.Tensor) or fake.layout != torch.strided:
            raise Unsupported("of something other than a strided tensor")
        if is_host_scalar(fake):
            scalar = te.scalar(name, dtype_name(fake.dtype))
            self._inputs[name] = _Input(node, scalar)
            return Array.row_major(te.compute((), lambda: scalar, f"{name}_value"))
        order, shape = memory_order(fake), self._symbols.shape(fake.shape)
        placeholder = te.placeholder([shape[d] for d in order], dtype_name(fake.dtype), name)
        self._inputs[name] = _Input(node, placeholder, order)
        return Array(placeholder, order)

    @property
    def checks(self) -> dict[Node, Checked]:
        return {node: value for node in self.members if isinstance(value := self._values[node], Checked)}

    def finish(self, outputs: Sequence[Node], name: str, options: Options) -> tuple[CompiledRegion, list[Node]]:
        """The callable that gives `outputs` and makes the checks, and the nodes that it takes."""
        stored: dict[Tensor, Node] = {}
        overwriting = [self._values[node].tensor for node in outputs if is_mutation(node)]
        for node in outputs:
            if not is_mutation(node):
                stored[self._stored(node, [*overwriting, *stored])] = node
        parameters = {name: each.parameter for name, each in self._inputs.items()}
        input_names = {each.node: name for name, each in self._inputs.items()}
        updated = {node: input_names[node.all_input_nodes[0]] for node in outputs if is_mutation(node)}
        parameters |= {name: (parameters[name], self._values[node].tensor) for node, name in updated.items()}
        fresh = {self._names.claim(tensor.name): tensor for tensor in stored}
        parameters |= fresh
        spare = None if outputs else self._names.claim("checked")  # a function must have an output
        parameters |= {spare: te.compute((), lambda: te.const(True, "bool"), spare)} if spare else {}
        function = assemble(parameters, name, [*self.checks.values()])
        # PyTorch's guards may allow only a few sizes, such as those with `n // 2 == 5`, which our search would miss.
        verify(function, checks_bounds=not function.dims)
        function = _without_unused_inputs(function)
        inputs: Mapping[str, _Input] = {
            p.name: self._inputs[p.name] for p in function.parameters if p.name not in fresh and p.name != spare
        }
        orders = {name: each.order for name, each in inputs.items()}
        made = {stored[tensor]: (name, self._result(tensor, fake_of(stored[tensor]))) for name, tensor in fresh.items()}
        results = dict(made.get(node) or (updated[node], None) for node in outputs)
        if spare:
            results[spare] = Result(torch.bool, fake_of(next(iter(self.checks)).args[0]).device, (), (), ())
        return CompiledRegion(Module((function,)), orders, results, options), [each.node for each in inputs.values()]

    def _stored(self, node: Node, taken: Collection[Tensor]) -> Tensor:
        """A stage of its own whose memory, read with the fake tensor's strides, is the node's value."""
        array, order = self._values[node], memory_order(fake_of(node))
        *_, root = array.lineage()
        if array.is_row_major and root.is_row_major and order == array.order and not root.is_input:
            array, order = root, root.order  # a reshape moves nothing
        significant = [d for d in order if not sizes.same(array.shape[d], 1)]
        is_in_order = significant == [d for d in array.order if d in significant]
        if is_in_order and not array.is_input and not any(array.tensor is other for other in taken):
            return array.tensor
        return copied(array, array.shape, array.dtype, order, node.name).tensor

    def _result(self, tensor: Tensor, fake: torch.Tensor) -> Result:
        shape, order = self._symbols.shape(fake.shape), memory_order(fake)
        strides = [sizes.product([shape[e] for e in order[order.index(d) + 1 :]]) for d in range(fake.ndim)]
        if is_dense(fake):  # then only the strides of dimensions of size 1 may differ from those
            strides = [*map(self._symbols.size_or, fake.stride(), strides)]
        described = (tuple(from_expr(sizes.extent_of(n)) for n in part) for part in (tensor.shape, shape, strides))
        return Result(fake.dtype, fake.device, *described)


def _without_unused_inputs(function: Function) -> Function:
    used: set[Any] = {buffer for stage in function.stages for buffer in stage.reads}
    used.update(symbol for stage in function.stages for expr in stage.expressions for symbol in symbols_of(expr))
    kept = (p for p in function.parameters if p.output or (p.input or p.scalar) in used)
    return attrs.evolve(function, parameters=tuple(kept))
