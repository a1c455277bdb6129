"""Whether stores that share loops may each run to the end before the next begins, as stages do.

They may if no element is written in one iteration of the shared loops and touched in another.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import attrs

from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.linear import Linear
from lightsched.analysis.index.simplify import linear
from lightsched.errors import Error
from lightsched.frontend.tvmscript.stores import Loop, Recording, Snapshot, Store, Variable
from lightsched.ir.expr import ONE, Expr, axis, symbols_of
from lightsched.ir.traverse import rewrite, substitute

_MAX_COMPARISONS = 200_000


@attrs.frozen
class Access:
    """`writer` identifies the stage of a write, and is None for a read. `pinned` is as in a Placement."""

    variable: Variable
    indices: tuple[Expr, ...]
    loops: tuple[Loop, ...]
    store: Store = attrs.field(eq=False)
    writer: int | None = None
    pinned: frozenset[Expr] = frozenset()


def privatise(recording: Recording) -> set[Variable]:
    """Give each iteration its own copy of scratch buffers that a loop reuses, and return those buffers."""
    around: dict[Variable, list[Loop]] = {}
    for store in recording.stores:
        if not store.variable.is_parameter:
            indexing = store.indexing_axes
            unused = [loop for loop in store.loops if loop.axis not in indexing and loop.extent is not ONE]
            around[store.variable] = [loop for loop in around.get(store.variable, unused) if loop in unused]
    for snapshot in recording.snapshots.values():
        if around.get(snapshot.variable):
            around[snapshot.variable] = [loop for loop in around[snapshot.variable] if loop in snapshot.loops]
    prefixes = {
        variable: tuple(loop.axis for loop in loops)
        for variable, loops in around.items()
        if loops and not any(loop.extent.has_load for loop in loops)
    }
    if not prefixes:
        return set()
    for variable, prefix in prefixes.items():
        variable.shape = tuple(loop.extent for loop in prefix) + variable.shape

    def widen(expr: Expr) -> Expr:
        if expr.op != "load":
            return expr
        snapshot = recording.snapshots[expr.value]
        return recording.load(snapshot, prefixes.get(snapshot.variable, ()) + expr.args)

    for store in recording.stores:
        for loop in store.loops:
            if loop.extent.has_load and rewrite(loop.extent, widen) is not loop.extent:
                raise Error("a loop's extent is read from a buffer that an outer loop reuses", store.location)
    recording.stores = [
        attrs.evolve(
            store,
            indices=prefixes.get(store.variable, ()) + tuple(rewrite(index, widen) for index in store.indices),
            value=rewrite(store.value, widen),
            guards=tuple(rewrite(guard, widen) for guard in store.guards),
        )
        for store in recording.stores
    ]
    return set(prefixes)


def read_access(store: Store, snapshot: Snapshot, indices: tuple[Expr, ...]) -> Access:
    loops = store.loops if store.is_init and snapshot.variable is store.variable else snapshot.loops
    return Access(snapshot.variable, indices, loops, store)


def check_distribution(accesses: Iterable[Access]) -> None:
    nests: dict[tuple[Variable, Loop], dict[Access, None]] = defaultdict(dict)
    for access in accesses:
        for loop in access.loops:
            if loop.extent is not ONE:
                nests[access.variable, loop][access] = None
    compared: set[tuple[Access, Access]] = set()
    for (_, loop), together in nests.items():
        if any(
            all(index is loop.axis for index in column) for column in zip(*(a.indices for a in together), strict=True)
        ):
            continue  # each iteration of this loop has a slice to itself
        for write in (access for access in together if access.writer is not None):
            for other in together:
                if other.writer == write.writer or (write, other) in compared:
                    continue
                compared.add((write, other))
                if len(compared) > _MAX_COMPARISONS:
                    raise Error(f"one loop holds too many stores to {write.variable.name!r}", write.store.location)
                if not _independent(write, other):
                    raise Error(_describe(write, other), other.store.location)


def _describe(write: Access, other: Access) -> str:
    name = write.variable.name
    if other.writer is None:
        return f"{name!r} is read where another iteration of the same loop writes it; such a scan is not supported"
    return f"two stores in one loop write the same elements of {name!r} in different iterations, which is not supported"


def _independent(write: Access, other: Access) -> bool:
    shared = {loop.axis for loop in write.loops if loop in other.loops and loop.extent is not ONE}
    if write.indices == other.indices and shared <= write.pinned:
        return True
    # Where places come from data, nothing can be proved, and the word of the blocks stands, unless one accumulates.
    accumulates = any(load.args == write.indices for load in write.store.loads)
    if not accumulates and all(any(index.has_load for index in access.indices) for access in (write, other)):
        placing = {symbol for index in write.indices for symbol in symbols_of(index)}
        shared -= write.store.spatial_axes & other.store.spatial_axes & placing
    # Take the other access in an iteration of its own, and find the loops in which the two must agree.
    apart = {s: axis(f"{s.value}'", s.extent) for index in other.indices for s in symbols_of(index) if s.op == "axis"}
    while shared:
        gaps = [linear(a) - linear(substitute(b, apart)) for a, b in zip(write.indices, other.indices, strict=True)]
        if any(map(_never_zero, gaps)):
            return True
        agreed = {loop for loop in shared if loop in apart and _forces_agreement(gaps, loop, apart[loop])}
        if not agreed:
            return False
        shared -= agreed
        apart = {loop: copy for loop, copy in apart.items() if loop not in agreed}
    return True


def _never_zero(gap: Linear) -> bool:
    if any(atom.has_load for atom in gap.terms):
        return False
    step = math.gcd(*gap.terms.values())
    if step and gap.constant % step:
        return True
    return NO_FACTS.is_nonnegative(gap - 1) or NO_FACTS.is_nonnegative(gap * -1 - 1)


def _forces_agreement(gaps: Sequence[Linear], loop: Expr, copy: Expr) -> bool:
    """Whether some gap is `step * (loop - copy)` and a rest that is smaller than one step."""
    for gap in gaps:
        step = gap.terms.get(loop, 0)
        if step and gap.terms.get(copy) == -step:
            low, high = gap.without(loop).without(copy).bounds
            if max(-low, high) < abs(step):
                return True
    return False
