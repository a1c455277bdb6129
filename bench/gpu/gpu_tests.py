"""A pytest plugin that keeps only the tests that use the GPU, and makes a hang or a CUDA fault cost one of them.

In both cases the worker process ends, and pytest-xdist reports the test and starts another.
"""

from __future__ import annotations

import faulthandler
import os
import sys
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from bench.gpu.journal import Journal

_LAST_TEST_SECONDS = 20  # for a test that starts just before the deadline


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--gpu-deadline", type=float, required=True, help="the Unix time after which no test starts")
    parser.addoption("--gpu-test-seconds", type=float, default=150, help="past this, a test is taken to hang")
    parser.addoption("--gpu-journal", type=Path, required=True, help="takes each result; its tests are left out")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Recorder(config))


class _Recorder:
    """In the process that starts the workers."""

    def __init__(self, config: pytest.Config) -> None:
        self._journal, self._deadline = Journal(config.getoption("gpu_journal")), config.getoption("gpu_deadline")
        self._done = list(self._journal.read("test"))  # read once: a worker that starts later must collect the same

    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["gpu_done"] = self._done

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Past the deadline, a test may have been skipped or stopped for that reason alone.
        if report.when == "call" if report.passed else time.time() < self._deadline:
            self._journal.add("test", report.nodeid, report.outcome)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    done = set(config.workerinput["gpu_done"])  # type: ignore[attr-defined]

    def is_wanted(item: pytest.Item) -> bool:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        uses_gpu = parameters.get("device") == "gpu" or item.get_closest_marker("any_device") is not None
        return uses_gpu and item.nodeid not in done

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    left = item.config.getoption("gpu_deadline") - time.time()
    if left <= 0:
        pytest.skip("the time ran out")
    seconds = min(item.config.getoption("gpu_test_seconds"), left + _LAST_TEST_SECONDS)
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or sys.stderr)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown() -> Generator[None]:
    try:
        yield
    finally:
        try:
            if cupy := sys.modules.get("cupy"):
                cupy.cuda.runtime.deviceSynchronize()
        except RuntimeError:  # after a fault in a kernel, every CUDA call of the process fails
            os._exit(1)
        faulthandler.cancel_dump_traceback_later()


def pytest_sessionfinish(session: pytest.Session) -> None:
    """Tests that were left out for lack of time have not passed."""
    if time.time() >= session.config.getoption("gpu_deadline"):
        session.exitstatus = pytest.ExitCode.INTERRUPTED
