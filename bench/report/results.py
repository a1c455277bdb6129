"""What the GPU benchmark asks for and gets back. Nothing here imports PyTorch."""

from __future__ import annotations

import importlib.util
from typing import Literal

import attrs

from bench.workloads.workload import Workload

OURS, BARE, EAGER, COMPILED, TRITON = "lightsched", "bare operator", "eager", "torch.compile", "Triton"
FLASH, CUDNN, SCALED_MM = "FlashAttention", "cuDNN attention", "_scaled_mm"
LIBRARIES = (FLASH, CUDNN, SCALED_MM)  # PyTorch's kernels for one kind of function
PEERS = (BARE, EAGER, COMPILED, TRITON, *LIBRARIES)
CANDIDATES_AT_ONCE = 8  # of the cost model's, that are timed before the next function has its turn


@attrs.frozen
class Model:
    """A whole model in float16, by its name on the Hugging Face hub; or a piece of the zoo, and what it is like."""

    name: str
    hub_name: str
    kind: Literal["resnet", "distilbert", "decoder", "piece"]
    input_shape: tuple[int, ...]  # for a decoder, the sequences and the tokens that each has in its cache
    trains: bool = False  # a forward and a backward pass; a decoder trains only LoRA, on whole sequences


@attrs.frozen
class Copy:
    """A copy of an array that is far larger than the L2: the yardstick for memory-bound kernels."""

    name: str = "copy"


MODELS = (
    Model("resnet50", "microsoft/resnet-50", "resnet", (32, 3, 224, 224)),
    Model("distilbert", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "distilbert", (32, 128)),
    Model("decode_1", "HuggingFaceTB/SmolLM2-135M-Instruct", "decoder", (1, 512)),
    Model("decode_16", "HuggingFaceTB/SmolLM2-135M-Instruct", "decoder", (16, 512)),
    Model("resnet50_step", "microsoft/resnet-50", "resnet", (32, 3, 224, 224), trains=True),
    Model("lora_step", "HuggingFaceTB/SmolLM2-135M-Instruct", "decoder", (4, 512), trains=True),
)
# `bench/networks/zoo.py` has a network for the first word of each name. Sequences come first, and then their tokens.
ZOO = (
    Model("decoder_1_token", "Llama 3 8B", "piece", (1, 1, 4096)),
    Model("decoder_16_tokens", "Llama 3 8B", "piece", (16, 1, 4096)),
    Model("decoder_prompt", "Llama 3 8B", "piece", (1, 2048, 4096)),
    Model("experts_4_tokens", "OLMoE", "piece", (4, 2048)),
    Model("delta_8_tokens", "a gated delta net", "piece", (8, 4096)),
    Model("statespace_8_tokens", "Mamba-2", "piece", (8, 2048)),
    Model("lora_16_tokens", "an adapted projection", "piece", (16, 4096)),
    Model("encoder_pictures", "ViT-L", "piece", (32, 257, 1024)),
    Model("modulated_latents", "DiT-XL", "piece", (8, 1024, 1152)),
    Model("convnext_pictures", "ConvNeXt-B", "piece", (32, 256, 28, 28)),
    Model("excited_pictures", "EfficientNet", "piece", (32, 48, 56, 56)),
    Model("unet_latents", "Stable Diffusion", "piece", (2, 320, 64, 64)),
)


@attrs.frozen
class Job:
    case: Workload | Model | Copy
    contender: str
    choice: int = 0  # for lightsched: the cost model's n-th best tile

    @property
    def name(self) -> str:
        return f"{self.case.name}, {self.contender}{f' #{self.choice}' if self.choice else ''}"

    def missing_package(self) -> str | None:
        is_from_hub = isinstance(self.case, Model) and self.case.kind != "piece"
        needed = ["triton"] * (self.contender == TRITON) + ["transformers"] * is_from_hub
        return next((package for package in needed if importlib.util.find_spec(package) is None), None)


@attrs.frozen
class Result:
    """Only a result that is "ok" has a time. "none" means that the contender has no version of the case."""

    status: Literal["ok", "wrong", "failed", "missing", "skipped", "none"]
    note: str = ""
    error: float | None = None  # relative to the norm of the expected result
    microseconds: float | None = None  # the median
    spread: float | None = None  # the interquartile range over the median
    rotated_sets: int | None = None
    beyond_l2: bool | None = None  # whether the sets together are too large for the cache
    bytes: int | None = None  # of the inputs and the output of one call
    build_seconds: float | None = None  # until the first result
    modelled_microseconds: float | None = None  # our cost model's estimate, for all the launches
