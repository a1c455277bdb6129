"""Backward operators in terms of others. They are traced before the graph is cut, so they decide what is saved."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lightsched.pytorch.lowering.table import aten

_MEAN = 1  # as a loss's reduction
_IS_RESTATED: ContextVar[bool] = ContextVar("within an operator whose arguments are restated", default=False)


def _nll_loss_backward(
    gradient: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    """A comparison, which fuses with the softmax's backward. PyTorch's scatters into zeros as large as the logits."""
    dim = min(1, x.ndim - 1)
    classes = torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.ndim - 1 - dim))
    target = target.reshape(1) if x.ndim == 1 else target.unsqueeze(dim).long()
    gradient = gradient / total if reduction == _MEAN else gradient
    gradient = gradient.unsqueeze(dim) if 0 < gradient.ndim < x.ndim else gradient
    gradient = gradient if weight is None else gradient * weight.view(classes.shape)
    return torch.where((classes == target) & (target != ignored), -gradient, 0)


def _soft_margin_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    """PyTorch's takes 1 from a sigmoid, which cancels where the margin is wide."""
    target = target.to(torch.promote_types(x.dtype, torch.float32))
    slope = -target * gradient * torch.sigmoid(-target * x)
    return (slope / x.numel() if reduction == _MEAN else slope).to(x.dtype)


def _shrink_backward(gradient: Tensor, x: Tensor, threshold: float) -> Tensor:
    return torch.where((x >= -threshold) & (x <= threshold), 0, gradient)


def _replication_pad_backward(gradient: Tensor, x: Tensor, widths: Sequence[int]) -> Tensor:
    for dim, before, after in zip(range(-1, -x.ndim - 1, -1), widths[0::2], widths[1::2], strict=False):
        length, ahead = x.shape[dim], [0, 0] * (-dim - 1)
        gradient = aten.constant_pad_nd(gradient, [*ahead, torch.sym_max(-before, 0), torch.sym_max(-after, 0)])
        before, after = torch.sym_max(before, 0), torch.sym_max(after, 0)
        places = torch.arange(length, device=x.device).view(-1, *[1] * (-dim - 1))
        first, inner, last = gradient.split_with_sizes([before, length, after], dim)
        gradient = (
            inner + first.sum(dim, True).where(places == 0, 0) + last.sum(dim, True).where(places == length - 1, 0)
        )
    return gradient


def _lstm_cell_backward(
    of_state: Tensor | None, of_cell: Tensor | None, cell: Tensor, new_cell: Tensor, gates: Tensor, has_bias: bool
) -> tuple[Tensor | None, ...]:
    wide = torch.promote_types(cell.dtype, torch.float32)
    (admit, keep, candidate, emit), shown = gates.to(wide).chunk(4, 1), new_cell.to(wide).tanh()
    of_state, of_cell = (torch.zeros_like(shown) if each is None else each for each in (of_state, of_cell))
    total = of_state * emit * (1 - shown * shown) + of_cell
    parts = (
        aten.sigmoid_backward(total * candidate, admit),
        aten.sigmoid_backward(total * cell, keep),
        aten.tanh_backward(total * admit, candidate),
        aten.sigmoid_backward(of_state * shown, emit),
    )
    of_gates = torch.cat(parts, 1).to(cell.dtype)
    return of_gates, (total * keep).to(cell.dtype), of_gates.sum(0) if has_bias else None


def _gru_cell_backward(gradient: Tensor, saved: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, keep, candidate, state, recalled = saved.to(torch.promote_types(saved.dtype, torch.float32)).chunk(5, 1)
    of_candidate = aten.tanh_backward(gradient * (1 - keep), candidate)
    of_reset = aten.sigmoid_backward(of_candidate * recalled, reset)
    of_keep = aten.sigmoid_backward(gradient * (state - candidate), keep)
    both = [torch.cat([of_reset, of_keep, last], 1).to(saved.dtype) for last in (of_candidate, of_candidate * reset)]
    return *both, (gradient * keep).to(saved.dtype), *(each.sum(0) if has_bias else None for each in both)


BACKWARD_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.nll_loss_backward.default: _nll_loss_backward,
    aten.nll_loss2d_backward.default: _nll_loss_backward,
    aten._thnn_fused_lstm_cell_backward_impl.default: _lstm_cell_backward,
    aten._thnn_fused_gru_cell_backward.default: _gru_cell_backward,
    aten.soft_margin_loss_backward.default: _soft_margin_backward,
    aten.hardshrink_backward.default: _shrink_backward,
    aten.softshrink_backward.default: _shrink_backward,
    **{getattr(aten, f"replication_pad{rank}d_backward").default: _replication_pad_backward for rank in (1, 2, 3)},
}


def _stand_in(x: Tensor) -> Tensor:
    """For an argument that only gives a shape and a layout, so that nothing is saved for it."""
    zeros = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    return zeros.contiguous(memory_format=suggest_memory_format(x))


def _without_input(gradient: Tensor, x: Tensor, *rest: Any) -> Sequence[Any]:
    return gradient, _stand_in(x), *rest


def _convolution_arguments(gradient: Tensor, x: Tensor, *rest: Any) -> Sequence[Any]:
    wants_weight_gradient = rest[-1][1]
    return gradient, x if wants_weight_gradient else _stand_in(x), *rest


def _max_pool_arguments(rank: int, gradient: Tensor, x: Tensor, *rest: Any) -> Sequence[Any]:
    """Indices go through the narrowest type that tells a window's elements apart, which is then what is saved."""
    window, stride, padding, dilation, _, indices = rest
    geometry = [list(each) * (rank // len(each)) for each in (window, stride or window, padding, dilation)]
    first: Any = 0
    span = 0
    for dim, (taps, step, before, gap) in enumerate(zip(*geometry, strict=True), x.ndim - rank):
        pitch = math.prod(x.shape[dim + 1 :])
        positions = torch.arange(indices.shape[dim], device=x.device).view(-1, *[1] * (x.ndim - 1 - dim))
        first, span = first + (positions * step - before) * pitch, span + (taps - 1) * gap * pitch
    for dtype in torch.uint8, torch.int16, torch.int32:
        if statically_known_true(span <= torch.iinfo(dtype).max):
            indices = (indices - first).to(dtype).long() + first
            break
    return gradient, _stand_in(x), *rest[:-1], indices


def _restating(operator: Any, restate: Callable[..., Sequence[Any]]) -> Callable[..., Any]:
    def restated(*args: Any) -> Any:
        if _IS_RESTATED.get():
            return NotImplemented  # the operator itself is traced
        token = _IS_RESTATED.set(True)
        try:
            return operator(*restate(*args))
        finally:
            _IS_RESTATED.reset(token)

    return restated


_RESTATEMENTS: dict[str, Callable[..., Sequence[Any]]] = {
    "convolution_backward": _convolution_arguments,
    **{f"max_pool{rank}d_with_indices_backward": functools.partial(_max_pool_arguments, rank) for rank in (2, 3)},
    **{
        f"{pool}_pool{rank}d_backward": _without_input
        for pool in ("avg", "_adaptive_avg", "adaptive_max")
        for rank in (2, 3)
    },
}
# These operators are lowered as they are, but with arguments that cost less to save.
SAVING_LESS: dict[Any, Callable[..., Any]] = {
    getattr(aten, name).default: _restating(getattr(aten, name).default, restate)
    for name, restate in _RESTATEMENTS.items()
}
