"""Reductions that one thread runs as a loop nest."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.analysis.fusion.epilogue import Epilogue
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import lower
from lightsched.ir.expr import Expr
from lightsched.ir.function import Stage
from lightsched.kernels.pointwise.elementwise import SerialReduction

_LONGEST_UNROLLED_WINDOW = 32


def serial_reduction(group: Group, stage: Stage, epilogue: Epilogue, is_rare: bool = False) -> SerialReduction:
    """A reduction stage as a loop nest for one thread. One that rarely runs is kept short."""
    reduction = stage.reduction
    assert reduction is not None
    initial = tuple(lower(group.inline(value)) for value in reduction.initial)
    reduction = attrs.evolve(reduction, initial=initial, where=lower(group.inline(reduction.where)))
    values = tuple(lower(group.inline(value)) for value in stage.values)
    unroll = (1,) * len(reduction.axes) if is_rare else _unroll_factors(reduction.axes)
    return SerialReduction(reduction, values, epilogue.results, unroll)


def _unroll_factors(axes: Sequence[Expr]) -> tuple[int, ...]:
    """Unroll the innermost short loops whole, so that their loads are in flight together."""
    factors: list[int] = []
    steps = 1
    for axis in reversed(axes):
        length = axis.extent.value if axis.extent.op == "const" else _LONGEST_UNROLLED_WINDOW + 1
        factors.append(0 if steps * length <= _LONGEST_UNROLLED_WINDOW else 4 if steps == 1 else 1)
        steps *= length
    return tuple(reversed(factors))
