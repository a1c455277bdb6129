"""A model's network, and our backend on it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench.report.results import Model

_SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
_SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
# The default configurations are those of ResNet-50 and of DistilBERT base.
_ARCHITECTURES = {
    "resnet": ("ResNetForImageClassification", {"num_labels": 1000}),
    "distilbert": ("DistilBertForSequenceClassification", {"num_labels": 2}),
    "decoder": ("LlamaForCausalLM", _SMOLLM2),
}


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


def compiled_by_us(network: torch.nn.Module, target: str, device: str) -> Callable[..., Tensor]:
    """With `strict`, an operator that we lack is an error, so none of the time is a fallback's."""
    from lightsched.pytorch.backend import compile_graph  # a checkout that is not installed has no entry point

    options: dict[str, Any] = {"strict": True, "target": target, "device": device}
    return torch.compile(network, backend=compile_graph, dynamic=False, options=options)
