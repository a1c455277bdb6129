"""What a rule answers: a plan of launches, or a decline."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs

from lightsched.ir.expr import TRUE, Buffer, Expr, as_index
from lightsched.ir.function import Stage


@attrs.frozen
class TensorMap:
    """A kernel argument that describes a buffer to Hopper's TMA unit. Dimensions run innermost first."""

    buffer: Buffer
    offset: Expr  # bytes from the start of the buffer
    sizes: tuple[Expr, ...]  # elements
    strides: tuple[Expr, ...]  # bytes, for sizes[1:]
    box: tuple[int, ...]
    swizzle: int  # bytes: 0, 32, 64 or 128


# A buffer is passed as a pointer, a size (any index over dims) as an int, and a `scalar` as its stored type.
Argument = Buffer | Expr | TensorMap


def _as_tuple(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(items)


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
    blocks: Expr = attrs.field(converter=as_index)  # the launch is skipped when this is 0
    threads: int
    shared_bytes: int = 0  # dynamic shared memory
    cluster: int = 1  # blocks per cluster, as the code declares it
    headers: tuple[str, ...] = ()  # files of lightsched.kernels that the code needs
    when: Expr = TRUE  # the sizes for which this launch runs
    label: str = "kernel"  # a word for the kernel's symbol
    notes: tuple[str, ...] = ()  # the choices made, for explain()
    stages: tuple[str, ...] | None = None  # the stages that it computes, if not the whole group
    rule: str | None = None  # the rule that planned it, if another than the one that answered
    operations: Expr | None = None  # useful multiplies and adds, for the roofline of a contraction
    math: str | None = None  # what does them: "float16", "bfloat16", "int8", "tf32" or "fma"


@attrs.frozen
class Plan:
    """Launches that, run in order, store every output of a group."""

    launches: tuple[Launch, ...] = attrs.field(converter=_as_tuple)


@attrs.frozen
class Decline:
    """Why a rule does not take a group. Naming a stage asks the driver to cut the group before it."""

    reason: str
    stage: Stage | None = None
