"""Commands under a time limit. Each has a process group of its own, so that nothing it starts outlives it."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import attrs

CHECKOUT = Path(__file__).resolve().parents[2]
_POLL_SECONDS = 0.05
_DYING_SECONDS = 2  # a process that is stuck in the driver may never end


@attrs.frozen
class Command:
    words: Sequence[str]
    log: Path  # both its output and its errors are added to it
    environment: Mapping[str, str] = attrs.field(factory=dict)

    def output(self) -> str:
        return self.log.read_text("utf-8", errors="replace")


@attrs.frozen
class Ending:
    """With no status, the command was stopped or never started."""

    status: int | None = None
    started: bool = True


def run_all(
    commands: Sequence[Command],
    seconds: float,
    at_once: int = 1,
    each: float | None = None,
    ended: Callable[[int, Ending], None] = lambda number, ending: None,
) -> list[Ending]:
    """Run the commands in the checkout, in order, for `seconds` in all and `each` for any one.

    `ended` hears of each as it ends, unless it was cut short because `seconds` ran out.
    """
    deadline = time.monotonic() + seconds
    endings, waiting = [Ending(started=False)] * len(commands), list(enumerate(commands))
    running: dict[int, tuple[subprocess.Popen[bytes], float]] = {}
    try:
        while running or (waiting and time.monotonic() < deadline):
            while waiting and len(running) < at_once and time.monotonic() < deadline:
                number, command = waiting.pop(0)
                running[number] = _start(command), min(deadline, time.monotonic() + (each or seconds))
            time.sleep(_POLL_SECONDS)
            for number, (process, limit) in list(running.items()):
                if (status := process.poll()) is not None or time.monotonic() >= limit:
                    endings[number] = Ending(status)
                    _stop(running.pop(number)[0])
                    if status is not None or limit < deadline:
                        ended(number, endings[number])
    finally:
        for process, _ in running.values():
            _stop(process)
    return endings


def _start(command: Command) -> subprocess.Popen[bytes]:
    with command.log.open("ab") as log:
        return subprocess.Popen(
            command.words,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            cwd=CHECKOUT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", **command.environment},
            process_group=0,
        )


def _stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_DYING_SECONDS)
