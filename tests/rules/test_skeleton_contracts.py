"""A skeleton refuses to compile with a hook that it cannot call, or with less shared memory than it lays out."""

import re

import pytest
from attention_cases import attention, shapes

import lightsched as ls
from bench.workloads.products import Int4Gemm
from lightsched import ops, te
from lightsched.runtime.compiler import CompileError, run_nvrtc


def dense():
    x, w = te.placeholder((4096, 4096), "float16", "x"), te.placeholder((4096, 4096), "float16", "w")
    return te.function([x, w, ops.dense(x, w)])


def causal():
    return attention(shapes(1024, 1024, 64, batch=8, heads=8), is_causal=True)


def packed():
    return Int4Gemm("prefill", 16, 4096, 4096).module()


def refusal(module, gpu, pattern, replacement):
    schedule = ls.apply_default_schedule(module(), gpu)
    source, count = re.subn(pattern, replacement, schedule.source())
    assert count
    with pytest.raises(CompileError) as error:
        run_nvrtc(source, {"a100": "sm_80", "h100": "sm_90a"}[gpu])
    return str(error.value)


@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize("module", [dense, causal, packed])
def test_a_layout_is_held_against_the_planned_size(module, gpu):
    message = refusal(module, gpu, r"int SHARED_BYTES = (\d+)", r"int SHARED_BYTES = \1 - 256")
    assert "static assertion failed" in message and re.search("(SHARED|PLANNED)_BYTES", message)


@pytest.mark.parametrize(
    ("module", "gpu", "hook"),
    [(dense, "h100", "coordinates"), (dense, "h100", "result"), (dense, "a100", "locate"), (causal, "a100", "visible")],
)
def test_a_hook_with_other_parameters_is_named(module, gpu, hook):
    assert f"the Problem needs the hook {hook}: " in refusal(module, gpu, rf"(LS_DEVICE \S.* {hook}\()", r"\1char*, ")


def test_flags_are_bool_and_defaults_are_left_out():
    source = ls.apply_default_schedule(dense(), "h100").source(headers="include")
    assert "bool STORES_BY_TMA = true;" in source
    assert not re.search("HAS_SLICES|HAS_WHOLE_TILES|ROW_GROUPS|LAST_K_BLOCKS", source)
