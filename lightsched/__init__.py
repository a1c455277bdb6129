"""lightsched: fused tensor functions to fast CUDA kernels, by rule and with no tuning."""

# ruff: noqa: E402
import _signal  # type: ignore[import-not-found]  # built in, whereas `signal` takes milliseconds to import
import os
import sys


def _is_the_command() -> bool:
    """Whether this process is `lightsched ...` or `python -m lightsched ...`."""
    if sys.argv[:1] == ["-m"]:  # Python is still looking for the module
        return sys.orig_argv[-len(sys.argv)] in ("lightsched", "-mlightsched")
    return bool(sys.argv) and os.path.basename(sys.argv[0]) in ("lightsched", "lightsched.exe")


def _exit_interrupted(*_: object) -> None:
    os._exit(130)


# The command runs this file before any other code of ours. Catching KeyboardInterrupt would not do:
# an extension that is being imported prints it, or turns it into an ImportError.
if _is_the_command() and _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
    _signal.signal(_signal.SIGINT, _exit_interrupted)

# In a clone without symbolic links, `rules` and `kernels` are found at the top of the checkout.
if not os.path.isdir(os.path.join(__path__[0], "rules")):
    __path__.append(os.path.dirname(__path__[0]))

from lightsched import migrations, ops, rules, te  # noqa: F401  # the first gives stored pickles their modules
from lightsched.api import apply_default_schedule, build, compile_and_run, reference
from lightsched.errors import Error
from lightsched.frontend import load, parse
from lightsched.headers import get_include
from lightsched.ir.function import Module
from lightsched.runtime.executable import Executable
from lightsched.schedule.result import Schedule
from lightsched.target import Target

__all__ = [
    "Error",
    "Executable",
    "Module",
    "Schedule",
    "Target",
    "apply_default_schedule",
    "build",
    "compile_and_run",
    "get_include",
    "load",
    "ops",
    "parse",
    "reference",
    "rules",
    "te",
]
