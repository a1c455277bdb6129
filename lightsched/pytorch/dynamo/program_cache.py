"""Descriptions in the disk cache, so that a second process schedules none of a model's functions again."""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from lightsched.describe import program_of
from lightsched.errors import Location
from lightsched.ir.expr import Expr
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
    key = cache.key_of(
        "description", cache.digest_of_our_source(), *_spelled_out((function, settings, sorted(constants)), {})
    )
    if entry := cache.read(key):
        program = Program.from_json(json.loads(zlib.decompress(entry)))
    else:
        program = program_of(schedule())
        cache.write(key, zlib.compress(json.dumps(program.to_json()).encode(), 1))
    executable = Executable(program, device, Constants.copied([program.functions[0].signature()], constants))
    executable._compile_ahead()
    return executable


def _spelled_out(thing: Any, numbers: dict[Expr, int]) -> Iterator[str]:
    """Every field of every record but for places in the source, with each expression written once."""
    if isinstance(thing, Expr):
        for expr in postorder([thing], lambda expr: expr not in numbers):
            if expr not in numbers:
                yield from _spelled_out((expr.op, expr.dtype, expr.value, expr.args), numbers)
                numbers[expr] = len(numbers)
        yield f"%{numbers[thing]}"
    elif isinstance(thing, tuple | list):
        yield f"({len(thing)}"
        for part in thing:
            yield from _spelled_out(part, numbers)
    elif isinstance(thing, float):
        yield struct.pack("d", thing).hex()  # every NaN prints alike
    elif not attrs.has(type(thing)):
        yield repr(thing)
    elif not isinstance(thing, Location):
        yield from _spelled_out((type(thing).__name__, *attrs.astuple(thing, recurse=False)), numbers)
