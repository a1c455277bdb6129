"""The statements of one device function: lowered expressions, written out once each."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from lightsched.analysis.activations import ACTIVATIONS
from lightsched.analysis.index.addresses import Store
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import contiguous_start, varies, vector_access
from lightsched.analysis.quant.unpacking import Unpacking, find_unpackings
from lightsched.ir import dtypes
from lightsched.ir.dtypes import BOOL, INDEX, NARROW_FLOATS
from lightsched.ir.expr import TRUE, ZERO, Buffer, Expr, JoinedBuffer, const, node, symbols_of
from lightsched.ir.traverse import postorder
from lightsched.kernels.codegen.names import form_of
from lightsched.kernels.codegen.syntax import OR, STORED_TYPES, SUM, Text, literal, operation, to_floating, value_type

_LONGEST_UNNAMED = 8  # operations on one line
_READ_LENGTH = 2  # the name of something read takes the room of this many
_KEEP_BITS = {"fetch", "if", "reinterpret"}
_LEAVES = ("const", "axis", "dim", "size", "scalar", "slot")


def variable(name: str, dtype: str, *subscripts: Expr) -> Expr:
    """The C variable `name[subscripts]...`, which holds the compute type of `dtype`, as an expression."""
    return node("slot", dtype, tuple(map(simplify, subscripts)), name)


def _reads(expr: Expr, variables: Iterable[Expr]) -> bool:
    """Whether `expr` reads any element of these variables, whatever the subscripts."""
    names = {each.value for each in variables}
    return any(symbol.op == "slot" and symbol.value in names for symbol in symbols_of(expr))


def _adds_to(value: Expr, target: Expr) -> bool:
    return value.op == "add" and value.dtype in dtypes.FLOATS and value.args[0] is target


class Body:
    """A scope of C statements. An expression that has a name here is not computed again.

    That is sound because variables change only in `assign_lanes`, which no name for their old value outlives.
    """

    def __init__(self, argument: Callable[[Buffer | Expr], str], names: Mapping[Expr, str]) -> None:
        self.argument = argument
        self.lines: list[str] = []
        self.headers: dict[str, None] = {}  # that the statements need
        # A narrow float fetch's name holds its stored bits; every other name holds a computed value.
        self.names: ChainMap[Expr, str] = ChainMap(dict(names))
        self._held: dict[Expr, Expr] = {}
        self._unpacked: dict[Expr, str] = {}  # stored bits, within the current loop over lanes
        self._taken: Counter[str] = Counter()
        self._depth = 0

    def line(self, *lines: str) -> None:
        self.lines += [line if line.startswith("#") else "  " * self._depth + line for line in lines]

    def fresh(self, stem: str) -> str:
        self._taken[stem] += 1
        return f"{stem}{self._taken[stem] - 1}"

    def fresh_for(self, value: Expr) -> str:
        """A name that will be that of the stage which computes `value`."""
        if value.dtype in (INDEX, BOOL):
            return self.fresh("index" if value.dtype == INDEX else "ok")
        return "${" + self.fresh(f"value__{form_of(value, {})}__") + "}"

    @contextmanager
    def scope(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{")
        self._depth += 1
        with self._own_names():
            yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def _own_names(self) -> Iterator[None]:
        """Names given here are forgotten afterwards."""
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents

    @contextmanager
    def loop(self, axis: Expr, name: str, unroll: int | None = None, stop: Expr | None = None) -> Iterator[None]:
        """A loop over `axis`. `unroll` is a factor, or 0 to unroll it whole."""
        stop = axis.extent if stop is None else stop
        self.declare([stop])
        limit = self.text(stop).within(SUM)
        if unroll is not None:
            self.line(f"#pragma unroll {unroll or ''}".rstrip())
        with self.scope(f"for ({value_type(axis.extent)} {name} = 0; {name} < {limit}; ++{name})"):
            self.names[axis] = name
            self._name_held()
            yield

    def hold(self, places: Mapping[Expr, Expr]) -> None:
        """Say that expressions are already in variables. Each gets its name in any loop over its subscripts."""
        self._held.update(places)
        self._name_held()

    def _name_held(self) -> None:
        for expr, place in self._held.items():
            if expr not in self.names and all(symbol in self.names for symbol in place.symbols):
                self.names[expr] = self.value(place)

    def declare(self, roots: Iterable[Expr]) -> None:
        """Name the parts of `roots` that are shared, that are long, or that read memory."""
        roots = list(roots)
        order = postorder(roots, lambda expr: expr not in self.names)
        uses = Counter(roots)
        for expr in order:
            if expr.op != "axis" and expr not in self.names:
                uses.update(expr.args)
        length: dict[Expr, int] = {}
        for expr in order:
            if expr.op not in _LEAVES and expr not in self.names:
                length[expr] = 1 + sum(_READ_LENGTH if arg.op == "fetch" else length.get(arg, 0) for arg in expr.args)
                if expr.op == "fetch" or uses[expr] > 1 or (length[expr] > _LONGEST_UNNAMED and expr not in roots):
                    self._define(expr)
                    length[expr] = 0

    def let(self, expr: Expr) -> str:
        """Compute `expr` now, under a name."""
        self.declare([expr])
        if expr.op not in _LEAVES and expr not in self.names:
            self._define(expr)
        return self.text(expr).code

    def _define(self, expr: Expr) -> None:
        if expr.op == "fetch":
            buffer, (offset, guard) = self.argument(expr.value), expr.args
            ctype, name = STORED_TYPES[expr.dtype], self.fresh(f"{buffer}_v")
            code = f"{buffer}[{self.text(offset).code}]"
            if guard is not TRUE:
                code = f"{self.text(guard).within(OR)} ? {code} : {ctype}{{}}"
        else:
            ctype, code, name = value_type(expr), self.text(expr).code, self.fresh_for(expr)
        self.line(f"const {ctype} {name} = {code};")
        self.names[expr] = name

    def text(self, expr: Expr) -> Text:
        """The value of an expression whose fetches have been declared."""
        if expr.op == "const":
            return literal(expr)
        name = self.argument(expr) if expr.op in ("dim", "size", "scalar") else self.names.get(expr)
        if name is not None:
            is_bits = expr.op in ("fetch", "scalar") and expr.dtype in NARROW_FLOATS
            return Text(f"to_float({name})" if is_bits else name)
        if expr.op == "slot":
            return Text(expr.value + "".join(f"[{self.text(subscript).code}]" for subscript in expr.args))
        assert expr.op not in ("axis", "fetch", "load"), f"{expr} has no name here"
        if expr.op == "reinterpret":
            bits = self._reinterpreted(expr)
            return Text(f"to_float({bits})" if expr.dtype in NARROW_FLOATS else bits)
        if expr.op in ACTIVATIONS:
            self.headers["activations.cuh"] = None
        return operation(expr, [self.text(arg) for arg in expr.args])

    def _reinterpreted(self, expr: Expr) -> str:
        """Stored bits. A narrow float that went by way of a `float` would lose a NaN's payload."""
        return f"bit_cast<{STORED_TYPES[expr.dtype]}>({self.stored(expr.args[0])})"

    def value(self, expr: Expr) -> str:
        """C for the value, in its compute type."""
        self.declare([expr])
        return self.text(expr).code

    def stored(self, expr: Expr) -> str:
        """C for the value, rounded to its stored type. A narrow float's copy keeps its bits and is not converted."""
        self.declare([expr])
        if expr.dtype not in NARROW_FLOATS:
            return self.text(expr).code
        ctype = STORED_TYPES[expr.dtype]
        if expr.op == "fetch":
            return self.names[expr]
        if expr in self._unpacked:
            return self._unpacked[expr]
        if expr.op == "reinterpret" and (expr not in self.names or expr.args[0] in self.names):
            return self._reinterpreted(expr)
        if expr.op == "const":
            size = dtypes.size_of(expr.dtype)
            return f"{ctype}{{{np.array(expr.value, dtypes.to_numpy(expr.dtype)).view(f'u{size}'):#0{2 + 2 * size}x}}}"
        if expr not in self.names and expr.op in ("if", "select") and {a.op for a in expr.args[1:]} & _KEEP_BITS:
            return f"({self.text(expr.args[0]).within(OR)} ? {self.stored(expr.args[1])} : {self.stored(expr.args[2])})"
        source = expr.args[0] if expr.op == "cast" and expr not in self.names else expr
        return f"to<{ctype}>({to_floating(source, self.text(source), expr.dtype).code})"

    def pointer(self, buffer: Buffer, offset: Expr) -> str:
        self.declare([offset])
        is_plain_start = offset is ZERO and not isinstance(buffer, JoinedBuffer)
        return self.argument(buffer) + ("" if is_plain_start else f" + {self.text(offset).within(SUM - 1)}")

    def load_vector(self, buffer: Buffer, start: Expr, count: int, guard: Expr) -> str:
        """C for a `Vec` of consecutive elements, zeros where `guard` is false."""
        valid = "" if guard is TRUE else f", {self.value(guard)}"
        return f"load_vec<{count}>({self.pointer(buffer, start)}{valid})"

    @contextmanager
    def lanes(self, lane: Expr, roots: Iterable[Expr], assigned: Sequence[Expr] = ()) -> Iterator[None]:
        """An unrolled loop over `lane` in which to use `roots`. Vector loads and common work go before it.

        Whatever reads a variable that the loop has `assigned` stays inside, since one lane changes it for the next.
        """
        roots = list(roots)
        if lane.extent.value == 1:
            self.declare(roots)
            yield
            return
        accesses = {}
        unpackings = find_unpackings(roots, lane, lambda expr: expr not in self.names and expr not in self._held)
        unpackings = {expr: each for expr, each in unpackings.items() if not _reads(expr, assigned)}
        operands = [operand for unpacking in unpackings.values() for operand in unpacking.operands]

        def changes(expr: Expr) -> bool:
            return varies(expr, lane) or _reads(expr, assigned)

        def enter(expr: Expr) -> bool:
            if expr in self.names or expr in self._held or expr in unpackings or not changes(expr):
                return False
            is_fixed_fetch = expr.op == "fetch" and not _reads(expr, assigned)
            if is_fixed_fetch and (access := vector_access(expr.value, expr.args[0], expr.args[1], lane)):
                accesses[expr] = access
            return expr not in accesses

        common = [expr for expr in postorder([*roots, *operands], enter) if not changes(expr)]
        self.declare([*common, *(part for fetch, a in accesses.items() for part in (a.start, fetch.args[1]))])
        for expr in common:
            self.let(expr)
        vectors = {}
        for fetch, access in accesses.items():
            load = self.load_vector(fetch.value, access.start, access.count, fetch.args[1])
            vectors[fetch] = self.fresh(f"{self.argument(fetch.value)}_v")
            self.line(f"const auto {vectors[fetch]} = {load};")

        @contextmanager
        def each_lane() -> Iterator[None]:
            with self.loop(lane, "lane", unroll=0):
                for fetch, access in accesses.items():
                    self.names[fetch] = f"{vectors[fetch]}[{self.value(access.position)}]"
                yield

        def words_of(unpacking: Unpacking) -> str | None:
            """The vector that holds just its words, in order. Gathering bytes into one would cost instructions."""
            word, position = unpacking.word, simplify(lane // unpacking.code.per_word)
            place = self._held.get(word)
            if place is not None and place.args[-1:] == (position,):
                return self.value(variable(place.value, place.dtype, *place.args[:-1]))
            return vectors[word] if word in accesses and accesses[word].position is position else None

        width = lane.extent.value
        unpacked = {expr: self._unpack(each, width, words_of(each), each_lane) for expr, each in unpackings.items()}
        with each_lane():
            self.names.update({expr: f"to_float({bits})" for expr, bits in unpacked.items()})
            self._unpacked = {expr: bits for expr, bits in unpacked.items() if unpackings[expr].dtype == expr.dtype}
            self.declare(roots)
            yield
            self._unpacked = {}

    def _unpack(
        self, unpacking: Unpacking, width: int, words: str | None, each_lane: Callable[[], AbstractContextManager[None]]
    ) -> str:
        """Gather the operands of all lanes and unpack them together. Returns C for one lane's stored bits."""
        name, ctype, code = self.fresh("unpacked"), STORED_TYPES[unpacking.dtype], unpacking.code
        if words is None:
            self.line(f"Vec<{STORED_TYPES[unpacking.word.dtype]}, {width // code.per_word}> {name}_words;")
        operands = {"zeros": unpacking.zero, "scales": unpacking.scale, "offsets": unpacking.offset}
        given = {f"{name}_{role}": value for role, value in operands.items() if value is not None}
        self.line(*(f"Vec<{STORED_TYPES[value.dtype]}, {width}> {vector};" for vector, value in given.items()))
        with each_lane():
            if words is None:
                self.line(f"{name}_words[lane / {code.per_word}] = {self.value(unpacking.word)};")
            for vector, value in given.items():
                self.line(f"{vector}[lane] = {self.stored(value)};")
        self.headers["arch/unpack.cuh"] = None
        order = "".join(f"{lane:x}" for lane in reversed(code.order))
        form = f"{ctype}, {code.bits}, {code.flip:#x}, 0x{order}, {len(order)}"
        arguments = [words or f"{name}_words", f"{name}_zeros", f"&{name}_scales" if unpacking.scale else "nullptr"]
        arguments += [f"&{name}_offsets"] if unpacking.offset else []
        self.line(f"const auto {name} = unpack<{form}, {width}{', true' * unpacking.is_e2m1}>({', '.join(arguments)});")
        return f"{name}[lane]"

    def store_lanes(self, lane: Expr, stores: Sequence[Store]) -> None:
        """Make the stores in every lane, as vectors where that is proven possible."""
        width = lane.extent.value
        starts = [contiguous_start(s.buffer, s.offset, s.guard, lane) if width > 1 else None for s in stores]
        vectors: list[str] = []
        roots: list[Expr] = []
        for store, start in zip(stores, starts, strict=True):
            vectors.append(self.fresh(f"{self.argument(store.buffer)}_v"))
            roots += [store.value] if start is not None else store.expressions
            if start is not None:
                self.line(f"Vec<{STORED_TYPES[store.buffer.dtype]}, {width}> {vectors[-1]};")
        with self.lanes(lane, roots):
            for store, start, vector in zip(stores, starts, vectors, strict=True):
                if start is not None:
                    self.line(f"{vector}[lane] = {self.stored(store.value)};")
                else:
                    element = f"{self.argument(store.buffer)}[{self.value(store.offset)}]"
                    self._guarded(store.guard, f"{element} = {self.stored(store.value)};")
        for store, start, vector in zip(stores, starts, vectors, strict=True):
            if start is not None:
                self._guarded(store.guard, f"store_vec({self.pointer(store.buffer, start)}, {vector});")

    def assign_lanes(self, lane: Expr, targets: Sequence[Expr], values: Sequence[Expr]) -> None:
        """`targets = values` in every lane, all at once. The targets come from `variable`."""
        stale = [expr for expr in self.names if expr.op != "slot" and _reads(expr, targets)]
        assert not stale, f"{stale[0]} has a name that would outlive an assignment to what it reads"
        with self._own_names() if lane.extent is const(1) else self.lanes(lane, values, targets):
            self.declare(values)
            if len(targets) == 1 and _adds_to(values[0], targets[0]) and values[0] not in self.names:
                self.line(f"{self.text(targets[0]).code} += {self.text(values[0].args[1]).code};")
                return
            texts = [self.value(value) for value in values]
            if len(targets) > 1:  # each value may read any target
                names = [self.fresh("next") for _ in values]
                self.line(*(f"const auto {name} = {text};" for name, text in zip(names, texts, strict=True)))
                texts = names
            self.line(*(f"{self.text(target).code} = {text};" for target, text in zip(targets, texts, strict=True)))

    def _guarded(self, guard: Expr, statement: str) -> None:
        self.line(statement if guard is TRUE else f"if ({self.value(guard)}) {statement}")
