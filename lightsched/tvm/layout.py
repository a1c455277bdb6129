"""Where each buffer of a description lies when TVM calls the function: in an argument, or in the workspace.

Our own runtime places temporaries at each call, with the sizes known. Here the places are formulas, since
TVM allocates the workspace before the call.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import attrs

from lightsched import workspace
from lightsched.ir import dtypes
from lightsched.runtime import sizes
from lightsched.runtime.program import Array, LaunchRecord, Routine
from lightsched.runtime.sizes import Size

_LARGEST_MODULUS = 4096  # more than the tiles of any wave


@attrs.frozen
class Layout:
    routine: Routine
    launches: tuple[LaunchRecord, ...]
    offsets: dict[int, Size]  # in the workspace, by buffer
    workspace_bytes: Size
    old_values: tuple[int, ...]  # inputs that kernels read from a copy, since TVM makes the output the same memory

    @staticmethod
    def of(routine: Routine) -> Layout:
        # There are no constants and nowhere to keep things, so what a setup would do is part of each call.
        launches = tuple(each for each in routine.setup + routine.launches if not each.unless_in_place)
        copied = {p.name for p in routine.parameters if p.role == "inout" and p.name not in routine.in_place}
        old_values = tuple(
            i for i, array in enumerate(routine.buffers) if array.role == "input" and array.name in copied
        )
        nbytes = {i: _padded_bytes(routine.buffers[i]) for i in old_values}
        for launch in launches:
            for i in launch.buffers:
                if routine.buffers[i].role not in ("input", "output"):
                    needed = _only_if(launch.when, _capped(_padded_bytes(routine.buffers[i])))
                    nbytes[i] = _greatest([nbytes.get(i, 0), needed])
        uses = [old_values, *(launch.buffers for launch in launches)]
        return Layout(routine, launches, *_place(uses, nbytes), old_values)


def _place(uses: list[tuple[int, ...]], nbytes: dict[int, Size]) -> tuple[dict[int, Size], Size]:
    if len(fixed := {i: size for i, size in nbytes.items() if isinstance(size, int)}) == len(nbytes):
        placed, end = workspace.place(uses, fixed)
        return {**placed}, end
    # Buffers that are never live together take the same slot, which is as large as the largest of them.
    slots, _ = workspace.place(uses, dict.fromkeys(nbytes, 1))
    offsets: dict[int, Size] = {}
    total: Size = 0
    for slot in sorted({*slots.values()}):
        sharing = [i for i in slots if slots[i] == slot]
        offsets |= dict.fromkeys(sharing, total)
        total = folded("add", total, _greatest([nbytes[i] for i in sharing]))
    return offsets, total


def folded(op: str, *operands: Size) -> Size:
    if all(isinstance(operand, int) for operand in operands):
        return sizes.evaluate((op, *operands), {})
    if (neutral := {"add": 0, "mul": 1}.get(op)) in operands:
        return operands[operands[0] == neutral]
    return (op, *operands)


def _greatest(candidates: list[Size]) -> Size:
    distinct = [size for size in dict.fromkeys(candidates) if size != 0]
    return functools.reduce(functools.partial(folded, "max"), distinct) if distinct else 0


def _padded_bytes(array: Array) -> Size:
    nbytes: Size = dtypes.size_of(array.dtype)
    for extent in sorted(array.shape, key=lambda extent: not isinstance(extent, int)):
        nbytes = folded("mul", nbytes, extent)
    unit = workspace.ALIGNMENT
    return folded("mul", folded("floordiv", folded("add", nbytes, unit - 1), unit), unit)


def _capped(nbytes: Size) -> Size:
    """The same size, saying the most that it can be, if its dims act only through one small remainder.

    Split K's partial sums are (tiles % wave) * slices. TVM would bound each factor alone, and plan far too much.
    """
    for remainder, modulus in dict.fromkeys(_remainders(nbytes)):
        if sizes.names_in(rest := _replaced(nbytes, remainder, "%")) == {"%"}:
            return ("min", nbytes, max(sizes.evaluate(rest, {"%": value}) for value in range(modulus)))
    return nbytes


def _remainders(size: Size) -> Iterator[tuple[Size, int]]:
    if isinstance(size, tuple):
        if size[0] == "floormod" and isinstance(size[2], int) and 0 < size[2] <= _LARGEST_MODULUS:
            yield size, size[2]
        for operand in size[1:]:
            yield from _remainders(operand)


def _only_if(when: Size, nbytes: Size) -> Size:
    """TVM plans memory from the bounds of the dims, and reads no condition, so the formula repeats its limits."""
    if isinstance(when, int):
        return nbytes if when else 0
    for limited, limit in _limits(when):
        nbytes = _replaced(nbytes, limited, ("min", limited, limit))
    return ("if", when, nbytes, 0)


def _limits(condition: Size) -> Iterator[tuple[Size, int]]:
    match condition:
        case ("and", one, other):
            yield from (*_limits(one), *_limits(other))
        case ("le" | "lt" | "eq", limited, int(limit)) if not isinstance(limited, int):
            yield limited, limit
        case ("not", ("le" | "lt", int(limit), limited)) if not isinstance(limited, int):
            yield limited, limit


def _replaced(size: Size, old: Size, new: Size) -> Size:
    if size == old:
        return new
    return (size[0], *(_replaced(each, old, new) for each in size[1:])) if isinstance(size, tuple) else size
