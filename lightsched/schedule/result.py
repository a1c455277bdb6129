"""What scheduling returns."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import attrs

from lightsched.analysis.index.estimates import estimate
from lightsched.errors import Error
from lightsched.ir.expr import MAX_DIM
from lightsched.kernels.source import assemble
from lightsched.schedule.explain import Explanation, as_dot, as_text
from lightsched.schedule.scheduled import ScheduledFunction, bytes_moved, modelled_seconds
from lightsched.target import Target


@attrs.frozen(eq=False, repr=False)
class Schedule:
    """The kernels of a module for one target, and the reasons for them."""

    target: Target
    functions: tuple[ScheduledFunction, ...]
    refused: Mapping[str, str] = attrs.Factory(dict)  # why each of the module's other functions is left out

    def report(self, dims: Mapping[str, int] | None = None) -> list[dict[str, Any]]:
        """One JSON-ready dict per launch, in order, for the given symbolic sizes. One not given is 512."""
        dims = self._checked(dims)
        return [
            {
                "function": function.function.name,
                "name": scheduled.kernel.name,
                "rule": scheduled.rule,
                "stages": list(scheduled.stages),
                "grid": [estimate(scheduled.launch.blocks, dims), 1, 1],
                "block": [scheduled.launch.threads, 1, 1],
                "shared_bytes": scheduled.launch.shared_bytes,
                **dict(zip(("read_bytes", "written_bytes"), bytes_moved(scheduled.launch, dims), strict=True)),
                "operations": scheduled.operations(dims),
                "modelled_us": 1e6 * modelled_seconds(scheduled.launch, self.target, dims),
                "declined": [{"rule": rule, "reason": reason} for rule, reason in scheduled.declined],
                "notes": scheduled.launch.all_notes(),
            }
            for function in self.functions
            for scheduled in function.launches
            if scheduled.runs_at(dims)
        ]

    def workspace_bytes(self, dims: Mapping[str, int] | None = None) -> int:
        """The memory that a call needs beyond its inputs and outputs. Of several functions, the most that any does."""
        dims = self._checked(dims)
        return max((function.workspace_bytes(dims) for function in self.functions), default=0)

    def explain(self, dims: Mapping[str, int] | None = None, format: str = "text") -> str:
        """Each kernel, its rule and its choices, and who declined and why. `format="dot"` draws it for Graphviz."""
        if format not in ("text", "dot"):
            raise Error(f"unknown format {format!r}: choose 'text' or 'dot'")
        dims = self._checked(dims)
        return Explanation(
            as_text(self.functions, self.target, dims) if format == "text" else as_dot(self.functions, dims)
        )

    def source(self, headers: str = "paste") -> str:
        """One CUDA file with every kernel. It is whole, unless `headers="include"` leaves them in `get_include()`."""
        if headers not in ("paste", "include"):
            raise Error(f"headers= takes 'paste' or 'include', not {headers!r}")
        kernels = {name: kernel for function in self.functions for name, kernel in function.kernels.items()}
        return assemble(list(kernels.values()), paste=headers == "paste")

    def __repr__(self) -> str:
        return str(self.explain())

    def _checked(self, dims: Mapping[str, int] | None) -> dict[str, int]:
        if dims is None:
            return {}
        if not isinstance(dims, Mapping):
            raise Error(f"dims must be a dict from names to sizes, not {dims!r}")
        known = sorted({name for function in self.functions for name in function.function.dims})
        for name, size in dims.items():
            if name not in known:
                raise Error(f"there is no symbolic size {name!r}; the module has {', '.join(known) or 'none'}")
            if not hasattr(size, "__index__") or not 0 <= size <= MAX_DIM:
                raise Error(f"the size {name!r} must be an integer from 0 to {MAX_DIM}, not {size!r}")
        return {name: operator.index(size) for name, size in dims.items()}
