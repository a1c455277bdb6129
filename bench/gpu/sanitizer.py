"""NVIDIA's compute-sanitizer on each specimen, each in its own `python -m bench.sanitizer TITLE`."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from bench.gpu.journal import Journal
from bench.gpu.processes import Command, Ending, run_all
from bench.report.tables import Table
from lightsched.errors import Error
from lightsched.runtime import loading
from lightsched.target.gpus import as_target
from lightsched.tools.doctor import check_specimen
from lightsched.tools.specimens import specimens_for

_TOOLS = ("memcheck", "racecheck")
_CLEAN = "clean"
_EACH_SECONDS = 90
_MOST_AT_ONCE = 8  # by default it has ten ports for reaching its processes
# Asking the driver whether there is a context yet is an "API error". One that matters raises an exception.
_OPTIONS = {"memcheck": ("--report-api-errors", "no"), "racecheck": ()}


def sanitize(log: Path, journal: Journal, seconds: float) -> Table:
    """A row for each specimen, with None where the time ran out. `log` gets what the sanitizer said of the unclean."""
    program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if program is None:
        raise Error("compute-sanitizer, which comes with the CUDA toolkit, is not on the PATH")
    titles = [specimen.title for specimen in specimens_for(as_target("cuda"))]
    verdicts = journal.read("sanitizer")
    runs = [(tool, title) for tool in _TOOLS for title in reversed(titles)]  # the most intricate kernels first
    runs = [run for run in runs if ", ".join(run) not in verdicts]

    def record(number: int, ending: Ending) -> None:
        name, output = ", ".join(runs[number]), commands[number].output()
        verdict = verdicts[name] = _verdict(ending, output)
        with log.open("a", encoding="utf-8") as file:
            file.write(f"{name}: {verdict}\n{'' if verdict == _CLEAN else output}")
        journal.add("sanitizer", name, verdict)

    with tempfile.TemporaryDirectory() as folder:
        commands = [_command(program, *run, Path(folder, str(number))) for number, run in enumerate(runs)]
        at_once = min(max(len(os.sched_getaffinity(0)) // 2, 1), _MOST_AT_ONCE)
        run_all(commands, seconds, at_once, _EACH_SECONDS, record)
    rows = [[title, *(verdicts.get(f"{tool}, {title}") for tool in _TOOLS)] for title in titles]
    failed = any(verdict != _CLEAN for verdict in verdicts.values())
    return Table("sanitizer", "compute-sanitizer", ["Specimen", *_TOOLS], rows, failed=failed)


def _command(program: str, tool: str, title: str, log: Path) -> Command:
    options = ["--tool", tool, *_OPTIONS[tool], "--print-limit", "10", "--show-backtrace", "device"]
    return Command(
        [program, *options, sys.executable, "-m", "bench.gpu.sanitizer", title], log, {"OMP_NUM_THREADS": "1"}
    )


def _verdict(ending: Ending, output: str) -> str:
    """Clean takes both right values and the sanitizer's own word."""
    if ending.status is None:
        return "stopped at its time limit"
    summary = re.search(r"(?:ERROR|RACECHECK) SUMMARY: ((\d+) .*)", output)
    if summary and int(summary[2]):
        return summary[1]
    return _CLEAN if summary and not ending.status else f"failed with exit status {ending.status}"


if __name__ == "__main__":
    loading.context().cupy.cuda.set_allocator(None)  # in a pool's block, an overrun would be in bounds
    check_specimen(sys.argv[1], as_target("cuda"), "gpu")
