"""The last wave's tiles, split along K: exact against NumPy, in any order of the blocks, at any size."""

import functools

import attrs
import numpy as np
import pytest
from kernel_cases import free_launches, gemm_of, labels_of

import lightsched as ls
from lightsched import ops, simulator, te
from lightsched.ir import dtypes
from lightsched.kernels.gemm.mma_sync import MmaTile
from lightsched.kernels.gemm.tcgen05 import Tcgen05Tile
from lightsched.kernels.gemm.wgmma import WgmmaTile
from lightsched.rules import Fallback, Matmul
from lightsched.rules.matmul.tcgen05 import TCGEN05_TILES

TILES = (
    MmaTile(32, 32, 64, 16, 16),
    WgmmaTile(64, 64, ping_pong=True),
    MmaTile(16, 64, 128, 16, 16),
    WgmmaTile(128, 64, cluster_n=2),
    MmaTile(64, 64, 64, 32, 32),
    WgmmaTile(64, 64, ping_pong=True, cluster_m=2),
    WgmmaTile(128, 64),
)
# Each with what NumPy makes of the sums, a bias and a residual.
EPILOGUES = (
    (lambda y, v, e: ops.relu(y + v) + e, lambda y, v, e: np.maximum(y + v, 0) + e),
    (lambda y, v, e: ops.flip(y, 1) - e, lambda y, v, e: y[:, ::-1] - e),
    (
        lambda y, v, e: ops.pad(y + v, [(0, 0), (1, 2), (0, 8)], 3),
        lambda y, v, e: np.pad(y + v, [(0, 0), (1, 2), (0, 8)], constant_values=3),
    ),
)


def slow_tensor_cores(arch, sms):
    """Any idle SM is then worth a split."""
    target = free_launches(arch, sms)
    return attrs.evolve(target, tensor_flops=target.tensor_flops / 100)


def random_case(seed, device, tiles=TILES):
    """Runs one random product, and returns which kinds of split its calls made."""
    random, tile = np.random.default_rng(seed), tiles[seed % len(tiles)]
    arch, is_symbolic = {MmaTile: "sm_80", WgmmaTile: "sm_90a", Tcgen05Tile: "sm_100a"}[type(tile)], seed % 3 == 0
    dtype, total = ("float16", "float32") if arch == "sm_90a" or seed % 4 else ("int8", "int32")
    target = slow_tensor_cores(arch, sms=int(random.choice([4, 6, 8])))
    columns = int(random.integers(4, tile.block_n // 3)) * 8 - (seed % 5 == 4) * int(random.integers(8))
    depth, batch = 16 * int(random.integers(33, 60)), int(random.integers(1, 3))
    counts = random.integers(2, 3 * tile.block_m, 3 if is_symbolic else 1).tolist()
    rows = te.var("m") if is_symbolic else counts[0]
    build, expect = EPILOGUES[random.integers(len(EPILOGUES))]

    def shapes(rows):
        return {"a": (batch, rows, depth), "b": (batch, columns, depth), "v": (columns,), "e": (batch, rows, columns)}

    types = {"a": dtype, "b": dtype, "v": total, "e": total}
    a, b, v, e = (te.placeholder(shape, types[name], name) for name, shape in shapes(rows).items())
    module = te.function({"a": a, "b": b, "v": v, "e": e, "out": build(ops.matmul(a, b, False, True, total), v, e)})
    schedule = ls.apply_default_schedule(module, target, rules=[Matmul(_tiles=(tile,)), Fallback()])
    kinds = set()
    for count in counts:
        values = {name: random.integers(-3, 4, shape) for name, shape in shapes(count).items()}
        inputs = {name: value.astype(dtypes.to_numpy(types[name])) for name, value in values.items()}
        want = expect(values["a"] @ values["b"].transpose(0, 2, 1), values["v"], values["e"])
        dims = {"m": count} if is_symbolic else {}
        got = ls.compile_and_run(schedule, inputs, device=device)["out"]
        np.testing.assert_array_equal(got, want, f"seed {seed}\n{schedule.explain(dims)}")
        if "finish" in labels_of(schedule, dims):
            gemm = gemm_of(schedule, dims)
            kinds.add((gemm.loop, "symbolic" if gemm.splits is None else "mixed" if gemm.has_whole_tiles else "all"))
    return kinds


def test_random_products_reach_every_kind_of_split(device):
    kinds = set().union(*(random_case(seed, device) for seed in (0, 1, 2, 3, 4, 13)))
    assert kinds == {(loop, kind) for loop in ("mma.sync", "wgmma") for kind in ("symbolic", "mixed", "all")}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5, 150))
def test_more_random_products(seed, device):
    random_case(seed, device)


@pytest.mark.parametrize("seed", [9, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 54))])
def test_random_products_by_tcgen05(seed, device):
    random_case(seed, device, TCGEN05_TILES)


@pytest.mark.parametrize("tile", TILES[:2], ids=["mma.sync", "wgmma"])
def test_the_bits_do_not_depend_on_the_order_of_the_blocks(tile, monkeypatch):
    a, b = (
        te.placeholder((tile.block_m + 8, 520), "float16", "a"),
        te.placeholder((2 * tile.block_n + 8, 520), "float16", "b"),
    )
    module = te.function({"a": a, "b": b, "out": ops.dense(a, b, out_dtype="float32")})
    schedule = ls.apply_default_schedule(module, slow_tensor_cores("sm_90a", 5), rules=[Matmul(_tiles=(tile,))])
    assert labels_of(schedule) == ["matmul", "finish"] and gemm_of(schedule).has_whole_tiles
    random = np.random.default_rng(0)
    inputs = {
        each.name: random.normal(size=[n.value for n in each.input.shape]).astype(np.float16)
        for each in module.function().parameters[:2]
    }
    results = []
    for order in range(3):
        with monkeypatch.context() as patch:
            patch.setattr(simulator, "launch", functools.partial(simulator.launch, order=order))
            results.append(ls.compile_and_run(schedule, inputs, device="sim")["out"].tobytes())
    assert len(set(results)) == 1


def dense(rows, columns, depth):
    x, w = te.placeholder((rows, depth), "bfloat16", "x"), te.placeholder((columns, depth), "bfloat16", "w")
    return te.function([x, w, ops.dense(x, w)])


@pytest.mark.parametrize("target", ["a100", "h100"])
def test_partial_sums_stay_small_at_any_row_count(target):
    schedule = ls.apply_default_schedule(dense(te.var("m"), 4096, 14336), target)
    sizes = [schedule.workspace_bytes({"m": rows}) for rows in (*range(0, 3000, 37), 10**5, 10**5 + 700, 2**31 - 1)]
    assert 0 < max(sizes) <= 4 * schedule.target.sms * 128 * 256 * 4


def test_split_k_can_be_turned_off():
    module = dense(128, 128, 32768)
    assert labels_of(ls.apply_default_schedule(module, "a100")) == ["matmul", "finish"]
    assert labels_of(ls.apply_default_schedule(module, "a100", rules=[Matmul(split_k=False)])) == ["matmul"]
    with pytest.raises(ls.Error, match="split_k must be True or False, not 2"):
        Matmul(split_k=2)
