"""Where a backward graph's functions end, so that what was saved is freed as the pass goes on.

A function holds its inputs until it ends, and has its results and its workspace from the start.
"""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Sequence

from torch.fx import Graph, Node

from lightsched.pytorch.dynamo.training import stays_in_pytorch
from lightsched.pytorch.fakes import tensors_of, typical
from lightsched.pytorch.lowering.table import aten
from lightsched.pytorch.passes.mutations import memory_of, readers

# Each function costs a call on the host.
_MOST_FUNCTIONS, _LEAST_BYTES = 32, 16 << 20
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.convolution_backward.default)
_PRODUCTS_IN_A_LAYER = 2


def release_points(graph: Graph) -> set[Node]:
    """Products that should begin a new function. Their operands are stored anyway."""
    freed_after: collections.Counter[Node] = collections.Counter()
    for saved in graph.find_nodes(op="placeholder"):
        if saved.users and not saved.name.startswith(("primals", "tangents")):
            nbytes = sum(math.prod(map(typical, fake.shape)) * fake.itemsize for fake in tensors_of(saved))
            freed_after[max(readers(saved))] += nbytes
    enough = max(freed_after.total() // _MOST_FUNCTIONS, _LEAST_BYTES)
    points, held = set(), 0
    layers: collections.deque[list[Node]] = collections.deque([[]], _PRODUCTS_IN_A_LAYER)
    for node in graph.nodes:
        if node.target in _PRODUCTS:
            if held >= enough and not any(_awaits_fusion(nodes, node) for nodes in layers):
                points.add(node)
                held = 0
            layers.append([])
        layers[-1].append(node)
        held = 0 if stays_in_pytorch(node) else held + freed_after[node]
    return points


def _awaits_fusion(nodes: Sequence[Node], point: Node) -> bool:
    """Whether one of these would be stored only because the function ends at `point`."""

    def is_value(node: Node) -> bool:
        picks_a_result = node.target is operator.getitem
        return node.op == "call_function" and bool(tensors_of(node)) and (picks_a_result or memory_of(node) is node)

    for value in filter(is_value, nodes):
        users = [user for user in readers(value) if memory_of(user) is user]
        if users and all(user > point and user.op != "output" and user.target not in _PRODUCTS for user in users):
            return True
    return False
