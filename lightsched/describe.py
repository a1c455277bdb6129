"""From a schedule to its description, from which the runtime works."""

from __future__ import annotations

from lightsched import plan
from lightsched.ir.expr import ZERO, Buffer
from lightsched.kernels.source import assemble
from lightsched.runtime import sizes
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
from lightsched.schedule.result import Schedule
from lightsched.schedule.scheduled import ScheduledFunction, ScheduledLaunch


def program_of(schedule: Schedule) -> Program:
    """The description from which the runtime works."""
    sources = {name: assemble([kernel]) for each in schedule.functions for name, kernel in each.kernels.items()}
    functions = tuple(map(_describe_function, schedule.functions))
    return Program(schedule.target.name, schedule.target.arch, functions, sources, {**schedule.refused})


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
            tiled = index[value.buffer], sizes.from_expr(value.offset), extents, strides, (*value.box,), value.swizzle
            if walk := value.im2col:
                return Im2colMapArgument(*tiled, walk.lower, walk.upper, walk.steps)
            return TensorMapArgument(*tiled)
        if value in scalars:
            return ScalarArgument(scalars[value])
        return SizeArgument(plan.argument_type(value), sizes.from_expr(value))

    def launch(each: ScheduledLaunch) -> LaunchRecord:
        operations = sizes.from_expr(each.launch.operations or ZERO)
        return LaunchRecord(
            kernel=each.kernel.name,
            when=sizes.from_expr(each.launch.when),
            blocks=sizes.from_expr(each.launch.blocks),
            threads=each.launch.threads,
            shared_bytes=each.launch.shared_bytes,
            cluster=each.launch.cluster,
            arguments=tuple(map(argument, each.launch.arguments)),
            writes=tuple(index[buffer] for buffer in each.launch.writes),
            origin=Origin(each.rule, each.stages, (*each.launch.all_notes(),), each.launch.math or "fma", operations),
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
