"""The rule for a product, a softmax and a second product: one kernel, in which the scores never reach memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import attrs

from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.match.attention import find_attention
from lightsched.ir.expr import ONE, TRUE, ZERO, Buffer, Expr, all_of, at_most, binary, const, if_then_else, less
from lightsched.ir.function import Stage
from lightsched.kernels.attention.hooks import Split, emit_merge
from lightsched.kernels.attention.mma_sync import AttentionTile
from lightsched.kernels.attention.wgmma import WgmmaAttentionTile
from lightsched.plan import Claim, Decline, Launch, Plan
from lightsched.rules.attention.choices import AttentionChoices, Candidate, Merge
from lightsched.rules.attention.mma_sync import mma_sync_candidate
from lightsched.rules.attention.operands import Operands, plan_operands
from lightsched.rules.attention.problem import AttentionProblem, prepare_problem
from lightsched.rules.attention.wgmma import wgmma_candidate
from lightsched.rules.common.delegation import preparing
from lightsched.rules.matmul.choices import PassedOver
from lightsched.rules.pointwise.regions import plan_regions
from lightsched.target import Target

_DECODING_ROWS = 16
_REREADING_ROWS = 512  # from so many on, a repack of the keys costs little beside the tiles that read it
_FEWEST_KEYS_TO_SPLIT = 512  # fewer take less time than the second launch would
_KEYS_PER_ROW, _KEYS_PER_SPLIT = 16, (128, 1024)  # at least: partials then are a small share of the traffic


@attrs.frozen
class Attention:
    """`softmax(f(Q K^T)) V`, for any elementwise `f`, with its producers in the loaders and its consumers after."""

    _tile: AttentionTile | WgmmaAttentionTile | None = attrs.field(default=None, kw_only=True, alias="_tile")

    def claims(self, stages: Sequence[Stage], outputs: Sequence[Buffer]) -> Iterator[Claim]:
        """Each attention whose scores and weights nothing else wants."""
        readers: dict[Buffer, set[Stage]] = defaultdict(set)
        for stage in stages:
            for buffer in stage.reads:
                readers[buffer].add(stage)
        for found in find_attention(stages):
            inner = [stage.outputs[0] for stage in found.stages[:-1]]
            if all(buffer not in outputs and readers[buffer].issubset(found.stages) for buffer in inner):
                yield found.stages

    def __call__(self, group: Group, target: Target) -> Plan | Decline:
        found = next(find_attention(group.stages), None)
        if found is None or any(stage.outputs[0] in group.outputs for stage in found.stages[:-1]):
            return Decline("this is not a product, a softmax and a second product")
        problem = prepare_problem(group, found, target)
        if isinstance(problem, Decline):
            return problem
        launches, splits = [], ONE
        variants = []
        for when, rows in _row_ranges(volume(problem.form.rows)):
            operands = plan_operands(problem, is_reread=rows >= _REREADING_ROWS)
            if (candidate := self._choose(problem, operands, rows)) is None:
                return Decline(f"no tile for '{found.result.name}' fits a block of {target.name}")
            count = _count_splits(problem, candidate)
            splits = simplify(if_then_else(when, count, splits))
            variants.append((when, operands, candidate, count))
        split = _split(problem, splits)
        consumers = group.downstream([found.result])
        for when, operands, candidate, count in variants:
            main = _described(problem, candidate, count, candidate.emit(None if count is ONE else split))
            if count is not ONE and count.op == "const":
                main = main.computing(stage for stage in group.stages if stage not in consumers[1:])
            launches += [_only(when, launch) for launch in (*_plan_repacks(operands, target), main)]
        if split is not None:
            merge = emit_merge(problem.form, split).described("merge", Merge()).computing(consumers)
            launches.append(_only(less(ONE, splits), merge))
        return Plan(launches + plan_regions(problem.borders, target))

    def _choose(self, problem: AttentionProblem, operands: Operands, rows: int) -> Candidate | None:
        passed_over = []
        if problem.target.has("wgmma") and not isinstance(self._tile, AttentionTile):
            newer = wgmma_candidate(problem, operands, rows, self._tile)
            if isinstance(newer, Candidate):
                return newer
            passed_over.append(PassedOver("wgmma", newer))
        only = self._tile if isinstance(self._tile, AttentionTile) else None
        older = mma_sync_candidate(problem, operands, estimate(volume(problem.form.batch)), rows, only)
        return older and attrs.evolve(older, passed_over=tuple(passed_over))


def _only(when: Expr, launch: Launch) -> Launch:
    return attrs.evolve(launch, when=simplify(all_of([launch.when, when])))


def _row_ranges(rows: Expr) -> list[tuple[Expr, int]]:
    """When each kernel runs, and the rows that it is planned for. One token must not run a tile of 128 rows."""
    smallest = estimate(rows, dict.fromkeys((symbol.value for symbol in (rows, *rows.symbols)), 1))
    if rows.op == "const" or smallest > _DECODING_ROWS:
        return [(TRUE, estimate(rows))]
    many = max(estimate(rows), _REREADING_ROWS)
    return [(simplify(at_most(rows, _DECODING_ROWS)), _DECODING_ROWS), (simplify(less(_DECODING_ROWS, rows)), many)]


def _count_splits(problem: AttentionProblem, candidate: Candidate) -> Expr:
    """The blocks that share a row's keys: as many as the GPU holds at once, if each has enough to do."""
    form, block_m = problem.form, candidate.block_m
    keys, rows = form.key.extent, volume(form.rows)
    # A short tile waits on memory, and needs every resident block's loads in flight.
    room = problem.target.sms * (candidate.resident if block_m <= 2 * _DECODING_ROWS else 1)
    least = min(max(_KEYS_PER_ROW * min(bounds(rows)[1], block_m), _KEYS_PER_SPLIT[0]), _KEYS_PER_SPLIT[1])
    tiles = volume(form.batch) * _ceil_div(rows, const(block_m))
    most = binary("max", binary("min", const(room) // tiles, keys // least), ONE)
    kv_tiles = _ceil_div(keys, const(candidate.block_n))
    fewest_as_fast = _ceil_div(kv_tiles, _ceil_div(kv_tiles, most))
    count = simplify(if_then_else(less(keys, _FEWEST_KEYS_TO_SPLIT), ONE, fewest_as_fast))
    smallest = dict.fromkeys((symbol.value for symbol in tiles.symbols), 1)
    return ONE if 2 * estimate(simplify(tiles), smallest) > room else count


def _ceil_div(a: Expr, b: Expr) -> Expr:
    return (a + b - 1) // b


def _split(problem: AttentionProblem, count: Expr) -> Split | None:
    if count is ONE:
        return None
    form = problem.form
    lines = simplify(if_then_else(less(ONE, count), count, ZERO)), volume(form.batch), volume(form.rows)
    acc = Buffer(f"partial sums of {problem.name}", (*lines, volume(form.columns)), "float32")
    return Split(count, acc, Buffer(f"row maxima and totals of {problem.name}", (*lines, const(2)), "float32"))


def _plan_repacks(operands: Operands, target: Target) -> list[Launch]:
    repacks = {name: each.repack for name, each in (("keys", operands.k), ("values", operands.v)) if each.repack}
    purpose = f"repacks the {' and '.join(repacks)} into aligned lines"
    return preparing(plan_regions(list(repacks.values()), target), purpose, "repack")


def _described(problem: AttentionProblem, candidate: Candidate, splits: Expr, launch: Launch) -> Launch:
    form = problem.form
    choices = AttentionChoices(
        batch=volume(form.batch),
        rows=volume(form.rows),
        keys=form.key.extent,
        head=(volume(form.head_dim).value, volume(form.columns).value),
        math=problem.qk_math,
        candidate=candidate,
        skips_keys=form.scores.mask.is_bounded(form.key),
        splits=splits,
    )
    operations = simplify(choices.batch * choices.rows * choices.keys * (2 * sum(choices.head)))
    launch = launch.described("attention", choices, *candidate.passed_over)
    return attrs.evolve(launch, operations=operations, math=problem.qk_math.name)
