"""From the chosen candidate to launches: repacks, the product, and the sum of a split."""

from __future__ import annotations

import math
from collections.abc import Mapping

import attrs

from lightsched.analysis.index.addresses import volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.ranges import SizeRange
from lightsched.analysis.index.simplify import simplify
from lightsched.ir.expr import Expr, JoinedBuffer, binary
from lightsched.ir.traverse import loads_in
from lightsched.kernels.gemm.work_tiles import WorkTiles, emit_finish
from lightsched.plan import Launch
from lightsched.rules.common.delegation import preparing
from lightsched.rules.matmul.choices import Gemm, Transfers
from lightsched.rules.matmul.cost import ceil_div
from lightsched.rules.matmul.epilogue import fused_epilogue, residuals_of
from lightsched.rules.matmul.operands import Operand
from lightsched.rules.matmul.search import Candidate
from lightsched.rules.matmul.splits import choose_splits, slices_at_once
from lightsched.rules.pointwise.regions import plan_regions, spread_all
from lightsched.target import Target

_FINISH_LANES = 4  # one 16-byte load of each slice
_FINISH_THREADS = 128


@attrs.frozen
class SplitSum:
    """The second launch of a split of K."""

    def notes(self) -> list[str]:
        return ["adds the partial sums in order, then runs the epilogue"]


@attrs.frozen(eq=False)
class _Time:
    """The cost model's answer for the product's launch, or for the finishing one."""

    candidate: Candidate
    splits: Expr
    is_finish: bool

    def seconds(self, dims: Mapping[str, int]) -> float:
        model = self.candidate.model_at(dims)
        return model.seconds(model.tiles, estimate(self.splits, dims))[self.is_finish]


def plan_candidate(candidate: Candidate, served: SizeRange) -> list[Launch]:
    problem, work_tiles = candidate.problem, _work_tiles(candidate, served)
    product, target = problem.product, problem.target
    a, b = (operand.load.loader for operand in candidate.layout)
    repacks = [launch for operand in candidate.layout for launch in _plan_repack(operand, target)]
    epilogue = fused_epilogue(problem, a, b)
    epilogue = attrs.evolve(epilogue, borders=tuple(spread_all(problem.borders, target)))
    if work_tiles.has_whole_tiles:
        epilogue = attrs.evolve(epilogue, residuals=residuals_of(problem))
    main, transfers = candidate.loop.plan(candidate, work_tiles, epilogue)
    main = main.described("matmul", _choices(candidate, work_tiles, transfers), *candidate.passed_over)
    # A rewrite may skip some of the stage's terms, or add zeros to them.
    terms = problem.batch * volume(product.rows + product.columns + product.k)
    assert product.stage.reduction is not None
    operations = simplify(binary("min", terms, volume(product.stage.axes + product.stage.reduction.axes)) * 2)
    main = attrs.evolve(
        main, operations=operations, math=problem.math.name, model=_Time(candidate, work_tiles.splits, False)
    )
    if not work_tiles.has_slices:
        return [*repacks, main]

    epilogue = fused_epilogue(problem, a, b, _FINISH_LANES)
    unroll = slices_at_once(max(estimate(work_tiles.splits, sizes) for sizes in served.samples))
    finish = emit_finish(work_tiles, epilogue, a, b, unroll, min(_FINISH_THREADS, target.threads_per_block))
    finish = attrs.evolve(finish.described("finish", SplitSum()), model=_Time(candidate, work_tiles.splits, True))
    consumers = problem.group.downstream([product.stage])
    if not work_tiles.has_whole_tiles:
        main = main.computing(stage for stage in problem.group.stages if stage not in consumers[1:])
    return [*repacks, main, finish.computing(consumers)]


def _work_tiles(candidate: Candidate, served: SizeRange) -> WorkTiles:
    config, problem = candidate.config, candidate.problem
    a, b = (operand.load.loader.matrix for operand in candidate.layout)
    group, name = candidate.loop.raster_group(config, problem.target), problem.product.stage.outputs[0].name
    work_tiles = WorkTiles(
        a,
        b,
        config.work_shape,
        config.wave_size(problem.target),
        group,
        f"partial sums of {name}",
        row_groups=problem.row_groups,
    )
    models = [candidate.model_at(sizes) for sizes in served.samples]
    return attrs.evolve(
        work_tiles,
        splits=choose_splits(models, served.values_of(work_tiles.tiles), work_tiles.last_wave, work_tiles.k_tiles),
    )


def _plan_repack(operand: Operand, target: Target) -> list[Launch]:
    if operand.repack is None:
        return []
    sources = ", ".join(dict.fromkeys(fetch.value.name for fetch in loads_in([operand.source])))
    return preparing(plan_regions([operand.repack], target), f"repacks {sources} into aligned lines along K", "repack")


def _choices(candidate: Candidate, work_tiles: WorkTiles, transfers: Transfers) -> Gemm:
    problem, product = candidate.problem, candidate.problem.product
    laid_out = *problem.extents()[:2], estimate(volume(candidate.layout[0].load.loader.matrix.k), problem.sizes)
    padded = math.prod(
        ceil_div(size, block) * block for size, block in zip(laid_out, candidate.config.block, strict=True)
    )
    return Gemm(
        batch=problem.batch,
        shape=tuple(volume(axes) for axes in (product.rows, product.columns, product.k)),
        math=problem.math,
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
