"""The writes to a graph's inputs. AOTAutograd puts each at the end, as `copy_(input, value)`."""

from __future__ import annotations

import operator

from torch.fx import Graph, Node

from lightsched.pytorch.fakes import fake_of, is_host_scalar
from lightsched.pytorch.lowering.table import aten


def is_mutation(node: Node) -> bool:
    return node.target is aten.copy_.default


def is_for_kernels(mutation: Node) -> bool:
    """Whether a function of ours may take the input as its output too."""
    target, value = mutation.args[:2]
    while isinstance(target, Node) and target.target is aten.view.dtype:
        target = target.args[0]
    is_input = isinstance(target, Node) and target.op == "placeholder" and isinstance(value, Node)
    return is_input and not is_host_scalar(fake_of(target)) and fake_of(value).device == fake_of(target).device


def memory_of(node: Node) -> Node:
    """The node that owns this one's memory, which is itself unless it is a view or a mutation."""
    while _is_view(node) or is_mutation(node):
        node = node.all_input_nodes[0]
    return node


def is_changed(node: Node) -> bool:
    return any(is_mutation(user) and user.args[0] is node for user in node.users)


def move_mutations_early(graph: Graph) -> None:
    """Write each input as soon as its old value has been read, so that the region which updates it can do so in place.

    Later readers of the new value then read the input.
    """
    for mutation in [node for node in graph.nodes if is_mutation(node) and is_for_kernels(node)]:
        target, value = mutation.all_input_nodes[0], mutation.all_input_nodes[-1]
        last = max([value, *(reader for reader in readers(target) if reader is not mutation)])
        if last < mutation:
            last.append(mutation)
        new, old = fake_of(value), fake_of(target)
        is_alike = (new.dtype, str(new.shape), str(new.stride())) == (old.dtype, str(old.shape), str(old.stride()))
        if is_alike and not any(reader.op == "output" or is_mutation(reader) for reader in readers(value) - {mutation}):
            value.replace_all_uses_with(mutation, lambda user: user > mutation)  # noqa: B023


def readers(source: Node) -> set[Node]:
    """The users of a node and of its views."""
    found: set[Node] = set()
    pending = [source]
    while pending:
        for user in pending.pop().users.keys() - found:
            found.add(user)
            if _is_view(user):
                pending.append(user)
    return found


def _is_view(node: Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)
