"""Keeping Python's cycle collector out of our long passes.

A pass makes objects by the hundred thousand, and keeps most until it ends. The collector would walk them again and
again, and with them every other object of the process, of which PyTorch's tracing leaves millions.
"""

from __future__ import annotations

import functools
import gc
import os
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")
_pausing: set[int] = set()  # the threads that will turn the collector on again


def paused(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Only a call that finds the collector on touches it, so calls nest, and overlap in any number of threads."""

    @functools.wraps(function)  # not contextlib's wrapper, which a warning would take for the user's frame
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not gc.isenabled():
            return function(*args, **kwargs)
        _pausing.add(thread := threading.get_ident())
        try:
            gc.disable()
            return function(*args, **kwargs)
        finally:
            gc.enable()
            _pausing.discard(thread)

    return call


def _after_fork_in_child() -> None:
    """The pause may be that of a thread which the child does not have."""
    if _pausing:
        _pausing.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
