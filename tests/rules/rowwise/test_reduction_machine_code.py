"""What the memory-bound kernels compile to at full size. These are counts, not times."""

import re

import pytest
from instruction_limits import for_this_nvrtc
from kernel_cases import rows_of
from support import compile_schedule, machine_code

import lightsched as ls
from lightsched import ops, te
from lightsched.tools.inputs import random_inputs
from lightsched.tools.profile import profile


def of_one(operator, shape, dtype, *parameters):
    tensors = [te.placeholder(shape, dtype, "x"), *(te.placeholder(shape[-1:], dtype, name) for name in parameters)]
    return te.function([*tensors, operator(*tensors)])


def gemv(along_rows):
    x = te.placeholder((1, 2048), "float16", "x")
    w = te.placeholder((7168, 2048) if along_rows else (2048, 7168), "float16", "w")
    return te.function([x, w, ops.matmul(x, w, transpose_b=along_rows)])


def packed_gemv():
    x, scale = te.placeholder((1, 4096), "float16", "x"), te.placeholder((8192, 128), "float16", "scale")
    packed = te.placeholder((8192, 512), "uint32", "packed")
    return te.function([x, packed, scale, ops.dense(x, ops.dequantize_packed(packed, scale))])


# Each function, and the most instructions that its first kernel may have for each 128-bit load.
WORKLOADS = {
    "softmax": (lambda: of_one(ops.softmax, (2048, 4096), "float16"), 205),
    "layer_norm": (lambda: of_one(ops.layer_norm, (2048, 4096), "float16", "weight", "bias"), 45),
    "sum_all": (lambda: of_one(ops.sum, (2**23,), "float32"), 25),
    "sum_columns": (lambda: of_one(lambda x: ops.sum(x, 0), (2048, 4096), "float16"), 55),
    "gemv_rows": (lambda: gemv(along_rows=True), 45),
    "gemv_columns": (lambda: gemv(along_rows=False), 55),
    "gemv_int4": (packed_gemv, 130),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_wide_loads_no_spills_and_no_waste(name):
    make, most_instructions = WORKLOADS[name]
    schedule = ls.apply_default_schedule(module := make(), "sm_80")
    main = schedule.report()[0]
    assert main["grid"][0] >= 100
    assert all(compiled.resources.stack_bytes == 0 for compiled in compile_schedule(schedule).values())

    code = machine_code(schedule)[main["name"]]
    loads = re.findall(r"LDG\.E[.\w]*", code)
    narrow = {load for load in loads if ".128" not in load}
    assert narrow == ({"LDG.E.U16.CONSTANT"} if name == "gemv_int4" else set())  # one scale for each 32 weights
    instructions = re.findall(r"/\*[0-9a-f]{4}\*/", code)
    assert len(instructions) <= for_this_nvrtc(most_instructions) * sum(".128" in load for load in loads)

    record = profile(schedule, random_inputs(module.function(), {}), blocks=2)[0]
    assert record["bank_conflicts"] == 0
    assert record["sector_efficiency"] >= 0.95


@pytest.mark.parametrize(("columns", "dtype"), [(32768, "float16"), (32000, "float32")])
def test_the_longest_held_rows_do_not_spill(columns, dtype):
    schedule = ls.apply_default_schedule(of_one(ops.softmax, (512, columns), dtype), "sm_80")
    assert rows_of(schedule).in_registers == "all"
    assert [compiled.resources.stack_bytes for compiled in compile_schedule(schedule).values()] == [0]
