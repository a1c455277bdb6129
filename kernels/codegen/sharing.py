"""One kernel that does the work of several finished launches, through block.cuh.

Each launch's entry point becomes a function. A branch is a range of the blocks: one launch, or several that follow each
other, with a barrier between them, in one block for each stripe. A prologue is a chain that every block repeats.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence

import attrs

from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.simplify import simplify
from lightsched.ir import dtypes
from lightsched.ir.expr import ONE, ZERO, Buffer, Expr, ceil_div, const
from lightsched.kernels.codegen.problem import ENTRY, FIRST_STATEMENT, GRID_THREADS, OWN_BLOCK, declarations
from lightsched.kernels.codegen.syntax import STORED_TYPES
from lightsched.plan import Argument, Launch, SymbolicTensorMap

_ARGUMENT = re.compile(r"\$\{arg(\d+)\}")
_JOINED = re.compile(r"Joined<.*")
_REAL_BLOCK = re.compile(r"blockIdx|blockDim|gridDim|threadIdx|__syncthreads|__shared__")


@attrs.frozen
class Guest:
    """A launch, and how many of its blocks one block of the shared launch runs at once."""

    launch: Launch
    at_once: int
    length: int = 0  # in a chain, its blocks in each stripe

    @property
    def shared_bytes(self) -> int:
        return self.at_once * aligned_shared_bytes(self.launch)


Branch = tuple[Guest, ...]


def aligned_shared_bytes(launch: Launch) -> int:
    return -(-launch.shared_bytes // 16) * 16


def can_be_guest(launch: Launch) -> bool:
    if launch.footprint is None or launch.threads % 32 or launch.code.count(ENTRY) != 1 or OWN_BLOCK not in launch.code:
        return False
    has_twins = len(launch.buffers) < sum(isinstance(each, Buffer) for each in launch.arguments)
    return not has_twins and not _REAL_BLOCK.search(launch.code.replace(GRID_THREADS, ""))


def can_read_fresh(launch: Launch, written: Collection[Buffer]) -> bool:
    """Whether it can read what its own kernel wrote. Joined buffers are always read through the read-only cache."""
    parts = _ARGUMENT.findall("".join(_JOINED.findall(launch.code)))
    return not any(launch.arguments[int(number)] in written for number in parts)


def blocks_of(branch: Branch) -> Expr:
    if len(branch) > 1:
        return const(max(-(-guest.launch.blocks.value // guest.length) for guest in branch))
    return simplify(ceil_div(branch[0].launch.blocks, branch[0].at_once))


def held_bytes(buffer: Buffer) -> int:
    return -(-estimate(buffer.size) * dtypes.size_of(buffer.dtype) // 16) * 16


def emit_shared(branches: Sequence[Branch], threads: int, resident: int) -> Launch:
    kernel = _Kernel([guest for branch in branches for guest in branch], threads)
    statements, total = ["u32 outer = blockIdx.x;"] * (len(branches) > 1 or blocks_of(branches[0]) is not ONE), ZERO
    for branch in branches:
        blocks = blocks_of(branch)
        total = simplify(total + blocks)
        if len(branch) > 1:
            calls = kernel.chain(branch, "0" if blocks is ONE else "outer")[:-1]
        else:
            calls = [kernel.call(branch[0], f"run_some(outer, {kernel.number(branch[0].launch.blocks)}, ")]
        if branch is branches[-1]:
            statements += calls
        else:
            count = kernel.number(blocks)
            statements += [f"if (outer < {count}) {{", *(f"  {call}" for call in calls), "  return;", "}"]
            statements.append(f"outer -= {count};")
    return kernel.launch(statements, total, resident)


def emit_with_prologue(
    prologue: Branch, main: Guest, published: Collection[Buffer], threads: int, resident: int, blocks: int
) -> Launch:
    """Each block runs the whole prologue into its shared memory, and then its share of the main launch."""
    kernel = _Kernel([*prologue, main], threads)
    statements = [kernel.hold(buffer) for guest in prologue for buffer in guest.launch.writes]
    statements += kernel.chain(prologue, "0")
    statements += [kernel.publish(buffer) for buffer in list(kernel.held) if buffer in published]
    statements.append(kernel.call(main, f"run_share<{main.launch.blocks.value}, {blocks}>("))
    return kernel.launch(statements, const(blocks), resident)


class _Kernel:
    def __init__(self, guests: Sequence[Guest], threads: int) -> None:
        self.held: dict[Buffer, str] = {}  # in shared memory
        self._launches, self._threads = [guest.launch for guest in guests], threads
        self._shared_bytes = max(guest.shared_bytes for guest in guests)
        self._writes = dict.fromkeys(buffer for each in self._launches for buffer in each.writes)
        users = Counter(buffer for each in self._launches for buffer in each.buffers)
        self._fresh = {buffer for buffer in self._writes if users[buffer] > 1}  # one guest writes what another uses
        self._arguments: list[Argument] = []
        self._definitions: list[str] = []
        self._functions: dict[tuple[str, int, tuple[bool, ...]], str] = {}

    def number(self, size: Expr) -> str:
        return str(size.value) if size.op == "const" else self._names([size])[0]

    def hold(self, buffer: Buffer) -> str:
        name = self.held[buffer] = f"held{len(self.held)}"
        start, ctype = self._shared_bytes // 16, STORED_TYPES[buffer.dtype]
        self._shared_bytes += held_bytes(buffer)
        return f"{ctype}* const {name} = reinterpret_cast<{ctype}*>(block_shared + {start});"

    def publish(self, buffer: Buffer) -> str:
        self._arguments.append(buffer)
        return f"publish<{estimate(buffer.size)}>(${{arg{len(self._arguments) - 1}}}, {self.held[buffer]});"

    def call(self, guest: Guest, run: str) -> str:
        names = self._names(guest.launch.arguments)
        function = self._function(guest, names)
        return f"{function}_block::{run}[&](auto block) {{ {function}({', '.join(['block', *names])}); }});"

    def chain(self, branch: Branch, stripe: str) -> list[str]:
        calls = (self.call(g, f"run_stripe<{g.launch.blocks.value}, {g.length}>({stripe}, ") for g in branch)
        return [line for call in calls for line in (call, "__syncthreads();")]

    def launch(self, statements: Sequence[str], blocks: Expr, resident: int) -> Launch:
        passed = {each.buffer if isinstance(each, SymbolicTensorMap) else each for each in self._arguments}
        launches, writes = self._launches, [buffer for buffer in self._writes if buffer in passed]
        cluster = launches[0].cluster
        attributes = f"__launch_bounds__({self._threads}{f', {resident}' * bool(resident)})"
        attributes += f" __cluster_dims__({cluster}, 1, 1)" * (cluster > 1)
        # Through a restricted pointer, the compiler may move an access across the barrier that orders it.
        types = (declarations(each, writes)[each not in self._fresh] for each in self._arguments)
        lines = [
            *self._definitions,
            f"{ENTRY} {attributes} ${{kernel}}(",
            ",\n".join(f"    {ctype} ${{arg{number}}}" for number, ctype in enumerate(types)) + ") {",
            *(f"  {statement}" for statement in statements),
            "}",
        ]
        whole = {buffer for each in launches for buffer in {*each.buffers} - {buffer for buffer, _ in each.accesses}}
        whole.update(self.held)
        operations = [each.operations for each in launches if each.operations is not None]
        return Launch(
            code="\n".join(lines),
            arguments=self._arguments,
            writes=writes,
            blocks=blocks,
            threads=self._threads,
            shared_bytes=self._shared_bytes,
            cluster=cluster,
            headers=tuple(dict.fromkeys(header for each in launches for header in each.headers)),
            when=launches[0].when,
            operations=simplify(sum(operations, ZERO)) if operations else None,
            math=next((each.math for each in launches if each.math), None),
            accesses=tuple(access for each in launches for access in each.accesses if access[0] not in whole),
        )

    def _names(self, arguments: Sequence[Argument]) -> list[str]:
        """All different, as a function's parameters must be, even where two sizes are equal."""
        names: list[str] = []
        for argument in arguments:
            if isinstance(argument, Buffer) and argument in self.held:
                names.append(self.held[argument])
                continue
            known = [f"${{arg{i}}}" for i, each in enumerate(self._arguments) if each == argument]
            names.append(next((name for name in known if name not in names), f"${{arg{len(self._arguments)}}}"))
            self._arguments += [argument] * (names[-1] not in known)
        return names

    def _function(self, guest: Guest, names: Sequence[str]) -> str:
        launch = guest.launch
        key = launch.code, guest.at_once, tuple(each in self._fresh for each in launch.arguments)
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
            old, new = (declarations(argument, each)[0] for each in (launch.writes, [*launch.writes, *self._fresh]))
            struct = struct.replace(f"  {old} {name};", f"  {new} {name};")
            # TMA reads a tensor map where the host put it, so it must not be copied.
            parameters.append(f"{'const TensorMap&' if isinstance(argument, SymbolicTensorMap) else new} {name}")
        sizes = self._threads, launch.threads, guest.at_once, aligned_shared_bytes(launch)
        definition = [
            f"using ${{kernel}}_block = SubBlock<{', '.join(map(str, sizes))}>;\n\n",
            struct.replace(OWN_BLOCK, "_problem : ${kernel}_block"),
            "LS_DEVICE void ${kernel}(\n    " + ",\n    ".join(parameters) + f") {{\n{statements}\n",
        ]
        self._definitions.append("".join(definition).replace("${kernel}", function))
        return function
