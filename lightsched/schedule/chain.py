"""The rule chain: rules propose fusions, and each other group goes to the first rule that takes it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import attrs

from lightsched.analysis.fusion.graph import GroupGraph
from lightsched.analysis.group import Group
from lightsched.errors import Error
from lightsched.ir.expr import FALSE, Buffer
from lightsched.ir.function import Stage
from lightsched.plan import Fusion, Plan, Rule
from lightsched.schedule.checks import check_answer
from lightsched.schedule.combining import only_at, sizes_to_combine
from lightsched.schedule.renaming import Opaque, Outline, Template
from lightsched.target import Target

Declines = tuple[tuple[str, str], ...]


class Planned(NamedTuple):
    group: Group
    rule: str
    plan: Plan
    declined: Declines


class _Declined(NamedTuple):
    declined: Declines
    stage: Stage | None = None  # before which the last of them cut the group
    halves: tuple[Group, Group] | None = None


def name_of(rule: Rule) -> str:
    return getattr(rule, "__name__", type(rule).__name__)


@attrs.define
class Chain:
    rules: Sequence[Rule]
    target: Target
    constants: frozenset[Buffer]
    _refused: tuple[int, ...] = ()  # the places of rules that declined their own fusion of this work
    _fusions: dict[Group, tuple[int, Fusion]] = attrs.field(factory=dict, init=False)  # with the proposer's place
    _seen: Counter[Hashable] = attrs.field(factory=Counter, init=False)  # groups' shapes and keys, over all runs
    _templates: dict[Hashable, tuple[Template, list[Planned]]] = attrs.field(factory=dict, init=False)

    def run(self, whole: Group, declined: Declines = ()) -> Iterator[Planned]:
        """Plans for all of `whole`, in order."""
        return self._plans(self._groups(whole, self._refused, {}), declined)

    def run_repeats_once(self, whole: Group) -> Iterator[Planned]:
        """The same, for rules to which names mean nothing: groups that differ only in those are planned together."""
        groups = self._groups(whole, self._refused, {})
        outlines = self._outlines(groups)
        self._seen.update(outline.key for outline in outlines.values())
        for group in groups:
            plans = None
            if (outline := outlines.get(group)) and self._seen[outline.key] > 1:
                with suppress(Opaque, Error):  # the group itself then gives the error, with its own names
                    if outline.key not in self._templates:
                        self._templates[outline.key] = self._plan_template(outline)
                    template, marked = self._templates[outline.key]
                    plans = template.filled(marked, outline)
                if plans is None:
                    self._seen[outline.key] = 0
            yield from self._plans([group]) if plans is None else plans

    def _outlines(self, groups: Sequence[Group]) -> dict[Group, Outline]:
        """Of each group that has the shapes of another, with the fusions that it is made of."""
        shapes = {group: tuple(stage.outputs[0].shape for stage in group.stages) for group in groups}
        self._seen.update(shapes.values())
        outlines = {}
        for group in (each for each in groups if self._seen[shapes[each]] > 1):
            parts = [group]
            for part in parts:
                parts += self._fusions[part][1].replaces if part in self._fusions else ()
            with suppress(Opaque):
                fusions = {part: self._fusions[part] for part in parts if part in self._fusions}
                outlines[group] = Outline((group, fusions), self.constants)
        return outlines

    def _plan_template(self, outline: Outline) -> tuple[Template, list[Planned]]:
        template = Template(outline, self.constants)
        chain, (group, fusions) = attrs.evolve(self, constants=template.constants), template.work
        chain._fusions = dict(fusions)
        return template, list(chain._plans([group]))

    def _groups(self, whole: Group, done: tuple[int, ...], claims: dict[Stage, tuple[int, Fusion]]) -> list[Group]:
        """The partition, fused by each rule in turn. A claim to stages changes the partition, so all start again."""
        graph, claimed = GroupGraph(whole, {fusion.group.stages for _, fusion in claims.values()}), len(claims)
        for place, rule in enumerate(self.rules):
            for fusion in rule.propose_fusions(graph) if hasattr(rule, "propose_fusions") and place not in done else ():
                if not fusion.replaces and claims.keys().isdisjoint(fusion.group.stages):
                    claims |= dict.fromkeys(fusion.group.stages, (place, fusion))
                elif fusion.replaces and graph.replace(fusion.replaces, fusion.group):
                    _, earlier = self._fusions.get(fusion.replaces[0], (place, None))
                    grown = earlier.replaces if earlier and earlier.plan == fusion.plan else fusion.replaces[:1]
                    self._fusions[fusion.group] = place, attrs.evolve(fusion, replaces=grown + fusion.replaces[1:])
            if len(claims) > claimed:
                return self._groups(whole, done if graph.position else (*done, place), claims)
        self._fusions |= {g: claims[stage] for g in graph.partitioned for stage in g.reductions if stage in claims}
        return graph.groups()

    def _plans(self, groups: Sequence[Group], declined: Declines = ()) -> Iterator[Planned]:
        """A decline that names a stage cuts the group there, and both parts start again."""
        pending = [(group, declined) for group in reversed(groups)]
        while pending:
            group, cuts = pending.pop()
            if group in self._fusions:
                yield from self._fused_or_apart(group, *self._fusions.pop(group), cuts)
            elif isinstance(answer := self._ask(self.rules, group, cuts), Planned):
                yield answer
            elif answer.halves:
                pending += [(answer.halves[1], answer.declined[-1:]), (answer.halves[0], cuts + answer.declined[-1:])]
            else:
                stage, reasons = group.stages[-1], "".join(f"; {name}: {reason}" for name, reason in answer.declined)
                raise Error(f"no rule takes '{stage.name}' (end the chain with DEFAULT_RULES){reasons}", stage.location)

    def _ask(self, rules: Sequence[Rule], group: Group, declined: Declines = (), by: str = "") -> Planned | _Declined:
        """Up to the first rule that takes the group or cuts it."""
        group = attrs.evolve(group, constants=self.constants)
        for rule in rules:
            name, answer = by or name_of(rule), rule(group, self.target)
            check_answer(answer, group, self.target, name)
            if isinstance(answer, Plan):
                return Planned(group, name, answer, declined)
            declined += ((name, answer.reason),) if answer.reason else ()
            if answer.stage is not None and (halves := group.cut(answer.stage)) is not None:
                return _Declined(declined, answer.stage, halves)
        return _Declined(declined)

    def _fused_or_apart(self, group: Group, place: int, fusion: Fusion, cuts: Declines) -> Iterator[Planned]:
        def plan_apart(declined: Declines) -> list[Planned]:
            again = attrs.evolve(self, refused=(*self._refused, place))
            return list(self._plans(fusion.replaces, declined) if fusion.replaces else again.run(group, declined))

        apart = [] if fusion.rows is None else plan_apart(cuts)
        fused = cuts if len(apart) == 1 else self._fused(group, place, fusion, cuts)
        if not isinstance(fused, list):
            yield from apart or plan_apart(fused)
        elif fusion.rows is None:
            yield from fused
        else:
            plans = [each.plan for each in fused], [each.plan for each in apart]
            verdicts = sizes_to_combine(fusion.rows, *plans, self.constants, self.target)
            for sizes, planned in zip(verdicts, (fused, apart), strict=True):
                yield from (each._replace(plan=only_at(sizes, each.plan)) for each in planned if sizes is not FALSE)

    def _fused(self, group: Group, place: int, fusion: Fusion, given: Declines) -> list[Planned] | Declines:
        """The fusion's plan and the chain's for any producers and consumers that are cut off; or why there is none."""
        if fusion.plan is None:
            return list(self._plans([group], given))
        declined = given
        cuts: dict[Stage | None, Declines] = {}
        operands: list[Buffer] = []  # that are cut off in front
        for part in fusion.replaces:  # the rules ahead keep their say
            while isinstance(answer := self._ask(self.rules[:place], part), _Declined) and answer.halves:
                first, second = answer.halves
                if second.reductions and not first.reductions:
                    operands, part, declined = [*operands, *first.outputs], second, declined + answer.declined[-1:]
                else:
                    cuts[answer.stage], part = answer.declined[-1:], first
            if isinstance(answer, Planned):
                return given
        before = Group.computing(operands, group.stages)
        if before.reductions or before.patches or not before.definitions.keys() >= {*operands}:
            return given
        if operands:
            group = Group.computing((each for each in group.outputs if each not in operands), group.stages, operands)
        rest: list[Planned] = []
        while True:
            if stage := next((stage for stage in group.stages if stage in cuts), None):
                answer = _Declined(declined + cuts[stage], stage, group.cut(stage))
            else:
                answer = self._ask([fusion.plan], group, declined, name_of(self.rules[place]))
            if isinstance(answer, Planned):
                return [*self._plans([before] if operands else [], given), answer, *rest]
            if not answer.halves or answer.halves[0].reductions != group.reductions:
                return answer.declined
            group, declined = answer.halves[0], answer.declined
            rest[:0] = self._plans(answer.halves[1:], declined[-1:])
