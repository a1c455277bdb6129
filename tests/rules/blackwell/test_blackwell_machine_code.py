"""Full-size tcgen05 kernels: their SASS, ptxas's report, and what the profiler and the sampled check say."""

import pytest
from kernel_cases import gemm_of
from persistent_cases import FULL_SIZE, convolution, dense, loop_around
from support import compile_schedule, disassemble, machine_code

import lightsched as ls
from lightsched.tools.check import check
from lightsched.tools.inputs import random_inputs
from lightsched.tools.profile import profile


@pytest.mark.parametrize("case", [pytest.param(c, marks=() if c == "GELU" else pytest.mark.slow) for c in FULL_SIZE])
def test_nothing_spills_and_ptxas_has_no_complaint(case):
    schedule = ls.apply_default_schedule(FULL_SIZE[case](), "b200")
    compiled = compile_schedule(schedule)
    kernels = {name: sass for name, sass in machine_code(schedule).items() if "UTCHMMA" in sass}
    assert kernels
    for name, sass in kernels.items():
        assert "(C75" not in compiled[name].log and "UTMALDG" in sass and "USETMAXREG" in sass
        assert (compiled[name].resources.registers, compiled[name].resources.stack_bytes) == (168, 0)


@pytest.mark.slow
def test_a_producer_that_copies_many_small_pieces_does_not_spill():
    stem = convolution((32, 224, 224, 3), (7, 7, 3, 64), stride=2, padding=3, layout="NHWC", kernel_layout="HWIO")
    schedule = ls.apply_default_schedule(stem, "b200")
    assert gemm_of(schedule).loop == "tcgen05" and gemm_of(schedule).transfers.a.copy_bytes == 8
    assert not any(each.resources.spill_bytes for each in compile_schedule(schedule).values())


@pytest.mark.slow
def test_the_issuing_loop_is_no_longer_than_tritons():
    triton = pytest.importorskip("triton", "3.9")
    import triton.language as tl
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    @triton.jit
    def specialised(x, w, y, depth):
        sums = tl.zeros((128, 256), tl.float32)
        for start in tl.range(0, depth, 64, warp_specialize=True):
            sums = tl.dot(x.load([0, start]), w.load([0, start]).T, sums)
        y.store([0, 0], sums.to(tl.float16))

    boxes = {"x": "128, 64", "w": "256, 64", "y": "128, 256"}
    signature = {name: f"tensordesc<fp16[{box}]>" for name, box in boxes.items()} | {"depth": "i32"}
    kernel = triton.compile(ASTSource(specialised, signature), GPUTarget("cuda", 100, 32), {"num_stages": 4})
    theirs = len(loop_around("UTCHMMA", disassemble(kernel.asm["cubin"])))
    for module in dense(4096, 4096, 4096), dense(128, 28672, 4096), dense(16, 14336, 4096):
        (sass,) = machine_code(ls.apply_default_schedule(module, "b200")).values()
        assert len(loop_around("UTCHMMA", sass)) <= theirs


@pytest.mark.slow
@pytest.mark.parametrize(
    "module",
    [
        dense(2048, 2040, 520),
        dense(16, 14336, 512),
        convolution((32, 24, 24, 56), (3, 3, 56, 128), padding=1, layout="NHWC", kernel_layout="HWIO"),
    ],
    ids=["paired", "swapped", "by cp.async"],
)
def test_the_profiler_and_the_sampled_check_cover_tcgen05(module):
    schedule, inputs = ls.apply_default_schedule(module, "b200"), random_inputs(module.function(), {}, 0)
    assert gemm_of(schedule).loop == "tcgen05"
    (record,) = profile(schedule, inputs, blocks=2)
    assert record["bank_conflicts"] == 0 and record["blocks_per_sm"] == 1
    assert 0.8 < record["mma_executed_over_needed"] < 1.3
    assert check(schedule, inputs, "sim", blocks=3).passed
