"""Importing the package: from a clone without links, and under Ctrl-C."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from runtime import scripts

ROOT = Path(__file__).parents[2]

# Python runs this at its start. It presses Ctrl-C at the first audit event that matches.
_PRESS = """
import atexit, signal, sys
signal.signal(signal.SIGINT, signal.{handler})
pending = [True]
def press(event, arguments):
    if pending and {moment!r} in f"{{event}} {{arguments[0] if event in ('import', 'os.rename') else ''}}":
        pending.clear()
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(press)
atexit.register(sys.audit, "exiting")
"""


@pytest.fixture
def interrupt(tmp_path):
    """Runs Python in an empty folder with Ctrl-C at some moment. Returns its status, its errors and the files left."""
    (tmp_path / "f.py").write_text(scripts.elementwise())
    (tmp_path / "lightsched").write_text("import sys\nfrom lightsched.cli import main\nsys.exit(main())")
    (folder := tmp_path / "empty").mkdir()

    def run(moment, line, handler="default_int_handler"):
        (tmp_path / "sitecustomize.py").write_text(_PRESS.format(moment=moment, handler=handler))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, tmp_path)))}
        done = subprocess.run([sys.executable, *line], cwd=folder, env=environment, capture_output=True, text=True)
        return done.returncode, done.stderr, sorted(os.listdir(folder))

    return run


@pytest.mark.parametrize(
    ("command", "moment"),
    [
        ("-m lightsched", "import lightsched."),
        ("-B -mlightsched", "import numpy"),
        ("../lightsched", "import ml_dtypes"),
        ("-m lightsched", "os.rename "),
    ],
)
def test_ctrl_c_ends_the_command_in_silence_and_leaves_no_file(interrupt, command, moment):
    assert interrupt(moment, ["-B", *command.split(), "emit", "../f.py", "-o", "."]) == (130, "", [])


def test_ctrl_c_is_silent_as_the_command_exits(interrupt):
    assert interrupt("exiting", ["-m", "lightsched", "explain", "../f.py"]) == (130, "", [])


@pytest.mark.slow
def test_a_command_in_the_background_goes_on_ignoring_ctrl_c(interrupt):
    assert interrupt("import numpy", ["-m", "lightsched", "explain", "../f.py"], handler="SIG_IGN") == (0, "", [])


def test_ctrl_c_reaches_any_other_program_that_imports_the_package(interrupt, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/__init__.py").write_text("import lightsched")
    assert interrupt("import lightsched.", ["-m", "other", "lightsched"])[1].endswith("KeyboardInterrupt\n")


def test_a_clone_without_links_uses_its_own_rules_and_kernels(tmp_path):
    for name in ("lightsched", "rules", "kernels"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("rules", "kernels"))
    for name in ("rules", "kernels"):
        (tmp_path / "lightsched" / name).write_text(f"../{name}")
    code = f"""
import sys
import lightsched as ls
schedule = ls.apply_default_schedule(ls.parse({scripts.matmul(64, 64, 64)!r}), "sm_80")
assert "on float16 tensor cores" in schedule.explain() and "// ==== gemm/mma_sync.cuh" in schedule.source()
print(ls.get_include())  # in `kernels` too
for name, module in list(sys.modules.items()):
    if name.startswith(("lightsched.rules.", "lightsched.kernels.")):
        print(module.__file__)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {Path(file).relative_to(tmp_path).parts[0] for file in done.stdout.splitlines()} == {"rules", "kernels"}
