import itertools

import pytest
from generators.random_recurrences import check_step, module_of, random_style
from support import seeded

import lightsched as ls
from lightsched import ops, te


@pytest.mark.parametrize("seed", seeded(5, 80))
def test_random_steps(seed, device):
    check_step(seed, device)


@pytest.mark.parametrize(("keys_last", "matmul", "delta"), [*itertools.product([False, True], repeat=3)])
def test_a_token_reads_its_state_once_and_writes_it_in_place(keys_last, matmul, delta):
    chosen = {"keys_last": keys_last, "matmul": matmul, "delta": delta, "reads_old": False, "shape": (8, 32, 128, 128)}
    schedule = ls.apply_default_schedule(module_of(random_style(matmul) | chosen), "h100")
    (launch,) = schedule.report()
    assert launch["read_bytes"] + launch["written_bytes"] < 2.1 * 4 * 8 * 32 * 128 * 128
    assert schedule.functions[0].in_place == ("state",)


def test_a_state_that_other_threads_read_is_not_overwritten():
    state, q = te.placeholder((256, 128, 128), name="state"), te.placeholder((256, 1, 128), name="q")
    new = state + ops.transpose(state, (0, 2, 1))
    schedule = ls.apply_default_schedule(te.function([(state, new), q, ops.sum(new * q, -1)]), "h100")
    assert schedule.functions[0].in_place == ()
