"""The gradients of convolution and pooling. Each element gathers its own sum, so nothing needs an atomic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from lightsched.frontend.builder import maths, reducers, sizes
from lightsched.frontend.builder.reducers import reduce_axis
from lightsched.frontend.builder.sizes import Shape, Size
from lightsched.frontend.builder.tensor import Reduced, Tensor, compute
from lightsched.frontend.ops.contractions import sum_of_products
from lightsched.frontend.ops.pointwise import widened
from lightsched.frontend.ops.pooling import bin_at
from lightsched.frontend.ops.windows import Layout, Window, is_inside, padded
from lightsched.frontend.value import Value, as_value, convert

_K_TILE = 64  # the longest that is usual
# From the sample, the channel, a window's position and an element's place: what that window gives the element.
Share = Callable[[Value, Value, Sequence[Value], Sequence[Value]], Value]


@attrs.frozen
class _Phases:
    """A window's taps, sorted by the elements that they can meet.

    At position `o`, tap `period * j + phase` meets the padded element `stride * (o + step * j) + dilation * phase`.
    So an element has at most one phase, and only that phase's taps give it anything.
    """

    window: Window

    @property
    def common(self) -> int:
        return math.gcd(self.window.stride, self.window.dilation)

    @property
    def period(self) -> int:
        return self.window.stride // self.common

    @property
    def step(self) -> int:
        return self.window.dilation // self.common

    @property
    def most_taps(self) -> Size:
        return sizes.tidy((self.window.taps + self.period - 1) // self.period)

    def locate(self, place: Value) -> tuple[Value, Value, Value]:
        """Whether an element has a phase, that phase, and its `o + step * j`."""
        at, window = place + self.window.before, self.window
        phase = at // self.common * pow(self.step, -1, self.period) % self.period
        coarse = at // window.stride if self.step == 1 else (at - phase * window.dilation) // window.stride
        return at % self.common == 0, phase, coarse

    def runs(self) -> list[_Run]:
        """The phases that have taps, in runs with equally many."""
        taps, period = self.window.taps, self.period
        if not isinstance(taps, int):
            return [_Run(self, 0, period, self.most_taps)]
        whole, extra = divmod(taps, period)
        both = _Run(self, 0, extra, whole + 1), _Run(self, extra, period - extra, whole)
        return [run for run in both if run.count and run.taps != 0]


@attrs.frozen
class _Run:
    phases: _Phases
    first: int
    count: int
    taps: Size  # of each phase

    @property
    def start(self) -> Size:
        """The first `o + step * j` that can meet an element of the data."""
        w = self.phases.window
        return sizes.tidy((w.before - (self.first + self.count - 1) * w.dilation + w.stride - 1) // w.stride)

    @property
    def length(self) -> Size:
        w = self.phases.window
        return sizes.greatest((w.before + w.length - 1 - self.first * w.dilation) // w.stride - self.start + 1, 1)


def _all(conditions: Sequence[Any]) -> Value:
    result = as_value(True)
    for condition in conditions:
        result = result & condition
    return result


def _or_zero(condition: Value, value: Value) -> Value:
    return maths.if_then_else(condition, value, convert(0, value.dtype))


def _tap_axes(counts: Sequence[Any], data: Layout) -> list[Value]:
    return [reduce_axis(count, f"r{d.lower()}") for count, d in zip(counts, data.spatial_letters, strict=True)]


def conv_data_gradient(
    gradient: Tensor, weight: Tensor, slides: Sequence[Window], groups: int, data: Layout, kernel: Layout, name: str
) -> Tensor:
    """One ordinary convolution for each run of phases, with just the taps that it has, and then their interleaving."""
    batch, _, *positions = data.unpack(gradient.shape)
    filters, depth, *_ = kernel.unpack(weight.shape)
    per_group, channels = sizes.tidy(filters // groups), sizes.tidy(depth * groups)
    shape = data.pack(batch, channels, *(window.length for window in slides))
    f, dimensions = reduce_axis(per_group, "rf"), [*map(_Phases, slides)]

    def filter_and_channel(c: Value) -> tuple[Value, Value]:
        return (c // depth * per_group + f, c % depth) if groups > 1 else (f, c)

    def depthwise(*index: Value) -> Reduced:
        n, c, *place = data.unpack(index)
        axes, exists, position, taps = _windows_over(place, dimensions, positions, data)
        product = widened(gradient[data.pack(n, filter_and_channel(c)[0], *position)])
        product = product * weight[kernel.pack(*filter_and_channel(c), *taps)]
        return reducers.sum(_or_zero(exists, product), [f, *axes])

    if groups > 1 and sizes.same(depth, 1):  # no product, so one pass is better than one for each run
        total = compute(shape, depthwise, f"{name}_sum")
        return compute(shape, lambda *i: convert(total[i], gradient.dtype), name)

    def arranged(n: Any, c: Any, coarse: Sequence[Any], phases: Sequence[Any]) -> list[Any]:
        if data.letters[-1] == "C":
            return [n, *coarse, *phases, c]
        return [n, c, *phases, *coarse]

    def convolved(runs: Sequence[_Run], stage_name: str) -> Tensor:
        def padded_gradient(*index: Value) -> Value:
            n, c, *at = data.unpack(index)
            position = [i + run.start - (run.taps - 1) * run.phases.step for i, run in zip(at, runs, strict=True)]
            return _or_zero(is_inside(position, positions), gradient[data.pack(n, c, *position)])

        reaches = [run.length + (run.taps - 1) * run.phases.step for run in runs]
        source = compute(data.pack(batch, filters, *reaches), padded_gradient, "pad_gradient")
        offsets, counts = _tap_axes([run.taps for run in runs], data), [run.count for run in runs if run.count > 1]
        slots = arranged(0, 1, range(2, 2 + len(runs)), range(2 + len(runs), 2 + len(runs) + len(counts)))

        def element(*index: Value) -> Reduced:
            n, c, *rest = (index[slots.index(slot)] for slot in range(len(slots)))
            phases, at, taps = iter(rest[len(runs) :]), [], []
            for run, coarse, j in zip(runs, rest, offsets, strict=False):
                at.append(coarse + j * run.phases.step)
                taps.append((run.taps - 1 - j) * run.phases.period + run.first + (next(phases) if run.count > 1 else 0))
            exists = _all([tap < w.taps for tap, w in zip(taps, slides, strict=True) if not isinstance(w.taps, int)])
            left = source[data.pack(n, filter_and_channel(c)[0], *at)]
            right = _or_zero(exists, weight[kernel.pack(*filter_and_channel(c), *taps)])
            return sum_of_products(
                left, right, [axis for axis in data.pack(None, f, *offsets) if axis is not None], None
            )

        return compute(arranged(batch, channels, [run.length for run in runs], counts), element, stage_name)

    # The longest sum goes last, since the interleaving is the last product's epilogue.
    combinations = list(itertools.product(*(dimension.runs() for dimension in dimensions)))[::-1]
    parts = [(runs, convolved(runs, f"{name}_phases")) for runs in combinations]

    def interleaved(*index: Value) -> Value:
        n, c, *place = data.unpack(index)
        has_phases, phases, coarse = zip(*map(_Phases.locate, dimensions, place), strict=True)
        result = convert(0, parts[0][1].dtype)
        for runs, part in parts:
            own = [phase - run.first for phase, run in zip(phases, runs, strict=True)]
            at = [each - run.start for each, run in zip(coarse, runs, strict=True)]
            value = part[arranged(n, c, at, [phase for phase, run in zip(own, runs, strict=True) if run.count > 1])]
            result = maths.if_then_else(_all([*has_phases, is_inside(own, [run.count for run in runs])]), value, result)
        return result

    return compute(shape, interleaved, name)


def conv_weight_gradient(
    gradient: Tensor, x: Tensor, slides: Sequence[Window], groups: int, data: Layout, kernel: Layout, name: str
) -> Tensor:
    """A product whose sum runs over every sample and position. `x` and `gradient` both have the layout `data`."""
    batch, filters, *positions = data.unpack(gradient.shape)
    per_group, depth = sizes.tidy(filters // groups), sizes.tidy(data.unpack(x.shape)[1] // groups)
    source, n, position = padded(x, data, slides, 0), reduce_axis(batch, "rn"), _tap_axes(positions, data)
    # A k-tile that lies along one axis finds its place in the others once, and not for each copy.
    in_batch, in_line = (math.gcd(size, _K_TILE) if isinstance(size, int) else 0 for size in (batch, positions[-1]))
    summed = [*position, n] if data.letters[-1] == "C" and in_batch >= max(in_line, 2) else [n, *position]

    def element(*index: Value) -> Reduced:
        f, c, *taps = kernel.unpack(index)
        channel = f // per_group * depth + c if groups > 1 else c
        right = source[data.pack(n, channel, *map(Window.at, slides, position, taps))]
        return sum_of_products(gradient[data.pack(n, f, *position)], right, summed, None)

    return compute(kernel.pack(filters, depth, *(window.taps for window in slides)), element, name)


def _windows_over(
    place: Sequence[Value], dimensions: Sequence[_Phases], positions: Sequence[Size], data: Layout
) -> tuple[list[Value], Value, list[Value], list[Value]]:
    """Axes that count the windows over an element; whether such a window exists; its position; and its tap."""
    axes = _tap_axes([each.most_taps for each in dimensions], data)
    exists, position, taps = [], [], []
    for each, at, axis in zip(dimensions, place, axes, strict=True):
        has_phase, phase, coarse = each.locate(at)
        j = each.most_taps - 1 - axis if not sizes.same(each.most_taps, 1) else 0  # in the order of the positions
        position.append(coarse - j * each.step)
        taps.append(j * each.period + phase)
        exists += [has_phase, taps[-1] < each.window.taps]
    return axes, _all([*exists, is_inside(position, positions)]), position, taps


def pool_gradient(shape: Shape, data: Layout, slides: Sequence[Window], share: Share, name: str) -> Tensor:
    """For each element of the data, the sum of its shares of the windows that cover it."""
    dimensions, positions = [*map(_Phases, slides)], [window.positions for window in slides]

    def element(*index: Value) -> Any:
        n, c, *place = data.unpack(index)
        axes, exists, position, _ = _windows_over(place, dimensions, positions, data)
        term = _or_zero(exists, share(n, c, position, place))
        return term if all(sizes.same(each.most_taps, 1) for each in dimensions) else reducers.sum(term, axes)

    return compute(shape, element, name)


def adaptive_pool_gradient(shape: Shape, data: Layout, bins: Sequence[Size], share: Share, name: str) -> Tensor:
    """The same for bins. Those over an element are found as a bin's elements are, with the two counts swapped."""
    lengths = data.unpack(shape)[2:]

    def element(*index: Value) -> Any:
        n, c, *place = data.unpack(index)
        if all(sizes.same(length % count, 0) for length, count in zip(lengths, bins, strict=True)):
            position = [at // (length // count) for at, length, count in zip(place, lengths, bins, strict=True)]
            return _or_zero(is_inside(position, bins), share(n, c, position, place))
        firsts, counts = zip(*map(bin_at, place, bins, lengths), strict=True)
        axes = _tap_axes(counts, data)
        return reducers.sum(share(n, c, [first + axis for first, axis in zip(firsts, axes, strict=True)], place), axes)

    return compute(shape, element, name)
