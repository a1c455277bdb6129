"""A PyTorch tensor during lowering: one of our row-major tensors, seen in some order of its dimensions."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from lightsched import ops, te
from lightsched.frontend.builder import sizes
from lightsched.frontend.builder.sizes import Shape, Size, same
from lightsched.frontend.builder.tensor import Tensor, TensorBuffer
from lightsched.frontend.value import Value, convert


@attrs.frozen(eq=False, slots=False)
class Array:
    """Dimension d of `tensor` is PyTorch's dimension `order[d]`. Indices and `shape` are in PyTorch's order."""

    tensor: Tensor
    order: tuple[int, ...]
    reshaped_from: Array | None = None

    @staticmethod
    def row_major(tensor: Tensor) -> Array:
        return Array(tensor, tuple(range(tensor.ndim)))

    @functools.cached_property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape[self.position(d)] for d in range(self.ndim))

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    @property
    def is_row_major(self) -> bool:
        return self.order == tuple(range(self.ndim))

    @property
    def is_input(self) -> bool:
        return self.tensor._buffer.definition is None

    @functools.cached_property
    def logical(self) -> Tensor:
        """A tensor with PyTorch's order of dimensions, for operators that take no layout."""
        if self.is_row_major:
            return self.tensor
        return ops.transpose(self.tensor, [*map(self.position, range(self.ndim))], f"{self.tensor.name}_permuted")

    def position(self, dimension: int) -> int:
        """Where one of PyTorch's dimensions is in `tensor`."""
        return self.order.index(dimension % self.ndim)

    def __getitem__(self, index: Sequence[Any]) -> Value:
        if is_empty(self.shape):
            return convert(0, self.dtype)
        return self.tensor[[index[d] for d in self.order]]

    def broadcast(self, index: Sequence[Any]) -> Value:
        """The element that goes with `index` of a result to which this array is broadcast."""
        return self[sizes.broadcast_index(self.shape, index)]

    def permuted(self, dimensions: Sequence[int]) -> Array:
        sources = [d % self.ndim for d in dimensions]
        return Array(self.tensor, tuple(sources.index(d) for d in self.order))

    def lineage(self) -> Iterator[Array]:
        """This array, the one of which it is a reshape, and so on."""
        array: Array | None = self
        while array is not None:
            yield array
            array = array.reshaped_from


def is_empty(shape: Shape) -> bool:
    return any(isinstance(size, int) and size == 0 for size in shape)


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def laid_out(array: Array, order: Sequence[int]) -> Array:
    """The stage that computes `array`, with its axes reordered so that it is stored in `order`."""
    order, buffer = tuple(order), array.tensor._buffer
    if order == array.order:
        return array
    assert buffer.definition is not None, "an input has the layout that the caller gave it"
    definition = attrs.evolve(buffer.definition, axes=tuple(buffer.definition.axes[array.position(d)] for d in order))
    shape = tuple(axis.extent for axis in definition.axes)
    return Array(Tensor(TensorBuffer(buffer.name, shape, buffer.dtype, definition, buffer.position)), order)


def copied(array: Array, shape: Shape, dtype: str, order: Sequence[int], name: str) -> Array:
    """A new stage that broadcasts `array` to `shape` and converts it to `dtype`."""
    return laid_out(Array.row_major(te.compute(shape, lambda *i: convert(array.broadcast(i), dtype), name)), order)


def resized(array: Array, known: Mapping[int, Size]) -> Array:
    """The array with other expressions for some sizes, where PyTorch has guarded that the two are equal.

    It does not substitute a guard such as `4 * (height // 2) == 80`, which a flatten before a linear layer makes.
    """
    shape = list(array.shape)
    for dimension, size in known.items():
        shape[dimension] = size
    if same_shape(tuple(shape), array.shape):
        return array
    return copied(array, tuple(shape), array.dtype, array.order, f"{array.tensor.name}_resized")


def reshaped(array: Array, shape: Shape, name: str) -> Array:
    """The same elements in row-major order. A reshape that undoes others makes no stage."""
    *_, root = lineage = list(array.lineage())
    for earlier in lineage:
        if same_shape(earlier.shape, shape):
            return earlier

    def element(*index: Value) -> Value:
        source: list[Any] = [0] * root.ndim
        for old, new in [] if is_empty(shape) else _matching_runs(root.shape, shape):
            flat: Any = 0
            for d in new:
                flat = flat * shape[d] + index[d]
            for d, digit in zip(old, digits(flat, [root.shape[d] for d in old]), strict=True):
                source[d] = digit
        return root[source]

    return Array(te.compute(shape, element, name), tuple(range(len(shape))), reshaped_from=array)


def digits(flat: Any, shape: Sequence[Any]) -> list[Any]:
    """The index of the element at a row-major offset."""
    quotients = [flat // sizes.product(shape[d + 1 :]) for d in range(len(shape))]
    return quotients[:1] + [quotient % size for quotient, size in zip(quotients[1:], shape[1:], strict=True)]


def _matching_runs(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions, one from each shape, that hold equally many elements."""
    left, right = ([d for d, size in enumerate(shape) if not same(size, 1)] for shape in (old, new))
    while left and right:
        counts = {sizes.extent_of(sizes.product([new[d] for d in right[:n]])): n for n in range(1, len(right) + 1)}
        totals = (sizes.extent_of(sizes.product([old[d] for d in left[:n]])) for n in range(1, len(left) + 1))
        matches = ((n, counts[total]) for n, total in enumerate(totals, 1) if total in counts)
        taken, given = next(matches, (len(left), len(right)))
        yield left[:taken], right[:given]
        left, right = left[taken:], right[given:]
