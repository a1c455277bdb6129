"""Matmul's second main loop, for sm_90a: which products suit wgmma, and how their operands and results travel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from lightsched.analysis.addresses import volume
from lightsched.analysis.boxes import Boxes, find_boxes
from lightsched.analysis.estimates import estimate
from lightsched.analysis.simplify import linear
from lightsched.analysis.vectors import VECTOR_BYTES
from lightsched.ir import dtypes
from lightsched.kernels.hopper import (
    LINE_BYTES,
    OUTPUT_BOX_ROWS,
    THREADS,
    TILE_DEPTH,
    HopperMatmul,
    Inlet,
    WgmmaTile,
    emit_hopper,
)
from lightsched.kernels.matmul import Results
from lightsched.rules.hopper_cost import (
    WGMMA_TILES,
    WgmmaChoice,
    band_height,
    cluster_count,
    cluster_tiles,
    wgmma_choices,
)
from lightsched.rules.matmul_job import Job, packing_seconds, workload
from lightsched.rules.matmul_launches import Candidate, describe_shape, surround
from lightsched.rules.matmul_layouts import Supply
from lightsched.rules.matmul_results import count_operations, fused_results
from lightsched.schedule.plan import Launch
from lightsched.schedule.target import Target

_FEWEST_ROWS = 17  # mma.sync has tiles of 16
_FEWEST_MULTIPLIES = 64**3  # one step of the smallest tile
_TIE_SECONDS = 0.4e-6  # the two models cannot tell estimates this close apart, and wgmma takes the tie
_LEAST_BOX = 32  # rows or columns; smaller boxes would keep the one issuing thread too busy
_LIGHT_OPERATIONS = 16  # an epilogue with no maths function
_UNROLLED_OPERATIONS = 64  # the epilogue of a TMA store is written out for every sum that a thread holds


@attrs.frozen
class WgmmaCandidate:
    a: Supply
    b: Supply
    inlets: tuple[Inlet, Inlet]
    choice: WgmmaChoice
    seconds: float = attrs.field(eq=False)  # estimated, with the packs


def rank_wgmma(
    job: Job, target: Target, sizes: Mapping[str, int], can_split: bool, tiles: Sequence[WgmmaTile] | None = None
) -> list[WgmmaCandidate] | str:
    """The best candidate for each tile, best first, or why there is none."""
    if job.math.name not in dtypes.HALVES:
        return f"it takes float16 and bfloat16, and this product is in {job.math.a_type}"
    if target.threads_per_block < THREADS:
        return f"it needs {THREADS} threads in a block, and the target allows {target.threads_per_block}"
    product = job.product
    rows, columns, depth = (estimate(volume(axes), sizes) for axes in (product.rows, product.columns, product.depth))
    if min(rows, columns) < _FEWEST_ROWS and not tiles:
        return f"a side of {min(rows, columns)} would leave most of a 64-wide tile empty"
    if rows * columns * depth < _FEWEST_MULTIPLIES and not tiles:
        return "the product is smaller than one step of one tile"

    best: dict[WgmmaTile, WgmmaCandidate] = {}
    reason = "an operand must pass through registers, and no pack avoids that"
    operations = _epilogue_operations(job)
    direct = {id(supply): _direct_inlet(supply) for layout in job.layouts for supply in layout}
    for a, b in job.layouts:
        left, right = direct[id(a)], direct[id(b)]
        if left is None or right is None:
            continue
        reason = f"no tile fits the registers and shared memory of {target.name}"
        work, packing = workload(job, a, b, sizes, can_split), packing_seconds((a, b), target, sizes)
        for tile in tiles or WGMMA_TILES:
            first, second = _fit(left, tile.rows, tile.cluster_columns), _fit(right, tile.columns, tile.cluster_rows)
            if first is None or second is None:
                continue
            for choice in wgmma_choices(work, tile, (not first.boxes, not second.boxes), operations, target):
                if tile not in best or packing + choice.seconds < best[tile].seconds:
                    best[tile] = WgmmaCandidate(a, b, (first, second), choice, packing + choice.seconds)
    return sorted(best.values(), key=lambda candidate: candidate.seconds) or reason


def add_wgmma(
    others: Sequence[Candidate | WgmmaCandidate], found: Sequence[WgmmaCandidate] | str
) -> tuple[list[Candidate | WgmmaCandidate], str]:
    """Both main loops' candidates in one ranking, and the reason to give if mma.sync is taken."""
    if isinstance(found, str):
        return list(others), found
    ranked = sorted([*found, *others], key=lambda c: c.seconds - _TIE_SECONDS * isinstance(c, WgmmaCandidate))
    if ranked[0] is found[0]:
        return ranked, "`choice` passed over it"
    if _packs(found[0]) > _packs(ranked[0]):
        return ranked, "an operand would need a pack, which costs more than wgmma saves"
    return ranked, "the cost model prefers mma.sync's smaller tiles and shorter start for this shape"


def _packs(candidate: Candidate | WgmmaCandidate) -> int:
    return sum(supply.pack is not None for supply in (candidate.a, candidate.b))


def _direct_inlet(supply: Supply) -> Inlet | None:
    """TMA if a map describes the operand, else cp.async, else nothing: the producer transforms no data."""
    loader = supply.feed.loader
    matrix = loader.matrix
    if matrix.value.op != "fetch":
        return None
    buffer, (offset, guard) = matrix.value.value, matrix.value.args
    for k_major in (loader.k_major, not loader.k_major):
        axes = (matrix.depth, matrix.outer) if k_major else (matrix.outer, matrix.depth)
        boxes = find_boxes(buffer, offset, guard, *axes)
        if boxes and boxes.within.allows(TILE_DEPTH) and boxes.lines.allows(_LEAST_BOX if k_major else TILE_DEPTH):
            return Inlet(attrs.evolve(loader, k_major=k_major), boxes)
    return Inlet(loader) if loader.is_async else None


def _fit(inlet: Inlet, outer: int, sharers: int) -> Inlet | None:
    """The inlet for a tile of `outer` rows or columns that `sharers` blocks need, with the largest boxes."""
    if inlet.boxes is None:
        return inlet if sharers == 1 and outer.bit_count() == 1 else None
    share = outer // sharers
    if not inlet.loader.k_major:
        return attrs.evolve(inlet, box=TILE_DEPTH) if share % TILE_DEPTH == 0 else None
    boxes = (box for box in (share, 128, 64, _LEAST_BOX) if share % box == 0 and inlet.boxes.lines.allows(box))
    return attrs.evolve(inlet, box=next(boxes))


def _output_boxes(job: Job, results: Results) -> Boxes | None:
    """The boxes in which TMA can make the stores."""
    if len(results.stores) != 1 or count_operations(results.stores) > _UNROLLED_OPERATIONS:
        return None
    (store,) = results.stores
    size = dtypes.size_of(store.buffer.dtype)
    if size not in (2, 4) or store.offset.has_load or store.guard.has_load:
        return None
    boxes = find_boxes(store.buffer, store.offset, store.guard, job.product.columns, job.product.rows)
    if boxes is None or not boxes.within.allows(LINE_BYTES // size) or not boxes.lines.allows(OUTPUT_BOX_ROWS):
        return None
    # A TMA store writes whole 16-byte chunks, even past the edge of its map.
    is_whole = linear(boxes.within.size).alignment * size % VECTOR_BYTES == 0
    return boxes if is_whole and linear(volume(job.product.columns)).alignment % 2 == 0 else None


def _epilogue_operations(job: Job) -> int:
    """Instructions for each result. Without TMA there are also the strip, the addresses and the stores."""
    a, b = job.layouts[0]
    results = fused_results(job.stores, job.total, a.feed.loader, b.feed.loader)
    operations = count_operations(job.stores)
    if _output_boxes(job, results) is None:
        return operations + 1 + 12 * len(job.stores) // results.width
    return operations // 2 if operations <= _LIGHT_OPERATIONS else operations  # plain ones are done in pairs


def plan_wgmma(job: Job, candidate: WgmmaCandidate, target: Target, sizes: Mapping[str, int]) -> list[Launch]:
    choice, tile, product = candidate.choice, candidate.choice.tile, job.product
    before, results, fields, after = surround(job, candidate.a, candidate.b, choice.splits, target)
    output = _output_boxes(job, results)
    batch, rows, columns = map(volume, (product.batch, product.rows, product.columns))
    tasks = None
    if batch.op == rows.op == columns.op == "const":
        tasks = choice.splits * cluster_tiles(batch.value, rows.value, columns.value, tile)
    output_bytes = estimate(output.buffer.size, sizes) * dtypes.size_of(output.buffer.dtype) if output else 0
    plan = HopperMatmul(
        *candidate.inlets,
        results,
        output,
        tile,
        choice.stages,
        choice.outlet_bytes,
        choice.producer_registers,
        choice.input_registers,
        band_height(tile, target),
        cluster_count(tasks, tile, target),
        streams_output=output_bytes > target.l2_bytes / 2,
        has_heavy_epilogue=count_operations(results.stores) > _LIGHT_OPERATIONS,
    )
    shape, waste = describe_shape(job, candidate.a, (tile.rows, tile.columns, TILE_DEPTH), sizes)
    return [*before, emit_hopper(plan, notes=(shape, *_notes(plan, choice.splits, waste)), **fields), *after]


def _notes(plan: HopperMatmul, splits: int, waste: float) -> tuple[str, str]:
    tile = plan.tile

    def means(inlet: Inlet, sharers: int) -> str:
        copy = f"cp.async of {2 * inlet.loader.width} bytes"
        unit = copy if inlet.boxes is None else "TMA multicast" if sharers > 1 else "TMA"
        return f"{unit} along {'K' if inlet.loader.k_major else 'M/N'}"

    choices = [
        f"wgmma tile {tile.rows} x {tile.columns} x {TILE_DEPTH}",
        "consumers take turns" if tile.takes_turns else "consumers share it",
        f"{plan.stages} stages",
        *([f"clusters of {tile.cluster_rows} x {tile.cluster_columns}"] if tile.cluster > 1 else []),
        *([f"K split {splits} ways"] if splits > 1 else []),
    ]
    stores = "by TMA" if plan.output else f"{plan.results.width} wide"
    return (
        f"{', '.join(choices)}; padding waste {waste:.0%}",
        f"A by {means(plan.a, tile.cluster_columns)}; B by {means(plan.b, tile.cluster_rows)}; stores {stores}",
    )
