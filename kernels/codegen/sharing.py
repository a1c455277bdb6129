"""One kernel that does the work of several finished launches, through block.cuh.

Each launch's entry point becomes a function. A branch is a range of the blocks: one launch, or several that follow each
other in a single block, with a barrier between them.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence

import attrs

from lightsched.analysis.index.simplify import simplify
from lightsched.ir.expr import ONE, ZERO, Buffer, Expr, ceil_div
from lightsched.kernels.codegen.problem import ENTRY, FIRST_STATEMENT, GRID_THREADS, OWN_BLOCK, Prologue, declarations
from lightsched.plan import Argument, Launch

_ARGUMENT = re.compile(r"\$\{arg(\d+)\}")
_REAL_BLOCK = re.compile(r"blockIdx|blockDim|gridDim|threadIdx|__syncthreads|__shared__")


@attrs.frozen
class Guest:
    """A launch, and how many of its blocks one block of the shared launch runs at once."""

    launch: Launch
    at_once: int

    @property
    def shared_bytes(self) -> int:
        return self.at_once * aligned_shared_bytes(self.launch)


Branch = tuple[Guest, ...]


def aligned_shared_bytes(launch: Launch) -> int:
    return -(-launch.shared_bytes // 16) * 16


def can_be_guest(launch: Launch) -> bool:
    if launch.footprint is None or launch.threads % 32 or not Prologue.fits(launch) or OWN_BLOCK not in launch.code:
        return False
    has_twins = len(launch.buffers) < sum(isinstance(each, Buffer) for each in launch.arguments)
    return not has_twins and not _REAL_BLOCK.search(launch.code.replace(GRID_THREADS, ""))


def can_read_fresh(launch: Launch) -> bool:
    """Whether it can read what its own kernel wrote. Joined buffers are always read through the read-only cache."""
    return "joined.cuh" not in launch.headers


def blocks_of(branch: Branch) -> Expr:
    return ONE if len(branch) > 1 else simplify(ceil_div(branch[0].launch.blocks, branch[0].at_once))


def emit_shared(branches: Sequence[Branch], threads: int, resident: int) -> Launch:
    launches = [guest.launch for branch in branches for guest in branch]
    writes = tuple(dict.fromkeys(buffer for each in launches for buffer in each.writes))
    users = Counter(buffer for each in launches for buffer in each.buffers)
    kernel = _Kernel(threads, {buffer for buffer in writes if users[buffer] > 1})
    statements, total = ["u32 outer = blockIdx.x;"], ZERO
    for branch in branches:
        blocks, calls = blocks_of(branch), kernel.calls(branch)
        total = simplify(total + blocks)
        if branch is branches[-1]:
            statements += calls
        else:
            count = kernel.number(blocks)
            statements += [f"if (outer < {count}) {{", *(f"  {call}" for call in calls), "  return;", "}"]
            statements.append(f"outer -= {count};")
    if len(branches) == 1 and len(branches[0]) > 1:
        del statements[0]
    # Through a restricted pointer, the compiler may move an access across the barrier that orders it.
    types = (declarations(each, writes)[each not in kernel.fresh] for each in kernel.arguments)
    lines = [
        *kernel.definitions,
        f"{ENTRY} __launch_bounds__({threads}{f', {resident}' * bool(resident)}) ${{kernel}}(",
        ",\n".join(f"    {ctype} ${{arg{number}}}" for number, ctype in enumerate(types)) + ") {",
        *(f"  {statement}" for statement in statements),
        "}",
    ]
    whole = {buffer for each in launches for buffer in {*each.buffers} - {buffer for buffer, _ in each.accesses}}
    return Launch(
        code="\n".join(lines),
        arguments=kernel.arguments,
        writes=writes,
        blocks=total,
        threads=threads,
        shared_bytes=max(guest.shared_bytes for branch in branches for guest in branch),
        headers=tuple(dict.fromkeys(header for each in launches for header in each.headers)),
        when=launches[0].when,
        accesses=tuple(access for each in launches for access in each.accesses if access[0] not in whole),
    )


class _Kernel:
    def __init__(self, threads: int, fresh: Collection[Buffer]) -> None:
        """`fresh` are the buffers that one guest writes and another uses."""
        self.fresh, self._threads = fresh, threads
        self.arguments: list[Argument] = []
        self.definitions: list[str] = []
        self._functions: dict[tuple[str, int, tuple[bool, ...]], str] = {}

    def number(self, size: Expr) -> str:
        return str(size.value) if size.op == "const" else self._names([size])[0]

    def calls(self, branch: Branch) -> list[str]:
        lines = []
        for guest in branch:
            names = self._names(guest.launch.arguments)
            function, count = self._function(guest, names), self.number(guest.launch.blocks)
            run = f"run_all<{count}>(" if len(branch) > 1 else f"run_some(outer, {count}, "
            call = f"{function}({', '.join(['block', *names])});"
            lines += [f"{function}_block::{run}[&](auto block) {{ {call} }});", "__syncthreads();"]
        return lines[:-1]

    def _names(self, arguments: Sequence[Argument]) -> list[str]:
        """All different, as a function's parameters must be, even where two sizes are equal."""
        places: list[int] = []
        for argument in arguments:
            known = (i for i, each in enumerate(self.arguments) if each == argument and i not in places)
            places.append(next(known, len(self.arguments)))
            self.arguments += [argument] * (places[-1] == len(self.arguments))
        return [f"${{arg{place}}}" for place in places]

    def _function(self, guest: Guest, names: Sequence[str]) -> str:
        launch = guest.launch
        key = launch.code, guest.at_once, tuple(each in self.fresh for each in launch.arguments)
        if key in self._functions:
            return self._functions[key]
        function = self._functions[key] = f"${{kernel}}_part{len(self._functions)}"
        code = _ARGUMENT.sub(lambda found: names[int(found[1])], launch.code)
        struct, entry = code.split(ENTRY)
        statements = entry.split(") {\n", 1)[1].replace(f"{FIRST_STATEMENT}{{}}", f"{FIRST_STATEMENT}block")
        statements = statements.replace(GRID_THREADS, "block.grid_thread(), block.grid_threads()")
        parameters = ["${kernel}_block block"]
        for argument, name in zip(launch.arguments, names, strict=True):
            # Only what a pointer to const points to is loaded through the read-only cache.
            old, new = (declarations(argument, each)[0] for each in (launch.writes, [*launch.writes, *self.fresh]))
            struct = struct.replace(f"  {old} {name};", f"  {new} {name};")
            parameters.append(f"{new} {name}")
        sizes = self._threads, launch.threads, guest.at_once, aligned_shared_bytes(launch)
        definition = [
            f"using ${{kernel}}_block = SubBlock<{', '.join(map(str, sizes))}>;\n\n",
            struct.replace(OWN_BLOCK, "_problem : ${kernel}_block"),
            "LS_DEVICE void ${kernel}(\n    " + ",\n    ".join(parameters) + f") {{\n{statements}\n",
        ]
        self.definitions.append("".join(definition).replace("${kernel}", function))
        return function
