"""Random products with scales for blocks of K, against NumPy.

cd tests && python -m generators.random_block_scales 0 500
"""

import random

import numpy as np
from generators.random_quantised import FP8, Inputs
from kernel_cases import campaign, free_launches, gemm_of

import lightsched as ls
from lightsched import ops, te
from lightsched.kernels.gemm.tcgen05 import Tcgen05Tile
from lightsched.kernels.gemm.wgmma import WgmmaTile
from lightsched.rules import DEFAULT_RULES, Matmul


def check(seed, device, archs=("sm_90a", "sm_89", "sm_90a", "sm_80")):
    draw, numbers, inputs = random.Random(seed), np.random.default_rng(seed), Inputs()
    arch, block = archs[seed % len(archs)], [32, 32, 16, 64, 64, 96, 256, 48, 128][seed % 9]
    m, n = draw.randint(17, 140), draw.randint(17, 140)
    k = draw.choice([block * draw.randint(2, 5), 16 * draw.randint(5, 30), draw.randint(70, 300)])
    dtypes = draw.choice([FP8, FP8, FP8, ("float16", "int8"), ("bfloat16",)])
    dims = {"depth": k} if seed % 7 == 6 else {}
    depth = te.var("depth") if dims else k

    def operand(name, rows, block, span):
        """Values and scales are so small that every sum is exact, even in fp8 tensor cores."""
        values = numbers.integers(-2, 3, (rows, k)).astype(np.float64)
        scales = 2.0 ** numbers.integers(-2, 3, (-(-rows // span), -(-k // block)))
        is_turned, divides = draw.random() < 0.25, draw.random() < 0.25
        shape = (depth, rows) if is_turned else (rows, depth)
        codes = inputs.add(name, values.T if is_turned else values, draw.choice(dtypes), shape)
        shape = len(scales), (depth + block - 1) // block
        table = inputs.add(f"{name}_scales", 1 / scales if divides else scales, "float32", shape)

        def element(i, j):
            code, scale = (codes[j, i] if is_turned else codes[i, j]).astype("float32"), table[i // span, j // block]
            return code / scale if divides else code * scale

        wide = te.compute((rows, depth), element, f"{name}_wide")
        return wide, values * scales.repeat(span, 0).repeat(block, 1)[:rows, :k]

    x, rows = operand("x", m, block * draw.choice([1, 1, 2]), 1)
    w, columns = operand("w", n, block, draw.choice([1, 32, 128]))
    width = draw.choice([64, 128])
    tile = {"sm_90a": WgmmaTile(128, width), "sm_100a": Tcgen05Tile(128, width, paired=seed % 3 == 1)}.get(arch)
    rules = [Matmul(_tiles=(tile,)), *DEFAULT_RULES] if tile else DEFAULT_RULES
    target = free_launches(arch, 8) if draw.random() < 0.4 else arch
    schedule = ls.apply_default_schedule(
        te.function([*inputs.tensors, ops.dense(x, w)]), target, rules=rules, tf32=True
    )
    (got,) = ls.compile_and_run(schedule, inputs.arrays, device=device).values()
    np.testing.assert_array_equal(got, rows @ columns.T, schedule.explain(dims))
    gemm = gemm_of(schedule, dims)
    assert gemm.scale_block or k <= block, schedule.explain(dims)
    return gemm


if __name__ == "__main__":
    campaign(check)
