"""TVMScript from files, text and TVM's own objects, however an editor or a paste has left it."""

from __future__ import annotations

import ast
import json
import math
import os
import re
import unicodedata
import warnings
from typing import Any

import charset_normalizer
from charset_normalizer.utils import any_specified_encoding

from lightsched import interpreter
from lightsched.errors import Error, Location
from lightsched.frontend.script import TypeParameters, read_module
from lightsched.frontend.tvmscript.expansion import check_text
from lightsched.frontend.tvmscript.objects import Weights
from lightsched.frontend.tvmscript.pastes import code_in, dedent
from lightsched.frontend.tvmscript.syntax import syntax_tree
from lightsched.ir import limits
from lightsched.ir.function import Module

# Besides one that the file declares. With more to choose from, a name with an accent could be misread.
_ENCODINGS = ("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1")
# What web pages and word processors leave in pasted code.
_INVISIBLE = {0xFEFF: None, 0x200B: None, 0x1A: None, 0xA0: " ", 0x202F: " ", 0x3000: " "}
# Python reads `def main[n](...)` only from 3.12 on, so the brackets are taken out first.
_TYPE_PARAMETERS = re.compile(r"^([ \t]*(?:def|class)[ \t]+\w+[ \t]*)\[([^\[\]]*)\]", re.MULTILINE)
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")  # as `mod.show()` prints
# A ModelProto: its ir_version, and then the tag of a field from producer_name to opset_import.
_ONNX = re.compile(rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]")
_FROM_EXPORT = "call ls.build(torch.export.load(path))"
_FROM_ONNX = (
    "Import it with TVM, as mod = tvm.relax.frontend.onnx.from_onnx(onnx.load(path)), "
    "and call ls.build(tvm.relax.transform.LegalizeOps()(mod), function='main')"
)


def load(path: str | os.PathLike[str]) -> Module:
    """Read the TVMScript functions in a file. The file is never executed, and TVM is not needed."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"load takes the path of a file, not {type(path).__name__}")
    name = os.fsdecode(path)
    if "\n" in name:
        raise Error("load takes the path of a file; for TVMScript text, use parse")
    try:
        with open(name, "rb") as file:
            data = file.read(limits.MAX_SOURCE_BYTES + 1)
    except (OSError, ValueError) as problem:
        hint = "; a saved model's folder goes to ls.Executable.load" if os.path.isdir(name) else ""
        raise Error(f"cannot read {name}: {getattr(problem, 'strerror', None) or problem}{hint}") from None
    return _parse(data, name)


def parse(text: str | bytes) -> Module:
    """Read the TVMScript functions in some text. It is never executed, and TVM is not needed."""
    if not isinstance(text, str | bytes):
        raise Error(f"parse takes TVMScript text, not {type(text).__name__}; for a file, use load")
    return _parse(text, "<script>")


def from_object(thing: Any) -> Module:
    """Read what `thing.script()` prints, with the weights that it holds."""
    text = thing.script()
    if not isinstance(text, str):
        raise Error(f"{type(thing).__name__}.script() must return text, not {type(text).__name__}")
    return _parse(text, f"<{type(thing).__name__}.script()>", Weights(thing))


@interpreter.long_pass
def _parse(source: str | bytes, file: str, weights: Weights | None = None) -> Module:
    if isinstance(source, bytes) and _ONNX.match(source):
        raise Error(f"{file} is an ONNX model, and only TVMScript is read. {_FROM_ONNX}")
    if isinstance(source, bytes) and source.startswith(b"PK\3\4"):
        raise Error(f"{file} is an archive, not TVMScript. If torch.export.save wrote it, {_FROM_EXPORT}")
    if len(source) > limits.MAX_SOURCE_BYTES:
        raise Error(f"the file is larger than {limits.MAX_SOURCE_BYTES // 2**20} MiB, the limit", Location(file, 1))
    text = source if isinstance(source, str) else _decode(source)
    if (cells := _notebook_code(text)) is not None:
        text, file = cells, f"{file} (its code cells)"
    text = re.sub(r"\r*\n|\r", "\n", text) if "\r" in text else text
    text = text if text.isascii() and "\x1a" not in text else text.translate(_INVISIBLE)
    if "\0" in text:
        raise Error("this is not a text file", Location(file, text.count("\n", 0, text.index("\0")) + 1))
    text = _COLOURS.sub("", text)
    check_text(text, file)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python's remarks on the file's style
            tree, type_parameters = _code_or_paste(text, file)
            return read_module(tree, file, type_parameters, weights)
    except RecursionError:
        raise Error("the code is nested too deeply", Location(file, 1)) from None


def _code_or_paste(text: str, file: str) -> tuple[ast.Module, TypeParameters]:
    """Text that is Python as it stands is never taken for a paste."""
    code, type_parameters = _take_type_parameters(dedent(text))
    try:
        return syntax_tree(code, file), type_parameters
    except Error:
        pasted, type_parameters = _take_type_parameters(code_in(text))
        if pasted == code:
            raise
    return syntax_tree(pasted, file), type_parameters


def _notebook_code(text: str) -> str | None:
    try:
        cells = json.loads(text)["cells"] if '"nbformat"' in text else None
        return (
            None
            if cells is None
            else "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
        )
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _decode(data: bytes) -> str:
    encodings = [any_specified_encoding(data) or "utf_8", *_ENCODINGS]
    return str(charset_normalizer.from_bytes(data, threshold=math.inf, cp_isolation=encodings).best())


def _take_type_parameters(text: str) -> tuple[str, dict[int, dict[str, str]]]:
    found: dict[int, dict[str, str]] = {}
    line, position = 1, 0

    def take(match: re.Match[str]) -> str:
        nonlocal line, position
        line, position = line + text.count("\n", position, match.start()), match.start()
        parts = (part.partition(":") for part in re.sub("#.*", "", match[2]).split(",") if part.strip())
        found[line] = {
            unicodedata.normalize("NFKC", name.strip()): "int32" if "int32" in bound else "int64"
            for name, _, bound in parts
        }
        return match[1] + "\\\n" * match[2].count("\n")

    return _TYPE_PARAMETERS.sub(take, text), found
