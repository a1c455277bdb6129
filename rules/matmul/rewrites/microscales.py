"""MXFP8, MXFP4 and NVFP4 operands: as bytes and tiles of scales where tensor cores take those, and else in 16 bits."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.analysis.index.addresses import Region, Store, at, flatten, long_axes, lower, unflatten, volume
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import varies_with_any
from lightsched.analysis.match.contraction import Contraction, narrow
from lightsched.analysis.match.operands import Matrix, masked
from lightsched.analysis.quant.microscaled import Greatest, Microscaled, find_microscaled
from lightsched.integers import ceil_div
from lightsched.ir.dtypes import HALVES
from lightsched.ir.expr import TRUE, ZERO, Buffer, Expr, JoinedBuffer, all_of, axis, cast, const, less
from lightsched.ir.minifloats import TILE_BLOCKS, TILE_BYTES, TILE_ROWS, tiled_offset
from lightsched.kernels.gemm.scale_tiles import ScaleOperands, TiledScales
from lightsched.kernels.gemm.warp_specialised import block_threads
from lightsched.plan import Launch
from lightsched.rules.common.atoms import narrow_atom
from lightsched.rules.common.delegation import preparing
from lightsched.rules.pointwise.regions import plan_regions
from lightsched.target import Target
from lightsched.target.atoms import MmaAtom, atoms_of


@attrs.frozen
class Microscales:
    """What a product of bytes lacks."""

    a: Expr  # over the batch, the rows and `block`
    b: Expr
    block: Expr
    terms: int  # in a block
    may_add_nans: bool  # the function does not mean NaN by the byte 255, as the tensor cores do

    def transposed(self) -> Microscales:
        return attrs.evolve(self, a=self.b, b=self.a)

    def atom(self, product: Contraction, target: Target) -> MmaAtom | None:
        wanted = product.a.dtype, product.b.dtype, self.terms
        return next((atom for atom in atoms_of(target) if (atom.a_type, atom.b_type, atom.scale_block) == wanted), None)


def split_microscales(
    product: Contraction, target: Target, has_row_groups: bool, can_resum: bool
) -> tuple[Contraction, list[Expr], Microscales | None]:
    """The product to make, the factors of its sum, and any scales that its instruction applies."""
    k = axis("k", volume(product.k))
    operands = [at(operand, unflatten(k, product.k)) for operand in (product.a, product.b)]
    left, right = sides = [find_microscaled(operand, k) for operand in operands]
    factors = [factor for side in sides if side for factor in side.factors]
    # A group's rows may start anywhere within a tile of scales.
    may_scale = k.extent.op == "const" and not has_row_groups and target.threads_per_block >= block_threads(8)
    if left and right and may_scale:
        found = _as_bytes(product, k, left.for_tensor_cores(), right.for_tensor_cores(), target)
        if found and (can_resum or not found[1].may_add_nans):
            return found[0], factors, found[1]
    if any(sides):
        for dtype in HALVES:
            a, b = (_in_halves(operand, side, dtype) for operand, side in zip(operands, sides, strict=True))
            if a and b and narrow_atom(a, b, "float32", target):
                return attrs.evolve(product, a=cast(a, "float32"), b=cast(b, "float32"), k=(k,)), factors, None
    return product, [], None


def _in_halves(operand: Expr, side: Microscaled | None, dtype: str) -> Expr | None:
    if side is None:
        return narrow(operand, dtype)
    return side.dequantised(dtype) if dtype in side.exact_types else None


def _as_bytes(
    product: Contraction, k: Expr, left: Microscaled, right: Microscaled, target: Target
) -> tuple[Contraction, Microscales] | None:
    terms, per_byte = k.extent.value, 1 + left.is_fp4
    if left.block != right.block or terms % per_byte or (left.where, right.where) != (TRUE, TRUE):
        return None
    byte, block = axis("k", terms // per_byte), axis("block", ceil_div(terms, left.block))
    raw = attrs.evolve(product, a=left.as_bytes(k, byte), b=right.as_bytes(k, byte), k=(byte,))
    a, b = (at(side.scale, {k: block * left.block}) for side in (left, right))
    scales = Microscales(a, b, block, left.block, {left.greatest, right.greatest} != {Greatest.NAN})
    return (raw, scales) if scales.atom(raw, target) else None


def tile_scales(
    product: Contraction, scales: Microscales, atom: MmaAtom, target: Target
) -> tuple[ScaleOperands, list[Launch]]:
    """The scales where they lie, if that is in tiles, and else the launches that put them so."""
    sides, launches = [], []
    for name, value, outer in ("a", scales.a, product.rows), ("b", scales.b, product.columns):
        matrix = Matrix(lower(value), product.batch, outer, (scales.block,))
        if (tiled := _as_they_lie(matrix)) is None:
            tiled, region = _repacked(matrix, f"tiled scales {name} of {product.stage.outputs[0].name}")
            launches += preparing(plan_regions([region], target), "puts block scales into tiles", "repack")
        sides.append(tiled)
    return ScaleOperands(tuple(sides), atom.k_block_scales), launches


def _as_they_lie(matrix: Matrix) -> TiledScales | None:
    """Only if no tile has padding along K, which could hold NaN."""
    read, (block,) = matrix.value, matrix.k
    tiles, padding = divmod(block.extent.value, TILE_BLOCKS)
    if padding or read.op != "fetch" or read.args[1] is not TRUE or isinstance(read.value, JoinedBuffer):
        return None
    row, pitch = axis("row", volume(matrix.outer)), tiles * TILE_BYTES
    start = simplify(at(read.args[0], unflatten(row, matrix.outer)) - tiled_offset(row, block, const(tiles)))
    if varies_with_any(start, (row, block)) or any(simplify(n % pitch) is not ZERO for n in (start, read.value.size)):
        return None
    return TiledScales(read.value, matrix.batch, simplify(start // pitch), row.extent, tiles)


def _repacked(matrix: Matrix, name: str) -> tuple[TiledScales, Region]:
    rows, (block,) = volume(matrix.outer), matrix.k
    strip = axis("strip", simplify((rows + (TILE_ROWS - 1)) // TILE_ROWS))
    tile = axis("tile", ceil_div(block.extent.value, TILE_BLOCKS))
    line, quarter, within = axis("line", 32), axis("quarter", 4), axis("within", TILE_BLOCKS)
    axes = *matrix.batch, strip, tile, line, quarter, within
    row, position = strip * TILE_ROWS + quarter * 32 + line, tile * TILE_BLOCKS + within
    is_inside = NO_FACTS.remainder(all_of([less(row, rows), less(position, block.extent)]))
    value = masked(at(matrix.value, unflatten(row, matrix.outer) | {block: position}), is_inside)
    buffer = Buffer(name, tuple(each.extent for each in axes), value.dtype)
    first_strip = simplify(_flat(matrix.batch) * strip.extent)
    tiled = TiledScales(buffer, matrix.batch, first_strip, rows, tile.extent.value)
    return tiled, Region(long_axes(axes), (Store(buffer, _flat(axes), value),))


def _flat(axes: Sequence[Expr]) -> Expr:
    return flatten(axes, [each.extent for each in axes])
