"""The entry point that `torch.compile` calls with each graph that Dynamo captures."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensor
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from lightsched import interpreter
from lightsched.errors import Error
from lightsched.pytorch.dynamo import freezing
from lightsched.pytorch.dynamo.aliasing import SharedMemory
from lightsched.pytorch.dynamo.compiled import KERNELS
from lightsched.pytorch.dynamo.graphs import BackwardGraph, ForwardGraph, Graph
from lightsched.pytorch.dynamo.training import Partition, recomputable_forms
from lightsched.pytorch.lowering import attention as lower_attention
from lightsched.pytorch.lowering import checks
from lightsched.pytorch.lowering.graph import decompositions
from lightsched.pytorch.names import input_names
from lightsched.pytorch.options import Options
from lightsched.pytorch.passes import constant_sizes, resizing

_NO_AOT_COMPILE = (
    "aot_compile cannot store the lightsched backend's graphs; to ship a model, "
    "call ls.build(torch.export.export(model, args)).save(folder), and ls.Executable.load(folder) where it runs"
)


@interpreter.with_stack_room
def compile_graph(
    module: GraphModule, example_inputs: Sequence[Any], *, options: Any = None, mode: str | None = None
) -> Callable[..., Any]:
    if torch._functorch.config.bundled_autograd_cache and torch._functorch.config.strict_autograd_cache:
        raise Error(_NO_AOT_COMPILE)  # that is how it calls a backend
    try:
        checked = Options.checked(options, mode)
        names, weights = input_names(module), freezing.weight_positions(module) if checked.freeze else set()
        untrained = {position for position in weights if not example_inputs[position].requires_grad}
        constant_sizes.fix_sizes(module.graph, example_inputs)
        _replace_calls(module)
        partition = Partition()
        backend = aot_autograd(
            inference_compiler=lambda graph, _: Graph(graph, names, weights, checked),
            fw_compiler=lambda graph, _: ForwardGraph(graph, names, untrained, checked, partition),
            bw_compiler=lambda graph, _: BackwardGraph(graph, names, checked),
            partition_fn=partition,
            decompositions=decompositions() | recomputable_forms(example_inputs),
            keep_inference_input_mutations=True,
        )
        return _allowing_shared_memory(backend(module, example_inputs), module, checked)
    except Error as error:
        return _raising(error)


compile_graph.reset = KERNELS.clear  # type: ignore[attr-defined]  # `torch.compiler.reset()` calls it


def _replace_calls(module: GraphModule) -> None:
    """Swap the functions that PyTorch would decompose badly. Tensor subclasses may not know ours, and keep theirs.

    Our attention has no backward, so one that needs gradients stays PyTorch's.
    """
    for function, replacement in (lower_attention.REPLACEMENTS | resizing.REPLACEMENTS | checks.REPLACEMENTS).items():
        for node in module.graph.find_nodes(op="call_function", target=function):
            values = tree_leaves(node.meta.get("example_value"))
            if {*map(type, values)} != {FakeTensor}:
                continue
            if function not in lower_attention.REPLACEMENTS or not any(value.requires_grad for value in values):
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


def _raising(error: Error) -> Callable[..., NoReturn]:
    """Dynamo would wrap the error in one of its own, or suppress it. From the call, it reaches the user as it is."""

    def refuse(*_: Any) -> NoReturn:
        raise Error(error.cause, error.location)

    return refuse
