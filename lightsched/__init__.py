"""lightsched: fused tensor functions to fast CUDA kernels, by rule and with no tuning."""

from lightsched import ops, rules, te
from lightsched.errors import Error
from lightsched.frontend import load, parse
from lightsched.ir.function import Module
from lightsched.reference import reference
from lightsched.runtime.build import build, compile_and_run
from lightsched.runtime.executable import Executable
from lightsched.schedule.driver import apply_default_schedule
from lightsched.schedule.result import Schedule
from lightsched.schedule.target import Target

__all__ = [
    "Error",
    "Executable",
    "Module",
    "Schedule",
    "Target",
    "apply_default_schedule",
    "build",
    "compile_and_run",
    "load",
    "ops",
    "parse",
    "reference",
    "rules",
    "te",
]
