"""Exact products on Triton's mma.sync kernels: the check of fragment layouts that is independent of this project."""

import numpy as np
import pytest
from simulator.sim_helper import Out, run_ptx

pytest.importorskip("triton")
from simulator.against_triton.triton_helper import DTYPES, NO_SCRATCH, compile_triton, operands, pointer_matmul

LAYOUTS = [(True, True), (True, False), (False, True), (False, False)]


def check_product(kind, layout, capability, instruction):
    m, n, k = 80, 112, 176
    result = "i32" if kind == "i8" else "fp32"
    signature = {"a": f"*{kind}", "b": f"*{kind}", "c": f"*{result}", "M": "i32", "N": "i32", "K": "i32"}
    constants = {"BM": 64, "BN": 64, "BK": 32, "A_K": layout[0], "B_K": layout[1]}
    ptx, shared = compile_triton(pointer_matmul, signature, constants, capability)
    assert instruction in ptx
    a, b, expected = operands(kind, m, n, k, *layout)
    c = Out((m, n), DTYPES[result])
    run_ptx(ptx, (2, 2), 128, a, b, c, *map(np.int32, (m, n, k)), *NO_SCRATCH, shared=shared)
    np.testing.assert_array_equal(c.array, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("kind", "instruction"),
    [
        ("fp16", "m16n8k16.row.col.f32.f16.f16"),
        ("bf16", "m16n8k16.row.col.f32.bf16.bf16"),
        ("fp32", "m16n8k8.row.col.f32.tf32.tf32"),
        ("i8", "m16n8k32.row.col.satfinite.s32.s8.s8"),
    ],
)
def test_sm80_product_is_exact(kind, instruction, layout):
    check_product(kind, layout, 80, instruction)
