"""The hooks of gemm/scale_tiles.cuh: scales that the tensor cores apply themselves."""

from __future__ import annotations

import attrs

from lightsched.analysis.index.addresses import at, fetch, unflatten, volume
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.match.operands import Matrix
from lightsched.ir.expr import ZERO, Buffer, Expr, axis, ceil_div, const
from lightsched.ir.minifloats import TILE_BYTES, TILE_ROWS
from lightsched.kernels.codegen.problem import Problem
from lightsched.kernels.gemm.loaders import Loader, add_loader
from lightsched.kernels.gemm.tma import add_coordinates
from lightsched.plan import SymbolicTensorMap

_BOX_BYTES = 256  # the most along one side of a box
_NAMES = "ScalesA", "ScalesB"


@attrs.frozen
class TiledScales:
    """An operand's scales. The buffer is a stack of strips, each the tiles of 128 rows along the whole of K."""

    buffer: Buffer
    batch: tuple[Expr, ...]
    first_strip: Expr  # over the batch
    rows: Expr
    tiles: int  # in a strip

    @property
    def strip(self) -> Expr:
        return axis("strip", simplify(ceil_div(self.rows, TILE_ROWS)))

    @property
    def matrix(self) -> Matrix:
        """Of bytes, with a line for each strip."""
        byte = axis("byte", self.tiles * TILE_BYTES)
        offset = simplify((self.first_strip + self.strip) * byte.extent + byte)
        return Matrix(fetch(self.buffer, offset), self.batch, (self.strip,), (byte,))


@attrs.frozen
class ScaleOperands:
    sides: tuple[TiledScales, ...]  # A's and B's
    per_k_block: int

    @property
    def reads(self) -> list[Expr]:
        return [side.matrix.value for side in self.sides]


def strip_bytes(per_k_block: int, k_bytes: int) -> int:
    """The scales of 128 rows in a k-tile."""
    return TILE_ROWS * per_k_block * k_bytes // 32


def scale_bytes(block_m: int, block_n: int, per_k_block: int, k_bytes: int) -> int:
    """Those of both operands in a stage."""
    return (_strips(block_m) + _strips(block_n)) * strip_bytes(per_k_block, k_bytes)


def _strips(outer: int) -> int:
    return -(-outer // TILE_ROWS)


def add_scale_loaders(problem: Problem, scales: ScaleOperands, k_bytes: int, are_ragged: tuple[bool, ...]) -> None:
    """For cp.async."""
    problem.constants(K_BLOCK_SCALES=scales.per_k_block)
    for name, side, is_ragged in zip(_NAMES, scales.sides, are_ragged, strict=True):
        add_loader(
            problem, name, Loader(side.matrix, True, 16, True), strip_bytes(scales.per_k_block, k_bytes), is_ragged
        )


def add_scale_maps(
    problem: Problem, scales: ScaleOperands, outers: tuple[int, int], k_bytes: int
) -> list[SymbolicTensorMap]:
    """For TMA. Past the end of K a map gives zeros."""
    problem.constants(K_BLOCK_SCALES=scales.per_k_block)
    maps, lines = [], strip_bytes(scales.per_k_block, k_bytes) // _BOX_BYTES
    for name, side, outer in zip("ab", scales.sides, outers, strict=True):
        pitch = side.tiles * TILE_BYTES
        sizes = const(_BOX_BYTES), const(pitch // _BOX_BYTES), simplify(side.buffer.size // pitch)
        box = _BOX_BYTES, lines, _strips(outer)
        tensor_map = SymbolicTensorMap(side.buffer, ZERO, sizes, (const(_BOX_BYTES), const(pitch)), box, 0)
        batch, k_tile = axis("batch", volume(side.batch)), axis("step", ceil_div(sizes[1], lines))
        strip = axis("strip", simplify(side.strip.extent + 1))  # a pair's second block may lie past the edge
        coordinates = ZERO, simplify(k_tile * lines), at(side.first_strip + strip, unflatten(batch, side.batch))
        names = {batch: "batch", strip: "strip", k_tile: "k_tile"}
        signature = f"{name}_scales(int batch, int strip, int k_tile)"
        maps.append(add_coordinates(problem, signature, names, tensor_map, coordinates))
    return maps
