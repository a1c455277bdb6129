"""How long a function takes to become CUDA text, and then machine code."""

from __future__ import annotations

import contextlib
import functools
import gc
import statistics
import sys
import time
from collections.abc import Sequence

import attrs

import lightsched as ls
from bench.peers import triton_peer
from bench.peers.dlight import WARM_UP, DLight, PeerError, Text, compile_with_headers
from bench.report.tables import Table, figure, progress
from bench.workloads.subjects import Subject
from lightsched.describe import program_of
from lightsched.runtime.compiler import run_nvrtc
from lightsched.target.gpus import as_target
from lightsched.tools.worker import Worker, WorkerError

_SLOWEST_SHOWN = 5


@attrs.define
class Times:
    """One compiler's seconds, by function."""

    texts: dict[str, Text] = attrs.Factory(dict)
    binaries: dict[str, float] = attrs.Factory(dict)
    failures: dict[str, str] = attrs.Factory(dict)


class ColdCompiler:
    """Our side. It meets each function once, and keeps nothing from one function to the next."""

    def __init__(self, target: str) -> None:
        self._target = as_target(target)
        self(WARM_UP.script, False)

    def __call__(self, script: str, with_nvrtc: bool) -> tuple[Text, float | None]:
        forget()
        module = ls.parse(script)
        wall, cpu = time.perf_counter(), time.process_time()
        schedule = ls.apply_default_schedule(module, self._target)
        text = Text(schedule.source(), time.perf_counter() - wall, time.process_time() - cpu)
        if not with_nvrtc:
            return text, None
        cpu = time.process_time()
        for source in program_of(schedule).kernels.values():
            run_nvrtc(source, self._target.arch)
        return text, time.process_time() - cpu


def forget() -> None:
    """Empty lightsched's caches, and free the interned expressions, which remember their analyses."""
    for name, module in list(sys.modules.items()):
        if name.startswith("lightsched."):
            for thing in list(vars(module).values()):
                if isinstance(thing, functools._lru_cache_wrapper):
                    thing.cache_clear()
    gc.collect()


def measure(subjects: Sequence[Subject], target: str, dlight: DLight | None, to_binary: bool) -> dict[str, Times]:
    """The compilers take turns on each function, so that they meet the same load on the machine."""
    ours, theirs, triton, arch = Times(), Times(), Times(), as_target(target).arch
    worker = Worker(functools.partial(ColdCompiler, target))
    with contextlib.ExitStack() as stack:
        stack.callback(worker.stop)
        for subject in subjects:
            name = subject.name
            progress(f"compile: {name}")
            try:
                ours.texts[name], seconds = worker(subject.script, to_binary)
                ours.binaries |= {name: seconds} if to_binary else {}
            except WorkerError as error:
                ours.failures[name] = str(error)
            try:
                if dlight:
                    text = theirs.texts[name] = dlight.text(subject, arch)
                    theirs.binaries |= {name: compile_with_headers(text.source, arch).seconds} if to_binary else {}
            except PeerError as error:
                theirs.failures[name] = str(error)
            try:
                if to_binary and (binaries := triton_peer.binaries(subject.workload, arch)):
                    triton.binaries[name] = statistics.median(binary.seconds for binary in binaries)
            except PeerError as error:
                triton.failures[name] = str(error)
    return {"lightsched": ours, "DLight": theirs, "Triton, one configuration": triton}


def table(key: str, title: str, times: dict[str, Times]) -> Table:
    ours, theirs = times["lightsched"], times["DLight"]
    common = [name for name in ours.texts if name in theirs.texts or not theirs.texts]

    def median(found: Times, clock: str) -> float | None:
        seconds = [getattr(found.texts[name], clock) for name in common if name in found.texts]
        return 1e3 * statistics.median(seconds) if seconds else None

    def row(compiler: str, found: Times) -> list[object]:
        slowest = max((1e3 * text.cpu for text in found.texts.values()), default=None)
        binaries = [seconds for name, seconds in found.binaries.items() if name in common or not found.texts]
        milliseconds = (figure(ms, " ms") for ms in (median(found, "cpu"), median(found, "wall"), slowest))
        binary = figure(statistics.median(binaries), " s") if binaries else None
        return [compiler, len(found.texts or found.binaries), len(found.failures), *milliseconds, binary]

    header = ["Compiler", "Compiled", "Failed", "To CUDA text, CPU", "Wall clock", "Slowest, CPU", "To machine code"]
    rows = [row(compiler, found) for compiler, found in times.items() if found != Times()]
    notes = []
    if common and theirs.texts:
        cpu, wall = ((median(ours, clock) or 0) / (median(theirs, clock) or 1) for clock in ("cpu", "wall"))
        notes.append(
            f"Over the {len(common)} functions that both compile, lightsched's median to CUDA text is "
            f"{cpu:.2f} of DLight's in CPU time and {wall:.2f} in wall-clock time."
        )
    if slowest := sorted(ours.texts, key=lambda name: -ours.texts[name].cpu)[:_SLOWEST_SHOWN]:
        listed = ", ".join(f"`{name}` {figure(1e3 * ours.texts[name].cpu, ' ms')}" for name in slowest)
        notes.append(f"lightsched's slowest: {listed}.")
    for compiler, found in times.items():
        if found.failures:
            notes.append(f"{compiler} fails on {', '.join(f'`{name}`' for name in found.failures)}.")
        for name, reason in found.failures.items():
            progress(f"{compiler} on {name}: {reason}")
    return Table(key, title, header, rows, notes, failed=bool(ours.failures)).without_empty_columns()
