import pytest
from generators.random_attention_forms import check
from support import machine_code

import lightsched as ls
from bench.static.sass import read_listing
from bench.workloads.catalogue import WORKLOADS


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 80))])
def test_a_random_form_of_attention_matches_numpy(seed, device):
    check(seed, device)


def instructions_per_mma(name, gpu):
    (workload,) = [each for each in WORKLOADS if each.name == name]
    (listing,) = machine_code(ls.apply_default_schedule(workload.module(), gpu)).values()
    (kernel,) = read_listing(listing).values()
    return kernel.instructions_per_mma


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention_sinks", "attention_merged"])
def test_sinks_and_a_logsumexp_cost_the_main_loop_next_to_nothing(name):
    assert instructions_per_mma(name, "a100") <= 1.05 * instructions_per_mma("attention_prefill", "a100")
