"""Searches sm_90a machine code for registers that are touched while a wgmma holds them.

The simulator runs PTX, so it cannot see this: ptxas chooses the registers, and before 13.3 it could choose wrongly.
"""

import re
from typing import NamedTuple

_LINE = re.compile(
    r"^(?P<label>[.$]\S+):|/\*[0-9a-f]{4,}\*/\s+(?P<text>(?P<guard>@\S+\s+)?(?P<rest>[A-Z].*?))\s*;", re.M
)
_REGISTER = re.compile(r"\bR(\d+)(\.64)?")
_ONLY_READ = ("BAR", "BRX", "CALL", "NANOSLEEP", "RET", "WARPSYNC")  # their first register is no result
_OPERAND_REGISTERS = 4  # of a wgmma's left operand, whatever its type


class Instruction(NamedTuple):
    text: str
    is_guarded: bool
    name: str
    modifiers: list[str]
    operands: list[str]

    def _run(self, operand, length):
        first = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
        return set(range(int(first[1]), int(first[1]) + length)) if first else set()

    def _width(self):
        modifiers = set(self.modifiers)
        if self.name in ("LDSM", "STSM"):
            return 4 if "4" in modifiers else 2 if "2" in modifiers else 1
        if "128" in modifiers or self.name in ("HMMA", "IMMA"):
            return 4
        is_pair = self.name in ("CS2R", "DADD", "DFMA", "DMUL") and "32" not in modifiers
        converts_to_pair = self.name in ("F2F", "F2I", "I2F") and self.modifiers[:1] in (["F64"], ["S64"], ["U64"])
        return 2 if is_pair or converts_to_pair or modifiers & {"64", "WIDE"} else 1

    def written(self):
        # A predicate that is a result comes before the register that is one. A store begins with its address.
        has_two_results = self.name in ("SHFL", "LOP3", "ATOMG", "ATOM") and self.operands[0].startswith("P")
        return set() if self.name in _ONLY_READ else self._run(self.operands[has_two_results], self._width())

    def touched(self):
        named = {int(first) + half for first, pair in _REGISTER.findall(self.text) for half in range(1 + bool(pair))}
        stored = self._run(self.operands[-1], self._width()) if self.name.startswith("ST") else set()
        return named | stored | self.written()

    def held(self):
        """For a wgmma: the registers of its sums, and those of its left operand unless that is in shared memory."""
        columns = int(self.modifiers[0].split("x")[1])
        sums = self._run(self.operands[0], columns // (4 if self.modifiers[1] == "F16" else 2))
        return {("sum", each) for each in sums} | {
            ("left", each) for each in self._run(self.operands[1], _OPERAND_REGISTERS)
        }


def _read(listing):
    instructions, labels = [], {}
    for line in _LINE.finditer(listing):
        if line["label"]:
            labels[line["label"]] = len(instructions)
        else:
            opcode, _, operands = line["rest"].partition(" ")
            name, *modifiers = opcode.split(".")
            operands = [each.strip() for each in operands.split(",")]
            instructions.append(Instruction(line["text"], bool(line["guard"]), name, modifiers, operands))
    return instructions, labels


def _successors(position, instruction, labels):
    assert instruction.name != "BRX" or "BRANCH_TARGETS" in instruction.text, "a jump that cannot be followed"
    jumps = instruction.name in ("BRA", "BRX", "CALL")
    targets = [
        labels[name]
        for name in re.findall(r"[.$][^\s,)\"]+", " ".join(instruction.operands))
        if jumps and name in labels
    ]
    has_condition = instruction.is_guarded or (instruction.name == "BRA" and len(instruction.operands) > 1)
    return targets + [position + 1] * (has_condition or instruction.name not in ("BRA", "BRX", "EXIT", "RET"))


def hazards_in(listing):
    """The instructions that, on some path, write a wgmma's left operand or use its sums before it is waited for."""
    instructions, labels = _read(listing)
    # Before each instruction: (role, register, age) for all that may be held. Age counts the commits since the wgmma.
    before, waiting, found = {0: frozenset()}, [0], {}
    while waiting:
        position = waiting.pop()
        instruction, held = instructions[position], before[position]
        if instruction.name.endswith("GMMA"):
            held |= {(role, register, 0) for role, register in instruction.held()}
            if instruction.operands[-1] == "gsb0":
                held = frozenset((role, register, min(age + 1, 8)) for role, register, age in held)
        elif instruction.name == "WARPGROUP" and "DEPBAR" in instruction.modifiers and not instruction.is_guarded:
            held = frozenset(each for each in held if each[2] <= int(instruction.operands[1], 16))
        elif held:
            forbidden = {"left": instruction.written(), "sum": instruction.touched()}
            if any(register in forbidden[role] for role, register, _ in held):
                found[position] = instruction.text
        for successor in _successors(position, instruction, labels):
            if successor < len(instructions) and (successor not in before or not held <= before[successor]):
                before[successor] = held | before.get(successor, held)
                waiting.append(successor)
    return [found[position] for position in sorted(found)]
