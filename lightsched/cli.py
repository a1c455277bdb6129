"""The `lightsched` command. It exits with 0 for success, 1 for a failed check and 2 for bad input."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import lightsched as ls
from lightsched.analysis.index.estimates import NOMINAL_SIZE
from lightsched.describe import program_of
from lightsched.errors import Error
from lightsched.ir.expr import MAX_DIM
from lightsched.ir.function import Function, Module
from lightsched.runtime import saving
from lightsched.runtime.constants import Constants
from lightsched.runtime.executable import DEVICES, Executable, choose_device
from lightsched.runtime.program import Routine
from lightsched.schedule.result import Schedule
from lightsched.simulator import SimulatorError
from lightsched.tools import check, doctor, files, profile
from lightsched.tools.inputs import bind_with_dims, choose_dims, random_inputs
from lightsched.tools.progress import Progress
from lightsched.tools.saved_models import SavedFunction

SOURCE_FILE, DESCRIPTION_FILE = "kernels.cu", "launches.json"
_SAVED_FILES = (saving.INDEX, "*.cu", "*.safetensors")


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if hasattr(sys.stdout, "reconfigure"):  # a name may have letters that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _unwinding_on_interrupt(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("note", message)
            status = int(args.command(args))
        print(end="", flush=True)  # sys.stdout is None if the caller closed it
        return status or 2 * args.left_out
    except SimulatorError as fault:
        _complain("fault in a kernel", fault)
        return 1
    except Error as error:
        _complain("error", error)
        return 2
    except MemoryError as error:
        _complain("error", f"out of memory: {error}")
        return 2
    except KeyboardInterrupt:
        return 130
    except OSError as error:  # of standard output: files that the user names raise an Error
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        if isinstance(error, BrokenPipeError):  # `| head`
            return 141
        _complain("error", f"cannot write the output: {error}")
        return 2


@contextlib.contextmanager
def _unwinding_on_interrupt() -> Iterator[None]:
    """Before and after this, Ctrl-C ends the command on the spot. Within it there may be partial files to remove."""
    if signal.getsignal(signal.SIGINT) is not ls._exit_interrupted:
        yield
        return
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        yield
    finally:
        signal.signal(signal.SIGINT, ls._exit_interrupted)


def _complain(kind: str, message: object) -> None:
    text = str(message)
    for keyword, option in {"device='sim'": "--device sim", "with function=": "with --function"}.items():
        text = text.replace(keyword, option)
    print(f"lightsched: {kind}: {text}", file=sys.stderr)


def _explain(args: argparse.Namespace) -> int:
    if args.file.is_dir():
        return _explain_saved(args)
    schedule = _schedule(args, _module(args))
    if args.format == "json":
        print(json.dumps(schedule.report(dict(args.dim)), indent=2))
    else:
        print(schedule.explain(dict(args.dim), format=args.format))
    return 0


def _explain_saved(args: argparse.Namespace) -> int:
    if args.format == "dot":
        raise Error("a saved model has no stages to draw; choose the format text or json")
    models = [(model, model.choose_dims(dict(args.dim))) for model in _saved(args)]
    if args.format == "json":
        print(json.dumps([launch for model, dims in models for launch in model.report(dims)], indent=2))
    else:
        print("\n\n".join("\n".join(model.explain(dims)) for model, dims in models))
    return 0


def _emit(args: argparse.Namespace) -> int:
    schedule = _schedule(args, _module(args))
    source = schedule.source(args.headers)
    if args.output is None:
        print(source, end="")
        return 0
    description = json.dumps(program_of(schedule).to_json(), indent=1) + "\n"
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the folder {args.output}: {error.strerror}") from None
    with contextlib.ExitStack() as stack:  # both are written before either replaces an older one
        for name, text in ((SOURCE_FILE, source), (DESCRIPTION_FILE, description)):
            file = stack.enter_context(files.replacing(args.output / name))
            file.write(text.encode())
            file.flush()
    print(f"wrote {args.output / SOURCE_FILE} and {args.output / DESCRIPTION_FILE}")
    return 0


def _run(args: argparse.Namespace) -> int:
    just_one = args.output is not None
    source = _saved(args, just_one) if args.file.is_dir() else _module(args, just_one)
    read = [args.file, args.inputs, *(path for kind in _SAVED_FILES for path in args.file.glob(kind))]
    if args.output and any(_is_same_file(args.output, path) for path in read if path):
        raise Error(f"writing the outputs to {args.output} would replace a file that this command reads")
    # The file is opened first, so that a bad path does not cost a long run.
    with files.replacing(args.output) if args.output else contextlib.nullcontext() as file, Progress() as progress:
        jobs = _jobs(args, source, progress) if isinstance(source, Module) else _saved_jobs(args, source)
        for job, inputs, title in jobs:
            args.device = choose_device(args.device)
            progress(f"running on {_device_name(args)}")
            if isinstance(job, Schedule):
                outputs = ls.compile_and_run(job, inputs, device=args.device)
            else:
                outputs = Executable(job.program, args.device, Constants(job.constants)).run(inputs)
            print(f"{title}, on {_device_name(args)}")
            for name, array in outputs.items():
                print(f"  {name}: {_summary(array)}")
            if file:
                files.write_arrays(file, outputs)
    if args.output:
        print(f"wrote {args.output}")
    return 0


def _check(args: argparse.Namespace) -> int:
    passed = True
    with Progress() as progress:
        for schedule, inputs, title in _jobs(args, _module(args), progress):
            args.device = choose_device(args.device)
            result = check.check(schedule, inputs, args.device, args.blocks, args.seed, progress)
            print(f"{title}, on {_device_name(args)}")
            for note in result.notes:
                print(f"  {note}")
            for each in result.comparisons:
                if each.wrong:
                    print(f"  {each.name}: {each.wrong} of {each.compared} values DIFFER; {each.example}")
                else:
                    print(f"  {each.name}: {each.compared} values match; the largest error is {each.largest_error:.3g}")
            passed &= result.passed
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


def _profile(args: argparse.Namespace) -> int:
    records = []
    with Progress() as progress:
        jobs = _saved_jobs(args, _saved(args)) if args.file.is_dir() else _jobs(args, _module(args), progress)
        for job, inputs, title in jobs:
            program = program_of(job) if isinstance(job, Schedule) else job.program
            launches = profile.profile_program(program, job.target, inputs, args.blocks, progress)
            records += launches
            if not args.json:
                print(f"{title}\n\n{profile.as_text(launches) or 'no launch runs at these sizes'}\n")
    if args.json:
        print(json.dumps(records, indent=2))
    return 0


def _doctor(args: argparse.Namespace) -> int:
    return 0 if doctor.examine(args.target, args.device, lambda line: print(line, flush=True)) else 1


def _module(args: argparse.Namespace, just_one: bool = False) -> Module:
    if (args.file / saving.INDEX).exists():
        raise Error(f"{args.file} is a saved model, which only explain, run and profile take")
    module = ls.load(args.file)
    if just_one or args.function is not None or getattr(args, "inputs", None):
        module = Module((module.function(args.function),))
    _check_dims(args, module.functions)
    for name, error in module.refused.items():
        _complain("error", f"{name!r} is left out: {error}")
        args.left_out = True
    return Module(module.functions)


def _saved(args: argparse.Namespace, just_one: bool = False) -> list[SavedFunction]:
    if args.target != "cuda" or args.tf32:
        raise Error("a saved model is scheduled already, so it takes neither --target nor --tf32")
    program, constants = saving.load(args.file)
    is_one = just_one or args.function is not None or getattr(args, "inputs", None)
    names = [args.function] if is_one else [routine.name for routine in program.functions]
    functions = [SavedFunction(program.select(name), constants) for name in names]
    _check_dims(args, [each.routine for each in functions])
    return functions


def _check_dims(args: argparse.Namespace, functions: Sequence[Function | Routine]) -> None:
    known = sorted({dim for function in functions for dim in function.dims})
    for name, _ in getattr(args, "dim", ()):
        if name not in known:
            raise Error(f"there is no symbolic size {name!r}; the module has {', '.join(known) or 'none'}")


def _schedule(args: argparse.Namespace, module: Module) -> Schedule:
    return ls.apply_default_schedule(module, args.target, tf32=args.tf32)


def _jobs(args: argparse.Namespace, module: Module, progress: Progress) -> Iterator[tuple[Schedule, Any, str]]:
    """A schedule, inputs and a heading for each function."""
    for function in module.functions:
        schedule = _schedule(args, Module((function,)))
        progress("preparing the inputs")
        dims, inputs = bind_with_dims(function, _inputs(args, function))
        yield schedule, inputs, _title(function.name, schedule.target.arch, dims)


def _saved_jobs(args: argparse.Namespace, functions: list[SavedFunction]) -> Iterator[tuple[SavedFunction, Any, str]]:
    for function in functions:
        dims = {name: size for name, size in args.dim if name in function.routine.dims}
        if args.inputs:
            dims, inputs = function.bind(files.read_arrays(args.inputs) | dims)
        else:
            dims, inputs = function.bind(function.random_inputs(function.choose_dims(dims), args.seed))
        yield function, inputs, _title(function.routine.name, function.program.arch, dims)


def _title(name: str, arch: str, dims: Mapping[str, int]) -> str:
    return f"{name} for {arch}" + "".join(f", {dim} = {size}" for dim, size in sorted(dims.items()))


def _inputs(args: argparse.Namespace, function: Function) -> dict[str, Any]:
    dims = {name: size for name, size in args.dim if name in function.dims}
    if args.inputs:
        return files.read_arrays(args.inputs) | dims
    return random_inputs(function, choose_dims(function, dims), args.seed)


def _device_name(args: argparse.Namespace) -> str:
    return "the GPU" if args.device == "gpu" else "the simulator"


def _is_same_file(a: Path, b: Path) -> bool:
    return os.path.exists(a) and os.path.exists(b) and os.path.samefile(a, b)


def _summary(array: Any) -> str:
    values = array.astype(np.float64).reshape(-1)
    finite = values[np.isfinite(values)]
    text = f"{array.dtype}[{', '.join(map(str, array.shape))}]"
    if finite.size:
        text += f", min {finite.min():.6g}, mean {finite.mean():.6g}, max {finite.max():.6g}"
    return text + (f", {values.size - finite.size} not finite" if finite.size < values.size else "")


def _count(text: str, least: int = 0) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 12 and least <= int(text) <= MAX_DIM):
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from {least} to {MAX_DIM}")
    return int(text)


def _dim(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=N")
    return name, _count(size)


def _blocks(text: str) -> int:
    return MAX_DIM if text == "all" else _count(text, least=1)


def _parser() -> argparse.ArgumentParser:
    options: dict[str, dict[str, Any]] = {
        "file": dict(type=Path, help="a TVMScript file, which is read and never run; or a saved model's folder"),
        "--target": dict(default="cuda", help="such as sm_80, h100 or a TVM tag (default: the GPU present, else a100)"),
        "--function": dict(metavar="NAME", help="only this function of the module"),
        "--tf32": dict(action="store_true", help="let float32 contractions use tf32 tensor cores"),
        "--dim": dict(
            type=_dim, action="append", default=[], metavar="NAME=N", help=f"a symbolic size (default: {NOMINAL_SIZE})"
        ),
        "--inputs": dict(type=Path, metavar="IN.npz", help="inputs by parameter name (default: random)"),
        "--seed": dict(type=_count, default=0, help="for random inputs and samples"),
        "--device": dict(choices=DEVICES, default="auto", help="where kernels run (default: a GPU if there is one)"),
        "--blocks": dict(type=_blocks, metavar="N|all", help="blocks of each launch to simulate (default: by cost)"),
        "--format": dict(choices=("text", "dot", "json"), default="text", help="dot is for Graphviz"),
        "--headers": dict(choices=("paste", "include"), default="paste", help="include: leave only #include lines"),
        "--json": dict(action="store_true", help="print a list with one object per launch"),
    }
    parser = argparse.ArgumentParser(prog="lightsched", description="Fused tensor functions to CUDA kernels, by rule.")
    parser.add_argument("--version", action="version", version=doctor.version_of("lightsched"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, summary: str, names: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(function.__name__.lstrip("_"), help=summary, description=summary)
        subparser.set_defaults(command=function, left_out=False)
        for name in names.split():
            subparser.add_argument(name, **options[name])
        return subparser

    scheduling = "file --target --function --tf32"
    running = f"{scheduling} --dim --inputs --seed"
    command(_explain, "show each kernel, its rule, and who declined and why", f"{scheduling} --dim --format")
    emit = command(_emit, "print the CUDA source", f"{scheduling} --headers")
    emit.add_argument("-o", "--output", type=Path, metavar="DIR", help=f"write {SOURCE_FILE} and {DESCRIPTION_FILE}")
    run = command(_run, "run the kernels and summarise the outputs", f"{running} --device")
    run.add_argument("-o", "--output", type=Path, metavar="OUT.npz", help="save the outputs")
    command(_check, "compare the kernels with the NumPy reference", f"{running} --device --blocks")
    command(_profile, "show registers, occupancy, simulated counts and the roofline", f"{running} --blocks --json")
    command(_doctor, "test the installation and the GPU", "--target --device")
    return parser
