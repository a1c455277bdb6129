"""Finds, for each of a function's checks, a launch that can carry it.

A check computes its condition afresh from what is in memory, so no rule knows of it and it changes no fusion. It gets a
launch of its own only where no other runs while its operands hold their values.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import attrs

from lightsched.analysis.group import Definition, Group, define
from lightsched.analysis.index.addresses import at, long_axes, lower, unflatten, volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.simplify import simplify
from lightsched.headers import preamble
from lightsched.ir.dtypes import FLOATS
from lightsched.ir.expr import FALSE, TRUE, ZERO, Buffer, all_of, axis, ceil_div, less, load, unary
from lightsched.ir.function import Function, Stage
from lightsched.ir.traverse import loads_in, postorder
from lightsched.kernels.codegen.assertions import Assertion, with_assertions
from lightsched.kernels.codegen.problem import Problem, Prologue
from lightsched.plan import Launch
from lightsched.schedule.naming import KernelTable
from lightsched.schedule.scheduled import ScheduledLaunch

_MOST_INLINED_NODES = 320
_MOST_ITEMS_PER_THREAD = 32  # more would hold up a small launch for longer than another launch takes
_MOST_VARIANTS = 8  # of a launch, for ranges of sizes
_FARTHEST_CARRIER = 8  # launches after the first reader, among which one that waits for it is sought
_THREADS = 256


def assertions_of(function: Function, stages: Sequence[Stage]) -> list[Assertion]:
    """The checks that are not proven, each once. `stages` are normalised."""
    producers = {buffer: stage for stage in stages for buffer in stage.outputs}
    positions = {stage: position for position, stage in enumerate(stages)}
    found = []
    for check in function.checks:
        stage = producers[check.holds]
        axes, holds = _inlined(stage, producers, positions) or (stage.axes, simplify(load(check.holds, stage.axes)))
        # An axis that the condition ignores matters only if it may be empty.
        axes = tuple(a for a in long_axes(axes) if a in holds.symbols or not NO_FACTS.proves(less(0, a.extent)))
        item = axis("item", volume(axes))
        if item.extent is not ZERO and not NO_FACTS.proves(holds):
            found.append(Assertion(item, lower(at(holds, unflatten(item, axes))), check.message))
    return list(dict.fromkeys(found))


def _inlined(last: Stage, producers: dict[Buffer, Stage], positions: dict[Stage, int]) -> Definition | None:
    """A condition over inputs and integer reductions. Any other is cheaper to store than what it is made from."""
    maps, pending = {last}, list(last.reads)
    while pending:
        buffer = pending.pop()
        if (stage := producers.get(buffer)) is None or stage in maps:
            continue
        if stage.reduction is None:
            maps.add(stage)
            pending += stage.reads
        elif buffer.dtype in FLOATS:
            return None
    definitions: dict[Buffer, Definition] = {}
    for stage in sorted(maps, key=positions.__getitem__):
        _, value = definitions[stage.outputs[0]] = define(stage, definitions)
        if len(postorder([value])) > _MOST_INLINED_NODES:
            return None
    return definitions[last.outputs[0]]


def operands_of(assertions: Sequence[Assertion]) -> list[Buffer]:
    return list(dict.fromkeys(read.value for read in loads_in(each.holds for each in assertions)))


def carry(
    assertions: Sequence[Assertion],
    function: Function,
    groups: Sequence[Group],
    planned: Sequence[ScheduledLaunch],
    each_call: Collection[ScheduledLaunch],
    kernels: KernelTable,
    rule: str,  # that an empty launch is reported as
) -> list[ScheduledLaunch]:
    """The planned launches with the assertions in them. Only those that run in `each_call` carry any."""
    launches, repeated = [each.launch for each in planned], set(map(id, each_call))
    able = [i for i, each in enumerate(planned) if id(each) in repeated and _can_carry(each.launch)]
    carried: dict[int, list[Assertion]] = {}
    alone: dict[int, dict[Assertion, Launch]] = {}  # by the position of the launch that they precede
    for assertion in assertions:
        operands = set(operands_of([assertion]))
        start = max((i + 1 for i, each in enumerate(launches) if not operands.isdisjoint(each.writes)), default=0)
        later = _sharing_memory(operands, function, groups)
        stop = next((i for i, each in enumerate(launches) if i >= start and later & {*each.writes}), len(launches))
        carriers = _carriers(assertion, launches, [i for i in able if start <= i < stop], start)
        for position in carriers:
            carried.setdefault(position, []).append(assertion)
        if (launch := _backstop(assertion, [launches[i] for i in carriers])) is not None:
            alone.setdefault(start, {})[assertion] = launch

    result = []
    for position in range(len(planned) + 1):
        for launch in _merged(alone.get(position, {})):
            result.append(ScheduledLaunch(kernels.kernel_for(launch, function, ()), launch, rule, (), ()))
        for each in planned[position : position + 1]:
            if position in carried:
                launch = with_assertions(each.launch, carried[position])
                each = attrs.evolve(each, launch=launch, kernel=kernels.kernel_for(launch, function, each.stages))
            result.append(each)
    return result


def _can_carry(launch: Launch) -> bool:
    return Prologue.fits(launch) and not any(map(_is_hurt_by_calls, launch.headers))


@functools.cache
def _is_hurt_by_calls(header: str) -> bool:
    """A call anywhere in a kernel makes ptxas serialise its wgmmas. It does no harm to tcgen05."""
    return "wgmma.mma_async" in preamble([header], paste=True)


def _sharing_memory(operands: set[Buffer], function: Function, groups: Sequence[Group]) -> set[Buffer]:
    """The other versions of these buffers, which may come to lie where they do."""
    pairs = [{p.input, p.output} for p in function.parameters if p.input and p.output]
    places = (patch.destination for group in groups for patch in group.patches)
    pairs += [{place.before, place.after} for place in places if place and place.before]
    found = set(operands)
    while more := [pair for pair in pairs if len(pair & found) == 1]:
        found.update(*more)
    return found - operands


def _carriers(assertion: Assertion, launches: Sequence[Launch], positions: Sequence[int], start: int) -> list[int]:
    """The launch nearest to the operands' first reader, so that equal layers keep equal kernels; or its variants."""
    operands, items = set(operands_of([assertion])), estimate(assertion.item.extent)
    reader = next((i for i in range(start, len(launches)) if not operands.isdisjoint(launches[i].buffers)), start)

    def is_wide(launch: Launch) -> bool:
        return items <= _MOST_ITEMS_PER_THREAD * launch.threads * estimate(launch.blocks)

    # Any other launch would have to wait for the operands' writer, and so could share fewer launches.
    waiting, reached = set(), {*launches[start - 1].writes} if start else set()
    for position in range(start, min(reader + _FARTHEST_CARRIER, len(launches))) if start else ():
        if not reached.isdisjoint(launches[position].buffers):
            waiting.add(position)
            reached.update(launches[position].writes)

    def rank(position: int) -> tuple[bool, bool, int]:  # kernels for tensor cores have no register to spare
        return launches[position].math not in (None, "fma"), position not in waiting, abs(position - reader)

    ranked = sorted((i for i in positions if is_wide(launches[i])), key=rank)
    return [i for i in ranked if launches[i].when is TRUE][:1] or ranked[:_MOST_VARIANTS]


def _backstop(assertion: Assertion, carriers: Sequence[Launch]) -> Launch | None:
    """An empty launch for the sizes at which the assertion has items and none of its carriers runs."""
    items = assertion.item.extent
    facts = NO_FACTS.assuming(less(0, items))
    runs = (facts.remainder(all_of([each.when, less(0, each.blocks)])) for each in carriers)
    if (when := simplify(all_of(unary("not", each) for each in runs))) is FALSE:
        return None
    launch = Problem((), ()).launch([], blocks=simplify(ceil_div(items, _THREADS)), threads=_THREADS)
    return attrs.evolve(launch, when=when, label="check")


def _merged(alone: dict[Assertion, Launch]) -> list[Launch]:
    """Assertions whose empty launches are equal share one."""
    shared: dict[Launch, list[Assertion]] = {}
    for assertion, launch in alone.items():
        shared.setdefault(launch, []).append(assertion)
    return [with_assertions(launch, assertions) for launch, assertions in shared.items()]
