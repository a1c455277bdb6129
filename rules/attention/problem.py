"""All about an attention that does not depend on the tile: its axes, its operands, its arithmetic and its epilogue."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

import attrs

from lightsched.analysis.fusion.epilogue import Obstacle, find_epilogue, finish
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import Region, at, long_axes, lower, volume
from lightsched.analysis.index.estimates import can_estimate, estimate
from lightsched.analysis.index.invert import split_digits
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import VECTOR_BYTES, contiguous_start, varies, varies_with_any, widths_dividing
from lightsched.analysis.match.attention import Attended
from lightsched.analysis.match.contraction import factors_of
from lightsched.analysis.match.masks import key_range, literals
from lightsched.ir import dtypes
from lightsched.ir.expr import TRUE, ZERO, Expr, axis, cast, const, slot
from lightsched.ir.traverse import replace
from lightsched.kernels.attention.hooks import MOST_KEYS, AttentionForm, Place, Scores, SerialForm
from lightsched.kernels.attention.mma_sync import Head
from lightsched.plan import Decline
from lightsched.rules.attention.scores import plan_scores
from lightsched.rules.common.atoms import narrow_atom, wide_atom
from lightsched.rules.common.cost import GemmShape, bytes_read, repack_seconds
from lightsched.rules.common.loads import Layout
from lightsched.target import Target
from lightsched.target.atoms import MmaAtom

LONGEST_HEAD = 256
FEWEST_KEYS_TO_SPLIT = 512  # fewer take less time than the second launch would
_MOST_FACTORS = 6
_FEW_ROWS = 16
_LARGEST_GROUP = 64


@attrs.frozen
class AttentionProblem:
    """An attention whose operands, arithmetic and epilogue are settled."""

    name: str  # of the result's buffer
    form: AttentionForm
    query: Expr  # the three operands, not lowered
    key: Expr
    value: Expr
    head: Head
    qk_atom: MmaAtom  # of the first product
    pv_atom: MmaAtom  # of the second, whose A operand is the weights
    has_wide_weights: bool
    borders: tuple[Region, ...]
    target: Target
    sizes: Mapping[str, int] = attrs.Factory(dict)  # the dims to plan for; the kernel is right for any
    layout: Layout = ()

    def shape(self, layout: Layout) -> GemmShape:
        """As a product whose K is the keys that the middle row sees, or all if data decides that."""
        form, sizes, mask = self.form, self.sizes, self.form.scores.mask
        seen = at(mask.visible.end - mask.visible.first, {a: (a.extent - 1) // 2 for a in form.batch + form.rows})
        extents = *map(volume, (form.batch, form.rows, form.columns)), seen if can_estimate(seen) else form.key.extent
        batch, m, n, k = (max(estimate(extent, sizes), 1) for extent in extents)
        inputs = bytes_read([each.source for each in layout], sizes, batch * (k + m) * max(self.head.head_dim, n))
        inputs += bytes_read([self.query], sizes, batch * m * self.head.head_dim)
        inputs += bytes_read([mask.edge_score], sizes, batch * m * k)
        outputs = sum(dtypes.size_of(store.buffer.dtype) for store in form.stores)
        flags = estimate(form.key.extent, sizes) >= FEWEST_KEYS_TO_SPLIT, form.key.extent.op == "const"
        numbers = batch, m, n, k, self.qk_atom, layout[0].load, layout[1].load, inputs, outputs, *flags
        return GemmShape(*numbers, repack_seconds(layout, sizes, self.target), is_attention=True)


def prepare_problem(group: Group, found: Attended, target: Target) -> AttentionProblem | Decline:
    result, key = found.result, found.key
    assert result.reduction is not None
    around = attrs.evolve(group, stages=tuple(stage for stage in group.stages if stage not in found.stages[:-1]))
    epilogue = find_epilogue(around, result)
    if isinstance(epilogue, Obstacle):
        return Decline(epilogue.reason, epilogue.stage)

    # Heads that share their keys show as a division of the head's axis, which then is two axes.
    term, value = around.inline(found.term), around.inline(found.value)
    point, axes = split_digits(long_axes(result.axes), [term, value])
    term, value = at(term, point), at(value, point)
    score, summed = (at(around.inline(each), point) for each in (found.score, found.summed))
    products, dot_scales = _factors_along(term, found.head_dim)
    values, result_scales = _factors_along(value, [key])
    keys, queries = [f for f in products if varies(f, key)], [f for f in products if not varies(f, key)]
    if not keys or not queries or not values:
        return Decline(f"'{found.stages[0].name}' or '{result.name}' is not a product of two matrices")
    q, k, v = (reduce(Expr.__mul__, factors) for factors in (queries, keys, values))
    score = lower(replace(score, {found.dot: _scaled(found.dot, dot_scales)}))
    scores = plan_scores(score, lower(summed), key, found.dot, found.is_zero_if_empty)

    columns = [a for a in axes if varies(v, a) and not any(varies(each, a) for each in (term, score, summed))]
    rows = _ordered_rows([a for a in axes if not varies(k, a) and not varies(v, a)], scores)
    batch = [a for a in axes if a not in columns + rows]
    if (reason := _unsuitable(found, batch, rows, columns, k, v)) is not None:
        return Decline(reason)

    total = slot("total", "float32")
    finished, initial = _scaled(total, result_scales), around.inline(result.reduction.initial[0])
    if initial is not const(0, initial.dtype):
        finished += cast(initial, "float32")
    stores = tuple(store.at(point) for store in finish(epilogue, [lower(cast(finished, result.outputs[0].dtype))]))
    serial = None
    if summed is not TRUE:
        dot_term, whole_value = (lower(cast(each, "float32")) for each in (q * k, v))
        serial = SerialForm(key_range(literals(lower(summed)), key)[0], lower(summed), dot_term, score, whole_value)
    boxes = _or_unit(batch, "batch"), _or_unit(rows, "row"), _or_unit(columns, "column")
    # Tiles of unequal length end together if the longest of many matrices go first, as many as L2 has the keys of.
    cached = target.l2_bytes // (4 * estimate(key.extent * (volume(found.head_dim) + volume(columns))))
    side_by_side = 1 << max(min(cached, _LARGEST_GROUP).bit_length() - 1, 0) if scores.mask.is_bounded(key) else 1
    form = _with_widest_stores(AttentionForm(*boxes, found.head_dim, key, scores, serial, total, stores, side_by_side))

    is_coarse = all(dtypes.size_of(store.buffer.dtype) < 4 for store in stores) or result.outputs[0].dtype != "float32"
    qk_atom, pv_atom = _choose_atoms(q, k, v, found.weight_type != "float32" or is_coarse, target)
    has_wide_weights = pv_atom.element_bytes == 2 and found.weight_type not in (pv_atom.b_type, "bfloat16")
    head = Head(*(-(-volume(box).value // 16) * 16 for box in (form.head_dim, form.columns)))
    name = result.outputs[0].name
    return AttentionProblem(name, form, q, k, v, head, qk_atom, pv_atom, has_wide_weights, epilogue.borders, target)


def _factors_along(term: Expr, summed_axes: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
    """The factors that change along a sum, and those that can be applied after it."""
    factors = factors_of(term, _MOST_FACTORS)
    changing = [factor for factor in factors if varies_with_any(factor, summed_axes)]
    return changing, [factor for factor in factors if factor not in changing]


def _scaled(total: Expr, scales: Sequence[Expr]) -> Expr:
    return reduce(Expr.__mul__, (simplify(cast(scale, "float32")) for scale in scales), total)


def _or_unit(axes: Sequence[Expr], name: str) -> tuple[Expr, ...]:
    return tuple(axes) or (axis(f"only {name}", 1),)


def _ordered_rows(rows: Sequence[Expr], scores: Scores) -> list[Expr]:
    """Heads go innermost, so that a tile's rows see nearly the same keys and read the same part of a mask."""
    mask = scores.mask

    def rank(row: Expr) -> tuple[bool, ...]:
        bounds_keys = varies(mask.visible.first, row) or varies(mask.visible.end, row)
        return not bounds_keys, not varies(mask.edge_score, row), row.extent.op == "const"

    return sorted(rows, key=rank)


def _unsuitable(
    found: Attended, batch: list[Expr], rows: list[Expr], columns: list[Expr], k: Expr, v: Expr
) -> str | None:
    name, keys = found.result.name, found.key.extent
    if ZERO in (keys, *map(volume, (batch, rows, columns, found.head_dim))):
        return f"'{name}' is empty"
    for size in volume(found.head_dim), volume(columns):
        if size.op != "const" or size.value > LONGEST_HEAD:
            return f"the head size of '{name}' is {size}, not a constant up to {LONGEST_HEAD}"
    if estimate(keys) > MOST_KEYS:
        return f"'{name}' has more than {MOST_KEYS} keys"
    unshared = [a for a in batch if varies(k, a) != varies(v, a)]
    if estimate(volume(rows)) < _FEW_ROWS <= estimate(volume(unshared)):
        return f"the rows of '{name}' that share their keys do not share their values, or the reverse"
    return None


def _with_widest_stores(form: AttentionForm) -> AttentionForm:
    widest = VECTOR_BYTES // max(2, *(dtypes.size_of(store.buffer.dtype) for store in form.stores), 2)
    for width in widths_dividing(volume(form.columns), widest):
        form = attrs.evolve(form, store_width=width)
        place = Place(form)
        if any(contiguous_start(store.buffer, store.offset, store.guard, place.lane) for store in place.stores):
            break
    return form


def _choose_atoms(q: Expr, k: Expr, v: Expr, allows_16_bit_weights: bool, target: Target) -> tuple[MmaAtom, MmaAtom]:
    """Tensor cores take both products or neither."""
    first, second = narrow_atom(q, k, "float32", target), narrow_atom(v, v, "float32", target)
    if first and second and allows_16_bit_weights:
        return first, second
    both = wide_atom("float32", target)
    return both, both
