"""CuPy, and kernels compiled for one GPU and loaded onto it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lightsched import forking
from lightsched.errors import Error
from lightsched.runtime import tensor_maps
from lightsched.runtime.compiler import Compiled, CompileError, compile_kernels, nvrtc_version
from lightsched.runtime.libraries import CuPyLibrary, Library, TorchLibrary
from lightsched.target import cuda_driver as driver
from lightsched.target.arch import OLDEST_CAPABILITY, Arch

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # CUfunction_attribute
_SHARED_WITHOUT_OPT_IN = 48 * 1024


@forking.held_off()
def why_unusable() -> str | None:
    """Why kernels cannot run on a GPU here, or None if they can."""
    if reason := driver.why_no_gpu():
        return reason
    if (gpu := driver.current_gpu()) and gpu.capability < OLDEST_CAPABILITY:
        return f"the {gpu.name} (sm_{gpu.capability}) is older than sm_{OLDEST_CAPABILITY}"
    if driver.version() // 1000 < nvrtc_version()[0]:
        return (
            f"the driver supports CUDA {driver.version() // 1000} but NVRTC is from CUDA {nvrtc_version()[0]}: "
            "update the driver, or install the packages for the driver's CUDA"
        )
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        return f"CuPy does not work ({' '.join(str(error).split())[:200]})"
    return None


def arch_for(gpu: driver.Gpu, scheduled_for: str) -> str:
    """Source is compiled for the GPU at hand, whatever it was scheduled for."""
    arch = Arch.named(scheduled_for)
    return arch.name if arch.is_specific and arch.runs_on(gpu.capability) else f"sm_{gpu.capability}"


class Context:
    """What all built functions in a process share."""

    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        self.cupy_library = CuPyLibrary(cupy)
        self.encode_tensor_map = functools.lru_cache(4096)(self._encode_tensor_map)
        self.describe_gpu = functools.cache(driver.describe)
        self._kernels: dict[tuple[int, str, str], Any] = {}  # never unloaded: a graph may hold a kernel
        self._lock = threading.Lock()

    @functools.cached_property
    def torch_library(self) -> Library:
        return TorchLibrary(self.cupy_library)

    @contextlib.contextmanager
    def on_gpu(self, ordinal: int) -> Iterator[None]:
        runtime = self.cupy.cuda.runtime
        previous = runtime.getDevice()
        # A thread that has chosen no GPU reports GPU 0, and going back there would create a context, with its memory.
        # Nor can the thread be left with none: CuPy remembers that it had one, and would launch without.
        goes_back = previous != ordinal and driver.has_context(previous)
        runtime.setDevice(ordinal)
        try:
            yield
        finally:
            if goes_back:
                runtime.setDevice(previous)

    def load(self, ordinal: int, scheduled_for: str, sources: Mapping[str, str]) -> dict[str, Any]:
        """A launchable function for each kernel. The GPU must be the current one."""
        gpu = self.describe_gpu(ordinal)
        arch = arch_for(gpu, scheduled_for)
        missing = {name: source for name, source in sources.items() if (ordinal, arch, source) not in self._kernels}
        try:
            compiled = compile_kernels(missing, arch)
        except CompileError as error:
            if arch == scheduled_for:
                raise
            raise Error(
                f"GPU {ordinal} ({gpu.name}, {arch}) cannot run this schedule for {scheduled_for}; "
                f"build it with target='cuda'. {error}"
            ) from None
        with forking.held_off(), self._lock:
            for name, binary in compiled.items():
                if (ordinal, arch, sources[name]) not in self._kernels:
                    self._kernels[ordinal, arch, sources[name]] = self._load(name, binary)
        return {name: self._kernels[ordinal, arch, source] for name, source in sources.items()}

    def _load(self, name: str, compiled: Compiled) -> Any:
        try:
            with tempfile.TemporaryDirectory(prefix="lightsched-", ignore_cleanup_errors=True) as folder:
                # CuPy remembers modules by path, so the name is the content's hash.
                path = Path(folder, hashlib.sha256(compiled.cubin).hexdigest() + ".cubin")
                path.write_bytes(compiled.cubin)
                function = self.cupy.RawModule(path=str(path)).get_function(name).kernel
        except OSError:  # no disk to write to, and RawModule takes only files
            module = self.cupy.cuda.Module()
            module.load(compiled.cubin)
            function = module.get_function(name)
        return LoadedKernel(self.cupy, function, compiled.resources.static_shared_bytes)

    def _encode_tensor_map(self, tensor_map: tensor_maps.TensorMap, address: int) -> np.void:
        runtime = self.cupy.cuda.runtime
        runtime.setDevice(runtime.getDevice())  # gives a new thread the context that the encoder needs
        return np.void(tensor_maps.encode_with_driver(tensor_map, address))


class LoadedKernel:
    def __init__(self, cupy: Any, function: Any, static_shared_bytes: int) -> None:
        self.function, self.static_shared_bytes = function, static_shared_bytes
        self._cupy = cupy
        self._allowed = _SHARED_WITHOUT_OPT_IN - static_shared_bytes
        self._lock = threading.Lock()

    def allow_shared(self, dynamic_bytes: int) -> None:
        """Opt in to this much dynamic shared memory. The allowance only grows, since launches share a kernel."""
        with forking.held_off(), self._lock:
            if dynamic_bytes > max(self._allowed, 0):
                self._cupy.cuda.driver.funcSetAttribute(
                    self.function.ptr, _MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic_bytes
                )
                self._allowed = dynamic_bytes


@functools.cache
@forking.held_off()
def context() -> Context:
    import cupy

    return Context(cupy)
