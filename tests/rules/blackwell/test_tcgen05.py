"""The tcgen05 kernel on the simulator: every tile, every way in and out, and what is left to mma.sync."""

import functools
import re

import attrs
import numpy as np
import pytest
from kernel_cases import free_launches, gemm_of, labels_of, units_of
from persistent_cases import EPILOGUES, LAYOUTS, VIEWS, check_exactly, experts, half, product

import lightsched as ls
from lightsched import ops, te
from lightsched.kernels.gemm.tcgen05 import Tcgen05Tile
from lightsched.rules.matmul.tcgen05 import TCGEN05_TILES

TWO_SMS = free_launches("sm_100a", sms=2)  # so that small products have more tiles than blocks
NO_REPACKS = attrs.evolve(TWO_SMS, clock_hz=1e11, tensor_flops=1e15)
SINGLE, PAIRED, SWAPPED = KINDS = Tcgen05Tile(128, 64), Tcgen05Tile(128, 128, paired=True), Tcgen05Tile(32, 128)


@pytest.fixture
def check(device, monkeypatch):
    return functools.partial(check_exactly, "tcgen05", TWO_SMS, device, monkeypatch)


def tile_id(tile):
    return f"{tile.block_m}x{tile.block_n}{'-paired' * tile.paired}"


def for_tiles(tiles, quick=()):
    cases = [pytest.param(tile, id=tile_id(tile), marks=() if tile in quick else pytest.mark.slow) for tile in tiles]
    return pytest.mark.parametrize("tile", cases)


@for_tiles(TCGEN05_TILES, quick=KINDS)
def test_every_tile(tile, check):
    number = TCGEN05_TILES.index(tile)
    (a_lines, _), (b_lines, _) = tile.operand_tiles
    transposes_a, transposes_b = LAYOUTS[number % 4]
    layout = transposes_a and a_lines % 64 == 0, transposes_b or b_lines % 64 != 0  # boxes along M/N are 64 wide
    dtype, out_dtype = ("float16", "bfloat16")[number // 2 % 2], "float32" if number % 5 == 0 else None
    # Each block goes round its sets and its stages, and the last pair has a block wholly past the edge.
    rows, columns = tile.block_m * tile.cluster + 8, tile.block_n * (3 - tile.cluster) + 24
    schedule = check(
        product(rows, columns, 64 * 4 + 8, layout, dtype, out_dtype), tile, orders=(number % 3, 3 + number)
    )
    gemm, (launch,) = gemm_of(schedule), schedule.report()
    assert gemm.config.tile == tile and units_of(gemm) == ("TMA", "TMA") and launch["grid"] == [2, 1, 1]
    assert (gemm.transfers.store_width is not None) == tile.is_swapped


@for_tiles([tile for tile in TCGEN05_TILES if not tile.paired], quick=[SINGLE])
def test_every_tile_with_an_operand_copied_and_vector_stores(tile, check):
    # A flip has no tensor map. More than 128 columns need TMA.
    number = TCGEN05_TILES.index(tile)
    layout, flips_a = LAYOUTS[number % 4 if tile.block_m >= 64 else 1], tile.block_n > 128 or number % 2 == 1
    rows, columns, depth = tile.block_m + 24, 2 * tile.block_n + 40, 264
    a = half(*((depth, rows) if layout[0] else (rows, depth)), name="a")
    b = half(*((columns, depth) if layout[1] else (depth, columns)), name="b")
    left, right = (ops.flip(a, 0), b) if flips_a else (a, ops.flip(b, 0))
    module = te.function([a, b, ops.flip(ops.matmul(left, right, *layout, out_dtype="float32"), 0)])
    gemm = gemm_of(check(module, tile, NO_REPACKS, orders=(1 - number % 2, 3 + number)))
    assert units_of(gemm)[0 if flips_a else 1] == "cp.async" and gemm.transfers.store_width == 4


@for_tiles(KINDS, quick=[SWAPPED])
def test_symbolic_rows(tile, check):
    check(product(te.var("m"), 136, 72), tile, dims=[{"m": m} for m in (0, 2, 17, 129, 333)])


@for_tiles([SINGLE, PAIRED, Tcgen05Tile(64, 128)])
def test_a_symbolic_depth_may_be_zero(tile, check):
    module = product(136, 136, te.var("k"), layout=(True, False))
    assert "repack" not in labels_of(check(module, tile, dims=[{"k": k} for k in (0, 1, 64, 203)]), {"k": 203})


@for_tiles(KINDS)
def test_split_k(tile, check):
    schedule = check(product(24, 56, 64 * 27 + 8), tile, free_launches("sm_100a", sms=10), orders=(0, 1))
    assert labels_of(schedule) == ["matmul", "finish"]


@for_tiles(KINDS, quick=[SINGLE])
@pytest.mark.parametrize(
    ("a", "b", "total"),
    [("float8_e4m3fn", "float8_e5m2", "bfloat16"), ("int8", "uint8", "int32")],
    ids=["fp8", "int8"],
)
def test_operands_of_a_byte_need_no_promotion(a, b, total, tile, check):
    x, w = half(40, 336, name="x", dtype=a), half(72, 336, name="w", dtype=b)
    sums = "int32" if total == "int32" else "float32"
    schedule = check(te.function([x, w, ops.dense(x.astype(sums), w.astype(sums)).astype(total)]), tile)
    assert gemm_of(schedule).atom.element_bytes == 1 and "PROMOTES = true" not in schedule.source()


@pytest.mark.slow
@pytest.mark.parametrize("case", VIEWS)
def test_views_that_a_tensor_map_describes(case, check):
    inputs = {"ids": np.array([2, 0, 7, -1], np.int32)} if case is experts else None
    schedule = check(te.function(case()), KINDS[VIEWS.index(case) % 3], inputs=inputs)
    assert labels_of(schedule) == ["matmul"] and units_of(gemm_of(schedule)) == ("TMA", "TMA")


@for_tiles(KINDS, quick=[PAIRED])
def test_a_convolution_by_im2col_with_an_output_pad(tile, check):
    x, w = half(2, 11, 9, 64, name="x"), half(72, 3, 3, 64, name="w")
    y = ops.relu(ops.conv2d(x, w, padding=1, layout="NHWC", kernel_layout="OHWI"))
    schedule = check(te.function([x, w, ops.pad(y, [(1, 1), (1, 1), (0, 0)])]), tile)
    assert labels_of(schedule) == ["matmul"] and gemm_of(schedule).transfers.a.im2col


@for_tiles([PAIRED, SWAPPED])
@pytest.mark.parametrize("kind", EPILOGUES)
def test_epilogues(kind, tile, check):
    consume, stores = EPILOGUES[kind]
    a, b, e, v = half(72, 80, name="a"), half(80, 72, name="b"), half(72, 72, name="e"), half(72, name="v")
    outputs = consume(ops.matmul(a, b), e, v)
    schedule = check(te.function([a, b, e, v, *(outputs if isinstance(outputs, list) else [outputs])]), tile)
    assert tile.is_swapped or gemm_of(schedule).transfers.store_width == stores


@for_tiles(KINDS)
def test_a_border_is_written_when_there_is_no_tile(tile, check):
    a, b = half(te.var("m"), 72, name="a"), half(72, 72, name="b")
    check(te.function([a, b, ops.pad(ops.matmul(a, b), [(3, 2), (0, 0)], 5)]), tile, dims=[{"m": 0}, {"m": 70}])


def integers():
    a, b = (half(512, 512, name=name, dtype="int8") for name in "ab")
    return te.function([a, b, ops.dense(a, b, out_dtype="int32")])


@pytest.mark.parametrize(
    ("module", "target", "reason"),
    [
        (product(512, 512, 512, dtype="float32"), "b200", "this product is in float32"),
        (integers(), "b300", "this product is in int8"),
        (product(32, 32, 32), "b200", "smaller than one k-tile"),
    ],
)
def test_what_does_not_suit_tcgen05_says_why(module, target, reason):
    schedule = ls.apply_default_schedule(module, target)
    assert re.search(f"not tcgen05: .*{reason}", " ".join(schedule.explain().split()))
    assert "tcgen05.mma" not in schedule.source()


@pytest.mark.parametrize("target", ["sm_100", "sm_103", "sm_120a"])
def test_other_blackwell_targets_keep_mma_sync(target):
    schedule = ls.apply_default_schedule(product(4096, 4096, 4096), target)
    assert gemm_of(schedule).loop == "mma.sync" and "tcgen05" not in schedule.explain()


def test_few_rows_are_swapped_and_many_are_paired():
    schedule = ls.apply_default_schedule(product(te.var("m"), 14336, 4096), "b200")
    assert gemm_of(schedule, {"m": 16}).config.tile == Tcgen05Tile(16, 128)
    assert gemm_of(schedule, {"m": 8192}).config.tile == Tcgen05Tile(128, 256, paired=True)
