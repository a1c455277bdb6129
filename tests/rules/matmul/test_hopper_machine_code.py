"""Full-size wgmma kernels: their SASS, ptxas's report, and what the profiler and the sampled check say."""

import re

import pytest
from instruction_limits import for_this_nvrtc
from kernel_cases import gemm_of
from persistent_cases import FULL_SIZE, convolution, dense, loop_around
from support import compile_schedule, machine_code, one_in

import lightsched as ls
from lightsched.kernels.gemm.wgmma import WgmmaTile
from lightsched.tools.check import check
from lightsched.tools.inputs import random_inputs
from lightsched.tools.profile import profile


@pytest.mark.parametrize("case", one_in(4, FULL_SIZE))
def test_wgmmas_are_pipelined_and_nothing_spills(case):
    schedule = ls.apply_default_schedule(FULL_SIZE[case](), "h100")
    compiled = compile_schedule(schedule)
    kernels = {name: sass for name, sass in machine_code(schedule).items() if "HGMMA" in sass}
    assert kernels
    for name, sass in kernels.items():
        assert "(C75" not in compiled[name].log and "UTMALDG" in sass
        # With fewer registers at launch, setmaxnreg would wait for ever. A stack would mean a copied tensor map.
        assert (compiled[name].resources.registers, compiled[name].resources.stack_bytes) == (168, 0)
        loop = loop_around("HGMMA", sass)
        assert re.findall(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", "".join(loop)) == ["0x1"]
        assert len(loop) <= for_this_nvrtc(32 + 6 * sum("HGMMA" in line for line in loop))
        assert "MEMBAR.ALL.GPU" not in sass


def test_a_large_product_takes_every_step_that_is_reported_to_pay():
    schedule = ls.apply_default_schedule(FULL_SIZE["NT"](), "h100")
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
