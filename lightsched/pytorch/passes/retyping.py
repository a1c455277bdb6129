"""An input that is written through `view(dtype)` is updated in the type of the write.

Tracing gives `copy_(x, view(write(view(x))))`, in which every element seems to change. With the views moved to the
input and to the written values, it is a write to a part like any other.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from lightsched.pytorch.fakes import fake_of, tensors_of
from lightsched.pytorch.lowering.bit_casts import NARROW_FLOATS
from lightsched.pytorch.lowering.table import arguments_of, aten
from lightsched.pytorch.passes.mutations import is_for_kernels, is_mutation

_VIEWS = (
    *(aten.view.dtype, aten.alias.default, aten.view.default, aten.permute.default),
    *(aten.select.int, aten.slice.Tensor, aten.unsqueeze.default, aten.squeeze.dims),
)
# With the position of the values that each writes.
_WRITES: dict[Any, int] = {
    **dict.fromkeys((aten.select_scatter.default, aten.slice_scatter.default), 1),
    aten.index_put.default: 2,
    **dict.fromkeys((aten.index_copy.default, aten.scatter.src), 3),
}
_SUMS = (aten.index_add.default, aten.scatter_add.default)
_DIMENSION = {aten.select.int: 1, aten.slice.Tensor: 1, aten.select_scatter.default: 2, aten.slice_scatter.default: 2}


def retype_updated_inputs(graph: Graph) -> None:
    for mutation in [node for node in graph.nodes if is_mutation(node) and is_for_kernels(node)]:
        target, value = mutation.all_input_nodes[0], mutation.all_input_nodes[-1]
        if (dtype := _type_of_write(target, value)) is None or not _can_view(target, dtype):
            continue
        versions = {target: None}  # the input, its views, and what writes make of them
        for node in graph.nodes:
            if node.args and isinstance(node.args[0], Node) and node.args[0] in versions and _is_portable(node, dtype):
                versions[node] = None
        if value in versions:
            _retype(graph, [*versions, mutation], dtype)


def _type_of_write(target: Node, value: Node) -> torch.dtype | None:
    """That of the last write to `target` in another type. Narrow floats would lose the payloads of NaNs."""
    own, seen, pending = fake_of(target).dtype, set(), [value]
    while pending:
        node = pending.pop()
        is_write = node.target in _WRITES or node.target in _SUMS
        if node in seen or not (is_write or node.target in _VIEWS):
            continue
        seen.add(node)
        dtype = fake_of(node).dtype
        if is_write and dtype != own:
            if dtype.is_complex or dtype == torch.bool:
                return None
            if dtype not in NARROW_FLOATS:
                return dtype  # type: ignore[no-any-return]
            is_bits = own.itemsize == dtype.itemsize and not own.is_floating_point and own != torch.bool
            return own if is_bits else getattr(torch, f"int{8 * dtype.itemsize}")  # type: ignore[no-any-return]
        pending += [node.all_input_nodes[0], *_written(node)]
    return None


def _written(node: Node) -> list[Node]:
    return [node.args[_WRITES[node.target]]] if node.target in _WRITES else []  # type: ignore[list-item]


def _can_view(node: Node, dtype: torch.dtype) -> bool:
    try:
        fake_of(node).view(dtype)
    except RuntimeError:
        return False
    return not fake_of(node).is_complex()


def _is_portable(node: Node, dtype: torch.dtype) -> bool:
    """Whether the operator does the same to the bytes when its tensors are viewed as `dtype`."""
    if node.target not in (*_VIEWS, *_WRITES, *_SUMS):
        return False
    fake, arguments = fake_of(node), arguments_of(node)[0]
    if any(fake_of(each).dtype != fake.dtype for each in _written(node)):
        return False
    if fake.dtype == dtype:
        return True
    if node.target in _SUMS or (node.target is aten.index_put.default and arguments[3]):
        return False
    if not all(_can_view(each, dtype) for each in (node, *_written(node))):
        return False
    if fake.element_size() == dtype.itemsize or node.target in (aten.view.dtype, aten.alias.default):
        return True
    # Between sizes, the last dimension grows or shrinks.
    if node.target is aten.view.default:
        return isinstance(fake.shape[-1], int)
    ndim = fake_of(arguments[0]).ndim
    return node.target in _DIMENSION and arguments[_DIMENSION[node.target]] % ndim != ndim - 1


def _retype(graph: Graph, nodes: list[Node], dtype: torch.dtype) -> None:
    """`nodes` are an input, its versions and its mutation. Their other readers get views of the new ones."""

    def viewed(source: Node, new_type: torch.dtype) -> Node:
        if fake_of(source).dtype == new_type:
            return source
        view = graph.call_function(aten.view.dtype, (source, new_type))
        view.meta["val"] = fake_of(source).view(new_type)
        return view

    target, *others = nodes
    members = set(nodes)
    readers = [user for user in target.users if user not in members and tensors_of(user)]
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        twins = {target: viewed(target, dtype)}
        old = viewed(twins[target], fake_of(target).dtype)
    for reader in readers:
        reader.replace_input_with(target, old)
    for node in others:
        with graph.inserting_before(node):
            arguments: list[Any] = list(node.args)
            if node.target is aten.view.dtype:
                twins[node] = twins[arguments[0]]
            else:
                fake = fake_of(node).view(dtype)
                for at in {0, 1 if is_mutation(node) else _WRITES.get(node.target, 0)}:
                    arguments[at] = twins.get(arguments[at]) or viewed(arguments[at], dtype)
                if node.target is aten.view.default and fake_of(node).element_size() != dtype.itemsize:
                    arguments[1] = [*arguments[1][:-1], fake.shape[-1]]
                twins[node] = graph.call_function(node.target, tuple(arguments), node.kwargs)  # type: ignore[arg-type]
                twins[node].meta = node.meta | {"val": fake}
            if node.users.keys() - members:
                same = viewed(twins[node], fake_of(node).dtype)
                node.replace_all_uses_with(same, lambda user: user not in members)
    for node in reversed(others):
        graph.erase_node(node)
