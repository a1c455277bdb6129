"""Attention's tcgen05 kernel: on the simulator in each order of the warps, and its machine code at full size."""

import functools

import numpy as np
import pytest
from attention_cases import assert_loop_attends, attention, attention_of, exact, normal, paged, paged_inputs, shapes
from kernel_cases import choices_of
from persistent_cases import loop_around
from support import compile_schedule, disassemble, machine_code

import lightsched as ls
from bench.workloads.catalogue import WORKLOADS
from lightsched import te
from lightsched.ir.expr import ONE
from lightsched.rules.attention.tcgen05 import TILES, Tcgen05
from lightsched.rules.common.ranking import PassedOver
from lightsched.tools.check import check as check_sampled
from lightsched.tools.inputs import random_inputs
from lightsched.tools.profile import profile

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
DEEP, LONG, SHORT = TILES


@pytest.fixture
def check(device, monkeypatch):
    return functools.partial(assert_loop_attends, device, monkeypatch, Tcgen05(), "sm_100a")


@pytest.mark.parametrize(
    ("head", "value_head", "dtype", "tile", "keys"),
    [
        (64, 64, "float16", DEEP, 200),
        slow(128, 128, "bfloat16", LONG, 500),
        slow(128, 64, "float16", SHORT, 300),
        slow(64, 128, "bfloat16", LONG, 100),
        slow(64, 64, "float16", SHORT, 64),
    ],
)
def test_a_block_takes_several_work_tiles(head, value_head, dtype, tile, keys, check):
    sizes = shapes(530, keys, head, value_head)
    inputs = normal(sizes, dtype)
    check(attention(sizes, dtype), inputs, exact(**inputs), orders=(0, 1, 2), tile=tile)


@pytest.mark.parametrize("step", [3.0, slow(4.8), slow(5.0), slow(200.0)])
def test_a_maximum_that_climbs(step, check):
    """By `step` in each KV tile, for some rows. From 4.85 on, every tile rescales; below, the maximum stays behind."""
    sizes = shapes(140, 500)
    inputs = normal(sizes)
    inputs["q"] /= 64
    inputs["q"][..., 0], inputs["k"][..., 0] = 8 * (np.arange(140) % 37 == 5), np.arange(500) // 128 * step
    check(attention(sizes), inputs, exact(**inputs), orders=(0, 1), tile=LONG)


@pytest.mark.slow
def test_a_causal_mask_with_grouped_heads(check):
    sizes = shapes(300, 300, 128, heads=2, kv_heads=1)
    inputs = normal(sizes)
    want = exact(**inputs, is_causal=True)
    assert check(attention(sizes, is_causal=True), inputs, want, orders=(0, 1, 2), tile=LONG).skips_keys


@pytest.mark.parametrize("page", [slow(128), slow(64)])
def test_pages_come_by_tma_and_their_unused_slots_are_cleared(page, check):
    layout = (70, 2, 1, 64, page, 3)
    check(paged(3, *layout), *paged_inputs([0, 75, 3 * page - 7], *layout), orders=(0, 2))


@pytest.mark.slow
def test_few_tiles_split_their_keys(check):
    sizes = shapes(140, 2100)
    inputs = normal(sizes)
    assert check(attention(sizes), inputs, exact(**inputs), sms=4).splits is not ONE


@pytest.mark.slow
@pytest.mark.parametrize("keys", [0, 1, 129])
def test_symbolic_sizes(keys, check):
    inputs, module = normal(shapes(300, keys)), attention(shapes(te.var("n"), te.var("m")))
    check(module, inputs, exact(**inputs), orders=(0, 1), dims={"n": 300, "m": keys}, tile=LONG)


def llama(queries, keys, head=128, **options):
    return attention(shapes(queries, keys, head, batch=2, heads=32, kv_heads=8), **options)


@pytest.mark.parametrize(
    ("module", "reason"),
    [(lambda: llama(1, 4096), "so few rows"), (lambda: llama(1024, 1024, 256), "heads of 64 and 128")],
)
def test_what_stays_on_mma_sync_says_why(module, reason):
    schedule = ls.apply_default_schedule(module(), "b200")
    assert attention_of(schedule).loop == "mma.sync"
    assert [reason in " ".join(each.notes()) for each in choices_of(schedule, PassedOver)] == [True]


def test_the_target_sm_100_is_the_way_back():
    schedule = ls.apply_default_schedule(llama(4096, 4096), "sm_100")
    assert attention_of(schedule).loop == "mma.sync" and "tcgen05.mma" not in schedule.source()


@pytest.mark.parametrize("length", [4096, 32768])
def test_the_model_promises_no_more_than_flashattention_4_reaches(length):
    (launch,) = ls.apply_default_schedule(llama(length, length), "b200").functions[0].launches
    assert 1000e12 < 2 * 32 * length**2 * 4 * 128 / launch.launch.model.seconds({}) < 1613e12


ROWS = ("prefill", "causal", "vit", "documents", "buckets", "sinks", "merged", "masked", "biased")
FULL_SIZE = {each.name: each.module for each in WORKLOADS if each.name.removeprefix("attention_") in ROWS} | {
    "head 64": lambda: llama(4096, 4096, 64, is_causal=True),
    "symbolic": lambda: llama(te.var("n"), te.var("n"), is_causal=True),
    "symbolic, split": lambda: llama(te.var("n"), te.var("m")),
    "bool mask": lambda: llama(2000, te.var("m"), mask=((2, 1, 2000, te.var("m")), "bool")),
    "added mask": lambda: llama(2048, 2048, mask=((2, 1, 2048, 2048), "float16")),
    "paged": lambda: paged(8, 512, 32, 8, 128, 128, 64),
}


@pytest.mark.parametrize("case", [case if case == "attention_causal" else slow(case) for case in FULL_SIZE])
def test_nothing_spills_and_ptxas_has_no_complaint(case):
    compiled = compile_schedule(schedule := ls.apply_default_schedule(FULL_SIZE[case](), "b200"))
    kernels = {name: sass for name, sass in machine_code(schedule).items() if "STTM" in sass}
    assert kernels
    for name, sass in kernels.items():
        assert "UTCHMMA tmem[" in sass and "FFMA2" in sass, "the weights are in tensor memory, and come in pairs"
        assert "(C75" not in compiled[name].log and compiled[name].resources.stack_bytes == 0


def instructions_per_mma(sass):
    """Of the loop around the first product whose A is in tensor memory. Others come before and after that loop."""
    lines = sass.splitlines()
    places = [i for i, line in enumerate(lines) if "UTCHMMA" in line]
    anchor = [i for i in places if "UTCHMMA tmem[" in lines[i]][:1]
    loop = loop_around("UTCHMMA", "\n".join(x for i, x in enumerate(lines) if i not in places or i in anchor))
    first, last = lines.index(loop[0]), lines.index(loop[-1])
    mmas = sum(first <= i <= last for i in places)
    return (len(loop) - 1 + mmas) / mmas


@pytest.mark.slow
def test_the_issuing_loop_is_no_longer_than_tritons():
    triton = pytest.importorskip("triton", "3.9")
    import triton.language as tl
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    @triton.jit
    def specialised(q, k, v, out, keys):
        queries, sums = q.load([0, 0]), tl.zeros((128, 128), tl.float32)
        peak, total = tl.full((128,), -float("inf"), tl.float32), tl.zeros((128,), tl.float32)
        for start in tl.range(0, keys, 128, warp_specialize=True):
            scores = tl.dot(queries, k.load([start, 0]).T)
            most = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - most[:, None]), tl.exp2(peak - most)
            peak, total = most, total * decay + tl.sum(weights, 1)
            sums = tl.dot(weights.to(tl.float16), v.load([start, 0]), sums * decay[:, None])
        out.store([0, 0], (sums / total[:, None]).to(tl.float16))

    signature = dict.fromkeys(["q", "k", "v", "out"], "tensordesc<fp16[128, 128]>") | {"keys": "i32"}
    kernel = triton.compile(ASTSource(specialised, signature), GPUTarget("cuda", 100, 32), {"num_stages": 2})
    theirs = instructions_per_mma(disassemble(kernel.asm["cubin"]))
    for case in "attention_prefill", "attention_causal":
        (sass,) = machine_code(ls.apply_default_schedule(FULL_SIZE[case](), "b200")).values()
        assert instructions_per_mma(sass) <= theirs


@pytest.mark.slow
def test_the_profiler_and_the_sampled_check_cover_it():
    module = llama(1024, 1024, is_causal=True)
    schedule, inputs = ls.apply_default_schedule(module, "b200"), random_inputs(module.function(), {}, 0)
    assert attention_of(schedule).loop == "tcgen05"
    (record,) = profile(schedule, inputs, blocks=2)
    assert record["main_loop_bank_conflicts"] == 0 and record["blocks_per_sm"] == 1
    assert check_sampled(schedule, inputs, "sim", blocks=2).passed
