"""Full-size tcgen05 kernels: their SASS, ptxas's report, and what the profiler and the sampled check say."""

import pytest
from generators.random_microscaled import full_size_product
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
    ("form", "codes", "scales", "count", "excess"),
    [("mxfp8", "fp8e4nv", "u8", 4, 0), ("mxfp4", "u8", "u8", 8, 0), ("nvfp4", "u8", "fp8e4nv", 16, 4)],
)
def test_the_scaled_issuing_loop_against_tritons(form, codes, scales, count, excess):
    triton = pytest.importorskip("triton", "3.9")
    import triton.language as tl
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    @triton.jit
    def specialised(x, p, w, q, y, steps, name: tl.constexpr, tiles: tl.constexpr):
        sums = tl.zeros((128, 256), tl.float32)
        for step in tl.range(0, steps, warp_specialize=True):
            of_x = p.load([0, 0, step * tiles, 0, 0]).reshape(1, tiles, 32, 4, 4).trans(0, 3, 2, 1, 4)
            of_w = q.load([0, 0, step * tiles, 0, 0]).reshape(2, tiles, 32, 4, 4).trans(0, 3, 2, 1, 4)
            left, right = x.load([0, step * 128]), w.load([0, step * 128]).T
            sums = tl.dot_scaled(
                left, of_x.reshape(128, 4 * tiles), name, right, of_w.reshape(256, 4 * tiles), name, sums
            )
        y.store([0, 0], sums.to(tl.float16))

    def per_k_tile(sass):
        opcode = "UTCQMMA" if form == "mxfp8" else "UTCOMMA"
        loop = loop_around(opcode, sass)
        return 4 * len(loop) / sum(opcode in line for line in loop)

    boxes = {"x": f"{codes}[128, 128]", "p": f"{scales}[1, 1, {count // 4}, 2, 256]"}
    boxes |= {"w": f"{codes}[256, 128]", "q": f"{scales}[1, 2, {count // 4}, 2, 256]", "y": "fp16[128, 256]"}
    constants = {"name": "e4m3" if form == "mxfp8" else "e2m1", "tiles": count // 4}
    signature = {name: f"tensordesc<{box}>" for name, box in boxes.items()} | {"steps": "i32"}
    source = ASTSource(specialised, signature | dict.fromkeys(constants, "constexpr"), constants)
    theirs = per_k_tile(disassemble(triton.compile(source, GPUTarget("cuda", 100, 32), {"num_stages": 3}).asm["cubin"]))
    for rows in 16, 8192:
        (sass,) = machine_code(ls.apply_default_schedule(full_size_product(form, rows), "b200")).values()
        assert per_k_tile(sass) <= theirs + excess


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
