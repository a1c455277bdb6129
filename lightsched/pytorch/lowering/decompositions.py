"""Operators that are written in terms of others before lowering, which keeps our table small."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.nn import functional

from lightsched.pytorch.lowering.attention import attention
from lightsched.pytorch.lowering.backward_decompositions import BACKWARD_DECOMPOSITIONS
from lightsched.pytorch.lowering.table import aten

# PyTorch has these too, outside its core set.
_BEYOND_THE_CORE = (
    aten._batch_norm_no_update,
    aten._batch_norm_with_update,
    aten._batch_norm_with_update_functional,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten.arange.start_step,  # so that a symbolic length with a fraction in it is a value in the graph
    aten.batch_norm_backward,
    aten.native_batch_norm,
    aten.rrelu_with_noise_backward,
    aten.upsample_bicubic2d,
    aten.upsample_bilinear2d,
    aten.upsample_nearest1d,
    aten.upsample_nearest2d,
    aten.upsample_nearest3d,
    aten.upsample_trilinear3d,
)
_KEY_PADDING = 1  # the mask type of shape (batch, keys); the others broadcast to the scores as they are


def decompositions_except(lowered: Collection[Any]) -> dict[Any, Callable[..., Any]]:
    table = {
        **core_aten_decompositions(),
        **get_decompositions(_BEYOND_THE_CORE),
        **BACKWARD_DECOMPOSITIONS,
        aten.native_dropout.default: _dropout,
        # The inference fast paths of torch.nn's transformer modules, for which PyTorch has none.
        aten._native_multi_head_attention.default: _multi_head_attention,
        aten._transformer_encoder_layer_fwd.default: _encoder_layer,
        # What a CUDA build makes of `nn.LSTMCell` and `nn.GRUCell`.
        aten._thnn_fused_lstm_cell.default: _lstm_cell,
        aten._thnn_fused_gru_cell.default: _gru_cell,
    }
    del table[aten.bernoulli.default]  # it would draw other numbers than eager does
    for fill in aten.index_fill.int_Scalar, aten.index_fill.int_Tensor:
        table[fill] = functools.partial(_index_fill, table[fill])
    table = {operator: function for operator, function in table.items() if operator not in lowered}
    return table | {aten._to_copy.default: _number_as_tensor}


def _number_as_tensor(x: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    """`vmap`, and so `flex_attention`, casts a Python number as if it were a tensor."""
    return NotImplemented if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype, device="cpu")


def _index_fill(fill: Callable[..., Tensor], x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """PyTorch's decomposition passes the indices to `index_copy`, which takes no negative ones."""
    return fill(x, dim, torch.where(index < 0, index + (x.shape[dim] if x.ndim else 1), index), value)


def _dropout(x: Tensor, probability: float, is_training: bool | None) -> Any:
    """One that draws numbers stays whole, so that it draws eager's."""
    return (x.clone(), torch.ones_like(x, dtype=torch.bool)) if is_training is False else NotImplemented


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`functional.linear` may add in place, which a decomposition must not."""
    return torch.addmm(bias, x.flatten(0, -2), weight.t()).unflatten(0, x.shape[:-1])


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    projected = map(_linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    visible = None if mask is None else (mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0
    if need_weights:
        scores = (q * (width // heads) ** -0.5) @ k.mT
        weights = (scores if visible is None else scores.where(visible, -torch.inf)).softmax(-1)
        mixed, shown = weights @ v, weights.mean(1) if average_weights else weights
    else:
        mixed, shown = attention(q, k, v, visible, False, None, False), None
    return _linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), shown


def _encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:
    qkv_weight, qkv_bias, out_weight, out_bias, use_gelu, norm_first, eps = arguments[:7]
    first_norm, second_norm, up, down = (arguments[at : at + 2] for at in (7, 9, 11, 13))
    mask, mask_type = (*arguments[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        projections = qkv_weight, qkv_bias, out_weight, out_bias
        return _multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return _linear((functional.gelu if use_gelu else torch.relu)(_linear(x, *up)), *down)

    for block, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], weight, bias, eps)
    return x


def _gates(products: Tensor, bias: Tensor | None) -> Tensor:
    """CUDA's cells compute in float32 from here on, and round only their results."""
    wide = products.to(torch.promote_types(products.dtype, torch.float32))
    return wide if bias is None else wide + bias


def _lstm_cell(
    of_input: Tensor, of_state: Tensor, cell: Tensor, input_bias: Tensor | None = None, state_bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    admit, keep, candidate, emit = (_gates(of_input, input_bias) + _gates(of_state, state_bias)).chunk(4, 1)
    admit, keep, candidate, emit = admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()
    new_cell = keep * cell + admit * candidate
    for_backward = torch.cat([admit, keep, candidate, emit], 1)
    return tuple(each.to(cell.dtype) for each in (emit * new_cell.tanh(), new_cell, for_backward))


def _gru_cell(
    of_input: Tensor,
    of_state: Tensor,
    state: Tensor,
    input_bias: Tensor | None = None,
    state_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    new, old = _gates(of_input, input_bias).chunk(3, 1), _gates(of_state, state_bias).chunk(3, 1)
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    for_backward = torch.cat([reset, keep, candidate, state, old[2]], 1)
    return tuple(each.to(state.dtype) for each in (candidate + keep * (state - candidate), for_backward))
