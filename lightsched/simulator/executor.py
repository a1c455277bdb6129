"""Runs the groups of one team, lowest rank first, splitting them at branches and joining them where they meet."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

import numpy as np

from lightsched.simulator.faults import Fault, SimulatorError

# Importing these modules registers their decoders.
from lightsched.simulator.isa import (  # noqa: F401
    accesses,
    bulk,
    convert,
    floats,
    integers,
    mma,
    sync,
    tcgen05,
    tcgen05_mma,
    warp,
    wgmma,
)
from lightsched.simulator.isa.decode import Op, decode
from lightsched.simulator.ptx.flow import BasicBlock
from lightsched.simulator.ptx.kernel import COMMITS_SLOT, HIDDEN_SLOTS, Kernel
from lightsched.simulator.ptx.syntax import Instruction
from lightsched.simulator.threads import Team, ThreadGroup
from lightsched.simulator.values import BOOL, U32, UNDEFINED, WARP, Mask, blend, both, by_warp, collapse, from_warps

_SINK_SLOT = -1


def located(fault: Fault, group: ThreadGroup, instruction: Instruction) -> SimulatorError:
    team, kernel = group.team, group.team.launch.kernel
    thread = team.name_thread(group.mask if fault.lanes is None else fault.lanes)
    return SimulatorError(
        fault.kind, f"{kernel.name}: {fault.kind}: {fault.message} ({kernel.describe(instruction)}; {thread})"
    )


def run_ready(team: Team, most_blocks: int | None = None) -> None:
    """Runs until every thread of the team has exited, is parked, or waits for the rest of its warp."""
    ready = team.ready
    for _ in itertools.islice(itertools.count(), most_blocks):
        if not ready:
            return
        group = ready.pop(min(ready))
        if group.mask is not None and group.block.together and straddled(group) is not None:
            if group.block.rank in team.incomplete:
                _join(group, team.incomplete[group.block.rank])
            team.incomplete[group.block.rank] = group
        else:
            run_block(group)


def straddled(group: ThreadGroup) -> Mask:
    """The group's lanes whose warp (or warpgroup) has live threads elsewhere, or None if there are none."""
    team = group.team
    elsewhere = both(team.alive, ~group.mask)
    if group.block.together > WARP:
        return group.mask if elsewhere.any() else None
    return _in_warps_of(group, elsewhere)


def shares_warps(group: ThreadGroup, others: list[ThreadGroup]) -> Mask:
    """The group's lanes whose warp has threads in one of `others`, or None if there are none."""
    return _in_warps_of(group, functools.reduce(operator.or_, [other.mask for other in others]))


def _in_warps_of(group: ThreadGroup, lanes: Mask) -> Mask:
    width = group.team.width
    found = by_warp(lanes, width).any(axis=2, keepdims=True) & by_warp(group.mask, width)
    return from_warps(found) if found.any() else None


def run_block(group: ThreadGroup) -> None:
    block, team = group.block, group.team
    if block.steps is None:
        _decode_block(block, team.launch.kernel, group)
    assert block.steps is not None
    missing = block.slots_needed - len(group.registers)
    if missing > 0:
        group.registers += [UNDEFINED] * missing
    if team.tally is not None:
        team.tally.enter(block, group)
    steps = iter(block.steps)
    try:
        for step in steps:
            step(group)
    except Fault as fault:
        raise located(fault, group, block.body[len(block.body) - len(list(steps)) - 1]) from None
    if group.wait is not None:
        team.parked.append(group)
    elif block.selector is not None:
        _branch(group, block)
    elif block.successors:
        send(group, block.successors[0])
    else:
        _retire(group)


def resume(group: ThreadGroup) -> None:
    """Lets a parked group go on. The caller takes it off the team's list."""
    group.wait = None
    send(group, group.block.successors[0])


def send(group: ThreadGroup, block: BasicBlock) -> None:
    team = group.team
    group.block = block
    for waiting in (team.ready, team.incomplete):
        if block.rank in waiting:
            _join(group, waiting.pop(block.rank))
    team.ready[block.rank] = group


def split(group: ThreadGroup, lanes: Mask) -> ThreadGroup:
    """Moves `lanes`, some but not all of the group's, into a new group."""
    part = ThreadGroup(group.team, collapse(lanes), group.registers.copy(), group.block)
    group.mask = collapse(both(group.mask, ~lanes))
    return part


def _join(group: ThreadGroup, other: ThreadGroup) -> None:
    block = group.block
    if block.live_slots is None:
        block.live_slots = [COMMITS_SLOT, *(slot for slot, bit in enumerate(bin(block.live)[:1:-1]) if bit == "1")]
    mine, theirs = group.registers, other.registers
    try:
        for slot in block.live_slots:
            if mine[slot] is not theirs[slot]:
                mine[slot] = blend(group.mask, mine[slot], theirs[slot])
    except Fault as fault:
        raise located(fault, group, block.instructions[0]) from None
    mask = group.mask | other.mask
    group.mask = None if mask.all() else collapse(mask)


def _retire(group: ThreadGroup) -> None:
    team = group.team
    team.alive = np.False_ if group.mask is None else both(team.alive, ~group.mask)
    # The threads that an incomplete group waited for may just have left.
    while team.incomplete:
        _, waiting = team.incomplete.popitem()
        send(waiting, waiting.block)


def _branch(group: ThreadGroup, block: BasicBlock) -> None:
    assert block.selector is not None and block.jump is not None
    choice = block.selector(group)
    if block.jump.base == "bra":
        if choice.ndim == 0:
            send(group, block.successors[0 if choice else 1])
            return
        ways = [(choice, block.successors[0]), (None, block.successors[1])]
    else:
        beyond = both(group.mask, choice >= len(block.successors))
        if beyond.any():
            raise located(Fault("out-of-bounds", "the index is past the list of targets", beyond), group, block.jump)
        ways = [(choice == number, target) for number, target in enumerate(block.successors)]
    for condition, target in ways:
        if condition is None or not both(group.mask, ~condition).any():
            send(group, target)
            return
        lanes = both(group.mask, condition)
        if lanes.any():
            send(split(group, lanes), target)


def _decode_block(block: BasicBlock, kernel: Kernel, group: ThreadGroup) -> None:
    """Registers that do not outlive the block share a few slots, so their arrays are freed while still in cache."""
    instructions = block.instructions
    last_use = {
        register: instruction for instruction in instructions for register in instruction.reads + instruction.writes
    }
    slots: dict[Any, int] = {register: kernel.slots[register] for register in last_use if register in kernel.slots}
    slots[None] = _SINK_SLOT
    next_slot = HIDDEN_SLOTS + len(kernel.slots)
    free: list[int] = []
    steps = []
    for instruction in instructions:
        for register in instruction.writes:
            if register not in slots:
                slots[register] = free.pop() if free else next_slot
                next_slot = max(next_slot, slots[register] + 1)
        try:
            if instruction is not block.jump:
                steps.append(decode(instruction, slots))
            elif instruction.base == "brx":
                block.selector = Op(instruction, "brx", [], slots).reader(instruction.operands[0], U32)
            elif instruction.guard is not None:
                block.selector = Op(instruction, "bra", [], slots).reader(instruction.guard, BOOL)
        except Fault as fault:
            raise located(fault, group, instruction) from None
        for register in dict.fromkeys(instruction.reads + instruction.writes):
            if last_use[register] is instruction and register not in kernel.slots:
                free.append(slots[register])
    block.steps = steps
    block.slots_needed = next_slot + 1  # the last is the sink
