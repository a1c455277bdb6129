"""Fills attention/mma_sync.cuh."""

from __future__ import annotations

import attrs

from lightsched.analysis.index.addresses import volume
from lightsched.analysis.index.simplify import linear
from lightsched.integers import round_up
from lightsched.kernels.attention.hooks import SUBTILE_BYTES, AttentionForm, Split, start_attention
from lightsched.kernels.gemm.loaders import Loader, add_loader
from lightsched.plan import Launch

LONGEST_NARROW_HEAD = 256  # beyond it one warp's registers cannot hold a row's results


@attrs.frozen
class Head:
    """The lengths of a query or a key, and of a value, in whole instructions."""

    head_dim: int
    columns: int
    values_are_keys: bool = False  # each value is the start of its key, so only the rest of a key is loaded as K

    @staticmethod
    def rounded(head_dim: int, columns: int) -> Head:
        """A wide head must divide into slices."""
        steps = (64, 128) if Head(head_dim, columns).is_wide else (16, 16)
        return Head(round_up(head_dim, steps[0]), round_up(columns, steps[1]))

    @property
    def is_wide(self) -> bool:
        return max(self.head_dim, self.columns) > LONGEST_NARROW_HEAD

    @property
    def head_dim_pitch(self) -> int:
        return pitch_of(self.head_dim)

    @property
    def column_pitch(self) -> int:
        return pitch_of(self.columns)

    @property
    def loaded_key(self) -> int:
        """How much of a key is loaded as K. It may be nothing."""
        return self.head_dim - self.values_are_keys * self.columns

    @property
    def key_pitch(self) -> int:
        return pitch_of(self.loaded_key)


def pitch_of(length: int) -> int:
    """The elements in a line of a tile."""
    return round_up(length, 64) if length > LONGEST_NARROW_HEAD else max(1 << (length - 1).bit_length(), 32)


@attrs.frozen
class AttentionTile:
    """A block's rows, the keys of one KV tile, a warp's rows, and how many warps share those."""

    block_m: int
    block_n: int
    warp_m: int
    head_slices: int = 1

    @property
    def warps(self) -> int:
        """That multiply."""
        return self.block_m // self.warp_m * self.head_slices

    @property
    def threads(self) -> int:
        return 32 * max(self.warps, 4)

    def shared_bytes(self, head: Head, element_bytes: int) -> int:
        """The three operands and the slices' scores, or the subtiles that reuse their memory if those are larger."""
        stage = self.block_n * (bool(head.loaded_key) * head.key_pitch + head.column_pitch)
        elements = self.block_m * head.head_dim_pitch + (1 + head.values_are_keys) * stage
        scores = self.head_slices * self.block_m * self.block_n if self.head_slices > 1 else 0
        return max(elements * element_bytes + 4 * scores, self.warps * SUBTILE_BYTES)


@attrs.frozen
class MmaSyncAttention:
    form: AttentionForm
    split: Split | None
    q: Loader
    k: Loader
    v: Loader
    strides: tuple[int, int]  # of K and V: the elements between keys that cp.async finds evenly spaced, or else 0
    head: Head
    tile: AttentionTile
    shared_bytes: int
    resident: int  # blocks that must fit an SM's registers
    uses_tensor_cores: bool
    holds_queries: bool  # in registers
    has_wide_weights: bool  # which go to the tensor cores in two parts


def emit_mma_sync_attention(plan: MmaSyncAttention) -> Launch:
    tile, head = plan.tile, plan.head
    operands = [loader.matrix.value for loader in (plan.q, plan.k, plan.v)]
    problem, blocks = start_attention(plan.form, plan.split, tile.block_m, tile.block_n, operands)
    problem.constants(
        THREADS=tile.threads,
        WARP_M=tile.warp_m,
        HEAD_DIM=head.head_dim,
        HEAD_DIM_PITCH=head.head_dim_pitch,
        KEY_PITCH=head.key_pitch,
        COLUMNS=head.columns,
        COLUMN_PITCH=head.column_pitch,
        K_STRIDE=plan.strides[0],
        V_STRIDE=plan.strides[1],
        HEAD_SLICES=tile.head_slices,
        VALUES_ARE_KEYS=head.values_are_keys,
        HOLDS_QUERIES=plan.holds_queries,
        HAS_WIDE_WEIGHTS=plan.has_wide_weights,
    )
    is_ragged = linear(volume(plan.form.rows)).alignment % tile.block_m != 0
    add_loader(problem, "Q", plan.q, head.head_dim_pitch, is_ragged)
    add_loader(problem, "K", plan.k, tile.block_n, is_ragged=False)
    add_loader(problem, "V", plan.v, tile.block_n, is_ragged=False)
    return problem.launch(
        [f"attention<{'TensorCoreAttention' if plan.uses_tensor_cores else 'FmaAttention'}>(problem);"],
        threads=tile.threads,
        resident=plan.resident,
        blocks=blocks,
        shared_bytes=plan.shared_bytes,
        headers=("attention/mma_sync.cuh",),
    )
