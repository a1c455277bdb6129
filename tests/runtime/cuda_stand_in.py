"""Strict stand-ins for CuPy, the CUDA driver and PyTorch's CUDA tensors, with the PTX simulator as the GPU.

They offer only what the runtime may use, and keep the traps of the real things: work waits in its
stream until someone synchronises, pools reuse a freed block at once, a Python number goes to a
kernel as eight bytes, a grid of 0 becomes 1, modules are remembered by path, and over 48 KiB of
shared memory needs an opt-in.
"""

import contextlib
import itertools
import math
import re
import sys
import threading
import types
from ctypes import Array, c_int, c_uint32, c_uint64, c_void_p, memmove
from pathlib import Path

import ml_dtypes
import numpy as np
from cuda.bindings import driver as real_driver

from lightsched import simulator
from lightsched.runtime import compiler, loading
from lightsched.target import cuda_driver as driver

A100 = dict(name="NVIDIA A100-SXM4-80GB", major=8, minor=0, sms=108, shared_per_block=166912, shared_per_sm=167936)
H100 = dict(name="NVIDIA H100 80GB HBM3", major=9, minor=0, sms=132, shared_per_block=232448, shared_per_sm=233472)
T4 = dict(name="Tesla T4", major=7, minor=5, sms=40, shared_per_block=65536, shared_per_sm=65536)
_COMMON = dict(
    threads_per_sm=2048, blocks_per_sm=32, l2_bytes=40 << 20, clock_khz=1410000, memory_clock_khz=1593000, bus_bits=5120
)
_ATTRIBUTES = {  # by their numbers in cuda.h
    13: "clock_khz",
    16: "sms",
    36: "memory_clock_khz",
    37: "bus_bits",
    38: "l2_bytes",
    39: "threads_per_sm",
    75: "major",
    76: "minor",
    81: "shared_per_sm",
    97: "shared_per_block",
    106: "blocks_per_sm",
}
_STATUS = real_driver.CUresult
_BIT_21 = (8 + 2, 0x20)  # its byte and mask in a tensor map


class _ThreadState(threading.local):
    def __init__(self):
        self.gpu, self.has_context, self.cupy_streams, self.torch_streams = 0, False, {}, {}
        self.cupy_pool = "cupy"


class Machine:
    """The GPUs, their memory and their streams. `install` puts it in the place of the real ones."""

    def __init__(self, gpus=(A100,), driver_version=13020):
        self.gpus, self.driver_version = [_COMMON | gpu for gpu in gpus], driver_version
        self.memory = simulator.Memory()
        self.thread = _ThreadState()
        self.lock = threading.RLock()
        self.contexts = set()  # the GPUs on which the process has one
        self.queues = {}  # (gpu, stream) -> work not yet done
        self.captures = {}  # stream -> work recorded
        self.pools = {}  # (library, gpu, stream, size) -> free addresses
        self.given_back = []  # the sizes of the blocks that pools have released
        self.stream_owners, self.binaries, self.modules, self.functions, self.maps = {}, {}, {}, {}, {}
        self.handles = itertools.count(0x1000, 0x10)
        self.launches, self.encoded_maps, self.allocations, self.synchronisations = [], [], 0, 0
        self.cupy, self.torch = _make_cupy(self), _make_torch(self)

    def install(self, monkeypatch, torch=False):
        compile_kernels = compiler.compile_kernels

        def compile_and_remember(sources, arch):
            compiled = compile_kernels(sources, arch)
            self.binaries |= {each.cubin: each for each in compiled.values()}
            return compiled

        library = _Driver(self)
        monkeypatch.setattr(loading, "compile_kernels", compile_and_remember)
        monkeypatch.setattr(driver, "bindings", lambda: library)
        monkeypatch.setattr(driver, "library", lambda: _DriverLibrary(self))
        monkeypatch.setitem(sys.modules, "cupy", self.cupy)
        context = loading.Context(self.cupy)
        monkeypatch.setattr(loading, "context", lambda: context)
        if torch:
            monkeypatch.setitem(sys.modules, "torch", self.torch)
        return self

    def enqueue(self, stream, work):
        assert self.stream_owners.get(stream, self.thread.gpu) == self.thread.gpu, "a stream of another GPU"
        with self.lock:
            queue = self.captures.get(stream)
            (self.queues.setdefault((self.thread.gpu, stream), []) if queue is None else queue).append(work)

    def synchronise(self, stream, gpu=None):
        assert stream not in self.captures, "synchronising a capturing stream"
        with self.lock:
            self.synchronisations += 1
            for work in self.queues.pop((self.thread.gpu if gpu is None else gpu, stream), []):
                work()

    def interleave(self):
        """Finish all streams, taking one piece of work from each in turn."""
        queues, self.queues = self.queues, {}
        for turn in itertools.zip_longest(*queues.values()):
            for work in filter(None, turn):
                work()

    def new_stream(self):
        handle = next(self.handles)
        self.stream_owners[handle] = self.thread.gpu
        return handle

    def load(self, cubin):
        compiled, gpu = self.binaries[cubin], self.gpus[self.thread.gpu]
        capability = int(re.search(r"\.target sm_(\d+)", compiled.ptx)[1])
        assert capability == 10 * gpu["major"] + gpu["minor"], "CUDA_ERROR_NO_BINARY_FOR_GPU"
        return compiled


class _Block:
    """Memory from a pool, which gets it back as soon as Python lets go."""

    def __init__(self, machine, library, gpu, stream, nbytes):
        self.machine, self.gpu, self.key = machine, gpu, (library, gpu, stream, nbytes)
        with machine.lock:
            machine.allocations += 1
            machine.contexts.add(gpu)
            free = machine.pools.setdefault(self.key, [])
            self.address = 0 if not nbytes else free.pop() if free else machine.memory.allocate(library, nbytes)

    def __del__(self):
        if self.address:
            self.machine.pools[self.key].append(self.address)


class _View:
    """A strided view of a block. NumPy works out the strides, on an array of the same layout."""

    def __init__(self, block, shape, dtype):
        self._block, self._base = block, np.empty(shape, dtype)
        self._view = self._base

    def _derive(self, view, cls=None):
        derived = object.__new__(cls or type(self))
        derived._block, derived._base, derived._view = self._block, self._base, view
        return derived

    def __getitem__(self, index):
        return self._derive(self._view[index])

    @property
    def T(self):
        return self._derive(self._view.T)

    @property
    def shape(self):
        return self._view.shape

    @property
    def _address(self):
        return self._block.address and self._block.address + self._view.ctypes.data - self._base.ctypes.data

    def peek(self):
        """What memory holds now, with no waiting."""
        if self._base.size:
            content = self._block.machine.memory.read(self._block.address, self._base.nbytes)
            self._base.reshape(-1).view(np.uint8)[:] = content
        return self._view.copy()

    def poke(self, values):
        assert self._view is self._base and values.dtype == self._base.dtype
        if values.size:
            self._block.machine.memory.write(self._block.address, values)
        return self

    def __dlpack_device__(self):
        return 2, self._block.gpu


class _Function:
    def __init__(self, machine, compiled, name):
        self._machine, self._name, self._gpu = machine, name, machine.thread.gpu
        self._program = simulator.parse_ptx(compiled.ptx)
        assert name in self._program.kernel_names, "CUDA_ERROR_NOT_FOUND"
        self._static = compiled.resources.static_shared_bytes
        self.allowed = 48 * 1024 - self._static
        self.ptr = next(machine.handles)
        machine.functions[self.ptr] = self

    def __call__(self, grid, block, args, shared_mem=0, stream=None):
        machine = self._machine
        assert type(grid) is type(block) is type(args) is tuple
        assert machine.thread.gpu == self._gpu, "CUDA_ERROR_INVALID_HANDLE: the kernel is of another context"
        assert shared_mem <= self.allowed, "CUDA_ERROR_INVALID_VALUE: no opt-in for this much shared memory"
        machine.thread.has_context = True
        grid, packed = [max(1, extent) for extent in grid], [self._pack(argument) for argument in args]
        handle = (stream or machine.cupy.cuda.get_current_stream()).ptr
        machine.launches.append((self._name, self._gpu, handle))
        arguments = (self._program, self._name, grid, block, packed, shared_mem, machine.memory)
        machine.enqueue(handle, lambda: simulator.launch(*arguments))

    def _pack(self, argument):
        if type(argument) in (bool, int, float):
            argument = np.asarray(argument)[()]
        if not isinstance(argument, np.generic):
            raise TypeError(f"Unsupported type {type(argument)}")
        packed = argument.tobytes()
        return self._machine.maps[packed] if len(packed) == 128 and any(packed) else packed


def _make_cupy(machine):
    thread = machine.thread

    class Stream:
        def __init__(self, non_blocking=False):
            self.ptr, self.device_id = machine.new_stream(), thread.gpu

        @classmethod
        def from_external(cls, foreign):
            stream = object.__new__(cls)
            (version, stream.ptr), stream.device_id = foreign.__cuda_stream__(), -1
            assert version == 0
            return stream

        def __cuda_stream__(self):
            return 0, self.ptr

        def __enter__(self):
            assert self.device_id in (-1, thread.gpu)
            thread.cupy_streams.setdefault(thread.gpu, []).append(self)
            return self

        def __exit__(self, *_):
            thread.cupy_streams[thread.gpu].pop()

        def synchronize(self):
            machine.synchronise(self.ptr, None if self.device_id == -1 else self.device_id)

        def is_capturing(self):
            return self.ptr in machine.captures

        def begin_capture(self):
            assert self.ptr > 1
            machine.captures[self.ptr] = []

        def end_capture(self):
            recorded = machine.captures.pop(self.ptr)
            return types.SimpleNamespace(launch=lambda stream: [machine.enqueue(stream.ptr, w) for w in recorded])

    null = Stream.from_external(types.SimpleNamespace(__cuda_stream__=lambda: (0, 0)))

    def get_current_stream(device_id=-1):
        return (thread.cupy_streams.get(thread.gpu if device_id == -1 else device_id) or [null])[-1]

    class ndarray(_View):
        dtype = property(lambda self: self._view.dtype)
        strides = property(lambda self: self._view.strides)
        data = property(lambda self: types.SimpleNamespace(ptr=self._address, device_id=self._block.gpu))

        def get(self):
            machine.synchronise(get_current_stream(self._block.gpu).ptr, self._block.gpu)
            return self.peek()

        def set(self, values):
            assert (values.shape, values.dtype, self._block.gpu) == (self.shape, self.dtype, thread.gpu)
            assert values.flags.c_contiguous, "a strided upload would need one of CuPy's own kernels"
            address, staged = self.data.ptr, values.copy()
            if staged.size:
                machine.enqueue(get_current_stream().ptr, lambda: machine.memory.write(address, staged))

    class MemoryPool:
        def __init__(self):
            self.malloc = f"cupy pool {next(machine.handles)}"

        def free_all_blocks(self):
            for key in [key for key in machine.pools if key[0] == self.malloc]:
                machine.given_back += [key[-1]] * len(machine.pools[key])
                machine.pools[key].clear()

    @contextlib.contextmanager
    def using_allocator(malloc):
        previous, thread.cupy_pool = thread.cupy_pool, malloc
        try:
            yield
        finally:
            thread.cupy_pool = previous

    def empty(shape, dtype):
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        return ndarray(_Block(machine, thread.cupy_pool, thread.gpu, get_current_stream().ptr, nbytes), shape, dtype)

    def asarray(values):
        array = empty(values.shape, values.dtype)
        array.set(values)
        return array

    def from_dlpack(foreign):
        assert foreign.__dlpack_device__() == (2, thread.gpu), "CuPy imports only from the current device"
        view = foreign.__dlpack__(stream=get_current_stream().ptr or 1)
        return view._derive(view._view, ndarray)

    class RawModule:
        def __init__(self, *, path):
            assert type(path) is str
            self._path = path

        def get_function(self, name):
            key = thread.gpu, self._path
            if key not in machine.modules:
                machine.modules[key] = machine.load(Path(self._path).read_bytes())
            return types.SimpleNamespace(kernel=_Function(machine, machine.modules[key], name))

    class Module:
        def load(self, cubin):
            assert type(cubin) is bytes
            self._compiled = machine.load(cubin)

        def get_function(self, name):
            return _Function(machine, self._compiled, name)

    def set_device(ordinal):
        assert 0 <= ordinal < len(machine.gpus)
        thread.gpu, thread.has_context = ordinal, True
        machine.contexts.add(ordinal)

    def set_attribute(handle, attribute, value):
        function = machine.functions[handle]
        assert attribute == 8 and value + function._static <= machine.gpus[function._gpu]["shared_per_block"]
        function.allowed = value

    space = types.SimpleNamespace
    runtime = space(getDevice=lambda: thread.gpu, setDevice=set_device, getDeviceCount=lambda: len(machine.gpus))
    cuda = space(
        Stream=Stream,
        Module=Module,
        MemoryPool=MemoryPool,
        using_allocator=using_allocator,
        get_current_stream=get_current_stream,
        runtime=runtime,
        driver=space(funcSetAttribute=set_attribute),
    )
    cupy = types.ModuleType("cupy")
    vars(cupy).update(
        ndarray=ndarray, empty=empty, asarray=asarray, from_dlpack=from_dlpack, RawModule=RawModule, cuda=cuda
    )
    cupy.__version__ = "14.0.0"
    return cupy


def _make_torch(machine):
    thread = machine.thread

    class dtype:
        def __init__(self, name):
            self.name = name

        def __str__(self):
            return f"torch.{self.name}"

    names = ("bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64")
    types_by_name = {name: dtype(name) for name in names}

    class Tensor(_View):
        is_cuda, is_cpu, layout = True, False, "strided"
        dtype = property(lambda self: types_by_name[self._view.dtype.name])

        def data_ptr(self):
            return self._address

        def stride(self):
            return tuple(stride // self._view.itemsize for stride in self._view.strides)

        def element_size(self):
            return self._view.itemsize

        def get_device(self):
            return self._block.gpu

        def is_neg(self):
            return False

    def raw_stream(ordinal):
        return thread.torch_streams.get(ordinal, 0)

    def empty(shape, *, dtype, device):
        kind = np.dtype(getattr(ml_dtypes, dtype.name, dtype.name))
        return Tensor(
            _Block(machine, "torch", device, raw_stream(device), math.prod(shape) * kind.itemsize), shape, kind
        )

    def external_stream(stream_ptr, device):
        assert stream_ptr, "ExternalStream(0) makes a new stream from PyTorch's pool"
        return types.SimpleNamespace(cuda_stream=stream_ptr, device_index=device)

    @contextlib.contextmanager
    def use(stream):
        previous, thread.torch_streams[stream.device_index] = raw_stream(stream.device_index), stream.cuda_stream
        try:
            yield
        finally:
            thread.torch_streams[stream.device_index] = previous

    space = types.SimpleNamespace
    cuda = space(
        Stream=lambda: external_stream(machine.new_stream(), thread.gpu),
        ExternalStream=external_stream,
        default_stream=lambda device: space(cuda_stream=0, device_index=device),
        stream=use,
    )
    torch = types.ModuleType("torch")
    vars(torch).update(types_by_name, Tensor=Tensor, empty=empty, strided="strided", cuda=cuda)
    torch._C = space(_cuda_getCurrentRawStream=raw_stream)
    return torch


class _Driver:
    """`cuda.bindings.driver`: its own types, and calls that return a status and then results or None."""

    def __init__(self, machine):
        self._machine = machine

    def __getattr__(self, name):
        assert isinstance(getattr(real_driver, name), type), f"there is no stand-in for {name}"
        return getattr(real_driver, name)

    def cuInit(self, flags):
        return (_STATUS.CUDA_SUCCESS if self._machine.gpus else _STATUS.CUDA_ERROR_NO_DEVICE,)

    def cuDriverGetVersion(self):
        return _STATUS.CUDA_SUCCESS, self._machine.driver_version

    def cuDeviceGetCount(self):
        if not self._machine.gpus:
            return _STATUS.CUDA_ERROR_NOT_INITIALIZED, None
        return _STATUS.CUDA_SUCCESS, len(self._machine.gpus)

    def cuCtxGetDevice(self):
        if not self._machine.thread.has_context:
            return _STATUS.CUDA_ERROR_INVALID_CONTEXT, None
        return self.cuDeviceGet(self._machine.thread.gpu)

    def cuDevicePrimaryCtxGetState(self, device):
        return _STATUS.CUDA_SUCCESS, 0, int(int(device) in self._machine.contexts)

    def cuDeviceGet(self, ordinal):
        return _STATUS.CUDA_SUCCESS, real_driver.CUdevice(ordinal)

    def cuDeviceGetName(self, length, device):
        return _STATUS.CUDA_SUCCESS, (self._machine.gpus[int(device)]["name"].encode() + b"\0").ljust(length)

    def cuDeviceTotalMem(self, device):
        return _STATUS.CUDA_SUCCESS, self._machine.gpus[int(device)].get("memory_bytes", 80 * 2**30)

    def cuDeviceGetAttribute(self, attribute, device):
        value = self._machine.gpus[int(device)].get(_ATTRIBUTES[attribute.value])
        return _STATUS.CUDA_ERROR_INVALID_VALUE if value is None else _STATUS.CUDA_SUCCESS, value


class _DriverLibrary:
    """libcuda through ctypes: each argument must have the C type that `cuda.h` gives it."""

    def __init__(self, machine):
        self._machine = machine

    def cuTensorMapEncodeTiled(self, *arguments):
        *head, box, steps, interleave, swizzle, l2, fill = _from_c(arguments, [c_uint32], [c_uint32])
        assert steps == [1] * len(box)
        return self._encode(*head, box, None, interleave, swizzle, l2, fill)

    def cuTensorMapEncodeIm2col(self, *arguments):
        values = _from_c(arguments, [c_int], [c_int], c_uint32, c_uint32, [c_uint32])
        lower, upper, channels, pixels, steps = values[6:11]
        assert len(steps) == values[2] and steps[0] == steps[-1] == 1
        return self._encode(*values[:6], [channels, pixels], (lower, upper, steps[1:-1]), *values[11:])

    def _encode(self, out, dtype, rank, address, sizes, strides, box, walk, interleave, swizzle, l2, fill):
        """Gives opaque bytes with the older drivers' bad bit. A launch takes them only as they should be by then."""
        machine = self._machine
        if not machine.thread.has_context:
            return _STATUS.CUDA_ERROR_INVALID_CONTEXT.value
        assert out % 64 == 0 and len(sizes) == rank and strides
        assert (interleave, fill) == (0, 0) and 0 <= l2 <= 3
        real = simulator.encode_tensor_map(dtype, address, sizes, strides[: rank - 1], box, swizzle, walk)
        opaque = bytearray(next(machine.handles).to_bytes(8, "little") + b"\xff" * 120)
        memmove(out, bytes(opaque), len(opaque))
        is_small = max([sizes[0] * 2, *(sizes[i + 1] * strides[i] for i in range(rank - 1))]) < 128 * 1024
        if machine.driver_version <= 13010 and is_small:
            opaque[_BIT_21[0]] &= ~_BIT_21[1]
        machine.maps[bytes(opaque)] = real
        machine.encoded_maps.append(address)
        return 0


def _from_c(arguments, *middle):
    """An encoder's arguments as numbers and lists. `middle` has the types in which the two encoders differ."""
    wanted = [c_void_p, c_int, c_uint32, c_void_p, [c_uint64], [c_uint64], *middle, *[c_int] * 4]
    assert [[each._type_] if isinstance(each, Array) else type(each) for each in arguments] == wanted
    return [list(each) if isinstance(each, Array) else each.value for each in arguments]
