"""Turns one entry into a flat list of instructions: names resolved, calls inlined, variables laid out."""

from __future__ import annotations

import re
from typing import Any

import attrs
import numpy as np

from lightsched.integers import round_up
from lightsched.simulator.faults import SimulatorError
from lightsched.simulator.memory.space import FIRST_VARIABLE_REGION, SHARED_BASE, Buffer
from lightsched.simulator.ptx.flow import ALLOCATIONS
from lightsched.simulator.ptx.syntax import (
    Address,
    Immediate,
    Instruction,
    Label,
    Negated,
    Operand,
    Register,
    Special,
    Symbol,
    parse_integer,
    registers_in,
)
from lightsched.simulator.values import DTYPES

_STATEMENT = re.compile(r"\s*(?:\.loc\s([^\n]*)|([{}])|([\w$]+)\s*:(?!:)|(?:@(\S+)\s+)?([^\s;]+)\s*([^;]*);)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s][^,]*")
_DECLARATION = re.compile(r"(.*?)([\w$%]+)\s*((?:\[\d*\])*)\s*(?:=(.*))?", re.DOTALL)
_ADDRESS = re.compile(r"\[\s*([^\s+,\]]+)\s*(?:\+\s*([^\s,\]]+))?\s*(?:,\s*(\{[^}]*\})\s*)?\]")

# Their first operand is read, not written.
_NO_RESULT = frozenset({"assertfail", "bar", "barrier", "bra", "brx", "nanosleep", "setmaxnreg"})


@attrs.frozen
class Function:
    is_entry: bool
    results: str
    parameters: str
    directives: str
    text: str
    body_start: int


@attrs.frozen
class Declaration:
    name: str
    space: str
    dtype: np.dtype
    size: int  # 0 for dynamic shared memory
    alignment: int
    initialiser: str | None


def parse_declaration(text: str) -> Declaration:
    match = _DECLARATION.fullmatch(text.strip())
    words = match[1].replace(".", " ").split() if match else []
    dtype = next((DTYPES[word] for word in words if word in DTYPES), None)
    if match is None or dtype is None:
        raise SimulatorError("unsupported", f"the simulator does not model the declaration `{text.strip()[:80]}`")
    size = dtype.itemsize
    for extent in re.findall(r"\[(\d*)\]", match[3]):
        size *= int(extent or 0)
    # After .ptr, an alignment describes the memory pointed to.
    aligned = "align" in words and "ptr" not in words
    alignment = int(words[words.index("align") + 1]) if aligned else dtype.itemsize
    return Declaration(match[2], words[0], dtype, size, alignment, match[4])


def _declarations(text: str) -> list[Declaration]:
    return [parse_declaration(item) for item in text.split(",") if item.strip()]


class _Scope:
    """The names of one `{ }` block. `names` also caches every operand text resolved in it."""

    def __init__(self, parent: _Scope | None) -> None:
        self.parent = parent
        self.names: dict[str, Operand] = {}
        self.families: dict[str, int] = {}  # `.reg .b32 %r<9>` declares the family %r, of size 4

    def find(self, name: str) -> Operand:
        scope: _Scope | None = self
        family = name.rstrip("0123456789")
        while scope is not None:
            if name in scope.names:
                return scope.names[name]
            if family in scope.families:
                register = scope.names[name] = Register(name, scope.families[family])
                return register
            scope = scope.parent
        return None


class Linker:
    def __init__(self, functions: dict[str, Function], variables: dict[str, Declaration], entry: str) -> None:
        self._functions = functions
        self._variables = variables
        self._module = _Scope(None)
        self._dynamic: list[tuple[Symbol, int]] = []
        self._inlining = [entry]
        self._statements: list[tuple[Any, ...]] = []
        self._sizes = {"shared": 0, "local": 0, "param": 0}
        self.constants: dict[int, Buffer] = {}
        self.directives = functions[entry].directives

        scope = _Scope(self._module)
        self.parameters = [self._declare(item, scope, "param") for item in _declarations(functions[entry].parameters)]
        self._read_body(functions[entry], scope, None, ())
        self._emit(None, "ret", "", scope, ())
        self.instructions = [self._resolve(*statement) for statement in self._statements]

        self.static_shared_bytes = round_up(self._sizes["shared"], max((a for _, a in self._dynamic), default=1))
        for symbol, _ in self._dynamic:
            symbol.address = SHARED_BASE + self.static_shared_bytes
        self.local_bytes = self._sizes["local"]
        self.parameter_bytes = self._sizes["param"]

    def _declare(self, variable: Declaration, scope: _Scope, space: str) -> Symbol:
        symbol = scope.names[variable.name] = Symbol(variable.name, space, 0, variable.size)
        if space in ("global", "const"):
            symbol.address = self._add_constant(variable).address
        elif space == "shared" and variable.size == 0:
            self._dynamic.append((symbol, variable.alignment))
        else:
            offset = round_up(self._sizes[space], variable.alignment)
            self._sizes[space] = offset + variable.size
            symbol.address = offset + (SHARED_BASE if space == "shared" else 0)
        return symbol

    def _add_constant(self, variable: Declaration) -> Buffer:
        items = re.findall(r"[^\s,{}]+", variable.initialiser or "")
        if not all(item[0] in "-0123456789" for item in items):
            raise SimulatorError("unsupported", f"the simulator does not model the addresses in {variable.name}")
        data = np.zeros(variable.size // variable.dtype.itemsize, variable.dtype)
        data[: len(items)] = [Immediate(item).value(variable.dtype) for item in items]
        region = FIRST_VARIABLE_REGION + len(self.constants)
        self.constants[region] = Buffer(variable.name, region, variable.size, data.view(np.uint8), writable=False)
        return self.constants[region]

    def _emit(self, guard: str | None, opcode: str, operands: str | Label, scope: _Scope, place: Any) -> None:
        self._statements.append((guard, opcode, operands, scope, place))

    def _read_body(self, function: Function, outer: _Scope, return_to: Label | None, caller: Any) -> None:
        scope, place = outer, caller
        inlined_at: dict[tuple[str, ...], Any] = {}
        label = Label()
        for match in _STATEMENT.finditer(function.text, function.body_start):
            location, brace, name, guard, opcode, rest = match.groups()
            if opcode and opcode[0] != ".":
                if opcode.startswith(("call", "ret", "exit", "bar", "brx", "mbarrier.t", *ALLOCATIONS)):
                    self._read_control(guard, opcode, rest, scope, place, return_to)
                else:
                    self._statements.append((guard, opcode, rest, scope, place))
            elif location:
                words = location.replace(",", " ").split()
                callers = inlined_at.get(tuple(words[-3:]), ()) if "inlined_at" in words else caller
                place = inlined_at[tuple(words[:3])] = ((int(words[0]), int(words[1])), *callers)
            elif name:
                label = scope.names[name] = Label(len(self._statements))
            elif brace == "{":
                scope = _Scope(scope)
            elif brace:
                if scope is outer or scope.parent is None:
                    return
                scope = scope.parent
            elif opcode == ".branchtargets":
                label.targets = tuple(rest.replace(",", " ").split())
            elif opcode != ".pragma":
                self._read_declaration(f"{opcode} {rest}", scope)

    def _read_declaration(self, text: str, scope: _Scope) -> None:
        if not text.startswith(".reg"):
            variable = parse_declaration(text)
            # The arguments of a call live in the thread's local memory, where the inlined callee finds them.
            self._declare(variable, scope, "local" if variable.space == "param" else variable.space)
            return
        _, kind, *names = text.replace(".", " ").replace(",", " ").split()
        if kind not in DTYPES:
            raise SimulatorError("unsupported", f"the simulator does not model the declaration `{text}`")
        for name in names:
            if "<" in name:
                scope.families[name.partition("<")[0]] = DTYPES[kind].itemsize
            else:
                scope.names[name] = Register(name, DTYPES[kind].itemsize)

    def _read_control(
        self, guard: str | None, opcode: str, rest: str, scope: _Scope, place: Any, return_to: Label | None
    ) -> None:
        """Reads an instruction that may end a basic block. Its guard becomes a branch around it."""
        after = Label()
        if guard:
            self._emit(guard[1:] if guard[0] == "!" else "!" + guard, "bra", after, scope, place)
        if opcode.startswith("call"):
            self._inline(rest, scope, place)
        elif opcode.startswith("ret") and return_to is not None:
            self._emit(None, "bra", return_to, scope, place)
        else:
            self._emit(None, opcode, rest, scope, place)
        after.position = len(self._statements)

    def _inline(self, call: str, scope: _Scope, place: Any) -> None:
        parts = [part.strip() for part in _OPERAND.findall(call)]
        name = next(part for part in parts if part[0] != "(")
        if name == "__assertfail":  # the driver supplies it. Its first argument is the message
            inner = _Scope(scope)
            inner.names["%message"] = Register("%message", 8)
            self._emit(None, "ld.param.b64", f"%message, [{parts[-1][1:].split(',')[0].strip()}]", inner, place)
            self._emit(None, "assertfail", "%message", inner, place)
            return
        if name not in self._functions or name in self._inlining:
            self._emit(None, f"call.{name}", "", scope, place)  # refused if a thread gets there
            return
        function = self._functions[name]
        actuals = [word for part in parts if part[0] == "(" for word in part[1:-1].replace(",", " ").split()]
        inner = _Scope(self._module)
        for formal, actual in zip(_declarations(f"{function.results},{function.parameters}"), actuals, strict=True):
            inner.names[formal.name] = scope.find(actual)
        end = Label()
        self._inlining.append(name)
        self._read_body(function, inner, end, place)
        self._inlining.pop()
        end.position = len(self._statements)

    def _resolve(self, guard: str | None, opcode: str, text: str | Label, scope: _Scope, place: Any) -> Instruction:
        base = opcode.partition(".")[0]
        if isinstance(text, Label):
            operands: list[Operand] = [text]
        else:
            known = scope.names
            operands = [known.get(item) or self._operand(item, scope) for item in _OPERAND.findall(text)]
        if base == "brx":
            operands[1] = tuple(scope.find(name) for name in operands[1].targets)
        reads: list[Register] = []
        writes: list[Register] = []
        has_no_result = base in _NO_RESULT or opcode.startswith(ALLOCATIONS)
        found = reads if has_no_result or not operands or type(operands[0]) is Address else writes
        for operand in operands:
            registers_in(operand, found)
            found = reads
        condition = self._operand(guard, scope) if guard else None
        if condition is not None or base == "wgmma":
            registers_in(condition, reads)
            reads += writes
        return Instruction(opcode, base, operands, condition, place, reads, writes)

    def _operand(self, text: str, scope: _Scope) -> Operand:
        text = text.strip()
        first = text[0]
        if first in "-0123456789":
            operand = scope.names[text] = Immediate(text)
            return operand
        if first == "{":
            return tuple(self._operand(item, scope) for item in text[1:-1].split(","))
        if first == "[" and (match := _ADDRESS.fullmatch(text)):
            coordinates = self._operand(match[3], scope) if match[3] else ()
            return Address(self._operand(match[1], scope), parse_integer(match[2] or "0"), coordinates)
        if "|" in text:
            return tuple(self._operand(item, scope) for item in text.split("|"))
        if first == "!":
            return Negated(self._operand(text[1:], scope))
        if text == "_":
            return None
        if (found := scope.find(text)) is not None:
            return found
        if text in self._variables:
            return self._declare(self._variables[text], self._module, self._variables[text].space)
        return Immediate("32") if text == "WARP_SZ" else Special(text)
