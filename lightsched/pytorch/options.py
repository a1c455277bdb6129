"""What `torch.compile(..., options=...)` may hold, and what each `mode=` stands for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs
import torch

from lightsched.errors import Error
from lightsched.runtime.executable import check_device
from lightsched.target.gpus import as_target

# Whether each replays CUDA graphs, as it does in Inductor. None tunes anything.
_MODES = {"default": False, "reduce-overhead": True, "max-autotune": True, "max-autotune-no-cudagraphs": False}


@attrs.frozen
class Options:
    target: Any = attrs.field(default="cuda", converter=as_target)
    device: str = "auto"
    strict: bool = False
    tf32: bool = attrs.Factory(lambda: torch.backends.cuda.matmul.fp32_precision == "tf32")  # Dynamo guards this
    freeze: bool = False
    cudagraphs: bool = False

    @staticmethod
    def checked(given: Any, mode: str | None) -> Options:
        names = ", ".join(attrs.fields_dict(Options))
        if mode is not None and mode not in _MODES:
            raise Error(f"the lightsched backend has no mode {mode!r}; it has {', '.join(_MODES)}")
        given = {} if given is None else given
        if not isinstance(given, Mapping):
            raise Error(f"options must be a dict with some of {names}, not {type(given).__name__}")
        for name, value in given.items():
            if name not in attrs.fields_dict(Options):
                raise Error(f"the lightsched backend has no option {name!r}; it has {names}")
            if name not in ("target", "device") and not isinstance(value, bool):
                raise Error(f"the option {name!r} must be True or False, not {value!r}")
        check_device(given.get("device", "auto"))
        return Options(**{"cudagraphs": _MODES[mode or "default"], **given})
