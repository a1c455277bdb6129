"""Instructions that the threads of a warp or block run together: shuffles, votes, barriers."""

from __future__ import annotations

import numpy as np

from lightsched.simulator.faults import Fault
from lightsched.simulator.isa.decode import Op, Reader, Step, decodes, no_effect
from lightsched.simulator.memory.space import REGION_SHIFT
from lightsched.simulator.ptx.syntax import Operand
from lightsched.simulator.threads import ThreadGroup, order_global_memory
from lightsched.simulator.values import BOOL, S32, U32, U64, WARP, Value, both, by_warp, from_warps

_LANES = np.arange(WARP, dtype=S32)
_LANE_BITS = np.uint32(1) << _LANES.astype(U32)
_EVERY_LANE = np.uint32(0xFFFFFFFF)


def _ballot(flags: Value, width: int) -> np.ndarray:
    """Shape (blocks or 1, warps, 1): a bit for each lane whose flag is set."""
    return np.packbits(by_warp(flags, width), axis=2, bitorder="little").view(U32)


def _to_lanes(per_warp: np.ndarray) -> Value:
    return from_warps(np.broadcast_to(per_warp, (*per_warp.shape[:2], WARP)))


def require_whole_warps(group: ThreadGroup) -> None:
    if group.mask is not None:
        active = _ballot(group.mask, group.team.width)
        partial = (active != 0) & (active != _EVERY_LANE)
        if partial.any():
            raise Fault("divergence", "only part of the warp runs this instruction", _to_lanes(partial) & group.mask)


def _members(op: Op, operand: Operand) -> Reader:
    """Reads a member mask, checks that all its live lanes are here, and returns those lanes' bits by warp."""
    read = op.reader(operand, U32)

    def members(group: ThreadGroup) -> Value:
        named, team = read(group), group.team
        if group.mask is None and named.ndim == 0 and named == _EVERY_LANE:
            return named
        mask = np.True_ if group.mask is None else group.mask
        named, active = by_warp(named, team.width), _ballot(mask, team.width)
        alive = _EVERY_LANE if team.alive is None else _ballot(team.alive, team.width)
        for wrong, message in (
            (named & _LANE_BITS == 0, "the thread is not in its own member mask"),
            (named & alive & ~active != 0, "a thread in the member mask does not run this instruction"),
        ):
            if (culprits := from_warps(wrong) & mask).any():
                raise Fault("divergence", message, culprits)
        return named & active

    return members


@decodes("shfl.sync")
def _shuffle(op: Op) -> Step:
    mode = op.require("up", "down", "bfly", "idx")
    targets = op.operands[0] if isinstance(op.operands[0], tuple) else (op.operands[0], None)
    result, in_range_slot = map(op.slot, targets)
    read_value, read_members = op.reader(op.operands[1], U32), _members(op, op.operands[4])
    read_lane, read_bounds = (op.reader(operand, S32) for operand in op.operands[2:4])

    def step(group: ThreadGroup) -> None:
        width, members = group.team.width, read_members(group)
        lane, bounds = (x if x.ndim == 0 else by_warp(x, width) for x in (read_lane(group), read_bounds(group)))
        lane, segment = lane & 31, bounds >> 8 & 31
        last = _LANES & segment | bounds & 31 & ~segment
        if mode == "idx":
            source = _LANES & segment | lane & ~segment
        else:
            source = _LANES - lane if mode == "up" else _LANES + lane if mode == "down" else _LANES ^ lane
        in_range = source >= last if mode == "up" else source <= last
        source = np.where(in_range, source, _LANES)
        if members.ndim:
            absent = both(group.mask, from_warps(members >> source.astype(U32) & 1 == 0))
            if absent.any():
                raise Fault("divergence", "the shuffle reads a lane that does not take part", absent)
        value = read_value(group)
        if value.ndim and source.ndim == 1:
            value = from_warps(by_warp(value, width).take(source, axis=2))
        elif value.ndim:
            value = from_warps(np.take_along_axis(by_warp(value, width), source, axis=2))
        group.registers[result] = value
        if targets[1] is not None:
            group.registers[in_range_slot] = from_warps(in_range | np.zeros((1, width // WARP, 1), BOOL))

    return step


@decodes("vote.sync")
def _vote(op: Op) -> Step:
    mode, result = op.require("all", "any", "uni", "ballot"), op.slot(op.operands[0])
    read_flag, read_members = op.reader(op.operands[1], BOOL), _members(op, op.operands[2])

    def step(group: ThreadGroup) -> None:
        members = read_members(group)
        ayes = _ballot(read_flag(group), group.team.width) & members
        outcome = {"ballot": ayes, "all": ayes == members, "any": ayes != 0, "uni": (ayes == 0) | (ayes == members)}
        group.registers[result] = _to_lanes(outcome[mode])

    return step


_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@decodes("redux.sync")
def _reduce(op: Op) -> Step:
    name, dtype, result = op.require(*_REDUCTIONS), op.dtype, op.slot(op.operands[0])
    read_value, read_members = op.reader(op.operands[1], dtype), _members(op, op.operands[2])
    reduction, magnitudes = _REDUCTIONS[name], op.take("abs")
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        neutral = dtype.type({"min": limits.max, "max": limits.min, "and": limits.max}.get(name, 0))
    elif op.take("NaN"):
        neutral = dtype.type(np.inf if name == "min" else -np.inf)
    else:
        reduction, neutral = np.fmin if name == "min" else np.fmax, dtype.type(np.nan)

    def step(group: ThreadGroup) -> None:
        included = read_members(group)[..., None] & _LANE_BITS != 0
        value = abs(read_value(group)) if magnitudes else read_value(group)
        values = np.where(included, by_warp(value, group.team.width)[:, :, None, :], neutral)
        group.registers[result] = _to_lanes(reduction.reduce(values, axis=3, dtype=dtype))

    return step


@decodes("elect.sync")
def _elect(op: Op) -> Step:
    leader_slot, elected_slot = map(op.slot, op.operands[0])
    read_members = _members(op, op.operands[1])

    def step(group: ThreadGroup) -> None:
        members = read_members(group)
        leader = np.bitwise_count(~members & (members - 1)).astype(U32)
        leader = _to_lanes(leader) if leader.ndim else leader
        group.registers[leader_slot] = leader
        group.registers[elected_slot] = group.team.special("%laneid") == leader

    return step


@decodes("activemask")
def _active_mask(op: Op) -> Step:
    result = op.slot(op.operands[0])

    def step(group: ThreadGroup) -> None:
        mask = group.mask
        group.registers[result] = _EVERY_LANE if mask is None else _to_lanes(_ballot(mask, group.team.width))

    return step


@decodes("bar.warp.sync")
def _sync_warp(op: Op) -> Step:
    read_members = _members(op, op.operands[0])

    def step(group: ThreadGroup) -> None:
        read_members(group)
        group.team.order.sync_warp(group.mask)

    return step


@decodes("bar", "barrier")
def _barrier(op: Op) -> Step:
    op.ignore("cta", "aligned")
    waits = op.require("sync", "arrive") == "sync"
    readers = [op.reader(operand, U32) for operand in op.operands]

    def step(group: ThreadGroup) -> None:
        team = group.team
        if team.launch.kernel.is_specialised:
            team.order.barrier(group, waits, *[read(group) for read in readers])
        elif group.mask is None and len(readers) == 1:
            team.order.sync_block()
            order_global_memory([team])
        else:
            if team.launch.kernel.has_group_barriers:
                team.order.arrive(group.mask, *[read(group) for read in readers])
            group.wait = "barrier"

    return step


@decodes("nanosleep", "griddepcontrol.launch_dependents", "griddepcontrol.wait")
def _timing_only(op: Op) -> Step:
    """Launches never overlap here, and nothing is timed."""
    return no_effect


@decodes("assertfail")
def _assertfail(op: Op) -> Step:
    """The linker makes this of a call of `__assertfail`."""
    read_address = op.reader(op.operands[0], U64)

    def step(group: ThreadGroup) -> None:
        addresses, active = np.broadcast_arrays(read_address(group), True if group.mask is None else group.mask)
        address = int(addresses[active][0])
        text = group.team.launch.kernel.constants[address >> REGION_SHIFT]
        message = text.data[address - text.address :].tobytes().partition(b"\0")[0]
        raise Fault("assert", message.decode(errors="replace"))

    return step


@decodes("trap")
def _trap(op: Op) -> Step:
    def step(group: ThreadGroup) -> None:
        raise Fault("trap", "the kernel trapped")

    return step
