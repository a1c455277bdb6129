"""Fills warp_specialised.cuh: a block's roles, and how they share its registers and its shared memory."""

from __future__ import annotations

from collections.abc import Sequence

from lightsched.kernels.codegen.problem import Problem
from lightsched.plan import SymbolicTensorMap

CONSUMER_WARPS = 8
THREADS = 32 * CONSUMER_WARPS + 128
LAUNCH_REGISTERS = 65536 // THREADS // 8 * 8  # with which each thread starts
LEAST_PRODUCER_REGISTERS = 40
SHARED_OVERHEAD = 1024 + 256  # to align the swizzle, and for the barriers


def consumer_registers(producer: int = LEAST_PRODUCER_REGISTERS) -> int:
    return (THREADS * LAUNCH_REGISTERS - 128 * producer) // (32 * CONSUMER_WARPS) // 8 * 8


def add_roles(
    problem: Problem, maps: Sequence[SymbolicTensorMap], if_empty: str, producer: int = LEAST_PRODUCER_REGISTERS
) -> None:
    """`if_empty` is the condition, if there is one, under which a map's tensor has no elements."""
    consumer = consumer_registers(producer)
    problem.constants(CONSUMER_WARPS=CONSUMER_WARPS, PRODUCER_REGISTERS=producer, CONSUMER_REGISTERS=consumer)
    with problem.method("void prefetch_maps()", {}) as body:
        if if_empty:
            body.line(f"if ({if_empty}) return;  // an empty tensor has no map")
        body.line(*(f"prefetch_map({problem.argument(tensor_map)});" for tensor_map in dict.fromkeys(maps)))
