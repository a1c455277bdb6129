"""Full-size attention kernels: their SASS, and what the profiler and the sampled check say."""

import re

import pytest
from attention_cases import attention, paged, paged_inputs, shapes, with_sms
from instruction_limits import for_this_nvrtc
from support import compile_schedule, machine_code, slow

import lightsched as ls
from bench.static.sass import read_listing
from lightsched import te
from lightsched.tools.check import check
from lightsched.tools.inputs import random_inputs
from lightsched.tools.profile import profile


def llama(queries, keys, head=128, **options):
    return attention(shapes(queries, keys, head, batch=2, heads=32, kv_heads=8), **options)


def masked_head_of_256(dtype):
    queries, keys = te.var("n"), te.var("m")
    return attention(shapes(queries, keys, 256, batch=2, heads=8), mask=((2, 1, queries, keys), dtype))


CASES = {
    "causal": lambda: llama(4096, 4096, is_causal=True),
    "symbolic": lambda: llama(te.var("n"), te.var("n"), is_causal=True),
    "mask": lambda: llama(2048, 2048, mask=((2, 1, 2048, 2048), "float16")),
    "ViT": lambda: attention(shapes(197, 197, batch=64, heads=12)),
    "head 256": lambda: llama(4096, 4096, 256, is_causal=True),
    "head 256, bool mask": lambda: masked_head_of_256("bool"),
    "head 256, added mask": lambda: masked_head_of_256("float16"),
    "paged decoding": lambda: paged(8, 1, 32, 8, 128, 16, 512),
}


@pytest.mark.parametrize(("head", "limit"), [(128, 3.6), slow(64, 5.0)])
def test_the_mma_sync_loop_is_dense(head, limit):
    (sass,) = machine_code(ls.apply_default_schedule(llama(4096, 4096, head), "a100")).values()
    (kernel,) = read_listing(sass).values()
    assert kernel.instructions_per_mma <= for_this_nvrtc(limit) and not kernel.spills
    assert (kernel.load_bits, kernel.store_bits) == ([128], [128]) and not kernel.main_loop.matching("STS")


def test_the_softmax_overlaps_the_second_wgmma():
    schedule = ls.apply_default_schedule(CASES["causal"](), "h100")
    (compiled,), (sass,) = compile_schedule(schedule).values(), machine_code(schedule).values()
    assert "(C75" not in compiled.log and (compiled.resources.registers, compiled.resources.stack_bytes) == (168, 0)
    assert "UTMALDG" in sass and re.search(r"HGMMA\S+ R\d+, R\d+, gdesc", sass), "the weights come from registers"
    between = re.search(r"DEPBAR\.LE gsb0, 0x1(.*?)DEPBAR\.LE gsb0, 0x0", sass, re.DOTALL)[1]
    assert between.count("MUFU.EX2") >= 64


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize("case", CASES)
def test_nothing_spills(case, gpu):
    for compiled in compile_schedule(ls.apply_default_schedule(CASES[case](), gpu)).values():
        assert "(C75" not in compiled.log and compiled.resources.spill_bytes == 0


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_a_causal_square_skips_nearly_half(arch):
    module = attention(shapes(2048, 2048), is_causal=True)
    schedule = ls.apply_default_schedule(module, with_sms(arch, 16))
    (record,) = profile(schedule, random_inputs(module.function(), {}, 0), blocks=16)
    assert record["sampled_blocks"] == record["blocks"]
    assert 0.5 < record["mma_executed_over_needed"] <= 0.55 and record["main_loop_bank_conflicts"] == 0


def test_a_length_in_data_skips_the_rest_of_a_cache():
    layout = (16, 1, 1, 32, 16, 24)
    schedule = ls.apply_default_schedule(paged(1, *layout), "sm_80")
    (record,) = profile(schedule, paged_inputs([100], *layout)[0])
    assert record["mma_executed_over_needed"] == pytest.approx(128 / 384)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_the_sampled_check_covers_attention(gpu):
    module = attention(shapes(1024, 1024, heads=32, kv_heads=8), is_causal=True)
    assert check(
        ls.apply_default_schedule(module, gpu), random_inputs(module.function(), {}, 0), "sim", blocks=3
    ).passed
