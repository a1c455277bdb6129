"""How reading and scheduling grow with the number of stages, and what a call costs in Python."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import lightsched as ls
from bench.report.tables import Table, figure, progress
from bench.static import call_overhead
from bench.static.compile_times import forget
from bench.workloads.tvmscript import as_tvmscript
from lightsched import ops, te

_SHAPE = (256, 256)
_ROUNDS = 3


def chain(x: te.Tensor, stages: int) -> te.Tensor:
    """Elementwise stages, each of which reads the one before."""
    for stage in range(stages):
        x = x * 1.5 if stage % 3 == 0 else x - 0.25 if stage % 3 == 1 else ops.sigmoid(x)
    return x


def diamonds(x: te.Tensor, levels: int) -> te.Tensor:
    """Each level reads the one before twice, so written out in full the result has 2 ** levels terms."""
    for _ in range(levels):
        x = ops.sigmoid(x) + x * 0.5
    return x


def crossed_diamonds(x: te.Tensor, levels: int) -> te.Tensor:
    """The same, but the two sides read different elements."""
    for _ in range(levels):
        x = ops.sigmoid(x) + ops.transpose(x)
    return x


Graph = tuple[str, Callable[[te.Tensor, int], te.Tensor], int]
GRAPHS: Sequence[Graph] = (
    ("chain of 100 stages", chain, 100),
    ("chain of 1,000 stages", chain, 1000),
    ("10 levels of diamonds", diamonds, 10),
    ("40 levels of diamonds", diamonds, 40),
    ("10 levels of diamonds, one side transposed", crossed_diamonds, 10),
    ("40 levels of diamonds, one side transposed", crossed_diamonds, 40),
)


def scaling_table(target: str, graphs: Sequence[Graph] = GRAPHS) -> Table:
    rows = []
    for title, graph, size in graphs:
        progress(f"scaling: {title}")
        script = _script(graph, size)
        read, scheduled, stages, launches = map(min, zip(*(_once(script, target) for _ in range(_ROUNDS)), strict=True))
        milliseconds = (1e3 * seconds for seconds in (read, scheduled, (read + scheduled) / stages))
        rows.append([title, stages, launches, *(figure(value, " ms") for value in milliseconds)])
    header = ["Function", "Stages", "Launches", "Read", "To CUDA text", "Both, per stage"]
    return Table("scaling", "Scaling (CPU time)", header, rows)


def _script(graph: Callable[[te.Tensor, int], te.Tensor], size: int) -> str:
    x = te.placeholder(_SHAPE, "float32", "x")
    return as_tvmscript(te.function({"x": x, "out": graph(x, size)}).function())


def _once(script: str, target: str) -> tuple[float, float, int, int]:
    forget()
    start = time.process_time()
    module = ls.parse(script)
    read = time.process_time()
    schedule = ls.apply_default_schedule(module, target)
    schedule.source()
    return read - start, time.process_time() - read, len(module.function().stages), len(schedule.report())


def calls_table() -> Table:
    progress("calls")
    rows = [[call, figure(microseconds, " µs")] for call, microseconds in call_overhead.measure().items()]
    return Table("calls", "Python in a repeated call, with the launch stubbed", ["Call", "Time"], rows)
