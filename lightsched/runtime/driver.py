"""The few questions that go straight to the CUDA driver, so that choosing a target needs no CuPy."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

import attrs

# Values of CUdevice_attribute.
ATTRIBUTES = {
    "clock_khz": 13,
    "sms": 16,
    "memory_clock_khz": 36,
    "bus_bits": 37,
    "l2_bytes": 38,
    "threads_per_sm": 39,
    "major": 75,
    "minor": 76,
    "shared_per_sm": 81,
    "shared_per_block": 97,
    "blocks_per_sm": 106,
}


@attrs.frozen(kw_only=True)
class Gpu:
    """A GPU as its driver describes it. An attribute that the driver does not know is 0."""

    name: str
    major: int
    minor: int
    sms: int
    shared_per_block: int
    shared_per_sm: int
    threads_per_sm: int
    blocks_per_sm: int
    l2_bytes: int
    clock_khz: int
    memory_clock_khz: int
    bus_bits: int

    @property
    def capability(self) -> int:
        return 10 * self.major + self.minor


@functools.cache
def library() -> Any:
    """The driver's library, or None where none is installed."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def version() -> int:
    """The newest CUDA that the driver supports, as 13010 for 13.1, or 0 with no driver."""
    number = ctypes.c_int(0)
    if library() is not None:
        library().cuDriverGetVersion(ctypes.pointer(number))
    return number.value


def why_no_gpu() -> str | None:
    """Why no GPU can be used, or None if one can."""
    if library() is None:
        return "no NVIDIA driver is installed"
    status, count = library().cuInit(0), ctypes.c_int(0)
    if status not in (0, 100):  # 100 is CUDA_ERROR_NO_DEVICE
        return f"the NVIDIA driver does not start (cuInit returned {status})"
    library().cuDeviceGetCount(ctypes.pointer(count))
    return None if count.value else "the NVIDIA driver sees no GPU"


def current_gpu() -> Gpu | None:
    """The GPU that this thread has made current, else the first one, else None. Creates no context."""
    if why_no_gpu():
        return None
    device = ctypes.c_int(0)
    has_context = library().cuCtxGetDevice(ctypes.pointer(device)) == 0
    return describe(device.value if has_context else 0)


def describe(ordinal: int) -> Gpu:
    cuda, device = library(), ctypes.c_int(0)
    cuda.cuDeviceGet(ctypes.pointer(device), ordinal)
    name = ctypes.create_string_buffer(256)
    cuda.cuDeviceGetName(name, len(name), device)

    def attribute(code: int) -> int:
        value = ctypes.c_int(0)
        return 0 if cuda.cuDeviceGetAttribute(ctypes.pointer(value), code, device) else value.value

    values = {key: attribute(code) for key, code in ATTRIBUTES.items()}
    return Gpu(name=name.value.decode(errors="replace"), **values)
