"""Runs a batch of blocks side by side, for kernels that synchronise only by barriers at which all comers wait."""

from __future__ import annotations

from lightsched.simulator import executor
from lightsched.simulator.faults import Fault
from lightsched.simulator.memory.shared_memory import SharedMemory
from lightsched.simulator.races.barrier_order import BarrierOrder
from lightsched.simulator.races.barriers import TORN_WARP
from lightsched.simulator.races.group_order import GroupOrder
from lightsched.simulator.threads import LaunchState, Team, ThreadGroup, order_global_memory
from lightsched.simulator.values import both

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
    order_type = GroupOrder if launch.kernel.has_group_barriers else BarrierOrder
    order = order_type(len(blocks), launch.padded_threads, shared.data.shape[1])
    team = Team(launch, blocks, range(launch.padded_threads), launch.start(blocks), shared, order)
    while True:
        executor.run_ready(team)
        if team.incomplete:
            # Nobody else is coming. The instructions themselves decide whether part of a warp will do.
            executor.run_block(team.incomplete.pop(min(team.incomplete)))
        elif not team.parked:
            return
        elif launch.kernel.has_group_barriers:
            _pass_group_barriers(team)
        else:
            _pass_barrier(team)


def _refuse_torn_warps(parked: list[ThreadGroup]) -> None:
    for group in parked:
        others = [other for other in parked if other.block is not group.block]
        if others and (torn := executor.shares_warps(group, others)) is not None:
            raise executor.located(Fault("deadlock", TORN_WARP, torn), group, group.block.body[-1])


def _pass_barrier(team: Team) -> None:
    """Every thread that has not exited is at a barrier."""
    parked, team.parked = team.parked, []
    _refuse_torn_warps(parked)
    team.order.sync_block()
    order_global_memory([team])
    for group in parked:
        executor.resume(group)


def _pass_group_barriers(team: Team) -> None:
    # A predicate may have let some of the parked warps skip their barrier.
    if _resume_those_not_waiting(team):
        return
    _refuse_torn_warps(team.parked)
    try:
        if team.order.meet(team.alive):
            order_global_memory([team])
    except Fault as fault:
        group = next(group for group in team.parked if both(group.mask, fault.lanes).any())
        raise executor.located(fault, group, group.block.body[-1]) from None
    _resume_those_not_waiting(team)


def _resume_those_not_waiting(team: Team) -> bool:
    waiting, parked, team.parked = team.order.waiting, team.parked, []
    for group in parked:
        if not both(group.mask, waiting).any():
            executor.resume(group)
            continue
        team.parked.append(group)
        if (free := both(group.mask, ~waiting)).any():
            executor.resume(executor.split(group, free))
    return bool(team.ready)
