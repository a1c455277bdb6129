"""Tiled and im2col tensor maps. The driver's encoding is opaque, so the simulator has one of its own."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence

import attrs

from lightsched.simulator.faults import Fault, SimulatorError

MAP_BYTES = 128
_MAGIC = b"lsTM"
_LAYOUT = struct.Struct("<4sBBB?Q5Q4Q5H9h")
CORNER_BITS = {3: 16, 4: 8, 5: 5}  # by the rank of an im2col map
# By CUtensorMapDataType. The tf32 types, which round what they load, and the packed types are not modelled.
_ITEM_SIZES = {0: 1, 1: 2, 2: 4, 3: 4, 4: 8, 5: 8, 6: 2, 7: 4, 8: 8, 9: 2}
# By CUtensorMapSwizzle. No swizzle is a swizzle within 16 bytes.
_SWIZZLE_BYTES = {0: 16, 1: 32, 2: 64, 3: 128}


@attrs.frozen
class DecodedTensorMap:
    address: int
    item_size: int
    dims: tuple[int, ...]  # innermost first, as are the next two
    strides: tuple[int, ...]  # in bytes, for every dimension
    box: tuple[int, ...]
    swizzle_bytes: int
    im2col: tuple[tuple[int, ...], ...] = ()  # the lower corner, the upper corner and the steps


def encode_tensor_map(
    dtype_code: int,
    address: int,
    dims: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle_code: int,
    im2col: Sequence[Sequence[int]] | None = None,
) -> bytes:
    """Like cuTensorMapEncodeTiled with unit element strides, no interleave and zero fill, and as strict.

    With `im2col`, which is the lower corner, the upper corner and the element strides of the spatial dimensions,
    it is like cuTensorMapEncodeIm2col, and `box` is the channels and the pixels of a load.
    """

    def require(condition: bool, rule: str) -> None:
        if not condition:
            given = f"dims {tuple(dims)}, strides {tuple(strides)}, box {tuple(box)}"
            raise SimulatorError("tensor-map", f"invalid tensor map ({given}): {rule}")

    rank = len(dims)
    require(dtype_code in _ITEM_SIZES, f"data type {dtype_code} is not modelled")
    require(swizzle_code in _SWIZZLE_BYTES, f"swizzle {swizzle_code} is not modelled")
    require(1 <= rank <= 5, "the rank must be 1 to 5")
    extents = 2 if im2col else rank
    require(len(strides) == rank - 1 and len(box) == extents, f"it needs rank - 1 strides and {extents} box extents")
    walk = [0] * 9
    if im2col:
        require(rank >= 3 and {*map(len, im2col)} == {rank - 2}, "im2col needs 1 to 3 spatial dimensions")
        limit = 2 ** (CORNER_BITS[rank] - 1)
        for i, (size, lower, upper, step) in enumerate(zip(dims[1:], *im2col, strict=False)):
            require(-limit <= lower < limit and -limit <= upper < limit, f"corners must be {-limit} to {limit - 1}")
            require(lower < size + upper, "the corners must enclose a pixel")
            require(1 <= step <= 8, "each element stride must be 1 to 8")
            walk[i::3] = lower, upper, step
    require(0 <= address < 2**64 and address % 16 == 0, "the address must be a multiple of 16")
    require(all(1 <= extent <= 2**31 for extent in dims), "each dimension must be 1 to 2^31")
    require(all(0 <= step < 2**40 and step % 16 == 0 for step in strides), "strides must be multiples of 16 below 2^40")
    require(all(1 <= extent <= 256 for extent in box), "each box extent must be 1 to 256")
    row_bytes, swizzle_bytes = box[0] * _ITEM_SIZES[dtype_code], _SWIZZLE_BYTES[swizzle_code]
    require(row_bytes % 16 == 0, "the inner box extent must be a multiple of 16 bytes")
    require(swizzle_code == 0 or row_bytes <= swizzle_bytes, "the inner box extent must fit the swizzle")
    unused = [0] * (5 - rank)
    geometry = *dims, *unused, *strides, *unused, *box, *[0] * (5 - extents), *walk
    return _LAYOUT.pack(_MAGIC, _ITEM_SIZES[dtype_code], rank, swizzle_bytes, bool(im2col), address, *geometry).ljust(
        MAP_BYTES, b"\0"
    )


@functools.lru_cache(maxsize=64)
def decode_tensor_map(encoded: bytes) -> DecodedTensorMap:
    magic, item_size, rank, swizzle_bytes, is_im2col, address, *rest = _LAYOUT.unpack_from(encoded)
    if magic != _MAGIC:
        raise Fault("tensor-map", "the operand does not point at a map from encode_tensor_map")
    dims, strides, box = tuple(rest[:rank]), (item_size, *rest[5 : 4 + rank]), tuple(rest[9 : 9 + rank])
    if is_im2col:
        walk = tuple(tuple(rest[at : at + rank - 2]) for at in (14, 17, 20))
        return DecodedTensorMap(address, item_size, dims, strides, box[:2], swizzle_bytes, walk)
    return DecodedTensorMap(address, item_size, dims, strides, box, swizzle_bytes)
