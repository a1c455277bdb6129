"""Control-flow analysis: basic blocks, the order to run them in, loops and live registers."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import attrs

from lightsched.simulator.ptx.syntax import Instruction, Register

_JUMPS = frozenset({"bra", "brx", "ret", "exit"})
ALLOCATIONS = ("tcgen05.alloc", "tcgen05.dealloc")  # in a pair, each waits for the peer's
_WAITS = (
    *("bar.sync", "bar.cta.sync", "bar.arrive", "barrier.", "mbarrier.try_wait", "mbarrier.test_wait", "setmaxnreg"),
    *ALLOCATIONS,
)
_WARP_WIDE = (
    *("shfl", "vote", "redux", "elect", "bar", "mma", "ldmatrix", "stmatrix"),
    *("tcgen05.ld", "tcgen05.st", "tcgen05.wait", "tcgen05.relinquish", *ALLOCATIONS),
)
_WARPGROUP_WIDE = ("wgmma", "setmaxnreg")


@attrs.define(eq=False)
class BasicBlock:
    body: list[Instruction]
    jump: Instruction | None
    # The jump's targets, then the block that follows if control can fall through.
    successors: list[BasicBlock] = attrs.Factory(list)
    rank: int = -1  # the lowest rank runs first, which brings diverged threads together again
    together: int = 0  # threads should enter in whole warps (32) or warpgroups (128); 0 if it does not matter
    live: int = 0  # a bit for each slot that is read before it is written, from here on
    # Filled in when a thread first gets here.
    steps: list[Callable[[Any], None]] | None = None
    selector: Callable[[Any], Any] | None = None
    live_slots: list[int] | None = None
    slots_needed: int = 0

    @property
    def instructions(self) -> list[Instruction]:
        return self.body if self.jump is None else [*self.body, self.jump]


def build_blocks(instructions: list[Instruction]) -> tuple[list[BasicBlock], list[set[BasicBlock]]]:
    """The reachable blocks by rank, and the natural loops."""
    starts = {0}
    for position, instruction in enumerate(instructions):
        if instruction.base in _JUMPS or instruction.opcode.startswith(_WAITS):
            starts.add(position + 1)
            starts.update(_targets(instruction))
    edges = sorted(starts)
    at: dict[int, BasicBlock] = {}
    for start, end in itertools.pairwise(edges):
        body = instructions[start:end]
        jump = body.pop() if body[-1].base in _JUMPS else None
        at[start] = BasicBlock(body, jump, together=max(map(_threads_together, body), default=0))
    for block, end in zip(at.values(), edges[1:], strict=True):
        block.successors = [at[position] for position in _targets(block.jump)] if block.jump else []
        if block.jump is None or block.jump.guard is not None:
            block.successors.append(at[end])

    loops = _find_loops(_reverse_postorder(at[0], {}))
    depth: dict[BasicBlock, int] = {}
    for loop in loops:
        for block in loop:
            depth[block] = depth.get(block, 0) + 1
    return _reverse_postorder(at[0], depth), loops


def _threads_together(instruction: Instruction) -> int:
    opcode = instruction.opcode
    return 128 if opcode.startswith(_WARPGROUP_WIDE) else 32 if opcode.startswith(_WARP_WIDE) else 0


def _targets(instruction: Instruction) -> list[int]:
    if instruction.base == "bra":
        return [instruction.operands[0].position]
    return [label.position for label in instruction.operands[1]] if instruction.base == "brx" else []


def _reverse_postorder(entry: BasicBlock, depth: dict[BasicBlock, int]) -> list[BasicBlock]:
    """Ranks the blocks. A loop's exits are searched first, so that they rank after all of its body."""

    def children(block: BasicBlock) -> Any:
        return iter(sorted(block.successors, key=lambda successor: depth.get(successor, 0)))

    order, seen, stack = [], {entry}, [(entry, children(entry))]
    while stack:
        child = next((block for block in stack[-1][1] if block not in seen), None)
        if child is None:
            order.append(stack.pop()[0])
        else:
            seen.add(child)
            stack.append((child, children(child)))
    order.reverse()
    for rank, block in enumerate(order):
        block.rank = rank
    return order


def _find_loops(blocks: list[BasicBlock]) -> list[set[BasicBlock]]:
    predecessors: dict[BasicBlock, list[BasicBlock]] = {block: [] for block in blocks}
    for block in blocks:
        for successor in block.successors:
            predecessors[successor].append(block)
    loops = []
    for header in blocks:
        pending = [latch for latch in predecessors[header] if latch.rank >= header.rank]
        if pending:
            loop = {header}
            while pending:
                block = pending.pop()
                if block not in loop and block.rank > header.rank:
                    loop.add(block)
                    pending += predecessors[block]
            loops.append(loop)
    return loops


def assign_slots(blocks: list[BasicBlock], first_slot: int) -> dict[Register, int]:
    """Gives a slot to each register whose value crosses a block boundary, and sets each block's `live`."""
    slots: dict[Register, int] = {}
    written_in = []
    for block in blocks:
        written: set[Register] = set()
        for instruction in block.instructions:
            for register in instruction.reads:
                if register not in written:
                    block.live |= 1 << slots.setdefault(register, first_slot + len(slots))
            written.update(instruction.writes)
        written_in.append(written)
    survives = [~sum(1 << slots[register] for register in written if register in slots) for written in written_in]
    changed = True
    while changed:
        changed = False
        for block in reversed(blocks):
            live = block.live
            for successor in block.successors:
                live |= successor.live & survives[block.rank]
            if live != block.live:
                block.live, changed = live, True
    return slots


def mark_unused_results(instructions: list[Instruction]) -> None:
    """The compiler may load three neighbours as a vector of four, of which the last can lie past a buffer's end.

    A vector is aligned to its size, so it lies in one page with its first element and cannot fault. If nothing reads
    its last registers, it is as good as the shorter load.
    """
    read = {register for instruction in instructions for register in instruction.reads}
    for instruction in instructions:
        if instruction.opcode.startswith("ld.global") and type(results := instruction.operands[0]) is tuple:
            instruction.unused_results = next((n for n, each in enumerate(reversed(results)) if each in read), 0)


def stored_parameters(instructions: list[Instruction]) -> set[int] | None:
    """The offsets of the parameters that the address of a global store may come from, or None for any.

    Loads from other buffers need no record for the race check.
    """
    sources: dict[Register, list[Instruction]] = {}
    pending: list[Any] = []
    for instruction in instructions:
        for register in instruction.writes:
            sources.setdefault(register, []).append(instruction)
        if instruction.base == "st" and not any(space in instruction.opcode for space in ("shared", "local", "param")):
            pending.append(instruction.operands[0].base)
        elif instruction.opcode.startswith("cp.async.bulk") and ".global.shared" in instruction.opcode:
            return None
    offsets: set[int] = set()
    seen: set[Register] = set()
    while pending:
        register = pending.pop()
        if register in seen or type(register) is not Register or register.size != 8:
            continue
        seen.add(register)
        for source in sources.get(register, ()):
            if source.base != "ld":
                pending += source.reads
                continue
            address = source.operands[1]
            if getattr(address.base, "space", None) != "param":
                return None
            start = address.base.address + address.offset
            offsets.update(range(start, start + 8 * len(source.writes), 8))
    return offsets
