"""A built module as a folder. People keep these, so every version must go on loading; docs/saving.md has the format.

Each file but the index has its checksum in its name, so a save puts its files beside the old ones, and then replaces
the index. That one rename is the moment at which the folder changes from the old model to the new. Only files that
an index lists are ever deleted: the staging folder keeps the one that is not in use until they are gone.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from lightsched.errors import Error
from lightsched.ir import dtypes
from lightsched.runtime.host import HostArray
from lightsched.runtime.program import Program

if sys.platform != "win32":
    import fcntl

INDEX = "lightsched.json"
FORMAT = "lightsched model"
VERSION = 1
_DIGITS = 16  # of a SHA-256: enough against damage, which is all that a checksum beside its data can catch
_DATA_FILE = re.compile(rf"\w+\.(?P<checksum>[0-9a-f]{{{_DIGITS}}})\.(?:cu|safetensors)", re.ASCII)
_STAGING = ".lightsched-saving-"
_OLD_INDEX = "replaced.json"


def save(folder: Any, program: Program, constants: Mapping[str, HostArray]) -> None:
    path = _as_path(folder, "save")
    try:
        path.mkdir(parents=True, exist_ok=True)
        with _locked(path, to_write=True):
            _clear_away(path)  # after a save that was killed, and took perhaps all the room there is
            try:
                staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=path))
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(path / INDEX, staging / _OLD_INDEX)
                for name in _write(staging, program, constants):
                    os.replace(staging / name, path / name)
                _sync(path)
                os.replace(staging / INDEX, path / INDEX)
                _sync(path)
            finally:
                _clear_away(path)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        cause = "it is a file, not a folder" if isinstance(error, FileExistsError) else _cause(error)
        raise Error(f"cannot save to {path}: {cause}") from None


def _clear_away(folder: Path) -> None:
    """Remove what saves were staged in, and the files that only the indices in there list."""
    for staging in list(folder.glob(f"{_STAGING}*")):
        with contextlib.suppress(Error):  # with an index that cannot be read, any file may be needed
            needed = _listed(folder / INDEX)
            for index in INDEX, _OLD_INDEX:
                with contextlib.suppress(Error, OSError):  # the model is whole without this
                    for name in _listed(staging / index) - needed:
                        (folder / name).unlink(missing_ok=True)
        shutil.rmtree(staging, ignore_errors=True)


def _listed(path: Path) -> set[str]:
    """The data files of an index, if there is one. Anyone can write an index, so no other name counts."""
    index = _read_index(path) if os.path.lexists(path) else {}
    kernels = index.get("kernels")
    names = [index.get("constants"), *(kernels.values() if isinstance(kernels, dict) else ())]
    return {name for name in names if isinstance(name, str) and _DATA_FILE.fullmatch(name)}


def _write(folder: Path, program: Program, constants: Mapping[str, HostArray]) -> list[str]:
    """Write the index and the data files, and return the names of the latter."""
    kernels = {symbol: f"{symbol[:100]}.{_checksum(text.encode())}.cu" for symbol, text in program.kernels.items()}
    for symbol, name in kernels.items():
        (folder / name).write_bytes(program.kernels[symbol].encode())
    weights = None
    if constants:
        safetensors.numpy.save_file(dict(constants), unnamed := folder / "constants")
        with unnamed.open("rb") as file:
            weights = f"constants.{hashlib.file_digest(file, 'sha256').hexdigest()[:_DIGITS]}.safetensors"
        unnamed.rename(folder / weights)
    description = {key: value for key, value in program.to_json().items() if key != "kernels"}
    index = {"format": FORMAT, "version": VERSION, "constants": weights, "kernels": kernels, "description": description}
    (folder / INDEX).write_text(json.dumps(index | {"checksum": _checksum_of_index(index)}, indent=1) + "\n")
    names = [*kernels.values(), *filter(None, [weights])]
    for name in (*names, INDEX):
        shutil.copymode(folder / INDEX, folder / name)  # safetensors makes a file that only its owner can read
        with open(folder / name, "rb+") as written:
            os.fsync(written.fileno())
    return names


def load(folder: Any) -> tuple[Program, dict[str, HostArray]]:
    path = _as_path(folder, "load")
    with _locked(path, to_write=False):
        index = _read_index(path / INDEX)
        try:
            sources = {symbol: _read_data(path, name).decode() for symbol, name in index["kernels"].items()}
            try:
                program = Program.from_json(index["description"] | {"kernels": sources})
            except Error as error:
                raise Error(f"{path / INDEX}: {error}") from None
            types = {p.name: p.dtype for routine in program.functions for p in routine.signature().constants}
            return program, _views(_read_data(path, index["constants"]), types) if types else {}
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Error(f"{path / INDEX} does not describe this folder's files ({error!r})") from None


def _views(data: bytes, types: Mapping[str, str]) -> dict[str, HostArray]:
    """Of a safetensors file. The library's loaders would copy all the weights, and know no 8-bit floats in NumPy."""
    start = 8 + int.from_bytes(data[:8], "little")
    header, content = json.loads(data[8:start]), np.frombuffer(data, np.uint8, offset=start)
    return {
        name: content[slice(*header[name]["data_offsets"])].view(dtypes.to_numpy(dtype)).reshape(header[name]["shape"])
        for name, dtype in types.items()
    }


def _read_index(path: Path) -> dict[str, Any]:
    try:
        index = json.loads(_read(path))
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is damaged: {error}") from None
    if not isinstance(index, dict) or index.get("format") != FORMAT or type(index.get("version")) is not int:
        raise Error(f"{path} is damaged, or is not a file that Executable.save wrote")
    if index["version"] > VERSION:
        raise Error(f"{path} was saved in format {index['version']} by a newer lightsched; upgrade to load it")
    if index.pop("checksum", None) != _checksum_of_index(index):
        raise Error(f"{path} is damaged or was edited: its content does not match its checksum")
    return index


def _read_data(folder: Path, name: str) -> bytes:
    if not (parts := _DATA_FILE.fullmatch(name)):
        raise Error(f"{folder / INDEX} names {name!r}, which cannot be one of a model's files")
    data = _read(folder / name)
    if name.endswith(".cu"):
        data = data.replace(b"\r\n", b"\n")  # as git checks it out on Windows
    if _checksum(data) != parts["checksum"]:
        is_pointer = data.startswith(b"version https://git-lfs")
        cause = "only a pointer; run `git lfs pull`" if is_pointer else "damaged or cut short: its checksum has changed"
        raise Error(f"{folder / name} is {cause}")
    return data


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        hint = "; load takes the folder that Executable.save wrote" if path.name == INDEX else ""
        raise Error(f"cannot read {path}: {_cause(error)}{hint}") from None


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGITS]


def _checksum_of_index(index: Mapping[str, Any]) -> str:
    """Of its values, so that a formatter may lay the file out as it likes."""
    return _checksum(json.dumps(index, sort_keys=True, separators=(",", ":")).encode())


def _as_path(folder: Any, action: str) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise Error(f"{action} takes the path of a folder, not {folder!r:.80}")
    return Path(os.fsdecode(folder))


@contextlib.contextmanager
def _locked(folder: Path, to_write: bool) -> Iterator[None]:
    """Keeps a save from removing files that another process needs, on systems that can lock a folder."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, ValueError):
            if sys.platform != "win32":
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
                fcntl.flock(descriptor, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH)
        yield


def _sync(folder: Path) -> None:
    """So that a power cut cannot reorder the renames. Windows and some network file systems cannot."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        os.fsync(descriptor)
