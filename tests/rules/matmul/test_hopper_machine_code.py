"""Full-size wgmma kernels: their SASS, ptxas's report, and what the profiler and the sampled check say."""

import re

import pytest
from instruction_limits import for_this_nvrtc
from kernel_cases import gemm_of
from support import compile_schedule, machine_code

import lightsched as ls
from lightsched import ops, te
from lightsched.kernels.gemm.wgmma import WgmmaTile
from lightsched.tools.check import check
from lightsched.tools.inputs import random_inputs
from lightsched.tools.profile import profile


def dense(rows, columns, depth, layout=(False, True), dtype="float16", batch=(), finish=lambda y, e: ops.relu(y)):
    a = te.placeholder((*batch, *((depth, rows) if layout[0] else (rows, depth))), dtype, "a")
    b = te.placeholder((*batch, *((columns, depth) if layout[1] else (depth, columns))), dtype, "b")
    bias, extra = te.placeholder((columns,), dtype, "bias"), te.placeholder((rows, columns), dtype, "extra")
    return te.function([a, b, bias, extra, finish(ops.matmul(a, b, *layout) + bias, extra)])


def convolution(image, weight, convolve=ops.conv2d, **options):
    x, w = te.placeholder(image, "float16", "x"), te.placeholder(weight, "float16", "w")
    return te.function([x, w, ops.relu(convolve(x, w, **options))])


CASES = {
    "NT": lambda: dense(4096, 4096, 4096),
    "NN in bfloat16": lambda: dense(4096, 4096, 4096, (False, False), "bfloat16"),
    "TN": lambda: dense(4096, 4096, 4096, (True, False)),
    "ragged with a residual": lambda: dense(3000, 5000, 1000, finish=lambda y, e: y + e),
    "symbolic rows": lambda: dense(te.var("m"), 4096, 4096, finish=lambda y, e: y + e),
    "GELU": lambda: dense(1024, 3072, 768, finish=lambda y, e: ops.gelu(y)),
    "batched": lambda: dense(512, 512, 128, batch=(64,)),
    "NHWC": lambda: convolution((16, 64, 64, 128), (3, 3, 128, 128), padding=1, layout="NHWC", kernel_layout="HWIO"),
    "NCHW": lambda: convolution((16, 256, 30, 30), (512, 256, 3, 3), padding=1),
    "temporal": lambda: convolution((2, 640, 16, 32, 32), (640, 640, 3, 1, 1), ops.conv3d, padding=(1, 0, 0)),
}


def consumer_loop(sass):
    """The opcodes of the shortest loop that holds all the HGMMAs."""
    lines = [line for line in sass.splitlines() if re.search(r"/\*[0-9a-f]{4}\*/|^\.L_", line)]
    places = [i for i, line in enumerate(lines) if "HGMMA" in line]
    labels = {line.rstrip(":"): i for i, line in enumerate(lines[: places[0]]) if line.startswith(".L_")}
    for end in range(places[-1], len(lines)):
        if (branch := re.search(r"BRA.*(\.L_\w+)", lines[end])) and branch[1] in labels:
            return [line for line in lines[labels[branch[1]] : end + 1] if not line.startswith(".L_")]
    raise AssertionError("the HGMMAs are in no loop")


@pytest.mark.parametrize("case", CASES)
def test_wgmmas_are_pipelined_and_nothing_spills(case):
    schedule = ls.apply_default_schedule(CASES[case](), "h100")
    compiled = compile_schedule(schedule)
    kernels = {name: sass for name, sass in machine_code(schedule).items() if "HGMMA" in sass}
    assert kernels
    for name, sass in kernels.items():
        assert "(C75" not in compiled[name].log and "UTMALDG" in sass
        # With fewer registers at launch, setmaxnreg would wait for ever. A stack would mean a copied tensor map.
        assert (compiled[name].resources.registers, compiled[name].resources.stack_bytes) == (168, 0)
        loop = consumer_loop(sass)
        assert re.findall(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", "".join(loop)) == ["0x1"]
        assert len(loop) <= for_this_nvrtc(32 + 6 * sum("HGMMA" in line for line in loop))
        assert "MEMBAR.ALL.GPU" not in sass


def test_a_large_product_takes_every_step_that_is_reported_to_pay():
    schedule = ls.apply_default_schedule(CASES["NT"](), "h100")
    (launch,), (sass,) = schedule.report(), machine_code(schedule).values()
    config = gemm_of(schedule).config
    assert (config.tile, config.stages) == (WgmmaTile(128, 256, cluster_m=2), 4)
    assert launch["grid"][0] <= 132
    assert all(opcode in sass for opcode in ("HGMMA.64x256x16", "UTMALDG.2D.MULTICAST", "UTMASTG", "USETMAXREG"))
    assert sass.rindex("LDG.E") < sass.index("HGMMA"), "the bias is loaded before the main loop"


@pytest.mark.parametrize(
    "module",
    [
        dense(2000, 2040, 520),
        convolution((8, 24, 24, 64), (3, 3, 64, 128), padding=1, layout="NHWC", kernel_layout="HWIO"),
        convolution((8, 24, 24, 56), (3, 3, 56, 128), padding=1, layout="NHWC", kernel_layout="HWIO"),
    ],
    ids=["by TMA", "by im2col", "by cp.async"],
)
def test_the_profiler_and_the_sampled_check_cover_wgmma(module):
    schedule, inputs = ls.apply_default_schedule(module, "h100"), random_inputs(module.function(), {}, 0)
    assert gemm_of(schedule).loop == "wgmma"
    (record,) = profile(schedule, inputs, blocks=2)
    assert record["bank_conflicts"] == 0 and record["blocks_per_sm"] == 1
    assert 0.8 < record["mma_executed_over_needed"] < 1.3
    assert check(schedule, inputs, "sim", blocks=3).passed
