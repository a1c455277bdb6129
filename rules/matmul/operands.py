"""The ways to lay a contraction out as two matrices: the order of the sum, and which operands to repack.

A repack is an earlier launch that copies an operand, transformed, into a layout that cp.async can read.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import Region, Store, at, fetch, flatten, long_axes, lower, unflatten, volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.index.vectors import SECTOR_BYTES, VECTOR_BYTES, varies, varies_with_any
from lightsched.analysis.match.contraction import Contraction
from lightsched.analysis.match.operands import Matrix, as_copy, masked, peel_zero_fill
from lightsched.analysis.normalise import box_axes
from lightsched.analysis.quant.quantised import find_quantised
from lightsched.ir.dtypes import HALVES
from lightsched.ir.expr import ONE, ZERO, Buffer, Expr, axis, ceil_div, const, if_then_else, less, load, slot
from lightsched.ir.traverse import loads_in, postorder, replace
from lightsched.rules.common.atoms import as_element
from lightsched.rules.common.loads import Layout, Operand, choose_load
from lightsched.target import Target
from lightsched.target.atoms import MmaAtom


@attrs.frozen
class _KOrder:
    """An order for the sum. Padding its last axis to whole vectors adds points that count as zero."""

    axes: tuple[Expr, ...]
    point: dict[Expr, Expr]  # the contraction's K axes
    valid: Expr
    channel: Expr | None  # the contraction's axis that comes last, if its lines are whole vectors


def find_layouts(group: Group, product: Contraction, atom: MmaAtom, target: Target) -> list[Layout]:
    """Pairs of operands that agree on the order of the sum. The first needs no repack."""
    sides = [
        _Side(group, product, atom, target, "a", product.a, product.rows, atom.a_type),
        _Side(group, product, atom, target, "b", product.b, product.columns, atom.b_type),
    ]
    layouts: list[Layout] = []
    for k in _k_orders(product.k, [side.lowered for side in sides], VECTOR_BYTES // atom.element_bytes):
        a, b = (side.operands(k) for side in sides)
        layouts += [(first, second) for first in a for second in b]
        if a[0].load.is_ideal and b[0].load.is_ideal:
            break
    return layouts


def _k_orders(k: tuple[Expr, ...], operands: Sequence[Expr], width: int) -> Iterator[_KOrder]:
    """The sum as written, then with its longest axis last, or one along which an operand is contiguous."""
    strides = [linear(read.args[0]).terms for read in loads_in(operands)]
    longest = max(reversed(k), key=lambda axis: estimate(axis.extent))
    contiguous = [a for a in k if any(stride.get(a) == 1 for stride in strides) and estimate(a.extent) >= width]
    for last in dict.fromkeys([k[-1], longest, *contiguous, *k[:1]]):
        order = (*(other for other in k if other is not last), last)
        padded = axis("channel", _round_up(last.extent, width))
        by_channel = _KOrder((*order[:-1], padded), {last: padded}, _below(padded, last.extent), last)
        if padded.extent is last.extent or len(k) == 1:
            yield by_channel
            continue
        if last is k[-1]:
            flat = axis("flat", _round_up(volume(order), width))
            yield _KOrder((flat,), unflatten(flat, order), _below(flat, volume(order)), None)
        if last in (longest, k[0], k[-1]):
            yield by_channel
            if estimate(last.extent) <= width // 2:  # an image's three channels: half vectors halve the padding
                padded = axis("channel", _round_up(last.extent, width // 2))
                yield _KOrder((*order[:-1], padded), {last: padded}, _below(padded, last.extent), last)


def _round_up(size: Expr, multiple: int) -> Expr:
    return simplify(ceil_div(size, multiple) * multiple)


def _below(index: Expr, limit: Expr) -> Expr:
    return NO_FACTS.remainder(less(index, limit))


@attrs.define
class _Side:
    group: Group
    product: Contraction
    atom: MmaAtom
    target: Target
    name: str
    value: Expr
    outer: tuple[Expr, ...]
    dtype: str
    element: Expr = attrs.field(init=False)
    lowered: Expr = attrs.field(init=False)
    repacks: int = attrs.field(init=False, default=0)

    def __attrs_post_init__(self) -> None:
        self.element = as_element(self.value, self.dtype)
        self.lowered = as_copy(lower(self.element))

    def operands(self, k: _KOrder) -> list[Operand]:
        """The operand as it lies, then the repacks that might be worth their launch."""
        value = masked(at(self.lowered, k.point), k.valid)
        direct = self._operand(value, k)
        if direct.load.is_ideal or (direct.is_constant and self._stays_quantised(direct)):
            return [direct]
        repacked = [self._dense_repack(value, k), self._window_repack(k)]
        return [
            direct,
            *(repack for repack in repacked if repack and repack.load.instructions < direct.load.instructions + 1),
        ]

    def _stays_quantised(self, direct: Operand) -> bool:
        """Expanding constant weights would cost a call nothing, but hold all the memory that quantising saved."""
        is_for_packed_loop = self.dtype in HALVES and self.target.has("cp.async") and len(self.product.k) == 1
        return is_for_packed_loop and find_quantised(direct.load.loader.matrix) is not None

    def _operand(self, value: Expr, k: _KOrder, repack: Region | None = None) -> Operand:
        matrix = Matrix(value, self.product.batch, self.outer, k.axes)
        is_constant = self.group.is_constant(repack.stores[0].value if repack else value)
        return Operand(choose_load(matrix, self.atom, self.target), self.lowered, repack, is_constant)

    def _scratch(self, shape: Sequence[Expr]) -> Buffer:
        # Repacks of a constant all stay in memory, so those for different sizes must not be one buffer.
        self.repacks += self.group.is_constant(self.lowered)
        number = f" ({self.repacks})" * (self.repacks > 1)
        name = f"repacked {self.name} of {self.product.stage.outputs[0].name}{number}"
        return Buffer(name, tuple(shape), self.dtype)

    def _dense_repack(self, value: Expr, k: _KOrder) -> Operand:
        """The whole matrix, K-major. For a convolution's input that repeats each element once per tap."""
        lines = (*self.product.batch, *self.outer)
        # Lines start on a sector. The gap after one is neither written nor read.
        pitch = _round_up(volume(k.axes), SECTOR_BYTES // self.atom.element_bytes)
        buffer = self._scratch([*(line.extent for line in lines), pitch])
        offset = flatten([*lines, flatten(k.axes, [axis.extent for axis in k.axes])], buffer.shape)
        region = Region((*lines, *k.axes), (Store(buffer, offset, value),))
        return self._operand(fetch(buffer, offset), k, region)

    def _window_repack(self, k: _KOrder) -> Operand | None:
        """The tensor that a window slides over, with its channels moved last and padded to whole vectors."""
        channel = k.channel
        found = self._windowed_load() if channel is not None and len(k.axes) > 1 else None
        if found is None or channel is None:
            return None
        condition, window, transform = found
        places = [i for i, index in enumerate(window.args) if varies(index, channel)]
        if len(places) != 1 or varies(condition, channel):
            return None
        place, shape = places[0], window.value.shape
        first = simplify(window.args[place] - channel)  # of this group's channels
        group_index = simplify(first // channel.extent)
        groups = ONE if first is ZERO else simplify(shape[place] // channel.extent)
        if varies(first, channel) or simplify(group_index * channel.extent) is not first:
            return None
        *others, group_axis, padded = axes = box_axes([*shape[:place], *shape[place + 1 :], groups, k.axes[-1].extent])
        if not NO_FACTS.proves(less(group_index, groups)) or not NO_FACTS.proves(
            less(window.args[place], shape[place])
        ):
            return None
        source = load(window.value, [*others[:place], group_axis * channel.extent + padded, *others[place:]])
        value = as_element(self.group.inline(replace(transform, {_hole(window): source})), self.dtype)
        buffer = self._scratch([axis.extent for axis in axes])
        store = Store(
            buffer, flatten(axes, buffer.shape), masked(as_copy(lower(value)), _below(padded, channel.extent))
        )
        repacked = load(buffer, [*window.args[:place], *window.args[place + 1 :], group_index, k.axes[-1]])
        operand = as_copy(lower(if_then_else(condition, repacked, const(0, self.dtype))))
        return self._operand(operand, k, Region(long_axes(axes), (store,)))

    def _windowed_load(self) -> tuple[Expr, Expr, Expr] | None:
        """The operand as `transform(load) if condition else 0`, where the transform mentions no axis.

        A zero-padded input is repacked without its padding. Otherwise the load is the stage's own, and
        the repack computes the producers behind it.
        """
        condition, inner = peel_zero_fill(self.element)
        if inner.op == "load" and not any(index.has_load for index in inner.args):
            return condition, inner, _hole(inner)
        stage = self.product.stage
        assert stage.reduction is not None
        for factor in postorder(stage.values, lambda expr: expr.op != "load"):
            loads = loads_in([factor])
            if len(loads) == 1 and at(self.group.inline(factor), self.product.point) is self.value:
                transform = replace(factor, {loads[0]: _hole(loads[0])})
                window = at(loads[0], self.product.point)
                is_inside = as_copy(lower(window)).args[1:] == (const(True, "bool"),)
                if is_inside and not varies_with_any(transform, stage.axes + stage.reduction.axes):
                    return const(True, "bool"), window, transform
        return None


def _hole(window: Expr) -> Expr:
    return slot("window", window.dtype)
