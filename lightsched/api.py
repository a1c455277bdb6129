"""The functions that users call, on a module from any front end."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from lightsched.analysis.verify import verified
from lightsched.describe import program_of
from lightsched.errors import Error
from lightsched.frontend.source import from_object
from lightsched.ir.function import Function, Module
from lightsched.plan import Rule
from lightsched.reference import reference_of
from lightsched.rules import DEFAULT_RULES
from lightsched.runtime.constants import Constants
from lightsched.runtime.executable import Executable, check_device
from lightsched.runtime.program import (
    Program,
)
from lightsched.schedule.constants import parameter_name
from lightsched.schedule.driver import schedule_module
from lightsched.schedule.result import Schedule
from lightsched.target.gpus import as_target


def as_module(thing: Any) -> Module:
    """A Module from itself, one Function, an ExportedProgram, or anything with a `.script()`, such as a TVM module."""
    if isinstance(thing, Module):
        return thing
    if isinstance(thing, Function):
        return verified([thing])
    if (export := sys.modules.get("torch.export")) and isinstance(thing, export.ExportedProgram):
        from lightsched.pytorch.export.program import function_of

        return Module((function_of(thing),))
    if callable(getattr(thing, "script", None)):
        return from_object(thing)
    hint = "; read a file with load, or text with parse" if isinstance(thing, str | os.PathLike) else ""
    if hasattr(thing, "named_parameters") and hasattr(thing, "register_buffer"):
        hint = "; for a PyTorch model, pass torch.export.export(model, args)"
    raise Error(f"expected a module, or an object with a .script() method, not {type(thing).__name__}{hint}")


def apply_default_schedule(
    mod: Any,
    target: Any = "cuda",
    *,
    function: str | None = None,
    rules: Sequence[Rule] | None = None,
    tf32: bool = False,
    constants: Iterable[str] | None = None,
) -> Schedule:
    """Give each group of stages in `mod` to the first rule that takes it.

    `function` schedules only that function of the module, which may be a Relax one.
    `rules` replaces the chain Attention, Matmul, GEMV, Reduction, Fallback. With `tf32`, float32 contractions
    may round their operands to tf32 and use tensor cores. `constants` names the inputs that are the
    same at every call: what depends on them alone runs once.
    """
    module, gpu = as_module(mod), as_target(target)
    return schedule_module(module, gpu, DEFAULT_RULES, function=function, rules=rules, tf32=tf32, constants=constants)


def reference(mod: Any, inputs: Mapping[str, Any], function: str | None = None) -> dict[str, Any]:
    """Compute a function's outputs on the CPU. Inputs and outputs are dicts by parameter name."""
    return reference_of(as_module(mod).function(function), inputs)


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
