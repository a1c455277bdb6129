"""What differs between CuPy's arrays and PyTorch's: layouts, allocation and the current stream.

Memory always comes from the caller's library, on the stream of the call. Both allocators hand a
freed block only to later work on the same stream, so calls in flight never share a workspace.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import attrs

from lightsched.errors import Error
from lightsched.ir import dtypes
from lightsched.runtime import host


@attrs.frozen
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes
    itemsize: int
    dtype: str


@attrs.frozen
class _Handle:
    """A raw `cudaStream_t` under the CUDA stream protocol."""

    pointer: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


def stream_pointer(stream: Any, ordinal: int) -> int:
    """The handle of a stream that the caller passed, which must not be known to belong to another GPU."""
    if hasattr(stream, "__cuda_stream__"):
        pointer = stream.__cuda_stream__()[1]
    else:
        pointer = getattr(stream, "cuda_stream", stream)  # PyTorch before 2.10
    if type(pointer) is not int or not 0 <= pointer < 2**63:
        raise Error(f"stream= takes a CuPy or PyTorch stream or a cudaStream_t as an integer, not {stream!r}")
    owner = getattr(stream, "device_id", getattr(stream, "device_index", -1))
    if owner not in (-1, ordinal):
        raise Error(f"the stream belongs to GPU {owner}, but the arrays are on GPU {ordinal}")
    return pointer


class CuPyLibrary:
    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        self.wrap_stream = functools.lru_cache(256)(lambda pointer: cupy.cuda.Stream.from_external(_Handle(pointer)))
        # CuPy's pool knows nothing of graphs, and we cannot see a graph die, so what one uses is never freed.
        self._captured: list[Any] = []

    @staticmethod
    def inspect(array: Any) -> tuple[int, tuple[Any, ...]]:
        """An array's address, and a key that changes with anything else that matters about it."""
        data = array.data
        return data.ptr, (array.shape, array.strides, array.dtype, data.device_id)

    @staticmethod
    def layout(name: str, array: Any) -> Layout:
        return Layout(array.shape, array.strides, array.dtype.itemsize, str(array.dtype))

    @staticmethod
    def type_for(dtype: str) -> str:
        """CuPy has no fp8, so its arrays hold those bits as bytes."""
        return "uint8" if dtype in dtypes.FP8 else dtype

    def current_stream(self, ordinal: int) -> Any:
        return self.cupy.cuda.get_current_stream(ordinal)

    def on_stream(self, pointer: int, ordinal: int) -> Any:
        return self.wrap_stream(pointer)

    def empty(self, shape: tuple[int, ...], dtype: str, ordinal: int) -> tuple[Any, int]:
        array = self.cupy.empty(shape, dtypes.to_numpy(self.type_for(dtype)))
        return array, array.data.ptr

    def release(self, scratch: list[Any], stream: Any) -> None:
        """Called when every launch that uses these arrays is in the stream."""
        if stream.ptr > 1 and stream.is_capturing():  # 0 and 1 are the legacy stream, which cannot capture
            self._captured += scratch


class TorchLibrary:
    def __init__(self, cupy_library: CuPyLibrary) -> None:
        self.torch = torch = sys.modules["torch"]
        self.wrap_stream = cupy_library.wrap_stream
        # The public way builds a Stream object each time. Triton and Inductor take the same short cut.
        self._raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
            lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream
        )

    @staticmethod
    def inspect(tensor: Any) -> tuple[int, tuple[Any, ...]]:
        return tensor.data_ptr(), (tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), tensor.is_neg())

    @staticmethod
    def layout(name: str, tensor: Any) -> Layout:
        host.refuse_negated(name, tensor)
        itemsize = tensor.element_size()
        strides = tuple(stride * itemsize for stride in tensor.stride())
        return Layout(tuple(tensor.shape), strides, itemsize, dtypes.from_torch(tensor.dtype))

    def current_stream(self, ordinal: int) -> Any:
        return self.wrap_stream(self._raw_stream(ordinal))

    @contextlib.contextmanager
    def on_stream(self, pointer: int, ordinal: int) -> Iterator[None]:
        cuda = self.torch.cuda
        with cuda.stream(cuda.ExternalStream(pointer, ordinal) if pointer else cuda.default_stream(ordinal)):
            yield

    def empty(self, shape: tuple[int, ...], dtype: str, ordinal: int) -> tuple[Any, int]:
        tensor = self.torch.empty(shape, dtype=getattr(self.torch, dtype), device=ordinal)
        return tensor, tensor.data_ptr()

    def release(self, scratch: list[Any], stream: Any) -> None:
        """PyTorch gives each graph a pool of its own, so there is nothing to keep."""


Library = CuPyLibrary | TorchLibrary
