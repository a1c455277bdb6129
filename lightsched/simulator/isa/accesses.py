"""Loads, stores and cp.async, in every state space."""

from __future__ import annotations

from collections.abc import Iterator

import attrs
import numpy as np

from lightsched.simulator.faults import Fault
from lightsched.simulator.isa.decode import Op, Reader, Step, decodes, no_effect
from lightsched.simulator.memory.shared_memory import item_index
from lightsched.simulator.memory.space import LOCAL_REGION, PARAMETER_REGION, REGION_SHIFT, SHARED_REGION
from lightsched.simulator.ptx.kernel import COMMITS_SLOT
from lightsched.simulator.ptx.syntax import Address, Negated, Operand, Register, Symbol
from lightsched.simulator.threads import Team, ThreadGroup
from lightsched.simulator.values import BOOL, ITEM, S32, U8, U32, U64, UNSIGNED, Mask, Value, both, collapse

_SPACES = {
    **{space: space for space in ("global", "shared", "local", "param")},
    **{"const": "global", "shared::cta": "shared", "param::entry": "param", "param::func": "param"},
}
_WINDOWS = {"shared": SHARED_REGION, "local": LOCAL_REGION, "param": PARAMETER_REGION}
_PREFETCH_SIZES = ("L2::64B", "L2::128B", "L2::256B")
_HINTS = (
    *("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "weak", "volatile", "L2::cache_hint", "L1::no_allocate"),
    *(f"{cache}::evict_{policy}" for cache in ("L1", "L2") for policy in ("normal", "unchanged", "first", "last")),
    *_PREFETCH_SIZES,
)


def load(
    team: Team, space: str, address: Value, mask: Mask, size: int, used: Value = None, is_coherent: bool = True
) -> Value:
    """One item of `size` bytes for each lane. In global memory, only the first `used` need exist."""
    if space == "shared":
        index = team.shared.index(address, mask, size, "load")
        team.order.read(index, mask, size)
        if team.tally:
            team.tally.shared_access(team, index, mask, size, may_pair=True)
        return team.shared.load(index, size)
    if space == "global":
        if team.tally:
            team.tally.global_access(team, address, mask, size, is_store=False)
        return team.launch.globals.load(address, mask, size, team.numbers, used, is_coherent)
    if space == "local":
        return team.local.load(address, mask, size)
    if space == "param":
        index = item_index(address, mask, size, team.launch.kernel.parameter_bytes, "load", "parameter")
        return team.launch.parameters.view(ITEM[size]).take(index)
    result = None
    for part, offset, lanes in _by_space(address, mask):
        items = load(team, part, offset, lanes, size)
        result = items if result is None else np.where(lanes, items, result)
    return result


def store(team: Team, space: str, address: Value, mask: Mask, size: int, items: Value) -> None:
    if space == "shared":
        index = team.shared.index(address, mask, size, "store")
        team.order.write(index, mask, size)
        if team.tally:
            team.tally.shared_access(team, index, mask, size)
        team.shared.store(index, mask, size, items, team.shape)
    elif space == "global":
        if team.tally:
            team.tally.global_access(team, address, mask, size, is_store=True)
        team.launch.globals.store(address, mask, size, team.numbers, items)
    elif space == "local":
        team.local.store(address, mask, size, items)
    elif space == "param":
        raise Fault("read-only", "store to a kernel parameter")
    else:
        for part, offset, lanes in _by_space(address, mask):
            store(team, part, offset, lanes, size, items)


def _by_space(address: Value, mask: Mask) -> Iterator[tuple[str, Value, Mask]]:
    """Sorts generic addresses into their state spaces."""
    region = address >> REGION_SHIFT
    for space, window in _WINDOWS.items():
        lanes = both(mask, region == window)
        if lanes.any():
            yield space, address - (window << REGION_SHIFT), None if lanes.all() else collapse(lanes)
            mask = both(mask, ~lanes)
    if mask is None or mask.any():
        yield "global", address, mask


def shared_address(op: Op, operand: Address, explicit: bool) -> Reader:
    """Reads an operand that must be in shared memory, whether the instruction names that space or is generic."""
    if explicit or isinstance(operand.base, Symbol):
        return op.address(operand, U32)
    generic = op.address(operand, U64)
    return lambda group: generic(group) - (SHARED_REGION << REGION_SHIFT)


def _access(op: Op, address: Address, values: object) -> tuple[str, Reader, tuple, int]:
    """The state space, the address, the value operands and the access size of a load or store."""
    op.ignore(*_HINTS, "v2", "v4", "v8")
    space = _SPACES.get(op.take(*_SPACES) or "", "generic")
    if isinstance(address.base, Symbol):
        space = _SPACES[address.base.space]
    parts = values if isinstance(values, tuple) else (values,)
    narrow = space == "shared" or (isinstance(address.base, Register) and address.base.size == 4)
    return space, op.address(address, U32 if narrow else U64), parts, len(parts) * op.dtype.itemsize


@decodes("ld", "ldu")
def _load(op: Op) -> Step:
    is_coherent = not op.take("nc") and op.instruction.base == "ld"
    space, read_address, parts, size = _access(op, op.operands[1], op.operands[0])
    dtype, slots = op.dtype, [op.slot(part) for part in parts]
    # A register wider than the type gets the value extended.
    width = max(part.size for part in parts if part is not None)
    extended = UNSIGNED[width] if width > dtype.itemsize else None
    dtype = op.bits_dtype if extended is None else dtype
    unused = op.instruction.unused_results
    used = np.int64(size - unused * dtype.itemsize) if unused else None

    def step(group: ThreadGroup) -> None:
        items = load(group.team, space, read_address(group), group.mask, size, used, is_coherent)
        if len(slots) == 1:
            values = items.view(dtype)
            group.registers[slots[0]] = values if extended is None else values.astype(extended)
            return
        columns = np.ascontiguousarray(items).reshape(-1, 1).view(dtype).T.astype(extended or dtype, order="C")
        for slot, values in zip(slots, columns.reshape(-1, *items.shape), strict=True):
            group.registers[slot] = values

    return step


def pack_items(values: list[Value], size: int) -> Value:
    """Interleaves the elements of a vector into one item for each lane."""
    shapes = {value.shape for value in values}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    packed = np.empty((*shape, len(values)), values[0].dtype)
    for position, value in enumerate(values):
        packed[..., position] = value
    return packed.view(ITEM[size])[..., 0]


@decodes("st")
def _store(op: Op) -> Step:
    space, read_address, parts, size = _access(op, op.operands[0], op.operands[1])
    readers = [op.reader(part, op.bits_dtype) for part in parts]

    def step(group: ThreadGroup) -> None:
        values = [read(group) for read in readers]
        items = values[0].view(ITEM[size]) if len(values) == 1 else pack_items(values, size)
        store(group.team, space, read_address(group), group.mask, size, items)

    return step


@decodes("cvta")
def _convert_address(op: Op) -> Step:
    to_space = op.take("to")
    space = "shared" if op.take("shared::cluster") else _SPACES[op.require(*_SPACES)]
    if op.dtype is not U64:
        op.refuse()
    if space == "global":
        return op.compute(lambda address: address, U64)
    window = np.uint64(_WINDOWS[space] << REGION_SHIFT)
    return op.compute((lambda address: address - window) if to_space else (lambda address: address + window), U64)


@decodes("prefetch", "prefetchu")
def _prefetch(op: Op) -> Step:
    op.ignore("global", "local", "param", "const", "L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap")
    return no_effect


@decodes("createpolicy")
def _create_policy(op: Op) -> Step:
    op.ignore("fractional", *_HINTS)
    result = op.slot(op.operands[0])

    def step(group: ThreadGroup) -> None:
        group.registers[result] = np.uint64(0)  # there are no caches for a policy to steer

    return step


@attrs.define
class Copy:
    """A cp.async in flight. Its bytes are in place already, but any access to them is a fault until it lands."""

    index: Value
    mask: Mask
    size: int
    commits: Value  # how many groups each thread had committed before it


@decodes("cp.async")
def _copy_async(op: Op) -> Step:
    level = op.require("ca", "cg")
    op.require("shared", "shared::cta")
    op.require("global")
    operands = op.operands[:-1] if op.take("L2::cache_hint") else op.operands
    op.ignore(*_PREFETCH_SIZES)
    read_target, read_source, size = (
        op.address(operands[0], U32),
        op.address(operands[1], U64),
        op.constant(operands[2]),
    )
    if size not in ((16,) if level == "cg" else (4, 8, 16)):
        op.refuse()
    read_length = _source_length(op, operands[-1], size)

    def step(group: ThreadGroup) -> None:
        team, mask = group.team, group.mask
        index = team.shared.index(read_target(group), mask, size, "cp.async")
        items = _fetch(team, read_source(group), mask, size, read_length(group))
        team.order.write(index, mask, size, in_flight=True)
        if team.tally:
            team.tally.shared_access(team, index, mask, size)
        team.shared.store(index, mask, size, items, team.shape)
        team.copies.append(Copy(index, mask, size, group.registers[COMMITS_SLOT]))

    return step


def _source_length(op: Op, operand: Operand, size: int) -> Reader:
    """The last operand of a cp.async is a byte count, or a predicate that says to ignore the source."""
    if isinstance(operand, Negated) or (isinstance(operand, Register) and operand.size == 1):
        read_ignored = op.reader(operand, BOOL)
        return lambda group: ~read_ignored(group) * np.uint32(size)
    return op.reader(operand, U32)


def _fetch(team: Team, address: Value, mask: Mask, size: int, length: Value) -> Value:
    """Loads the first `length` bytes of each item, and zeros for the rest."""
    whole = length == size
    if whole.all():
        return load(team, "global", address, mask, size)
    zero = np.zeros((), ITEM[size])
    lanes = both(mask, length != 0)
    if not lanes.any():
        return zero
    if not (lanes & ~whole).any():
        return np.where(whole, load(team, "global", address, lanes, size), zero)
    if (too_long := lanes & (length > size)).any():
        raise Fault("out-of-bounds", f"the source size of a {size}-byte cp.async is larger than that", too_long)
    if team.tally:
        team.tally.global_access(team, address, lanes, size, is_store=False)
    items = team.launch.globals.load(address, lanes, size, team.numbers, valid=length.astype(np.int64))
    kept = np.array(items)[..., None].view(U8) * (np.arange(size) < length[..., None])
    return kept.view(ITEM[size])[..., 0]


def _commit(group: ThreadGroup) -> None:
    group.registers[COMMITS_SLOT] = group.registers[COMMITS_SLOT] + S32.type(1)


@decodes("cp.async.commit_group")
def _commit_group(op: Op) -> Step:
    op.hidden_results.append(COMMITS_SLOT)
    return _commit


@decodes("cp.async.wait_group", "cp.async.wait_all")
def _wait_group(op: Op) -> Step:
    # wait_all also covers the copies that are not yet committed.
    allowed = op.constant(op.operands[0]) if op.name.endswith("group") else -1

    def step(group: ThreadGroup) -> None:
        team, limit = group.team, group.registers[COMMITS_SLOT] - allowed
        waiting = []
        for copy in team.copies:
            due = copy.commits < limit
            if due.ndim == 0 and not due:
                waiting.append(copy)
            elif due.ndim == 0 and group.mask is None:
                team.order.land(copy.index, copy.mask, copy.size)
            else:
                due = both(group.mask, due)
                landing, copy.mask = both(copy.mask, due), both(copy.mask, ~due)
                if landing.any():
                    team.order.land(copy.index, collapse(landing), copy.size)
                if copy.mask.any():
                    waiting.append(copy)
        team.copies = waiting

    return step
