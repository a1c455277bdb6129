"""The race detectors against a brute-force one, on random programs of shared accesses and barriers."""

import numpy as np
import pytest
from simulator.sim_helper import run_ptx
from support import slow

from lightsched.simulator import SimulatorError

BLOCKS, WARPS = 2, 4
THREADS = 32 * WARPS


def random_groups(rng, live):
    """For each warp a bit set of those that it meets, which is also their barrier's number; -1 if it meets none."""
    labels = np.where(live, rng.choice([0, 0, 0, 1, 1, -1], WARPS), -1)
    return np.where(labels < 0, -1, (labels[:, None] == labels) @ (1 << np.arange(WARPS)))


def random_program(rng, has_groups):
    """Steps of a kind and a table, which has a value for each thread. With -1, a thread skips the step."""
    program, rows = [], rng.choice([1, BLOCKS])
    choices = [[0, 1, 32], [0, 32, 64], [0, 32, 33, 96]] if has_groups else [[0, 1], [0, 1, 2], [0, 1, 32]]
    threads, live = choices[rng.integers(3)], np.ones((BLOCKS, WARPS), bool)
    kinds = {"block": 2, "warp": 5, "load": 9, "store": 4} | ({"warp": 2, "meet": 22, "exit": 1} if has_groups else {})
    for kind in rng.choice(np.repeat(list(kinds), list(kinds.values())), rng.integers(3, 20 if has_groups else 9)):
        table, size = np.full((BLOCKS, THREADS), -1, np.int32), int(rng.choice([1, 4, 8]))
        for row, warps in zip(table, live, strict=True):
            if kind == "meet":
                row[:] = random_groups(rng, warps).repeat(32)
            elif kind == "exit":
                row.reshape(WARPS, 32)[rng.integers(WARPS)] = 0
            else:
                row[rng.choice(threads, rng.integers(1, 3))] = rng.integers(0, 16 // size) * size
        # Blocks that access alike may still meet differently.
        if rows == 1 and (kind != "meet" or rng.random() < 0.8):
            table[1:] = table[0]
        if kind == "exit":
            live &= table[:, ::32] < 0
        program.append((kind, size, table))
    return program


def has_race(program):
    for block in range(BLOCKS):
        earlier, live = [], set(range(WARPS))  # thread, is_store, bytes, and the warps that come after the access
        for kind, size, table in program:
            row = table[block]
            groups = {
                "block": [live],
                "warp": [{warp} for warp in live],
                "meet": [{warp for warp in live if row[32 * warp] == number} for number in set(row) - {-1}],
            }
            for group in groups.get(kind, []):
                for thread, _, _, after in earlier:
                    if group & {thread // 32, *after}:
                        after |= group
            if kind == "exit":
                live = {warp for warp in live if row[32 * warp] < 0}
            for thread in np.flatnonzero(row >= 0) if kind in ("load", "store") else []:
                if thread // 32 not in live:
                    continue
                touched = set(range(row[thread], row[thread] + size))
                for other, was_store, theirs, after in earlier:
                    ordered = other == thread or thread // 32 in after
                    if (kind == "store" or was_store) and touched & theirs and not ordered:
                        return True
                earlier.append((thread, kind == "store", touched, set()))
    return False


def to_ptx(program, barrier):
    lines = []
    for number, (kind, size, _) in enumerate(program):
        if kind in ("block", "warp"):
            lines.append("bar.sync 0;" if kind == "block" else "bar.warp.sync -1;")
            continue
        suffix, value = {1: ("u8", "%r4"), 4: ("u32", "%r4"), 8: ("v2.u32", "{%r4, %r5}")}[size]
        meet = "@%p1 bar.sync %r2, %r6;" if size == 1 else f"@!%p1 bra L{number}; bar.sync %r2, %r6;\nL{number}:"
        lines += [
            f"ld.global.s32 %r2, [%rd1+{number * BLOCKS * THREADS * 4}]; setp.ge.s32 %p1, %r2, 0;",
            {
                "store": f"add.s32 %r2, %r2, %r3; @%p1 st.shared.{suffix} [%r2], {value};",
                "load": f"add.s32 %r2, %r2, %r3; @%p1 ld.shared.{suffix} {value}, [%r2];",
                "meet": f"popc.b32 %r6, %r2; shl.b32 %r6, %r6, 5; {meet}",
                "exit": "@%p1 ret;",
            }[kind],
        ]
    body = "\n".join(lines)
    ptx = f""".visible .entry k(.param .u64 table) {{
        .reg .pred %p<2>; .reg .b32 %r<7>; .reg .b64 %rd<2>; .shared .align 16 .b8 tile[16];
        mov.u32 %r1, %tid.x; mov.u32 %r2, %ctaid.x; mov.u32 %r3, tile; setp.eq.u32 %p1, %r1, 0;
        @%p1 st.shared.v4.u32 [%r3], {{%r1, %r1, %r1, %r1}};
        mad.lo.u32 %r1, %r2, {THREADS}, %r1; ld.param.u64 %rd1, [table]; mad.wide.u32 %rd1, %r1, 4, %rd1;
        {barrier}
        {body}
        ret;
    }}"""
    return ptx, np.array([table for _, _, table in program])


# The first barrier picks the detector.
DETECTORS = {"epochs": "bar.sync 0;", "groups": f"bar.sync 15, {THREADS};", "clocks": "bar.sync 1;"}


@pytest.mark.parametrize(
    ("detector", "has_groups", "programs"),
    [
        *[("epochs", False, 200), ("groups", True, 100), ("clocks", False, 80), ("clocks", True, 20)],
        *(slow(detector, False, 800) for detector in DETECTORS),
        *(slow("groups", True, 2000), slow("clocks", True, 500)),
    ],
)
def test_races_are_found_exactly(detector, has_groups, programs):
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(programs):
        program = random_program(rng, has_groups)
        ptx, tables = to_ptx(program, DETECTORS[detector])
        try:
            run_ptx(ptx, BLOCKS, THREADS, tables)
            verdicts.append(False)
        except SimulatorError as error:
            assert error.kind == "shared-race"
            verdicts.append(True)
        assert verdicts[-1] == has_race(program), ptx
    assert 0.1 < np.mean(verdicts) < 0.8
