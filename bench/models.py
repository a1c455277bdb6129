"""A whole model on a device, through `torch.compile(model, backend="lightsched")` and its peers."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bench.device import Device
from bench.results import COMPILED, EAGER, OURS, Model
from bench.timing import Entry

_TOLERANCE = 2e-2  # float16 logits against float32 ones
_DOWNLOAD_SECONDS = 20


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.model(x).logits
        return logits


def _download(hub_name: str) -> None:
    """With no network, the hub's client retries for minutes. Wait a little, and leave it to it."""
    from huggingface_hub import hf_hub_download

    def fetch() -> None:
        with contextlib.suppress(Exception):  # loading from the cache tells whether it worked
            for file in ("config.json", "model.safetensors"):
                hf_hub_download(hub_name, file)

    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    thread.join(_DOWNLOAD_SECONDS)


@functools.cache
def load(model: Model) -> tuple[Any, str]:
    """The network in float32, and where its weights came from."""
    import transformers

    # The default configurations are those of ResNet-50 and of DistilBERT base.
    architecture: Any
    if model.kind == "resnet":
        architecture, labels = transformers.ResNetForImageClassification, 1000
    else:
        architecture, labels = transformers.DistilBertForSequenceClassification, 2
    _download(model.hub_name)
    try:
        return architecture.from_pretrained(model.hub_name, local_files_only=True).eval(), "pretrained weights"
    except OSError:
        network = architecture(architecture.config_class(num_labels=labels))
        return network.eval(), f"random weights, since {model.hub_name} could not be downloaded"


class ModelCase:
    def __init__(self, model: Model, device: Device, target: str) -> None:
        self._device, self._target = device, target
        network, self._weights = load(model)
        self._network = Logits(copy.deepcopy(network)).to(device.torch_device)
        if model.kind == "resnet":
            x = torch.randn(model.input_shape, device=device.torch_device).half()
            self.inputs = [x.contiguous(memory_format=torch.channels_last)]
            self._expected = self._network(x.float())
            self._network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        else:
            self.inputs = [torch.randint(network.config.vocab_size, model.input_shape, device=device.torch_device)]
            self._expected = self._network(*self.inputs)
        self._network.half()

    def entries(self, contender: str, choice: int) -> list[Entry]:
        run: Callable[..., Tensor]
        if contender == OURS:
            if "lightsched" not in torch.compiler.list_backends():  # a checkout that is not installed
                from lightsched.pytorch.backend import compile_graph

                torch._dynamo.register_backend(compile_graph, name="lightsched")
            # With `strict`, no operator runs in PyTorch, so the time is all ours.
            options: dict[str, Any] = {"strict": True, "target": self._target, "device": self._device.lightsched_device}
            run = torch.compile(self._network, backend="lightsched", dynamic=False, options=options)
        elif contender == COMPILED:
            run = torch.compile(self._network, backend=self._device.compile_backend, dynamic=False)
        elif contender == EAGER:
            run = self._network
        else:
            return []

        def bind(inputs: Sequence[Tensor]) -> Callable[[], Tensor]:
            return functools.partial(run, *inputs)

        return [Entry(bind, self._expected, _TOLERANCE, self._weights)]
