"""Fills hopper.cuh."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from lightsched.analysis.addresses import unflatten, volume
from lightsched.analysis.boxes import Boxes
from lightsched.analysis.linear import bounds
from lightsched.analysis.operands import Matrix
from lightsched.analysis.simplify import linear, simplify
from lightsched.ir import dtypes
from lightsched.ir.expr import Expr, axis, binary, ceil_div, const
from lightsched.kernels.elementwise import add_parts
from lightsched.kernels.hopper_results import add_result
from lightsched.kernels.matmul import Results, add_epilogue
from lightsched.kernels.matmul_loaders import Loader, add_loader
from lightsched.kernels.problem import Problem
from lightsched.kernels.syntax import STORED_TYPES, index_type, value_type
from lightsched.schedule.plan import Launch, TensorMap

THREADS = 384  # two consumer warpgroups and the producer
LINE_BYTES = 128  # of every tile in shared memory, and the width of its swizzle
TILE_DEPTH = 64
OUTPUT_BOX_ROWS = 16
_CONSUMER_WARPS = 8
_REGISTERS = 3 * 168  # what one thread of each warpgroup has between them
_ALIGNMENT, _BARRIER_BYTES = 1024, 256


@attrs.frozen
class WgmmaTile:
    """A block's share of the result, how its two consumers divide the work, and the blocks of its cluster."""

    rows: int
    columns: int
    takes_turns: bool = False  # each consumer has every other tile, not half of each
    cluster_rows: int = 1
    cluster_columns: int = 1

    @property
    def cluster(self) -> int:
        return self.cluster_rows * self.cluster_columns

    @property
    def sum_registers(self) -> int:
        return self.rows * self.columns // (128 if self.takes_turns else 256)

    def shared_bytes(self, stages: int, outlet_bytes: int) -> int:
        ring = stages * (self.rows + self.columns) * LINE_BYTES
        return _ALIGNMENT + ring + _CONSUMER_WARPS * outlet_bytes + _BARRIER_BYTES


@attrs.frozen
class Inlet:
    """How one operand reaches the ring: by TMA if it has `boxes`, and else by its loader's cp.async."""

    loader: Loader
    boxes: Boxes | None = None
    box: int = 0  # rows or columns in one


@attrs.frozen
class HopperMatmul:
    a: Inlet
    b: Inlet
    results: Results
    output: Boxes | None  # of the only store, if TMA makes it
    tile: WgmmaTile
    stages: int
    outlet_bytes: int  # through which one warp's results leave
    producer_registers: int
    input_registers: int  # in which a consumer may hold the epilogue's inputs through the main loop
    band: int  # rows of clusters that neighbouring clusters sweep together
    most_clusters: int
    streams_output: bool  # it is too large to be worth keeping in L2
    has_heavy_epilogue: bool


def consumer_registers(producer_registers: int) -> int:
    return (_REGISTERS - producer_registers) // 16 * 8


def emit_hopper(plan: HopperMatmul, **fields: Any) -> Launch:
    tile, results = plan.tile, plan.results
    a, b = plan.a.loader.matrix, plan.b.loader.matrix
    problem = Problem(results.written)
    rows, columns = volume(a.outer), volume(b.outer)
    height, width = tile.rows * tile.cluster_rows, tile.columns * tile.cluster_columns
    row_tiles, column_tiles = simplify(ceil_div(rows, height)), simplify(ceil_div(columns, width))
    steps, splits = simplify(ceil_div(volume(a.depth), TILE_DEPTH)), results.split.extent
    tasks = simplify(volume(a.batch) * splits * row_tiles * column_tiles)
    index = index_type(max(bounds(rows)[1] + height, bounds(columns)[1] + width))
    problem.members("using Sum = float;", f"using Index = {index};")
    problem.constants(
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        TAKES_TURNS=tile.takes_turns,
        CLUSTER_ROWS=tile.cluster_rows,
        CLUSTER_COLUMNS=tile.cluster_columns,
        STAGES=plan.stages,
        SPLITS=splits.value,
        BAND=plan.band,
        A_BOX=plan.a.box,
        B_BOX=plan.b.box,
        PRODUCER_REGISTERS=plan.producer_registers,
        CONSUMER_REGISTERS=consumer_registers(plan.producer_registers),
        OUTLET_BYTES=plan.outlet_bytes,
        STORES_BY_TMA=plan.output is not None,
        MAY_HAVE_NO_STEPS=bounds(steps)[0] < splits.value,
        HAS_BORDER=bool(results.borders),
    )
    problem.sizes(rows=rows, columns=columns, row_tiles=row_tiles, column_tiles=column_tiles, steps=steps, tasks=tasks)

    maps = []
    for name, inlet, is_ragged in (
        ("A", plan.a, linear(rows).alignment % height != 0),
        ("B", plan.b, linear(columns).alignment % width != 0),
    ):
        if inlet.boxes is None:
            add_loader(problem, name, inlet.loader, TILE_DEPTH, is_ragged)
        else:
            maps.append(_add_mapped_operand(problem, name, inlet.loader, inlet.boxes, inlet.box, is_ragged))
    if plan.output is None:
        problem.constants(STORE_WIDTH=results.width, STORE_UNROLL=results.unroll)
        add_epilogue(problem, results, plan.a.loader, plan.b.loader)
    else:
        problem.constants(STREAMS_OUTPUT=plan.streams_output, HEAVY_EPILOGUE=plan.has_heavy_epilogue)
        # A thread has a quarter of the tile's columns, and a register has four bytes.
        add_result(problem, results, plan.a.loader, plan.b.loader, plan.input_registers * 16 // tile.columns)
        maps.append(_add_output_corner(problem, plan.output, a, b, results.split))
    with problem.method("void prefetch_maps()", {}) as body:
        if tasks.op != "const" or steps.op != "const":
            body.line("if (tasks() == 0 || steps() == 0) return;  // an empty tensor has no map")
        body.line(*(f"prefetch_map({problem.argument(tensor_map)});" for tensor_map in dict.fromkeys(maps)))

    clusters = tasks
    if results.borders:
        border_blocks = add_parts(problem, results.borders, 32 * _CONSUMER_WARPS, "border")
        problem.sizes(border_blocks=border_blocks)
        clusters = binary("max", tasks, ceil_div(border_blocks, tile.cluster))
    return problem.launch(
        ["hopper_matmul(problem);"],
        threads=THREADS,
        resident=1,
        blocks=simplify(binary("min", clusters, plan.most_clusters) * tile.cluster),
        cluster=tile.cluster,
        shared_bytes=tile.shared_bytes(plan.stages, plan.outlet_bytes),
        headers=("hopper.cuh",),
        **fields,
    )


def _tensor_map(boxes: Boxes, lines: int) -> TensorMap:
    size = dtypes.size_of(boxes.buffer.dtype)
    strides = tuple(simplify(stride * size) for stride in boxes.strides)
    box = (LINE_BYTES // size, lines, 1)[: len(boxes.sizes)]
    return TensorMap(boxes.buffer, const(boxes.start * size), boxes.sizes, strides, box, LINE_BYTES)


def _add_corner(
    problem: Problem, signature: str, names: Mapping[Expr, str], tensor_map: TensorMap, coordinates: Sequence[Expr]
) -> None:
    with problem.method(f"Corner<{len(coordinates)}> {signature}", names) as body:
        body.declare(coordinates)
        texts = [body.value(each) if value_type(each) == "int" else f"int({body.value(each)})" for each in coordinates]
        body.line(f"return {{{problem.argument(tensor_map)}, {{{', '.join(texts)}}}}};")


def _box_axis(name: str, axes: Sequence[Expr], extent: int) -> Expr:
    return axis(name, simplify(ceil_div(volume(axes), extent)))


def _add_mapped_operand(
    problem: Problem, name: str, loader: Loader, boxes: Boxes, extent: int, is_ragged: bool
) -> TensorMap:
    """Add the struct `name` and its `corner` hook."""
    matrix = loader.matrix
    problem.members(
        f"struct {name} {{",
        f"  using Element = {STORED_TYPES[matrix.value.dtype]};",
        f"  static constexpr bool K_MAJOR = {str(loader.k_major).lower()}, RAGGED = {str(is_ragged).lower()};",
        "};",
    )
    batch = axis("batch", volume(matrix.batch))
    box, step = _box_axis("box", matrix.outer, extent), _box_axis("step", matrix.depth, TILE_DEPTH)
    outer, depth, point = box * extent, step * TILE_DEPTH, unflatten(batch, matrix.batch)
    corner = boxes.corner(depth, outer, point) if loader.k_major else boxes.corner(outer, depth, point)
    tensor_map = _tensor_map(boxes, extent if loader.k_major else TILE_DEPTH)
    names = {batch: "batch", box: "box", step: "step"}
    _add_corner(problem, f"corner({name}, int batch, int box, int step)", names, tensor_map, corner)
    return tensor_map


def _add_output_corner(problem: Problem, boxes: Boxes, a: Matrix, b: Matrix, split: Expr) -> TensorMap:
    box_columns = LINE_BYTES // dtypes.size_of(boxes.buffer.dtype)
    batch = axis("batch", volume(a.batch))
    down, across = _box_axis("down", a.outer, OUTPUT_BOX_ROWS), _box_axis("across", b.outer, box_columns)
    corner = boxes.corner(across * box_columns, down * OUTPUT_BOX_ROWS, unflatten(batch, a.batch))
    tensor_map = _tensor_map(boxes, OUTPUT_BOX_ROWS)
    names = {batch: "batch", split: "split", down: "down", across: "across"}
    _add_corner(problem, "output_corner(int batch, int split, int down, int across)", names, tensor_map, corner)
    return tensor_map
