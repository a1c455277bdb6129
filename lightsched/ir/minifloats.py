"""The numbers of the microscaling formats. They are stored as integer codes, which these formulas read."""

from __future__ import annotations

from lightsched.ir.expr import Expr, binary, cast, const, reinterpret, select

E2M1 = "e2m1"
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
E8M0_BIAS, E8M0_NAN = 127, 255
MX_BLOCK, NVFP4_BLOCK = 32, 16  # terms that share an e8m0 scale, and an e4m3 one

# cuBLAS and the tensor cores keep scales in tiles of 128 rows by 4 blocks, which follow each other along K.
TILE_ROWS, TILE_BLOCKS = 128, 4
TILE_BYTES = TILE_ROWS * TILE_BLOCKS


def e2m1_value(code: Expr) -> Expr:
    """The float16 that a code from 0 to 15 stands for. In that type's fields its bits mean 2**14 times less."""
    bits = cast(code, "uint16")
    fields = binary("or", binary("shl", binary("and", bits, 7), 9), binary("shl", binary("and", bits, 8), 12))
    return cast(reinterpret(fields, "float16") * 2**14, "float16")


def e8m0_value(code: Expr, has_zero: bool = False, has_nan: bool = True) -> Expr:
    """The bfloat16 that a byte stands for. The least, 2**-127, is subnormal. With no NaN, 255 is infinite."""
    bits = cast(code, "uint16")
    number = binary("shl", bits, 7) if has_zero else binary("max", binary("shl", bits, 7), 0x40)
    if has_nan:
        number = select(binary("eq", bits, E8M0_NAN), const(0x7FC0, "uint16"), number)
    return reinterpret(number, "bfloat16")


def e8m0_nearest(value: Expr) -> Expr:
    """The byte for a float32's magnitude, as PyTorch rounds it: from 1.5 times a power of two, upwards."""
    bits = binary("and", reinterpret(value, "uint32"), 0x7FFFFFFF)
    rounded = binary("min", binary("shr", bits + 0x400000, 23), E8M0_NAN)
    return cast(select(binary("le", bits, 0x400000), const(0, "uint32"), rounded), "uint8")


def nibble(word: Expr, place: Expr) -> Expr:
    """The field of four bits at an index, from the lowest."""
    return cast(binary("and", binary("shr", word, cast(place * 4, word.dtype)), 15), "uint8")


def tiled_offset(row: Expr, block: Expr, tiles_along_k: Expr) -> Expr:
    tile = row // TILE_ROWS * tiles_along_k + block // TILE_BLOCKS
    return tile * TILE_BYTES + row % 32 * 16 + row // 32 % 4 * TILE_BLOCKS + block % TILE_BLOCKS
