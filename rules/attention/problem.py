"""All about an attention that does not depend on the tile: its axes, its operands, its arithmetic and its epilogue."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache, reduce
from itertools import accumulate

import attrs

from lightsched.analysis.fusion.epilogue import finish
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import Region, at, long_axes, lower, unflatten, volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.invert import split_digits
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import VECTOR_BYTES, contiguous_start, varies, varies_with_any, widths_dividing
from lightsched.analysis.match.attention import Attended
from lightsched.analysis.match.contraction import factors_of
from lightsched.analysis.match.mask_summary import any_key
from lightsched.analysis.match.masks import (
    KeyRange,
    Literal,
    is_one_where_seen,
    is_only_masked_by,
    key_range,
    literals,
    needed_for_weight,
)
from lightsched.analysis.match.online import KEEPS_A_KEY, MEAN, unwidened
from lightsched.ir import dtypes
from lightsched.ir.expr import TRUE, ZERO, Buffer, Expr, axis, cast, const, if_then_else, less, select, slot
from lightsched.ir.traverse import replace, substitute
from lightsched.kernels.attention.hooks import MOST_KEYS, WEIGHT, AttentionForm, Place, Scores, SerialForm
from lightsched.kernels.attention.mma_sync import Head
from lightsched.plan import Decline
from lightsched.rules.attention.epilogue import plan_epilogue
from lightsched.rules.attention.scores import plan_scores
from lightsched.rules.common.atoms import as_element, narrow_atom, wide_atom
from lightsched.rules.common.cost import GemmShape, bytes_read, repack_seconds
from lightsched.rules.common.loads import Layout
from lightsched.target import Target
from lightsched.target.atoms import MmaAtom

LONGEST_KEY, LONGEST_VALUE = 576, 512
FEWEST_KEYS_TO_SPLIT = 512  # fewer take less time than the second launch would
_MOST_FACTORS = 6
_FEW_ROWS = 16
_SAMPLED_ROWS = 8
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
    summaries: tuple[Group, ...]  # of its masks, to be computed first
    target: Target
    sizes: Mapping[str, int] = attrs.Factory(dict)  # the dims to plan for; the kernel is right for any
    layout: Layout = ()

    def shape(self, layout: Layout) -> GemmShape:
        """As a product whose K is the most keys that a row sees on average, whatever the data."""
        form, sizes, mask = self.form, self.sizes, self.form.scores.mask
        batch, m, n = (max(estimate(volume(box), sizes), 1) for box in (form.batch, form.rows, form.columns))
        k = _mean_keys(mask.visible, form.key.extent, tuple(sizes.items()))
        inputs = bytes_read([each.source for each in layout], sizes, batch * (k + m) * max(self.head.head_dim, n))
        inputs += bytes_read([self.query], sizes, batch * m * self.head.head_dim)
        inputs += bytes_read([mask.edge_score], sizes, batch * m * k)
        outputs = sum(dtypes.size_of(store.buffer.dtype) for store in form.stores)
        flags = estimate(form.key.extent, sizes) >= FEWEST_KEYS_TO_SPLIT, form.key.extent.op == "const"
        numbers = batch, m, n, k, self.qk_atom, layout[0].load, layout[1].load, inputs, outputs, *flags
        return GemmShape(*numbers, repack_seconds(layout, sizes, self.target), is_attention=True)


@lru_cache(maxsize=256)
def _mean_keys(visible: KeyRange, keys: Expr, sizes: tuple[tuple[str, int], ...]) -> int:
    """Over rows that are evenly spaced."""
    seen, dims, total = visible.end - visible.first, dict(sizes), 0
    for sample in range(_SAMPLED_ROWS):
        share = (sample + 0.5) / _SAMPLED_ROWS
        point = {each: const(int(estimate(each.extent, dims) * share)) for each in seen.symbols if each.op == "axis"}
        point |= {each: const(estimate(each, dims)) for each in (seen, *seen.symbols) if each.op == "dim"}
        total += min(max(bounds(at(seen, point))[1], 0), estimate(keys, dims))
    return max(total // _SAMPLED_ROWS, 1)


def prepare_problem(
    group: Group, found: Attended, shared: Collection[Buffer], target: Target
) -> AttentionProblem | Decline:
    result, key = found.result, found.key
    assert result.reduction is not None
    around = attrs.evolve(group, stages=tuple(stage for stage in group.stages if stage not in found.inner))

    # Heads that share their keys show as a division of the head's axis, which then is two axes.
    terms, value = [around.inline(each.term) for each in found.products], around.inline(found.value)
    point, axes = split_digits(long_axes(result.axes), [*terms, value])
    if isinstance(planned := plan_epilogue(around, found, point, axes), Decline):
        return planned
    epilogue, row_stores = planned

    def inlined(expr: Expr) -> Expr:
        return at(around.inline(expr), point)

    score, summed = inlined(found.score), inlined(found.summed)
    product = _first_product([at(term, point) for term in terms], [each.head_dim for each in found.products], key)
    values, result_scales = _factors_along(at(value, point), [key])
    if product is None or not values:
        return Decline(f"'{found.stages[0].name}' or '{result.name}' is not a product of two matrices")
    q, k, dot_scales, head_dim = product
    score = lower(replace(score, {found.dot: _scaled(found.dot, dot_scales)}))
    of_scores = {key, *(a for a in axes if any(varies(each, a) for each in (q, k, score, summed, *dot_scales)))}
    of_queries = [a for a in of_scores if not varies(k, a)]
    gates = [f for f in values if varies_with_any(f, of_queries) and not varies_with_any(f, {*axes} - of_scores)]
    gates = gates if summed is TRUE and len(gates) < len(values) else []
    v = reduce(Expr.__mul__, (factor for factor in values if factor not in gates))
    kept, masks_on_weights = (
        [each for condition, truth in masks for each in literals(lower(inlined(condition)), truth)]
        for masks in (found.kept, found.masks_on_weights)
    )
    gate = _gate(kept, [lower(each) for each in (*gates, *map(inlined, found.gates))], score)
    if gate is not WEIGHT and (
        summed is not TRUE or varies_with_any(gate, [a for a in axes if a not in of_scores and varies(v, a)])
    ):
        return Decline(f"the weights of '{result.name}' are changed after a softmax in a way that no tile can follow")
    if not all(is_one_where_seen(lower(inlined(each)), score) for each in found.factors_of_totals):
        return Decline(f"the total of '{result.name}' has a mask that its maximum lacks")
    scores = attrs.evolve(plan_scores(score, lower(summed), found, shared), gate=gate)

    columns = [a for a in axes if varies(v, a) and a not in of_scores]
    rows = _ordered_rows([a for a in axes if not varies(k, a) and not varies(v, a)], scores)
    batch = [a for a in axes if a not in columns + rows]
    if (reason := _unsuitable(found, head_dim, batch, rows, columns, k, v)) is not None:
        return Decline(reason)

    total, name = slot("total", "float32"), result.outputs[0].name
    finished, keeping_rows = inlined(found.finished), None
    if found.finished_with_any_masks is not None and not is_only_masked_by(score, masks_on_weights):
        keeps_a_key, keeping_rows = any_key(masks_on_weights, key, name)
        finished = substitute(inlined(found.finished_with_any_masks), {KEEPS_A_KEY: keeps_a_key})
    finished = substitute(finished, {MEAN: total})
    finished, initial = _scaled(finished, result_scales), inlined(result.reduction.initial[0])
    if initial is not const(0, initial.dtype):
        finished += cast(initial, "float32")
    stores = tuple(store.at({}) for store in finish(epilogue, [lower(cast(finished, result.outputs[0].dtype))]))
    serial = None
    if summed is not TRUE:
        dot_term, whole_value = (lower(cast(each, "float32")) for each in (q * k, v))
        serial = SerialForm(key_range(literals(lower(summed)), key)[0], lower(summed), dot_term, score, whole_value)
    boxes = _or_unit(batch, "batch"), _or_unit(rows, "row"), _or_unit(columns, "column")
    # Tiles of unequal length end together if the longest of many matrices go first, as many as L2 has the keys of.
    cached = target.l2_bytes // (4 * estimate(key.extent * (volume(head_dim) + volume(columns))))
    side_by_side = 1 << max(min(cached, _LARGEST_GROUP).bit_length() - 1, 0) if scores.mask.is_bounded(key) else 1
    form = _with_widest_stores(AttentionForm(*boxes, head_dim, key, scores, serial, total, stores, side_by_side))
    form = attrs.evolve(form, row_stores=row_stores)

    is_coarse = all(dtypes.size_of(store.buffer.dtype) < 4 for store in stores) or result.outputs[0].dtype != "float32"
    qk_atom, pv_atom = _choose_atoms(q, k, v, found.weight_type != "float32" or is_coarse, target)
    has_wide_weights = pv_atom.element_bytes == 2 and found.weight_type not in (pv_atom.b_type, "bfloat16")
    head = _head_of(form, as_element(k, qk_atom.b_type), as_element(v, pv_atom.b_type))
    arithmetic = qk_atom, pv_atom, has_wide_weights
    summaries = tuple(each for each in (scores.mask.summary, keeping_rows) if each is not None)
    return AttentionProblem(name, form, q, k, v, head, *arithmetic, epilogue.borders, summaries, target)


def _first_product(
    terms: Sequence[Expr], heads: Sequence[tuple[Expr, ...]], key: Expr
) -> tuple[Expr, Expr, list[Expr], tuple[Expr, ...]] | None:
    """Queries, keys, the scales of their product, and its axes. Several products are joined along the head."""
    parts = []
    for term, head in zip(terms, heads, strict=True):
        factors, scales = _factors_along(term, head)
        sides = [[factor for factor in factors if varies(factor, key) == is_key] for is_key in (False, True)]
        if not all(sides):
            return None
        parts.append((reduce(Expr.__mul__, sides[0]), reduce(Expr.__mul__, sides[1]), scales, head))
    if len(parts) == 1:
        return parts[0]
    if any(part[2] != parts[0][2] for part in parts):
        return None
    starts = list(accumulate(map(volume, heads), initial=ZERO))
    depth = axis("joined depth", simplify(starts[-1]))

    def joined(operands: Sequence[Expr]) -> Expr:
        narrow = [unwidened(each) for each in operands]
        narrow = narrow if len({each.dtype for each in narrow}) == 1 else [cast(each, "float32") for each in operands]
        *ahead, whole = (at(each, unflatten(depth - starts[i], heads[i])) for i, each in enumerate(narrow))
        for part, end in zip(ahead[::-1], starts[-2:0:-1], strict=True):
            whole = if_then_else(less(depth, end), part, whole)
        return simplify(whole)

    return joined([part[0] for part in parts]), joined([part[1] for part in parts]), parts[0][2], (depth,)


def _gate(kept: Sequence[Literal], factors: Sequence[Expr], score: Expr) -> Expr:
    """What becomes of a weight after the softmax. A mask that hid the key from the softmax has nothing left to do."""
    gate, hiding = _scaled(WEIGHT, factors), {*needed_for_weight(score)} if kept else ()
    for condition, truth in (each for each in kept if each not in hiding):
        gate = select(condition, *(gate, const(0, "float32"))[:: 1 if truth else -1])
    return gate


def _head_of(form: AttentionForm, k: Expr, v: Expr) -> Head:
    head_dim, columns = volume(form.head_dim).value, volume(form.columns).value
    head, along = Head.rounded(head_dim, columns), axis("along the head", columns)
    if not head.is_wide or columns > head_dim or head.columns != columns:
        return head
    start, value = (lower(at(x, unflatten(along, box))) for x, box in ((k, form.head_dim), (v, form.columns)))
    return attrs.evolve(head, values_are_keys=start is value)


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
    found: Attended,
    head_dim: Sequence[Expr],
    batch: list[Expr],
    rows: list[Expr],
    columns: list[Expr],
    k: Expr,
    v: Expr,
) -> str | None:
    name, keys = found.result.name, found.key.extent
    if ZERO in (keys, *map(volume, (batch, rows, columns, head_dim))):
        return f"'{name}' is empty"
    for size, longest in (volume(head_dim), LONGEST_KEY), (volume(columns), LONGEST_VALUE):
        if size.op != "const" or size.value > longest:
            return f"the head size of '{name}' is {size}, not a constant up to {longest}"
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
