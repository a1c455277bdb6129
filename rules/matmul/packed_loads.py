"""How the packed main loop fetches quantised weights: as they lie, or reshuffled into words along K."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from lightsched.analysis.index.addresses import Region, Store, at, fetch, flatten, unflatten, volume
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.index.vectors import VECTOR_BYTES, contiguous_start, varies
from lightsched.analysis.match.operands import Matrix, masked
from lightsched.analysis.quant.blocks import BLOCK_CODES, find_blocks
from lightsched.analysis.quant.codes import WORD_BITS, Code
from lightsched.analysis.quant.quantised import Packing, Quantised
from lightsched.ir import dtypes
from lightsched.ir.expr import Buffer, Expr, axis, binary, cast, ceil_div, const, less, reinterpret
from lightsched.ir.traverse import loads_in, postorder
from lightsched.kernels.gemm.loaders import Loader
from lightsched.kernels.gemm.packed import PACKED_K_TILE, TABLE_GROUPS, PackedLoads
from lightsched.rules.common.loads import staged_load

_KEEPS_ZEROS_FINITE = {"add", "sub", "mul", "neg", "abs", "min", "max", "cast", "select", "if", "const", "slot"}


def pads_safely(weights: Quantised) -> bool:
    """Past the end of K the codes and values are zeros, and what the formula makes of them is multiplied by 0."""
    floats = (expr for expr in postorder([weights.formula]) if expr.dtype in dtypes.FLOATS)
    is_whole = linear(weights.codes.k[0].extent).alignment % PACKED_K_TILE == 0
    return is_whole or all(expr.op in _KEEPS_ZEROS_FINITE for expr in floats)


@functools.lru_cache(maxsize=32)
def packed_loads(weights: Quantised, name: str) -> tuple[PackedLoads, Region | None]:
    """The loads, and the reshuffle that must fill the buffer `name` before them, if cp.async cannot do without."""
    shared = tuple(_table_loader(matrix) for _, matrix in weights.shared)
    if weights.packing and (elements := next(_element_loaders(weights.packing), None)):
        return PackedLoads(weights, weights.packing, elements, shared), None
    packing, region = _reshuffled(weights, name)
    return PackedLoads(weights, packing, next(_element_loaders(packing)), shared), region


@functools.lru_cache(maxsize=32)
def block_loads(weights: Quantised) -> PackedLoads | None:
    """The loads of blocks as they lie, for codes that are no words of their own."""
    if linear(weights.codes.k[0].extent).alignment % PACKED_K_TILE or not (blocks := find_blocks(weights)):
        return None
    matrix, line_bytes = blocks.packing.elements, PACKED_K_TILE // BLOCK_CODES * blocks.pitch
    for width in (each for each in (VECTOR_BYTES, 8, 4) if line_bytes % each == 0):
        piece = matrix.piece(True, width, line_bytes)
        if contiguous_start(piece.value.value, piece.value.args[0], piece.value.args[1], piece.lane) is not None:
            shared = () if blocks.values else tuple(_table_loader(each) for _, each in weights.shared)
            return PackedLoads(weights, blocks.packing, Loader(matrix, True, width, True), shared, blocks)
    return None


def _element_loaders(packing: Packing) -> Iterator[Loader]:
    """The widest first. Words lie along their packed axis, or if they are the buffer's elements, along the columns."""
    matrix = packing.elements
    size = dtypes.size_of(matrix.value.dtype)
    majors = [False] if not packing.along_k else [True, False] if size == 4 else [True]
    block_k = PACKED_K_TILE // packing.code.per_word if packing.along_k else PACKED_K_TILE
    for copy_bytes in (VECTOR_BYTES, 8, 4):
        for k_major in majors:
            piece = matrix.piece(k_major, width := copy_bytes // size, block_k)
            if piece.value.op == "fetch" and _is_contiguous(matrix, k_major):
                offset, guard = piece.value.args
                if contiguous_start(piece.value.value, offset, guard, piece.lane) is not None:
                    yield Loader(matrix, k_major, width, True)


def _is_contiguous(matrix: Matrix, k_major: bool) -> bool:
    return linear(matrix.value.args[0]).terms.get((matrix.k if k_major else matrix.outer)[0]) == 1


def _table_loader(matrix: Matrix) -> Loader:
    loaders = (Loader(matrix, k_major, TABLE_GROUPS, False) for k_major in (False, True))
    loads = (staged_load(loader, matrix.piece(loader.k_major, TABLE_GROUPS, TABLE_GROUPS), 1) for loader in loaders)
    is_per_column = not any(varies(read, matrix.k[0]) for read in loads_in([matrix.value]))
    return (next(loads) if is_per_column else min(loads, key=lambda load: load.instructions)).loader


def _reshuffled(weights: Quantised, name: str) -> tuple[Packing, Region]:
    """Lines of whole k-tiles, with neighbours along K in the two halves of a word, so that nothing is paired anew."""
    codes, bits = weights.codes, weights.bits
    (k,), count = codes.k, WORD_BITS // bits
    word = axis("word", simplify(ceil_div(k.extent, PACKED_K_TILE) * (PACKED_K_TILE // count)))
    axes, order = (*codes.batch, *codes.outer, word), (*range(0, count, 2), *range(1, count, 2))
    code = reinterpret(codes.value, "uint8") if codes.value.dtype in dtypes.FP8 else codes.value

    def field(place: int) -> Expr:
        position = word * count + order[place]
        value = masked(at(code, {k: position}), NO_FACTS.remainder(less(position, k.extent)))
        return binary("shl", cast(value, "uint32"), place * bits)

    buffer = Buffer(name, tuple(each.extent for each in axes), "uint32")
    offset = flatten(axes, buffer.shape)
    value = simplify(functools.reduce(functools.partial(binary, "or"), map(field, range(count))))
    elements = Matrix(fetch(buffer, offset), codes.batch, codes.outer, (word,))
    packing = Packing(elements, Code(bits, const(0, "int32"), 0, elements.value, order), along_k=True)
    return packing, Region(axes, (Store(buffer, offset, value),))


def with_zero_rows(loader: Loader, block_m: int) -> Loader:
    """Rows past the last cost no traffic as zeros. Few rows would otherwise be fetched many times over."""
    matrix, rows = loader.matrix, volume(loader.matrix.outer)
    row = axis("row", simplify(ceil_div(rows, block_m) * block_m))
    value = masked(at(matrix.value, unflatten(row, matrix.outer)), NO_FACTS.remainder(less(row, rows)))
    return Loader(Matrix(value, matrix.batch, (row,), matrix.k), True, loader.width, True)
