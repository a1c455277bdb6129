"""The few questions that go straight to the CUDA driver, so that choosing a target needs no CuPy."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

import attrs

from lightsched import forking

# Each field of `Gpu`, and its CU_DEVICE_ATTRIBUTE.
_ATTRIBUTES = {
    "major": "COMPUTE_CAPABILITY_MAJOR",
    "minor": "COMPUTE_CAPABILITY_MINOR",
    "sms": "MULTIPROCESSOR_COUNT",
    "shared_per_block": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "shared_per_sm": "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
    "threads_per_sm": "MAX_THREADS_PER_MULTIPROCESSOR",
    "blocks_per_sm": "MAX_BLOCKS_PER_MULTIPROCESSOR",
    "l2_bytes": "L2_CACHE_SIZE",
    "clock_khz": "CLOCK_RATE",
    "memory_clock_khz": "MEMORY_CLOCK_RATE",
    "bus_bits": "GLOBAL_MEMORY_BUS_WIDTH",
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
    memory_bytes: int = 0

    @property
    def capability(self) -> int:
        return 10 * self.major + self.minor


@functools.cache
@forking.held_off()
def bindings() -> Any:
    """`cuda.bindings.driver`, or why it cannot be used. Each of its calls returns a status, 0 for success, first."""
    try:
        from cuda.bindings import driver as cuda
    except ImportError:
        return "cuda-bindings is not installed"
    try:
        cuda.cuDriverGetVersion()  # the first call loads the driver's library
    except RuntimeError:
        return "no NVIDIA driver is installed"
    return cuda


@functools.cache
@forking.held_off()
def library() -> ctypes.CDLL:
    """The driver itself, for a call whose memory must be ours. Only for use once `bindings` has found it."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def version() -> int:
    """The newest CUDA that the driver supports, as 13010 for 13.1, or 0 with no driver."""
    cuda = bindings()
    return 0 if isinstance(cuda, str) else cuda.cuDriverGetVersion()[1] or 0


@forking.held_off()
def why_no_gpu() -> str | None:
    """Why no GPU can be used, or None if one can."""
    cuda = bindings()
    if isinstance(cuda, str):
        return cuda
    (status,) = cuda.cuInit(0)
    if status and status != cuda.CUresult.CUDA_ERROR_NO_DEVICE:
        return f"the NVIDIA driver does not start (cuInit returned {status.name})"
    return None if cuda.cuDeviceGetCount()[1] else "the NVIDIA driver sees no GPU"


def current_gpu() -> Gpu | None:
    """The GPU that this thread has made current, else the first one, else None. Creates no context."""
    if why_no_gpu():
        return None
    has_no_context, device = bindings().cuCtxGetDevice()
    return describe(0 if has_no_context else int(device))


def has_context(ordinal: int) -> bool:
    """Whether this thread has a context on that GPU, or the process has the one that its threads share."""
    cuda = bindings()
    has_none, current = cuda.cuCtxGetDevice()
    _, _, is_active = cuda.cuDevicePrimaryCtxGetState(cuda.cuDeviceGet(ordinal)[1])
    return bool(is_active) or (not has_none and int(current) == ordinal)


def describe(ordinal: int) -> Gpu:
    cuda = bindings()
    _, device = cuda.cuDeviceGet(ordinal)
    _, name = cuda.cuDeviceGetName(256, device)

    _, memory_bytes = cuda.cuDeviceTotalMem(device)

    def attribute(suffix: str) -> int:
        code = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{suffix}")
        return cuda.cuDeviceGetAttribute(code, device)[1] or 0

    values = {field: attribute(suffix) for field, suffix in _ATTRIBUTES.items()}
    return Gpu(name=name.partition(b"\0")[0].decode(errors="replace"), memory_bytes=memory_bytes or 0, **values)
