"""Every tile that the cost model can choose, with ragged edges and more k-tiles than stages."""

import itertools

import pytest
from kernel_cases import assert_exact, gemm_of, rules_of, small_integers, units_of
from support import one_in

from lightsched import ops, te
from lightsched.rules import Fallback, Matmul
from lightsched.rules.matmul.mma_sync import FMA_TILES, TENSOR_CORE_TILES
from lightsched.tools.profile import profile

LAYOUTS = list(itertools.product([False, True], repeat=2))


def ragged_product(tile, dtype, accumulator_type, layout, element_bytes):
    grain = 16 // element_bytes  # whole vectors, so that cp.async feeds both operands
    rows, columns = tile.block_m + grain, tile.block_n + grain
    depth = 6 * tile.k_bytes // element_bytes + grain
    a = te.placeholder((depth, rows) if layout[0] else (rows, depth), dtype, "a")
    b = te.placeholder((columns, depth) if layout[1] else (depth, columns), dtype, "b")
    bias = te.placeholder((columns,), accumulator_type, "bias")
    return te.function([a, b, bias, ops.matmul(a, b, *layout, out_dtype=accumulator_type) + bias])


def check_tile(tile, module, device, target="sm_80", **options):
    schedule = assert_exact(module, device, target, rules=[Matmul(_tiles=(tile,)), Fallback()], **options)
    assert set(rules_of(schedule)) == {"Matmul"}
    assert gemm_of(schedule).config.tile == tile
    for launch in profile(schedule, small_integers(module), blocks=1):
        assert launch["main_loop_bank_conflicts"] == 0
    return gemm_of(schedule)


def tile_id(tile):
    return f"{tile.block_m}x{tile.block_n}x{tile.k_bytes}B-{tile.warps}warps"


@pytest.mark.parametrize("tile", one_in(4, TENSOR_CORE_TILES), ids=tile_id)
@pytest.mark.parametrize("turn", [0, 1])
def test_16_bit_tiles(tile, turn, device):
    # The two turns give each operand of each tile both majors.
    layout = tuple(flipped != bool(turn) for flipped in LAYOUTS[TENSOR_CORE_TILES.index(tile) % 4])
    dtype = ("float16", "bfloat16")[turn]
    assert check_tile(tile, ragged_product(tile, dtype, "float32", layout, 2), device).atom.name == dtype


@pytest.mark.parametrize("tile", one_in(4, TENSOR_CORE_TILES), ids=tile_id)
def test_8_and_32_bit_tiles(tile, device):
    """These share the 16-bit tiles' layouts byte for byte, so each tile runs one of the two."""
    if TENSOR_CORE_TILES.index(tile) % 3 == 2:
        module = ragged_product(tile, "float32", "float32", (False, True), 4)
        assert check_tile(tile, module, device, tf32=True).atom.name == "tf32"
    else:
        assert check_tile(tile, ragged_product(tile, "int8", "int32", (False, True), 1), device).atom.name == "int8"


@pytest.mark.parametrize("tile", FMA_TILES, ids=tile_id)
def test_fma_tiles(tile, device):
    layout = LAYOUTS[FMA_TILES.index(tile) % 4]
    assert check_tile(tile, ragged_product(tile, "float32", "float32", layout, 4), device).atom.name == "fma"


@pytest.mark.parametrize(
    ("dtype", "accumulator_type", "size"), [("float16", "float32", 2), ("int8", "int32", 1), ("uint8", "int32", 1)]
)
def test_turing_has_tensor_cores_without_cp_async(dtype, accumulator_type, size, device):
    tile = next(tile for tile in TENSOR_CORE_TILES if (tile.block_m, tile.block_n) == (64, 64))
    gemm = check_tile(tile, ragged_product(tile, dtype, accumulator_type, (False, size == 1), size), device, "sm_75")
    assert gemm.atom.uses_tensor_cores and "cp.async" not in units_of(gemm)
