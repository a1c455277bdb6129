"""Attention's wgmma kernel on the simulator: ragged edges, more work tiles than blocks, and each order of the warps."""

import functools

import numpy as np
import pytest
from attention_cases import (
    assert_loop_attends,
    attention,
    attention_of,
    exact,
    normal,
    paged,
    paged_inputs,
    shapes,
)
from kernel_cases import choices_of
from support import slow

import lightsched as ls
from lightsched import te
from lightsched.ir.expr import ONE
from lightsched.kernels.attention.wgmma import WgmmaAttentionTile
from lightsched.rules.attention.wgmma import Wgmma
from lightsched.rules.common.ranking import PassedOver


@pytest.fixture
def check(device, monkeypatch):
    return functools.partial(assert_loop_attends, device, monkeypatch, Wgmma(), "sm_90a")


@pytest.mark.parametrize(
    ("head", "value_head", "dtype", "block_n"),
    [
        (40, 40, "float16", 128),
        slow(128, 128, "bfloat16", 128),
        slow(192, 128, "float16", 64),
        slow(160, 160, "bfloat16", 64),
        slow(256, 256, "float16", 64),
    ],
)
def test_a_block_takes_several_work_tiles(head, value_head, dtype, block_n, check):
    sizes = shapes(150, 370, head, value_head)
    inputs = normal(sizes, dtype)
    assert check(attention(sizes, dtype), inputs, exact(**inputs), orders=(0, 1, 2)).config.tile.block_n == block_n


@pytest.mark.slow
@pytest.mark.parametrize("keys", [199, 200])
def test_a_ragged_mask_beside_a_head_of_256(keys, check):
    sizes, symbolic = shapes(70, keys, 256), (te.var("n"), te.var("m") if keys % 2 else keys)
    inputs = normal(sizes) | {"mask": np.random.default_rng(0).random((70, keys)) < 0.7}
    module = attention(shapes(*symbolic, 256), mask=(symbolic, "bool"))
    dims = {"n": 70} | ({"m": keys} if keys % 2 else {})
    tile = WgmmaAttentionTile(64, 2)  # or the kernel for a few rows would need mma.sync
    check(module, inputs, exact(**inputs), orders=(0, 1), dims=dims, tile=tile)


def test_a_causal_mask_with_grouped_heads(check):
    sizes = shapes(140, 200, heads=2, kv_heads=1)
    inputs = normal(sizes)
    assert check(attention(sizes, is_causal=True), inputs, exact(**inputs, is_causal=True), orders=(0, 1)).skips_keys


@pytest.mark.parametrize("page", [128, slow(64)])
def test_pages_come_by_tma_and_their_unused_slots_are_cleared(page, check):
    layout = (40, 2, 1, 64, page, 3)
    check(paged(3, *layout), *paged_inputs([0, 45, 3 * page - 7], *layout), orders=(0, 2))


@pytest.mark.slow
def test_few_tiles_split_their_keys(check):
    sizes = shapes(100, 2100)
    inputs = normal(sizes)
    assert check(attention(sizes), inputs, exact(**inputs), sms=4).splits is not ONE


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (lambda: attention(shapes(1, 4096, heads=32, kv_heads=8)), "so few rows"),
        (lambda: attention(shapes(256, 256), "float32"), "all float16 or all bfloat16"),
        (lambda: paged(2, 128, 2, 1, 64, 16, 32), "the pages of its keys"),
    ],
)
def test_what_stays_on_mma_sync_says_why(module, reason):
    schedule = ls.apply_default_schedule(module(), "sm_90a")
    assert attention_of(schedule).loop == "mma.sync"
    assert [reason in " ".join(each.notes()) for each in choices_of(schedule, PassedOver)] == [True]


def test_the_target_sm_90_is_the_way_back():
    schedule = ls.apply_default_schedule(attention(shapes(4096, 4096, heads=8)), "sm_90")
    assert attention_of(schedule).loop == "mma.sync" and "wgmma.mma_async" not in schedule.source()
