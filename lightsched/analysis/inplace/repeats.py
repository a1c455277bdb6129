"""A scatter as writes of which no two have one place, so that any thread may make any of them.

Where places may repeat, the last update wins, or the updates are folded in their order. Few updates are compared with
each other, and many are sorted by place. The proof that places differ errs towards comparing them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import attrs

from lightsched.analysis.group import Definition, inline
from lightsched.analysis.index.addresses import at, flatten, inside, long_axes, unflatten, volume
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.simplify import conjuncts, simplify
from lightsched.analysis.index.vectors import varies, varies_with_any
from lightsched.ir import dtypes
from lightsched.ir.dtypes import BOOL, INDEX, INTEGERS
from lightsched.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Buffer,
    Expr,
    all_of,
    axis,
    binary,
    cast,
    const,
    less,
    load,
    select,
    slot,
    unary,
)
from lightsched.ir.function import Combiner, Destination, Reduction, Stage
from lightsched.ir.scatters import Scatter, mentions
from lightsched.ir.traverse import replace, substitute

FEW_UPDATES = 16  # so few that each thread can look at them all
_MOST_COMPARED = 4096  # updates; comparing every pair of more takes longer than sorting them


@attrs.frozen
class Writes:
    """`if where: buffer[indices] = value` at every point of `axes`, with one value for each buffer."""

    axes: tuple[Expr, ...]
    indices: tuple[Expr, ...]
    values: tuple[Expr, ...]
    where: Expr


def _equal(a: Expr, b: Expr) -> Expr:
    return binary("eq", a, b)


def overwrites(combiner: Combiner) -> bool:
    return not mentions(combiner.results, combiner.running)


class Repeats:
    """Makes the stages that tell repeated places apart. Scatters with the same places share them."""

    def __init__(self, add: Callable[[Stage], None], name: Callable[[str], str]) -> None:
        self._add, self._name = add, name
        self._made: dict[object, tuple[Buffer, ...]] = {}
        self._integers: dict[Buffer, Definition] = {}  # cheap stages of which places may be made
        # Their elements differ along the last dimension, and are below this length.
        self._permutations: dict[Buffer, Expr] = {}
        self._source: Stage

    def note(self, stage: Stage) -> None:
        """Learn what a stage says about the places that may be read from it."""
        buffer = stage.outputs[0]
        if stage.reduction and stage.reduction.sorts:
            self._permutations[buffer] = stage.reduction.axes[0].extent
        elif stage.reduction is None and buffer.dtype in (*INTEGERS, BOOL) and len(stage.reads) <= 3:
            self._integers[buffer] = stage.axes, stage.values[0]

    def writes(self, stage: Stage, scatter: Scatter) -> Writes:
        reduction, self._source = stage.reduction, stage
        assert reduction is not None
        shared = [each for each in stage.axes if each not in scatter.places]
        first = stage.axes.index(next(iter(scatter.places)))
        axes = (*shared[:first], *reduction.axes, *shared[first:])
        indices = tuple(scatter.places.get(each, each) for each in stage.axes)
        combiner = reduction.combiner
        last_wins = overwrites(combiner)
        initial = tuple(at(value, scatter.places) for value in reduction.initial)
        step = dict(zip(combiner.running + combiner.incoming, initial + stage.values, strict=True))
        once = Writes(axes, indices, tuple(substitute(result, step) for result in combiner.results), scatter.where)
        coupled = self._coupled(long_axes(reduction.axes), list(scatter.places.values()))
        if not coupled or reduction.has_distinct_places:
            return once

        # The updates that may collide are numbered `update`, and `key` is equal for those that do.
        places, extents = list(scatter.places.values()), [each.extent for each in scatter.places]
        update = axis("update", volume(coupled))
        point = unflatten(update, coupled)
        # A condition that follows from the place is the same for all that collide, so it need not be in the key.
        settled = {place: slot("place", INDEX) for place in places}
        deciding = (c for c in conjuncts(scatter.where) if not last_wins or mentions([replace(c, settled)], coupled))
        is_made = all_of([*deciding, inside(places, extents)])
        nowhere = volume(list(scatter.places))
        key = at(select(is_made, flatten(places, extents), nowhere), point)
        key = cast(key, "uint32" if bounds(nowhere)[1] < 2**32 else "uint64")
        rows = tuple(each for each in axes if each not in coupled and varies(key, each))
        if last_wins:
            is_last = at(self._is_last(key, rows, update), {update: flatten(coupled, [c.extent for c in coupled])})
            return attrs.evolve(once, where=all_of([once.where, is_last]))
        kept = [each for each in axes if each not in coupled or each is coupled[0]]
        axes = tuple(update if each is coupled[0] else each for each in kept)
        indices, values, initial = (tuple(at(e, point) for e in part) for part in (indices, stage.values, initial))
        return self._folded(
            Writes(axes, indices, values, at(scatter.where, point)), initial, combiner, key, rows, update
        )

    def _coupled(self, axes: Sequence[Expr], places: Sequence[Expr]) -> list[Expr]:
        """The axes in which two updates with one place may differ."""
        coupled = list(axes)
        places = [self._expanded(place) for place in places]
        while pinned := [a for a in coupled if any(self._tells_apart(place, a, coupled) for place in places)]:
            coupled = [each for each in coupled if each not in pinned]
        return coupled

    def _expanded(self, place: Expr) -> Expr:
        for _ in range(6):
            place = inline(place, self._integers)
        return place

    def _tells_apart(self, place: Expr, along: Expr, coupled: Sequence[Expr]) -> bool:
        """Whether a place differs for every value of an axis, whatever the other `coupled` axes are."""
        if not varies(place, along) or varies_with_any(place, set(coupled) - {along}):
            return False
        while place is not along:
            moving = [arg for arg in place.args if varies(arg, along)]
            is_wide = place.dtype in (INDEX, *INTEGERS) and dtypes.size_of(place.dtype) >= 4
            if place.op in ("add", "sub", "cast") and is_wide and len(moving) == 1:  # these stay distinct if they wrap
                place = moving[0]
            elif place.op == "select" and self._is_negative_position(place.args[0]):
                place = place.args[2]
            else:
                is_position = place.op == "load" and place.value in self._permutations
                return is_position and len(moving) == 1 and place.args[-1] is along and self._is_inside(place)
        return bounds(along)[1] < 2**31

    def covers_all(self, stage: Stage, scatter: Scatter) -> bool:
        """Whether every element is overwritten, because the places are all the positions that a sort gave."""
        reduction = stage.reduction
        assert reduction is not None
        if scatter.where is not TRUE or len(scatter.places) != 1 or len(reduction.axes) != 1:
            return False
        ((own, place),), (update,) = scatter.places.items(), reduction.axes
        place = self._expanded(place)
        while place.op != "load":
            if place.op == "cast" and place.dtype in (INDEX, "int32", "int64"):
                place = place.args[0]
            elif place.op == "select" and self._is_negative_position(place.args[0]):
                place = place.args[2]
            else:
                return False
        if place.value not in self._permutations or not overwrites(reduction.combiner):
            return False
        is_whole = own.extent is update.extent is self._permutations[place.value] and place.args[-1] is update
        return is_whole and not mentions(place.args[:-1], [update, own]) and self._is_inside(place)

    def _is_negative_position(self, condition: Expr) -> bool:
        """Whether this asks if a sort gave a negative position, as the wrapping of an index does."""
        if condition.op != "lt" or condition.args[1] is not const(0, condition.args[1].dtype):
            return False
        value = condition.args[0]
        while value.op == "cast" and value.dtype in (INDEX, "int64"):
            value = value.args[0]
        return value.op == "load" and value.value in self._permutations

    @staticmethod
    def _is_inside(read: Expr) -> bool:
        return inside(read.args, read.value.shape) is TRUE

    def _is_last(self, key: Expr, rows: tuple[Expr, ...], update: Expr) -> Expr:
        """Whether no later update has this one's key."""
        count, other = update.extent, axis("other", update.extent)
        if count.op == "const" and count.value <= _MOST_COMPARED:
            clashes = all_of([less(update, other), _equal(substitute(key, {update: other}), key)])
            if count.value <= FEW_UPDATES:
                each = (at(clashes, {other: const(number)}) for number in range(1, count.value))
                return unary("not", functools.reduce(lambda a, b: binary("or", a, b), each))
            some = Reduction((other,), Combiner.simple(["or"], [BOOL]), (FALSE,))
            return unary("not", self._stage("repeated", (*rows, update), [clashes], some)[0])
        source, _, ends_run = self._sorted(key, rows, update)
        if (known := ("last", ends_run)) not in self._made:
            shape = tuple(each.extent for each in (*rows, update))
            flags, patch = (Buffer(self._name(f"{self._source.name}_{word}"), shape, BOOL) for word in ("last", "ends"))
            destination = Destination(None, flags, (*rows, source), TRUE)
            location = self._source.location
            self._add(Stage(patch.name, (patch,), (*rows, update), (ends_run,), None, location, destination))
            self._made[known] = (flags,)
        return load(self._made[known][0], (*rows, update))

    def _sorted(self, key: Expr, rows: tuple[Expr, ...], update: Expr) -> tuple[Expr, Expr, Expr]:
        """With `update` as a position among the sorted keys: whose it is, and whether a run starts and ends there."""
        axes, other = (*rows, update), axis("other", update.extent)
        sorting = Reduction.sorting(other, key.dtype)
        source = cast(self._stage("order", axes, [substitute(key, {update: other})], sorting)[0], INDEX)
        (here,) = self._stage("places", axes, [at(key, {update: source})])
        before, after = (binary("ne", load(here.value, (*rows, update + step)), here) for step in (-1, 1))
        is_first, is_final = _equal(update, ZERO), _equal(update + 1, update.extent)
        return source, binary("or", is_first, before), binary("or", is_final, after)

    def _folded(
        self,
        terms: Writes,
        initial: tuple[Expr, ...],
        combiner: Combiner,
        key: Expr,
        rows: tuple[Expr, ...],
        update: Expr,
    ) -> Writes:
        """The last update of each place folds all of that place's, in one thread and in their order."""
        other, count = axis("other", update.extent), update.extent
        if count.op == "const" and count.value <= FEW_UPDATES:
            own, member = update, other
            is_member, is_last = _equal(substitute(key, {update: other}), key), self._is_last(key, rows, update)
        else:
            own, starts_run, is_last = self._sorted(key, rows, update)
            earlier = axis("earlier", update + 1)
            latest = Reduction((earlier,), Combiner.simple(["max"], ["int32"]), (const(0, "int32"),))
            head = substitute(cast(select(starts_run, update, ZERO), "int32"), {update: earlier})
            start = cast(self._stage("run_start", (*rows, update), [head], latest)[0], INDEX)
            member = substitute(own, {update: start + other})
            is_member = less(other, select(is_last, update + 1 - start, ZERO))
        folding = Reduction(
            (other,),
            attrs.evolve(combiner, associative=False),
            tuple(at(value, {update: own}) for value in initial),
            is_member,
        )
        totals = self._stage("totals", terms.axes, [at(value, {update: member}) for value in terms.values], folding)
        indices = tuple(at(index, {update: own}) for index in terms.indices)
        return Writes(terms.axes, indices, totals, all_of([at(terms.where, {update: own}), is_last]))

    def _stage(
        self, word: str, axes: Sequence[Expr], values: Sequence[Expr], reduction: Reduction | None = None
    ) -> tuple[Expr, ...]:
        """A load, at `axes`, of each result of a new stage, or of an equal one that was made before."""
        axes, values = tuple(axes), tuple(map(simplify, values))
        if (known := (axes, values, reduction)) not in self._made:
            shape, name = tuple(each.extent for each in axes), f"{self._source.name}_{word}"
            types = [part.dtype for part in (reduction.initial if reduction else values)]
            outputs = self._made[known] = tuple(Buffer(self._name(name), shape, dtype) for dtype in types)
            self._add(Stage(name, outputs, axes, values, reduction, self._source.location))
        return tuple(load(buffer, axes) for buffer in self._made[known])
