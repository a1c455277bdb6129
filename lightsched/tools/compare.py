"""Comparing a kernel's values with the reference's, as strictly as the function's types allow.

Two right answers differ because sums run in another order, products fuse into sums, and maths
libraries differ in the last place. Where a value is rounded to 16 bits on the way, such a
difference now and then tips the rounding, and later stages may magnify that step. Tensor cores
truncate as they add, so their sums drift toward zero, in proportion to the number of terms.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import attrs
import ml_dtypes
import numpy as np

from lightsched.ir import dtypes
from lightsched.ir.expr import Buffer
from lightsched.ir.function import Function, Stage
from lightsched.ir.traverse import postorder
from lightsched.runtime.host import HostArray

_ARITHMETIC_STEPS = 256  # of the type that computes
_ROUNDING_STEPS = 4  # of a 16-bit type that an intermediate value is rounded to
_TIPPED_FP8 = 2**-5  # an intermediate value that is rounded to fp8
_SHORT_SUMS = 2**-8  # what 128 fp8 products may lose before they are promoted: see simulator/fp8_sums.py
# Steps of float32 for each term that tensor cores add, from the model in tests/tools/tensor_core_model.py.
_DRIFT_OF_VALUE = 1 / 8  # where the terms have one sign, each loses a part of the sum's last place
_DRIFT_OF_SCALE = 1 / 20  # where they cancel, a small result keeps what larger partial sums lost
UNNOTICED_DEPTH = int(_ARITHMETIC_STEPS / _DRIFT_OF_VALUE)  # up to which the drift needs no allowance
_RARE = 0.01  # the share of values that a tipped rounding may move further
_RARE_FACTOR = 8
_MASK = 6e4  # values from here on may be stand-ins for infinity, and do not set the scale


@attrs.frozen
class Tolerance:
    """A float may be off by `relative` times itself plus `absolute` times the root mean square of all."""

    relative: float = 0.0
    absolute: float = 0.0
    tips: bool = False  # a few floats may be off by more, and a few integers by one


@attrs.frozen
class Comparison:
    name: str
    compared: int
    wrong: int
    largest_error: float
    example: str = ""  # the first wrong value


def stages_for(function: Function, outputs: Iterable[Buffer], given: Iterable[Buffer] = ()) -> list[Stage]:
    """The stages that compute `outputs` from the function's inputs and the buffers given, in order."""
    needed, given, stages = set(outputs), set(given), []
    for stage in reversed(function.stages):
        if not needed.isdisjoint(stage.outputs):
            stages.append(stage)
            needed |= set(stage.reads) - given
    return stages[::-1]


def tolerance_for(
    function: Function,
    output: Buffer,
    tf32: bool = False,
    truncated: Mapping[Stage, int] | None = None,
    in_fp8: Collection[str] = (),
) -> Tolerance:
    """`truncated` has the depth of each sum that a GPU's tensor cores took. The simulator's round to nearest.

    `in_fp8` names the stages of launches on fp8 tensor cores, whose sums are short on either device.
    """
    stages = stages_for(function, [output])
    nodes = postorder(expr for stage in stages for expr in stage.expressions)
    computed = {dtypes.compute_type(node.dtype) for node in nodes if node.dtype in dtypes.FLOATS}
    if output.dtype not in dtypes.FLOATS:
        return Tolerance(tips=bool(computed) and output.dtype != dtypes.BOOL)
    final = {value for stage in stages if output in stage.outputs and not stage.reduction for value in stage.values}
    rounded = {buffer.dtype for stage in stages for buffer in stage.outputs if buffer != output}
    rounded |= {node.dtype for node in nodes if node.op == "cast" and node not in final}
    if tf32 and "float32" in computed and any(stage.reduction for stage in stages):
        rounded.add("float16")  # which has as many digits as tf32
    depths: dict[Buffer, int] = {}  # along the deepest chain of such sums
    for stage in stages:
        inherited = max((depths.get(buffer, 0) for buffer in stage.reads), default=0)
        depths |= dict.fromkeys(stage.outputs, inherited + (truncated or {}).get(stage, 0))
    drift = depths[output] * _step("float32")
    noise = _ARITHMETIC_STEPS * max(map(_step, computed), default=0.0)
    noise += _SHORT_SUMS * any(stage.reduction is not None and stage.name in in_fp8 for stage in stages)
    rounding = _ROUNDING_STEPS * max(map(_step, rounded.intersection(dtypes.HALVES)), default=0.0)
    if rounded.intersection(dtypes.FP8):  # one value among the many that a sum takes, so far less than its step
        rounding = max(rounding, _TIPPED_FP8)
    return Tolerance(
        max(noise, _DRIFT_OF_VALUE * drift) + rounding + _step(output.dtype),
        max(noise, _DRIFT_OF_SCALE * drift) + rounding,
        tips=not rounded.isdisjoint(dtypes.NARROW_FLOATS),
    )


def compare(
    name: str,
    got: HostArray,
    want: HostArray,
    tolerance: Tolerance,
    positions: HostArray | None = None,
    shape: tuple[int, ...] | None = None,
) -> Comparison:
    """Compare whole arrays, or the values at the flat `positions` of an array of `shape`."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return Comparison(
            name, want.size, want.size or 1, np.inf, f"{got.dtype}{got.shape}, want {want.dtype}{want.shape}"
        )
    shape, got, want = want.shape if shape is None else shape, got.reshape(-1), want.reshape(-1)
    with np.errstate(all="ignore"):
        exact = want.astype(np.float64)
        error = np.abs(got.astype(np.float64) - exact)
        same = (got == want) | (np.isnan(exact) & (got != got))
        error = np.where(same, 0.0, np.where(np.isnan(error), np.inf, error))
        if want.dtype.name in dtypes.FLOATS:
            magnitude = np.where(np.isfinite(exact), np.abs(exact), 0.0)
            ordinary = magnitude[np.isfinite(exact) & (magnitude < _MASK)]
            scale = np.sqrt(np.mean(ordinary**2)) if ordinary.size else 0.0
            tiny = float(ml_dtypes.finfo(want.dtype).smallest_subnormal)
            allowed = tolerance.relative * magnitude + tolerance.absolute * scale + tiny
            wrong, far = error > allowed, error > _RARE_FACTOR * allowed
        else:
            wrong, far = ~same, ~same & ((error > 1) | (np.abs(exact) > 2**52))
    if tolerance.tips and wrong.sum() <= _RARE * wrong.size:
        wrong = far
    example = ""
    if wrong.any():
        first = int(wrong.argmax())
        index = tuple(map(int, np.unravel_index(first if positions is None else positions[first], shape)))
        example = f"at {index} got {got[first]}, want {want[first]}"
    return Comparison(name, want.size, int(wrong.sum()), float(error.max(initial=0.0)), example)


def _step(dtype: str) -> float:
    return float(ml_dtypes.finfo(dtypes.to_numpy(dtype)).eps)
