"""`interpolate`, reading the very elements that eager reads on the tensor's device.

PyTorch decomposes it before any backend sees it, and its decomposition lacks the shortcuts of its
kernels, some of which ignore the factor on an axis that keeps or doubles its length. So calls to it
are rewritten in Dynamo's graph. A comparison of symbolic sizes here becomes a guard.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from lightsched.pytorch.lowering.table import aten

_NEAREST, _LINEAR = ("nearest", "nearest-exact"), ("linear", "bilinear", "trilinear")
_CPU_SMALL_PICTURE = 128  # height plus width


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    is_blend = mode in (*_LINEAR, "bicubic") and input.is_floating_point()
    if antialias or not (mode in _NEAREST or is_blend):
        return functional.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    lengths = input.shape[2:]
    sizes, factors = (list(x) if isinstance(x, Sequence) else [x] * len(lengths) for x in (size, scale_factor))
    if size is None:
        sizes = [_scaled(length, factor) for length, factor in zip(lengths, factors, strict=True)]
    if size is not None or recompute_scale_factor:
        factors = [None] * len(lengths)
    else:
        factors = _honoured(factors, input, sizes, mode)
    if mode in _NEAREST:
        result = _nearest(input, sizes, factors, mode)
    elif mode in _LINEAR:
        result = _linear(input, sizes, factors, bool(align_corners))
    else:
        result = aten.upsample_bicubic2d(input, sizes, bool(align_corners), *factors)
    return result.contiguous(memory_format=suggest_memory_format(input))


def _scaled(length: Any, factor: Any) -> Any:
    is_whole = isinstance(factor, int | float) and factor == int(factor)
    return length * int(factor) if is_whole else torch.sym_int(length * factor)


def _honoured(factors: list[Any], x: Tensor, sizes: list[Any], mode: str) -> list[Any]:
    """The factors, with None wherever eager goes by the sizes alone."""
    lengths = x.shape[2:]
    if x.is_cpu:
        multiples = (1,) if mode in _LINEAR else (1, 2) if mode == "nearest" else ()
    elif mode in _NEAREST:
        multiples = (1,) if len(sizes) == 2 else ()
    else:
        return [None] * len(sizes) if tuple(sizes) == tuple(lengths) else factors

    def is_ignored(factor: Any, length: Any, size: Any) -> bool:
        if not any(multiple < factor < multiple + 1 and size == multiple * length for multiple in multiples):
            return False
        return mode in _LINEAR or not _takes_general_cpu_kernel(x, sizes)

    return [None if is_ignored(*axis) else axis[0] for axis in zip(factors, lengths, sizes, strict=True)]


def _takes_general_cpu_kernel(x: Tensor, sizes: list[Any]) -> bool:
    """For the nearest modes. It has no shortcuts, and rounds in its own way."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim)
    if not x.is_cpu or (layout is not None and x.is_contiguous(memory_format=layout) and x.shape[1] > 3):
        return False
    return x.ndim != 4 or bool(sum(sizes) > _CPU_SMALL_PICTURE)


def _step(length: Any, size: Any, factor: Any) -> Any:
    """How far the source moves for each element of the result."""
    return length / size if factor is None else 1 / factor


def _along(vector: Tensor, axis: int, rank: int) -> Tensor:
    return vector.view(-1, *[1] * (rank - 1 - axis))


def _nearest(x: Tensor, sizes: list[Any], factors: list[Any], mode: str) -> Tensor:
    offset = 0.5 if mode == "nearest-exact" else 0.0

    def sources(length: Any, size: Any, factor: Any) -> Tensor:
        places = torch.arange(size, device=x.device)
        for multiple in (1, 2, 4, 8):  # floats round nothing here, and the scheduler can follow integers
            if statically_known_true(size == multiple * length) and factor in (None, multiple):
                return places // multiple
        step, centres = _step(length, size, factor), places.float() + offset
        if not (offset or x.dtype == torch.float64) or not _takes_general_cpu_kernel(x, sizes):
            found = centres * step
        elif x.dtype == torch.float64:
            found = (centres.double() * step).float()
        else:  # a fused multiply-add takes the offset away, and it is added again
            found = (centres.double() * centres.new_full((), step) - offset).float() + offset
        return found.long().clamp(max=length - 1)

    axes = enumerate(zip(x.shape[2:], sizes, factors, strict=True))
    return aten._unsafe_index(x, [None, None, *(_along(sources(*axis), d, len(sizes)) for d, axis in axes)])


def _linear(x: Tensor, sizes: list[Any], factors: list[Any], align_corners: bool) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)

    def neighbours(d: int, length: Any, size: Any, factor: Any) -> tuple[Tensor, Tensor, Tensor]:
        places = _along(torch.arange(size, device=x.device).to(wide), d, len(sizes))
        if align_corners:
            source = places * ((length - 1) / torch.sym_max(size - 1, 1))
        else:
            source = ((places + 0.5) * _step(length, size, factor) - 0.5).clamp(min=0)
        before = source.long().clamp(max=length - 1)
        return before, (before + 1).clamp(max=length - 1), source - before

    axes = [neighbours(d, *axis) for d, axis in enumerate(zip(x.shape[2:], sizes, factors, strict=True))]

    def blend(*chosen: Tensor) -> Tensor:
        if len(chosen) == len(axes):
            return aten._unsafe_index(x, [None, None, *chosen]).to(wide)
        before, after, weight = axes[len(chosen)]
        return blend(*chosen, before) * (1 - weight) + blend(*chosen, after) * weight

    return blend().to(x.dtype)


def _as_aten(mode: str) -> Callable[..., Tensor]:
    """An exported program calls these, whose arguments are the size, `align_corners` if it applies, and the factors."""
    return lambda x, size, *rest: _interpolate(x, size, rest[-1], mode, *rest[:-1])


_ATEN_MODES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    **{f"upsample_{mode}{rank}d": mode for rank, mode in [*enumerate(_LINEAR, 1), (2, "bicubic")]},
}
REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys((functional.interpolate, functional.upsample, functional.upsample_nearest), _interpolate),
    **{getattr(aten, name).vec: _as_aten(mode) for name, mode in _ATEN_MODES.items()},
}
