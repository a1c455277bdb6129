"""The generated part of a kernel: a struct of arguments, constants and hooks, and its entry point."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import attrs

from lightsched.analysis.index.addresses import Store, at
from lightsched.analysis.index.stripes import Territory
from lightsched.analysis.index.vectors import varies_with_any
from lightsched.headers import get_include
from lightsched.ir.expr import Buffer, Expr, JoinedBuffer, axis
from lightsched.ir.traverse import loads_in, substitute
from lightsched.kernels.codegen.body import Body
from lightsched.kernels.codegen.syntax import STORED_TYPES, index_type, value_type
from lightsched.plan import Argument, Footprint, Launch, SymbolicTensorMap, argument_type

_FP8_TYPE = re.compile(r"\be(4m3|5m2)\b")
_DEFAULTS = dict(re.findall(r"([A-Z_]+) = (\w+)", Path(get_include(), "problem.cuh").read_text(encoding="utf-8")))
ENTRY = 'extern "C" __global__ void'
FIRST_STATEMENT = "  const ${kernel}_problem problem{"
OWN_BLOCK = "_problem : OwnBlock"
GRID_THREADS = "i64(blockIdx.x) * blockDim.x + threadIdx.x, i64(gridDim.x) * blockDim.x"  # this one, and their number


class Problem:
    """Collects the members of the struct that a skeleton is instantiated with."""

    def __init__(
        self, stores: Sequence[Store], reads: Sequence[Expr], on_host: Mapping[Expr, Expr] | None = None
    ) -> None:
        """`reads` are the values that it evaluates besides its stores.

        `on_host` gives the sizes that some dims stand for, which the host works out at each call.
        """
        self.writes = tuple(dict.fromkeys(store.buffer for store in stores))
        self._stores, self._on_host = stores, dict(on_host or {})
        self.values = (*reads, *(expr for store in stores for expr in store.expressions))
        fetches = self._fetches = loads_in(self.values)
        accesses = [*((store.buffer, store.reached) for store in stores), *((f.value, f.args[0]) for f in fetches)]
        self.accesses = tuple(each for each in accesses if not varies_with_any(each[1], self._on_host))
        self._headers: dict[str, None] = {}
        self._arguments: dict[Argument, str] = {}
        self._joined: dict[JoinedBuffer, list[str]] = {}  # with the names of their parts
        self._sections: list[list[str]] = []
        self._has_defaults = False

    def argument(self, argument: Argument) -> str:
        """The name of a kernel argument. A tensor map's member is a pointer to it."""
        if isinstance(argument, JoinedBuffer):
            self._joined.setdefault(argument, [self.argument(part) for part in argument.parts])
            self._headers["joined.cuh"] = None
            return f"joined{list(self._joined).index(argument)}"
        return self._arguments.setdefault(argument, f"${{arg{len(self._arguments)}}}")

    def rarely_reads(self, values: Sequence[Expr]) -> None:
        """Keep buffers that only these values read from counting as read whole."""
        self.accesses += tuple((fetch.value, axis("element", 0)) for fetch in loads_in(values))

    def territory(
        self, leading: Expr, per_block: Fraction | int, point: dict[Expr, Expr] | None = None
    ) -> Territory | None:
        """For a kernel whose hooks are written, and which touches no memory but by its stores and its reads.

        `point` gives their axes in terms of the leading one, if that is none of them.
        """
        if self._on_host or leading.extent.op != "const" or not leading.extent.value:
            return None
        numbers = {argument: number for number, argument in enumerate(self._arguments)}
        used = [(store.buffer, store.offset, store.guard) for store in self._stores]
        used += [(fetch.value, fetch.args[0], fetch.args[1]) for fetch in self._fetches]
        if point:
            used = [(buffer, at(offset, point), at(guard, point)) for buffer, offset, guard in used]
        return Territory(leading, Fraction(per_block), tuple((numbers[b], o, g) for b, o, g in used if b in numbers))

    def members(self, *lines: str) -> None:
        self._sections.append(list(lines))

    def constants(self, **values: int) -> None:
        """Flags and integers. Those that have the value which problem.cuh gives them are left out."""
        self._has_defaults |= not _DEFAULTS.keys().isdisjoint(values)
        typed = [(n, "bool", str(v).lower()) if isinstance(v, bool) else (n, "int", str(v)) for n, v in values.items()]
        self.members(*(f"static constexpr {ctype} {n} = {v};" for n, ctype, v in typed if _DEFAULTS.get(n) != v))

    def sizes(self, **sizes: Expr) -> None:
        """One accessor per size, so that a skeleton treats constant and symbolic sizes alike."""
        lines = []
        for name, size in sizes.items():
            body = Body(self.argument, {})
            body.line(f"return {body.value(size)};")
            lines.append(f"LS_DEVICE {value_type(size)} {name}() const {{ {' '.join(body.lines)} }}")
        self.members(*lines)

    @contextmanager
    def method(self, signature: str, names: Mapping[Expr, str], comment: str = "") -> Iterator[Body]:
        """A member function. `names` says what its parameters are called in expressions."""
        body = Body(self.argument, names)
        yield body
        self._headers |= body.headers
        heading = [f"// {comment}"] if comment else []
        self.members(*heading, f"LS_DEVICE {signature} const {{", *_indent(body.lines), "}")

    def launch(
        self,
        statements: Sequence[str],
        *,
        blocks: Expr,
        threads: int,
        resident: int = 0,
        shared_bytes: int = 0,
        cluster: int = 1,
        headers: Sequence[str] = (),
        footprint: Footprint | None = None,
    ) -> Launch:
        """Finish the kernel: `statements` use `problem`, and `resident` blocks must fit the registers of an SM.

        With a `footprint` the struct derives from block.cuh's OwnBlock, and the kernel can share a launch.
        """
        if shared_bytes:  # for the skeleton to hold its layout against
            self.constants(SHARED_BYTES=shared_bytes)
        bases = {"OwnBlock": "block.cuh"} if footprint else {}
        bases |= {"Defaults": "problem.cuh"} if self._has_defaults else {}
        members, parameters, values = [], [], ["{}"] * len(bases)
        for argument, name in self._arguments.items():
            member, parameter = declarations(argument, self.writes)
            members.append(f"{member} {name};")
            parameters.append(f"    {parameter} {name}")
            values.append(f"&{name}" if isinstance(argument, SymbolicTensorMap) else name)
        members += [
            f"{_joined_type(each)} {self.argument(each)}{{{{{', '.join(parts)}}}}};"
            for each, parts in self._joined.items()
        ]
        sections = ["\n".join(_indent(section)) for section in (members, *self._sections) if section]
        attributes = f"__launch_bounds__({threads}, {resident})" if resident else f"__launch_bounds__({threads})"
        if cluster > 1:
            attributes += f" __cluster_dims__({cluster}, 1, 1)"
        lines = [
            f"struct ${{kernel}}_problem : {', '.join(bases)} {{" if bases else "struct ${kernel}_problem {",
            "\n\n".join(sections),
            "};",
            "",
            f"{ENTRY} {attributes} ${{kernel}}(",
            ",\n".join(parameters) + ") {",
            f"{FIRST_STATEMENT}{', '.join(values)}}};",
            *_indent(statements),
            "}",
        ]
        code = "\n".join(lines)
        return Launch(
            code=code,
            arguments=[self._on_host.get(each, each) if isinstance(each, Expr) else each for each in self._arguments],
            writes=self.writes,
            blocks=substitute(blocks, self._on_host),
            threads=threads,
            shared_bytes=shared_bytes,
            cluster=cluster,
            headers=(*bases.values(), *_type_headers(code), *headers, *self._headers),
            accesses=self.accesses,
            footprint=footprint,
        )


class Prologue:
    """A function for a finished kernel to call before all else. `reads` are the values that its `body` evaluates.

    The body knows its thread's number in the grid as `first`, and the grid's `threads`.
    """

    def __init__(self, launch: Launch, name: str, reads: Sequence[Expr]) -> None:
        self._launch, self._name, self._reads = launch, f"${{kernel}}_{name}", reads
        self._arguments = list(launch.arguments)
        self._used: dict[Argument, str] = {}
        self.body = Body(self._argument, {})

    @staticmethod
    def fits(launch: Launch) -> bool:
        """Whether a `Problem` wrote the kernel, and no user's rule."""
        return launch.code.count(f") {{\n{FIRST_STATEMENT}") == launch.code.count(ENTRY) == 1

    def _argument(self, argument: Argument) -> str:
        if argument not in self._arguments:
            self._arguments.append(argument)
        return self._used.setdefault(argument, f"${{arg{self._arguments.index(argument)}}}")

    def launch(self) -> Launch:
        old = self._launch
        types = {argument: declarations(argument, old.writes) for argument in self._used}
        own = "i64 first, i64 threads" + "".join(f", {types[each][0]} {name}" for each, name in self._used.items())
        function = "\n".join([f"LS_DEVICE void {self._name}({own}) {{", *_indent(self.body.lines), "}"])
        struct, entry = old.code.split(ENTRY)
        signature, statements = entry.split(f") {{\n{FIRST_STATEMENT}")
        added = [f"    {types[each][1]} {self._used[each]}" for each in self._arguments[len(old.arguments) :]]
        signature += ",\n" * bool(added and old.arguments) + ",\n".join(added)
        call = f"  {self._name}({', '.join([GRID_THREADS, *self._used.values()])});"
        fetches = (each for each in loads_in(self._reads) if each.value not in old.buffers)
        if (footprint := old.footprint) and footprint.territory:
            anywhere = footprint.territory.with_all_of(map(self._arguments.index, self._used))
            footprint = attrs.evolve(footprint, territory=anywhere)
        return attrs.evolve(
            old,
            code=f"{struct}{function}\n\n{ENTRY}{signature}) {{\n{call}\n{FIRST_STATEMENT}{statements}",
            arguments=self._arguments,
            headers=tuple(dict.fromkeys([*_type_headers(function), *old.headers, *self.body.headers])),
            overwrites=tuple(pair for pair in old.overwrites if pair[0] not in self._used),
            accesses=(*old.accesses, *((each.value, each.args[0]) for each in fetches)),
            footprint=footprint,
        )


def declarations(argument: Argument, writes: Sequence[Buffer]) -> tuple[str, str]:
    """The argument's type as a member and as a kernel parameter."""
    if isinstance(argument, SymbolicTensorMap):
        return "const TensorMap*", "const __grid_constant__ TensorMap"
    if isinstance(argument, Buffer):
        pointer = f"{'' if argument in writes else 'const '}{STORED_TYPES[argument.dtype]}*"
        return pointer, f"{pointer} __restrict__"
    ctype = STORED_TYPES[argument_type(argument)]
    return ctype, ctype


def _type_headers(code: str) -> list[str]:
    return ["arch/fp8.cuh"] if _FP8_TYPE.search(code) else []


def _joined_type(joined: JoinedBuffer) -> str:
    size = joined.size.value
    has_lines = str(size > sum(joined.widths)).lower()
    return (
        f"Joined<{STORED_TYPES[joined.dtype]}, {index_type(size)}, {has_lines}, {', '.join(map(str, joined.widths))}>"
    )


def parameter(axis: Expr, name: str) -> str:
    """The declaration of a function parameter that holds an axis."""
    return f"{value_type(axis)} {name}"


def _indent(lines: Sequence[str]) -> list[str]:
    return [line if line.startswith("#") else f"  {line}" for line in lines]
