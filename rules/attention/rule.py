"""The rule for a product, a softmax and a second product: one kernel, in which the scores never reach memory."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import partial

import attrs

from lightsched.analysis.fusion.graph import GroupGraph
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.ranges import SizeRange
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.match.attention import find_attention
from lightsched.ir.expr import ONE, ZERO, Buffer, all_of, at_most, ceil_div, const, if_then_else, less
from lightsched.ir.function import Stage
from lightsched.kernels.attention.hooks import AttentionForm, Split, emit_merge
from lightsched.plan import Decline, Fusion, Launch, Plan
from lightsched.rules.attention.choices import AttentionChoices
from lightsched.rules.attention.mma_sync import MmaSync
from lightsched.rules.attention.operands import plan_operands
from lightsched.rules.attention.problem import FEWEST_KEYS_TO_SPLIT, prepare_problem
from lightsched.rules.attention.summaries import plan_summary, shared_by_scores
from lightsched.rules.attention.tcgen05 import Tcgen05
from lightsched.rules.attention.wgmma import Wgmma
from lightsched.rules.common.ranking import Candidate, MainLoop, choose
from lightsched.rules.common.splits import choose_splits
from lightsched.rules.pointwise.regions import plan_regions, plan_repacks
from lightsched.target import Target

MAIN_LOOPS: tuple[MainLoop, ...] = (Tcgen05(), Wgmma(), MmaSync())  # the newest first

_ROW_BANDS = ((16, (16,)), (None, (2048, 512, 8192)))
_KEY_BANDS, _BATCH_BANDS = [(None, (8192,))], [(None, (64, 8, 1024))]  # where they are free
_REREADING_ROWS = 512  # from so many on, a repack of the keys costs little beside the tiles that read it


@attrs.frozen
class Attention:
    """`softmax(f(Q K^T)) V`, for any elementwise `f`, with its producers in the loaders and its consumers after."""

    _tile: object = attrs.field(default=None, kw_only=True, alias="_tile")

    def propose_fusions(self, graph: GroupGraph) -> Iterator[Fusion]:
        """Each attention whose scores and weights nothing else wants."""
        attentions = list(find_attention(graph.whole.stages, graph.whole.outputs))
        plan = partial(self._plan_fused, shared_by_scores(attentions, graph.whole.stages))
        for found in attentions:
            yield Fusion(Group(found.stages, found.result.outputs), plan=plan)

    def __call__(self, group: Group, target: Target) -> Decline:
        return Decline("")  # it plans only what it proposes

    def _plan_fused(self, shared: Collection[Buffer], group: Group, target: Target) -> Plan | Decline:
        found = next(find_attention(group.stages, group.outputs), None)
        if found is None:
            return Decline("this is not a product, a softmax and a second product")
        problem = prepare_problem(group, found, shared, target)
        if isinstance(problem, Decline):
            return problem
        launches = [launch for summary in problem.summaries for launch in plan_summary(summary, target)]
        tiles = [self._tile] if self._tile else []
        for served in _size_ranges(problem.form):
            layout = plan_operands(problem, estimate(volume(problem.form.rows), served.typical) >= _REREADING_ROWS)
            sized = attrs.evolve(problem, sizes=served.typical, layout=layout)
            if (chosen := choose(sized, MAIN_LOOPS, 0, tiles, served.samples)) is None:
                return Decline(f"no tile for '{found.result.name}' fits a block of {target.name}")
            planned = plan_repacks(layout, target) + _plan(chosen, served, group, found.result)
            launches += [attrs.evolve(each, when=all_of([served.when, each.when])) for each in planned]
        return Plan(launches + plan_regions(problem.borders, target))


def _size_ranges(form: AttentionForm) -> Iterator[SizeRange]:
    for rows in SizeRange().divided(volume(form.rows), _ROW_BANDS):
        for keys in rows.divided(form.key.extent, _KEY_BANDS):
            yield from keys.divided(volume(form.batch), _BATCH_BANDS)


def _plan(candidate: Candidate, served: SizeRange, group: Group, result: Stage) -> list[Launch]:
    """The main loop, and the merge if it splits the keys."""
    problem, config, form = candidate.problem, candidate.config, candidate.problem.form
    batch, rows, keys = volume(form.batch), volume(form.rows), form.key.extent
    tiles, wave_size = simplify(batch * ceil_div(rows, config.tile.block_m)), config.wave_size(problem.target)
    few, models = served.values_of(tiles), [candidate.model_at(sizes) for sizes in served.samples]
    count = choose_splits(models, range(few.start, min(few.stop, wave_size)), tiles, ceil_div(keys, config.block_k))
    count = simplify(if_then_else(all_of([less(tiles, wave_size), at_most(FEWEST_KEYS_TO_SPLIT, keys)]), count, ONE))
    lines = simplify(if_then_else(less(ONE, count), count, ZERO)), batch, rows
    acc = Buffer(f"partial sums of {problem.name}", (*lines, volume(form.columns)), "float32")
    split = Split(count, acc, Buffer(f"row maxima and totals of {problem.name}", (*lines, const(2)), "float32"))
    main, transfers = candidate.loop.plan(candidate, None if count is ONE else split, form)
    choices = AttentionChoices(
        batch=batch,
        rows=rows,
        keys=keys,
        head=(volume(form.head_dim).value, volume(form.columns).value),
        atom=problem.qk_atom,
        loop=candidate.loop.name,
        config=config,
        transfers=transfers,
        skips_keys=form.scores.mask.is_bounded(form.key),
        splits=count,
    )
    operations = simplify(batch * rows * keys * (2 * sum(choices.head)))
    main = attrs.evolve(main, operations=operations, math=choices.atom.name)
    main, consumers = candidate.timed(main.described("attention", choices), count), group.downstream([result])
    if count is ONE:
        return [main]
    if count.op == "const":
        main = main.computing(stage for stage in group.stages if stage not in consumers[1:])
    merge = attrs.evolve(emit_merge(form, split), label="merge", when=simplify(less(ONE, count)))
    return [main, candidate.timed(merge.computing(consumers), count, is_merge=True)]
