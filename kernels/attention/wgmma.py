"""Fills attention/wgmma.cuh."""

from __future__ import annotations

import attrs

from lightsched.analysis.index.addresses import unflatten, volume
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.tma.boxes import Boxes
from lightsched.ir.expr import MAX_DIM, Expr, at_most, axis, binary, ceil_div, if_then_else
from lightsched.kernels.attention.hooks import SUBTILE_BYTES, AttentionForm, Split, start_attention
from lightsched.kernels.attention.mma_sync import Head, pitch_of
from lightsched.kernels.codegen.problem import Problem
from lightsched.kernels.gemm.loaders import Loader, add_loader
from lightsched.kernels.gemm.tma import add_coordinates, tiled_map
from lightsched.kernels.gemm.warp_specialised import CONSUMER_WARPS, SHARED_OVERHEAD, THREADS, add_roles
from lightsched.plan import Launch, SymbolicTensorMap

BLOCK_M = 128
_HAND_OVER_BYTES = 128 * 72  # in which a wide head's weights pass from one consumer to the other
BOX = 64  # keys, and elements of the head, that one TMA load brings


@attrs.frozen
class WgmmaAttentionTile:
    """The keys of one KV tile, and how many KV tiles of K and of V shared memory holds.

    With two `head_slices`, the consumers divide the columns of a wide head and not the rows.
    """

    block_n: int
    stages: int
    head_slices: int = 1

    @property
    def block_m(self) -> int:
        return BLOCK_M // self.head_slices

    def shared_bytes(self, head: Head) -> int:
        stage = self.block_n * (_in_boxes(head.loaded_key) + _in_boxes(head.columns))
        operands = 2 * (self.block_m * query_pitch(head) + self.stages * stage)
        return SHARED_OVERHEAD + operands + (_HAND_OVER_BYTES if head.is_wide else CONSUMER_WARPS * SUBTILE_BYTES)


def query_pitch(head: Head) -> int:
    return max(pitch_of(head.head_dim), BOX)


def _in_boxes(length: int) -> int:
    return -(-length // BOX) * BOX


@attrs.frozen
class WgmmaAttention:
    form: AttentionForm
    split: Split | None
    q: Loader
    k: Boxes
    v: Boxes
    reads: tuple[Expr, ...]  # the keys and values that those describe
    head: Head
    tile: WgmmaAttentionTile
    most_blocks: int | None  # which then take several work tiles each
    is_cramped: bool  # too few registers for a softmax while the second product runs


def emit_wgmma_attention(plan: WgmmaAttention) -> Launch:
    form, tile, head = plan.form, plan.tile, plan.head
    operands = [plan.q.matrix.value, *plan.reads]
    problem, work_tiles = start_attention(form, plan.split, tile.block_m, tile.block_n, operands)
    pitch = query_pitch(head)
    problem.constants(HEAD_DIM=head.head_dim, HEAD_DIM_PITCH=pitch, COLUMNS=_in_boxes(head.columns), STAGES=tile.stages)
    problem.constants(IS_PERSISTENT=plan.most_blocks is not None, IS_CRAMPED=plan.is_cramped)
    problem.constants(HEAD_SLICES=tile.head_slices, VALUES_ARE_KEYS=head.values_are_keys)
    add_loader(problem, "Q", plan.q, pitch, is_ragged=linear(volume(form.rows)).alignment % tile.block_m != 0)
    keys = _add_boxes(problem, "key_coordinates", plan.k, form, tile.block_n, head.loaded_key or BOX)
    values = _add_boxes(problem, "value_coordinates", plan.v, form, tile.block_n, head.columns)
    add_roles(problem, [keys, values], "" if form.key.extent.op == "const" else "keys() == 0")
    blocks = work_tiles
    if plan.most_blocks is not None:  # too many work tiles are still too many, and refused
        blocks = simplify(
            if_then_else(at_most(work_tiles, MAX_DIM), binary("min", work_tiles, plan.most_blocks), work_tiles)
        )
    return problem.launch(
        [f"warp_specialised<{'Wide' * head.is_wide}WgmmaAttention>(problem);"],
        threads=THREADS,
        resident=1,
        blocks=blocks,
        shared_bytes=tile.shared_bytes(head),
        headers=("attention/wgmma_wide.cuh" if head.is_wide else "attention/wgmma.cuh",),
    )


def _add_boxes(
    problem: Problem, name: str, boxes: Boxes, form: AttentionForm, block_n: int, length: int
) -> SymbolicTensorMap:
    batch, panel = axis("batch", volume(form.batch)), axis("panel", _in_boxes(length) // BOX)
    box = axis("box", simplify(ceil_div(form.key.extent, block_n) * (block_n // BOX)))
    coordinates = boxes.coordinates(panel * BOX, box * BOX, unflatten(batch, form.batch))
    names = {batch: "batch", box: "box", panel: "panel"}
    signature = f"{name}(int batch, int box, int panel)"
    return add_coordinates(problem, signature, names, tiled_map(boxes, BOX), coordinates)
