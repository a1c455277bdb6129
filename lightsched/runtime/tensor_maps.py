"""Hopper's tensor maps: checked here against the rules in `cuda.h`, and encoded by the driver."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from typing import Any

import attrs
import numpy as np

from lightsched.analysis.tma.im2col import CORNER_BITS, LONGEST_STEP
from lightsched.errors import Error
from lightsched.ir import dtypes
from lightsched.plan import Im2col
from lightsched.target import cuda_driver as driver

MAP_BYTES = 128
_MAP_ALIGNMENT = 128  # cuda.h asks for 64 in words, and since CUDA 13 for 128 in its type
_NO_INTERLEAVE, _L2_PROMOTION_128B, _FILL_WITH_ZEROS = 0, 2, 0

# CUtensorMapDataType and CUtensorMapSwizzle as numbers, which the simulator takes too.
# TMA only moves bits, so a type that it lacks goes as the unsigned one of its size.
_DTYPE_CODES = {"int32": 3, "int64": 5, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_UNSIGNED_CODES = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLE_CODES = {0: 0, 32: 1, 64: 2, 128: 3}


@attrs.frozen(cache_hash=True)
class TensorMap:
    """All of a map but its buffer's address. Dimensions run innermost first."""

    dtype: str
    offset: int  # bytes from the start of the buffer
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # bytes, for sizes[1:]
    box: tuple[int, ...]
    swizzle: int  # bytes
    im2col: Im2col | None = None  # then `box` is channels and pixels

    @property
    def is_empty(self) -> bool:
        """Whether it has no element, or no window."""
        ends = zip(self.sizes[1:], self.im2col.lower, self.im2col.upper, strict=False) if self.im2col else ()
        return 0 in self.sizes or any(size + upper <= lower for size, lower, upper in ends)

    @property
    def dtype_code(self) -> int:
        return _DTYPE_CODES.get(self.dtype, _UNSIGNED_CODES[dtypes.size_of(self.dtype)])

    @property
    def swizzle_code(self) -> int:
        return _SWIZZLE_CODES[self.swizzle]

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        outer = sum((size - 1) * stride for size, stride in zip(self.sizes[1:], self.strides, strict=True))
        return self.sizes[0] * dtypes.size_of(self.dtype) + outer

    def broken_rule(self, buffer_bytes: int) -> str | None:
        rank = len(self.sizes)
        if not 1 <= rank <= 5 or len(self.box) != (2 if self.im2col else rank) or len(self.strides) != rank - 1:
            return "it needs 1 to 5 sizes, as many box extents (two for im2col), and one stride fewer"
        if walk := self.im2col:
            if rank < 3 or {len(walk.lower), len(walk.upper), len(walk.steps)} != {rank - 2}:
                return "im2col needs 3 to 5 sizes, and corners and steps for all but two"
            limit = 2 ** (CORNER_BITS[rank - 2] - 1)
            if not all(-limit <= corner < limit for corner in walk.lower + walk.upper):
                return f"each corner must be from {-limit} to {limit - 1}"
            if not all(1 <= step <= LONGEST_STEP for step in walk.steps):
                return f"each step must be from 1 to {LONGEST_STEP}"
        row_bytes = self.box[0] * dtypes.size_of(self.dtype)
        rules = {
            "the address must be a multiple of 16": self.offset % 16 == 0,
            "each size must be from 1 to 2^31": all(1 <= size <= 2**31 for size in self.sizes),
            "each stride must be a multiple of 16 below 2^40": all(s % 16 == 0 <= s < 2**40 for s in self.strides),
            "each box extent must be from 1 to 256": all(1 <= extent <= 256 for extent in self.box),
            "the box's inner extent must be a multiple of 16 bytes": row_bytes % 16 == 0,
            "the swizzle must be 0, 32, 64 or 128 bytes": self.swizzle in _SWIZZLE_CODES,
            "the box's inner extent must fit the swizzle": not self.swizzle or row_bytes <= self.swizzle,
            "it must lie within its buffer": 0 <= self.offset <= buffer_bytes - self.span,
        }
        return next((rule for rule, holds in rules.items() if not holds), None)


def encode_with_driver(tensor_map: TensorMap, buffer_address: int) -> bytes:
    """Needs a current context."""
    cuda, rank = driver.library(), len(tensor_map.sizes)
    box: list[Any] = [_array(c_uint32, tensor_map.box)]
    encode, steps = "cuTensorMapEncodeTiled", [1] * rank
    if walk := tensor_map.im2col:
        encode, steps = "cuTensorMapEncodeIm2col", [1, *walk.steps, 1]
        box = [_array(c_int, walk.lower), _array(c_int, walk.upper), *map(c_uint32, tensor_map.box)]
    # cuda-bindings would encode into an object of its own, which is not aligned as the driver requires.
    room = np.zeros(MAP_BYTES + _MAP_ALIGNMENT, np.uint8)
    words = room[-room.ctypes.data % _MAP_ALIGNMENT :][:MAP_BYTES].view(np.uint64)
    status = getattr(cuda, encode)(
        c_void_p(words.ctypes.data),
        c_int(tensor_map.dtype_code),
        c_uint32(rank),
        c_void_p(buffer_address + tensor_map.offset),
        _array(c_uint64, tensor_map.sizes),
        _array(c_uint64, tensor_map.strides or (0,)),  # rank 1 has none, but the pointer must be valid
        *box,
        _array(c_uint32, steps),
        c_int(_NO_INTERLEAVE),
        c_int(tensor_map.swizzle_code),
        c_int(_L2_PROMOTION_128B),
        c_int(_FILL_WITH_ZEROS),
    )
    if status:
        name = driver.bindings().CUresult(status).name
        raise Error(f"the driver refused {tensor_map} ({name}); the target 'sm_90' uses no tensor maps")
    # Drivers up to CUDA 13.1 set a bit that they should not for small tensors. CUTLASS and Triton clear it too.
    if tensor_map.span < 128 * 1024 and driver.version() <= 13010:
        words[1] &= ~np.uint64(1 << 21)
    return words.tobytes()


def _array(element: Any, values: Sequence[int]) -> Any:
    return (element * len(values))(*values)
