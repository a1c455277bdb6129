"""The option `freeze`: a model's parameters and buffers as constants.

Dynamo runs one graph for every instance of a module, so what is built belongs to the very tensors that it copied.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch.fx import GraphModule, Node
from torch.utils.weak import WeakIdKeyDictionary

from lightsched.errors import Error
from lightsched.runtime.executable import Executable

# The storages of buffers that some graph changes, such as caches. They are no constants of any other graph either.
_STATE: Any = WeakIdKeyDictionary()
_changes = 0
_VERSION = operator.attrgetter("_version")


def weight_positions(dynamo_graph: GraphModule) -> set[int]:
    """The arguments that are parameters or a module's buffers."""

    def is_weight(node: Node) -> bool:
        container = getattr(getattr(node.meta.get("grapharg"), "source", None), "base", None)
        is_buffer = getattr(container, "member", None) == "_buffers"
        return is_buffer or isinstance(node.meta.get("example_value"), torch.nn.Parameter)

    return {i for i, node in enumerate(dynamo_graph.graph.find_nodes(op="placeholder")) if is_weight(node)}


def note_state(tensors: Iterable[torch.Tensor]) -> None:
    global _changes
    for storage in (tensor.untyped_storage() for tensor in tensors):
        if storage not in _STATE:
            _STATE[storage] = True
            _changes += 1


def _stamps(tensors: Sequence[torch.Tensor]) -> tuple[list[int], list[int]]:
    """A write in place raises a tensor's version, and `tensor.data = ...` changes its address."""
    return [*map(torch.Tensor.data_ptr, tensors)], [*map(_VERSION, tensors)]


def _can_freeze(tensor: torch.Tensor) -> bool:
    """An inference tensor has no version, so its changes cannot be seen."""
    return not tensor.is_inference() and tensor.untyped_storage() not in _STATE


@attrs.define
class _Built:
    executable: Executable
    shapes: dict[str, torch.Size]  # of the constants
    watchers: list[Any]  # they drop this when one of its tensors dies, and its id may be used again
    changes: int = -1
    stamps: tuple[list[int], list[int]] = ([], [])
    storages: list[Any] = attrs.Factory(list)  # weak: the address of one that has died may be used again

    def watch(self, tensors: Sequence[torch.Tensor]) -> None:
        own = weakref.ref(self)

        def doubt(_: Any) -> None:
            if built := own():
                built.changes = -1

        self.stamps, self.storages = _stamps(tensors), [weakref.ref(x.untyped_storage(), doubt) for x in tensors]

    def outdated(self, constants: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        seen = zip(constants.items(), self.storages, *self.stamps, strict=True)
        return {
            name: x
            for (name, x), storage, address, version in seen
            if storage() is not x.untyped_storage() or (address, version) != (x.data_ptr(), x._version)
        }


class Frozen:
    """A region's executables, one for each set of weights that it has been called with."""

    def __init__(
        self,
        build: Callable[[Mapping[str, torch.Tensor]], Executable],
        refill: Callable[[Executable, Mapping[str, torch.Tensor]], None],
    ) -> None:
        self._build, self._refill = build, refill
        self._built: dict[tuple[int, ...], _Built] = {}

    def executable_for(self, weights: Mapping[str, torch.Tensor]) -> tuple[Executable, Iterable[str]]:
        """And the weights that it holds, which a call leaves out."""
        key = tuple(map(id, weights.values()))
        built = self._built.get(key)
        if (
            built is None
            or built.changes != _changes
            or built.stamps != _stamps([*map(weights.__getitem__, built.shapes)])
        ):
            built = self._brought_up_to_date(key, weights)
        return built.executable, built.shapes

    def _brought_up_to_date(self, key: tuple[int, ...], weights: Mapping[str, torch.Tensor]) -> _Built:
        built, changes = self._built.get(key), _changes
        constants = {name: each for name, each in weights.items() if _can_freeze(each)}
        shapes = {name: each.shape for name, each in constants.items()}
        if built is None or shapes != built.shapes:
            _refuse_in_a_capture(constants)
            watchers = [weakref.ref(each, lambda _: self._built.pop(key, None)) for each in weights.values()]
            built = _Built(self._build(constants), shapes, watchers)
        elif outdated := built.outdated(constants):
            _refuse_in_a_capture(outdated)
            self._refill(built.executable, outdated)
        built.watch([*constants.values()])
        built.changes, self._built[key] = changes, built
        return built


def _refuse_in_a_capture(weights: Mapping[str, torch.Tensor]) -> None:
    if any(each.is_cuda for each in weights.values()) and torch.cuda.is_current_stream_capturing():
        name = next(iter(weights))
        raise Error(f"the frozen weight {name!r} is new or has changed; call the model once before capturing it")
