"""sm_120a's block-scaled mma.sync with every selector, against the fragment tables read one element at a time."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from simulator.sim_helper import Out, run_cuda

FORMS = {
    1: "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e2m1.f32.ue8m0",
    2: "m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::2X.f32.e2m1.e2m1.f32.ue8m0",
    4: "m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3",
}
SOURCE = """KERNEL k(const unsigned* in, float4* out) {
  const unsigned* r = in + 8 * threadIdx.x;
  float4 d = {1, 1, 1, 1};
  asm("mma.sync.aligned.FORM {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, SELECTORS;"
      : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)
      : "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(r[4]), "r"(r[5]), "r"(r[6]), "r"(r[7]));
  out[threadIdx.x] = d;
}"""


@pytest.mark.parametrize(
    ("count", "of_a", "of_b"), [(1, (3, 1), (1, 2)), (2, (2, 0), (0, 3)), (2, (0, 1), (2, 0)), (4, (0, 1), (0, 1))]
)
def test_selectors_pick_bytes_and_lanes(count, of_a, of_b):
    rng, k = np.random.default_rng(count), 32 if count == 1 else 64
    a, b = (rng.integers(-6, 7, (rows, k)).astype(ml_dtypes.float4_e2m1fn) for rows in (16, 8))
    if count == 1:
        a_bytes, b_bytes = a.astype(np.float32).astype(ml_dtypes.float8_e4m3fn).view(np.uint8), b.view(np.uint8) << 2
    else:
        a_bytes, b_bytes = (codes[:, ::2] | codes[:, 1::2] << 4 for codes in (a.view(np.uint8), b.view(np.uint8)))
    scales = 2.0 ** rng.integers(-2, 3, (32, 2, 4))
    registers = np.empty((32, 8, 4), np.uint8)
    registers[:, 6:] = scales.astype(ml_dtypes.float8_e4m3fn if count == 4 else ml_dtypes.float8_e8m0fnu).view(np.uint8)
    for lane, i in itertools.product(range(32), range(4)):
        registers[lane, i] = a_bytes[lane // 4 + 8 * (i % 2), 16 * (i // 2) + 4 * (lane % 4) :][:4]
        registers[lane, 4 + i % 2] = b_bytes[lane // 4, 16 * (i % 2) + 4 * (lane % 4) :][:4]
    left, right = a.astype(float), b.astype(float)
    for row, column in itertools.product(range(16), range(k)):
        left[row, column] *= scales[4 * (row % 8) + 2 * of_a[1] + row // 8, 0, of_a[0] + column * count // k]
        if row < 8:
            right[row, column] *= scales[4 * row + of_b[1], 1, of_b[0] + column * count // k]
    selectors = f"%10, {{{of_a[0]}, {of_a[1]}}}, %11, {{{of_b[0]}, {of_b[1]}}}"
    source, out = SOURCE.replace("FORM", FORMS[count]).replace("SELECTORS", selectors), Out((8, 4, 2, 2), np.float32)
    run_cuda(source, 1, 32, registers, out, arch="sm_120a")
    np.testing.assert_array_equal(out.array.transpose(2, 0, 1, 3).reshape(16, 8), 1 + left @ right.T)
