"""The description of built functions: plain data that holds all that running them takes.

The runtime works from this alone, `lightsched emit -o` writes it as JSON, and a pickle holds that
JSON. People store both, so every version ever written must keep loading: a change of meaning takes
a new VERSION and a step in `lightsched/migrations.py`. docs/running.md is the format's reference.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import attrs

from lightsched.errors import Error
from lightsched.runtime import sizes
from lightsched.runtime.signature import Parameter, Signature
from lightsched.runtime.sizes import Size

FORMAT = "lightsched"
VERSION = 2
_OPTIONAL = ("in_place", "unless_in_place", "setup", "returns", "requires", "refused", "origin")  # left out when empty
_Record = TypeVar("_Record", bound=attrs.AttrsInstance)


@attrs.frozen
class Array:
    """Dense memory that launches use. An input, output or constant has its parameter's name."""

    name: str
    role: str  # "input", "output", "temporary", "constant", or "derived" for what the setup leaves to calls
    dtype: str
    shape: tuple[Size, ...]


@attrs.frozen
class PointerArgument:
    buffer: int


@attrs.frozen
class SizeArgument:
    dtype: str
    value: Size


@attrs.frozen
class ScalarArgument:
    parameter: str


@attrs.frozen
class TensorMapArgument:
    buffer: int
    offset: Size
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    box: tuple[int, ...]
    swizzle: int


@attrs.frozen
class Im2colMapArgument(TensorMapArgument):
    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]


Argument = PointerArgument | SizeArgument | ScalarArgument | TensorMapArgument
_KINDS: dict[str, Any] = {
    "pointer": PointerArgument,
    "size": SizeArgument,
    "scalar": ScalarArgument,
    "tensor_map": TensorMapArgument,
    "im2col_map": Im2colMapArgument,
}


@attrs.frozen
class Origin:
    """What `explain` and `profile` say of a launch. Running it takes none of this."""

    rule: str = ""
    stages: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    math: str = "fma"
    operations: Size = 0

    def __bool__(self) -> bool:
        return bool(self.rule)


@attrs.frozen(kw_only=True)
class LaunchRecord:
    kernel: str
    when: Size
    blocks: Size
    threads: int
    shared_bytes: int
    cluster: int
    arguments: tuple[Argument, ...]
    writes: tuple[int, ...]
    origin: Origin = Origin()
    unless_in_place: str | None = None  # a parameter: this copy is skipped when its input is its output too

    @property
    def buffers(self) -> tuple[int, ...]:
        """Every buffer that the launch reads or writes."""
        used = (a.buffer for a in self.arguments if isinstance(a, PointerArgument | TensorMapArgument))
        return tuple(dict.fromkeys(used))


@attrs.frozen(kw_only=True)
class Routine:
    """One function. `buffers` has the inputs, the outputs, constants and derived ones, then temporaries."""

    name: str
    dims: tuple[str, ...]
    parameters: tuple[Parameter, ...]
    buffers: tuple[Array, ...]
    launches: tuple[LaunchRecord, ...]
    setup: tuple[LaunchRecord, ...] = ()  # run once on each device, before the first call
    returns: tuple[str, ...] = ()  # the outputs in the order that a call returns them, if not that of the parameters
    requires: tuple[Size, ...] = ()  # conditions on the dims
    in_place: tuple[str, ...] = ()  # parameters whose input may be their output, with no copy of it made first

    def buffers_named(self, parameter: str) -> tuple[int, ...]:
        """A parameter's input and output."""
        return tuple(i for i, a in enumerate(self.buffers) if a.name == parameter and a.role in ("input", "output"))

    @property
    def held(self) -> list[int]:
        """The buffers that a device holds between calls."""
        read = {buffer for launch in self.launches for buffer in launch.buffers}
        return [i for i, array in enumerate(self.buffers) if array.role in ("constant", "derived") and i in read]

    def signature(self, constants: Mapping[str, Any] | None = None) -> Signature:
        return Signature(self.name, self.parameters, self.dims, constants, self.requires)


@attrs.frozen
class Program:
    target: str
    arch: str
    functions: tuple[Routine, ...]
    kernels: dict[str, str] = attrs.field(repr=False)  # a self-contained CUDA file for each symbol
    refused: dict[str, str] = attrs.Factory(dict)  # why each of the module's other functions was not built

    def select(self, name: str | None) -> Program:
        """The program of one function: the one called `name`, or the only one."""
        names = [routine.name for routine in self.functions]
        if isinstance(name, str) and name in self.refused:
            raise Error(self.refused[name])
        names += self.refused
        if name not in names and (name is not None or len(names) != 1):
            problem = "several functions; choose one with function=" if name is None else f"no function {name!r}"
            raise Error(f"the module has {problem} (it has {', '.join(names)})")
        routine = self.functions[0 if name is None else names.index(name)]
        kernels = {launch.kernel: self.kernels[launch.kernel] for launch in routine.setup + routine.launches}
        return attrs.evolve(self, functions=(routine,), kernels=kernels, refused={})

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **_to_json(self)}

    @staticmethod
    def from_json(data: dict[str, Any]) -> Program:
        if data.get("format") != FORMAT or not isinstance(data.get("version"), int):
            raise Error("this is not a description that lightsched wrote")
        if data["version"] > VERSION:
            raise Error(f"this was stored in format {data['version']} by a newer lightsched; upgrade to use it")
        return _record(Program, data, functions=tuple(map(_routine_from_json, data["functions"])))


def _to_json(value: Any) -> Any:
    if attrs.has(type(value)):
        tag = next(({"kind": kind} for kind, cls in _KINDS.items() if type(value) is cls), {})
        fields = (
            field for field in attrs.fields(type(value)) if field.name not in _OPTIONAL or getattr(value, field.name)
        )
        return tag | {field.name: _to_json(getattr(value, field.name)) for field in fields}
    return [_to_json(item) for item in value] if isinstance(value, tuple) else value


def _record(cls: type[_Record], data: dict[str, Any], **converted: Any) -> _Record:
    """Keys that `cls` lacks are skipped, so that a later release may add some within a version."""
    given = (name for name in attrs.fields_dict(cls) if name in data and name not in converted)
    return cls(**{name: sizes.from_json(data[name]) for name in given}, **converted)


def _launch_from_json(data: dict[str, Any]) -> LaunchRecord:
    arguments = tuple(_record(_KINDS[a["kind"]], a) for a in data["arguments"])
    return _record(LaunchRecord, data, arguments=arguments, origin=_record(Origin, data.get("origin", {})))


def _routine_from_json(data: dict[str, Any]) -> Routine:
    parameters = tuple(_record(Parameter, parameter) for parameter in data["parameters"])
    buffers = tuple(_record(Array, buffer) for buffer in data["buffers"])
    launches, setup = (tuple(map(_launch_from_json, each)) for each in (data["launches"], data.get("setup", ())))
    return _record(Routine, data, parameters=parameters, buffers=buffers, launches=launches, setup=setup)
