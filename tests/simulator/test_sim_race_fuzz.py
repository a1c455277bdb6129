"""Both race detectors against a brute-force one, on random programs of shared accesses and barriers."""

import numpy as np
import pytest
from simulator.sim_helper import run_ptx
from support import slow

from lightsched.simulator import SimulatorError

BLOCKS, THREADS = 2, 64


def random_program(rng):
    """A list of "block", "warp", or (is_store, size, offsets) where an offset of -1 makes a thread skip the access."""
    program = []
    rows = 1 if rng.random() < 0.5 else BLOCKS
    threads = [[0, 1], [0, 1, 2], [0, 1, 32]][rng.integers(3)]
    for _ in range(rng.integers(3, 9)):
        if rng.random() < 0.35:
            program.append("block" if rng.random() < 0.3 else "warp")
            continue
        size = int(rng.choice([1, 4, 8]))
        offsets = np.full((rows, THREADS), -1, np.int32)
        for row in offsets:
            row[rng.choice(threads, rng.integers(1, 3))] = rng.integers(0, 16 // size) * size
        program.append((rng.random() < 0.3, size, np.broadcast_to(offsets, (BLOCKS, THREADS))))
    return program


def has_race(program):
    for block in range(BLOCKS):
        earlier = []  # since the last block barrier: [thread, is_store, bytes, whether a warp barrier has followed]
        for step in program:
            if step == "block":
                earlier = []
            elif step == "warp":
                earlier = [(*access[:3], True) for access in earlier]
            else:
                is_store, size, offsets = step
                for thread in np.flatnonzero(offsets[block] >= 0):
                    touched = set(range(offsets[block, thread], offsets[block, thread] + size))
                    for other, was_store, theirs, synced in earlier:
                        ordered = other == thread or (synced and other // 32 == thread // 32)
                        if (is_store or was_store) and touched & theirs and not ordered:
                            return True
                    earlier.append((thread, is_store, touched, False))
    return False


def to_ptx(program, barrier):
    lines, tables = [], []
    for step in program:
        if isinstance(step, str):
            lines.append(barrier if step == "block" else "bar.warp.sync -1;")
            continue
        is_store, size, offsets = step
        kind, value = {1: ("u8", "%r4"), 4: ("u32", "%r4"), 8: ("v2.u32", "{%r4, %r5}")}[size]
        lines += [
            f"ld.global.s32 %r2, [%rd1+{len(tables) * BLOCKS * THREADS * 4}];",
            "setp.ge.s32 %p1, %r2, 0; add.s32 %r2, %r2, %r3;",
            f"@%p1 st.shared.{kind} [%r2], {value};" if is_store else f"@%p1 ld.shared.{kind} {value}, [%r2];",
        ]
        tables.append(offsets)
    body = "\n".join(lines)
    ptx = f""".visible .entry k(.param .u64 table) {{
        .reg .pred %p<2>; .reg .b32 %r<6>; .reg .b64 %rd<2>; .shared .align 16 .b8 tile[16];
        mov.u32 %r1, %tid.x; mov.u32 %r2, %ctaid.x; mov.u32 %r3, tile; setp.eq.u32 %p1, %r1, 0;
        @%p1 st.shared.v4.u32 [%r3], {{%r1, %r1, %r1, %r1}};
        mad.lo.u32 %r1, %r2, {THREADS}, %r1; ld.param.u64 %rd1, [table]; mad.wide.u32 %rd1, %r1, 4, %rd1;
        {barrier}
        {body}
    }}"""
    return ptx, np.array(tables, np.int32)


@pytest.mark.parametrize("barrier", ["bar.sync 0;", "bar.sync 1, 64;"], ids=["epochs", "clocks"])
@pytest.mark.parametrize("programs", [200, slow(800)])
def test_races_are_found_exactly(barrier, programs):
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(programs):
        program = random_program(rng)
        ptx, tables = to_ptx(program, barrier)
        try:
            run_ptx(ptx, BLOCKS, THREADS, tables)
            verdicts.append(False)
        except SimulatorError as error:
            assert error.kind == "shared-race"
            verdicts.append(True)
        assert verdicts[-1] == has_race(program), ptx
    assert 0.2 < np.mean(verdicts) < 0.8
