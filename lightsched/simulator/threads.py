"""The threads of a launch, as the executor and the instructions see them."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from lightsched.integers import round_up
from lightsched.simulator.faults import Fault
from lightsched.simulator.memory.global_access import GlobalAccess
from lightsched.simulator.memory.shared_memory import LocalMemory, SharedMemory
from lightsched.simulator.memory.space import REGION_SHIFT, Memory
from lightsched.simulator.ptx.flow import BasicBlock
from lightsched.simulator.ptx.kernel import COMMITS_SLOT, HIDDEN_SLOTS, Kernel
from lightsched.simulator.values import U32, UNDEFINED, WARP, Mask, Value, collapse, spread

Extents = tuple[int, int, int]


def coordinates(flat: Any, extents: Extents) -> tuple[Any, Any, Any]:
    return flat % extents[0], flat // extents[0] % extents[1], flat // (extents[0] * extents[1])


class LaunchState:
    """What all threads of a launch share."""

    def __init__(
        self, kernel: Kernel, grid: Extents, block: Extents, parameters: np.ndarray, dynamic_bytes: int, memory: Memory
    ) -> None:
        self.kernel = kernel
        self.grid, self.block = grid, block
        self.threads = math.prod(block)
        self.padded_threads = round_up(self.threads, WARP)
        self.parameters = parameters
        self.dynamic_bytes = dynamic_bytes
        self.shared_bytes = kernel.static_shared_bytes + dynamic_bytes
        self.tally: Any = None  # a Tally, if the launch is counted
        self.demands_tcgen05_fences = True
        self.tensor_maps: dict[int, Any] = {}  # decoded, by address
        self.started: list[int] = []  # flat block indices
        self._rounds: list[int] = []  # the same in the order that numbers their threads, and again after barriers
        stored = None
        if kernel.stored_parameters is not None:
            stored = {
                int(parameters[at : at + 8].view(np.uint64)[0]) >> REGION_SHIFT for at in kernel.stored_parameters
            }
        name_thread = functools.partial(_name_numbered_thread, self._rounds, self.padded_threads, grid, block)
        buffers = {**memory.buffers, **kernel.constants}
        self.globals = GlobalAccess(buffers, stored, name_thread, self._rounds, self.padded_threads)

    def start(self, blocks: list[int]) -> np.ndarray:
        self.started += blocks
        return self.number(blocks)

    def number(self, blocks: list[int]) -> np.ndarray:
        """Gives the threads of `blocks` new numbers, from 1 within the launch."""
        first = len(self._rounds) * self.padded_threads + 1
        self._rounds += blocks
        return np.arange(first, first + len(blocks) * self.padded_threads, dtype=U32).reshape(len(blocks), -1)


def _name_thread(block: int, thread: int, grid: Extents, extents: Extents) -> str:
    return f"thread {coordinates(thread, extents)} of block {coordinates(block, grid)}"


def _name_numbered_thread(started: list[int], stride: int, grid: Extents, extents: Extents, number: int) -> str:
    return _name_thread(started[(number - 1) // stride], (number - 1) % stride, grid, extents)


class Team:
    """The threads that lane values range over: a batch of whole blocks, or one warpgroup of one block."""

    def __init__(
        self,
        launch: LaunchState,
        blocks: list[int],
        threads: range,
        numbers: np.ndarray,
        shared: SharedMemory,
        order: Any,
    ) -> None:
        self.launch = launch
        self.blocks = blocks
        self.threads = threads
        self.width = len(threads)
        self.shape: tuple[int, ...] = (len(blocks), self.width) if len(blocks) > 1 else (self.width,)
        self.numbers = numbers.reshape(self.shape)
        self.numbered_at = launch.globals.recorded
        self.shared = shared
        self.order = order  # a BarrierOrder or a Warpgroup: it checks shared accesses and sees barriers
        self.tally = launch.tally
        self.copies: list[Any] = []  # cp.async in flight
        self.fragments: dict[Any, Any] = {}  # mma operands already unpacked
        self.widened: dict[int, Any] = {}  # fma factors already converted
        self._specials: dict[str, Value] = {}

        # By the rank of their next block: groups that can run, and groups that wait for the rest of their warps.
        self.ready: dict[int, ThreadGroup] = {}
        self.incomplete: dict[int, ThreadGroup] = {}
        self.parked: list[ThreadGroup] = []
        self.alive: Mask = None if threads.stop <= launch.threads else np.array(threads) < launch.threads
        registers: list[Any] = [UNDEFINED] * (HIDDEN_SLOTS + len(launch.kernel.slots))
        registers[COMMITS_SLOT] = np.int32(0)
        self.ready[0] = ThreadGroup(self, self.alive, registers, launch.kernel.blocks[0])

    @functools.cached_property
    def local(self) -> LocalMemory:
        return LocalMemory(self.shape, self.launch.kernel.local_bytes)

    def name_thread(self, lanes: Any) -> str:
        """Names the first of `lanes`: a mask or a flat lane number."""
        if not isinstance(lanes, int):
            lanes = 0 if lanes is None else int(spread(np.asarray(lanes), self.shape).argmax())
        row, column = divmod(lanes, self.width)
        return _name_thread(self.blocks[row], self.threads[column], self.launch.grid, self.launch.block)

    def special(self, name: str) -> Value:
        if name not in self._specials:
            value = np.asarray(self._compute_special(name)).astype(U32)
            self._specials[name] = value[()] if value.ndim == 0 else collapse(value)
        return self._specials[name]

    def _compute_special(self, name: str) -> Any:
        launch, cluster = self.launch, self.launch.kernel.cluster
        thread = np.arange(self.threads.start, self.threads.stop)
        block = coordinates(np.array(self.blocks)[:, None], launch.grid)
        base, _, axis = name.partition(".")
        if axis in ("x", "y", "z"):
            i = "xyz".index(axis)
            if base == "%tid":
                return coordinates(thread, launch.block)[i] if launch.block[i] > 1 else 0
            by_axis = {
                "%ntid": launch.block[i],
                "%ctaid": block[i],
                "%nctaid": launch.grid[i],
                "%cluster_ctaid": block[i] % cluster[i],
                "%cluster_nctaid": cluster[i],
                "%clusterid": block[i] // cluster[i],
                "%nclusterid": launch.grid[i] // cluster[i],
            }
            if base in by_axis:
                return by_axis[base]
        x, y, z = (index % extent for index, extent in zip(block, cluster, strict=True))
        own_bit = 1 << thread % WARP
        others = {
            "%laneid": thread % WARP,
            "%warpid": thread // WARP,
            "%lanemask_eq": own_bit,
            "%lanemask_lt": own_bit - 1,
            "%lanemask_le": 2 * own_bit - 1,
            "%lanemask_gt": -2 * own_bit,
            "%lanemask_ge": -own_bit,
            "%cluster_ctarank": x + cluster[0] * (y + cluster[1] * z),
            "%cluster_nctarank": math.prod(cluster),
            "%dynamic_smem_size": launch.dynamic_bytes,
        }
        if name not in others:
            raise Fault("unsupported", f"the simulator does not model {name}")
        return others[name]


def order_global_memory(teams: list[Team]) -> None:
    """All threads of the teams' blocks pass a barrier. If asynchronous copies may cross it, it orders nothing."""
    launch = teams[0].launch
    if teams[0].numbered_at != launch.globals.recorded and not launch.kernel.copies_asynchronously:
        numbers = launch.number(teams[0].blocks)
        for team in teams:
            team.numbers = numbers[:, team.threads.start : team.threads.stop].reshape(team.shape)
            team.numbered_at = launch.globals.recorded


class ThreadGroup:
    """Threads of a team that are at one place in the code.

    Each group has a register file of its own, so instructions need not mask their results: other lanes hold
    garbage. Files are blended, live registers only, when groups meet again.
    """

    __slots__ = ("block", "mask", "registers", "team", "wait")

    def __init__(self, team: Team, mask: Mask, registers: list[Any], block: BasicBlock) -> None:
        self.team = team
        self.mask = mask
        self.registers = registers
        self.block = block
        self.wait: Any = None  # set by the last instruction of a block to park the group there
