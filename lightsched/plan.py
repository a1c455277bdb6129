"""What a rule answers, a plan of launches or a decline, and the fusions that it may propose."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from numbers import Real
from typing import Any, Protocol

import attrs

from lightsched.analysis.group import Group
from lightsched.analysis.index.stripes import Territory
from lightsched.ir.dtypes import INDEX
from lightsched.ir.expr import TRUE, Buffer, Expr, as_index
from lightsched.ir.function import Stage
from lightsched.target import Target

MAX_BLOCKS = 2**31 - 1


@attrs.frozen
class Im2col:
    """Windows start from `lower` to `size - 1 + upper`, by `steps`, in each spatial dimension from the innermost."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]


@attrs.frozen
class SymbolicTensorMap:
    """A kernel argument that describes a buffer to Hopper's TMA unit. Dimensions run innermost first."""

    buffer: Buffer
    offset: Expr  # bytes from the start of the buffer
    sizes: tuple[Expr, ...]  # elements
    strides: tuple[Expr, ...]  # bytes, for sizes[1:]
    box: tuple[int, ...]
    swizzle: int  # bytes: 0, 32, 64 or 128
    im2col: Im2col | None = None  # then `box` is channels and pixels


# A buffer is passed as a pointer, a size (any index over dims) as an int, and a `scalar` as its stored type.
Argument = Buffer | Expr | SymbolicTensorMap


def argument_type(value: Expr) -> str:
    """The type in which a size or a scalar reaches a kernel."""
    return "int64" if value.op == "size" else "int32" if value.dtype == INDEX else value.dtype


def _as_tuple(items: Any) -> Any:
    """What is no collection stays as it is, for the driver to name."""
    return tuple(items) if isinstance(items, Iterable) and not isinstance(items, str) else items


def _as_int(number: Any) -> Any:
    return math.floor(number) if isinstance(number, Real) and number % 1 == 0 else number


def _as_size(size: Any) -> Any:
    return as_index(size) if isinstance(size := _as_int(size), Expr | int) else size


class Choice(Protocol):
    """Something that a rule decided, as data."""

    def notes(self) -> Iterable[str]:
        """The same in words, for `explain()`."""


class TimeModel(Protocol):
    """A rule's own estimate for a launch, where it knows more than the bytes and the operations."""

    def seconds(self, dims: Mapping[str, int]) -> float: ...


@attrs.frozen
class Footprint:
    """What a kernel that can share a launch asks of an SM, by estimate."""

    registers: int  # of a thread
    values: tuple[Expr, ...] = ()  # each is evaluated at every point of its axes
    instructions: int = 0  # of all threads together, besides those
    is_promised: bool = False  # whether its launch bounds tell the compiler that it may use so many registers
    takes_block: bool = False  # whether it uses the real block's threads, barrier and shared memory, but not its index
    territory: Territory | None = None  # if its blocks take their work in the order of one axis


@attrs.frozen(kw_only=True)
class Launch:
    """One kernel launch, on a one-dimensional grid of one-dimensional blocks.

    `code` defines one `extern "C"` kernel. It writes `${kernel}` for the kernel's symbol and
    `${arg0}`, `${arg1}`... for the names of the arguments, so that layers which differ only in
    their names have equal code and share a kernel. Every pointer is aligned to 16 bytes.
    """

    code: str
    arguments: tuple[Argument, ...] = attrs.field(converter=_as_tuple)
    writes: tuple[Buffer, ...] = attrs.field(converter=_as_tuple)  # a buffer that no stage defines is scratch space
    blocks: Expr = attrs.field(converter=_as_size)  # the launch is skipped when this is 0
    threads: int = attrs.field(converter=_as_int)
    shared_bytes: int = attrs.field(default=0, converter=_as_int)  # dynamic shared memory
    cluster: int = 1  # blocks per cluster, as the code declares it
    headers: tuple[str, ...] = ()  # files of lightsched.kernels that the code needs
    when: Expr = TRUE  # the sizes for which this launch runs
    label: str = "kernel"  # a word for the kernel's symbol
    choices: tuple[Choice, ...] = ()
    notes: tuple[str, ...] = ()  # anything more for explain() to say
    stages: tuple[str, ...] | None = None  # the stages that it computes, if not the whole group
    rule: str | None = None  # the rule that planned it, if another than the one that answered
    operations: Expr | None = None  # useful multiplies and adds, for the roofline of a contraction
    math: str | None = None  # what does them: "float16", "bfloat16", "int8", "fp8", "tf32" or "fma"
    accesses: tuple[tuple[Buffer, Expr], ...] = ()  # offsets over the kernel's axes; a buffer with none is used whole
    model: TimeModel | None = attrs.field(default=None, eq=False)
    footprint: Footprint | None = attrs.field(default=None, eq=False)  # if it is written against block.cuh
    overwrites: tuple[
        tuple[Buffer, Buffer], ...
    ] = ()  # what it reads and what it writes, where those may be one memory
    derives: Hashable = None  # what it puts in scratch space, if a later plan may use that and not launch it again

    @property
    def buffers(self) -> list[Buffer]:
        """Every buffer that the launch reads or writes."""
        passed = (each.buffer if isinstance(each, SymbolicTensorMap) else each for each in self.arguments)
        return list(dict.fromkeys(each for each in passed if isinstance(each, Buffer)))

    def on_buffers(self, replaced: Callable[[Buffer], Buffer]) -> Launch:
        """The same code, given other buffers of the same layout."""

        def argument(value: Argument) -> Argument:
            if isinstance(value, SymbolicTensorMap):
                return attrs.evolve(value, buffer=replaced(value.buffer))
            return replaced(value) if isinstance(value, Buffer) else value

        return attrs.evolve(
            self,
            arguments=tuple(map(argument, self.arguments)),
            writes=tuple(map(replaced, self.writes)),
            accesses=tuple((replaced(buffer), offset) for buffer, offset in self.accesses),
        )

    def described(self, label: str, *choices: Choice) -> Launch:
        """The launch as an emitter made it, with what only its rule knows."""
        return attrs.evolve(self, label=label, choices=(*self.choices, *choices))

    def computing(self, stages: Iterable[Stage]) -> Launch:
        return attrs.evolve(self, stages=tuple(stage.name for stage in stages))

    def all_notes(self) -> list[str]:
        return [*(note for choice in self.choices for note in choice.notes()), *self.notes]


@attrs.frozen
class Plan:
    """Launches that, run in order, store every output of a group."""

    launches: tuple[Launch, ...] = attrs.field(converter=_as_tuple)


@attrs.frozen
class Decline:
    """Why a rule does not take a group. Naming a stage asks the driver to cut the group before it."""

    reason: str  # left out of reports if empty
    stage: Stage | None = None


Rule = Callable[[Group, Target], Plan | Decline]


@attrs.frozen
class Fusion:
    """Work that a rule wants in one group. A rule's `propose_fusions(graph)`, if it has one, yields these."""

    group: Group
    replaces: tuple[Group, ...] = ()  # with none, it claims its stages, and the partition forms around them
    plan: Rule | None = None  # by default the chain. If the first group replaced has an equal one, that fusion grows
    rows: Expr | None = None  # if given, the cost model chooses between fused and apart, for each range of this size
