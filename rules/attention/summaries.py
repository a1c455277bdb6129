"""The launches that summarise a mask, and which masks several attentions share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import attrs

from lightsched.analysis.group import Group
from lightsched.analysis.match.attention import Attended
from lightsched.analysis.normalise import normalise_stage
from lightsched.analysis.ordering import Order
from lightsched.ir.expr import Buffer
from lightsched.ir.function import Stage
from lightsched.ir.traverse import loads_in
from lightsched.plan import Launch, Plan
from lightsched.rules.common.delegation import preparing
from lightsched.rules.fallback import Fallback
from lightsched.rules.reduction import Reduction
from lightsched.target import Target


def shared_by_scores(attentions: Sequence[Attended], stages: Sequence[Stage]) -> frozenset[Buffer]:
    """The buffers that the scores of two attentions or more read, at first hand or through elementwise stages."""
    order, readers = Order(stages), Counter[Buffer]()
    for found in attentions if attentions[1:] else ():
        reads = [read.value for read in loads_in([found.score])]
        pointwise = order.ancestors(reads, lambda stage: not stage.reduction)  # also those that a patch only waits for
        readers.update({*reads, *(each for stage in Group.computing(reads, pointwise).stages for each in stage.reads)})
    return frozenset(buffer for buffer, count in readers.items() if count > 1)


def plan_summary(summary: Group, target: Target) -> list[Launch]:
    summary = Group(tuple(map(normalise_stage, summary.stages)), summary.outputs)
    answer, rows = Reduction()(summary, target), summary.stages[0]
    launches = (answer if isinstance(answer, Plan) else Fallback()(summary, target)).launches
    sources = ", ".join(buffer.name for buffer in rows.reads) or "the mask"
    launches = tuple(attrs.evolve(each, derives=(rows.axes, rows.expressions)) for each in launches)
    return preparing(launches, f"finds the keys that each row sees, from {sources}", "mask_summary")
