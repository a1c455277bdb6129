"""Counts from machine code, as nvdisasm prints it."""

from __future__ import annotations

import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs

from lightsched.errors import Error

_SECTION = re.compile(r"\.text\.(\w+):")
_LABEL = re.compile(r"(\.L_\w+):")
_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?(?P<opcode>[A-Z][\w.]*)(?P<operands>.*);")
_BRANCH_TARGET = re.compile(r"\.L_\w+")

_WARP_MMA = ("HMMA", "IMMA")
_LOADS = ("LDG", "LDGSTS")  # LDGSTS is cp.async
_TCGEN05 = ("UTCHMMA", "UTCIMMA", "UTCQMMA", "UTCOMMA")
_TELLING = ("HGMMA", "IGMMA", "QGMMA", *_TCGEN05, *_WARP_MMA, "UTMALDG", "UTMASTG", "LDGSTS")


@attrs.frozen
class Code:
    """A run of instructions, each as its opcode with modifiers."""

    opcodes: Sequence[str]

    def matching(self, *mnemonics: str) -> list[str]:
        return [opcode for opcode in self.opcodes if opcode.partition(".")[0] in mnemonics]

    def access_bits(self, *mnemonics: str) -> list[int]:
        """The widths that these loads or stores have. One with no width among its modifiers has 32 bits."""

        def bits(opcode: str) -> int:
            widths = (modifier.lstrip("US") for modifier in opcode.split(".")[1:])
            return next((int(width) for width in widths if width.isdigit()), 32)

        return sorted({bits(opcode) for opcode in self.matching(*mnemonics)})


@attrs.frozen
class Kernel:
    code: Code
    inner_loops: Sequence[Code]

    @property
    def main_loop(self) -> Code | None:
        """The densest loop that is a whole k-tile of `mma.sync`: global loads, a barrier and no loop inside."""
        parts = (_WARP_MMA, _LOADS, ("BAR", "SYNCS"))
        steps = [loop for loop in self.inner_loops if all(loop.matching(*part) for part in parts)]
        return min(steps, key=_per_mma, default=None)

    @property
    def instructions_per_mma(self) -> float | None:
        return _per_mma(loop) if (loop := self.main_loop) else None

    @property
    def load_bits(self) -> list[int]:
        return (self.main_loop or self.code).access_bits(*_LOADS)

    @property
    def store_bits(self) -> list[int]:
        return self.code.access_bits("STG")

    @property
    def spills(self) -> bool:
        return bool(self.code.matching("LDL", "STL"))

    @property
    def units(self) -> list[str]:
        """The tensor-core and asynchronous-copy instructions that it has."""
        return [mnemonic for mnemonic in _TELLING if self.code.matching(mnemonic)]

    @property
    def has_tensor_cores(self) -> bool:
        return any(unit.endswith("MMA") for unit in self.units)


def _per_mma(loop: Code) -> float:
    return len(loop.opcodes) / len(loop.matching(*_WARP_MMA))


def kernels_in(cubin: bytes) -> dict[str, Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.cubin")
        path.write_bytes(cubin)
        done = subprocess.run([find_nvdisasm(), "-c", str(path)], capture_output=True, text=True)
    if done.returncode:
        raise Error(f"nvdisasm cannot read a kernel: {done.stderr.strip()}")
    return read_listing(done.stdout)


def find_nvdisasm() -> str:
    from_wheel = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/nvdisasm*")
    program = next(map(str, from_wheel), None) or shutil.which("nvdisasm")
    if program is None:
        raise Error("reading machine code needs nvdisasm: pip install nvidia-cuda-nvdisasm")
    return program


def read_listing(listing: str) -> dict[str, Kernel]:
    sections: dict[str, list[str]] = {}
    lines: list[str] = []
    for line in listing.splitlines():
        if section := _SECTION.match(line):
            lines = sections[section[1]] = []
        lines.append(line)
    return {name: _read_kernel(lines) for name, lines in sections.items()}


def _read_kernel(lines: Sequence[str]) -> Kernel:
    opcodes: list[str] = []
    passed: dict[str, int] = {}  # the labels so far, so a branch to one of them goes backwards
    loop_ends: dict[int, int] = {}
    for line in lines:
        if label := _LABEL.match(line):
            passed[label[1]] = len(opcodes)
        elif instruction := _INSTRUCTION.match(line):
            opcodes.append(instruction["opcode"])
            target = _BRANCH_TARGET.search(instruction["operands"])
            if opcodes[-1].startswith("BRA") and target and target[0] in passed:
                loop_ends[passed[target[0]]] = len(opcodes)
    return Kernel(Code(opcodes), [Code(opcodes[start:end]) for start, end in _innermost(loop_ends)])


def _innermost(loop_ends: dict[int, int]) -> Iterator[tuple[int, int]]:
    for start, end in loop_ends.items():
        if not any(start < other < end for other in loop_ends):
            yield start, end
