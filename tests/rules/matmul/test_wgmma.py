"""The wgmma kernel on the simulator: every tile, every way in and out, and what is left to mma.sync."""

import functools
import re

import attrs
import numpy as np
import pytest
from kernel_cases import free_launches, gemm_of, labels_of, small_integers, units_of
from persistent_cases import EPILOGUES, LAYOUTS, VIEWS, check_exactly, experts, half, product
from support import assert_matches_reference, compile_schedule, one_in

import lightsched as ls
from lightsched import ops, te
from lightsched.ir import dtypes
from lightsched.kernels.gemm.wgmma import WgmmaTile
from lightsched.rules import Fallback, Matmul
from lightsched.rules.matmul.choices import Transfer, Transfers
from lightsched.rules.matmul.wgmma import WGMMA_TILES
from lightsched.target.gpus import as_target
from lightsched.tools.profile import profile

TWO_SMS = free_launches("sm_90a", sms=2)  # so that small products have more tiles than blocks
SMALL = WgmmaTile(64, 64, ping_pong=True)
SHARED = WgmmaTile(128, 64)
PAIRED_ROWS = WgmmaTile(64, 128, ping_pong=True, cluster_m=2)
PAIRED_COLUMNS = WgmmaTile(128, 64, cluster_n=2)


@pytest.fixture
def check(device, monkeypatch):
    return functools.partial(check_exactly, "wgmma", TWO_SMS, device, monkeypatch)


def tile_id(tile):
    return f"{tile.block_m}x{tile.block_n}{'-ping-pong' * tile.ping_pong}-{tile.cluster_m}x{tile.cluster_n}"


@pytest.mark.parametrize("tile", one_in(5, WGMMA_TILES), ids=tile_id)
def test_every_tile(tile, check):
    number = WGMMA_TILES.index(tile)
    transposes_a, transposes_b = LAYOUTS[number % 4]
    # Boxes along M/N are 64 wide, and two blocks can share only an even number of them.
    transposes_a &= tile.cluster_n == 1 or tile.block_m % 128 == 0
    transposes_b |= tile.cluster_m > 1 and tile.block_n % 128 != 0
    dtype, out_dtype = ("float16", "bfloat16")[number // 4 % 2], "float32" if number % 5 == 0 else None
    # Three ragged tiles along a cluster leave its last block wholly past the edge.
    rows = tile.block_m * tile.cluster_m + 24
    columns = tile.block_n * (2 if tile.cluster_m == 1 or tile.ping_pong else 1) + 40
    stages = min(200 * 8 // (tile.block_m + tile.block_n), 8)
    module = product(rows, columns, 64 * stages + 8, (transposes_a, transposes_b), dtype, out_dtype)
    schedule = check(module, tile, orders=(number % 3, 3 + number))
    gemm, (launch,) = gemm_of(schedule), schedule.report()
    assert gemm.config.tile == tile and gemm.transfers.store_width is None and "cp.async" not in units_of(gemm)
    assert ("TMA multicast" in units_of(gemm)) == (tile.cluster > 1)
    assert launch["grid"] == [2, 1, 1] and gemm.config.stages <= stages


@pytest.mark.parametrize("tile", one_in(3, [tile for tile in WGMMA_TILES if tile.cluster == 1]), ids=tile_id)
def test_every_tile_with_an_operand_copied_and_vector_stores(tile, check):
    # A flip has no tensor map. Each tile gets it in a different operand or major; 192 columns need TMA.
    number = WGMMA_TILES.index(tile) // 3
    layout, flips_a = LAYOUTS[number // 2 % 4], number % 2 == 0
    rows, columns, depth = (
        tile.block_m + 24,
        2 * tile.block_n + 40,
        64 * min(1600 // (tile.block_m + tile.block_n), 8) + 8,
    )
    a = half(*((depth, rows) if layout[0] else (rows, depth)), name="a")
    b = half(*((columns, depth) if layout[1] else (depth, columns)), name="b")
    left, right = (ops.flip(a, 0), b) if flips_a else (a, ops.flip(b, 0))
    module = te.function([a, b, ops.flip(ops.matmul(left, right, *layout, out_dtype="float32"), 0)])
    gemm = gemm_of(check(module, tile, attrs.evolve(TWO_SMS, clock_hz=1e9), orders=(1 - number % 2, 3 + number)))
    assert units_of(gemm)[0 if flips_a else 1] == "cp.async" and gemm.transfers.store_width == 4


@pytest.mark.parametrize("tile", [SMALL, PAIRED_ROWS], ids=tile_id)
def test_symbolic_rows(tile, check):
    check(product(te.var("m"), 136, 72), tile, dims=[{"m": m} for m in (0, 2, 17, 64, 129, 333)])


@pytest.mark.parametrize("tile", [SHARED, PAIRED_ROWS], ids=tile_id)
def test_a_symbolic_depth_may_be_zero(tile, check):
    module = product(136, 136, te.var("k"), layout=(True, False))
    assert "repack" not in labels_of(check(module, tile, dims=[{"k": k} for k in (0, 1, 64, 203)]), {"k": 203})


def test_a_batch_is_a_plane_so_ragged_tiles_read_zeros(check):
    dims = [{"n": 0, "m": 5}, {"n": 2, "m": 0}, {"n": 3, "m": 150}]
    schedule = check(product(te.var("m"), 72, 40, (False, False), batch=(te.var("n"),)), SMALL, dims=dims)
    assert gemm_of(schedule, dims[-1]).transfers == Transfers(Transfer("TMA", True), Transfer("TMA", False), None)


@pytest.mark.parametrize("tile", [SMALL, PAIRED_COLUMNS], ids=tile_id)
def test_split_k(tile, check):
    schedule = check(product(56, 72, 64 * 27 + 8), tile, free_launches("sm_90a", sms=10), orders=(0, 1))
    assert labels_of(schedule) == ["matmul", "finish"] and gemm_of(schedule).splits in (5, 7)


@pytest.mark.parametrize(("depth", "tile"), [(8, SMALL), (72, SHARED), (96, PAIRED_ROWS), (168, PAIRED_COLUMNS)])
def test_a_short_sum_multiplies_no_slice_of_padding(depth, tile, check):
    schedule = check(product(256, 256, depth), tile)
    (record,) = profile(schedule, small_integers(product(256, 256, depth)), blocks=2)
    assert record["mma_executed_over_needed"] == pytest.approx(-(-depth // 16) * 16 / depth)


@pytest.mark.parametrize("case", VIEWS)
def test_views_that_a_tensor_map_describes(case, check):
    inputs = {"ids": np.array([2, 0, 7, -1], np.int32)} if case is experts else None
    schedule = check(te.function(case()), SMALL, inputs=inputs)
    assert labels_of(schedule) == ["matmul"] and units_of(gemm_of(schedule)) == ("TMA", "TMA")
    assert gemm_of(schedule).transfers.store_width is None


@pytest.mark.parametrize(
    ("layout", "channels", "tile"), [("NHWC", 40, PAIRED_ROWS), ("NHWC", 12, SHARED), ("NCHW", 40, PAIRED_COLUMNS)]
)
def test_convolutions(layout, channels, tile, check):
    x = half(*((2, 11, 9, channels) if layout == "NHWC" else (2, channels, 11, 9)), name="x")
    w = half(*((3, 3, channels, 72) if layout == "NHWC" else (72, channels, 3, 3)), name="w")
    y = ops.conv2d(x, w, padding=1, layout=layout, kernel_layout="HWIO" if layout == "NHWC" else "OIHW")
    check(te.function([x, w, ops.relu(y)]), tile, orders=(0, 1, 2))


def test_both_operands_copied(check):
    a, b = half(136, 588, name="a"), half(588, 132, name="b")  # pitches of 8 bytes times an odd number
    module = te.function([a, b, ops.matmul(a, b, out_dtype="float32")])
    gemm = gemm_of(check(module, SMALL, attrs.evolve(TWO_SMS, clock_hz=1e11, tensor_flops=1e15), orders=(0, 1, 2)))
    assert (gemm.transfers.a, gemm.transfers.b) == (Transfer("cp.async", True, 8), Transfer("cp.async", False, 8))


@pytest.mark.parametrize("kind", EPILOGUES)
def test_epilogues(kind, check):
    consume, stores = EPILOGUES[kind]
    a, b, e, v = half(72, 80, name="a"), half(80, 72, name="b"), half(72, 72, name="e"), half(72, name="v")
    outputs = consume(ops.matmul(a, b), e, v)
    module = te.function([a, b, e, v, *(outputs if isinstance(outputs, list) else [outputs])])
    schedule = check(module, PAIRED_COLUMNS if "pad" in kind else SMALL)
    assert labels_of(schedule) == ["matmul"] and gemm_of(schedule).transfers.store_width == stores


PAIRWISE = {
    "bias and ReLU": lambda y, v, e: ops.relu(y + v),
    "products and differences": lambda y, v, e: ops.clip((y * v - e) * y, -3.3, 1e4),
    "one rounding for two operations": lambda y, v, e: te.compute(y.shape, lambda i, j: y[i, j] * v[j] + e[i, j]),
    "a float32 maximum": lambda y, v, e: te.maximum(y.astype("float32") * 1.7, e.astype("float32")).astype(y.dtype),
}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", PAIRWISE)
def test_16_bit_instructions_in_the_epilogue_keep_every_bit(kind, dtype, check):
    a, b, e = (half(64, 64, name=name, dtype=dtype) for name in "abe")
    v = half(64, name="v", dtype=dtype)
    random, numpy_type = np.random.default_rng(0), dtypes.to_numpy(dtype)
    inputs = {name: random.normal(size=(64, 64)) * 2.0 ** random.integers(-22, 12, (64, 64)) for name in "ae"}
    inputs |= {"b": np.eye(64), "v": np.concatenate([[np.nan, np.inf, -np.inf, 0], random.normal(size=60)])}
    module = te.function([a, b, v, e, PAIRWISE[kind](ops.matmul(a, b), v, e)])
    source = check(module, SMALL, inputs={name: value.astype(numpy_type) for name, value in inputs.items()}).source()
    assert ("_half2(" in source.split("Vec<Output, 2> result(")[-1]) == (kind != "one rounding for two operations")


def test_a_border_is_written_when_there_is_no_tile(check):
    a, b = half(te.var("m"), 72, name="a"), half(72, 72, name="b")
    check(te.function([a, b, ops.pad(ops.matmul(a, b), [(3, 2), (0, 0)], 5)]), SMALL, dims=[{"m": 0}, {"m": 70}])


@pytest.mark.parametrize("activation", [ops.gelu, ops.silu, lambda y: te.pow(ops.relu(y).astype("float64"), 0.3)])
def test_maths_in_the_epilogue(activation, device):
    a, b = half(128, 128, name="a"), half(128, 128, name="b")
    schedule = assert_matches_reference(te.function([a, b, activation(ops.dense(a, b))]), device, "sm_90a")
    assert all("(C75" not in compiled.log for compiled in compile_schedule(schedule).values())


def test_a_modest_product_takes_wgmma_unasked(check):
    check(product(72, 136, 72), None, "sm_90a")


def test_a_target_with_less_shared_memory_gets_fewer_stages(check):
    schedule = check(product(72, 72, 264), SMALL, attrs.evolve(TWO_SMS, shared_per_block=84 * 1024))
    assert gemm_of(schedule).config.stages == 3


def transformed():
    a, b = half(96, 96, name="a"), half(96, 96, name="b")
    return te.function([a, b, ops.dense(ops.relu(a), b)])


@pytest.mark.parametrize(
    ("module", "target", "reason"),
    [
        (product(512, 512, 512, dtype="float32"), {}, "this product is in float32"),
        (product(16, 4096, 4096), {}, "a side of 16"),
        (product(32, 32, 32), {}, "smaller than one k-tile"),
        (transformed(), {}, "would need a repack"),
        (product(512, 512, 512), {"shared_per_block": 48 * 1024}, "no tile fits"),
    ],
)
def test_what_does_not_suit_wgmma_says_why(module, target, reason):
    schedule = ls.apply_default_schedule(module, attrs.evolve(as_target("h100"), **target))
    assert re.search(f"not wgmma: .*{reason}", schedule.explain()) and "wgmma.mma_async" not in schedule.source()


def test_sm_90_always_means_mma_sync():
    schedule = ls.apply_default_schedule(product(4096, 4096, 4096), "sm_90")
    assert "wgmma" not in schedule.source() + schedule.explain()


def test_choice_walks_the_candidates_of_both_main_loops():
    module = product(1024, 1024, 1024)
    schedules = (ls.apply_default_schedule(module, "h100", rules=[Matmul(choice=n), Fallback()]) for n in range(40))
    gemms = list(map(gemm_of, schedules))
    assert len({gemm.config.tile for gemm in gemms}) == 40
    assert gemms[0].loop == "wgmma" and any(gemm.loop == "mma.sync" for gemm in gemms)


def test_a_target_with_small_blocks_goes_back_to_mma_sync():
    a = te.placeholder((2048, 2048), "float16", "a")
    target = {"kind": "cuda", "arch": "sm_90a", "max_num_threads": 256}
    (launch,) = ls.apply_default_schedule(te.function([a, a @ a]), target).report()
    assert launch["rule"] == "Matmul" and launch["block"][0] <= 256
