"""The C++ example, with the real NVRTC. Its driver is the real one on a GPU, and otherwise the simulator."""

import ctypes
import shutil
import subprocess
import sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lightsched as ls
from lightsched import simulator, te
from lightsched.runtime import compiler

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("nvcc"), reason="needs Linux and nvcc")
EXAMPLE = Path(__file__).parents[2] / "examples" / "run_saved_model.cpp"
INTS, UINTS, LONGS = POINTER(c_int), POINTER(c_uint), POINTER(c_uint64)


def takes(*types):
    return lambda method: setattr(method, "prototype", ctypes.CFUNCTYPE(c_int, *types)) or method


class Driver:
    """The calls that the example may make, by the symbols that cuda.h gives them."""

    def __init__(self, program):
        self.program, self.memory = program, simulator.Memory()
        self.symbols, self.shared_bytes, self.faults = [], {}, []

    @takes()
    def cuInit(self):
        pass

    cuDeviceGet = cuDevicePrimaryCtxRetain = cuCtxSetCurrent = cuInit

    @takes(INTS)
    def cuDriverGetVersion(self, version):
        version[0] = 13020

    @takes(INTS, c_int)
    def cuDeviceGetAttribute(self, value, attribute):
        value[0] = int(self.program.arch[{75: 3, 76: 4}[attribute]])

    @takes(LONGS, c_size_t)
    def cuMemAlloc_v2(self, address, nbytes):
        assert nbytes
        address[0] = self.memory.allocate("buffer", nbytes)

    @takes(c_uint64, c_void_p, c_size_t)
    def cuMemcpyHtoD_v2(self, address, data, nbytes):
        self.memory.write(address, np.frombuffer(ctypes.string_at(data, nbytes), np.uint8))

    @takes(c_void_p, c_uint64, c_size_t)
    def cuMemcpyDtoH_v2(self, data, address, nbytes):
        ctypes.memmove(data, self.memory.read(address, nbytes).tobytes(), nbytes)

    @takes(c_void_p, c_void_p)
    def cuModuleLoadData(self, _, image):
        assert ctypes.string_at(image, 4) == b"\x7fELF"

    @takes(LONGS, c_void_p, c_char_p)
    def cuModuleGetFunction(self, function, _, symbol):
        function[0] = len(self.symbols)
        self.symbols.append(symbol.decode())

    @takes(c_uint64, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8
        self.shared_bytes[function] = value

    @takes(c_uint64, *[c_uint] * 7, c_void_p, POINTER(c_void_p))
    def cuLaunchKernel(self, function, *arguments):
        (*extents, shared_bytes, _, pointers), symbol = arguments, self.symbols[function]
        assert shared_bytes <= self.shared_bytes[function]
        # The simulator cannot run the example's cubin, so it gets the PTX of the same source.
        ptx = simulator.parse_ptx(compiler.compile_source(self.program.kernels[symbol], self.program.arch).ptx)
        values = [ctypes.string_at(pointers[i], each.size) for i, each in enumerate(ptx.kernel(symbol).parameters)]
        simulator.launch(ptx, symbol, extents[:3], extents[3:], values, shared_bytes, self.memory)

    @takes(c_void_p, c_int, c_uint, c_uint64, LONGS, LONGS, UINTS, UINTS, c_int, c_int)
    def cuTensorMapEncodeTiled(self, out, dtype, rank, address, sizes, strides, box, steps, interleave, swizzle):
        assert steps[:rank] == [1] * rank and not interleave and out % 64 == 0
        encoded = simulator.encode_tensor_map(dtype, address, sizes[:rank], strides[: rank - 1], box[:rank], swizzle)
        ctypes.memmove(out, encoded, len(encoded))

    @takes(c_void_p, c_int, c_uint, c_uint64, LONGS, LONGS, INTS, INTS, c_uint, c_uint, UINTS, c_int, c_int)
    def cuTensorMapEncodeIm2col(self, out, dtype, rank, address, sizes, strides, lower, upper, *rest):
        *box, steps, interleave, swizzle = rest
        assert steps[0] == steps[rank - 1] == 1 and not interleave and out % 64 == 0
        walk = lower[: rank - 2], upper[: rank - 2], steps[1 : rank - 1]
        encoded = simulator.encode_tensor_map(dtype, address, sizes[:rank], strides[: rank - 1], box, swizzle, walk)
        ctypes.memmove(out, encoded, len(encoded))

    def run(self, library, words):
        def callback(method):
            def call(*arguments):
                try:
                    return method(*arguments) or 0
                except (AssertionError, simulator.SimulatorError) as fault:
                    self.faults.append(fault)
                    return 1

            return method.prototype(call)

        callbacks = {name: callback(getattr(self, name)) for name in CALLS}
        for name, each in callbacks.items():
            c_void_p.in_dll(library, f"{name}_target").value = ctypes.cast(each, c_void_p).value
        status = library.main(len(words), (c_char_p * len(words))(*(word.encode() for word in words)))
        assert not self.faults
        return status


CALLS = [name for name in vars(Driver) if name.startswith("cu")]


def trampolines():
    """No call takes more than 15 arguments, all of them integers or pointers, so one signature forwards any."""
    names = ", ".join(f"a{i}" for i in range(15))
    typed = names.replace("a", "long a")
    return "".join(
        f"int (*{call}_target)({typed});\nint {call}({typed}) {{ return {call}_target({names}); }}\n" for call in CALLS
    )


@pytest.fixture(scope="module")
def link(tmp_path_factory):
    from cuda.pathfinder import find_nvidia_header_directory, load_nvidia_dynamic_lib

    def nvcc(*words):
        subprocess.run(["nvcc", "-cudart=none", "-Xcompiler=-fPIC", *words], cwd=folder, check=True)

    def link(name, *words):
        if not (folder / name).exists():
            nvcc("example.o", *words, f"-Xlinker={nvrtc},-rpath={nvrtc.parent}", "-o", name)
        return str(folder / name)

    folder, nvrtc = tmp_path_factory.mktemp("cpp"), Path(load_nvidia_dynamic_lib("nvrtc").abs_path)
    (folder / "driver.c").write_text(trampolines())
    strict = "-Xcompiler=-Wall,-Wextra,-Werror"
    nvcc("-std=c++17", strict, f"-I{find_nvidia_header_directory('nvrtc')}", "-c", EXAMPLE, "-o", "example.o")
    return link


@pytest.fixture
def run_in_cpp(link, device, tmp_path):
    def run(exe, arrays, **numbers):
        """Returns the exit status. Each array goes in through its file, and comes back through it."""
        exe.save(tmp_path / "model")
        for name, array in arrays.items():
            array.tofile(tmp_path / name)
        words = [str(tmp_path / "model"), *(f"{n}={tmp_path / n}" for n in arrays)]
        words += [f"{name}={value}" for name, value in numbers.items()]
        if device == "gpu":
            status = subprocess.run([link("example", "-l:libcuda.so.1"), *words]).returncode
        else:
            library = link("example.so", "-shared", "driver.c", "-Xlinker=--no-undefined,-Bsymbolic")
            status = Driver(exe._program).run(ctypes.CDLL(library), ["example", *words])
        for name, array in arrays.items():
            array[...] = np.fromfile(tmp_path / name, array.dtype).reshape(array.shape)
        return status

    return run


def integers(*shape):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float16)


def test_constants_a_setup_a_size_and_a_scalar(run_in_cpp, capfd):
    x, w = te.placeholder((te.var("n"), 20), "float32", "x"), te.placeholder((20,), "float32", "w")
    gain, sums = te.scalar("gain", "float32"), ls.ops.sum(w, axis=0)
    mod = te.function({"x": x, "w": w, "gain": gain, "y": te.compute(x.shape, lambda i, j: x[i, j] * gain + sums[()])})
    exe = ls.build(mod, "sm_80", "sim", constants={"w": np.arange(20, dtype=np.float32)})
    assert exe._program.functions[0].setup
    arrays = {"x": integers(7, 20).astype(np.float32), "y": np.zeros((7, 20), np.float32)}
    assert run_in_cpp(exe, arrays, n=7, gain=0.5) == 0
    assert_array_equal(arrays["y"], arrays["x"] / 2 + 190)
    assert run_in_cpp(exe, arrays, n=8, gain=0.5) == 1
    assert "x must have 640 bytes" in capfd.readouterr().err


@pytest.mark.slow
def test_a_convolution_with_both_kinds_of_tensor_map(run_in_cpp, device):
    x, w = te.placeholder((te.var("n"), 9, 9, 64), "float16", "x"), te.placeholder((128, 3, 3, 64), "float16", "w")
    mod = te.function({"x": x, "w": w, "y": ls.ops.conv2d(x, w, stride=2, padding=1, layout="NHWC")})
    inputs = {"x": integers(3, 9, 9, 64), "w": integers(128, 3, 3, 64)}
    exe = ls.build(mod, "cuda" if device == "gpu" else "h100", "sim", constants={"w": inputs["w"]})
    kinds = {type(a).__name__ for launch in exe._program.functions[0].launches for a in launch.arguments}
    assert exe._program.arch != "sm_90a" or {"TensorMapArgument", "Im2colMapArgument"} <= kinds
    arrays = {"x": inputs["x"], "y": np.zeros((3, 5, 5, 128), np.float16)}
    assert run_in_cpp(exe, arrays, n=3) == 0
    assert_array_equal(arrays["y"], ls.reference(mod, inputs)["y"])
