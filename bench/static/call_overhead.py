"""Time lightsched's own Python in a repeated call: python bench/static/call_overhead.py

CuPy is replaced by stubs whose allocations and launches do nothing, so this needs no GPU. The
little time that the stubs take is counted against us.
"""

from __future__ import annotations

import contextlib
import platform
import sys
import timeit
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

import lightsched as ls
from lightsched.runtime import loading, strided

BAR_MICROSECONDS = 15.0

_ACCUMULATE = """
@T.prim_func
def accumulate(total: T.Buffer((1024,), "float16"), x: T.Buffer((1024,), "float16")):
    for i in range(1024):
        with T.block("total"):
            vi = T.axis.spatial(1024, i)
            total[vi] = total[vi] + x[vi]
"""


class StubArray:
    """The attributes of a CuPy array that a call reads."""

    def __init__(self, shape: tuple[int, ...], address: int) -> None:
        self.shape, self.dtype, self.strides = shape, np.dtype("float16"), strided.dense_strides(shape, 2)
        self.data = SimpleNamespace(ptr=address, device_id=0)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, 0


def _launch(grid: Any, block: Any, arguments: Any, shared_mem: int, stream: Any) -> None:
    pass


STUB_KERNEL = SimpleNamespace(function=_launch, static_shared_bytes=0, allow_shared=lambda nbytes: None)


class StubContext(loading.Context):
    def __init__(self) -> None:
        block, stream = StubArray((), 1 << 40), SimpleNamespace(ptr=0)
        runtime = SimpleNamespace(getDevice=lambda: 0, setDevice=lambda ordinal: None)
        streams = SimpleNamespace(from_external=lambda handle: contextlib.nullcontext())
        cuda = SimpleNamespace(runtime=runtime, Stream=streams, get_current_stream=lambda ordinal: stream)
        super().__init__(SimpleNamespace(ndarray=StubArray, empty=lambda shape, dtype: block, cuda=cuda))
        self.describe_gpu = lambda ordinal: SimpleNamespace(shared_per_block=1 << 20)  # type: ignore[assignment]

    def load(self, ordinal: int, scheduled_for: str, sources: Mapping[str, str]) -> dict[str, Any]:
        return dict.fromkeys(sources, STUB_KERNEL)

    def _encode_tensor_map(self, tensor_map: Any, address: int) -> np.void:
        return np.void(bytes(128))


def _calls() -> dict[str, Callable[[], Any]]:
    te, ops = ls.te, ls.ops
    x = te.placeholder((te.var("rows"), 1024), "float16", name="x")
    w, bias = te.placeholder((1024, 1024), "float16", name="w"), te.placeholder((1024,), "float16", name="bias")
    gain = te.scalar("gain", "float16")
    layer = ops.relu(ops.dense(x, w, bias))

    def build(parameters: list[Any] | str, target: str = "a100") -> ls.Executable:
        function = ls.build(
            ls.parse(parameters) if isinstance(parameters, str) else te.function(parameters), target, "sim"
        )
        function.device = "gpu"
        return function

    dense, hopper = build([x, w, bias, layer]), build([x, w, bias, layer], "h100")
    scaled, block = build([x, w, bias, gain, layer * gain]), build([x, w, bias, ops.softmax(ops.dense(layer, w))])
    shapes = (2048, 1024), (1024, 1024), (1024,), (2048, 1024)
    *arrays, out = (StubArray(shape, (i + 1) << 30) for i, shape in enumerate(shapes))
    accumulate, total = build(_ACCUMULATE), StubArray((1024,), 1 << 20)
    return {
        "dense + bias + ReLU": lambda: dense(*arrays),
        "the same with out=": lambda: dense(*arrays, out=out),
        "the same with stream=": lambda: dense(*arrays, stream=7),
        "the same with a scalar": lambda: scaled(*arrays, 0.5),
        "the same for an H100, with tensor maps": lambda: hopper(*arrays),
        "two dense layers and softmax, with a workspace": lambda: block(*arrays),
        "an update in place, with out=": lambda: accumulate(total, arrays[2], out=total),
    }


def measure(calls_per_round: int = 500, rounds: int = 200) -> dict[str, float]:
    """Microseconds for each kind of call: the mean within the quickest round."""
    context = StubContext()
    with mock.patch.object(loading, "context", lambda: context):
        return {
            name: min(timeit.repeat(call, call, number=calls_per_round, repeat=rounds)) / calls_per_round * 1e6
            for name, call in _calls().items()
        }


def main() -> int:
    print(f"Python {platform.python_version()} on {platform.machine()}; the bar is {BAR_MICROSECONDS:g} us")
    times = measure()
    for name, microseconds in times.items():
        print(f"{name:50} {microseconds:5.1f} us")
    return int(max(times.values()) > BAR_MICROSECONDS)


if __name__ == "__main__":
    sys.exit(main())
