"""Symbols for kernels and their arguments.

A user's name reaches CUDA only as ASCII letters, digits and single underscores behind a prefix of
ours, so it can be no keyword, macro or code.
"""

from __future__ import annotations

import re
import threading
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from string import Template

from lightsched.ir.expr import Buffer
from lightsched.ir.function import Function
from lightsched.kernels.source import Kernel
from lightsched.plan import Argument, Launch, SymbolicTensorMap

_LONGEST_WORD = 32


def _word(name: str) -> str:
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9]+", "_", plain)[:_LONGEST_WORD].strip("_") or "x"


class KernelTable:
    """Gives launches with equal code one kernel, named after the first."""

    def __init__(self) -> None:
        self._kernels: dict[tuple[str, tuple[str, ...]], Kernel] = {}
        self._lock = threading.Lock()

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Have every module that is scheduled meanwhile take its kernels from this table."""
        token = SHARED_KERNELS.set(self)
        try:
            yield
        finally:
            SHARED_KERNELS.reset(token)

    def clear(self) -> None:
        with self._lock:
            self._kernels.clear()

    def kernel_for(self, launch: Launch, function: Function, stages: Sequence[str]) -> Kernel:
        key = launch.code, launch.headers
        with self._lock:
            if key not in self._kernels:
                symbol = f"{_word(function.name)}_{_word(launch.label)}_{len(self._kernels)}"
                symbol = symbol if symbol[0].isalpha() else f"f{symbol}"
                names = {f"arg{i}": name for i, name in enumerate(_argument_names(launch))}
                heading = _wrap([_word(stage) for stage in stages])
                code = Template(launch.code).safe_substitute(names, kernel=symbol)
                self._kernels[key] = Kernel(symbol, heading + code, launch.headers)
            return self._kernels[key]


SHARED_KERNELS: ContextVar[KernelTable | None] = ContextVar("shared kernels", default=None)


def _wrap(stages: list[str], per_line: int = 4) -> str:
    return "".join(f"// {', '.join(stages[i : i + per_line])}\n" for i in range(0, len(stages), per_line))


def _argument_names(launch: Launch) -> list[str]:
    # Emitters name temporaries ARGUMENT_v0, ARGUMENT_v1..., so no argument may end that way.
    parts = (_prefix_and_name(argument, launch) for argument in launch.arguments)
    names = [(prefix, re.sub(r"(?<=\w)_(?=v\d+$)", "", _word(name))) for prefix, name in parts]
    counts = Counter(names)
    # The position goes into the prefix, where no other name can have it.
    return [f"{prefix}{i if counts[prefix, word] > 1 else ''}_{word}" for i, (prefix, word) in enumerate(names)]


def _prefix_and_name(argument: Argument, launch: Launch) -> tuple[str, str]:
    if isinstance(argument, SymbolicTensorMap):
        return "map", argument.buffer.name
    if isinstance(argument, Buffer):
        return "out" if argument in launch.writes else "in", argument.name
    if argument.op not in ("dim", "scalar"):
        return "host", "size"  # an expression over dims, evaluated at each call
    return "dim" if argument.op == "dim" else "arg", argument.value
