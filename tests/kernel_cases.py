"""Targets and exact checks that the rule tests share."""

import math
import sys
import traceback

import attrs
import numpy as np

import lightsched as ls
from lightsched.ir import dtypes
from lightsched.ir.traverse import evaluate_size
from lightsched.rules.matmul.choices import Gemm
from lightsched.rules.rowwise.launches import RowChoices
from lightsched.target.gpus import as_target


def free_launches(arch="sm_80", sms=4):
    """A GPU so slow that a launch costs nothing beside the work: small problems get repacks and splits."""
    target = as_target(arch)
    share = sms / target.sms / 1e4
    rates = {
        name: getattr(target, name) * share
        for name in ("memory_bandwidth", "l2_bandwidth", "tensor_flops", "fma_flops")
    }
    return attrs.evolve(target, sms=sms, clock_hz=target.clock_hz / 1e4, **rates)


def small_integers(module, dims=None, seed=0, specials=()):
    """Inputs whose sums and products are exact in any order. Each float array gets one of the `specials`, or none."""
    random = np.random.default_rng(seed)
    inputs = {}
    for parameter in module.function().parameters:
        if buffer := parameter.input:
            shape = [evaluate_size(extent, dims or {}) for extent in buffer.shape]
            low, high = dtypes.integer_range(buffer.dtype) if buffer.dtype in ("int8", "uint8", "uint32") else (-2, 2)
            low = max(low, 0) if buffer.dtype in dtypes.UNSIGNED else low
            inputs[parameter.name] = random.integers(low, high, shape, endpoint=True).astype(
                dtypes.to_numpy(buffer.dtype)
            )
            if specials and buffer.dtype in dtypes.FLOATS and (size := math.prod(shape)) and random.random() < 0.6:
                inputs[parameter.name].flat[random.integers(size)] = random.choice(specials)
    return inputs


def assert_exact(module, device, target="sm_80", dims=(None,), inputs=None, specials=(), **options):
    """Build once, and require the reference's very values at each set of dims. Returns the Schedule."""
    schedule = ls.apply_default_schedule(module, target, **options)
    for sizes in dims:
        values = small_integers(module, sizes, specials=specials) | (inputs or {})
        got, want = ls.compile_and_run(schedule, values, device=device), ls.reference(module, values)
        assert list(got) == list(want)
        for name, expected in want.items():
            assert got[name].dtype == expected.dtype
            comparable = np.float64 if expected.dtype.name in dtypes.FLOATS else expected.dtype
            message = f"{name} at {sizes}\n{schedule.explain(sizes)}"
            np.testing.assert_array_equal(got[name].astype(comparable), expected.astype(comparable), message)
    return schedule


def campaign(check):
    """Run `check(seed, device)` for the range of seeds on the command line, and print those that fail."""
    failures = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            check(seed, "sim")
        except Exception:
            failures += 1
            print(f"seed {seed}: {traceback.format_exc(limit=-3)[:1500]}", flush=True)
    sys.exit(f"{failures} seeds fail" if failures else 0)


def planned(schedule, dims=None):
    """The launches that run at these sizes, as their rules planned them: a shared one counts as its guests."""
    running = (each for function in schedule.functions for each in function.launches if each.runs_at(dims or {}))
    return [guest for each in running for guest in each.guests or [each] if guest.runs_at(dims or {})]


def rules_of(schedule, dims=None):
    return [each.rule for each in planned(schedule, dims)]


def labels_of(schedule, dims=None):
    """What each launch is: "repack", "matmul", "finish", "elementwise"..."""
    return [each.kernel.name.split("_")[-2] for each in planned(schedule, dims)]


def choices_of(schedule, kind, dims=None):
    """The choices of one kind, of the launches that run at these sizes."""
    launches = [each.launch for f in schedule.functions for each in f.launches if each.runs_at(dims or {})]
    return [choice for launch in launches for choice in launch.choices if isinstance(choice, kind)]


def gemm_of(schedule, dims=None):
    """The choices for the only product."""
    (gemm,) = choices_of(schedule, Gemm, dims)
    return gemm


def rows_of(schedule, dims=None):
    """The choices for the first launch that reduces rows."""
    return choices_of(schedule, RowChoices, dims)[0]


def shape_of(gemm):
    """M, N and K, after the batch if there is one."""
    return tuple(size.value for size in (gemm.batch, *gemm.shape))[gemm.batch.value == 1 :]


def units_of(gemm):
    return gemm.transfers.a.unit, gemm.transfers.b.unit
