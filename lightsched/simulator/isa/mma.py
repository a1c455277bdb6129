"""Warp-level matrix instructions: ldmatrix, stmatrix and mma.sync.

All fragments are made of 8-row pieces, one register each: lane `4 * row + part` holds the `part`th quarter of a row.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from lightsched.simulator.faults import Fault
from lightsched.simulator.isa.accesses import shared_address
from lightsched.simulator.isa.decode import Op, Step, decodes
from lightsched.simulator.isa.fp8_sums import short_sums
from lightsched.simulator.isa.rounding import FP8, narrow, widen
from lightsched.simulator.isa.warp import require_whole_warps
from lightsched.simulator.ptx.syntax import Address, Operand, Register
from lightsched.simulator.threads import ThreadGroup
from lightsched.simulator.values import DTYPES, F32, F64, ITEM, S32, S64, U8, U16, U32, WARP, Mask, Value, both, spread

_ROW_BYTES = 16

# For each input type: the shapes (m, n, k) and the accumulator types.
_FORMS = {
    "f16": ({"m16n8k8", "m16n8k16"}, {"f32", "f16"}),
    "bf16": ({"m16n8k8", "m16n8k16"}, {"f32"}),
    "tf32": ({"m16n8k4", "m16n8k8"}, {"f32"}),
    "s8": ({"m8n8k16", "m16n8k16", "m16n8k32"}, {"s32"}),
    "u8": ({"m8n8k16", "m16n8k16", "m16n8k32"}, {"s32"}),
    "e4m3": ({"m16n8k32"}, {"f32"}),
    "e5m2": ({"m16n8k32"}, {"f32"}),
}
_E2M1_PAIRS = widen(np.arange(256)[:, None] >> np.array([0, 4]) & 15, "e2m1").view(ITEM[8])[:, 0]
# By kind: how many scales a row has in one instruction, for each way to say so.
_SCALE_COUNTS: dict[str, dict[str | None, int]] = {
    "mxf8f6f4": {None: 1, "scale_vec::1X": 1, "block32": 1},
    "mxf4": {None: 2, "scale_vec::2X": 2, "block32": 2},
    "mxf4nvf4": {"scale_vec::2X": 2, "block32": 2, "scale_vec::4X": 4, "block16": 4},
}


def _matrix_rows(op: Op, address: Address, verb: str) -> tuple[int, bool, Callable[[ThreadGroup], tuple[Value, Mask]]]:
    """The number of matrices, whether they are transposed, and a reader of the rows' indices and lanes."""
    op.ignore("sync", "aligned")
    op.require("m8n8")
    if op.type != "b16":
        op.refuse()
    count, transposed = int(op.require("x1", "x2", "x4")[1]), bool(op.take("trans"))
    read_address = shared_address(op, address, bool(op.take("shared", "shared::cta")))

    def rows(group: ThreadGroup) -> tuple[Value, Mask]:
        require_whole_warps(group)
        team = group.team
        mask = group.mask if count == 4 else both(group.mask, team.special("%laneid") < 8 * count)
        index = team.shared.index(read_address(group), mask, _ROW_BYTES, verb)
        if team.tally:
            team.tally.shared_access(team, index, mask, _ROW_BYTES)
        return index, mask

    return count, transposed, rows


def _transpose_pieces(pieces: np.ndarray) -> np.ndarray:
    """Transposes 8x8 matrices of 16-bit elements, each held as 32 words on the last axis."""
    return np.ascontiguousarray(pieces.view(U16).reshape(-1, 8, 8).swapaxes(1, 2)).view(U32).reshape(pieces.shape)


def _as_tuple(operand: Operand) -> tuple[Operand, ...]:
    return operand if isinstance(operand, tuple) else (operand,)


@decodes("ldmatrix")
def _load_matrix(op: Op) -> Step:
    count, transposed, read_rows = _matrix_rows(op, op.operands[1], "ldmatrix")
    slots = [op.slot(register) for register in _as_tuple(op.operands[0])]

    def step(group: ThreadGroup) -> None:
        team = group.team
        index, mask = read_rows(group)
        team.order.read(index, mask, _ROW_BYTES, whole_warp=True)
        rows = spread(team.shared.load(index, _ROW_BYTES), team.shape)
        pieces = np.ascontiguousarray(rows.view(U32).reshape(-1, 4, WARP).swapaxes(0, 1)[:count])
        if transposed:
            pieces = _transpose_pieces(pieces)
        for slot, piece in zip(slots, pieces.reshape(count, *team.shape), strict=True):
            group.registers[slot] = piece

    return step


@decodes("stmatrix")
def _store_matrix(op: Op) -> Step:
    _, transposed, read_rows = _matrix_rows(op, op.operands[0], "stmatrix")
    readers = [op.reader(register, U32) for register in _as_tuple(op.operands[1])]

    def step(group: ThreadGroup) -> None:
        team = group.team
        index, mask = read_rows(group)
        team.order.write(index, mask, _ROW_BYTES, whole_warp=True)
        pieces = np.zeros((team.numbers.size // WARP, 4, WARP), U32)
        for position, read in enumerate(readers):
            pieces[:, position] = spread(read(group), team.shape).reshape(-1, WARP)
        if transposed:
            pieces = _transpose_pieces(pieces)
        team.shared.store(index, mask, _ROW_BYTES, pieces.view(ITEM[_ROW_BYTES]).reshape(team.shape), team.shape)

    return step


def unpack_fragment(registers: list[Value], kind: str, row_pieces: int, shape: tuple[int, ...]) -> np.ndarray:
    """Each warp's matrix as float32, (warps, 8 * row_pieces, k). Registers go down the rows first, then along k."""
    words = np.empty((np.prod(shape) // WARP, row_pieces, 8, len(registers) // row_pieces), ITEM[16])
    for position, register in enumerate(registers):
        quarters = np.ascontiguousarray(spread(register, shape)).view(ITEM[16])
        words[:, position % row_pieces, :, position // row_pieces] = quarters.reshape(-1, 8)
    return as_numbers(words.reshape(len(words), 8 * row_pieces, -1), kind)


def as_numbers(rows: np.ndarray, kind: str) -> np.ndarray:
    """Raw bytes as float32, taking them for elements of the PTX type `kind`."""
    if kind == "tf32":
        return (rows.view(U32) & np.uint32(0xFFFFE000)).view(F32)  # the low mantissa bits are ignored
    if kind == "e2m1x2":  # two to a byte, the first in the low bits
        return _E2M1_PAIRS.take(rows.view(U8)).view(F32)
    if kind == "e2m1":  # one in the middle of each byte
        return widen(rows.view(U8) >> 2 & 15, kind)
    # Sums of 8-bit products stay below 2^24, so float32 is exact for them too.
    return widen(rows.view(DTYPES[kind]), kind).astype(F32, copy=False)


def scales_per_row(op: Op, kind: str) -> int:
    op.require("block_scale")
    return _SCALE_COUNTS[kind].get(op.take(*filter(None, _SCALE_COUNTS[kind]))) or op.refuse()


def apply_scales(matrix: np.ndarray, scales: np.ndarray, kind: str) -> np.ndarray:
    """`scales` has a code for each block of each row. In float64, as one scale alone can overflow float32."""
    return (matrix.reshape(*scales.shape, -1) * widen(scales, kind).astype(F64)[..., None]).reshape(matrix.shape)


def _fragment(op: Op, operand: Operand, kind: str, row_pieces: int, is_b: bool) -> Callable[[ThreadGroup], np.ndarray]:
    """Reads an operand as matrices. A warp tile uses each fragment several times, so the last unpacking is kept."""
    parts = _as_tuple(operand)
    readers = [op.reader(part, U32) for part in parts]
    slots = [op.slot(part) for part in parts if isinstance(part, Register)]
    key = (kind, row_pieces, is_b, *slots) if len(slots) == len(parts) else object()

    def read(group: ThreadGroup) -> np.ndarray:
        contents = [group.registers[slot] for slot in slots]
        known = group.team.fragments.get(key)
        if known is not None and all(map(operator.is_, known[0], contents)):
            return known[1]
        matrix = unpack_fragment([reader(group) for reader in readers], kind, row_pieces, group.team.shape)
        if is_b:
            matrix = np.ascontiguousarray(matrix.swapaxes(1, 2))
        group.team.fragments[key] = contents, matrix
        return matrix

    return read


@decodes("mma.sync")
def _multiply(op: Op) -> Step:
    for modifier in ("aligned", "row", "col"):
        op.require(modifier)
    if kind := op.take(*(f"kind::{kind}" for kind in _SCALE_COUNTS)):
        return _multiply_scaled(op, kind.removeprefix("kind::"))
    if len(op.types) != 4 or op.types[1] not in _FORMS or op.instruction.opcode.count(".row.col") != 1:
        op.refuse()
    result_kind, a_kind, b_kind, addend_kind = op.types
    shapes, accumulators = _FORMS[a_kind]
    row_pieces = 2 if op.require(*shapes).startswith("m16") else 1
    if result_kind not in accumulators or addend_kind != result_kind:
        op.refuse()
    saturates = result_kind == "s32" and op.take("satfinite")
    slots = [op.slot(register) for register in op.operands[0]]
    read_a = _fragment(op, op.operands[1], a_kind, row_pieces, is_b=False)
    read_b = _fragment(op, op.operands[2], b_kind, 1, is_b=True)
    dtype = {"f32": F32, "s32": S32, "f16": U32}[result_kind]
    addends = [op.reader(register, dtype) for register in op.operands[3]]

    def step(group: ThreadGroup) -> None:
        require_whole_warps(group)
        shape = group.team.shape
        product = np.matmul(read_a(group), read_b(group)).reshape(-1, row_pieces, WARP, 2)
        if result_kind == "f16":
            results = [_add_halves(product[:, piece], read(group), shape) for piece, read in enumerate(addends)]
        else:
            totals = product.transpose(1, 3, 0, 2).astype(S64 if saturates else dtype, order="C")
            results = list(totals.reshape(-1, *shape))
            for total, read in zip(results, addends, strict=True):
                total += read(group)
            if saturates:
                results = [np.clip(total, -(2**31), 2**31 - 1).astype(S32) for total in results]
        for slot, total in zip(slots, results, strict=True):
            group.registers[slot] = total

    if a_kind in FP8:
        return _update_sums(op, lambda group, sums: short_sums(read_a(group), read_b(group), sums))
    return step


def _update_sums(op: Op, update: Callable[[ThreadGroup, np.ndarray], np.ndarray]) -> Step:
    """The step of an mma that works on its float32 sums as matrices, (warps, 16, 8)."""
    slots = [op.slot(register) for register in op.operands[0]]
    addends = [op.reader(register, F32) for register in op.operands[3]]

    def step(group: ThreadGroup) -> None:
        require_whole_warps(group)
        shape = group.team.shape
        held = np.stack([spread(read(group), shape) for read in addends]).reshape(2, 2, -1, WARP)
        sums = update(group, held.transpose(2, 0, 3, 1).reshape(-1, 16, 8))
        results = np.ascontiguousarray(sums.reshape(-1, 2, WARP, 2).transpose(1, 3, 0, 2), F32).reshape(-1, *shape)
        for slot, total in zip(slots, results, strict=True):
            group.registers[slot] = total

    return step


def _scaled_fragment(op: Op, kind: str, count: int, is_b: bool) -> Callable[[ThreadGroup], np.ndarray]:
    """A or B times its scales, as (warps, rows, k). The selectors pick the bytes, and the lanes within each quad."""
    row_pieces = 1 if is_b else 2
    read_matrix = _fragment(op, op.operands[1 + is_b], kind, row_pieces, is_b=False)
    read_scales = op.reader(op.operands[4 + 2 * is_b], U32)
    selectors = [op.reader(selector, U16) for selector in op.operands[5 + 2 * is_b]]

    def read(group: ThreadGroup) -> np.ndarray:
        values = [read_selector(group) for read_selector in selectors]
        if any(value.ndim for value in values):
            raise Fault("unsupported", "the simulator does not model scale selectors that vary between threads")
        byte, lane = int(values[0]), int(values[1]) * row_pieces
        if byte % count or byte >= 4 or lane >= 4:
            raise Fault("out-of-bounds", f"the selectors {byte} and {values[1]} are illegal for {count} scale(s) a row")
        quads = np.ascontiguousarray(spread(read_scales(group), group.team.shape)).view(U8).reshape(-1, 8, 4, 4)
        scales = quads[:, :, lane : lane + row_pieces, byte : byte + count].swapaxes(1, 2)
        return apply_scales(read_matrix(group), scales.reshape(len(quads), -1, count), op.type)

    return read


def _multiply_scaled(op: Op, kind: str) -> Step:
    count, is_packed = scales_per_row(op, kind), kind != "mxf8f6f4"
    op.require("m16n8k64" if is_packed else "m16n8k32")
    if len(op.types) != 5 or op.types[0] != "f32":
        op.refuse()
    read_a, read_b = (
        _scaled_fragment(op, op.types[1 + is_b] + "x2" * is_packed, count, is_b) for is_b in (False, True)
    )
    return _update_sums(op, lambda group, sums: sums + read_a(group) @ read_b(group).swapaxes(1, 2))


def _add_halves(pairs: np.ndarray, addend: Value, shape: tuple[int, ...]) -> np.ndarray:
    halves = np.ascontiguousarray(spread(addend, shape)).view(U16).reshape(pairs.shape)
    return np.ascontiguousarray(narrow(pairs + widen(halves, "f16"), "f16")).view(U32).reshape(shape)
