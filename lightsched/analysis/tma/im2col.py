"""Sliding windows that an im2col tensor map can describe. The proofs err towards None.

One load brings a run of output pixels, which may span rows and images, for one tap and one slice of channels.
The tensor's bounds supply the padding.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import attrs

from lightsched.analysis.index.addresses import at, unflatten
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.linear import Linear, bounds
from lightsched.analysis.index.simplify import conjuncts, linear, margin, simplify
from lightsched.analysis.index.vectors import VECTOR_BYTES, varies_with_any
from lightsched.analysis.match.operands import Matrix
from lightsched.analysis.tma.boxes import is_size, stride_of
from lightsched.ir import dtypes
from lightsched.ir.expr import ONE, TRUE, ZERO, Buffer, Expr, binary, const

LONGEST_STEP = 8
CORNER_BITS = {1: 16, 2: 8, 3: 5}  # by the number of spatial dimensions; a tap's offset has as many, unsigned


@attrs.frozen
class Slide:
    """A spatial dimension, read at `step * position + dilation * tap + lower`."""

    position: Expr
    tap: Expr  # an axis, or 0
    step: int
    dilation: int
    lower: int  # where the first window starts
    upper: int  # no window starts beyond `size - 1 + upper`
    size: Expr
    stride: Expr  # elements


@attrs.frozen
class Windows:
    """A matrix whose lines are pixels and whose K is taps, then channels. `slides` has the outermost first."""

    buffer: Buffer
    start: int
    matrix: Matrix
    image: Expr  # an axis, or 0
    image_stride: Expr
    slides: tuple[Slide, ...]
    first_channel: Expr  # of a group, over the batch axes

    @property
    def sizes(self) -> tuple[Expr, ...]:
        """Innermost first."""
        channels = simplify(self.matrix.k[-1].extent + bounds(self.first_channel)[1])
        images = ONE if self.image is ZERO else self.image.extent
        return channels, *(slide.size for slide in reversed(self.slides)), images

    @property
    def strides(self) -> tuple[Expr, ...]:
        return *(slide.stride for slide in reversed(self.slides)), self.image_stride

    def coordinates(self, k: Expr, line: Expr, point: dict[Expr, Expr]) -> tuple[list[Expr], list[Expr]]:
        """The coordinates of the window of the pixel `line`, and the offsets of the tap at `k`, innermost first."""
        point = point | unflatten(line, self.matrix.outer) | unflatten(k, self.matrix.k)
        slides = self.slides[::-1]
        origins = (slide.position * slide.step + slide.lower for slide in slides)
        coordinates = [self.first_channel + self.matrix.k[-1], *origins, self.image]
        return [at(each, point) for each in coordinates], [at(slide.tap * slide.dilation, point) for slide in slides]


def find_windows(matrix: Matrix, channels_per_load: int) -> Windows | None:
    """Describe a matrix that is one guarded fetch."""
    buffer, (offset, guard) = matrix.value.value, matrix.value.args
    *taps, channel = matrix.k
    strides = {axis: stride for axis in matrix.outer + matrix.k if (stride := stride_of(offset, axis)) is not None}
    if len(strides) < len(matrix.outer + matrix.k) or strides[channel] is not ONE:
        return None
    if linear(channel.extent).alignment % channels_per_load or channel.extent.op != "const":
        return None
    rest = linear(at(offset, dict.fromkeys(strides, ZERO)))
    checks = [check for check in conjuncts(guard) if check is not TRUE]
    # The first axis counts images, unless it slides as well.
    for images in (1, 0):
        positions = matrix.outer[images:]
        if len(positions) not in CORNER_BITS or len(taps) > len(positions):
            continue
        for paired in dict.fromkeys(itertools.permutations([*taps, *[ZERO] * (len(positions) - len(taps))])):
            slides = _find_slides(positions, paired, strides, checks)
            image = matrix.outer[0] if images else ZERO
            if slides and (windows := _with_start(buffer, matrix, image, strides.get(image), slides, rest)):
                return windows
    return None


def _with_start(
    buffer: Buffer, matrix: Matrix, image: Expr, image_stride: Expr | None, slides: Sequence[Slide], rest: Linear
) -> Windows | None:
    """`rest` is the offset of the first tap of the first window."""
    for slide in slides:
        rest -= linear(slide.stride) * slide.lower
    image_stride = image_stride or simplify(slides[0].stride * slides[0].size)
    groups = Linear(rest.terms)
    if any(atom not in matrix.batch or atom.extent.op != "const" or c < 0 for atom, c in groups.terms.items()):
        return None
    windows = Windows(buffer, rest.constant, matrix, image, image_stride, tuple(slides), groups.to_expr())
    alignment = VECTOR_BYTES // dtypes.size_of(buffer.dtype)
    if rest.constant < 0 or any(form.alignment % alignment for form in (rest, *map(linear, windows.strides))):
        return None
    # As in cuda.h, each dimension holds the one before.
    sizes, strides = ([estimate(each) for each in part] for part in (windows.sizes, (ONE, *windows.strides)))
    is_nested = all(size * inner <= outer for size, inner, outer in zip(sizes, strides, strides[1:], strict=False))
    end = rest.constant + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return windows if is_nested and end < estimate(buffer.size) and max(sizes) < 2**31 else None


def _find_slides(
    positions: Sequence[Expr], taps: Sequence[Expr], strides: dict[Expr, Expr], checks: Sequence[Expr]
) -> list[Slide] | None:
    """The dimensions, if their bounds account for every check."""
    if not all(varies_with_any(check, (*positions, *taps)) for check in checks):
        return None
    slides, limit = [], 2 ** CORNER_BITS[len(positions)]
    for position, tap in zip(positions, taps, strict=True):
        own = [check for check in checks if varies_with_any(check, (position, tap))]
        slide = _find_slide(position, tap, strides, own)
        if slide is None or slide.step > LONGEST_STEP or bounds(tap)[1] * slide.dilation >= limit:
            return None
        if not all(-limit <= 2 * corner < limit for corner in (slide.lower, slide.upper)):
            return None
        slides.append(slide)
    return slides


def _find_slide(position: Expr, tap: Expr, strides: dict[Expr, Expr], checks: Sequence[Expr]) -> Slide | None:
    along, across = linear(strides[position]), linear(strides.get(tap, ZERO))
    common = math.gcd(along.alignment, across.alignment)
    step, dilation, unit = along.alignment // common, across.alignment // common, along.exact_div(along.alignment)
    if across != unit * across.alignment or (tap is not ZERO and tap.extent.op != "const"):
        return None
    place, reach = linear(position * step + tap * dilation), dilation * bounds(tap)[1]
    first, last = 0, simplify((position.extent - 1) * step + reach)
    ends = []
    for check in checks:
        if (form := margin(check)) is None or not (times := form.terms.get(position, 0) // step):
            return None
        room = (form - place * times).to_expr()  # the check is `times * place + room >= 0`
        if not is_size(room) or (times > 0 and room.op != "const"):
            return None
        if times > 0:
            first = max(first, -(room.value // times))
        else:
            ends.append(simplify(room // -times))
    if all(end.op == "const" for end in (last, *ends)):
        last = const(min(end.value for end in (last, *ends)))
    elif len(ends) > 1:
        return None
    elif ends:
        last = ends[0]
    size = simplify(last + 1 - first)
    upper = _upper_corner(position.extent, size, first, step)
    # An empty tensor has no map, so it must have no window either.
    if upper is None or (bounds(size)[0] < 1 and (size.op == "const" or upper + first > 0)):
        return None
    size = simplify(binary("max", size, ZERO))
    return Slide(position, tap, step, dilation, -first, upper, size, (unit * common).to_expr())


def _upper_corner(positions: Expr, size: Expr, padding: int, step: int) -> int | None:
    """The corner with which a dimension has this many windows, at every size."""
    tightest = (estimate(positions) - 1) * step - padding - (estimate(size) - 1)
    for upper in range(tightest, tightest + step):
        count = simplify((size - 1 + upper + padding) // step + 1)
        if positions is count or positions is simplify(binary("max", count, ZERO)):
            return upper
    return None
