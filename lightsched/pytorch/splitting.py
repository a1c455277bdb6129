"""Splits an ATen graph into our regions and the nodes that stay in PyTorch.

A region ends only where PyTorch needs one of its values. Views and arithmetic on sizes belong to no
side: whoever reads one computes it. So a view is never stored, and outputs alias as they do in eager.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from lightsched.frontend import sizes
from lightsched.pytorch.compiled import CompiledRegion
from lightsched.pytorch.fakes import SYMBOLIC, Unsupported, fake_of, is_host_scalar, tensors_of
from lightsched.pytorch.names import stage_name
from lightsched.pytorch.options import Options
from lightsched.pytorch.region import Region
from lightsched.pytorch.symbols import Symbols
from lightsched.pytorch.table import aten
from lightsched.runtime.sizes import Size, evaluate, from_expr, names_in

_SIZE_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default)


class Split:
    """`module` runs the graph, `regions` are its lightsched functions, and `lacking` says what we could not lower."""

    def __init__(self, source: GraphModule, input_names: Sequence[str], options: Options) -> None:
        nodes = list(source.graph.nodes)
        devices = [fake.device for node in nodes for fake in tensors_of(node)]
        self.device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        self.symbols = Symbols(source.graph)
        self.lacking: dict[str, None] = {}
        self._input_names = input_names
        self._lowered: set[Node] = set()
        self._views: set[Node] = set()
        self._numbers: dict[Node, Size | None] = {}  # with its formula over dims, if it has one
        self._steps: list[Node | Region] = []
        self._region = self._new_region()
        for node in nodes:
            self._place(node)
        self._finished = self._finish_regions(options)
        self.regions = [self._finished[step][0] for step in self._steps if step in self._finished]
        self.module = self._assemble(source)

    def _new_region(self) -> Region:
        return Region(self.symbols, self._views, self._name_of)

    def _name_of(self, node: Node) -> str:
        position = getattr(node.meta.get("desc"), "idx", None) if node.op == "placeholder" else None
        return stage_name(node) if position is None else self._input_names[position]

    def _place(self, node: Node) -> None:
        if node in self._lowered:
            return  # one result of an earlier node
        if node.target is aten._assert_tensor_metadata.default:
            return  # tracing has checked it, and Dynamo guards it
        if _is_arithmetic_on_sizes(node):
            size = self.symbols.size_or(fake_of(node), None) if isinstance(fake_of(node), torch.SymInt) else None
            self._numbers[node] = None if size is None else from_expr(sizes.extent_of(size))
            return
        if node.op == "call_function" and not self._is_bookkeeping(node):
            try:
                return self._lower(node)
            except Unsupported as reason:
                self.lacking[f"{node.target} ({reason})" if str(reason) else str(node.target)] = None
        if node.op == "output" or not self._region.members.keys().isdisjoint(self._needs(node.all_input_nodes)):
            self._steps.append(self._region)
            self._region = self._new_region()
        self._steps.append(node)
        self.symbols.learn(node)

    def _is_bookkeeping(self, node: Node) -> bool:
        """What no kernel should do: checks, `.item()`, copies between devices, and the host's own scalars."""
        results = tensors_of(node)
        if node.target is operator.getitem:
            return True
        if not results:
            return getattr(node.target, "namespace", "aten") == "aten"
        if node.target is aten._to_copy.default and results[0].device != fake_of(node.args[0]).device:
            return True
        return self.device.type != "cpu" and all(map(is_host_scalar, results))

    def _is_elsewhere(self, node: Node) -> bool:
        operands = [fake for each in node.all_input_nodes for fake in tensors_of(each) if not is_host_scalar(fake)]
        return any(fake.device != self.device for fake in tensors_of(node)[:1] + operands)

    def _lower(self, node: Node) -> None:
        if self._is_elsewhere(node):
            raise Unsupported(f"not on {self.device}")
        self._region.lower(node)
        parts = [user for user in node.users if user.target is operator.getitem]
        for part in parts:
            self._region.lower(part)
        self._lowered.update(parts)
        if node.target.is_view:  # type: ignore[union-attr]
            self._views.update([node, *parts])
        else:
            self._region.members.update(dict.fromkeys([node, *parts]))

    def _needs(self, nodes: Iterable[Node]) -> set[Node]:
        """What PyTorch must hold to have `nodes`."""
        needed: set[Node] = set()
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node in needed:
                continue
            needed.add(node)
            if node in self._views or (node in self._numbers and self._numbers[node] is None):
                pending += node.all_input_nodes
        return needed

    def _finish_regions(self, options: Options) -> dict[Any, tuple[CompiledRegion, list[Node], list[Node]]]:
        """Last first, because a region knows its outputs once all its readers are known."""
        needed: set[Node] = set()
        finished = {}
        regions = [step for step in self._steps if isinstance(step, Region) and step.members]
        for step in reversed(self._steps):
            if isinstance(step, Node):
                needed |= self._needs(step.all_input_nodes)
            elif outputs := [node for node in step.members if node in needed]:
                name = "forward" if len(regions) == 1 else f"forward_{regions.index(step) + 1}"
                compiled, inputs = step.finish(outputs, name, options)
                finished[step] = compiled, inputs, outputs
                needed |= self._needs(inputs)
        return finished

    def _assemble(self, source: GraphModule) -> GraphModule:
        graph = Graph()
        copies: dict[Node, Node] = {}

        def dims(names: Iterable[str]) -> dict[str, Node]:
            sources = {name: self.symbols.sources[name] for name in sorted(names)}
            return {
                name: copies[node] if dimension is None else graph.call_method("size", (copies[node], dimension))
                for name, (node, dimension) in sources.items()
            }

        def copy(node: Node) -> Node:
            if node not in copies:
                if (size := self._numbers.get(node)) is not None:
                    copies[node] = graph.call_function(evaluate, (size, dims(names_in(size))))
                else:
                    copies[node] = graph.node_copy(node, copy)
            return copies[node]

        for position, step in enumerate(self._steps):
            if isinstance(step, Node):
                copy(step)
            elif step in self._finished:
                compiled, inputs, outputs = self._finished[step]
                source.add_module(f"lightsched_{position}", compiled)
                results = graph.call_module(f"lightsched_{position}", ([*map(copy, inputs)], dims(compiled.dims)))
                for number, node in enumerate(outputs):
                    copies[node] = graph.call_function(operator.getitem, (results, number))
        return GraphModule(source, graph)


def _is_arithmetic_on_sizes(node: Node) -> bool:
    if node.op != "call_function" or not isinstance(fake_of(node), (*SYMBOLIC, int, float)):
        return False
    return node.target in _SIZE_QUERIES or (
        node.target is not operator.getitem and not any(map(tensors_of, node.all_input_nodes))
    )
