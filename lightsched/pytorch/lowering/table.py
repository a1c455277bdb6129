"""The table from ATen operators to their lowerings.

A lowering takes a `Call` and then the operator's arguments, with every default filled in, tensors
as `Array`s and symbolic numbers as builder values. It returns, for each result, one of these:

    Tensor   a new stage in PyTorch's order of dimensions; it is given the fake tensor's layout
    Array    taken with the layout that it has
    None     not computed; the node runs in PyTorch if that result is used
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import attrs
import torch
from torch.fx import Node

from lightsched import te
from lightsched.frontend.builder.sizes import Shape
from lightsched.frontend.builder.tensor import Tensor
from lightsched.pytorch.fakes import dtype_name, fake_of, memory_order, tensors_of
from lightsched.pytorch.symbols import Symbols

aten = torch.ops.aten
Lowering = TypeVar("Lowering", bound=Callable[..., Any])

LOWERINGS: dict[Any, Callable[..., Any]] = {}  # another library's operator is here by its name


def lowers(*operators: Any) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(operators, lowering))
        return lowering

    return register


@attrs.frozen
class Call:
    """One node being lowered. `shape`, `dtype` and `order` describe its first result."""

    node: Node
    name: str
    symbols: Symbols

    @property
    def shape(self) -> Shape:
        return self.symbols.shape(tensors_of(self.node)[0].shape)

    @property
    def dtype(self) -> str:
        return dtype_name(tensors_of(self.node)[0].dtype)

    @property
    def order(self) -> tuple[int, ...]:
        return memory_order(tensors_of(self.node)[0])

    def traced(self, position: int) -> Any:
        """An argument as PyTorch saw it, which knows more about the range of a size than we do."""
        return fake_of(arguments_of(self.node)[0][position])

    def compute(self, element: Callable[..., Any]) -> Tensor:
        return te.compute(self.shape, element, self.name)


def arguments_of(node: Node) -> tuple[list[Any], dict[str, Any]]:
    """A node's arguments with the defaults: by keyword those that must be, and the rest by position."""
    positional, keywords = list(node.args), {}
    for parameter in node.target._schema.arguments[len(node.args) :]:  # type: ignore[union-attr]
        value = node.kwargs.get(parameter.name, parameter.default_value)
        if parameter.kwarg_only:
            keywords[parameter.name] = value
        else:
            positional.append(value)
    return positional, keywords
