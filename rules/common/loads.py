"""How a matrix is best read into tiles as it lies, and what that costs."""

from __future__ import annotations

import attrs

from lightsched.analysis.index.addresses import Region
from lightsched.analysis.index.estimates import can_estimate, estimate
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.simplify import conjuncts
from lightsched.analysis.index.vectors import VECTOR_BYTES, contiguous_start, varies, vector_access
from lightsched.analysis.match.operands import Matrix, Piece, stride_along
from lightsched.ir import dtypes
from lightsched.ir.expr import Expr, JoinedBuffer
from lightsched.ir.traverse import loads_in, postorder
from lightsched.kernels.gemm.loaders import Loader, is_look_up
from lightsched.target import Target
from lightsched.target.atoms import MmaAtom

_PROBE_K_BYTES = 64  # any k-tile would do: vector proofs rest on the piece's width alone
_SMALLEST_COPY = 4  # bytes that cp.async can move
_CHOOSING_A_PART = 4  # instructions of an address, for each further part of a joined buffer
_LEAVES = ("const", "axis", "dim", "size", "scalar")


@attrs.frozen
class OperandLoad:
    """A loader, with what one copy costs a thread in the main loop."""

    loader: Loader
    instructions: float
    registers: float
    cache_cycles: float  # that a warp's copy keeps L1 busy
    global_bytes: float  # fetched from L2, per element
    is_scattered: bool = False  # loaded one element at a time, into registers

    @property
    def is_ideal(self) -> bool:
        """Whether no repacking could make the main loop cheaper."""
        loader = self.loader
        is_whole = loader.width * dtypes.size_of(loader.matrix.value.dtype) == VECTOR_BYTES
        is_joined = loader.is_async and isinstance(loader.matrix.value.value, JoinedBuffer)  # a repack would double it
        return loader.is_async and is_whole and (self.instructions < 12 or is_joined)


@attrs.frozen
class Operand:
    """One way to provide an operand."""

    load: OperandLoad
    source: Expr  # the lowered operand as the user wrote it
    repack: Region | None = None  # an earlier launch that stores it in lines which cp.async and TMA can read
    is_constant: bool = False  # then its repack runs once, and costs a call nothing


Layout = tuple[Operand, ...]  # the two that a main loop streams: A and B, or keys and values


def choose_load(matrix: Matrix, atom: MmaAtom, target: Target) -> OperandLoad:
    size = atom.element_bytes
    widest, k = VECTOR_BYTES // size, _PROBE_K_BYTES // size
    fetches = loads_in([matrix.value])
    main = max(fetches, key=lambda fetch: estimate(fetch.value.size), default=None)
    along_k, along_outer = (_stride(main, axes) for axes in (matrix.k, matrix.outer))
    majors = [True] if not atom.can_transpose else [True, False] if along_k <= along_outer else [False, True]

    if target.has("cp.async") and matrix.value.op == "fetch":
        for width in (widest, widest // 2, widest // 4):
            for k_major in majors if width * size >= _SMALLEST_COPY else ():
                stride = along_k if k_major else along_outer
                if width == 1 or stride == 1:
                    piece = matrix.piece(k_major, width, k)
                    value = piece.value
                    if value.op == "fetch" and contiguous_start(value.value, *value.args, piece.lane):  # type: ignore[call-arg]
                        return _async_load(Loader(matrix, k_major, width, True), piece, stride)
    loads = []
    for k_major in majors:
        loader = Loader(matrix, k_major, widest, False)
        loads.append(staged_load(loader, matrix.piece(k_major, widest, k), along_k if k_major else along_outer))
    return min(loads, key=lambda load: load.instructions + 4 * load.cache_cycles)


def _stride(fetch: Expr | None, axes: tuple[Expr, ...]) -> int:
    """Roughly how many elements apart neighbours along `axes` lie; 0 for packed or repeated ones."""
    stride = stride_along(fetch.args[0], axes) if fetch else None
    if stride is None or not can_estimate(stride):
        return 2**31
    return abs(estimate(stride))


def _moving_work(roots: list[Expr], piece: Piece, per_copy: Expr) -> list[Expr]:
    """The operations that each copy repeats at each k-tile."""
    parts = postorder(roots, lambda expr: varies(expr, piece.k_tile))
    return [e for e in parts if e.op not in _LEAVES and varies(e, piece.k_tile) and varies(e, per_copy)]


def _division_cost(shape: list[Expr]) -> int:
    divisors = [expr.args[1] for expr in shape if expr.op in ("floordiv", "floormod")]
    return sum(1 if d.op == "const" and d.value.bit_count() == 1 else 3 if d.op == "const" else 20 for d in divisors)


def _async_load(loader: Loader, piece: Piece, stride: int) -> OperandLoad:
    offset, guard = piece.value.args
    per_copy = piece.outer if loader.k_major else piece.k
    checks = [check for check in conjuncts(guard) if varies(check, piece.k_tile) and varies(check, per_copy)]
    instructions = 3 + len(checks) + 2 * _division_cost(_moving_work([offset, guard], piece, per_copy))
    instructions += _CHOOSING_A_PART * (len(piece.value.value.in_memory) - 1)
    size = dtypes.size_of(piece.value.dtype)
    spread = min(max(stride, 1), 32 // size) if loader.width == 1 else 1
    # Both ends of a constant range test one held sum. A symbolic image's ends need one each, and 64-bit compares.
    symbolic = [check for check in checks if varies(check, piece.outer) and any(s.op == "dim" for s in check.symbols)]
    registers = (1.5 if bounds(offset)[1] < 2**31 else 3) + len(checks) / 2 + len(symbolic)
    return OperandLoad(loader, instructions, registers, max(loader.width * size / 4, 2 * spread), size * spread**0.5)


def staged_load(loader: Loader, piece: Piece, stride: int) -> OperandLoad:
    instructions, registers, cache_cycles, global_bytes = 2.0, 2.0, 4.0, 0.0
    registers += loader.width > 8  # sixteen lanes need room to be put together
    addresses: list[Expr] = []
    for fetch in loads_in([piece.value]):
        if is_look_up(fetch, piece.lane):
            instructions += 4 * loader.width
            cache_cycles += loader.width
            registers += 4
            continue
        size = dtypes.size_of(fetch.dtype)
        access = vector_access(fetch.value, fetch.args[0], fetch.args[1], piece.lane)
        count = access.count if access else loader.width if varies(fetch, piece.lane) else 1
        global_bytes += count * size / loader.width
        if access or count == 1:
            instructions += 3 * max(count * size // VECTOR_BYTES, 1)
            registers += max(count * size / 4, 1)
            cache_cycles += max(count * size / 4, 2)
        else:
            instructions += 3 * count
            registers += count + 4
            cache_cycles += count * (8 if stride <= 2 else 16)
            addresses += fetch.args
    per_lane = postorder([piece.value], lambda expr: expr.op != "fetch" and varies(expr, piece.lane))
    arithmetic = [expr for expr in per_lane if expr.op not in (*_LEAVES, "fetch") and varies(expr, piece.lane)]
    addressing = _moving_work(addresses, piece, piece.lane)
    # About half of the nodes are constants once the lanes are unrolled, or are done on two lanes at once.
    instructions += loader.width * (len(arithmetic) + len(addressing) + _division_cost(addressing)) / 2
    return OperandLoad(loader, instructions, registers, cache_cycles, global_bytes, is_scattered=bool(addresses))
