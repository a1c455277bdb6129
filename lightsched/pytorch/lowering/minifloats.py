"""PyTorch's e8m0 and packed e2m1 tensors, which our functions hold as bytes, and literal tables of e2m1's values."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import Node

from lightsched.frontend.builder.tensor import Tensor
from lightsched.frontend.value import Value, convert
from lightsched.ir.dtypes import HELD_AS_BYTES
from lightsched.ir.minifloats import E2M1_VALUES, e2m1_value, e8m0_nearest, e8m0_value
from lightsched.pytorch.fakes import Unsupported, tensors_of
from lightsched.pytorch.lowering.arrays import Array
from lightsched.pytorch.lowering.bit_casts import MOVES
from lightsched.pytorch.lowering.table import LOWERINGS, Call, arguments_of, aten

_E8M0 = "float8_e8m0fnu"
_CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
_PRODUCTS = ("aten._scaled_mm.default", "aten._scaled_mm_v2.default")
_WRITES = (aten.select_scatter.default, aten.empty.memory_format, aten.empty_strided.default, aten.alias.default)
_FILLS = {aten.constant_pad_nd.default: 2, aten.full.default: 1, aten.full_like.default: 1}  # where the value is


def own_lowering(node: Node) -> Any:
    """The lowering of a node that the table would get wrong or slow, or None. Raises `Unsupported`."""
    if node.target is aten.lift_fresh_copy.default and _is_e2m1_table(node.all_input_nodes[0]):
        return _e2m1_table
    types = [str(x.dtype).removeprefix("torch.") for each in (node, *node.all_input_nodes) for x in tensors_of(each)]
    if not (coded := [name for name in types if name in HELD_AS_BYTES]) or str(node.target) in _PRODUCTS:
        return None
    if node.target in _CASTS and coded == [_E8M0]:
        return _to_e8m0 if types[0] == _E8M0 else _from_e8m0
    if node.target in _FILLS:
        is_right = arguments_of(node)[0][_FILLS[node.target]] == 0  # both types make the byte 0 of that
    elif node.target in (aten.where.self, aten.copy.default, aten.cat.default, aten.slice_scatter.default, *_CASTS):
        is_right = len({*types[:1], *types[1 + (node.target is aten.where.self) :]}) == 1
    else:
        is_right = node.target in (*MOVES, *_WRITES) or getattr(node.target, "is_view", False)
    if is_right or node.target not in LOWERINGS:
        return None
    raise Unsupported(f"of {coded[0]}")


def _to_e8m0(call: Call, x: Array, *_: Any, **__: Any) -> Tensor:
    return call.compute(lambda *i: Value(e8m0_nearest(convert(x[i], "float32").data)))


def _from_e8m0(call: Call, x: Array, *_: Any, **__: Any) -> Tensor:
    return call.compute(lambda *i: convert(Value(e8m0_value(x[i].data)), call.dtype))


def _literal(node: Node) -> np.ndarray[Any, Any] | None:
    """The values of a short vector that the traced code made from a list."""
    tensor = operator.attrgetter(str(node.target))(node.graph.owning_module) if node.op == "get_attr" else None
    if not isinstance(tensor, torch.Tensor) or isinstance(tensor, FakeTensor) or tensor.is_meta:
        return None
    with unset_fake_temporarily():
        return np.array(tensor.tolist()) if tensor.is_floating_point() and tensor.shape in ((8,), (16,)) else None


def _is_e2m1_table(node: Node) -> bool:
    values = _literal(node)
    return values is not None and np.array_equal(values, E2M1_VALUES[: len(values)]) and not np.signbit(values[0])


def _e2m1_table(call: Call, _: Array) -> Tensor:
    """As a formula, so that the scheduler sees what the codes mean."""
    values = _literal(call.node.all_input_nodes[0])
    assert values is not None
    has_minus_zero = len(values) == 8 or np.signbit(values[8])

    def element(code: Value) -> Value:
        value = Value(e2m1_value(code.expr))
        return convert(value if has_minus_zero else value + 0.0, call.dtype)

    return call.compute(element)
