"""What convolution and pooling share: layouts, and a window that slides over padded data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from lightsched.errors import Error
from lightsched.frontend.builder import sizes
from lightsched.frontend.builder.sizes import Size
from lightsched.frontend.builder.tensor import Tensor, check_tensor
from lightsched.frontend.ops.layout import pad
from lightsched.frontend.value import Value, as_value, describe

_SPATIAL_LETTERS = {1: "W", 2: "HW", 3: "DHW"}


@attrs.frozen
class Layout:
    """The order of a tensor's dimensions, against the standard one: two leading dimensions, then the spatial ones."""

    letters: str
    standard: str

    @staticmethod
    def of(x: Tensor, letters: str | None, leading: str = "NC") -> Layout:
        if check_tensor(x).ndim - 2 not in _SPATIAL_LETTERS:
            raise Error(f"expected 1, 2 or 3 spatial dimensions and two more, but {x!r} has {x.ndim} in all")
        standard = leading + _SPATIAL_LETTERS[x.ndim - 2]
        if letters is not None and (not isinstance(letters, str) or sorted(letters) != sorted(standard)):
            raise Error(f"the layout of {x!r} must be the letters {standard} in some order, not {describe(letters)}")
        return Layout(letters or standard, standard)

    @property
    def spatial_letters(self) -> str:
        return self.standard[2:]

    def unpack(self, items: Sequence[Any]) -> list[Any]:
        return [items[self.letters.index(letter)] for letter in self.standard]

    def pack(self, *items: Any) -> list[Any]:
        return [items[self.standard.index(letter)] for letter in self.letters]


def per_dimension(value: Any, count: int, what: str) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,) * count
    if len(values) != count:
        raise Error(f"{what} needs one value, or one for each of {count} spatial dimensions, not {len(values)}")
    return values


@attrs.frozen
class Window:
    """A sliding window along one spatial dimension."""

    length: Size  # of the data
    taps: Size
    stride: int
    dilation: int
    before: Size
    after: Size

    @property
    def reach(self) -> Size:
        return (self.taps - 1) * self.dilation + 1

    @property
    def positions(self) -> Size:
        return sizes.tidy((self.length + self.before + self.after - self.reach) // self.stride + 1)

    def at(self, position: Any, tap: Any) -> Any:
        """The index into the padded data."""
        return position * self.stride + tap * self.dilation


def windows(lengths: Sequence[Size], taps: Sequence[Size], stride: Any, padding: Any, dilation: Any) -> list[Window]:
    """`padding` is "same", "valid", one width, or for each dimension a width or `(before, after)`."""
    result = []
    given = {"stride": stride, "padding": padding, "dilation": dilation}
    options = [per_dimension(value, len(lengths), what) for what, value in given.items()]
    for length, count, step, widths, gap in zip(lengths, taps, *options, strict=True):
        step, gap = sizes.whole_number(step, "a stride", 1), sizes.whole_number(gap, "a dilation", 1)
        if isinstance(widths, str):
            if widths not in ("same", "valid"):
                raise Error(f'padding must be widths, "same" or "valid", not {widths!r}')
            total = sizes.greatest((length - 1) // step * step + (count - 1) * gap + 1 - length, 0)
            widths = (sizes.tidy(total // 2), sizes.tidy(total - total // 2)) if widths == "same" else 0
        result.append(Window(length, count, step, gap, *per_dimension(widths, 2, "a dimension's padding")))
    return result


def is_inside(place: Sequence[Any], lengths: Sequence[Size]) -> Value:
    inside = as_value(True)
    for at, length in zip(place, lengths, strict=True):
        inside = inside & (at >= 0) & (at < length)
    return inside


def flat_index(place: Sequence[Any], lengths: Sequence[Size]) -> Any:
    """A place's row-major offset, as pooling gives its indices."""
    return sum(at * sizes.product(lengths[d + 1 :]) for d, at in enumerate(place))


def padded(x: Tensor, layout: Layout, slides: Sequence[Window], value: Any) -> Tensor:
    for window in slides:
        if sizes.surely_at_most(window.positions, 0):
            raise Error(f"a window that spans {window.reach} does not fit {x!r} with its padding")
    if all(sizes.same(width, 0) for window in slides for width in (window.before, window.after)):
        return x
    return pad(x, layout.pack(0, 0, *((window.before, window.after) for window in slides)), value, name="pad_input")
