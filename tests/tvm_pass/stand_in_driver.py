"""Stand-ins for libcuda and libcudart that run kernels on the simulator. Load them before TVM is imported.

They refuse what a driver would: work with no context, a launch beside the stream being captured, shared memory that
was not asked for, and a misaligned tensor map.
"""

import atexit
import ctypes
import subprocess
import traceback
from ctypes import c_int, c_uint32, c_uint64

import numpy as np

from lightsched import simulator

_SYMBOLS = {
    "libcuda.so.1": """cuDeviceGetName cuDriverGetVersion cuFuncSetAttribute cuGetErrorName cuGetErrorString
        cuLaunchKernelEx cuMemAllocAsync cuMemFreeAsync cuMemcpyDtoDAsync_v2 cuModuleGetFunction cuModuleLoadData
        cuModuleUnload cuStreamIsCapturing cuTensorMapEncodeIm2col cuTensorMapEncodeTiled""",
    "libcudart.so.13": """cudaDeviceGetAttribute cudaEventCreate cudaEventDestroy cudaEventElapsedTime cudaEventRecord
        cudaEventSynchronize cudaFree cudaFreeHost cudaGetDevice cudaGetDeviceCount cudaGetDeviceProperties
        cudaGetErrorName cudaGetErrorString cudaGetLastError cudaGraphDestroy cudaGraphExecDestroy cudaGraphInstantiate
        cudaGraphLaunch cudaMalloc cudaMallocHost cudaMemGetInfo cudaMemcpyAsync cudaMemcpyPeerAsync cudaPeekAtLastError
        cudaSetDevice cudaStreamBeginCapture cudaStreamCreate cudaStreamCreateWithFlags cudaStreamDestroy
        cudaStreamEndCapture cudaStreamSynchronize cudaStreamWaitEvent""",
}
# Every argument is an integer or a pointer, and a callee ignores those beyond its own. With no handler, a call is
# printed if the environment asks, and succeeds.
_PRELUDE = """#include <stdio.h>
#include <stdlib.h>
#define WORDS(T) T a, T b, T c, T d, T e, T f, T g, T h, T i, T j, T k, T l, T m, T n, T o
#define FORWARD(name) long (*name##_handler)(WORDS(long)); long name(WORDS(long)) { \\
    if (name##_handler) return name##_handler(WORDS()); \\
    if (getenv("TRACE_DRIVER")) puts(#name); \\
    return 0; }
"""
_MESSAGE = ctypes.create_string_buffer(b"CUDA_ERROR_STAND_IN")
_ATTRIBUTES = {1: 1024, 8: 49152, 10: 32, 75: 9, 76: 0}  # threads, shared memory, the warp, and the capability
# In the annotations of a handler, what has none is 64 bits wide.
Int = c_int


def build(folder):
    for soname, names in _SYMBOLS.items():
        source = _PRELUDE + "".join(f"FORWARD({name})\n" for name in names.split())
        link = f"-Wl,-soname,{soname},--default-symver,-Bsymbolic"
        subprocess.run(
            ["cc", "-xc", "-", "-shared", "-fPIC", link, "-o", folder / soname], input=source.encode(), check=True
        )


def _store(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def _load(address, count, kind=c_uint64):
    return list((kind * count).from_address(address))


class Driver:
    def __init__(self, folder):
        self.ptx_by_cubin, self.memory = {}, simulator.Memory()
        self.events, self.faults = [], []  # what was launched, encoded and replayed; and what was refused
        self._handles, self._shared_limits, self._pinned, self._callbacks = [None], {}, {}, []
        self._has_context, self._capture = False, None
        build(folder)
        for soname, names in _SYMBOLS.items():
            library = ctypes.CDLL(str(folder / soname))
            for name in filter(lambda name: hasattr(self, name), names.split()):
                slot = ctypes.c_void_p.in_dll(library, f"{name}_handler")
                slot.value = self._callback(getattr(self, name))
                atexit.register(setattr, slot, "value", None)  # libraries unload after Python has ended

    def _callback(self, method):
        def guarded(*arguments):
            try:
                return method(*arguments) or 0
            except Exception:
                self.faults.append(traceback.format_exc(-1))
                return 1

        names = method.__code__.co_varnames[1 : method.__code__.co_argcount]
        kinds = (method.__annotations__.get(name, c_uint64) for name in names)
        self._callbacks.append(ctypes.CFUNCTYPE(c_uint64, *kinds)(guarded))
        return ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value

    def _hand_out(self, out, thing):
        _store(out, len(self._handles))
        self._handles.append(thing)

    def _enqueue(self, stream, work):
        assert self._has_context, "no context is current"
        if self._capture is None:
            work()
            return
        assert stream == self._capture[0], "work beside the stream that is being captured"
        self._capture[1].append(work)

    def cudaGetErrorName(self):
        return ctypes.addressof(_MESSAGE)

    def cuGetErrorName(self, code: Int, out):
        _store(out, ctypes.addressof(_MESSAGE))

    cudaGetErrorString, cuGetErrorString = cudaGetErrorName, cuGetErrorName

    def cuDriverGetVersion(self, out):
        _store(out, 13000, c_int)

    def cudaGetDeviceCount(self, out):
        _store(out, 1, c_int)

    def cudaGetDevice(self, out):
        _store(out, 0, c_int)

    def cudaSetDevice(self):
        self._has_context = True

    def cudaDeviceGetAttribute(self, out, attribute: Int):
        _store(out, _ATTRIBUTES.get(attribute, 1), c_int)

    def cudaMalloc(self, out, nbytes):
        _store(out, self.memory.allocate(f"{nbytes} bytes", nbytes))

    def cudaFree(self, address):
        if address:
            self.memory.free(address)

    def cudaMallocHost(self, out, nbytes):
        block = np.zeros(nbytes + 256, np.uint8)
        self._pinned[address := block.ctypes.data + -block.ctypes.data % 256] = block
        _store(out, address)

    def cuMemAllocAsync(self, out, nbytes, stream):
        self.events.append("allocate on stream")
        self.cudaMalloc(out, nbytes)

    def cuMemFreeAsync(self, address, stream):
        if self._capture is None:  # else the graph owns it
            self.cudaFree(address)

    def cudaMemcpyAsync(self, to, source, nbytes, kind: Int, stream):
        host_to_device, device_to_host = 1, 2
        if nbytes and kind == host_to_device:
            self.memory.write(to, ctypes.string_at(source, nbytes))
        elif nbytes and kind == device_to_host:
            ctypes.memmove(to, self.memory.read(source, nbytes).tobytes(), nbytes)
        elif nbytes:
            self.cuMemcpyDtoDAsync_v2(to, source, nbytes, stream)

    def cuMemcpyDtoDAsync_v2(self, to, source, nbytes, stream):
        self._enqueue(stream, lambda: self.memory.write(to, self.memory.read(source, nbytes)))

    def cudaStreamCreate(self, out):
        self._hand_out(out, "a stream")

    cudaStreamCreateWithFlags = cudaStreamCreate

    def cudaStreamBeginCapture(self, stream):
        self._capture = stream, []

    def cuStreamIsCapturing(self, stream, out):
        _store(out, self._capture is not None and self._capture[0] == stream, c_int)

    def cudaStreamEndCapture(self, stream, out):
        self._hand_out(out, self._capture[1])
        self._capture = None

    def cudaGraphInstantiate(self, out, graph):
        _store(out, graph)

    def cudaGraphLaunch(self, graph):
        self.events.append("replay")
        for work in self._handles[graph]:
            work()

    def cuModuleLoadData(self, out, image):
        assert self._has_context, "no context is current"
        if ctypes.string_at(image, 4) == b"\x7fELF":
            head = ctypes.string_at(image, 64)  # it says where the tables lie, and so how long the file is
            alike = (cubin for cubin in self.ptx_by_cubin if cubin.startswith(head))
            ptx = self.ptx_by_cubin[next(cubin for cubin in alike if ctypes.string_at(image, len(cubin)) == cubin)]
        else:
            ptx = ctypes.string_at(image).decode()
        self._hand_out(out, simulator.parse_ptx(ptx))

    def cuModuleGetFunction(self, out, module, name: ctypes.c_char_p):
        self._hand_out(out, (self._handles[module], name.decode()))

    def cuFuncSetAttribute(self, function, attribute: Int, value: Int):
        assert attribute == 8, "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
        self._shared_limits[function] = value

    def cuLaunchKernelEx(self, config, function, pointers):
        (*extents, shared_bytes), (stream,) = _load(config, 7, c_uint32), _load(config + 32, 1)
        assert shared_bytes <= self._shared_limits.get(function, 48 * 1024), "more shared memory than was asked for"
        program, name = self._handles[function]
        sizes = [parameter.size for parameter in program.kernel(name).parameters]
        values = list(map(ctypes.string_at, _load(pointers, len(sizes)), sizes))
        self.events.append(f"launch {name}")
        self._enqueue(
            stream, lambda: simulator.launch(program, name, extents[:3], extents[3:], values, shared_bytes, self.memory)
        )

    def cuTensorMapEncodeTiled(
        self, out, dtype: Int, rank: Int, address, sizes, strides, box, steps, _: Int, swizzle: Int
    ):
        assert _load(steps, rank, c_uint32) == [1] * rank
        self._encode("tiled", out, dtype, rank, address, sizes, strides, _load(box, rank, c_uint32), swizzle)

    def cuTensorMapEncodeIm2col(
        self,
        out,
        dtype: Int,
        rank: Int,
        address,
        sizes,
        strides,
        lower,
        upper,
        channels: Int,
        pixels: Int,
        steps,
        _: Int,
        swizzle: Int,
    ):
        walk = _load(lower, rank - 2, c_int), _load(upper, rank - 2, c_int), _load(steps, rank, c_uint32)[1:-1]
        self._encode("im2col", out, dtype, rank, address, sizes, strides, (channels, pixels), swizzle, walk)

    def _encode(self, kind, out, dtype, rank, address, sizes, strides, box, swizzle, walk=None):
        assert out % 128 == 0 and address % 16 == 0, "a misaligned tensor map"
        geometry = _load(sizes, rank), _load(strides, rank - 1), box
        ctypes.memmove(out, simulator.encode_tensor_map(dtype, address, *geometry, swizzle, walk), 128)
        self.events.append(f"encode {kind}")
