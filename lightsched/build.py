"""From a module or a schedule to its description, and to something that runs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lightsched import plan
from lightsched.errors import Error
from lightsched.frontend import as_module
from lightsched.ir.expr import Buffer
from lightsched.kernels.source import assemble
from lightsched.runtime import sizes
from lightsched.runtime.constants import Constants
from lightsched.runtime.executable import Executable, check_device
from lightsched.runtime.program import (
    Argument,
    Array,
    Im2colMapArgument,
    LaunchRecord,
    Origin,
    PointerArgument,
    Program,
    Routine,
    ScalarArgument,
    SizeArgument,
    TensorMapArgument,
)
from lightsched.runtime.signature import Signature
from lightsched.schedule.constants import parameter_name
from lightsched.schedule.driver import apply_default_schedule
from lightsched.schedule.result import Schedule
from lightsched.schedule.scheduled import ScheduledFunction, ScheduledLaunch
from lightsched.target.gpus import as_target


def build(
    mod: Any,
    target: Any = "cuda",
    device: str = "auto",
    *,
    function: str | None = None,
    rules: Sequence[Any] | None = None,
    tf32: bool = False,
    constants: Mapping[str, Any] | None = None,
) -> Executable:
    """Schedule and compile a module once, to call it many times. `mod` may be a finished Schedule.

    `device` is "gpu", "sim" or "auto". `function` builds only that function of the module. `constants`
    has the values of inputs that never change: they are copied and prepared once, and calls leave them out.
    """
    check_device(device)
    if not isinstance(constants := {} if constants is None else constants, Mapping):
        raise Error(f"constants= takes a dict from the names of inputs to arrays, not {type(constants).__name__}")
    schedule = _schedule(mod, target, function, rules, tf32, constants)
    program = program_of(schedule) if function is None else program_of(schedule).select(function)
    executable = _executable(schedule, program, device, constants)
    executable._compile_ahead()
    return executable


def compile_and_run(
    mod: Any,
    inputs: Mapping[str, Any],
    target: Any = "cuda",
    device: str = "auto",
    *,
    function: str | None = None,
    rules: Sequence[Any] | None = None,
    tf32: bool = False,
) -> dict[str, Any]:
    """Build a function and call it once. Inputs and outputs are dicts by parameter name."""
    check_device(device)
    if not isinstance(mod, Schedule):
        mod = as_module(mod)
        function = mod.function().name if function is None else function
    schedule = _schedule(mod, target, function, rules, tf32)
    program = program_of(schedule).select(function)
    if not (names := [p.name for p in program.functions[0].signature().constants]) or not isinstance(inputs, Mapping):
        return Executable(program, device).run(inputs)
    executable = _executable(schedule, program, device, inputs)
    return executable.run({name: inputs[name] for name in inputs if name not in names})


def _executable(schedule: Schedule, program: Program, device: str, given: Mapping[str, Any]) -> Executable:
    functions = [each.function for each in schedule.functions]
    values = {name: value for function in functions for name, value in function.bound.items()}
    values |= {parameter_name(functions, name): value for name, value in given.items()}
    return Executable(program, device, Constants.copied((each.signature() for each in program.functions), values))


def _schedule(
    mod: Any, target: Any, function: str | None, rules: Any, tf32: bool, constants: Collection[str] = ()
) -> Schedule:
    if not isinstance(mod, Schedule):
        return apply_default_schedule(mod, target, function=function, rules=rules, tf32=tf32, constants=constants)
    other_target = target != "cuda" and as_target(target).arch != mod.target.arch
    if other_target or rules is not None or (tf32 and not mod.target.tf32):
        raise Error("a Schedule has its target, rules and tf32 already; pass the module to choose others")
    functions = [each.function for each in mod.functions]
    scheduled = {name for each in mod.functions for name in each.constants}
    if unknown := [name for name in constants if parameter_name(functions, name) not in scheduled]:
        raise Error(f"{unknown[0]!r} is not a constant of this Schedule; name it to apply_default_schedule")
    return mod


def program_of(schedule: Schedule) -> Program:
    """The description from which the runtime works."""
    kernels = {name: kernel for function in schedule.functions for name, kernel in function.kernels.items()}
    sources = {name: assemble([kernel]) for name, kernel in kernels.items()}
    functions = tuple(map(_describe_function, schedule.functions))
    target = schedule.target
    return Program(
        target=target.name, arch=target.arch, functions=functions, kernels=sources, refused={**schedule.refused}
    )


def buffers_of(scheduled: ScheduledFunction) -> list[Buffer]:
    """The IR's buffers, in the order of `Routine.buffers`."""
    function, derived = scheduled.function, scheduled.derived
    constants = [p.input for p in function.parameters if p.input and p.name in scheduled.constants]
    inputs = [p.input for p in function.parameters if p.input and p.name not in scheduled.constants]
    used = [buffer for each in scheduled.setup + scheduled.launches for buffer in each.launch.buffers]
    return list(dict.fromkeys([*inputs, *function.outputs, *constants, *(b for b in used if b in derived), *used]))


def _describe_function(scheduled: ScheduledFunction) -> Routine:
    function = scheduled.function
    index = {buffer: position for position, buffer in enumerate(buffers_of(scheduled))}
    constants = set(scheduled.constants)
    roles = {buffer: (buffer.name, "derived") for buffer in scheduled.derived}
    roles |= {p.input: (p.name, "constant" if p.name in constants else "input") for p in function.parameters if p.input}
    roles |= {p.output: (p.name, "output") for p in function.parameters if p.output}
    scalars = {p.scalar: p.name for p in function.parameters if p.scalar is not None and p.scalar.op == "scalar"}

    def array(buffer: Buffer) -> Array:
        name, role = roles.get(buffer, (buffer.name, "temporary"))
        return Array(name, role, buffer.dtype, tuple(map(sizes.from_expr, buffer.shape)))

    def argument(value: plan.Argument) -> Argument:
        if isinstance(value, Buffer):
            return PointerArgument(index[value])
        if isinstance(value, plan.SymbolicTensorMap):
            extents, strides = (tuple(map(sizes.from_expr, part)) for part in (value.sizes, value.strides))
            tiled = (
                index[value.buffer],
                sizes.from_expr(value.offset),
                extents,
                strides,
                tuple(value.box),
                value.swizzle,
            )
            if walk := value.im2col:
                return Im2colMapArgument(*tiled, walk.lower, walk.upper, walk.steps)
            return TensorMapArgument(*tiled)
        if value in scalars:
            return ScalarArgument(scalars[value])
        return SizeArgument(plan.argument_type(value), sizes.from_expr(value))

    def launch(each: ScheduledLaunch) -> LaunchRecord:
        return LaunchRecord(
            kernel=each.kernel.name,
            when=sizes.from_expr(each.launch.when),
            blocks=sizes.from_expr(each.launch.blocks),
            threads=each.launch.threads,
            shared_bytes=each.launch.shared_bytes,
            cluster=each.launch.cluster,
            arguments=tuple(map(argument, each.launch.arguments)),
            writes=tuple(index[buffer] for buffer in each.launch.writes),
            origin=Origin(
                each.rule,
                each.stages,
                tuple(each.launch.all_notes()),
                each.launch.math or "fma",
                0 if each.launch.operations is None else sizes.from_expr(each.launch.operations),
            ),
            unless_in_place=each.unless_in_place,
        )

    signature = Signature.of(function, constants)
    return Routine(
        name=function.name,
        dims=signature.dims,
        parameters=tuple(signature.parameters.values()),
        buffers=tuple(map(array, index)),
        launches=tuple(map(launch, scheduled.launches)),
        setup=tuple(map(launch, scheduled.setup)),
        returns=function.returns if function.returns != tuple(p.name for p in signature.outputs) else (),
        requires=signature.requires,
        in_place=scheduled.in_place,
    )
