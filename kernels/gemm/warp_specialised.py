"""Fills warp_specialised.cuh: a block's roles, and how they share its registers and its shared memory."""

from __future__ import annotations

from collections.abc import Sequence

from lightsched.kernels.codegen.problem import Problem
from lightsched.plan import SymbolicTensorMap

CONSUMER_WARPS, CORRECTION_WARPS = 8, 4
THREADS = 32 * CONSUMER_WARPS + 128  # with one warpgroup of producers
LEAST_PRODUCER_REGISTERS = 40
SHARED_OVERHEAD = 1024 + 256  # to align the swizzle, and for the barriers


def block_threads(producer_warps: int) -> int:
    return 32 * (CONSUMER_WARPS + producer_warps)


def launch_registers(producer_warps: int) -> int:
    """With which each thread starts."""
    return 65536 // block_threads(producer_warps) // 8 * 8


def consumer_registers(producer: int = LEAST_PRODUCER_REGISTERS, producer_warps: int = 4, correction: int = 0) -> int:
    """`correction` is the registers of a further warpgroup, if there is one."""
    others = producer_warps + CORRECTION_WARPS * (correction > 0)
    taken = producer * producer_warps + correction * CORRECTION_WARPS
    return (launch_registers(others) * (CONSUMER_WARPS + others) - taken) // CONSUMER_WARPS // 8 * 8


def add_roles(
    problem: Problem,
    maps: Sequence[SymbolicTensorMap],
    if_empty: str,
    producer: int = LEAST_PRODUCER_REGISTERS,
    producer_warps: int = 4,
    correction: int = 0,
) -> None:
    """`if_empty` is the condition, if there is one, under which a map's tensor has no elements."""
    problem.constants(
        CONSUMER_WARPS=CONSUMER_WARPS,
        PRODUCER_WARPS=producer_warps,
        PRODUCER_REGISTERS=producer,
        CONSUMER_REGISTERS=consumer_registers(producer, producer_warps, correction),
        CORRECTION_WARPS=CORRECTION_WARPS * (correction > 0),
        CORRECTION_REGISTERS=correction,
    )
    with problem.method("void prefetch_maps()", {}) as body:
        if if_empty:
            body.line(f"if ({if_empty}) return;  // an empty tensor has no map")
        body.line(*(f"prefetch_map({problem.argument(tensor_map)});" for tensor_map in dict.fromkeys(maps)))
