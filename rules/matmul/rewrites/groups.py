"""Narrow groups of a convolution, merged into wider ones whose weights are block-diagonal.

A group of four channels fills an eighth of a tile, and a quarter of each sector that it reads or writes. Its neighbours
lie next to it in memory, so they can have the rest of both.
"""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from lightsched.analysis.index.addresses import at
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.match.contraction import Contraction
from lightsched.ir import dtypes
from lightsched.ir.expr import Expr, axis, binary, ceil_div, const, if_then_else, less
from lightsched.rules.matmul.rewrites.rewrite import Rewrite

_WIDTHS = (16, 32)  # filters in a merged group: the sides of the narrowest tiles


def merge_groups(written: Contraction) -> Iterator[Rewrite]:
    """The forms that are worth rating beside the written one."""
    for product in (written, written.transposed()):
        if len(product.columns) != 1 or not product.batch:
            continue
        group, (filters,) = product.batch[-1], product.columns
        if group.extent.op != "const" or filters.extent.op != "const":
            continue
        counts = dict.fromkeys(min(width // filters.extent.value, group.extent.value) for width in _WIDTHS)
        for channel in product.k:
            if channel.extent.op == "const" and _follow_each_other(product.a, group, channel):
                yield from (_merged(product, channel, count) for count in counts if count > 1)
                return


def _follow_each_other(image: Expr, group: Expr, channel: Expr) -> bool:
    """Whether the image depends on the two only through `group * channels + channel`."""
    both = axis("group and channel", simplify(group.extent * channel.extent))
    parted = at(image, {group: both // channel.extent, channel: both % channel.extent})
    return parted is at(image, {group: const(0), channel: both})


def _merged(product: Contraction, channel: Expr, count: int) -> Rewrite:
    *batch, group = product.batch
    (filters,) = product.columns
    groups = axis("merged group", simplify(ceil_div(group.extent, count)))
    channels = axis("merged channel", simplify(channel.extent * count))
    columns = axis("merged filter", simplify(filters.extent * count))
    own = {group: simplify(groups * count + columns // filters.extent), filters: simplify(columns % filters.extent)}

    a = at(product.a, {group: groups * count, channel: channels})
    weight = at(product.b, {**own, channel: channels % channel.extent})
    is_diagonal = binary("eq", channels // channel.extent, columns // filters.extent)
    b = simplify(if_then_else(is_diagonal, weight, const(0, weight.dtype)))
    merged = attrs.evolve(
        product,
        a=a,
        b=b,
        batch=(*batch, *[groups] * (group.extent.value > count)),
        columns=(columns,),
        k=tuple(channels if each is channel else each for each in product.k),
        point={old: at(value, own) for old, value in product.point.items()},
    )
    is_stored = NO_FACTS.remainder(less(own[group], group.extent))
    return Rewrite(merged, is_stored=is_stored, may_add_nans=b.dtype in dtypes.FLOATS)
