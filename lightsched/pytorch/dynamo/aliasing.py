"""Inputs that share memory with one that the graph changes.

Tracing allows for those that do so in the traced call, but Dynamo does not guard that the others stay apart.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph

from lightsched.pytorch.fakes import fake_of
from lightsched.runtime import overlap


class SharedMemory(Exception):
    """The graph cannot take this call, and has changed nothing. The message names the two inputs."""


class AliasCheck:
    """`changed` has the positions of the arguments that the graph writes to, and `names` those of all."""

    def __init__(self, graph: Graph, changed: Collection[int], names: Sequence[str]) -> None:
        fakes = [fake_of(node) for node in graph.find_nodes(op="placeholder")]
        self._positions = [i for i, x in enumerate(fakes) if isinstance(x, torch.Tensor) and x.layout == torch.strided]
        self._changed = [n for n, position in enumerate(self._positions) if position in changed]
        self._names = [names[position] for position in self._positions]
        self._overlapping = functools.lru_cache(64)(self._first_overlap)

    def __call__(self, args: Sequence[Any]) -> None:
        tensors = [*map(args.__getitem__, self._positions)]
        storages = [*map(torch._C._storage_address, tensors)]  # type: ignore[attr-defined]
        if len({*storages}) == len(storages):
            return
        written = {storages[n] for n in self._changed}
        near = ((n, tensors[n]) for n, storage in enumerate(storages) if storage in written)
        if pair := self._overlapping(tuple((n, x.data_ptr(), x.shape, x.stride(), x.itemsize) for n, x in near)):
            raise SharedMemory(f"the graph changes {pair[0]!r}, which shares memory with {pair[1]!r} in this call")

    def _first_overlap(self, layouts: tuple[tuple[Any, ...], ...]) -> tuple[str, str] | None:
        views = {
            n: overlap.phantom(address, tuple(shape), tuple(itemsize * stride for stride in strides), itemsize)
            for n, address, shape, strides, itemsize in layouts
        }
        pairs = ((n, other) for n in self._changed for other in views if other != n)
        return next(((self._names[a], self._names[b]) for a, b in pairs if overlap.share(views[a], views[b])), None)
