import functools
import importlib.util
import shutil
import sys

import pytest
from tvm_pass.deployed import Machine

from lightsched.describe import program_of
from lightsched.runtime.compiler import compile_source
from lightsched.tools.worker import Worker

if not (importlib.util.find_spec("tvm") and shutil.which("g++") and sys.platform == "linux"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    worker = Worker(functools.partial(Machine, tmp_path_factory.mktemp("driver")))
    yield worker
    worker.stop()


@pytest.fixture
def deploy(machine, tmp_path_factory):
    """Exports what this process has built, and returns a way to run it on the stand-in GPU."""

    def export(executable, *passes):
        executable.export_library(path := str(tmp_path_factory.mktemp("library") / "model.so"))
        programs = [program_of(each.schedule) for one in passes for each in one.outcomes.values() if each.schedule]
        compiled = (compile_source(source, each.arch) for each in programs for source in each.kernels.values())
        ptx_by_cubin = {each.cubin: each.ptx for each in compiled}
        return lambda program, *arguments: machine(program, path, ptx_by_cubin, *arguments, seconds=1800)

    return export
