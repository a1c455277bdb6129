"""An operand that takes several tensor maps: the matrices of a horizontal fusion, or the two sides of a gated epilogue.

Each box lies in one piece. A gated product's columns alternate between the sides, which no box can do. So its boxes
alternate instead, and the epilogue interleaves the results.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import attrs

from lightsched.analysis.index.addresses import at, flatten, long_axes, unflatten, volume
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.match.operands import Matrix
from lightsched.analysis.tma.boxes import Boxes, find_boxes
from lightsched.ir.expr import Buffer, Expr, JoinedBuffer, axis, const


@attrs.frozen
class Piece:
    boxes: Boxes
    start: int  # among the rows or columns of its side
    length: int


@attrs.frozen
class Pieces:
    sides: tuple[tuple[Piece, ...], ...]  # two, if the operand's last axis is the member of a gated pair

    @property
    def is_gated(self) -> bool:
        return len(self.sides) == 2

    def allow(self, outer: int, line: int) -> bool:
        """Whether boxes of `outer` rows or columns, and `line` terms of the sum, never straddle two pieces or runs."""
        pieces = (piece for side in self.sides for piece in side)
        return all(
            p.length % outer == 0 and p.boxes.within.allows(line) and p.boxes.lines.allows(outer) for p in pieces
        )


def find_pieces(matrix: Matrix, is_gated: bool) -> Pieces | None:
    """Of a matrix that is one fetch, and contiguous along K."""
    outer = matrix.outer[:-1] if is_gated else matrix.outer
    if not outer or volume(outer).op != "const":
        return None
    members = (
        [at(matrix.value, {matrix.outer[-1]: const(member)}) for member in range(2)] if is_gated else [matrix.value]
    )
    for seams in _seams(matrix.value.value, outer[0].extent.value):
        sides = tuple(tuple(_pieces(value, outer, matrix.k, seams)) for value in members)
        ranks = {len(piece.boxes.sizes) for side in sides for piece in side}
        if len(ranks) == 1 and all(len(side) == len(seams) - 1 for side in sides):
            return Pieces(sides)
    return None


def _seams(buffer: Buffer, extent: int) -> Iterator[list[int]]:
    """Where to try cutting the outermost axis: nowhere, and in the proportions of a joined buffer's parts."""
    yield [0, extent]
    if isinstance(buffer, JoinedBuffer):
        ends = [0, *itertools.accumulate(buffer.widths)]
        if all(end * extent % ends[-1] == 0 for end in ends):
            yield [end * extent // ends[-1] for end in ends]


def _pieces(value: Expr, outer: tuple[Expr, ...], k: tuple[Expr, ...], seams: list[int]) -> Iterator[Piece]:
    """Those that a map describes."""
    inner = volume(outer[1:]).value
    for start, stop in itertools.pairwise(seams):
        own = axis("piece", stop - start)
        read, lines = at(value, {outer[0]: own + start}), long_axes([own, *outer[1:]])
        if read.op == "fetch" and lines and (place := _in_one_buffer(read.value, read.args[0])):
            boxes = find_boxes(*place, read.args[1], k, lines)
            if boxes is not None:
                yield Piece(boxes, start * inner, (stop - start) * inner)


def _in_one_buffer(buffer: Buffer, offset: Expr) -> tuple[Buffer, Expr] | None:
    if not isinstance(buffer, JoinedBuffer):
        return buffer, offset
    axes = [axis(f"dimension{number}", extent) for number, extent in enumerate(buffer.shape)]
    indices, skipped = unflatten(offset, axes), 0
    low, high = bounds(indices[along := axes[buffer.dimension]])
    for part in buffer.parts:
        if skipped <= low and high < skipped + part.shape[buffer.dimension].value:
            return part, flatten([indices[each] - skipped * (each is along) for each in axes], part.shape)
        skipped += part.shape[buffer.dimension].value
    return None
