"""Our CUDA headers: where they are, and how they are pasted into a source and taken out again.

What is stored and cached is a whole file, so it needs no other. NVRTC gets its headers by name, for line information.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cache
from pathlib import Path

from lightsched.errors import Error

_GUARD = "#pragma once\n"
_INCLUDE = re.compile(r'^#include "([\w./]+)"$', re.MULTILINE)
_NEEDS = re.compile(r'^// needs "(\S+)"$', re.MULTILINE)
_PASTED = re.compile(r"^// ==== ((?:\w+/)?\w+\.cuh) ====\n(.*?)^// ==== end of \1 ====\n\n", re.MULTILINE | re.DOTALL)


@cache
def get_include() -> str:
    """The folder of lightsched's CUDA headers, for a compiler's `-I`."""
    package = Path(__file__).parent  # a clone without symbolic links has `kernels` beside it
    return str(((package if (package / "kernels").is_dir() else package.parent) / "kernels" / "include").resolve())


@cache
def _installed(name: str) -> str | None:
    file = Path(get_include(), name)
    return file.read_text(encoding="utf-8") if re.fullmatch(r"(\w+/)?\w+\.cuh", name) and file.is_file() else None


def preamble(names: Collection[str], paste: bool) -> str:
    """Lines that include these headers. Or all that they reach, each once and line for line, and then comments."""
    if lacking := [name for name in names if _installed(name) is None]:
        raise Error(f"a launch asks for the header {lacking[0]!r}, which lightsched does not have")
    pasted: dict[str, str] = {}

    def without_includes(text: str) -> str:
        for name in _INCLUDE.findall(text):
            if name not in pasted:
                content = without_includes(str(_installed(name)).removeprefix(_GUARD))
                pasted[name] = f"// ==== {name} ====\n{content}// ==== end of {name} ====\n\n"
        return _INCLUDE.sub(r'// needs "\1"', text)

    includes = "".join(f'#include "{name}"\n' for name in names)
    last = without_includes(includes) if paste else includes
    return "".join(pasted.values()) + last


def unpaste(source: str) -> tuple[str, dict[str, str]]:
    """The source with `#include` lines, and its headers by path. One that another release pasted has its bare name."""
    texts = {name: _GUARD + text for name, text in _PASTED.findall(source)}
    folder = Path(get_include()).as_posix()
    can_be_quoted = folder.isascii() and folder.isprintable() and not {*folder} & {'"', "\\"}
    paths = {
        name: f"{folder}/{name}" if can_be_quoted and _NEEDS.sub(r'#include "\1"', text) == _installed(name) else name
        for name, text in texts.items()
    }

    def with_includes(text: str) -> str:
        return _NEEDS.sub(lambda line: f'#include "{paths[line[1]]}"' if line[1] in paths else line[0], text)

    return with_includes(_PASTED.sub("", source)), {paths[name]: with_includes(text) for name, text in texts.items()}
