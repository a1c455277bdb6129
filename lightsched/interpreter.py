"""Spares our long passes two of CPython's costs: its cycle collector, and the edges of its stack."""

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
_FRAME_SLOTS = 2**15  # such a frame gets a chunk of twice its size, and leaves the other half to its callees


def long_pass(function: Callable[_P, _R]) -> Callable[_P, _R]:
    return _with_collector_paused(with_stack_room(function))


def with_stack_room(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Runs it in one large chunk of the stack.

    CPython keeps frames in chunks of 16 KiB, and older releases map and unmap one for each call across an edge
    (gh-142183). A loop that lies on an edge, which depends on how deep our caller is, can double the time of a pass.
    """

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_stacksize=_FRAME_SLOTS)  # type: ignore[attr-defined]
    return call


def _with_collector_paused(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """A pass makes objects by the hundred thousand, and keeps most until it ends.

    The collector would walk them again and again, and with them the millions that PyTorch's tracing leaves. Only a call
    that finds it on touches it, so calls nest, and overlap in any number of threads.
    """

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
