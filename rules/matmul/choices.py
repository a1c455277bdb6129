"""What Matmul decided, as data, and the notes that are printed from it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import attrs

from lightsched.ir import dtypes
from lightsched.ir.expr import ONE, Expr
from lightsched.kernels.gemm.loaders import Loader
from lightsched.rules.common.cost import Config
from lightsched.target.atoms import MmaAtom


@attrs.frozen
class Transfer:
    """How an operand reaches shared memory."""

    unit: Literal["cp.async", "registers", "TMA", "TMA multicast"]
    k_major: bool
    copy_bytes: int | None = None  # of one cp.async
    im2col: bool = False  # TMA gathers a convolution's windows

    @staticmethod
    def by(loader: Loader) -> Transfer:
        if not loader.is_async:
            return Transfer("registers", loader.k_major)
        return Transfer("cp.async", loader.k_major, loader.width * dtypes.size_of(loader.matrix.value.dtype))

    def __str__(self) -> str:
        size = f" of {self.copy_bytes} bytes" if self.copy_bytes else ""
        return f"{self.unit}{' im2col' * self.im2col}{size} along {'K' if self.k_major else 'M/N'}"


@attrs.frozen
class Transfers:
    a: Transfer
    b: Transfer
    store_width: int | None  # None if TMA stores


@attrs.frozen(kw_only=True)
class Gemm:
    """The choices for a product's own launch."""

    batch: Expr
    shape: tuple[Expr, ...]  # M, N and K
    atom: MmaAtom
    scale_block: int | None  # the terms of K whose sum takes each scale, if they change along K
    planned_for: Mapping[str, int]
    loop: str
    config: Config
    splits: int | None  # of K, in the tiles of the last wave; None if the host chooses at each call
    has_whole_tiles: bool
    waste: float  # the share of the tiles' multiplies that are padding
    transfers: Transfers
    resums: bool  # the epilogue sums each NaN again
    is_gated: bool  # the epilogue takes two columns together
    is_grouped: bool  # the rows come in groups, each with its own B
    joins: bool  # several products' columns

    def notes(self) -> list[str]:
        atom, config, transfers = self.atom, self.config, self.transfers
        batch = "" if self.batch is ONE else f"{self.batch} of "
        unit = f"{atom.name} tensor cores" if atom.uses_tensor_cores else f"{atom.accumulator_type} FMA"
        planned_for = "".join(f", planned for {name} = {size}" for name, size in self.planned_for.items())
        ways = "if that pays" if self.splits is None else f"{self.splits} ways"
        split = [f"K split {ways}{' in the last wave' * self.has_whole_tiles}"] * (self.splits != 1)
        stores = "by TMA" if transfers.store_width is None else f"{transfers.store_width} wide"
        return [
            f"M x N x K = {batch}{' x '.join(map(repr, self.shape))} on {unit}{planned_for}",
            f"{', '.join([*config.words(), *split])}; padding waste {self.waste:.0%}",
            f"A by {transfers.a}; B by {transfers.b}; stores {stores}",
            *[f"block scales: applied to the sums of every {self.scale_block} terms"] * bool(self.scale_block),
            *[f"block scales: applied by the tensor cores to every {atom.scale_block} terms"] * bool(atom.scale_block),
            *["sums each NaN result again as written, since added zeros or a scale of 255 may cause it"] * self.resums,
            *["horizontal fusion: has the columns of several products that share an operand"] * self.joins,
            *["gated epilogue: the two columns that a result reads are made neighbours"] * self.is_gated,
            *["grouped GEMM: reads only the matrices of groups that have rows"] * self.is_grouped,
        ]
