"""Gradients of single operators against eager mode, and how a convolution's are scheduled."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightsched.pytorch import saved_bytes, schedules

SEEDS = int(os.environ.get("LIGHTSCHED_SAMPLES", "40"))


def leaf(*shape, dtype=torch.float32, channels_last=False):
    x = torch.randn(shape, dtype=dtype)
    return (x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x).requires_grad_()


def random_convolution(draw, rank, channels):
    def each(*choices):
        return tuple(draw.choice(choices) for _ in range(rank))

    groups = draw.choice([g for g in (1, 1, 2, channels) if channels % g == 0])
    options = {"stride": each(1, 2, 2, 3, 4), "dilation": each(1, 1, 2, 3), "padding": each(0, 1, 2), "groups": groups}
    arguments = channels, groups * draw.choice([1, 2, 3]), each(1, 2, 3, 4)
    if draw.random() < 0.25:
        extra = tuple(draw.randrange(max(pair)) for pair in zip(options["stride"], options["dilation"], strict=True))
        return getattr(nn, f"ConvTranspose{rank}d")(*arguments, output_padding=extra, **options)
    mode = draw.choice(["zeros", "zeros", "zeros", "reflect", "replicate", "circular"])
    return getattr(nn, f"Conv{rank}d")(*arguments, bias=draw.random() < 0.5, padding_mode=mode, **options)


def random_pool(draw, rank, _):
    window = tuple(draw.choice([1, 2, 3, 4]) for _ in range(rank))
    geometry = window, tuple(draw.choice([1, 2, 3]) for _ in window), tuple(draw.randint(0, n // 2) for n in window)
    kind, ceil_mode = draw.choice(["Max", "Max", "Avg", "Avg", "AdaptiveMax", "AdaptiveAvg"]), draw.random() < 0.4
    pool = getattr(nn, f"{kind}Pool{rank}d")
    if kind == "Max":
        return pool(*geometry, draw.choice([1, 1, 2]), ceil_mode=ceil_mode)
    if kind == "Avg":
        return pool(*geometry, ceil_mode, draw.random() < 0.5, *[draw.choice([None, None, 5])] * (rank > 1))
    return pool(tuple(draw.choice([1, 2, 3, 5]) for _ in window))


def random_norm(draw, rank, channels):
    norm = draw.choice(
        [
            getattr(nn, f"BatchNorm{rank}d")(channels).train(draw.random() < 0.7),
            getattr(nn, f"InstanceNorm{rank}d")(channels, affine=True),
            nn.GroupNorm(draw.choice([1, channels]), channels),
        ]
    )
    nn.init.normal_(norm.weight)
    return norm


def random_activation(draw, *_):
    return draw.choice([nn.GELU(), nn.SiLU(), nn.Tanh(), nn.Softmax(1), nn.LogSoftmax(-1), nn.Dropout(0.3)])


def random_network(draw):
    """Layers are drawn until eager accepts them, and leaves a norm more than a few values."""
    rank, count = draw.choice([1, 2, 2, 2, 3]), draw.choice([2, 3])
    lengths = [draw.randint(*{1: (9, 30), 2: (6, 13), 3: (5, 7)}[rank]) for _ in range(rank)]
    x = leaf(
        draw.randint(2, 3), draw.choice([2, 3, 4]), *lengths, dtype=torch.float64, channels_last=draw.random() < 0.5
    )
    layers, y = [], x
    while len(layers) < count:
        kind = draw.choice([random_convolution] * 3 + [random_pool] * 2 + [random_norm, random_activation])
        layer = kind(draw, rank, y.shape[1]).double()
        try:
            result = layer(y)
        except (RuntimeError, ValueError):
            continue
        if 0 < result.numel() < 8000 and result.isfinite().all() and (kind is not random_norm or y[0, 0].numel() > 3):
            layers, y = [*layers, layer], result
    return nn.Sequential(*layers), x


@pytest.mark.parametrize(("dtype", "reduction"), [(torch.float32, "mean"), (torch.bfloat16, "none")])
def test_a_wide_margin_keeps_its_small_gradient(gradients, dtype, reduction):
    x, target = torch.tensor([18.0, -19, 20], dtype=dtype), torch.tensor([1.0, -1, 1], dtype=dtype)
    gradients.check(lambda x: F.soft_margin_loss(x, target, reduction=reduction) + 1, x.requires_grad_())


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, SEEDS))])
def test_random_networks_have_eagers_gradients(gradients, seed):
    network, x = random_network(random.Random(seed))
    for name, bias in network.named_parameters():
        # Before a norm, or a softmax over positions, a bias has a gradient of rounding errors alone.
        later = network[int(name[0]) + 1 :]
        is_normalised = any("Norm" in type(each).__name__ or isinstance(each, nn.LogSoftmax) for each in later)
        bias.requires_grad_(not (name.endswith("bias") and is_normalised))
    gradients.check(network, x, slack=1e4, dynamic=seed % 5 == 4)


@pytest.mark.slow
def test_losses_embeddings_and_row_norms(gradients):
    def function(table, scale, logits, tokens, classes):
        x = F.embedding(tokens, table, padding_idx=1)
        weights = torch.arange(1.0, 6, device=x.device)
        return (
            F.layer_norm(x, [5], scale, scale * 2),
            F.rms_norm(x, [5], scale),
            F.cross_entropy(x.flatten(0, 1), classes.flatten(), ignore_index=2, label_smoothing=0.1),
            F.cross_entropy(logits, classes.view(2, 2, 2), weights, reduction="none"),
            F.nll_loss(scale, classes[0, 0], weights),
            F.mse_loss(x, scale.expand_as(x)),
            F.binary_cross_entropy_with_logits(x, x.detach().sigmoid().flip(0)),
        )

    tokens, classes = torch.tensor([[0, 1, 3, 3], [6, 3, 1, 0]]), torch.tensor([[4, 2, 0, 1], [1, 1, 3, 2]])
    gradients.check(function, leaf(7, 5), leaf(5), leaf(2, 5, 2, 2), tokens, classes)


def test_a_max_pool_gives_the_first_of_equal_values_the_gradient_and_saves_a_byte_for_each_result(gradients):
    def function(x):
        return F.max_pool2d(x * 2, 3, 2, 1)

    x = torch.randn(2, 3, 9, 8).round()
    x[0, 0, :4] = -torch.inf
    compiled = gradients.check(function, x.requires_grad_())
    assert saved_bytes(compiled, x) == function(x).numel()


@pytest.mark.slow
def test_writes_through_views_and_strided_views(gradients):
    def function(x, y, picture):
        z = x * 2
        z[:, 1:3] = y
        z[0].relu_()
        return z, (x * 3).as_strided((2, 3), (9, 2), 1) + 1, F.adaptive_avg_pool2d(picture, 1)

    gradients.check(function, leaf(4, 5), leaf(4, 2), leaf(2, 4, 3, 3, channels_last=True))


GEOMETRIES = [(3, 2, 1, 1), (1, 2, 1, 1), (3, 1, 2, 1), (3, 2, 2, 2), (4, 2, 1, 1), (5, 5, 2, 1), (3, 4, 2, 2)]


@pytest.mark.parametrize(
    ("taps", "stride", "dilation", "groups"),
    [GEOMETRIES[0], *(pytest.param(*each, marks=pytest.mark.slow) for each in GEOMETRIES[1:])],
)
def test_a_convolutions_gradients_take_its_own_multiplications(harness, gradients, taps, stride, dilation, groups):
    layer = nn.Conv2d(64, 64, taps, stride, taps // 2 * dilation, dilation, groups, bias=False).half()
    x = leaf(4, 64, 60, 60, dtype=torch.float16, channels_last=True)
    compiled = harness.compile(layer.to(memory_format=torch.channels_last), target="a100")
    forward, backward = schedules(compiled, x)
    work = {"data": 0, "weight": 0}
    for shared in backward.functions[0].launches:
        for each in shared.guests or [shared]:  # the two products may run side by side
            notes = " ".join(each.launch.all_notes())
            if "tensor cores" in notes:
                kind = "weight" if "convolution_backward_weight" in each.stages else "data"
                work[kind] += each.operations({})
                assert kind == "data" or stride > 2 or "K split" in notes
    needed = forward.report()[0]["operations"]
    assert work["weight"] == needed and 0.9 * needed < work["data"] < 1.2 * needed  # the edges differ


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(("taps", "stride", "dilation", "groups"), GEOMETRIES)
def test_half_precision_gradients_are_eagers_and_the_same_bits_each_time(
    gradients, taps, stride, dilation, groups, target
):
    layer = nn.Conv2d(32, 16, taps, stride, taps // 2, dilation, groups).half().to(memory_format=torch.channels_last)
    x = leaf(2, 32, 13, 10, dtype=torch.float16, channels_last=True)
    compiled = gradients.check(layer, x, target=target)
    gradients.harness.assert_same(*(gradients.step(compiled, layer, [x]) for _ in range(2)), slack=0)
