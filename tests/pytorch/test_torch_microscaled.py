"""MXFP8, MXFP4 and NVFP4 as PyTorch programs spell them. Eager mode has no such products on a CPU."""

import numpy as np
import pytest
import torch
from generators.random_microscaled import random_side
from torch.nn import functional

import lightsched as ls
import lightsched.pytorch

E4M3, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
TYPES = {"mxfp8": (E4M3, E8M0), "mxfp4": (FP4, E8M0), "nvfp4": (FP4, E4M3)}
VALUES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]


@pytest.fixture
def device():
    return "sim"


def side(form, shape, spelling="tiles", **options):
    made = random_side(np.random.default_rng(shape), "x", form, shape, spelling, **options)
    tensors = (torch.from_numpy(array.view(np.uint8).copy()) for array in made.inputs.values())
    return *(tensor.view(dtype) for tensor, dtype in zip(tensors, TYPES[form], strict=True)), torch.tensor(made.values)


def launches_of(compiled, *inputs):
    (schedule,) = lightsched.pytorch.schedules(compiled, *inputs)
    return schedule.report(), schedule.explain()


def to_blocked(scales):
    rows, count = scales.shape
    down, across = (rows + 127) // 128, (count + 3) // 4
    padded = scales.new_zeros(down * 128, across * 4)
    padded[:rows, :count] = scales
    tiles = padded.view(down, 128, across, 4).permute(0, 2, 1, 3)
    return tiles.reshape(-1, 4, 32, 4).transpose(1, 2).reshape(-1, 32, 16).flatten()


def to_e2m1(x):
    code = sum((x.abs() > edge).to(torch.uint8) for edge in (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0))
    code = code | (x < 0).to(torch.uint8) << 3
    return (code[:, ::2] | code[:, 1::2] << 4).view(FP4)


def quantise(x, form):
    blocks = x.float().unflatten(1, (-1, 16 if form == "nvfp4" else 32))
    largest = blocks.abs().amax(-1, keepdim=True)
    if form == "nvfp4":
        scales = (largest / 6).clamp(2**-6, 448).to(E4M3)
    else:
        exponent = (largest.view(torch.int32) >> 23) - (8 if form == "mxfp8" else 2)
        scales = exponent.clamp(0, 254).to(torch.uint8).view(E8M0)
    scaled = (blocks / scales.float()).flatten(1)
    codes = scaled.clamp(-448, 448).to(E4M3) if form == "mxfp8" else to_e2m1(scaled)
    return codes, scales.squeeze(-1)


def dequantise(codes, scales):
    if codes.dtype == FP4:
        codes = torch.tensor(VALUES)[
            torch.stack([codes.view(torch.uint8) & 15, codes.view(torch.uint8) >> 4], -1).long()
        ]
    return (codes.double().view(*scales.shape, -1) * scales.double()[..., None]).flatten(1)


@pytest.mark.parametrize(
    ("form", "target", "k"), [("mxfp8", "sm_103a", 160), ("mxfp4", "sm_120a", 256), ("nvfp4", "sm_80", 96)]
)
def test_scaled_mm_reads_tiles_of_scales(harness, form, target, k):
    (a, p, x), (b, q, w), bias = side(form, (130, k), has_nan=True), side(form, (48, k)), torch.randn(48).bfloat16()

    def product(a, b, p, q, bias):
        return torch._scaled_mm(a, b.T, p, q, bias, out_dtype=torch.bfloat16)

    compiled = harness.compile(product, target=target)
    want = ((x @ w.T).float() + bias).bfloat16()
    torch.testing.assert_close(compiled(a, b, p, q, bias), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
def test_nvfp4_with_a_scale_for_each_tensor(harness):
    (a, p, x), (b, q, w) = side("nvfp4", (40, 128)), side("nvfp4", (144, 128))
    recipe = [functional.ScalingType.BlockWise1x16, functional.ScalingType.TensorWise]
    swizzle = [functional.SwizzleType.SWIZZLE_32_4_4, functional.SwizzleType.NO_SWIZZLE]

    def product(a, b, p, q, s, t):
        return functional.scaled_mm(
            a, b.T, [p, s], recipe, [q, t], recipe, swizzle, swizzle, output_dtype=torch.float32
        )

    compiled = harness.compile(product, target="sm_100a")
    got = compiled(a, b, p, q, torch.tensor([0.3]), torch.tensor([5.0]))
    torch.testing.assert_close(got, (1.5 * x @ w.T).float())


@pytest.mark.slow
def test_rows_may_be_symbolic(harness):
    b, q, w = side("mxfp4", (64, 256))
    compiled = harness.compile(
        lambda a, p: torch._scaled_mm(a, b.T, p, q, out_dtype=torch.float32), dynamic=None, target="sm_100a"
    )
    for rows in 20, 140, 300:
        a, p, x = side("mxfp4", (rows, 256))
        torch.testing.assert_close(compiled(a, p), (x @ w.T).float())


@pytest.mark.parametrize("rows", [128, pytest.param(40, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", ["mxfp8", *(pytest.param(f, marks=pytest.mark.slow) for f in ("mxfp4", "nvfp4"))])
def test_one_launch_quantises_and_writes_the_tiles(harness, form, rows):
    x, (b, q, w) = torch.randn(rows, 256).bfloat16(), side(form, (64, 256))

    def layer(x, b, q):
        codes, scales = quantise(x, form)
        return torch._scaled_mm(codes, b.T, to_blocked(scales), q, out_dtype=torch.float32)

    compiled = harness.compile(layer, target="sm_100a")
    torch.testing.assert_close(compiled(x, b, q), (dequantise(*quantise(x, form)) @ w.T).float(), rtol=1e-5, atol=1e-3)
    launches, notes = launches_of(compiled, *(each.to("meta") for each in (x, b, q)))
    assert len(launches) == 2 and f"on {form} tensor cores" in notes, notes


@pytest.mark.slow
def test_that_launch_takes_symbolic_rows(harness):
    b, q, w = side("nvfp4", (64, 256))

    def layer(x, b, q):
        codes, scales = quantise(x, "nvfp4")
        return torch._scaled_mm(codes, b.T, to_blocked(scales), q, out_dtype=torch.float32)

    compiled = harness.compile(layer, dynamic=None, target="sm_120a")
    for x in (torch.randn(rows, 256) for rows in (140, 200, 256)):
        torch.testing.assert_close(compiled(x, b, q), (dequantise(*quantise(x, "nvfp4")) @ w.T).float())
    launches, notes = launches_of(compiled, torch.empty(300, 256, device="meta"), b.to("meta"), q.to("meta"))
    assert "At other sizes" in notes and len(launches) == 2, notes


def gpt_oss_weights(blocks, scales, table=None):
    table = torch.tensor(VALUES, dtype=torch.bfloat16, device=blocks.device) if table is None else table
    values = blocks.new_empty((*blocks.shape[:-1], 32), dtype=torch.bfloat16)
    values[..., 0::2], values[..., 1::2] = table[(blocks & 15).long()], table[(blocks >> 4).long()]
    return torch.ldexp(values, scales.int()[..., None] - 127).bfloat16().flatten(-2)


@pytest.mark.parametrize("is_grouped", [pytest.param(False, marks=pytest.mark.slow), True])
def test_fp4_weights_stay_packed_under_16_bits(harness, is_grouped):
    blocks, scales, w = side("mxfp4", (3, 128, 448), "rows")
    x, ends = torch.randint(-4, 5, (12, 448)).bfloat16(), torch.tensor([5, 5, 12], dtype=torch.int32)

    def layer(x, blocks, scales, ends):
        weights = gpt_oss_weights(blocks, scales)
        return torch._grouped_mm(x, weights.mT, ends) if is_grouped else x @ weights[2].T

    inputs = x, blocks.view(torch.uint8).unflatten(-1, (-1, 16)), scales.view(torch.uint8), ends
    compiled = harness.compile(layer, target="sm_90a")
    want = torch.cat([x[:5].double() @ w[0 if is_grouped else 2].T, x[5:].double() @ w[2].T])
    torch.testing.assert_close(compiled(*inputs), want.bfloat16())
    notes = launches_of(compiled, *inputs)[1]
    assert "4-bit e2m1 weights in groups of 32" in notes and "repacks" not in notes, notes


TABLE = torch.tensor(VALUES, dtype=torch.bfloat16)


class LookedUp(torch.nn.Module):
    def __init__(self, is_global):
        super().__init__()
        self.register_buffer("table", None if is_global else TABLE.clone())

    def forward(self, x, blocks, scales):
        return x @ gpt_oss_weights(blocks, scales, TABLE if self.table is None else self.table).T


def looked_up_inputs():
    blocks, scales, _ = side("mxfp4", (128, 448), "rows")
    x = torch.randint(-4, 5, (12, 448)).bfloat16()
    return x, blocks.view(torch.uint8).unflatten(-1, (-1, 16)), scales.view(torch.uint8)


@pytest.mark.slow
@pytest.mark.parametrize("is_global", [False, True])
def test_a_frozen_table_is_known_for_as_long_as_it_holds_fp4(harness, monkeypatch, is_global):
    monkeypatch.setitem(globals(), "TABLE", TABLE.clone())
    model, inputs = LookedUp(is_global), looked_up_inputs()
    compiled, table = harness.compile(model, target="sm_90a", freeze=True), TABLE if is_global else model.table
    for entry in 6, 5, 6:
        table.data[7] = entry
        torch.testing.assert_close(compiled(*inputs), model(*inputs))
        assert ("e2m1 weights" in launches_of(compiled, *inputs)[1]) == (entry == 6)


@pytest.mark.slow
@pytest.mark.parametrize("is_global", [False, True])
def test_an_exported_table_is_known(tmp_path, is_global):
    model, inputs = LookedUp(is_global), looked_up_inputs()
    program = torch.export.export(model, inputs)
    assert "e2m1 weights" in ls.apply_default_schedule(program, "b200").explain()
    ls.build(program, "b200", device="sim").save(tmp_path / "model")
    got = ls.Executable.load(tmp_path / "model", device="sim")(*inputs)
    torch.testing.assert_close(torch.as_tensor(got), model(*inputs))


@pytest.mark.slow
def test_chosen_experts_of_one_token_are_unpacked_in_pairs(harness):
    blocks, scales, w = side("mxfp4", (3, 40, 448), "rows")
    x, chosen = torch.randint(-4, 5, (2, 1, 448)).bfloat16(), torch.tensor([2, 0])
    inputs = x, blocks.view(torch.uint8).unflatten(-1, (-1, 16)), scales.view(torch.uint8), chosen
    compiled = harness.compile(lambda x, blocks, scales, chosen: x @ gpt_oss_weights(blocks, scales)[chosen].mT)
    torch.testing.assert_close(compiled(*inputs), (x.double() @ w[chosen].mT).bfloat16())
    assert ", true>(" in lightsched.pytorch.schedules(compiled, *inputs)[0].source()


def test_e8m0_casts_round_as_eager_does(harness):
    special = torch.tensor([0, 2**-127, 1.01 * 2**-127, 2**-126, 1.49, 1.5, 3, -6, 3e38, torch.inf, torch.nan])
    x, every = torch.cat([special, torch.randn(53) * 100]), torch.arange(256).to(torch.uint8).view(E8M0)
    codes, values = harness.compile(lambda x, every: (x.to(E8M0), every.float()))(x, every)
    assert codes.dtype == E8M0 and torch.equal(codes.view(torch.uint8), x.to(E8M0).view(torch.uint8))
    torch.testing.assert_close(values, every.float(), rtol=0, atol=0, equal_nan=True)


def test_ldexp_overflows_only_where_its_result_does(harness):
    x, n = torch.tensor([0, 1e-44, 3e38, -1.3, torch.inf])[:, None], torch.tensor([-999, -270, -140, 0, 128, 270, 999])
    got = harness.compile(lambda x, n: torch.ldexp(x, n))(x, n)
    torch.testing.assert_close(got, (x.double() * 2.0 ** n.clamp(-400, 400).double()).float(), rtol=0, atol=0)


def test_other_operators_on_e8m0_are_left_to_pytorch(harness):
    with pytest.raises(Exception, match="of float8_e8m0fnu") as caught:
        harness.compile(lambda x: torch.full_like(x, 4))(torch.ones(4).to(E8M0))
    assert ls.Error.__name__ in str(caught.value) or isinstance(caught.value, ls.Error)
