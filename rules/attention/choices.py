"""What Attention decided, as data, and the notes that are printed from it."""

from __future__ import annotations

import attrs

from lightsched.ir import dtypes
from lightsched.ir.expr import ONE, Expr
from lightsched.kernels.gemm.loaders import Loader
from lightsched.rules.common.cost import Config
from lightsched.target.atoms import MmaAtom


def transfer_by(loader: Loader) -> str:
    size = loader.width * dtypes.size_of(loader.matrix.value.dtype)
    return f"cp.async of {size} bytes" if loader.is_async else "registers"


@attrs.frozen(kw_only=True)
class AttentionChoices:
    """The choices for an attention's own launch."""

    batch: Expr
    rows: Expr  # queries, times the heads that share their keys
    keys: Expr
    head: tuple[int, int]  # of queries and keys, and of values
    atom: MmaAtom
    loop: str
    config: Config
    transfers: tuple[str, ...]  # how Q, K and V reach shared memory
    skips_keys: bool
    splits: Expr

    def notes(self) -> list[str]:
        batch, tile = "" if self.batch is ONE else f"{self.batch} of ", self.config.tile
        unit = f"{self.atom.name} tensor cores" if self.atom.uses_tensor_cores else "float32 FMA"
        head = " and ".join(map(str, dict.fromkeys(self.head)))
        words = [f"tile {tile.block_m} x {tile.block_n}", *[self.loop] * self.atom.uses_tensor_cores]
        if self.skips_keys:
            words.append("skips the keys that a tile cannot see")
        if self.splits is not ONE:
            words.append(f"keys split {self.splits} ways" if self.splits.op == "const" else "keys split at each call")
        return [
            f"rows x keys = {batch}{self.rows} x {self.keys}, head {head}, on {unit}",
            ", ".join(words),
            "; ".join(f"{name} by {way}" for name, way in zip("QKV", self.transfers, strict=True)),
        ]
