"""A schedule for people: as text, and as a Graphviz drawing."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lightsched.analysis.index.estimates import NOMINAL_SIZE, estimate
from lightsched.ir.expr import TRUE, Buffer
from lightsched.ir.function import Function
from lightsched.schedule.scheduled import ScheduledFunction, ScheduledLaunch, bytes_moved
from lightsched.target import Target

_WIDTH = 100
_COLOURS = ("#cfe3f7", "#d9f0d3", "#fde6c4", "#e8e8e8", "#f3d9ef")  # for rules, in the order of their first launches


class Explanation(str):
    """A string that a prompt or a notebook shows with its line breaks."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self)}</pre>"


def as_text(functions: Sequence[ScheduledFunction], target: Target, dims: Mapping[str, int]) -> str:
    return "\n\n".join("\n".join(_describe_function(function, target, dims)) for function in functions)


def _describe_function(function: ScheduledFunction, target: Target, dims: Mapping[str, int]) -> Iterator[str]:
    running = [scheduled for scheduled in function.launches if scheduled.runs_at(dims)]
    sizes = "".join(f", {name} = {dims.get(name, NOMINAL_SIZE)}" for name in function.function.dims)
    where = target.arch if target.name == target.arch else f"{target.name} ({target.arch})"
    yield f"{_printable(function.function.name)} on {where}{sizes}: {len(running)} launch{'es' * (len(running) != 1)}"
    if workspace := function.workspace_bytes(dims):
        excess = (
            f", more than the {format_bytes(most)} of memory"
            if workspace > (most := target.memory_bytes or workspace)
            else ""
        )
        yield f"workspace: {format_bytes(workspace)}{excess}"
    for number, scheduled in enumerate(running, 1):
        launch = scheduled.launch
        yield ""
        yield f"{number}. {scheduled.kernel.name}, by {scheduled.rule}"
        yield _field("stages", ", ".join(scheduled.stages))
        yield _field("writes", ", ".join(buffer.name for buffer in launch.writes))
        shared = f", {launch.shared_bytes} bytes of shared memory" if launch.shared_bytes else ""
        yield _field("launch", f"{estimate(launch.blocks, dims)} x {launch.threads} threads{shared}")
        read, written = map(format_bytes, bytes_moved(scheduled.launch, dims))
        operations = f", {count:,} operations" if (count := scheduled.operations(dims)) else ""
        yield _field("work", f"reads {read}, writes {written}{operations}")
        if launch.when is not TRUE:
            yield _field("when", repr(launch.when))
        if scheduled.guests:
            yield _field("choice", launch.all_notes()[0])
        for part in scheduled.guests or [scheduled]:
            if scheduled.guests:
                yield _field("part", f"{part.launch.label}, by {part.rule}: {', '.join(part.stages)}".rstrip(": "))
            yield from (_field("choice", note) for note in part.launch.all_notes())
            yield from (_field("declined", f"{rule}: {reason}") for rule, reason in part.declined)
    if function.setup:
        yield ""
        yield "Once, on the constants:"
        for s in function.setup:
            yield _printable(f"   {s.kernel.name}, by {s.rule}, writes {', '.join(b.name for b in s.launch.writes)}")
    if copies := [s for s in function.launches if s.unless_in_place]:
        yield ""
        yield "Where a parameter is not passed as its own output:"
        yield from (_printable(f"   {s.kernel.name} first copies {s.unless_in_place}") for s in copies)
    others = [s for s in function.launches if not estimate(s.launch.when, dims)]
    if others:
        yield ""
        yield "At other sizes:"
        yield from (f"   {s.kernel.name}, by {s.rule}, when {_printable(repr(s.launch.when))}" for s in others)


def format_bytes(count: int) -> str:
    for unit, size in ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= 0.9995 * size:
            return f"{count / size:.3g} {unit}"
    return f"{count} bytes"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def _field(label: str, text: str) -> str:
    heading = f"   {label:9}"
    return textwrap.fill(_printable(text) or "-", _WIDTH, initial_indent=heading, subsequent_indent=" " * len(heading))


def as_dot(functions: Sequence[ScheduledFunction], dims: Mapping[str, int]) -> str:
    lines = [
        "digraph schedule {",
        '  graph [fontname="Helvetica", fontsize=11, labeljust=l];',
        '  node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled", fillcolor=white];',
    ]
    for number, function in enumerate(functions):
        running = [scheduled for scheduled in function.launches if scheduled.runs_at(dims)]
        lines += _draw_function(function.function, running, f"f{number}")
    return "\n".join([*lines, "}"])


def _quoted(*lines: str) -> str:
    return '"' + "\\n".join(_printable(line).replace("\\", "\\\\").replace('"', '\\"') for line in lines) + '"'


def _draw_buffer(node: str, name: str, buffer: Buffer) -> str:
    label = _quoted(name, f"{buffer.dtype}[{', '.join(map(repr, buffer.shape))}]")
    return f"  {node} [label={label}, shape=ellipse, style=solid];"


def _draw_function(function: Function, launches: Sequence[ScheduledLaunch], prefix: str) -> Iterator[str]:
    """A box of stages per launch. An inlined stage appears in each box that computes it."""
    stored: dict[Buffer, str] = {}
    colours: dict[str, str] = {}
    for number, parameter in enumerate(function.parameters):
        if parameter.input:
            stored[parameter.input] = f"{prefix}_in{number}"
            yield _draw_buffer(stored[parameter.input], parameter.name, parameter.input)
    for number, scheduled in enumerate(launches):
        box = f"{prefix}_k{number}"
        read = [buffer for buffer in scheduled.launch.buffers if buffer in stored]
        stages = [stage for stage in function.stages if stage.name in scheduled.stages]
        local = {buffer: f"{box}_s{i}" for i, stage in enumerate(stages) for buffer in stage.outputs}
        nodes = [f"{box}_s{i}" for i in range(len(stages))] or [f"{box}_s0"]
        colour = colours.setdefault(scheduled.rule, _COLOURS[len(colours) % len(_COLOURS)])
        yield f"  subgraph cluster_{box} {{"
        yield f'    label={_quoted(f"{scheduled.rule}: {scheduled.kernel.name}")}; style=filled; color="{colour}";'
        for node, label in zip(nodes, [stage.name for stage in stages] or [scheduled.launch.label], strict=True):
            yield f"    {node} [label={_quoted(label)}];"
        yield "  }"
        sources = {buffer: stored[buffer] for buffer in read} | local
        for node, stage in zip(nodes, stages, strict=False):
            yield from (f"  {sources[buffer]} -> {node};" for buffer in stage.reads if buffer in sources)
        # Repacked operands and partial sums are read by no stage; they feed the launch's reduction.
        anchor = next((node for node, stage in zip(nodes, stages, strict=False) if stage.reduction), nodes[0])
        by_stages = {buffer for stage in stages for buffer in stage.reads}
        yield from (f"  {stored[buffer]} -> {anchor};" for buffer in read if buffer not in by_stages)
        stored |= {buffer: local.get(buffer, nodes[-1]) for buffer in scheduled.launch.writes}
    for number, parameter in enumerate(function.parameters):
        if parameter.output in stored:
            yield _draw_buffer(f"{prefix}_out{number}", parameter.name, parameter.output)
            yield f"  {stored[parameter.output]} -> {prefix}_out{number};"
