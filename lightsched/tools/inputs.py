"""Random inputs that exercise a function: indices in range, variances positive, and packed scales of ordinary size."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightsched.analysis.index.estimates import NOMINAL_SIZE, can_estimate
from lightsched.errors import Error
from lightsched.ir import dtypes
from lightsched.ir.expr import Buffer
from lightsched.ir.function import Function
from lightsched.ir.traverse import evaluate_size, loads_in, postorder
from lightsched.runtime.host import HostArray
from lightsched.runtime.signature import Signature, bind_inputs
from lightsched.tools.exponents import exponent_fields

# Larger arrays repeat with this period. It is prime, so a wrong stride cannot land on equal values.
_PERIOD = 16_777_213
MOST_BYTES = 512 << 20  # the simulator and the reference take several times what the buffers hold
_NEEDS_POSITIVE = frozenset({"sqrt", "rsqrt", "log", "log2", "log10", "pow"})


def choose_dims(function: Function, dims: Mapping[str, int] | None, default: int = NOMINAL_SIZE) -> dict[str, int]:
    """The dims given, and for the rest `default`, halved until they add at most MOST_BYTES to the buffers."""
    names = function.dims
    if unknown := [name for name in dims or {} if name not in names]:
        raise Error(f"{function.name} has no dim {unknown[0]!r} (it has {', '.join(names) or 'none'})")
    buffers = [*function.inputs, *(buffer for stage in function.stages for buffer in stage.outputs)]

    def dims_at(size: int) -> dict[str, int]:
        return {name: (dims or {}).get(name, size) for name in names}

    def bytes_at(size: int) -> int:
        sizes = dims_at(size)
        elements = (math.prod(max(evaluate_size(extent, sizes), 0) for extent in b.shape) for b in buffers)
        return sum(count * dtypes.size_of(buffer.dtype) for count, buffer in zip(elements, buffers, strict=True))

    while default > 1 and bytes_at(default) - bytes_at(1) > MOST_BYTES:
        default //= 2
    return dims_at(default)


def random_inputs(function: Function, dims: Mapping[str, int], seed: int = 0) -> dict[str, Any]:
    """Inputs by parameter name for the given value of every dim."""
    random, signature = np.random.default_rng(seed), Signature.of(function)
    limits, positive = _index_limits(function, dims), _positive_buffers(function)
    exponents = exponent_fields(function)
    inputs: dict[str, Any] = {name: dims[dim] for name, dim in signature.size_names.items()}
    signature.given_dims(inputs)
    for parameter in function.parameters:
        name, buffer = parameter.name, parameter.input
        if buffer:
            shape = signature.shape_at(name, signature.parameters[name].shape, dims)
            count = math.prod(shape)
            limit, is_packed = limits.get(buffer), buffer in exponents
            values = _draw(random, buffer.dtype, min(count, _PERIOD), limit, buffer in positive, is_packed)
            inputs[name] = (values if count <= _PERIOD else np.resize(values, count)).reshape(shape)
            for elements, field in exponents.get(buffer, ()):
                field.impose(inputs[name][(*elements, np.newaxis)])  # which is a view even at rank 0
        elif parameter.scalar is not None and parameter.scalar.op == "scalar":
            inputs[name] = _draw_scalar(random, parameter.scalar.dtype)
    return inputs


def inputs_by_type(signature: Signature, dims: Mapping[str, int], seed: int = 0) -> dict[str, Any]:
    """For a function whose stages are not known. Wide integers are 0 or 1, which suits both indices and masks."""
    random, inputs = np.random.default_rng(seed), dict[str, Any]()
    for parameter in signature.arrays:
        shape, dtype = signature.shape_at(parameter.name, parameter.shape, dims), parameter.dtype
        limit = 2 if dtype in ("int32", "int64") else None
        inputs[parameter.name] = np.resize(
            _draw(random, dtype, min(math.prod(shape), _PERIOD), limit, False, False), shape
        )
    return inputs | {parameter.name: _draw_scalar(random, parameter.dtype) for parameter in signature.scalars}


def _draw_scalar(random: np.random.Generator, dtype: str) -> float:
    return random.uniform(0.5, 1.5) if dtype in dtypes.FLOATS else 1 if dtype == dtypes.BOOL else 3


def bind_with_dims(function: Function, inputs: Mapping[str, Any]) -> tuple[dict[str, int], dict[str, Any]]:
    """Like `bind_inputs`, but the checked inputs name every dim, so that they can be passed on."""
    dims, checked = bind_inputs(function, inputs)
    return dims, checked | {name: dims[dim] for name, dim in Signature.of(function).size_names.items()}


def _draw(
    random: np.random.Generator, dtype: str, count: int, limit: int | None, positive: bool, is_packed: bool
) -> HostArray:
    kind = dtypes.to_numpy(dtype)
    if dtype in dtypes.FLOATS:
        unit = random.random(count, np.float64 if dtype == "float64" else np.float32)
        return (unit + 0.25 if positive else 2 * unit - 1).astype(kind)
    low, high = dtypes.integer_range(dtype)
    if limit is not None:
        low, high = 0, min(high, max(limit - 1, 0))
    elif (
        dtype in dtypes.SIGNED and not is_packed
    ):  # unsigned words often hold packed weights, and keep their whole range
        low, high = 1 if positive else -128, 127
    return random.integers(low, high, count, kind, endpoint=True)


def _index_limits(function: Function, dims: Mapping[str, int]) -> dict[Buffer, int]:
    """For each buffer of indices, the least extent that it indexes."""
    limits: dict[Buffer, int] = {}
    checked = {check.holds for check in function.checks}
    for stage in reversed(function.stages):
        inherited = [(value, limits[b]) for b, value in zip(stage.outputs, stage.values, strict=False) if b in limits]
        indices = [
            (index, evaluate_size(extent, dims))
            for load in loads_in(stage.expressions)
            for index, extent in zip(load.args, load.value.shape, strict=True)
            if index.has_load
        ]
        for test in postorder(stage.values) if stage.outputs[0] in checked else ():
            if test.op == "lt" and test.args[0].dtype == dtypes.INDEX and can_estimate(test.args[1]):
                indices.append((test.args[0], evaluate_size(test.args[1], dims)))
        for index, extent in inherited + indices:
            # Only a value that is used nearly as it stands: bits of a packed word may index a small table.
            for node in postorder([index], lambda node: node.op in ("cast", "add", "min", "max", "if", "select")):
                if node.op == "load":
                    limits[node.value] = min(extent, limits.get(node.value, extent))
    return limits


def _positive_buffers(function: Function) -> set[Buffer]:
    """Buffers that reach a root or a logarithm through nothing but sums and casts."""
    positive: set[Buffer] = set()
    for stage in reversed(function.stages):
        roots = [node.args[0] for node in postorder(stage.expressions) if node.op in _NEEDS_POSITIVE]
        if stage.reduction is None and stage.outputs[0] in positive:
            roots += stage.values
        positive |= {n.value for n in postorder(roots, lambda node: node.op in ("add", "cast")) if n.op == "load"}
    return positive
