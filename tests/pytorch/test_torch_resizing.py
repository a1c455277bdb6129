"""`interpolate` against eager, whose kernels differ by device, size, layout and type."""

import random

import pytest
import torch
import torch.nn.functional as F

from lightsched.pytorch.passes.resizing import REPLACEMENTS

MODES = [(mode, rank) for mode in ("nearest", "nearest-exact") for rank in (1, 2, 3)]
MODES += [("linear", 1), ("bilinear", 2), ("trilinear", 3), ("bicubic", 2)]
FACTORS = [0.5, 0.7, 1.0, 1.01, 1.2, 1.5, 2.0, 2.01, 2.2, 3.0, 4.0]


@pytest.mark.parametrize(("mode", "rank"), MODES)
def test_the_replacement_reads_what_eager_reads(harness, mode, rank):
    """It is written in PyTorch's operators, so hundreds of cases need no compilation."""
    rng = random.Random(f"{mode} {rank}")
    for _ in range(200):
        lengths = [rng.choice([2, 3, 4, 7, rng.randint(2, (90, 90, 9)[rank - 1])]) for _ in range(rank)]
        x = torch.randn(2, rng.choice([1, 3, 4]), *lengths, dtype=rng.choice([torch.float32, torch.float64]))
        x = rng.choice([x, x.movedim(1, -1).contiguous().movedim(-1, 1)])
        options = {"mode": mode, "align_corners": None if "nearest" in mode else rng.random() < 0.3}
        if rng.random() < 0.4:
            options["size"] = [rng.choice([n, 2 * n, 1, rng.randint(1, 3 * n)]) for n in lengths]
        else:
            options |= {"scale_factor": rng.choices(FACTORS, k=rank), "recompute_scale_factor": rng.random() < 0.2}
        got, want = (function(x, **options) for function in (REPLACEMENTS[F.interpolate], F.interpolate))
        harness.assert_same(
            {f"{x.shape} {options}": got}, {f"{x.shape} {options}": want}, slack=0 if "nearest" in mode else 2
        )


def test_an_axis_that_keeps_or_doubles_its_length(harness):
    def function(x):
        return (
            F.interpolate(x, scale_factor=(1.2, 2.1)),
            F.interpolate(x, scale_factor=(1.2, 2), mode="nearest-exact"),
            F.interpolate(x, scale_factor=(1.2, 1.5), mode="bilinear"),
            F.interpolate(x, scale_factor=1.1, mode="bicubic"),
            F.interpolate(x, scale_factor=(1.2, 0.5), mode="area"),
            torch.ops.aten.upsample_nearest2d.vec(x, None, [1.2, 3.0]),
            torch.ops.aten.upsample_linear1d.vec(x[0], None, False, [1.1]),
        )

    harness.check(function, torch.randn(1, 2, 4, 5))


def test_blending_keeps_an_infinity(harness):
    x = torch.tensor([[[1, -torch.inf, -torch.inf, 2]]], dtype=torch.float16)
    harness.check(lambda x: F.interpolate(x, scale_factor=2, mode="linear"), x)


def test_fractional_factors_at_any_size(harness):
    def function(x):
        return F.interpolate(x, scale_factor=1.2).relu(), F.interpolate(x, scale_factor=0.7, mode="bilinear")

    compiled = harness.compile(function, dynamic=True)
    for stance, shape in [("default", (2, 3, 9, 7)), ("fail_on_recompile", (2, 3, 10, 21)), ("default", (2, 3, 4, 7))]:
        with torch.compiler.set_stance(stance):
            harness.check(function, torch.randn(shape), compiled=compiled)
