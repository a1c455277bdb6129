import json
import os
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from runtime import scripts
from runtime.cuda_stand_in import Machine
from runtime.small_programs import values

import lightsched as ls
from lightsched import cli
from lightsched.tools import files
from lightsched.tools.progress import Progress


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder of scripts, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    Path("twice.py").write_text(scripts.elementwise())
    Path("sums.py").write_text(scripts.ROW_SUMS)
    Path("both.py").write_text(scripts.module(scripts.ROW_SUMS, scripts.elementwise()))

    def run(line):
        try:
            status = cli.main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def rewrite_kernels(monkeypatch, change):
    """Plants a fault in the source of whatever is built from here on."""
    build = sys.modules["lightsched.api"]
    describe = build.program_of

    def faulty(*arguments):
        described = describe(*arguments)
        described.kernels.update({name: change(source) for name, source in described.kernels.items()})
        return described

    for module in build, sys.modules["lightsched.tools.check"]:
        monkeypatch.setattr(module, "program_of", faulty)


def test_explain_and_emit_print_what_the_api_gives(command):
    schedule = ls.apply_default_schedule(ls.load("sums.py"), "sm_86")
    assert command("explain sums.py --target sm_86 --dim n=9") == (0, f"{schedule.explain({'n': 9})}\n", "")
    assert command("explain sums.py --target sm_86 --format dot")[1].startswith("digraph")
    assert (
        json.loads(command("explain both.py --target sm_86 --function row_sums --format json")[1]) == schedule.report()
    )
    assert command("emit sums.py --target sm_86") == (0, schedule.source(), "")


@pytest.mark.parametrize("name", ["explain", "emit", "run", "check", "profile"])
def test_each_command_needs_only_a_file(command, name):
    status, output, _ = command(f"{name} both.py")
    assert status == 0 and "twice" in output and "sums" in output


def test_run_reads_and_writes_npz(command, device):
    x, total = np.ones((5, 24), np.float16), values(24)
    np.savez("in.npz", x=x, gain=2.0, total=total)
    status, output, errors = command(f"run sums.py --inputs in.npz -o out.npz --device {device}")
    assert (status, errors) == (0, "") and "n = 5" in output and "total: float32[24], min" in output
    assert_array_equal(np.load("out.npz")["total"], total + 5 * 48)


def test_outputs_may_go_to_a_device(command):
    assert command(f"run twice.py --device sim -o {os.devnull}")[0] == 0


def test_bfloat16_and_awkward_names_survive_npz(command):
    Path("f.py").write_text(scripts.elementwise(dtype="bfloat16", output="file"))
    x = values((300, 70)).astype(ml_dtypes.bfloat16)
    np.savez("in.npz", x=x)
    assert command("run f.py --inputs in.npz -o out.npz --device sim")[0] == 0
    assert_array_equal(files.read_arrays(Path("out.npz"))["file"].astype(np.float32), 2 * x.astype(np.float32))


def test_the_simulator_is_announced_once(command, monkeypatch):
    Machine([]).install(monkeypatch)
    errors = command("check both.py --dim n=3")[2]
    assert errors.count("lightsched: note: ") == 1 and "--device sim" in errors


def test_check_fails_on_a_wrong_kernel(command, monkeypatch):
    Path("other.py").write_text(scripts.elementwise().replace("x[vi, vj] + x", "x[vi, vj] * x"))
    wrong = ls.apply_default_schedule(ls.load("other.py"), "sm_80").source()
    rewrite_kernels(monkeypatch, lambda source: wrong)
    status, output, _ = command("check twice.py --target sm_80 --device sim")
    assert status == 1 and "values DIFFER; at (0, 0) got" in output and output.endswith("FAILED\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain absent.py", "absent.py"),
        ("explain broken.py", "broken.py:1"),
        ("explain twice.py --target sm_20", "too old"),
        ("explain twice.py --dim n=3", "no symbolic size 'n'"),
        ("explain sums.py --dim n=-3", "not an integer from 0"),
        ("explain sums.py --dim 3", "NAME=N"),
        ("emit twice.py -o twice.py", "cannot make the folder"),
        ("check both.py --function f", "no function 'f'"),
        ("check twice.py --blocks 0", "not an integer from 1"),
        ("run both.py -o kept.npz", "with --function"),
        ("run twice.py -o absent/out.npz", "cannot write absent/out.npz"),
        ("run twice.py -o .", "cannot write"),
        ("run twice.py -o twice.py", "would replace a file that this command reads"),
        ("run twice.py --inputs absent.npz -o kept.npz", "cannot read absent.npz"),
        ("run twice.py --inputs sums.py", "not an .npz"),
        ("run twice.py --inputs objects.npz", "not an .npz file of plain arrays"),
        ("run twice.py --inputs small.npz -o kept.npz", "must have shape"),
        ("", "COMMAND"),
    ],
)
def test_bad_input_gets_a_message_and_changes_no_file(command, tmp_path, line, message):
    Path("broken.py").write_text("def (")
    Path("kept.npz").write_text("precious")
    np.savez("objects.npz", x=np.array([None]))
    np.savez("small.npz", x=values())
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, output, errors = command(line)
    assert (status, output) == (2, "") and message in errors
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_module_runs_and_survives_a_closed_pipe(command):
    line = [sys.executable, "-m", "lightsched", "emit", Path("sums.py").resolve()]
    with subprocess.Popen(line, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert child.stderr.read() == b"" and child.wait() == 141


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_behind_standard_output_is_an_error(command):
    line = [sys.executable, "-m", "lightsched", "emit", Path("sums.py").resolve()]
    with open("/dev/full", "w") as full:
        child = subprocess.run(line, cwd=Path(__file__).parents[2], stdout=full, stderr=subprocess.PIPE, text=True)
    assert child.returncode == 2 and child.stderr.startswith("lightsched: error: cannot write the output")


def test_long_work_shows_progress(capsys):
    seen = ""
    with Progress(quiet_seconds=0.001) as progress:
        progress("launch 1 of 2")
        for _ in range(10_000):
            if "launch 1 of 2\n" in (seen := seen + capsys.readouterr().err):
                break
            time.sleep(0.001)
    assert "launch 1 of 2" in seen
