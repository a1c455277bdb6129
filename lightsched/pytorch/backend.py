"""The entry point that `torch.compile` calls with each graph that Dynamo captures."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._pytree import tree_leaves

from lightsched.errors import Error
from lightsched.pytorch.dynamo import freezing
from lightsched.pytorch.dynamo.aliasing import AliasCheck, SharedMemory
from lightsched.pytorch.dynamo.compiled import KERNELS, CompiledRegion
from lightsched.pytorch.dynamo.splitting import Split
from lightsched.pytorch.inspection import VISITS, Visit, describe_lacking
from lightsched.pytorch.lowering import attention as lower_attention
from lightsched.pytorch.lowering import checks
from lightsched.pytorch.lowering.graph import decompositions
from lightsched.pytorch.names import input_names
from lightsched.pytorch.options import Options
from lightsched.pytorch.passes import resizing
from lightsched.pytorch.symbols import Symbols

_NO_AOT_COMPILE = (
    "aot_compile cannot store the lightsched backend's graphs; to ship a model, "
    "call ls.build(torch.export.export(model, args)).save(folder), and ls.Executable.load(folder) where it runs"
)
_NEEDS_GRADIENTS = (
    "this graph needs gradients and lightsched is for inference, so it runs in PyTorch; "
    "call the model under torch.no_grad() or torch.inference_mode()"
)


def compile_graph(
    module: GraphModule, example_inputs: Sequence[Any], *, options: Any = None, mode: str | None = None
) -> Callable[..., Any]:
    if torch._functorch.config.bundled_autograd_cache and torch._functorch.config.strict_autograd_cache:
        raise Error(_NO_AOT_COMPILE)  # that is how it calls a backend
    try:
        checked = Options.checked(options, mode)
        if _needs_gradients(module):
            return _left_to_pytorch(module)
        names, weights = input_names(module), freezing.weight_positions(module)
        lower_attention.fix_head_sizes(module.graph, example_inputs)
        _replace_calls(module)
        backend = aot_autograd(
            inference_compiler=lambda graph, _: _Graph(graph, names, weights, checked),
            fw_compiler=lambda graph, _: _boxed(_left_to_pytorch(graph)),
            bw_compiler=lambda graph, _: _boxed(graph),
            decompositions=decompositions(),
            keep_inference_input_mutations=True,
        )
        return _allowing_shared_memory(backend(module, example_inputs), module, checked)
    except Error as error:
        return _raising(error)


compile_graph.reset = KERNELS.clear  # type: ignore[attr-defined]  # `torch.compiler.reset()` calls it


def _replace_calls(module: GraphModule) -> None:
    """Swap the functions that PyTorch would decompose badly. Tensor subclasses may not know ours, and keep theirs."""
    for function, replacement in (lower_attention.REPLACEMENTS | resizing.REPLACEMENTS | checks.REPLACEMENTS).items():
        for node in module.graph.find_nodes(op="call_function", target=function):
            if {*map(type, tree_leaves(node.meta.get("example_value")))} == {FakeTensor}:
                node.target = replacement
    module.recompile()


def _allowing_shared_memory(compiled: Callable[..., Any], module: GraphModule, options: Options) -> Callable[..., Any]:
    """Only Dynamo's graph still has the writes in their order among the reads."""

    def run(*args: Any) -> Any:
        try:
            return compiled(*args)
        except SharedMemory as shared:
            cause = str(shared)
        advice = "pass a clone() of one"
        if options.strict:
            raise Error(f"{cause}, and strict forbids running it in PyTorch; {advice}")
        warnings.warn(f"{cause}, so lightsched leaves it to PyTorch; {advice}", RuntimeWarning, stacklevel=2)
        return module.forward(*args)

    return run


def _changed_positions() -> list[int]:
    """The arguments that the ATen graph being compiled writes to."""
    metadata: Any = TracingContext.get().fw_metadata
    return [i for i, argument in enumerate(metadata.input_info) if argument.mutates_data]


def _raising(error: Error) -> Callable[..., NoReturn]:
    """Dynamo would wrap the error in one of its own, or suppress it. From the call, it reaches the user as it is."""

    def refuse(*_: Any) -> NoReturn:
        raise Error(error.cause, error.location)

    return refuse


def _needs_gradients(module: GraphModule) -> bool:
    """Judged by the values, since the graph itself may switch gradients off or on."""
    computed = (node.meta.get("example_value") for node in module.graph.nodes if node.op != "placeholder")
    values = (part for value in computed for part in (value if isinstance(value, tuple | list) else [value]))
    return any(isinstance(value, torch.Tensor) and value.grad_fn is not None for value in values)


def _left_to_pytorch(module: GraphModule) -> Callable[..., Any]:
    warnings.warn(_NEEDS_GRADIENTS, RuntimeWarning, stacklevel=2)

    def run(*args: Any) -> Any:
        if (visits := VISITS.get()) is not None:
            visits.append(Visit((), {}, _NEEDS_GRADIENTS))
        return module.forward(*args)

    return run


def _boxed(function: Callable[..., Any]) -> Callable[[list[Any]], Any]:
    def run(args: list[Any]) -> Any:
        return function(*args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


class _Graph:
    """An ATen graph, ready to call. Its regions are scheduled and compiled when first needed."""

    _boxed_call = True  # AOTAutograd passes the arguments as one list

    def __init__(self, graph: GraphModule, names: Sequence[str], weights: set[int], options: Options) -> None:
        self._graph, self._options = graph, options
        self._split = Split(graph, names, options)
        self._changed = _changed_positions()
        own_names = [*map(self._split.name_of, graph.graph.find_nodes(op="placeholder"))]
        self._check_aliases = AliasCheck(graph.graph, self._changed, own_names)
        if options.freeze:
            self._freeze(weights)
        self._remark = None
        self._run: Callable[..., Any] | None = None
        if lacking := describe_lacking(self._split.lacking):
            if options.strict:
                raise Error(f"lightsched lacks these operators, and strict forbids running them in PyTorch: {lacking}")
            self._remark = f"lightsched lacks these operators, so they run in PyTorch: {lacking}"

    def __call__(self, args: list[Any]) -> Any:
        if self._changed:
            self._check_aliases(args)
        if (visits := VISITS.get()) is not None:
            reader = _DimReader(self._graph, self._split.symbols)
            results = reader.run(*args)
            visits.append(Visit([region.schedule for region in self._split.regions], reader.dims, self._remark))
            return results
        if self._run is None:
            self._run = self._choose_runner()
        if self._changed and self._options.freeze:
            freezing.note_state(args[position] for position in self._changed)
        return self._run(*args)

    def _freeze(self, weights: set[int]) -> None:
        module = self._split.module
        arguments = (node for i, node in enumerate(module.graph.find_nodes(op="placeholder")) if i not in self._changed)
        frozen = {node for node in arguments if getattr(node.meta.get("desc"), "idx", None) in weights}
        for call in module.graph.find_nodes(op="call_module"):
            if isinstance(region := module.get_submodule(call.target), CompiledRegion):
                region.freeze([node in frozen for node in call.args[0]])

    def _choose_runner(self) -> Callable[..., Any]:
        place, device = self._split.device.type, self._options.device
        if place == "cuda" and device == "sim":
            raise Error("the simulator takes CPU tensors, but this model's are on a GPU; move them, or drop 'device'")
        if self._split.regions and place != "cuda" and (place != "cpu" or device == "auto"):
            cause = f"this graph's tensors are on the {place} device, and lightsched's kernels need a CUDA GPU"
            advice = "move the model to one, or give CPU tensors and options={'device': 'sim'} for the slow simulator"
            if self._options.strict:
                raise Error(f"{cause}; {advice}")
            warnings.warn(f"{cause}, so it runs in PyTorch; {advice}", RuntimeWarning, stacklevel=2)
            return self._graph.forward
        if self._remark:
            warnings.warn(self._remark, RuntimeWarning, stacklevel=2)
        return self._split.module.forward


class _DimReader(Interpreter):
    """Runs a graph in PyTorch, and notes the value of each dim."""

    def __init__(self, graph: GraphModule, symbols: Symbols) -> None:
        super().__init__(graph)
        self._sources = symbols.sources
        self.dims: dict[str, int] = {}

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        self.dims |= {name: source.read(value) for name, source in self._sources.items() if source.node is n}
        return value
