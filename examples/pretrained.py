"""What the model examples share: their options, and a classifier compiled and held against eager PyTorch."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for a checkout that is not installed

import lightsched as ls
import lightsched.pytorch
from lightsched.pytorch.backend import compile_graph

# The largest difference from eager's logits, over eager's largest logit.
TOLERANCES = {"float32": 1e-3, "float16": 2e-2}


def argument_parser(description: str | None, can_explain: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--dtype", choices=TOLERANCES, default="float16")
    parser.add_argument("--device", choices=("gpu", "sim"), default="gpu" if torch.cuda.is_available() else "sim")
    parser.add_argument("--target", default="cuda")
    if can_explain:
        parser.add_argument("--explain", action="store_true", help="print each launch and run nothing")
    return parser


class OperatorCount(TorchDispatchMode):
    """Counts the ATen operators that eager mode runs, other than views and allocations."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_free = operator.is_view or any(word in operator.__name__ for word in ("view", "empty", "as_strided"))
        self.count += not is_free
        return operator(*args, **(kwargs or {}))


@torch.no_grad()
def classify(model: Any, inputs: dict[str, torch.Tensor], arguments: argparse.Namespace) -> None:
    """Exits with an error unless the compiled model agrees with eager PyTorch."""
    place, dtype = "cuda" if arguments.device == "gpu" else "cpu", getattr(torch, arguments.dtype)
    torch.backends.cudnn.allow_tf32 = False  # or eager's float32 convolutions would be the less exact side
    model = model.eval().to(place, dtype)
    inputs = {name: x.to(place, dtype if x.is_floating_point() else x.dtype) for name, x in inputs.items()}

    options = {"strict": True, "device": arguments.device, "target": arguments.target}
    compiled = torch.compile(model, backend=compile_graph, options=options)  # once installed, backend="lightsched"
    if arguments.explain:
        print(lightsched.pytorch.explain(compiled, **inputs))
        return

    with OperatorCount() as operators:
        expected = model(**inputs).logits.float()
    print(f"eager: {operators.count} operators")
    for schedule in lightsched.pytorch.schedules(compiled, **inputs):
        describe(schedule)
    if arguments.device == "sim":
        print("running on the simulator, which may take a minute...", flush=True)
    logits = compiled(**inputs).logits.float()

    for ours, theirs in zip(logits.argmax(-1).tolist(), expected.argmax(-1).tolist(), strict=True):
        print(f"top class: {model.config.id2label[ours]!r} (eager: {model.config.id2label[theirs]!r})")
    error = float((logits - expected).abs().max() / expected.abs().max())
    print(f"relative error of the logits: {error:.1e}")
    if not error <= TOLERANCES[arguments.dtype] or not torch.equal(logits.argmax(-1), expected.argmax(-1)):
        raise SystemExit("the compiled model does not agree with eager PyTorch")


def describe(schedule: ls.Schedule) -> None:
    launches = schedule.report()
    kinds = Counter(launch["rule"] if launch["stages"] else "repack" for launch in launches)
    kernels = len({launch["name"] for launch in launches})
    print(
        f"lightsched: {len(launches)} launches of {kernels} kernels:", ", ".join(f"{n} {k}" for k, n in kinds.items())
    )
