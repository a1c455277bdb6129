"""Building Relax modules, and compiling them for the GPU and for the CPU."""

import tvm
from tvm import relax

from lightsched.tvm import ApplyDefaultSchedule, get_default_pipeline


def cuda(arch="sm_80"):
    return tvm.target.Target({"kind": "cuda", "arch": arch, "max_shared_memory_per_block": 49152}, host="llvm")


def module(dtype, **functions):
    """Each function is a body, which takes the builder and the parameters, and then the parameters' shapes."""
    builder = relax.BlockBuilder()
    for name, (body, *shapes) in functions.items():
        params = [relax.Var(f"x{i}", relax.TensorType(shape, dtype)) for i, shape in enumerate(shapes)]
        with builder.function(name, params, attrs={"num_input": 1}):
            with builder.dataflow():
                result = builder.emit_output(body(builder, *params))
            builder.emit_func_output(result)
    return builder.get()


def compiled(mod, arch="sm_80", **options):
    """The executable, and the pass that made it."""
    schedule = ApplyDefaultSchedule(**options)
    return tvm.compile(mod, cuda(arch), relax_pipeline=get_default_pipeline(cuda(arch), schedule)), schedule


def on_cpu(mod, program, *arguments):
    return program(tvm, tvm.compile(mod, "llvm").jit(), tvm.cpu(), *arguments)


def statuses(schedule):
    return {name: outcome.status for name, outcome in schedule.outcomes.items()}


def small_integers(rng, dtype, *shapes):
    """Sums of their products are exact in any order."""
    return [rng.integers(-1, 2, shape).astype(dtype) for shape in shapes]
