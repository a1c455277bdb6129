"""All that a GPU is wanted for, most valuable first, within a deadline. The next call goes on from there."""

from __future__ import annotations

import contextlib
import functools
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from bench.gpu import ahead
from bench.gpu import jobs as gpu
from bench.gpu.journal import Journal
from bench.gpu.steps import BLOCKED, FAILED, FAILING, PASSED, STEPS, UNFINISHED, Outcome, Step, Turn, report_of
from bench.report.tables import Table, places_in, progress, update_page
from lightsched.errors import Error
from lightsched.runtime import cache, loading
from lightsched.runtime.compiler import nvrtc_version
from lightsched.target import cuda_driver as driver
from lightsched.target.gpus import as_target
from lightsched.tools.files import replacing
from lightsched.tools.specimens import specimens_for
from lightsched.tools.worker import Worker

SUMMARY = "summary.md"
DEADLINE_SECONDS = 540
_CLOSING_SECONDS = 15  # to stop the processes and draw the chart
_LEAST_SECONDS = 5  # no step has a turn with less


def run(names: Sequence[str], folder: Path, deadline: float, clock: Callable[[], float] = time.monotonic) -> int:
    """Go on with the steps named, or all. 0 if they passed, 1 if one did not, and 3 if there is only more to do."""
    end = clock() + deadline - min(_CLOSING_SECONDS, deadline / 4)
    if reason := loading.why_unusable():
        raise Error(f"`hardware` needs a GPU: {reason}")
    if sys.platform != "linux":
        raise Error("`hardware` needs Linux; here, run `lightsched doctor`, `pytest` and `python -m bench` in turn")
    folder = folder.absolute()  # the steps' processes start in the checkout
    journal, target = _prepare(folder), as_target("cuda")
    steps, ended = [step for step in STEPS if step.name in names or not names], journal.read("step")
    results = {step.name: ended.get(step.name, UNFINISHED) for step in steps}
    worker = Worker(functools.partial(gpu.open_session, "cuda", folder / "benchmark.txt"))

    def waiting() -> list[Step]:
        return [step for step in steps if results[step.name] in (UNFINISHED, FAILING)]

    def take(step: Step, seconds: float) -> None:
        if seconds >= _LEAST_SECONDS:
            stop = clock() + seconds
            results[step.name] = _take(step, Turn(folder, journal, worker, lambda: stop - clock()))

    timed = journal.read("job")
    titles = [each.title for each in specimens_for(target) if results.get("doctor") == UNFINISHED]
    jobs = [job for step in waiting() for job in step.jobs if job.name not in timed]
    with contextlib.ExitStack() as stack:
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the steps' processes would stay
        stack.callback(signal.signal, signal.SIGTERM, previous)
        stack.callback(worker.stop)
        stack.enter_context(ahead.compiling([*titles, *jobs], target))
        # First the steps that have a share divide the time, so that none can starve the next. Then order decides.
        sharing = [step for step in waiting() if step.share]
        for position, step in enumerate(sharing):
            take(step, (end - clock()) * step.share / sum(each.share for each in sharing[position:]))
        for step in waiting():
            take(step, end - clock())
    if report := report_of(journal):
        gpu.draw(report, folder / "gpu.png")
    print(*(f"{name}: {result}" for name, result in results.items()), f"wrote {folder / SUMMARY}", sep="\n")
    if waiting():
        print("The same command goes on from here.")
    return 1 if {*results.values()} - {PASSED, UNFINISHED} else 3 if waiting() else 0


def _prepare(folder: Path) -> Journal:
    page, journal, conditions = folder / SUMMARY, Journal(folder / "journal.jsonl"), _conditions()
    if page.exists() and not places_in(page) >= {step.name for step in STEPS}:
        raise Error(f"{page} is not a summary of these steps; choose another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = journal.read("condition")
        for name, value in conditions.items():
            if name not in earlier:
                journal.add("condition", name, value)
            elif earlier[name] != value:
                raise Error(f"{folder} has results for {name} {earlier[name]}, not {value}; choose another folder")
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}") from None
    if not page.exists():
        head = "# lightsched on a GPU\n\n" + ", ".join(f"{name} {value}" for name, value in conditions.items()) + ".\n"
        parts = (
            f"## {s.name}\n\n{s.purpose}.\n\n<!-- table: {s.name} -->\n\nNot run.\n\n<!-- end -->\n" for s in STEPS
        )
        with replacing(page) as file:
            file.write("\n".join([head, *parts]).encode())
    return journal


def _conditions() -> dict[str, str]:
    """What must stay the same, for the results of several calls to be read as one."""
    device = driver.current_gpu()
    assert device is not None
    return {
        "GPU": device.name,
        "NVRTC": ".".join(map(str, nvrtc_version())),
        "source": cache.digest_of_our_source()[:12],
    }


def _take(step: Step, turn: Turn) -> str:
    began, seconds = time.strftime("%Y-%m-%d %H:%M %Z"), turn.left()

    def record(outcome: Outcome) -> Table:
        row = [outcome.result, began, round(seconds - turn.left())]
        table = Table(step.name, step.name, ["Result", "Last turn began", "Seconds"], [row], [outcome.details])
        update_page(turn.folder / SUMMARY, [table])
        return table

    progress(f"{step.name}: {step.purpose}, for at most {seconds:.0f} s")
    if not step.jobs:
        turn.worker.stop()  # frees the GPU's memory
    try:
        for outcome in step.run(turn, step.jobs):
            record(outcome)
    except Error as error:
        outcome = Outcome(BLOCKED, f"{error}.")
    finally:
        if step.jobs and (report := report_of(turn.journal)):
            report.write(turn.folder / "gpu.json")
    print(f"## {step.name}\n\n{record(outcome).markdown()}", flush=True)
    if outcome.result in (PASSED, FAILED):
        turn.journal.add("step", step.name, outcome.result)
    return outcome.result
