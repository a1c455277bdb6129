"""Checks a launch as the driver would, and runs it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from lightsched.simulator import lockstep, specialised
from lightsched.simulator.counters import Counters, Tally
from lightsched.simulator.faults import SimulatorError
from lightsched.simulator.memory.space import Memory
from lightsched.simulator.ptx.kernel import Kernel
from lightsched.simulator.ptx.program import Program
from lightsched.simulator.threads import Extents, LaunchState

_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_LARGEST_BLOCK = (1024, 1024, 64)
_MOST_THREADS = 1024
_MOST_SHARED_BYTES = 232448  # of any GPU; a target's own limit is the scheduler's to check


def launch(
    program: Program,
    kernel_name: str,
    grid: Sequence[int],
    block: Sequence[int],
    args: Sequence[bytes],
    shared_bytes: int,
    memory: Memory,
    blocks: Iterable[int] | None = None,
    count: bool = False,
    order: int = 0,
    tcgen05_fences: bool = True,
) -> Counters:
    """Runs a kernel, or raises `SimulatorError` at its first fault.

    `args` holds the bytes of each parameter, and `shared_bytes` is the dynamic shared memory. `blocks` picks a
    sample by flat index (x fastest), widened to whole clusters. `count` fills the counters. `order` picks how the
    warpgroups of a warp-specialised kernel take turns. Without `tcgen05_fences`, those fences may be left out, as
    Triton leaves them.
    """
    kernel = program.kernel(kernel_name)
    grid, block = _extents(kernel, "grid", grid, _LARGEST_GRID), _extents(kernel, "block", block, _LARGEST_BLOCK)
    _check_shape(kernel, grid, block, shared_bytes)
    chosen = list(range(math.prod(grid))) if blocks is None else sorted({int(index) for index in blocks})
    if chosen and not 0 <= chosen[0] <= chosen[-1] < math.prod(grid):
        raise _refusal(kernel, f"blocks {chosen[0]} to {chosen[-1]} are not all in the grid {grid}")
    state = LaunchState(kernel, grid, block, _pack(kernel, args), shared_bytes, memory)
    state.tally = Tally() if count else None
    state.demands_tcgen05_fences = tcgen05_fences
    # Inactive lanes compute on garbage, and integers are meant to wrap.
    with np.errstate(all="ignore"):
        if kernel.is_specialised:
            specialised.run_blocks(state, chosen, order)
        else:
            lockstep.run_blocks(state, chosen)
    return state.tally.summarise(state) if state.tally else Counters(blocks=len(state.started))


def _refusal(kernel: Kernel, reason: str) -> SimulatorError:
    return SimulatorError("launch", f"cannot launch {kernel.name}: {reason}")


def _extents(kernel: Kernel, what: str, given: Sequence[int], largest: Extents) -> Extents:
    x, y, z, *_ = (*map(int, given), 1, 1, 1)
    if len(given) > 3 or not all(1 <= extent <= most for extent, most in zip((x, y, z), largest, strict=True)):
        raise _refusal(kernel, f"the {what} {tuple(given)} is not between (1, 1, 1) and {largest}")
    return x, y, z


def _check_shape(kernel: Kernel, grid: Extents, block: Extents, shared_bytes: int) -> None:
    most = min(_MOST_THREADS, math.prod(kernel.largest_block or (_MOST_THREADS,)))
    if math.prod(block) > most:
        raise _refusal(kernel, f"the block {block} has more than {most} threads")
    if kernel.required_block not in (None, block):
        raise _refusal(kernel, f"the block is {block}, but the kernel requires {kernel.required_block}")
    if any(extent % size for extent, size in zip(grid, kernel.cluster, strict=True)):
        raise _refusal(kernel, f"the grid {grid} is not a multiple of the cluster {kernel.cluster}")
    if not 0 <= shared_bytes <= _MOST_SHARED_BYTES - kernel.static_shared_bytes:
        total = f"{kernel.static_shared_bytes} static and {shared_bytes} dynamic bytes"
        raise _refusal(kernel, f"no GPU has {total} of shared memory for a block")


def _pack(kernel: Kernel, args: Sequence[bytes]) -> np.ndarray:
    if len(args) != len(kernel.parameters):
        raise _refusal(kernel, f"it takes {len(kernel.parameters)} arguments, not {len(args)}")
    packed = np.zeros(kernel.parameter_bytes // 32 * 32 + 32, np.uint8)
    for number, (parameter, argument) in enumerate(zip(kernel.parameters, args, strict=True)):
        if len(argument) != parameter.size:
            raise _refusal(kernel, f"argument {number} has {len(argument)} bytes, not {parameter.size}")
        packed[parameter.address : parameter.address + parameter.size] = np.frombuffer(argument, np.uint8)
    return packed
