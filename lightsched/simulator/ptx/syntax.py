"""The parsed form of PTX instructions and their operands."""

from __future__ import annotations

import re
import struct
from typing import Any

import attrs
import numpy as np

from lightsched.simulator.values import BOOL, UNSIGNED, Value


@attrs.define(eq=False)
class Register:
    name: str
    size: int  # in bytes


@attrs.define(eq=False)
class Symbol:
    """A variable. `address` is within its own state space."""

    name: str
    space: str
    address: int
    size: int


@attrs.define(eq=False)
class Label:
    position: int = -1
    targets: tuple[str, ...] = ()  # of a .branchtargets list


@attrs.define(eq=False)
class Special:
    """A read-only register such as %tid.x."""

    name: str


@attrs.define(eq=False)
class Immediate:
    text: str

    def value(self, dtype: np.dtype) -> Value:
        text = self.text
        if text[:2] in ("0f", "0F", "0d", "0D"):
            bits = bytes.fromhex(text[2:])
            if len(bits) == dtype.itemsize:
                return np.frombuffer(bits[::-1], dtype)[0]
            return dtype.type(struct.unpack(">f" if len(bits) == 4 else ">d", bits)[0])
        if dtype.kind == "f" and text[:2] not in ("0x", "0X"):
            return dtype.type(float(text))
        if dtype is BOOL:
            return np.bool_(parse_integer(text))
        bits_only = parse_integer(text) & ((1 << 8 * dtype.itemsize) - 1)
        return UNSIGNED[dtype.itemsize].type(bits_only).view(dtype)


@attrs.define(eq=False)
class Negated:
    predicate: Register


@attrs.define(eq=False)
class Address:
    """`[base + offset]`, or `[base, {coordinates}]` for a tensor map."""

    base: Any
    offset: int
    coordinates: tuple[Any, ...] = ()


# An operand is one of the classes above, a tuple of them for `{a, b}` and `a|b`, or None for the sink `_`.
Operand = Any


@attrs.define(eq=False)
class Instruction:
    opcode: str  # with its modifiers
    base: str  # without them
    operands: list[Operand]
    guard: Register | Negated | None
    place: tuple[tuple[int, int], ...]  # (file, line), then those of the calls that it was inlined into
    reads: list[Register]
    writes: list[Register]
    unused_results: int = 0  # of a vector load: how many of its last registers no instruction reads


_OCTAL = re.compile(r"-?0\d+")


def parse_integer(text: str) -> int:
    text = text.rstrip("U")
    return int(text, 8 if _OCTAL.fullmatch(text) else 0)


def registers_in(operand: Operand, found: list[Register]) -> None:
    kind = type(operand)
    if kind is Register:
        found.append(operand)
    elif kind is tuple:
        for item in operand:
            registers_in(item, found)
    elif kind is Address:
        registers_in(operand.base, found)
        registers_in(operand.coordinates, found)
    elif kind is Negated:
        found.append(operand.predicate)
