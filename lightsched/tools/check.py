"""Checking a schedule against the reference, at any size.

Where the simulator can afford every block, the outputs are compared end to end. Otherwise a costly
launch runs on a sample of its blocks, and each launch is checked by itself: what it wrote is
compared with the reference applied to the very buffers that it read. The rest of a sampled result
is filled with stand-in values for later launches to read, and those are never compared. A launch
that writes scratch space, which the reference knows nothing of, always runs whole.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from lightsched.analysis.index.estimates import can_estimate
from lightsched.api import reference
from lightsched.describe import buffers_of, program_of
from lightsched.ir.expr import Buffer
from lightsched.ir.function import Function, Module, Parameter, Stage
from lightsched.ir.scatters import as_scatter
from lightsched.ir.traverse import evaluate_size
from lightsched.reference import reference_at
from lightsched.runtime.call import CallPlan, Step
from lightsched.runtime.compiler import compile_source
from lightsched.runtime.executable import Executable
from lightsched.runtime.host import HostArray, as_bytes
from lightsched.runtime.sim import SimulatedCall
from lightsched.schedule.result import Schedule
from lightsched.tools import sampling
from lightsched.tools.compare import UNNOTICED_DEPTH, Comparison, Tolerance, compare, stages_for, tolerance_for
from lightsched.tools.inputs import bind_with_dims

Progress = Callable[[str], None]

_WHOLE_LAUNCH_WORK = 4e8  # see `sampling` for the unit
_SAMPLE_WORK = 2e8
_SAMPLE_BLOCKS = range(3, 193)
_EDGE_ROUNDS = 3
_WHOLE_REFERENCE_TERMS = 4e9
_SAMPLED_REFERENCE_TERMS = 2e8


@attrs.frozen
class CheckResult:
    comparisons: tuple[Comparison, ...]
    notes: tuple[str, ...]  # what was left out, if anything

    @property
    def passed(self) -> bool:
        return not any(comparison.wrong for comparison in self.comparisons)


def check(
    schedule: Schedule,
    inputs: Mapping[str, Any],
    device: str,
    blocks: int | None = None,
    seed: int = 0,
    progress: Progress = lambda message: None,
) -> CheckResult:
    """Check a schedule of one function on "gpu" or "sim". `blocks` sets the size of each launch's sample."""
    checker = _Checker(schedule, inputs, seed, progress)
    if device == "gpu":
        progress("running on the GPU")
        checker.truncated = tensor_core_depths(schedule, checker.function, checker.dims)
        return checker.compare_outputs(Executable(checker.program, device).run(checker.inputs))
    return checker.simulate(blocks)


def tensor_core_depths(schedule: Schedule, function: Function, dims: Mapping[str, int]) -> dict[Stage, int]:
    """The depth of each reduction in a launch whose machine code has tensor cores add floats."""
    depths = {stage: _depth(stage, dims) for stage in function.stages if stage.reduction}
    if sum(depths.values()) <= UNNOTICED_DEPTH:  # spares a compile
        return {}
    (scheduled,) = [each for each in schedule.functions if each.function.name == function.name]
    program, names = program_of(schedule), set()
    for launch in scheduled.launches:
        if launch.runs_at(dims):
            ptx = compile_source(program.kernels[launch.kernel.name], program.arch).ptx
            names |= set(launch.stages if re.search(r"mma\S*\.(f32\.|kind::(?!i8))", ptx) else ())
    return {stage: depth for stage, depth in depths.items() if stage.name in names}


class _Checker:
    def __init__(self, schedule: Schedule, inputs: Mapping[str, Any], seed: int, progress: Progress) -> None:
        (scheduled,) = schedule.functions
        self.function, self.buffers = scheduled.function, buffers_of(scheduled)
        self.program, self.tf32 = program_of(schedule), schedule.target.tf32
        self.dims, self.inputs = bind_with_dims(self.function, inputs)
        self.random, self.progress = np.random.default_rng(seed), progress
        self.defined = {buffer for stage in self.function.stages for buffer in stage.outputs}
        self.truncated: dict[Stage, int] = {}
        running = (each for each in scheduled.launches if each.runs_at(self.dims))
        self.in_fp8 = {stage for each in running if each.launch.math == "fp8" for stage in each.stages}
        self.notes: list[str] = []

    def compare_outputs(self, outputs: Mapping[str, HostArray]) -> CheckResult:
        self.progress("computing the reference")
        buffers = {p.name: p.output for p in self.function.parameters if p.output}
        if _terms(self.function, self.dims) > _WHOLE_REFERENCE_TERMS:
            results = [
                self._compare_at(self.function, self.inputs, name, buffer, outputs[name], None)
                for name, buffer in buffers.items()
            ]
        else:
            expected = reference(Module((self.function,)), self.inputs)
            results = [
                compare(name, outputs[name], expected[name], self._tolerance(self.function, buffer))
                for name, buffer in buffers.items()
            ]
        return CheckResult(tuple(results), tuple(self.notes))

    def simulate(self, blocks: int | None) -> CheckResult:
        (routine,) = self.program.functions
        signature, plan = routine.signature(), CallPlan(routine, self.dims)
        self.progress("compiling")
        arrays, scalars = ([self.inputs[p.name] for p in part] for part in (signature.arrays, signature.scalars))
        call = SimulatedCall(self.program, plan, arrays, scalars)

        sources: dict[int, set[int]] = {}  # what each buffer was computed from, seen through scratch space
        sampled: dict[int, HostArray] = {}  # for each result of a sample, the elements that kernels wrote
        unfilled: set[int] = set()
        whole = self._patched(plan) | sampling.sorted_positions(plan)
        for number, step in enumerate(plan.steps, 1):
            reads = [buffer for buffer in step.launch.buffers if buffer not in step.launch.writes]
            for buffer in unfilled.intersection(step.launch.buffers).difference(step.launch.writes):
                self._fill(call, buffer, sampled[buffer])
                unfilled.remove(buffer)
            # At some sizes a launch is given scratch space that none writes.
            origins = [sources.get(each, set()) if self._is_scratch(each) else {each} for each in reads]
            for buffer in step.launch.writes:
                sources.setdefault(buffer, set()).update(*origins)
            count = blocks if whole.isdisjoint(step.launch.writes) else step.blocks
            is_whole = self._run(call, step, count, f"launch {number} of {len(plan.steps)}, {step.launch.kernel}")
            for buffer in step.launch.writes:
                if not is_whole or buffer in sampled:
                    sampled[buffer] = call.written(buffer)
                    unfilled.add(buffer)
        if not sampled:
            return self.compare_outputs(dict(zip((p.name for p in signature.outputs), call.outputs(), strict=True)))

        results = [buffer for buffer in sources if not self._is_scratch(buffer)]
        if any(self.buffers[source] in self.defined for buffer in results for source in sources[buffer]):
            self.notes.append("each launch is checked by itself, against the reference on the values that it read")
        comparisons = [self._compare_launch(call, buffer, sources[buffer], sampled.get(buffer)) for buffer in results]
        return CheckResult(tuple(comparisons), tuple(self.notes))

    def _patched(self, plan: CallPlan) -> set[int]:
        """The buffers that a launch may overwrite in part. After a sample, nothing tells the stale elements."""
        has_updates = any(p.input and p.output for p in self.function.parameters)
        if not has_updates and not any(map(as_scatter, self.function.stages)):
            return set()
        writers = Counter(buffer for step in plan.steps for buffer in step.launch.writes)
        return {buffer for buffer, count in writers.items() if count > 1}

    def _is_scratch(self, buffer: int) -> bool:
        return self.program.functions[0].buffers[buffer].role != "input" and self.buffers[buffer] not in self.defined

    def _run(self, call: SimulatedCall, step: Step, count: int | None, title: str) -> bool:
        """Run a launch or a sample of it, and say whether it was the whole."""
        if any(map(self._is_scratch, step.launch.writes)) or (step.blocks <= _SAMPLE_BLOCKS.start and count is None):
            count = step.blocks
        elif count is None:
            self.progress(f"{title}: counting the work of a block")
            work = sampling.work_per_block(call, step)
            affordable = min(max(int(_SAMPLE_WORK / work), _SAMPLE_BLOCKS.start), _SAMPLE_BLOCKS[-1])
            count = step.blocks if work * step.blocks <= _WHOLE_LAUNCH_WORK else affordable
        if count >= step.blocks:
            self.progress(f"{title}: all {step.blocks} blocks")
            call.launch(step)
            return True

        done: set[int] = set()
        ran, chosen = 0, sampling.ends_and_spread(step.blocks, count, self.random)
        for rounds in itertools.count(1):  # nothing says which block has which tile, so look at what they wrote
            self.progress(f"{title}: {len(chosen)} of {step.blocks} blocks")
            ran, done = ran + call.launch(step, blocks=chosen).blocks, done | chosen
            missed = [edge for buffer in step.launch.writes for edge in self._edges_missed(call, buffer)]
            # One of several results may come from just a few blocks.
            is_one_left_out = any(call.plan.nbytes[b] and not call.written(b).any() for b in step.launch.writes)
            while is_one_left_out and count <= len(done) < step.blocks:
                count *= 2
            chosen = sampling.spread(step.blocks, count, self.random) - done
            if not missed or not chosen or (rounds >= _EDGE_ROUNDS and not is_one_left_out):
                break
        edges = f"none reached {', '.join(missed)}" if missed else "they reach every edge of the result"
        self.notes.append(f"{step.launch.kernel}: simulated {min(ran, step.blocks)} of {step.blocks} blocks; {edges}")
        return False

    def _edges_missed(self, call: SimulatedCall, buffer: int) -> list[str]:
        name, written = call.plan.routine.buffers[buffer].name, call.written(buffer).reshape(call.plan.shapes[buffer])
        return [
            f"{name}[{':, ' * axis}{end}]"
            for axis in range(written.ndim if written.size else 0)
            for end in (0, -1)
            if not written[(slice(None),) * axis + (end,)].any()
        ]

    def _fill(self, call: SimulatedCall, buffer: int, written: HostArray) -> None:
        """Complete a sampled result with values drawn from those that its blocks wrote."""
        values = call.read(buffer).reshape(-1)
        pool = values[written] if written.any() else np.zeros(1, values.dtype)
        stand_ins = np.resize(self.random.choice(pool, 1_000_003), values.size)
        call.memory.write(call.addresses[buffer], as_bytes(np.where(written, values, stand_ins)))

    def _compare_launch(
        self, call: SimulatedCall, index: int, sources: set[int], written: HostArray | None
    ) -> Comparison:
        buffer, name = self.buffers[index], call.plan.routine.buffers[index].name
        self.progress(f"computing the reference for {name}")
        if written is None and (missed := np.flatnonzero(~call.written(index))).size:
            first = tuple(map(int, np.unravel_index(missed[0], call.plan.shapes[index])))
            return Comparison(
                name, math.prod(call.plan.shapes[index]), missed.size, math.inf, f"{first} is never written"
            )
        if written is not None and written.size and not written.any():
            return Comparison(name, 0, 1, math.inf, "the sampled blocks wrote none of it")

        # The stages between what the launch read and what it wrote, as a function of their own.
        given = {self.buffers[source]: source for source in sorted(sources) if self.buffers[source] in self.defined}
        parameters = [attrs.evolve(p, output=None) for p in self.function.parameters if p.input or p.scalar is not None]
        inputs = {p.name: self.inputs[p.name] for p in parameters}
        for read, source in given.items():
            parameters.append(Parameter(f"<{read.name}>", input=read))
            inputs[parameters[-1].name] = call.read(source)
        parameters.append(Parameter("<result>", output=buffer))
        part = Function(self.function.name, tuple(parameters), tuple(stages_for(self.function, [buffer], given)))
        inputs |= {dim: self.dims[dim] for dim in part.dims if dim in self.inputs and dim not in inputs}
        positions = None if written is None else np.flatnonzero(written)
        return self._compare_at(part, inputs, name, buffer, call.read(index), positions)

    def _compare_at(
        self,
        function: Function,
        inputs: Mapping[str, Any],
        name: str,
        buffer: Buffer,
        got: HostArray,
        positions: HostArray | None,
    ) -> Comparison:
        """Compare at `positions`, or everywhere, or at as many of those as the reference can afford."""
        available = got.size if positions is None else positions.size
        terms_each = _terms(function, self.dims) / max(got.size, 1)
        count = min(max(int(_SAMPLED_REFERENCE_TERMS / max(terms_each, 1024)), 1024), available)
        chosen = np.arange(available)
        if count < available:
            chosen = np.unique(
                np.concatenate([[0, available - 1], self.random.choice(available, count, replace=False)])
            )
            self.notes.append(f"{name}: compared at {chosen.size} of the {available} elements that kernels wrote")
        positions = chosen if positions is None else positions[chosen]
        (output,) = [p.name for p in function.parameters if p.output == buffer]
        want = reference_at(function, inputs, {output: positions})[output]
        return compare(name, got.reshape(-1)[positions], want, self._tolerance(function, buffer), positions, got.shape)

    def _tolerance(self, function: Function, buffer: Buffer) -> Tolerance:
        return tolerance_for(function, buffer, self.tf32, self.truncated, self.in_fp8)


def _terms(function: Function, dims: Mapping[str, int]) -> float:
    """Roughly how many values the reference computes."""
    return sum(math.prod(_extents(stage, dims)) * _depth(stage, dims) for stage in function.stages)


def _extents(stage: Stage, dims: Mapping[str, int]) -> list[int]:
    return [evaluate_size(axis.extent, dims) for axis in stage.axes]


def _depth(stage: Stage, dims: Mapping[str, int]) -> int:
    """The terms of each result. An extent that varies counts as the stage's longest axis."""
    extents = _extents(stage, dims)
    for axis in stage.reduction.axes if stage.reduction else ():
        extents.append(evaluate_size(axis.extent, dims) if can_estimate(axis.extent) else max(extents, default=1))
    return math.prod(extents[len(stage.axes) :])
