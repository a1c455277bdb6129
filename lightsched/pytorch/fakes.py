"""What PyTorch's fake tensors and symbolic integers say, read without adding a guard."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lightsched.ir.dtypes import STORABLE, from_torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_UNKNOWN_SIZE = 64  # stands in for a size that depends on data


class Unsupported(Exception):
    """A node cannot be lowered. The message, if any, says what is special about it."""

    def about(self, node: Node) -> str:
        return f"{node.target} ({self})" if str(self) else str(node.target)


def fake_of(argument: Any) -> Any:
    """What tracing saw in place of a node. Any other argument stands for itself."""
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def tensors_of(node: Node) -> list[torch.Tensor]:
    fake = fake_of(node)
    if isinstance(fake, torch.Tensor):
        return [fake]
    return [part for part in fake if isinstance(part, torch.Tensor)] if isinstance(fake, tuple | list) else []


def is_host_scalar(fake: torch.Tensor) -> bool:
    """PyTorch lets such a tensor mix with those of any device, and traces Python floats as one."""
    return fake.ndim == 0 and fake.device.type == "cpu"


def dtype_name(dtype: torch.dtype) -> str:
    name = from_torch(dtype)
    if name not in STORABLE:
        raise Unsupported(name)
    return name


def typical(size: Any) -> int:
    """A size's value in the call that was traced. It may choose between layouts, but proves nothing."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    return int(size.node.expr.xreplace(dict.fromkeys(size.node.expr.free_symbols, _UNKNOWN_SIZE)))


def memory_order(fake: torch.Tensor) -> tuple[int, ...]:
    """The dimensions from outermost to innermost. Those whose stride means nothing keep their places."""
    strides = [0 if typical(n) == 1 else typical(stride) for n, stride in zip(fake.shape, fake.stride(), strict=True)]
    moving = iter(sorted((d for d, stride in enumerate(strides) if stride), key=lambda d: -strides[d]))
    return tuple(next(moving) if stride else d for d, stride in enumerate(strides))


def is_dense(fake: torch.Tensor) -> bool:
    """Whether the elements fill their memory, in some order, at every size."""
    expected: Any = 1
    for d in reversed(memory_order(fake)):
        if not statically_known_true(fake.shape[d] == 1) and not statically_known_true(fake.stride(d) == expected):
            return False
        expected = expected * fake.shape[d]
    return True
