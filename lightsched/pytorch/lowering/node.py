"""Lowering one node."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from lightsched import ops
from lightsched.errors import Error
from lightsched.frontend.builder.tensor import Tensor
from lightsched.pytorch.fakes import Unsupported, dtype_name, fake_of, memory_order
from lightsched.pytorch.lowering import attention as lower_attention
from lightsched.pytorch.lowering import bit_casts
from lightsched.pytorch.lowering import contractions as lower_contractions
from lightsched.pytorch.lowering import pointwise as lower_pointwise
from lightsched.pytorch.lowering import quantised as lower_quantised
from lightsched.pytorch.lowering import reductions as lower_reductions
from lightsched.pytorch.lowering import scatters as lower_scatters
from lightsched.pytorch.lowering import views as lower_views
from lightsched.pytorch.lowering.arrays import Array, copied, is_empty, laid_out, same_shape
from lightsched.pytorch.lowering.checks import Checked, with_index_checks
from lightsched.pytorch.lowering.decompositions import decompositions_except
from lightsched.pytorch.lowering.table import LOWERINGS, Call, arguments_of, aten
from lightsched.pytorch.names import stage_name
from lightsched.pytorch.symbols import Symbols

# Importing these fills the table.
_TABLES = (
    bit_casts,
    lower_attention,
    lower_contractions,
    lower_pointwise,
    lower_quantised,
    lower_reductions,
    lower_scatters,
    lower_views,
)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = decompositions_except([*(each for each in LOWERINGS if not isinstance(each, str)), aten.polar.default])
    return with_index_checks(table, LOWERINGS)


def lower(node: Node, symbols: Symbols, value_of: Callable[[Node], Any]) -> Any:
    """The Array of a node, a list of them, or a `Checked`. `value_of` gives its arguments. Raises `Unsupported`."""
    if (lowering := LOWERINGS.get(node.target) or LOWERINGS.get(str(node.target))) is None:
        raise Unsupported
    call, fake = Call(node, stage_name(node), symbols), fake_of(node)
    try:
        positional, keywords = map_arg(arguments_of(node), value_of)
        if isinstance(fake, torch.Tensor) and is_empty(call.shape):
            return Array.row_major(ops.full(call.shape, 0, call.dtype, call.name))
        result = lowering(call, *positional, **keywords)
        if isinstance(result, Checked):
            return result
        if isinstance(fake, torch.Tensor):
            return _conform(result, fake, call)
        if any(user.users and result[user.args[1]] is None for user in node.users):
            raise Unsupported("with more than its first result used")
        return [None if part is None else _conform(part, like, call) for part, like in zip(result, fake, strict=True)]
    except Error as error:  # the builder refuses what our operators do not cover
        raise Unsupported(error.cause) from None


def _conform(result: Array | Tensor, fake: torch.Tensor, call: Call) -> Array:
    """Give a result the fake tensor's layout and type, and its very expressions for the sizes."""
    shape, dtype, order = call.symbols.shape(fake.shape), dtype_name(fake.dtype), memory_order(fake)
    array = laid_out(Array.row_major(result), order) if isinstance(result, Tensor) else result
    if array.dtype == dtype and same_shape(array.shape, shape):
        return array
    return copied(array, shape, dtype, order, f"{call.name}_result")
