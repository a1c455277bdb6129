"""A function after scheduling: named kernels and their launches, in order."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from lightsched import workspace
from lightsched.analysis.index.estimates import count_elements, estimate
from lightsched.ir import dtypes
from lightsched.ir.expr import ZERO, Buffer, Expr
from lightsched.ir.function import Function
from lightsched.kernels.source import Kernel
from lightsched.plan import Launch
from lightsched.target import Target
from lightsched.target.roofline import launch_seconds


@attrs.frozen
class ScheduledLaunch:
    kernel: Kernel
    launch: Launch
    rule: str
    stages: tuple[str, ...]
    declined: tuple[tuple[str, str], ...]  # (rule, reason)
    copies: Buffer | None = None  # the version that it copies, for a patch to change
    unless_in_place: str | None = None  # a parameter: this copy is skipped when its input is its output too
    guests: tuple[ScheduledLaunch, ...] = ()  # the launches that share this one, as their rules planned them

    def runs_at(self, dims: Mapping[str, int]) -> bool:
        """In a call that passes each parameter which it updates as its own output."""
        is_wanted = self.unless_in_place is None and bool(estimate(self.launch.when, dims))
        return is_wanted and estimate(self.launch.blocks, dims) > 0

    def operations(self, dims: Mapping[str, int]) -> int:
        return estimate(self.launch.operations or ZERO, dims)


def bytes_moved(launch: Launch, dims: Mapping[str, int]) -> tuple[int, int]:
    """The bytes read and the bytes written, each counted once. A slice or a gather counts only its part."""
    touched: dict[Buffer, list[Expr]] = {}
    for buffer, offset in launch.accesses:
        touched.setdefault(buffer, []).append(offset)
    read = written = 0
    for buffer in launch.buffers:
        size = estimate(buffer.size, dims)
        count = min(size, count_elements(touched[buffer], dims)) if buffer in touched else size
        count *= dtypes.size_of(buffer.dtype)
        read, written = (read, written + count) if buffer in launch.writes else (read + count, written)
    return read, written


def modelled_seconds(launch: Launch, target: Target, dims: Mapping[str, int]) -> float:
    if launch.model is not None:
        return launch.model.seconds(dims)
    moved, operations = sum(bytes_moved(launch, dims)), estimate(launch.operations or ZERO, dims)
    blocks = estimate(launch.blocks, dims)
    return launch_seconds(target, moved, operations=operations, math=launch.math or "fma", blocks=blocks)


@attrs.frozen
class ScheduledFunction:
    """Buffers that the launches use and that are neither parameters nor derived live in the workspace."""

    function: Function
    launches: tuple[ScheduledLaunch, ...]  # of each call
    constants: tuple[str, ...] = ()  # the parameters whose values are given once
    setup: tuple[ScheduledLaunch, ...] = ()  # run once on each device, on the constants
    in_place: tuple[str, ...] = ()  # the parameters whose input and output the launches allow to be one memory

    @property
    def derived(self) -> set[Buffer]:
        """What the setup leaves for calls to read."""
        written = {buffer for each in self.setup for buffer in each.launch.writes}
        return written & {buffer for each in self.launches for buffer in each.launch.buffers}

    @property
    def kernels(self) -> dict[str, Kernel]:
        return {each.kernel.name: each.kernel for each in self.setup + self.launches}

    def workspace_bytes(self, dims: Mapping[str, int]) -> int:
        uses = [each.launch.buffers for each in self.launches if each.runs_at(dims)]
        temporaries = {buffer for buffers in uses for buffer in buffers} - {
            *self.function.inputs,
            *self.function.outputs,
            *self.derived,
        }
        return workspace.place(
            uses, {each: estimate(each.size, dims) * dtypes.size_of(each.dtype) for each in temporaries}
        )[1]
