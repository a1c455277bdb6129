import pytest
from generators.random_attention import check


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 80))])
def test_a_random_attention_matches_numpy(seed, device):
    check(seed, device)
