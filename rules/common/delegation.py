"""The two ways in which a plan gets launches beyond a rule's own kernel."""

from __future__ import annotations

from collections.abc import Iterable

import attrs

from lightsched.plan import Decline, Launch, Plan


@attrs.frozen
class Purpose:
    """Why a plan has a launch that is not its rule's own kernel."""

    text: str

    def notes(self) -> list[str]:
        return [self.text]


def delegate(by: str, to: str, answer: Plan | Decline) -> list[Launch]:
    """The launches of the rule `to`, marked as such, for a plan of the rule `by`. There are none if it declined."""
    launches, why = answer.launches if isinstance(answer, Plan) else (), Purpose(f"{by} has {to} plan this launch")
    return [attrs.evolve(each, rule=to, choices=(why, *each.choices)) for each in launches]


def preparing(launches: Iterable[Launch], purpose: str, label: str | None = None) -> list[Launch]:
    """Launches that only serve another, as a repack does. They count as the served rule's own."""
    return [
        attrs.evolve(each, label=label or each.label, stages=(), rule=None, choices=(Purpose(purpose), *each.choices))
        for each in launches
    ]
