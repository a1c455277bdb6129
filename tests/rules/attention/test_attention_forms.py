import pytest
from generators.random_attention_forms import check


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 80))])
def test_a_random_form_of_attention_matches_numpy(seed, device):
    check(seed, device)
