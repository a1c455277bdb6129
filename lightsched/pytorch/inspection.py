"""Seeing what a compiled model would launch."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
from torch.fx import Node

from lightsched.errors import Error
from lightsched.pytorch.names import module_name
from lightsched.schedule.explain import Explanation, format_bytes
from lightsched.schedule.result import Schedule

_MODULES_NAMED = 3  # for each operator; a model repeats its layers


@attrs.frozen
class Visit:
    """One graph that a call went through."""

    schedules: Sequence[Schedule]
    dims: Mapping[str, int]
    remark: str | None  # about what is left to PyTorch
    backward: Visit | None = None
    saved_bytes: int = 0  # for that


# While this holds a list, compiled graphs add themselves to it and run in PyTorch.
VISITS: contextvars.ContextVar[list[Visit] | None] = contextvars.ContextVar("visits", default=None)


def describe_lacking(lacking: Mapping[str, Sequence[Node]]) -> str:
    """Each operator that is left to PyTorch, with the modules that call it."""
    return "; ".join(operator + _callers(nodes) for operator, nodes in lacking.items())


def _callers(nodes: Sequence[Node]) -> str:
    modules = dict.fromkeys(map(module_name, nodes))
    if not any(modules):
        return ""
    names = [module or "the outermost function" for module in modules]
    more = f" and {len(names) - _MODULES_NAMED} more" if len(names) > _MODULES_NAMED else ""
    return f" in {', '.join(names[:_MODULES_NAMED])}{more}"


def _visits(compiled: Any, args: Any, kwargs: Any) -> list[Visit]:
    if not callable(compiled):
        raise Error(f"expected what torch.compile returned, not {type(compiled).__name__}")
    visits: list[Visit] = []
    token = VISITS.set(visits)
    try:
        compiled(*args, **kwargs)
    finally:
        VISITS.reset(token)
    if not visits:
        raise Error('the call reached no graph of ours; pass what torch.compile(model, backend="lightsched") returned')
    return visits + [visit.backward for visit in reversed(visits) if visit.backward]


def schedules(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Schedule]:
    """The schedule of each lightsched function in `compiled(*args, **kwargs)`, in the order in which they run.

    If the call needs gradients, those of its backward pass follow. The model is called once to find them, with
    PyTorch's own kernels, so this needs no GPU and no simulation.
    """
    return [schedule for visit in _visits(compiled, args, kwargs) for schedule in visit.schedules]


def saved_bytes(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> int:
    """The memory that the call's graphs hold for its backward pass, beyond their inputs."""
    return sum(visit.saved_bytes for visit in _visits(compiled, args, kwargs))


def explain(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """`explain()` of each of those schedules at this call's sizes, and what is left to PyTorch."""
    parts = []
    for visit in _visits(compiled, args, kwargs):
        for schedule in visit.schedules:
            known = schedule.functions[0].function.dims
            parts.append(schedule.explain({name: size for name, size in visit.dims.items() if name in known}))
        parts += [f"It saves {format_bytes(visit.saved_bytes)} for the backward pass."] if visit.backward else []
        parts += [f"Note: {visit.remark}."] if visit.remark else []
    return Explanation("\n\n".join(parts) or "The call launches nothing.")
