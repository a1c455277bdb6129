"""Stages, functions and modules.

A function is a list of stages in dependency order. Each stage defines every element of its
buffers, and no buffer is defined twice: an update in place reads one buffer and defines another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import attrs

from lightsched.errors import Error, Location
from lightsched.ir.expr import TRUE, Buffer, Expr, binary, const, slot, symbols_of
from lightsched.ir.traverse import loads_in

SIMPLE_COMBINERS = ("add", "mul", "max", "min", "and", "or", "xor")


@attrs.frozen
class Combiner:
    """One step of a reduction: `running = results(running, incoming)`, all over slots.

    `running` has one slot per output of the stage, and `incoming` one per value. An associative
    combiner pairs them up, type for type, and may be applied in any order and grouping. Any other is
    applied serially, in row-major order of the reduction axes. Steps do not round 16-bit floats.
    """

    running: tuple[Expr, ...]
    incoming: tuple[Expr, ...]
    results: tuple[Expr, ...]
    associative: bool

    @staticmethod
    def simple(ops: Sequence[str], dtypes: Sequence[str]) -> Combiner:
        """Independent reductions, each by an operation from SIMPLE_COMBINERS."""
        running = tuple(slot(f"running{i}", dtype) for i, dtype in enumerate(dtypes))
        incoming = tuple(slot(f"incoming{i}", dtype) for i, dtype in enumerate(dtypes))
        return Combiner(running, incoming, tuple(map(binary, ops, running, incoming)), associative=True)

    @property
    def simple_ops(self) -> tuple[str, ...] | None:
        """The operation of each output, if this is a combiner that `simple` makes."""
        parts = zip(self.results, self.running, self.incoming, strict=False)
        if self.associative and all(r.op in SIMPLE_COMBINERS and r.args == (a, b) for r, a, b in parts):
            return tuple(result.op for result in self.results)
        return None


@attrs.frozen
class Reduction:
    """How a stage folds its values over further axes."""

    axes: tuple[Expr, ...]  # an extent may mention the stage's own axes
    combiner: Combiner
    initial: tuple[Expr, ...]  # one per output, over the stage's own axes; applied exactly once
    where: Expr = TRUE  # points where this is false are skipped, and their values are not read
    sorts: bool = False  # see `sorting`
    solves: bool = attrs.field(default=False, kw_only=True)  # see `solving`
    is_coarse: bool = False  # a product of fp8 values that may keep as few bits as their tensor cores do
    has_distinct_places: bool = False  # a scatter whose author declares that no two updates have one place

    @staticmethod
    def sorting(along: Expr, key_type: str) -> Reduction:
        """No fold, but a stable sort by the stage's one value, an unsigned key that does not mention its last axis.

        Element p along that axis, which is no longer than `along`, is the point with p points before it in that order.
        """
        position = slot("running0", "int32")
        combiner = Combiner((position,), (slot("incoming0", key_type),), (position,), associative=False)
        return Reduction((along,), combiner, (const(0, "int32"),), sorts=True)

    @staticmethod
    def solving(along: Expr, dtype: str) -> Reduction:
        """No fold, but forward substitution. The stage's last two axes are the rows i and the columns of the unknowns.

        Its values are a matrix, over i and `along` but no column, and the right side, which does not mention `along`.
        Row i is `(right side - sum of matrix * row k, for k < i) / matrix at k = i`. Steps do not round 16-bit floats.
        """
        unknown, incoming = slot("running0", dtype), (slot("incoming0", dtype), slot("incoming1", dtype))
        combiner = Combiner((unknown,), incoming, (unknown,), associative=False)
        return Reduction((along,), combiner, (const(0, dtype),), solves=True)

    @property
    def is_fold(self) -> bool:
        return not (self.sorts or self.solves)


@attrs.frozen
class Destination:
    """Where a patch goes: `after` is `before`, but with the stage's elements at `indices` wherever `where` holds.

    No two of those have one place. Only the scheduler makes patches; see `analysis/updates.py`.
    """

    before: Buffer | None  # None if the patch covers all
    after: Buffer
    indices: tuple[Expr, ...]
    where: Expr
    waits_for: tuple[Buffer, ...] = ()  # what earlier launches must have stored: `before`, and its readers' results


@attrs.frozen(eq=False)
class Stage:
    """`outputs[axes] = values`, or with a reduction the fold of `values` over its axes.

    There is one axis per dimension, with that dimension's extent. Only a reduction has several
    outputs, and they have one shape.
    """

    name: str
    outputs: tuple[Buffer, ...]
    axes: tuple[Expr, ...]
    values: tuple[Expr, ...]
    reduction: Reduction | None = None
    location: Location | None = None
    destination: Destination | None = None
    reads: tuple[Buffer, ...] = attrs.field(init=False, repr=False)

    @reads.default
    def _find_reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(load.value for load in loads_in(self.expressions)))

    @property
    def expressions(self) -> tuple[Expr, ...]:
        """Everything that the stage evaluates."""
        if self.destination is not None:
            return (*self.values, *self.destination.indices, self.destination.where)
        if self.reduction is None:
            return self.values
        extents = (axis.extent for axis in self.reduction.axes)
        return (*self.values, *self.reduction.initial, self.reduction.where, *extents)


@attrs.frozen
class Parameter:
    """One name in a function's signature. A buffer updated in place has both `input` and `output`."""

    name: str
    input: Buffer | None = None  # what the caller passes; no stage defines it
    output: Buffer | None = None  # what the caller gets back; a stage defines it
    scalar: Expr | None = None  # a `scalar` node, or a `dim` when the parameter is also a size


@attrs.frozen
class Check:
    """A call fails with `message` unless every element of `holds`, which a stage with no reduction defines, is true."""

    holds: Buffer
    message: str


@attrs.frozen(eq=False, repr=False)
class Function:
    name: str
    parameters: tuple[Parameter, ...]
    stages: tuple[Stage, ...]
    location: Location | None = None
    # Of a whole model: the weights that come with it, by parameter name, and the outputs' names in the model's order.
    bound: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True)
    returns: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    requires: tuple[Expr, ...] = attrs.field(default=(), kw_only=True)  # conditions on the dims, checked at each call
    checks: tuple[Check, ...] = attrs.field(default=(), kw_only=True)  # conditions on the data, asserted by kernels

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return tuple(parameter.input for parameter in self.parameters if parameter.input)

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return tuple(parameter.output for parameter in self.parameters if parameter.output)

    @property
    def roots(self) -> tuple[Buffer, ...]:
        """What a call must compute."""
        return (*self.outputs, *(check.holds for check in self.checks))

    def stages_named(self, names: Iterable[str]) -> list[Stage]:
        """In their order. A name that no stage has is passed over."""
        return [self.stages[place] for place in sorted(place for name in names for place in self._places.get(name, ()))]

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, stage in enumerate(self.stages):
            places.setdefault(stage.name, []).append(place)
        return places

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the symbolic sizes, sorted."""
        extents = [extent for buffer in self.inputs + self.outputs for extent in buffer.shape]
        extents += [parameter.scalar for parameter in self.parameters if parameter.scalar]
        for stage in self.stages:
            extents += [*stage.axes, *stage.expressions]
        return tuple(sorted({s.value for extent in extents for s in symbols_of(extent) if s.op == "dim"}))


@attrs.frozen(eq=False, repr=False)
class Module:
    """Verified functions with distinct names."""

    functions: tuple[Function, ...]
    refused: Mapping[str, Error] = attrs.field(factory=dict, kw_only=True)  # each is raised when it is asked for
    graphs: Mapping[str, Callable[[], Function]] = attrs.field(factory=dict, kw_only=True)  # read only when named

    def function(self, name: str | None = None) -> Function:
        """The function called `name`, or the only one."""
        names = [function.name for function in self.functions]
        if name is None and len(names) == 1 and not self.refused:
            return self.functions[0]
        if name in names:
            return self.functions[names.index(name)]
        if isinstance(name, str) and name in self.refused:
            raise Error(self.refused[name].cause, self.refused[name].location)
        if isinstance(name, str) and name in self.graphs:
            return self.graphs[name]()
        names = [*self.graphs, *names, *self.refused]
        problem = "several functions; choose one with function=" if name is None else f"no function {name!r}"
        raise Error(f"the module has {problem} (it has {', '.join(names)})")

    def __repr__(self) -> str:
        others = [f"# {name} is refused: {error}" for name, error in self.refused.items()]
        return "\n\n".join([*map(repr, self.functions), *others])
