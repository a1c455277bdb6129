"""PyTorch's e8m0 and packed e2m1 tensors, which our functions hold as bytes, and constant tables of e2m1's values."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import Node

from lightsched.frontend.builder.tensor import Tensor
from lightsched.frontend.value import Value, convert
from lightsched.ir.dtypes import HELD_AS_BYTES
from lightsched.ir.expr import axis
from lightsched.ir.function import Function, Stage
from lightsched.ir.minifloats import E2M1_VALUES, e2m1_value, e8m0_nearest, e8m0_value
from lightsched.pytorch.fakes import Unsupported, tensors_of
from lightsched.pytorch.lowering.arrays import Array
from lightsched.pytorch.lowering.bit_casts import MOVES
from lightsched.pytorch.lowering.table import LOWERINGS, Call, arguments_of, aten

_E8M0 = "float8_e8m0fnu"
_TABLE_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
_PRODUCTS = ("aten._scaled_mm.default", "aten._scaled_mm_v2.default")
_WRITES = (aten.select_scatter.default, aten.empty.memory_format, aten.empty_strided.default, aten.alias.default)
_FILLS = {aten.constant_pad_nd.default: 2, aten.full.default: 1, aten.full_like.default: 1}  # where the value is


def own_lowering(node: Node) -> Any:
    """The lowering of a node that the table would get wrong or slow, or None. Raises `Unsupported`."""
    if node.target is aten.lift_fresh_copy.default and is_e2m1_table(_literal(node.all_input_nodes[0])):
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


def _literal(node: Node) -> Any:
    """The tensor, if the traced code made it from a list."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module) if node.op == "get_attr" else None


def _values(table: torch.Tensor) -> list[float]:
    with unset_fake_temporarily():
        return table.tolist()


def is_e2m1_table(tensor: Any) -> bool:
    """Whether it holds the values of all the codes, or of the positive ones."""
    if not isinstance(tensor, torch.Tensor) or isinstance(tensor, FakeTensor) or tensor.is_meta:
        return False
    if tensor.dtype not in _TABLE_TYPES or tensor.shape not in ((8,), (16,)) or tensor.layout != torch.strided:
        return False
    values = _values(tensor)
    return tuple(values) == E2M1_VALUES[: len(values)] and not np.signbit(values[0])


def e2m1_tables(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in tensors.items() if is_e2m1_table(tensor)}


def _entry(table: torch.Tensor, code: Value, dtype: str) -> Value:
    """As a formula, so that the scheduler sees what the codes mean."""
    value, has_minus_zero = Value(e2m1_value(code.expr)), len(table) == 8 or np.signbit(_values(table)[8])
    return convert(value if has_minus_zero else value + 0.0, dtype)


def _e2m1_table(call: Call, _: Array) -> Tensor:
    return call.compute(lambda code: _entry(_literal(call.node.all_input_nodes[0]), code, call.dtype))


def with_tables_built_in(function: Function, tables: Mapping[str, torch.Tensor]) -> Function:
    """Without these inputs, for each of which `is_e2m1_table` holds."""
    stages = []
    for parameter in function.parameters:
        if parameter.name in tables and (buffer := parameter.input):
            code = axis("code", buffer.shape[0])
            value = _entry(tables[parameter.name], Value(code), buffer.dtype)
            stages.append(Stage(buffer.name, (buffer,), (code,), (value.data,)))
    kept = tuple(parameter for parameter in function.parameters if parameter.name not in tables)
    return attrs.evolve(function, parameters=kept, stages=(*stages, *function.stages))
