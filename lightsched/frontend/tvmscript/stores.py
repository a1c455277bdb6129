"""A TVMScript function as a flat list of stores, each with the loops and conditions around it."""

from __future__ import annotations

import attrs

from lightsched.errors import Location
from lightsched.frontend.names import Distinct
from lightsched.ir.expr import Buffer, Expr, load, symbols_of
from lightsched.ir.traverse import loads_in


@attrs.define(eq=False)
class Variable:
    """A buffer as TVMScript sees it: memory that may be written many times."""

    name: str
    shape: tuple[Expr, ...]
    dtype: str
    is_parameter: bool = False
    version: int = 0  # how many stores to it have been read so far


@attrs.frozen(eq=False)
class Loop:
    """`axis` runs from 0 to `extent`. If that depends on data or outer loops, the axis's own only bounds it."""

    axis: Expr
    extent: Expr


@attrs.frozen(eq=False)
class Block:
    name: str


@attrs.frozen
class Snapshot:
    """A variable at one place in the text. A let can carry a load far from where it was made."""

    variable: Variable
    version: int
    loops: tuple[Loop, ...]


@attrs.frozen(eq=False)
class Store:
    variable: Variable
    version: int  # of the variable, after this store
    indices: tuple[Expr, ...]
    value: Expr
    loops: tuple[Loop, ...]
    guards: tuple[Expr, ...]
    block: Block | None
    reduce_axes: frozenset[Expr]  # those that a block declares as reduction axes
    spatial_axes: frozenset[Expr]  # those whose iterations the blocks around it declare independent
    is_init: bool
    location: Location

    @property
    def indexing_axes(self) -> frozenset[Expr]:
        return frozenset(symbol for index in self.indices for symbol in symbols_of(index) if symbol.op == "axis")

    @property
    def loads(self) -> list[Expr]:
        return loads_in([self.value, *self.indices, *self.guards, *(loop.extent for loop in self.loops)])


@attrs.define
class Recording:
    """The stores in textual order. Their loads read stand-in buffers, one for each snapshot."""

    stores: list[Store] = attrs.Factory(list)
    snapshots: dict[Buffer, Snapshot] = attrs.Factory(dict)
    _stand_ins: dict[Snapshot, Buffer] = attrs.Factory(dict)

    def load(self, snapshot: Snapshot, indices: tuple[Expr, ...]) -> Expr:
        variable = snapshot.variable
        # A variable gains dimensions when each iteration gets its own copy.
        if snapshot not in self._stand_ins or self._stand_ins[snapshot].shape != variable.shape:
            buffer = Buffer(Distinct(variable.name), variable.shape, variable.dtype)
            self._stand_ins[snapshot] = buffer
            self.snapshots[buffer] = snapshot
        return load(self._stand_ins[snapshot], indices)
