"""The rule for contractions with rows and columns: matrix products, and convolutions as implicit GEMM."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import attrs

from lightsched.analysis.addresses import Region, Store, at, lower, volume
from lightsched.analysis.contraction import Contraction, match_contraction
from lightsched.analysis.epilogue import Epilogue, Obstacle, find_epilogue, finish
from lightsched.analysis.group import Group
from lightsched.analysis.simplify import simplify
from lightsched.ir import dtypes
from lightsched.ir.expr import ONE, ZERO, Expr, all_of, at_most, binary, cast, const, less, symbols_of
from lightsched.ir.traverse import loads_in
from lightsched.kernels.matmul import Tile, TiledMatmul, emit_matmul, total_slot
from lightsched.rules.fallback import Fallback
from lightsched.rules.gemv import plan_gemv
from lightsched.rules.matmul_cost import Choice, Workload, band_height, choices, least_seconds, pack_seconds
from lightsched.rules.matmul_layouts import Supply, find_layouts
from lightsched.rules.matmul_math import Math, choose_math
from lightsched.rules.matmul_results import columns_are_contiguous, fused_results, split_results
from lightsched.rules.reduction import Reduction
from lightsched.rules.regions import plan_regions, spread
from lightsched.rules.zero_points import remove_zero_points
from lightsched.schedule.plan import Decline, Launch, Plan
from lightsched.schedule.sizes import estimate
from lightsched.schedule.target import Target

_TINY_MATRIX, _MANY_MATRICES = 64, 64  # so many products so small would leave every tile nearly empty
# A symbolic side gets a kernel for each of these ranges: (its upper end, the size that it is planned for).
_SIZE_RANGES = ((16, 16), (128, 128), (None, 2048))


@attrs.frozen
class Job:
    """A contraction whose operands, arithmetic and epilogue are settled."""

    group: Group
    product: Contraction
    math: Math
    total: Expr  # the slot through which the stores read the sum
    stores: tuple[Store, ...]
    borders: tuple[Region, ...]
    layouts: list[tuple[Supply, Supply]]


@attrs.frozen
class Candidate:
    a: Supply
    b: Supply
    choice: Choice
    seconds: float = attrs.field(eq=False)  # estimated, with the packs


@attrs.frozen
class Matmul:
    """Any sum of `f(A) * g(B)`, with its producers in the loaders and its consumers in the epilogue.

    `choice` takes the cost model's n-th best tile instead of its best, so that a benchmark can judge it.
    """

    choice: int = attrs.field(default=0, kw_only=True)
    _tiles: tuple[Tile, ...] | None = attrs.field(default=None, kw_only=True, alias="_tiles")

    def __call__(self, group: Group, target: Target) -> Plan | Decline:
        if not group.reductions:
            return Decline("there is no reduction")
        anchor = group.reductions[0]
        product = match_contraction(anchor, group.inline(anchor.values[0]))
        if isinstance(product, str):
            return Decline(product)
        if (reason := _unsuitable(product)) is not None:
            return Decline(reason)
        epilogue = find_epilogue(group, anchor)
        if isinstance(epilogue, Obstacle):
            return Decline(epilogue.reason, epilogue.stage)

        job, preparations = _prepare(group, product, epilogue, target)
        launches = list(preparations)
        for when, sizes, is_bounded in _size_ranges(job.product):
            vector_plan = plan_gemv(group, target, sizes=sizes) if when.op == "eq" else None
            if isinstance(vector_plan, Plan):
                planned = list(vector_plan.launches)
            elif ranked := self._rank(job, target, sizes, is_bounded):
                planned = _plan(job, ranked[min(self.choice, len(ranked) - 1)], target, sizes)
            else:
                return Decline(f"no tile for '{anchor.name}' fits the registers and shared memory of {target.name}")
            launches = _merge(launches, planned, when)
        return Plan(launches)

    def _rank(self, job: Job, target: Target, sizes: Mapping[str, int], can_split: bool) -> list[Candidate]:
        """The best candidate for each tile, best first."""
        best: dict[Tile, Candidate] = {}
        layouts = [(a, b, _packing_seconds((a, b), target, sizes)) for a, b in job.layouts]
        for a, b, packing in sorted(layouts, key=lambda layout: layout[2]):
            work = workload(job, a, b, sizes, can_split)
            if best and packing + least_seconds(work, target) >= min(found.seconds for found in best.values()):
                continue
            for choice in choices(work, target, self._tiles):
                if choice.tile not in best or packing + choice.seconds < best[choice.tile].seconds:
                    best[choice.tile] = Candidate(a, b, choice, packing + choice.seconds)
        return sorted(best.values(), key=lambda candidate: candidate.seconds)


def _unsuitable(product: Contraction) -> str | None:
    name = product.stage.name
    if not product.rows or not product.columns:
        return f"'{name}' has a single row or column"
    batch, rows, columns, depth = map(volume, (product.batch, product.rows, product.columns, product.depth))
    if ZERO in (batch, rows, columns, depth):
        return f"'{name}' is empty"
    if estimate(rows * columns) <= _TINY_MATRIX and estimate(batch) >= _MANY_MATRICES:
        return f"'{name}' is many products of {rows} x {columns}, too small to fill a tile"
    return None


def _prepare(group: Group, product: Contraction, epilogue: Epilogue, target: Target) -> tuple[Job, list[Launch]]:
    """Settle what does not depend on the tile. The launches compute the sums that zero points need."""
    anchor = product.stage
    assert anchor.reduction is not None
    dtype = anchor.outputs[0].dtype
    addends = [at(lower(group.inline(anchor.reduction.initial[0])), product.point)]
    launches: list[Launch] = []
    if (unshifted := remove_zero_points(product)) is not None:
        product = unshifted.product
        addends.append(unshifted.correction)
        for sums in unshifted.sums:
            plan = Reduction()(sums, target)
            plan = plan if isinstance(plan, Plan) else Fallback()(sums, target)
            note = "sums an operand along K, to correct for the other's zero point"
            launches += [attrs.evolve(launch, stages=(), notes=(note,)) for launch in plan.launches]

    total = total_slot(choose_math(product.a, product.b, target).sum_type)
    # The sum joins the initial value unrounded.
    result = cast(total, dtypes.compute_type(dtype))
    for addend in addends:
        if addend is not const(0, dtype):
            result = result + cast(addend, result.dtype)
    stores = tuple(store.at(product.point) for store in finish(epilogue, [_as_declared(result, dtype)]))
    if not columns_are_contiguous(product, stores):
        product = product.transposed()
    chosen = choose_math(product.a, product.b, target)
    layouts = find_layouts(group, product, chosen, target)
    return Job(group, product, chosen, total, stores, epilogue.borders, layouts), launches


def _as_declared(result: Expr, dtype: str) -> Expr:
    return result if result.dtype == dtype else cast(result, dtype)


def _size_ranges(product: Contraction) -> Iterator[tuple[Expr, dict[str, int], bool]]:
    """For each kernel to plan: when it runs, the dims to plan it for, and whether its result stays small."""
    batch, rows, columns = map(volume, (product.batch, product.rows, product.columns))
    side = rows if rows.op != "const" else columns
    names = sorted(symbol.value for symbol in symbols_of(side))
    if not names:
        yield const(True, dtypes.BOOL), {}, batch.op == "const"
        return
    is_bounded = batch.op == "const" and "const" in (rows.op, columns.op)
    ones = dict.fromkeys(names, 1)
    smallest = estimate(side, ones)
    above = const(True, dtypes.BOOL)
    if len(names) == 1 and side.op == "dim" or (smallest == 1 and side.op == "mul"):  # noqa: RUF021
        yield binary("eq", side, ONE), ones, is_bounded
        above = binary("ne", side, ONE)
    for limit, typical in _SIZE_RANGES:
        if limit is None or smallest <= limit:
            size = max(round((typical / max(smallest, 1)) ** (1 / len(names))), 1)
            when = above if limit is None else all_of([above, at_most(side, limit)])
            yield simplify(when), dict.fromkeys(names, size), is_bounded and limit is not None
            above = less(limit or 0, side)


def _merge(launches: list[Launch], planned: Sequence[Launch], when: Expr) -> list[Launch]:
    """Add a range's launches. Those that the range before it already has only widen their condition."""
    tail = launches[len(launches) - len(planned) :]
    if [launch.code for launch in tail] == [launch.code for launch in planned] and when.op != "const":
        widened = [attrs.evolve(new, when=binary("or", old.when, when)) for old, new in zip(tail, planned, strict=True)]
        return launches[: len(launches) - len(planned)] + widened
    return launches + [attrs.evolve(launch, when=all_of([launch.when, when])) for launch in planned]


def _bytes_read(values: Sequence[Expr], sizes: Mapping[str, int], most_elements: int) -> int:
    buffers = dict.fromkeys(fetch.value for fetch in loads_in(values))
    return sum(min(estimate(buffer.size, sizes), most_elements) * dtypes.size_of(buffer.dtype) for buffer in buffers)


def _packing_seconds(supplies: Sequence[Supply], target: Target, sizes: Mapping[str, int]) -> float:
    seconds = 0.0
    for supply in supplies:
        if supply.pack is not None:
            packed = supply.pack.stores[0].buffer
            count = estimate(packed.size, sizes)
            moved = _bytes_read([supply.source], sizes, count) + count * dtypes.size_of(packed.dtype)
            seconds += pack_seconds(moved, target)
    return seconds


def workload(job: Job, a: Supply, b: Supply, sizes: Mapping[str, int], can_split: bool) -> Workload:
    left, right = a.feed.loader.matrix, b.feed.loader.matrix
    extents = [volume(axes) for axes in (left.batch, left.outer, right.outer, left.depth)]
    batch, rows, columns, depth = (max(estimate(extent, sizes), 1) for extent in extents)
    inputs = _bytes_read([left.value], sizes, batch * rows * depth)
    inputs += _bytes_read([right.value], sizes, batch * columns * depth)
    results = batch * rows * columns
    outputs = sum(dtypes.size_of(store.buffer.dtype) for store in job.stores)
    outputs += _bytes_read([store.value for store in job.stores], sizes, results) // results
    is_known = extents[3].op == "const"
    return Workload(batch, rows, columns, depth, job.math, a.feed, b.feed, inputs, outputs, can_split, is_known)


def _plan(job: Job, candidate: Candidate, target: Target, sizes: Mapping[str, int]) -> list[Launch]:
    choice, product = candidate.choice, job.product
    a, b = candidate.a.feed.loader, candidate.b.feed.loader
    before = [launch for supply in (candidate.a, candidate.b) for launch in plan_pack(supply, target)]
    after: list[Launch] = []
    results, stages = fused_results(job.stores, job.total, a, b), None
    if choice.splits > 1:
        results, adding = split_results(product, results, job.borders, a, b, choice.splits, target)
        consumers = job.group.downstream([product.stage])
        stages = tuple(stage.name for stage in job.group.stages if stage not in consumers[1:])
        after = [attrs.evolve(adding, stages=tuple(stage.name for stage in consumers))]
    else:
        results = attrs.evolve(
            results, borders=tuple(part for border in job.borders for part in spread(border, target))
        )
    band = band_height(choice.tile, choice.resident, target)
    main = emit_matmul(
        TiledMatmul(a, b, results, choice.tile, choice.stages, band, choice.resident, job.math.uses_tensor_cores),
        label="matmul",
        stages=stages,
        notes=_notes(job, candidate, results.width, sizes),
        operations=simplify(volume(product.batch + product.rows + product.columns + product.depth) * 2),
        math=job.math.name,
    )
    return [*before, main, *after]


def plan_pack(supply: Supply, target: Target) -> list[Launch]:
    if supply.pack is None:
        return []
    sources = ", ".join(dict.fromkeys(fetch.value.name for fetch in loads_in([supply.source])))
    note = f"packs {sources} into aligned lines along K"
    return plan_regions([supply.pack], target, label="pack", stages=(), notes=(note,))


def _notes(job: Job, candidate: Candidate, store_width: int, sizes: Mapping[str, int]) -> tuple[str, ...]:
    choice, tile, product = candidate.choice, candidate.choice.tile, job.product
    tile_shape = (tile.rows, tile.columns, tile.depth_bytes // job.math.element_bytes)
    shape = [volume(axes) for axes in (product.rows, product.columns, product.depth)]
    laid_out = [*shape[:2], volume(candidate.a.feed.loader.matrix.depth)]
    padded = math.prod(
        -(-estimate(size, sizes) // step) * step for size, step in zip(laid_out, tile_shape, strict=True)
    )
    waste = 1 - math.prod(estimate(size, sizes) for size in shape) / max(padded, 1)
    batch = f"{volume(product.batch)} of " if product.batch else ""
    planned_for = "".join(f", planned for {name} = {size}" for name, size in sizes.items())
    unit = f"{job.math.name} tensor cores" if job.math.uses_tensor_cores else f"{job.math.sum_type} FMA"
    return (
        f"M x N x K = {batch}{' x '.join(map(repr, shape))} on {unit}{planned_for}",
        f"tile {' x '.join(map(str, tile_shape))}, warp tile {tile.warp_rows} x {tile.warp_columns}, "
        f"{choice.stages} stages{f', K split {choice.splits} ways' * (choice.splits > 1)}; padding waste {waste:.0%}",
        f"A by {candidate.a.feed.describe()}; B by {candidate.b.feed.describe()}; stores {store_width} wide",
    )
