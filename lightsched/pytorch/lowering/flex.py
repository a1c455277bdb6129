"""PyTorch's `flex_attention` operator in plain ones, which the Attention rule then finds like any other attention."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention.flex_attention import _LARGE_SPARSE_BLOCK_SIZE, _vmap_for_bhqkv
from torch.overrides import TorchFunctionMode

_ARITHMETIC = re.compile(r"_*r?(add|sub|mul|div|truediv|true_divide|floordiv|floor_divide|mod|remainder)_*(\.Tensor)?")


class _SizesAsTensors(TorchFunctionMode):
    """`vmap` casts an operand of arithmetic as a tensor, which it cannot if that is a symbolic number."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            _ARITHMETIC.fullmatch(func.__name__)
            and args[1:]
            and isinstance(number := args[-1], torch.SymInt | torch.SymFloat)
        ):
            dtype = torch.result_type(args[0], 0 if isinstance(number, torch.SymInt) else 0.0)
            args = (*args[:-1], torch.scalar_tensor(number, dtype=dtype, device=args[0].device))  # type: ignore[arg-type]
        return func(*args, **(kwargs or {}))


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: Any,
    kernel_options: Any,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, laid out like the query; and each row's logsumexp and greatest score, both in base 2."""
    wide, (batch, heads, queries, _) = torch.promote_types(query.dtype, torch.float32), query.shape
    key, value = (x[:, :, None].expand(batch, -1, heads // x.shape[1], -1, -1).flatten(1, 2) for x in (key, value))
    indices = [torch.arange(size, device=query.device) for size in (batch, heads, queries, key.shape[2])]
    with nullcontext() if query.is_meta else torch.autocast(query.device.type, enabled=False):
        scores = query.to(wide) @ key.to(wide).mT * scale
        with TransformGetItemToIndex(), _SizesAsTensors():
            modify = _vmap_for_bhqkv(score_mod, prefix=(0,), suffix=(None,) * len(score_buffers))
            scores = modify(scores, *indices, *score_buffers)
            is_seen = _vmap_for_bhqkv(block_mask[-1], prefix=(), suffix=(None,) * len(mask_buffers))
            seen = is_seen(*indices, *mask_buffers)
        if tuple(block_mask[-3:-1]) != (_LARGE_SPARSE_BLOCK_SIZE,) * 2:  # which stands for no BlockMask
            seen = seen & _in_listed_blocks(block_mask, queries, key.shape[2])
        scores = torch.where(seen, scores.to(wide), -math.inf)
        peak = scores.amax(-1, keepdim=True)
        powers, is_empty = (scores - peak).exp(), peak == -math.inf
        total = powers.sum(-1, keepdim=True)
        result = torch.where(is_empty, 0, powers / total).to(query.dtype) @ value
        logsumexp = torch.where(peak.abs() == math.inf, peak, peak + total.log())
    order = query.dim_order()
    result = result.permute(order).contiguous().permute([order.index(each) for each in range(4)])
    return result, logsumexp[..., 0] / math.log(2), peak[..., 0] / math.log(2)


def with_mods(score_mod: Callable[..., Tensor], mask_mod: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, ...]]:
    """For an exported graph, in which only PyTorch's own operators may take functions."""

    def attend(query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Any], *others: Any) -> tuple[Tensor, ...]:
        return flex_attention(query, key, value, score_mod, (*blocks, mask_mod), *others)

    return attend


def _in_listed_blocks(block_mask: Sequence[Any], queries: int, keys: int) -> Tensor:
    """Whether the BlockMask lists the block of each score, as partial or as full."""
    (counts, columns, full_counts, full_columns), (height, width) = block_mask[2:6], block_mask[-3:-1]

    def up_to(size: int) -> Tensor:
        return torch.arange(size, device=columns.device)

    def listed(counts: Tensor, columns: Tensor) -> Tensor:
        in_use = up_to(columns.shape[-1]) < counts[..., None]
        return (in_use[..., None, :] & (columns[..., None, :] == up_to((keys + width - 1) // width)[:, None])).any(-1)

    blocks = listed(counts, columns)
    blocks = blocks if full_counts is None else blocks | listed(full_counts, full_columns)
    blocks = blocks[..., :, None, :, None].expand(*blocks.shape[:-1], height, -1, width)
    return blocks.flatten(-4, -3).flatten(-2)[..., :queries, :keys]
