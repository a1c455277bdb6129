"""The inlined libdevice code of the C maths functions, against NumPy in higher precision."""

import math

import numpy as np
import pytest
from simulator.sim_helper import Out, run_cuda

UNARY = {
    **{name: getattr(np, name) for name in ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt"]},
    **{name: getattr(np, name) for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    **{name: getattr(np, name) for name in ["rint", "trunc", "floor", "ceil", "fabs"]},
    **{name: getattr(np, "arc" + name[1:]) for name in ["asin", "acos", "atan", "asinh", "acosh", "atanh"]},
    "exp10": lambda x: 10**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "erf": lambda x: np.array([math.erf(value) for value in x]),
    "erfc": lambda x: np.array([math.erfc(value) for value in x]),
}
BINARY = {
    "pow": np.power,
    "atan2": np.arctan2,
    **{name: getattr(np, name) for name in ["fmod", "hypot", "copysign", "fmax", "fmin"]},
}


def inputs(dtype, seed):
    rng = np.random.default_rng(seed)
    special = [0.0, -0.0, 1, -1, 0.5, -2.5, 2, 3, np.inf, -np.inf, np.nan, 1e-40, 1e30, -3e9, 1e6, 88.5]
    wide = rng.standard_normal(240) * 10.0 ** rng.integers(-8, 12, 240)
    return rng.permutation(np.concatenate([special, wide, rng.uniform(-1, 1, 128), rng.uniform(-20, 20, 128)])).astype(
        dtype
    )


# From sm_100 on, NVRTC generates PTX with a newer LLVM.
@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
@pytest.mark.parametrize(("ctype", "suffix", "dtype"), [("float", "f", np.float32), ("double", "", np.float64)])
def test_maths_functions_are_within_a_few_ulps(ctype, suffix, dtype, arch):
    calls = [f"{name}{suffix}(x)" for name in UNARY] + [f"{name}{suffix}(x, y)" for name in BINARY]
    calls += [f"nextafter{suffix}(x, y)", f"ldexp{suffix}(x, i % 41 - 20)"]
    body = "\n".join(f"out[{row} * 512 + i] = {call};" for row, call in enumerate(calls))
    source = f"""KERNEL maths(const {ctype}* xs, const {ctype}* ys, {ctype}* out) {{
        int i = blockIdx.x * 128 + threadIdx.x;
        {ctype} x = xs[i], y = ys[i];
        {body}
    }}"""
    x, y, out = inputs(dtype, 0), inputs(dtype, 1), Out((len(calls), 512), dtype)
    run_cuda(source, 4, 128, x, y, out, arch=arch)
    with np.errstate(all="ignore"):
        wide_x, wide_y = x.astype(np.longdouble), y.astype(np.longdouble)
        expected = [function(wide_x) for function in UNARY.values()]
        expected += [function(wide_x, wide_y) for function in BINARY.values()]
        expected += [np.nextafter(x, y), np.ldexp(x, np.arange(512) % 41 - 20)]
        limits = np.finfo(dtype)
        for call, got, want in zip(calls, out.array, expected, strict=True):
            ulps = 0 if call.startswith(("nextafter", "fmod", "sqrt", "rint")) else 6
            tolerances = {"rtol": ulps * limits.eps, "atol": ulps * limits.smallest_subnormal}
            np.testing.assert_allclose(got, want.astype(dtype), err_msg=call, **tolerances)
