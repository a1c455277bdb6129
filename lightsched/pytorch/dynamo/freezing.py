"""The option `freeze`: a model's parameters and buffers as constants.

Dynamo runs one graph for every instance of a module, so what is built belongs to the very tensors that it copied.

A write through `.data` raises no version. So a frozen weight's storage is marked as copy-on-write, with no other owner:
PyTorch takes that mark off, and copies nothing, before it lets anything write there.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch._dynamo.source import is_from_global_source
from torch.fx import GraphModule, Node
from torch.utils.weak import WeakIdKeyDictionary

from lightsched.errors import Error
from lightsched.pytorch.lowering.minifloats import e2m1_tables, is_e2m1_table
from lightsched.runtime.executable import Executable

# The storages of buffers that some graph changes, such as caches. They are no constants of any other graph either.
_STATE: Any = WeakIdKeyDictionary()
# For each marked storage, the value of `_changes` when it was last found without its mark.
_MARKED: Any = WeakIdKeyDictionary()
_changes = 0
_MOST_REFILLS_IN_A_ROW = 8
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
# `data_ptr()` would take the mark off.
_STAMP = (_is_marked, torch._C._storage_address, torch.Tensor.storage_offset, operator.attrgetter("_version"))  # type: ignore[attr-defined]


def weight_positions(dynamo_graph: GraphModule) -> set[int]:
    """The arguments that are parameters or a module's buffers, or global tables of fp4's values."""

    def is_weight(node: Node) -> bool:
        source = getattr(node.meta.get("grapharg"), "source", None)
        is_buffer = getattr(getattr(source, "base", None), "member", None) == "_buffers"
        if is_buffer or isinstance(node.meta.get("example_value"), torch.nn.Parameter):
            return True
        return source is not None and is_from_global_source(source) and is_e2m1_table(node.meta["grapharg"].example)

    return {i for i, node in enumerate(dynamo_graph.graph.find_nodes(op="placeholder")) if is_weight(node)}


def note_state(tensors: Iterable[torch.Tensor]) -> None:
    global _changes
    for storage in (tensor.untyped_storage() for tensor in tensors):
        if storage not in _STATE:
            _STATE[storage] = True
            _changes += 1


def _stamps(tensors: Sequence[torch.Tensor]) -> list[list[Any]]:
    return [[*map(part, tensors)] for part in _STAMP]


def _mark(tensor: torch.Tensor) -> None:
    torch._lazy_clone(tensor.detach())


def _try_watching(tensor: torch.Tensor) -> bool:
    """Whether changes to it will be seen. Functions that share a storage all learn here that it lost its mark."""
    global _changes
    if tensor.is_inference() or (storage := tensor.untyped_storage()) in _STATE:
        return False
    if not _is_marked(tensor) or storage not in _MARKED:
        try:
            _mark(tensor)
        except RuntimeError:  # the memory is a file's or another library's
            return False
        _changes += 1
        _MARKED[storage] = _changes
    return True


@attrs.define
class _Built:
    executable: Executable
    shapes: dict[str, torch.Size]  # of the constants
    watchers: list[Any]  # they drop this when one of its tensors dies, and its id may be used again
    tables: set[str]  # the constants that are part of its code, so that no refill reaches them
    changes: int = -1
    stamps: list[list[int]] = attrs.Factory(list)
    refills_in_a_row: int = 0

    def exposed(self, weights: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        """The constants that differ only in having lost their mark."""
        seen = zip(map(weights.__getitem__, self.shapes), zip(*self.stamps, strict=True), strict=True)
        return [x for x, old in seen if [part(x) for part in _STAMP] == [False, *old[1:]]]

    def outdated(self, constants: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        stamps = zip(*self.stamps, strict=True), zip(*_stamps([*constants.values()]), strict=True)
        return {
            name: x
            for (name, x), old, new in zip(constants.items(), *stamps, strict=True)
            if old != new or _MARKED[x.untyped_storage()] > self.changes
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
        else:
            built.refills_in_a_row = 0
        return built.executable, built.shapes

    def _brought_up_to_date(self, key: tuple[int, ...], weights: Mapping[str, torch.Tensor]) -> _Built:
        built = self._built.get(key)
        if built and built.refills_in_a_row >= _MOST_REFILLS_IN_A_ROW:
            # Whatever asks for a weight's address at every call, as a Triton kernel does, may write there each time.
            note_state(built.exposed(weights))
        constants = {name: each for name, each in weights.items() if _try_watching(each)}
        shapes, changes = {name: each.shape for name, each in constants.items()}, _changes
        stamps = _stamps([*constants.values()])
        outdated = built.outdated(constants) if built and shapes == built.shapes else {}
        if built is None or shapes != built.shapes or not built.tables.isdisjoint(outdated):
            _refuse_in_a_capture(constants)
            watchers = [weakref.ref(each, lambda _: self._built.pop(key, None)) for each in weights.values()]
            refills = built.refills_in_a_row + 1 if built and outdated else 0
            built = _Built(
                self._build(constants), shapes, watchers, {*e2m1_tables(constants)}, refills_in_a_row=refills
            )
        elif outdated:
            _refuse_in_a_capture(outdated)
            self._refill(built.executable, outdated)
            built.refills_in_a_row += 1
        else:
            built.refills_in_a_row = 0
        for each in constants.values():
            if not _is_marked(each):  # by our own reading of it
                _mark(each)
        built.changes, built.stamps, self._built[key] = changes, stamps, built
        return built


def _refuse_in_a_capture(weights: Mapping[str, torch.Tensor]) -> None:
    if any(each.is_cuda for each in weights.values()) and torch.cuda.is_current_stream_capturing():
        name = next(iter(weights))
        raise Error(f"the frozen weight {name!r} is new or has changed; call the model once before capturing it")
