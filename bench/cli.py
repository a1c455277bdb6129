"""python -m bench: time lightsched beside its peers on a GPU, or with none, count and time what can be."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import functools
import importlib.metadata
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.gpu import ahead, hardware
from bench.gpu import jobs as gpu
from bench.gpu.steps import STEPS
from bench.peers import triton_peer, tvm_library
from bench.peers.dlight import DLight
from bench.report.gpu_report import Report
from bench.report.results import BARE, COMPILED, CUDNN, EAGER, FLASH, MODELS, SCALED_MM, TRITON, ZOO, Model
from bench.report.tables import Table, places_in, progress, update_page
from bench.static import compile_times, machine_code, scaling, startup
from bench.workloads import subjects
from bench.workloads.catalogue import SWEEPS, WORKLOADS
from bench.workloads.subjects import Subject
from lightsched.errors import Error
from lightsched.runtime import loading
from lightsched.runtime.compiler import nvrtc_version
from lightsched.target.gpus import as_target
from lightsched.tools.worker import Worker

_HOST_SECTIONS = ("code", "profile", "compile", "tvm", "scaling", "calls", "training", "zoo", "startup")
_HOST_TARGETS = ("sm_80", "sm_90a")
_PEERS = {"bare": BARE, "eager": EAGER, "compile": COMPILED, "triton": TRITON}
_PEERS |= {"flash": FLASH, "cudnn": CUDNN, "scaled_mm": SCALED_MM}
_SECTIONS = """\
sections (the default is gpu if there is a GPU, and else all the others):
  gpu       check, then time lightsched, PyTorch eager, torch.compile and Triton
  code      count what is in the machine code, beside DLight's and Triton's
  profile   occupancy, bank conflicts and sector efficiency, from simulated blocks
  compile   time from function to CUDA text and to machine code, beside DLight and Triton
  tvm       time to compile ResNet-50 inside TVM, with our pass and with DLight
  scaling   time to read and schedule long chains and diamonds of stages
  calls     Python's time in a repeated call
  training  launches and saved bytes of a training step, and the machine code of a convolution's gradients
  zoo       launches and written bytes of pieces of current models
  startup   time from each way in to the first result, with the cache empty and full

`python -m bench hardware` runs all that a GPU is wanted for; it has a --help of its own.
"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, epilog=_SECTIONS, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION")
    add(
        "--only", nargs="+", default=["*"], metavar="NAME", help="the functions to take; patterns such as 'gemm_*' work"
    )
    add("--list", action="store_true", help="list the workloads and models, and stop")
    add("--target", action="append", help="default: the GPU present for gpu, else sm_80 and sm_90a; may be repeated")
    add("--update", type=Path, metavar="PAGE", help="also put the tables in their places in a Markdown page")

    add = parser.add_argument_group("with a GPU").add_argument
    add("--budget", type=float, default=gpu.BUDGET_SECONDS, metavar="SECONDS", help="default: %(default)s")
    add("--peers", nargs="*", choices=_PEERS, default=list(_PEERS), help="default: all")
    add("--candidates", type=int, default=0, metavar="N", help="also time the cost model's N next best tiles")
    add("-o", "--output", type=Path, default=Path("bench-results"), metavar="DIR", help="for gpu.json and gpu.png")

    add = parser.add_argument_group("with no GPU").add_argument
    add("--tvm-python", metavar="PYTHON", help="a Python that has TVM, for DLight; default: this one, if it has")
    add(
        "--scripts", type=Path, metavar="DIR", help="also time a folder of TVMScript files to CUDA text (TVM runs them)"
    )
    add("--scripts-only", action="store_true", help="give those files every section, in place of the workloads")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """0 if lightsched got everything right, 1 if it did not, and 2 if the benchmark could not run."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        return _hardware(arguments[1:]) if arguments[:1] == ["hardware"] else _sections(arguments)
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _hardware(arguments: Sequence[str]) -> int:
    names = [step.name for step in STEPS]
    steps = "steps:\n" + "".join(f"  {step.name:12}{step.purpose}\n" for step in STEPS)
    parser = argparse.ArgumentParser(
        "python -m bench hardware",
        description=hardware.__doc__,
        epilog=steps,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("steps", nargs="*", metavar="STEP", help="default: all")
    add("-o", "--output", type=Path, default=Path("bench-results"), metavar="DIR", help=f"for {hardware.SUMMARY}")
    add("--deadline", type=float, default=hardware.DEADLINE_SECONDS, metavar="SECONDS", help="default: %(default)s")
    options = parser.parse_intermixed_args(arguments)
    if unknown := [name for name in options.steps if name not in names]:
        parser.error(f"unknown step {unknown[0]!r}; choose from {', '.join(names)}")
    if not 10 <= options.deadline < 1e6:
        parser.error("--deadline must be a number of seconds, from 10 to a million")
    return hardware.run(options.steps, options.output, options.deadline)


def _sections(arguments: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.sections if name not in ("gpu", *_HOST_SECTIONS)]:
        parser.error(f"unknown section {unknown[0]!r}; choose from gpu, {', '.join(_HOST_SECTIONS)}")
    if not 0 < options.budget < 1e6 or options.candidates < 0:
        parser.error("--budget must be a positive number of seconds, and --candidates must not be negative")
    if options.scripts_only and not options.scripts:
        parser.error("--scripts-only needs --scripts")
    if options.list:
        print(*WORKLOADS, *MODELS, *ZOO, sep="\n")
        return 0
    failed, places = False, places_in(options.update) if options.update else set()
    for table in _tables(options):
        print(f"## {table.title}\n\n{table.markdown()}", flush=True)
        failed |= table.failed
        if table.key in places:
            update_page(options.update, [table])
    return int(failed)


def _tables(options: argparse.Namespace) -> Iterator[Table]:
    for target in options.target or ():
        as_target(target)
    scripts = subjects.in_folder(options.scripts) if options.scripts else []
    names = [each.name for group in (WORKLOADS, MODELS, ZOO, scripts) for each in group]
    if unmatched := [pattern for pattern in options.only if not fnmatch.filter(names, pattern)]:
        raise Error(f"no function is named {unmatched[0]!r}; --list shows them")
    chosen = {name for pattern in options.only for name in fnmatch.filter(names, pattern)}

    sections = options.sections
    if "tvm" in sections and not tvm_library.is_installed():
        raise Error("the tvm section needs TVM in this Python; run: pip install -e '.[tvm]'")
    if not sections and (reason := loading.why_unusable()):
        progress(f"Nothing will be timed on a GPU: {reason}.")
        sections = _HOST_SECTIONS
    if not sections or "gpu" in sections:
        yield from _gpu_tables(options, chosen)
    if set(sections) - {"gpu"}:
        scripts = [script for script in scripts if script.name in chosen]
        chosen -= SWEEPS if options.only == ["*"] else set()
        workloads = [Subject.of(workload) for workload in WORKLOADS if workload.name in chosen]
        functions, more = (scripts, []) if options.scripts_only else (workloads, scripts)
        yield from _host_tables(options, sections, functions, more)
    if "training" in sections and (steps := [m for m in MODELS if m.trains and m.name in chosen]):
        yield from _training_tables(steps, (options.target or _HOST_TARGETS)[0])
    if "zoo" in sections and (pieces := [each for each in ZOO if each.name in chosen]):
        yield from _zoo_tables(pieces, (options.target or _HOST_TARGETS)[-1])
    if "startup" in sections and (options.sections or options.only == ["*"]):
        yield from startup.tables((options.target or _HOST_TARGETS)[-1])


def _zoo_tables(pieces: Sequence[Model], target: str) -> Iterator[Table]:
    if not importlib.util.find_spec("torch"):
        progress("The zoo section is left out: it needs PyTorch.")
        return
    from bench.static import zoo

    yield zoo.table(pieces, target)


def _training_tables(steps: Sequence[Model], target: str) -> Iterator[Table]:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        progress("The training section is left out: it needs PyTorch and transformers.")
        return
    from bench.static import training

    yield training.step_table(steps, target)
    if any(step.kind == "resnet" for step in steps):
        yield training.gradient_table(target)


def _gpu_tables(options: argparse.Namespace, chosen: set[str]) -> Iterator[Table]:
    target, *others = options.target or ["cuda"]
    if others:
        raise Error("the gpu section takes one --target")
    if reason := loading.why_unusable():
        raise Error(f"the gpu section needs a GPU: {reason}")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot write to {options.output}: {error.strerror}") from None
    workloads, models = [w for w in WORKLOADS if w.name in chosen], [m for m in MODELS if m.name in chosen]
    models += [each for each in ZOO if each.name in chosen and options.only != ["*"]]  # they would outlast the budget
    jobs = gpu.plan(workloads, models, [_PEERS[peer] for peer in options.peers], options.candidates)
    with ahead.compiling(jobs, as_target(target)):
        report = Report(*gpu.run(jobs, Worker(functools.partial(gpu.open_session, target)), options.budget))
    yield from report.tables()
    report.write(options.output / "gpu.json")
    progress(f"wrote {options.output / 'gpu.json'}")
    gpu.draw(report, options.output / "gpu.png")


def _host_tables(
    options: argparse.Namespace, sections: Sequence[str], functions: list[Subject], scripts: list[Subject]
) -> Iterator[Table]:
    targets = options.target or _HOST_TARGETS
    with contextlib.ExitStack() as stack:
        python = options.tvm_python or (sys.executable if tvm_library.is_installed() else None)
        dlight = None
        if python and {"code", "compile"} & set(sections):
            dlight = stack.enter_context(contextlib.closing(DLight(python)))
        if "compile" in sections:
            yield _machine_table(dlight)
            arch = as_target(targets[0]).arch
            for key, what, group in (("compile", "functions", functions), ("compile-scripts", "files", scripts)):
                if written := [each for each in group if each.script]:
                    times = compile_times.measure(written, targets[0], dlight, to_binary=group is functions)
                    yield compile_times.table(key, f"Median compile times for {arch}, {len(written)} {what}", times)
        if "code" in sections and functions:
            yield from (machine_code.code_table(functions, target, dlight) for target in targets)
    if "profile" in sections and functions:
        yield from (machine_code.profile_table(functions, target) for target in targets)
    if "tvm" in sections and tvm_library.is_installed():
        arch = as_target(targets[0]).arch
        yield tvm_library.table(arch, {name: tvm_library.measure(name, arch) for name in tvm_library.COMPILERS})
    if "scaling" in sections:
        yield scaling.scaling_table(targets[0])
    if "calls" in sections:
        yield scaling.calls_table()


def _machine_table(dlight: DLight | None) -> Table:
    row = [
        f"{_processor()}, {os.cpu_count()} cores",
        platform.python_version(),
        ".".join(map(str, nvrtc_version())),
        importlib.metadata.version("triton") if triton_peer.is_installed() else "not installed",
        dlight.version if dlight else "not used; see --tvm-python",
    ]
    return Table("machine", "This machine", ["Processor", "Python", "NVRTC", "Triton", "TVM"], [row])


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
