"""TVM's DLight as a peer. It runs in a Python of its own, since TVM pins its dependencies."""

from __future__ import annotations

import functools
import json
import subprocess
import time
from pathlib import Path
from typing import Any

import attrs

from bench.workloads.products import Gemm
from bench.workloads.subjects import Subject
from lightsched.errors import Error
from lightsched.runtime.compiler import nvrtc_version

# A compiler's first function also pays for imports. DLight's first matrix product takes tens of seconds.
WARM_UP = Subject.of(Gemm("warm_up", 384, 640, 896))


class PeerError(Exception):
    """A peer could not compile a function."""


@attrs.frozen
class Text:
    """CUDA source, and the seconds that it took to make from a parsed function."""

    source: str = attrs.field(repr=False)
    wall: float
    cpu: float


@attrs.frozen
class Binary:
    cubin: bytes = attrs.field(repr=False)
    seconds: float


class DLight:
    def __init__(self, python: str) -> None:
        self._python = python
        self._server: Any = None
        self._is_warm = False
        self.version = self._start()

    def text(self, subject: Subject, arch: str) -> Text:
        if self._server is None:
            self._start()
        if not self._is_warm:
            self._ask(WARM_UP.script, arch)
            self._is_warm = True
        return Text(**self._ask(subject.script, arch))

    def close(self) -> None:
        if self._server is not None:
            self._server.kill()
            self._server.communicate()
            self._server = None

    def _start(self) -> str:
        command = [self._python, str(Path(__file__).with_name("dlight_server.py"))]
        try:
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            self._server, self._is_warm = subprocess.Popen(command, text=True, **pipes), False
            return str(self._reply()["version"])
        except (OSError, ValueError, PeerError) as error:
            self.close()
            raise Error(f"cannot run DLight with {self._python}: {error}") from None

    def _ask(self, script: str, arch: str) -> dict[str, Any]:
        # DLight takes "sm_90a" for a GPU with no tensor cores.
        print(json.dumps({"script": script, "arch": arch.rstrip("a")}), file=self._server.stdin, flush=True)
        return self._reply()

    def _reply(self) -> dict[str, Any]:
        line = self._server.stdout.readline()
        if not line:
            self.close()
            raise PeerError("its process died")
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise PeerError(reply["error"])
        return reply


@functools.cache
def compile_with_headers(source: str, arch: str) -> Binary:
    """NVRTC on source that includes the toolkit's headers, as DLight's does and ours does not."""
    nvrtc_version()
    from cuda import pathfinder
    from cuda.bindings import nvrtc

    folders = [pathfinder.find_nvidia_header_directory(part) for part in ("cudart", "cccl", "nvcc")]
    if None in folders:
        raise PeerError("the CUDA headers were not found; install the CUDA toolkit, or set CUDA_HOME")
    options = [f"-arch={arch}", "--std=c++17", "-default-device", "-w", *(f"-I{folder}" for folder in folders)]
    options += ["--no-cache"] if nvrtc_version() >= (12, 9) else []
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"dlight.cu", 0, [], [])
    try:
        start = time.process_time()
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        seconds = time.process_time() - start
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise PeerError(f"NVRTC refuses its source: {log.decode(errors='replace').splitlines()[0]}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return Binary(bytes(cubin), seconds)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
