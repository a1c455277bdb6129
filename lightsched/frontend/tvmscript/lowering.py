"""From stores to stages. Each store, or each tuple of accumulators, defines a new version of its buffer."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.simplify import conjuncts, simplify
from lightsched.errors import Error, Location
from lightsched.frontend.chains import shallow
from lightsched.frontend.combiners import recognise, running_slots, split_first_step
from lightsched.frontend.names import Names
from lightsched.frontend.translate import translate
from lightsched.frontend.tvmscript.coverage import is_impossible
from lightsched.frontend.tvmscript.dependences import Access, check_distribution, privatise, read_access
from lightsched.frontend.tvmscript.placement import Placement, place, upper_bound
from lightsched.frontend.tvmscript.scatters import declares_distinct_places, join_neighbours
from lightsched.frontend.tvmscript.stores import Loop, Recording, Store, Variable
from lightsched.ir import expr as ir
from lightsched.ir.expr import FALSE, ONE, TRUE, ZERO, Buffer, Expr, all_of, binary, const, symbols_of
from lightsched.ir.function import Function, Parameter, Reduction, Stage
from lightsched.ir.scatters import mentions
from lightsched.ir.traverse import loads_in, substitute


@attrs.define(eq=False)
class _Group:
    """The stores of one stage, and the loops that it reduces over."""

    stores: list[Store]
    placement: Placement
    reduced: list[Loop] = attrs.Factory(list)


@attrs.frozen
class _Update:
    """Where `condition` holds, each of a group's variables takes its value, which may mention the running slots."""

    values: list[Expr]
    condition: Expr
    axes: tuple[Expr, ...]  # of the reduction, if there is one


@attrs.frozen
class _Version:
    """A variable after some store. `unwritten` is over `axes`, and true where the original value survives."""

    buffer: Buffer
    axes: tuple[Expr, ...] = ()
    unwritten: Expr = TRUE
    stage: Stage | None = None
    store: Store | None = None

    def unwritten_at(self, indices: Sequence[Expr]) -> Expr:
        return substitute(self.unwritten, dict(zip(self.axes, indices, strict=False)))


def lower(name: str, parameters: dict[str, Variable | Expr], recording: Recording, location: Location) -> Function:
    lowering = _Lowering(recording, parameters)
    stages = lowering.stages()
    outputs = {key: lowering.output(p) for key, p in parameters.items() if isinstance(p, Variable) and p.version}
    live = set(outputs.values())
    needed = []
    for stage in reversed(stages):
        if not live.isdisjoint(stage.outputs):
            live.update(stage.reads)
            needed.append(stage)
    signature = []
    for key, parameter in parameters.items():
        if isinstance(parameter, Variable):
            original = lowering.version(parameter, 0).buffer
            is_input = original in live or key not in outputs
            signature.append(Parameter(key, original if is_input else None, outputs.get(key)))
        else:
            signature.append(Parameter(key, scalar=parameter))
    return Function(name, tuple(signature), tuple(reversed(needed)), location)


class _Lowering:
    def __init__(self, recording: Recording, parameters: dict[str, Variable | Expr]) -> None:
        self._recording = recording
        self._private = privatise(recording)
        join_neighbours(recording)
        self._names = Names(parameters)
        self._parameter_names = {p: key for key, p in parameters.items() if isinstance(p, Variable)}
        self._versions: dict[tuple[Variable, int], _Version] = {}
        self._original_is_read: set[Variable] = set()

    def stages(self) -> list[Stage]:
        groups = self._group()
        check_distribution(access for number, group in enumerate(groups) for access in self._accesses(group, number))
        stages = []
        for group in groups:
            try:
                stages.append(self._lower(group))
            except Error as error:
                raise Error(error.cause, group.stores[0].location) from None
        # A partial write carries the original values along; where nothing ever sees them, zero will do.
        unseen = {
            version.buffer
            for (variable, number), version in self._versions.items()
            if number == 0 and variable.version and not self._needs_original(variable)
        }
        return [stage if unseen.isdisjoint(stage.reads) else _with_zeros(stage, unseen) for stage in stages]

    def output(self, variable: Variable) -> Buffer:
        return self.version(variable, variable.version).buffer

    def version(self, variable: Variable, number: int) -> _Version:
        while number and (variable, number) not in self._versions:
            number -= 1  # from the middle of a tuple reduction, whose other elements are as they were before it
        if (variable, number) not in self._versions:
            self._versions[variable, 0] = _Version(self._new_buffer(variable, 0))
        return self._versions[variable, number]

    def _new_buffer(self, variable: Variable, number: int) -> Buffer:
        name = self._parameter_names.get(variable, variable.name)
        if number != variable.version:
            name = self._names.claim(f"{name}_{number or 'in'}")
        elif not variable.is_parameter:
            name = self._names.claim(name)
        return Buffer(name, variable.shape, variable.dtype)

    def _needs_original(self, variable: Variable) -> bool:
        if variable in self._original_is_read:
            return True
        return variable.is_parameter and not is_impossible(self.version(variable, variable.version).unwritten)

    def _group(self) -> list[_Group]:
        groups: list[_Group] = []
        for store in self._recording.stores:
            if groups and _joins(groups[-1], store):
                groups[-1].stores.append(store)
                continue
            try:
                groups.append(_Group([store], place(store)))
            except Error as error:
                raise Error(error.cause, store.location) from None
        for group in groups:
            group.reduced = [loop for loop in group.placement.repeats if _may_reduce(loop, group.stores[0])]
        return groups

    def _is_running(self, group: _Group, load: Expr) -> bool:
        """Whether a load reads one of the group's accumulators afresh in every iteration."""
        snapshot = self._recording.snapshots[load.value]
        first = next((store for store in group.stores if store.variable is snapshot.variable), None)
        if first is None or not group.reduced or any(loop not in snapshot.loops for loop in first.loops):
            return False
        return load.args == first.indices or [*map(simplify, load.args)] == [*map(simplify, first.indices)]

    def _accesses(self, group: _Group, number: int) -> list[Access]:
        accesses = []
        for store in group.stores:
            accesses.append(Access(store.variable, store.indices, store.loops, store, number, group.placement.pinned))
            for load in store.loads:
                snapshot = self._recording.snapshots[load.value]
                if snapshot.variable.version and not self._is_running(group, load):
                    accesses.append(read_access(store, snapshot, load.args))
        return accesses

    def _lower(self, group: _Group) -> Stage:
        first, own_axes = group.stores[0], group.placement.axes
        last = {store.variable: store.version for store in group.stores}
        earlier = {store.variable: store.version - 1 for store in reversed(group.stores)}
        before = {variable: self.version(variable, earlier[variable]) for variable in last}
        update = self._update(group)
        old = [self._carried(version, group) for version in before.values()]
        if update.axes:
            values, reduction, written = self._reduce(group, update, before, old)
        else:
            value = ir.if_then_else(update.condition, update.values[0], old[0])
            values, reduction, written = (shallow(value),), None, update.condition
        outputs = tuple(map(self._new_buffer, last, last.values()))
        name = first.block.name if first.block else ""
        stage = Stage(name or outputs[0].name, outputs, own_axes, values, reduction, first.location)
        for (variable, number), buffer in zip(last.items(), outputs, strict=True):
            unwritten = binary("and", before[variable].unwritten_at(own_axes), ir.unary("not", written))
            self._versions[variable, number] = _Version(buffer, own_axes, unwritten, stage, first)
        return stage

    def _update(self, group: _Group) -> _Update:
        """Run the group's stores in order, on one element and in one iteration."""
        placement, variables = group.placement, dict.fromkeys(store.variable for store in group.stores)
        running = running_slots([variable.dtype for variable in variables])
        histories = {variable: [(-1, own)] for variable, own in zip(variables, running, strict=True)}
        point = {loop.axis: ZERO for loop in placement.repeats if loop not in group.reduced} | placement.point
        reads: list[tuple[Variable, _Version, Sequence[Expr]]] = []

        def read(load: Expr, indices: Sequence[Expr]) -> Expr:
            snapshot = self._recording.snapshots[load.value]
            if self._is_running(group, load):
                return next(value for made, value in reversed(histories[snapshot.variable]) if made <= snapshot.version)
            version = self.version(snapshot.variable, snapshot.version)
            reads.append((snapshot.variable, version, indices))
            return ir.load(version.buffer, indices)

        def resolve(expr: Expr) -> Expr:
            return translate(expr, point, read)

        axes, inside = _reduction_axes(group, point, resolve)
        region = placement.region if placement.region is TRUE else NO_FACTS.remainder(resolve(placement.region))
        common = [
            guard
            for guard in group.stores[0].guards
            if all(guard in store.guards for store in group.stores)
            and not any(self._is_running(group, load) for load in loads_in([guard]))
        ]
        condition = all_of([region, *inside, *map(resolve, common)])
        for store in group.stores:
            history = histories[store.variable]
            guard = all_of(resolve(guard) for guard in store.guards if guard not in common)
            history.append((store.version, ir.if_then_else(guard, resolve(store.value), history[-1][1])))
        when = all_of(part for part in conjuncts(condition) if not part.has_load)
        for variable, version, indices in reads:
            self._note_read(variable, version, indices, when)

        values = [history[-1][1] for history in histories.values()]
        mentioned = frozenset().union(*map(symbols_of, (*values, condition)))
        if len(values) == 1 and mentioned.isdisjoint((*axes, *running)):  # the same store, over and over
            return _Update(values, all_of([condition, *(simplify(ir.less(0, axis.extent)) for axis in axes)]), ())
        return _Update(values, condition, axes)

    def _reduce(
        self, group: _Group, update: _Update, before: dict[Variable, _Version], old: list[Expr]
    ) -> tuple[tuple[Expr, ...], Reduction, Expr]:
        """The values and the reduction, and where it overwrites the old value without reading it."""
        axes, running = update.axes, running_slots([value.dtype for value in old])
        region = all_of(part for part in conjuncts(update.condition) if symbols_of(part).isdisjoint(axes))
        every_point = all(symbols_of(part).isdisjoint(axes) for part in conjuncts(update.condition))
        values, starts = update.values, None
        if every_point and (found := split_first_step(values, axes)) is not None:
            values, starts = found
        elif any(not symbols_of(value).isdisjoint(running) for value in values):
            for variable, version in before.items():
                self._note_read(variable, version, group.placement.axes, region)
        elif every_point and all(NO_FACTS.proves(ir.less(0, axis.extent)) for axis in axes):
            starts = [const(0, value.dtype) for value in old]  # the last iteration's value stays, whatever came before
        initial = old if starts is None else [ir.if_then_else(region, *pair) for pair in zip(starts, old, strict=True)]
        fold = recognise([shallow(value) for value in values], axes, initial)
        reduction = Reduction(axes, fold.combiner, tuple(initial), binary("and", update.condition, fold.where))
        if not mentions(fold.combiner.results, running) and declares_distinct_places(group.stores, group.reduced):
            reduction = attrs.evolve(reduction, has_distinct_places=True)
        return tuple(map(shallow, fold.values)), reduction, FALSE if starts is None else region

    def _carried(self, version: _Version, group: _Group) -> Expr:
        """An element's value before the group. A reduction's init is taken in, and so needs no stage of its own."""
        axes, stage, store = group.placement.axes, version.stage, version.store
        if stage and store and stage.reduction is None and group.reduced:
            value, shared = stage.values[0], store.block is group.stores[0].block
            if store.is_init or (shared and (value.op == "const" or store.loops[:1] == group.stores[0].loops[:1])):
                return ir.cast(substitute(value, dict(zip(stage.axes, axes, strict=True))), value.dtype)
        return ir.load(version.buffer, axes)

    def _note_read(self, variable: Variable, version: _Version, indices: Sequence[Expr], when: Expr) -> None:
        """Record whether a read may see the variable's original value, which only a parameter has."""
        if version.unwritten is FALSE or variable in self._original_is_read:
            return
        if not variable.is_parameter and variable not in self._private and version.stage:
            return  # the unwritten part of an intermediate reads as zero
        if variable.version and is_impossible(binary("and", when, version.unwritten_at(indices))):
            return
        if variable.is_parameter:
            self._original_is_read.add(variable)
        elif variable in self._private:
            raise Error(
                f"{variable.name!r} is read before the same iteration writes it: "
                "either it lacks an initial value, or this is a scan, which is not supported"
            )
        else:
            raise Error(f"{variable.name!r} is read before anything is written to it")


def _may_reduce(loop: Loop, store: Store) -> bool:
    return loop.extent is not ONE or loop.axis in store.reduce_axes


def _joins(group: _Group, store: Store) -> bool:
    """Whether `store` updates one more accumulator of the same reduction."""
    first = group.stores[0]
    return (
        any(_may_reduce(loop, first) for loop in group.placement.repeats)
        and (store.loops, store.block, store.is_init) == (first.loops, first.block, first.is_init)
        and (store.indices, store.variable.shape) == (first.indices, first.variable.shape)
    )


def _reduction_axes(
    group: _Group, point: dict[Expr, Expr], resolve: Callable[[Expr], Expr]
) -> tuple[tuple[Expr, ...], list[Expr]]:
    """The axes, which are added to `point`, and conditions for those whose extent depends on one another."""
    axes: list[Expr] = []
    inside = []
    for loop in group.reduced:
        extent = bound = resolve(loop.extent)
        if any(symbol.op == "slot" for symbol in symbols_of(extent)):
            raise Error("a loop's extent depends on the running value of its reduction; such a scan is not supported")
        if not symbols_of(extent).isdisjoint(axes):
            bound = upper_bound(extent, axes)
        if not NO_FACTS.proves(ir.at_most(0, bound)):
            bound = binary("max", bound, ZERO)
        axes.append(ir.axis(loop.axis.value, bound))
        if axes[-1] is not loop.axis:
            point.update({key: substitute(value, {loop.axis: axes[-1]}) for key, value in point.items()})
            point[loop.axis] = axes[-1]
        if not symbols_of(extent).isdisjoint(axes):
            inside.append(ir.less(axes[-1], extent))
    return tuple(axes), inside


def _with_zeros(stage: Stage, buffers: set[Buffer]) -> Stage:
    def read(load: Expr, indices: Sequence[Expr]) -> Expr:
        return const(0, load.dtype) if load.value in buffers else ir.load(load.value, indices)

    def clear(exprs: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(translate(expr, {}, read) for expr in exprs)

    reduction = stage.reduction
    if reduction:
        reduction = attrs.evolve(reduction, initial=clear(reduction.initial), where=clear([reduction.where])[0])
    return Stage(stage.name, stage.outputs, stage.axes, clear(stage.values), reduction, stage.location)
