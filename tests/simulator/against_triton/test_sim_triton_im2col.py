"""TMA's im2col mode, in kernels that Triton's Gluon compiles."""

import functools
import itertools

import numpy as np
import pytest
from simulator.sim_helper import Map, Out, run_ptx

from lightsched.simulator import SimulatorError

pytest.importorskip("triton")
from simulator.against_triton.test_sim_triton_gluon import compile_gluon, descriptor, descriptor_type
from simulator.against_triton.triton_helper import NO_SCRATCH
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.skipif(not hasattr(tma, "async_load_im2col"), reason="this Triton's Gluon has no im2col"),
]
PIXELS = 16


@gluon.jit
def gather_windows(image, result, n, d, h, w, tap_d, tap_h, tap_w, RANK: gl.constexpr):
    tile = gl.allocate_shared_memory(gl.float16, [16, 64], result.layout)
    full = mbarrier.allocate_mbarrier()
    mbarrier.init(full, 1)
    mbarrier.expect(full, 16 * 64 * 2)
    tap_d, tap_h, tap_w = tap_d.to(gl.int16), tap_h.to(gl.int16), tap_w.to(gl.int16)
    if RANK == 3:
        tma.async_load_im2col(image, [n, w, 0], [tap_w], full, tile)
    elif RANK == 4:
        tma.async_load_im2col(image, [n, h, w, 0], [tap_h, tap_w], full, tile)
    else:
        tma.async_load_im2col(image, [n, d, h, w, 0], [tap_d, tap_h, tap_w], full, tile)
    mbarrier.wait(full, 0)
    tma.async_store(result, [0, 0], tile)
    tma.store_wait(0)


@functools.cache
def compiled(rank):
    image = f"tensordesc_im2col<fp16[16, 64],input_rank={rank},NVMMASharedLayout(128, 16, 2)>"
    numbers = dict.fromkeys(["n", "d", "h", "w", "tap_d", "tap_h", "tap_w"], "i32")
    types = {"image": image, "result": descriptor_type((PIXELS, 64)), **numbers}
    return compile_gluon(gather_windows, types, {"RANK": rank}, aligned=False)


def numbered(*shape):
    """Pixel i holds i + 1 in its first channel, and differs in each other."""
    return (np.arange(1, np.prod(shape) + 1).reshape(*shape, 1) + np.arange(64) * 25).astype(np.float16)


def load(image, lower, upper, steps, start, tap):
    """Everything is outermost first, as in Gluon."""
    ptx, shared = compiled(image.ndim)
    assert f"{image.ndim}d.shared::" in ptx and ".im2col" in ptx
    result, unused = Out((PIXELS, 64), np.float16), [0] * (5 - image.ndim)
    source = Map(image, (PIXELS, 64), 128, (lower, upper, steps)), *descriptor(image, None)[1:]
    target = Map(result, (PIXELS, 64), 128), *descriptor(result.array, None)[1:]
    numbers = map(np.int32, [start[0], *unused, *start[1:], *unused, *tap])
    run_ptx(ptx, 1, 128, *source, *target, *numbers, *NO_SCRATCH, shared=shared)
    return result.array


@pytest.mark.parametrize(
    ("corner", "start", "tap", "pixels"),
    [
        (0, (0, 0, 0), 0, range(1, 17)),
        (-1, (0, -1, -1), 0, [0, 0, 0, 0, 0, 1, 2, 3, 0, 5, 6, 7, 0, 9, 10, 11]),
        (-1, (0, -1, -1), 1, range(1, 17)),
        (0, (0, 1, 3), 0, range(8, 24)),
        (-1, (0, 1, 2), 0, [7, 0, 9, 10, 11, 0, 0, 0, 0, 0, 17, 18, 19, 0, 21, 22]),
    ],
)
def test_the_pixels_that_tritons_tutorial_asserts_on_hardware(corner, start, tap, pixels):
    tile = load(numbered(2, 4, 4), [corner] * 2, [corner] * 2, [1, 1], start, [tap] * 2)
    assert tile[:, 0].tolist() == list(pixels)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_loads_make_up_the_windows_of_a_strided_convolution(rank):
    """The corners are those that CUTLASS gives the driver: -padding, and padding less the window's reach."""
    lengths, steps, padding, reach = ([*part][-rank:] for part in ((3, 6, 9), (1, 3, 2), (0, 2, 1), (1, 4, 2)))
    image = numbered(2, *lengths)
    padded = np.pad(image, [(0, 0), *((p, p) for p in padding), (0, 0)])
    lower, upper = np.negative(padding), np.subtract(padding, reach)
    for tap in [0] * rank, reach:
        seen = (slice(t, size - r + t, s) for t, size, r, s in zip(tap, padded.shape[1:], reach, steps, strict=False))
        expected = padded[:, *seen]
        windows = list(itertools.product(*map(range, expected.shape[:-1])))
        rows = np.pad(expected.reshape(-1, 64), [(0, PIXELS), (0, 0)])
        for first in 0, 3, len(windows) - 2:
            start = windows[first][0], *(np.multiply(windows[first][1:], steps) + lower)
            np.testing.assert_array_equal(load(image, lower, upper, steps, start, tap), rows[first : first + PIXELS])


def test_what_hardware_leaves_undefined_is_a_fault():
    with pytest.raises(SimulatorError, match="no window of the im2col map starts at"):
        load(numbered(1, 4, 4), [0, 0], [-1, -1], [1, 1], (0, 0, 3), [0, 0])
    with pytest.raises(SimulatorError, match="do not fit 8 bits"):
        load(numbered(1, 4, 4), [0, 0], [0, 0], [1, 1], (0, 0, 0), [0, 256])
    with pytest.raises(SimulatorError, match="corners must be -16 to 15"):
        load(numbered(1, 2, 2, 2), [-17, 0, 0], [0, 0, 0], [1, 1, 1], (0, 0, 0, 0), [0, 0, 0])
