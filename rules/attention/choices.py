"""What Attention decided, as data, and the notes that are printed from it."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from lightsched.ir import dtypes
from lightsched.ir.expr import ONE, Expr
from lightsched.kernels.attention.hooks import Split
from lightsched.kernels.gemm.loaders import Loader
from lightsched.plan import Launch
from lightsched.rules.matmul.choices import PassedOver
from lightsched.target.atoms import MmaAtom


@attrs.frozen
class Candidate:
    """What a main loop offers for some range of rows."""

    loop: str
    block_m: int
    block_n: int
    resident: int  # blocks on an SM
    transfers: tuple[str, ...]  # how Q, K and V reach shared memory
    emit: Callable[[Split | None], Launch] = attrs.field(eq=False)
    passed_over: tuple[PassedOver, ...] = ()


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
    math: MmaAtom
    candidate: Candidate
    skips_keys: bool
    splits: Expr

    def notes(self) -> list[str]:
        batch, chosen = "" if self.batch is ONE else f"{self.batch} of ", self.candidate
        unit = f"{self.math.name} tensor cores" if self.math.uses_tensor_cores else "float32 FMA"
        head = " and ".join(map(str, dict.fromkeys(self.head)))
        words = [f"tile {chosen.block_m} x {chosen.block_n}", *[chosen.loop] * self.math.uses_tensor_cores]
        if self.skips_keys:
            words.append("skips the keys that a tile cannot see")
        if self.splits is not ONE:
            words.append(f"keys split {self.splits} ways" if self.splits.op == "const" else "keys split at each call")
        return [
            f"rows x keys = {batch}{self.rows} x {self.keys}, head {head}, on {unit}",
            ", ".join(words),
            "; ".join(f"{name} by {way}" for name, way in zip("QKV", chosen.transfers, strict=True)),
        ]


@attrs.frozen
class Merge:
    """The second launch of a split of the keys."""

    def notes(self) -> list[str]:
        return ["merges the partial results of each row in a fixed order, then runs the epilogue"]
