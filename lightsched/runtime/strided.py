"""A kernel that copies between strided views.

CuPy's own copies are compiled against the CUDA toolkit's headers, which a plain install lacks.
"""

from __future__ import annotations

import math
from typing import Any

import attrs
import numpy as np

KERNEL = "lightsched_strided_copy"
THREADS = 256
_WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int", 8: "uint2", 16: "uint4"}


@attrs.frozen
class Copy:
    source: str
    blocks: int
    arguments: tuple[Any, ...]  # those after the two pointers


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_dense(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    steps = zip(shape, strides, dense_strides(shape, itemsize), strict=True)
    return 0 in shape or all(size == 1 or stride == dense for size, stride, dense in steps)


def plan_copy(
    shape: tuple[int, ...], to_strides: tuple[int, ...], from_strides: tuple[int, ...], itemsize: int, low_bits: int
) -> Copy:
    """A copy of a non-empty view, in the widest words that it allows. `low_bits` is the view's address % 16."""
    axes = [(itemsize, 1, 1)]  # extent and both strides, innermost first, starting with the bytes of an element
    for size, to_stride, from_stride in zip(shape[::-1], to_strides[::-1], from_strides[::-1], strict=True):
        extent, to_inner, from_inner = axes[-1]
        if (to_stride, from_stride) == (extent * to_inner, extent * from_inner):
            axes[-1] = (extent * size, to_inner, from_inner)
        elif size > 1:
            axes.append((size, to_stride, from_stride))
    width = math.gcd(16, low_bits, axes[0][0], *(stride for axis in axes[1:] for stride in axis[1:]))
    axes[0] = (axes[0][0] // width, width, width)
    axes = [axis for axis in axes if axis[0] > 1] or axes[:1]
    words = math.prod(axis[0] for axis in axes)
    arguments = (words, *(number for axis in axes for number in axis))
    return Copy(_source(len(axes), width), -(-words // THREADS), tuple(map(np.int64, arguments)))


def _source(rank: int, width: int) -> str:
    parameters = "".join(f",\n    long long extent{i}, long long to{i}, long long from{i}" for i in range(rank))
    inner_axes = "".join(
        f"  to += word % extent{i} * to{i};\n  from += word % extent{i} * from{i};\n  word /= extent{i};\n"
        for i in range(rank - 1)
    )
    return f"""\
extern "C" __global__ void {KERNEL}(char* to, const char* from, long long words{parameters}) {{
  long long word = blockIdx.x * {THREADS}ll + threadIdx.x;
  if (word >= words) return;
{inner_axes}  using Word = {_WORDS[width]};
  *(Word*)(to + word * to{rank - 1}) = *(const Word*)(from + word * from{rank - 1});
}}
"""
