"""Complex arithmetic that ends in `view_as_real`, as a rotary embedding does, rewritten over pairs of reals."""

from __future__ import annotations

from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from lightsched.pytorch.fakes import fake_of, tensors_of
from lightsched.pytorch.lowering.table import arguments_of, aten

_ALONG_A_DIMENSION = (aten.slice.Tensor, aten.select.int, aten.index_select.default, aten.unsqueeze.default)


def split_complex_numbers(graph: Graph) -> None:
    for view in graph.find_nodes(op="call_function", target=aten.view_as_real.default):
        with graph.inserting_before(view):
            pairs = _Rewriter(graph, view).rewritten(view.all_input_nodes[0])
        if pairs is not None:
            view.replace_all_uses_with(pairs)
            graph.erase_node(view)
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and _is_complex(node) and not node.is_impure():
            graph.erase_node(node)


def _is_complex(argument: Any) -> bool:
    return isinstance(argument, Node) and any(fake.is_complex() for fake in tensors_of(argument))


class _Rewriter:
    """A complex tensor's pairs are a real one with a last dimension of 2."""

    def __init__(self, graph: Graph, origin: Node) -> None:
        self._graph, self._origin = graph, origin
        self._pairs: dict[Node, Node] = {}

    def _call(self, target: Any, *args: Any) -> Node:
        node = self._graph.call_function(target, args)
        node.meta = self._origin.meta | {"val": target(*map_arg(args, fake_of))}
        return node

    def _pairs_of(self, node: Node) -> Node:
        """What is not rewritten is PyTorch's, and a view of it costs nothing."""
        if node not in self._pairs:
            self._pairs[node] = self.rewritten(node) or self._call(aten.view_as_real.default, node)
        return self._pairs[node]

    def _parts(self, node: Node) -> list[Node]:
        return [self._call(aten.select.int, self._pairs_of(node), -1, part) for part in (0, 1)]

    def _joined(self, *parts: Node) -> Node:
        return self._call(aten.cat.default, [self._call(aten.unsqueeze.default, part, -1) for part in parts], -1)

    def rewritten(self, node: Node) -> Node | None:
        target, call = node.target, self._call
        if node.op != "call_function" or not hasattr(target, "_schema") or not node.all_input_nodes:
            return None
        if any(_is_complex(each) and fake_of(each).is_conj() for each in (node, *node.all_input_nodes)):
            return None
        (x, *others), _ = arguments_of(node)
        if target is aten.view_as_complex.default:
            return x
        if target is aten.polar.default:
            waves = (call(wave, others[0]) for wave in (aten.cos.default, aten.sin.default))
            return self._joined(*(call(aten.mul.Tensor, x, wave) for wave in waves))
        if target is aten.complex.default and str(fake_of(x).shape) == str(fake_of(others[0]).shape):
            return self._joined(x, others[0])
        if not _is_complex(x):
            return None
        if target is aten.mul.Tensor and _is_complex(others[0]) and fake_of(x).dtype == fake_of(others[0]).dtype:
            (a, b), (c, d) = self._parts(x), self._parts(others[0])
            ac, bd, ad, bc = (call(aten.mul.Tensor, *factors) for factors in ((a, c), (b, d), (a, d), (b, c)))
            return self._joined(call(aten.sub.Tensor, ac, bd), call(aten.add.Tensor, ad, bc))
        if target in (aten.view.default, aten.expand.default):
            return call(target, self._pairs_of(x), [*others[0], 2])
        if target in _ALONG_A_DIMENSION:
            rank = fake_of(node if target is aten.unsqueeze.default else x).ndim
            return call(target, self._pairs_of(x), others[0] % rank, *others[1:]) if rank else None
        if target is aten.permute.default:
            return call(target, self._pairs_of(x), [*(d % len(others[0]) for d in others[0]), len(others[0])])
        if target in (aten.index.Tensor, aten.alias.default, aten.clone.default):
            return call(target, self._pairs_of(x), *others)
        return None
