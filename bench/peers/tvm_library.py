"""ResNet-50 compiled inside TVM, by our pass and by DLight. Each compile has a new process and an empty cache."""

from __future__ import annotations

import importlib.util
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from bench.peers.dlight import PeerError, compile_with_headers
from bench.report.tables import Table, figure, one_line, progress
from lightsched.errors import Error
from lightsched.tools.worker import Worker, WorkerError

OURS, DLIGHT = COMPILERS = "lightsched", "DLight"
RESNET_50: dict[str, Any] = {"blocks": (3, 4, 6, 3), "width": 64, "side": 224, "classes": 1000}
_TOLERANCE = 0.05  # of the largest score. DLight sums in float16


@attrs.frozen
class Figures:
    cpu: float  # seconds from the Relax module to the exported library, with those of its C++ compiler
    wall: float
    library_bytes: int
    microseconds: float | None = None  # of a call on the GPU, and the scores that it gave
    scores: list[float] | None = None


def measure(compiler: str, arch: str, on_gpu: bool = False, seconds: float | None = None) -> Figures | str:
    """The figures, or why there are none."""
    progress(f"tvm: ResNet-50 by {compiler}")
    worker = Worker(_measurer)
    with tempfile.TemporaryDirectory() as folder:
        try:
            return worker(compiler, arch, RESNET_50, folder, on_gpu, seconds=seconds)
        except WorkerError as error:
            return str(error)
        finally:
            worker.stop()


def is_installed() -> bool:
    return importlib.util.find_spec("tvm") is not None


def _measurer() -> Callable[..., Figures]:
    return _measure


def _measure(compiler: str, arch: str, model: Mapping[str, Any], folder: str, on_gpu: bool) -> Figures:
    # TVM then stops at its CUDA text, with a driver or without, and NVRTC takes that as it takes ours.
    os.environ.update(LIGHTSCHED_CACHE_DIR=folder, TVM_COMPILE_FORCE_FALLBACK="1")
    import tvm

    from examples.inside_tvm import resnet
    from lightsched.tvm import get_default_pipeline

    limits = {"max_shared_memory_per_block": 49152, "max_threads_per_block": 1024, "thread_warp_size": 32}
    # DLight takes "sm_90a" for a GPU with no tensor cores.
    target = tvm.target.Target({"kind": "cuda", "arch": arch.rstrip("a"), **limits}, host="llvm")
    mod, path = resnet(**model), os.path.join(folder, "model.so")
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    try:
        pipeline = get_default_pipeline(target) if compiler == OURS else "default"
        executable = tvm.compile(mod, target, relax_pipeline=pipeline)
        executable.export_library(path)
        for module in executable.mod._collect_from_import_tree(lambda each: each.kind == "cuda"):
            compile_with_headers(module.inspect_source("cuda"), arch)
    except (PeerError, ValueError, TypeError, AssertionError) as error:
        raise Error(one_line(error)) from None
    figures = Figures(sum(os.times()[:4]) - cpu, time.perf_counter() - wall, os.path.getsize(path))
    if not on_gpu:
        return figures
    tvm.register_global_func("tvm_callback_cuda_compile", lambda code: compile_with_headers(code, arch).cubin, True)
    device, rng, arguments = tvm.cuda(0), np.random.default_rng(0), []
    for position, param in enumerate(mod["main"].params):
        shape = tuple(map(int, param.ty.shape))
        terms = 1 if not position else 100 if len(shape) == 1 else shape[0] if len(shape) == 2 else np.prod(shape[1:])
        arguments.append(tvm.runtime.tensor((rng.normal(size=shape) / terms**0.5).astype("float16"), device))
    machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(path), device)
    scores = machine["main"](*arguments).numpy().ravel().tolist()
    machine.save_function("main", "timed", *arguments, include_return=False)
    times = machine.time_evaluator("timed", device, number=20, repeat=9)().results
    return attrs.evolve(figures, microseconds=1e6 * statistics.median(times), scores=scores)


def table(arch: str, results: Mapping[str, Figures | str]) -> Table:
    measured = {name: each for name, each in results.items() if isinstance(each, Figures)}
    rows = [
        [
            name,
            figure(f.cpu, " s"),
            figure(f.wall, " s"),
            figure(f.library_bytes / 1e6, " MB"),
            figure(f.microseconds, " µs"),
        ]
        for name, f in measured.items()
    ]
    notes = [f"{name} fails: {reason}." for name, reason in results.items() if name not in measured]
    failed = OURS in results and OURS not in measured
    if len(measured) == len(COMPILERS):
        ours, theirs = measured[OURS], measured[DLIGHT]
        notes.append(f"lightsched takes {ours.cpu / theirs.cpu:.2f} of DLight's CPU time to compile.")
        if ours.scores and theirs.scores:
            gap = np.abs(np.subtract(ours.scores, theirs.scores)).max() / np.abs(theirs.scores).max()
            failed = not gap <= _TOLERANCE
            notes.append(f"The two libraries' scores differ by {gap:.2%} of the largest{': WRONG' * failed}.")
    header = ["Compiler", "To compile, CPU", "Wall clock", "Library", "A call on the GPU"]
    title = f"ResNet-50 compiled inside TVM for {arch}, from a cold cache"
    return Table("tvm", title, header, rows, notes, failed).without_empty_columns()
