"""Attention, as the stages of `ops.attention`.

Which ATen operator `scaled_dot_product_attention` becomes depends on the device and the shapes, and
its last resort widens every operand to float32, which would lose the tensor cores. So calls to it
are first turned into one operator of ours.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from lightsched import te
from lightsched.frontend.builder.sizes import same
from lightsched.frontend.builder.tensor import Tensor
from lightsched.frontend.ops.attention import attend
from lightsched.frontend.value import Value
from lightsched.pytorch.fakes import Unsupported
from lightsched.pytorch.lowering.arrays import Array
from lightsched.pytorch.lowering.flex import flex_attention
from lightsched.pytorch.lowering.table import Call, aten, lowers

_SCHEMA = "(Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float? scale, bool grouped) -> Tensor"


def _in_pytorch(query: Any, key: Any, value: Any, mask: Any, causal: bool, scale: Any, grouped: bool) -> torch.Tensor:
    return scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=grouped)


def _traced(*arguments: Any) -> torch.Tensor:
    result = _in_pytorch(*arguments)
    return result.new_empty_strided(result.shape, result.stride())


attention = torch.library.custom_op("lightsched::attention", _in_pytorch, mutates_args=(), schema=_SCHEMA)
attention.register_fake(_traced)


def _whole_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if dropout_p != 0:
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    return attention(*map(_as_autocast_would, (query, key, value, attn_mask)), is_causal, scale, enable_gqa)


def _as_autocast_would(x: torch.Tensor | None) -> torch.Tensor | None:
    if x is None or x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type)) if x.is_floating_point() and x.dtype != torch.float64 else x


def _flex_attention(query: Any, key: Any, value: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
    operands: list[Any] = [*map(_as_autocast_would, (query, key, value))]
    return flex_attention(*operands, *arguments)


REPLACEMENTS: dict[Any, Any] = {
    scaled_dot_product_attention: _whole_attention,
    torch.ops.higher_order.flex_attention: _flex_attention,
}


@lowers(torch.ops.lightsched.attention.default)
def _lower(call: Call, q: Array, k: Array, v: Array, mask: Array | None, causal: bool, scale: Any, *_: Any) -> Tensor:
    return call.compute(attend(q, k, v, mask, causal, scale, call.shape[:-2], call.name)[0])


def _fused_kernel(
    call: Call, qkv: Any, mask: Array | None, dropout: Any, causal: bool, scale: Any, if_empty: float = 0
) -> list[Any]:
    """PyTorch's own kernels appear inside `nn.MultiheadAttention`, and ring attention calls them for their logsumexp.

    That is `if_empty` for a row that sees no key. One of them pads it with infinity, and one adds a dimension.
    """
    if isinstance(dropout, Value) or dropout != 0:
        raise Unsupported("with dropout")
    (q, k, v), fakes = qkv, call.node.meta["val"]
    element, of_row = attend(q, k, v, mask, causal, scale, call.shape[:-2], call.name)
    shape, rank = call.symbols.shape(fakes[1].shape), q.ndim - 1

    def logsumexp(*i: Value) -> Value:
        value = te.select(of_row(*i[:rank]) == -math.inf, if_empty, of_row(*i[:rank]))
        return value if same(shape[rank - 1], q.shape[-2]) else te.if_then_else(i[-1] < q.shape[-2], value, math.inf)

    is_wanted = any(user.users and user.args[1] == 1 for user in call.node.users)
    second = te.compute(shape, logsumexp, f"{call.name}_logsumexp") if is_wanted else None
    return [call.compute(element), second, *[None] * (len(fakes) - 2)]


@lowers(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _flash_on_cpu(call: Call, *arguments: Any, attn_mask: Array | None, scale: Any) -> list[Any]:
    *qkv, dropout, causal = arguments
    return _fused_kernel(call, qkv, attn_mask, dropout, causal, scale)


@lowers(aten._scaled_dot_product_flash_attention.default)
def _flash(call: Call, q: Array, k: Array, v: Array, dropout: Any, causal: bool, _: bool, *, scale: Any) -> list[Any]:
    if causal and not same(q.shape[-2], k.shape[-2]):
        raise Unsupported("causal, with unequal lengths")  # this kernel aligns its mask to the last key
    return _fused_kernel(call, (q, k, v), None, dropout, causal, scale, math.inf)


@lowers(aten._scaled_dot_product_efficient_attention.default, aten._scaled_dot_product_cudnn_attention.default)
def _with_bias(call: Call, *arguments: Any, scale: Any) -> list[Any]:
    mask, _, dropout, causal = arguments[3:7]
    is_cudnn = call.node.target is aten._scaled_dot_product_cudnn_attention.default
    return _fused_kernel(call, arguments[:3], mask, dropout, causal, scale, -math.inf if is_cudnn else 0)
