import pytest
from generators.random_expressions import check_expressions
from generators.random_graphs import check_graph
from generators.random_reductions import check_reductions


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_is_exact(seed, device):
    assert check_graph(seed, device).source()


@pytest.mark.parametrize("seed", range(40))
def test_random_reductions_over_shared_rows_match_numpy(seed, device):
    assert check_reductions(seed, device).source()


@pytest.mark.parametrize("seed", range(30))
def test_random_expressions_match_python(seed, device):
    assert check_expressions(seed, device).source()
