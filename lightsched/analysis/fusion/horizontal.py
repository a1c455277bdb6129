"""Horizontal fusion: products that share an operand, such as Q, K and V, as one product with all their columns.

The joined term is checked against each product's own, so whatever does not match exactly is left apart.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence

import attrs

from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import at, inside, long_axes
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import VECTOR_BYTES, varies
from lightsched.analysis.match.contraction import is_contraction
from lightsched.ir import dtypes
from lightsched.ir.expr import TRUE, Buffer, Expr, JoinedBuffer, axis, cast, const, if_then_else, is_rounded, less, load
from lightsched.ir.function import Stage
from lightsched.ir.traverse import loads_in, replace


def plain_product(group: Group) -> tuple[Stage, Expr, Hashable] | None:
    """The group's one reduction, if that is a product over one axis; its term; and what a fusion's products share."""
    if len(group.reductions) != 1:
        return None
    (stage,), term = group.reductions, group.inline(group.reductions[0].values[0])
    assert stage.reduction is not None
    if not stage.axes or len(long_axes(stage.reduction.axes)) != 1 or not is_contraction(stage, term):
        return None
    shared = frozenset(read for read in loads_in([term]) if not varies(read, stage.axes[-1]))
    return stage, term, (stage.axes[:-1], stage.reduction.axes, dtypes.compute_type(stage.outputs[0].dtype), shared)


def fuse_horizontally(group: Group) -> Group | None:
    """The same work with one reduction, of which the group's products are slices."""
    products = group.reductions
    if len(products) == 1:
        return group
    terms = [group.inline(stage.values[0]) for stage in products]
    if (joined := joined_term(products, terms)) is None:
        return None
    first, (column, term), starts = products[0], joined, _starts(products)
    widest = max(products, key=lambda stage: dtypes.size_of(stage.outputs[0].dtype))
    assert widest.reduction is not None
    dtype, initial = widest.outputs[0].dtype, None
    for stage, start, end in reversed(list(zip(products, starts, starts[1:], strict=False))):
        assert stage.reduction is not None
        own = at(group.inline(stage.reduction.initial[0]), {stage.axes[-1]: column - start})
        own = own if own.dtype == dtype else cast(own, dtype)
        initial = own if initial is None else simplify(if_then_else(less(column, end), own, initial))
    assert initial is not None
    axes = (*first.axes[:-1], column)
    sums = Buffer(f"{first.outputs[0].name} and the products fused with it", tuple(a.extent for a in axes), dtype)
    is_coarse = all(stage.reduction and stage.reduction.is_coarse for stage in products)
    reduction = attrs.evolve(widest.reduction, initial=(initial,), is_coarse=is_coarse)
    slices = {
        stage: attrs.evolve(
            stage,
            values=(simplify(cast(load(sums, (*stage.axes[:-1], stage.axes[-1] + start)), stage.outputs[0].dtype)),),
            reduction=None,
        )
        for stage, start in zip(products, starts, strict=False)
    }
    whole = attrs.evolve(first, outputs=(sums,), axes=axes, values=(term,), reduction=reduction)
    return attrs.evolve(group, stages=(whole, *(slices.get(stage, stage) for stage in group.stages)))


def joined_term(products: Sequence[Stage], terms: Sequence[Expr]) -> tuple[Expr, Expr] | None:
    """An axis over all the columns, and one term for them."""
    owns = [stage.axes[-1] for stage in products]
    if any(own.extent.op != "const" for own in owns):
        return None
    if len({stage.outputs[0].dtype for stage in products}) > 1:  # as when only some have a bias to add before rounding
        terms = [_in_float32(term) for term in terms]
        if any(term.dtype != "float32" for term in terms) or all(s.outputs[0].dtype != "float32" for s in products):
            return None
    reads = [[read for read in loads_in([term]) if varies(read, own)] for term, own in zip(terms, owns, strict=True)]
    if len(set(map(len, reads))) != 1:
        return None
    starts = _starts(products)
    column = axis("joined", starts[-1])
    places = {}
    for counterparts in zip(*reads, strict=True):
        if (place := _joined_load(counterparts, owns[0])) is None:
            return None
        places[counterparts[0]] = place
    term = at(replace(terms[0], places), {owns[0]: column})
    if any(inside(read.args, read.value.shape) is not TRUE for read in loads_in([term]) if varies(read, column)):
        return None
    for number, (own, start) in enumerate(zip(owns, starts, strict=False)):
        part = at(term, {column: own + start})
        if simplify(replace(part, _loads_of_part(part, number))) is not terms[number]:
            return None
    return column, term


def _in_float32(term: Expr) -> Expr:
    """A product of 16-bit floats as the float32 one that it is until it is rounded."""
    if term.op != "mul" or term.dtype not in dtypes.HALVES or not all(map(is_rounded, term.args)):
        return term
    return simplify(cast(term.args[0], "float32") * cast(term.args[1], "float32"))


def _starts(products: Sequence[Stage]) -> list[int]:
    return [0, *itertools.accumulate(stage.axes[-1].extent.value for stage in products)]


def _joined_load(reads: Sequence[Expr], column: Expr) -> Expr | None:
    """The first load, of its buffer and the others' joined along the dimension that the column indexes."""
    along = [d for d, index in enumerate(reads[0].args) if varies(index, column)]
    parts = tuple(read.value for read in reads)
    if len(along) != 1 or any(extent.op != "const" for part in parts for extent in part.shape):
        return None
    if any(inside(read.args, read.value.shape) is not TRUE for read in reads):
        return None
    (d,), first = along, parts[0]
    if len({(len(part.shape), part.shape[:d], part.shape[d + 1 :], part.dtype) for part in parts}) != 1:
        return None
    shape = (*first.shape[:d], const(sum(part.shape[d].value for part in parts)), *first.shape[d + 1 :])
    joined = JoinedBuffer(" and ".join(part.name for part in parts), shape, first.dtype, parts, d)
    is_aligned = all(width * dtypes.size_of(first.dtype) % VECTOR_BYTES == 0 for width in joined.widths)
    return load(joined, reads[0].args) if is_aligned else None


def _loads_of_part(term: Expr, number: int) -> Mapping[Expr, Expr]:
    """Each load of a joined buffer as one of its part `number`."""
    found = {}
    for read in loads_in([term]):
        if isinstance(joined := read.value, JoinedBuffer):
            skipped = sum(part.shape[joined.dimension].value for part in joined.parts[:number])
            indices = [index - skipped if d == joined.dimension else index for d, index in enumerate(read.args)]
            found[read] = load(joined.parts[number], indices)
    return found
