"""From rows to launches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs

from lightsched.analysis.fusion.moments import with_moments_in_one_pass
from lightsched.analysis.fusion.rows import Pass, Rows
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import Store, at, fetch, flatten, long_axes, overwritten, volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import varies, varies_with_any
from lightsched.ir import dtypes
from lightsched.ir.expr import (
    FALSE,
    MAX_DIM,
    ONE,
    TRUE,
    ZERO,
    Buffer,
    Expr,
    all_of,
    at_most,
    binary,
    ceil_div,
    const,
    dim,
    less,
    select,
    symbols_of,
    unary,
)
from lightsched.ir.function import Stage
from lightsched.ir.traverse import loads_in, postorder
from lightsched.kernels.reduce.rows import RowThreads, RowTile, emit_reduce, split_axis
from lightsched.plan import Decline, Launch
from lightsched.rules.common.splits import Merge
from lightsched.rules.pointwise.regions import spread_all
from lightsched.rules.rowwise.registers import plan_registers
from lightsched.rules.rowwise.threads import BUSY_THREADS, WARP, choose_threads, spread_rows
from lightsched.rules.rowwise.traversal import WIDEST, Traversal, choose_traversal, make_tile, vector_width
from lightsched.target import Target
from lightsched.target.roofline import launch_seconds

_LONGEST_WINDOW = 128
_HOLDING = {
    "all": "holds each row in registers",
    "part": "reads again what its registers do not hold",
    "none": "reads each row again",
}


def decline_unless_parallel(
    group: Group, stage: Stage, target: Target, sizes: Mapping[Expr, Expr] | None = None
) -> Decline | None:
    """Why threads cannot, or should not, share the rows of `stage`."""
    assert stage.reduction is not None
    rows, columns = (at(volume(axes), dict(sizes or {})) for axes in (stage.axes, stage.reduction.axes))
    if target.threads_per_block < WARP:
        return Decline("the target's blocks are smaller than a warp")
    if rows is ZERO or columns is ZERO:
        return Decline(f"'{stage.name}' is empty")
    axes, reduced = long_axes(stage.axes), long_axes(stage.reduction.axes)
    loads = [load for load in loads_in(map(group.inline, stage.values)) if varies_with_any(load, reduced)]
    sliding = [x for x in loads if any(varies_with_any(i, axes) and varies_with_any(i, reduced) for i in x.args)]
    reads = estimate(rows) * estimate(columns)
    elements = max((estimate(load.value.size) for load in loads), default=reads)
    are_plain_rows = len(reduced) == 1 and reads <= elements  # as the groups of a quantisation are
    if len(group.reductions) == 1 and not _has_larger_output(group, stage):
        if sliding and not are_plain_rows and bounds(columns)[1] <= _LONGEST_WINDOW:
            return Decline(f"'{stage.name}' reduces short windows, which one thread does best")
        are_shared = reads >= 2 * elements and not any(_is_packed(x, axes + reduced) for x in loads if x not in sliding)
        if are_shared and estimate(rows) >= BUSY_THREADS * target.sms and not _strides(loads, stage):
            return Decline(f"'{stage.name}' has outputs enough for all threads, and they read the same elements")
    return None


def _is_packed(load: Expr, axes: Sequence[Expr]) -> bool:
    """Whether this reads words of fields: there are fewer words than terms, yet no two terms share a field."""
    divides = any(part.op == "floordiv" for part in postorder(load.args))
    return load.dtype in dtypes.INTEGERS and divides and all(varies(load, each) for each in axes)


def _strides(loads: Sequence[Expr], stage: Stage) -> bool:
    """Whether threads with neighbouring outputs would read long lines of their own, one sector each."""
    assert stage.reduction is not None
    lines = [each for each in stage.reduction.axes if estimate(each.extent) >= WARP]
    neighbours = long_axes(stage.axes)[-1:]
    return any(load.args[-1] in lines and varies_with_any(load, neighbours) for load in loads)


def _has_larger_output(group: Group, stage: Stage) -> bool:
    """Whether this may be a norm, which reads its rows through a reshape just as a window would."""
    assert stage.reduction is not None
    return any(simplify(buffer.size) is volume(stage.axes + stage.reduction.axes) for buffer in group.outputs)


@attrs.frozen
class RowChoices:
    """How threads share the rows. None stands for what the host chooses at each call."""

    across: bool  # whether neighbouring threads take neighbouring rows
    rows: int  # that a thread takes at each step
    columns: int
    threads_per_row: int | None
    splits: int | None  # blocks that share a row
    in_registers: Literal["all", "part", "none"] | None  # of a row that is traversed more than once
    stages_vector: bool
    transposes: bool  # a thread stores vectors along the rows that it loaded across

    @staticmethod
    def of(tile: RowTile, sharing: RowThreads) -> RowChoices:
        held: Any = "all" if not sharing.unroll else "part" if sharing.held else "none"
        return RowChoices(
            tile.across,
            tile.row_lane.extent.value,
            tile.column_lane.extent.value,
            1 << sharing.row_bits.value if sharing.row_bits.op == "const" else None,
            sharing.splits.value if sharing.splits.op == "const" else None,
            held if len(tile.traversals) > 1 else None,
            bool(tile.staged),
            bool(tile.turned) and not any(x.vector and varies(x.vector.position, tile.column_lane) for x in tile.loads),
        )

    def notes(self) -> Iterator[str]:
        count = self.threads_per_row
        threads = f"{count} thread{'s' * (count > 1)} per row" if count else "threads per row chosen at each call"
        way = "across" if self.across else "along"
        yield f"reads {way} rows, {self.rows} x {self.columns} values a step, {threads}"
        if self.in_registers:
            yield _HOLDING[self.in_registers]
        if self.splits is None:
            yield "splits each row over several blocks when rows are few and long"
        elif self.splits > 1:
            yield f"splits each row over {self.splits} blocks"
        if self.transposes:
            yield "transposes the results in registers"
        if self.stages_vector:
            yield "stages the vector in shared memory"


@attrs.frozen
class SplitPass:
    """One of the launches of several passes over split rows."""

    gathers: bool
    is_last: bool

    def notes(self) -> list[str]:
        work = "stores the results" if self.is_last else "makes one pass"
        return [f"{'merges the partial totals of earlier passes, and ' * self.gathers}{work}"]


def plan_variants(
    rows: Rows,
    traverse: Callable[[Rows], Traversal],
    tile_of: Callable[[Traversal], RowTile],
    target: Target,
    label: str,
) -> list[list[Launch]]:
    """A launch, and a merge if it splits, for each kind of size.

    If only a symbolic size stands in the way of vectors, its multiples get their own.
    """
    traversal = traverse(rows)
    contiguous = traversal.rows.axes if traversal.has_row_vectors else traversal.rows.columns
    size = contiguous[-1].extent if traversal.source is not None else ONE
    if size.op == "dim":
        width = vector_width(traverse(rows.resized({size: size // WIDEST * WIDEST})))
        if width > vector_width(traversal):
            aligned = traverse(rows.resized({size: size // width * width}))
            return [
                [
                    attrs.evolve(launch, when=all_of([binary(test, size % width, ZERO), launch.when]))
                    for launch in _plan(each, tile_of(each), target, scratch, label)
                ]
                for each, test, scratch in ((aligned, "eq", f"partial, {width} wide"), (traversal, "ne", "partial"))
            ]
    return [_plan(traversal, tile_of(traversal), target, "partial", label)]


def _plan(traversal: Traversal, tile: RowTile, target: Target, scratch: str, label: str) -> list[Launch]:
    rows, chosen = traversal.rows, choose_threads(tile, traversal.run, target)
    sharing, borders = _with_stand_ins(chosen), spread_all(rows.borders, target)
    starves = _starves(tile, chosen, target)
    # One pass for two takes more arithmetic, so it pays only where it saves a launch, or where memory sets the pace.
    fewer_passes = attrs.evolve(tile, work=with_moments_in_one_pass(tile.work, tile.columns))
    spread = [] if starves is FALSE else _plan_passes(traversal, fewer_passes, target, scratch, label)
    spread = [attrs.evolve(launch, when=starves) for launch in spread]
    if starves is TRUE:
        return spread
    if sharing.unroll and not sharing.held and estimate(chosen.tiles) >= target.sms:
        tile = fewer_passes
    tile = plan_registers(tile, bool(sharing.held))
    if sharing.splits is ONE:
        whole = emit_reduce(tile, sharing, (), borders).described(label, RowChoices.of(tile, sharing))
        overwrites = () if borders else (*_overwritten(tile, sharing), *_overwritten_by_rows(tile))
        return [attrs.evolve(whole, when=unary("not", starves), overwrites=overwrites), *spread]

    (only,), split = rows.passes, split_axis(sharing)
    is_split = simplify(less(1, chosen.splits))
    size = simplify(select(is_split, chosen.splits * volume(rows.axes), ZERO))
    partials = _partials(traversal, only, split, size, scratch)
    first = emit_reduce(tile, sharing, list(map(tile.place, partials)), borders)
    first = first.described(label, RowChoices.of(tile, sharing))

    gather = attrs.evolve(only, terms=tuple(fetch(store.buffer, store.offset) for store in partials))
    second = _plan_merge(Rows(rows.axes, (split,), (gather,), rows.row_stores), chosen.splits, sharing, target)
    return [first, attrs.evolve(second.described(f"{label}_merge", Merge()), when=is_split)]


def _overwritten(tile: RowTile, sharing: RowThreads) -> Iterator[tuple[Buffer, Buffer]]:
    """Inputs of which each element is loaded once, by the thread that stores its new value, and those outputs."""
    if sharing.unroll or sharing.row_bits.op != "const" or tile.exists is not TRUE:
        return
    if simplify(tile.row.extent % (sharing.threads >> sharing.row_bits.value)) is not ZERO:
        return  # spare threads read the last row too
    stores = (*tile.work.column_stores, *tile.work.row_stores)
    fetches = loads_in([*tile.work.terms, *(expr for store in stores for expr in store.expressions)])
    held = [load.fetch for load in tile.loads]
    for store in tile.work.column_stores:
        for old in loads_in([store.value]):
            is_only = sum(each.value == old.value for each in fetches) == 1
            if is_only and old in held and old.args[0] is store.offset and store.guard is TRUE:
                yield old.value, store.buffer


def _overwritten_by_rows(tile: RowTile) -> Iterator[tuple[Buffer, Buffer]]:
    """The same for what is stored once for each row, as a count is added to the one before."""
    return overwritten(tile.work.row_stores, [value for each in tile.traversals for value in each])


def _partials(traversal: Traversal, each: Pass, split: Expr, size: Expr, scratch: str) -> list[Store]:
    """Where one split of a row leaves its totals."""
    axes = traversal.rows.axes
    order = (split, *axes) if traversal.across else (*axes, split)
    offset, stem = flatten(order, [axis.extent for axis in order]), f"{each.stage.outputs[0].name} ({scratch}"
    return [Store(Buffer(f"{stem} {i})", (size,), total.dtype), offset, total) for i, total in enumerate(each.totals)]


def _starves(tile: RowTile, whole: RowThreads, target: Target) -> Expr:
    """When the SMs that whole rows leave idle would save more time than a launch for each pass costs."""
    if len(tile.traversals) == 1:
        return FALSE
    rows, steps = tile.row.extent, tile.step.extent
    longest, fewest = ({each.value: size for each in symbols_of(rows * steps)} for size in (MAX_DIM, 1))
    side_by_side = whole.threads >> estimate(whole.row_bits, longest)
    loaded = sum(load.register_bytes for load in tile.loads) * (len(tile.traversals) if whole.unroll else 1)
    stored = sum(dtypes.size_of(store.buffer.dtype) for store in tile.work.column_stores)
    step_bytes = side_by_side * max(loaded + stored * volume(tile.lanes).value, 1)
    extra_seconds = len(tile.work.passes) * launch_seconds(target, 0)
    even = math.ceil(extra_seconds * target.costs.sm_bytes_per_cycle * target.clock_hz / step_bytes * target.sms)
    # A third of the SMs can draw all that memory gives.
    most_tiles = simplify(binary("min", target.sms - const(even) // binary("max", steps, ONE), target.sms // 3))
    tiles = ceil_div(rows, side_by_side)
    if estimate(tiles, fewest) > estimate(most_tiles, longest) or bounds(steps)[1] < 4 * whole.threads // side_by_side:
        return FALSE
    return simplify(all_of([at_most(tiles, most_tiles), at_most(4 * whole.threads // side_by_side, steps)]))


def _plan_passes(traversal: Traversal, tile: RowTile, target: Target, scratch: str, label: str) -> list[Launch]:
    """A launch for each pass over split rows, and one for the stores."""
    chosen = spread_rows(tile, traversal.run, target)
    sharing, work = _with_stand_ins(chosen), tile.work
    size = simplify(chosen.splits * volume(traversal.rows.axes))
    partials = [
        [tile.place(store) for store in _partials(traversal, each, split_axis(sharing), size, scratch)]
        for each in work.passes
    ]
    gathered = [tuple(fetch(store.buffer, store.offset) for store in stores) for stores in partials]
    launches = []
    for number, stores in enumerate([*partials, []]):
        own = attrs.evolve(work, passes=work.passes[: number + 1], row_stores=(), column_stores=()) if stores else work
        read = set(loads_in(tile.traversals[number] if number < len(tile.traversals) else ()))
        loads = tuple(load for load in tile.loads if load.fetch in read)
        part = plan_registers(attrs.evolve(tile, work=own, loads=loads, gathered=tuple(gathered[:number])), False)
        launch = emit_reduce(part, sharing, stores, () if number else spread_all(traversal.rows.borders, target))
        if not stores and not work.column_stores:  # the first split's blocks store the rows' results
            launch = attrs.evolve(launch, blocks=chosen.tiles)
        choices = attrs.evolve(RowChoices.of(part, sharing), in_registers=None)
        launches.append(launch.described(label, choices, SplitPass(gathers=number > 0, is_last=not stores)))
    return launches


def _plan_merge(rows: Rows, splits: Expr, first: RowThreads, target: Target) -> Launch:
    traversal = choose_traversal(rows, rows.terms)
    tile = plain_tile(traversal)
    likely_steps = estimate(tile.step.extent) if splits.op == "const" else max(estimate(splits), WARP)
    sharing = _with_stand_ins(choose_threads(tile, traversal.run, target, likely_steps))
    sharing = attrs.evolve(sharing, on_host=first.on_host | sharing.on_host)
    merge = emit_reduce(plan_registers(tile, bool(sharing.held)), sharing, (), ())
    return attrs.evolve(merge, overwrites=tuple(_overwritten_by_rows(tile)))


def plain_tile(traversal: Traversal, beside: Sequence[str] = ()) -> RowTile:
    """One vector of the source at each step."""
    width = vector_width(traversal, beside)
    return make_tile(traversal, width, 1) if traversal.has_row_vectors else make_tile(traversal, 1, width)


def _with_stand_ins(sharing: RowThreads) -> RowThreads:
    """A dim for each choice that depends on the call's sizes, so that no thread has to make it again."""
    choices = {name: getattr(sharing, name) for name in ("row_bits", "tiles", "splits")}
    stand_ins = {name: dim(f"({name})") for name, choice in choices.items() if choice.op != "const"}
    on_host = {symbol: choices[name] for name, symbol in stand_ins.items()}
    return attrs.evolve(sharing, on_host=on_host, **stand_ins)  # type: ignore[arg-type]
