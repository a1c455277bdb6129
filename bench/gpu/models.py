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
from bench.report.results import COMPILED, EAGER, OURS, Model

_TOLERANCE = 2e-2  # float16 logits against float32 ones
_SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
_SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
# The default configurations are those of ResNet-50 and of DistilBERT base.
_ARCHITECTURES = {
    "resnet": ("ResNetForImageClassification", {"num_labels": 1000}),
    "distilbert": ("DistilBertForSequenceClassification", {"num_labels": 2}),
    "decoder": ("LlamaForCausalLM", _SMOLLM2),
}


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


@functools.cache
def load(model: Model) -> tuple[Any, str]:
    """The network in float32, and where its weights came from. Nothing is downloaded: any weights take as long."""
    import transformers

    name, settings = _ARCHITECTURES[model.kind]
    architecture = getattr(transformers, name)
    try:
        return architecture.from_pretrained(model.hub_name, local_files_only=True).float().eval(), "pretrained weights"
    except OSError:
        network = architecture(architecture.config_class(**settings))
        return network.eval(), f"random weights, since {model.hub_name} is not in the hub's cache"


class ModelCase:
    def __init__(self, model: Model, device: Device, target: str) -> None:
        self._device, self._target = device, target
        network, self._weights = load(model)
        network = copy.deepcopy(network).to(device.torch_device)
        self._network: torch.nn.Module = Logits(network)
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
