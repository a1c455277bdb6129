"""Polyphase form: transposed convolutions, summed over the taps that meet an input, not the zeros between inputs.

An operand that is zero unless `(place + tap) % stride == 0` gives each output one tap in every `stride`. Writing
`place = stride * coarse + phase` makes that an ordinary convolution, with a set of weights for each phase.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import at, flatten, inside, long_axes, lower
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.index.vectors import varies, varies_with_any
from lightsched.analysis.match.contraction import Contraction
from lightsched.analysis.normalise import normalise_stage
from lightsched.ir import dtypes
from lightsched.ir.expr import (
    FALSE,
    TRUE,
    Buffer,
    Expr,
    all_of,
    axis,
    binary,
    cast,
    ceil_div,
    const,
    if_then_else,
    less,
    load,
    select,
    unary,
)
from lightsched.ir.function import Combiner, Reduction, Stage
from lightsched.ir.traverse import postorder, replace
from lightsched.rules.matmul.rewrites.rewrite import Rewrite

_NOTE = "looks for weights that are not finite, which make NaN of the zeros that the phases skip"


@attrs.frozen
class _Stride:
    """One dimension, in which `place = stride * coarse_place + phase - shift` meets `stride * coarse_tap + residue`."""

    place: Expr
    tap: Expr
    stride: int
    shift: int
    descends: bool  # whether a later phase meets an earlier tap

    @property
    def phase(self) -> Expr:
        return axis(f"{self.place.value}_phase", self.stride)

    @property
    def residue(self) -> Expr:
        return self.stride - 1 - self.phase if self.descends else self.phase

    @property
    def coarse(self) -> dict[Expr, Expr]:
        extents = {self.place: self.place.extent + self.shift, self.tap: self.tap.extent}
        return {old: axis(f"{old.value}_coarse", simplify(ceil_div(end, self.stride))) for old, end in extents.items()}

    @property
    def point(self) -> dict[Expr, Expr]:
        rests = {self.place: self.phase - self.shift, self.tap: self.residue}
        return {old: simplify(self.coarse[old] * self.stride + rest) for old, rest in rests.items()}


def split_polyphase(product: Contraction) -> Rewrite | None:
    for oriented in (product, product.transposed()):
        strides = _find_strides(oriented)
        if strides and (rewrite := _by_phases(oriented, strides)) is not None:
            return rewrite
    return None


def _find_strides(product: Contraction) -> list[_Stride]:
    """The tests of a remainder that make `a` zero when they fail."""
    strides: list[_Stride] = []
    for test in postorder([product.a]):
        options = _strides_for(test, product) if test.op in ("eq", "ne") else []
        used = {each for stride in strides for each in (stride.place, stride.tap)}
        if not options or options[0].place in used or options[0].tap in used:
            continue
        if simplify(replace(product.a, {test: FALSE if test.op == "eq" else TRUE})) is const(0, product.a.dtype):
            strides.append(min(options, key=lambda option: varies(at(product.a, option.point), option.phase)))
    return strides


def _strides_for(test: Expr, product: Contraction) -> list[_Stride]:
    """The ways to solve `(±place ± tap + constant) % stride == constant`. A stride of 2 has two."""
    remainder, wanted = sorted(test.args, key=lambda side: side.op == "const")
    if remainder.op != "floormod" or remainder.dtype != dtypes.INDEX or wanted.op != "const":
        return []
    form, divisor = linear(remainder.args[0]), remainder.args[1]
    places, taps = ([each for each in axes if each in form.terms] for axes in (product.rows, product.k))
    if divisor.op != "const" or not 0 <= wanted.value < divisor.value or len(form.terms) != 2 or not places or not taps:
        return []
    stride, along, across = divisor.value, form.terms[places[0]], form.terms[taps[0]]
    if along % stride not in (1, stride - 1):
        return []
    return [
        _Stride(places[0], taps[0], stride, along * (form.constant - wanted.value - across * down) % stride, down)
        for down in (True, False)
        if (along - across if down else along + across) % stride == 0
    ]


def _by_phases(product: Contraction, strides: Sequence[_Stride]) -> Rewrite | None:
    point = {old: new for stride in strides for old, new in stride.point.items()}
    coarse = {old: new for stride in strides for old, new in stride.coarse.items()}
    rows, k = (long_axes([coarse.get(old, old) for old in axes]) for axes in (product.rows, product.k))
    # Where the stride does not divide the taps, some phases are a tap short. Both sides are zero there.
    has_tap = NO_FACTS.remainder(all_of(less(point[each.tap], each.tap.extent) for each in strides))
    a, b = (simplify(if_then_else(has_tap, at(side, point), const(0, side.dtype))) for side in (product.a, product.b))
    if not rows or not varies_with_any(a, k) or not varies_with_any(b, k):
        return None
    # Phases that read the same inputs are columns of one product.
    phases = [each.phase for each in strides]
    batch = (*product.batch, *(phase for phase in phases if varies(a, phase)))
    columns = (*(phase for phase in phases if phase not in batch), *product.columns)
    places = {old: at(value, point) for old, value in product.point.items()}
    phased = Contraction(product.stage, a, b, batch, rows, columns, k, places)

    is_stored = inside([point[each.place] for each in strides], [each.place.extent for each in strides])
    rewrite = Rewrite(phased, is_stored=is_stored)
    return _with_skipped_nans(rewrite, product, strides) if b.dtype in dtypes.FLOATS else rewrite


def _with_skipped_nans(rewrite: Rewrite, product: Contraction, strides: Sequence[_Stride]) -> Rewrite:
    """`0 * inf` is NaN, so a weight that is not finite spoils every phase but its own.

    One pass over the weights finds, for each column, the first and the last phase that has such a weight.
    """
    shape = [const(each.stride) for each in strides]
    own = flatten([each.tap % each.stride for each in strides], shape)
    axes, name = product.batch + product.columns, product.stage.outputs[0].name
    nones = (const(math.prod(each.stride for each in strides), "int32"), const(-1, "int32"))
    is_finite = binary("lt", unary("abs", product.b), const(math.inf, product.b.dtype))
    values = tuple(select(is_finite, none, cast(own, "int32")) for none in nones)
    buffers = tuple(
        Buffer(f"{end} spoiling phase of {name}", tuple(each.extent for each in axes), "int32")
        for end in ("first", "last")
    )
    extremes = Reduction(product.k, Combiner.simple(["min", "max"], ["int32"] * 2), nones)
    search = Group((normalise_stage(Stage(buffers[0].name, buffers, axes, values, extremes)),), buffers)

    phase = cast(flatten([each.residue for each in strides], shape), "int32")
    first, last = (load(buffer, axes) for buffer in buffers)
    is_spoiled = binary("or", binary("lt", first, phase), binary("lt", phase, last))
    addend = select(is_spoiled, const(math.nan, "float32"), const(0, "float32"))
    return attrs.evolve(rewrite, addends=[lower(addend)], sums=[search], note=_NOTE)
