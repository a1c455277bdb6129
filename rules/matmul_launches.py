"""From the chosen layout and tile to launches: packs, the product, and the sum of a split."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from lightsched.analysis.addresses import volume
from lightsched.analysis.estimates import estimate
from lightsched.analysis.simplify import simplify
from lightsched.ir.traverse import loads_in
from lightsched.kernels.matmul import Results, TiledMatmul, emit_matmul
from lightsched.rules.matmul_cost import Choice, band_height, ceil_div
from lightsched.rules.matmul_job import Job
from lightsched.rules.matmul_layouts import Supply
from lightsched.rules.matmul_results import fused_results, split_results
from lightsched.rules.regions import plan_regions, spread_all
from lightsched.schedule.plan import Launch
from lightsched.schedule.target import Target


@attrs.frozen
class Candidate:
    a: Supply
    b: Supply
    choice: Choice
    seconds: float = attrs.field(eq=False)  # estimated, with the packs


def plan_candidate(
    job: Job, candidate: Candidate, target: Target, sizes: Mapping[str, int], remarks: Sequence[str] = ()
) -> list[Launch]:
    choice, a, b = candidate.choice, candidate.a.feed.loader, candidate.b.feed.loader
    before, results, fields, after = surround(job, candidate.a, candidate.b, choice.splits, target)
    band = band_height(choice.tile, choice.resident, target)
    main = emit_matmul(
        TiledMatmul(a, b, results, choice.tile, choice.stages, band, choice.resident, job.math.uses_tensor_cores),
        notes=(*_notes(job, candidate, results.width, sizes), *remarks),
        **fields,
    )
    return [*before, main, *after]


def surround(
    job: Job, left: Supply, right: Supply, splits: int, target: Target
) -> tuple[list[Launch], Results, dict[str, Any], list[Launch]]:
    """What any main loop has around it: the launches before, its results, its Launch fields, the launches after."""
    product, a, b = job.product, left.feed.loader, right.feed.loader
    before = [launch for supply in (left, right) for launch in plan_pack(supply, target)]
    after: list[Launch] = []
    results, stages = fused_results(job.stores, job.total, a, b), None
    if splits > 1:
        results, adding = split_results(product, results, job.borders, a, b, splits, target)
        consumers = job.group.downstream([product.stage])
        stages = tuple(stage.name for stage in job.group.stages if stage not in consumers[1:])
        after = [attrs.evolve(adding, stages=tuple(stage.name for stage in consumers))]
    else:
        results = attrs.evolve(results, borders=tuple(spread_all(job.borders, target)))
    operations = simplify(volume(product.batch + product.rows + product.columns + product.depth) * 2)
    fields = {"label": "matmul", "stages": stages, "operations": operations, "math": job.math.name}
    return before, results, fields, after


def plan_pack(supply: Supply, target: Target) -> list[Launch]:
    if supply.pack is None:
        return []
    sources = ", ".join(dict.fromkeys(fetch.value.name for fetch in loads_in([supply.source])))
    note = f"packs {sources} into aligned lines along K"
    return plan_regions([supply.pack], target, label="pack", stages=(), notes=(note,))


def describe_shape(job: Job, a: Supply, tile_shape: Sequence[int], sizes: Mapping[str, int]) -> tuple[str, float]:
    """A note on the product's shape, and the share of the tiles' multiplies that are padding."""
    product = job.product
    shape = [volume(axes) for axes in (product.rows, product.columns, product.depth)]
    laid_out = [*shape[:2], volume(a.feed.loader.matrix.depth)]
    padded = math.prod(
        ceil_div(estimate(size, sizes), step) * step for size, step in zip(laid_out, tile_shape, strict=True)
    )
    waste = 1 - math.prod(estimate(size, sizes) for size in shape) / max(padded, 1)
    batch = f"{volume(product.batch)} of " if product.batch else ""
    planned_for = "".join(f", planned for {name} = {size}" for name, size in sizes.items())
    unit = f"{job.math.name} tensor cores" if job.math.uses_tensor_cores else f"{job.math.sum_type} FMA"
    return f"M x N x K = {batch}{' x '.join(map(repr, shape))} on {unit}{planned_for}", waste


def _notes(job: Job, candidate: Candidate, store_width: int, sizes: Mapping[str, int]) -> tuple[str, ...]:
    choice, tile = candidate.choice, candidate.choice.tile
    tile_shape = (tile.rows, tile.columns, tile.depth_bytes // job.math.element_bytes)
    shape, waste = describe_shape(job, candidate.a, tile_shape, sizes)
    return (
        shape,
        f"tile {' x '.join(map(str, tile_shape))}, warp tile {tile.warp_rows} x {tile.warp_columns}, "
        f"{choice.stages} stages{f', K split {choice.splits} ways' * (choice.splits > 1)}; padding waste {waste:.0%}",
        f"A by {candidate.a.feed.describe()}; B by {candidate.b.feed.describe()}; stores {store_width} wide",
    )
