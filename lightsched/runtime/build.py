"""From a module or a schedule to something that runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lightsched.errors import Error
from lightsched.frontend import as_module
from lightsched.ir.function import Module
from lightsched.runtime.executable import Executable, check_device
from lightsched.runtime.program import Program, describe
from lightsched.schedule.driver import Schedule, apply_default_schedule
from lightsched.schedule.target import as_target


def build(
    mod: Any,
    target: Any = "cuda",
    device: str = "auto",
    *,
    function: str | None = None,
    rules: Sequence[Any] | None = None,
    tf32: bool = False,
) -> Executable:
    """Schedule and compile a module once, to call it many times. `mod` may be a finished Schedule.

    `device` is "gpu", "sim" or "auto". `function` builds only that function of the module.
    """
    check_device(device)
    executable = Executable(_program(mod, target, function, rules, tf32, just_one=function is not None), device)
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
    return Executable(_program(mod, target, function, rules, tf32, just_one=True), device).run(inputs)


def program_of(schedule: Schedule) -> Program:
    return describe(schedule.functions, schedule.target.name, schedule.target.arch)


def _program(mod: Any, target: Any, function: str | None, rules: Any, tf32: bool, just_one: bool) -> Program:
    if isinstance(mod, Schedule):
        other_target = target != "cuda" and as_target(target).arch != mod.target.arch
        if other_target or rules is not None or (tf32 and not mod.target.tf32):
            raise Error("a Schedule has its target, rules and tf32 already; pass the module to choose others")
        return program_of(mod).select(function) if just_one else program_of(mod)
    module = as_module(mod)
    if just_one:
        module = Module((module.function(function),))
    return program_of(apply_default_schedule(module, target, rules=rules, tf32=tf32))
