"""Progress on standard error, for work that turns out to be long."""

from __future__ import annotations

import sys
import threading
import time


class Progress:
    """Call it with each step. It says nothing at first, then names the step at hand every few seconds."""

    def __init__(self, quiet_seconds: float = 2.0, repeat_seconds: float = 10.0) -> None:
        self._quiet, self._repeat = quiet_seconds, repeat_seconds
        self._step = ""
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._report, daemon=True)

    def __call__(self, step: str) -> None:
        self._step = step

    def __enter__(self) -> Progress:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._thread.join()

    def _report(self) -> None:
        start = shown_at = time.monotonic()
        shown = ""
        while not self._finished.wait(self._quiet):
            now, step = time.monotonic(), self._step
            if step and (step != shown or now - shown_at >= self._repeat):
                print(f"[{now - start:3.0f} s] {step}", file=sys.stderr, flush=True)
                shown, shown_at = step, now
