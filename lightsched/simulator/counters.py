"""Counts of what a launch did. They are counts, not times."""

from __future__ import annotations

import collections
from collections.abc import Iterable

import attrs
import numpy as np

from lightsched.simulator.ptx.flow import BasicBlock
from lightsched.simulator.threads import LaunchState, Team, ThreadGroup
from lightsched.simulator.values import WARP, Mask, Value, by_warp

SECTOR_BYTES = 32
_BANKS = 32
_PRODUCTS = ("mma", "wgmma", "tcgen05.mma")


@attrs.define
class Figures:
    """Counts over some part of a kernel. An instruction counts once per warp that issues it."""

    instructions: collections.Counter[str] = attrs.Factory(collections.Counter)  # by opcode, with its modifiers
    load_sectors: int = 0
    load_bytes: int = 0  # distinct bytes that each warp asked for
    store_sectors: int = 0
    store_bytes: int = 0
    shared_wavefronts: int = 0
    bank_conflicts: int = 0  # wavefronts beyond the fewest that the access width allows
    tcgen05_operations: int = 0  # multiplies and adds: the opcode of a tcgen05.mma does not name its shape

    def count(self, *prefixes: str) -> int:
        """Instructions whose opcode starts with one of `prefixes` ("mma", "ld.global"); all with no argument."""
        dotted = tuple(prefix + "." for prefix in prefixes) or ("",)
        return sum(number for opcode, number in self.instructions.items() if (opcode + ".").startswith(dotted))

    @property
    def sector_efficiency(self) -> float:
        """The share of the bytes in touched sectors that was asked for."""
        sectors = self.load_sectors + self.store_sectors
        return (self.load_bytes + self.store_bytes) / (SECTOR_BYTES * sectors) if sectors else 1.0


@attrs.define
class Counters:
    """`main_loop` is the innermost loops that hold a matrix product, or else the loop that issued most instructions."""

    blocks: int = 0
    total: Figures = attrs.Factory(Figures)
    main_loop: Figures = attrs.Factory(Figures)


class Tally:
    """Collects figures by basic block while a launch runs."""

    def __init__(self) -> None:
        self._warps: collections.Counter[BasicBlock] = collections.Counter()
        self._figures: dict[BasicBlock, Figures] = collections.defaultdict(Figures)
        self._current = Figures()

    def enter(self, block: BasicBlock, group: ThreadGroup) -> None:
        active, copies = _active_lanes(group.team, group.mask, np.False_)
        self._warps[block] += int(active.any(axis=1).sum()) * copies
        self._current = self._figures[block]

    def global_access(self, team: Team, address: Value, mask: Mask, size: int, is_store: bool) -> None:
        active, copies = _active_lanes(team, mask, address)
        addresses = _keys(address, active, team)
        nbytes = int(_distinct(addresses)[1].sum()) * size * copies
        self.transfer(int(_distinct(addresses // SECTOR_BYTES)[1].sum()) * copies, nbytes, is_store)

    def transfer(self, sectors: int, nbytes: int, is_store: bool) -> None:
        if is_store:
            self._current.store_sectors += sectors
            self._current.store_bytes += nbytes
        else:
            self._current.load_sectors += sectors
            self._current.load_bytes += nbytes

    def multiply(self, operations: int) -> None:
        self._current.tcgen05_operations += operations

    def shared_access(self, team: Team, index: Value, mask: Mask, size: int, may_pair: bool = False) -> None:
        """A wavefront serves 128 bytes: a warp of 4-byte accesses, half a warp of 8-byte, a quarter of 16-byte.

        A plain load (`may_pair`) serves twice the lanes if neighbouring lanes ask for the same address.
        """
        active, copies = _active_lanes(team, mask, index)
        unit = max(size, 4)
        units = _keys(index * size // unit, active, team)
        lanes = WARP * 4 // unit
        wavefronts, phases = _wavefronts(units, lanes, unit)
        if may_pair and size > 4:
            paired = _neighbours_agree(units, 1) | _neighbours_agree(units, 2)
            paired_wavefronts, paired_phases = _wavefronts(units, 2 * lanes, unit)
            paired &= paired_wavefronts < wavefronts
            wavefronts, phases = (
                np.where(paired, paired_wavefronts, wavefronts),
                np.where(paired, paired_phases, phases),
            )
        self._current.shared_wavefronts += int(wavefronts.sum()) * copies
        self._current.bank_conflicts += int((wavefronts - phases).sum()) * copies

    def summarise(self, launch: LaunchState) -> Counters:
        return Counters(len(launch.started), self._sum(self._warps), self._sum(self._main_loop(launch.kernel.loops)))

    def _main_loop(self, loops: list[set[BasicBlock]]) -> set[BasicBlock]:
        multiplying = {block for block in self._warps if any(item.opcode.startswith(_PRODUCTS) for item in block.body)}
        holders = [loop for loop in loops if loop & multiplying]
        innermost = [loop for loop in holders if not any(other < loop for other in holders)]
        if innermost:
            return set().union(*innermost)

        def issued_outside_inner_loops(loop: set[BasicBlock]) -> int:
            own = loop.difference(*(other for other in loops if other < loop))
            return sum(self._warps[block] * len(block.instructions) for block in own)

        return max(loops, key=issued_outside_inner_loops, default=set())

    def _sum(self, blocks: Iterable[BasicBlock]) -> Figures:
        total = Figures()
        for block in sorted(blocks, key=lambda block: block.rank):
            if self._warps[block]:
                for instruction in block.instructions:
                    total.instructions[instruction.opcode] += self._warps[block]
                for field in attrs.fields(Figures)[1:]:
                    setattr(total, field.name, getattr(total, field.name) + getattr(self._figures[block], field.name))
        return total


def _active_lanes(team: Team, mask: Mask, value: Value) -> tuple[np.ndarray, int]:
    """The mask with a row for each warp that may differ, and how many blocks each row stands for."""
    active = by_warp(np.ones(value.shape, np.bool_) & (np.True_ if mask is None else mask), team.width)
    return active.reshape(-1, WARP), len(team.blocks) // len(active)


def _keys(value: Value, active: np.ndarray, team: Team) -> np.ndarray:
    """`value` by warp and lane, with -1 in inactive lanes."""
    rows = by_warp(value.astype(np.int64), team.width)
    return np.where(active.reshape(-1, *rows.shape[1:]), rows, -1).reshape(-1, WARP)


def _distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row sorted, and a flag on the first of each non-negative value."""
    keys = np.sort(keys, axis=1)
    first = keys >= 0
    first[:, 1:] &= keys[:, 1:] != keys[:, :-1]
    return keys, first


def _wavefronts(units: np.ndarray, lanes: int, unit: int) -> tuple[np.ndarray, np.ndarray]:
    """For each warp, its wavefronts and its phases with an active lane, if a phase has `lanes` lanes."""
    banks = _BANKS * 4 // unit
    keys, first = _distinct(units.reshape(-1, lanes))
    cells = np.arange(len(keys))[:, None] * banks + keys % banks
    depth = np.bincount(cells[first], minlength=len(keys) * banks).reshape(len(units), -1, banks).max(axis=2)
    return depth.sum(axis=1), (depth > 0).sum(axis=1)


def _neighbours_agree(units: np.ndarray, distance: int) -> np.ndarray:
    neighbours = units[:, np.arange(WARP) ^ distance]
    return ((units == neighbours) | (units < 0) | (neighbours < 0)).all(axis=1)
