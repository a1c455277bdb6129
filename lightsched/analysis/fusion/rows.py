"""Reductions over the same rows, which one kernel can run in turn: softmax and the norms.

A row is one point of a reduction's own axes, and its columns are the points that it reduces.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import attrs

from lightsched.analysis.fusion.epilogue import Epilogue, Obstacle, find_epilogue
from lightsched.analysis.fusion.gated import as_two_sums
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import Region, Store, at, flatten, inside, long_axes, lower, unflatten, volume
from lightsched.analysis.index.invert import invert
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import varies_with_any
from lightsched.analysis.match.contraction import is_contraction
from lightsched.analysis.match.monoid import Monoid
from lightsched.ir.expr import FALSE, ONE, TRUE, ZERO, Buffer, Expr, axis, cast, slot, symbols_of
from lightsched.ir.function import Stage
from lightsched.ir.traverse import loads_in, replace


@attrs.frozen
class Pass:
    """One traversal of the row, which reduces `terms` into `totals`. Later passes and the stores read those slots."""

    stage: Stage  # the first reduction that it runs
    monoid: Monoid
    terms: tuple[Expr, ...]
    totals: tuple[Expr, ...]  # without the initial values: whatever reads a result applies those


@attrs.frozen
class Rows:
    """A whole group as the work of one row, all lowered. No axis has extent 1."""

    axes: tuple[Expr, ...]
    columns: tuple[Expr, ...]
    passes: tuple[Pass, ...]
    row_stores: tuple[Store, ...]  # made once for each row
    column_stores: tuple[Store, ...] = ()  # made once for each column of each row
    borders: tuple[Region, ...] = ()

    @property
    def terms(self) -> list[Expr]:
        return [term for each in self.passes for term in each.terms]

    def at(self, point: dict[Expr, Expr]) -> Rows:
        """The passes and stores with symbols replaced. The axes and borders stay."""
        return attrs.evolve(
            self,
            passes=tuple(attrs.evolve(each, terms=tuple(at(t, point) for t in each.terms)) for each in self.passes),
            row_stores=tuple(store.at(point) for store in self.row_stores),
            column_stores=tuple(store.at(point) for store in self.column_stores),
        )

    def resized(self, sizes: Mapping[Expr, Expr]) -> Rows:
        """The same work for calls in which each dim of `sizes` equals the expression given for it."""
        point = dict(sizes)
        for old in (*self.axes, *self.columns, *(old for border in self.borders for old in border.axes)):
            point[old] = axis(old.value, at(old.extent, dict(sizes)))

        def renamed(axes: Sequence[Expr]) -> tuple[Expr, ...]:
            return long_axes([point[old] for old in axes])

        borders = tuple(Region(renamed(b.axes), tuple(store.at(point) for store in b.stores)) for b in self.borders)
        return attrs.evolve(self.at(point), axes=renamed(self.axes), columns=renamed(self.columns), borders=borders)


def shares_rows(earlier: Sequence[Stage], terms: Sequence[Expr], stage: Stage, expressions: Sequence[Expr]) -> bool:
    """Whether `stage` can run in the kernel of the `earlier` reductions, and gains by it.

    `terms` are their values and `expressions` are the stage's, all inlined.
    """
    loads = loads_in(expressions)
    if not _can_follow(earlier, stage, loads):
        return False
    if is_contraction(earlier[0], terms[0]) or is_contraction(stage, expressions[0]):
        return False
    results = {buffer for member in earlier for buffer in member.outputs}
    return any(load.value in results for load in loads) or not set(loads).isdisjoint(loads_in(terms))


def _can_follow(earlier: Sequence[Stage], stage: Stage, loads: Sequence[Expr]) -> bool:
    first = earlier[0]
    assert first.reduction and stage.reduction
    if not (first.reduction.combiner.associative and stage.reduction.combiner.associative):
        return False
    if long_axes(first.axes) != long_axes(stage.axes) or first.reduction.axes != stage.reduction.axes:
        return False
    own_row = {buffer: tuple(map(simplify, member.axes)) for member in earlier for buffer in member.outputs}
    return all(load.args == own_row[load.value] for load in loads if load.value in own_row)


def find_rows(group: Group) -> Rows | Obstacle:
    """The group as rows, or the first stage that does not fit. Its first reduction must be associative."""
    anchor = group.reductions[0]
    assert anchor.reduction is not None
    # Only the epilogue analysis knows pads, and only the one here knows consumers as large as the input.
    epilogue = find_epilogue(group, anchor) if len(group.reductions) == 1 else None
    size = volume(anchor.axes + anchor.reduction.axes)
    if isinstance(epilogue, Epilogue) and not any(volume(each.axes) is size for each in epilogue.borders):
        return rows_ending_in(group, epilogue)
    passes: list[Pass] = []
    results: dict[Buffer, Expr] = {}  # not yet rounded
    for position, stage in enumerate(group.reductions):
        expressions = [group.inline(expr) for expr in stage.expressions]
        if position and not _can_follow(group.reductions[:position], stage, loads_in(expressions)):
            return Obstacle(stage, f"'{stage.name}' does not run over the rows of '{anchor.name}'")
        _add_reduction(stage, lambda expr: _reading(group.inline(expr), results), passes, results)
    rows = Rows(long_axes(anchor.axes), long_axes(anchor.reduction.axes), tuple(passes), ())
    placed = _with_stores(rows, group, results)
    if isinstance(epilogue, Epilogue) and not (isinstance(placed, Rows) and _stores_what_it_reads(placed)):
        return rows_ending_in(group, epilogue)
    if isinstance(placed, Obstacle) and isinstance(epilogue, Obstacle):
        return max(epilogue, placed, key=lambda obstacle: group.stages.index(obstacle.stage))
    return placed


def _stores_what_it_reads(rows: Rows) -> bool:
    """Whether the stores for each column use the loads of the terms, which blocks of their own would make again."""
    loads = loads_in(store.value for store in rows.column_stores)
    return any(each in loads and symbols_of(each).issuperset(rows.axes + rows.columns) for each in loads_in(rows.terms))


def rows_ending_in(group: Group, epilogue: Epilogue) -> Rows:
    """The group's one reduction with stores that are known already."""
    (anchor,) = group.reductions
    stage = anchor if epilogue.gate_axis is None else as_two_sums(anchor)
    assert stage.reduction is not None
    passes: list[Pass] = []
    results: dict[Buffer, Expr] = {}
    _add_reduction(stage, lambda expr: lower(group.inline(expr)), passes, results)
    finished = dict(zip(epilogue.results, results.values(), strict=True))
    stores = tuple(store.at(finished) for store in epilogue.stores)
    return Rows(long_axes(stage.axes), long_axes(stage.reduction.axes), tuple(passes), stores, (), epilogue.borders)


def _reading(expr: Expr, results: Mapping[Buffer, Expr]) -> Expr:
    """`expr` lowered, with this row's result for every load of one."""
    reads = {load: cast(results[load.value], load.dtype) for load in loads_in([expr]) if load.value in results}
    return lower(replace(expr, reads))


def _add_reduction(
    stage: Stage, prepare: Callable[[Expr], Expr], passes: list[Pass], results: dict[Buffer, Expr]
) -> None:
    """Open a pass for `stage`, or share the last one if it needs none of that one's totals."""
    reduction = stage.reduction
    assert reduction is not None
    monoid = Monoid.of(reduction.combiner)
    terms = monoid.element([prepare(value) for value in stage.values], prepare(reduction.where))
    first = sum(len(each.totals) for each in passes)
    totals = tuple(slot(f"total{first + i}", term.dtype) for i, term in enumerate(terms))
    if passes and not any(varies_with_any(term, passes[-1].totals) for term in terms):
        last = passes[-1]
        passes[-1] = Pass(last.stage, last.monoid.beside(monoid), last.terms + terms, last.totals + totals)
    else:
        passes.append(Pass(stage, monoid, terms, totals))
    initial = [prepare(value) for value in reduction.initial]
    results.update(zip(stage.outputs, monoid.finish(initial, totals), strict=True))


def _with_stores(rows: Rows, group: Group, results: Mapping[Buffer, Expr]) -> Rows | Obstacle:
    row_stores: list[Store] = []
    column_stores: list[Store] = []
    borders = []
    for buffer in group.outputs:
        if buffer in results:
            offset = flatten(rows.axes, [each.extent for each in rows.axes])
            row_stores.append(Store(buffer, offset, cast(results[buffer], buffer.dtype)))
            continue
        axes, value = group.definitions[buffer]
        if not any(load.value in results for load in loads_in([value])):
            store = group.store(buffer, axes, lower(value))
            if traversed := _along_traversal(rows, long_axes(axes), store):
                column_stores.append(traversed)
            else:
                borders.append(Region(axes, (store,)))
            continue
        placed = _place(rows, axes, value, results)
        if isinstance(placed, str):
            return _first_misfit(rows, group, results)
        point, guard, per_column = placed
        # A result may mention the row's axes, which may have the names of the consumer's: place it first.
        store = group.store(buffer, [point[each] for each in axes], _reading(at(value, point), results), guard)
        if store.guard is not FALSE:
            (column_stores if per_column else row_stores).append(store)
    return attrs.evolve(rows, row_stores=tuple(row_stores), column_stores=tuple(column_stores), borders=tuple(borders))


def _along_traversal(rows: Rows, axes: Sequence[Expr], store: Store) -> Store | None:
    """A store that reads no result, with an element for each column: if it can be, the one whose loads are made there.

    Any order of the traversed axes numbers each element once, so the choice changes no value.
    """
    traversed = rows.axes + rows.columns
    if not rows.columns or volume(axes) is not volume(traversed):
        return None
    streamed = [each for each in loads_in(rows.terms) if symbols_of(each).issuperset(traversed)]
    for fetch in streamed:
        strides = {each: at(fetch.args[0], {each: ONE}) - at(fetch.args[0], {each: ZERO}) for each in traversed}
        order = sorted(traversed, key=lambda each: -bounds(simplify(strides[each]))[1])
        placed = store.at(unflatten(flatten(order, [each.extent for each in order]), axes))
        if fetch in loads_in([placed.value]):
            return placed
    is_alike = [each.extent for each in axes] == [each.extent for each in traversed]
    return store.at(dict(zip(axes, traversed, strict=True))) if is_alike else None


def _place(
    rows: Rows, axes: Sequence[Expr], value: Expr, results: Mapping[Buffer, Expr]
) -> tuple[dict[Expr, Expr], Expr, bool] | str:
    """The consumer's point for a row and a column, whether it has one, and whether it has one per column."""
    reads = [load for load in loads_in([value]) if load.value in results]
    if len({flatten(load.args, load.value.shape) for load in reads}) > 1:
        return "its elements read the results of several rows"
    read = reads[0]
    if inside(read.args, read.value.shape) is not TRUE:
        return "only a part of it reads the results"
    shape = [each.extent for each in rows.axes]
    indices = [index for index, extent in zip(read.args, read.value.shape, strict=True) if simplify(extent) is not ONE]
    inverse = invert(axes, indices, shape, rows.axes)
    if inverse is None:
        return "its index into the results has no inverse"
    if inverse.free and volume(inverse.free) is not volume(rows.columns):
        return "it has neither one element for each row nor one for each column"
    column = unflatten(flatten(rows.columns, [each.extent for each in rows.columns]), inverse.free)
    return {whole: at(index, column) for whole, index in inverse.point.items()}, inverse.guard, bool(inverse.free)


def _first_misfit(rows: Rows, group: Group, results: Mapping[Buffer, Expr]) -> Obstacle:
    for buffer, (axes, value) in group.definitions.items():
        if any(load.value in results for load in loads_in([value])):
            placed = _place(rows, axes, value, results)
            if isinstance(placed, str):
                stage = next(stage for stage in group.stages if buffer in stage.outputs)
                return Obstacle(stage, f"cannot inline '{stage.name}': {placed}")
    raise AssertionError("an output does not fit, so some stage does not")
