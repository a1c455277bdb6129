"""Symbols for kernels, their arguments and their values, and the comment that opens each kernel.

A user's name reaches CUDA only as ASCII letters, digits and single underscores behind a prefix of
ours, so it can be no keyword, macro or code. In the comment it has no character that could end or continue a line.
"""

from __future__ import annotations

import re
import textwrap
import threading
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from string import Template

from lightsched.frontend.names import Names
from lightsched.ir.expr import Buffer
from lightsched.ir.function import Function
from lightsched.ir.traverse import postorder
from lightsched.kernels.codegen.names import VALUE_PLACEHOLDER, form_of, operation_of
from lightsched.kernels.source import Kernel
from lightsched.plan import Argument, Launch, SymbolicTensorMap

_LONGEST_WORD = 32
_NOT_PROSE = re.compile(r"[^A-Za-z0-9 _,.:;()\[\]<>+*/%='-]|(?<===)=")  # a row of = marks a pasted header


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
                names = _argument_names(launch) | _value_names(launch, function, {*stages})
                code = Template(launch.code).safe_substitute(names, kernel=symbol)
                self._kernels[key] = Kernel(symbol, _heading(launch, stages) + code, launch.headers)
            return self._kernels[key]


SHARED_KERNELS: ContextVar[KernelTable | None] = ContextVar("shared kernels", default=None)


def _heading(launch: Launch, stages: Sequence[str]) -> str:
    shapes = (", ".join(str(n.value) if n.op in ("const", "dim") else "*" for n in b.shape) for b in launch.writes)
    written = ", ".join(f"{_word(b.name)}: {b.dtype}[{shape}]" for b, shape in zip(launch.writes, shapes, strict=True))
    facts = [f"{', '.join(map(_word, stages))} -> {written}".strip(" ->"), *launch.all_notes()]
    lines = (line for fact in facts for line in textwrap.wrap(_NOT_PROSE.sub("_", fact), 117, max_lines=4))
    return "".join(f"// {line}\n" for line in lines)


def _value_names(launch: Launch, function: Function, stages: set[str]) -> dict[str, str]:
    """A value is named after the one stage that has a part of its form, or else after its operation."""
    inlined: dict[Buffer, str] = {}
    owners: dict[str, set[str]] = defaultdict(set)
    for stage in function.stages_named(stages):
        for part in postorder(stage.values, lambda part: part.op != "load"):
            if part.op not in ("load", "cast"):
                owners[form_of(part, inlined)].add(stage.name)
        if stage.reduction:
            owners["total"].add(stage.name)
        inlined |= dict.fromkeys(stage.outputs, "total" if stage.reduction else operation_of(stage.values[0], inlined))
    forms, names = dict(VALUE_PLACEHOLDER.findall(launch.code)), Names()
    words = {form: min(owners[form]) if len(owners[form]) == 1 else form.split("__")[0] for form in forms.values()}
    return {placeholder: names.claim(f"val_{_word(words[form])}") for placeholder, form in forms.items()}


def _argument_names(launch: Launch) -> dict[str, str]:
    # Emitters name temporaries ARGUMENT_v0, ARGUMENT_v1..., so no argument may end that way.
    parts, names = (_prefix_and_name(argument, launch) for argument in launch.arguments), Names()
    wanted = (prefix + "_" + re.sub(r"_(?=v\d+$)", "", _word(name)) for prefix, name in parts)
    return {f"arg{i}": name for i, name in enumerate(map(names.claim, wanted))}


def _prefix_and_name(argument: Argument, launch: Launch) -> tuple[str, str]:
    if isinstance(argument, SymbolicTensorMap):
        return "map", argument.buffer.name
    if isinstance(argument, Buffer):
        return "out" if argument in launch.writes else "in", argument.name
    if argument.op not in ("dim", "scalar"):
        return "host", "size"  # an expression over dims, evaluated at each call
    return "dim" if argument.op == "dim" else "arg", argument.value
