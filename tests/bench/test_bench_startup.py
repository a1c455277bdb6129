from unittest import mock

import pytest

from bench.static import startup


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("way", startup.WAYS)
def test_each_way_in_launches_its_kernels_and_fills_the_cache(way, tmp_path):
    def launches():
        with mock.patch.object(startup.STUB_KERNEL, "function") as launch:
            startup._seconds(startup.WAYS[way], 2, "sm_80", tmp_path)
        return launch.call_count

    assert startup._forked(launches) == 4
    assert any(each.is_file() for each in (tmp_path / "cache").rglob("*"))
