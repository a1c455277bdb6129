"""`lightsched doctor`: what is installed, and whether each form of kernel and each driver feature works."""

from __future__ import annotations

import importlib.metadata
import operator
import platform
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import attrs
import numpy as np

from lightsched import ops, te
from lightsched.api import apply_default_schedule
from lightsched.describe import program_of
from lightsched.errors import Error
from lightsched.runtime import cache, compiler, loading
from lightsched.runtime.executable import Executable, check_device
from lightsched.target import Target
from lightsched.target import cuda_driver as driver
from lightsched.target.arch import Arch
from lightsched.target.gpus import as_target
from lightsched.tools import probes
from lightsched.tools.check import check
from lightsched.tools.inputs import random_inputs
from lightsched.tools.specimens import ELEMENTWISE, SPECIMENS, Specimen, specimens_for
from lightsched.tools.worker import Worker, WorkerError

_START_SECONDS = 120
_TRIAL_SECONDS = {"gpu": 30, "sim": 300}  # with compiling and the reference; past this, a kernel is taken to hang
_REPORT = "This is a fault of lightsched: report it with this output."
_SAFE_FOR_WGMMA = (13, 3)  # before it, ptxas may reuse the registers that a wgmma is still reading
_UPGRADE = "pip install 'nvidia-cuda-nvrtc>=13.3,<14'"
_OLD_PTXAS = (
    "NVRTC before 13.3 can overwrite registers that a wgmma is still reading. If attention or a product of quantised "
    f"weights is wrong, first try: {_UPGRADE}"
)


@attrs.frozen
class _Trial:
    title: str
    run: Callable[[], str]  # in another process; returns a remark, or raises
    advice: str = _REPORT


def version_of(*distributions: str) -> str:
    """The version of the first of these that is installed."""
    for name in distributions:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return "not installed"


def examine(target: Any, device: str, say: Callable[[str], None]) -> bool:
    """Report line by line, and return whether all is well."""
    check_device(device)
    target = as_target(target)
    for label, text in _installation():
        say(f"{label:11} {text}")
    try:
        nvrtc = compiler.nvrtc_version()
    except Error as error:
        say(f"\nFAILED  {error}\nScheduling, explain and emit work without it.")
        return False
    if target.has("wgmma") and nvrtc < _SAFE_FOR_WGMMA:
        say(f"\n{_OLD_PTXAS}")
    if device != "sim" and (reason := loading.why_unusable()):
        say(f"\nNo GPU can be used: {reason}.")
        say("That takes an sm_75 GPU or newer, and a driver for the CUDA of CuPy and NVRTC (580 or later for CUDA 13).")
        if device == "gpu":
            return False
        device = "sim"
    device = "sim" if device == "sim" else "gpu"

    say(f"\nKernels for {target.name} ({target.arch}), on the {'GPU' if device == 'gpu' else 'simulator'}:")
    failures, worker = 0, Worker(_caller)
    try:
        for trial in _trials(target, device):
            try:
                worker(loading.why_unusable, seconds=_START_SECONDS)  # so that the trial's limit covers no imports
                say(f"  ok      {trial.title:42} {worker(trial.run, seconds=_TRIAL_SECONDS[device])}".rstrip())
            except WorkerError as error:
                worker.stop()  # after a fault in a kernel, every CUDA call of that process fails
                say(f"  FAILED  {trial.title}: {error}\n          {trial.advice}")
                failures += 1
    finally:
        worker.stop()
    say(f"\n{failures} failed." if failures else "\nAll passed.")
    return not failures


def _caller() -> Callable[..., Any]:
    return operator.call


def _installation() -> Iterator[tuple[str, str]]:
    yield "lightsched", f"{version_of('lightsched')}, on Python {platform.python_version()} and NumPy {np.__version__}"
    version, gpu = driver.version(), driver.current_gpu()
    yield "driver", f"for CUDA {version // 1000}.{version % 1000 // 10}" if version else "none"
    yield "GPU", f"{gpu.name}, sm_{gpu.capability}, {gpu.sms} SMs" if gpu else "none"
    try:
        yield "NVRTC", ".".join(map(str, compiler.nvrtc_version()))
    except Error:
        yield "NVRTC", "does not load"
    yield "CuPy", version_of("cupy-cuda13x", "cupy-cuda12x", "cupy")
    writable = cache.write(cache.key_of("doctor"), b"")
    yield "cache", f"{cache.directory()}{'' if writable else ' is not writable: set LIGHTSCHED_CACHE_DIR'}"


def _trials(target: Target, device: str) -> Iterator[_Trial]:
    def of(specimen: Specimen, advice: str) -> _Trial:
        return _Trial(specimen.title, partial(check_specimen, specimen.title, target, device), advice)

    # 13.0 is what PyTorch pins, so it stays the advice wherever its fault cannot show.
    install = _UPGRADE if target.has("wgmma") else "pip install 'nvidia-cuda-nvrtc==13.0.*'"
    reinstall = f"Check that CuPy, NVRTC and the driver are for one major version of CUDA. For CUDA 13, try: {install}"
    first, *others = specimens_for(target)
    yield _Trial("ptxas reports on every compile", partial(_compile_twice, target), reinstall)
    yield of(first, reinstall)
    portable = Arch.of(target.capability, specific=False)
    way_back = f"Schedule for target='{portable.name}', which has no such kernels. {_REPORT}"
    if target.has("tma"):
        yield _Trial("tensor map of less than 128 KiB", partial(_tensor_map, 16, target.arch, device), way_back)
        yield _Trial("tensor map of more than 128 KiB", partial(_tensor_map, 2048, target.arch, device), way_back)
        yield _Trial("cluster launch", partial(_cluster, target.arch, device), way_back)
    for specimen in others:
        yield of(specimen, _REPORT if specimen.needs in (None, *portable.features) else way_back)
    if device == "gpu":
        yield _Trial("strided views, streams and graph capture", partial(_capture, target))
        yield _Trial("graph replay", partial(_replay, target), f'Leave out mode="reduce-overhead". {_REPORT}')


def _require(condition: Any, complaint: str) -> None:
    if not condition:
        raise Error(complaint)


def _compile_twice(target: Target) -> str:
    for _ in range(2):
        compiled = compiler.run_nvrtc('extern "C" __global__ void k(int* x) { *x = 1; }', target.arch)
        _require(compiled.resources.registers, "the log has no register count")
    return ""


def check_specimen(title: str, target: Target, device: str) -> str:
    """Raise unless a specimen's values are the reference's. Returns the rules that planned it."""
    ((seed, specimen),) = [(seed, each) for seed, each in enumerate(SPECIMENS) if each.title == title]
    schedule = specimen.schedule(target)
    # With a seed of its own, a result that is never written cannot find an earlier one's values in recycled memory.
    inputs = random_inputs(schedule.functions[0].function, specimen.dims, seed)
    for each in check(schedule, inputs, device).comparisons:
        _require(not each.wrong, f"{each.wrong} of {each.compared} values differ from the reference; {each.example}")
    return ", ".join(dict.fromkeys(launch["rule"] for launch in schedule.report(specimen.dims)))


def _tensor_map(rows: int, arch: str, device: str) -> str:
    x = np.random.default_rng(0).random((rows, probes.TILE_COLUMNS)).astype(np.float16)
    loaded = Executable(probes.last_rows(arch), device)(x)
    _require(np.array_equal(loaded, x[-probes.TILE_ROWS :]), "TMA loaded wrong values")
    return ""


def _cluster(arch: str, device: str) -> str:
    ranks = Executable(probes.cluster_ranks(arch), device)().tolist()
    _require(ranks == [0, 1, 0, 1], f"the blocks' ranks in their clusters are {ranks}")
    return ""


def _replay(target: Target) -> str:
    """As the backend's "reduce-overhead" calls: two launches, with new values at new addresses each time."""
    cupy, x = loading.context().cupy, te.placeholder((256, 8), "int32", "x")
    module = te.function([x, ops.sum(x, 0) * ops.max(x)])
    function = Executable(program_of(apply_default_schedule(module, target)), "gpu")._replaying_graphs()
    values = np.random.default_rng(0).integers(100, size=(6, 256, 8), dtype=np.int32)
    calls = [(cupy.asarray(each), cupy.asarray(np.zeros(8, np.int32))) for each in values]
    for number, (each, (given, out)) in enumerate(zip(values, calls, strict=True), 1):
        function(given, out=out)
        _require(np.array_equal(out.get(), each.sum(0) * each.max()), f"call {number} gave other values")
    return ""


def _capture(target: Target) -> str:
    """Capture a call on a transposed view, and a cluster launch too if the target makes any, and replay them."""
    cupy, module = loading.context().cupy, ELEMENTWISE.module()
    function = Executable(program_of(apply_default_schedule(module, target)), "gpu")
    cluster = Executable(probes.cluster_ranks(target.arch), "gpu") if target.has("tma") else None
    (x,) = random_inputs(module.function(), {}).values()
    expected, stream = function(x), cupy.cuda.Stream(non_blocking=True)
    with stream:
        view, ranks = cupy.asarray(x.T.copy()).T, cupy.asarray(np.zeros(4, np.int32))
        function(view)  # compiles the strided copy
        if cluster:
            cluster()
        stream.begin_capture()
        try:
            result = function(view)
            if cluster:
                cluster(out=ranks)
        finally:
            graph = stream.end_capture()
        graph.launch(stream)
        _require(np.array_equal(result.get(), expected), "the replayed call gave other values")
        _require(not cluster or ranks.get().tolist() == [0, 1, 0, 1], "the replayed cluster launch went wrong")
    return "with a cluster launch" if cluster else ""
