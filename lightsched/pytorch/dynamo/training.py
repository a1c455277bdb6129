"""Graphs that need gradients: the cut between forward and backward, and what stays PyTorch's in both."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from lightsched.pytorch.fakes import fake_of
from lightsched.pytorch.lowering.checks import is_assert
from lightsched.pytorch.lowering.table import arguments_of, aten
from lightsched.pytorch.passes.mutations import is_changed, is_mutation, memory_of

# Checkpointing wraps a random operator in these, to draw the same numbers again.
_REPLAYS = ("run_and_save_rng_state", "run_with_rng_state", "graphsafe_run_with_rng_state")


def recomputable_forms(inputs: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    """Decompositions for a graph that may need gradients, into operators that the partitioner will compute again.

    A loss then saves its 16-bit logits, and not their float32 log-probabilities.
    """
    is_training = torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs)
    return get_decompositions([aten._log_softmax.default] if is_training else [])


class Partition:
    """AOTAutograd's `partition_fn`. It keeps the backward graph, which PyTorch hands over only once it is run."""

    backward: GraphModule
    results: int  # how many of the forward graph's outputs come before those that are saved

    def __call__(self, joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
        forward, self.backward = min_cut_rematerialization_partition(joint, inputs, **options)
        self.results = options["num_fwd_outputs"]
        _drop_repeated_checks(forward, self.backward)
        return forward, self.backward


def _drop_repeated_checks(forward: GraphModule, backward: GraphModule) -> None:
    """The partitioner puts a node with a side effect in each graph that has its arguments."""
    made = {node.name for node in forward.graph.nodes if is_assert(node)}
    for node in [node for node in backward.graph.nodes if is_assert(node) and node.name in made]:
        backward.graph.erase_node(node)
    backward.graph.eliminate_dead_code()
    backward.recompile()


def save_copies_of_changed_inputs(forward: GraphModule, changed: Collection[int], partition: Partition) -> None:
    """The partitioner saves an input even if the forward pass goes on to overwrite it."""
    graph, output = forward.graph, forward.graph.output_node()
    overwritten = {node for i, node in enumerate(graph.find_nodes(op="placeholder")) if i in changed}
    written_again = {node.name for node in partition.backward.graph.find_nodes(op="placeholder") if is_changed(node)}
    values: list[Any] = [*output.args[0]]  # type: ignore[misc]
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for position, node in enumerate(values[partition.results :], partition.results):
        if memory_of(node) in overwritten and not is_mutation(node) and node.name not in written_again:
            with graph.inserting_before(first if node.op == "placeholder" else node.next):
                values[position] = graph.call_function(aten.clone.default, (node,))
            values[position].meta["val"] = fake_of(node).clone()
    output.args = (tuple(values),)
    forward.recompile()


def keep_saved_tensors() -> None:
    """No backward kernel overwrites a saved tensor. Unless told so, PyTorch refuses a later `retain_graph`."""
    metadata: Any = TracingContext.get().fw_metadata
    if metadata.bw_donated_idxs:
        metadata.bw_donated_idxs.clear()


def stays_in_pytorch(node: Node) -> bool:
    """Random numbers, so that a seed means what it does in eager, and fused attention, which stores no scores."""
    name = getattr(node.target, "__name__", "")
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_random or name in _REPLAYS or name.startswith("_scaled_dot_product_")


def is_dropout(node: Node) -> bool:
    """It is training even with no gradients, as in the first pass of a reentrant checkpoint, or a frozen backbone."""
    if getattr(node.target, "__name__", "").startswith("_scaled_dot_product_"):
        names = (each.name for each in node.target._schema.arguments)  # type: ignore[union-attr]
        return dict(zip(names, arguments_of(node)[0], strict=False)).get("dropout_p", 0) != 0
    return getattr(node.target, "overloadpacket", None) in (aten.native_dropout, aten.bernoulli)


def saved_bytes(saved: Sequence[Any], inputs: Sequence[Any]) -> int:
    """The memory that a call holds for its backward pass, beyond its inputs."""

    def storages(values: Sequence[Any]) -> set[torch.UntypedStorage]:
        return {x.untyped_storage() for x in values if isinstance(x, torch.Tensor) and x.layout == torch.strided}

    return sum(storage.nbytes() for storage in storages(saved) - storages(inputs))
