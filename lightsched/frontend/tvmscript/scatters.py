"""Stores whose places come from data."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.analysis.index.simplify import linear
from lightsched.frontend.names import Names
from lightsched.frontend.tvmscript.stores import Loop, Recording, Store
from lightsched.ir.expr import ONE, axis, binary, if_then_else, slot, symbols_of
from lightsched.ir.scatters import mentions
from lightsched.ir.traverse import loads_in, replace


def declares_distinct_places(stores: Sequence[Store], loops: Sequence[Loop]) -> bool:
    """Whether blocks have declared that no two iterations of `loops` store to one element.

    The declaration counts only where it can be true, and where a collision would decide the result. A loop that no
    place depends on collides for certain, and a value that follows from its place may well be stored twice.
    """
    axes, indices = [loop.axis for loop in loops if loop.extent is not ONE], stores[0].indices
    lookups = loads_in(indices)
    placing = {atom for index in indices for atom in linear(index).terms}.union(*map(symbols_of, lookups))
    is_declared = all(each in store.spatial_axes and each in placing for each in axes for store in stores)
    settled = {lookup: slot("place", lookup.dtype) for lookup in lookups}
    return bool(lookups) and is_declared and mentions((replace(store.value, settled) for store in stores), axes)


def join_neighbours(recording: Recording) -> None:
    """Make one store of those that fill neighbouring slices at one place, as a key and its value do in a cache."""
    seen = {(snapshot.variable, snapshot.version) for snapshot in recording.snapshots.values()}
    written = {(store.variable, store.loops[:1]) for store in recording.stores}

    def reads_own_loop(store: Store) -> bool:
        return any((recording.snapshots[load.value].variable, store.loops[:1]) in written for load in store.loads)

    runs: list[list[Store]] = []
    for store in recording.stores:
        is_next = runs and _continues(runs[-1], store) and (store.variable, store.version - 1) not in seen
        if is_next and not any(map(reads_own_loop, (runs[-1][0], store))):
            runs[-1].append(store)
        else:
            runs.append([store])
    recording.stores = [_joined(run) if len(run) > 1 else run[0] for run in runs]


def _differing(a: Store, b: Store) -> list[int]:
    return [d for d, (first, second) in enumerate(zip(a.indices, b.indices, strict=True)) if first is not second]


def _continues(run: list[Store], store: Store) -> bool:
    first = run[0]
    if store.variable is not first.variable or not any(index.has_load for index in store.indices):
        return False
    if (store.loops, store.guards) != (first.loops, first.guards) or first.is_init or store.is_init:
        return False
    differing = _differing(first, store)
    if len(differing) != 1 or (len(run) > 1 and differing != _differing(first, run[1])):
        return False
    start, index = first.indices[differing[0]], store.indices[differing[0]]
    return start.op == index.op == "const" and index.value == start.value + len(run)


def _joined(run: list[Store]) -> Store:
    first, last = run[0], run[-1]
    (dimension,) = _differing(first, last)
    part = axis(Names(loop.axis.value for loop in first.loops).claim("slice"), len(run))
    value = last.value
    for number, store in reversed(list(enumerate(run[:-1]))):
        value = if_then_else(binary("eq", part, number), store.value, value)
    return attrs.evolve(
        last,
        indices=tuple(part + index if d == dimension else index for d, index in enumerate(first.indices)),
        value=value,
        loops=(*first.loops, Loop(part, part.extent)),
        spatial_axes=frozenset.intersection(*(store.spatial_axes for store in run)) | {part},
    )
