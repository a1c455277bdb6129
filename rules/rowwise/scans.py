"""Reductions in which each output folds the values up to its own position, run as scans in linear time."""

from __future__ import annotations

import attrs

from lightsched.analysis.fusion.epilogue import Obstacle, find_epilogue, finish
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import at, long_axes, lower, unflatten, volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.simplify import conjuncts, margin, simplify
from lightsched.analysis.match.monoid import Monoid
from lightsched.analysis.match.operands import masked
from lightsched.ir.expr import ONE, ZERO, Buffer, Expr, all_of, at_most, axis, binary, cast, ceil_div, const, less
from lightsched.ir.function import Stage
from lightsched.ir.scatters import mentions
from lightsched.kernels.reduce.scan import Scanning, emit_scan, members
from lightsched.plan import Decline, Plan
from lightsched.rules.pointwise.regions import plan_regions
from lightsched.target import Target

_LONGEST_QUADRATIC = 16  # for rows this short, each output may as well add up its own prefix
_THREADS, _ITEMS = 256, 8
_BLOCKS_PER_SM = 4


@attrs.frozen
class Prefix:
    """Output `along` folds the points of the one reduction axis up to `along - lag`, for which `where` holds."""

    along: Expr
    lag: int
    where: Expr


@attrs.frozen
class Scanned:
    threads_per_row: int
    totals_only: bool

    def notes(self) -> list[str]:
        if self.totals_only:
            return ["finds the total of each block's part of a row"]
        return [f"scans each row with {self.threads_per_row} thread{'s' * (self.threads_per_row > 1)} of a block"]


def find_prefix(stage: Stage) -> Prefix | None:
    reduction = stage.reduction
    if reduction is None or len(reduction.axes) != 1 or not reduction.combiner.associative:
        return None
    (inner,), parts = reduction.axes, conjuncts(reduction.where)
    for part in parts:
        form = margin(part)
        if form is None or len(form.terms) != 2 or form.terms.get(inner) != -1 or form.constant > 0:
            continue
        ((along, sign),) = form.without(inner).terms.items()
        others = [other for other in parts if other is not part]
        if sign == 1 and along in stage.axes and not mentions([*stage.values, *others], [along]):
            is_long = bounds(along.extent)[1] > _LONGEST_QUADRATIC
            return Prefix(along, -form.constant, all_of(others)) if is_long else None
    return None


def plan_scan(group: Group, prefix: Prefix, target: Target) -> Plan | Decline:
    stage = group.reductions[0]
    reduction = stage.reduction
    assert reduction is not None
    if volume(stage.axes) is ZERO:
        return Decline(f"'{stage.name}' is empty")
    epilogue = find_epilogue(group, stage)
    if isinstance(epilogue, Obstacle):
        return Decline(epilogue.reason, epilogue.stage)
    (inner,), length = reduction.axes, prefix.along.extent
    outer = [each for each in long_axes(stage.axes) if each is not prefix.along]
    row, position = axis("row", volume(outer)), axis("position", length)
    point = unflatten(row, outer) | {prefix.along: position, inner: position - prefix.lag}
    exists = simplify(all_of([at_most(0, point[inner]), less(point[inner], inner.extent)]))

    def prepared(expr: Expr) -> Expr:
        return masked(at(lower(group.inline(expr)), point), exists)

    monoid = Monoid.of(reduction.combiner)
    terms = monoid.element(list(map(prepared, stage.values)), all_of([exists, prepared(prefix.where)]))
    initial = [lower(group.inline(value)) for value in reduction.initial]
    totals = zip(monoid.finish(initial, members("total", monoid)), stage.outputs, strict=True)
    stores = tuple(store.at(point) for store in finish(epilogue, [cast(total, b.dtype) for total, b in totals]))

    threads = min(_THREADS, 1 << target.threads_per_block.bit_length() - 1)
    neighbours = estimate(volume(stage.axes[stage.axes.index(prefix.along) + 1 :]))
    lanes = min(_power_of_two(-(-estimate(length) // _ITEMS)), max(threads // min(_power_of_two(neighbours), 32), 1))
    if length.op != "const" and row.extent.op == "const":  # few rows of unknown length get whole blocks
        lanes = max(lanes, threads // _power_of_two(row.extent.value))
    step, row_blocks = lanes * _ITEMS, binary("max", ceil_div(row.extent, threads // lanes), ONE)
    wanted = binary("max", const(_BLOCKS_PER_SM * target.sms) // row_blocks, ONE)
    steps = binary("max", (ceil_div(length, step) + wanted - 1) // wanted, const(2))  # fewer would not repay a launch
    span = simplify(binary("min", steps * step, binary("max", length, ONE)))
    splits = simplify((length + span - 1) // span)
    size = simplify(row.extent * splits)
    name = stage.outputs[0].name
    partials = tuple(Buffer(f"{name} (partial {i})", (size,), term.dtype) for i, term in enumerate(terms))
    blocks = simplify(ceil_div(row.extent, threads // lanes) * splits)
    across, is_split = neighbours > 1, splits is not ONE
    scan = Scanning(
        row, position, monoid, terms, stores, threads, lanes, _ITEMS, across, splits, span, partials * is_split, blocks
    )
    launches = [emit_scan(scan, totals_only=False).described("scan", Scanned(lanes, totals_only=False))]
    if is_split:
        first = emit_scan(scan, totals_only=True).described("totals", Scanned(lanes, totals_only=True))
        launches.insert(0, attrs.evolve(first, when=simplify(less(1, splits))))
    return Plan([*(launches if stores else ()), *plan_regions(epilogue.borders, target)])


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
