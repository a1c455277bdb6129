"""Keeping Python's cycle collector out of our long passes.

A pass makes objects by the hundred thousand, and keeps most until it ends. The collector would walk them again and
again, and with them every other object of the process, of which PyTorch's tracing leaves millions.
"""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_pausing: set[int] = set()  # the threads that will turn the collector on again


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Only a block that finds the collector on touches it, so blocks nest, and overlap in any number of threads."""
    if not gc.isenabled():
        yield
        return
    _pausing.add(thread := threading.get_ident())
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausing.discard(thread)


def _after_fork_in_child() -> None:
    """The pause may be that of a thread which the child does not have."""
    if _pausing:
        _pausing.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
