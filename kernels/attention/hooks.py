"""The hooks that every attention kernel has, for attention/softmax.cuh, and the launch that merges a split."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from lightsched.analysis.index.addresses import Store, at, fetch, flatten, unflatten, volume
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.index.vectors import lane_axis, varies, varies_with_any
from lightsched.analysis.match.mask_summary import span_keys
from lightsched.analysis.match.masks import KeyRange, Mask
from lightsched.analysis.match.online import ROW_MAX, ROW_TOTAL
from lightsched.ir.expr import (
    FALSE,
    ONE,
    Buffer,
    Expr,
    all_of,
    at_most,
    axis,
    ceil_div,
    const,
    dim,
    if_then_else,
    less,
    select,
    slot,
)
from lightsched.ir.traverse import rewrite, substitute
from lightsched.kernels.codegen.body import Body, variable
from lightsched.kernels.codegen.problem import Problem, parameter
from lightsched.kernels.codegen.syntax import index_type, literal, value_type
from lightsched.plan import MAX_BLOCKS, Launch

MOST_KEYS = 2**30  # the skeletons count keys in 32 bits
SUBTILE_BYTES = 16 * 64 * 4  # through which one warp's results leave
WEIGHT = slot("weight", "float32")
_STATISTICS = {ROW_MAX: "row_max", ROW_TOTAL: "row_total"}
_MERGE_THREADS, _MERGE_LANES = 128, 8
_SPLITS = dim("splits of the keys")  # which the host works out at each call


@attrs.frozen
class Scores:
    """What becomes of a dot product on its way to the softmax."""

    dot: Expr  # the slot through which the mask's scores read it
    mask: Mask
    scale: float | None  # by which those are still to be multiplied, if the softmax can do that for nothing
    is_zero_if_empty: bool
    gate: Expr = WEIGHT  # what the second product takes in place of a weight, which the total counts as it was


@attrs.frozen
class SerialForm:
    """The function as written, for results that a tile cannot be trusted with."""

    range: KeyRange
    summed: Expr
    term: Expr  # of the dot product
    score: Expr
    value: Expr


@attrs.frozen
class AttentionForm:
    """One attention over boxes of axes, all lowered."""

    batch: tuple[Expr, ...]
    rows: tuple[Expr, ...]
    columns: tuple[Expr, ...]
    head_dim: tuple[Expr, ...]
    key: Expr
    scores: Scores
    serial: SerialForm | None
    total: Expr  # the slot through which the stores read a normalised result
    stores: tuple[Store, ...]
    batch_group: int  # matrices whose tiles run side by side
    store_width: int = 1
    row_stores: tuple[Store, ...] = ()  # of what follows from a row's maximum and total alone

    @property
    def uses_statistics(self) -> bool:
        return any(varies_with_any(store.value, _STATISTICS) for store in self.stores + self.row_stores)

    def has_edges(self, block_n: int) -> bool:
        """Whether a mask, or a ragged last KV tile, may hide some of a tile's keys."""
        return self.scores.mask.is_bounded(self.key) or linear(self.key.extent).alignment % block_n != 0


@attrs.frozen
class Split:
    """How many blocks share a row's keys, and where they leave their partial results if there are several."""

    count: Expr
    acc: Buffer  # split, batch, row, column
    statistics: Buffer  # split, batch, row, then row_max and the total


class Place:
    """A form's boxes as the flat axes that hooks take."""

    def __init__(self, form: AttentionForm) -> None:
        width = form.store_width
        self.batch, self.row = axis("batch", volume(form.batch)), axis("row", volume(form.rows))
        self.column, self.lane = axis("column", simplify(volume(form.columns) // width)), lane_axis(width)
        self.point = unflatten(self.batch, form.batch) | unflatten(self.row, form.rows)
        self.point |= unflatten(self.column * width + self.lane, form.columns)
        self.names = {self.batch: "batch", self.row: "row", self.column: "column"}
        self.of_row = f"int batch, {parameter(self.row, 'row')}"
        self.stores = [s.at(self.point | {form.total: variable("results", "float32", self.lane)}) for s in form.stores]
        self.row_stores = [store.at(self.point).at({self.lane: const(0)}) for store in form.row_stores]


class _Partials:
    """Where one split's accumulators and statistics lie."""

    def __init__(self, split: Split, place: Place) -> None:
        self.count = split.count if split.count.op == "const" else _SPLITS
        number, pair = axis("split", self.count), lane_axis(2)
        line, column = (number, place.batch, place.row), place.column * place.lane.extent + place.lane
        offset = flatten((*line, column), split.acc.shape)
        self.acc = Store(split.acc, offset, variable("acc", "float32", place.lane))
        offset = flatten((*line, pair), split.statistics.shape)
        self.statistics = Store(split.statistics, offset, variable("statistics", "float32", pair))
        self.names = place.names | {number: "split"}
        self.of_row = f"int batch, int split, {parameter(place.row, 'row')}"


def start_attention(
    form: AttentionForm, split: Split | None, block_m: int, block_n: int, operands: Sequence[Expr]
) -> tuple[Problem, Expr]:
    """A Problem with all that attention/softmax.cuh asks for, and its number of blocks."""
    place, mask, keys = Place(form), form.scores.mask, form.key.extent
    partials = None if split is None else _Partials(split, place)
    stores_results = partials is None or partials.count is _SPLITS
    stores = [*form.stores, *form.row_stores] if stores_results else []
    stores += [partials.acc, partials.statistics] if partials else []
    reads = [*operands, form.scores.gate, mask.edge_score, mask.visible.first, mask.visible.end]
    reads += [] if mask.spans is None else [mask.spans, mask.is_open]
    problem = Problem(stores, reads, {_SPLITS: split.count} if split else None)
    _add_common(problem, form, place, block_m)
    is_bounded, is_ragged = mask.is_bounded(form.key), linear(keys).alignment % block_n != 0
    problem.constants(BLOCK_M=block_m, BLOCK_N=block_n, BATCH_GROUP=form.batch_group)
    problem.constants(IS_BOUNDED=is_bounded, HAS_EDGES=form.has_edges(block_n))
    problem.constants(STORES_PARTIALS=partials is not None, STORES_RESULTS=stores_results)
    row_tiles, splits = simplify(ceil_div(place.row.extent, block_m)), partials.count if partials else ONE
    problem.sizes(row_tiles=row_tiles, splits=splits, k_tiles=simplify(ceil_div(keys, block_n)))
    if is_bounded:
        _add_range(problem, "visible", place, mask.visible, mask.is_open)
    if mask.spans is not None:
        problem.constants(HAS_GAPS=True)
        problem.sizes(span_keys=span_keys(keys))
        with problem.method(f"u64 spans({place.of_row})", place.names) as body:
            body.line(f"return {body.value(at(mask.spans, place.point))};")
    _add_score(problem, "score", form, place, mask.score, is_ragged=False)
    if mask.edge_score is mask.score and not (is_ragged and mask.score.has_load):
        with problem.method(f"Vec<float, 2> edge_score({place.of_row}, int pair, Vec<float, 2> scores)", {}) as body:
            body.line("return score(batch, row, pair, scores);")
    else:
        _add_score(problem, "edge_score", form, place, mask.edge_score, is_ragged=is_ragged)
    if form.scores.gate is not WEIGHT:
        _add_gate(problem, form, place, is_ragged)
    if stores_results:
        _add_results(problem, form, place)
    if partials is not None:
        signature = f"void store_partial({partials.of_row}, int column, const Vec<float, STORE_WIDTH>& acc)"
        with problem.method(signature, partials.names) as body:
            body.store_lanes(place.lane, [partials.acc])
        with problem.method(
            f"void store_statistics({partials.of_row}, Vec<float, 2> statistics)", partials.names
        ) as body:
            body.store_lanes(lane_axis(2), [partials.statistics])
    # A call with too many keys asks for a grid that no GPU has, and is refused.
    blocks = if_then_else(at_most(keys, MOST_KEYS), place.batch.extent * row_tiles * splits, const(MAX_BLOCKS + 1))
    return problem, simplify(blocks)


def emit_merge(form: AttentionForm, split: Split) -> Launch:
    place = Place(form)
    partials = _Partials(split, place)
    reads = [fetch(store.buffer, store.offset) for store in (partials.acc, partials.statistics)]
    problem = Problem(form.stores + form.row_stores, reads, {_SPLITS: split.count})
    _add_common(problem, form, place, 1)
    problem.constants(THREADS=_MERGE_THREADS, LANES=_MERGE_LANES)
    problem.sizes(splits=partials.count)
    for signature, store, lane in (
        (f"Vec<float, STORE_WIDTH> partial({partials.of_row}, int column)", partials.acc, place.lane),
        (f"Vec<float, 2> statistics({partials.of_row})", partials.statistics, lane_axis(2)),
    ):
        with problem.method(signature, partials.names) as body:
            start = at(store.offset, {lane: const(0)})
            body.line(f"return {body.load_vector(store.buffer, start, lane.extent.value, store.guard)};")
    _add_results(problem, form, place)
    vectors = volume([place.batch, place.row, place.column])
    blocks = simplify(ceil_div(vectors, _MERGE_THREADS // _MERGE_LANES))
    return problem.launch(
        ["merge_splits(problem);"], threads=_MERGE_THREADS, blocks=blocks, headers=("attention/softmax.cuh",)
    )


def _add_common(problem: Problem, form: AttentionForm, place: Place, block_m: int) -> None:
    scale = form.scores.scale
    scales = (1.0, 0.0) if scale is None else (scale, 2.0 ** math.floor(math.log2(scale)))
    first, second = (literal(const(each, "float32")).code for each in scales)
    problem.members(
        f"using Index = {index_type(bounds(place.row.extent)[1] + block_m)};",
        f"static constexpr float SCALE = {first}, ROUND_SCALE = {second};",
    )
    problem.constants(STORE_WIDTH=form.store_width)
    problem.constants(ZERO_IF_EMPTY=form.scores.is_zero_if_empty, MENDS=form.serial is not None)
    problem.constants(USES_STATISTICS=form.uses_statistics)
    problem.sizes(batches=place.batch.extent, rows=place.row.extent, columns=volume(form.columns), keys=form.key.extent)


def _as_int(body: Body, index: Expr) -> str:
    return body.value(index) if value_type(index) == "int" else f"int({body.value(index)})"


def _add_range(problem: Problem, name: str, place: Place, keys: KeyRange, is_open: Expr = FALSE) -> None:
    first, end, is_open = (at(each, place.point) for each in (keys.first, keys.end, is_open))
    with problem.method(f"KeyRange {name}({place.of_row})", place.names) as body:
        body.declare([first, end, is_open])
        fields = [_as_int(body, first), _as_int(body, end), *([] if is_open is FALSE else [body.value(is_open)])]
        body.line(f"return {{{', '.join(fields)}}};")


def _add_score(problem: Problem, name: str, form: AttentionForm, place: Place, score: Expr, is_ragged: bool) -> None:
    _add_pair_hook(problem, name, "scores", form, place, substitute(score, {form.scores.dot: WEIGHT}), is_ragged)


def _add_gate(problem: Problem, form: AttentionForm, place: Place, is_ragged: bool) -> None:
    problem.constants(HAS_GATE=True)
    _add_pair_hook(problem, "gate", "weights", form, place, form.scores.gate, is_ragged, beyond=const(0, "float32"))


def _add_pair_hook(
    problem: Problem,
    name: str,
    given: str,
    form: AttentionForm,
    place: Place,
    score: Expr,
    is_ragged: bool,
    beyond: Expr | None = None,
) -> None:
    """A function of what two neighbouring keys are `given`, which `score` reads as WEIGHT.

    If `is_ragged`, a key past the last reads nothing, and gives any `beyond`. Clamping it would take registers for each
    key's address.
    """
    keys, lane = form.key.extent, lane_axis(2)
    pair = axis("pair", MOST_KEYS if is_ragged else simplify(ceil_div(keys, 2)))
    key = axis("any key", 2 * MOST_KEYS) if is_ragged else form.key

    def guarded(expr: Expr) -> Expr:
        if expr.op != "fetch" or not varies(expr, key):
            return expr
        return fetch(expr.value, expr.args[0], all_of([expr.args[1], less(key, keys)]))

    score = rewrite(substitute(score, {form.key: key}), guarded) if is_ragged else score
    score = select(less(key, keys), score, beyond) if is_ragged and beyond is not None else score
    score = at(score, place.point | {key: pair * 2 + lane, WEIGHT: variable(given, "float32", lane)})
    signature = f"Vec<float, 2> {name}({place.of_row}, int pair, Vec<float, 2> {given})"
    with problem.method(signature, place.names | {pair: "pair"}) as body:
        if score is variable(given, "float32", lane):
            body.line(f"return {given};")
        else:
            _return_vector(body, "modified", lane, score)


def _return_vector(body: Body, name: str, lane: Expr, value: Expr) -> None:
    body.line(f"Vec<float, {lane.extent.value}> {name};")
    with body.lanes(lane, [value]):
        body.line(f"{name}[{'0' if lane.extent is ONE else 'lane'}] = {body.value(value)};")
    body.line(f"return {name};")


def _add_results(problem: Problem, form: AttentionForm, place: Place) -> None:
    name, more = (
        ("store_with_statistics", ", float row_max, float row_total") if form.uses_statistics else ("store", "")
    )
    signature = f"void {name}({place.of_row}, int column, const Vec<float, STORE_WIDTH>& results{more})"
    with problem.method(signature, place.names | _STATISTICS, "`column` counts vectors of STORE_WIDTH.") as body:
        body.store_lanes(place.lane, place.stores)
        if place.row_stores:
            body.store_lanes(lane_axis(1), place.row_stores)
    if (serial := form.serial) is None:
        return
    head_dim = axis("depth", volume(form.head_dim))
    names, of_key = place.names | {form.key: "key", form.scores.dot: "dot"}, f"{place.of_row}, int key"
    _add_range(problem, "summed", place, serial.range)
    with problem.method(f"bool is_summed({of_key})", names) as body:
        body.line(f"return {body.value(at(serial.summed, place.point))};")
    with problem.method(f"float whole_score({of_key})", names) as body:
        body.line("float dot = 0;")
        with body.loop(head_dim, "d", unroll=1):
            body.line(f"dot += {body.value(at(serial.term, place.point | unflatten(head_dim, form.head_dim)))};")
        body.line(f"return {body.value(at(serial.score, place.point))};")
    with problem.method("Vec<float, STORE_WIDTH> values(int batch, int key, int column)", names) as body:
        _return_vector(body, "line", place.lane, at(serial.value, place.point))
