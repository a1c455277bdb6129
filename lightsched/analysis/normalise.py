"""The form in which rules see stages.

Dead stages are gone and indices are simplified. Axes are named by position, so stages over the
same box share their axes. Every axis has an extent that depends on dims alone.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import attrs

from lightsched.analysis.index.addresses import at, inside
from lightsched.analysis.index.facts import NO_FACTS, Facts, path_facts
from lightsched.analysis.index.linear import Linear, bounds, factors
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.match.addends import separate_addends
from lightsched.analysis.match.contraction import is_contraction
from lightsched.analysis.match.last_store import separate_last_stores
from lightsched.ir.dtypes import INDEX
from lightsched.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Buffer,
    Expr,
    all_of,
    axis,
    binary,
    const,
    if_then_else,
    less,
    node,
    symbols_of,
)
from lightsched.ir.function import Combiner, Function, Stage
from lightsched.ir.traverse import loads_in, postorder, replace, rewrite, substitute

_LONGEST_LOOP = 2**48
_MOST_DIMS_IN_A_SUM = 8
_inside = functools.lru_cache(maxsize=1024)(inside)  # most loads have the indices and the shape of an earlier one


def live_stages(function: Function) -> list[Stage]:
    """The stages that some output or check needs, in order."""
    needed = set(function.roots)
    live = []
    for stage in reversed(function.stages):
        if not needed.isdisjoint(stage.outputs):
            needed.update(stage.reads)
            live.append(stage)
    return live[::-1]


def normalise(function: Function) -> list[Stage]:
    live = live_stages(function)
    computed = {buffer for stage in live for buffer in stage.outputs}
    stages = [part for stage in live for part in _separate_products(normalise_stage(stage, computed))]
    stages = [part for stage in stages for part in _searches(stage, computed)]
    return [part for stage in stages for part in separate_addends(stage)]


def _searches(stage: Stage, computed: Collection[Buffer]) -> list[Stage]:
    parts = separate_last_stores(stage)
    return parts if parts == [stage] else [normalise_stage(part, computed) for part in parts]


def _separate_products(stage: Stage) -> list[Stage]:
    """Independent sums in one block, as stages of their own if one is a contraction, which runs alone."""
    reduction = stage.reduction
    if reduction is None or len(stage.outputs) == 1 or (ops := reduction.combiner.simple_ops) is None:
        return [stage]
    parts = []
    for op, output, value, initial in zip(ops, stage.outputs, stage.values, reduction.initial, strict=True):
        alone = attrs.evolve(reduction, combiner=Combiner.simple([op], [output.dtype]), initial=(initial,))
        parts.append(attrs.evolve(stage, outputs=(output,), values=(value,), reduction=alone))
    return parts if any(is_contraction(part, part.values[0]) for part in parts) else [stage]


def box_axes(shape: Sequence[Expr], prefix: str = "i") -> tuple[Expr, ...]:
    """The canonical axes of a box. Unit extents do not count, so keeping dimensions changes no name."""
    return _box_axes(tuple(shape), prefix)


@functools.lru_cache(maxsize=1024)
def _box_axes(shape: tuple[Expr, ...], prefix: str) -> tuple[Expr, ...]:
    axes: list[Expr] = []
    for extent in map(simplify, shape):
        kind = f"{prefix}_unit" if extent is ONE else prefix
        axes.append(axis(f"{kind}{sum((other.extent is ONE) == (extent is ONE) for other in axes)}", extent))
    return tuple(axes)


def normalise_stage(stage: Stage, computed: Collection[Buffer] = ()) -> Stage:
    """`computed` are the buffers that may later be inlined into the stage."""
    axes = box_axes(stage.outputs[0].shape)
    renamed = dict(zip(stage.axes, axes, strict=True))
    reduction, facts = stage.reduction, NO_FACTS

    def prepare(expr: Expr) -> Expr:
        return _zero_outside(at(_long_sums_as_sizes(expr), renamed), computed, facts)

    if reduction is not None:
        limits: list[Expr] = []
        reduced = []
        for position, old in enumerate(reduction.axes):
            extent = prepare(old.extent)
            renamed[old] = axis(f"r{position}", _largest(extent))
            reduced.append(renamed[old])
            limits.append(NO_FACTS.remainder(less(renamed[old], extent)))
        where = simplify(all_of([*limits, prepare(reduction.where)]))
        initial = tuple(map(prepare, reduction.initial))
        reduction = attrs.evolve(reduction, axes=tuple(reduced), initial=initial, where=where)
        facts = facts.assuming(where)
    if (place := stage.destination) is not None:
        place = attrs.evolve(place, indices=tuple(map(prepare, place.indices)), where=prepare(place.where))
    return attrs.evolve(
        stage, axes=axes, values=tuple(map(prepare, stage.values)), reduction=reduction, destination=place
    )


def _long_sums_as_sizes(root: Expr) -> Expr:
    """Make one node of each long sum of dims, such as a concat's offsets, which would make every pass quadratic."""

    def is_long(expr: Expr) -> bool:
        return len(expr.symbols) > _MOST_DIMS_IN_A_SUM

    if not is_long(root):
        return root

    def is_sum(expr: Expr) -> bool:
        return expr.dtype == INDEX and expr.op in ("add", "sub")

    @functools.cache
    def size_of(terms: frozenset[tuple[Expr, int]]) -> Expr:
        return node("size", INDEX, (), Linear(dict(terms)).to_expr())

    shorter = {}
    for expr in postorder([root], lambda expr: is_long(expr) and not is_sum(expr)):
        if is_long(expr) and is_sum(expr):
            dims, rest = linear(expr).split(lambda atom, _: atom.op == "dim")
            if len(dims.terms) > _MOST_DIMS_IN_A_SUM:
                sign = 1 if dims.ordered()[0][1] > 0 else -1
                shorter[expr] = (rest + Linear({size_of(frozenset((dims * sign).terms.items())): sign})).to_expr()
    return replace(root, shorter, is_long) if shorter else root


def _largest(extent: Expr) -> Expr:
    """A bound, in dims alone and never negative, on an extent that may depend on axes or data."""
    bound = _bound(extent, upper=True).to_expr()
    if all(symbol.op == "axis" for symbol in symbols_of(extent)) and not extent.has_load:
        bound = simplify(binary("min", bound, const(_largest_by_trial(extent))))
    if extent.has_load and bounds(bound)[0] > _LONGEST_LOOP:  # a 64-bit length bounds nothing
        bound = const(_LONGEST_LOOP)
    return simplify(binary("max", bound, ZERO))


def _largest_by_trial(extent: Expr) -> int:
    """Intervals miss that a window's start and end move together, so try each place of a short axis."""
    symbols = symbols_of(extent)
    if len(symbols) != 1 or bounds(only := next(iter(symbols)))[1] >= 256:
        return bounds(extent)[1]
    return max(bounds(substitute(extent, {only: const(value)}))[1] for value in range(bounds(only)[1] + 1))


def _bound(expr: Expr, upper: bool) -> Linear:
    form = linear(expr)
    result = Linear({}, form.constant)
    for atom, coefficient in form.terms.items():
        result += _atom_bound(atom, upper == (coefficient > 0)) * coefficient
    return result


def _atom_bound(atom: Expr, upper: bool) -> Linear:
    if all(symbol.op == "dim" for symbol in symbols_of(atom)) and not atom.has_load:
        return Linear({atom: 1})
    if atom.op == "axis" and upper:
        return linear(atom.extent) - 1
    if atom.op == "mul" and upper and all(bounds(part)[0] >= 0 for part in factors(atom)):
        return _bound(atom.args[0], upper) * _bound(atom.args[1], upper)
    if atom.op == "floordiv" and atom.args[1].op == "const" and atom.args[1].value > 0:
        return linear(_bound(atom.args[0], upper).to_expr() // atom.args[1])
    if atom.op in ("min", "max", "if", "select"):
        op = atom.op if atom.op in ("min", "max") else "max" if upper else "min"
        return linear(binary(op, *(_bound(arg, upper).to_expr() for arg in atom.args[-2:])))
    return Linear({}, bounds(atom)[upper])


def _zero_outside(root: Expr, computed: Collection[Buffer], facts: Facts) -> Expr:
    """Make a read that may fall outside a computed buffer yield zero, which must survive inlining."""
    doubtful = {load for load in loads_in([root]) if load.value in computed and _bounds_check(load) is not TRUE}
    unsafe = _unproven(root, doubtful, facts) if doubtful else set()
    if not unsafe:
        return root
    buffers = {load.value for load in unsafe}

    def guard(expr: Expr) -> Expr:
        if expr.op == "load" and expr.value in buffers:
            return if_then_else(_bounds_check(expr), expr, const(0, expr.dtype))
        return expr

    return simplify(rewrite(root, guard))


def _bounds_check(load: Expr) -> Expr:
    return _inside(load.args, load.value.shape)


def _unproven(root: Expr, loads: set[Expr], facts: Facts) -> set[Expr]:
    """The `loads` that some path reaches without its conditions proving them inside their buffers."""
    return {load for load, known in path_facts(root, facts) if load in loads and not known.proves(_bounds_check(load))}
