"""Runs warp-specialised kernels: one cluster at a time, its warpgroups taking turns."""

from __future__ import annotations

import itertools
import random

from lightsched.simulator import executor
from lightsched.simulator.cluster import Cluster, Warpgroup
from lightsched.simulator.faults import SimulatorError
from lightsched.simulator.threads import LaunchState, Team, ThreadGroup, coordinates
from lightsched.simulator.values import WARP, both, by_warp

# How often a failed try_wait is let go on, with nothing changed, before its loop counts as stuck.
_IDLE_POLLS = 16


def run_blocks(launch: LaunchState, blocks: list[int], order: int) -> None:
    """Order 0 runs each warpgroup in turn as far as it can go, 1 does so from the last, and others seed a shuffle."""
    shuffler = random.Random(order) if order not in (0, 1) else None
    for indices in _clusters(launch, blocks):
        cluster = Cluster(launch, indices)
        warpgroups = [warpgroup for block in cluster.blocks for warpgroup in block.warpgroups]
        _run_cluster(cluster, warpgroups[::-1] if order == 1 else warpgroups, shuffler)


def _clusters(launch: LaunchState, blocks: list[int]) -> list[list[int]]:
    """The clusters that hold `blocks`, each as flat block indices by rank."""
    (width, height, _), shape = launch.grid, launch.kernel.cluster
    origins = dict.fromkeys(
        tuple(at - at % size for at, size in zip(coordinates(block, launch.grid), shape, strict=True))
        for block in blocks
    )
    offsets = list(itertools.product(*map(range, shape[::-1])))
    return [[x + dx + width * (y + dy + height * (z + dz)) for dz, dy, dx in offsets] for x, y, z in origins]


def _run_cluster(cluster: Cluster, warpgroups: list[Warpgroup], shuffler: random.Random | None) -> None:
    idle_polls, events = 0, 0
    while True:
        runnable = [warpgroup for warpgroup in warpgroups if _wake(warpgroup.team)]
        if runnable:
            for warpgroup in [shuffler.choice(runnable)] if shuffler else runnable:
                executor.run_ready(warpgroup.team, shuffler.choice((1, 4, 32)) if shuffler else None)
                _notice_exits(warpgroup)
            continue
        teams = [warpgroup.team for warpgroup in warpgroups]
        if not any(team.parked or team.incomplete for team in teams):
            return
        if any(map(_release_whole_warps, teams)):
            continue
        idle_polls, events = idle_polls + 1 if cluster.events == events else 0, cluster.events
        if idle_polls <= _IDLE_POLLS and sum(_wake(team, polls=True) for team in teams):
            continue
        if not any(map(_force_partial_warps, warpgroups)):
            raise _deadlock(teams)


def _wake(team: Team, polls: bool = False) -> bool:
    """Resumes the groups whose wait is over. Returns whether the team can run."""
    for group in [group for group in team.parked if group.wait.is_over() or (polls and group.wait.is_poll)]:
        team.parked.remove(group)
        group.wait.finish()
        executor.resume(group)
    return bool(team.ready)


def _release_whole_warps(team: Team) -> bool:
    """Lets whole warps go ahead of a warp that is still waiting for some of its lanes."""
    for rank, group in team.incomplete.items():
        partial = executor.straddled(group)
        if partial is None:
            team.ready[rank] = team.incomplete.pop(rank)
            return True
        if (whole := both(group.mask, ~partial)).any():
            team.ready[rank] = executor.split(group, whole)
            return True
    return False


def _force_partial_warps(warpgroup: Warpgroup) -> bool:
    """Nobody else is coming. The instructions themselves decide whether part of a warp will do."""
    team = warpgroup.team
    for rank, group in sorted(team.incomplete.items()):
        last = group.block.instructions[-1]
        at_barrier = last.base in ("bar", "barrier") and ".warp" not in last.opcode
        if not at_barrier and (not team.parked or executor.shares_warps(group, team.parked) is None):
            executor.run_block(team.incomplete.pop(rank))
            _notice_exits(warpgroup)
            return True
    return False


def _notice_exits(warpgroup: Warpgroup) -> None:
    team, block = warpgroup.team, warpgroup.block
    if team.alive is None:
        return
    gone = block.live_warps.intersection(warpgroup.agents[~by_warp(team.alive, team.width)[0].any(axis=1)].tolist())
    if not gone:
        return
    block.live_warps -= gone
    block.cluster.events += 1
    for number in list(block.meetings):
        block.update_meeting(number)
    block.cluster.update_meeting()
    if block.live_warps:
        return
    kernel = team.launch.kernel
    if unmet := block.unmet_obligation():
        message = f"{block.name} exits without having waited for {unmet}"
        raise SimulatorError("early-exit", f"{kernel.name}: early-exit: {message}")
    if kernel.uses_tensor_memory and (held := sum(block.tensor_memory.allocations.values())):
        message = f"{block.name} exits with {held} columns that no tcgen05.dealloc has freed"
        raise SimulatorError("tensor-memory", f"{kernel.name}: tensor-memory: {message}")


def _deadlock(teams: list[Team]) -> SimulatorError:
    kernel = teams[0].launch.kernel

    def line(group: ThreadGroup, reason: str) -> str:
        place = kernel.describe(group.block.instructions[-1 if group.wait else 0])
        return f"\n  {group.team.name_thread(group.mask)} waits for {reason} ({place})"

    lines = [line(group, group.wait.describe()) for team in teams for group in team.parked]
    for group in (group for team in teams for group in team.incomplete.values()):
        lines.append(line(group, "the rest of its warp" + ("group" if group.block.together > WARP else "")))
    return SimulatorError("deadlock", f"{kernel.name}: deadlock: no thread can go on" + "".join(lines))
