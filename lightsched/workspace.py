"""Placing temporaries in one workspace, where those that are never live together share bytes."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from lightsched.integers import round_up

ALIGNMENT = 256
Key = TypeVar("Key")


def place(uses: Sequence[Iterable[Key]], nbytes: Mapping[Key, int]) -> tuple[dict[Key, int], int]:
    """Return an offset for each buffer in `nbytes`, and the bytes in all. `uses` lists each launch's buffers.

    A buffer is live from the first launch that uses it to the last, and takes the lowest gap that fits.
    """
    last_use = {buffer: position for position, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[Key, int] = {}
    live: list[tuple[int, int, Key]] = []  # start, end and buffer, by address
    total = 0
    for position, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer in offsets or buffer not in nbytes:
                continue
            size, start = round_up(nbytes[buffer], ALIGNMENT), 0
            for taken_start, taken_end, _ in live:
                if start + size <= taken_start:
                    break
                start = max(start, taken_end)
            offsets[buffer], total = start, max(total, start + size)
            bisect.insort(live, (start, start + size, buffer), key=lambda block: block[:2])
        live = [block for block in live if last_use[block[2]] > position]
    return offsets, total
