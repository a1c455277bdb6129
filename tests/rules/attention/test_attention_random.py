import pytest
from generators.random_attention import check
from support import seeded


@pytest.mark.parametrize("seed", seeded(6, 80))
def test_a_random_attention_matches_numpy(seed, device):
    check(seed, device)
