"""The GPU benchmark: which jobs run, in what order, and for how long."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from bench.peers import triton_peer
from bench.report.gpu_report import Report
from bench.report.results import (
    BARE,
    CANDIDATES_AT_ONCE,
    COMPILED,
    EAGER,
    LIBRARIES,
    OURS,
    TRITON,
    Copy,
    Job,
    Model,
    Result,
)
from bench.report.tables import figure, progress
from bench.workloads.attention import Attention
from bench.workloads.products import ScaledGemm
from bench.workloads.workload import Workload
from lightsched.errors import Error
from lightsched.tools.worker import Worker, WorkerError

BUDGET_SECONDS = 460  # with the report, eight minutes
_JOB_SECONDS, _MODEL_SECONDS = 60, 150  # past these, a job is taken to hang
_LEAST_SECONDS = 3  # no job is started with less time left


def open_session(target: str, log: Path | None = None) -> Callable[..., Any]:
    if log:  # the libraries' warnings, and the last words of a crash
        with log.open("ab") as file:
            os.dup2(file.fileno(), 2)
    from bench.gpu.session import Session  # only the worker imports PyTorch

    return Session(target)


def plan(workloads: Sequence[Workload], models: Sequence[Model], peers: Sequence[str], candidates: int) -> list[Job]:
    """Peers that compile slowly go last, and then unlikely candidates, so that those are what a short budget loses."""
    jobs = [Job(Copy(), EAGER)]
    for workload in workloads:
        jobs += [Job(workload, OURS, choice) for choice in range(1 + candidates)]
        jobs += [Job(workload, BARE), Job(workload, EAGER)]
        jobs += [Job(workload, library) for library in LIBRARIES if type(workload) in (Attention, ScaledGemm)]
    jobs += [Job(model, contender) for model in models for contender in (OURS, EAGER)]
    jobs += [Job(workload, TRITON) for workload in workloads if triton_peer.configurations(workload)]
    jobs += [Job(workload, COMPILED) for workload in workloads] + [Job(model, COMPILED) for model in models]
    chosen = [job for job in jobs if job.contender in (OURS, *peers) or isinstance(job.case, Copy)]
    return sorted(chosen, key=lambda job: job.choice // CANDIDATES_AT_ONCE)


def run(
    jobs: Sequence[Job], worker: Worker, budget: float, clock: Callable[[], float] = time.monotonic
) -> tuple[dict[str, Any], dict[Job, Result]]:
    """What the results were taken on, and one result for every job. Ctrl-C keeps those so far."""
    start = clock()
    results = dict.fromkeys(jobs, Result("skipped", "the run was interrupted"))
    try:
        machine = worker(None, seconds=budget)
        progress(f"gpu: {machine['gpu']}, target {machine['target']}")
        try:
            results.update(each_result(jobs, worker, lambda: start + budget - clock()))
        except KeyboardInterrupt:
            progress("gpu: interrupted")
    except WorkerError as error:
        raise Error(f"the GPU benchmark cannot start: {error}") from None
    finally:
        worker.stop()
    return machine | {"seconds": round(clock() - start)}, results


def draw(report: Report, path: Path) -> None:
    try:
        from bench.report import chart
    except ImportError as error:
        progress(f"no chart: {error}")
    else:
        chart.write(report, path)
        progress(f"wrote {path}")


def each_result(jobs: Sequence[Job], worker: Worker, left: Callable[[], float]) -> Iterator[tuple[Job, Result]]:
    out_of_time = Result("skipped", "the time budget ran out")
    for job in jobs:
        if package := job.missing_package():
            yield job, Result("missing", f"{package} is not installed")
        elif left() < _LEAST_SECONDS:
            yield job, out_of_time
        else:
            result = _attempt(job, worker, min(left(), _MODEL_SECONDS if isinstance(job.case, Model) else _JOB_SECONDS))
            result = out_of_time if result.status == "failed" and left() <= 0 else result
            if result.status != "none":
                outcome = figure(result.microseconds, " µs") or f"{result.status}: {result.note}"
                progress(f"gpu: {job.name}: {outcome}")
            yield job, result


def _attempt(job: Job, worker: Worker, seconds: float) -> Result:
    result: Result
    try:
        result, is_usable = worker(job, seconds=seconds)
    except WorkerError as error:
        result, is_usable = Result("failed", str(error).partition("\n")[0]), False
    if not is_usable:
        worker.stop()
    return result
