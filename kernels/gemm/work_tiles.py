"""Fills work_tiles.cuh: how a product's tiles are dealt out, and the launch that finishes those that were split."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import attrs

from lightsched.analysis.fusion.grouped import RowGroups
from lightsched.analysis.index.addresses import Store, unflatten, volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.index.stripes import Territory
from lightsched.analysis.match.operands import Matrix
from lightsched.ir.expr import ONE, Buffer, Expr, axis, binary, ceil_div, dim, less, select, symbols_of
from lightsched.kernels.codegen.problem import Problem
from lightsched.kernels.codegen.syntax import STORED_TYPES, index_type
from lightsched.kernels.gemm.epilogue import GemmEpilogue, add_epilogue
from lightsched.kernels.gemm.loaders import Loader
from lightsched.kernels.pointwise.elementwise import add_parts
from lightsched.plan import Footprint, Launch
from lightsched.target.target import REGISTERS_PER_SM


@attrs.frozen
class WorkTiles:
    """The tiles of `a @ b`. Those past the last multiple of `wave_size` are split along K."""

    a: Matrix
    b: Matrix
    work_shape: tuple[int, int, int]  # a tile's rows and columns, and the length of a k-tile
    wave_size: int  # work tiles that run at once
    raster_group: int  # rows of tiles that neighbouring work tiles sweep together
    name: str  # of the partial sums
    splits: Expr = ONE  # over the dims; the host works it out
    row_groups: RowGroups | None = None  # then the batch counts groups, and a tile is made for each with rows in it

    @property
    def rows(self) -> Expr:
        return volume(self.a.outer)

    @property
    def columns(self) -> Expr:
        return volume(self.b.outer)

    @property
    def grid(self) -> tuple[Expr, Expr]:
        """The rows and the columns of tiles."""
        down = ceil_div(self.rows, self.work_shape[0])
        if self.row_groups:
            down = binary("min", down + self.row_groups.index.extent - 1, self.rows)
        return simplify(down), simplify(ceil_div(self.columns, self.work_shape[1]))

    @property
    def is_ragged(self) -> tuple[bool, bool]:
        height, width, _ = self.work_shape
        return linear(self.rows).alignment % height != 0, linear(self.columns).alignment % width != 0

    @property
    def k_tiles(self) -> Expr:
        return simplify(ceil_div(volume(self.a.k), self.work_shape[2]))

    @property
    def tiles(self) -> Expr:
        return simplify((ONE if self.row_groups else volume(self.a.batch)) * self.grid[0] * self.grid[1])

    @property
    def last_wave(self) -> Expr:
        return simplify(self.tiles % self.wave_size)

    @property
    def count(self) -> Expr:
        return self.tiles + self.last_wave * (self.splits - 1) if self.has_slices else self.tiles

    @property
    def has_slices(self) -> bool:
        return self.splits is not ONE

    @property
    def has_whole_tiles(self) -> bool:
        return not self.has_slices or self.splits.op != "const" or self.tiles is not self.last_wave

    @property
    def slice_rows(self) -> int:
        return min(self.work_shape[0], bounds(self.rows)[1])

    def partials(self, dtype: str) -> Buffer:
        slices = self.last_wave * self.splits * binary("min", self.splits - 1, ONE)
        return Buffer(self.name, (slices * (self.slice_rows * self.work_shape[1]),), dtype)


def start_product(work_tiles: WorkTiles, epilogue: GemmEpilogue, reads: Sequence[Expr] = ()) -> Problem:
    """A main loop's Problem, with what work_tiles.cuh needs. The emitter adds the epilogue if there are whole tiles.

    `reads` are the values that it fetches, if those are not the two matrices'.
    """
    stores = [*(epilogue.stores if work_tiles.has_whole_tiles else ()), *epilogue.border_stores]
    if work_tiles.has_slices:
        partials = work_tiles.partials(epilogue.total.dtype)
        stores.append(Store(partials, axis("sum", partials.size), epilogue.total))
    return _start(work_tiles, epilogue, stores, reads or [work_tiles.a.value, work_tiles.b.value])


def tiled_footprint(threads: int, resident: int) -> Footprint:
    """Of a main loop whose launch bounds ask for `resident` blocks. Registers are allotted in eights."""
    return Footprint(min(REGISTERS_PER_SM // (threads * resident) // 8 * 8, 255), is_promised=True, takes_block=True)


def one_block_each(
    problem: Problem, work_tiles: WorkTiles, epilogue: GemmEpilogue, threads: int, call: str
) -> tuple[list[str], Expr]:
    """The statements and the blocks of a kernel whose blocks each make a work tile by `call`, or a part of a border."""
    if not epilogue.borders:
        return [call], work_tiles.count
    blocks = work_tiles.count + add_parts(problem, epilogue.borders, threads, "border")
    count = "const u32 work_tiles = WorkTile<${kernel}_problem>::count(problem);"
    return [count, "if (blockIdx.x >= work_tiles) return problem.border(blockIdx.x - work_tiles);", call], blocks


def _start(work_tiles: WorkTiles, epilogue: GemmEpilogue, stores: Sequence[Store], reads: Sequence[Expr]) -> Problem:
    splits = work_tiles.splits if work_tiles.splits.op == "const" else dim("(splits)")
    problem = Problem(stores, reads, {} if splits.op == "const" else {splits: work_tiles.splits})
    (height, width, _), (row_tiles, column_tiles) = work_tiles.work_shape, work_tiles.grid
    index = index_type(max(bounds(work_tiles.rows)[1] + height, bounds(work_tiles.columns)[1] + width))
    problem.members(f"using Accumulator = {STORED_TYPES[epilogue.total.dtype]};", f"using Index = {index};")
    problem.constants(
        WORK_TILE_M=height,
        WORK_TILE_N=width,
        RASTER_GROUP=work_tiles.raster_group,
        WAVE_SIZE=work_tiles.wave_size,
        HAS_WHOLE_TILES=work_tiles.has_whole_tiles,
        HAS_SLICES=work_tiles.has_slices,
        ROW_GROUPS=work_tiles.row_groups.index.extent.value if work_tiles.row_groups else 0,
        **({"SLICE_ROWS": work_tiles.slice_rows} if work_tiles.has_slices else {}),
    )
    problem.sizes(
        rows=work_tiles.rows,
        columns=work_tiles.columns,
        row_tiles=row_tiles,
        column_tiles=column_tiles,
        tiles=work_tiles.tiles,
        k_tiles=work_tiles.k_tiles,
        splits=splits,
    )
    if work_tiles.row_groups:
        with problem.method("Index group_end(int group)", {work_tiles.row_groups.index: "group"}) as body:
            body.line(f"return {body.value(work_tiles.row_groups.end)};")
    if work_tiles.has_slices:
        partials = problem.argument(work_tiles.partials(epilogue.total.dtype))
        problem.members(f"LS_DEVICE auto* partials() const {{ return {partials}; }}")
    return problem


def emit_finish(
    work_tiles: WorkTiles, epilogue: GemmEpilogue, a: Loader, b: Loader, unroll: int, threads: int
) -> Launch:
    """The launch that adds up the slices, `unroll` at a time, and runs the epilogue on their sums."""
    problem = _start(work_tiles, epilogue, epilogue.stores, ())
    problem.constants(THREADS=threads, SUM_UNROLL=unroll)
    add_epilogue(problem, epilogue, a, b)
    results = work_tiles.last_wave * (work_tiles.slice_rows * work_tiles.work_shape[1])
    blocks = simplify(ceil_div(results, threads * epilogue.width))
    territory = None if epilogue.resum else _finished_rows(problem, work_tiles, threads * epilogue.width)
    instructions = 2 * estimate(results * work_tiles.splits)
    footprint = Footprint(32 + unroll * epilogue.width, problem.values, instructions, territory=territory)
    launch = problem.launch(
        ["finish_split(problem);"],
        blocks=blocks,
        threads=threads,
        headers=("gemm/work_tiles.cuh",),
        footprint=footprint,
    )
    accesses = tuple(
        (buffer, _share(offset, work_tiles.last_wave, work_tiles.tiles)) for buffer, offset in launch.accesses
    )
    return attrs.evolve(launch, accesses=accesses, when=binary("lt", ONE, work_tiles.splits))


def _finished_rows(problem: Problem, work_tiles: WorkTiles, results_per_block: int) -> Territory | None:
    """Where all tiles of one matrix are split, the blocks go through the results row by row."""
    row, across = axis("row", work_tiles.rows), work_tiles.grid[1]
    if work_tiles.has_whole_tiles or work_tiles.row_groups or across.op != "const":
        return None
    if volume(work_tiles.a.batch) is not ONE:
        return None
    rows_per_block = Fraction(results_per_block, across.value * work_tiles.work_shape[1])
    return problem.territory(row, rows_per_block, unflatten(row, work_tiles.a.outer))


def without_split_results(main: Launch, work_tiles: WorkTiles, epilogue: GemmEpilogue) -> Launch:
    """For counting: the main loop's launch, whose epilogue does not run for the tiles that are split."""
    own = {*Problem(epilogue.stores, ()).accesses}
    whole = select(less(1, work_tiles.splits), work_tiles.tiles - work_tiles.last_wave, work_tiles.tiles)
    accesses = (
        (b, _share(offset, whole, work_tiles.tiles) if (b, offset) in own else offset) for b, offset in main.accesses
    )
    return attrs.evolve(main, accesses=tuple(accesses))


def _share(offset: Expr, tiles: Expr, all_tiles: Expr) -> Expr:
    """For counting: an offset that takes so many tiles' share of the values that this one takes."""
    if tiles is all_tiles:
        return offset
    whole = volume([each for each in symbols_of(offset) if each.op == "axis"])
    return axis("result", simplify(whole * tiles // binary("max", all_tiles, ONE)))
