import pytest
from generators.random_blocks import FORMATS, check_blocks
from kernel_cases import gemm_of

import lightsched as ls
from lightsched import ops, te


@pytest.mark.parametrize("seed", [0, 4, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3, *range(5, 36)))])
def test_random_blocks(seed, device):
    check_blocks(seed, device)


@pytest.mark.parametrize(
    ("name", "target", "constants"),
    [("q4_0", "a100", None), ("q4_0", "h100", ["blocks"]), ("q4_1", "h100", None), ("q8_0", "a100", None)],
)
def test_few_rows_read_the_blocks_as_they_lie(name, target, constants):
    x, w = te.placeholder((16, 4096), "float16", "x"), te.placeholder((4096, 4096), "float16", "w")
    dense = ls.apply_default_schedule(te.function([x, w, ops.dense(x, w)]), target)
    schedule = ls.apply_default_schedule(FORMATS[name].module(16, 4096, 4096), target, constants=constants)
    assert gemm_of(schedule).config.loads.blocks.pitch == FORMATS[name].pitch
    assert not schedule.functions[0].setup and schedule.workspace_bytes() < 2**21
    packed, plain = (sum(launch["modelled_us"] for launch in each.report()) for each in (schedule, dense))
    assert packed < plain
