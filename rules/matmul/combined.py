"""Several groups' work as one product: horizontal fusion, a gated epilogue, and a grouped GEMM."""

from __future__ import annotations

import attrs

from lightsched.analysis.fusion.epilogue import Epilogue, Obstacle, find_epilogue
from lightsched.analysis.fusion.gated import find_gated_epilogue
from lightsched.analysis.fusion.grouped import RowGroups, find_row_groups
from lightsched.analysis.fusion.horizontal import fuse_horizontally
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import volume
from lightsched.analysis.match.contraction import Contraction, match_contraction
from lightsched.ir.expr import ZERO
from lightsched.plan import Decline


@attrs.frozen
class Combined:
    group: Group  # with one reduction
    product: Contraction
    epilogue: Epilogue
    row_groups: RowGroups | None

    def is_kept_by(self, product: Contraction) -> bool:
        """Whether a form of the product has its gated columns side by side, and just the rows that are grouped."""
        gate_axis, row_groups = self.epilogue.gate_axis, self.row_groups
        keeps_columns = gate_axis is None or product.columns[-1:] == (gate_axis,)
        return keeps_columns and (
            row_groups is None or (product.batch, product.rows) == ((row_groups.index,), (row_groups.row,))
        )


def find_combined(whole: Group) -> Combined | Decline:
    """A decline that names a stage says where `whole` could be cut."""
    rest, row_groups = find_row_groups(whole) or (whole, None)
    if (group := fuse_horizontally(rest)) is None:
        return Decline("its products differ in more than their columns")
    epilogue = find_epilogue(group, group.reductions[0])
    if isinstance(epilogue, Obstacle):
        if (gated := find_gated_epilogue(group)) is None:
            return Decline(epilogue.reason, epilogue.stage)
        group, epilogue = gated
    (anchor,) = group.reductions
    term = group.inline(anchor.values[0])
    product = match_contraction(anchor, row_groups.known(term) if row_groups else term)
    if isinstance(product, str):
        return Decline(product)
    if not product.columns or (row_groups.row in product.columns if row_groups else epilogue.gate_axis in product.rows):
        product = product.transposed()
    if row_groups:
        product = attrs.evolve(product, batch=(row_groups.index, *product.batch))
    combined = Combined(group, product, epilogue, row_groups)
    if not product.columns or volume(anchor.axes + product.k) is ZERO or not combined.is_kept_by(product):
        return Decline(f"'{anchor.name}' has other axes than its gated epilogue or groups of rows allow")
    return combined
