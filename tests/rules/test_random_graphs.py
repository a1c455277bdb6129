import pytest
from generators.random_expressions import check_expressions
from generators.random_graphs import check_graph
from generators.random_reductions import check_reductions
from support import seeded


@pytest.mark.parametrize("seed", seeded(20, 40))
def test_a_random_graph_is_exact(seed, device):
    assert check_graph(seed, device).source()


@pytest.mark.parametrize("seed", seeded(4, 40))
def test_a_random_graph_is_exact_when_it_is_repeated(seed, device):
    assert check_graph(seed, device, times=3).source()


@pytest.mark.parametrize("seed", seeded(20, 40))
def test_random_reductions_over_shared_rows_match_numpy(seed, device):
    assert check_reductions(seed, device).source()


@pytest.mark.parametrize("seed", seeded(15, 30))
def test_random_expressions_match_python(seed, device):
    assert check_expressions(seed, device).source()
