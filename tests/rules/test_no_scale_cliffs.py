"""Scales along K keep a product on tensor cores, and right, whatever their block."""

import pytest
from generators import random_block_scales
from kernel_cases import gemm_of
from support import compile_schedule, seeded, slow

import lightsched as ls
from lightsched import ops, te


def scaled_product(block, span=1, size=3072):
    x, w = (te.placeholder((size, size), "float8_e4m3fn", name) for name in "xw")
    p = te.placeholder((size, size // block), "float32", "p")
    q = te.placeholder((size // span, size // block), "float32", "q")
    left = te.compute(x.shape, lambda i, k: x[i, k].astype("float32") * p[i, k // block], "left")
    right = te.compute(w.shape, lambda j, k: w[j, k].astype("float32") * q[j // span, k // block], "right")
    return te.function([x, w, p, q, ops.cast(ops.dense(left, right), "bfloat16")])


@pytest.mark.parametrize("target", ["sm_90a", "sm_89", slow("sm_80"), slow("sm_120")])
@pytest.mark.parametrize("block", [16, 32, slow(48), 64, 96, slow(128), 256])
def test_every_block_stays_on_tensor_cores(block, target):
    gemm = gemm_of(ls.apply_default_schedule(scaled_product(block), target))
    assert gemm.atom.name == ("fp8" if block % 32 == 0 and target != "sm_80" else "float16")
    assert gemm.scale_block == min(block & -block, 128) and (gemm.loop == "wgmma") == (target == "sm_90a")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_89", "sm_90a"])
@pytest.mark.parametrize("span", [1, 128])
@pytest.mark.parametrize("block", [16, 32, 64])
def test_short_blocks_spill_nothing(block, span, target):
    compiled = compile_schedule(ls.apply_default_schedule(scaled_product(block, span), target))
    assert not any("(C75" in each.log or each.resources.spill_bytes for each in compiled.values())


@pytest.mark.parametrize("seed", seeded(6, 80))
def test_random_blocks_are_exact(seed, device):
    assert random_block_scales.check(seed, device).atom.uses_tensor_cores
