"""Every lowered operator against eager mode. Each test is one graph of many operators, to save compile time."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from lightsched.pytorch.dynamo.splitting import Split
from lightsched.pytorch.lowering import graph as lowering
from lightsched.pytorch.lowering.table import LOWERINGS
from lightsched.pytorch.options import Options

aten = torch.ops.aten
INF, NAN = math.inf, math.nan


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def test_float_functions(harness):
    names = """exp exp2 expm1 sigmoid erf sin cos tan atan sinh cosh tanh asinh abs floor ceil trunc round neg sign
        relu isnan isinf isfinite logical_not reciprocal"""
    of_fractions = "log log2 log10 log1p sqrt rsqrt asin acos atanh"

    def function(x, fraction):
        results = {name: getattr(torch, name)(x) for name in names.split()}
        results |= {name: getattr(torch, name)(fraction) for name in of_fractions.split()}
        return results | {"acosh": torch.acosh(fraction + 1)}

    x = torch.randn(3, 7)
    x[0] = torch.tensor([NAN, INF, -INF, 0.0, 0.5, 1.5, -2.5])
    harness.check(function, x, torch.rand(3, 7))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_activations(harness, dtype):
    def function(x, slopes):
        plain = (F.gelu, F.silu, F.hardswish, F.hardsigmoid, F.relu6, F.selu, F.mish, F.softplus, F.logsigmoid)
        return [activation(x) for activation in plain] + [
            F.gelu(x, approximate="tanh"),
            F.leaky_relu(x, 0.2),
            F.elu(x, 0.7),
            F.prelu(x, slopes),
            F.glu(x, 1),
            x.clamp(min=-0.3),
            x.clamp(max=slopes),
            F.dropout(x, 0.5, training=False) + 1,
        ]

    harness.check(function, 3 * torch.randn(5, 6, dtype=dtype), torch.rand(6, dtype=dtype))


def test_norms_give_the_statistics_that_gradients_need(harness):
    def function(x, last, weight):
        return (
            aten.native_layer_norm(x, [3, 5], None, None, 1e-3),
            aten._fused_rms_norm(last, [5], weight[:5], 1e-3),
            aten.native_group_norm(last, weight, None, 2, 6, 15, 3, 1e-3),
        )

    harness.check(function, torch.randn(2, 6, 3, 5) + 3, torch.randn(2, 6, 3, 5), torch.randn(6))


def test_arithmetic_and_promotion(harness):
    def function(x, half, whole, flags):
        return {
            "add": (torch.add(x, half, alpha=3), aten.add.Scalar(x, 2, 3), whole + 0.5, flags + flags, half + whole),
            "sub": (torch.sub(x, whole, alpha=2), aten.sub.Scalar(x, 2), 1 - half),
            "mul": (half * 0.1, aten.mul.Scalar(whole, 3), flags * half, half * x[0, 0]),
            "div": (x / half, whole / 2, aten.div.Scalar(x, 3), x // half, whole // -3),
            "trunc": (torch.div(whole, 3, rounding_mode="trunc"), torch.div(x, half, rounding_mode="trunc")),
            "remainder": (x % half, whole % -3, torch.fmod(x, 0.7), torch.fmod(whole, 3)),
            "pow": (x**2, x**3, x**-2, x.abs() ** 0.5, x.abs() ** half, 2**x, whole**2),
            "pairs": (torch.atan2(x, half), torch.hypot(x, x + 1), torch.copysign(x, half), torch.maximum(x, half)),
            "least": (torch.minimum(whole, x), torch.lerp(x, x * x, 0.3), torch.where(flags, half, x)),
            "compare": (x < half, x <= 0, whole > 0.5, whole >= whole.flip(0), half == 0.1, whole != 2),
            "bits": (whole & 6, whole | flags, whole ^ 5, ~whole, ~flags, whole << 2, whole >> 1),
            "logic": (torch.logical_and(x, whole), torch.logical_or(flags, whole), torch.logical_xor(flags, x)),
            "overloads": (
                (x != half, x <= half, x > half, whole & whole.flip(0), whole | 3, whole ^ whole.flip(1)),
                (aten.div.Scalar_mode(whole, 4, rounding_mode="floor"), aten.true_divide.Tensor(x, half)),
                (aten.remainder.Scalar_Tensor(5, x), torch.fmod(x, half), torch.copysign(x, -1)),
                [
                    shift(whole, by)
                    for shift in (aten.bitwise_left_shift, aten.bitwise_right_shift)
                    for by in (2, whole & 3)
                ],
            ),
            "casts": (x.half(), x.double(), (x * 9).int(), x.bool(), whole.to(torch.int8), half.bfloat16()),
            "masked": (x.masked_fill(flags, -INF), x.tril(1), torch.nan_to_num(x / whole, posinf=7, neginf=-7)),
        }

    half = torch.randn(7, dtype=torch.float16)
    half[0] = 0.1
    harness.check(function, torch.randn(3, 7), half, torch.arange(-10, 11).view(3, 7), torch.rand(3, 1) > 0.5)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_shifts_by_tensors(harness, dtype):
    def function(x, by):
        updated = x.clone()
        updated <<= by
        updated >>= by.flip(0)
        return x << by, x >> by, x >> by.long(), x << by[3], 1 << by, 99 >> by, torch.bitwise_left_shift(3, by), updated

    by = torch.tensor([0, 1, 4, 7, 8, 31, 32, 70, -1]).to(dtype)
    harness.check(function, torch.randint(-(2**31), 2**31, (5, 9)).to(dtype), by)


def test_views_as_other_types(harness):
    sizes = [torch.uint8, torch.int16, torch.int32, torch.int64]

    def function(packed, x):
        between = [(~packed.view(old)).view(new)[:, 1:] ^ 1 for old in sizes for new in sizes]
        floats = [
            (x.to(old) * 2).view(new) + 1 for old, new in [(torch.bfloat16, torch.int32), (torch.float64, torch.int16)]
        ]
        scales = packed[:, 2:6].view(torch.float16).float(), (packed & 63).view(torch.float32).log()
        return between, floats, scales, (x > 0).view(torch.int32) + 1, (x[0, 0] * 3).view(torch.int32) + 1

    harness.check(function, torch.randint(256, (3, 16), dtype=torch.uint8), torch.randn(3, 8))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_bits_packed_as_16_bit_floats_survive_being_nan(harness, dtype):
    def function(packed, ids):
        moved = F.pad(torch.cat([packed[ids], packed.chunk(2)[1].flip(0)]), (1, 1), value=1.5)
        there_and_back = (ids[:, None] - 9).short().view(dtype).T[:, 1:]
        return ~packed.view(torch.uint8), moved.view(torch.int32), there_and_back.view(torch.int16) + 1

    harness.check(function, torch.arange(-24, 0, dtype=torch.int16).view(4, 6).view(dtype), torch.tensor([3, 0, 1]))


def test_each_result_is_rounded_as_in_eager(harness):
    def function(x):
        return (x + 1024) - 1024, (x * 0.1) * 3, (x.float() * 3).half().float()

    x = torch.randn(50, dtype=torch.float16)
    for got, want in zip(harness.compile(function)(x), function(x), strict=True):
        assert torch.equal(got, want)


def test_factories(harness):
    def function(x):
        device = x.device
        return (
            torch.arange(7, device=device) + x,
            torch.arange(9, -5, -2, device=device),
            torch.arange(0.5, 2, 0.25, device=device),
            torch.full((2, 3), 2.5, dtype=torch.float16, device=device),
            torch.ones_like(x, dtype=torch.bool),
            x.new_zeros(()),
            torch.eye(3, device=device),
            torch.linspace(0, 1, 7, device=device),
            torch.empty(7, device=device).fill_(3),
            torch.empty_strided((2, 3), (1, 2), device=device).zero_() + x[:, :3],
            torch.ops.prims.iota(4, start=3, step=2, dtype=torch.int32, device=device, requires_grad=False),
            torch.empty_like(x).copy_(x[0]),
            torch.tensor([1.0, 2, 3, 4, 5, 6, 7], device=device) * x,
        )

    harness.check(function, torch.randn(2, 7))


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_views(harness, layout):
    def function(x):
        views = [
            x.reshape(6, 35),
            x.reshape(7, 2, 15),
            x.flatten(2).transpose(0, 2),
            x[1, :, None, -1],
            x[:, 1:, -4:100:2, -100:-1],
            x[:1].squeeze(0).expand(2, -1, -1, -1),
            aten.alias(x),
            x.diagonal(1, -1, 2),
            x.unfold(3, 3, 2),
            x.as_strided((4, 5), (11, 3)),
            *x.split([2, 3], dim=2),
            *x.unbind(0),
        ]
        return [-view for view in views]  # so that a kernel reads each one

    harness.check(function, layout(torch.randn(2, 3, 5, 7)))


def test_joins_and_pads(harness):
    def function(x, y):
        written = x.clone()
        written[:, 1:5:2] = 7
        written[0] = y[0, :, :1]
        written[written > 1] = -1
        return (
            torch.cat([x, y, x.new_empty(0), x[..., :1].half()], -1),
            torch.stack([x, x * 2], 1),
            x.flip(0, 2),
            x.repeat(2, 1, 2, 1),
            x.roll(2, 1),
            F.pad(x, (1, 2, -1, 3), value=1.5),
            F.pad(x, (2, 1), mode="reflect"),
            F.pad(x, (1, 0, 2, 3), mode="replicate"),
            [F.pad(x[None], (1, 2) + (0, 1) * rank, mode="reflect") for rank in (1, 2)],
            (F.pad(x, (2, 1), mode="replicate"), F.pad(x[None], (1, 0, 0, 1, 1, 1), mode="replicate")),
            F.pad(x, (1, 2), mode="circular"),
            F.pixel_shuffle(torch.cat([x, x]), 2),
            written,
        )

    harness.check(function, torch.randn(2, 5, 3), torch.randn(2, 5, 4))


def test_look_ups(harness):
    def function(x, table, ids, image):
        return (
            F.embedding(ids, table),
            x.index_select(1, ids[0]),
            x.gather(2, ids[None]),
            x[:, ids - 4],
            x[ids % 3, :, ids[0]],
            x[:, ids, ids[0]],
            x[torch.arange(3), ids[0]],  # these two indices are on the host
            x[torch.tensor([2, 0, 1]), :, ids[0]],
            F.interpolate(image, scale_factor=2),
            F.interpolate(image, size=(5, 7), mode="bilinear"),
        )

    harness.check(function, torch.randn(3, 4, 5), torch.randn(4, 9), torch.randint(4, (2, 3)), torch.randn(1, 2, 3, 4))


def test_reductions(harness):
    def function(x, half):
        return {
            "sum": (x.sum(), x.sum((0, 2), keepdim=True), (x > 0).sum(1), half.sum(-1, dtype=torch.float32)),
            "mean": (x.mean(), half.mean(-1), x[0, 0, 0].mean(0), x.prod(1), x[0, 0].prod()),
            "extremes": (
                x.amax(-1),
                x.amin((0, 1)),
                x.max(),
                x.min(),
                x.argmax(),
                x.argmin(1),
                *x.max(-1),
                *x.min(0, True),
            ),
            "truth": ((x > 2).any(), (x > -1).all(-1), (x > 1).any((0, 1))),
            "spread": (x.var(-1), x.std(-1, correction=0), *torch.var_mean(x, -1), x.logsumexp(-1)),
            "norms": (x.norm(dim=-1), x.norm(1, -1), x.norm(INF, -1), x.norm(3, -1), F.normalize(x, dim=-1)),
            "scan": (x.cumsum(1), (x > 0).cumsum(-1)),
        }

    harness.check(function, torch.randn(3, 5, 37), 100 * torch.rand(2, 3001, dtype=torch.float16))


@pytest.mark.parametrize(("dtype", "layout"), [(torch.float32, torch.clone), (torch.float16, channels_last)])
def test_norms_and_softmax(harness, dtype, layout):
    def function(x, scale, shift, row):
        return {
            "softmax": (x.softmax(-1), x.softmax(1), x.log_softmax(-1), x.softmax(-1, dtype=torch.float32)),
            "layer": (F.layer_norm(x, (7,), row, row), F.layer_norm(x, (5, 7))),
            "rms": F.rms_norm(x, (7,), row),
            "group": F.group_norm(x, 2, scale, shift),
            "instance": F.instance_norm(x).contiguous(),
            "batch": (F.batch_norm(x, shift, scale, scale, shift), F.batch_norm(x, shift, scale)),
        }

    x = layout(3 * torch.randn(2, 6, 5, 7, dtype=dtype) + 1)
    harness.check(function, x, *(torch.rand(size, dtype=dtype) + 0.5 for size in (6, 6, 7)))


@pytest.mark.parametrize(("dtype", "layout"), [(torch.float32, torch.clone), (torch.float16, channels_last)])
def test_pooling(harness, dtype, layout):
    def function(x):
        return (
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x, (2, 3), dilation=(2, 1), ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x[0], 2).contiguous(),
            F.avg_pool2d(x, (40, 14), (40, 2), (3, 5), ceil_mode=True),
            F.max_pool2d(x, (12, 7), (5, 1), (6, 3), (1, 2), ceil_mode=True),
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x, (4, 3)),
            F.adaptive_max_pool2d(x, (2, 5)),
            F.avg_pool1d(x[0].contiguous(), 3, 2),
        )

    harness.check(function, layout(torch.randn(2, 3, 9, 11, dtype=dtype)))


def test_a_max_pool_points_to_its_first_greatest_value_or_its_last_nan(harness):
    def function(x):
        return F.max_pool2d(x, 3, 2, 1, return_indices=True), F.adaptive_max_pool2d(x, (1, 2), return_indices=True)

    x = torch.randint(3, (1, 3, 12, 40)).float()
    x[:, 1:].masked_fill_(torch.rand(2, 12, 40) < 0.2, math.nan)
    harness.check(function, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products(harness, dtype):
    def function(x, weight, bias, vector):
        return (
            F.linear(x, weight, bias),
            x @ x.transpose(-1, -2),
            torch.addmm(x[0, 0, :, :1], x[0, 0], weight.T, beta=0.5, alpha=2),
            torch.baddbmm(bias[:5] * NAN, x[0], x[1].mT, beta=0),
            weight @ vector,
            torch.addmv(bias, weight, vector),
            vector @ vector,
        )

    harness.check(function, *(torch.randn(shape, dtype=dtype) for shape in [(2, 3, 5, 19), (11, 19), 11, 19]))


@pytest.mark.parametrize(("dtype", "layout"), [(torch.float32, torch.clone), (torch.float16, channels_last)])
def test_convolutions(harness, dtype, layout):
    def function(x, weight, bias, depthwise):
        return (
            F.conv2d(x, weight, bias, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
            F.conv2d(x, depthwise, padding="same", groups=6),
            F.conv_transpose2d(x[:, :4], weight, bias[:3], stride=2, padding=1, output_padding=1),
        )

    shapes = [(2, 6, 7, 9), (4, 3, 3, 2), (6, 1, 3, 3)]
    x, weight, depthwise = (layout(torch.randn(shape, dtype=dtype)) for shape in shapes)
    harness.check(function, x, weight, torch.randn(4, dtype=dtype), depthwise)


def test_a_convolution_takes_its_geometry_from_symbolic_integers(harness):
    def depthwise(x, w, step, gap):
        y = F.conv1d(x, w, None, step, gap, [gap], groups=x.shape[1])
        return F.conv_transpose1d(y, w, stride=step, groups=y.shape[1], dilation=gap)

    compiled, w = harness.compile(depthwise, dynamic=True), torch.randn(6, 1, 4)
    calls = ((5, 6, 19), 2, 3, "default"), ((7, 6, 24), 2, 3, "fail_on_recompile"), ((5, 6, 19), 3, 2, "default")
    for shape, step, gap, stance in calls:
        x = torch.randn(shape)
        with torch.compiler.set_stance(stance):
            harness.assert_same(compiled(x, w, step, gap), depthwise(x, w, step, gap))


def test_integer_product(harness):
    harness.check(torch._int_mm, *(torch.randint(-128, 128, shape, dtype=torch.int8) for shape in [(19, 24), (24, 8)]))


def test_convolutions_and_pooling_of_other_ranks(harness):
    def function(x, weight):
        pools = (F.max_pool3d, F.avg_pool3d, F.adaptive_max_pool3d, F.adaptive_avg_pool3d)
        convolutions = [F.conv3d(x, weight, padding=1), F.conv1d(x.flatten(2), weight.flatten(2), stride=3)]
        return convolutions + [pool(x, 2) for pool in pools]

    harness.check(function, torch.randn(1, 3, 4, 5, 3), torch.randn(5, 3, 2, 3, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_attention(harness, dtype):
    def function(q, k, v, mask):
        return (
            F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),
            F.scaled_dot_product_attention(q[0], k[0, :1], v[0, :1, :, :5], is_causal=True, scale=0.5),
        )

    q, k, v = (
        torch.randn(2, length, heads, 12, dtype=dtype).transpose(1, 2) for length, heads in [(7, 4), (9, 2), (9, 2)]
    )
    mask = torch.rand(2, 1, 7, 9) > 0.3
    mask[0, 0, 2] = False  # a query that sees no key
    harness.check(function, q, k, v, mask)


def test_multi_head_attention(harness):
    layer = torch.nn.MultiheadAttention(12, 3).eval()
    x, bias = torch.randn(5, 2, 12), torch.randn(5, 5)
    harness.check(lambda x, bias: layer(x, x, x, attn_mask=bias, need_weights=False)[0], x, bias)


def test_the_fast_paths_of_transformer_modules(harness):
    options = {"dim_feedforward": 12, "batch_first": True}
    late = torch.nn.TransformerEncoderLayer(12, 2, **options).eval()
    early = torch.nn.TransformerEncoderLayer(12, 2, activation="gelu", norm_first=True, **options).eval()

    def function(x, padding, future):
        plain, _ = late.self_attn(x, x, x, need_weights=False)
        mixed, weights = late.self_attn(x, x, x, key_padding_mask=padding)
        alone = plain.contiguous(), mixed.contiguous(), weights  # PyTorch 2.11 transposes these when it traces
        return late(x, src_key_padding_mask=padding), early(x, src_mask=future), alone

    padding, future = torch.arange(5) >= torch.tensor([[5], [3]]), torch.ones(5, 5, dtype=torch.bool).triu(1)
    harness.check(function, torch.randn(2, 5, 12), padding, future)


def test_the_attention_kernels_of_cuda_builds(harness):
    """A CPU build can trace them but not run them, so the lowered graph is called directly."""

    def function(q, k, v, bias):
        return (
            aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)[0],
            aten._scaled_dot_product_efficient_attention(q, k, v, bias, False, scale=0.3)[0],
            aten._scaled_dot_product_cudnn_attention(q, k, v, None, False, 0.0, True)[0],
        )

    q, k, v, bias = inputs = [torch.randn(1, 2, 8, 8, dtype=torch.float16) for _ in range(4)]
    graph = make_fx(function, tracing_mode="fake")(*inputs)
    split = Split(graph, [], Options("sm_80", harness.device))
    assert not split.lacking
    causal, biased = (
        F.scaled_dot_product_attention(q, k, v, **o) for o in ({"is_causal": True}, {"attn_mask": bias, "scale": 0.3})
    )
    harness.assert_same([x.contiguous() for x in split.module([*inputs])], [causal, biased, causal])


def test_the_broadcast_that_only_decompositions_use(harness):
    def function(x):
        return [-torch.ops.prims.broadcast_in_dim(x, (5, 2, 7), (0, 2))]

    x = torch.randn(5, 7)
    split = Split(make_fx(function, tracing_mode="fake")(x), [], Options("sm_80", harness.device))
    assert not split.lacking
    harness.assert_same(split.module([x]), function(x))


def test_empty_and_0d_tensors(harness):
    def function(empty, x, number):
        return (
            empty * 2,
            empty.sum(0),
            empty.mean(),
            empty.T @ empty,
            empty.softmax(-1),
            torch.cat([empty, x]),
            F.pad(empty, (0, 0, 1, 1), value=3),
            number * x,
            number.exp(),
            number.softmax(0),
            number.argmax(),
            number.index_select(0, x.argmax().view(1) * 0),
            number.view(1, 1) + 1,
        )

    harness.check(function, torch.randn(0, 3), torch.randn(2, 3), torch.tensor(1.5))


def test_an_operator_that_is_both_lowered_and_decomposed_is_traced_whole_in_its_usual_case():
    """Such a decomposition only checks indices, or takes the cases that the lowering does not."""

    def function(x, index, weight):
        pooled = F.avg_pool2d(F.conv2d(x.index_select(0, index), weight), 2).half()
        return torch.autograd.grad(pooled.sum(), weight)

    inputs = torch.randn(4, 3, 6, 6), torch.tensor([2, 0]), torch.randn(2, 3, 3, 3, requires_grad=True)
    traced = {node.target for node in make_fx(function, lowering.decompositions())(*inputs).graph.nodes}
    kept = {str(each) for each in traced & LOWERINGS.keys() & lowering.decompositions().keys()}
    names = "index_select", "_to_copy", "avg_pool2d_backward", "convolution_backward"
    assert kept == {f"aten.{name}.default" for name in names}
