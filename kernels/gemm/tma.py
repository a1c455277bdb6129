"""The tensor maps of operands and results, and the hooks that say where in them a box lies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lightsched.analysis.index.addresses import unflatten, volume
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.match.operands import Matrix
from lightsched.analysis.tma.boxes import Boxes
from lightsched.analysis.tma.im2col import Windows
from lightsched.analysis.tma.pieces import Pieces
from lightsched.ir import dtypes
from lightsched.ir.expr import Expr, all_of, axis, binary, ceil_div, const, less
from lightsched.kernels.codegen.body import Body
from lightsched.kernels.codegen.problem import Problem
from lightsched.kernels.codegen.syntax import STORED_TYPES, value_type
from lightsched.kernels.gemm.loaders import Loader
from lightsched.plan import Im2col, SymbolicTensorMap

LINE_BYTES = 128  # of every tile in shared memory, and the width of its swizzle
PANEL = 64  # rows or columns in a line of an operand that is not K-major
OUTPUT_BOX_ROWS = 16
GATED_BOX = 32  # columns of one side of a gated epilogue: half of what gemm/warp_epilogue.cuh takes at a time


def _im2col_map(windows: Windows, pixels: int) -> SymbolicTensorMap:
    size, slides = dtypes.size_of(windows.buffer.dtype), windows.slides[::-1]
    strides = tuple(simplify(stride * size) for stride in windows.strides)
    walk = Im2col(*zip(*((slide.lower, slide.upper, slide.step) for slide in slides), strict=True))
    box = LINE_BYTES // size, pixels
    return SymbolicTensorMap(windows.buffer, const(windows.start * size), windows.sizes, strides, box, LINE_BYTES, walk)


def tiled_map(boxes: Boxes, lines: int) -> SymbolicTensorMap:
    size = dtypes.size_of(boxes.buffer.dtype)
    strides = tuple(simplify(stride * size) for stride in boxes.strides)
    box = (LINE_BYTES // size, lines, 1)[: len(boxes.sizes)]
    return SymbolicTensorMap(boxes.buffer, const(boxes.start * size), boxes.sizes, strides, box, LINE_BYTES)


def add_coordinates(
    problem: Problem,
    signature: str,
    names: Mapping[Expr, str],
    tensor_map: SymbolicTensorMap,
    coordinates: Sequence[Expr],
    tap: Sequence[Expr] = (),
) -> SymbolicTensorMap:
    """Add the hook that places a box in the map, or with a `tap` a run of windows."""
    with problem.method(f"{'Windows' if tap else 'TmaCoordinates'}<{len(coordinates)}> {signature}", names) as body:
        body.declare([*coordinates, *tap])
        at = _as_ints(body, coordinates)
        offsets = f", {{{', '.join(f'u16({body.value(each)})' for each in tap)}}}" if tap else ""
        body.line(f"return {{{problem.argument(tensor_map)}, {{{at}}}{offsets}}};")
    return tensor_map


def _as_ints(body: Body, coordinates: Sequence[Expr]) -> str:
    return ", ".join(body.value(e) if value_type(e) == "int" else f"int({body.value(e)})" for e in coordinates)


def _box_axis(name: str, axes: Sequence[Expr], extent: int) -> Expr:
    return axis(name, simplify(ceil_div(volume(axes), extent)))


def add_mapped_operand(
    problem: Problem, name: str, loader: Loader, boxes: Boxes | Windows | Pieces, extent: int, is_ragged: bool
) -> list[SymbolicTensorMap]:
    """Add the struct `name` and its `coordinates` hook."""
    matrix, block_k = loader.matrix, LINE_BYTES // dtypes.size_of(loader.matrix.value.dtype)
    problem.members(
        f"struct {name} {{",
        f"  using Element = {STORED_TYPES[matrix.value.dtype]};",
        f"  static constexpr bool K_MAJOR = {str(loader.k_major).lower()}, RAGGED = {str(is_ragged).lower()};",
        "};",
    )
    batch = axis("batch", volume(matrix.batch))
    box, k_tile = _box_axis("box", matrix.outer, extent), _box_axis("step", matrix.k, block_k)
    outer, k, point = box * extent, k_tile * block_k, unflatten(batch, matrix.batch)
    names = {batch: "batch", box: "box", k_tile: "k_tile"}
    signature = f"coordinates({name}, int batch, int box, int k_tile)"
    if isinstance(boxes, Windows):
        tensor_map = _im2col_map(boxes, extent)
        return [add_coordinates(problem, signature, names, tensor_map, *boxes.coordinates(k, outer, point))]

    def placed(boxes: Boxes, outer: Expr) -> tuple[SymbolicTensorMap, list[Expr]]:
        coordinates = boxes.coordinates(k, outer, point) if loader.k_major else boxes.coordinates(outer, k, point)
        return tiled_map(boxes, extent if loader.k_major else block_k), coordinates

    if isinstance(boxes, Boxes):
        return [add_coordinates(problem, signature, names, *placed(boxes, outer))]
    choices, outer = [], box // len(boxes.sides) * extent
    for member, side in enumerate(boxes.sides):
        is_member = binary("eq", box % len(boxes.sides), member)
        for piece in side:
            is_inside = all_of([is_member, less(outer, piece.start + piece.length)])
            choices.append((simplify(is_inside), *placed(piece.boxes, outer - piece.start)))
    with problem.method(f"TmaCoordinates<{len(choices[0][2])}> {signature}", names) as body:
        for condition, tensor_map, coordinates in choices:
            test = "" if condition is choices[-1][0] else f"if ({body.value(condition)}) "
            body.line(f"{test}return {{{problem.argument(tensor_map)}, {{{_as_ints(body, coordinates)}}}}};")
    return [tensor_map for _, tensor_map, _ in choices]


def add_output_coordinates(problem: Problem, boxes: Boxes, a: Matrix, b: Matrix) -> SymbolicTensorMap:
    box_columns = LINE_BYTES // dtypes.size_of(boxes.buffer.dtype)
    batch = axis("batch", volume(a.batch))
    down, across = _box_axis("down", a.outer, OUTPUT_BOX_ROWS), _box_axis("across", b.outer, box_columns)
    coordinates = boxes.coordinates(across * box_columns, down * OUTPUT_BOX_ROWS, unflatten(batch, a.batch))
    signature = "output_coordinates(int batch, int down, int across)"
    names = {batch: "batch", down: "down", across: "across"}
    return add_coordinates(problem, signature, names, tiled_map(boxes, OUTPUT_BOX_ROWS), coordinates)
