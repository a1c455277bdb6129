"""The values of a built module's constants."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lightsched.errors import Error
from lightsched.runtime import host, loading
from lightsched.runtime.host import HostArray
from lightsched.runtime.signature import Parameter, Signature


class Constants:
    """Host arrays by name, which nobody else holds. Functions of one module share them, on each GPU too."""

    def __init__(self, arrays: Mapping[str, HostArray]) -> None:
        self.arrays = dict(arrays)
        # Weak, so that a weight leaves the GPU with the last function whose calls read it.
        self._uploads: weakref.WeakValueDictionary[tuple[str, int], Any] = weakref.WeakValueDictionary()

    @staticmethod
    def copied(signatures: Iterable[Signature], given: Mapping[str, Any]) -> Constants:
        """Check the values of these functions' constants, and copy them from wherever they are."""
        arrays: dict[str, HostArray] = {}
        for signature in signatures:
            if missing := [repr(p.name) for p in signature.constants if p.name not in given]:
                raise Error(f"{signature.name}: constants= has no value for {', '.join(missing):.400}")
            for p in signature.constants:
                if p.name not in arrays:
                    arrays[p.name] = _copy_of(signature, p, given[p.name])
                signature.check_dtype(p, str(arrays[p.name].dtype))
            signature.fit_dims([(p, arrays[p.name].shape) for p in signature.constants], {})
        return Constants(arrays)

    def replace(self, signature: Signature, given: Mapping[str, Any]) -> None:
        """Give some constants new values of the same shapes. On a GPU, they keep their addresses."""
        self.arrays |= {p.name: _copy_of(signature, p, given[p.name]) for p in signature.constants if p.name in given}
        for (name, ordinal), array in list(self._uploads.items()):
            if name in given:
                with loading.context().on_gpu(ordinal):
                    array.set(host.as_bytes(self.arrays[name]))
                    loading.context().cupy.cuda.get_current_stream().synchronize()

    def on_gpu(self, name: str, ordinal: int, is_shared: bool = True) -> Any:
        """The bytes of a constant on the current GPU, once the current stream has caught up."""
        if (array := self._uploads.get((name, ordinal))) is None:
            cupy = loading.context().cupy
            array = cupy.asarray(host.as_bytes(self.arrays[name]))
            if is_shared:
                cupy.cuda.get_current_stream().synchronize()  # before another thread can find it
                self._uploads[name, ordinal] = array
        return array


def _copy_of(signature: Signature, parameter: Parameter, value: Any) -> HostArray:
    return np.array(signature.host_array(parameter, _on_host(parameter.name, value)), order="C")


def _on_host(name: str, value: Any) -> Any:
    if (ordinal := host.place_of(name, value)) is None:
        return value
    if host.is_torch(value):
        return value.cpu()
    context = loading.context()
    with context.on_gpu(ordinal):
        return (value if isinstance(value, context.cupy.ndarray) else context.cupy.from_dlpack(value)).get()
