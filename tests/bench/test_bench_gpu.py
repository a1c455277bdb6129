import contextlib
import functools
import importlib
import json

import attrs
import pytest

import lightsched as ls
from bench import cli
from bench.gpu import jobs as gpu
from bench.peers import triton_peer
from bench.report import results
from bench.report.gpu_report import Report
from bench.report.results import BARE, COMPILED, EAGER, MODELS, OURS, PEERS, TRITON, Copy, Job, Result
from bench.workloads.catalogue import WORKLOADS
from bench.workloads.products import Gemm
from lightsched.tools.worker import Worker, WorkerError
from tests.bench import stand_ins
from tests.bench.stand_ins import ADD_SILU, GEMM, SMALL

MACHINE = {"gpu": "Stand-in", "target": "sm_80", "versions": {"torch": "2"}}


class ScriptedWorker:
    """Each job takes ten seconds of a clock that only it moves."""

    def __init__(self, interrupt_at=None):
        self.now, self.stopped, self._interrupt_at = 0.0, False, interrupt_at

    def __call__(self, job, seconds):
        if job is None:
            return MACHINE
        if self.now == self._interrupt_at:
            raise KeyboardInterrupt
        self.now += min(10, seconds)
        if seconds < 10:
            raise WorkerError("stopped")
        return Result("ok", microseconds=1.0), True

    def stop(self):
        self.stopped = True


def statuses(jobs, worker, budget):
    return [result.status for result in gpu.run(jobs, worker, budget, lambda: worker.now)[1].values()]


def test_the_plan_has_every_contender_and_puts_slow_compilers_last():
    jobs = gpu.plan(WORKLOADS, MODELS, PEERS, candidates=0)
    assert {job.contender for job in jobs} == {OURS, *PEERS}
    assert {job.contender for job in jobs if job.case == WORKLOADS[0]} == {OURS, BARE, EAGER, COMPILED, TRITON}
    assert [job.contender for job in jobs if job.case == MODELS[0]] == [OURS, EAGER, COMPILED]
    is_slow = [job.contender in (TRITON, COMPILED) for job in jobs]
    assert is_slow == sorted(is_slow)
    assert gpu.plan([GEMM], [], [], candidates=1) == [Job(Copy(), EAGER), Job(GEMM, OURS), Job(GEMM, OURS, 1)]


def test_every_function_has_its_likely_candidates_timed_before_any_has_its_unlikely_ones():
    jobs = gpu.plan([GEMM, ADD_SILU], [], [], candidates=9)[1:]
    assert [job.choice for job in jobs] == [*range(8), *range(8), 8, 9, 8, 9]


def test_the_budget_stops_a_job_and_skips_the_rest():
    worker = ScriptedWorker()
    assert statuses(gpu.plan([GEMM], [], [BARE, EAGER], 1), worker, 25) == ["ok"] * 2 + ["skipped"] * 3
    assert worker.now == 25 and gpu.BUDGET_SECONDS < 8 * 60


def test_an_interrupt_keeps_the_results_so_far():
    worker = ScriptedWorker(interrupt_at=20)
    assert statuses(gpu.plan([GEMM], [], [BARE, EAGER], 0), worker, 100) == ["ok"] * 2 + ["skipped"] * 2
    assert worker.stopped


def test_a_missing_peer_stops_nothing_else(monkeypatch):
    monkeypatch.setattr(results.importlib.util, "find_spec", lambda package: None)
    jobs = [Job(GEMM, TRITON), Job(MODELS[0], OURS), Job(GEMM, EAGER)]
    assert statuses(jobs, ScriptedWorker(), 100) == ["missing", "missing", "ok"]


def test_an_exception_a_crash_or_a_spoilt_context_costs_one_job():
    names = ["raise", "crash", "first", "spoil", "second"]
    jobs = [Job(attrs.evolve(GEMM, name=name), OURS) for name in names]
    raised, crashed, first, spoilt, second = gpu.run(jobs, Worker(stand_ins.troubled_session), 300)[1].values()
    assert raised == Result("failed", "first line")
    assert crashed == Result("failed", "its process died with exit code 7")
    assert second.status == "ok" and first.note == spoilt.note != second.note


def test_a_hang_is_stopped():
    worker = Worker(stand_ins.troubled_session)
    worker(None)
    process = worker._process
    with pytest.raises(WorkerError, match="no end after"):
        worker(Job(attrs.evolve(GEMM, name="hang"), OURS), seconds=0.1)
    assert not process.is_alive()


def test_a_session_that_cannot_start_says_why():
    with pytest.raises(ls.Error, match="cannot start: No module named 'absent'"):
        gpu.run([], Worker(functools.partial(importlib.import_module, "absent")), 300)


def timed(microseconds, **others):
    return Result("ok", microseconds=microseconds, **{"spread": 0.0, "beyond_l2": True, "bytes": 10**6} | others)


@pytest.fixture
def report():
    big, broken = Gemm("big", 1000, 1000, 1000), Gemm("broken", 64, 64, 64)
    found = {
        Job(Copy(), EAGER): timed(1.0),
        Job(big, OURS): timed(10.0, modelled_microseconds=8.5, note="tile A"),
        Job(big, OURS, 1): timed(8.0, note="tile B"),
        Job(big, OURS, 2): timed(9.0, note="neither chosen nor best"),
        Job(big, OURS, 3): Result("wrong", "tile D"),
        Job(big, OURS, 4): Result("none"),
        Job(big, BARE): timed(9.0),
        Job(big, EAGER): timed(20.0, spread=0.2),
        Job(big, TRITON): Result("missing", "triton is not installed"),
        Job(broken, OURS): Result("wrong", "far off"),
        Job(broken, EAGER): timed(3.0, beyond_l2=False),
        Job(ADD_SILU, OURS): timed(1.25),
        Job(ADD_SILU, EAGER): timed(10.0),
        Job(MODELS[0], OURS): timed(5000.0, note="random weights"),
    }
    return Report(MACHINE, found)


def test_the_tables(report):
    times, candidates = report.tables()
    assert times.header == ["Function", OURS, "Modelled", "Tera-op/s", "Of copy bandwidth", BARE, EAGER, TRITON]
    assert times.rows == [
        ["`big`", "10.0 µs", "8.50 µs", "200", None, "0.90x (9.00 µs)", "2.00x (~20.0 µs)", "missing"],
        ["`broken`", "wrong", None, None, None, None, "3.00 µs", None],
        ["`add_silu`", "1.25 µs", None, None, "80%", None, "8.00x (10.0 µs)", None],
        ["`resnet50`", "5,000 µs", None, None, None, None, None, None],
        ["geometric mean", None, None, None, None, "0.90x", "4.00x", None],
    ]
    assert times.failed
    for text in ("Stand-in", "1,000 GB/s", "wrong (far off): `broken`", "L2: `broken`", "random weights: `resnet50`"):
        assert text in times.markdown()
    assert candidates.rows == [
        ["`big`", 0, "10.0 µs", "1.00x", "tile A"],
        ["`big`", 1, "8.00 µs", "0.80x", "tile B"],
        ["`big`", 3, "wrong", None, "tile D"],
    ]
    assert "80% at worst" in candidates.markdown()


def test_the_json_and_the_chart(report, tmp_path):
    pytest.importorskip("matplotlib")
    from bench.report import chart

    report.write(tmp_path / "gpu.json")
    chart.write(report, tmp_path / "gpu.png")
    data = json.loads((tmp_path / "gpu.json").read_text())
    assert (data["gpu"], data["copy_bytes_per_second"], len(data["results"])) == ("Stand-in", 1e12, 13)
    ratios = [row["time_over_ours"] for row in data["results"] if row["case"] == "big"]
    assert ratios == [1.0, 0.8, 0.9, None, 0.9, 2.0, None]
    assert (tmp_path / "gpu.png").read_bytes().startswith(b"\x89PNG")
    ratios, shares = chart.draw(report).axes
    marks = {each.get_label(): list(each.get_offsets()[:, 0]) for each in ratios.collections}
    assert marks == {BARE: [0.9], EAGER: [2.0, 8.0]}
    assert [bar.get_width() for bar in shares.containers[0]] == [0.8]


def test_the_whole_command_on_the_simulator(monkeypatch, tmp_path, capsys):
    pytest.importorskip("torch")
    pytest.importorskip("triton")
    from simulator.against_triton.triton_helper import IS_OLD_TRITON

    # Triton's interpreter has no bfloat16 products, and that of 3.6 no loop whose end is computed.
    beyond_it = ["gemm_bf16", "w8a16", *["attention_causal"] * IS_OLD_TRITON]
    small = [workload for workload in SMALL + stand_ins.NEWER if workload.name not in beyond_it]
    plan = gpu.plan

    def quick_plan(*arguments):
        """The kernel tests cover our own kernels, so two of those will do."""
        return [job for job in plan(*arguments) if job.contender != OURS or job.case in (GEMM, ADD_SILU)]

    monkeypatch.setattr(gpu, "plan", quick_plan)
    monkeypatch.setattr(cli, "WORKLOADS", small)
    monkeypatch.setattr(cli, "MODELS", ())
    monkeypatch.setattr(cli.ahead, "compiling", lambda jobs, target: contextlib.nullcontext())
    monkeypatch.setattr(cli.loading, "why_unusable", lambda: None)
    monkeypatch.setattr(cli, "Worker", lambda make: Worker(stand_ins.cpu_session))
    assert cli.main(["--target", "sm_80", "--peers", "bare", "eager", "triton", "-o", str(tmp_path / "results")]) == 0

    rows = json.loads((tmp_path / "results" / "gpu.json").read_text())["results"]
    assert [row for row in rows if row["status"] != "ok"] == []
    assert {row["contender"] for row in rows if row["case"] == GEMM.name} == {OURS, BARE, EAGER, TRITON}
    with_triton = {workload.name for workload in small if triton_peer.configurations(workload)}
    assert {row["case"] for row in rows if row["contender"] == TRITON} == with_triton >= {"conv_nhwc", "softmax"}
    assert capsys.readouterr().out.startswith("## Stand-in, target sm_80\n")
