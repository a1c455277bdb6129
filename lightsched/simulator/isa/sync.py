"""mbarriers, fences, the cluster barrier and setmaxnreg."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from lightsched.simulator.cluster import WARPGROUP, Block, Warpgroup
from lightsched.simulator.faults import Fault
from lightsched.simulator.isa.accesses import shared_address
from lightsched.simulator.isa.decode import Op, Reader, Step, decodes
from lightsched.simulator.memory.shared_memory import RANK_SHIFT
from lightsched.simulator.ptx.syntax import Address
from lightsched.simulator.races.barriers import Mbarrier, Wait
from lightsched.simulator.threads import ThreadGroup
from lightsched.simulator.values import BOOL, U32, U64, Value, both


def _barrier_address(op: Op, operand: Address) -> tuple[Reader, bool]:
    """A reader of the address, and whether it may be in another block."""
    op.ignore("cta", "cluster")
    space = op.take("shared", "shared::cta", "shared::cluster")
    return shared_address(op, operand, space is not None), space in (None, "shared::cluster")


def _barriers(
    group: ThreadGroup, may_be_remote: bool, address: Value, *values: Value
) -> Iterator[tuple[int, Any, Block, Mbarrier, list[int]]]:
    """For lanes that do alike: their warp, the lanes, the barrier's block, the barrier and the other operands."""
    warpgroup: Warpgroup = group.team.order
    for warp, lanes, (where, *rest) in warpgroup.alike(group.mask, address, *values):
        try:
            block, offset = warpgroup.block.locate(where)
            if block is not warpgroup.block and not may_be_remote:
                raise Fault("mbarrier", "this form cannot reach the mbarrier of another block")
            barrier = block.mbarrier(offset, warpgroup.clocks[warp])
        except Fault as fault:
            raise Fault(fault.kind, fault.message, int(lanes[0])) from None
        yield warp, lanes, block, barrier, rest


@decodes("mbarrier.init")
def _initialise(op: Op) -> Step:
    (read_address, _), read_count = _barrier_address(op, op.operands[0]), op.reader(op.operands[1], U32)

    def step(group: ThreadGroup) -> None:
        warpgroup: Warpgroup = group.team.order
        block, agents = warpgroup.block, warpgroup.block.cluster.agents
        for warp, _, (address, count) in warpgroup.alike(group.mask, read_address(group), read_count(group)):
            offset = block.own_offset(address)
            block.check_range(offset, 8, 8, "mbarrier")
            name = f"the mbarrier at offset {offset} of {block.name}"
            own = int(warpgroup.agents[warp])
            stamp = own, int(warpgroup.clocks[warp, own])
            block.mbarriers[offset] = Mbarrier(name, agents.add(f"a copy on {name}"), count, stamp, agents.new_clocks())

    return step


@decodes("mbarrier.inval")
def _invalidate(op: Op) -> Step:
    read_address, _ = _barrier_address(op, op.operands[0])

    def step(group: ThreadGroup) -> None:
        for _, _, block, barrier, _ in list(_barriers(group, False, read_address(group))):
            block.mbarriers = {offset: other for offset, other in block.mbarriers.items() if other is not barrier}

    return step


@decodes("mbarrier.arrive")
def _arrive(op: Op) -> Step:
    expects, relaxed = op.take("expect_tx"), op.take("release", "relaxed") == "relaxed"
    state, (read_address, may_be_remote) = op.slot(op.operands[0]), _barrier_address(op, op.operands[1])
    readers = [op.reader(operand, U32) for operand in op.operands[2:]]

    def step(group: ThreadGroup) -> None:
        warpgroup: Warpgroup = group.team.order
        phases = np.zeros(group.team.width, U64)
        values = [read(group) for read in readers]
        for warp, lanes, block, barrier, rest in _barriers(group, may_be_remote, read_address(group), *values):
            phases[lanes] = barrier.phase
            clock = warpgroup.release(warp)
            warpgroup.note_arrival(block, warp, clock)
            if relaxed:
                clock = warpgroup.fenced_clocks[warp]
            if expects:
                barrier.expect(rest[0] * len(lanes))
            barrier.arrive(len(lanes) * (rest[0] if rest and not expects else 1), clock)
        group.registers[state] = phases

    return step


@decodes("mbarrier.expect_tx")
def _expect(op: Op) -> Step:
    op.ignore("relaxed")
    (read_address, may_be_remote), read_bytes = _barrier_address(op, op.operands[0]), op.reader(op.operands[1], U32)

    def step(group: ThreadGroup) -> None:
        for _, lanes, _, barrier, (nbytes,) in _barriers(group, may_be_remote, read_address(group), read_bytes(group)):
            barrier.expect(nbytes * len(lanes))

    return step


@decodes("mbarrier.try_wait", "mbarrier.test_wait")
def _try_wait(op: Op) -> Step:
    op.ignore("acquire")
    # The state that an arrival returns is its phase, so both forms come down to a parity.
    read_phase = op.reader(op.operands[2], U32 if op.take("parity") else U64)
    result, (read_address, _) = op.slot(op.operands[0]), _barrier_address(op, op.operands[1])

    def step(group: ThreadGroup) -> None:
        clocks = group.team.order.clocks
        passed, failures = [], []
        for warp, lanes, _, barrier, (phase,) in _barriers(group, False, read_address(group), read_phase(group)):
            if barrier.try_wait(phase % 2, clocks[warp]):
                passed.append(lanes)
            else:
                failures.append((barrier, barrier.phase))
        if passed and failures:
            group.registers[result] = np.zeros(group.team.width, BOOL)
            group.registers[result][np.concatenate(passed)] = True
            return
        group.registers[result] = np.bool_(not failures)
        if failures:
            group.wait = Wait(
                lambda: any(barrier.phase != phase for barrier, phase in failures),
                failures[0][0].describe,
                is_poll=True,
            )

    return step


@decodes("cp.async.mbarrier.arrive")
def _arrive_after_copies(op: Op) -> Step:
    """Without .noinc the pending count is raised first, so the arrival only holds the phase open for the copies."""
    counts, (read_address, _) = op.take("noinc"), _barrier_address(op, op.operands[0])

    def step(group: ThreadGroup) -> None:
        team = group.team
        arrivals: dict[Mbarrier, list[np.ndarray]] = {}
        for _, lanes, _, barrier, _ in _barriers(group, False, read_address(group)):
            arrivals.setdefault(barrier, []).append(lanes)
        for barrier, parts in arrivals.items():
            arriving = np.zeros(team.width, BOOL)
            arriving[np.concatenate(parts)] = True
            for copy in team.copies:
                landing, copy.mask = both(copy.mask, arriving), both(copy.mask, ~arriving)
                if landing.any():
                    team.order.land(copy.index, landing, copy.size, barrier)
            team.copies = [copy for copy in team.copies if copy.mask.any()]
            team.order.block.cluster.events += 1
            if counts:
                barrier.arrive(int(arriving.sum()), None)

    return step


@decodes("mapa")
def _map_address(op: Op) -> Step:
    op.ignore("shared::cluster")
    dtype = op.bits_dtype
    rank_bits = dtype.type(0xFF << RANK_SHIFT)
    return op.compute(lambda address, rank: address & ~rank_bits | rank.astype(dtype) << RANK_SHIFT, dtype, U32)


@decodes("membar", "fence")
def _fence(op: Op) -> Step:
    proxy = bool(op.take("proxy"))
    if proxy:
        op.require("async")
        proxy = op.take("global", "shared::cta", "shared::cluster") != "global"
    op.ignore("cta", "gl", "sys", "gpu", "cluster", "sc", "acq_rel", "acquire", "release", "mbarrier_init")

    def step(group: ThreadGroup) -> None:
        # Between barriers alone, a fence orders nothing that the race checks would otherwise refuse.
        if group.team.launch.kernel.is_specialised:
            group.team.order.fence(group.mask, proxy)

    return step


@decodes("barrier.cluster.arrive")
def _cluster_arrive(op: Op) -> Step:
    op.ignore("aligned")
    relaxed = op.take("release", "relaxed") == "relaxed"

    def step(group: ThreadGroup) -> None:
        warpgroup: Warpgroup = group.team.order
        cluster = warpgroup.block.cluster
        for warp in warpgroup.warps(group.mask):
            if warp in warpgroup.cluster_meetings:
                raise Fault("barrier", "the warp arrives at the cluster barrier twice with no wait between")
            agent, clock = int(warpgroup.agents[warp]), warpgroup.release(warp)
            warpgroup.cluster_meetings[warp] = cluster.meeting
            cluster.meeting.arrive(agent, warpgroup.fenced_clocks[warp] if relaxed else clock)
            cluster.update_meeting()

    return step


@decodes("barrier.cluster.wait")
def _cluster_wait(op: Op) -> Step:
    op.ignore("aligned", "acquire")

    def step(group: ThreadGroup) -> None:
        warpgroup: Warpgroup = group.team.order
        warps = warpgroup.warps(group.mask)
        if not all(warp in warpgroup.cluster_meetings for warp in warps):
            raise Fault("deadlock", "the warp waits at the cluster barrier without having arrived")
        warpgroup.attend(group, {warp: warpgroup.cluster_meetings.pop(warp) for warp in warps})

    return step


def require_whole_warpgroup(group: ThreadGroup) -> Warpgroup:
    if group.mask is not None or group.team.width != WARPGROUP:
        raise Fault("divergence", "only part of a warpgroup runs this instruction")
    return group.team.order


@decodes("setmaxnreg")
def _set_register_count(op: Op) -> Step:
    op.ignore("sync", "aligned")
    op.require("inc", "dec")
    wanted = op.constant(op.operands[0])

    def step(group: ThreadGroup) -> None:
        warpgroup = require_whole_warpgroup(group)
        block, more = warpgroup.block, wanted - warpgroup.registers_per_thread

        def finish() -> None:
            block.free_registers -= more
            warpgroup.registers_per_thread = wanted

        group.wait = Wait(
            lambda: block.free_registers >= more,
            lambda: f"{more} more registers per thread, where {block.free_registers} are free",
            finish,
        )

    return step
