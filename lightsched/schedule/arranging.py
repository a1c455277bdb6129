"""The passes that change how a function is written, but no value, so that the partition makes fewer launches of it."""

from __future__ import annotations

import attrs

from lightsched.analysis.fusion.hoisting import with_small_operands_first
from lightsched.analysis.fusion.repeated import with_distinct_products
from lightsched.analysis.fusion.unrolling import with_steps_unrolled
from lightsched.analysis.fusion.unsorting import with_unsorted_totals
from lightsched.analysis.group import Group
from lightsched.analysis.inplace.concats import with_concats_in_place
from lightsched.analysis.inplace.updates import with_patches
from lightsched.analysis.redundancy import without_redundancy
from lightsched.ir.function import Function
from lightsched.schedule.layouts import with_channels_last
from lightsched.schedule.quantising import with_scales_in_tiles
from lightsched.schedule.tables import with_tables
from lightsched.target import Target
from lightsched.target.roofline import memory_seconds


def restated(function: Function) -> Function:
    """Before its stages are normalised."""
    return with_channels_last(without_redundancy(function))


def arranged(function: Function, work: Group, target: Target) -> Group:
    """Some of its normalised stages, in their final order and with their patches."""
    work = with_unsorted_totals(work)
    work = with_tables(with_distinct_products(work, target.costs.launch_seconds * target.fma_flops), target)
    least_bytes = target.costs.launch_seconds / memory_seconds(target, 4)  # its copy takes half as long as a launch
    work = attrs.evolve(work, stages=tuple(with_small_operands_first(with_steps_unrolled(work).stages, least_bytes)))
    return with_scales_in_tiles(with_concats_in_place(with_patches(function, work), least_bytes), target)
