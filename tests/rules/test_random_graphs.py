import pytest
from random_graphs import check_graph


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_is_exact(seed, device):
    assert check_graph(seed, device).source()
