"""`view(dtype)`: the same bits as another type, of any size."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map

from lightsched import te
from lightsched.frontend.builder.tensor import Tensor
from lightsched.frontend.value import Value, cast
from lightsched.ir import dtypes
from lightsched.pytorch.fakes import dtype_name, fake_of, tensors_of
from lightsched.pytorch.lowering.arrays import Array
from lightsched.pytorch.lowering.table import Call, aten, lowers

NARROW_FLOATS = (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
MOVES = (
    *(aten.cat.default, aten.clone.default, aten.copy.default, aten.flip.default, aten.repeat.default),
    *(aten.embedding.default, aten.gather.default, aten.index.Tensor, aten.index_select.default),
    *(aten.constant_pad_nd.default, aten.slice_scatter.default, aten.where.self),
)


@lowers(aten.view.dtype)
def _bit_cast(call: Call, x: Array, _: Any) -> Tensor:
    """Between sizes, the last dimension grows or shrinks, and the low bits come first."""
    old, new = (8 * dtypes.size_of(dtype) for dtype in (x.dtype, call.dtype))

    def bits(*index: Any) -> Value:
        return te.reinterpret(x[index], f"uint{old}")

    def split(*i: Value) -> Value:
        whole = bits(*i[:-1], i[-1] // (old // new))
        return te.reinterpret(cast(whole >> cast(i[-1] % (old // new) * new, whole.dtype), f"uint{new}"), call.dtype)

    def joined(*i: Value) -> Value:
        parts = (cast(bits(*i[:-1], i[-1] * (new // old) + k), f"uint{new}") << k * old for k in range(new // old))
        return te.reinterpret(functools.reduce(operator.or_, parts), call.dtype)

    if old == new:
        return call.compute(lambda *i: te.reinterpret(x[i], call.dtype))
    return call.compute(split if old > new else joined)


def move_packed_halves_as_integers(graph: Graph) -> None:
    """Where an 8- or 16-bit float tensor is only moved before it is viewed as another type, move its bits instead.

    Kernels hold such a float as a float32, which loses a NaN's payload, and packed data is full of NaNs.
    """
    twins: dict[Node, Node] = {}

    def is_narrow(node: Node) -> bool:
        return any(fake.dtype in NARROW_FLOATS for fake in tensors_of(node))

    def moved(node: Node) -> list[Node]:
        """The arguments whose elements the node's are."""
        if node.target is operator.getitem:
            return node.all_input_nodes if getattr(node.all_input_nodes[0].target, "is_view", False) else []
        if node.target is aten.view.dtype or not (node.target in MOVES or getattr(node.target, "is_view", False)):
            return []
        data = [each for each in node.all_input_nodes if any(x.is_floating_point() for x in tensors_of(each))]
        has_one_type = len({fake.dtype for each in (node, *data) for fake in tensors_of(each)}) == 1
        return data if has_one_type and all(isinstance(value, int | float) for value in _fill(node)) else []

    def twin_of(node: Node) -> Node:
        target: Any
        width = 8 * tensors_of(node)[0].element_size()
        bits = getattr(torch, f"int{width}")
        if moved(node):
            target, args = node.target, map_arg(node.args, lambda each: twins.get(each, each))
            for value in _fill(node):
                fill = dtypes.converted(np.array(value), dtype_name(fake_of(node).dtype))
                args = (*args[:2], int(fill.view(f"int{width}")))
        else:
            source = node.all_input_nodes[0] if node.target is aten.view.dtype else node
            target, args = aten.view.dtype, (twins.get(source, source), bits)
        with graph.inserting_after(node):
            twin = graph.call_function(target, args, node.kwargs if moved(node) else {})
        twin.meta = node.meta | {"val": tree_map(lambda fake: fake.view(bits), fake_of(node))}
        return twin

    casts = [node for node in graph.find_nodes(op="call_function", target=aten.view.dtype) if is_narrow(node.args[0])]
    wanted = {node.args[0] for node in casts}
    for node in reversed(graph.nodes):
        if node in wanted:
            wanted.update(moved(node))
    for node in [node for node in graph.nodes if node in wanted]:
        twins[node] = twin_of(node)
    for node in casts:
        node.update_arg(0, twins[node.args[0]])


def _fill(node: Node) -> tuple[Any, ...]:
    return node.args[2:] if node.target is aten.constant_pad_nd.default else ()
