"""Everything in the benchmark that needs CUDA. The tests put a stand-in in its place."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any, Protocol

import torch

from lightsched.errors import Error


class Device(Protocol):
    name: str
    l2_bytes: int
    torch_device: str
    lightsched_device: str
    compile_backend: str  # of torch.compile

    def capture(self, run: Callable[[], None]) -> Any:
        """Record the launches that `run` makes. The result has `replay()`."""

    def seconds(self, graph: Any) -> float:
        """How long one replay takes on the device."""

    def is_usable(self) -> bool:
        """Whether work can go on after an exception."""


class Cuda:
    torch_device, lightsched_device, compile_backend = "cuda", "gpu", "inductor"

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise Error(f"PyTorch {torch.__version__} sees no GPU; the GPU benchmark needs its CUDA build")
        properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        self.name, self.l2_bytes = properties.name, properties.L2_cache_size
        self._capturing = False
        torch.backends.cudnn.benchmark = True  # cuDNN may try its algorithms and keep the best
        torch.backends.cudnn.allow_tf32 = False  # float32 means float32, as it does by default for cuBLAS

    def capture(self, run: Callable[[], None]) -> Any:
        # Libraries set themselves up on first use of a stream, which a capture would not allow.
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            run()
        gc.collect()  # an earlier graph that was freed during the capture would spoil it
        self._capturing = True
        with torch.cuda.graph(graph, stream=stream):
            run()
        self._capturing = False
        return graph

    def seconds(self, graph: Any) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the GPU busy while the host submits the replay that counts
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def is_usable(self) -> bool:
        try:
            torch.cuda.synchronize()  # after a fault in a kernel, every CUDA call of the process fails
        except RuntimeError:
            return False
        return not self._capturing  # a capture that broke off leaves its stream and its memory pool in use
