"""Compiles small CUDA sources for the simulator's tests, without the project's runtime."""

import functools

from cuda.bindings import nvrtc


@functools.cache
def compile_ptx(source, arch="sm_80"):
    """The PTX of `source`. Compiling for a real architecture makes ptxas vet the inline PTX."""
    options = [f"-arch={arch}".encode(), b"-lineinfo", b"-std=c++17"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"test.cu", 0, [], [])

    def read(size_of, fill):
        buffer = bytearray(size_of(program)[1])
        fill(program, buffer)
        return bytes(buffer).rstrip(b"\0").decode()

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
        return read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
