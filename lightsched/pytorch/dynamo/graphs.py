"""The callables that AOTAutograd gets for its ATen graphs: for inference, or a forward and a backward one."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs
import torch
from torch._guards import TracingContext
from torch.fx import GraphModule, Interpreter, Node

from lightsched.errors import Error
from lightsched.pytorch.dynamo import freezing, training
from lightsched.pytorch.dynamo.aliasing import AliasCheck
from lightsched.pytorch.dynamo.compiled import CompiledRegion
from lightsched.pytorch.dynamo.splitting import Split
from lightsched.pytorch.fakes import fake_of, typical
from lightsched.pytorch.inspection import VISITS, Visit, describe_lacking
from lightsched.pytorch.names import argument_position
from lightsched.pytorch.options import Options
from lightsched.pytorch.passes.mutations import memory_of
from lightsched.pytorch.symbols import Symbols


class Graph:
    """An ATen graph, ready to call. Its regions are scheduled and compiled when first needed."""

    _name = "forward"
    _has_gradients = False

    def __init__(self, graph: GraphModule, names: Sequence[str], weights: Collection[int], options: Options) -> None:
        self._boxed_call = True  # the arguments come as one list. Dynamo's wrapper would not see it on the class
        self._graph, self._options = graph, options
        self._split = Split(graph, names, options, self._name, self._has_gradients)
        self._changed = self._changed_positions()
        own_names = [*map(self._split.name_of, graph.graph.find_nodes(op="placeholder"))]
        self._check_aliases = AliasCheck(graph.graph, self._changed, own_names)
        if options.freeze:
            self._freeze(weights)
        self._run: Callable[..., Any] | None = None
        self._lacking = describe_lacking(self._split.lacking)
        if self._name == "forward":
            self._refuse_if_strict()

    def __call__(self, args: list[Any]) -> Any:
        if self._changed:
            self._check_aliases(args)
        if (visits := VISITS.get()) is not None:
            reader = _DimReader(self._graph, self._split.symbols)
            results = reader.run(*args)
            visits.append(self._visit(reader.dims, args, results))
            return results
        if self._run is None:
            self._run = self._choose_runner()
        if self._changed and self._options.freeze:
            freezing.note_state(args[position] for position in self._changed)
        return self._run(args)

    def _changed_positions(self) -> list[int]:
        """The arguments that the graph writes to."""
        metadata: Any = TracingContext.get().fw_metadata
        return [i for i, argument in enumerate(metadata.input_info) if argument.mutates_data]

    def _visit(self, dims: dict[str, int], args: Sequence[Any], results: Sequence[Any]) -> Visit:
        return Visit([region.schedule_for(args) for region in self._split.regions], dims, self._remark)

    @property
    def _remark(self) -> str | None:
        return f"lightsched lacks these operators, so they run in PyTorch: {self._lacking}" if self._lacking else None

    def _refuse_if_strict(self) -> None:
        if self._lacking and self._options.strict:
            cause = "lightsched lacks these operators, and strict forbids running them in PyTorch"
            raise Error(f"{cause}: {self._lacking}")

    def _freeze(self, weights: Collection[int]) -> None:
        module = self._split.module
        arguments = enumerate(module.graph.find_nodes(op="placeholder"))
        places = {node: i for i, node in arguments if i not in self._changed and argument_position(node) in weights}
        for call in module.graph.find_nodes(op="call_module"):
            if isinstance(region := module.get_submodule(call.target), CompiledRegion):
                region.freeze([*map(places.get, call.args[0])])

    def _choose_runner(self) -> Callable[..., Any]:
        self._refuse_if_strict()
        place, device = self._split.device.type, self._options.device
        if place == "cuda" and device == "sim":
            raise Error("the simulator takes CPU tensors, but this model's are on a GPU; move them, or drop 'device'")
        if self._split.regions and place != "cuda" and (place != "cpu" or device == "auto"):
            cause = f"this graph's tensors are on the {place} device, and lightsched's kernels need a CUDA GPU"
            advice = "move the model to one, or give CPU tensors and options={'device': 'sim'} for the slow simulator"
            if self._options.strict:
                raise Error(f"{cause}; {advice}")
            warnings.warn(f"{cause}, so it runs in PyTorch; {advice}", RuntimeWarning, stacklevel=2)
            return lambda args: _InPyTorch(self._graph).boxed_run(args)
        if self._remark:
            warnings.warn(self._remark, RuntimeWarning, stacklevel=2)
        return self._split.module.forward


class ForwardGraph(Graph):
    """What it saves for the backward graph are outputs, so PyTorch owns them and no later call writes there."""

    _has_gradients = True

    def __init__(
        self,
        graph: GraphModule,
        names: Sequence[str],
        weights: Collection[int],
        options: Options,
        partition: training.Partition,
    ) -> None:
        training.keep_saved_tensors()
        training.save_copies_of_changed_inputs(graph, self._changed_positions(), partition)
        self._names, self._partition = names, partition
        # The backward graph takes the address of a weight that is saved, which would count as a write at every step.
        saved = {argument_position(memory_of(node)) for node in graph.graph.output_node().all_input_nodes}
        super().__init__(graph, names, set(weights) - saved, options)

    @functools.cached_property
    def _backward(self) -> BackwardGraph:
        """Only to be shown. Running the real one would call hooks, and free what was saved."""
        return BackwardGraph(copy.deepcopy(self._partition.backward), self._names, self._options)

    def _visit(self, dims: dict[str, int], args: Sequence[Any], results: Sequence[Any]) -> Visit:
        backward = self._backward._visit(self._backward._split.symbols.implied_by(dims), (), ())
        saved = training.saved_bytes(results[self._partition.results :], args)
        return attrs.evolve(super()._visit(dims, args, results), backward=backward, saved_bytes=saved)


class BackwardGraph(Graph):
    """`strict` refuses it only when it is called, as it may never be."""

    _name = "backward"
    _has_gradients = True

    def __init__(self, graph: GraphModule, names: Sequence[str], options: Options) -> None:
        super().__init__(graph, names, (), options)

    def _changed_positions(self) -> list[int]:
        return []  # PyTorch's record is of the forward graph


class _InPyTorch(Interpreter):
    """Runs a graph with the strides that were traced for dimensions of 1.

    PyTorch's views give those other strides than its traces do, and its kernels choose a memory format by them.
    """

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        is_made = n.op == "call_function" and type(value) is torch.Tensor and value.layout == torch.strided
        if not is_made or 1 not in value.shape or not isinstance(fake := fake_of(n), torch.Tensor):
            return value
        dimensions = [
            *zip(value.shape, value.stride(), map(typical, fake.shape), map(typical, fake.stride()), strict=True)
        ]
        actual: dict[Any, Any] = {}  # for each traced stride, as the trace may have been of other sizes
        for size, stride, traced_size, traced in (each for each in dimensions if each[0] != 1):
            actual |= {traced: stride, traced * traced_size: stride * size}
        strides = tuple(actual.get(traced, stride) if size == 1 else stride for size, stride, _, traced in dimensions)
        return value if strides == value.stride() else value.as_strided(value.shape, strides)


class _DimReader(_InPyTorch):
    """Also notes the value of each dim."""

    def __init__(self, graph: GraphModule, symbols: Symbols) -> None:
        super().__init__(graph)
        self._sources = symbols.sources
        self.dims: dict[str, int] = {}

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        self.dims |= {name: source.read(value) for name, source in self._sources.items() if source.node is n}
        return value
