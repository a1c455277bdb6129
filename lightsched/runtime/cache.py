"""A disk cache of byte strings. It is only ever an aid: whatever goes wrong with it is a miss."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
from pathlib import Path

from lightsched.headers import get_include
from lightsched.runtime import atomic

_CHECKSUM_BYTES = 32


def directory() -> Path:
    if chosen := os.environ.get("LIGHTSCHED_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    root = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(root or os.path.expanduser("~/.cache"), "lightsched")


def key_of(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def our_sources() -> list[Path]:
    """In a clone, `kernels` and `rules` lie beside the package, and a walk does not follow its links to them."""
    kernels = Path(get_include()).parent
    folders = Path(__file__).parents[1], kernels, kernels.with_name("rules")
    kinds = "*.py", "*.cuh", "*.h"
    return sorted({path.resolve() for folder in folders for kind in kinds for path in folder.rglob(kind)})


@functools.cache
def digest_of_our_source() -> str:
    """A version number would not tell an edited checkout from the release that it began as."""
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in our_sources())).hexdigest()


def read(key: str) -> bytes | None:
    try:
        entry = (directory() / key).read_bytes()
    except OSError:
        return None
    checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return content if checksum == _checksum(key, content) else None


def write(key: str, content: bytes) -> bool:
    """Store an entry whole or not at all, and say which."""
    try:
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)  # its entries are code that we will run
        with atomic.replacing(directory() / key, permissions=0o600) as file:
            file.write(_checksum(key, content) + content)
    except OSError:
        return False
    return True


def _checksum(key: str, content: bytes) -> bytes:
    """Covers the key too, so that a sound entry under another's name is a miss."""
    return hashlib.sha256(key.encode() + content).digest()
