"""MXFP8, MXFP4 and NVFP4 products, against ml_dtypes."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from generators.random_microscaled import (
    E8M0_SPELLINGS,
    FORMATS,
    by_fields,
    check_product,
    full_size_product,
    random_halves,
    random_side,
)
from support import compile_schedule

import lightsched as ls
from lightsched import ops, te
from lightsched.kernels.gemm.packed import PackedMmaTile, PackedWgmmaTile
from lightsched.rules.matmul.mma_sync import PROMOTING_TILES, TENSOR_CORE_TILES
from lightsched.rules.matmul.tcgen05 import SCALED_TCGEN05_TILES

slow = pytest.mark.slow
TILES = [("sm_100a", tile) for tile in SCALED_TCGEN05_TILES] + [("sm_120a", tile) for tile in PROMOTING_TILES]
SCALES_IN_A_LINE = {"mxfp8": 4, "mxfp4": 8, "nvfp4": 16}  # of 128 bytes


def only(tile, split_k=False):
    return [ls.rules.Matmul(_tiles=(tile,), split_k=split_k)]


def tile_cases():
    for target, tile in TILES:
        for form, scales in SCALES_IN_A_LINE.items():
            line = getattr(tile, "k_bytes", 128)
            is_too_large = target == "sm_120a" and (tile.block_m + tile.block_n) * line > 2**15 - (form != "mxfp8")
            is_too_large |= tile == TENSOR_CORE_TILES[3]  # for the registers
            if scales * line >= 4 * 128 and not is_too_large:
                is_quick = form == "nvfp4" and tile in (SCALED_TCGEN05_TILES[3], TENSOR_CORE_TILES[4])
                yield pytest.param(target, tile, form, marks=() if is_quick else slow, id=f"{form} {tile}")


@pytest.mark.parametrize(("target", "tile", "form"), list(tile_cases()))
def test_each_tile_reads_scales_where_they_lie(target, tile, form):
    rng, k = np.random.default_rng(0), {"mxfp8": 640, "mxfp4": 1152, "nvfp4": 1088}[form]
    a, b = (random_side(rng, name, form, (rows, k), has_nan=True) for name, rows in (("a", 264), ("b", 328)))
    notes = check_product(a, b, target, only(tile)).explain()
    assert f"on {form} tensor cores" in notes and ": 1 launch" in notes


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=slow) for seed in range(3, 90))])
def test_random_products(seed):
    rng = np.random.default_rng(seed)
    form, target = list(FORMATS)[seed % 3], rng.choice(["sm_100a", "sm_103a", "sm_120a", "sm_120a", "sm_90a", "sm_75"])
    m, n = rng.choice([2, 7, 33, 130]), rng.choice([8, 50, 136])
    k, batch = rng.choice([48, 64, 96, 128, 384, 2080]), [(), (), (2,)][rng.integers(3)]
    extreme, sides = rng.choice([0, 110, -110]), []
    for name, rows, sign in ("a", m, 1), ("b", n, -1):
        spelling = rng.choice(["rows", "arithmetic", *["tiles"] * (not batch)])
        options = {"code_type": rng.choice(["float8_e4m3fn", "float8_e5m2"]), "extreme": sign * extreme}
        options["has_nan"] = (spelling != "arithmetic" or form == "nvfp4") and rng.random() < 0.4
        shape = tuple(map(int, (*batch, rows, k)))
        sides.append(random_side(rng, name, form, shape, spelling, str(rng.choice(["float32", "bfloat16"])), **options))
    notes = check_product(*sides, str(target), is_turned=rng.random() < 0.3).explain()
    assert (f"on {form} tensor cores" in notes) == (target not in ("sm_90a", "sm_75")), notes


@pytest.mark.parametrize("target", ["sm_100a", pytest.param("sm_120a", marks=slow), pytest.param("sm_80", marks=slow)])
def test_the_least_and_the_greatest_scale(target):
    q, s = te.placeholder((32, 64), "uint8", "q"), te.placeholder((32, 4), "uint8", "s")
    r, t = te.placeholder((32, 64), "uint8", "r"), te.placeholder((32, 4), "uint8", "t")
    function = te.function([q, s, r, t, ops.dense(ops.dequantize_blocks(q, s), ops.dequantize_blocks(r, t), name="y")])
    inputs = {"q": np.full(q.shape, 0x31, np.uint8), "r": np.full(q.shape, 0x23, np.uint8)}
    inputs |= {"s": np.full(s.shape, 0, np.uint8), "t": np.full(s.shape, 254, np.uint8)}
    (got,) = ls.compile_and_run(ls.apply_default_schedule(function, target), inputs, device="sim").values()
    assert (got == 64 * (0.5 * 1.5 + 1.5 * 1)).all()


def end_cases():
    ways = {  # the target, the rows, and what explain() then says
        "tcgen05": ("sm_100a", 40, "tcgen05 tile"),
        "scaled mma.sync": ("sm_120a", 40, "applied by the tensor cores"),
        "expanded": ("sm_80", 40, "bfloat16"),
        "one row": ("sm_80", 1, "GEMV"),
    }
    for way, spelling, form in itertools.product(ways, ("exp2", "shift", "ldexp"), ("mxfp4", "mxfp8")):
        is_quick = form == "mxfp4" and (way, spelling) in (("tcgen05", "shift"), ("one row", "ldexp"))
        yield pytest.param(*ways[way], spelling, form, marks=() if is_quick else slow, id=f"{way} {spelling} {form}")


@pytest.mark.parametrize(("target", "rows", "note", "spelling", "form"), list(end_cases()))
def test_the_bytes_0_and_255_mean_what_the_function_says(target, rows, note, spelling, form):
    """Every scale of A is 2**100 or its inverse, so that a term with either byte in B shows in its sum."""
    is_fp4, k = form == "mxfp4", 128
    a, b = np.ones((rows, k)), np.ones((24, k))
    b[2], b[3], b[4], b[5, ::2] = 0, 0.5, -1, -1
    p, q = np.full((rows, 4), 27, np.uint8), np.full((24, 4), 127, np.uint8)
    p[:, 0], q[:, 0], q[1:6, 1] = 227, 0, 255
    with np.errstate(all="ignore"):
        powers = np.ldexp(1.0, q.astype(int) - 127)
        if spelling != "ldexp":
            powers[q == 255] = np.inf
        if spelling == "shift":
            powers[q == 0] = 0
        weights = (b * powers.repeat(32, 1)).astype(np.float32)
        want = ((a * np.ldexp(1.0, p.astype(int) - 127).repeat(32, 1))[:, None] * weights).sum(-1)

    inputs, placeholders, sides = {}, [], []
    for name, values, scales in ("a", a, p), ("b", b, q):
        codes = values.astype(ml_dtypes.float4_e2m1fn if is_fp4 else ml_dtypes.float8_e4m3fn)
        codes = codes.view(np.uint8)[:, ::2] + 16 * codes.view(np.uint8)[:, 1::2] if is_fp4 else codes
        x, s = te.placeholder(codes.shape, FORMATS[form][0], name), te.placeholder(scales.shape, "uint8", f"{name}s")

        def element(i, j, x=x, s=s):
            code = by_fields(x[i, j // 2] >> (j % 2 * 4).astype("uint8") & 15) if is_fp4 else x[i, j].astype("float32")
            return E8M0_SPELLINGS[spelling](code, s[i, j // 32])

        inputs, placeholders = inputs | {x.name: codes, s.name: scales}, [*placeholders, x, s]
        sides.append(te.compute(values.shape, element, f"{name}_values"))
    schedule = ls.apply_default_schedule(te.function([*placeholders, ops.dense(*sides, name="y")]), target)
    assert note in schedule.explain()
    np.testing.assert_allclose(ls.compile_and_run(schedule, inputs, device="sim")["y"], want, rtol=1e-6)


@pytest.mark.parametrize("seed", [0, 6, *(pytest.param(seed, marks=slow) for seed in (*range(1, 6), *range(7, 24)))])
def test_fp4_weights_stay_packed(seed):
    rng, dtype = np.random.default_rng(seed), ("bfloat16", "float16")[seed % 2]
    target, tile = (("sm_80", PackedMmaTile(16, 64, 64, 4)), ("sm_90a", PackedWgmmaTile(16, 128, 32, 1)))[seed // 2 % 2]
    k, spelling = int(rng.choice([256, 448])), rng.choice(["rows", "arithmetic", "tiles"])
    form = ("mxfp4", "nvfp4", "mxfp8")[seed // 4 % 3]
    weights = random_side(rng, "w", form, (136, k), spelling, dtype, has_nan=spelling != "arithmetic")
    notes = check_product(random_halves(rng, "x", (9, k), dtype), weights, target, only(tile)).explain()
    assert f"weights in groups of {FORMATS[form][2]}" in notes and ("e2m1" in notes) == (form != "mxfp8")
    assert ": 1 launch" in notes


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 12))])
def test_one_row_unpacks_fp4_in_pairs(seed):
    rng, form = np.random.default_rng(seed), ("mxfp4", "nvfp4")[seed % 2]
    spelling, dtype = ("arithmetic", "rows", "tiles")[seed % 3], ("bfloat16", "float32")[seed // 6]
    weights = random_side(rng, "w", form, (40, 512), spelling, dtype, has_nan=spelling != "arithmetic")
    assert ", true>(" in check_product(random_halves(rng, "x", (1, 512), "bfloat16"), weights, "sm_80").source()


@pytest.mark.parametrize(
    "dtype", ["bfloat16", pytest.param("float16", marks=slow), pytest.param("float32", marks=slow)]
)
@pytest.mark.parametrize("form", ["mxfp4", pytest.param("nvfp4", marks=slow)])
def test_every_code_with_every_scale(form, dtype):
    _, scale_type, block = FORMATS[form]
    q, s = te.placeholder((256, block // 2), "uint8", "q"), te.placeholder((256, 1), scale_type, "s")
    codes, scales = np.tile(np.arange(block, dtype=np.uint8) % 16, (256, 1)), np.arange(256, dtype=np.uint8)[:, None]
    inputs = {"q": codes[:, ::2] + 16 * codes[:, 1::2], "s": scales.view(getattr(ml_dtypes, scale_type, scale_type))}
    (got,) = (
        ls.build(te.function([q, s, ops.dequantize_blocks(q, s, dtype)]), "sm_80", device="sim").run(inputs).values()
    )
    factors = scales.view(ml_dtypes.float8_e8m0fnu if form == "mxfp4" else ml_dtypes.float8_e4m3fn).astype(np.float32)
    with np.errstate(over="ignore"):
        want = (codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * factors).astype(got.dtype).astype(np.float32)
    np.testing.assert_array_equal(got.astype(np.float32), want)
    assert (np.signbit(got.astype(np.float32)) == np.signbit(want))[~np.isnan(want)].all()


@pytest.mark.parametrize("wrong", ["table", "scale"])
def test_a_near_miss_is_not_taken_for_mxfp4(wrong):
    q, s = te.placeholder((64, 128), "uint8", "q"), te.placeholder((64, 8), "uint8", "s")
    codes = ops.dequantize_blocks(q, te.compute(s.shape, lambda i, j: te.const(127, "uint8")))

    def element(i, k):
        value = te.minimum(codes[i, k], 5) if wrong == "table" else codes[i, k]
        return value * te.exp2(s[i, k // 32].astype("float32") - (127.5 if wrong == "scale" else 127))

    x = te.compute((64, 256), element, "x")
    assert "mxfp4" not in ls.apply_default_schedule(te.function([q, s, ops.dense(x, x)]), "sm_100a").explain()


def test_wrong_scales_are_refused():
    q = te.placeholder((130, 64), "uint8", "q")
    with pytest.raises(ls.Error, match=r"must have the shape \(1024,\)"):
        ops.dequantize_blocks(q, te.placeholder((520,), "uint8", "s"))
    with pytest.raises(ls.Error, match="must be fp8 and uint8"):
        ops.dequantize_blocks(q, te.placeholder((130, 4), "float16", "s"))


@slow
@pytest.mark.parametrize("target", ["sm_100a", "sm_103a", "sm_120a"])
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("rows", [16, 1000, 8192])
def test_nothing_spills_at_full_size(target, form, rows):
    schedule = ls.apply_default_schedule(full_size_product(form, rows), target)
    assert f"on {form} tensor cores" in schedule.explain() and "repack" not in schedule.explain()
    for compiled in compile_schedule(schedule).values():
        assert not compiled.resources.spill_bytes and "warning" not in compiled.log
