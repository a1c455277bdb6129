"""Splits a PTX module into functions and variables. Function bodies are read only when they are launched."""

from __future__ import annotations

import re

from lightsched.simulator.faults import SimulatorError
from lightsched.simulator.ptx.kernel import Kernel
from lightsched.simulator.ptx.linker import Declaration, Function, Linker, parse_declaration

_COMMENT = re.compile(r"//[^\n]*")
_FOLDER = re.compile(r"^.*/kernels/include/|^.*[/\\]")  # several headers differ only in their own folder
_FILE = re.compile(r'\n\s*\.file\s+(\d+)\s+"([^"]*)"')
_LINKAGE = r"\n(?:\.(?:visible|extern|weak|common)\s+)*"
_FUNCTION = re.compile(
    _LINKAGE + r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)([{;])",
)
_VARIABLE = re.compile(_LINKAGE + r"(\.(?:global|const|shared)\s[^;]*);")


class Program:
    """A PTX module. It holds no state of a launch, so one serves any number of them."""

    def __init__(self, text: str) -> None:
        self._files = {int(number): _FOLDER.sub("", path) for number, path in _FILE.findall(text)}
        text = "\n" + _COMMENT.sub("", text)
        self._functions: dict[str, Function] = {}
        for match in _FUNCTION.finditer(text):
            kind, results, name, parameters, directives, opener = match.groups("")
            if opener == "{":
                self._functions[name] = Function(kind == "entry", results, parameters, directives, text, match.end())
        declarations = map(parse_declaration, _VARIABLE.findall(text))
        self._variables: dict[str, Declaration] = {variable.name: variable for variable in declarations}
        self._kernels: dict[str, Kernel] = {}

    @property
    def kernel_names(self) -> list[str]:
        return [name for name, function in self._functions.items() if function.is_entry]

    def kernel(self, name: str) -> Kernel:
        if name not in self._kernels:
            if name not in self.kernel_names:
                raise SimulatorError("launch", f"no kernel named {name!r}; the module has {self.kernel_names}")
            self._kernels[name] = Kernel(name, Linker(self._functions, self._variables, name), self._files)
        return self._kernels[name]


def parse_ptx(text: str) -> Program:
    return Program(text)
