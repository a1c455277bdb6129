"""The launches of a sort or a top-k: chunks sorted in shared memory, then rounds of merges."""

from __future__ import annotations

import attrs

from lightsched.analysis.fusion.epilogue import Epilogue, finish
from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import at, long_axes, lower, unflatten, volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.simplify import simplify
from lightsched.ir.expr import MAX_DIM, ZERO, Buffer, at_most, axis, binary, ceil_div, const, less, select
from lightsched.kernels.reduce.sort import SOURCE, Sorting, SortPass, emit_sort
from lightsched.plan import Launch
from lightsched.rules.pointwise.regions import plan_regions
from lightsched.target import Target

_CHUNK_BITS = 11  # 2,048 keys of 64 bits and their sources take 24 KB of shared memory
_FAN_IN_BITS = 3
_MERGE_THREADS = 128


@attrs.frozen
class Sorted:
    """The elements that each run stands for after a launch, or None if the host chooses."""

    span: int | None
    merges: bool

    def notes(self) -> list[str]:
        if self.merges:
            return [f"merges runs {1 << _FAN_IN_BITS} at a time, by binary search"]
        return [f"sorts chunks of {self.span or f'up to {1 << _CHUNK_BITS}'} keys in shared memory"]


def plan_sort(group: Group, epilogue: Epilogue, target: Target) -> list[Launch]:
    stage = group.reductions[0]
    assert stage.reduction is not None
    (element,), (*outer, last) = stage.reduction.axes, stage.axes
    row, position, length = axis("row", volume(outer)), axis("position", last.extent), element.extent
    borders = plan_regions(epilogue.borders, target)
    if volume(stage.axes) is ZERO or not epilogue.stores:
        return borders
    point = unflatten(row, long_axes(outer)) | {last: position}
    stores = tuple(store.at(point) for store in finish(epilogue, [SOURCE]))
    sorting = Sorting(
        row, element, position, at(lower(group.inline(stage.values[0])), point), stores, 1 << _FAN_IN_BITS
    )
    shortest, longest = bounds(length)[0], min(bounds(length)[1], MAX_DIM)

    def runs(bits: int) -> tuple[Buffer, Buffer] | None:
        size = simplify(row.extent * ceil_div(length, 1 << bits) * binary("min", position.extent, const(1 << bits)))
        stem = f"{stage.outputs[0].name} (runs of {1 << bits}"
        made = Buffer(f"{stem}, keys)", (size,), sorting.key.dtype), Buffer(f"{stem}, sources)", (size,), "int32")
        return made if longest > 1 << bits else None

    span_bits, chunks = const(_CHUNK_BITS), ceil_div(length, 1 << _CHUNK_BITS)
    padded = chunks * (1 << _CHUNK_BITS)
    for bits in reversed(range(_CHUNK_BITS)):
        fits = simplify(at_most(length, 1 << bits))
        span_bits, padded = select(fits, const(bits), span_bits), select(fits, const(1 << bits), padded)
    tile = 1 << _CHUNK_BITS
    if span_bits.op == "const":  # short rows share a block, as long as there are blocks for every SM
        share = min(estimate(row.extent * padded) // target.sms, 512)
        tile = max(1 << span_bits.value, 1 << share.bit_length() >> 1, 64)
    threads = min(tile // 2, 512, 1 << target.threads_per_block.bit_length() - 1)
    has_work = less(0, position.extent)
    blocks = simplify(select(simplify(has_work), ceil_div(row.extent * padded, tile), ZERO))
    first = SortPass(span_bits, None, runs(_CHUNK_BITS), shortest <= 1 << _CHUNK_BITS, tile, threads, blocks)
    span = 1 << span_bits.value if span_bits.op == "const" else None
    launches = [emit_sort(sorting, first).described("sort", Sorted(span, merges=False))]

    bits, threads = _CHUNK_BITS, min(_MERGE_THREADS, target.threads_per_block)
    while (read := runs(bits)) is not None:
        merged = bits + _FAN_IN_BITS
        blocks = simplify(ceil_div(read[0].size, threads))
        step = SortPass(const(bits), read, runs(merged), shortest <= 1 << merged, tile, threads, blocks)
        launch = emit_sort(sorting, step).described("merge", Sorted(1 << merged, merges=True))
        launches.append(attrs.evolve(launch, when=simplify(less(1 << bits, length))))
        bits = merged
    return launches + borders
