"""Programs with fixed kernels, so that tests of the runtime do not depend on what the rules choose."""

import attrs
import numpy as np

from lightsched.runtime.executable import Executable
from lightsched.runtime.program import (
    Array,
    LaunchRecord,
    PointerArgument,
    Program,
    Routine,
    ScalarArgument,
    SizeArgument,
)
from lightsched.runtime.signature import Parameter

# Its 16-byte accesses fault on a misaligned pointer, and reversing makes any aliasing a race.
KERNELS = {
    "add_reversed": """
extern "C" __global__ void add_reversed(const float4* a, const float4* b, float4* sum, int rows) {
  int i = blockIdx.x * 32 + threadIdx.x;
  if (i >= rows) return;
  float4 p = a[rows - 1 - i], q = b[i];
  sum[i] = make_float4(p.x + q.x, p.y + q.y, p.z + q.z, p.w + q.w);
}""",
    "scale": """
extern "C" __global__ void scale(const float* x, float factor, float* y, int count) {
  int i = blockIdx.x * 32 + threadIdx.x;
  if (i < count) y[i] = x[i] * factor;
}""",
    "copy_bits": """
extern "C" __global__ void copy_bits(const unsigned short* x, unsigned short* y, int count) {
  int i = blockIdx.x * 32 + threadIdx.x;
  if (i < count) y[i] = x[i];
}""",
}
ROWS = ("n", 4)


def launch(kernel, inputs, output, count="n", **changes):
    arguments = [ScalarArgument(a) if isinstance(a, str) else PointerArgument(a) for a in (*inputs, output)]
    made = LaunchRecord(
        kernel=kernel,
        when=1,
        blocks=("floordiv", ("add", count, 31), 32),
        threads=32,
        shared_bytes=0,
        cluster=1,
        arguments=(*arguments, SizeArgument("int32", count)),
        writes=(output,),
    )
    return attrs.evolve(made, **changes)


def program(parameters, launches, temporaries=0, arch="sm_80", name="f"):
    buffers = [
        Array(p.name, role, p.dtype, p.shape)
        for role in ("input", "output")
        for p in parameters
        if p.role in (role, "inout")
    ]
    buffers += [Array(f"t{i}", "temporary", "float32", ROWS) for i in range(temporaries)]
    routine = Routine(
        name=name, dims=("n",), parameters=tuple(parameters), buffers=tuple(buffers), launches=tuple(launches)
    )
    return Program(
        target=arch, arch=arch, functions=(routine,), kernels={k.kernel: KERNELS[k.kernel] for k in launches}
    )


def rows(name, role):
    return Parameter(name, role, "float32", ROWS)


def add(device, **changes):
    """y = a[::-1] + b"""
    parameters = [rows("a", "input"), rows("b", "input"), rows("y", "output")]
    return Executable(program(parameters, [launch("add_reversed", (0, 1), 2, **changes)]), device)


def chain(device):
    """Five steps of `add`, through four temporaries."""
    steps = [launch("add_reversed", (a, 1), y) for a, y in ((0, 3), (3, 4), (4, 5), (5, 6), (6, 2))]
    return Executable(program([rows("a", "input"), rows("b", "input"), rows("y", "output")], steps, 4), device)


def chain_result(a, b):
    for _ in range(5):
        a = a[::-1] + b
    return a


def update(device):
    """state = state[::-1] + b in place, and scaled = b * factor, with the size as a parameter."""
    parameters = [
        Parameter("n", "size", "int32", dim="n"),
        rows("state", "inout"),
        rows("b", "input"),
        Parameter("factor", "scalar", "float32"),
        rows("scaled", "output"),
    ]
    steps = [launch("add_reversed", (0, 1), 2), launch("scale", (1, "factor"), 3, count=("mul", "n", 4))]
    return Executable(program(parameters, steps), device)


def copy_bfloat16(device):
    parameters = [Parameter(name, role, "bfloat16", ("n",)) for name, role in (("x", "input"), ("y", "output"))]
    return Executable(program(parameters, [launch("copy_bits", (0,), 1)]), device)


def values(shape=(40, 4), seed=0):
    return np.random.default_rng(seed).integers(-99, 99, shape).astype(np.float32)
