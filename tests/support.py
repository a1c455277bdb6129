"""What kernel tests share."""

import functools
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import attrs
import pytest

import lightsched as ls
from lightsched.api import as_module
from lightsched.describe import program_of
from lightsched.runtime.compiler import compile_kernels
from lightsched.runtime.signature import Signature, bind_inputs
from lightsched.target import cuda_driver as driver
from lightsched.tools.check import tensor_core_depths
from lightsched.tools.compare import compare, tolerance_for
from lightsched.tools.inputs import choose_dims, random_inputs

DEFAULT_DIM = 37  # a multiple of no tile and no vector


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def seeded(quick, total):
    """Seeds, of which the quick suite takes the first few."""
    return [*range(quick), *map(slow, range(quick, total))]


def one_in(step, cases):
    """A sweep, of which the quick suite takes a sample."""
    return [slow(case) if number % step else case for number, case in enumerate(cases)]


def assert_matches_reference(mod, device, target="sm_80", dims=None, inputs=None, rules=None, tf32=False, seed=0):
    """Run every function of `mod` and compare with the reference. Return the Schedule.

    `inputs` may give some of the inputs or all; the rest are random. Integer outputs must be exact.
    """
    module = as_module(mod)
    schedule = ls.apply_default_schedule(module, target, rules=rules, tf32=tf32)
    if device == "gpu":
        skip_unless_the_gpu_can_run(schedule)
    for function in module.functions:
        values = _complete(function, dims or {}, inputs or {}, seed)
        got = ls.compile_and_run(schedule, values, device=device, function=function.name)
        want = ls.reference(module, values, function=function.name)
        assert list(got) == list(want)
        truncated = tensor_core_depths(schedule, function, bind_inputs(function, values)[0]) if device == "gpu" else {}
        for parameter in function.parameters:
            if parameter.output:
                tolerance = tolerance_for(function, parameter.output, tf32, truncated)
                tolerance = tolerance if "float" in parameter.output.dtype else attrs.evolve(tolerance, tips=False)
                result = compare(parameter.name, got[parameter.name], want[parameter.name], tolerance)
                assert not result.wrong, (
                    f"{result.wrong} of {result.compared} values of {result.name} differ: {result.example}; "
                    f"the largest error is {result.largest_error:.3g}\n{schedule.explain()}"
                )
    return schedule


def compile_schedule(schedule):
    """Each kernel's name to its `Compiled`: ptx, cubin, the ptxas log and `.resources`."""
    program = program_of(schedule)
    return compile_kernels(program.kernels, program.arch)


def machine_code(schedule):
    """Each kernel's name to its SASS."""
    return {name: disassemble(compiled.cubin) for name, compiled in compile_schedule(schedule).items()}


def _complete(function, dims, inputs, seed):
    signature = Signature.of(function)
    if all(parameter.name in inputs for parameter in signature.arrays + signature.scalars) and not dims and inputs:
        return inputs
    dims = {name: size for name, size in dims.items() if name in function.dims}
    return random_inputs(function, choose_dims(function, dims, DEFAULT_DIM), seed) | inputs


def skip_unless_the_gpu_can_run(schedule):
    gpu, target = driver.current_gpu(), schedule.target
    launches = [each.launch for function in schedule.functions for each in function.launches]
    lacks_instructions = gpu.capability < min(target.capability, 80)
    lacks_instructions |= target.arch.endswith("a") and gpu.capability != target.capability
    if lacks_instructions or any(launch.shared_bytes > gpu.shared_per_block for launch in launches):
        pytest.skip(f"the {gpu.name} cannot run a schedule for {target.arch}")


@functools.lru_cache(maxsize=256)
def disassemble(cubin):
    packaged = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/nvdisasm*")
    program = next(packaged, None) or shutil.which("nvdisasm")
    if program is None:
        pytest.skip("needs nvdisasm: pip install nvidia-cuda-nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.run([program, "-c", path], check=True, capture_output=True, text=True).stdout
