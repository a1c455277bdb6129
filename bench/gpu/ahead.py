"""Compiling into the kernel cache on the idle cores, ahead of the process that holds the GPU."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

import lightsched as ls
from bench.report.results import OURS, Job
from bench.workloads.workload import Workload
from lightsched.describe import program_of
from lightsched.rules import DEFAULT_RULES, Matmul
from lightsched.runtime.compiler import compile_source
from lightsched.target import Target
from lightsched.tools.specimens import SPECIMENS

_MOST_PROCESSES = 32  # more would only take memory: the GPU could not keep up with them


def candidate_rules(choice: int) -> list[Any]:
    return [attrs.evolve(rule, choice=choice) if isinstance(rule, Matmul) else rule for rule in DEFAULT_RULES]


@contextlib.contextmanager
def compiling(work: Sequence[Job | str], target: Target) -> Iterator[None]:
    """Compile for these jobs and titles of specimens, in order, until the block ends. Nothing waits for it."""
    ours = [
        each for each in work if isinstance(each, str) or (each.contender == OURS and isinstance(each.case, Workload))
    ]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with multiprocessing.get_context("spawn").Pool(min(cores, _MOST_PROCESSES, len(ours)) or 1, _give_way) as pool:
        for each in dict.fromkeys(ours):
            pool.apply_async(compile_for, (each, target))  # an error comes up again in the job itself
        yield


def compile_for(work: Job | str, target: Target) -> None:
    if isinstance(work, str):
        schedule = next(each for each in SPECIMENS if each.title == work).schedule(target)
    else:
        assert isinstance(work.case, Workload)
        schedule = ls.apply_default_schedule(work.case.module(), target, rules=candidate_rules(work.choice))
    for source in program_of(schedule).kernels.values():
        compile_source(source, target.arch)


def _give_way() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent takes Ctrl-C, and stops us
    if hasattr(os, "nice"):
        os.nice(19)  # the process that times must never wait for a core
