"""The two ways in which a plan gets launches beyond a rule's own kernel."""

from __future__ import annotations

from collections.abc import Iterable

import attrs

from lightsched.plan import Decline, Launch, Plan


@attrs.frozen
class Delegation:
    """A launch that one rule had another plan, whether or not that one is in the chain."""

    by: str
    to: str

    def notes(self) -> list[str]:
        return [f"{self.by} has {self.to} plan this launch"]


@attrs.frozen
class Preparation:
    """What a launch that computes no stage is for."""

    purpose: str

    def notes(self) -> list[str]:
        return [self.purpose]


def delegate(by: str, to: str, answer: Plan | Decline) -> list[Launch]:
    """The launches of the rule `to`, marked as such, for a plan of the rule `by`. There are none if it declined."""
    launches = answer.launches if isinstance(answer, Plan) else ()
    return [attrs.evolve(each, rule=to, choices=(Delegation(by, to), *each.choices)) for each in launches]


def preparing(launches: Iterable[Launch], purpose: str, label: str | None = None) -> list[Launch]:
    """Launches that only serve another, as a repack does. They count as the served rule's own."""
    return [
        attrs.evolve(
            each, label=label or each.label, stages=(), rule=None, choices=(Preparation(purpose), *each.choices)
        )
        for each in launches
    ]
