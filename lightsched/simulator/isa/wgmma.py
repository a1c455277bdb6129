"""Warpgroup matrix products."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from lightsched.simulator.cluster import WARPGROUP, Warpgroup
from lightsched.simulator.faults import Fault
from lightsched.simulator.isa.decode import Op, Reader, Step, decodes
from lightsched.simulator.isa.descriptors import K_BYTES, matrix_chunks, read_chunks
from lightsched.simulator.isa.fp8_sums import short_sums
from lightsched.simulator.isa.mma import as_numbers, unpack_fragment
from lightsched.simulator.isa.rounding import FP8
from lightsched.simulator.isa.sync import require_whole_warpgroup
from lightsched.simulator.ptx.syntax import Operand
from lightsched.simulator.threads import ThreadGroup
from lightsched.simulator.values import BOOL, DTYPES, U32, U64, Deferred, Value, reinterpret

_ROWS = 64
_ACCUMULATORS = {"f16": "f32", "bf16": "f32", "tf32": "f32", "e4m3": "f32", "e5m2": "f32", "s8": "s32", "u8": "s32"}


class _Tile:
    """The result of a wgmma. It stays a matrix for as long as only further wgmmas use it."""

    def __init__(self, warpgroup: Warpgroup, matrix: np.ndarray) -> None:
        self._clocks, self._agent = warpgroup.clocks, warpgroup.wgmma_agent
        self.matrix, self.time = matrix, warpgroup.wgmma_commits + 1
        self._registers: np.ndarray | None = None

    @property
    def in_flight(self) -> bool:
        return self._clocks[0, self._agent] < self.time

    def register(self, number: int) -> Value:
        if self._registers is None:
            if self.in_flight:
                raise Fault("wgmma", "an accumulator is read before a wgmma.wait_group covers its wgmma")
            # (warp, upper rows, row, column group, quarter, pair) becomes (register, thread).
            self._registers = self.matrix.reshape(4, 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, WARPGROUP)
        return self._registers[number]


class _Accumulator(Deferred):
    __slots__ = ("number", "tile")

    def __init__(self, tile: _Tile, number: int) -> None:
        self.tile, self.number = tile, number

    def resolve(self) -> Value:
        return self.tile.register(self.number)


def _chained_tile(contents: tuple[Value, ...], warpgroup: Warpgroup) -> _Tile | None:
    """The tile that the registers hold, if they are exactly the result of one earlier wgmma."""
    tile = getattr(contents[0], "tile", None)
    if tile is None or tile.matrix.size != len(contents) * WARPGROUP:
        return None
    if not all(map(operator.is_, contents, warpgroup.last_accumulators or [None])):
        for number, item in enumerate(contents):
            if type(item) is not _Accumulator or item.tile is not tile or item.number != number:
                return None
        warpgroup.last_accumulators = contents
    return tile


def _gather(contents: tuple[Value, ...], dtype: np.dtype) -> np.ndarray:
    registers = np.empty((len(contents), WARPGROUP), dtype)
    for number, item in enumerate(contents):
        registers[number] = reinterpret(item, dtype)
    return registers.reshape(-1, 2, 2, 4, 8, 4).transpose(3, 1, 4, 0, 5, 2).reshape(_ROWS, -1)


def _uniform(value: Value, what: str) -> int:
    if value.ndim and (value != value.flat[0]).any():
        raise Fault("wgmma", f"the threads of the warpgroup disagree on {what}", value != value.flat[0])
    return int(value.flat[0])


def _operand(op: Op, operand: Operand, kind: str, rows: int, k_major: bool) -> Callable[[ThreadGroup], np.ndarray]:
    """Reads A or B as a (rows, k) matrix of float32."""
    if isinstance(operand, tuple):
        readers = [op.reader(register, U32) for register in operand]
        return lambda group: unpack_fragment([read(group) for read in readers], kind, 2, (WARPGROUP,)).reshape(rows, -1)
    read_descriptor = op.reader(operand, U64)

    def read(group: ThreadGroup) -> np.ndarray:
        warpgroup: Warpgroup = group.team.order
        chunks = matrix_chunks(_uniform(read_descriptor(group), "a descriptor"), rows, k_major, DTYPES[kind].itemsize)
        known_to_all, stamp = warpgroup.clocks.min(axis=0), (warpgroup.wgmma_agent, warpgroup.wgmma_commits + 1)
        numbers = as_numbers(read_chunks(warpgroup.block, chunks, "wgmma", known_to_all, *stamp), kind)
        return numbers.reshape(rows, -1) if k_major else numbers.reshape(-1, rows).T

    return read


@decodes("wgmma.mma_async")
def _multiply(op: Op) -> Step:
    op.ignore("sync", "aligned")
    if len(op.types) != 3 or _ACCUMULATORS.get(op.types[1]) != op.types[0]:
        op.refuse()
    result_kind, a_kind, b_kind = op.types
    dtype, depth = DTYPES[result_kind], K_BYTES // DTYPES[a_kind].itemsize
    registers, a, b, scale, *flags = op.operands
    columns = 2 * len(registers)
    op.require(f"m{_ROWS}n{columns}k{depth}")
    saturates = result_kind == "s32" and op.take("satfinite")
    signs, transposes = [op.constant(flag) for flag in flags[:2]], [op.constant(flag) for flag in flags[2:]]
    a_transposed, b_transposed = [0, 0, *transposes][-2:]
    read_a = _operand(op, a, a_kind, _ROWS, not a_transposed)
    read_b = _operand(op, b, b_kind, columns, not b_transposed)
    read_scale: Reader = op.reader(scale, BOOL)
    negated = signs.count(-1) == 1
    slots = [op.slot(register) for register in registers]
    read_contents = operator.itemgetter(*slots)

    def step(group: ThreadGroup) -> None:
        warpgroup = require_whole_warpgroup(group)
        contents = read_contents(group.registers)
        previous = _chained_tile(contents, warpgroup)
        if not warpgroup.wgmma_fenced and (previous is None or isinstance(a, tuple)):
            raise Fault("missing-fence", "other code set this wgmma's registers, with no wgmma.fence since")
        left, right, sums = -read_a(group) if negated else read_a(group), read_b(group).T, None
        if _uniform(read_scale(group), "whether to accumulate"):
            sums = _gather(contents, dtype) if previous is None else previous.matrix
        if a_kind in FP8:
            product = short_sums(left, right, np.zeros((_ROWS, columns), dtype) if sums is None else sums)
        else:
            product = (left @ right).astype(np.int64 if saturates else dtype, copy=False)
            if sums is not None:
                product += sums
        if saturates:
            product = np.clip(product, -(2**31), 2**31 - 1).astype(dtype)
        if previous is not None and previous.in_flight:
            # Nothing may have seen the earlier result, so the registers can go on naming the same tile.
            previous.matrix, previous.time = product, warpgroup.wgmma_commits + 1
            return
        tile = _Tile(warpgroup, product)
        for number, slot in enumerate(slots):
            group.registers[slot] = _Accumulator(tile, number)

    return step


@decodes("wgmma.fence")
def _fence(op: Op) -> Step:
    op.ignore("sync", "aligned")

    def step(group: ThreadGroup) -> None:
        require_whole_warpgroup(group).wgmma_fenced = True

    return step


@decodes("wgmma.commit_group")
def _commit_group(op: Op) -> Step:
    op.ignore("sync", "aligned")

    def step(group: ThreadGroup) -> None:
        require_whole_warpgroup(group).wgmma_commits += 1

    return step


@decodes("wgmma.wait_group")
def _wait_group(op: Op) -> Step:
    op.ignore("sync", "aligned")
    allowed = op.constant(op.operands[0])

    def step(group: ThreadGroup) -> None:
        warpgroup = require_whole_warpgroup(group)
        finished = warpgroup.clocks[:, warpgroup.wgmma_agent]
        np.maximum(finished, warpgroup.wgmma_commits - allowed, out=finished)
        warpgroup.wgmma_fenced = False

    return step
