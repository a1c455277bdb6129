"""Heads beyond 256, whose columns several warps share; and values that are the start of their keys."""

import numpy as np
import pytest
from attention_cases import assert_attends, attention, attention_of, exact, normal, shapes, with_sms
from support import compile_schedule, slow

import lightsched as ls
from lightsched import ops, te
from lightsched.rules.attention import mma_sync, wgmma


def with_tile(module, tile):
    rules = [ls.rules.Attention(_tile=tile), *ls.rules.DEFAULT_RULES]
    return ls.apply_default_schedule(module, with_sms("sm_90a", 2), rules=rules)


def absorbed(batch, heads, slots):
    """MLA's decoding: one token of each sequence, on a cache of 512 latent and 64 rotary elements."""
    q, cache = (te.placeholder((batch, 1, n, 576), "float16", name) for name, n in (("q", heads), ("cache", slots)))
    used = te.placeholder((batch,), "int32", "used")
    latent = te.compute((batch, 1, slots, 512), lambda *i: cache[i], "latent")
    seen = te.compute((batch, 1, 1, slots), lambda b, _, i, j: j < used[b], "seen")
    return te.function([q, cache, used, ops.attention(q, cache, latent, seen)])


@pytest.mark.parametrize(
    "tile", [mma_sync.WIDE_TILES[0], wgmma.WIDE_TILES[1], *map(slow, mma_sync.WIDE_TILES[1:])], ids=str
)
def test_each_tile_takes_the_widest_head(tile, device):
    sizes = shapes(70, 135, 576, 512)
    inputs, schedule = normal(sizes), with_tile(attention(sizes, is_causal=True), tile)
    assert assert_attends(schedule, inputs, exact(**inputs, is_causal=True), device).config.tile == tile


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "dtype", "head", "value_head"),
    [
        ("sm_75", "float16", 512, 512),
        ("sm_86", "bfloat16", 300, 300),
        ("sm_80", "float32", 512, 512),
        ("sm_80", "float16", 576, 24),
        ("sm_90a", "float16", 264, 264),
        ("sm_90a", "bfloat16", 40, 512),
    ],
)
def test_other_wide_heads(arch, dtype, head, value_head, device):
    sizes = shapes(66, 70, head, value_head)
    inputs, schedule = normal(sizes, dtype), ls.apply_default_schedule(attention(sizes, dtype), with_sms(arch, 1))
    assert_attends(schedule, inputs, exact(**inputs), device)


@pytest.mark.parametrize(("heads", "loop"), [(16, "mma.sync"), slow(40, "wgmma")])
@pytest.mark.parametrize(("slots", "sms"), [(200, 1), slow(2100, 8)])
def test_absorbed_decoding_has_one_tile_for_keys_and_values(heads, loop, slots, sms, device):
    inputs = normal({"q": (2, 1, heads, 576), "cache": (2, 1, slots, 576)})
    used = np.array([slots - 21, 0], "int32")
    seen = np.arange(slots) < used[:, None, None, None]
    want = exact(inputs["q"], inputs["cache"], inputs["cache"][..., :512], seen)
    inputs["cache"][~seen[:, :, 0]] = np.nan
    schedule = ls.apply_default_schedule(absorbed(2, heads, slots), with_sms("sm_90a", sms))
    choices = assert_attends(schedule, inputs | {"used": used}, want, device)
    assert (choices.loop, choices.splits.value > 1) == (loop, sms > 1)
    assert "VALUES_ARE_KEYS = true" in schedule.source()


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "dtype"), [("sm_80", "float16"), ("sm_90a", "bfloat16"), ("sm_80", "float32")])
@pytest.mark.parametrize("rotary", [64, 24, 0])
def test_latent_and_rotary_parts_may_lie_in_caches_of_their_own(arch, dtype, rotary, device):
    sizes = {"q": (1, 1, 40, 384 + rotary), "latent": (1, 1, 150, 384), "rotary": (1, 1, 150, rotary or 1)}
    q, latent, rest = (te.placeholder(shape, dtype, name) for name, shape in sizes.items())
    keys = ops.concat([latent, rest], 3) if rotary else latent
    module = te.function([q, latent, rest, ops.attention(q, keys, latent)])
    inputs, schedule = normal(sizes, dtype), ls.apply_default_schedule(module, with_sms(arch, 1))
    whole = np.concatenate([inputs["latent"], inputs["rotary"][..., :rotary]], 3)
    choices = assert_attends(schedule, inputs, exact(inputs["q"], whole, inputs["latent"]), device)
    assert "VALUES_ARE_KEYS = true" in schedule.source() and len(schedule.report()) == 1
    assert choices.transfers[2] == ("TMA" if arch == "sm_90a" else "cp.async of 16 bytes")


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize("case", ["VAE", 16, 128])
def test_nothing_spills(case, gpu):
    module = attention(shapes(16384, 16384, 512)) if case == "VAE" else absorbed(32, case, 8192)
    schedule = ls.apply_default_schedule(module, gpu)
    assert (attention_of(schedule).loop == "wgmma") == (gpu == "h100" and case != 16)
    for compiled in compile_schedule(schedule).values():
        assert "(C75" not in compiled.log and compiled.resources.spill_bytes == 0
