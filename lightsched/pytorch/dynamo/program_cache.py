"""Descriptions in the disk cache, so that a second process schedules none of a model's functions again."""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from lightsched import interpreter
from lightsched.describe import program_of
from lightsched.errors import Location
from lightsched.ir.expr import Buffer, Expr
from lightsched.ir.function import Function
from lightsched.ir.traverse import postorder
from lightsched.runtime import cache
from lightsched.runtime.constants import Constants
from lightsched.runtime.executable import Executable
from lightsched.runtime.program import Program
from lightsched.schedule.result import Schedule


def cached_build(
    function: Function, settings: Any, schedule: Callable[[], Schedule], device: str, constants: Mapping[str, Any]
) -> Executable:
    """Like `build(schedule())`. The function, the constants' names and `settings` must settle the schedule."""
    program = _program((function, settings, sorted(constants)), schedule)
    executable = Executable(program, device, Constants.copied([program.functions[0].signature()], constants))
    executable._compile_ahead()
    return executable


@interpreter.long_pass
def _program(given: Any, schedule: Callable[[], Schedule]) -> Program:
    key = cache.key_of("description", cache.digest_of_our_source(), *_Spelling(given).lines)
    if entry := cache.read(key):
        return Program.from_json(json.loads(zlib.decompress(entry)))
    program = program_of(schedule())
    cache.write(key, zlib.compress(json.dumps(program.to_json()).encode(), 1))
    return program


class _Spelling:
    """Every field of every record but for places in the source, with each expression and buffer written once."""

    def __init__(self, thing: Any) -> None:
        self._numbers: dict[Expr | Buffer, str] = {}
        self.lines: list[str] = []
        self.lines.append(self._of(thing))

    def _of(self, thing: Any) -> str:
        if isinstance(thing, Expr | Buffer):
            return self._numbers.get(thing) or self._define(thing)
        if isinstance(thing, tuple | list):
            return f"({','.join(map(self._of, thing))})"
        if isinstance(thing, float):
            return f"#{struct.pack('d', thing).hex()}"  # every NaN prints alike
        if isinstance(thing, str | int | None) or not attrs.has(type(thing)):
            return repr(thing)
        return "" if isinstance(thing, Location) else self._record(thing)

    def _record(self, thing: Any) -> str:
        return type(thing).__name__ + self._of(attrs.astuple(thing, recurse=False))

    def _define(self, thing: Expr | Buffer) -> str:
        if isinstance(thing, Buffer):
            self._add(thing, self._record(thing))
        else:
            for expr in postorder([thing], lambda expr: expr not in self._numbers):
                if expr not in self._numbers:
                    self._add(expr, f"{expr.op} {expr.dtype} {self._of(expr.value)} {self._of(expr.args)}")
        return self._numbers[thing]

    def _add(self, thing: Expr | Buffer, line: str) -> None:
        self._numbers[thing] = f"%{len(self.lines)}"
        self.lines.append(line)
