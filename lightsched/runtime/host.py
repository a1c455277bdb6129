"""Arrays in host memory, from any library, seen as NumPy arrays and handed back as the caller's kind."""

from __future__ import annotations

import sys
from typing import Any

import ml_dtypes
import numpy as np

from lightsched.errors import Error
from lightsched.ir.dtypes import from_torch

HostArray = np.ndarray[Any, Any]

# The types that NumPy has from ml_dtypes alone, and the integers as which they pass to and from PyTorch.
_ADDED_TYPES = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}

# Values of DLDeviceType.
DLPACK_HOST = (1, 3)  # plain and pinned
DLPACK_CUDA = (2, 13)  # plain and managed


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")  # a caller who has a tensor has imported torch
    return torch is not None and isinstance(value, torch.Tensor)


def place_of(name: str, value: Any) -> int | None:
    """The ordinal of the GPU that holds an array, or None for the host."""
    if isinstance(value, np.ndarray | np.generic | int | float):
        return None
    if is_torch(value):
        if not (value.is_cuda or value.is_cpu) or value.layout != sys.modules["torch"].strided:
            raise Error(f"{name!r} must be a dense CPU or CUDA tensor, not {value.layout} on {value.device}")
        return int(value.get_device()) if value.is_cuda else None
    if not hasattr(value, "__dlpack_device__"):
        raise Error(f"{name!r} must be a NumPy, CuPy, PyTorch or DLPack array, not {type(value).__name__}")
    kind, ordinal = value.__dlpack_device__()
    if kind not in DLPACK_HOST + DLPACK_CUDA:
        raise Error(f"{name!r} is on a device that is neither the host nor a CUDA GPU (DLPack type {int(kind)})")
    return int(ordinal) if kind in DLPACK_CUDA else None


def refuse_negated(name: str, tensor: Any) -> None:
    if tensor.is_neg():
        raise Error(f"{name!r} is a lazily negated view; call resolve_neg() on it first")


def as_numpy(name: str, value: Any) -> HostArray:
    """A view of a host array, with its strides."""
    if place_of(name, value) is not None:
        raise Error(f"{name!r} is on a GPU, but the simulator and the reference take host arrays")
    if isinstance(value, np.ndarray | np.generic | int | float):
        return np.asarray(value)
    try:
        if is_torch(value):
            torch, value = sys.modules["torch"], value.detach().resolve_neg()
            # Through DLPack, since `numpy()` forbids resizing a storage ever after, and FSDP frees its weights so.
            if (dtype := from_torch(value.dtype)) in _ADDED_TYPES:
                words = torch.from_dlpack(value.view(getattr(torch, _ADDED_TYPES[dtype])))
                return words.numpy().view(getattr(ml_dtypes, dtype))
            return torch.from_dlpack(value.view(torch.uint8) if dtype == "uint8" else value).numpy()
        # NumPy's DLPack knows no bfloat16 either, so a library's own conversion comes first.
        return np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise Error(f"{name!r} cannot be read as a NumPy array: {error}") from None


def as_bytes(array: HostArray) -> HostArray:
    return np.asarray(array, order="C").reshape(-1).view(np.uint8)


def namespace_of(example: Any) -> Any:
    """The library that made an array, as far as the array says."""
    if hasattr(example, "__array_namespace__"):
        return example.__array_namespace__()
    return sys.modules.get(type(example).__module__.partition(".")[0])


def like(example: Any, array: HostArray) -> Any:
    """`array` as an array of the same library as `example`, or as it is if that library has no way in."""
    if example is None or isinstance(example, np.ndarray | np.generic):
        return array
    bits = _ADDED_TYPES.get(array.dtype.name)
    if is_torch(example):
        torch = sys.modules["torch"]
        tensor = torch.from_numpy(array.view(bits) if bits else array)
        return tensor.view(getattr(torch, array.dtype.name)) if bits else tensor
    convert = getattr(namespace_of(example), "asarray" if bits else "from_dlpack", None)
    return convert(array) if convert else array
