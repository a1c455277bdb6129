"""Fills matmul.cuh."""

from __future__ import annotations

from typing import Any

import attrs

from lightsched.analysis.addresses import Store, unflatten, volume
from lightsched.analysis.linear import bounds
from lightsched.analysis.simplify import linear, simplify
from lightsched.analysis.vectors import lane_axis
from lightsched.ir import dtypes
from lightsched.ir.expr import Buffer, Expr, axis, ceil_div, slot
from lightsched.kernels.body import variable
from lightsched.kernels.elementwise import Part, add_parts
from lightsched.kernels.matmul_loaders import Loader, add_loader
from lightsched.kernels.problem import Problem, parameter
from lightsched.kernels.syntax import STORED_TYPES, index_type
from lightsched.schedule.plan import Launch

_STRIP_ROWS = 16


@attrs.frozen
class Tile:
    """A block's share of the result, and a warp's."""

    rows: int
    columns: int
    depth_bytes: int  # of one step
    warp_rows: int
    warp_columns: int

    @property
    def warps(self) -> int:
        return self.rows * self.columns // (self.warp_rows * self.warp_columns)

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def shared_bytes(self, stages: int, sum_bytes: int) -> int:
        """The pipeline, or the result strips that reuse its memory if they are larger."""
        strips = self.warps * _STRIP_ROWS * self.warp_columns * sum_bytes
        return max(stages * (self.rows + self.columns) * self.depth_bytes, strips)


@attrs.frozen
class Results:
    """What becomes of the sums: stores over the operands' axes, `total` and `split`."""

    stores: tuple[Store, ...]
    total: Expr  # a slot for one block's sum
    split: Expr  # an axis over the blocks that share a tile's depth
    width: int = 1  # columns that one thread stores
    unroll: int = 1  # of the loop over a strip
    borders: tuple[Part, ...] = ()

    @property
    def written(self) -> list[Buffer]:
        return [store.buffer for store in (*self.stores, *(store for part in self.borders for store in part.stores))]

    def at_vector(self, a: Loader, b: Loader, width: int) -> tuple[list[Expr], Expr, list[Store]]:
        """The axes (batch, row, column in vectors), the lane, and the stores in terms of them."""
        batch, row = axis("batch", volume(a.matrix.batch)), axis("row", volume(a.matrix.outer))
        column, lane = axis("column", simplify(volume(b.matrix.outer) // width)), lane_axis(width)
        point = unflatten(batch, a.matrix.batch) | unflatten(row, a.matrix.outer)
        point |= unflatten(column * width + lane, b.matrix.outer)
        point[self.total] = variable("sums", self.total.dtype, lane)
        return [batch, row, column], lane, [store.at(point) for store in self.stores]


def total_slot(dtype: str) -> Expr:
    return slot("total", dtype)


@attrs.frozen
class TiledMatmul:
    a: Loader
    b: Loader
    results: Results
    tile: Tile
    stages: int
    band: int  # row tiles that neighbouring blocks sweep together
    resident: int  # blocks that must fit an SM's registers
    uses_tensor_cores: bool


def emit_matmul(plan: TiledMatmul, **fields: Any) -> Launch:
    tile, results = plan.tile, plan.results
    a, b = plan.a.matrix, plan.b.matrix
    problem = Problem(results.written)
    rows, columns = volume(a.outer), volume(b.outer)
    row_tiles, column_tiles = simplify(ceil_div(rows, tile.rows)), simplify(ceil_div(columns, tile.columns))
    tile_depth = tile.depth_bytes // dtypes.size_of(a.value.dtype)
    index = index_type(max(bounds(rows)[1] + tile.rows, bounds(columns)[1] + tile.columns))
    problem.members(f"using Sum = {STORED_TYPES[results.total.dtype]};", f"using Index = {index};")
    problem.constants(
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        TILE_DEPTH=tile_depth,
        WARP_ROWS=tile.warp_rows,
        WARP_COLUMNS=tile.warp_columns,
        STAGES=plan.stages,
        SPLITS=results.split.extent.value,
        BAND=plan.band,
        STORE_WIDTH=results.width,
        STORE_UNROLL=results.unroll,
    )
    steps = simplify(ceil_div(volume(a.depth), tile_depth))
    problem.sizes(rows=rows, columns=columns, row_tiles=row_tiles, column_tiles=column_tiles, steps=steps)
    add_loader(problem, "A", plan.a, tile_depth, is_ragged=linear(rows).alignment % tile.rows != 0)
    add_loader(problem, "B", plan.b, tile_depth, is_ragged=linear(columns).alignment % tile.columns != 0)
    add_epilogue(problem, results, plan.a, plan.b)

    blocks = simplify(volume(a.batch) * results.split.extent * row_tiles * column_tiles)
    statements = [f"matmul<{'TensorCoreWarp' if plan.uses_tensor_cores else 'FmaWarp'}>(problem);"]
    if results.borders:
        problem.sizes(tiles=blocks)
        blocks = simplify(blocks + add_parts(problem, results.borders, tile.threads, "border"))
        statements.insert(0, "if (blockIdx.x >= problem.tiles()) return problem.border(blockIdx.x - problem.tiles());")
    return problem.launch(
        statements,
        threads=tile.threads,
        resident=plan.resident,
        blocks=blocks,
        shared_bytes=tile.shared_bytes(plan.stages, dtypes.size_of(results.total.dtype)),
        headers=("matmul.cuh", "mma.cuh" if plan.uses_tensor_cores else "fma.cuh"),
        **fields,
    )


def add_epilogue(problem: Problem, results: Results, a: Loader, b: Loader) -> None:
    """Add the `store` hook of result_tile.cuh."""
    (batch, row, column), lane, stores = results.at_vector(a, b, results.width)
    place = f"int batch, int split, {parameter(row, 'row')}, {parameter(column, 'column')}"
    names = {batch: "batch", results.split: "split", row: "row", column: "column"}
    comment = "`column` counts vectors of STORE_WIDTH."
    with problem.method(f"void store({place}, const Vec<Sum, STORE_WIDTH>& sums)", names, comment) as body:
        body.store_lanes(lane, stores)
