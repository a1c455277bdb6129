"""Refusing outputs that share memory with anything else in a call. Nothing here reads an element."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from lightsched.errors import Error

View = np.ndarray[Any, Any]


def phantom(address: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> View:
    """An array with the addresses of one on a GPU, for NumPy's overlap solver. It must never be read."""
    if 0 in shape:
        return np.empty(shape, np.uint8)
    interface = {"version": 3, "data": (address, True), "shape": shape, "strides": strides, "typestr": f"|V{itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def extent(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """The first byte of a view and the one past its last, counted from its first element."""
    if 0 in shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0) + itemsize


def check_distinct_elements(name: str, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> None:
    """Errs towards refusing, but accepts whatever slicing and transposing a dense array can give."""
    covered = itemsize
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < covered and 0 not in shape:
            raise Error(f"the output {name!r} overlaps itself, as a broadcast view does (strides {strides})")
        covered += (size - 1) * stride


def check_outputs(inputs: Mapping[str, View], outputs: Mapping[str, View]) -> None:
    """A parameter updated in place may be its own output, exactly; any other overlap is refused."""
    arrays = [*inputs.items(), *outputs.items()]
    starts, ends = np.array([byte_bounds(view) for _, view in arrays], np.uint64).reshape(-1, 2).T
    for position, (name, output) in enumerate(outputs.items(), len(inputs)):
        for near in np.flatnonzero((starts[:position] < ends[position]) & (starts[position] < ends[:position])):
            (other_name, other), role = arrays[near], "input" if near < len(inputs) else "output"
            if not (other_name == name and is_same(output, other)) and share(output, other):
                raise Error(f"the output {name!r} overlaps the {role} {other_name!r}; give it memory of its own")


def is_same(a: View, b: View) -> bool:
    steps = zip(a.shape, a.strides, b.strides, strict=True)
    return a.ctypes.data == b.ctypes.data and all(size == 1 or one == other for size, one, other in steps)


def share(a: View, b: View) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=100_000))  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True
