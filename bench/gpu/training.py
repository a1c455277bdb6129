"""A forward and a backward pass under autocast. The optimiser is the same for every contender, and is left out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from bench.gpu.device import Device
from bench.gpu.models import as_contender
from bench.gpu.timing import Entry
from bench.networks.loading import load
from bench.networks.training import autocast, narrow_frozen_weights, prepare
from bench.report.results import Model

_TOLERANCE = 0.1  # of the loss and the gradient's norm in bfloat16, against float32's


class TrainingCase:
    def __init__(self, model: Model, device: Device, target: str) -> None:
        self._device, self._target, self._weights = device, target, load(model)[1]
        self._network, self.inputs = prepare(model, device.torch_device)
        self._expected = self._step(self._network, False, *self.inputs)
        narrow_frozen_weights(self._network)

    @torch.enable_grad()
    def _step(self, run: Callable[..., Tensor], is_narrow: bool, *inputs: Tensor) -> Tensor:
        with autocast(self._device.torch_device, is_narrow):
            loss = run(*inputs)
        gradients = torch.autograd.grad(loss, [each for each in self._network.parameters() if each.requires_grad])
        return torch.stack([loss.detach().float(), nn.utils.get_total_norm(gradients)])

    def entries(self, contender: str, choice: int) -> list[Entry]:
        if (run := as_contender(self._network, contender, self._device, self._target)) is None:
            return []

        def bind(inputs: Sequence[Tensor]) -> Callable[[], Tensor]:
            return functools.partial(self._step, run, True, *inputs)

        return [Entry(bind, self._expected, _TOLERANCE, self._weights)]
