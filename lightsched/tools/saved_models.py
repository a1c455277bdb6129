"""What the command line can say of a saved model, which has its launches but not its stages."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from lightsched.analysis.index.estimates import NOMINAL_SIZE
from lightsched.errors import Error
from lightsched.runtime import sizes
from lightsched.runtime.call import CallPlan
from lightsched.runtime.program import Program, Routine
from lightsched.runtime.signature import bind_inputs
from lightsched.schedule.explain import _field as field
from lightsched.schedule.explain import format_bytes
from lightsched.target import Target
from lightsched.target.gpus import as_target
from lightsched.tools.inputs import MOST_BYTES, inputs_by_type


@attrs.frozen
class SavedFunction:
    program: Program  # of one function
    constants: Mapping[str, Any]

    @property
    def routine(self) -> Routine:
        return self.program.functions[0]

    @property
    def target(self) -> Target:
        """A GPU that was detected has its driver's name, which we may not know, and then its architecture stands in."""
        try:
            return as_target(self.program.target)
        except Error:
            return as_target(self.program.arch)

    def choose_dims(self, given: Mapping[str, int]) -> dict[str, int]:
        """The dims given, and for the rest the nominal size, halved until it is allowed and small enough."""
        signature = self.routine.signature(self.constants)
        settled = {name: size for name, size in given.items() if name in self.routine.dims}
        settled = signature.fit_dims([(p, self.constants[p.name].shape) for p in signature.constants], settled)
        trials = [
            dict.fromkeys(self.routine.dims, NOMINAL_SIZE >> n) | settled for n in range(NOMINAL_SIZE.bit_length())
        ]
        allowed = [
            dims for dims in trials if all(sizes.evaluate(condition, dims) for condition in self.routine.requires)
        ]
        allowed = allowed or [signature.solve([], trials[0])]  # which raises, and says what the model needs

        def bytes_at(dims: Mapping[str, int]) -> int:
            return sum(CallPlan(self.routine, dims).nbytes)

        most = bytes_at(allowed[-1]) + MOST_BYTES
        return next(dims for dims in allowed if bytes_at(dims) <= most)

    def random_inputs(self, dims: Mapping[str, int], seed: int) -> dict[str, Any]:
        return inputs_by_type(self.routine.signature(), dims, seed) | self._by_name(dims)

    def bind(self, inputs: Mapping[str, Any]) -> tuple[dict[str, int], dict[str, Any]]:
        """The dims, and the checked inputs with every dim among them."""
        dims, checked = bind_inputs(self.routine.signature(self.constants), inputs)
        return dims, checked | self._by_name(dims)

    def _by_name(self, dims: Mapping[str, int]) -> dict[str, int]:
        return {name: dims[dim] for name, dim in self.routine.signature().size_names.items()}

    def report(self, dims: Mapping[str, int]) -> list[dict[str, Any]]:
        """Those keys of `Schedule.report` that a description can give."""
        return [
            {
                "function": self.routine.name,
                "name": step.launch.kernel,
                "rule": step.launch.origin.rule,
                "stages": list(step.launch.origin.stages),
                "grid": [step.blocks, 1, 1],
                "block": [step.launch.threads, 1, 1],
                "shared_bytes": step.launch.shared_bytes,
                "operations": sizes.evaluate(step.launch.origin.operations, dims),
                "notes": list(step.launch.origin.notes),
            }
            for step in CallPlan(self.routine, dims).steps
        ]

    def explain(self, dims: Mapping[str, int]) -> Iterator[str]:
        plan, signature = CallPlan(self.routine, dims), self.routine.signature()
        at = "".join(f", {name} = {size}" for name, size in dims.items())
        launches = f"{len(plan.steps)} launch{'es' * (len(plan.steps) != 1)}"
        yield f"{self.routine.name} for {self.program.arch}{at}: {launches}"
        yield f"signature: {signature}"
        yield from (f"requires: {sizes.format_size(condition)}" for condition in self.routine.requires)
        if held := self.routine.held:
            total = sum(plan.nbytes[buffer] for buffer in held)
            yield f"constants: {format_bytes(total)} on the device; launches that run once: {len(self.routine.setup)}"
        if plan.workspace_bytes:
            yield f"workspace: {format_bytes(plan.workspace_bytes)}"
        for number, step in enumerate(plan.steps, 1):
            launch = step.launch
            shared = f", {launch.shared_bytes} bytes of shared memory" if launch.shared_bytes else ""
            yield ""
            yield f"{number}. {launch.kernel}, by {launch.origin.rule}"
            yield field("stages", ", ".join(launch.origin.stages))
            yield field("writes", ", ".join(self.routine.buffers[buffer].name for buffer in launch.writes))
            yield field("launch", f"{step.blocks} x {launch.threads} threads{shared}")
            yield from (field("choice", note) for note in launch.origin.notes)
