"""Splits an ATen graph into our regions and the nodes that stay in PyTorch.

A region ends where PyTorch needs one of its values, and before it outgrows a function. Views, arithmetic on sizes
and what the host makes from factories belong to no side: whoever reads one computes it. So a view is never stored,
and outputs alias as they do in eager.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import _BoxedCodeGen

from lightsched import interpreter
from lightsched.frontend.builder import sizes
from lightsched.ir import limits
from lightsched.pytorch.dynamo.compiled import CompiledRegion
from lightsched.pytorch.dynamo.region import GraphRegion
from lightsched.pytorch.dynamo.releasing import release_points
from lightsched.pytorch.dynamo.training import is_dropout, stays_in_pytorch
from lightsched.pytorch.fakes import SYMBOLIC, Unsupported, fake_of, is_host_scalar, tensors_of
from lightsched.pytorch.lowering.bit_casts import move_packed_halves_as_integers
from lightsched.pytorch.lowering.checks import check_index
from lightsched.pytorch.lowering.table import aten
from lightsched.pytorch.names import argument_position, stage_name
from lightsched.pytorch.options import Options
from lightsched.pytorch.passes.complex_pairs import split_complex_numbers
from lightsched.pytorch.passes.mutations import is_changed, is_for_kernels, is_mutation, memory_of, move_mutations_early
from lightsched.pytorch.passes.retyping import retype_updated_inputs
from lightsched.pytorch.symbols import Symbols
from lightsched.runtime.sizes import Size, evaluate, from_expr, names_in

_SIZE_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default)
_COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor", "c10d")
_STAGES_OF_A_NODE = 4  # with its views; a decoder averages under 2


class Split:
    """`regions` are the graph's lightsched functions, and `lacking` says what we could not lower.

    `module` runs it. It takes a list of the arguments and empties it, so that each is freed after its last use.
    """

    @interpreter.long_pass
    def __init__(
        self,
        source: GraphModule,
        input_names: Sequence[str],
        options: Options,
        name: str = "forward",
        has_gradients: bool = False,
    ) -> None:
        retype_updated_inputs(source.graph)
        move_packed_halves_as_integers(source.graph)
        split_complex_numbers(source.graph)
        move_mutations_early(source.graph)
        nodes = list(source.graph.nodes)
        devices = [fake.device for node in nodes for fake in tensors_of(node)]
        self.device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        self.symbols = Symbols(source.graph)
        self.lacking: dict[str, list[Node]] = {}
        self._input_names, self._name, self._has_gradients = input_names, name, has_gradients
        self._lowered: set[Node] = set()
        self._views: set[Node] = set()
        self._made_on_host: set[Node] = set()  # these count as views
        self._held: set[Node] = set()  # by PyTorch
        self._numbers: dict[Node, Size | None] = {}  # with its formula over dims, if it has one
        self._steps: list[Node | GraphRegion] = []
        self._region = self._new_region()
        # Under CUDA graphs each function keeps its workspace, so more of them would take more memory.
        releases = release_points(source.graph) if name == "backward" and not options.cudagraphs else ()
        for node in nodes:
            if node in releases or len(self._region.members) * _STAGES_OF_A_NODE >= limits.MAX_STAGES:
                self._end_region()
            self._place(node)
        self._finished = self._finish_regions(options)
        self.regions = [self._finished[step][0] for step in self._steps if step in self._finished]
        self.module = self._assemble(source)
        del self._steps, self._finished, self._region  # the builder's tensors outweigh the functions made of them

    def _new_region(self) -> GraphRegion:
        return GraphRegion(self.symbols, self._views, self.name_of)

    def _end_region(self) -> None:
        self._steps.append(self._region)
        self._region = self._new_region()

    def name_of(self, node: Node) -> str:
        position = argument_position(node)
        return stage_name(node) if position is None else self._input_names[position]

    def _place(self, node: Node) -> None:
        if node in self._lowered:
            return  # one result of an earlier node
        if node.target is aten._assert_tensor_metadata.default:
            return  # tracing has checked it, and Dynamo guards it
        if _is_arithmetic_on_sizes(node) and not self.symbols.awaits(fake_of(node)):
            size = self.symbols.size_or(fake_of(node), None) if isinstance(fake_of(node), torch.SymInt) else None
            self._numbers[node] = None if size is None else from_expr(sizes.extent_of(size))
            return
        may_be_ours = node.op == "call_function" and not self._is_pytorchs_job(node)
        if may_be_ours and self._lower_from_nothing(node):
            return
        if is_mutation(node):
            if is_for_kernels(node) and self._region.try_mutation(node):
                return
        elif may_be_ours and not self._is_bookkeeping(node):
            try:
                self._check_devices(node)
                lowered = self._lower(node)
                if node.target.is_view:  # type: ignore[union-attr]
                    return self._views.update(lowered)
                return self._region.members.update(dict.fromkeys(lowered))
            except Unsupported as reason:
                self.lacking.setdefault(reason.about(node), []).append(node)
        ends_region = node.op == "output" or is_mutation(node)
        if ends_region or not self._region.members.keys().isdisjoint(self._needs(node.all_input_nodes)):
            self._end_region()
        self._steps.append(node)
        self._held.add(node)
        self.symbols.learn(node)

    def _is_pytorchs_job(self, node: Node) -> bool:
        is_collective = getattr(node.target, "namespace", None) in _COLLECTIVES
        return is_collective or is_dropout(node) or (self._has_gradients and stays_in_pytorch(node))

    def _is_bookkeeping(self, node: Node) -> bool:
        """What no kernel should do: checks, `.item()`, copies between devices, and the host's scalars and indices."""
        results = tensors_of(node)
        if node.target is operator.getitem:
            return True
        if node.target is check_index:
            return bool(fake_of(node.args[0]).device != self.device)
        if not results:
            return getattr(node.target, "namespace", "aten") == "aten"
        if results[0].is_complex() and getattr(node.target, "is_view", False):
            return True
        if node.target in (aten.view.dtype, aten.view_as_real.default) and node.args[0] in self._held:
            # It costs nothing there, and our loads get the new type. But a function must know what it overwrites.
            return node.target is not aten.view.dtype or not is_changed(node.all_input_nodes[0])
        if node.target is aten._to_copy.default and results[0].device != fake_of(node.args[0]).device:
            return node.args[0] not in self._made_on_host or results[0].device != self.device
        if self.device.type == "cpu" or any(fake.device.type != "cpu" for fake in results):
            return False
        if all(map(is_host_scalar, results)):
            return True
        moves_nothing = node.target is aten.lift_fresh_copy.default or getattr(node.target, "is_view", False)
        return moves_nothing or not any(fake.is_floating_point() or fake.is_complex() for fake in results)

    def _lower_from_nothing(self, node: Node) -> bool:
        """Take on what the host would make from factories alone, so that a kernel that reads it needs no copy."""
        results, operands = tensors_of(node), _operands(node)
        if self.device.type == "cpu" or not results or not self._made_on_host.issuperset(operands):
            return False
        if any(fake.device.type != "cpu" for fake in results) or all(map(is_host_scalar, results)):
            return False
        try:
            lowered = self._lower(node)
        except Unsupported:
            return False
        self._views.update(lowered)
        self._made_on_host.update(lowered)
        return True

    def _check_devices(self, node: Node) -> None:
        """Only the source of a copy, and indices, may be on the host."""
        brought: Any = node.args[:1] if node.target is aten._to_copy.default else ()
        if node.target in (aten.index.Tensor, aten.index_put.default):
            brought = node.args[1]
        operands = [fake for each in _operands(node) if each not in brought for fake in tensors_of(each)]
        if any(fake.device != self.device for fake in tensors_of(node)[:1] + operands):
            raise Unsupported(f"not on {self.device}")

    def _lower(self, node: Node) -> list[Node]:
        """Return the node, and those that pick its results."""
        parts = [user for user in node.users if user.target is operator.getitem]
        for each in (node, *parts):
            self._region.values[each] = self._region.lowered(each)
        self._lowered.update(parts)
        return [node, *parts]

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
        regions = [step for step in self._steps if isinstance(step, GraphRegion) and step.members]
        for step in reversed(self._steps):
            if isinstance(step, Node):
                needed |= self._needs(step.all_input_nodes)
            elif (outputs := [node for node in step.members if node in needed or is_mutation(node)]) or step.checks:
                name = self._name if len(regions) == 1 else f"{self._name}_{regions.index(step) + 1}"
                compiled, inputs = step.finish(outputs, name, options)
                finished[step] = compiled, inputs, outputs
                needed |= self._needs(inputs)
        return finished

    def _assemble(self, source: GraphModule) -> GraphModule:
        graph = Graph()
        graph.set_codegen(_BoxedCodeGen())
        copies: dict[Node, Node] = {}

        def dims(names: Iterable[str]) -> dict[str, Node]:
            sources = {name: self.symbols.sources[name] for name in sorted(names)}
            return {name: graph.call_function(source.read, (copies[source.node],)) for name, source in sources.items()}

        def copy(node: Node) -> Node:
            if node not in copies:
                if (size := self._numbers.get(node)) is not None:
                    copies[node] = graph.call_function(evaluate, (size, dims(names_in(size))))
                else:
                    copies[node] = graph.node_copy(node, copy)
            return copies[node]

        def bring(node: Node, overwritten: set[Node]) -> Node:
            if node not in overwritten and memory_of(node) in map(memory_of, overwritten):
                return graph.call_method("clone", (copy(node),))  # a view that PyTorch made of what changes
            is_away = any(fake.device != self.device and not is_host_scalar(fake) for fake in tensors_of(node))
            return graph.call_method("to", (copy(node), self.device)) if is_away else copy(node)

        def result(node: Node) -> Node:
            """Where eager's is no view, as after `linear`, autograd must see none, or it forbids changes in place."""
            is_view = getattr(node.target, "is_view", False) and memory_of(node).op != "placeholder"
            return graph.call_method("detach", (copy(node),)) if is_view else copy(node)

        for position, step in enumerate(self._steps):
            if isinstance(step, Node) and step.op == "output":
                graph.node_copy(step, functools.cache(result))
            elif isinstance(step, Node):
                copy(step)
            elif step in self._finished:
                compiled, inputs, outputs = self._finished[step]
                source.add_module(f"lightsched_{position}", compiled)
                overwritten = {node.all_input_nodes[0] for node in outputs if is_mutation(node)}
                arguments = [bring(node, overwritten) for node in inputs]
                results = graph.call_module(f"lightsched_{position}", (arguments, dims(compiled.dims)))
                for number, node in enumerate(outputs):
                    copies[node] = graph.call_function(operator.getitem, (results, number))
        return GraphModule(source, graph)


def _operands(node: Node) -> list[Node]:
    """The arguments that are tensors, other than the host's scalars."""
    return [each for each in node.all_input_nodes if not all(map(is_host_scalar, tensors_of(each)))]


def _is_arithmetic_on_sizes(node: Node) -> bool:
    if node.op != "call_function" or not isinstance(fake_of(node), (*SYMBOLIC, int, float)):
        return False
    return node.target in _SIZE_QUERIES or (
        node.target is not operator.getitem and not any(map(tensors_of, node.all_input_nodes))
    )
