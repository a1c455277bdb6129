"""`python -m bench hardware`, with stand-ins for the GPU, the clock, the steps' programs and the sanitizer."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest
from runtime.cuda_stand_in import H100, Machine

import lightsched as ls
from bench import cli
from bench.gpu import ahead, hardware, processes, sanitizer, steps
from bench.gpu.journal import Journal
from bench.gpu.processes import Command, Ending
from bench.peers import tvm_library
from bench.report import results
from bench.report.results import BARE, COMPILED, CUDNN, EAGER, FLASH, OURS, Job, Model, Result
from bench.workloads.catalogue import HEADLINES
from lightsched.runtime import cache, compiler
from lightsched.target.gpus import as_target
from lightsched.tools.specimens import SPECIMENS
from lightsched.tools.worker import WorkerError
from tests.bench.stand_ins import GEMM

fcntl = pytest.importorskip("fcntl", reason="`hardware` needs Linux")

SANITIZER = """#!/bin/sh
case "$*" in
  *memcheck*transpose) echo '========= Invalid __global__ write'; echo '========= ERROR SUMMARY: 3 errors';;
  *racecheck*transpose) echo '========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)';;
  *memcheck*pooling) echo 'values differ'; echo '========= ERROR SUMMARY: 0 errors'; exit 1;;
  *racecheck*pooling) echo 'it never saw a kernel';;
  *memcheck*) echo '========= ERROR SUMMARY: 0 errors';;
  *) echo '========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)';;
esac
"""


def usual_seconds(work):
    if isinstance(work, str):
        return 60
    if isinstance(work.case, Model):
        return {OURS: 25, EAGER: 2, COMPILED: 50}[work.contender]
    return 6 if work.contender == COMPILED else 1


class Rig:
    """Stands for the worker and the programs. Only they move its clock, by `seconds(job or program)`."""

    def __init__(self, folder):
        self.folder, self.now, self.seconds = folder, 0.0, usual_seconds
        self.done, self.compiled, self.wrong, self.statuses = [], [], set(), {}

    def run(self, *names, deadline=540):
        self.now, self.done = 0.0, []
        return hardware.run(names, self.folder, deadline, lambda: self.now)

    @property
    def jobs(self):
        return [work for work in self.done if isinstance(work, Job)]

    def summary(self):
        parts = re.split(r"^## (\w+)$", (self.folder / "summary.md").read_text(), flags=re.M)
        return dict(zip(parts[1::2], parts[2::2], strict=True))

    def _finishes(self, work, limit):
        needed = self.seconds(work)
        self.now += min(needed, limit)
        self.done += [work] * (needed <= limit)
        return needed <= limit

    def __call__(self, job, seconds):
        if job is None:
            return {"gpu": "Stand-in", "target": "sm_90a", "versions": {}}
        if not self._finishes(job, seconds):
            raise WorkerError("no end")
        return Result("wrong", "far off") if job.name in self.wrong else Result("ok", microseconds=7.0), True

    def stop(self):
        pass

    def run_all(self, commands, seconds):
        (command,) = commands
        with command.log.open("a") as log:
            log.write(f"  ok      transpose\nlast words of {command.words[2]}\n")
        return [Ending(self.statuses.get(command.words[2], 0) if self._finishes(command.words[2], seconds) else None)]

    def compiling(self, work, target):
        self.compiled = work
        return contextlib.nullcontext()


@pytest.fixture
def rig(monkeypatch, tmp_path):
    Machine([H100]).install(monkeypatch)
    program, rig = tmp_path / "compute-sanitizer", Rig(tmp_path / "out")
    program.write_text(SANITIZER)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(hardware, "Worker", lambda make: rig)
    monkeypatch.setattr(steps, "run_all", rig.run_all)
    monkeypatch.setattr(ahead, "compiling", rig.compiling)
    monkeypatch.setattr(hardware.gpu, "draw", lambda report, path: None)
    monkeypatch.setattr(results.Job, "missing_package", lambda job: None)
    monkeypatch.setattr(sanitizer, "specimens_for", lambda target: SPECIMENS[:1])
    monkeypatch.setattr(tvm_library, "is_installed", lambda: True)
    monkeypatch.setattr(tvm_library, "measure", lambda *_, **__: tvm_library.Figures(8, 4, 10**6, 900, [1, 2]))
    return rig


def kind_of(job):
    return "model" if isinstance(job.case, Model) else "rival" if job.choice else "function"


def test_one_call_gives_the_most_valuable_results_in_order(rig):
    assert rig.run() == 3 and 500 < rig.now < 540 and rig.done[0] == "lightsched"
    headlines, models, *later = (list(jobs) for _, jobs in itertools.groupby(rig.jobs[1:], kind_of))
    assert headlines[0].case.name == "conv_bias_relu_pad" and len(HEADLINES) == 12
    for contender in OURS, BARE, EAGER, COMPILED:
        assert tuple(job.case.name for job in headlines if job.contender == contender) == HEADLINES
    assert {FLASH, CUDNN} <= {job.contender for job in headlines if job.case.name == "attention_causal"}
    assert [job.contender for job in models] == [OURS, EAGER, OURS, EAGER, COMPILED, COMPILED]
    assert any(job.choice for job in later[0]) and all(8 <= job.case.m <= 32 for jobs in later for job in jobs)
    summary = rig.summary()
    assert all("| passed |" in summary[step] for step in ("doctor", "headlines", "models"))
    assert "| unfinished |" in summary["candidates"] and "Not run" in summary["benchmark"]
    assert len(json.loads((rig.folder / "gpu.json").read_text())["results"]) == len(rig.jobs)
    ours = [job for job in rig.jobs if job.contender == OURS]
    assert rig.compiled[0] == SPECIMENS[0].title
    assert [work for work in dict.fromkeys(rig.compiled) if work in ours] == ours


@pytest.mark.parametrize("hanging", ["lightsched", "function", "model"])
def test_a_step_that_hangs_keeps_to_its_share(rig, hanging):
    def seconds(work):
        is_headline = isinstance(work, Job) and work.case.name in HEADLINES
        kind = work if isinstance(work, str) else kind_of(work)
        return 1e9 if kind == hanging and (kind != "function" or is_headline) else usual_seconds(work) / 3

    rig.seconds = seconds
    assert rig.run(deadline=120) == 3 and rig.now < 120
    assert not any("Not run" in rig.summary()[step] for step in ("doctor", "headlines", "models", "candidates"))
    assert {"model", "function"} - {hanging} <= set(map(kind_of, rig.jobs))


def test_time_that_later_steps_leave_goes_back_to_an_earlier_one(rig):
    rig.seconds = lambda work: 250 if work == "lightsched" else 0
    assert rig.run("doctor", "models") == 0 and rig.done[-1] == "lightsched"


def test_further_calls_do_each_job_once_and_remember_a_failure(rig):
    rig.wrong, done = {"gemm_4096_nt, lightsched"}, []
    names = "doctor", "headlines", "models", "tests", "sanitizer"
    for _ in range(4):
        assert rig.run(*names, deadline=200) == 1 and rig.now < 200
        done += rig.done
    assert len(done) == len(set(done))
    assert set(done) == {"lightsched", "pytest", *steps.STEPS[1].jobs, *steps.STEPS[2].jobs}
    assert rig.run(*names) == 1 and rig.done == rig.compiled == []
    assert "| failed |" in rig.summary()["headlines"] and "far off" in rig.summary()["headlines"]
    assert rig.run("doctor", "models", "tests", "sanitizer") == 0


def test_each_result_is_on_disk_before_the_next_job_starts(rig):
    def seconds(job):
        assert len(Journal(rig.folder / "journal.jsonl").read("job")) == len(rig.jobs)
        assert f"{len(rig.jobs)} of" in rig.summary()["headlines"]
        if len(rig.jobs) == 5:
            signal.raise_signal(signal.SIGTERM)
        return 1

    rig.seconds = seconds
    with pytest.raises(KeyboardInterrupt):
        rig.run("headlines", "models")
    assert "7.00 µs" in rig.summary()["headlines"] and "Not run" in rig.summary()["models"]
    with (rig.folder / "journal.jsonl").open("a") as file:
        file.write('\n["job", "cut sh')
    rig.seconds = usual_seconds
    assert rig.run("headlines") == 0 and rig.jobs == steps.STEPS[1].jobs[5:]


def test_a_program_that_dies_has_failed_and_stops_no_other_step(rig):
    rig.statuses = {"lightsched": -9, "pytest": 4}
    assert rig.run("doctor", "tests", "sanitizer") == 1
    summary = rig.summary()
    assert "| failed |" in summary["doctor"] and "exit status -9" in summary["doctor"]
    assert "| failed |" in summary["tests"] and "last words of pytest" in summary["tests"]
    assert "| passed |" in summary["sanitizer"] and "ok      transpose" in (rig.folder / "doctor.txt").read_text()


def test_results_under_other_conditions_are_not_mixed_in(rig, monkeypatch):
    rig.run("doctor")
    monkeypatch.setattr(hardware, "nvrtc_version", lambda: (99, 1))
    with pytest.raises(ls.Error, match=r"results for NVRTC .*, not 99\.1; choose another folder"):
        rig.run("doctor")


@pytest.mark.parametrize("edited", ["kernels/include/common.cuh", "rules/__init__.py", "lightsched/plan.py"])
def test_results_of_other_sources_are_not_mixed_in(rig, monkeypatch, edited):
    rig.run("doctor")
    file, read = (processes.CHECKOUT / edited).resolve(), type(rig.folder).read_bytes
    monkeypatch.setattr(type(rig.folder), "read_bytes", lambda path: read(path) + b"\n" * (path == file))
    monkeypatch.setattr(cache, "digest_of_our_source", cache.digest_of_our_source.__wrapped__)
    with pytest.raises(ls.Error, match="results for source"):
        rig.run("doctor")


def test_only_right_values_and_the_sanitizers_own_word_are_clean(rig, monkeypatch):
    monkeypatch.setattr(sanitizer, "specimens_for", lambda target: SPECIMENS[:5])
    status, summary = rig.run("sanitizer"), rig.summary()
    rows = {row[0]: row[1:] for row in re.findall(r"^\| (.*?) +\| (.*?) +\| (.*?) +\|$", summary["sanitizer"], re.M)}
    assert status == 1 and rows[SPECIMENS[0].title] == ("clean", "clean")
    assert rows["transpose"] == ("3 errors", "1 hazard displayed (0 errors, 1 warning)")
    assert rows["pooling"] == ("failed with exit status 1", "failed with exit status 0")
    assert "Invalid __global__ write" in (rig.folder / "sanitizer.txt").read_text()
    with_no_time = sanitizer.sanitize(rig.folder / "sanitizer.txt", Journal(rig.folder / "journal.jsonl"), 0)
    assert with_no_time.markdown() in summary["sanitizer"]


def test_a_missing_sanitizer_is_named_and_looked_for_again(rig, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sanitizer.shutil, "which", lambda name: None)
        assert cli.main(["hardware", "sanitizer", "-o", str(rig.folder), "--deadline", "540"]) == 1
    assert "could not run" in rig.summary()["sanitizer"] and "CUDA toolkit" in rig.summary()["sanitizer"]
    assert rig.run("sanitizer") == 0


@pytest.mark.slow
def test_what_is_compiled_ahead_is_what_the_steps_ask_for(monkeypatch, tmp_path):
    monkeypatch.setenv("LIGHTSCHED_CACHE_DIR", str(tmp_path))
    target, limit = as_target("sm_80"), time.monotonic() + 200
    with ahead.compiling([SPECIMENS[0].title, Job(GEMM, EAGER), Job(GEMM, OURS, 1)], target):
        while sum(path.is_file() and len(path.name) > 30 and "." not in path.name for path in tmp_path.rglob("*")) < 2:
            assert time.monotonic() < limit
            time.sleep(0.1)
    compiler.compile_source.cache_clear()
    monkeypatch.setattr(compiler, "run_nvrtc", lambda source, arch: pytest.fail("it was not in the cache"))
    ls.build(SPECIMENS[0].schedule(target), device="sim")
    ls.build(GEMM.module(), target, "sim", rules=ahead.candidate_rules(1))


def test_with_no_gpu_it_says_so_and_writes_nothing(monkeypatch, tmp_path, capsys):
    Machine([]).install(monkeypatch)
    assert cli.main(["hardware", "-o", str(tmp_path / "out")]) == 2
    assert "needs a GPU: the NVIDIA driver sees no GPU" in capsys.readouterr().err and not os.listdir(tmp_path)


def test_someone_elses_summary_is_left_alone(rig):
    rig.folder.mkdir()
    (rig.folder / "summary.md").write_text("## mine\n")
    with pytest.raises(ls.Error, match=r"summary\.md"):
        rig.run()
    assert rig.summary() == {"mine": "\n"} and os.listdir(rig.folder) == ["summary.md"]


def test_nothing_that_a_command_starts_outlives_it(tmp_path):
    """The grandchild shares a lock, which is free again only once it has ended."""
    code = "import fcntl, os, sys, time; fcntl.flock(1, fcntl.LOCK_EX); os.fork() or time.sleep(600)"
    command = Command([sys.executable, "-c", code], tmp_path / "log")
    assert processes.run_all([command], 300) == [Ending(0)]
    with command.log.open() as log:
        fcntl.flock(log, fcntl.LOCK_EX)


def test_a_command_has_a_limit_of_its_own_and_all_have_one_together(tmp_path):
    hanging = [Command(["sleep", "600"], tmp_path / name) for name in "ab"]
    stopped, cut_short = {}, {}
    assert processes.run_all(hanging, 300, each=0.1, ended=stopped.__setitem__) == [Ending(None), Ending(None)]
    assert processes.run_all(hanging, 0.3, ended=cut_short.__setitem__)[1] == Ending(started=False)
    assert list(stopped) == [0, 1] and not cut_short


CUPY = """
import types
faults = []
def synchronise():
    if faults:
        raise RuntimeError(faults[0])
cuda = types.SimpleNamespace(runtime=types.SimpleNamespace(deviceSynchronize=synchronise))
"""
KERNEL_TESTS = """
import time, cupy, pytest

@pytest.mark.parametrize("device", ["sim", "gpu"])
@pytest.mark.parametrize("trouble", ["fault", "after_fault", "hang", "after_hang"])
def test_kernel(trouble, device):
    cupy.faults += ["cudaErrorIllegalAddress"] * (trouble == "fault")
    time.sleep(600 * (trouble == "hang"))
    cupy.synchronise()

def test_with_gpu_in_its_name():
    pass
"""


def run_gpu_tests(folder, *options):
    (folder / "cupy.py").write_text(CUPY)
    (folder / "test_kernels.py").write_text(KERNEL_TESTS)
    words = [sys.executable, "-m", "pytest", "-p", "bench.gpu.gpu_tests", "-p", "xdist.plugin", "-v", *options]
    words.append(f"--gpu-journal={folder / 'journal'}")
    environment = os.environ | {"PYTHONPATH": str(processes.CHECKOUT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    return done.returncode, {name: result for result, name in re.findall(r"\] (\w+) \S+::(\S+)", done.stdout)}


def test_a_hang_or_a_fault_costs_one_gpu_test(tmp_path):
    status, results = run_gpu_tests(tmp_path, "-n1", f"--gpu-deadline={time.time() + 600}", "--gpu-test-seconds=2")
    assert status == 1 and results == {
        "test_kernel[fault-gpu]": "FAILED",
        "test_kernel[after_fault-gpu]": "PASSED",
        "test_kernel[hang-gpu]": "FAILED",
        "test_kernel[after_hang-gpu]": "PASSED",
    }
    assert {
        name.split("::")[1]: result.upper() for name, result in Journal(tmp_path / "journal").read("test").items()
    } == results


def test_gpu_tests_that_were_left_out_for_lack_of_time_are_left_for_the_next_call(tmp_path):
    journal = Journal(tmp_path / "journal")
    journal.add("test", "test_kernels.py::test_kernel[hang-gpu]", "failed")
    status, results = run_gpu_tests(tmp_path, "-n1", "--gpu-deadline=0")
    assert status == 2 and list(results.values()) == ["SKIPPED"] * 3 and len(journal.read("test")) == 1


@pytest.mark.parametrize(("theirs", "status"), [([1, 2.01], 0), ([1, 3], 1), ([1, float("nan")], 1)])
def test_both_of_tvms_libraries_are_timed_once_and_must_agree(rig, monkeypatch, theirs, status):
    figures = [tvm_library.Figures(8, 4, 10**6, 900, [1, 2]), tvm_library.Figures(32, 30, 10**6, 2700, theirs)]
    monkeypatch.setattr(tvm_library, "measure", lambda *_, **__: figures.pop(0))
    assert rig.run("tvm") == rig.run("tvm") == status
    assert all(text in rig.summary()["tvm"] for text in ("900 µs", "2,700 µs", "0.25 of DLight's"))
