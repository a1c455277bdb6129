import os
import shutil
import tempfile

import pytest

from lightsched.runtime import loading


def pytest_configure(config):
    """Keep the user's kernel cache out of it. Workers and subprocesses inherit the variable."""
    if not os.environ.get("LIGHTSCHED_CACHE_DIR"):
        folder = os.environ["LIGHTSCHED_CACHE_DIR"] = tempfile.mkdtemp(prefix="lightsched-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(params=["sim"] if loading.why_unusable() else ["sim", "gpu"])
def device(request):
    """Every kernel test runs on the simulator, and on a GPU too when there is one."""
    return request.param
