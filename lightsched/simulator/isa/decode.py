"""Turns instructions into closures. The `ops_*` modules register a decoder for each opcode that they model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from lightsched.simulator.faults import Fault
from lightsched.simulator.ptx.syntax import Address, Immediate, Instruction, Negated, Operand, Register, Special, Symbol
from lightsched.simulator.threads import ThreadGroup
from lightsched.simulator.values import BOOL, DTYPES, U32, UNSIGNED, Value, blend, both, collapse, reinterpret

Step = Callable[[ThreadGroup], None]
Reader = Callable[[ThreadGroup], Value]
Decoder = Callable[["Op"], Step]

_DECODERS: dict[str, Decoder] = {}
_FLOAT_DECODERS: dict[str, Decoder] = {}
_FLOAT_TYPES = frozenset({"f16", "bf16", "f16x2", "bf16x2", "f32", "f32x2", "f64"})


def decodes(*names: str, floats: bool = False) -> Callable[[Decoder], Decoder]:
    """Registers a decoder for opcodes that start with one of `names`. The longest name wins.

    With `floats`, it is for the floating-point types only.
    """

    def register(decoder: Decoder) -> Decoder:
        (_FLOAT_DECODERS if floats else _DECODERS).update(dict.fromkeys(names, decoder))
        return decoder

    return register


class Op:
    """An instruction being decoded. A decoder takes the modifiers it models; any left over refuse the instruction."""

    def __init__(self, instruction: Instruction, name: str, words: list[str], slots: dict[Any, int]) -> None:
        self.instruction = instruction
        self.name = name
        self.operands = instruction.operands
        self.types = [word for word in words if word in DTYPES]
        self.modifiers = [word for word in words if word not in DTYPES]
        self.hidden_results: list[int] = []  # slots written that no operand names
        self._slots = slots

    @property
    def type(self) -> str:
        if not self.types:
            self.refuse()
        return self.types[-1]

    @property
    def dtype(self) -> np.dtype:
        return DTYPES[self.type]

    @property
    def bits_dtype(self) -> np.dtype:
        """For operations that ignore the sign. Most integer registers then never change dtype."""
        dtype = self.dtype
        return UNSIGNED[dtype.itemsize] if dtype.kind == "i" else dtype

    def take(self, *choices: str) -> str | None:
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def require(self, *choices: str) -> str:
        return self.take(*choices) or self.refuse()

    def ignore(self, *choices: str) -> None:
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in choices]

    def refuse(self) -> NoReturn:
        raise Fault("unsupported", "the simulator does not model this instruction")

    def slot(self, operand: Operand) -> int:
        """Where a register lives. The sink `_` has a slot too."""
        if operand not in self._slots:
            self.refuse()
        return self._slots[operand]

    def constant(self, operand: Operand) -> int:
        if not isinstance(operand, Immediate):
            self.refuse()
        return int(operand.value(DTYPES["s64"]))

    def reader(self, operand: Operand, dtype: np.dtype) -> Reader:
        kind = type(operand)
        if kind is Register:
            slot = self._slots[operand]

            def read(group: ThreadGroup) -> Value:
                value = group.registers[slot]
                return value if value.dtype is dtype else reinterpret(value, dtype)

            return read
        if kind is Symbol and operand.space == "shared":
            return lambda group: dtype.type(operand.address + group.team.shared.rank_bits)
        if kind is Immediate or kind is Symbol:
            value = operand.value(dtype) if kind is Immediate else dtype.type(operand.address)
            return lambda group: value
        if kind is Special:
            if dtype is U32:
                return lambda group: group.team.special(operand.name)
            return lambda group: group.team.special(operand.name).astype(dtype)
        if kind is Negated:
            positive = self.reader(operand.predicate, BOOL)
            return lambda group: ~positive(group)
        self.refuse()

    def address(self, operand: Operand, dtype: np.dtype) -> Reader:
        if type(operand) is not Address:
            self.refuse()
        base = self.reader(operand.base, dtype)
        if not operand.offset:
            return base
        offset = dtype.type(operand.offset % (1 << 8 * dtype.itemsize))
        return lambda group: base(group) + offset

    def compute(self, function: Callable[..., Value], *dtypes: np.dtype) -> Step:
        """The step `operands[0] = function(*operands[1:])`, with the sources read as `dtypes`."""
        if len(self.operands) != len(dtypes) + 1:
            self.refuse()
        result = self.slot(self.operands[0])
        readers = [self.reader(operand, dtype) for operand, dtype in zip(self.operands[1:], dtypes, strict=True)]
        return _computation(result, function, readers)


def _computation(result: int, function: Callable[..., Value], readers: Sequence[Reader]) -> Step:
    # Spelt out by arity because this is the interpreter's innermost loop.
    if len(readers) == 1:
        (a,) = readers

        def step(group: ThreadGroup) -> None:
            group.registers[result] = function(a(group))
    elif len(readers) == 2:
        a, b = readers

        def step(group: ThreadGroup) -> None:
            group.registers[result] = function(a(group), b(group))
    elif len(readers) == 3:
        a, b, c = readers

        def step(group: ThreadGroup) -> None:
            group.registers[result] = function(a(group), b(group), c(group))
    else:

        def step(group: ThreadGroup) -> None:
            group.registers[result] = function(*[read(group) for read in readers])

    return step


def no_effect(group: ThreadGroup) -> None:
    """The step of a hint."""


_FOUND: dict[str, tuple[Decoder | None, str, list[str]]] = {}


def _find_decoder(opcode: str) -> tuple[Decoder | None, str, list[str]]:
    if opcode not in _FOUND:
        words = opcode.split(".")
        table = {**_DECODERS, **_FLOAT_DECODERS} if words[-1] in _FLOAT_TYPES else _DECODERS
        length = next((n for n in range(len(words), 1, -1) if ".".join(words[:n]) in table), 1)
        name = ".".join(words[:length])
        _FOUND[opcode] = table.get(name), name, words[length:]
    return _FOUND[opcode]


def decode(instruction: Instruction, slots: dict[Any, int]) -> Step:
    decoder, name, words = _find_decoder(instruction.opcode)
    op = Op(instruction, name, words, slots)
    if decoder is None:
        op.refuse()
    step = decoder(op)
    if op.modifiers:
        raise Fault("unsupported", f"the simulator does not model the modifier .{op.modifiers[0]} here")
    if instruction.guard is None:
        return step
    results = [slots[register] for register in instruction.writes] + op.hidden_results
    return _guarded(step, op.reader(instruction.guard, BOOL), results)


def _guarded(step: Step, read_guard: Reader, results: list[int]) -> Step:
    def guarded(group: ThreadGroup) -> None:
        guard = read_guard(group)
        passing = np.count_nonzero(guard)
        if passing == guard.size:
            step(group)
            return
        outer = group.mask
        mask = both(outer, guard)
        if not passing or (outer is not None and not mask.any()):
            return
        registers = group.registers
        before = [registers[slot] for slot in results]
        group.mask = collapse(mask)
        step(group)
        group.mask = outer
        for slot, old in zip(results, before, strict=True):
            registers[slot] = blend(guard, registers[slot], old)

    return guarded
