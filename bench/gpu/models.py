"""A whole model on a device, through `torch.compile(model, backend="lightsched")` and its peers."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bench.gpu.device import Device
from bench.gpu.timing import Entry
from bench.networks.loading import compiled_by_us, load
from bench.networks.zoo import piece
from bench.report.results import COMPILED, EAGER, OURS, Model

_TOLERANCE = 2e-2  # float16 logits against float32 ones


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.model(x).logits
        return logits


class DecodingStep(torch.nn.Module):
    """The logits for one more token of each sequence. Every call is the same step, so that each can be checked."""

    def __init__(self, model: Any, prompts: Tensor) -> None:
        from transformers import StaticCache

        super().__init__()
        self.model, self.used = model, prompts.shape[1]
        self.cache: Any = StaticCache(config=model.config, max_cache_len=2 * self.used)
        model(prompts, past_key_values=self.cache, logits_to_keep=1)

    def forward(self, tokens: Tensor) -> Tensor:
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(self.used)
        positions = torch.full_like(tokens, self.used)
        logits: Tensor = self.model(tokens, position_ids=positions, past_key_values=self.cache).logits
        return logits


def as_contender(network: torch.nn.Module, contender: str, device: Device, target: str) -> Callable[..., Tensor] | None:
    if contender == OURS:
        return compiled_by_us(network, target, device.lightsched_device)
    if contender == COMPILED:
        return torch.compile(network, backend=device.compile_backend, dynamic=False)
    return network if contender == EAGER else None


class ModelCase:
    def __init__(self, model: Model, device: Device, target: str) -> None:
        self._device, self._target = device, target
        self._network: torch.nn.Module
        if model.kind == "piece":
            self._weights = "random weights"
            self._network, x = piece(model, device.torch_device)
            self.inputs, self._expected = [x], copy.deepcopy(self._network).float()(x.float())
            return
        network, self._weights = load(model)
        network = copy.deepcopy(network).to(device.torch_device)
        self._network = Logits(network)
        if model.kind == "decoder":
            prompts = torch.randint(network.config.vocab_size, model.input_shape, device=device.torch_device)
            self.inputs = [prompts[:, :1].clone()]
            self._expected = DecodingStep(network, prompts)(*self.inputs)
            self._network = DecodingStep(network.half(), prompts)
        elif model.kind == "resnet":
            x = torch.randn(model.input_shape, device=device.torch_device).half()
            self.inputs = [x.contiguous(memory_format=torch.channels_last)]
            self._expected = self._network(x.float())
            self._network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        else:
            self.inputs = [torch.randint(network.config.vocab_size, model.input_shape, device=device.torch_device)]
            self._expected = self._network(*self.inputs)
        self._network.half()

    def entries(self, contender: str, choice: int) -> list[Entry]:
        if (run := as_contender(self._network, contender, self._device, self._target)) is None:
            return []

        def bind(inputs: Sequence[Tensor]) -> Callable[[], Tensor]:
            return functools.partial(run, *inputs)

        return [Entry(bind, self._expected, _TOLERANCE, self._weights)]
