"""Attention's instructions as Triton emits them: ex2.approx, and weights that stay in registers as an operand."""

import re

import numpy as np
import pytest
from attention_cases import exact, normal, shapes
from simulator.sim_helper import Out, run_ptx

pytest.importorskip("triton")
from simulator.against_triton.test_sim_triton_wgmma import with_proxy_fence
from simulator.against_triton.triton_helper import IS_OLD_TRITON, NO_SCRATCH, compile_triton

from bench.peers.triton_kernels import attention

# The second product's A is four registers, and its B is transposed.
FROM_REGISTERS = r"m64n64k16\.f32\.f16\.f16 {[^}]*}, {[^}]*}, %rd\d+, \S+, 1, 1, 1;"


@pytest.mark.parametrize(("capability", "instruction"), [(90, FROM_REGISTERS), (80, r"ldmatrix\S*\.trans")])
def test_tritons_attention_is_right(capability, instruction):
    sizes = {"ROWS": 64, "KEYS": 150, "HEAD": 64, "SHARING": 1, "IS_CAUSAL": False, "BM": 64, "BN": 64}
    ptx, shared = compile_triton(attention, dict.fromkeys(["q", "k", "v", "out"], "*fp16"), sizes, capability)
    assert "ex2.approx.ftz.f32" in ptx and re.search(instruction, ptx)
    inputs, out = normal(shapes(64, 150)), Out((1, 1, 64, 64), np.float16)
    run_ptx(with_proxy_fence(ptx), (1, 1), 128, *inputs.values(), out, *NO_SCRATCH, shared=shared)
    np.testing.assert_allclose(out.array, exact(**inputs), rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.skipif(IS_OLD_TRITON, reason="Blackwell's forms are those of Triton 3.9")
def test_tritons_attention_in_tensor_memory():
    sizes = {"ROWS": 128, "KEYS": 150, "HEAD": 64, "SHARING": 1, "IS_CAUSAL": False, "BM": 128, "BN": 64}
    ptx, shared = compile_triton(attention, dict.fromkeys(["q", "k", "v", "out"], "*fp16"), sizes, 100)
    assert re.search(r"tcgen05\.mma\S* \[[^\]]*\], \[", ptx)
    inputs, out = normal(shapes(128, 150)), Out((1, 1, 128, 64), np.float16)
    run_ptx(ptx, (1, 1), 128, *inputs.values(), out, *NO_SCRATCH, shared=shared, tcgen05_fences=False)
    np.testing.assert_allclose(out.array, exact(**inputs), rtol=0, atol=1e-3)
