"""The networks of the training steps."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn

from bench.networks.loading import load
from bench.report.results import Model

_LORA_RANK = 16


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, rank, False), nn.Linear(rank, base.out_features, False)
        nn.init.normal_(self.up.weight, std=0.02)  # as after some steps: at zero, `down` would get no gradient

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.base(x) + self.up(self.down(x))
        return result


def with_lora(network: Any, rank: int = _LORA_RANK) -> Any:
    """Freeze a Llama, and give each projection of its attention a trainable low-rank term."""
    for layer in network.requires_grad_(False).model.layers:
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            setattr(layer.self_attn, name, LoRA(getattr(layer.self_attn, name), rank))
    return network


class Loss(nn.Module):
    def __init__(self, network: Any, is_decoder: bool) -> None:
        super().__init__()
        self.network, self._options = network, {"use_cache": False} if is_decoder else {}

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        logits = self.network(x, **self._options).logits
        return nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def prepare(model: Model, place: str) -> tuple[Loss, list[Tensor]]:
    """The network in float32, ending in its loss, and a batch."""
    network, shape = copy.deepcopy(load(model)[0]).train(), model.input_shape
    if model.kind == "decoder":
        inputs = [torch.randint(network.config.vocab_size, shape, device=place) for _ in range(2)]
        return Loss(with_lora(network).to(place), True), inputs
    pictures = torch.randn(shape, device=place).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(network.config.num_labels, shape[:1], device=place)
    return Loss(network.to(place, memory_format=torch.channels_last), False), [pictures, labels]


def narrow_frozen_weights(network: nn.Module) -> None:
    """Otherwise autocast would convert them at every step."""
    for weight in network.parameters():
        if not weight.requires_grad:
            weight.data = weight.data.bfloat16()


def autocast(place: str, enabled: bool = True) -> torch.autocast:
    return torch.autocast(place, torch.bfloat16, enabled, cache_enabled=False)  # a CUDA graph cannot hold the cache
