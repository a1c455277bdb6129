"""One entry, ready to run: its basic blocks, its memory layout and its launch bounds."""

from __future__ import annotations

import re

from lightsched.simulator.ptx import flow
from lightsched.simulator.ptx.linker import Linker
from lightsched.simulator.ptx.syntax import Immediate, Instruction

# Hidden per-thread registers: the carry flag, and the number of cp.async groups committed.
CARRY_SLOT, COMMITS_SLOT, HIDDEN_SLOTS = 0, 1, 2

_ASYNCHRONOUS = ("mbarrier", "wgmma", "cp.async.bulk", "cp.async.mbarrier", "setmaxnreg", "mapa", "barrier.cluster")


class Kernel:
    def __init__(self, name: str, linked: Linker, files: dict[int, str]) -> None:
        self.name = name
        self.parameters = linked.parameters
        self.parameter_bytes = linked.parameter_bytes
        self.static_shared_bytes = linked.static_shared_bytes
        self.local_bytes = linked.local_bytes
        self.constants = linked.constants
        self._files = files

        self.required_block = _extents(linked.directives, "reqntid")
        self.largest_block = _extents(linked.directives, "maxntid")
        self.cluster = _extents(linked.directives, "reqnctapercluster") or (1, 1, 1)
        self.resident_blocks = (_extents(linked.directives, "minnctapersm") or (1,))[0]

        flow.mark_unused_results(linked.instructions)
        self.blocks, self.loops = flow.build_blocks(linked.instructions)
        self.slots = flow.assign_slots(self.blocks, HIDDEN_SLOTS)
        self.stored_parameters = flow.stored_parameters(linked.instructions)
        self.uses_tensor_memory = any(instruction.base == "tcgen05" for instruction in linked.instructions)
        self.copies_asynchronously = any(instruction.base == "cp" for instruction in linked.instructions)
        self.has_group_barriers = any(map(_is_group_barrier, linked.instructions))
        # Whether warps synchronise by anything but those, __syncthreads() and __syncwarp().
        self.is_specialised = self.cluster != (1, 1, 1) or any(map(_needs_clocks, linked.instructions))

    def describe(self, instruction: Instruction) -> str:
        """For example "`ld.shared.u32` at k.cu:12, called from k.cu:80"."""
        lines = [f"{self._files.get(file, file)}:{line}" for file, line in instruction.place if line]
        return f"`{instruction.opcode}`" + (" at " + ", called from ".join(lines) if lines else "")


def _extents(directives: str, name: str) -> tuple[int, int, int] | None:
    match = re.search(rf"\.{name}\s+(\d+)(?:\s*,\s*(\d+))?(?:\s*,\s*(\d+))?", directives)
    return (int(match[1]), int(match[2] or 1), int(match[3] or 1)) if match else None


def _is_barrier(instruction: Instruction) -> bool:
    return instruction.base in ("bar", "barrier") and ".warp" not in instruction.opcode


def _is_group_barrier(instruction: Instruction) -> bool:
    return _is_barrier(instruction) and ".sync" in instruction.opcode and len(instruction.operands) == 2


def _needs_clocks(instruction: Instruction) -> bool:
    if instruction.opcode.startswith(_ASYNCHRONOUS) or instruction.base == "tcgen05":
        return True
    if not _is_barrier(instruction) or _is_group_barrier(instruction):
        return False
    number, *count = instruction.operands
    return bool(count) or not isinstance(number, Immediate) or number.text != "0"
