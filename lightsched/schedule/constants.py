"""What depends on constants alone: the stages worth storing, and the launches that need to run only once."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import attrs

from lightsched.analysis.group import Group
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.normalise import normalise_stage
from lightsched.errors import Error
from lightsched.ir import dtypes
from lightsched.ir.expr import MATH, TRUE, Buffer, Expr, is_rounded, load, symbols_of
from lightsched.ir.function import Function, Stage
from lightsched.ir.traverse import loads_in, postorder, replace
from lightsched.plan import Launch, SymbolicTensorMap
from lightsched.schedule.scheduled import ScheduledLaunch

_LARGEST_TABLE_BYTES = 2**20  # of values that are costly to compute; it stays in any L2


def checked_names(functions: Sequence[Function], names: Any) -> tuple[str, ...]:
    """Each name must be an array that some function reads, and that none changes."""
    if names is None:
        return ()
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise Error(f"constants= takes the names of inputs, such as ['w'], not {names!r:.80}")
    parameters = [parameter for function in functions for parameter in function.parameters]
    inputs = dict.fromkeys(parameter.name for parameter in parameters if parameter.input and not parameter.output)
    others = {parameter.name: parameter for parameter in parameters if parameter.output or not parameter.input}
    names = [parameter_name(functions, name) for name in names]
    for name in names:
        if isinstance(name, str) and (other := others.get(name)):
            what = "updated in place" if other.input else "an output" if other.output else "a number, not an array"
            raise Error(f"{name!r} cannot be a constant, because it is {what}")
        if not isinstance(name, str) or name not in inputs:
            raise Error(f"the constant {name!r:.80} is not the name of an input; there are {', '.join(inputs):.400}")
    return tuple(dict.fromkeys(names))


def parameter_name(functions: Iterable[Function], name: Any) -> Any:
    """TVM prints the parameter `fc.weight` as `fc_weight`, and either will do. We read its `0_bias` as `_0_bias`."""
    if not isinstance(name, str) or name == (printed := re.sub(r"\W|^(?=\d)", "_", name)):
        return name
    known = {parameter.name for function in functions for parameter in function.parameters}
    return printed if name not in known and printed in known else name


def fixed_buffers(function: Function, names: Collection[str]) -> set[Buffer]:
    """The constants that can be prepared ahead. One with a symbolic shape is read at each call."""
    return {p.input for p in function.parameters if p.input and p.name in names and _is_fixed(p.input.shape)}


def split_stages(
    stages: Sequence[Stage], outputs: Sequence[Buffer], constants: Collection[Buffer]
) -> tuple[Group, Group]:
    """The stages to run once, with the results to keep, and the stages of a call."""
    if not constants:
        return Group((), ()), Group(tuple(stages), tuple(outputs))
    origins = {buffer: _Origin(frozenset([buffer])) for buffer in constants}
    worth_keeping: set[Buffer] = set()
    parted: list[Stage] = []
    wanted = set(outputs)
    for stage in stages:
        is_constant = all(buffer in origins for buffer in stage.reads) and _is_fixed(stage.axes + stage.expressions)
        if not is_constant or not wanted.isdisjoint(stage.outputs):
            tables, rest = _with_tables(stage, origins)
            worth_keeping.update(table.outputs[0] for table in tables)
            parted += [*tables, rest]
            continue
        parted.append(stage)
        origin = _Origin.of(stage, [origins[buffer] for buffer in stage.reads])
        for buffer in stage.outputs:
            if stage.reduction or origin.pays_to_store(buffer):
                worth_keeping.add(buffer)
            origins[buffer] = _Origin(frozenset([buffer])) if buffer in worth_keeping else origin
    call = Group.computing(outputs, parted, worth_keeping)
    kept = (buffer for stage in call.stages for buffer in stage.reads if buffer in worth_keeping)
    return Group.computing(kept, parted), call


def _with_tables(stage: Stage, constants: Collection[Buffer]) -> tuple[list[Stage], Stage]:
    """Stages for the costly parts of a value that constants settle, as a batch norm's scale, and what is left."""
    if stage.reduction or not any(buffer in constants for buffer in stage.reads):
        return [], stage

    def is_settled(expr: Expr) -> bool:
        is_storable = expr.dtype in ("float32", "float64") or (expr.dtype in dtypes.HALVES and is_rounded(expr))
        return is_storable and all(read.value in constants for read in loads_in([expr])) and _is_fixed([expr])

    tables: list[Stage] = []
    loads = {}
    for part in postorder(stage.values, lambda expr: expr.has_load and expr.op != "load" and not is_settled(expr)):
        if part.has_load and _is_costly(_operations([part])) and is_settled(part):
            axes = tuple(each for each in stage.axes if each in part.symbols)
            name = f"table {len(tables) + 1} of {stage.outputs[0].name}"
            table = Buffer(name, tuple(each.extent for each in axes), part.dtype)
            if _bytes(table) <= _LARGEST_TABLE_BYTES:
                tables.append(normalise_stage(Stage(name, (table,), axes, (part,), location=stage.location)))
                loads[part] = load(table, axes)
    return tables, attrs.evolve(stage, values=(replace(stage.values[0], loads),)) if tables else stage


def _operations(values: Sequence[Expr]) -> set[str]:
    """What is done to loaded values."""
    return {expr.op for expr in postorder(values, lambda expr: expr.op != "load" and expr.has_load) if expr.has_load}


def _is_costly(operations: Iterable[str]) -> bool:
    return any(op in MATH or op == "div" for op in operations)


@attrs.frozen
class _Origin:
    """How a reader would compute a constant value, were it not stored."""

    sources: frozenset[Buffer]
    computes: bool = False  # it does more than move data
    is_costly: bool = False

    @staticmethod
    def of(stage: Stage, reads: Sequence[_Origin]) -> _Origin:
        operations = _operations(stage.values)
        return _Origin(
            frozenset().union(*(read.sources for read in reads)),
            bool(operations - {"load", "if"}) or any(read.computes for read in reads),
            _is_costly(operations) or any(read.is_costly for read in reads),
        )

    def pays_to_store(self, buffer: Buffer) -> bool:
        """Dequantised weights do not: a call would read more than it saves. Nor do views, which rules see through."""
        most = max(sum(map(_bytes, self.sources)), _LARGEST_TABLE_BYTES * self.is_costly)
        return self.computes and _bytes(buffer) <= most


def _bytes(buffer: Buffer) -> int:
    return estimate(buffer.size) * dtypes.size_of(buffer.dtype)


def _is_fixed(expressions: Iterable[Expr]) -> bool:
    """Whether nothing depends on a call's sizes or scalars."""
    expressions = list(expressions)
    parts = (*postorder(expressions), *(symbol for expr in expressions for symbol in symbols_of(expr)))
    return not any(part.op in ("dim", "size", "scalar") for part in parts)


def split_launches(
    launches: Sequence[ScheduledLaunch], outputs: Sequence[Buffer], constants: Collection[Buffer]
) -> tuple[tuple[ScheduledLaunch, ...], tuple[ScheduledLaunch, ...]]:
    """The launches to run once, and those of a call. The former run whatever sizes they were meant for."""
    if not constants:
        return (), tuple(launches)
    varying = {*outputs, *_rewritten_for_other_sizes([each.launch for each in launches])}
    while True:
        known, rest = set(constants), []
        once: dict[tuple[Any, ...], ScheduledLaunch] = {}
        for each in launches:
            launch = each.launch
            has_inputs = known.union(launch.writes).issuperset(launch.buffers)
            if has_inputs and varying.isdisjoint(launch.writes) and _is_fixed(_numbers(launch)):
                known.update(launch.writes)
                once.setdefault(_work(launch), attrs.evolve(each, launch=attrs.evolve(launch, when=TRUE)))
            else:
                rest.append(each)
        written = {buffer for each in rest for buffer in each.launch.writes}
        if known.isdisjoint(written):
            return tuple(once.values()), tuple(rest)
        varying |= written


def _work(launch: Launch) -> tuple[Any, ...]:
    return launch.code, launch.arguments, launch.blocks


def _rewritten_for_other_sizes(launches: Sequence[Launch]) -> set[Buffer]:
    """The scratch space that holds one thing at some sizes and another thing at others."""
    writers: dict[Buffer, dict[Expr, list[tuple[Any, ...]]]] = {}
    for launch in launches:
        for buffer in launch.writes:
            writers.setdefault(buffer, {}).setdefault(launch.when, []).append(_work(launch))
    return {buffer for buffer, variants in writers.items() if len(set(map(tuple, variants.values()))) > 1}


def _numbers(launch: Launch) -> list[Expr]:
    numbers = [launch.blocks, *(extent for buffer in launch.buffers for extent in buffer.shape)]
    for argument in launch.arguments:
        if isinstance(argument, SymbolicTensorMap):
            numbers += [argument.offset, *argument.sizes, *argument.strides]
        elif isinstance(argument, Expr):
            numbers.append(argument)
    return numbers
