"""CUDA source to PTX and a cubin, by NVRTC, through the disk cache."""

from __future__ import annotations

import functools
import json
import os
import re
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs

from lightsched import forking
from lightsched.errors import Error
from lightsched.headers import unpaste
from lightsched.runtime import cache

# The simulator and the GPU get the same options, and so the same PTX. Line numbers serve the
# simulator's reports and Nsight alike. NVRTC 12.9 and 13.0 take some lambdas in device code for host
# functions unless `-default-device` is set.
OPTIONS = ("--std=c++17", "-default-device", "-lineinfo", "--ptxas-options=-v")
_ENTRY_FORMAT = "2"


class CompileError(Error):
    """NVRTC refused a kernel."""


@attrs.frozen
class Resources:
    """What ptxas says that a kernel needs."""

    registers: int
    static_shared_bytes: int
    stack_bytes: int
    spill_bytes: int  # stored and loaded


@attrs.frozen(eq=False)
class Compiled:
    ptx: str = attrs.field(repr=False)
    cubin: bytes = attrs.field(repr=False)
    log: str

    @property
    def resources(self) -> Resources:
        """For a source with one kernel."""

        def figure(pattern: str) -> int:
            return max(map(int, re.findall(pattern, self.log)), default=0)

        return Resources(
            registers=figure(r"Used (\d+) registers"),
            static_shared_bytes=figure(r"(\d+) bytes smem"),
            stack_bytes=figure(r"(\d+) bytes stack frame"),
            spill_bytes=figure(r"(\d+) bytes spill stores") + figure(r"(\d+) bytes spill loads"),
        )


@functools.cache
@forking.held_off()
def nvrtc_version() -> tuple[int, int]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise Error(
            f"running a kernel needs NVRTC, which did not load ({reason}). On Linux or Windows, "
            "run: pip install nvidia-cuda-nvrtc cuda-bindings"
        ) from None
    return major, minor


def compile_kernels(
    sources: Mapping[str, str], arch: str, progress: Callable[[int], None] = lambda _: None
) -> dict[str, Compiled]:
    """Compile each source by itself, in parallel: NVRTC releases the GIL. `progress` hears how many are done."""
    if len(sources) <= 1:
        return {name: compile_source(source, arch) for name, source in sources.items()}
    nvrtc_version()  # load the library once, before the threads race to
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    compiled: dict[str, Compiled] = {}
    with ThreadPoolExecutor(min(cores, len(sources))) as pool:
        for name, each in zip(
            sources, pool.map(lambda text: compile_source(text, arch), sources.values()), strict=True
        ):
            compiled[name] = each
            progress(len(compiled))
    return compiled


@functools.lru_cache(maxsize=256)
def compile_source(source: str, arch: str) -> Compiled:
    key = cache.key_of(_ENTRY_FORMAT, source, *_options(arch), str(nvrtc_version()))
    if entry := cache.read(key):
        text, _, cubin = zlib.decompress(entry).partition(b"\0")
        ptx, log = json.loads(text)
        return Compiled(ptx, cubin, log)
    compiled = run_nvrtc(source, arch)
    cache.write(key, zlib.compress(json.dumps([compiled.ptx, compiled.log]).encode() + b"\0" + compiled.cubin, 1))
    return compiled


def _options(arch: str) -> list[str]:
    # NVRTC has had a cache of its own since 12.9, and a hit there has no ptxas report.
    return [f"-arch={arch}", *OPTIONS, *(["--no-cache"] if nvrtc_version() >= (12, 9) else [])]


@forking.held_off()
def run_nvrtc(source: str, arch: str) -> Compiled:
    """Compile, whatever is cached."""
    options = _options(arch)  # also turns a missing NVRTC into an Error
    from cuda.bindings import nvrtc

    own, headers = unpaste(source)
    names, texts = [*map(str.encode, headers)], [*map(str.encode, headers.values())]
    _, program = nvrtc.nvrtcCreateProgram(own.encode(), b"kernel.cu", len(headers), texts, names)

    def fetch(size_of: Callable[..., Any], fill: Callable[..., Any]) -> bytes:
        content = bytearray(size_of(program)[1])
        fill(program, content)
        return bytes(content)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            version = ".".join(map(str, nvrtc_version()))
            head = "\n".join(log.strip().splitlines()[:30]) or status.name
            raise CompileError(f"NVRTC {version} cannot compile a kernel with {options[0]}:\n{head}")
        ptx = fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0").decode(errors="replace")
        return Compiled(ptx, fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
