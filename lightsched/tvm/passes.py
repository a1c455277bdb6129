"""The pass that takes DLight's place, and TVM's CUDA pipeline with the pass in it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax.backend.cuda import pipeline as cuda

from lightsched.api import apply_default_schedule
from lightsched.describe import program_of
from lightsched.errors import Error
from lightsched.plan import Rule
from lightsched.rules import DEFAULT_RULES
from lightsched.runtime.cache import key_of
from lightsched.runtime.compiler import compile_kernels
from lightsched.runtime.program import Program
from lightsched.schedule.driver import check_options
from lightsched.schedule.naming import KernelTable
from lightsched.schedule.result import Schedule
from lightsched.target import Target
from lightsched.target.gpus import as_target
from lightsched.tools.progress import Progress
from lightsched.tvm import launcher, linking
from lightsched.tvm.host import HostFunction, Link, check_dense, check_no_assertion
from lightsched.tvm.layout import Layout
from lightsched.tvm.workspaces import with_workspaces_as_outputs


@attrs.frozen
class Outcome:
    """What became of a PrimFunc."""

    status: str  # "scheduled"; "skipped" if it needs no schedule of ours; "refused" if it is left for DLight
    reason: str
    schedule: Schedule | None = attrs.field(default=None, repr=False)


@tvm.transform.module_pass(opt_level=0, name="lightsched.ApplyDefaultSchedule")
class ApplyDefaultSchedule:
    """Give each unscheduled PrimFunc lightsched's kernels. A function that is refused stays as it is.

    `rules` and `tf32` are those of `lightsched.apply_default_schedule`. `target` names the GPU to plan for, in place
    of TVM's current target. After a run, `outcomes` and `explain()` say which function went which way.
    """

    def __init__(self, *, rules: Sequence[Rule] | None = None, tf32: bool = False, target: Any = None) -> None:
        check_options(DEFAULT_RULES if rules is None else rules, tf32)
        self._rules, self._tf32 = rules, tf32
        self._target = None if target is None else as_target(target)
        self.outcomes: dict[str, Outcome] = {}

    if TYPE_CHECKING:  # the decorator adds it

        def __call__(self, mod: Any) -> Any: ...

    def explain(self) -> str:
        """A line for each PrimFunc of the last module."""
        width = max(map(len, self.outcomes), default=0)
        return "\n".join(f"{name:{width}}  {each.status:9}  {each.reason}" for name, each in self.outcomes.items())

    def transform_module(self, mod: Any, _: Any) -> Any:
        self.outcomes = {}
        called = _mentioned_by(mod, relax.Function)
        # TVM does this later, when a reshape that had become a launcher's call would stay a copy.
        mod = relax.transform.RewriteDataflowReshape()(mod).clone()
        for name in _remove_unused(mod, called):
            self.outcomes[name] = Outcome("skipped", "it is a reshape, which is now a view")
        with Progress() as progress:
            hosts, programs = self._schedule(mod, progress)
            cubins = _compile(programs, progress)
        self.outcomes = dict(sorted(self.outcomes.items()))
        if not hosts:
            return mod

        # A library may hold the launchers of several runs of the pass.
        unit = "lightsched_" + key_of(*(json.dumps(program.to_json()) for program in programs))[:12]
        anchor = linking.add_anchor(mod, f"{unit}_anchor")
        links = {name: Link(f"{unit}_{i}_{launcher.word(name)}", anchor) for i, name in enumerate(hosts)}
        for name, host in hosts.items():
            mod[mod.get_global_var(name)] = host.borrowing(links[name])
        needy = {name: (host, links[name]) for name, host in hosts.items() if host.layout.workspace_bytes}
        mod = with_workspaces_as_outputs(mod, needy)
        _remove_unused(mod, called & needy.keys())
        linking.attach(
            mod, unit, launcher.source_of({links[name].symbol: hosts[name].layout for name in hosts}, cubins)
        )
        return mod

    def _schedule(self, mod: Any, progress: Progress) -> tuple[dict[str, HostFunction], list[Program]]:
        functions = {var.name_hint: f for var, f in mod.functions_items() if isinstance(f, tirx.PrimFunc)}
        subroutines, kernels = _mentioned_by(mod, tirx.PrimFunc), KernelTable()
        hosts: dict[str, HostFunction] = {}
        programs: list[Program] = []
        for position, (name, function) in enumerate(sorted(functions.items()), 1):
            if linking.is_plumbing(function):
                continue
            if reason := _why_skipped(function, name in subroutines):
                self.outcomes[name] = Outcome("skipped", reason)
                continue
            progress(f"lightsched: scheduling {name}, {position} of {len(functions)}")
            target = self._target_of(function)
            try:
                check_dense(function)
                check_no_assertion(function)
                named = function.with_attr("global_symbol", launcher.word(name))  # a private one prints as `main`
                with kernels.shared():
                    schedule = apply_default_schedule(named, target, rules=self._rules, tf32=self._tf32)
                program = program_of(schedule)
                if programs and program.arch != programs[0].arch:
                    raise Error(f"it is for {program.arch}, and the functions before it are for {programs[0].arch}")
                hosts[name] = HostFunction.of(function, Layout.of(program.functions[0]))
            except Error as error:
                self.outcomes[name] = Outcome("refused", str(error))
                continue
            programs.append(program)
            rules = dict.fromkeys(launch.origin.rule for launch in hosts[name].layout.launches)
            self.outcomes[name] = Outcome("scheduled", ", ".join(rules) or "it needs no kernel", schedule)
        return hosts, programs

    def _target_of(self, function: Any) -> Target:
        given = self._target or function.attrs.get("target") or tvm.target.Target.current(allow_none=True)
        if given is None:
            raise Error("ApplyDefaultSchedule needs a target: run it under `with target:`, or pass target=")
        return as_target(given)


def get_default_pipeline(target: Any, schedule: Any = None) -> Any:
    """TVM's default CUDA pipeline with the pass in front of DLight, for `tvm.compile(..., relax_pipeline=...)`.

    `schedule` is an ApplyDefaultSchedule of your own, to give it options or to read its outcomes afterwards.
    """
    as_target(target := tvm.target.Target(target))
    *legalise, dlight = cuda.legalize_passes(target)
    passes = [*cuda.library_dispatch_passes(target), *legalise, schedule or ApplyDefaultSchedule(), dlight]
    passes += cuda.dataflow_lower_passes(target) + cuda.finalize_passes(target)

    @tvm.transform.module_pass(opt_level=0, name="lightsched.DefaultPipeline")
    def pipeline(mod: Any, _: Any) -> Any:
        with target:
            return tvm.transform.Sequential(passes)(mod)

    return pipeline


def _why_skipped(function: Any, is_subroutine: bool) -> str | None:
    if function.attrs.get("tirx.is_scheduled"):
        return "it is scheduled already"
    if function.attrs.get("tirx.is_host_func"):
        return "it runs on the host"
    if "target" in function.attrs and (kind := function.attrs["target"].kind.name) != "cuda":
        return f"its target is {kind}"
    return "another PrimFunc calls it" if is_subroutine else None


def _compile(programs: Sequence[Program], progress: Progress) -> dict[str, bytes]:
    sources = {name: source for program in programs for name, source in program.kernels.items()}

    def report(done: int) -> None:
        progress(f"lightsched: compiled {done} of {len(sources)} kernels")

    report(0)
    compiled = compile_kernels(sources, programs[0].arch, report) if programs else {}
    return {name: each.cubin for name, each in compiled.items()}


def _mentioned_by(mod: Any, kind: type) -> set[str]:
    """The names of the functions that those of one kind refer to."""
    found: set[str] = set()
    for function in mod.functions.values():
        if isinstance(function, kind):
            tvm_ffi.structural_walk(function, (tvm.ir.GlobalVar, lambda var: found.add(var.name_hint)))
    return found


def _remove_unused(mod: Any, names: Iterable[str]) -> list[str]:
    used = _mentioned_by(mod, tvm.ir.BaseFunc)
    unused = [name for name in names if name not in used and "global_symbol" not in mod[name].attrs]
    for name in unused:
        del mod[name]
    return unused
