"""`dynamic=True` makes every size and integer symbolic, and our kernels need some of them constant.

Asking for a size's value makes PyTorch guard on it. That is an error for one that the user has marked dynamic.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols, guard_int
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_leaves

_PLAIN = {"stride": 3, "dilation": 5, "groups": 6}
_TRANSPOSED = {"stride": 3, "groups": 6, "dilation": 7}
_GEOMETRY: dict[Any, dict[str, int]] = {  # the names and places of the arguments
    **dict.fromkeys([torch.conv1d, torch.conv2d, torch.conv3d], _PLAIN),
    **dict.fromkeys([torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d], _TRANSPOSED),
    torch.convolution: {"stride": 3, "dilation": 5, "groups": 8},
}


def fix_sizes(graph: Graph, inputs: Sequence[Any]) -> None:
    marked = [
        node.meta["example_value"].shape[dimension]
        for node, given in zip(graph.find_nodes(op="placeholder"), inputs, strict=False)
        for dimension in getattr(given, "_dynamo_dynamic_indices", ())
    ]
    for sizes in _needed_constant(graph):
        if not free_unbacked_symbols(sizes) and not free_symbols(sizes) & free_symbols(marked):
            for size in sizes:
                guard_int(size)


def _needed_constant(graph: Graph) -> Iterator[list[Any]]:
    """For each call, the sizes that are of no use unless all are constant."""
    for call in graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        yield [operand.shape[-1] for operand in _traced(call, {"query": 0, "key": 1, "value": 2})]
    for function, places in _GEOMETRY.items():
        for call in graph.find_nodes(op="call_function", target=function):
            yield [each for each in _traced(call, places) if isinstance(each, torch.SymInt)]


def _traced(call: Node, places: dict[str, int]) -> list[Any]:
    given = [call.args[place] if place < len(call.args) else call.kwargs.get(name) for name, place in places.items()]
    return [each.meta["example_value"] for each in tree_leaves(given) if isinstance(each, Node)]
