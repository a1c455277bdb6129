"""The steps of `python -m bench hardware`. Each skips what the journal has, and stops when its turn ends."""

from __future__ import annotations

import collections
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import attrs

from bench.gpu import jobs as gpu
from bench.gpu import sanitizer
from bench.gpu.journal import Journal
from bench.gpu.processes import Command, run_all
from bench.peers import tvm_library
from bench.report.gpu_report import Report
from bench.report.results import BARE, MODELS, OURS, PEERS, TRITON, ZOO, Job, Result
from bench.workloads.attention import Attention
from bench.workloads.catalogue import HEADLINES, WORKLOADS
from bench.workloads.streaming import Streaming
from lightsched.errors import Error
from lightsched.target.gpus import as_target
from lightsched.tools.worker import Worker, WorkerError

PASSED, FAILED, BLOCKED = "passed", "failed", "could not run"
UNFINISHED, FAILING = "unfinished", "unfinished, with failures"
_DOCTOR_SECONDS = 300  # it starts afresh each time, so past this it is given up
_PYTEST_CLOSING_SECONDS = 30  # for the last tests and the report
_CANDIDATES = 23
_MOST_LINES = 60  # of a log, in the summary


@attrs.frozen
class Outcome:
    result: str
    details: str  # Markdown


@attrs.frozen
class Turn:
    folder: Path
    journal: Journal
    worker: Worker
    left: Callable[[], float]  # seconds


@attrs.frozen
class Step:
    name: str
    purpose: str
    run: Callable[[Turn, Sequence[Job]], Iterator[Outcome]]  # yields how it stands, whenever that changes
    jobs: Sequence[Job] = ()
    share: int = 0  # of the deadline. With none, it gets what the steps before it leave


def report_of(journal: Journal) -> Report | None:
    """Every time so far, of all the steps."""
    results = _recorded(journal, [job for step in STEPS for job in step.jobs])
    return Report(journal.read("session")["machine"], results) if results else None


def _recorded(journal: Journal, jobs: Sequence[Job]) -> dict[Job, Result]:
    records = journal.read("job")
    return {job: Result(**records[job.name]) for job in jobs if job.name in records}


def _result(is_finished: bool, has_failures: bool) -> str:
    return (FAILED if has_failures else PASSED) if is_finished else (FAILING if has_failures else UNFINISHED)


def _python(*words: object, log: Path, seconds: float, **environment: str) -> tuple[int | None, list[str]]:
    """The exit status of `python -m ...`, or None if it was stopped, and the lines that it added to its log."""
    command = Command([sys.executable, "-m", *map(str, words)], log, environment)
    earlier = len(command.output()) if log.exists() else 0
    (ending,) = run_all([command], seconds)
    lines = command.output()[earlier:].splitlines() if ending.started else []
    return ending.status, [*lines, "(stopped)" if ending.status is None else f"(exit status {ending.status})"]


def _fenced(lines: Sequence[str]) -> str:
    return "\n".join(["````text", *lines, "````"])


def _doctor(turn: Turn, jobs: Sequence[Job]) -> Iterator[Outcome]:
    yield Outcome(UNFINISHED, "`doctor.txt` has its output so far.")
    seconds = min(turn.left(), _DOCTOR_SECONDS)
    status, lines = _python("lightsched", "doctor", "--device", "gpu", log=turn.folder / "doctor.txt", seconds=seconds)
    is_finished = status is not None or seconds == _DOCTOR_SECONDS
    has_failures = status != 0 if is_finished else any("FAILED" in line for line in lines)
    others = [line for line in lines if not line.startswith("  ok ")]
    details = f"{len(lines) - len(others)} trials passed; `doctor.txt` names them.\n\n{_fenced(others)}"
    yield Outcome(_result(is_finished, has_failures), details)


def _timed(turn: Turn, jobs: Sequence[Job]) -> Iterator[Outcome]:
    results = _recorded(turn.journal, jobs)
    try:
        machine = turn.worker(None, seconds=turn.left())
        turn.journal.add("session", "machine", machine)
    except WorkerError as error:
        if turn.left() > 0:
            raise Error(f"the GPU benchmark cannot start: {error}") from None
        if not (machine := turn.journal.read("session").get("machine")):
            yield Outcome(UNFINISHED, "Its turn ended while PyTorch was starting.")
            return

    def outcome() -> Outcome:
        tables = Report(machine, {job: results[job] for job in jobs if job in results}).tables()
        result = _result(len(results) == len(jobs), tables[0].failed)
        lacks_package = any(job.contender == OURS and each.status == "missing" for job, each in results.items())
        parts = [
            f"{len(results)} of {len(jobs)} jobs are done.\n",
            *(f"### {t.title}\n\n{t.markdown()}" for t in tables),
        ]
        return Outcome(BLOCKED if lacks_package and result == PASSED else result, "\n".join(parts).strip())

    yield outcome()
    for job, result in gpu.each_result([job for job in jobs if job not in results], turn.worker, turn.left):
        if result.status == "skipped":
            break
        results[job] = result
        if result.status != "missing":  # it may be installed before the next call
            turn.journal.add("job", job.name, attrs.asdict(result))
        if result.status != "none":
            yield outcome()
    yield outcome()


def _tests(turn: Turn, jobs: Sequence[Job]) -> Iterator[Outcome]:
    yield Outcome(UNFINISHED, "`tests.txt` has its output so far.")
    options = ["-p", "bench.gpu.gpu_tests", f"--gpu-deadline={time.time() + turn.left() - _PYTEST_CLOSING_SECONDS}"]
    options += [f"--gpu-journal={turn.journal.path}", "-p", "no:cacheprovider", "-v", "-rfE", "--tb=short"]
    options += ["-n", "auto", "--maxprocesses=16", "--max-worker-restart=1000"]
    log = turn.folder / "tests.txt"
    status, lines = _python("pytest", *options, log=log, seconds=turn.left(), OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    tests = turn.journal.read("test")
    is_finished = status in (0, 1, 5) or turn.left() > _PYTEST_CLOSING_SECONDS  # 5: no test was left
    failures = [f"FAILED {name}" for name, result in tests.items() if result == "failed"]
    if is_finished and status not in (0, 5) and not failures:
        failures = lines
    counts = ", ".join(f"{count} {result}" for result, count in collections.Counter(tests.values()).items())
    details = [
        f"{counts or 'No test has ended'}; see `tests.txt`.",
        *[_fenced(failures[-_MOST_LINES:])] * bool(failures),
    ]
    yield Outcome(_result(is_finished, bool(failures)), "\n\n".join(details))


def _sanitizer(turn: Turn, jobs: Sequence[Job]) -> Iterator[Outcome]:
    yield Outcome(UNFINISHED, "`sanitizer.txt` has its verdicts so far.")
    table = sanitizer.sanitize(turn.folder / "sanitizer.txt", turn.journal, turn.left())
    yield Outcome(_result(all(all(row) for row in table.rows), table.failed), table.markdown().strip())


def _tvm(turn: Turn, jobs: Sequence[Job]) -> Iterator[Outcome]:
    if not tvm_library.is_installed():
        raise Error("it needs TVM; run: pip install -e '.[tvm]'")
    arch, recorded = as_target("cuda").arch, turn.journal.read("tvm")
    results = {name: each if isinstance(each, str) else tvm_library.Figures(**each) for name, each in recorded.items()}

    def outcome() -> Outcome:
        table = tvm_library.table(arch, results)
        return Outcome(_result(len(results) == len(tvm_library.COMPILERS), table.failed), table.markdown().strip())

    yield outcome()
    for name in (name for name in tvm_library.COMPILERS if name not in recorded):
        result = tvm_library.measure(name, arch, on_gpu=True, seconds=max(turn.left(), 0))
        if isinstance(result, str) and turn.left() <= 0:
            return
        results[name] = result
        turn.journal.add("tvm", name, result if isinstance(result, str) else attrs.asdict(result))
        yield outcome()


def _all_steps() -> tuple[Step, ...]:
    named = {case.name: case for case in WORKLOADS}
    first = gpu.plan([named[name] for name in HEADLINES], [], [peer for peer in PEERS if peer != TRITON], 0)
    models = gpu.plan([], [model for model in MODELS if model.name in ("resnet50", "decode_1")], PEERS, 0)
    products = [each for each in WORKLOADS if not isinstance(each, Streaming | Attention)]
    # Whether a product of so few rows is better off on more SMs is the cost model's greatest doubt.
    few_rows = [each for each in products if 8 <= getattr(each, "m", 0) <= 32]
    others = [each for each in products if each not in few_rows]
    rivals = gpu.plan(few_rows, [], [BARE], _CANDIDATES)
    rivals += gpu.plan([each for each in others if each.name in HEADLINES], [], [BARE], _CANDIDATES)[1:]
    return (
        Step("doctor", "Every form of kernel, against the reference", _doctor, share=2),
        Step("headlines", "A dozen functions beside PyTorch's libraries and torch.compile", _timed, first, share=3),
        Step("models", "Two whole models beside eager and torch.compile", _timed, models, share=3),
        Step("candidates", "The cost model's other tiles, first for 8 to 32 rows", _timed, rivals, share=2),
        Step("zoo", "Pieces of current models beside eager and torch.compile", _timed, gpu.plan([], ZOO, PEERS, 0)),
        Step("tvm", "ResNet-50 as a library of TVM's, from our pass and from DLight", _tvm),
        Step("benchmark", "Every function and model, beside every peer", _timed, gpu.plan(WORKLOADS, MODELS, PEERS, 0)),
        Step("tests", "The tests that use the GPU", _tests),
        Step("sanitizer", "memcheck and racecheck on every form of kernel", _sanitizer),
        Step("tiles", "The cost model's other tiles, for the rest", _timed, gpu.plan(others, [], [], _CANDIDATES)),
    )


STEPS = _all_steps()
