"""Fills attention/producer.cuh, for each kernel that is built on it."""

from __future__ import annotations

import attrs

from lightsched.analysis.index.addresses import unflatten, volume
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.tma.boxes import Boxes
from lightsched.integers import round_up
from lightsched.ir.expr import MAX_DIM, Expr, at_most, axis, binary, ceil_div, if_then_else
from lightsched.kernels.attention.hooks import AttentionForm, Split, start_attention
from lightsched.kernels.attention.mma_sync import Head, pitch_of
from lightsched.kernels.codegen.problem import Problem
from lightsched.kernels.gemm.loaders import Loader, add_loader
from lightsched.kernels.gemm.tma import add_coordinates, tiled_map
from lightsched.kernels.gemm.warp_specialised import (
    CORRECTION_WARPS,
    LEAST_PRODUCER_REGISTERS,
    SHARED_OVERHEAD,
    THREADS,
    add_roles,
)
from lightsched.plan import Launch, SymbolicTensorMap

BOX = 64  # keys, and elements of the head, that one TMA load brings


@attrs.frozen
class TmaAttentionTile:
    """The keys of one KV tile, and how many KV tiles of K and of V shared memory holds."""

    block_n: int
    stages: int

    @property
    def registers(self) -> tuple[int, int]:
        """Of a producer's threads, and of the correction warps' if there are any. The consumers have the rest."""
        return LEAST_PRODUCER_REGISTERS, 0

    @property
    def block_m(self) -> int:
        raise NotImplementedError

    @property
    def own_bytes(self) -> int:
        """The shared memory that is not for operands."""
        raise NotImplementedError

    @property
    def skeleton(self) -> tuple[str, str]:
        """The header, and its entry."""
        raise NotImplementedError

    def constants(self) -> dict[str, int]:
        raise NotImplementedError

    @property
    def threads(self) -> int:
        return THREADS + 32 * CORRECTION_WARPS * (self.registers[1] > 0)

    def shared_bytes(self, head: Head) -> int:
        stage = self.block_n * (in_boxes(head.loaded_key) + in_boxes(head.columns))
        return SHARED_OVERHEAD + 2 * (self.block_m * query_pitch(head) + self.stages * stage) + self.own_bytes


def query_pitch(head: Head) -> int:
    return max(pitch_of(head.head_dim), BOX)


def in_boxes(length: int) -> int:
    return round_up(length, BOX)


@attrs.frozen
class TmaAttention:
    form: AttentionForm
    split: Split | None
    q: Loader
    k: Boxes
    v: Boxes
    reads: tuple[Expr, ...]  # the keys and values that those describe
    head: Head
    tile: TmaAttentionTile
    most_blocks: int | None  # which then take several work tiles each
    is_cramped: bool  # the softmax has no registers to spare


def emit_tma_attention(plan: TmaAttention) -> Launch:
    form, tile, head = plan.form, plan.tile, plan.head
    operands = [plan.q.matrix.value, *plan.reads]
    problem, work_tiles = start_attention(form, plan.split, tile.block_m, tile.block_n, operands)
    pitch = query_pitch(head)
    problem.constants(HEAD_DIM=head.head_dim, HEAD_DIM_PITCH=pitch, COLUMNS=in_boxes(head.columns), STAGES=tile.stages)
    problem.constants(IS_PERSISTENT=plan.most_blocks is not None, IS_CRAMPED=plan.is_cramped)
    problem.constants(VALUES_ARE_KEYS=head.values_are_keys, **tile.constants())
    add_loader(problem, "Q", plan.q, pitch, is_ragged=linear(volume(form.rows)).alignment % tile.block_m != 0)
    keys = _add_boxes(problem, "key_coordinates", plan.k, form, tile.block_n, head.loaded_key or BOX)
    values = _add_boxes(problem, "value_coordinates", plan.v, form, tile.block_n, head.columns)
    if_empty = "" if form.key.extent.op == "const" else "keys() == 0"
    producer, correction = tile.registers
    add_roles(problem, [keys, values], if_empty, producer, correction=correction)
    blocks, (header, entry) = work_tiles, tile.skeleton
    if plan.most_blocks is not None:  # too many work tiles are still too many, and refused
        blocks = simplify(
            if_then_else(at_most(work_tiles, MAX_DIM), binary("min", work_tiles, plan.most_blocks), work_tiles)
        )
    return problem.launch(
        [f"{entry}(problem);"],
        threads=tile.threads,
        resident=1,
        blocks=blocks,
        shared_bytes=tile.shared_bytes(head),
        headers=(header,),
    )


def _add_boxes(
    problem: Problem, name: str, boxes: Boxes, form: AttentionForm, block_n: int, length: int
) -> SymbolicTensorMap:
    batch, panel = axis("batch", volume(form.batch)), axis("panel", in_boxes(length) // BOX)
    box = axis("box", simplify(ceil_div(form.key.extent, block_n) * (block_n // BOX)))
    coordinates = boxes.coordinates(panel * BOX, box * BOX, unflatten(batch, form.batch))
    names = {batch: "batch", box: "box", panel: "panel"}
    signature = f"{name}(int batch, int box, int panel)"
    return add_coordinates(problem, signature, names, tiled_map(boxes, BOX), coordinates)
