"""From the chosen candidate to launches: repacks, the product, and the sum of a split."""

from __future__ import annotations

import math

import attrs

from lightsched.analysis.index.addresses import at, volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.ranges import SizeRange
from lightsched.analysis.index.simplify import simplify
from lightsched.integers import ceil_div
from lightsched.ir.expr import JoinedBuffer, axis, binary
from lightsched.ir.traverse import loads_in
from lightsched.kernels.gemm.work_tiles import WorkTiles, emit_finish, without_split_results
from lightsched.plan import Launch
from lightsched.rules.common.ranking import Candidate
from lightsched.rules.common.splits import choose_splits, slices_at_once
from lightsched.rules.matmul.borders import Borders
from lightsched.rules.matmul.choices import Gemm, Transfers
from lightsched.rules.matmul.epilogue import fused_epilogue, residuals_of
from lightsched.rules.matmul.problem import GemmProblem
from lightsched.rules.pointwise.regions import plan_repacks
from lightsched.target import Target

_FINISH_LANES = 4  # one 16-byte load of each slice
_FINISH_THREADS = 128


def plan_candidate(candidate: Candidate, served: SizeRange) -> list[Launch]:
    problem, work_tiles = candidate.problem, _work_tiles(candidate, served)
    product, target = problem.product, problem.target
    a, b = (operand.load.loader for operand in candidate.layout)
    repacks = [launch for operand in candidate.layout for launch in plan_repacks((operand,), target)]
    borders = Borders.of(problem, served)
    epilogue = attrs.evolve(fused_epilogue(problem, a, b), borders=borders.riding())
    if work_tiles.has_whole_tiles:
        epilogue = attrs.evolve(epilogue, residuals=residuals_of(problem))
    main, transfers = candidate.loop.plan(candidate, work_tiles, epilogue)
    main = main.described("matmul", _choices(candidate, work_tiles, transfers))
    # A rewrite may skip some of the stage's terms, or add zeros to them.
    terms = problem.batch * volume(product.rows + product.columns + product.k) * problem.atom.packing
    assert product.stage.reduction is not None
    operations = simplify(binary("min", terms, volume(product.stage.axes + product.stage.reduction.axes)) * 2)
    main = candidate.timed(attrs.evolve(main, operations=operations, math=problem.atom.name), work_tiles.splits)
    main = borders.timed(_reading_only_used_groups(main, problem))
    if not work_tiles.has_slices:
        return [*repacks, main, *borders.launches()]

    main, epilogue = without_split_results(main, work_tiles, epilogue), fused_epilogue(problem, a, b, _FINISH_LANES)
    unroll = slices_at_once(max(estimate(work_tiles.splits, sizes) for sizes in served.samples))
    finish = emit_finish(work_tiles, epilogue, a, b, unroll, _finish_threads(work_tiles, epilogue.width, target))
    finish = candidate.timed(finish.described("finish"), work_tiles.splits, is_merge=True)
    consumers = problem.group.downstream([product.stage])
    if not work_tiles.has_whole_tiles:
        main = main.computing(stage for stage in problem.group.stages if stage not in consumers[1:])
    return [*repacks, main, finish.computing(consumers), *borders.launches()]


def _finish_threads(work_tiles: WorkTiles, lanes: int, target: Target) -> int:
    """With few rows, no block straddles two, so that a row's norm can follow in the block that finishes it."""
    threads = min(_FINISH_THREADS, target.threads_per_block)
    if work_tiles.has_whole_tiles or bounds(work_tiles.rows)[1] > target.sms:
        return threads
    per_row = estimate(work_tiles.grid[1]) * work_tiles.work_shape[1] // lanes
    return next(
        (each for each in range(threads // 32 * 32, 0, -32) if not per_row % each or not each % per_row), threads
    )


def _reading_only_used_groups(launch: Launch, problem: GemmProblem) -> Launch:
    """No more matrices are read than there are rows."""
    if (groups := problem.row_groups) is None:
        return launch
    used = {groups.index: axis("used group", simplify(binary("min", groups.index.extent, groups.row.extent)))}
    return attrs.evolve(launch, accesses=tuple((buffer, at(offset, used)) for buffer, offset in launch.accesses))


def _work_tiles(candidate: Candidate, served: SizeRange) -> WorkTiles:
    config, problem = candidate.config, candidate.problem
    a, b = (operand.load.loader.matrix for operand in candidate.layout)
    target, name = problem.target, f"partial sums of {problem.product.stage.outputs[0].name}"
    dealing = config.work_shape, config.wave_size(target), config.raster_group(target)
    whole = WorkTiles(a, b, *dealing, name, row_groups=problem.row_groups)
    models = [candidate.model_at(sizes) for sizes in served.samples]
    splits = choose_splits(models, served.values_of(whole.tiles), whole.last_wave, whole.k_tiles)
    return attrs.evolve(whole, splits=splits)


def _choices(candidate: Candidate, work_tiles: WorkTiles, transfers: Transfers) -> Gemm:
    problem, product = candidate.problem, candidate.problem.product
    laid_out = *problem.extents()[:2], estimate(volume(candidate.layout[0].load.loader.matrix.k), problem.sizes)
    padded = math.prod(
        ceil_div(size, block) * block for size, block in zip(laid_out, candidate.config.block, strict=True)
    )
    return Gemm(
        batch=problem.batch,
        shape=(volume(product.rows), volume(product.columns), simplify(volume(product.k) * problem.atom.packing)),
        atom=problem.atom,
        scale_block=scales.block if (scales := problem.block_scales) and not scales.are_ones else None,
        planned_for=problem.sizes,
        loop=candidate.loop.name,
        config=candidate.config,
        splits=work_tiles.splits.value if work_tiles.splits.op == "const" else None,
        has_whole_tiles=work_tiles.has_whole_tiles,
        waste=1 - math.prod(problem.extents()) / max(padded, 1),
        transfers=transfers,
        resums=problem.resum is not None,
        is_gated=problem.partner is not None,
        is_grouped=problem.row_groups is not None,
        joins=any(isinstance(read.value, JoinedBuffer) for read in loads_in([product.a, product.b])),
    )
