"""Joined and gated weights that TMA loads through several maps."""

import numpy as np
import pytest
from generators.random_combined import Case
from generators.random_quantised import Inputs
from kernel_cases import choices_of, free_launches, gemm_of
from support import seeded

import lightsched as ls
from lightsched import ops, te
from lightsched.ir.expr import FALSE, TRUE
from lightsched.rules import Fallback, Matmul
from lightsched.rules.matmul.choices import Gemm
from lightsched.rules.matmul.tcgen05 import TCGEN05_TILES
from lightsched.rules.matmul.wgmma import WGMMA_TILES

KINDS = ["gate and up", "halves", "three", "rotated", "experts"]


@pytest.mark.parametrize("seed", seeded(5, 60))
def test_random_pieces(seed, device, monkeypatch):
    monkeypatch.setattr("lightsched.schedule.chain.sizes_to_combine", lambda *_: (TRUE, FALSE))
    case, kind = Case(seed), KINDS[seed % len(KINDS)]
    draw, case.inputs = case.draw, Inputs()
    case.dtype, case.wide = draw.choice([("float16", "float32"), ("bfloat16", "float32"), ("int8", "int32")])
    case.rows, case.depth, case.layout = draw.choice([40, 150]), draw.choice([80, 128, 1024]), "NK"
    case.x, columns = case.given((case.rows, case.depth), case.dtype, has_rows=True), 32 * draw.randint(1, 5)
    if kind == "gate and up":
        results = [case.gated(case.product(columns), case.product(columns))]
    elif kind in ("halves", "experts"):
        results = [case.gated(*case.halves(*(case.product if kind == "halves" else case.grouped)(2 * columns)))]
    else:
        results = [case.product(64 * draw.randint(2, 3)) for _ in range(3)]
        results[:2] = [case.rotated(*y, 64, "halves") if kind == "rotated" else y for y in results[:2]]
    is_blackwell = seed % 3 == 2 and case.dtype != "int8"
    tile = draw.choice([each for each in TCGEN05_TILES if not each.is_swapped] if is_blackwell else WGMMA_TILES)
    module = te.function([*case.inputs.tensors, *(y for y, _ in results)])
    target = free_launches("sm_100a" if is_blackwell else "sm_90a", draw.choice([2, 8]))
    schedule = ls.apply_default_schedule(module, target, rules=[Matmul(_tiles=(tile,)), Fallback()])
    outputs = ls.compile_and_run(schedule, case.inputs.arrays, device=device)
    for got, (_, want) in zip(outputs.values(), results, strict=True):
        np.testing.assert_array_equal(got, want, schedule.explain())
    if kind != "experts":  # their matrices may lie along N
        (gemm,) = choices_of(schedule, Gemm)
        assert gemm.transfers.b.unit.startswith("TMA") and gemm.is_gated == (kind != "three")


@pytest.mark.parametrize("target", ["h100", "b200"])
def test_a_large_gated_layer_does_not_store_its_gate(target):
    x = te.placeholder((2048, 4096), "bfloat16", "x")
    gate, up = (te.placeholder((12288, 4096), "bfloat16", name) for name in ("gate", "up"))
    y = ops.silu(ops.matmul(x, gate, transpose_b=True)) * ops.matmul(x, up, transpose_b=True)
    assert gemm_of(ls.apply_default_schedule(te.function([x, gate, up, y]), target)).is_gated
