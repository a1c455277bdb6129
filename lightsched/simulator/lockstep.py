"""Runs a batch of blocks side by side, for kernels that synchronise only by __syncthreads() and __syncwarp()."""

from __future__ import annotations

from lightsched.simulator import executor
from lightsched.simulator.faults import Fault
from lightsched.simulator.memory.shared_memory import SharedMemory
from lightsched.simulator.races.barrier_order import BarrierOrder
from lightsched.simulator.threads import LaunchState, Team, order_global_memory

# Enough lanes to bury the interpreter's cost per instruction, and few enough to stay in cache.
_LANES = 16384
_SHARED_BYTES = 4 << 20


def run_blocks(launch: LaunchState, blocks: list[int]) -> None:
    most = max(1, min(_LANES // launch.padded_threads, _SHARED_BYTES // max(launch.shared_bytes, 1)))
    batches = -(-len(blocks) // most)
    for number in range(batches):
        _run_batch(launch, blocks[number * len(blocks) // batches : (number + 1) * len(blocks) // batches])


def _run_batch(launch: LaunchState, blocks: list[int]) -> None:
    shared = SharedMemory(len(blocks), launch.shared_bytes)
    order = BarrierOrder(len(blocks), launch.padded_threads, shared.data.shape[1])
    team = Team(launch, blocks, range(launch.padded_threads), launch.start(blocks), shared, order)
    while True:
        executor.run_ready(team)
        if team.incomplete:
            # Nobody else is coming. The instructions themselves decide whether part of a warp will do.
            executor.run_block(team.incomplete.pop(min(team.incomplete)))
        elif team.parked:
            _pass_barrier(team)
        else:
            return


def _pass_barrier(team: Team) -> None:
    """Every thread that has not exited is at a barrier."""
    parked, team.parked = team.parked, []
    for group in parked:
        others = [other for other in parked if other.block is not group.block]
        if others and executor.shares_warps(group, others) is not None:
            message = "the threads of one warp wait at different barriers"
            fault = Fault("deadlock", message, executor.shares_warps(group, others))
            raise executor.located(fault, group, group.block.body[-1])
    team.order.sync_block()
    order_global_memory([team])
    for group in parked:
        executor.resume(group)
