"""Products whose sums are in tensor memory. Their shape and types come in a word that ptxas does not check."""

from __future__ import annotations

import functools

import attrs
import numpy as np

from lightsched.simulator.cluster import Block, Warpgroup
from lightsched.simulator.faults import Fault
from lightsched.simulator.isa.bulk import CHUNK
from lightsched.simulator.isa.decode import Op, Step, decodes
from lightsched.simulator.isa.descriptors import K_BYTES, tcgen05_chunks
from lightsched.simulator.isa.mma import apply_scales, as_numbers, scales_per_row
from lightsched.simulator.isa.rounding import narrow, widen
from lightsched.simulator.isa.tcgen05 import blocks_served, by_one_thread, read_shared, takes_pairs
from lightsched.simulator.memory.tensor_memory import split_address
from lightsched.simulator.ptx.syntax import Address
from lightsched.simulator.races.tensor_order import BAND, BANDS, LANES, Operation
from lightsched.simulator.values import BOOL, DTYPES, F32, S32, S64, U8, U16, U32, U64, WARP

_NARROW_FLOATS = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
# By kind, the types that the word's codes stand for. "e2m1x2" is two to a byte; "e2m1" takes the room of a byte.
_OPERAND_TYPES = {
    "f16": {0: "f16", 1: "bf16"},
    "tf32": {2: "tf32"},
    "i8": {0: "u8", 1: "s8"},
    "f8f6f4": _NARROW_FLOATS,
    "mxf8f6f4": _NARROW_FLOATS,
    "mxf4": {1: "e2m1x2"},
    "mxf4nvf4": {1: "e2m1x2"},
}
_SUM_TYPES = {"f16": {0: "f16", 1: "f32"}, "tf32": {1: "f32"}, "i8": {2: "s32"}, "f8f6f4": {0: "f16", 1: "f32"}}
_RESERVED, _RESERVED_IF_SCALED = 1 << 6 | 1 << 23 | 7 << 29, 0b1001011 | 1 << 31


@attrs.frozen
class _Factor:
    type: str
    k_major: bool
    first_scale: int  # the byte within a cell


@attrs.frozen
class _Product:
    m: int
    n: int
    a: _Factor
    b: _Factor
    sum_type: str
    scale_type: str
    negated: bool
    saturates: bool


@functools.lru_cache(maxsize=256)
def _decode_word(word: int, kind: str, blocks: int, scales: int) -> _Product:
    """`scales` is how many each row has in one instruction, or 0."""

    def field(first: int, bits: int = 1) -> int:
        return word >> first & (1 << bits) - 1

    def require(condition: object, complaint: str) -> None:
        if not condition:
            raise Fault("tcgen05", f"the instruction descriptor {word:#010x} of kind::{kind} {complaint}")

    require(not word & (_RESERVED_IF_SCALED if scales else _RESERVED), "has reserved bits set")
    require(not field(0, 3), "asks for sparsity")
    types = [_OPERAND_TYPES[kind].get(field(first, 3), "") for first in (7, 10)]
    require(all(types) and (kind != "f16" or types[0] == types[1]), "has an illegal type of operand")
    if not all(name in DTYPES for name in types):
        raise Fault("unsupported", "the simulator does not model 6-bit floats")
    sum_type = "f32" if scales else _SUM_TYPES[kind].get(field(4, 2), "")
    require(sum_type and (sum_type, types[0]) != ("f16", "bf16"), "has an illegal type of sums")
    require(not (field(13, 2) if kind == "i8" else field(3)), "negates integers or saturates floats")
    a, b = _Factor(types[0], not field(15), field(29, 2)), _Factor(types[1], not field(16), field(4, 2))
    require(all(each.k_major or "e2m1" not in each.type for each in (a, b)), "has fp4 that is not K-major")

    m, n = 16 * field(24, 5), 8 * field(17, 6)
    is_coarse = (not b.k_major and DTYPES[b.type].itemsize == 1) or (kind == "i8" and (blocks == 2 or n > 32))
    heights = (128,) if scales and blocks == 1 else (64 * blocks, 128 * blocks)
    require(m in heights and 0 < n <= 256 and n % (8 * blocks << is_coarse) == 0, f"has the illegal shape {m} x {n}")
    if scales:
        require(a.first_scale % scales == b.first_scale % scales == 0, f"has a scale byte not aligned to {scales}")
        require(field(23) or scales == 4, "has ue4m3 scales, which need blocks of 16")
        if m // blocks != LANES:
            raise Fault("unsupported", "the simulator does not model block scales in a pair with M = 128")
    scale_type = "ue8m0" if field(23) else "ue4m3"
    return _Product(m, n, a, b, sum_type, scale_type, field(13) != field(14), bool(field(3)))


def _from_shared(block: Block, operation: Operation, descriptor: int, factor: _Factor, rows: int) -> np.ndarray:
    """A (rows, k) matrix of float32."""
    chunks = tcgen05_chunks(descriptor, rows, factor.k_major, DTYPES[factor.type].itemsize)
    if factor.type == "e2m1":  # 16 values fill the first half of each chunk
        return as_numbers(read_shared(block, chunks, operation, CHUNK // 2), "e2m1x2").reshape(rows, -1)
    numbers = as_numbers(read_shared(block, chunks, operation), factor.type)
    return numbers.reshape(rows, -1) if factor.k_major else numbers.reshape(-1, rows).T


def _from_tensor_memory(block: Block, operation: Operation, column: int, count: int, bands: slice) -> np.ndarray:
    """Cells by lane and column."""
    memory = block.tensor_memory
    columns = memory.columns(column, count, "a tcgen05.mma operand")
    memory.records.read(operation, columns, bands)
    return np.ascontiguousarray(memory.cells[columns].reshape(count, BANDS, BAND)[:, bands].reshape(count, -1).T)


def _scales(block: Block, operation: Operation, address: int, rows: int, first: int, count: int) -> np.ndarray:
    """Bytes by row. Row r is in column r / 32, and in lane r mod 32 of every quarter."""
    lane, column = split_address(address)
    if lane:
        raise Fault("out-of-bounds", f"scales take all lanes, but start at lane {lane}")
    cells = _from_tensor_memory(block, operation, column, -(-rows // WARP), slice(None))
    quarters = cells.view(U8).reshape(4, WARP, -1, 4).swapaxes(1, 2).reshape(4, -1, 4)[:, :rows, first : first + count]
    if (quarters != quarters[0]).any():
        raise Fault("tcgen05", f"the scales at column {column} are not the same in each quarter of the lanes")
    return quarters[0]


def _bands(address: int, is_half: bool) -> slice:
    """With M = 64, one block uses the first or the second 16 lanes of each quarter."""
    lane = split_address(address)[0]
    if lane not in ((0, BAND) if is_half else (0,)):
        raise Fault("out-of-bounds", f"a matrix of this shape cannot start at lane {lane} of tensor memory")
    return slice(lane // BAND, None, 2) if is_half else slice(None)


def _accumulate(cells: np.ndarray, terms: np.ndarray, product: _Product, adds: bool) -> None:
    if product.negated:
        terms = -terms
    if product.sum_type == "f16":
        cells[...] = narrow(terms + widen(cells.astype(U16), "f16") if adds else terms, "f16")
        return
    sums = cells.view(S32 if product.sum_type == "s32" else F32)
    if not adds:
        sums[...] = terms
    elif product.saturates:
        sums[...] = np.clip(terms.astype(S64) + sums, -(2**31), 2**31 - 1)
    else:
        sums += terms.astype(sums.dtype, copy=False)


@decodes("tcgen05.mma")
def _multiply(op: Op) -> Step:
    paired, kind = takes_pairs(op), op.require(*(f"kind::{kind}" for kind in _OPERAND_TYPES)).removeprefix("kind::")
    scales = scales_per_row(op, kind) if kind.startswith("mx") else 0
    sums, a, b, word, *scale_operands, predicate = op.operands
    if not scales and scale_operands:  # a mask of lanes to leave alone
        mask = scale_operands.pop()
        if scale_operands or not isinstance(mask, tuple):
            op.refuse()
        scale_readers = [op.reader(part, U32) for part in mask]
    else:
        scale_readers = [op.address(operand, U32) for operand in scale_operands]
    a_is_shared = not isinstance(a, Address)

    def issue(warpgroup: Warpgroup, operation: Operation, values: list[int]) -> None:
        address, a_source, b_source, word, adds, *rest = values
        if not scales and any(rest):
            raise Fault("unsupported", "the simulator does not model disabled output lanes")
        blocks = blocks_served(warpgroup, paired, op.name)
        product = _decode_word(word, kind, len(blocks), scales)
        rows, n = product.m // len(blocks), product.n
        is_folded = paired and rows < LANES  # the second half of the columns lies in the second half of the lanes
        bands = _bands(address, rows < LANES and not paired)
        if not a_is_shared and not (product.a.k_major and a_source >> 16 == address >> 16):
            raise Fault("tcgen05", "an A in tensor memory must be K-major, and in the same lanes as the sums")
        halves = [_from_shared(block, operation, b_source, product.b, n // len(blocks)) for block in blocks]
        whole_b = np.concatenate(halves) if paired else halves[0]
        for block in blocks:
            if a_is_shared:
                left = _from_shared(block, operation, a_source, product.a, rows)
            else:
                cells = _from_tensor_memory(block, operation, split_address(a_source)[1], K_BYTES // 4, bands)
                left = as_numbers(cells, product.a.type)
            right = whole_b
            if scales:
                of_a = _scales(block, operation, rest[0], rows, product.a.first_scale, scales)
                of_b = _scales(block, operation, rest[1], n, product.b.first_scale, scales)
                left, right = (
                    apply_scales(left, of_a, product.scale_type),
                    apply_scales(right, of_b, product.scale_type),
                )
            terms = np.hstack([halves[0] @ left[:rows].T, halves[1] @ left[-rows:].T]) if is_folded else right @ left.T
            memory = block.tensor_memory
            columns = memory.columns(split_address(address)[1], len(terms), "tcgen05.mma's sums")
            memory.records.write(operation, columns, bands, address << 20 | product.m << 10 | n, bool(adds))
            cells = memory.cells[columns].reshape(-1, BANDS, BAND)[:, bands]
            _accumulate(cells, terms.reshape(cells.shape), product, bool(adds))
        if warpgroup.team.tally:
            warpgroup.team.tally.multiply(2 * product.m * whole_b.size)

    read_a = op.reader(a, U64) if a_is_shared else op.address(a, U32)
    readers = [op.address(sums, U32), read_a, op.reader(b, U64), op.reader(word, U32), op.reader(predicate, BOOL)]
    return by_one_thread(readers + scale_readers, issue, op.name)
