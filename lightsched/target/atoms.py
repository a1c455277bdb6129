"""MMA atoms: the instructions that multiply matrices, with what each takes and how fast it is."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from itertools import product
from typing import Any

import attrs

from lightsched.ir import dtypes
from lightsched.ir.minifloats import MX_BLOCK, NVFP4_BLOCK
from lightsched.target.arch import Feature
from lightsched.target.target import Target

BYTE_TYPES = ("int8", "uint8")


@attrs.frozen
class MmaAtom:
    instruction: str
    name: str  # of the operands' kind, as a launch's `math` gives it
    a_type: str  # in shared memory
    b_type: str
    accumulator_type: str
    k: int
    rate: float  # as a multiple of the target's `tensor_flops`, or for FMA of its `fma_flops`
    needs: Feature | None = None
    longest_sum: int | None = None  # if its sums keep few bits: the terms after which they must be promoted
    scale_block: int | None = None  # if the instruction itself applies scales: the terms that share one
    packing: int = 1  # terms in an element: fp4 comes as uint8. `k` and `flops` count elements

    def __attrs_post_init__(self) -> None:
        assert dtypes.size_of(self.b_type) == self.element_bytes, "both operands' tiles have lines of one length"
        assert not self.uses_tensor_cores or self.k * self.element_bytes == 32, "a k-block is 32 bytes"

    @property
    def uses_tensor_cores(self) -> bool:
        return self.instruction != "fma"

    @property
    def element_bytes(self) -> int:
        return dtypes.size_of(self.a_type)

    @property
    def k_block_scales(self) -> int:
        """How many scales of each row one instruction applies."""
        return self.k * self.packing // self.scale_block if self.scale_block else 0

    @property
    def can_transpose(self) -> bool:
        """Whether a tile's lines may run along the outer axis: ldmatrix transposes 16-bit elements only."""
        return not self.uses_tensor_cores or self.element_bytes == 2

    def flops(self, target: Target) -> float:
        peak = target.tensor_flops if self.uses_tensor_cores else target.fma_flops
        return peak * self.rate / self.packing * (_mma_sync_share(target) if self.instruction == "mma.sync" else 1)

    def by(self, instruction: str, target: Target) -> MmaAtom | None:
        """The atom with which another instruction multiplies the same operands."""
        operands = operator.attrgetter("a_type", "b_type", "scale_block")
        alike = (atom for atom in atoms_of(target) if operands(atom) == operands(self))
        return next((atom for atom in alike if atom.instruction == instruction), None)


def _mma_sync_share(target: Target) -> float:
    if target.has("vestigial mma.sync"):
        return target.costs.blackwell_mma_sync_share
    return target.costs.hopper_mma_sync_share if target.has("slow mma.sync") else 1


def _mixes(instruction: str, name: str, types: Sequence[str], *rest: Any, **limits: Any) -> list[MmaAtom]:
    return [MmaAtom(instruction, name, a, b, *rest, **limits) for a, b in product(types, types)]


def _scaled(instruction: str, needs: Feature) -> list[MmaAtom]:
    fp4 = ["uint8"], "float32", 32, 4, needs
    return [
        *_mixes(instruction, "mxfp8", dtypes.FP8, "float32", 32, 2, needs, scale_block=MX_BLOCK),
        *_mixes(instruction, "mxfp4", *fp4, scale_block=MX_BLOCK, packing=2),
        *_mixes(instruction, "nvfp4", *fp4, scale_block=NVFP4_BLOCK, packing=2),
    ]


# Of those that a target has, a product takes the first that holds its operands exactly.
ATOMS = (
    *_mixes("mma.sync", "fp8", dtypes.FP8, "float32", 32, 1, "emulated fp8", longest_sum=128),
    *_mixes("mma.sync", "fp8", dtypes.FP8, "float32", 32, 2, "fp8", longest_sum=128),
    *_mixes("mma.sync", "int8", BYTE_TYPES, "int32", 32, 2),
    *_mixes("mma.sync", "float16", ["float16"], "float32", 16, 1),
    *_mixes("mma.sync", "bfloat16", ["bfloat16"], "float32", 16, 1, "bfloat16"),
    TF32 := MmaAtom("mma.sync", "tf32", "float32", "float32", "float32", 8, 0.5, "tf32"),
    *_mixes("wgmma", "fp8", dtypes.FP8, "float32", 32, 2, "wgmma", longest_sum=128),
    *_mixes("wgmma", "int8", BYTE_TYPES, "int32", 32, 2, "wgmma"),
    *_mixes("wgmma", "float16", ["float16"], "float32", 16, 1, "wgmma"),
    *_mixes("wgmma", "bfloat16", ["bfloat16"], "float32", 16, 1, "wgmma"),
    *_mixes("tcgen05", "fp8", dtypes.FP8, "float32", 32, 2, "tcgen05"),
    *_mixes("tcgen05", "int8", BYTE_TYPES, "int32", 32, 2, "tcgen05 int8"),
    *_mixes("tcgen05", "float16", ["float16"], "float32", 16, 1, "tcgen05"),
    *_mixes("tcgen05", "bfloat16", ["bfloat16"], "float32", 16, 1, "tcgen05"),
    *_scaled("tcgen05", "tcgen05"),
    *_scaled("mma.sync", "scaled mma.sync"),
)
_PEAKS = {atom.name: atom.rate for atom in sorted(ATOMS, key=lambda atom: atom.rate)}


def fma_atom(dtype: str) -> MmaAtom:
    return MmaAtom("fma", "fma", dtype, dtype, dtype, 1, {"float32": 1, "int32": 1 / 2}.get(dtype, 1 / 8))


@functools.lru_cache(maxsize=16)
def atoms_of(target: Target) -> tuple[MmaAtom, ...]:
    return tuple(atom for atom in ATOMS if atom.needs is None or target.has(atom.needs))


def peak_flops(target: Target, math: str) -> float:
    """The rate of the fastest atom with this name, or for "fma" that of the float32 units."""
    return target.tensor_flops * _PEAKS[math] if math in _PEAKS else target.fma_flops
