import pytest

from bench.static import startup


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("way", startup.WAYS)
def test_each_way_in_reaches_its_kernels_and_fills_the_cache(way, tmp_path):
    def prepare():
        return startup.WAYS[way](2, "sm_80", tmp_path)

    assert startup._forked(lambda: startup._seconds(prepare, tmp_path)) > 0
    assert any(each.is_file() for each in (tmp_path / "cache").rglob("*"))
