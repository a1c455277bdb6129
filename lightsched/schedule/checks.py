"""The last check of a rule's answer: that it is well formed, and that the target can launch it."""

from __future__ import annotations

from collections.abc import Iterator
from numbers import Integral
from typing import Any

from lightsched.analysis.group import Group
from lightsched.analysis.index.estimates import can_estimate
from lightsched.analysis.normalise import live_stages
from lightsched.errors import Error
from lightsched.integers import round_up
from lightsched.ir import dtypes
from lightsched.ir.dtypes import BOOL, INDEX
from lightsched.ir.expr import Buffer, Expr
from lightsched.ir.function import Function, Stage
from lightsched.ir.traverse import postorder
from lightsched.plan import MAX_BLOCKS, Decline, Launch, Plan, SymbolicTensorMap, argument_type
from lightsched.target import Target

_MOST_ARGUMENT_BYTES = 32_764
_POINTER_BYTES, _TENSOR_MAP_BYTES = 8, 128


def check_arguments(function: Function) -> None:
    """Refuse, before any rule spends time on it, a stage that reads more than one kernel can be passed."""
    for stage in live_stages(function):
        _check_argument_bytes(_POINTER_BYTES * len(stage.reads + stage.outputs), stage)


def check_answer(answer: Any, group: Group, target: Target, rule: str) -> None:
    stage = group.stages[-1]
    if not isinstance(answer, Plan | Decline):
        raise Error(f"the rule {rule} must return a Plan or a Decline, not {answer!r}")
    faults = _faults_of_plan(answer, group) if isinstance(answer, Plan) else _faults_of_decline(answer)
    if (fault := next(faults, None)) is not None:
        raise Error(f"the {type(answer).__name__.lower()} of the rule {rule} {fault}", stage.location)
    for launch in answer.launches if isinstance(answer, Plan) else ():
        _check_limits(launch, target, rule, stage)


def _faults_of_decline(decline: Decline) -> Iterator[str]:
    if not isinstance(decline.stage, Stage | None):
        yield f"must name one of group.stages, or none, not {decline.stage!r:.80}"


def _faults_of_plan(plan: Plan, group: Group) -> Iterator[str]:
    if not _holds(plan.launches, Launch):
        yield f"must be a list of Launch, not {plan.launches!r:.80}"
    defined = {buffer for stage in group.stages for buffer in stage.outputs}
    in_memory = {buffer for stage in group.stages for buffer in stage.reads} - defined
    written: set[Buffer] = set()
    for launch in plan.launches:
        for field, expected in _misfits(launch):
            yield f"has a Launch whose {field} must be {expected}, not {getattr(launch, field)!r:.80}"
        written.update(launch.writes)
        for buffer in launch.writes:
            if buffer in in_memory:
                yield f"writes '{buffer.name}', which the group only reads"
        for buffer in launch.buffers:
            if buffer not in in_memory and buffer not in written and _has_room(buffer):
                yield f"reads '{buffer.name}', which is not in memory: add it to `writes` if the launch stores it"
        for buffer in launch.writes:
            if buffer not in launch.buffers and _has_room(buffer):
                yield f"writes '{buffer.name}', which is not among the launch's arguments"
    written.update(patch.outputs[0] for patch in group.patches)  # it goes to its destination, if anywhere
    yield from (f"does not write '{each.name}'" for each in group.outputs if each not in written and _has_room(each))


def _misfits(launch: Launch) -> Iterator[tuple[str, str]]:
    """Each field that is of the wrong kind, and what it must be."""
    if not isinstance(launch.code, str) or "${kernel}" not in launch.code.replace("$kernel", "${kernel}"):
        yield "code", "CUDA text that names its kernel ${kernel}"
    if not isinstance(launch.arguments, tuple) or not all(map(_is_argument, launch.arguments)):
        yield "arguments", "a list of buffers, sizes and scalar parameters"
    if not _holds(launch.writes, Buffer):
        yield "writes", "a list of buffers"
    if not _is_size(launch.blocks, INDEX) or (launch.blocks.op == "const" and launch.blocks.value < 0):
        yield "blocks", "a whole number from 0, or arithmetic on sizes"
    if not _is_size(launch.when, BOOL):
        yield "when", "a condition on sizes"
    for field, least in ("threads", 1), ("shared_bytes", 0), ("cluster", 1):
        if not isinstance(value := getattr(launch, field), Integral) or value < least:
            yield field, f"a whole number from {least}"
    yield from ((field, "a list of texts") for field in ("notes", "headers") if not _holds(getattr(launch, field), str))
    if launch.stages is not None and not _holds(launch.stages, str):
        yield "stages", "a list of names"
    if not isinstance(launch.label, str):
        yield "label", "a word"


def _holds(items: Any, kind: type) -> bool:
    return isinstance(items, tuple | list) and all(isinstance(item, kind) for item in items)


def _is_size(value: Any, dtype: str) -> bool:
    return isinstance(value, Expr) and value.dtype == dtype and can_estimate(value)


def _is_argument(value: Any) -> bool:
    if not isinstance(value, Expr):
        return isinstance(value, Buffer | SymbolicTensorMap)
    return value.op == "scalar" or not any(part.op in ("axis", "scalar", "slot", "load") for part in postorder([value]))


def _has_room(buffer: Buffer) -> bool:
    return all(extent.value != 0 for extent in buffer.shape)


def _check_limits(launch: Launch, target: Target, rule: str, stage: Stage) -> None:
    """A grid that depends on dims is checked at each call instead."""
    for what, wanted, most in (
        ("threads in a block", launch.threads, target.threads_per_block),
        ("bytes of shared memory", launch.shared_bytes, target.shared_per_block),
        ("blocks", launch.blocks.value if launch.blocks.op == "const" else 0, MAX_BLOCKS),
    ):
        if wanted > most:
            raise Error(f"{rule} needs {wanted} {what} for '{stage.name}'; {target.name} has {most}", stage.location)
    end = 0
    for argument in launch.arguments:
        size = _TENSOR_MAP_BYTES if isinstance(argument, SymbolicTensorMap) else _POINTER_BYTES
        size = dtypes.size_of(argument_type(argument)) if isinstance(argument, Expr) else size
        end = round_up(end, size) + size
    _check_argument_bytes(end, stage)


def _check_argument_bytes(count: int, stage: Stage) -> None:
    if count > _MOST_ARGUMENT_BYTES:
        raise Error(
            f"the kernel for '{stage.name}' needs {count} bytes of arguments, and CUDA's limit is "
            f"{_MOST_ARGUMENT_BYTES} (about 4,000 buffers); compute it in several stages",
            stage.location,
        )
