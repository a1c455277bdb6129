"""Choosing which blocks of a launch to simulate. The choice rests on counts, so it is the same on every machine."""

from __future__ import annotations

import re

import numpy as np

from lightsched.runtime.call import CallPlan, Step
from lightsched.runtime.sim import SimulatedCall
from lightsched.simulator import Figures

# Work is counted in thread instructions, of which the simulator runs some tens of millions a second.
_TENSOR_OPERATIONS_PER_INSTRUCTION = 64  # what it multiplies and adds in the time of one of those
_WARP = 32


def tensor_operations(figures: Figures) -> int:
    """The multiplies and adds that tensor-core instructions did."""
    total = figures.tcgen05_operations
    for opcode, warps in figures.instructions.items():
        if shape := re.match(r"(mma|wgmma)\..*\bm(\d+)n(\d+)k(\d+)", opcode):
            sharing = 4 if shape[1] == "wgmma" else 1  # four warps issue one wgmma together
            total += 2 * int(shape[2]) * int(shape[3]) * int(shape[4]) * warps // sharing
    return total


def work_per_block(call: SimulatedCall, step: Step) -> float:
    """Run the first block and one in the middle. The last ones may only write a border."""
    counters = call.launch(step, blocks={0, step.blocks // 2}, count=True)
    work = _WARP * counters.total.count() + tensor_operations(counters.total) / _TENSOR_OPERATIONS_PER_INSTRUCTION
    return max(work / counters.blocks, 1.0)


def sorted_positions(plan: CallPlan) -> set[int]:
    """The buffers that may carry a sort's positions to a later launch.

    A scatter relies on those being distinct, so nothing else can stand in for them.
    """
    made: set[int] = set()
    read: set[int] = set()
    for launch in (step.launch for step in plan.steps):
        carried = made.intersection(launch.buffers).difference(launch.writes)
        if carried or re.search(r"_sort_\d+$", launch.kernel):
            made.update(each for each in launch.writes if plan.routine.buffers[each].dtype.endswith(("int32", "int64")))
        read |= carried
    return read


def spread(blocks: int, count: int, random: np.random.Generator) -> set[int]:
    """One block at random from each of `count` equal stretches of the grid."""
    count = min(count, blocks)
    bounds = [blocks * i // count for i in range(count + 1)]
    return set(map(int, random.integers(bounds[:-1], bounds[1:])))


def ends_and_spread(blocks: int, count: int, random: np.random.Generator) -> set[int]:
    """About `count` blocks: a run at each end of the grid, where ragged tiles and borders are, and a spread."""
    run = min(max(count // 6, 1), blocks)
    return {*range(run), *range(blocks - run, blocks)} | spread(blocks, max(count - 2 * run, 1), random)
