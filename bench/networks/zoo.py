"""Pieces of current models in plain PyTorch, as their authors would write them. Each is built for its input's shape.

A call leaves the next call's result as it was, so that every replay can be checked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.report.results import Model

_linear = partial(nn.Linear, bias=False)


def _heads(x: Tensor, head: int) -> Tensor:
    return x.unflatten(-1, (-1, head)).transpose(1, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
    is_grouped = q.shape[1] != k.shape[1]
    mixed = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=is_grouped)
    return mixed.transpose(1, 2).flatten(2)


class Decoder(nn.Module):
    """Grouped queries, rotary positions and a gated MLP. A single token attends to a cache that is half full."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        batch, tokens, width = shape
        self.head, hidden = min(128, width // 4), 7 * width // 2
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.q, self.k, self.v, self.out = (_linear(width, n) for n in (width, width // 4, width // 4, width))
        self.gate, self.up, self.down = _linear(width, hidden), _linear(width, hidden), _linear(hidden, width)
        cache = batch, width // 4 // self.head, width if tokens == 1 else 0, self.head
        self.keys, self.values = nn.Buffer(torch.randn(cache)), nn.Buffer(torch.randn(cache))
        self.positions = nn.Buffer(torch.arange(tokens) + cache[2] // 2)

    def _rotated(self, x: Tensor) -> Tensor:
        rates = 5e5 ** (torch.arange(0, self.head, 2, device=x.device) / -self.head)
        angles = self.positions[:, None] * rates
        (low, high), cos, sin = x.chunk(2, -1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (_heads(project(normed), self.head) for project in (self.q, self.k, self.v))
        q, k, seen = self._rotated(q), self._rotated(k), None
        if x.shape[1] == 1:
            k, v = self.keys.index_copy_(2, self.positions, k), self.values.index_copy_(2, self.positions, v)
            seen = torch.arange(k.shape[2], device=x.device) <= self.positions[:, None]
        x = x + self.out(_attend(q, k, v, seen, is_causal=seen is None))
        normed = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))  # type: ignore[no-any-return]


class Experts(nn.Module):
    """Each token takes an eighth of the experts. Routing is in float32, so that every contender picks the same."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        width = shape[-1]
        count = max(width // 32, 16)
        self.router = nn.Parameter(torch.randn(count, width) * width**-0.5)
        self.gate_up = nn.Parameter(torch.randn(count, width, width) * width**-0.5)
        self.down = nn.Parameter(torch.randn(count, width, width // 2) * width**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        shares, picks = (x.float() @ self.router.float().T).softmax(-1).topk(len(self.router) // 8)
        gate, up = (self.gate_up[picks] @ x[:, None, :, None]).chunk(2, -2)
        results = (self.down[picks] @ (functional.silu(gate) * up)).squeeze(-1)
        return (results * shares[..., None].to(x.dtype)).sum(1)


class _Recurrent(nn.Module):
    """A state in float32, for each sequence and head. The new one is stored beside it."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.state, self.next_state = nn.Buffer(torch.randn(shape) * 0.1), nn.Buffer(torch.zeros(shape))


class Delta(_Recurrent):
    def __init__(self, shape: Sequence[int]) -> None:
        batch, width = shape
        head = min(128, width // 2)
        super().__init__(batch, width // head, head, head)
        self.project, self.rates = _linear(width, 4 * width), _linear(width, 2 * width // head)
        self.norm, self.out = nn.RMSNorm(head, 1e-6), _linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v, gate = self.project(x).float().unflatten(-1, (4, *self.state.shape[1:3])).unbind(1)
        q, k = functional.normalize(q, dim=-1)[..., None], functional.normalize(k, dim=-1)[..., None]
        decay, strength = self.rates(x).float().sigmoid()[..., None].chunk(2, 1)
        state = self.state * decay[..., None]
        state = state + k * ((v - (state * k).sum(-2)) * strength)[..., None, :]
        self.next_state.copy_(state)
        read = self.norm((state * q).sum(-2).to(x.dtype)) * functional.silu(gate).to(x.dtype)
        return self.out(read.flatten(1))  # type: ignore[no-any-return]


class StateSpace(_Recurrent):
    def __init__(self, shape: Sequence[int]) -> None:
        batch, width = shape
        head, inner = min(64, width // 4), 2 * width
        super().__init__(batch, inner // head, head, 2 * head)
        self.parts, self.mixed_parts = (inner, inner + 4 * head, inner // head), (inner, 2 * head, 2 * head)
        self.project, self.norm, self.out = (
            _linear(width, sum(self.parts)),
            nn.RMSNorm(inner, 1e-5),
            _linear(inner, width),
        )
        self.earlier = nn.Buffer(torch.randn(batch, self.parts[1], 3))
        self.taps, self.rate = nn.Parameter(torch.randn(self.parts[1], 4) / 2), nn.Parameter(torch.rand(inner // head))

    def forward(self, x: Tensor) -> Tensor:
        gate, mixed, step = self.project(x).split(self.parts, -1)
        mixed = functional.silu((torch.cat([self.earlier, mixed[..., None]], -1) * self.taps).sum(-1))
        value, write, read = mixed.float().split(self.mixed_parts, -1)
        step, value = functional.softplus(step.float()), value.unflatten(-1, self.state.shape[1:3])
        decay = (-step * self.rate.float().exp()).exp()[..., None, None]
        state = self.state * decay + (step[..., None] * value)[..., None] * write[:, None, None]
        self.next_state.copy_(state)
        result = ((state * read[:, None, None]).sum(-1) + value).flatten(1).to(x.dtype)
        return self.out(self.norm(result * functional.silu(gate)))  # type: ignore[no-any-return]


class Adapted(nn.Module):
    """Three projections of one input, of which two have an adapter of rank 8."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        width = shape[-1]
        self.q, self.k, self.v = (_linear(width, width) for _ in range(3))
        self.for_q, self.for_v = (nn.Sequential(_linear(width, 8), _linear(8, width)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([self.q(x) + 4 * self.for_q(x), self.k(x), self.v(x) + 4 * self.for_v(x)])


class Encoder(nn.Module):
    def __init__(self, shape: Sequence[int], is_affine: bool = True) -> None:
        super().__init__()
        width = shape[-1]
        self.head = width // (16 if width > 256 else 2)
        self.norms = nn.ModuleList(nn.LayerNorm(width, elementwise_affine=is_affine) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = _heads(self.qkv(x), self.head).chunk(3, 1)
        return self.out(_attend(q, k, v))  # type: ignore[no-any-return]

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attend(self.norms[0](x))
        return x + self.mlp(self.norms[1](x))  # type: ignore[no-any-return]


class Modulated(Encoder):
    """The time step shifts and scales each norm, and gates each branch."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__(shape, is_affine=False)
        self.time, self.modulate = nn.Buffer(torch.randn(shape[0], 1, shape[-1])), nn.Linear(shape[-1], 6 * shape[-1])

    def forward(self, x: Tensor) -> Tensor:
        halves = self.modulate(functional.silu(self.time)).chunk(2, -1)
        branches: list[Callable[[Tensor], Tensor]] = [self.attend, self.mlp]
        for branch, norm, half in zip(branches, self.norms, halves, strict=True):
            shift, scale, gate = half.chunk(3, -1)
            x = x + gate * branch(norm(x) * (1 + scale) + shift)
        return x


class ConvNext(nn.Module):
    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        width = shape[1]
        self.depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.scale = nn.Parameter(torch.rand(width))

    def forward(self, x: Tensor) -> Tensor:
        return x + (self.mlp(self.depthwise(x).movedim(1, -1)) * self.scale).movedim(-1, 1)  # type: ignore[no-any-return]


class Excited(nn.Module):
    """An inverted bottleneck, whose channels are gated by their means."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        width, wide = shape[1], 6 * shape[1]
        expand = nn.Conv2d(width, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.SiLU()
        depthwise = nn.Conv2d(wide, wide, 5, padding=2, groups=wide, bias=False), nn.BatchNorm2d(wide), nn.SiLU()
        self.widen = nn.Sequential(*expand, *depthwise)
        self.gates = nn.Sequential(
            nn.Conv2d(wide, width // 4, 1), nn.SiLU(), nn.Conv2d(width // 4, wide, 1), nn.Sigmoid()
        )
        self.narrow = nn.Sequential(nn.Conv2d(wide, width, 1, bias=False), nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = self.widen(x)
        return x + self.narrow(wide * self.gates(wide.mean((2, 3), keepdim=True)))  # type: ignore[no-any-return]


class UNet(nn.Module):
    """Down a level and up again, and then a residual block on that and the skipped input."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        batch, width = shape[:2]

        def normed_convolution(channels: int) -> nn.Module:
            norm = nn.GroupNorm(min(32, width // 4), channels)
            return nn.Sequential(norm, nn.SiLU(), nn.Conv2d(channels, width, 3, padding=1))

        down, up = nn.Conv2d(width, width, 3, 2, 1), nn.Conv2d(width, width, 3, padding=1)
        self.level = nn.Sequential(down, nn.Upsample(scale_factor=2), up)
        self.first, self.second = normed_convolution(2 * width), normed_convolution(width)
        self.time, self.embed = nn.Buffer(torch.randn(batch, 4 * width)), nn.Linear(4 * width, width)
        self.shortcut = nn.Conv2d(2 * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        both = torch.cat([self.level(x), x], 1)
        inner = self.first(both) + self.embed(functional.silu(self.time))[..., None, None]
        return self.shortcut(both) + self.second(inner)  # type: ignore[no-any-return]


_NETWORKS: dict[str, Callable[[Sequence[int]], nn.Module]] = {
    "decoder": Decoder,
    "experts": Experts,
    "delta": Delta,
    "statespace": StateSpace,
    "lora": Adapted,
    "encoder": Encoder,
    "modulated": Modulated,
    "convnext": ConvNext,
    "excited": Excited,
    "unet": UNet,
}


def piece(model: Model, device: torch.device | str) -> tuple[nn.Module, Tensor]:
    """The network and its input, in float16."""
    with torch.device(device):
        network = _NETWORKS[model.name.partition("_")[0]](model.input_shape).half().eval()
        if isinstance(network, _Recurrent):
            network.state, network.next_state = nn.Buffer(network.state.float()), nn.Buffer(network.next_state.float())
        return network, torch.randn(model.input_shape).half()
